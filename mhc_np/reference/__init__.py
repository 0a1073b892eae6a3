"""The definition of every operation, in NumPy alone. Inputs are taken as already checked.

A layer is `logits`, then `gates` and one of the `residuals`, then `mixing`. Each step has its
backward pass under its forward pass, and is declared at the end of its file as a `Step`. Equation
numbers are those of the paper. Every array but the parameters has one token axis, its first.
"""
