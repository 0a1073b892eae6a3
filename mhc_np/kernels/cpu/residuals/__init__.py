"""CPU kernels for the residual constraints that need speed."""
