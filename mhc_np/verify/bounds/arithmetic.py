"""Sums and products of values that carry a bound on the error of an honest port.

docs/tolerances.md derives the constants.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.verify.bounds.precision import FORMATS, Precision

# Independent errors add up like a random walk. Their sum is allowed this many of its deviations,
# which is less than the worst case once there are more than DEVIATIONS² of them.
DEVIATIONS = 5
_SHORT_SUM = 5  # terms, for which the worst case of adding them is allowed


class Bounded(NamedTuple):
    """`error` is None for an exact value, and wherever bounds are not wanted."""

    value: Array
    error: Any = None

    @property
    def bound(self) -> Any:
        return 0.0 if self.error is None else self.error

    def map(self, rearrange: Callable[[Array], Array]) -> "Bounded":
        return Bounded(rearrange(self.value), None if self.error is None else rearrange(self.error))


class Operands(NamedTuple):
    """The relative and absolute error of operands or products held in fewer digits than sums."""

    unit: float = 0.0
    underflow: float = 0.0


EXACT_OPERANDS = Operands()


class Arithmetic:
    def __init__(self, precision: Precision, with_bounds: bool) -> None:
        self.precision, self.with_bounds = precision, with_bounds

    def rounded(self, a: Bounded, unit: float, underflow: float = 0.0) -> Bounded:
        """After a rounding with that relative and absolute error."""
        if not self.with_bounds or unit == 0:
            return a
        return Bounded(a.value, a.bound + unit * magnitude(a.value) + underflow)

    def in_stream_type(self, a: Bounded) -> Bounded:
        return self.rounded(a, self.precision.stream_unit, self.precision.stream_underflow)

    def total(self, terms: list[Bounded], in_stream_type: bool = False) -> Bounded:
        """With `in_stream_type`, each term is rounded to it, and they are added up in it."""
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
        """An elementwise one, such as a sigmoid or a root."""
        value = function(a.value)
        if not self.with_bounds:
            return Bounded(value)
        unit = self.precision.function_unit
        moved = spread(function, Bounded(a.value, a.bound + unit * magnitude(a.value)), value)
        return Bounded(value, moved + 4 * unit * np.abs(value) + self.precision.underflow)

    def sum_to(self, a: Bounded, shape: Shape, repeats: float) -> Bounded:
        """Undo a broadcast. Each token stands for `repeats` terms, if the tokens are summed."""
        if a.value.shape == shape:
            return a
        padded = (1,) * (a.value.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length == 1)

        def total(array: Array) -> Array:
            return array.sum(axes).reshape(shape)

        value = total(a.value)
        if not self.with_bounds:
            return Bounded(value)
        sizes, length = total(np.abs(a.value)), a.value.size // max(value.size, 1)
        repeats = repeats if a.value.ndim > len(shape) else 1
        on_terms, on_sum = self._error_of_adding(length * repeats)
        error = on_terms * sizes + on_sum * (np.abs(value) + np.sqrt(total(a.value**2)))
        error += self._error_of_repeating(value, length, repeats)
        if a.error is not None:
            error += independent(total(a.error), total(a.error**2), value, sizes)
        return Bounded(value, error)

    def matmul(
        self, a: Bounded, b: Bounded, operands: Operands = EXACT_OPERANDS, repeats: float = 1
    ) -> Bounded:
        """Each term of the sums stands for `repeats` of them."""
        value = a.value @ b.value
        if not self.with_bounds:
            return Bounded(value)
        length = a.value.shape[-1]
        on_terms, on_sum = self._error_of_adding(length * repeats)
        left, right = np.abs(a.value), np.abs(b.value)
        sizes = left @ right
        error = on_terms * sizes + self._error_of_repeating(value, length, repeats)
        if on_sum or operands.unit:
            typical = np.sqrt(left**2 @ right**2)
            error += (on_sum + operands.unit) * np.abs(value) + on_sum * typical
            if operands.unit:  # independent errors, which in a long sum mostly cancel
                error += operands.unit * np.minimum(2 * sizes, 4 * typical)
                error += operands.underflow * min(2 * length, 4 * math.sqrt(length))

        pairs = [(a.error, right)] if a.error is not None else []
        pairs += [(left + a.bound, b.error)] if b.error is not None else []
        if pairs:
            worst = sum(first @ second for first, second in pairs)
            if length > DEVIATIONS**2:
                squares = sum(first**2 @ second**2 for first, second in pairs)
                worst = independent(worst, squares, value, sizes)
            error += worst
        return Bounded(value, error)

    def _error_of_adding(self, length: float) -> tuple[float, float]:
        """The error of a sum in any usual order, as factors on Σ|t| and on |Σ t| + sqrt(Σ t²)."""
        sums = self.precision.sums
        unit = FORMATS[sums].unit if sums else self.precision.unit
        on_sum = 1.5 * math.sqrt(length) * unit if length > _SHORT_SUM else 0.0
        return (min(length, _SHORT_SUM) + 1) * unit, on_sum

    def _error_of_repeating(self, value: Array, distinct: int, repeats: float) -> Any:
        """Each copy of a term rounds a running sum the same way, so their errors do not cancel."""
        if repeats <= 1:
            return 0.0
        return (repeats - 1) * math.sqrt(distinct) * self.precision.unit * np.abs(value)


def independent(worst: Any, squares: Any, value: Array, sizes: Array) -> Array:
    """What the errors e of the terms t do to their sum `value`, from Σe, Σe² and Σ|t|.

    The second part is for an error that all terms have in common, in proportion to their size.
    """
    in_common = worst * np.abs(value) / sizes
    return np.fmin(worst, DEVIATIONS * np.sqrt(squares) + in_common)


def magnitude(values: Array) -> Array:
    """A mask of −inf is exact."""
    sizes = np.abs(values)
    return sizes if sizes.max(initial=0) < np.inf else np.where(np.isinf(sizes), 0, sizes)


def spread(function: Callable[[Array], Array], a: Bounded, value: Array) -> Array:
    """How far from `value` an elementwise function gets when its argument moves by its bound."""
    low, high = function(a.value - a.bound), function(a.value + a.bound)
    return np.fmax(np.fmax(np.abs(low - value), np.abs(high - value)), 0)
