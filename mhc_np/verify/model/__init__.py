"""Verifying the trace of a whole model against its checkpoint."""
