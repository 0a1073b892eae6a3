"""Sinkhorn, the other constraints and the projections, each as one operation of a `Tape`.

No simple formula bounds their errors, so the bounds come from probing: move each input by its own
bound, and add up what each move does to the result. The small integers that multiply `unit` are
allowances for the roundings of a port's own steps.
"""

import math
from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, shift_of
from mhc_np.reference import projections
from mhc_np.reference.residuals import RESIDUAL
from mhc_np.reference.residuals.sinkhorn import (
    MATRIX,
    first_axis_as_rows,
    later_axes,
    normalise,
    start,
)
from mhc_np.verify.bounds.arithmetic import Bounded, magnitude
from mhc_np.verify.bounds.tape import Node, Tape

_PROBES = 64  # with more inputs than this, each probe moves several, with random signs
_PROBED_VALUES = 2**16  # at a time, which stay in the cache
# A port's entry that underflowed may, in exact arithmetic, grow back by this over the iterations.
_REGROWTH = 1e8
_SOLVER_ROUNDINGS = 16  # of the largest entry, times n, for a constraint of unknown algorithm
_MOST_COMPOUNDED_MOVE = 2  # of a logit, so that `_compounding` stays finite
_UNSHIFTED_LOGITS = 256  # temperatures; a simplex port need not subtract a smaller maximum

Backward = Callable[[Array, Array], Array]  # (upstream gradient, logits) to the logits' gradient


def sinkhorn_node(
    tape: Tape,
    logits: Node,
    convention: Convention,
    forward: Callable[[Array], Array],
    backward: Backward,
    solver_error: Backward | None = None,
) -> Node:
    """Record Sinkhorn on the tape, as computed by `forward` and `backward`.

    The passes may be faulty ones, but the allowance for rounding is always that of the convention's
    iterations. `solver_error` gives a further bound on the gradient, for a port that solves for it.
    """
    z, unit = logits.value, tape.precision.function_unit
    steps, floor = 2 * convention.iterations, _REGROWTH * tape.precision.underflow
    p = forward(z)
    result = Bounded(p)
    if tape.with_bounds:
        # Each step's rounding acts like an error in the logits, and near convergence it repeats
        # itself. In the log domain it grows with the entry's logarithm.
        top, log_p = z.max(MATRIX, keepdims=True), magnitude(np.log(p))
        once = 2 * (magnitude(z) + magnitude(top - z))
        moves = logits.bounded.bound + unit * (once + steps * (0.5 + log_p))
        moved = _probe(forward, z, moves, p)
        moved = moved * _compounding(moves, p)
        last_step = unit * (4 + z.shape[-1] + magnitude(z) + magnitude(top)) * p
        # An entry that is mostly eps does not move with its logit, but the sums still round it.
        drift = unit * steps * (4 + log_p / 2) * p * np.abs(1 - p)
        result = Bounded(p, moved + drift + last_step + floor)

    def pull(grad: Bounded) -> Bounded:
        value = backward(grad.value, z)
        if not tape.with_bounds:
            return Bounded(value)
        # Every term of an entry's gradient has that entry, at some step, as a factor.
        largest = np.abs(grad.value).max(MATRIX, keepdims=True)
        cancelling = unit * (16 + 6 * steps + magnitude(top)) * _highest_entries(z, convention)
        if shift_of(convention) == "matrix":  # the largest logit takes the error of all the others
            cancelling = cancelling + (z == top) * cancelling.sum(MATRIX, keepdims=True)
        error = _probe_backward(backward, grad, z, moves, value)
        error += solver_error(grad.value, z) if solver_error else 0
        return Bounded(value, error + (cancelling + floor) * largest)

    return tape.record(result, (logits, pull))


def residual_node(tape: Tape, logits: Node, n: int, convention: Convention) -> Node:
    """Record a residual constraint other than Sinkhorn, from (tokens, k) logits to h_res."""
    z, unit = logits.value, tape.precision.function_unit

    def forward(z: Array) -> Array:
        rows = z.reshape(math.prod(z.shape[:-1]), z.shape[-1])
        return RESIDUAL.run(rows, n, convention).reshape(*z.shape[:-1], n, n)

    def backward(g: Array, z: Array) -> Array:
        leading = np.broadcast_shapes(g.shape[:-2], z.shape[:-1])
        rows = np.broadcast_to(z, (*leading, z.shape[-1])).reshape(-1, z.shape[-1])
        matrices = np.broadcast_to(g, (*leading, n, n)).reshape(-1, n, n)
        return RESIDUAL.run_backward(matrices, rows, n, convention).reshape(*leading, -1)

    h_res = forward(z)
    if not z.size:
        return tape.record(Bounded(h_res))
    is_mixture = convention.residual == "permutations"  # whose small entries have all their digits
    roundings = 4 + 2 * math.sqrt(z.shape[-1]) if is_mixture else _SOLVER_ROUNDINGS * n
    top = z.max(-1, keepdims=True)
    moves = logits.bounded.bound + unit * (4 + 2 * (magnitude(z) + magnitude(top - z)))

    def pull(grad: Bounded) -> Bounded:
        value = backward(grad.value, z)
        if not tape.with_bounds:
            return Bounded(value)
        size = n * np.abs(grad.value).max(MATRIX)[:, None]
        size = size * (projections.softmax(z, 1) if is_mixture else 1)
        error = _probe_backward(backward, grad, z, moves, value)
        return Bounded(value, error + unit * roundings * (2 * size + np.abs(value)))

    error = None
    if tape.with_bounds:
        size = h_res if is_mixture else np.abs(h_res).max(MATRIX, keepdims=True)
        moved = _probe(forward, z, moves, h_res) * _compounding(moves, h_res)
        error = moved + unit * roundings * size
    return tape.record(Bounded(h_res, error), (logits, pull))


