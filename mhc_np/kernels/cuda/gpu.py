"""The `Device` of a real GPU: memory, streams and launches."""

from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numba import cuda

from cuda import core
from mhc_np.arrays import Array, ArrayLike, DType
from mhc_np.kernels.cuda import foreign
from mhc_np.kernels.cuda.compiler import Constant, Grid, Kernel, compile_cubin, form_of
from mhc_np.kernels.cuda.device import Borrowed, Device
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.results import as_numba_array

_loaded: dict[tuple[Any, ...], Any] = {}


class Memory(NamedTuple):
    address: int
    owner: Any


class Gpu(Device):
    """All work goes on one stream of the current GPU: that of `first`, or else the default one.

    It waits for the stream of every other argument, and those wait for it before a result returns.
    """

    def __init__(self, first: ArrayLike) -> None:
        super().__init__(first)
        self.context = cuda.current_context()
        self.gpu = core.Device(self.context.device.id)
        self.gpu.set_current()
        theirs = None if self.gives_numpy else self._describe("the first array", first).stream
        # Memory is freed on this stream, so results keep its owner alive: that must be no array.
        if theirs is None or theirs.owner is first:
            theirs = foreign.Stream(foreign.LEGACY_STREAM, None)
        self.handle, self.stream = theirs.handle, self.gpu.create_stream(theirs)
        self.other_streams: dict[int, Any] = {}

    def allocate(self, size: int, dtype: DType) -> Memory:
        if size == 0:
            return Memory(0, None)
        buffer = self.gpu.allocate(size * dtype.itemsize, stream=self.stream)
        return Memory(int(buffer.handle), buffer)

    def advance(self, memory: Memory, entries: int, dtype: DType) -> Memory:
        return Memory(memory.address + entries * dtype.itemsize, memory.owner)

    def upload(self, array: Array) -> Memory:
        memory = self.allocate(array.size, array.dtype)
        if array.size:
            args = memory.address, array.ctypes.data, array.nbytes, self.handle
            _check(driver.cuMemcpyHtoDAsync(*args))
            if _is_pinned(array):  # other memory has been read by the time the call returns
                self.stream.sync()
        return memory

    def download(self, array: DeviceArray) -> Array:
        out = np.empty(array.shape, array.dtype)
        if out.size:
            args = out.ctypes.data, array.memory.address, out.nbytes, self.handle
            _check(driver.cuMemcpyDtoHAsync(*args))
        self.stream.sync()
        return out

    def borrow(self, name: str, value: Any) -> Borrowed:
        address, shape, strides, dtype, stream, owner = self._describe(name, value)
        if stream is not None and stream.handle != self.handle:
            self.other_streams[stream.handle] = self.gpu.create_stream(stream)
            self.stream.wait(self.other_streams[stream.handle])
        below = (
            0
            if 0 in shape
            else sum(min(s, 0) * (n - 1) for n, s in zip(shape, strides, strict=True))
        )
        return Borrowed(Memory(address + below, owner), -below, shape, strides, dtype)

    def lend(self, array: DeviceArray) -> Any:
        for other in self.other_streams.values():
            other.wait(self.stream)
        return as_numba_array(array, self.context, self.handle)

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        key = (kernel, self.gpu.device_id, *map(form_of, args))
        if key not in _loaded:
            entry, code = compile_cubin(kernel, args, tuple(self.gpu.compute_capability))
            _loaded[key] = core.ObjectCode.from_cubin(code).get_kernel(entry)
        words: list[Any] = []
        tables = []  # freed after the launch, in the stream's order
        for arg in args:
            if isinstance(arg, DeviceArray):
                words += arg.memory.address, *arg.matrix_shape
            elif isinstance(arg, list):
                rows = [(array.memory.address, *array.matrix_shape) for array in arg]
                tables.append(self.upload(np.array(rows, np.uint64)))
                words.append(tables[-1].address)
            elif isinstance(arg, tuple):
                words += arg
            else:
                words.append(0 if arg is None else int(arg) if type(arg) is Constant else arg)
        core.launch(self.stream, core.LaunchConfig(grid=grid, block=threads), _loaded[key], *words)

    def _describe(self, name: str, value: Any) -> foreign.Foreign:
        array = foreign.describe(name, value)
        if 0 in array.shape:
            return array
        if array.address % array.dtype.itemsize:
            raise ValueError(f"{name}: expected an aligned array, got one at {array.address:#x}")
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = driver.cuPointerGetAttribute(attribute, array.address)
        if status != driver.CUresult.CUDA_SUCCESS or ordinal != self.gpu.device_id:
            got = f"one on GPU {ordinal}" if status == 0 else "an address that CUDA does not know"
            raise ValueError(
                f"{name}: expected an array on the current GPU, {self.gpu.device_id}, got {got}; "
                "see torch.cuda.set_device or numba.cuda.select_device"
            )
        return array


def _is_pinned(array: Array) -> bool:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return driver.cuPointerGetAttribute(attribute, array.ctypes.data)[0] == 0


def _check(result: tuple[Any, ...]) -> None:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"backend: CUDA reported {result[0].name}")
