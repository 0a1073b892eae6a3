"""The GPU as a `mhc_np.ops.places.Place`, for the length of one public call."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import (
    Array,
    ArrayLike,
    DType,
    Shape,
    as_float,
    as_writable,
    check_outside_autograd,
    is_float,
    is_on_device,
)
from mhc_np.kernels.cuda.runtime import elementwise, foreign
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray, Memory

_ALIGNMENT = 256  # bytes, as CUDA gives them
# The tables that `Device.constant` has uploaded. They are never freed.
_constants: dict[tuple[Any, ...], Memory] = {}


class Borrowed(NamedTuple):
    """A user's device array. `memory` is that of its first entry."""

    memory: Memory
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType


class Device:
    """One call's access to a GPU. It implements `Place`, whose methods are documented there.

    `first` is the call's first array. If it is on the host, results come back as NumPy arrays, and
    otherwise as device arrays. `Gpu` and `Simulator` supply the methods that are left
    unimplemented.
    """

    recorded: list[tuple[Any, ...]] | None = None  # the launches, while `recording`
    ordinal = 0

    def __init__(self, first: ArrayLike) -> None:
        self.gives_numpy = not is_on_device(first)

    def allocate(self, nbytes: int) -> Memory:
        raise NotImplementedError

    def upload(self, array: Array) -> Memory:
        raise NotImplementedError

    def download(self, array: DeviceArray) -> Array:
        raise NotImplementedError

    def copy_memory(self, target: DeviceArray, source: DeviceArray) -> None:
        raise NotImplementedError

    def borrow(self, name: str, value: Any) -> Borrowed:
        """Make a user's device array ready to be read in place, and describe it."""
        raise NotImplementedError

    def lend(self, array: DeviceArray) -> Any:
        """Wrap a result as a Numba device array on the same memory."""
        raise NotImplementedError

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def synchronize(self) -> None:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def prepare(
        self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]
    ) -> Callable[[Any, list[int]], None]:
        """Prepare a launch that can be repeated on other arrays of the same shapes.

        Returns ``launch(device, addresses)``, which takes a new address for each array in `args`.
        """

        def launch(device: Device, addresses: list[int]) -> None:
            left = iter(addresses)
            moved = [
                DeviceArray(device, (next(left), None), arg.shape, arg.dtype)
                if type(arg) is DeviceArray
                else arg
                for arg in args
            ]
            device.launch(kernel, grid, threads, tuple(moved))

        return launch

    def bind(
        self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]
    ) -> Callable[[], None]:
        """Return a function that makes this very launch, with the least work left for the host."""
        return functools.partial(self.launch, kernel, grid, threads, args)

    @staticmethod
    @contextlib.contextmanager
    def recording() -> Iterator[list[tuple[Any, ...]]]:
        """Record the kernel, grid, threads and arguments of every launch, on any device."""
        Device.recorded = []
        try:
            yield Device.recorded
        finally:
            Device.recorded = None

    def take(self, name: str, value: ArrayLike) -> DeviceArray:
        """Upload a host array, use a contiguous device array in place, or copy a strided one."""
        if type(value) is DeviceArray:
            return value
        if not is_on_device(value):
            array = as_float(name, value)
            return DeviceArray(self, self.upload(array), array.shape, array.dtype)

        memory, shape, strides, dtype = self.borrow(name, value)
        steps = _steps_unless_contiguous(name, type(value).__name__, shape, strides, dtype)
        if steps is None:
            return DeviceArray(self, memory, shape, dtype)
        reaches = [step * (length - 1) for length, step in zip(shape, steps, strict=True)]
        before, entries = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
        lowest = memory[0] - before * dtype.itemsize, memory[1]
        return elementwise.gather(
            DeviceArray(self, lowest, (entries,), dtype), shape, steps, before
        )

    def give(self, array: DeviceArray) -> Any:
        return self.download(array) if self.gives_numpy else self.lend(array)

    def open_output(self, name: str, value: Any) -> tuple[Shape, DType, Any]:
        if not is_on_device(value):
            array = as_writable(name, value)
            return array.shape, np.dtype(array.dtype.type), None
        check_outside_autograd(name, value)
        if foreign.is_read_only(value):
            raise ValueError(f"{name}: expected a writable array, got a read-only one")
        memory, shape, strides, dtype = self.borrow(name, value)
        if _steps_unless_contiguous(name, type(value).__name__, shape, strides, dtype) is not None:
            raise ValueError(f"{name}: expected a C-contiguous device array, got strides {strides}")
        return shape, dtype, DeviceArray(self, memory, shape, dtype)

    def copy_into(self, output: Any, array: DeviceArray) -> None:
        if is_on_device(output):
            self.copy_memory(self.take("out", output), array)
        else:
            target = as_writable("out", output)
            target[...] = self.download(array).reshape(target.shape)

    def overlap(self, first: DeviceArray, second: DeviceArray) -> bool:
        return -second.nbytes < second.address - first.address < first.nbytes

    def same_start(self, first: DeviceArray, second: DeviceArray) -> bool:
        return first.address == second.address

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        return DeviceArray(self, self.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def empty_together(self, dtype: DType, *shapes: Shape) -> list[DeviceArray]:
        """Allocate several small arrays at once. Their memory is freed with the last of them."""
        starts, end = [], 0
        for shape in shapes:
            starts.append(end)
            end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        address, owner = self.allocate(end)
        return [
            DeviceArray(self, (address + start, owner), shape, dtype)
            for start, shape in zip(starts, shapes, strict=True)
        ]

    def constant(self, array: Array) -> DeviceArray:
        key = type(self), self.ordinal, array.tobytes()
        if key not in _constants:
            memory = self.upload(array)
            self.synchronize()  # so that any stream may read it
            _constants.setdefault(key, memory)
        return DeviceArray(self, _constants[key], array.shape, array.dtype)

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

    def expand(self, h: DeviceArray, n: int) -> DeviceArray:
        return elementwise.expand(h, n)

    def sum_streams(self, x: DeviceArray) -> DeviceArray:
        return elementwise.sum_streams(x)


@functools.lru_cache(maxsize=1024)
def _steps_unless_contiguous(
    name: str, kind: str, shape: Shape, strides: Shape, dtype: DType
) -> Shape | None:
    """Check a device array's type and strides. Returns its steps, or None if it is contiguous."""
    if not is_float(dtype) or not dtype.isnative:
        raise TypeError(
            f"{name}: expected a device array of float64, float32, float16 or bfloat16, "
            f"got {kind} of {dtype}"
        )
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError(
            f"{name}: expected strides that are multiples of {dtype.itemsize}, got {strides}"
        )
    steps = tuple(stride // dtype.itemsize for stride in strides)
    return None if 0 in shape or elementwise.is_contiguous(shape, steps) else steps