def simplex_node(tape: Tape, logits: Node, epsilon: float, temperature: float, method: str) -> Node:
    """Record `project_identity_preserving`, which at an epsilon of 0 is `project_simplex`."""
    z, unit = logits.value, tape.precision.function_unit

    def forward(z: Array) -> Array:
        return projections.identity_preserving(z, epsilon, temperature, method)

    weights = forward(z)
    unshifted = np.minimum(magnitude(z), _UNSHIFTED_LOGITS * temperature)
    moves = logits.bounded.bound + 4 * unit * (temperature + unshifted)
    if math.frexp(temperature)[0] != 0.5:  # no power of two, so dividing by it rounds
        moves = moves + 2 * unit * magnitude(z)
    summing = unit * (4 + math.sqrt(z.shape[-1]))

    def on_both_sides(function: Callable[[Array], Array], value: Array) -> Array:
        return np.maximum(*(_probe(function, z, sign * moves, value) for sign in (1, -1)))

    def pull(grad: Bounded) -> Bounded:
        def backward(z: Array) -> Array:
            g = np.broadcast_to(grad.value, z.shape)
            return projections.identity_preserving_backward(g, z, epsilon, temperature, method)

        value = backward(z)
        if not tape.with_bounds:
            return Bounded(value)
        largest = (summing * np.abs(grad.value) + grad.bound).max(-1, keepdims=True)
        return Bounded(value, on_both_sides(backward, value) + 2 * largest / temperature)

    error = None
    if tape.with_bounds:
        error = on_both_sides(forward, weights) + summing * weights + tape.precision.underflow
    return tape.record(Bounded(weights, error), (logits, pull))


def _probe(function: Callable[[Array], Array], at: Array, moves: Array, value: Array) -> Array:
    """Bound how far `function` strays from `value` when each entry of `at` is off by its move.

    This is Σ_k |function(at with entry k moved) − value|, over the entries k of each token.
    """
    shape = at.shape[1:]
    entries, total = math.prod(shape), np.zeros(value.shape)
    count, batch = min(entries, _PROBES), _PROBED_VALUES // max(at.size, 1) + 1
    signs = np.random.RandomState(0).choice([-1.0, 1.0], entries) if entries > count else 1.0
    for first in range(0, count, batch):
        probes = np.arange(first, min(first + batch, count))[:, None]
        directions = (signs * (np.arange(entries) % count == probes)).reshape(-1, 1, *shape)
        total += np.abs(function(at + directions * moves) - value).sum(0)
    return total


def _probe_backward(
    backward: Backward, grad: Bounded, z: Array, moves: Array, value: Array
) -> Array:
    """Bound the error that a backward pass inherits from the logits and the upstream gradient."""
    error = _probe(lambda z: backward(grad.value, z), z, moves, value)
    if grad.error is not None:
        error += _probe(lambda g: backward(g, z), np.zeros(grad.value.shape), grad.error, 0 * value)
    return error * _compounding(moves, value)


def _compounding(moves: Array, like: Array) -> Array:
    """A factor for each token's probed bound, which is close to 1 for small moves.

    Probing adds the moves' effects, but through exp large ones multiply each other.
    """
    largest = moves.reshape(len(moves), math.prod(moves.shape[1:])).max(1)
    return np.exp(2 * np.minimum(largest, _MOST_COMPOUNDED_MOVE)).reshape(
        -1, *[1] * (like.ndim - 1)
    )


def tokens_innermost(matrices: Array) -> Array:
    """The same array, stored so that NumPy's loops run over the many tokens and not over n."""
    return np.asfortranarray(matrices)


def _highest_entries(z: Array, convention: Convention) -> Array:
    """The largest value that each entry takes in the course of the iterations."""
    highest = log_p = start(first_axis_as_rows(tokens_innermost(z), convention), convention)
    for axis in later_axes(convention):
        log_p, _ = normalise(log_p, axis, convention)
        highest = np.maximum(highest, log_p)
    return first_axis_as_rows(np.exp(highest), convention)
