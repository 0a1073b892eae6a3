"""Where another library's device array lies, and on which stream its owner works."""

import sys
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import DType, Shape, bfloat16
from mhc_np.kernels.cuda.elementwise import contiguous_steps

LEGACY_STREAM = 1  # CUDA's name for the default stream, which libraries also write as 0


class Stream(NamedTuple):
    handle: int
    owner: Any  # keeps the handle valid

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Foreign(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    stream: Stream | None  # None: the array is ready
    owner: Any  # keeps the address valid


def describe(name: str, value: Any) -> Foreign:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _describe_tensor(name, value, torch)

    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name}: expected a plain array, got a masked one; mask logits with -inf")
    # The interface has no name for bfloat16.
    dtype = getattr(value, "dtype", None)
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    strides = interface.get("strides") or [dtype.itemsize * s for s in contiguous_steps(shape)]
    stream = _stream_of(value, interface.get("stream"))
    return Foreign(interface["data"][0] or 0, shape, tuple(map(int, strides)), dtype, stream, value)


def _describe_tensor(name: str, tensor: Any, torch: Any) -> Foreign:
    """A tensor's array interface has no stream, and is refused if it requires a gradient."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, got one with layout {tensor.layout}")
    type_name = str(tensor.dtype).removeprefix("torch.")
    if type_name not in ("float64", "float32", "float16", "bfloat16"):
        raise TypeError(
            f"{name}: expected a device array of float64, float32, float16 or bfloat16, "
            f"got a tensor of {type_name}"
        )
    dtype = bfloat16() if type_name == "bfloat16" else np.dtype(type_name)
    tensor, current = tensor.detach().resolve_neg(), torch.cuda.current_stream(tensor.device)
    strides = tuple(dtype.itemsize * step for step in tensor.stride())
    stream = Stream(current.cuda_stream or LEGACY_STREAM, current)
    return Foreign(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, stream, tensor)


def _stream_of(value: Any, handle: int | None) -> Stream | None:
    if getattr(value, "__cuda_ndarray__", False):  # Numba, whose None is the default stream
        return Stream(handle or LEGACY_STREAM, value.stream)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        current = cupy.cuda.get_current_stream()
        return Stream(current.ptr or LEGACY_STREAM, current)
    return Stream(handle, value) if handle else None
