"""The public functions: each checks its arguments, picks a backend and restores the shapes."""
