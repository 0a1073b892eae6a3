"""Checks a layer's arguments, and converts between the user's leading axes and one token axis."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import (
    Array,
    ArrayLike,
    DType,
    Shape,
    announce_write,
    as_computed,
    as_shaped,
    cast,
    compute_type,
)
from mhc_np.backend import Params
from mhc_np.conventions import Convention, built_in_residual, residual_name
from mhc_np.layout import Layout
from mhc_np.ops.kept import Kept
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.params import LayerParams, Mappings
from mhc_np.reference.residuals import layout_of, layouts_with
from mhc_np.tensors import TENSORS

_CACHED_SHAPES = 256  # far more than a model has


class Coefficients(NamedTuple):
    """Checked coefficients, with the shape that the user gave them, which their gradient takes."""

    values: Array  # one entry for each token
    given_shape: Shape


class Streams:
    """Holds the checked streams in `values`, and checks every other argument against them."""

    __slots__ = ("compute_type", "kept", "leading", "n", "n_source", "place", "values", "width")

    def __init__(self, x: ArrayLike, place: Place = HOST) -> None:
        self.place, array = place, place.take("x", x)
        shape = array.shape
        if len(shape) < 2 or not (shape[-2] and shape[-1]):
            raise ValueError(f"x: expected shape (..., n, C) with n, C >= 1, got {shape}")
        self.leading: Shape = shape[:-2]
        self.n, self.width = shape[-2], shape[-1]
        self.n_source = "on the second-last axis of x"  # for errors
        self.values: Array = array if len(shape) == 3 else array.reshape(-1, self.n, self.width)
        self.compute_type = compute_type(array.dtype)
        self.kept: Kept | None = None

    def keep_arguments(self) -> Kept:
        """Keep x for a pullback, and each argument but a gradient that is checked from now on."""
        self.kept = Kept()
        self.values = self.kept.add("x", self.values)
        return self.kept

    def restore(self, array: Array) -> Array:
        """Give a result to the user, with the leading axes of x."""
        if len(self.leading) != 1:
            array = array.reshape(self.leading + array.shape[1:])
        return self.place.give(array)

    def vector(self, name: str, value: ArrayLike) -> Array:
        """Check an argument with C values for each token."""
        shape, meaning = (*self.leading, self.width), "x's without the stream axis"
        array = as_shaped(name, value, shape, self.values.dtype, meaning, self.place.take)
        array = array if len(shape) == 2 else array.reshape(-1, self.width)
        return self.kept.add(name, array) if self.kept else array

    def gradient(self, name: str, value: ArrayLike, *trailing: int) -> Array:
        """Check the gradient of a result that has the streams' type."""
        array = as_gradient(name, value, self.leading + trailing, self.values.dtype, self.place)
        return array.reshape(-1, *trailing)

    def coefficients(self, name: str, value: ArrayLike, *trailing: int) -> Coefficients:
        """Check coefficients whose last axes are `trailing`, and broadcast them to every token."""
        array = cast(self.place.take(name, value), self.compute_type)
        full = self.leading + trailing
        if array.shape == full:
            array = array if len(self.leading) == 1 else array.reshape(-1, *trailing)
            return Coefficients(self.kept.add(name, array) if self.kept else array, full)
        if array.shape[-len(trailing) :] != trailing or not _broadcasts(array.shape, full):
            raise ValueError(
                f"{name}: expected shape {full}, or {trailing} after leading axes that "
                f"broadcast to {self.leading}, got {array.shape}"
            )
        return Coefficients(self.place.broadcast(array, full).reshape(-1, *trailing), array.shape)

    def sum_back(self, grad: Array, coefficients: Coefficients) -> Array:
        """Give the user the gradient of `coefficients`, summed over any broadcast axes."""
        grad = grad.reshape(self.leading + grad.shape[1:])
        return self.place.give(self.place.sum_to_shape(grad, coefficients.given_shape))

    def params(self, params: Any, layout: Layout, name: str = "params") -> LayerParams:
        """Check a layer's parameters, and convert them to the type that is computed with."""
        if not (type(params) is LayerParams and self._are_ready(params, layout)):
            weight, bias, scale = as_tuple(name, params, LayerParams._fields)
            bias = self._parameter(name, "bias", bias, layout)
            if weight is not None or scale is not None:
                weight = self._parameter(name, "weight", weight, layout)
                scale = self._parameter(name, "scale", scale, layout)
            params = LayerParams(weight, bias, scale)
        return self.kept.add_params(name, params) if self.kept else params

    def head(self, head: Any) -> Params:
        """Check a head's parameters, and convert them to the type that is computed with."""
        params, layout = Params(*as_tuple("head", head, Params._fields)), Layout.of_head(self.n)
        if not self._are_ready(params, layout):
            given = zip(Params._fields, params, strict=True)
            params = Params(*(self._parameter("head", *item, layout) for item in given))
        return self.kept.add_params("head", params) if self.kept else params

    def _are_ready(self, params: Any, layout: Layout) -> bool:
        """True if the full checks would change nothing. For one token they would take too long."""
        dtype, shapes = self.compute_type, _shapes_of(layout, self.width)
        for array, shape in zip(params, shapes):  # noqa: B905, since `strict` is slow
            if not (type(array) is np.ndarray and array.dtype is dtype and array.shape == shape):
                return False
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return False
        return self.place is HOST

    def _parameter(self, owner: str, field: str, value: ArrayLike, layout: Layout) -> Array:
        shape, meaning = _expected(field, layout, self.width, self.n_source)
        dtype = self.compute_type
        return as_shaped(f"{owner}.{field}", value, shape, dtype, meaning, self.place.take)


