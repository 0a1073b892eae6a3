"""Compiling and launching GPU kernels, and the arrays, streams and memory that they use."""
