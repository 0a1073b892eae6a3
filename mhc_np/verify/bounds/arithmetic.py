"""Sums and products of `Bounded` values, which carry a bound on an honest port's error.

`Tape` does all its arithmetic here, forward and backward.

The worst case of a sum of L terms t, L·unit·Σ|t|, would hide real faults at L = 16384. So the bound
has three parts, for terms of mixed sign, of one sign, and with a few outliers. Each is about six
standard deviations of the error of adding one term after another, the worst of the usual orders.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.verify.bounds.formats import FORMATS, GGML_LANES, Precision

# Independent errors add up like a random walk. Their sum is allowed this many of its deviations,
# which is less than the worst case once there are more than DEVIATIONS² of them.
DEVIATIONS = 5
# A sum of L terms may be off by this many times sqrt(L) roundings of its running sum. That is about
# six standard deviations of the error of adding one term after another.
LONG_SUM_FACTOR = 1.5
_FUNCTION_ROUNDINGS = 4  # the error allowed to a sigmoid, a root or a reciprocal
_FLOAT16_ROUNDINGS = 3  # by which a few inputs that round the other way move a sum in float16
_SHORT_SUM = 5  # terms, for which the worst case of adding them is allowed
_TENSOR_CORE_BLOCK = 16  # terms, after each of which a tensor core truncates its running sum


class Bounded(NamedTuple):
    """A value in float64, and the most by which an honest port's may differ from it.

    `error` is None for an exact value, and wherever bounds are not wanted.
    """

    value: Array
    error: Any = None

    @property
    def bound(self) -> Any:
        """The error, with 0 for None."""
        return 0.0 if self.error is None else self.error

    def map(self, rearrange: Callable[[Array], Array]) -> "Bounded":
        """Reshape, slice or transpose the value and its error alike."""
        return Bounded(rearrange(self.value), None if self.error is None else rearrange(self.error))


class Operands(NamedTuple):
    """The extra error of a matrix product whose operands or terms are held in few digits.

    `unit` is relative, and `underflow` absolute.
    """

    unit: float = 0.0
    underflow: float = 0.0
    truncates_sums: bool = False  # as tensor cores do


EXACT_OPERANDS = Operands()


class Copies(NamedTuple):
    """How often each distinct token occurs in a call that repeats its tokens.

    A sum over the call's tokens has `count` terms for it. Their upstream gradients have random
    signs, and `net` is the sum of those signs.
    """

    count: Any = 1
    net: Any = 1

    @property
    def for_squares(self) -> Any:
        """The factor on a token's squared error, whether its copies share the error or not."""
        return np.maximum(self.count, self.net**2)

    def along_first_axis(self, ndim: int) -> "Copies":
        """Shape the factors to broadcast against an array with the tokens first."""
        return Copies(*(np.reshape(factors, (-1,) + (1,) * (ndim - 1)) for factors in self))


