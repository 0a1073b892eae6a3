"""Puts a list of arrays on the GPU, as a table of their addresses and shapes.

A kernel writes it from its own parameters, since a copy from the host may wait for the stream.
"""

import numpy as np
from numba import cuda

from mhc_np.kernels.cuda.runtime.compiler import Kernel, unpack
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.memory import Matrix

_WORDS = 64  # 64-bit words that one launch writes. An array takes three.


def write_table(arrays: list[DeviceArray]) -> DeviceArray:
    words = unpack(arrays)[1]
    table = arrays[0].device.empty((len(words),), np.dtype(np.int64))
    padded = words + [0] * _WORDS
    for first in range(0, len(words), _WORDS):
        _write((1,), _WORDS, table, first, tuple(padded[first : first + _WORDS]))
    return table


@Kernel
def _write(table: Matrix, first: int, words: tuple[int, ...]) -> None:
    thread = cuda.threadIdx.x
    if first + thread < table.shape[1]:
        table.data[first + thread] = words[thread]
