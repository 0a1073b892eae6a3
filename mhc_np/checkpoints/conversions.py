"""The changes that a conversion may make to a tensor: rounding, moving or scaling its values.

As in ``mhc-np diff``, A is the original and B its conversion.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.checkpoints.stored import Parameter
from mhc_np.layout import Layout

# How many values share a scale: in ggml's Q8_0, and in its K-quants.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 256
# The errors that a quantiser makes, in steps between its levels. Plain rounding costs 0.3 in the
# root mean square, and a search for the scale may clip a few values by more than 1.
_SMALLEST_RMS_ERROR, _LARGEST_RMS_ERROR, _LARGEST_ERROR = 0.05, 0.5, 2
_FEWEST_VALUES = 8  # distinct ones; fewer fit a rounding or an offset by chance
_FEWEST_BITS = 30  # of B that a factor and an offset must predict


class Rounding(NamedTuple):
    """A rounding that turns the values `exact` into `rounded`."""

    description: str
    is_stored_so: bool  # the rounded side has this type in its file, so the rounding did happen
    apply: Callable[[Array], Array]
    exact: Array
    rounded: Array


class Affine(NamedTuple):
    """B = factor · A + offset, up to rounding."""

    factor: float
    offset: float

    def __str__(self) -> str:
        factor = "" if self.factor == 1 else f"{self.factor:.9g}·"
        offset = f" {'-' if self.offset < 0 else '+'} {abs(self.offset):.9g}" if self.offset else ""
        return f"B = {factor}A{offset}"

    def tolerance(self, a: Array, b: Array) -> float:
        """The mean error allowed by the finest type whose rounding explains b, or inf if none."""
        scaled = self.factor * a.astype(np.float64)
        errors, sizes = np.abs(scaled + self.offset - b), np.abs(scaled) + np.abs(b)
        for cast, unit, smallest in _PRECISIONS:
            allowed = unit * sizes + smallest
            fits = (errors <= allowed).all()
            if fits and (cast is None or are_equal(cast(a), a) or are_equal(cast(b), b)):
                return float(allowed.mean())
        return np.inf


def are_equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


def roundings_between(a: Parameter, b: Parameter) -> Iterator[Rounding]:
    """Yield each known rounding that turns a into b, or b into a. They have one shape."""
    for side, exact, stored in (("B", a.values.ravel(), b), ("A", b.values.ravel(), a)):
        rounded, is_replayed = stored.values.ravel(), False
        for name, apply in _ROUNDINGS.items():
            # Each rounding works on short blocks, so the first rules most pairs out at little cost.
            if all(are_equal(apply(exact[:n]), rounded[:n]) for n in (_LARGEST_BLOCK, None)):
                is_replayed, is_stored_so = True, name.endswith(f" to {stored.type_name}")
                yield Rounding(
                    f"{side} is {name}", is_stored_so and side == "B", apply, exact, rounded
                )
        if not is_replayed and stored.is_quantised and _is_quantisation(exact, stored):
            description = f"{side} is quantised to {stored.type_name}, by the size of its error"
            yield Rounding(description, True, np.asarray, exact, rounded)


def is_convincing(roundings: list[Rounding]) -> bool:
    """True if these cases of one rounding could hardly be a small step away from round values.

    They must have many distinct values, and errors as large as a rounding's. Most such errors,
    made four times as large, reach the next value of the type.
    """
    if any(rounding.is_stored_so for rounding in roundings):
        return True
    starts = [(r.exact[: _LARGEST_BLOCK**2], r.rounded[: _LARGEST_BLOCK**2]) for r in roundings]
    exact, rounded = map(np.concatenate, zip(*starts, strict=True))
    changed, is_bfloat16 = exact != rounded, are_equal(_to_bfloat16(rounded, np.rint), rounded)
    if is_bfloat16 and "bfloat16" not in roundings[0].description:
        return False  # a finer rounding would have used its last bits
    reaches_next = roundings[0].apply(rounded + 4 * (exact - rounded)) != rounded
    is_varied = len(np.unique(rounded[changed])) >= _FEWEST_VALUES
    return is_varied and bool(reaches_next[changed].mean() > 1 / 3)


def fit_affine(a: Array, b: Array) -> Affine | None:
    """The simplest map that turns the flat a into b, if there are enough values to show one."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    distinct, slope = len(np.unique(a)), np.mean((a - a.mean()) * b) / a.var()
    fits = [(1, a @ b / (a @ a), 0)] if distinct >= 3 else []
    if distinct >= _FEWEST_VALUES:
        fits += [(1, 1, np.mean(b - a)), (2, slope, b.mean() - slope * a.mean())]
    change = min(np.abs(b - a).mean(), b.std())
    for unknowns, factor, offset in fits:
        if not np.abs(factor * a + offset - b).mean() < change / 2:
            continue
        for digits in range(1, 10):
            affine = Affine(float(f"{factor:.{digits}g}"), float(f"{offset:.{digits}g}"))
            bits = np.log2(change / affine.tolerance(a, b))  # predicted, of each value's change
            if bits > 0.5 and bits * (distinct - unknowns) >= _FEWEST_BITS:
                return affine
    return None


