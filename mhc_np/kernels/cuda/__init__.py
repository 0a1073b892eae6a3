"""The backend "cuda". Start at `backend`, which lists the kernel of each step."""
