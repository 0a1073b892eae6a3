"""The backward pass of `sinkhorn_factors`. It iterates again, and keeps the factors of every step.

From step to step only the row and column sums of the gradient of log(a · k · b) carry. A row step
adds pull[i] · b[j] to the gradient of k[i, j], and a column step adds a[i] · pull[j]. Each pull
takes the place of its step's share in the `State`, and they are all added at the end.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.residuals import sinkhorn_factors
from mhc_np.kernels.cpu.residuals.matrices import (
    BLOCK,
    ROWS,
    Form,
    add_rows,
    copy,
    fill,
    get,
    get_logits,
    get_rows,
    get_unpadded,
    largest_size,
    mark,
    put,
    put_unpadded,
    row_dots,
    take_sums,
    whole_sum,
)
from mhc_np.kernels.cpu.residuals.sinkhorn_factors import (
    Settings,
    State,
    carve_state,
    exponential,
    iterate,
    lowering,
    out_of_range,
    sweep,
)
from mhc_np.kernels.cpu.residuals.stages import Team, next_task
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import add_to, is_set, lanes, load, zeros
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import SMALLEST_SIZE
from mhc_np.kernels.tile.arithmetic import Tile, add_product, fma, if_above, maximum


class Sums(NamedTuple):
    """The sums of the gradient, which is divided by its `size` to keep its products in range."""

    by_row: Array  # at the end: each row's gradient of its shift, and beside it the tied maxima
    by_column: Array
    size: Array  # then the totals of `by_row`'s two columns


def scratch_size(form: Form, iterations: int) -> int:
    own = (2 * form.n * form.copied + 1) * form.vectors + 2 * form.n + 3
    return sinkhorn_factors.scratch_size(form, iterations) + own


@Kernel
def backward(
    out: Array, redo: Array, grad: Array, z: Array, scratch: Array, settings: Settings, team: Team
) -> bool:
    """Write each matrix's gradient to `out`. Returns True if any must be redone."""
    form, rules = settings.form, settings.rules
    state, scratch = carve_state(scratch, z, 1, settings)
    own_z, scratch = carve(scratch, z, form.n * form.copied, form.vectors)
    own_g, scratch = carve(scratch, z, form.n * form.copied, form.vectors)
    sums, _ = carve_sums(scratch, z, form)
    stage, turn, any_failed = -1, 2 * rules.iterations, False
    for t in range(0, len(z), form.abreast):
        logits, given, result = (own_z, own_g, own_g) if form.copied else (z[t], grad[t], out[t])
        while True:
            stage, rows = next_task(stage, 2 * turn + 4, team, settings.halt, form.n)
            if stage < 0:
                break
            if stage <= turn:
                iterate(stage, rows, z, t, own_z, state, settings)
                if stage == 1:
                    copy(grad, t, own_g, rows, True, form)
                if stage == turn:
                    size = largest_size(own_g if form.abreast > 1 else grad[t], form)
                    put(sums.size, 0, 0, maximum(size, SMALLEST_SIZE))
                    fill(sums.by_column, 0.0)
            elif stage == turn + 1:
                _begin(rows, given, sums, state, form)
            elif stage <= 2 * turn:
                run_step(2 * turn - stage, rows, sums, state, form)
            elif stage == 2 * turn + 1:
                _finish(result, rows, given, logits, sums, state, settings)
            elif stage == 2 * turn + 2:
                failed = if_above(1, _total_shifts(sums), out_of_range(state, form), 1)
                any_failed |= mark(redo, t, failed, form)
            else:
                if rules.has_eps and (rules.shifts_rows or rules.shifts_matrix):
                    _shift_backward(result, rows, logits, sums, state, rules)
                copy(out, t, own_g, rows, False, form)
    return any_failed


@helper
def carve_sums(scratch: Array, like: Array, form: Form) -> tuple[Sums, Array]:
    by_row, scratch = carve(scratch, like, form.n, 2)
    by_column, scratch = carve(scratch, like, 1, form.vectors)
    size, scratch = carve(scratch, like, 3, 1)
    return Sums(by_row, by_column, size), scratch


