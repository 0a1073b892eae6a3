"""Sinkhorn for small matrices, one to a SIMD lane.

The matrix k that the first normalisation leaves stays fixed, and only the factors of its rows and
columns change: the iterate is a[i] · k[i, j] · b[j]. A matrix for which that leaves the float's
range gets a 1 in `redo`, for a slower kernel.

Each row of `z` holds a matrix, from `offset` on.
"""

import math
from typing import Any

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, store, zeros
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import lane_sum, load_matrices, store_matrices
from mhc_np.kernels.cpu.tile.workspace import carve, slots
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import (
    SMALLEST_SIZE,
    Scale,
    first_normalisation,
    first_normalisation_backward,
    orient,
    scaled_difference,
    total,
)
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    absolute,
    exp,
    filled,
    fma,
    if_above,
    maximum,
    row_max,
    row_sum,
)

# A shifted logit between these two underflows in exp, and might still have mattered. Below the
# second, no finite factors can make it large enough to show.
_GAP_FLOAT32 = -80.0, -300.0
_GAP_FLOAT64 = -700.0, -2200.0
# Above the first, a product of two factors does not underflow. Below the second, k times a
# factor does not overflow.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-15, 1e30

# A step waits for the one before it, so several vectors take turns.
GROUP = 3


def group_for(z: Array) -> int:
    """The number of vectors of matrices that the backward pass takes at a time."""
    return GROUP if len(z) * z.itemsize > VECTOR_BYTES else 1


