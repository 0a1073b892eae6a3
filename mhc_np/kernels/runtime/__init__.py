"""What all kernels need around them: the disk cache, threads, and Numba's internals."""
