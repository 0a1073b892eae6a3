"""Arrays for kernels to write into."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from mhc_np.arrays import Array, DType, Shape

CACHE_LINE = 64
_HUGE_PAGE = 2**21
# While `recycling`: for each size, the memory of the arrays that nothing refers to any more.
_free: ContextVar[dict[int, list[Array]] | None] = ContextVar("free", default=None)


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
    raw = _allocate(size + -size % alignment + alignment)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Meanwhile, a large array takes the memory of a dead one. New pages would first be zeroed."""
    free: dict[int, list[Array]] = {}
    token = _free.set(free)
    try:
        yield
    finally:
        _free.reset(token)
        free.clear()


def _allocate(size: int) -> Array:
    free = _free.get()
    if free is None:
        return np.empty(size, np.uint8)
    memory = free[size].pop() if free.setdefault(size, []) else np.empty(size, np.uint8)
    # Every view of the loan refers to it. Without the memoryview, views would refer to `memory`.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _give_back, free, memory).atexit = False
    return loan


def _give_back(free: dict[int, list[Array]], memory: Array) -> None:
    free.get(memory.size, []).append(memory)
