"""Arithmetic in float64 that carries a bound on the error of an honest port.

A `Tape` records the steps, so that gradients, with bounds of their own, follow from the forward
formulas. docs/tolerances.md derives the constants.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.verify.precision import FORMATS, Precision


class Bounded(NamedTuple):
    """`error` is None for an exact value, and wherever bounds are not wanted."""

    value: Array
    error: Any = None

    @property
    def bound(self) -> Any:
        return 0.0 if self.error is None else self.error

    def map(self, rearrange: Callable[[Array], Array]) -> "Bounded":
        return Bounded(rearrange(self.value), None if self.error is None else rearrange(self.error))


Pull = Callable[[Bounded], Bounded]


class Node:
    def __init__(self, bounded: Bounded, *parents: tuple["Node", Pull]) -> None:
        self.bounded, self.parents = bounded, parents
        self.shape = bounded.value.shape
        self.shares: list[Bounded] = []  # of its gradient


class Tape:
    def __init__(self, precision: Precision, with_bounds: bool) -> None:
        self.precision, self.with_bounds = precision, with_bounds
        self.nodes: list[Node] = []

    def record(self, bounded: Bounded, *parents: tuple[Node, Pull]) -> Node:
        self.nodes.append(Node(bounded, *parents))
        return self.nodes[-1]

    def constant(self, value: Any) -> Node:
        return Node(Bounded(np.asarray(value)))

    def reshape(self, a: Node, *shape: int) -> Node:
        result = a.bounded.map(lambda array: array.reshape(shape))
        return self.record(result, (a, lambda g: g.map(lambda array: array.reshape(a.shape))))

    def transpose(self, a: Node) -> Node:
        return self.record(a.bounded.map(_transposed), (a, lambda g: g.map(_transposed)))

    def take(self, a: Node, indices: Array) -> Node:
        """Entries of the last axis, which may repeat."""

        def scatter(grad: Array) -> Array:
            result = np.zeros(a.shape)
            np.add.at(result.T, indices, grad.T)
            return result

        def pull(g: Bounded) -> Bounded:
            return self._rounded(g, 4 if len(indices) > a.shape[-1] else 0).map(scatter)

        return self.record(a.bounded.map(lambda array: array[..., indices]), (a, pull))

    def add(self, a: Node, b: Node) -> Node:
        def pull_to(shape: Shape) -> Pull:
            return lambda g: self._sum_to(g, shape)

        result = self.total([a.bounded, b.bounded], self.precision.unit)
        return self.record(result, (a, pull_to(a.shape)), (b, pull_to(b.shape)))

    def multiply(self, a: Node, b: Node) -> Node:
        return self.record(
            self.product(a.bounded, b.bounded),
            (a, lambda g: self._sum_to(self.product(g, b.bounded), a.shape)),
            (b, lambda g: self._sum_to(self.product(g, a.bounded), b.shape)),
        )

    def matmul(self, a: Node, b: Node, operand_unit: float = 0.0) -> Node:
        """`operand_unit` is for operands or products that are held in fewer digits than sums."""
        return self.record(
            self._matmul(a.bounded, b.bounded, operand_unit),
            (a, lambda g: self._matmul(g, b.bounded.map(_transposed), operand_unit)),
            (b, lambda g: self._matmul(a.bounded.map(_transposed), g, operand_unit)),
        )

    def apply(
        self,
        a: Node,
        function: Callable[[Array], Array],
        slope: Callable[[Array], Array],
        slope_cancels: bool = False,
    ) -> Node:
        """An elementwise function. With `slope_cancels`, a port may take the slope as f·(1 − f)."""
        result = self._through(function, a.bounded)

        def pull(g: Bounded) -> Bounded:
            factor = self._through(slope, a.bounded)
            if slope_cancels and self.with_bounds:
                lost = 4 * self.precision.function_unit * result.value
                factor = Bounded(factor.value, factor.error + lost)
            return self.product(g, factor)

        return self.record(result, (a, pull))

    def sum_of_squares(self, v: Node, operand_unit: float) -> Node:
        """Of each row. After one huge term, the small ones are all rounded the same way."""
        row = self.reshape(v, v.shape[0], 1, v.shape[1])
        total = self.reshape(self.matmul(row, self.transpose(row), operand_unit), v.shape[0], 1)
        if self.with_bounds:
            terms, (value, error) = v.bounded.value**2, total.bounded
            step = self.precision.unit * value
            absorbed = np.where(terms < 4 * step, np.minimum(terms, step), 0)
            total.bounded = Bounded(value, error + absorbed.sum(1, keepdims=True))
        return total

    def blur(self, a: Node, unit: float) -> Node:
        """A value, and its gradient, that a port may round with that relative error."""
        count = unit / self.precision.unit
        return self.record(self._rounded(a.bounded, count), (a, lambda g: self._rounded(g, count)))

    def round_to(self, a: Node, type_name: str) -> Node:
        """A value that a port does round. Near a tie, it may fall on either side."""
        format_ = FORMATS[type_name]
        value, error = format_.round(a.bounded.value), None
        if self.with_bounds:
            error = spread(format_.round, a.bounded, value)
        count = format_.unit / self.precision.unit
        return self.record(Bounded(value, error), (a, lambda g: self._rounded(g, count)))

    def backward(self) -> None:
        """Pass the shares of the gradient from the outputs to the inputs."""
        for node in reversed(self.nodes):
            if node.shares:
                grad = self.total(node.shares, self.precision.unit)
                for parent, pull in node.parents:
                    parent.shares.append(pull(grad))
                node.shares = []

    def total(self, terms: list[Bounded], unit: float) -> Bounded:
        if len(terms) == 1:
            return terms[0]
        value = sum((term.value for term in terms[1:]), terms[0].value)
        if not self.with_bounds:
            return Bounded(value)
        roundings = min(len(terms), 3) * unit
        error = sum(term.bound + roundings * magnitude(term.value) for term in terms)
        return Bounded(value, np.broadcast_to(error, value.shape))

    def product(self, a: Bounded, b: Bounded) -> Bounded:
        value = a.value * b.value
        if not self.with_bounds:
            return Bounded(value)
        error = a.bound * (magnitude(b.value) + b.bound) + magnitude(a.value) * b.bound
        return self._rounded(Bounded(value, error + self.precision.underflow), 1)

    def _rounded(self, a: Bounded, count: float) -> Bounded:
        if not self.with_bounds or count == 0:
            return a
        return Bounded(a.value, a.bound + count * self.precision.unit * magnitude(a.value))

    def _through(self, function: Callable[[Array], Array], a: Bounded) -> Bounded:
        value = function(a.value)
        if not self.with_bounds:
            return Bounded(value)
        unit = self.precision.function_unit
        moved = spread(function, Bounded(a.value, a.bound + unit * magnitude(a.value)), value)
        return Bounded(value, moved + 4 * unit * np.abs(value) + self.precision.underflow)

    def _sum_error(self, length: int) -> tuple[float, float]:
        """The error of a sum in any order, as factors on Σ|t| and on |Σ t| + sqrt(Σ t²)."""
        sums = self.precision.sums
        unit = FORMATS[sums].unit if sums else self.precision.unit
        return (min(length, 5) + 1) * unit, 1.5 * math.sqrt(length) * unit * (length > 5)

    def _sum_to(self, a: Bounded, shape: Shape) -> Bounded:
        if a.value.shape == shape:
            return a
        padded = (1,) * (a.value.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
        value = a.value.sum(axes).reshape(shape)
        if not self.with_bounds:
            return Bounded(value)
        on_terms, on_sum = self._sum_error(a.value.size // max(value.size, 1))
        error = (a.bound + on_terms * np.abs(a.value)).sum(axes).reshape(shape)
        spread_out = np.sqrt((a.value**2).sum(axes)).reshape(shape)
        return Bounded(value, error + on_sum * (np.abs(value) + spread_out))

    def _matmul(self, a: Bounded, b: Bounded, operand_unit: float) -> Bounded:
        value = a.value @ b.value
        if not self.with_bounds:
            return Bounded(value)
        on_terms, on_sum = self._sum_error(a.value.shape[-1])
        left, right = np.abs(a.value), np.abs(b.value)
        error = (a.bound + on_terms * left) @ right + (on_sum + operand_unit) * np.abs(value)
        if b.error is not None:
            error += (left + a.bound) @ b.error
        if on_sum or operand_unit:
            spread_out = np.sqrt(left**2 @ right**2)
            error += on_sum * spread_out
            if operand_unit:  # independent errors, which in a long sum mostly cancel
                error += operand_unit * np.minimum(2 * left @ right, 4 * spread_out)
        return Bounded(value, error)


def magnitude(values: Array) -> Array:
    """A mask of −inf is exact."""
    return np.where(np.isinf(values), 0, np.abs(values))


def spread(function: Callable[[Array], Array], a: Bounded, value: Array) -> Array:
    """How far an elementwise function moves when its argument moves by its bound."""
    low, high = function(a.value - a.bound), function(a.value + a.bound)
    return np.fmax(np.fmax(np.abs(low - value), np.abs(high - value)), 0)


def _transposed(array: Array) -> Array:
    return array.mT
