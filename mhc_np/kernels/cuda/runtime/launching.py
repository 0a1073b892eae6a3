"""Launching a loaded kernel. All that does not change from launch to launch is prepared once."""

import ctypes
import struct
import threading
from typing import Any

import numpy as np
from cuda.bindings import driver

from mhc_np.kernels.cuda.runtime.compiler import Grid

_SLOT = 8  # bytes. The driver reads as many of them as the parameter has, from the low end.


class Launcher:
    """Holds a slot for each of a kernel's parameters, and the table of addresses that CUDA wants."""

    def __init__(self, kernel: Any, words: list[Any]) -> None:
        self._kernel = kernel  # which keeps its handle valid
        self._function = driver.CUfunction(int(kernel.handle))  # CUDA takes either kind of handle
        self._format = struct.Struct("<" + "".join(map(_format_of, words)))
        self._slots = (ctypes.c_uint64 * len(words))()
        first = ctypes.addressof(self._slots)
        self._table = (ctypes.c_void_p * len(words))(
            *range(first, first + _SLOT * len(words), _SLOT)
        )
        self._table_address, self._lock = ctypes.addressof(self._table), threading.Lock()

    def __call__(self, grid: Grid, threads: int, stream: Any, words: list[Any]) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        with self._lock:  # the driver has copied the slots when it returns
            self._format.pack_into(self._slots, 0, *words)
            result = driver.cuLaunchKernel(
                self._function, x, y, z, threads, 1, 1, 0, stream, self._table_address, 0
            )
        check(result)


def check(result: tuple[Any, ...]) -> None:
    if result[0]:
        raise RuntimeError(f"backend: CUDA reported {result[0].name}")


def _format_of(word: Any) -> str:
    if isinstance(word, np.float32):
        return "f4x"
    return "d" if isinstance(word, float) else "q"
