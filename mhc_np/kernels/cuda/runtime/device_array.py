"""A C-contiguous array on the GPU, with as much of NumPy's interface as `mhc_np.ops` uses."""

import math
from types import EllipsisType
from typing import Any

from mhc_np.arrays import DType, Shape

Memory = tuple[int, Any]  # an address, and what keeps it valid


class DeviceArray:
    """A C-contiguous array in GPU memory.

    `device` is the `Device` of the call that it belongs to, and `owner` keeps `address` valid.
    """

    __slots__ = ("address", "columns", "device", "dtype", "ndim", "owner", "rows", "shape", "size")

    def __init__(self, device: Any, memory: Memory, shape: Shape, dtype: DType) -> None:
        self.device, self.shape, self.dtype, self.ndim = device, shape, dtype, len(shape)
        self.address, self.owner = memory
        # Kernels see it as a matrix.
        self.rows, self.columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        self.size = self.rows * self.columns

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[int, EllipsisType]) -> "DeviceArray":
        """A view of one entry along the first axis. The only index allowed is ``[i, ...]``."""
        address = self.address + index[0] * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(self.device, (address, self.owner), self.shape[1:], self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, *lengths: Any) -> "DeviceArray":
        shape = lengths[0] if isinstance(lengths[0], tuple) else lengths
        if -1 in shape:
            rest = self.size // -math.prod(shape)  # the -1 makes the product negative
            shape = tuple(rest if length == -1 else length for length in shape)
        if shape == self.shape:
            return self
        assert math.prod(shape) == self.size
        return DeviceArray(self.device, (self.address, self.owner), shape, self.dtype)

    def astype(self, dtype: DType) -> "DeviceArray":
        return self.device.convert(self, dtype)

    def copy(self) -> "DeviceArray":
        return self.astype(self.dtype)
