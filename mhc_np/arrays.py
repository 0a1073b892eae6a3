"""From whatever the user passed to contiguous NumPy arrays of a known type and shape."""

import functools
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
_NATIVE_FLOATS = {FLOAT32, FLOAT64}  # and the 16-bit types, once they have been seen

DLPACK_CUDA = 2  # DLPack's number for an NVIDIA GPU

# Turns the argument of a name into a float array: `as_float`, or a GPU's like of it.
Take = Callable[[str, ArrayLike], Array]

P = ParamSpec("P")
R = TypeVar("R")


def quiet(function: Callable[P, R]) -> Callable[P, R]:
    """Run without NumPy's floating-point warnings: masks and NaN tokens are valid input."""

    @functools.wraps(function)
    def quietly(*args: P.args, **kwargs: P.kwargs) -> R:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quietly


def is_float(dtype: DType) -> bool:
    return dtype.char in "efd" or dtype.name == "bfloat16"


def bfloat16() -> DType:
    return np.dtype(
        import_extra("ml_dtypes", extra="bfloat16", purpose="A bfloat16 tensor").bfloat16
    )


def is_on_device(value: ArrayLike) -> bool:
    """Whether `value` lies on an NVIDIA GPU."""
    if type(value) is np.ndarray:
        return False
    if hasattr(value, "__cuda_ndarray__"):
        return True
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.is_cuda
    if hasattr(value, "__cuda_array_interface__"):
        return True
    try:  # JAX has no such interface in bfloat16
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
    return cast(array, FLOAT32) if array.dtype.itemsize == 2 else array


def as_float(name: str, value: ArrayLike) -> Array:
    """Return `value` as an aligned, C-contiguous float array in native byte order."""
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
    """A view of a NumPy array or a PyTorch tensor, through which to write it."""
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
    """PyTorch would not know that such a tensor had been written."""
    if getattr(value, "requires_grad", False):
        raise ValueError(f"{name}: expected a tensor outside autograd, got one that requires grad")


def _as_numpy(name: str, value: ArrayLike) -> Array:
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
