"""A C-contiguous array on the GPU, with as much of NumPy's interface as `mhc_np.ops` uses."""

import math
from types import EllipsisType
from typing import Any

from mhc_np.arrays import DType, Shape


class DeviceArray:
    """`device` is the `Device` of the call that it belongs to, and gives `memory` its meaning."""

    __slots__ = ("device", "dtype", "memory", "shape", "size")

    def __init__(self, device: Any, memory: Any, shape: Shape, dtype: DType) -> None:
        self.device, self.memory, self.shape, self.dtype = device, memory, shape, dtype
        self.size = math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[int, EllipsisType]) -> "DeviceArray":
        memory = self.device.advance(self.memory, index[0] * math.prod(self.shape[1:]), self.dtype)
        return DeviceArray(self.device, memory, self.shape[1:], self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])

    def reshape(self, *lengths: Any) -> "DeviceArray":
        shape = lengths[0] if isinstance(lengths[0], tuple) else lengths
        if -1 in shape:
            rest = self.size // -math.prod(shape)
            shape = tuple(rest if length == -1 else length for length in shape)
        assert math.prod(shape) == self.size
        return DeviceArray(self.device, self.memory, shape, self.dtype)

    def astype(self, dtype: DType) -> "DeviceArray":
        return self.device.convert(self, dtype)

    def copy(self) -> "DeviceArray":
        return self.astype(self.dtype)
