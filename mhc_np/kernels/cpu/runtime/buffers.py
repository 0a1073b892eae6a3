"""Allocates the arrays that kernels write into: aligned, and if possible in a dead one's memory.

The system must fill new memory with zeros, which can take as long as the kernel that writes to it.
"""

import contextlib
import ctypes
import math
import os
import threading
import weakref

import numpy as np

from mhc_np.arrays import Array, DType, Shape

CACHE_LINE = 64  # bytes, as are the sizes below
_HUGE_PAGE = 2**21
_LEAST_ALIGNED = 2**17  # a smaller array does not repay the Python that aligns it
_LEAST_ON_HUGE_PAGES = 16 * _HUGE_PAGE  # the padding is then at most an eighth of the array
LEAST_LENT = 2**20  # smaller arrays are recycled well enough by malloc
_MOST_SPARE = 2**29
_SPARE_SECONDS = 2.0  # after which all spare memory is freed

# The memory of dead arrays, by its id and oldest first, or None if no timer would free it. There
# is no lock, because an array can die at any point. Whoever pops an entry owns it.
_spare: dict[int, Array] | None = None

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
    size += -size % alignment + alignment
    raw = _lend(size) if LEAST_LENT <= size <= _MOST_SPARE else np.empty(size, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # far quicker than `raw.ctypes`
    return np.ndarray(shape, dtype, raw, -address % alignment)


def free_spare_memory() -> None:
    global _spare
    _spare = None


def _lend(size: int) -> Array:
    """Allocate `size` bytes or a few more, which become spare when no view of them is left."""
    memory = _take(_start_keeping() if (spare := _spare) is None else spare, size)
    # Every view of the loan refers to it. Without the memoryview, views would refer to `memory`.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _give_back, memory).atexit = False
    return loan


def _take(spare: dict[int, Array], size: int) -> Array:
    """The newest spare memory that fits, which may still be in the cache, or else new memory."""
    for key, memory in reversed(spare.copy().items()):
        if size <= memory.size <= size + size // 8 and spare.pop(key, None) is not None:
            return memory
    return np.empty(size, np.uint8)


def _give_back(memory: Array) -> None:
    if (spare := _spare) is not None:
        spare[id(memory)], total = memory, 0
        for key, kept in reversed(spare.copy().items()):
            total += kept.size
            if total > _MOST_SPARE:
                spare.pop(key, None)


def _start_keeping() -> dict[int, Array]:
    global _spare
    spare: dict[int, Array] = {}
    timer = threading.Timer(_SPARE_SECONDS, free_spare_memory)
    timer.name, timer.daemon = "mhc_np", True
    with contextlib.suppress(RuntimeError):  # no thread can be started while Python is exiting
        timer.start()
        _spare = spare
    return spare


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=free_spare_memory)  # the timer stays with the parent
