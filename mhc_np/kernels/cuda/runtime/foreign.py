"""Describes another library's device array: where it lies, and on which stream its owner works."""

import sys
from typing import Any, NamedTuple

import numpy as np
from cuda.core.utils import StridedMemoryView

from mhc_np.arrays import DType, Shape, bfloat16
from mhc_np.kernels.cuda.runtime.elementwise import contiguous_steps

LEGACY_STREAM = 1  # CUDA's name for the default stream, which libraries also write as 0
_PER_THREAD_STREAM = 2


class Stream(NamedTuple):
    """A CUDA stream of any library, in a form that cuda.core accepts."""

    handle: int
    owner: Any  # keeps the handle valid

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


DEFAULT_STREAM = Stream(LEGACY_STREAM, None)


class ForeignArray(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    stream: Stream | None  # None if its owner names no stream, so there is none to wait for
    owner: Any  # keeps the address valid


def describe(name: str, value: Any, reader: int = LEGACY_STREAM) -> ForeignArray:
    """Describe a device array of any library. `reader` is the stream that will read it."""
    if hasattr(value, "__cuda_ndarray__"):
        # Numba's array interface calls a broadcast contiguous, and fails on managed views.
        pointer = value.ctypes.data if isinstance(value, np.ndarray) else _numba_pointer(value)
        return ForeignArray(
            pointer, value.shape, value.strides, value.dtype, numba_stream(value), value
        )
    if _is_instance(value, "torch", "Tensor"):
        return _describe_tensor(name, value)

    stream, interface = library_stream(value), _interface_of(value)
    if stream is None and interface.get("stream") is None and hasattr(value, "__dlpack__"):
        return _describe_by_dlpack(name, value, reader)
    if interface.get("mask") is not None:
        raise TypeError(f"{name}: expected a plain array, got a masked one; mask logits with -inf")
    # The interface has no name for bfloat16.
    dtype = getattr(value, "dtype", None)
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or [dtype.itemsize * s for s in contiguous_steps(shape)]
    if stream is None and interface.get("stream") is not None:
        stream = _stream(interface["stream"], value)
    return ForeignArray(
        interface["data"][0] or 0, shape, tuple(map(int, strides)), dtype, stream, value
    )


def library_stream(value: Any) -> Stream | None:
    """The stream of a Numba array, or the current one of PyTorch or CuPy; None for other arrays.

    The result does not keep the array alive.
    """
    if hasattr(value, "__cuda_ndarray__"):
        return numba_stream(value)
    if _is_instance(value, "torch", "Tensor"):
        current = sys.modules["torch"].cuda.current_stream(value.device)
        return _stream(current.cuda_stream, current)
    if _is_instance(value, "cupy", "ndarray"):
        current = sys.modules["cupy"].cuda.get_current_stream()
        return _stream(current.ptr, current)
    return None


def is_read_only(value: Any) -> bool:
    """True if the array says that it is read-only, or has no way to say that it is writable."""
    if hasattr(value, "__cuda_ndarray__") or _is_instance(value, "torch", "Tensor"):
        return False
    interface = _interface_of(value)  # not every version of DLPack can say
    return not interface or bool(interface["data"][1])


def numba_stream(array: Any) -> Stream:
    bound = getattr(array, "stream", None)
    return _stream(int(bound.handle), bound) if bound else DEFAULT_STREAM


def _describe_tensor(name: str, tensor: Any) -> ForeignArray:
    """Describe a PyTorch tensor from its own attributes.

    Its array interface has no stream, and raises if the tensor requires a gradient.
    """
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"{name}: expected a dense tensor, got one with layout {tensor.layout}")
    type_name = str(tensor.dtype).removeprefix("torch.")
    if type_name not in ("float64", "float32", "float16", "bfloat16"):
        raise TypeError(
            f"{name}: expected a device array of float64, float32, float16 or bfloat16, "
            f"got a tensor of {type_name}"
        )
    dtype = bfloat16() if type_name == "bfloat16" else np.dtype(type_name)
    stream, tensor = library_stream(tensor), tensor.detach().resolve_neg()
    strides = tuple(dtype.itemsize * step for step in tensor.stride())
    return ForeignArray(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, stream, tensor)


def _describe_by_dlpack(name: str, value: Any, reader: int) -> ForeignArray:
    """Describe an array through DLPack, by which its owner makes `reader` wait for the values.

    A JAX array needs that, since it may still be being computed.
    """
    try:
        view = StridedMemoryView.from_dlpack(value, reader)
    except BufferError as error:
        raise TypeError(
            f"{name}: expected an array that lies whole on one GPU, got a {type(value).__name__} "
            f"that DLPack cannot export ({error})"
        ) from error
    steps = view.strides or contiguous_steps(view.shape)
    strides = tuple(view.dtype.itemsize * step for step in steps)
    return ForeignArray(view.ptr, view.shape, strides, view.dtype, None, view)


def _interface_of(value: Any) -> dict[str, Any]:
    """The CUDA array interface, or {}. JAX has none for bfloat16, or across several GPUs."""
    return getattr(value, "__cuda_array_interface__", {})


def _numba_pointer(array: Any) -> int:
    return array.device_ctypes_pointer.value or 0


def _stream(handle: int, owner: Any) -> Stream:
    """The `Stream` of a handle. The default stream stands in for the per-thread one.

    The per-thread stream differs between threads, and the default is ordered with all of them.
    """
    return DEFAULT_STREAM if handle <= _PER_THREAD_STREAM else Stream(handle, owner)


def _is_instance(value: Any, module: str, kind: str) -> bool:
    """True if `value` is of the class `kind` in `module`, which is not imported for this."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, kind))
