"""The parts of Sinkhorn that the CPU and GPU kernels share.

`rules` turns a convention into the numbers that a kernel takes. `steps` has the first normalisation
and its backward pass. `wide` has the whole iteration for wide logits, which are so far apart that
exp of their difference would underflow. `reference.residuals.sinkhorn` defines what they compute.

Every step normalises the rows of a tile, and is given the transpose for the columns. p is the
matrix being normalised, and g is the gradient of log p.
"""
