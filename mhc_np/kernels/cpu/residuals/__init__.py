"""CPU kernels for the residual constraints that need speed.

`permutations`, `sinkhorn` and `birkhoff` each offer `forward` and `backward`. `sinkhorn` chooses
among three kernels: `sinkhorn_lanes` holds small matrices in registers, `sinkhorn_wide` does so
with a wider range of exponents, and `sinkhorn_factors` takes any size, in the layout of `matrices`.
An array `redo` marks the matrices that a kernel leaves to a slower one, or to the reference.
`matrix_mixing` builds on `sinkhorn_factors`, and `stages` shares either among threads.
"""
