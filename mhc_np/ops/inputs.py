"""Checks of a layer's arguments, and the way between the user's leading axes and one token axis."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import (
    Array,
    ArrayLike,
    DType,
    Shape,
    as_computed,
    as_float,
    as_gradient,
    as_shaped,
    cast,
    compute_type,
    quiet,
)
from mhc_np.params import HeadParams, LayerParams, Mappings


class Coefficients(NamedTuple):
    values: Array  # one entry for each token
    given_shape: Shape


class Streams:
    """The checked streams, against which every other argument is checked."""

    __slots__ = ("compute_type", "leading", "n", "values", "width")

    def __init__(self, x: ArrayLike) -> None:
        array = as_float("x", x)
        if array.ndim < 2 or 0 in array.shape[-2:]:
            raise ValueError(f"x: expected shape (..., n, C) with n, C >= 1, got {array.shape}")
        self.leading: Shape = array.shape[:-2]
        self.n, self.width = array.shape[-2:]
        self.values: Array = array.reshape(-1, self.n, self.width)
        self.compute_type = compute_type(array.dtype)

    def restore(self, array: Array) -> Array:
        """Give a result the leading axes of x."""
        return array.reshape(self.leading + array.shape[1:])

    def vector(self, name: str, value: ArrayLike) -> Array:
        """Check an argument with C values for each token."""
        shape = (*self.leading, self.width)
        array = as_shaped(name, value, shape, self.values.dtype, "x's without the stream axis")
        return array.reshape(-1, self.width)

    def gradient(self, name: str, value: ArrayLike, *trailing: int) -> Array:
        """Check the gradient of a result that has the streams' type."""
        array = as_gradient(name, value, self.leading + trailing, self.values.dtype)
        return array.reshape(-1, *trailing)

    def coefficients(self, name: str, value: ArrayLike, *trailing: int) -> Coefficients:
        array = cast(as_float(name, value), self.compute_type)
        full = self.leading + trailing
        if array.shape == full:
            return Coefficients(array.reshape(-1, *trailing), full)
        if array.shape[-len(trailing) :] != trailing or not _broadcasts(array.shape, full):
            raise ValueError(
                f"{name}: expected shape {full}, or {trailing} after leading axes that "
                f"broadcast to {self.leading}, got {array.shape}"
            )
        values = np.ascontiguousarray(np.broadcast_to(array, full))
        return Coefficients(values.reshape(-1, *trailing), array.shape)

    def sum_back(self, grad: Array, coefficients: Coefficients) -> Array:
        """Give the gradient of `coefficients` the shape in which they came."""
        return sum_to_shape(self.restore(grad), coefficients.given_shape)

    def params(self, params: Any, name: str = "params") -> LayerParams:
        """Check a layer's parameters. The result has one scale for each logit."""
        weight, bias, scale = as_tuple(name, params, LayerParams._fields)
        n, dtype = self.n, self.compute_type
        m = n * n + 2 * n
        bias = as_shaped(f"{name}.bias", bias, (m,), dtype, "(n² + 2n,) for the n streams of x")
        if weight is None and scale is None:
            return LayerParams(None, bias, None)
        weight = as_shaped(
            f"{name}.weight", weight, (m, n * self.width), dtype, "(n² + 2n, n·C) for this x"
        )
        scale = as_shaped(f"{name}.scale", scale, (3,), dtype, "one each for pre, post and res")
        return LayerParams(weight, bias, scale[_part_of_each_logit(n)])

    def head(self, head: Any) -> HeadParams:
        """Check a head's parameters. The result has one scale for each logit."""
        weight, bias, scale = as_tuple("head", head, HeadParams._fields)
        n, dtype = self.n, self.compute_type
        return HeadParams(
            as_shaped("head.weight", weight, (n, n * self.width), dtype, "(n, n·C) for this x"),
            as_shaped("head.bias", bias, (n,), dtype, "(n,) for the n streams of x"),
            as_shaped("head.scale", scale, (1,), dtype, "one for all the logits").repeat(n),
        )


@quiet
def sum_scale_gradient(grad: Array, n: int) -> Array:
    """From the gradient of each logit's scale to those of the three scales."""
    return np.add.reduceat(grad, (0, n, 2 * n))


def as_tuple(name: str, value: Any, fields: tuple[str, ...]) -> Any:
    if isinstance(value, tuple | list) and len(value) == len(fields):
        return value
    got = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
    raise TypeError(f"{name}: expected a tuple ({', '.join(fields)}), got {got}")


def as_square(name: str, value: ArrayLike) -> Array:
    z = as_computed(name, value)
    if z.ndim < 2 or z.shape[-1] != z.shape[-2] or z.shape[-1] == 0:
        raise ValueError(
            f"{name}: expected square matrices, shape (..., n, n) with n >= 1, got {z.shape}"
        )
    return z


def as_mappings_gradient(name: str, grad: Any, leading: Shape, n: int, dtype: DType) -> Mappings:
    pre, post, res = (None,) * 3 if grad is None else as_tuple(name, grad, Mappings._fields)
    return Mappings(
        as_gradient(f"{name}.pre", pre, (*leading, n), dtype).reshape(-1, n),
        as_gradient(f"{name}.post", post, (*leading, n), dtype).reshape(-1, n),
        as_gradient(f"{name}.res", res, (*leading, n, n), dtype).reshape(-1, n, n),
    )


def restore_mappings(mappings: Mappings, leading: Shape) -> Mappings:
    return Mappings(*(array.reshape(leading + array.shape[1:]) for array in mappings))


def count_streams(name: str, logits: Array) -> int:
    """The n for which the last axis has n² + 2n entries."""
    m = logits.shape[-1] if logits.ndim else 0
    n = math.isqrt(m + 1) - 1
    if n == 0 or n * n + 2 * n != m:
        raise ValueError(
            f"{name}: expected shape (..., n² + 2n), so 3, 8, 15, 24, ... entries on the last "
            f"axis, got {logits.shape}"
        )
    return n


def sum_to_shape(grad: Array, shape: Shape) -> Array:
    """The gradient of broadcasting an array of `shape`."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    with np.errstate(all="ignore"):
        return grad.sum(axes, dtype=np.float64).astype(grad.dtype).reshape(shape)


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(given in (1, wanted) for given, wanted in pairs)


@functools.cache
def _part_of_each_logit(n: int) -> Array:
    return np.repeat(np.arange(3), (n, n, n * n))
