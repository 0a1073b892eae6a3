"""Checks of a layer's arguments, and the way between the user's leading axes and one token axis."""

import math
from typing import Any, NamedTuple

from mhc_np.arrays import (
    Array,
    ArrayLike,
    DType,
    Shape,
    as_computed,
    as_shaped,
    cast,
    compute_type,
)
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.params import HeadParams, LayerParams, Mappings


class Coefficients(NamedTuple):
    values: Array  # one entry for each token
    given_shape: Shape


class Streams:
    """The checked streams, against which every other argument is checked."""

    __slots__ = ("compute_type", "leading", "n", "place", "values", "width")

    def __init__(self, x: ArrayLike, place: Place = HOST) -> None:
        self.place, array = place, place.take("x", x)
        if array.ndim < 2 or 0 in array.shape[-2:]:
            raise ValueError(f"x: expected shape (..., n, C) with n, C >= 1, got {array.shape}")
        self.leading: Shape = array.shape[:-2]
        self.n, self.width = array.shape[-2:]
        self.values: Array = array.reshape(-1, self.n, self.width)
        self.compute_type = compute_type(array.dtype)

    def restore(self, array: Array) -> Array:
        """A result as the user gets it, with the leading axes of x."""
        return self.place.give(array.reshape(self.leading + array.shape[1:]))

    def vector(self, name: str, value: ArrayLike) -> Array:
        """Check an argument with C values for each token."""
        shape, meaning = (*self.leading, self.width), "x's without the stream axis"
        array = as_shaped(name, value, shape, self.values.dtype, meaning, self.place.take)
        return array.reshape(-1, self.width)

    def gradient(self, name: str, value: ArrayLike, *trailing: int) -> Array:
        """Check the gradient of a result that has the streams' type."""
        array = as_gradient(name, value, self.leading + trailing, self.values.dtype, self.place)
        return array.reshape(-1, *trailing)

    def coefficients(self, name: str, value: ArrayLike, *trailing: int) -> Coefficients:
        array = cast(self.place.take(name, value), self.compute_type)
        full = self.leading + trailing
        if array.shape == full:
            return Coefficients(array.reshape(-1, *trailing), full)
        if array.shape[-len(trailing) :] != trailing or not _broadcasts(array.shape, full):
            raise ValueError(
                f"{name}: expected shape {full}, or {trailing} after leading axes that "
                f"broadcast to {self.leading}, got {array.shape}"
            )
        return Coefficients(self.place.broadcast(array, full).reshape(-1, *trailing), array.shape)

    def sum_back(self, grad: Array, coefficients: Coefficients) -> Array:
        """The gradient of `coefficients` as the user gets it, in the shape in which they came."""
        grad = grad.reshape(self.leading + grad.shape[1:])
        return self.place.give(self.place.sum_to_shape(grad, coefficients.given_shape))

    def params(self, params: Any, name: str = "params") -> LayerParams:
        weight, bias, scale = as_tuple(name, params, LayerParams._fields)
        n, dtype, take = self.n, self.compute_type, self.place.take
        m = n * n + 2 * n
        meaning = f"(n² + 2n,) for the n = {n} streams on the second-last axis of x"
        bias = as_shaped(f"{name}.bias", bias, (m,), dtype, meaning, take)
        if weight is None and scale is None:
            return LayerParams(None, bias, None)
        weight = as_shaped(
            f"{name}.weight", weight, (m, n * self.width), dtype, "(n² + 2n, n·C) for this x", take
        )
        scale = as_shaped(
            f"{name}.scale", scale, (3,), dtype, "one each for pre, post and res", take
        )
        return LayerParams(weight, bias, scale)

    def head(self, head: Any) -> HeadParams:
        weight, bias, scale = as_tuple("head", head, HeadParams._fields)
        n, dtype, take = self.n, self.compute_type, self.place.take
        return HeadParams(
            as_shaped(
                "head.weight", weight, (n, n * self.width), dtype, "(n, n·C) for this x", take
            ),
            as_shaped("head.bias", bias, (n,), dtype, "(n,) for the n streams of x", take),
            as_shaped("head.scale", scale, (1,), dtype, "one for all the logits", take),
        )


def open_streams(x: ArrayLike, backend: str) -> Streams:
    return Streams(x, open_place(backend, x))


def as_gradient(
    name: str, value: ArrayLike, shape: Shape, dtype: DType, place: Place = HOST
) -> Array:
    """Like `as_shaped`, for the gradient of a result; None stands for zero."""
    if value is None:
        return place.full(shape, 0, dtype)
    return as_shaped(name, value, shape, dtype, "that of the forward's result", place.take)


def as_tuple(name: str, value: Any, fields: tuple[str, ...]) -> Any:
    if isinstance(value, tuple | list) and len(value) == len(fields):
        return value
    got = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
    raise TypeError(f"{name}: expected a tuple ({', '.join(fields)}), got {got}")


def as_square(name: str, value: ArrayLike, place: Place = HOST) -> Array:
    z = as_computed(name, value, place.take)
    if z.ndim < 2 or z.shape[-1] != z.shape[-2] or z.shape[-1] == 0:
        raise ValueError(
            f"{name}: expected square matrices, shape (..., n, n) with n >= 1, got {z.shape}"
        )
    return z


def as_mappings_gradient(
    name: str, grad: Any, leading: Shape, n: int, dtype: DType, place: Place
) -> Mappings:
    pre, post, res = (None,) * 3 if grad is None else as_tuple(name, grad, Mappings._fields)
    return Mappings(
        as_gradient(f"{name}.pre", pre, (*leading, n), dtype, place).reshape(-1, n),
        as_gradient(f"{name}.post", post, (*leading, n), dtype, place).reshape(-1, n),
        as_gradient(f"{name}.res", res, (*leading, n, n), dtype, place).reshape(-1, n, n),
    )


def restore_mappings(mappings: Mappings, leading: Shape) -> Mappings:
    give = place_of(mappings.pre).give
    return Mappings(*(give(array.reshape(leading + array.shape[1:])) for array in mappings))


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


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(given in (1, wanted) for given, wanted in pairs)
