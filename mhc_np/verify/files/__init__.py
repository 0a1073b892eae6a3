"""Dumps of a port's tensors, and test vectors for it."""
