"""The small language in which kernels are written: arithmetic on matrices held in registers."""
