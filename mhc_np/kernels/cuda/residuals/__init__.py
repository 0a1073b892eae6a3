"""GPU kernels for the residual constraints."""
