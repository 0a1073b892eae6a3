"""The `Device` of Numba's simulator, which runs each GPU thread as a Python thread."""

import threading
from typing import Any

import numpy as np
from numba import cuda
from numpy.lib.stride_tricks import as_strided

from mhc_np.arrays import Array, DType, Shape
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel
from mhc_np.kernels.cuda.runtime.device import Borrowed, Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray

_one_launch_at_a_time = threading.Lock()


class Simulator(Device):
    """Its memory is a flat NumPy array."""

    def allocate(self, size: int, dtype: DType) -> Array:
        return np.full(size, np.nan, dtype)  # so that an entry left unwritten shows

    def advance(self, memory: Array, entries: int, dtype: DType) -> Array:
        return memory[entries:]

    def upload(self, array: Array) -> Array:
        return array.flatten()

    def download(self, array: DeviceArray) -> Array:
        return _view(array, array.shape).copy()

    def borrow(self, name: str, value: Any) -> Borrowed:
        view = value._ary
        steps = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        lowest = np.flip(view, tuple(axis for axis, step in enumerate(steps) if step < 0))[...]
        size = sum(map(abs, steps)) // view.itemsize + 1 if view.size else 0
        raw = as_strided(lowest.view(f"u{view.itemsize}"), (size,), (view.itemsize,))
        offset = -sum(step for step in steps if step < 0)
        return Borrowed(raw.view(view.dtype), offset, view.shape, view.strides, view.dtype)

    def lend(self, array: DeviceArray) -> Any:
        return cuda.devicearray.FakeCUDAArray(_view(array, array.shape))

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        body, arguments = cuda.jit(device=True)(kernel.function), [*map(self.argument, args)]

        def run() -> None:
            with np.errstate(all="ignore"):
                body(*arguments)

        with _one_launch_at_a_time:
            cuda.jit(run)[grid, threads]()

    def argument(self, arg: Any) -> Any:
        if isinstance(arg, DeviceArray):
            return _view(arg, arg.matrix_shape)
        return [*map(self.argument, arg)] if isinstance(arg, list) else arg


def _view(array: DeviceArray, shape: Shape) -> Array:
    return array.memory[: array.size].reshape(shape)
