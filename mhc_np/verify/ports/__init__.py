"""Calling a user's function, the *port*, in any framework.

Start with `port`, which runs a case and gives an observation. `frameworks` hides the differences
between NumPy, PyTorch, JAX and MLX. `arrangements` makes the tensors that are not contiguous.
"""
