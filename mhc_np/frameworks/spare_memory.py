"""Reuses the memory of a few dead results. The system must fill new memory with zeros first."""

import math
import weakref

import numpy as np
from numpy.typing import DTypeLike

from mhc_np.arrays import Array, Shape
from mhc_np.kernels.cpu.runtime.buffers import aligned

LEAST_BYTES = 2**20  # smaller arrays are reused by malloc
_MOST_BYTES = 2**27  # in all the spare memory
_spare: dict[int, Array] = {}  # by id, oldest first. Any thread may add or pop at any time.


def empty(shape: Shape, dtype: DTypeLike) -> Array:
    """Allocate like `np.empty`. A large array's memory becomes spare when no view of it is left."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(shape, dtype)
    memory = _take(size)
    # Every view of the loan refers to it. Without the memoryview, views would refer to `memory`.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _keep, memory).atexit = False
    return loan.view(dtype).reshape(shape)


def _take(size: int) -> Array:
    for key, memory in reversed(_spare.copy().items()):  # the newest may still be in the cache
        if memory.size == size and _spare.pop(key, None) is not None:
            return memory
    return aligned((size,), np.dtype(np.uint8))


def _keep(memory: Array) -> None:
    _spare[id(memory)], total = memory, 0
    for key, kept in reversed(_spare.copy().items()):
        total += kept.size
        if total > _MOST_BYTES:
            _spare.pop(key, None)
