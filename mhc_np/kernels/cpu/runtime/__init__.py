"""Compiling and calling CPU kernels, and the arrays that they write into."""
