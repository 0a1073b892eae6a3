"""Results as Numba device arrays that also speak DLPack, which alone can describe bfloat16."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda import core
from cuda.bindings import driver
from cuda.core.utils import StridedMemoryView
from numba import cuda

from mhc_np.arrays import DLPACK_CUDA, Array, DType, Shape
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.elementwise import contiguous_steps
from mhc_np.kernels.cuda.runtime.foreign import DEFAULT_STREAM, LEGACY_STREAM, Stream, numba_stream

_NO_WAITING = -1  # the stream by which a DLPack consumer asks for no synchronisation


class Result(cuda.devicearray.DeviceNDArray):
    """A result on the GPU, as the user gets it.

    Its kernel may not have finished, so every way to reach its values is ordered with its stream.
    """

    checked: tuple[int, int] | None = None  # its GPU and address, unless it is a view

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # For the default stream Numba writes None, which tells others that they need not wait.
        return super().__cuda_array_interface__ | {"stream": numba_stream(self).handle}

    def reshape(self, *shape: Any, **options: Any) -> "Result":
        return super().reshape(*shape, **options).bind(self.stream)

    # Numba makes these views of its own class, which has no DLPack.

    def squeeze(self, *args: Any, **options: Any) -> "Result":
        return _as_result(super().squeeze(*args, **options))

    def view(self, dtype: Any) -> "Result":
        return _as_result(super().view(dtype))

    def split(self, *args: Any, **options: Any) -> Iterator["Result"]:
        return map(_as_result, super().split(*args, **options))

    def transpose(self, axes: Any = None) -> "Result":
        return _as_result(super().transpose(axes))

    def copy_to_host(self, ary: Array | None = None, stream: Any = 0) -> Array:
        host = super().copy_to_host(ary, stream)
        if self.stream and not stream:
            self.stream.synchronize()
        return host

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.gpu_data.context.device.id

    def __dlpack__(self, *, stream: Any = None, dl_device: Any = None, **options: Any) -> Any:
        """Export through DLPack, after making the consumer's `stream` wait for this array's."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"dl_device: expected {self.__dlpack_device__()}, got {dl_device}")
        ours, theirs = numba_stream(self), Stream(int(stream or LEGACY_STREAM), None)
        if theirs.handle not in (ours.handle, _NO_WAITING):
            with self._on_its_gpu() as gpu:
                gpu.create_stream(theirs).wait(gpu.create_stream(ours))
        if self.size:
            address = self.device_ctypes_pointer.value
            buffer = core.Buffer.from_handle(address, self.alloc_size, owner=self)
        else:  # a null address would not say which GPU it is on
            with self._on_its_gpu() as gpu:
                buffer = gpu.allocate(1, stream=gpu.create_stream(DEFAULT_STREAM))
        steps = tuple(stride // self.dtype.itemsize for stride in self.strides)
        view = StridedMemoryView.from_buffer(buffer, self.shape, steps, dtype=self.dtype)
        return view.__dlpack__(**options)

    @contextlib.contextmanager
    def _on_its_gpu(self) -> Iterator[Any]:
        context = self.gpu_data.context
        context.push()
        try:
            yield core.Device(context.device.id)
        finally:
            context.pop()


def as_numba_array(array: DeviceArray, context: Any, stream: Any) -> Result:
    """Wrap an array as a `Result` on `stream`, without running Numba's slow constructor."""
    result = Result.__new__(Result)
    result.__dict__.update(_attributes(array.shape, array.dtype))
    address = driver.CUdeviceptr(array.address)
    result.gpu_data = cuda.MemoryPointer(context, address, array.nbytes, owner=array.owner)
    result.stream = stream
    return result


@functools.lru_cache(maxsize=256)
def _attributes(shape: Shape, dtype: DType) -> dict[str, Any]:
    """The attributes that Numba's constructor gives any array of this shape and type."""
    strides = tuple(dtype.itemsize * step for step in contiguous_steps(shape))
    return dict(vars(Result(shape, strides, dtype, gpu_data="set by the caller")))


def _as_result(array: Any) -> Result:
    array.__class__ = Result
    return array


def as_numba_stream(stream: Stream, context: Any) -> Any:
    """Wrap a stream for Numba.

    The wrapper keeps the handle valid, because results computed from a result are freed on it too.
    """
    if isinstance(stream.owner, cuda.cudadrv.driver.Stream):
        return stream.owner
    external = context.create_external_stream(stream.handle)
    external.owner = stream.owner
    return external
