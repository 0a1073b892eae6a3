"""Sinkhorn for small matrices, one to a SIMD lane.

The matrix k that the first normalisation leaves stays fixed, and only the factors of its rows and
columns change: the iterate is a[i] · k[i, j] · b[j]. A matrix for which that leaves the float's
range gets a 1 in `redo`, for `sinkhorn_general`; the kernels return how many did.

Each row of `z` holds a matrix, from `offset` on.
"""

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.compiler import Kernel, helper
from mhc_np.kernels.cpu.halting import is_set
from mhc_np.kernels.cpu.tile_memory import (
    lane_sum,
    lanes,
    load,
    load_matrices,
    store,
    store_matrices,
    zeros,
)
from mhc_np.kernels.sinkhorn_rules import Rules
from mhc_np.kernels.sinkhorn_steps import first_backward, first_normalisation, orient, total
from mhc_np.kernels.tiles import Tile, absolute, filled, fma, if_above, maximum, row_max, row_sum

# An entry this far below its row's maximum underflows in float32, and might still have mattered.
# Past the far end, no finite factors can lift it into view.
_GAP_FLOAT32 = -80.0, -300.0
_GAP_FLOAT64 = -700.0, -2200.0
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-15, 1e30


@Kernel
def forward(
    out: Array,
    redo: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    halt: Array,
    start: int,
    stop: int,
) -> float:
    failures = 0.0
    for t in range(start, stop, lanes(z)):
        shifted, p, _ = first_normalisation(orient(load_matrices(z, (t, offset), n), rules), rules)
        k = p + rules.entry_eps
        a = b = filled(row_sum(k), 1)
        b, _ = _normalise(k.T, b, a, rules)
        for _iteration in range(rules.iterations - 1):
            if is_set(halt):
                return 0.0
            a, _ = _normalise(k, a, b, rules)
            b, _ = _normalise(k.T, b, a, rules)
        store_matrices(out, (t, 0), orient(a * (k * b.T), rules))

        failed = _out_of_range(shifted, a, b, rules, z.itemsize)
        store(redo, (0, t), stop - t, failed)
        failures += lane_sum(failed)[0]
    return failures


@Kernel
def backward(
    out: Array,
    redo: Array,
    history: Array,
    grad: Array,
    z: Array,
    offset: int,
    n: int,
    rules: Rules,
    halt: Array,
    start: int,
    stop: int,
) -> float:
    """`history` is a workspace of shape (2·iterations, 2, n, lanes). `out` is laid out like z."""
    failures, width, steps = 0.0, lanes(z), 2 * rules.iterations
    for t in range(start, stop, width):
        logits = orient(load_matrices(z, (t, offset), n), rules)
        shifted, p, first_divisor = first_normalisation(logits, rules)
        k = p + rules.entry_eps
        a = b = filled(first_divisor, 1)
        _record(history, 0, a, first_divisor)
        for step in range(1, steps, 2):
            if step > 1:
                a, divisor = _normalise(k, a, b, rules)
                _record(history, step - 1, a, divisor)
            b, divisor = _normalise(k.T, b, a, rules)
            _record(history, step, b, divisor)

        # The gradient is scaled to about 1, so that its products with the factors stay in range.
        g = orient(load_matrices(grad, (t, 0), n), rules)
        size = maximum(_largest(absolute(g)), 1e-35)
        grad_k = (g * (1 / size)) * (a * b.T)

        # Only the sums of the gradient by log p, along rows and columns, carry from step to step.
        by_row, by_column = row_sum(grad_k * k), row_sum((grad_k * k).T)
        for step in range(steps - 1, 0, -2):
            turned, by_column, by_row = _undo(
                k.T, grad_k.T, by_column, by_row, history, step, n, rules
            )
            grad_k = turned.T
            if step > 1:
                grad_k, by_row, by_column = _undo(
                    k, grad_k, by_row, by_column, history, step - 1, n, rules
                )

        g = first_backward(grad_k * p, shifted, p, first_divisor, rules) * size
        store_matrices(out, (t, offset), orient(g, rules))

        not_finite = if_above(1, total(g) * 0, zeros(z, 1, 1), 1)
        failed = maximum(not_finite, _out_of_range(shifted, a, b, rules, z.itemsize))
        store(redo, (0, t), stop - t, failed)
        failures += lane_sum(failed)[0]
    return failures


@helper
def _normalise(k: Tile, a: Tile, b: Tile, rules: Rules) -> tuple[Tile, Tile]:
    """The rows' new factors, and the divisor."""
    divisor = maximum(rules.floor, fma(a, k @ b, rules.add))
    return a / divisor, divisor


@helper
def _record(history: Array, step: int, factors: Tile, divisor: Tile) -> None:
    store(history, (step, 0, 0, 0), lanes(history), factors)
    store(history, (step, 1, 0, 0), lanes(history), divisor)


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
    a = load(history, (step, 0, 0, 0), lanes(history), n, 1)
    divisor = load(history, (step, 1, 0, 0), lanes(history), n, 1)
    b = load(history, (step - 1, 0, 0, 0), lanes(history), n, 1)
    pull = if_above(divisor, rules.floor, a * (0 - by_row), 0)
    by_row = by_row * if_above(divisor, rules.floor, rules.add / divisor, 1)
    return fma(pull, b.T, grad_k), by_row, fma(b, k.T @ pull, by_column)


@helper
def _out_of_range(shifted: Tile, a: Tile, b: Tile, rules: Rules, itemsize: int) -> Tile:
    """1 in the lanes whose result cannot be trusted, NaN among them, and 0 in the others."""
    failed = if_above(a, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, a, 0, 1), 1)
    failed = if_above(b, _SMALLEST_FACTOR, if_above(_LARGEST_FACTOR, b, failed, 1), 1)
    if not rules.has_entry_eps:
        near, far = _GAP_FLOAT32 if itemsize == 4 else _GAP_FLOAT64
        failed = row_max(if_above(near, shifted, if_above(shifted, far, 1, failed), failed))
    return row_max(failed.T)


@helper
def _largest(tile: Tile) -> Tile:
    return row_max(row_max(tile).T)
