"""The sizes below which kernels take extra care, to keep the range in docs/backends.md.

float32 loses digits below 1e-38, and a token has some tens of thousands of values.
"""

from mhc_np.reference.float_range import SMALLEST_FLOAT64_NORM, TINY

__all__ = [
    "SMALLEST_DOT",
    "SMALLEST_FLOAT64_NORM",
    "SMALLEST_GRADIENT",
    "SMALLEST_NORM",
    "TINY",
]

# r² is then 1e-26, beside which all the squares that underflowed are less than one rounding.
SMALLEST_NORM = 1e-13
# In a smaller dot product of a tiny token, the terms that underflowed may be most of the sum.
SMALLEST_DOT = 1e-33
# A token's gradients are scaled up to this, so that those 1e-7 times the largest keep their digits.
SMALLEST_GRADIENT = 1e-30
