"""The `Device` of a real GPU: memory, streams and launches."""

import functools
from typing import Any, NamedTuple

import numpy as np
from cuda import core
from cuda.bindings import driver
from numba import cuda

from mhc_np.arrays import Array, ArrayLike, DType
from mhc_np.kernels.cuda.runtime import foreign
from mhc_np.kernels.cuda.runtime.compiler import Constant, Grid, Kernel, compile_cubin, form_of
from mhc_np.kernels.cuda.runtime.device import Borrowed, Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.results import as_numba_array
from mhc_np.kernels.runtime.threads import run_unbroken

_HOW_TO_SELECT = "see torch.cuda.set_device or numba.cuda.select_device"
_loaded: dict[tuple[Any, ...], Any] = {}


class Memory(NamedTuple):
    address: int
    owner: Any


class Gpu(Device):
    """All work goes on one stream of the current GPU: that of `first`, or else the default one.

    It waits for the stream of every other argument, and those wait for each of its kernels.
    """

    def __init__(self, first: ArrayLike) -> None:
        super().__init__(first)
        self.context_handle = _current_handle() or int(cuda.current_context().handle)
        self.context, self.gpu = _current_gpu(self.context_handle)
        theirs = None if self.gives_numpy else foreign.library_stream(first)
        self.callers_stream = theirs or foreign.DEFAULT_STREAM
        self.stream = self.gpu.create_stream(self.callers_stream)
        self.handle = self.callers_stream.handle
        self.other_streams: dict[int, Any] = {}
        self.host_waits = False

    def allocate(self, size: int, dtype: DType) -> Memory:
        self._enter()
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
        self._enter()
        address, shape, strides, dtype, stream, owner = self._describe(name, value)
        if stream is None:  # its owner may reuse the memory at once, on a stream that is unknown
            self.host_waits = True
        elif stream.handle != self.handle:
            self.other_streams[stream.handle] = self.gpu.create_stream(stream)
            self.stream.wait(self.other_streams[stream.handle])
        below = 0
        if 0 not in shape:
            below = sum(s * (n - 1) for n, s in zip(shape, strides, strict=True) if s < 0)
        return Borrowed(Memory(address + below, owner), -below, shape, strides, dtype)

    def lend(self, array: DeviceArray) -> Any:
        return as_numba_array(array, self.context, self.callers_stream)

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        key = (kernel, self.gpu.device_id, *map(form_of, args))
        if key not in _loaded:
            _loaded[key] = run_unbroken(lambda: self._load(kernel, args))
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
        # Now, and not at the end of the call: an argument may be freed before that.
        for other in self.other_streams.values():
            other.wait(self.stream)
        if self.host_waits:
            self.stream.sync()

    def _enter(self) -> None:
        """A pullback may run on another thread than the forward pass, such as PyTorch's own."""
        current = _current_handle()
        if not current:
            self.gpu.set_current()
        elif current != self.context_handle:
            raise RuntimeError(
                f"backend: expected GPU {self.gpu.device_id}, on which this pass began, to be "
                f"current, got another; {_HOW_TO_SELECT}"
            )

    def _load(self, kernel: Kernel, args: tuple[Any, ...]) -> Any:
        self._enter()  # Numba compiles the functions that a kernel calls for the current GPU
        try:
            entry, code = compile_cubin(kernel, args, tuple(self.gpu.compute_capability))
        except Exception as error:  # its type depends on which linker cuda.core has found
            if "Unsupported .version" not in str(error):
                raise
            raise RuntimeError(
                "backend: 'cuda' needs an nvJitLink that is no older than NVVM; install "
                "nvidia-nvjitlink and cuda-toolkit in the same version"
            ) from error
        return core.ObjectCode.from_cubin(code).get_kernel(entry)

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
                f"{_HOW_TO_SELECT}"
            )
        return array


def _current_handle() -> int:
    """That of this thread's context, or 0 if it has none."""
    result = driver.cuCtxGetCurrent()
    _check(result)
    return int(result[1])


@functools.cache
def _current_gpu(context_handle: int) -> tuple[Any, Any]:
    """As Numba and cuda.core know it. Asking them takes longer than a small kernel runs."""
    context = cuda.current_context()
    gpu = core.Device(context.device.id)
    gpu.set_current()
    return context, gpu


def _is_pinned(array: Array) -> bool:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return driver.cuPointerGetAttribute(attribute, array.ctypes.data)[0] == 0


def _check(result: tuple[Any, ...]) -> None:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"backend: CUDA reported {result[0].name}")
