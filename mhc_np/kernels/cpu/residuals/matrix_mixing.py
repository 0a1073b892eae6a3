"""The projection onto weights that mix channels and states. `reference.matrix_mixing` defines it.

The first stage takes e = exp of the (C, C, H) logits, and sums each pair of channels over its
states. Those totals are the k of `sinkhorn_factors`, whose stages find the factors a and b. The
last stage writes a · e · b, or e · (a · b · grad + what comes through the factors).

For the sums, a vector holds as many whole pairs as fit, or else some states of one pair.
"""

import math
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import FLOAT64, Array, DType, cast, compute_type
from mhc_np.conventions import Convention, cached_per_convention
from mhc_np.kernels.cpu.residuals import sinkhorn_factors_backward as backward
from mhc_np.kernels.cpu.residuals.matrices import (
    ROWS,
    Form,
    add_rows,
    fill,
    form_of,
    get,
    get_rows,
    get_unpadded,
    largest_size,
    put,
    put_unpadded,
    row_dots,
)
from mhc_np.kernels.cpu.residuals.running import EXP_WORK, rules_for_factors, run_haltably, scale_of
from mhc_np.kernels.cpu.residuals.sinkhorn_factors import (
    Settings,
    State,
    carve_state,
    exponential,
    lowering,
    out_of_range,
    run_step,
    scratch_size,
)
from mhc_np.kernels.cpu.residuals.stages import ALONE, LEAST_SHARED, Team, next_task, share_rows
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, Switch, helper
from mhc_np.kernels.cpu.tile.lanes import max_of_lanes, permute
from mhc_np.kernels.cpu.tile.memory import is_set, lanes, load, prefetch, store, zeros
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.workspace import carve, workspace
from mhc_np.kernels.sinkhorn.rules import Rules, is_moderate
from mhc_np.kernels.sinkhorn.steps import SMALLEST_SIZE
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
from mhc_np.reference import matrix_mixing as reference

_MOST_CANCELLING = 64  # times, by which a gradient may be smaller than its terms
_MOST_STATES = 256  # that float32 sums accurately, one vector after another
# The rows of a table that has a column for each lane: its number, and where the pair of that number
# begins. Then, for 1, 2, 4, …: a 1 if the lane that far on is of the same pair.
_LANE, _START, _IS_SHARED = range(3)


class _Matrices(NamedTuple):
    """The arguments, each with a row for an output channel, and how a vector holds their pairs."""

    out: Array
    grad: Array
    z: Array
    table: Array
    states: int
    pairs: int  # in a vector


def project(grad: Array | None, z: Array, convention: Convention, temperature: float) -> Array:
    """Compute the weights, or with a `grad` the gradient of z.

    What float32 cannot hold is redone in float64, and what that cannot hold by the reference.
    """
    fits = is_moderate(temperature) and (z.shape[2] <= _MOST_STATES or z.dtype == FLOAT64)
    result = _try(grad, z, convention, temperature) if fits else None
    if result is not None:
        return result
    wide, grad = cast(z, FLOAT64), grad if grad is None else cast(grad, FLOAT64)
    if z.dtype != FLOAT64:
        return cast(project(grad, wide, convention, temperature), compute_type(z.dtype))
    if grad is None:
        return reference.matrix_mixing(z, convention.iterations, temperature)
    return reference.matrix_mixing_backward(grad, z, convention.iterations, temperature)


def _try(grad: Array | None, z: Array, convention: Convention, temperature: float) -> Array | None:
    (n, _, states), dtype, has_grad = z.shape, compute_type(z.dtype), grad is not None or None
    form, rules, vectors, table, pairs = _plan(convention, n, states, dtype, has_grad)
    out = empty((n, n * states), dtype)
    given = out if grad is None else grad.reshape(out.shape)
    matrices = _Matrices(out, given, z.reshape(out.shape), table, states, pairs)

    def run(halt: Array, failed: Array) -> bool:
        settings = Settings(form, rules, scale_of(temperature, dtype), halt)
        args = failed, matrices, workspace(vectors), has_grad, settings
        if z.size >= LEAST_SHARED:
            share_rows(_project, args, form, z.size)
        else:
            _project(*args, ALONE)
        return bool(failed[0])

    work = (n * n * rules.iterations + z.size * EXP_WORK) * (2 if has_grad else 1)
    return None if run_haltably(run, form, work, 0, np.zeros(1, bool)) else out.reshape(z.shape)


