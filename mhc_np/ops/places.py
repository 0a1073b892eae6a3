"""Defines `Place`, which hides whether a call's arrays lie on the host or on a GPU."""

import functools
import importlib
import importlib.util
from typing import Any, Protocol

import numpy as np

from mhc_np.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    DType,
    Shape,
    as_float,
    as_writable,
    cast,
    compute_type,
    is_on_device,
    quiet,
)
from mhc_np.kernels.runtime.threads import run_unbroken
from mhc_np.ops.backends import MANY_VALUES, REFERENCE, select_backend


class Place(Protocol):
    """Takes a call's arguments, makes small arrays beside them, and gives the results back.

    Between `take` and `give`, an array on a GPU has shape, dtype, reshape, astype and copy, but no
    arithmetic.
    """

    def take(self, name: str, value: ArrayLike) -> Array:
        """Check an argument, and return it as a C-contiguous float array."""

    def give(self, array: Array) -> Array:
        """Return a result in the form that the user gets."""

    def open_output(self, name: str, value: Any) -> tuple[Shape, DType, Array | None]:
        """Check an array that is to be written.

        Returns its shape, its type, and its memory, or None if kernels cannot write to that.
        """

    def copy_into(self, output: Any, array: Array) -> None:
        """Write an array of the same size into what `open_output` has accepted."""

    def overlap(self, first: Array, second: Array) -> bool:
        """True if the two arrays may share memory."""

    def same_start(self, first: Array, second: Array) -> bool:
        """True if the two arrays begin at the same address."""

    def constant(self, array: Array) -> Array:
        """Bring a small, read-only table of the package here. A GPU keeps it for later calls."""

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        """Make an array that is filled with `value`."""

    def divide(self, array: Array, divisor: float) -> Array:
        """Divide in float64, and return float64."""

    def broadcast(self, array: Array, shape: Shape) -> Array:
        """Broadcast the array to `shape`, as a contiguous copy."""

    def sum_to_shape(self, array: Array, shape: Shape) -> Array:
        """Sum the array down to `shape`. This is the backward pass of `broadcast`."""

    def expand(self, h: Array, n: int) -> Array:
        """Copy (tokens, C) into n streams, (tokens, n, C)."""

    def sum_streams(self, x: Array) -> Array:
        """Sum (tokens, n, C) to (tokens, C), with bits that do not depend on the batch."""


class Host:
    """The `Place` of NumPy's arrays."""

    take = staticmethod(as_float)

    def give(self, array: Array) -> Array:
        return array

    def open_output(self, name: str, value: Any) -> tuple[Shape, DType, Array | None]:
        array = as_writable(name, value)
        usable = array.flags.carray and array.dtype.isnative
        return array.shape, np.dtype(array.dtype.type), array if usable else None

    def copy_into(self, output: Any, array: Array) -> None:
        target = as_writable("out", output)
        target[...] = array.reshape(target.shape)

    def overlap(self, first: Array, second: Array) -> bool:
        if first.flags.owndata and second.flags.owndata:  # several times quicker to tell
            return first is second
        return np.may_share_memory(first, second)

    def same_start(self, first: Array, second: Array) -> bool:
        return first is second or np.may_share_memory(first.ravel()[:1], second.ravel()[:1])

    def constant(self, array: Array) -> Array:
        return array

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    @quiet
    def divide(self, array: Array, divisor: float) -> Array:
        return cast(array, FLOAT64) / divisor

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return np.broadcast_to(array, shape).copy()

    def sum_to_shape(self, array: Array, shape: Shape) -> Array:
        if array.shape == shape:
            return array
        padded = (1,) * (array.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
        with np.errstate(all="ignore"):
            return array.sum(axes, dtype=np.float64).astype(array.dtype).reshape(shape)

    def expand(self, h: Array, n: int) -> Array:
        return np.repeat(h[:, None], n, 1)

    @quiet
    def sum_streams(self, x: Array) -> Array:
        backend, dtype = select_backend("auto", x, x.size >= MANY_VALUES), compute_type(x.dtype)
        if backend is not REFERENCE:  # which adds in the same order
            return backend.aggregate(x, np.ones(x.shape[:2], dtype))
        total = np.zeros((len(x), x.shape[2]), dtype)
        for stream in range(x.shape[1]):
            total += x[:, stream]
        return cast(total, x.dtype)


HOST: Place = Host()


def open_place(backend: str, first: ArrayLike) -> Place:
    """Choose the place of a call, from its `backend` and its first array."""
    if isinstance(backend, str) and (
        backend == "cuda" or (backend == "auto" and is_on_device(first))
    ):
        return _device_type()(first)
    return HOST


def place_of(array: Any) -> Place:
    """The place of an array that has already been taken or computed."""
    return HOST if isinstance(array, np.ndarray) else array.device


def give_all(kind: Any, arrays: Any) -> Any:
    """Give each array to the user, in a named tuple of that `kind`. Any None stays None."""
    if arrays is None:
        return None
    return kind(*[None if a is None else place_of(a).give(a) for a in arrays])


@functools.cache
def _device_type() -> Any:
    """Import the GPU's runtime, and return the class of its `Place`."""
    if importlib.util.find_spec("numba_cuda") is None:
        raise RuntimeError(
            "backend: 'cuda' needs the package numba-cuda. In a clone of mhc-np, run: "
            'pip install ".[cuda13]", or ".[cuda12]" if the driver is for CUDA 12'
        )
    return run_unbroken(
        lambda: importlib.import_module("mhc_np.kernels.cuda.runtime.start").device_type()
    )
