"""The GPU kernels of the residual constraints, a module for each.

Each has ``forward(z, layout, convention)``, which gives h_res, and ``backward(grad, z, layout,
convention)``, which gives an array like z with only its res part written. z holds all the logits,
and `offset` is the column at which the res part starts. `unconstrained` is the simplest.
"""
