"""The definition of every operation, in NumPy alone. Inputs are taken as already checked."""
