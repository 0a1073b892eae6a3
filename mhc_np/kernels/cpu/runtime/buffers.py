"""Arrays for kernels to write into."""

import math

import numpy as np

from mhc_np.arrays import Array, DType, Shape

CACHE_LINE = 64
_HUGE_PAGE = 2**21


def empty(shape: Shape, dtype: DType) -> Array:
    """Like `np.empty`, but aligned where the array is large enough to repay it.

    On a cache line, no vector straddles two. On whole huge pages, the ends do not fault in
    4 kB at a time.
    """
    if math.prod(shape) * dtype.itemsize < 2**17:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def aligned(shape: Shape, dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= 16 * _HUGE_PAGE else CACHE_LINE
    raw = np.empty(size + -size % alignment + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)
