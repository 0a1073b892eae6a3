"""Launches a loaded kernel through the driver, with its parameters packed in advance."""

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
    """A launch of one kernel, complete except for the addresses of its arrays.

    It holds a slot for each parameter, and the table of pointers to the slots that CUDA takes. Call
    it with an address for each array in `args`. A list of arrays has one address, that of its table
    from `write_table`.
    """

    def __init__(self, function: Any, grid: Grid, threads: int, args: Sequence[Any]) -> None:
        self._address_slots = []
        parameters: list[Any] = []
        for arg in args:
            if type(arg) in (DeviceArray, list):
                self._address_slots.append(len(parameters))
            parameters += [0] if type(arg) is list else unpack([arg])[1]
        self._slots = (ctypes.c_uint64 * len(parameters))()
        struct.pack_into("<" + "".join(map(_format_of, parameters)), self._slots, 0, *parameters)
        first, end = ctypes.addressof(self._slots), _SLOT * len(parameters)
        self._table = (ctypes.c_void_p * len(parameters))(*range(first, first + end, _SLOT))
        self._table_address, self._lock = ctypes.addressof(self._table), threading.Lock()
        # The function, the grid's x, y and z, the block's, and the bytes of dynamic shared memory.
        self._configuration = function, *(*grid, 1, 1)[:3], threads, 1, 1, 0

    def __call__(self, gpu: Any, addresses: list[int]) -> None:
        slots = self._slots
        with self._lock:  # the driver has copied the slots when it returns
            for index, address in zip(self._address_slots, addresses, strict=True):
                slots[index] = address
            result = driver.cuLaunchKernel(
                *self._configuration, gpu.drivers_stream, self._table_address, 0
            )
        check_status(result)
        if gpu.other_streams or gpu.host_waits:
            gpu.let_others_wait()


def check_status(result: tuple[Any, ...]) -> None:
    """Raise if a driver call has failed. Its status comes first in its result."""
    if result[0]:
        raise RuntimeError(f"backend: CUDA reported {result[0].name}")


def _format_of(parameter: Any) -> str:
    """The `struct` format that puts this parameter in one slot."""
    if isinstance(parameter, np.float32):
        return "f4x"
    return "d" if isinstance(parameter, float) else "q"
