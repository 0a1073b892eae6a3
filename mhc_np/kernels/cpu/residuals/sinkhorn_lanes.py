"""Sinkhorn for small matrices, one to a SIMD lane.

The matrix k that the first normalisation leaves stays fixed, and only the factors of its rows and
columns change: the iterate is a[i] · k[i, j] · b[j]. A matrix for which that leaves the float's
range gets a 1 in `redo`, for a slower kernel; the kernels return how many did.

Each row of `z` holds a matrix, from `offset` on.
"""

import math
from typing import Any

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.runtime.halting import is_set
from mhc_np.kernels.cpu.tile.memory import lanes, load, store, zeros
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import lane_sum, load_matrices, store_matrices
from mhc_np.kernels.cpu.tile.workspace import carve, slots
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import first_backward, first_normalisation, orient, total
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    absolute,
    filled,
    fma,
    if_above,
    maximum,
    row_max,
    row_sum,
)

# An entry this far below its row's maximum underflows in float32, and might still have mattered.
# Past the far end, no finite factors can make it large enough to show.
_GAP_FLOAT32 = -80.0, -300.0
_GAP_FLOAT64 = -700.0, -2200.0
# Between these, a product of two factors is a normal number, and k times one does not overflow.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-15, 1e30
_SMALLEST_GRADIENT = 1e-35  # its reciprocal is finite

# A step waits for the one before it, so several vectors take turns.
GROUP = 3


def group_for(z: Array) -> int:
    """How many vectors the backward pass takes at a time."""
    return GROUP if len(z) * z.itemsize > VECTOR_BYTES else 1


