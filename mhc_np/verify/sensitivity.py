"""Sinkhorn and the projections as steps of a `Tape`.

Their bounds come from probing: move each input by its own bound, and add up what each move does.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.conventions import Convention
from mhc_np.reference import projections
from mhc_np.reference.sinkhorn import (
    first_axis_as_rows,
    normalisations,
    sinkhorn,
    sinkhorn_backward,
)
from mhc_np.verify.bounds import Bounded, Node, Tape, magnitude
from mhc_np.verify.variant import Variant

_PROBES = 64  # with more inputs than this, each probe moves several, with random signs
_PROBED_VALUES = 2**18  # at a time
_MATRIX = -2, -1


def sinkhorn_step(
    tape: Tape, logits: Node, rules: Convention, backward_iterations: int | None
) -> Node:
    z, unit = logits.bounded.value, tape.precision.function_unit
    steps, floor = 2 * rules.iterations, 1e8 * tape.precision.underflow
    p = _remembered_sinkhorn(z, rules)
    backward_rules = replace(rules, iterations=backward_iterations or rules.iterations)
    result = Bounded(p)
    if tape.with_bounds:
        # Each step's rounding acts like an error in the logits, and near convergence it repeats
        # itself. In the log domain it grows with the entry's logarithm.
        top = z.max(_MATRIX, keepdims=True)
        once, each_step = 2 * (magnitude(z) + magnitude(top - z)), 0.5 + magnitude(np.log(p))
        moves = logits.bounded.bound + unit * (once + steps * each_step)
        last_step = unit * (4 + z.shape[-1] + magnitude(z) + magnitude(top)) * p
        moved = _probe(lambda z: sinkhorn(z, rules), z, moves, p)
        # An entry that consists of eps does not follow its logit, and the sums round too.
        drift = unit * steps * (4 + magnitude(np.log(p)) / 2) * p * np.abs(1 - p)
        result = Bounded(p, moved + drift + last_step + floor)

    def pull(grad: Bounded) -> Bounded:
        g = grad.value
        if backward_iterations == 0:
            return Bounded(np.zeros_like(g))
        value = sinkhorn_backward(g, z, backward_rules)
        if not tape.with_bounds:
            return Bounded(value)
        error = _probe(
            lambda z: sinkhorn_backward(np.broadcast_to(g, z.shape), z, backward_rules),
            z,
            moves,
            value,
        )
        if grad.error is not None:
            error += _probe(
                lambda g: sinkhorn_backward(g, z, backward_rules), 0 * g, grad.error, 0 * g
            )
        # Every term of an entry's gradient has that entry, at some step, as a factor.
        largest = np.abs(g).max(_MATRIX, keepdims=True)
        cancelling = unit * (16 + 6 * steps + magnitude(top)) * _highest(z, backward_rules)
        return Bounded(value, error + (cancelling + floor) * largest)

    return tape.record(result, (logits, pull))


def simplex_step(tape: Tape, logits: Node, variant: Variant) -> Node:
    """`project_simplex` or `project_identity_preserving`."""
    z, unit, temperature = logits.bounded.value, tape.precision.function_unit, variant.temperature
    # A floor of 0 leaves the plain projection.
    options = (
        (variant.epsilon if "floor" in variant.op.stages else 0.0),
        temperature,
        variant.method,
    )

    def forward(z: Array) -> Array:
        return projections.identity_preserving(z, *options)

    weights = forward(z)
    # A port need not subtract the maximum from logits of modest size, but must from huge ones.
    # Dividing first rounds them, unless the temperature is a power of two.
    exact_division = math.frexp(temperature)[0] == 0.5
    moves = 4 * unit * (temperature + np.minimum(magnitude(z), 256 * temperature))
    moves = moves + logits.bounded.bound + (0 if exact_division else 2 * unit * magnitude(z))
    summing = unit * (4 + math.sqrt(z.shape[-1]))

    def on_both_sides(function: Callable[[Array], Array], value: Array) -> Array:
        return np.maximum(*(_probe(function, z, sign * moves, value, 1) for sign in (1, -1)))

    def pull(grad: Bounded) -> Bounded:
        def backward(z: Array) -> Array:
            g = np.broadcast_to(grad.value, z.shape)
            return projections.identity_preserving_backward(g, z, *options)

        value = backward(z)
        if not tape.with_bounds:
            return Bounded(value)
        largest = (summing * np.abs(grad.value) + grad.bound).max(-1, keepdims=True)
        return Bounded(value, on_both_sides(backward, value) + 2 * largest / temperature)

    error = None
    if tape.with_bounds:
        error = on_both_sides(forward, weights) + summing * weights + tape.precision.underflow
    return tape.record(Bounded(weights, error), (logits, pull))


def _probe(
    function: Callable[[Array], Array], at: Array, moves: Array, value: Array, axes: int = 2
) -> Array:
    """Σ_k |function(at + moves[k]) − value|, over the entries k of the last `axes` axes."""
    shape = at.shape[-axes:]
    entries, total = math.prod(shape), np.zeros(value.shape)
    count, batch = min(entries, _PROBES), _PROBED_VALUES // max(at.size, 1) + 1
    signs = np.random.RandomState(0).choice([-1.0, 1.0], entries) if entries > count else 1.0
    for first in range(0, count, batch):
        probes = np.arange(first, min(first + batch, count))[:, None]
        directions = (signs * (np.arange(entries) % count == probes)).reshape(-1, 1, *shape)
        total += np.abs(function(at + directions * moves) - value).sum(0)
    return total


def _highest(z: Array, rules: Convention) -> Array:
    """The largest value that each entry takes in the course of the iterations."""
    highest = np.full(z.shape, -np.inf)
    for log_p, _ in normalisations(first_axis_as_rows(z, rules), rules):
        np.maximum(highest, log_p, out=highest)
    return first_axis_as_rows(np.exp(highest), rules)


def _remembered_sinkhorn(z: Array, rules: Convention) -> Array:
    """A diagnosis tries hundreds of variants, most of which leave Sinkhorn alone."""
    if z.size > 2**12:
        return sinkhorn(z, rules)
    fields = rules.iterations, rules.first, rules.start, rules.guard, rules.eps
    return _sinkhorn_of_bytes(z.tobytes(), z.shape, fields)


@functools.lru_cache(maxsize=64)
def _sinkhorn_of_bytes(data: bytes, shape: Shape, fields: tuple[Any, ...]) -> Array:
    names = "iterations", "first", "start", "guard", "eps"
    return sinkhorn(
        np.frombuffer(data).reshape(shape), Convention(**dict(zip(names, fields, strict=True)))
    )
