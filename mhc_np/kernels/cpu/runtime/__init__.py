"""What surrounds a CPU kernel.

`compiler` has the two decorators: a `Kernel` is called from Python, and a `helper` from kernels.
`buffers` allocates the arrays that kernels write into.
"""