@Kernel
def forward(
    out: Array,
    redo: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    scale: Scale | None,
) -> float:
    """Write each matrix's result to its row of `out`. Returns 0 unless some must be redone."""
    failures, lane_count, stop = 0.0, lanes(z), len(z)
    k, lost = slots(zeros(z, n, n), GROUP), slots(zeros(z, 1, 1), GROUP)
    a, b = slots(zeros(z, n, 1), GROUP), slots(zeros(z, n, 1), GROUP)
    for first in range(0, stop, GROUP * lane_count):
        count = min(GROUP, (stop - first - 1) // lane_count + 1)
        for v in range(count):
            logits = orient(load_matrices(z, (first + v * lane_count, offset), n), rules)
            shifted, p, _, _ = _first_normalisation(logits, scale, rules)
            k[v], lost[v] = p + rules.entry_eps, _leaves_range(shifted, rules, z.itemsize)
        _iterate(k, a, b, count, None, rules)
        for v in range(count):
            t = first + v * lane_count
            store_matrices(out, (t, 0), orient(a[v] * (k[v] * b[v].T), rules))
            failed = _out_of_range(a[v], b[v], lost[v])
            store(redo, (0, t), stop - t, failed)
            failures += lane_sum(failed)[0]
    return failures


@Kernel
def backward(
    out: Array,
    redo: Array,
    scratch: Array,
    grad: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    scale: Scale | None,
) -> float:
    """Write each matrix's gradient to `out`. Returns 0 unless some must be redone.

    `out` is laid out like z. `scratch` holds group·4·iterations·n vectors.
    """
    failures, lane_count, stop = 0.0, lanes(z), len(z)
    group, matrix, line = GROUP if stop > lane_count else 1, zeros(z, n, n), zeros(z, n, 1)
    # For each vector and step, a row with the new factors, and beside them the divisors.
    record, _ = carve(scratch, z, group * 2 * rules.iterations, 2 * n)
    firsts, k = slots((matrix, matrix, line, line), GROUP), slots(matrix, GROUP)
    a, b = slots(line, GROUP), slots(line, GROUP)
    for first in range(0, stop, group * lane_count):
        count = min(group, (stop - first - 1) // lane_count + 1)
        for v in range(count):
            logits = orient(load_matrices(z, (first + v * lane_count, offset), n), rules)
            firsts[v] = _first_normalisation(logits, scale, rules)
            k[v] = firsts[v][1] + rules.entry_eps
        _iterate(k, a, b, count, record, rules)
        for v in range(count):
            t = first + v * lane_count
            # The gradient is scaled to about 1, so that its products with factors stay in range.
            g = orient(load_matrices(grad, (t, 0), n), rules)
            size = maximum(_largest(absolute(g)), SMALLEST_SIZE)
            own, (shifted, p, _, _) = record[v * 2 * rules.iterations :], firsts[v]
            grad_k = _iterate_backward(k[v], (g * (1 / size)) * (a[v] * b[v].T), own, n, rules)
            g = first_normalisation_backward(grad_k * p, firsts[v], rules) * size
            if scale is not None:
                g = g * scale[0]
            store_matrices(out, (t, offset), orient(g, rules))

            # total(g) · 0 is NaN unless g is finite, and then the matrix counts as lost.
            lost = if_above(1, total(g) * 0, _leaves_range(shifted, rules, z.itemsize), 1)
            failed = _out_of_range(a[v], b[v], lost)
            store(redo, (0, t), stop - t, failed)
            failures += lane_sum(failed)[0]
    return failures


@helper
def _first_normalisation(z: Tile, scale: Any, rules: Rules) -> tuple[Tile, Tile, Tile, Tile]:
    """Like `first_normalisation`. With the `scale` of a temperature, the rules must be plain."""
    if scale is None:
        return first_normalisation(z, rules)
    shifted, lost = scaled_difference(z, row_max(z), scale)
    e = exp(shifted)
    e = if_above(e, 0, fma(e, lost, e), e)
    divisor = row_sum(e)
    return shifted, e * (1 / divisor), divisor, filled(divisor, 0)


@helper
def _iterate(k: Any, a: Any, b: Any, count: int, record: Any, rules: Rules) -> None:
    """Find the factors a and b for `count` vectors. A `record` keeps those of every step."""
    for v in range(count):
        a[v] = b[v] = filled(a[v], 1)
        if record is not None:
            _keep(record, v * 2 * rules.iterations, 0, a[v])
    for iteration in range(rules.iterations):
        for v in range(count if iteration > 0 else 0):
            a[v] = _normalise(k[v], a[v], b[v], record, v, 2 * iteration, rules)
        for v in range(count):
            b[v] = _normalise(k[v].T, b[v], a[v], record, v, 2 * iteration + 1, rules)


@helper
def _normalise(k: Tile, a: Tile, b: Tile, record: Any, v: int, step: int, rules: Rules) -> Tile:
    """Normalise the rows of a · k · b, and return their new factors."""
    sums = k @ b
    if rules.has_eps:
        divisor = maximum(rules.floor, fma(a, sums, rules.add))
        a = a / divisor
        if record is not None:
            _keep(record, v * 2 * rules.iterations + step, 1, divisor)
    else:
        a = 1 / sums
    if record is not None:
        _keep(record, v * 2 * rules.iterations + step, 0, a)
    return a


@helper
def _keep(record: Array, row: int, half: int, line: Tile) -> None:
    """Store a step's factors (`half` 0) or its divisors (`half` 1) in its row of the record."""
    length = record.shape[1] // 2
    store(record, (row, half * length), length, line.T)


@helper
def _kept(record: Array, row: int, half: int, n: int) -> Tile:
    """Load what `_keep` stored."""
    length = record.shape[1] // 2
    return load(record, (row, half * length), length, 1, n).T


@helper
def _iterate_backward(k: Tile, grad_k: Tile, record: Array, n: int, rules: Rules) -> Tile:
    """The backward pass of `_iterate` for one vector. Returns the gradient of k.

    `grad_k` starts as the gradient with the factors held fixed. From step to step, only the row
    and column sums of the gradient of log(a · k · b) carry: `by_row` and `by_column`.
    """
    by_row, by_column = row_sum(grad_k * k), row_sum((grad_k * k).T)
    for step in range(2 * rules.iterations - 1, 0, -2):
        turned, by_column, by_row = _normalise_backward(
            k.T, grad_k.T, by_column, by_row, record, step, n, rules
        )
        grad_k = turned.T
        if step > 1:
            grad_k, by_row, by_column = _normalise_backward(
                k, grad_k, by_row, by_column, record, step - 1, n, rules
            )
    return grad_k


@helper
def _normalise_backward(
    k: Tile,
    grad_k: Tile,
    by_row: Tile,
    by_column: Tile,
    record: Array,
    step: int,
    n: int,
    rules: Rules,
) -> tuple[Tile, Tile, Tile]:
    """The backward pass of a `_normalise` of the rows. Returns grad_k, by_row and by_column.

    The step adds pull[i] · b[j] to grad_k[i, j]. `kept` is what eps leaves of `by_row`.
    """
    a, b = _kept(record, step, 0, n), _kept(record, step - 1, 0, n)
    pull, kept = a * (0 - by_row), filled(by_row, 0)
    if rules.has_eps:
        divisor = _kept(record, step, 1, n)
        pull = if_above(divisor, rules.floor, pull, 0)
        kept = by_row * if_above(divisor, rules.floor, rules.add / divisor, 1)
    return fma(pull, b.T, grad_k), kept, fma(b, k.T @ pull, by_column)


@helper
def _leaves_range(shifted: Tile, rules: Rules, itemsize: int) -> Tile:
    """Return 1 in the lanes where an entry that might matter underflowed, and 0 in the others."""
    near, far = _GAP_FLOAT32 if itemsize == 4 else _GAP_FLOAT64
    lowest = 0 - _largest(if_above(shifted, far, 0 - shifted, 0))
    return if_above(-math.inf if rules.has_entry_eps else near, lowest, 1, 0)


@helper
def _out_of_range(a: Tile, b: Tile, failed: Tile) -> Tile:
    """Return 1 in the lanes that have `failed`, or whose factors are out of range or NaN."""
    by_line = if_above(a, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, a, failed, 1), 1)
    return _largest(if_above(b, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, b, by_line, 1), 1))


@helper
def _largest(tile: Tile) -> Tile:
    """The largest entry of the matrix in each lane."""
    return row_max(row_max(tile).T)
