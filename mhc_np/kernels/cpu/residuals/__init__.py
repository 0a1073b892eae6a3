"""CPU kernels for the residual constraints that need speed.

`permutations` and `sinkhorn` each offer `forward` and `backward`. `sinkhorn` chooses among three
kernels: `sinkhorn_lanes` is the fastest, `sinkhorn_wide` keeps a wider range of exponents, and
`sinkhorn_general` takes any matrix. An array `redo` marks the matrices that are left for a slower
kernel.
"""
