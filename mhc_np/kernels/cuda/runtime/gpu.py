"""The `Device` of a real GPU: memory, streams and launches."""

import functools
from typing import Any

import numpy as np
from cuda import core
from cuda.bindings import driver
from numba import cuda

from mhc_np.arrays import Array, ArrayLike, DType
from mhc_np.kernels.cuda.runtime import foreign
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel, compile_cubin, unpack
from mhc_np.kernels.cuda.runtime.device import Borrowed, Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray, Memory
from mhc_np.kernels.cuda.runtime.launching import Launcher, check
from mhc_np.kernels.cuda.runtime.results import as_numba_array
from mhc_np.kernels.runtime.threads import run_unbroken

_HOW_TO_SELECT = "see torch.cuda.set_device or numba.cuda.select_device"
_launchers: dict[tuple[Any, ...], Launcher] = {}
_ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


class Gpu(Device):
    """All work goes on one stream of the current GPU: that of `first`, or else the default one.

    It waits for the stream of every other argument, and those wait for each of its kernels.
    """

    def __init__(self, first: ArrayLike) -> None:
        super().__init__(first)
        self.context_handle = _current_handle() or int(cuda.current_context().handle)
        self.context, self.gpu, self.ordinal, default = _current_gpu(self.context_handle)
        theirs = None if self.gives_numpy else foreign.library_stream(first)
        self.callers_stream = theirs or foreign.DEFAULT_STREAM
        self.handle = self.callers_stream.handle
        is_default = self.handle == foreign.LEGACY_STREAM
        self.stream = default if is_default else self.gpu.create_stream(self.callers_stream)
        self.drivers_stream, self.pool = self.stream.handle, self.gpu.memory_resource
        self.other_streams: dict[int, Any] = {}
        self.host_waits = False

    def allocate(self, nbytes: int) -> Memory:
        self._enter()
        if nbytes == 0:
            return 0, None
        buffer = self.pool.allocate(nbytes, stream=self.stream)
        return int(buffer.handle), buffer

    def upload(self, array: Array) -> Memory:
        memory = self.allocate(array.nbytes)
        if array.size:
            check(driver.cuMemcpyHtoDAsync(memory[0], array.ctypes.data, array.nbytes, self.handle))
            if _is_pinned(array):  # other memory has been read by the time the call returns
                self.stream.sync()
        return memory

    def download(self, array: DeviceArray) -> Array:
        out = np.empty(array.shape, array.dtype)
        if out.size:
            check(driver.cuMemcpyDtoHAsync(out.ctypes.data, array.address, out.nbytes, self.handle))
        self.stream.sync()
        return out

    def copy_memory(self, target: DeviceArray, source: DeviceArray) -> None:
        if source.size:
            args = target.address, source.address, source.nbytes, self.handle
            check(driver.cuMemcpyDtoDAsync(*args))
            self._let_others_wait()

    def borrow(self, name: str, value: Any) -> Borrowed:
        self._enter()
        address, shape, strides, dtype, stream, owner = foreign.describe(name, value)
        if 0 not in shape:
            self._check_address(name, address, dtype)
        if stream is None:  # its owner may reuse the memory at once, on a stream that is unknown
            self.host_waits = True
        elif stream.handle != self.handle:
            self.other_streams[stream.handle] = self.gpu.create_stream(stream)
            self.stream.wait(self.other_streams[stream.handle])
        return Borrowed((address, owner), shape, strides, dtype)

    def lend(self, array: DeviceArray) -> Any:
        return as_numba_array(array, self.context, self.callers_stream)

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        form, words = unpack(args)
        tables = []  # freed after the launch, in the stream's order
        if list in map(type, args):
            for index, word in enumerate(words):
                if type(word) is list:
                    tables.append(self.upload(np.array(unpack(word)[1], np.uint64)))
                    words[index] = tables[-1][0]
        launcher = _launchers.get((kernel, self.ordinal, form))
        if launcher is None:
            launcher = Launcher(run_unbroken(lambda: self._load(kernel, args)), words)
            _launchers[kernel, self.ordinal, form] = launcher
        launcher(grid, threads, self.drivers_stream, words)
        if self.other_streams or self.host_waits:
            self._let_others_wait()

    def synchronize(self) -> None:
        self.stream.sync()

    def describe(self) -> str:
        version = driver.cuDriverGetVersion()[1]
        return "{}, compute capability {}.{}, with a driver for CUDA {}.{}".format(
            self.gpu.name, *self.gpu.compute_capability, version // 1000, version % 1000 // 10
        )

    def _let_others_wait(self) -> None:
        """After each piece of work, not at the end of the call: an argument may be freed sooner."""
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

    def _check_address(self, name: str, address: int, dtype: DType) -> None:
        if address % dtype.itemsize:
            raise ValueError(f"{name}: expected an aligned array, got one at {address:#x}")
        status, ordinal = driver.cuPointerGetAttribute(_ORDINAL, address)
        if status or ordinal != self.ordinal:
            got = "an address that CUDA does not know" if status else f"one on GPU {ordinal}"
            raise ValueError(
                f"{name}: expected an array on the current GPU, {self.ordinal}, got {got}; "
                f"{_HOW_TO_SELECT}"
            )


def _current_handle() -> int:
    """That of this thread's context, or 0 if it has none."""
    result = driver.cuCtxGetCurrent()
    check(result)
    return int(result[1])


@functools.cache
def _current_gpu(context_handle: int) -> tuple[Any, Any, int, Any]:
    """Numba's context, and cuda.core's device, its number and its default stream.

    Asking them takes longer than a small kernel runs.
    """
    context = cuda.current_context()
    gpu = core.Device(context.device.id)
    gpu.set_current()
    return context, gpu, gpu.device_id, gpu.create_stream(foreign.DEFAULT_STREAM)


def _is_pinned(array: Array) -> bool:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return driver.cuPointerGetAttribute(attribute, array.ctypes.data)[0] == 0
