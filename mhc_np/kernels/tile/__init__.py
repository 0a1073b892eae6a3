"""The small language in which kernels are written: arithmetic on matrices held in registers.

Read `arithmetic` first: it says what each operation computes, which is all that a kernel's reader
needs. `llvm` generates the code of those operations, and `halves` that of 16-bit conversions. Loads
and stores are each backend's own, in `cpu.tile` and `cuda.tile`.

A tile is a matrix whose shape is fixed at compile time. On a CPU each entry is a SIMD vector, whose
elements are its lanes. On a GPU each entry is one number.
"""
