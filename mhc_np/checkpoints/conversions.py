"""Recognises how a conversion changed a tensor: by rounding it, moving its values, or both.

As in ``mhc-np diff``, A is the original and B its conversion.
"""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints.stored import Parameter
from mhc_np.layout import Layout

# How many values share a scale: in ggml's Q8_0, and in its K-quants.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 256
# The errors that a quantiser may make, in steps between its levels. Plain rounding costs 0.3 in the
# root mean square, and a search for the scale may clip a few values by more than 1.
_LARGEST_RMS_ERROR, _LARGEST_ERROR = 0.5, 2


def _are_equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


@quiet
def rounding_between(a: Parameter, b: Parameter) -> str | None:
    """Describe the rounding that turns a into b, or b into a.

    Returns "" if they are equal, and None if no known rounding explains the difference.
    """
    if a.values.shape != b.values.shape:
        return None
    if _are_equal(a.values, b.values):
        return ""
    for side, exact, rounded in (("B", a.values, b), ("A", b.values, a)):
        # Each rounding works on short runs, so the first run rules most pairs out at little cost.
        start, rounded_start = (v.ravel()[:_LARGEST_BLOCK] for v in (exact, rounded.values))
        for description, rounding in _ROUNDINGS.items():
            starts_alike = _are_equal(rounding(start), rounded_start)
            if starts_alike and _are_equal(rounding(exact), rounded.values):
                return f"{side} is {description}"
        if rounded.is_quantised and _is_quantisation(exact, rounded):
            return f"{side} is quantised to {rounded.type_name}, by the size of its error"
    return None


def rearrangements(name: str, values: Array, layout: Layout | None) -> Iterator[tuple[str, Array]]:
    """Yield each known way of moving the values of the parameter `name`: (description, result).

    Only a transpose is tried if the `layout` of its logits is not known.
    """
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
    return bool(np.mean(errors**2) <= np.mean((_LARGEST_RMS_ERROR * steps) ** 2))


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