@Kernel
def forward(
    out: Array,
    redo: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    halt: Array,
) -> float:
    failures, width, stop = 0.0, lanes(z), len(z)
    k, lost = slots(zeros(z, n, n), GROUP), slots(zeros(z, 1, 1), GROUP)
    a, b = slots(zeros(z, n, 1), GROUP), slots(zeros(z, n, 1), GROUP)
    for first in range(0, stop, GROUP * width):
        count = min(GROUP, (stop - first - 1) // width + 1)
        for v in range(count):
            logits = orient(load_matrices(z, (first + v * width, offset), n), rules)
            shifted, p, _, _ = first_normalisation(logits, rules)
            k[v], lost[v] = p + rules.entry_eps, _leaves_range(shifted, rules, z.itemsize)
        _iterate(k, a, b, count, None, rules, halt)
        for v in range(count):
            t = first + v * width
            store_matrices(out, (t, 0), orient(a[v] * (k[v] * b[v].T), rules))
            failed = _out_of_range(a[v], b[v], lost[v])
            store(redo, (0, t), stop - t, failed)
            failures += lane_sum(failed)[0]
    return failures


@Kernel
def backward(
    out: Array,
    redo: Array,
    room: Array,
    grad: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    halt: Array,
) -> float:
    """`room` is a workspace of group·4·iterations·n vectors. `out` is laid out like z."""
    failures, width, stop = 0.0, lanes(z), len(z)
    group, matrix, line = GROUP if stop > width else 1, zeros(z, n, n), zeros(z, n, 1)
    # For each vector and step, a row with the new factors, and beside them the divisors.
    history, _ = carve(room, z, group * 2 * rules.iterations, 2 * n)
    firsts, k = slots((matrix, matrix, line, line), GROUP), slots(matrix, GROUP)
    a, b = slots(line, GROUP), slots(line, GROUP)
    for first in range(0, stop, group * width):
        count = min(group, (stop - first - 1) // width + 1)
        for v in range(count):
            logits = orient(load_matrices(z, (first + v * width, offset), n), rules)
            firsts[v] = first_normalisation(logits, rules)
            k[v] = firsts[v][1] + rules.entry_eps
        _iterate(k, a, b, count, history, rules, halt)
        if is_set(halt):
            break
        for v in range(count):
            t = first + v * width
            # The gradient is scaled to about 1, so that its products with factors stay in range.
            g = orient(load_matrices(grad, (t, 0), n), rules)
            size = maximum(_largest(absolute(g)), _SMALLEST_GRADIENT)
            own, (shifted, p, _, _) = history[v * 2 * rules.iterations :], firsts[v]
            grad_k = _undo_all(k[v], (g * (1 / size)) * (a[v] * b[v].T), own, n, rules)
            g = first_backward(grad_k * p, firsts[v], rules) * size
            store_matrices(out, (t, offset), orient(g, rules))

            lost = if_above(1, total(g) * 0, _leaves_range(shifted, rules, z.itemsize), 1)
            failed = _out_of_range(a[v], b[v], lost)
            store(redo, (0, t), stop - t, failed)
            failures += lane_sum(failed)[0]
    return failures


@helper
def _iterate(k: Any, a: Any, b: Any, count: int, history: Any, rules: Rules, halt: Array) -> None:
    """Find the factors of `count` vectors. `history`, unless it is None, gets every step's."""
    for v in range(count):
        a[v] = b[v] = filled(a[v], 1)
        if history is not None:
            _keep(history, v * 2 * rules.iterations, 0, a[v])
    for iteration in range(rules.iterations):
        if is_set(halt):
            return
        for v in range(count if iteration > 0 else 0):
            a[v] = _normalise(k[v], a[v], b[v], history, v, 2 * iteration, rules)
        for v in range(count):
            b[v] = _normalise(k[v].T, b[v], a[v], history, v, 2 * iteration + 1, rules)


@helper
def _normalise(k: Tile, a: Tile, b: Tile, history: Any, v: int, step: int, rules: Rules) -> Tile:
    """The rows' new factors."""
    sums = k @ b
    if rules.has_eps:
        divisor = maximum(rules.floor, fma(a, sums, rules.add))
        a = a / divisor
        if history is not None:
            _keep(history, v * 2 * rules.iterations + step, 1, divisor)
    else:
        a = 1 / sums
    if history is not None:
        _keep(history, v * 2 * rules.iterations + step, 0, a)
    return a


@helper
def _keep(history: Array, row: int, half: int, line: Tile) -> None:
    length = history.shape[1] // 2
    store(history, (row, half * length), length, line.T)


@helper
def _kept(history: Array, row: int, half: int, n: int) -> Tile:
    length = history.shape[1] // 2
    return load(history, (row, half * length), length, 1, n).T


@helper
def _undo_all(k: Tile, grad_k: Tile, history: Array, n: int, rules: Rules) -> Tile:
    """Only the sums of the gradient by log p, along rows and columns, carry from step to step."""
    by_row, by_column = row_sum(grad_k * k), row_sum((grad_k * k).T)
    for step in range(2 * rules.iterations - 1, 0, -2):
        turned, by_column, by_row = _undo(k.T, grad_k.T, by_column, by_row, history, step, n, rules)
        grad_k = turned.T
        if step > 1:
            grad_k, by_row, by_column = _undo(
                k, grad_k, by_row, by_column, history, step - 1, n, rules
            )
    return grad_k


@helper
def _undo(
    k: Tile,
    grad_k: Tile,
    by_row: Tile,
    by_column: Tile,
    history: Array,
    step: int,
    n: int,
    rules: Rules,
) -> tuple[Tile, Tile, Tile]:
    """The backward pass of a `_normalise` of the rows."""
    a, b = _kept(history, step, 0, n), _kept(history, step - 1, 0, n)
    pull, kept = a * (0 - by_row), filled(by_row, 0)
    if rules.has_eps:
        divisor = _kept(history, step, 1, n)
        pull = if_above(divisor, rules.floor, pull, 0)
        kept = by_row * if_above(divisor, rules.floor, rules.add / divisor, 1)
    return fma(pull, b.T, grad_k), kept, fma(b, k.T @ pull, by_column)


@helper
def _leaves_range(shifted: Tile, rules: Rules, itemsize: int) -> Tile:
    """1 in the lanes where an entry that might matter was lost, and 0 in the others."""
    near, far = _GAP_FLOAT32 if itemsize == 4 else _GAP_FLOAT64
    lowest = 0 - _largest(if_above(shifted, far, 0 - shifted, 0))
    return if_above(-math.inf if rules.has_entry_eps else near, lowest, 1, 0)


@helper
def _out_of_range(a: Tile, b: Tile, failed: Tile) -> Tile:
    """1 in the lanes that have failed or whose factors cannot be trusted, NaN among them."""
    by_line = if_above(a, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, a, failed, 1), 1)
    return _largest(if_above(b, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, b, by_line, 1), 1))


@helper
def _largest(tile: Tile) -> Tile:
    return row_max(row_max(tile).T)