class Arithmetic:
    """Operations on `Bounded` values, at a port's precision.

    Each passes on the errors of its arguments, and adds that of its own rounding. Without
    `with_bounds` it computes the value alone, which is faster.
    """

    def __init__(self, precision: Precision, with_bounds: bool) -> None:
        self.precision, self.with_bounds = precision, with_bounds

    def rounded(self, a: Bounded, unit: float, underflow: float = 0.0) -> Bounded:
        """Widen the bound by one rounding with this relative and absolute error."""
        if not self.with_bounds or unit == 0:
            return a
        return Bounded(a.value, a.bound + unit * magnitude(a.value) + underflow)

    def in_stream_type(self, a: Bounded) -> Bounded:
        """Widen the bound by one rounding to the streams' type."""
        return self.rounded(a, self.precision.stream_unit, self.precision.stream_underflow)

    def total(self, terms: list[Bounded], in_stream_type: bool = False) -> Bounded:
        """Add up a few terms, entry by entry.

        With `in_stream_type`, the port may round each term to that type, and add them up in it.
        """
        if len(terms) == 1:
            return terms[0]
        value = sum((term.value for term in terms[1:]), terms[0].value)
        if not self.with_bounds:
            return Bounded(value)
        precision, roundings = self.precision, min(len(terms), 3)
        unit = roundings * (precision.unit + precision.stream_unit * in_stream_type)
        error = sum(term.bound + unit * magnitude(term.value) for term in terms)
        underflow = 2 * len(terms) * precision.stream_underflow * in_stream_type
        return Bounded(value, np.broadcast_to(error + underflow, value.shape))

    def product(self, a: Bounded, b: Bounded) -> Bounded:
        value = a.value * b.value
        if not self.with_bounds:
            return Bounded(value)
        error = self.precision.unit * magnitude(value) + self.precision.underflow
        if a.error is not None:
            error += a.error * (magnitude(b.value) + b.bound)
        if b.error is not None:
            error += magnitude(a.value) * b.error
        return Bounded(value, error)

    def function(self, function: Callable[[Array], Array], a: Bounded) -> Bounded:
        """Apply an elementwise function, such as a sigmoid or a root."""
        value = function(a.value)
        if not self.with_bounds:
            return Bounded(value)
        unit = self.precision.function_unit
        moved = spread(function, Bounded(a.value, a.bound + unit * magnitude(a.value)), value)
        return Bounded(
            value, moved + _FUNCTION_ROUNDINGS * unit * np.abs(value) + self.precision.underflow
        )

    def sum_to(self, a: Bounded, shape: Shape, copies: Copies | None) -> Bounded:
        """Sum over the axes along which `shape` was broadcast, as a gradient needs.

        If that sums over the tokens, each counts as often as `copies` says.
        """
        if a.value.shape == shape:
            return a
        padded = (1,) * (a.value.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
        over_tokens = copies is not None and a.value.ndim > len(shape)
        copies = copies.along_first_axis(a.value.ndim) if copies and over_tokens else Copies()

        def total(array: Array, factors: Any = copies.count) -> Array:
            return (array * factors).sum(axes).reshape(shape)

        value = total(a.value, copies.net)
        if not self.with_bounds:
            return Bounded(value)
        sizes, length = total(np.abs(a.value)), a.value.size // max(value.size, 1)
        on_terms, on_sum = self._error_of_adding(length * np.mean(copies.count))
        error = on_terms * sizes + on_sum * (np.abs(value) + np.sqrt(total(a.value**2)))
        error += self._error_of_identical_copies(value, length, copies)
        if a.error is not None:
            squares = total(a.error**2, copies.for_squares)
            error += independent(total(a.error), squares, value, sizes)
        return Bounded(value, error)

    def matmul(
        self,
        a: Bounded,
        b: Bounded,
        operands: Operands = EXACT_OPERANDS,
        copies: Copies | None = None,
    ) -> Bounded:
        """Multiply two matrices, or two stacks of them.

        Give `copies` if the sums run over the tokens, so that each counts as often as it occurs.
        """
        copies = copies.along_first_axis(2) if copies else None

        def product(left: Array, right: Array, factors: str = "count") -> Array:
            return left @ (right if copies is None else right * getattr(copies, factors))

        value = product(a.value, b.value, "net")
        if not self.with_bounds:
            return Bounded(value)
        distinct = a.value.shape[-1]
        length = distinct if copies is None else copies.count.sum()
        on_terms, on_sum = self._error_of_adding(length)
        left, right = np.abs(a.value), np.abs(b.value)
        sizes = product(left, right)
        error = on_terms * sizes
        if copies:
            error += self._error_of_identical_copies(value, distinct, copies)
        if on_sum or operands.unit:
            typical, size = np.sqrt(product(left**2, right**2)), np.abs(value)
            # Each truncation loses half a spacing of the running sum, on average. That sum
            # averages half the result, and strays from this by about the terms' typical sum.
            drift = operands.truncates_sums * self.precision.unit * length / _TENSOR_CORE_BLOCK
            error += (max(on_sum, drift / 2) + operands.unit) * size + max(on_sum, drift) * typical
            if operands.unit:  # independent errors, which in a long sum mostly cancel
                error += operands.unit * np.minimum(2 * sizes, 4 * typical)
                error += operands.underflow * min(2 * length, 4 * math.sqrt(length))

        pairs = [(a.error, right)] if a.error is not None else []
        pairs += [(left + a.bound, b.error)] if b.error is not None else []
        if pairs:
            worst = sum(product(first, second) for first, second in pairs)
            if length > DEVIATIONS**2:
                squares = sum(product(one**2, other**2, "for_squares") for one, other in pairs)
                worst = independent(worst, squares, value, sizes)
            error += worst
        return Bounded(value, error)

    def _error_of_adding(self, length: float) -> tuple[float, float]:
        """The error of a sum in any usual order, as factors on Σ|t| and on |Σ t| + sqrt(Σ t²)."""
        unit = self.precision.unit
        on_sum = LONG_SUM_FACTOR * math.sqrt(length) * unit if length > _SHORT_SUM else 0.0
        return (min(length, _SHORT_SUM) + 1) * unit, on_sum

    def _error_of_identical_copies(self, value: Array, distinct: int, copies: Copies) -> Any:
        """The extra error of a sum whose repeated terms all have one sign.

        Such terms round the running sum the same way each time. The cases give their copies random
        signs, so this is 0 for them. Stored vectors may need it. It is about eight deviations.
        """
        if np.any(copies.net != copies.count):
            return 0.0
        others = np.mean(copies.count) - 1
        return others * math.sqrt(distinct) * self.precision.unit * np.abs(value)


def independent(worst: Any, squares: Any, value: Array, sizes: Array) -> Array:
    """Bound the error that a sum inherits from its terms, if their errors are independent.

    For terms t with errors e, `worst` is Σe, `squares` is Σe², `value` is Σt and `sizes` is Σ|t|.
    The bound is that of a random walk, plus a part for a relative error that all terms share. It is
    never more than `worst`.
    """
    in_common = worst * np.abs(value) / sizes
    return np.fmin(worst, DEVIATIONS * np.sqrt(squares) + in_common)


def float16_dots(rows: Array, weight: Array, lanes: int) -> Array:
    """Compute rows @ weight.T as llama.cpp does on Arm, in `lanes` running sums of float16."""
    whole = rows.shape[1] // lanes * lanes
    sums = np.zeros((len(rows), len(weight), lanes), np.float16)
    for start in range(0, whole, lanes):
        sums += rows[:, None, start : start + lanes] * weight[:, start : start + lanes]
    while sums.shape[-1] > min(GGML_LANES):  # the registers are folded into one
        sums = np.add(*np.split(sums, 2, -1))
    return sums.sum(-1, np.float64) + rows[:, whole:] @ weight[:, whole:].T


def float16_dots_error(rows: Array, weight: Array, is_replayed: bool) -> Array:
    """How far such a port may be from `float16_dots`, or else from the exact product.

    Each of a lane's m steps rounds its running sum s, with a deviation of 0.43·unit·|s|. Over all
    lanes, Σs² is about m·Σt² / 2 for terms t of mixed sign, so six deviations are
    1.8·sqrt(m)·unit·sqrt(Σt²). The part in |Σt| covers an outlier, and terms of one sign.
    """
    float16, length = FORMATS["float16"], rows.shape[1]
    typical, size = np.sqrt(rows**2 @ weight.T**2), np.abs(rows @ weight.T)
    roundings = _FLOAT16_ROUNDINGS + (0 if is_replayed else math.sqrt(length / min(GGML_LANES)))
    return roundings * float16.unit * (2 * typical + size) + math.sqrt(length) * float16.smallest


def magnitude(values: Array) -> Array:
    """Absolute values, with 0 for infinity: a mask of −inf is exact, and adds no error."""
    sizes = np.abs(values)
    return sizes if sizes.max(initial=0) < np.inf else np.where(np.isinf(sizes), 0, sizes)


def spread(function: Callable[[Array], Array], a: Bounded, value: Array) -> Array:
    """How far from `value` an elementwise function gets when its argument moves by its bound."""
    low, high = function(a.value - a.bound), function(a.value + a.bound)
    return np.fmax(np.fmax(np.abs(low - value), np.abs(high - value)), 0)
