"""One launch of a loaded kernel, ready for the driver but for the addresses of its arrays."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from mhc_np.kernels.cuda.runtime.compiler import Grid, unpack
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray

_SLOT = 8  # bytes. The driver reads as many of them as the parameter has, from the low end.


class Launch:
    """Holds a slot for each parameter of the kernel, and the table of slots that CUDA wants.

    A call takes the address of each array among `args`, and of the table for each list of arrays.
    """

    def __init__(self, function: Any, grid: Grid, threads: int, args: Sequence[Any]) -> None:
        self._open_slots = []
        words: list[Any] = []
        for arg in args:
            if type(arg) in (DeviceArray, list):
                self._open_slots.append(len(words))
            words += [0] if type(arg) is list else unpack([arg])[1]
        self._slots = (ctypes.c_uint64 * len(words))()
        struct.pack_into("<" + "".join(map(_format_of, words)), self._slots, 0, *words)
        first, end = ctypes.addressof(self._slots), _SLOT * len(words)
        self._table = (ctypes.c_void_p * len(words))(*range(first, first + end, _SLOT))
        self._table_address, self._lock = ctypes.addressof(self._table), threading.Lock()
        self._shape = function, *(*grid, 1, 1)[:3], threads, 1, 1, 0

    def __call__(self, gpu: Any, addresses: list[int]) -> None:
        slots = self._slots
        with self._lock:  # the driver has copied the slots when it returns
            for index, address in zip(self._open_slots, addresses, strict=True):
                slots[index] = address
            result = driver.cuLaunchKernel(*self._shape, gpu.drivers_stream, self._table_address, 0)
        check(result)
        if gpu.other_streams or gpu.host_waits:
            gpu.let_others_wait()


def check(result: tuple[Any, ...]) -> None:
    if result[0]:
        raise RuntimeError(f"backend: CUDA reported {result[0].name}")


def _format_of(word: Any) -> str:
    if isinstance(word, np.float32):
        return "f4x"
    return "d" if isinstance(word, float) else "q"