@helper
def _begin(rows: range, given: Array, sums: Sums, state: State, form: Form) -> None:
    """Sum given · a · k · b along the rows, and given · a · k along the columns."""
    k, unit = state.k, 1 / get(sums.size, 0, 0)
    for i in rows:
        a, dots = get_rows(state.rows[-form.n :], i, lanes(k)), zeros(k, ROWS, 1)
        for c in range(0, k.shape[1], lanes(k)):
            g, entries = (get_unpadded(given, i, c) * unit) * a, get_rows(k, i, c)
            add_to(state.sums, (i // BLOCK, c), None, g.T @ entries)
            dots = fma(g * get(state.columns, len(state.columns) - 1, c), entries, dots)
        put(sums.by_row, i, 0, whole_sum(dots, form) * lowering(k))


@helper
def run_step(step: int, rows: range, sums: Sums, state: State, form: Form) -> None:
    """Go back through a normalisation. Step 0 is the first of the columns, and −1 of the rows."""
    if step % 2:
        _row_step((step + 1) // 2, rows, sums, state, form)
    else:
        _column_step(step // 2, sums, state, form)


@helper
def _column_step(iteration: int, sums: Sums, state: State, form: Form) -> None:
    columns, line = state.columns, 2 * iteration + 1
    for c in range(0, columns.shape[1], lanes(columns)):
        b, share = get(columns, line + 1, c), get(columns, line, c)
        total = fma(b, take_sums(state.sums, c) * lowering(columns), get(sums.by_column, 0, c))
        put(sums.by_column, 0, c, total * share)
        put(columns, line, c, _pull(b * total, share))


@helper
def _row_step(iteration: int, rows: range, sums: Sums, state: State, form: Form) -> None:
    k, own = state.k, state.rows[iteration * form.n : (iteration + 1) * form.n]
    rows = sweep(rows, iteration)
    for i in rows:
        a, shares = get_rows(own, i, lanes(k)), get_rows(own, i, 0)
        dots = row_dots(k, i, state.columns, 2 * iteration + 1, form) * lowering(k)
        total = fma(a, dots, get_rows(sums.by_row, i, 0))
        pulls = _pull(a * total, shares)
        put(sums.by_row, i, 0, total * shares)
        put(own, i, 0, pulls)
        add_rows(state.sums, pulls, k, i, rows.step)


@helper
def _pull(total: Tile, share: Tile) -> Tile:
    """−total, or 0 where the divisor was held at its floor."""
    return if_above(1, share, 0 - total, 0)


@helper
def add_pulls(g: Tile, i: int, c: int, state: State, n: int, rules: Rules) -> Tile:
    """Add what every step gives to a tile of the gradient of k."""
    for iteration in range(rules.iterations):
        left = load(state.rows[iteration * n :][:n], (i, 0), None, ROWS, 2)
        g = add_product(left, load(state.columns, (2 * iteration, c), None, 2, 1), g)
    return g


@helper
def _finish(
    out: Array, rows: range, given: Array, z: Array, sums: Sums, state: State, settings: Settings
) -> None:
    """Add up the gradient of k, and take it back through the first normalisation and exp."""
    form, rules, scale, halt = settings
    k, n, step, size = state.k[: form.n], form.n, lanes(z), get(sums.size, 0, 0)
    unit, factor = 1 / size, size * scale[0]
    for i in rows:
        if is_set(halt):
            return
        top, shares = get_rows(state.starts, i, 0), get_rows(state.starts, i, step)
        a = get_rows(state.rows[-n:], i, step)
        total = ties = nan = zeros(k, ROWS, 1)
        for c in range(0, k.shape[1], step):
            b = get(state.columns, 2 * rules.iterations, c)
            g = add_pulls((get_unpadded(given, i, c) * unit) * a * b, i, c, state, n, rules)
            if rules.has_eps:
                logits = get_logits(z, i, c, state.padding)
                ties = if_above(top, logits, ties, ties + 1)
                if rules.has_entry_eps:
                    put(k, i, c, exponential(logits, top, scale, k))
            g = (g * get_rows(k, i, c)) * lowering(k)
            put_unpadded(out, i, c, g)
            total = total + g
        total = whole_sum(total, form)
        a, pulls = get_rows(state.rows[:n], i, step) * lowering(k), _pull(total, shares)
        for c in range(0, k.shape[1], step):
            g = fma(get_rows(k, i, c) * a, pulls, get_unpadded(out, i, c)) * factor
            put_unpadded(out, i, c, g)
            nan = fma(0, g, nan)
        put(sums.by_row, i, 0, total * shares * factor + whole_sum(nan, form))
        put(sums.by_row, i, step, whole_sum(ties, form))


@helper
def _total_shifts(sums: Sums) -> Tile:
    """Total the rows' gradients of the shift, and their ties. Returns 0, or NaN if not finite."""
    for side in range(2):
        total = zeros(sums.size, 1, 1)
        for i in range(len(sums.by_row)):
            total = total + get(sums.by_row, i, side * lanes(sums.size))
        put(sums.size, 1 + side, 0, total)
    return 0 * get(sums.size, 1, 0)


@helper
def _shift_backward(
    out: Array, rows: range, z: Array, sums: Sums, state: State, rules: Rules
) -> None:
    """Under a guard the shift does not cancel, and tied maxima share its gradient."""
    for i in rows:
        top = get_rows(state.starts, i, 0)
        each = get_rows(sums.by_row, i, 0) / get_rows(sums.by_row, i, lanes(z))
        if rules.shifts_matrix:
            each = zeros(z, ROWS, 1) + get(sums.size, 1, 0) / get(sums.size, 2, 0)
        for c in range(0, z.shape[1], lanes(z)):
            of_maxima = if_above(top, get_unpadded(z, i, c), 0, each)
            put_unpadded(out, i, c, get_unpadded(out, i, c) - of_maxima)
