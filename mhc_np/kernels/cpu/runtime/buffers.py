"""Allocates the arrays that kernels write into: aligned, and recycled within a stack."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from mhc_np.arrays import Array, DType, Shape

CACHE_LINE = 64  # bytes, as are the sizes below
_HUGE_PAGE = 2**21
_LEAST_ALIGNED = 2**17  # a smaller array does not repay the Python that aligns it
_LEAST_ON_HUGE_PAGES = 16 * _HUGE_PAGE  # the padding is then at most an eighth of the array
# While `recycling`: for each size, the memory of the arrays that nothing refers to any more.
_free: ContextVar[dict[int, list[Array]] | None] = ContextVar("free", default=None)

# glibc returns free memory to the system once there is twice as much as the largest block that it
# has seen freed, up to 32 MB. A call with several temporaries then faults them in anew each time,
# which can triple its time. This block is never touched, so it costs nothing.
np.empty(30 * 2**20, np.uint8)


def empty(shape: Shape, dtype: DType) -> Array:
    """Allocate like `np.empty`, but aligned if the array is large enough to repay that."""
    if math.prod(shape) * dtype.itemsize < _LEAST_ALIGNED:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def aligned(shape: Shape, dtype: DType) -> Array:
    """Allocate an array that starts on a cache line, or on a huge page if it is very large.

    On a cache line, no vector straddles two. On whole huge pages, the ends do not fault in 4 kB at
    a time.
    """
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= _LEAST_ON_HUGE_PAGES else CACHE_LINE
    raw = _allocate(size + -size % alignment + alignment)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # far quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % alignment)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Within this context, a large array reuses the memory of a dead one of the same size.

    That is faster than new memory, whose pages the system must first fill with zeros.
    """
    free: dict[int, list[Array]] = {}
    token = _free.set(free)
    try:
        yield
    finally:
        _free.reset(token)
        free.clear()


def _allocate(size: int) -> Array:
    """Allocate `size` bytes. While `recycling`, they are lent, and return when no view is left."""
    free = _free.get()
    if free is None:
        return np.empty(size, np.uint8)
    memory = free[size].pop() if free.setdefault(size, []) else np.empty(size, np.uint8)
    # Every view of the loan refers to it. Without the memoryview, views would refer to `memory`.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _give_back, free, memory).atexit = False
    return loan


def _give_back(free: dict[int, list[Array]], memory: Array) -> None:
    """Put the memory on its free list. If `recycling` has ended, there is none, and it is freed."""
    free.get(memory.size, []).append(memory)
