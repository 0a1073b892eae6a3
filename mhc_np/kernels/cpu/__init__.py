"""The backend "numba". Start at `backend`, which lists the steps that have kernels."""
