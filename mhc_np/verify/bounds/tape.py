"""Reverse-mode differentiation of `Bounded` values, so that gradients get bounds too.

The steps in `spec` write their formulas on a `Tape`. Its gradients do not use the package's
hand-written backward passes, except those of the constraints and projections in `probing`.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.verify.bounds.arithmetic import (
    EXACT_OPERANDS,
    Arithmetic,
    Bounded,
    Copies,
    Operands,
    spread,
)
from mhc_np.verify.bounds.formats import FORMATS, QUANTISERS, Precision, Quantiser

# A pullback: from the gradient of an operation's result to a term of one argument's gradient.
Pull = Callable[[Bounded], Bounded]
Elementwise = Callable[[Array], Array]


class Node:
    """A tensor on the tape. Each of its `parents` is an argument, with the pullback to it."""

    def __init__(self, bounded: Bounded, *parents: tuple["Node", Pull]) -> None:
        self.bounded, self.parents = bounded, parents
        self.value, self.shape = bounded.value, bounded.value.shape
        self.gradient_terms: list[Bounded] = []
        self.is_constant = False  # it needs no gradient
        # It is a tensor of the streams' type, so autograd adds up its gradient in that type.
        self.is_stored = False
        # If set, it gives what the backward pass reads in place of this value.
        self.recall: Callable[[], Bounded] | None = None

    @property
    def saved(self) -> Bounded:
        """The value that the backward pass reads."""
        return self.recall() if self.recall else self.bounded


class Tape:
    """Computes operations on nodes, and records them for `backward`.

    `copies` says how many tokens of the port's call each token here stands for.
    """

    def __init__(self, precision: Precision, with_bounds: bool, copies: Copies | None) -> None:
        self.precision, self.with_bounds, self.copies = precision, with_bounds, copies
        self.math = Arithmetic(precision, with_bounds)
        self.nodes: list[Node] = []

    def record(self, bounded: Bounded, *parents: tuple[Node, Pull]) -> Node:
        """Add an operation's result, with a pair of node and pullback for each argument."""
        self.nodes.append(Node(bounded, *parents))
        return self.nodes[-1]

    def constant(self, value: Any) -> Node:
        node = Node(Bounded(np.asarray(value, np.float64)))
        node.is_constant = True
        return node

    def backward(self) -> None:
        """Pass the terms of the gradient from the outputs to the inputs."""
        for node in reversed(self.nodes):
            if node.gradient_terms:
                grad = self.gradient(node)
                for parent, pull in node.parents:
                    if not parent.is_constant:
                        parent.gradient_terms.append(pull(grad))
                node.gradient_terms = []

    def gradient(self, node: Node) -> Bounded:
        """Add up the terms of the gradient that have reached the node."""
        terms = node.gradient_terms or [Bounded(np.zeros(node.shape))]
        return self.math.total(terms, node.is_stored)

    # Rearranging.

    def reshape(self, a: Node, *shape: int) -> Node:
        return self._rearranged(a, lambda b: b.reshape(shape), lambda g: g.reshape(a.shape))

    def transpose(self, a: Node) -> Node:
        return self._rearranged(a, _transposed, _transposed)

    def take(self, a: Node, indices: slice) -> Node:
        """Slice the last axis."""

        def scatter(grad: Array) -> Array:
            result = np.zeros(a.shape)
            result[..., indices] = grad
            return result

        return self._rearranged(a, lambda array: array[..., indices], scatter)

    def for_each_token(self, a: Node, tokens: int) -> Node:
        """Repeat a parameter along a new first axis."""
        repeated = a.bounded.map(lambda array: np.broadcast_to(array, (tokens, *a.shape)))
        return self.record(repeated, (a, lambda g: self._sum_to(g, a.shape)))

    def for_each_stream(self, a: Node, n: int) -> Node:
        """Copy (tokens, C) into n streams. Each copy's gradient has the streams' type."""
        tokens, width = a.shape
        one = self.reshape(a, tokens, 1, width)
        repeated = one.bounded.map(lambda array: array.repeat(n, 1))
        return self.record(
            repeated, (one, lambda g: self._sum_to(self.math.in_stream_type(g), one.shape))
        )

    def concatenate(self, parts: list[Node]) -> Node:
        """Join along the last axis."""

        def pull_to(start: int, stop: int) -> Pull:
            return lambda g: g.map(lambda array: array[..., start:stop])

        value = np.concatenate([part.value for part in parts], axis=-1)
        edges = [0, *accumulate(part.shape[-1] for part in parts)]
        pulls = [(part, pull_to(*edges[k : k + 2])) for k, part in enumerate(parts)]
        error = None
        if self.with_bounds:
            error = np.concatenate([np.broadcast_to(p.bounded.bound, p.shape) for p in parts], -1)
        return self.record(Bounded(value, error), *pulls)

    def with_other_backward(
        self, a: Node, pull: Pull | None = None, recall: Callable[[], Bounded] | None = None
    ) -> Node:
        """Keep the value, and alter the backward pass.

        `pull` changes the gradient that passes through. `recall` gives the value that the backward
        passes of later operations read.
        """
        node = self.record(a.bounded, (a, pull or _same))
        node.recall = recall
        return node

    # Arithmetic.

    def add(self, a: Node, b: Node) -> Node:
        return self.record(
            self.math.total([a.bounded, b.bounded]),
            (a, lambda g: self._sum_to(g, a.shape)),
            (b, lambda g: self._sum_to(g, b.shape)),
        )

    def multiply(self, a: Node, b: Node) -> Node:
        product = self.math.product
        return self.record(
            product(a.bounded, b.bounded),
            (a, lambda g: self._sum_to(product(g, b.saved), a.shape)),
            (b, lambda g: self._sum_to(product(g, a.saved), b.shape)),
        )

    def scale(self, a: Node, factor: Any) -> Node:
        return self.multiply(a, self.constant(factor))

    def matmul(self, a: Node, b: Node, operands: Operands = EXACT_OPERANDS) -> Node:
        matmul = self.math.matmul
        copies = self.copies if len(b.shape) == 2 else None  # such a b is shared by the tokens
        return self.record(
            matmul(a.bounded, b.bounded, operands),
            (a, lambda g: matmul(g, b.saved.map(_transposed), operands)),
            (b, lambda g: matmul(a.saved.map(_transposed), g, operands, copies)),
        )

    def sum_of_squares(self, v: Node, operands: Operands = EXACT_OPERANDS) -> Node:
        """Sum the squares of each row, into a column.

        The bound also allows for small terms that vanish when they are added to a huge one.
        """
        tokens, length = v.shape
        row = v.bounded.map(lambda array: array.reshape(tokens, 1, length))
        total = self.math.matmul(row, row.map(_transposed), operands).map(lambda a: a[:, 0])
        if self.with_bounds:
            terms, step = v.value**2, self.precision.unit * total.value
            absorbed = np.where(terms < 4 * step, np.minimum(terms, step), 0)
            total = Bounded(total.value, total.error + absorbed.sum(1, keepdims=True))

        def pull(g: Bounded) -> Bounded:
            """The gradient through one factor of v·v. Autograd may keep the two apart."""
            product = self.math.product(g, v.saved)
            return self.math.rounded(product, 5 * operands.unit + self.precision.unit)

        return self.record(total, (v, pull), (v, pull))

    def apply(
        self,
        a: Node,
        function: Elementwise,
        slope: Elementwise,
        slope_cancels: bool = False,
        absolute_slope: float = 0.0,
    ) -> Node:
        """Apply an elementwise function whose derivative is `slope`.

        With `slope_cancels`, a port may compute the slope from the result f, as in f·(1 − f), which
        loses digits. The slope may then also be off by `absolute_slope`.
        """
        result = self.math.function(function, a.bounded)

        def pull(g: Bounded) -> Bounded:
            factor = self.math.function(slope, a.bounded)
            if slope_cancels and self.with_bounds:
                lost = 4 * self.precision.function_unit * np.abs(result.value) + absolute_slope
                factor = Bounded(factor.value, factor.error + lost)
            return self.math.product(g, factor)

        return self.record(result, (a, pull))

    def limit(self, a: Node, function: Elementwise) -> Node:
        """Apply a function such as a clamp, which keeps some values and makes the rest constant."""
        value = function(a.value)

        def is_kept(array: Array) -> Array:
            return (function(array) == array).astype(np.float64)

        def pull(g: Bounded) -> Bounded:
            kept = is_kept(a.value)
            if not self.with_bounds:
                return Bounded(g.value * kept)
            on_the_edge = spread(is_kept, a.bounded, kept)  # where a port may fall on either side
            error = np.maximum(kept, on_the_edge) * g.bound + on_the_edge * np.abs(g.value)
            return Bounded(g.value * kept, error)

        return self.record(Bounded(value, self._spread(function, a, value)), (a, pull))

    # Rounding.

    def round(self, a: Node, rounding: Elementwise, pull: Pull | None = None) -> Node:
        """Round as the port is known to. The bound covers a tie that falls on the other side."""
        value = rounding(a.value)
        result = Bounded(value, self._spread(rounding, a, value))
        return self.record(result, (a, pull or self.math.in_stream_type))

    def quantise(self, a: Node, quantiser: Quantiser) -> Node:
        """Quantise as the port is known to. The gradient passes straight through."""
        error = quantiser.spread(a.value, a.bounded.bound) if self.with_bounds else None
        return self.record(Bounded(quantiser.round(a.value), error), (a, _same))

    def may_round(self, a: Node, type_name: str | None = None) -> Node:
        """Keep the value, and widen the bounds for a port that rounds it and its gradient.

        The type is by default that of the streams.
        """
        if not (self.with_bounds and (type_name or self.precision.has_16_bits)):
            return a
        type_name, bound = type_name or self.precision.dtype, a.bounded.bound
        if type_name in QUANTISERS:
            sizes = np.abs(a.value) + bound
            errors = [
                quantiser.largest_error(sizes, 2 * bound) for quantiser in QUANTISERS[type_name]
            ]
            return self.widen_bound(a, np.max(errors, 0))
        format_ = FORMATS[type_name]
        error = np.maximum(bound, spread(format_.round, a.bounded, a.value))
        if "truncate" in self.precision.rounding:
            error = np.maximum(error, spread(format_.truncate, a.bounded, a.value))
        error[np.isinf(error)] = 0  # too large for the type, so the port cannot have rounded it
        errors_of_type = self.precision.errors_of(type_name)
        return self.record(
            Bounded(a.value, error), (a, lambda g: self.math.rounded(g, *errors_of_type))
        )

    def widen_bound(self, a: Node, error: Any) -> Node:
        """Keep the value, and add `error` to its bound."""
        if not self.with_bounds:
            return a
        return self.record(Bounded(a.value, a.bounded.bound + error + 0 * a.value), (a, _same))

    def stored(self, a: Node, value: Array | None = None) -> Node:
        """Round to the streams' type, as storing the tensor does.

        If the port's own stored `value` is known, that is taken instead, as exact.
        """
        if value is None:
            node = self.round(a, FORMATS[self.precision.dtype].round)
        else:
            node = self.record(Bounded(value), (a, self.math.in_stream_type))
        node.is_stored = True
        return node

    def _rearranged(self, a: Node, forward: Elementwise, backward: Elementwise) -> Node:
        node = self.record(a.bounded.map(forward), (a, lambda g: g.map(backward)))
        if a.recall:
            node.recall = lambda: a.saved.map(forward)
        return node

    def _sum_to(self, a: Bounded, shape: Shape) -> Bounded:
        return self.math.sum_to(a, shape, self.copies)

    def _spread(self, function: Elementwise, a: Node, value: Array) -> Array | None:
        return None if a.bounded.error is None else spread(function, a.bounded, value)


def _transposed(array: Array) -> Array:
    return array.mT


def _same(g: Bounded) -> Bounded:
    return g