@functools.lru_cache(16)
def moves(name: str, shape: Shape, layout: Layout | None) -> dict[str, Array]:
    """The known ways of moving the parameter `name`: for each, the flat index of every new entry.

    Only a transpose is tried if the `layout` of its logits is not known.
    """
    found = {"": np.arange(np.prod(shape, dtype=int)).reshape(shape)}
    for description, indices in _rearrangements(name, found[""], layout):
        if not any(np.array_equal(indices, other) for other in found.values()):
            found[description] = indices
    del found[""]
    return found


def _rearrangements(name: str, values: Array, layout: Layout | None) -> Iterator[tuple[str, Array]]:
    if values.ndim == 2:
        yield "transposed", values.T
        yield "transposed, but with its old shape", values.T.reshape(values.shape)
    if layout is None or len(values) != (layout.scales if name == "scale" else layout.logits):
        return
    n = layout.n
    if name == "weight" and values.ndim == 2 and values.shape[1] % n == 0:
        for side, shape in (("B", (n, -1)), ("A", (-1, n))):
            moved = values.reshape(len(values), *shape).mT.reshape(values.shape)
            yield f"{side} has its streams last (column c·n + i)", moved

    sizes = (1,) * layout.scales if name == "scale" else layout.sizes
    parts = dict(zip(layout.parts, np.split(values, np.cumsum(sizes)[:-1]), strict=True))
    for order in itertools.islice(itertools.permutations(parts), 1, None):
        description = f"its parts are swapped: A's come in B as {', '.join(order)}"
        yield description, np.concatenate([parts[part] for part in order])
    if name != "scale" and len(parts.get("res", ())) == n * n:
        res = parts["res"].reshape(n, n, -1).swapaxes(0, 1).reshape(parts["res"].shape)
        yield "its res logits are transposed", np.concatenate([parts["pre"], parts["post"], res])


def _is_quantisation(exact: Array, rounded: Parameter) -> bool:
    """True if the error is as small as a quantisation to that many bits would make it.

    Most quantisers search for their scales, and cannot be replayed. With b bits, the levels of a
    block lie about max|value| / 2^(b − 1) apart, so the error is measured in such steps.
    """
    digit = re.search(r"\d", rounded.type_name)
    if not digit or not exact.size or exact.size % _SMALLEST_BLOCK:
        return False
    bits = max(int(digit[0]), 2)  # the types of 1 bit have three levels
    blocks, got = (v.reshape(-1, _SMALLEST_BLOCK) for v in (exact, rounded.values))
    for rows in (slice(_LARGEST_BLOCK // _SMALLEST_BLOCK), slice(None)):  # the cheap test first
        errors = np.abs(blocks[rows] - got[rows].astype(np.float64))
        steps = np.abs(blocks[rows]).max(1) / np.float64(2 ** (bits - 1))
        if not errors.max() <= _LARGEST_ERROR * steps.max():
            return False
    return bool(
        _SMALLEST_RMS_ERROR <= np.sqrt(np.mean(errors**2) / np.mean(steps**2)) <= _LARGEST_RMS_ERROR
    )


def _to_bfloat16(values: Array, to_integer: Callable[[Array], Array]) -> Array:
    """Round to bfloat16's precision, in the way that `to_integer` rounds."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(to_integer(fractions * 256), exponents - 8)  # 8 significant bits


def _through_q8_0(values: Array) -> Array:
    """Quantise to ggml's Q8_0 and back. An array that is not whole blocks is returned as it is."""
    if values.size % _SMALLEST_BLOCK:
        return values
    blocks = values.reshape(-1, _SMALLEST_BLOCK).astype(np.float32)
    scales = np.abs(blocks).max(1, keepdims=True) / 127
    scaled = (blocks * np.where(scales > 0, 1 / scales, 0)).astype(np.float64)
    integers = np.trunc(scaled + np.copysign(0.5, scaled))
    return (integers * scales.astype(np.float16)).reshape(values.shape)


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "cast to float32": lambda values: values.astype(np.float32),
    "cast to bfloat16": lambda values: _to_bfloat16(values, np.rint),
    "cast to float16": lambda values: values.astype(np.float16),
    "cast to bfloat16 by truncation": lambda values: _to_bfloat16(values, np.trunc),
    "quantised to Q8_0": _through_q8_0,
}
# The types in which B = factor · A + offset may have been rounded: the cast that must leave A or B
# as it is, the relative error, and the spacing near 0.
_PRECISIONS = (
    (None, 2**-23, 0),
    (_ROUNDINGS["cast to float16"], 2**-11, 2**-24),
    (_ROUNDINGS["cast to bfloat16"], 2**-8, 0),
)
