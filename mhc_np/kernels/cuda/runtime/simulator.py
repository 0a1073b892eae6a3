"""The `Device` of Numba's simulator, which runs each GPU thread as a Python thread."""

import ctypes
import threading
from typing import Any

import numpy as np
from numba import cuda

from mhc_np.arrays import Array, Shape
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel
from mhc_np.kernels.cuda.runtime.device import Borrowed, Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray, Memory

_one_launch_at_a_time = threading.Lock()


class Simulator(Device):
    """A `Device` whose memory is NumPy arrays on the host."""

    def allocate(self, nbytes: int) -> Memory:
        return _memory_of(np.full(nbytes, 255, np.uint8))  # NaN, so that an unwritten entry shows

    def upload(self, array: Array) -> Memory:
        return _memory_of(array.flatten())

    def download(self, array: DeviceArray) -> Array:
        return _view(array, array.shape).copy()

    def copy_memory(self, target: DeviceArray, source: DeviceArray) -> None:
        _view(target, source.shape)[...] = _view(source, source.shape)

    def borrow(self, name: str, value: Any) -> Borrowed:
        view = value._ary
        return Borrowed(_memory_of(view), view.shape, view.strides, view.dtype)

    def lend(self, array: DeviceArray) -> Any:
        return cuda.devicearray.FakeCUDAArray(_view(array, array.shape))

    def synchronize(self) -> None:
        """Do nothing, since a simulated launch has ended when it returns."""

    def describe(self) -> str:
        return "Numba's simulator, and no GPU"

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        body, arguments = cuda.jit(device=True)(kernel.function), [*map(self.argument, args)]

        def run() -> None:
            with np.errstate(all="ignore"):
                body(*arguments)

        with _one_launch_at_a_time:
            cuda.jit(run)[grid, threads]()

    def argument(self, arg: Any) -> Any:
        """An argument as a simulated kernel takes it, with each array as a NumPy matrix."""
        if isinstance(arg, DeviceArray):
            return _view(arg, (arg.rows, arg.columns))
        return [*map(self.argument, arg)] if isinstance(arg, list) else arg


def _memory_of(array: Array) -> Memory:
    return array.ctypes.data, array


def _view(array: DeviceArray, shape: Shape) -> Array:
    raw: Any = (ctypes.c_char * array.nbytes).from_address(array.address)
    raw.owner = array.owner
    return np.frombuffer(raw, array.dtype).reshape(shape)
