"""The GPU as a `mhc_np.ops.places.Place`, for the length of one public call."""

import abc
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, DType, Shape, as_float, is_float, is_on_device
from mhc_np.kernels.cuda.runtime import elementwise
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray


class Borrowed(NamedTuple):
    """A user's device array. Its first entry lies `offset` bytes into `memory`."""

    memory: Any
    offset: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType


class Device(abc.ABC):
    """Results come back in the place of `first`, the call's first array."""

    def __init__(self, first: ArrayLike) -> None:
        self.gives_numpy = not is_on_device(first)

    @abc.abstractmethod
    def allocate(self, size: int, dtype: DType) -> Any: ...

    @abc.abstractmethod
    def advance(self, memory: Any, entries: int, dtype: DType) -> Any:
        """The same memory, from a later entry on."""

    @abc.abstractmethod
    def upload(self, array: Array) -> Any: ...

    @abc.abstractmethod
    def download(self, array: DeviceArray) -> Array: ...

    @abc.abstractmethod
    def borrow(self, name: str, value: Any) -> Borrowed: ...

    @abc.abstractmethod
    def lend(self, array: DeviceArray) -> Any:
        """A Numba device array on the same memory."""

    @abc.abstractmethod
    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None: ...

    def take(self, name: str, value: ArrayLike) -> DeviceArray:
        if isinstance(value, DeviceArray):
            return value
        if not is_on_device(value):
            array = as_float(name, value)
            return DeviceArray(self, self.upload(array), array.shape, array.dtype)

        memory, offset, shape, strides, dtype = self.borrow(name, value)
        if not is_float(dtype) or not dtype.isnative:
            raise TypeError(
                f"{name}: expected a device array of float64, float32, float16 or bfloat16, "
                f"got {type(value).__name__} of {dtype}"
            )
        if any(stride % dtype.itemsize for stride in strides):
            raise ValueError(
                f"{name}: expected strides that are multiples of {dtype.itemsize}, got {strides}"
            )
        steps = tuple(stride // dtype.itemsize for stride in strides)
        if 0 in shape or elementwise.is_contiguous(shape, steps):
            return DeviceArray(self, memory, shape, dtype)
        first = offset // dtype.itemsize
        last = first + sum(max(step, 0) * (n - 1) for n, step in zip(shape, steps, strict=True))
        source = DeviceArray(self, memory, (last + 1,), dtype)
        return elementwise.gather(source, shape, steps, first)

    def give(self, array: DeviceArray) -> Any:
        return self.download(array) if self.gives_numpy else self.lend(array)

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        array = DeviceArray(self, None, shape, dtype)
        array.memory = self.allocate(array.size, dtype)
        return array

    def full(self, shape: Shape, value: float, dtype: DType) -> DeviceArray:
        return elementwise.fill(self.empty(shape, dtype), value)

    def convert(self, array: DeviceArray, dtype: DType) -> DeviceArray:
        return elementwise.combine(array, dtype)

    def add(self, first: DeviceArray, second: DeviceArray) -> DeviceArray:
        return elementwise.combine(first, first.dtype, addend=second)

    def divide(self, array: DeviceArray, divisor: float) -> DeviceArray:
        wide = self.convert(array, np.dtype(np.float64))
        return elementwise.combine(wide, wide.dtype, divisor=np.float64(divisor))

    def broadcast(self, array: DeviceArray, shape: Shape) -> DeviceArray:
        return elementwise.broadcast(array, shape)

    def sum_to_shape(self, array: DeviceArray, shape: Shape) -> DeviceArray:
        return elementwise.sum_to_shape(array, shape)

    def sum_streams(self, x: DeviceArray) -> DeviceArray:
        tokens, _, width = x.shape
        return elementwise.sum_to_shape(x, (tokens, 1, width)).reshape(tokens, width)