class Destination:
    """Checks `out`, and decides whether a backend may write straight into it.

    If it may, `direct` is that memory. Otherwise `direct` is None, and `give` copies the result.

    A kernel may overwrite x itself with the new streams. But `out` must not overlap x in any other
    way, nor any of the `others` that the kernel reads, or the kernel would change its own input.
    """

    def __init__(self, out: Any, streams: Streams, *others: Array | None) -> None:
        self.out, self.streams, self.direct = out, streams, None
        if out is None:
            return
        place, x = streams.place, streams.values
        shape, dtype, memory = place.open_output("out", out)
        if shape != (*streams.leading, *x.shape[1:]):
            expected = (*streams.leading, *x.shape[1:])
            raise ValueError(f"out: expected shape {expected}, that of x, got {shape}")
        if dtype != x.dtype:
            raise TypeError(f"out: expected {x.dtype}, the type of the result, got {dtype}")
        if memory is not None:
            read = [*others] if place.same_start(memory, x) else [x, *others]
            if not any(place.overlap(memory, array) for array in read if array is not None):
                self.direct = memory.reshape(x.shape)
        announce_write(out)

    def give(self, result: Array) -> Array:
        """Return the result as the user gets it: written to `out`, if there is one."""
        if self.out is None:
            return self.streams.restore(result)
        if result is not self.direct:
            self.streams.place.copy_into(self.out, result)
        return self.out


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _shapes_of(layout: Layout, width: int) -> list[Shape]:
    return [TENSORS[name].shape(layout, width) for name in LayerParams._fields]


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _expected(parameter: str, layout: Layout, width: int, n_source: str) -> tuple[Shape, str]:
    """A parameter's shape, and the words that explain it in an error."""
    logits = " + ".join(f"{k} {part}" for k, part in zip(layout.sizes, layout.parts, strict=True))
    streams = f"the n = {layout.n} streams {n_source}"
    meanings = {
        "bias": f"{logits} logits for {streams}",
        "weight": f"a row of n·C for each logit, with C = {width} and {streams}",
        "scale": f"one each for {', '.join(layout.parts)}",
    }
    return TENSORS[parameter].shape(layout, width), meanings[parameter]


def open_streams(x: ArrayLike, backend: str) -> Streams:
    """Check x, in the place that `backend` and x itself call for."""
    return Streams(x, open_place(backend, x))


def with_token_axis(out: Array | None, *trailing: int) -> Array | None:
    return None if out is None else out.reshape(-1, *trailing)


def as_gradient(
    name: str, value: ArrayLike, shape: Shape, dtype: DType, place: Place = HOST
) -> Array:
    """Check the gradient of a result, which has that shape and type. None stands for zero."""
    if value is None:
        return place.full(shape, 0, dtype)
    return as_shaped(name, value, shape, dtype, "that of the forward's result", place.take)


def as_tuple(name: str, value: Any, fields: tuple[str, ...]) -> Any:
    """Check that `value` is a tuple or a list, with one item for each of the `fields`."""
    if isinstance(value, (tuple, list)) and len(value) == len(fields):
        return value
    got = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
    raise TypeError(f"{name}: expected a tuple ({', '.join(fields)}), got {got}")


def as_square(name: str, value: ArrayLike, place: Place = HOST) -> Array:
    """Take square matrices, in the type that is computed with."""
    return check_square(name, as_computed(name, value, place.take))


def check_square(name: str, z: Array) -> Array:
    if z.ndim < 2 or z.shape[-1] != z.shape[-2] or z.shape[-1] == 0:
        raise ValueError(
            f"{name}: expected square matrices, shape (..., n, n) with n >= 1, got {z.shape}"
        )
    return z


def as_mappings_gradient(
    name: str, grad: Any, leading: Shape, n: int, dtype: DType, place: Place
) -> Mappings:
    """Check the gradient of a `Mappings`, and give it one token axis. None stands for zero."""
    pre, post, res = (None,) * 3 if grad is None else as_tuple(name, grad, Mappings._fields)
    return Mappings(
        as_gradient(f"{name}.pre", pre, (*leading, n), dtype, place).reshape(-1, n),
        as_gradient(f"{name}.post", post, (*leading, n), dtype, place).reshape(-1, n),
        as_gradient(f"{name}.res", res, (*leading, n, n), dtype, place).reshape(-1, n, n),
    )


def restore_mappings(mappings: Mappings, leading: Shape) -> Mappings:
    """Give the mappings to the user, with those leading axes."""
    if len(leading) != 1:
        mappings = Mappings(*(array.reshape(leading + array.shape[1:]) for array in mappings))
    return Mappings(*map(place_of(mappings.pre).give, mappings))


def infer_layout(name: str, shape: Shape, convention: Convention) -> Layout:
    """Find the layout, and so n, from the number of logits on the last axis of `shape`."""
    layouts = layouts_with(shape[-1] if shape else 0, convention)
    if len(layouts) == 1:
        return layouts[0]
    residual = residual_name(convention.residual)
    if layouts:
        counts = " or ".join(str(layout.n) for layout in layouts)
        raise ValueError(f"{name}: with {residual}, the shape {shape} may mean n = {counts}")
    is_square = built_in_residual(convention) and layout_of(3, convention).logits == 3**2 + 2 * 3
    expected = "n² + 2n" if is_square else "2n + k"
    raise ValueError(
        f"{name}: expected shape (..., {expected}), with n pre logits, n post logits and those of "
        f"the residual {residual!r} for some n, got {shape}"
    )


def _broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(given in (1, wanted) for given, wanted in pairs)
