"""What kernels need around them. Each module can be read alone.

`threads` shares work among threads, and protects a compilation from Ctrl-C and fork. `cache` keeps
compiled kernels on disk. `numba_internals` gathers the private parts of Numba that the kernels use.
"""