@cached_per_convention
def _plan(
    convention: Convention, n: int, states: int, dtype: DType, has_grad: Switch
) -> tuple[Form, Rules, int, Array, int]:
    """The form, the rules, the vectors of scratch, and the `table` and `pairs` of `_Matrices`."""
    form, lane = form_of(n, dtype.itemsize, alone=True), np.arange(VECTOR_BYTES // dtype.itemsize)
    distances = 2 ** np.arange((min(states, len(lane)) - 1).bit_length())[:, None]
    is_shared = lane % states + distances < min(states, len(lane))
    table = np.vstack([lane, lane * states % len(lane), is_shared]).astype(dtype)
    vectors = scratch_size(form)
    if has_grad:
        vectors = backward.scratch_size(form, convention.iterations) + form.rows * form.vectors
    return form, rules_for_factors(convention), vectors, table, len(lane) // states or 1


@Kernel
def _project(
    failed: Array, m: _Matrices, scratch: Array, has_grad: Switch, settings: Settings, team: Team
) -> None:
    """Write `m.out`, or else set `failed`."""
    form, rules, _, halt = settings
    state, scratch = carve_state(scratch, m.out, int(has_grad is not None), settings)
    stage, turn = -1, 2 * rules.iterations
    last = turn + 1
    if has_grad is None:
        products = state.k
    else:
        sums, scratch = backward.carve_sums(scratch, m.out, form)
        products, _ = carve(scratch, m.out, form.rows, form.vectors)  # each pair's sum of e · grad
        last += turn
    while True:
        stage, rows = next_task(stage, last + 1, team, halt, form.n)
        if stage < 0:
            return
        if stage == 1:
            for i in rows:
                _exponentiate(m, i, settings)
                size = _sum_pairs(state.k, products, m, i, has_grad)
                a = 1 / (row_dots(state.k, i, state.columns, 0, form) * lowering(m.out))
                put(state.rows[: form.n], i, 0, filled(a, 0))
                put(state.rows[: form.n], i, lanes(m.out), a)
                add_rows(state.sums, a, state.k, i, ROWS)
                if has_grad is not None:
                    put(sums.by_row, i, 0, size)
                    put(sums.by_row, i, lanes(m.out), size)
        elif stage <= turn:
            run_step(stage, rows, state, form, rules)
            if stage == turn and lane_sum(out_of_range(state, form))[0] > 0:
                failed[0] = True
        elif has_grad is None:
            for i in rows:
                _write_weights(m, i, state)
        if has_grad is None:
            continue
        if stage == turn:
            put(sums.size, 0, 0, maximum(largest_size(sums.by_row, form), SMALLEST_SIZE))
            fill(sums.by_column, 0.0)
        elif stage == turn + 1:
            _begin_backward(rows, products, sums, state, form)
        elif stage > turn:
            backward.run_step(2 * turn - stage, rows, sums, state, form)
        if stage == last:
            for i in rows:
                if not is_set(halt) and _write_gradient(m, i, products, sums, state, settings):
                    failed[0] = True


@helper
def _exponentiate(m: _Matrices, i: int, settings: Settings) -> None:
    """Write e to `ROWS` rows of `m.out`."""
    out, z, lane, length = m.out, m.z, get(m.table, _LANE, 0), m.z.shape[1]
    top = filled(zeros(out, ROWS, 1), -math.inf)
    for c in range(0, length, lanes(out)):
        top = maximum(if_above(length - c, lane, get_unpadded(z, i, c), top), top)
    top = max_of_lanes(top)
    for c in range(0, length, lanes(out)):
        prefetch(z, (i + ROWS, c), ROWS, 1)
        prefetch(m.grad, (i, c), ROWS, 1)
        put_unpadded(out, i, c, exponential(get_unpadded(z, i, c), top, settings.scale, out))


@helper
def _sum_pairs(k: Array, products: Array, m: _Matrices, i: int, has_grad: Switch) -> Tile:
    """Sum each pair's e in `ROWS` rows. With a grad, sum e · grad too, and return its maxima."""
    n, step = len(m.out), lanes(k)
    zero = size = zeros(k, ROWS, 1)
    for matrix in (k, products):  # the padding
        put(matrix, i, matrix.shape[1] - step, zero)
        fill(matrix[n : i + ROWS], 0.0)
    k, products = k[:n], products[:n]
    for j in range(0, n, m.pairs):
        count = min(m.pairs, n - j)
        total, weighted, stop = zero, zero, (j + count) * m.states
        for c in range(j * m.states, stop, step):
            e = load(m.out, (i, c), stop - c, ROWS, 1)
            total = total + e
            if has_grad is not None:
                g = load(m.grad, (i, c), stop - c, ROWS, 1)
                weighted, size = fma(e, g, weighted), maximum(absolute(g), size)
        store(k, (i, j), count, _sum_states(total, m.table))
        if has_grad is not None:
            store(products, (i, j), count, _sum_states(weighted, m.table))
    return size


@helper
def _sum_states(entries: Tile, table: Array) -> Tile:
    """Put the sum of each pair into the lane that has its number."""
    for row in range(_IS_SHARED, len(table)):
        further = permute(entries, get(table, _LANE, 0) + (1 << row - _IS_SHARED))
        entries = fma(further, get(table, row, 0), entries)
    return permute(entries, get(table, _START, 0))


@helper
def _of_entries(of_pairs: Array, i: int, c: int, rows: int, m: _Matrices) -> Tile:
    """Give each entry of a vector, from c on, the number that belongs to its pair."""
    (j, state), period = divmod(c, m.states), min(m.states, lanes(of_pairs))
    # The pair changes every `period` lanes, and the half keeps the quotient clear of rounding.
    behind = max(state + period - m.states, 0)  # the part of a period that lies before c
    pairs = (get(m.table, _LANE, 0) + (behind + 0.5)) * (1 / period)
    return permute(load(of_pairs, (i, j), of_pairs.shape[1] - j, rows, 1), pairs)


@helper
def _write_weights(m: _Matrices, i: int, state: State) -> None:
    a = get_rows(state.rows, i, lanes(m.out)) * lowering(m.out)
    for c in range(0, m.out.shape[1], lanes(m.out)):
        prefetch(m.out, (i + ROWS, c), ROWS, 1)
        b = _of_entries(state.columns, 0, c, 1, m)
        put_unpadded(m.out, i, c, a * (get_unpadded(m.out, i, c) * b))


@helper
def _begin_backward(
    rows: range, products: Array, sums: backward.Sums, state: State, form: Form
) -> None:
    """Sum a · products · b along the rows, and a · products along the columns."""
    for i in rows:
        a = get_rows(state.rows[-form.n :], i, lanes(products)) / get(sums.size, 0, 0)
        dots = row_dots(products, i, state.columns, len(state.columns) - 1, form)
        put(sums.by_row, i, 0, a * dots * lowering(products))
        add_rows(state.sums, a, products, i, ROWS)


@helper
def _write_gradient(
    m: _Matrices, i: int, through: Array, sums: backward.Sums, state: State, settings: Settings
) -> bool:
    """Write `ROWS` rows of the gradient. Those rows of `through` are scratch.

    Returns True if one is not finite, or if its terms cancel beyond float32's digits, as they do
    for weights near 1.
    """
    out, grad, (form, rules, scale, _) = m.out, m.grad, settings
    n, step, size = form.n, lanes(out), get(sums.size, 0, 0)
    zero = failed = terms = results = zeros(out, ROWS, 1)
    for j in range(0, n, step):
        put(through, i, j, backward.add_pulls(zero, i, j, state, n, rules))
    a = get_rows(state.rows[-n:], i, step) * lowering(out)
    for c in range(0, out.shape[1], step):
        prefetch(out, (i + ROWS, c), ROWS, 1)
        prefetch(grad, (i + ROWS, c), ROWS, 1)
        e, b = get_unpadded(out, i, c), _of_entries(state.columns, len(state.columns) - 1, c, 1, m)
        term = a * (e * b) * get_unpadded(grad, i, c)
        result = fma(e * _of_entries(through, i, c, ROWS, m) * lowering(out), size, term)
        terms, results = maximum(absolute(term), terms), maximum(absolute(result), results)
        put_unpadded(out, i, c, result * scale[0])
        failed = fma(0, result * scale[0], failed)
    terms, results = max_of_lanes(row_max(terms.T)), max_of_lanes(row_max(results.T))
    if out.itemsize == 4:
        failed = if_above(terms, results * _MOST_CANCELLING, 1, failed)
    return lane_sum(row_sum(failed.T))[0] != 0
