"""Converts whatever the user passed to contiguous NumPy arrays of a known type and shape.

The `name` that many functions take is that of the user's argument, for error messages.
"""

import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import numpy.typing as npt

from mhc_np.extras import import_extra

Array = npt.NDArray[Any]
# Arrays, nested lists and other frameworks' tensors share no type that a checker could use.
ArrayLike = Any
DType = np.dtype[Any]
Shape = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
# The types that `as_float` passes through unchanged. It adds a 16-bit type on first seeing it.
_NATIVE_FLOATS = {FLOAT32, FLOAT64}

DLPACK_CUDA = 2  # DLPack's number for an NVIDIA GPU

# ``take(name, value)`` makes a float array of an argument: `as_float`, or its GPU counterpart.
Take = Callable[[str, ArrayLike], Array]

P = ParamSpec("P")
R = TypeVar("R")


def quiet(function: Callable[P, R]) -> Callable[P, R]:
    """Silence NumPy's floating-point warnings in `function`: masks and NaN are valid input."""
    return np.errstate(all="ignore")(function)


def is_float(dtype: DType) -> bool:
    """True for float16, bfloat16, float32 and float64."""
    return dtype.char in "efd" or dtype.name == "bfloat16"


def bfloat16() -> DType:
    """The bfloat16 type, which needs the optional package ml_dtypes."""
    return np.dtype(
        import_extra("ml_dtypes", extra="bfloat16", purpose="A bfloat16 tensor").bfloat16
    )


def is_on_device(value: ArrayLike) -> bool:
    """True if `value` is an array, of any library, that lies on an NVIDIA GPU."""
    if type(value) is np.ndarray:
        return False
    if hasattr(value, "__cuda_ndarray__"):
        return True
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.is_cuda
    if hasattr(value, "__cuda_array_interface__"):
        return True
    try:  # JAX's bfloat16 arrays have no __cuda_array_interface__
        return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA
    except (BufferError, TypeError):  # JAX's arrays, if on several devices or deleted
        return any(device.platform == "gpu" for device in getattr(value, "devices", tuple)())


def compute_type(dtype: DType) -> DType:
    """The type of the arithmetic, and of coefficients, for streams of `dtype`."""
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def cast(array: Array, dtype: DType) -> Array:
    """Round to `dtype`. What is too large for it becomes infinite, without a warning."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def widen(array: Array) -> Array:
    """Convert a 16-bit array to float32. Any other array is returned as it is."""
    if array.dtype.itemsize != 2:
        return array
    if array.size < 2**12 or array.dtype.char == "e" or type(array) is not np.ndarray:
        return cast(array, FLOAT32)
    # bfloat16 is the top of a float32, and this shift is more than twice as fast as the cast.
    return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(FLOAT32)


def as_float(name: str, value: ArrayLike) -> Array:
    """Return `value` as an aligned, C-contiguous float array in native byte order.

    Integers, lists and tuples become float64. Float arrays keep their type.
    """
    if type(value) is np.ndarray and value.dtype in _NATIVE_FLOATS:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    array = _as_numpy(name, value)
    if array.dtype.kind not in "iu" and not is_float(array.dtype):
        got = "None" if value is None else f"{type(value).__name__} of {array.dtype}"
        raise TypeError(
            f"{name}: expected an array of float64, float32, float16, bfloat16 or integers, "
            f"got {got}"
        )
    if array.dtype.kind in "iu" or isinstance(value, list | tuple):
        dtype = FLOAT64
    else:
        dtype = np.dtype(array.dtype.type)
        _NATIVE_FLOATS.add(dtype)
    return np.require(array, dtype, ("C", "A"))


def as_computed(name: str, value: ArrayLike, take: Take = as_float) -> Array:
    """Like `as_float`, with 16-bit types widened to float32."""
    return widen(take(name, value))


def as_shaped(
    name: str, value: ArrayLike, shape: Shape, dtype: DType, meaning: str, take: Take = as_float
) -> Array:
    """Return `value` as an array of exactly `shape`, which `meaning` explains in an error.

    The result has type `dtype` if it came so, and otherwise the type computed with: a float32
    argument beside bfloat16 streams is not rounded on the way in.
    """
    array = take(name, value)
    if array.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, {meaning}, got {array.shape}")
    return array if array.dtype == dtype else cast(array, compute_type(dtype))


def as_writable(name: str, value: ArrayLike) -> Array:
    """Return a writable NumPy view of `value`, which must be an array or a PyTorch tensor."""
    if type(value) is np.ndarray and value.flags.carray:  # contiguous, aligned and writable
        return value
    torch = sys.modules.get("torch")
    if not isinstance(value, (np.ndarray, torch.Tensor) if torch else np.ndarray):
        raise TypeError(f"{name}: expected an array to write into, got {type(value).__name__}")
    check_outside_autograd(name, value)
    array = _as_numpy(name, value)
    repeats = any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    if not array.flags.writeable or (repeats and array.size):
        raise ValueError(f"{name}: expected a writable array, got a read-only or broadcast one")
    return array


def check_outside_autograd(name: str, value: ArrayLike) -> None:
    """Refuse to write into a tensor that requires grad: autograd cannot follow the write."""
    if getattr(value, "requires_grad", False):
        raise ValueError(f"{name}: expected a tensor outside autograd, got one that requires grad")


def announce_write(value: ArrayLike) -> None:
    """Tell PyTorch that a tensor is about to change, so that autograd will not use it as saved."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        torch.autograd.graph.increment_version(value)


def _as_numpy(name: str, value: ArrayLike) -> Array:
    """Convert a value on the CPU to a NumPy array, without a copy where that is possible."""
    if is_on_device(value):
        raise TypeError(
            f"{name}: expected an array on the CPU, got one on a GPU; only the backend 'cuda' "
            "takes those, and 'auto' chooses it by the first array"
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise TypeError(f"{name}: expected an array on the CPU, got one on {value.device}")
        value = value.detach()
        if value.dtype == torch.bfloat16:
            return value.view(torch.int16).numpy().view(bfloat16())
    elif type(value).__name__ == "MaskedArray":
        raise TypeError(f"{name}: expected a plain array, got a masked one; mask logits with -inf")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{name}: expected a rectangular array on the CPU, got a {type(value).__name__} "
            f"that NumPy cannot read as one ({error})"
        ) from error
