"""The `Device` of a real GPU: memory, streams and launches."""

import functools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from cuda import core
from cuda.bindings import driver
from numba import cuda

from mhc_np.arrays import Array, ArrayLike, DType
from mhc_np.kernels.cuda.runtime import foreign
from mhc_np.kernels.cuda.runtime.compiler import Grid, Kernel, compile_cubin, unpack
from mhc_np.kernels.cuda.runtime.device import Borrowed, Device
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray, Memory
from mhc_np.kernels.cuda.runtime.launching import Launch, check_status
from mhc_np.kernels.cuda.runtime.results import Result, as_numba_array, as_numba_stream
from mhc_np.kernels.cuda.runtime.tables import write_table
from mhc_np.kernels.runtime.threads import run_unbroken

_HOW_TO_SELECT = "see torch.cuda.set_device or numba.cuda.select_device"
_loaded: dict[tuple[Any, ...], Any] = {}  # compiled kernels, by kernel, GPU and signature
# The GPU and the address of each Numba array that kernels have read in place. Neither changes.
_checked: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
_NUMBAS_ARRAYS = cuda.devicearray.DeviceNDArray, Result
_ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


class Gpu(Device):
    """A `Device` that runs on the current GPU.

    All work goes on one stream: that of `first`, or else the default one. This stream waits for the
    stream of every other argument, and those wait for each of its kernels.
    """

    def __init__(self, first: ArrayLike) -> None:
        super().__init__(first)
        self.context_handle = _current_context_handle() or int(cuda.current_context().handle)
        self.context, self.gpu, self.ordinal, self.pool, default = _current_gpu(self.context_handle)
        theirs = None if self.gives_numpy else foreign.library_stream(first)
        self.callers_stream = theirs or foreign.DEFAULT_STREAM
        self.handle = self.callers_stream.handle
        is_default = self.handle == foreign.LEGACY_STREAM
        self.stream = default if is_default else self.gpu.create_stream(self.callers_stream)
        self.numbas_stream = 0 if is_default else as_numba_stream(self.callers_stream, self.context)
        self.drivers_stream = self.stream.handle
        self.other_streams: dict[int, Any] = {}  # of the arguments, by handle
        # `host_waits` is set once an argument names no stream. `current_on_thread` is the thread
        # on which this GPU is known to be current, or 0 if that must be checked again.
        self.host_waits, self.current_on_thread = False, threading.get_ident()

    def allocate(self, nbytes: int) -> Memory:
        if threading.get_ident() != self.current_on_thread:
            self._make_current()
        if nbytes == 0:
            return 0, None
        try:
            buffer = self.pool.allocate(nbytes, stream=self.stream)
        except RuntimeError:  # perhaps a graph capture; asking first would slow every call
            self._refuse_capture("this call allocates memory")
            raise
        return int(buffer.handle), buffer

    def upload(self, array: Array) -> Memory:
        memory = self.allocate(array.nbytes)
        if array.size:
            check_status(
                driver.cuMemcpyHtoDAsync(memory[0], array.ctypes.data, array.nbytes, self.handle)
            )
            if _is_pinned(array):  # only pinned memory may still be read after the call returns
                self.stream.sync()
        return memory

    def download(self, array: DeviceArray) -> Array:
        out = np.empty(array.shape, array.dtype)
        if out.size:
            check_status(
                driver.cuMemcpyDtoHAsync(out.ctypes.data, array.address, out.nbytes, self.handle)
            )
        self.stream.sync()
        self.current_on_thread = 0
        return out

    def copy_memory(self, target: DeviceArray, source: DeviceArray) -> None:
        if source.size:
            self._make_current()
            args = target.address, source.address, source.nbytes, self.handle
            check_status(driver.cuMemcpyDtoDAsync(*args))
            self.let_others_wait()

    def take(self, name: str, value: ArrayLike) -> DeviceArray:
        """As in `Device`, but a Numba array on this stream is checked only the first time."""
        if type(value) not in _NUMBAS_ARRAYS or value.stream is not self.numbas_stream:
            return super().take(name, value)
        if threading.get_ident() != self.current_on_thread:
            self._make_current()
        checked = getattr(value, "checked", None) or _checked.get(value)
        if checked and checked[0] == self.ordinal:
            return DeviceArray(self, (checked[1], value), value.shape, value.dtype)
        array = super().take(name, value)
        if array.owner is value:
            _checked[value] = self.ordinal, array.address
        return array

    def borrow(self, name: str, value: Any) -> Borrowed:
        """Check a user's device array, and order this call's stream after the array's own."""
        if threading.get_ident() != self.current_on_thread:
            self._make_current()
        address, shape, strides, dtype, stream, owner = foreign.describe(name, value, self.handle)
        if 0 not in shape:
            self._check_address(name, address, dtype)
        if stream is None:  # its owner may reuse the memory at once, on a stream that is unknown
            self._refuse_capture(f"{name} names no CUDA stream, so this call waits for the GPU")
            self.host_waits = True
        elif stream.handle != self.handle:
            if not _is_capturing(stream.handle):
                self._refuse_capture(f"{name} is on a CUDA stream outside the capture")
            self.other_streams[stream.handle] = self.gpu.create_stream(stream)
            self.stream.wait(self.other_streams[stream.handle])
        return Borrowed((address, owner), shape, strides, dtype)

    def lend(self, array: DeviceArray) -> Any:
        self.current_on_thread = 0  # the user's code runs next, and may select another GPU
        result = as_numba_array(array, self.context, self.numbas_stream)
        result.checked = self.ordinal, array.address
        return result

    def launch(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> None:
        self.bind(kernel, grid, threads, args)()

    def bind(
        self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]
    ) -> Callable[[], None]:
        arrays = [  # the function keeps the tables alive
            write_table(arg) if type(arg) is list else arg
            for arg in args
            if type(arg) in (DeviceArray, list)
        ]
        launch = self.prepare(kernel, grid, threads, args)
        return lambda: launch(self, [array.address for array in arrays])

    def prepare(self, kernel: Kernel, grid: Grid, threads: int, args: tuple[Any, ...]) -> Launch:
        key = kernel, self.ordinal, unpack(args)[0]
        if key not in _loaded:
            _loaded[key] = run_unbroken(lambda: self._load(kernel, args))
        # CUDA takes a kernel's handle wherever it asks for a function's.
        return Launch(driver.CUfunction(int(_loaded[key].handle)), grid, threads, args)

    def synchronize(self) -> None:
        self.stream.sync()

    def describe(self) -> str:
        version = driver.cuDriverGetVersion()[1]
        return "{}, compute capability {}.{}, with a driver for CUDA {}.{}".format(
            self.gpu.name, *self.gpu.compute_capability, version // 1000, version % 1000 // 10
        )

    def let_others_wait(self) -> None:
        """Make the arguments' other streams, and the host if need be, wait for the work so far.

        This follows each launch, since an argument may be freed before the call ends.
        """
        for other in self.other_streams.values():
            other.wait(self.stream)
        if self.host_waits:
            self.stream.sync()

    def _make_current(self) -> None:
        """Make this GPU current if the thread has none, and raise if it has another.

        A pullback may run on another thread than the forward pass, such as PyTorch's own.
        """
        current = _current_context_handle()
        if not current:
            self.gpu.set_current()
        elif current != self.context_handle:
            raise RuntimeError(
                f"backend: expected GPU {self.gpu.device_id}, on which this pass began, to be "
                f"current, got another; {_HOW_TO_SELECT}"
            )
        self.current_on_thread = threading.get_ident()

    def _refuse_capture(self, reason: str) -> None:
        """Raise if a CUDA graph is being captured, before anything has invalidated the capture."""
        if _is_capturing(self.handle):
            raise RuntimeError(
                f"backend: 'cuda' cannot be captured in a CUDA graph here, because {reason}; "
                "make the call outside the capture"
            ) from None

    def _load(self, kernel: Kernel, args: tuple[Any, ...]) -> Any:
        """Compile a kernel for this GPU, or read it from the cache, and load it."""
        self._make_current()  # Numba compiles the functions that a kernel calls for the current GPU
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


def _current_context_handle() -> int:
    """The handle of this thread's CUDA context, or 0 if it has none."""
    result = driver.cuCtxGetCurrent()
    check_status(result)
    return int(result[1])


@functools.cache
def _current_gpu(context_handle: int) -> tuple[Any, Any, int, Any, Any]:
    """Numba's context, and cuda.core's device with its number, pool and default stream.

    They are cached for each context, since asking for them takes longer than a small kernel runs.
    """
    context = cuda.current_context()
    gpu = core.Device(context.device.id)
    gpu.set_current()
    default = gpu.create_stream(foreign.DEFAULT_STREAM)
    return context, gpu, gpu.device_id, gpu.memory_resource, default


def _is_capturing(stream_handle: int) -> bool:
    status, capture = driver.cuStreamIsCapturing(stream_handle)
    return not status and capture != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def _is_pinned(array: Array) -> bool:
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return driver.cuPointerGetAttribute(attribute, array.ctypes.data)[0] == 0
