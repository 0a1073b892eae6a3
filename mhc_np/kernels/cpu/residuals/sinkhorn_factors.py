"""Sinkhorn for matrices of any size, by the factors of their rows and columns.

k = exp(logits) stays fixed, and the iterate is a[i] · k[i, j] · b[j], so an iteration reads the
matrix once. k is stored times a large power of two, the *headroom*, which keeps its small entries
from underflowing. Those that still do are too small to show in the result unless the factors grow
as large as the headroom. A matrix for which they do, or that is undefined, gets a 1 in `redo`.

The work comes in `stages`. The odd ones go through the rows, and the even ones are short.
"""

import math
from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.residuals.matrices import (
    ROWS,
    Form,
    add_rows,
    copy,
    fill,
    get,
    get_logits,
    get_rows,
    mark,
    prepare,
    put,
    put_unpadded,
    row_dots,
    row_maxima,
    take_sums,
    whole_max,
    whole_sum,
)
from mhc_np.kernels.cpu.residuals.stages import Team, next_task
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, prefetch, zeros
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import Scale, scaled_difference
from mhc_np.kernels.tile.arithmetic import Tile, exp, filled, fma, if_above, maximum, row_max

# The headroom, a whole number `lift` near its logarithm, headroom / exp(lift), and the smallest
# factor: below that, a sum times the headroom might overflow.
_RANGE_FLOAT32 = 2.0**72, 50.0, 2.0**72 / math.exp(50), 1e-15
_RANGE_FLOAT64 = 2.0**720, 499.0, 2.0**720 / math.exp(499), 1e-75


class Settings(NamedTuple):
    form: Form
    rules: Rules
    scale: Scale
    halt: Array  # a flag that Ctrl-C sets


class State(NamedTuple):
    """What a stage leaves for the next. A step's `share` is the part of its divisor that is eps."""

    k: Array
    rows: Array  # for each iteration and row: the share, and the new a
    columns: Array  # for each iteration two lines: the old b, and the share. Then the last b.
    starts: Array  # for each row: its shift, and the share of the first normalisation
    sums: Array  # of the columns
    padding: Array
    keeps: int  # 1 if every iteration is kept, and 0 if each overwrites the one before


def scratch_size(form: Form, kept: int = 1) -> int:
    """The vectors in a `State` with `kept` iterations."""
    return (form.rows + form.blocks) * form.vectors + 2 * (kept + 1) * (form.n + form.vectors)


@Kernel
def forward(
    out: Array, redo: Array, z: Array, scratch: Array, settings: Settings, team: Team
) -> bool:
    """Write each matrix's result to `out`. Returns True if any must be redone."""
    form, rules, state = settings.form, settings.rules, carve_state(scratch, z, 0, settings)[0]
    k, stage, any_failed = state.k[: form.n], -1, False
    for t in range(0, len(z), form.abreast):
        while True:
            stage, rows = next_task(stage, 2 * rules.iterations + 2, team, settings.halt, form.n)
            if stage < 0:
                break
            if stage <= 2 * rules.iterations:
                iterate(stage, rows, z, t, k, state, settings)
            else:
                p = k if form.copied else out[t]
                for i in rows:
                    a = get_rows(state.rows, i, lanes(k)) * lowering(k)
                    for c in range(0, k.shape[1], lanes(k)):
                        put_unpadded(p, i, c, a * (get_rows(k, i, c) * get(state.columns, 0, c)))
                copy(out, t, k, rows, False, form)
            if stage == 2 * rules.iterations:
                any_failed |= mark(redo, t, out_of_range(state, form), form)
    return any_failed


@helper
def carve_state(scratch: Array, like: Array, keeps: int, settings: Settings) -> tuple[State, Array]:
    form, kept = settings.form, settings.rules.iterations if keeps else 1
    k, scratch = carve(scratch, like, form.rows, form.vectors)
    rows, scratch = carve(scratch, like, kept * form.n, 2)
    columns, scratch = carve(scratch, like, 2 * kept + keeps, form.vectors)
    starts, scratch = carve(scratch, like, form.n, 2)
    sums, scratch = carve(scratch, like, form.blocks, form.vectors)
    padding, scratch = carve(scratch, like, 1, form.vectors)
    return State(k, rows, columns, starts, sums, padding, keeps), scratch


@helper
def iterate(
    stage: int, rows: range, z: Array, t: int, own: Array, state: State, settings: Settings
) -> None:
    """Run one stage of the iteration, for the matrices from t on. `own` is for their copy."""
    form = settings.form
    if stage == 1:
        copy(z, t, own, rows, True, form)
        logits, whole = own if form.copied else z[t], own if form.abreast > 1 else z[t]
        _start(rows, logits, whole, state, settings)
    else:
        run_step(stage, rows, state, form, settings.rules)


@helper
def run_step(stage: int, rows: range, state: State, form: Form, rules: Rules) -> None:
    """Run any stage of the iteration but number 1, which fills k."""
    if stage == 0:
        prepare(state.k, state.sums, state.padding, form)
        fill(state.columns[:1], 1.0)
    elif stage % 2:
        _row_step(stage // 2, rows, state, form, rules)
    else:
        _column_step(stage // 2 - 1, state, form, rules)


@helper
def _start(rows: range, z: Array, whole: Array, state: State, settings: Settings) -> None:
    """Fill k and normalise its rows. Other threads may yet be copying z, but not the `whole`."""
    form, rules, scale, _ = settings
    k, first, step = state.k[: form.n], state.rows[: form.n], lanes(z)
    top = zero = zeros(k, ROWS, 1)
    unit = zero + 1
    for i in rows:
        if i == rows.start or not rules.shifts_matrix:
            top = row_maxima(whole if rules.shifts_matrix else z[i : i + ROWS], state.padding, form)
        if rules.shifts_matrix:
            top = filled(top, row_max(top.T))
        elif not rules.shifts_rows:
            top = maximum(0, top)  # this only keeps exp finite, so the eps must shrink with the row
            unit = exp(0 - top)
        total = zero
        for c in range(0, k.shape[1], step):
            e = exponential(get_logits(z, i, c, state.padding), top, scale, k)
            prefetch(z, (i + ROWS, c), ROWS, 1)
            put(k, i, c, e)
            total = total + e
        total = whole_sum(total, form) * lowering(k)
        add, floor = rules.first_add * unit, rules.first_floor * unit
        a, shares = _normalise(zero + 1, total, add, floor, rules)
        for record, left, right in ((first, zero, a), (state.starts, top, shares)):
            put(record, i, 0, left)
            put(record, i, step, right)
        if rules.has_entry_eps:
            eps = rules.entry_eps / lowering(k) / a
            for c in range(0, k.shape[1], step):
                put(k, i, c, fma(eps, 1 - get(state.padding, 0, c), get_rows(k, i, c)))
        add_rows(state.sums, a, state.k, i, ROWS)


@helper
def _row_step(iteration: int, rows: range, state: State, form: Form, rules: Rules) -> None:
    """Normalise the rows, and sum the columns while each row is in the cache."""
    k, n, now, before = state.k, form.n, iteration * state.keeps, (iteration - 1) * state.keeps
    old, new = state.rows[before * n : before * n + n], state.rows[now * n : now * n + n]
    rows = sweep(rows, iteration)
    for i in rows:
        dots = row_dots(k, i, state.columns, 2 * now, form) * lowering(k)
        a, shares = _normalise(get_rows(old, i, lanes(k)), dots, rules.add, rules.floor, rules)
        put(new, i, 0, shares)
        put(new, i, lanes(k), a)
        add_rows(state.sums, a, k, i, rows.step)


@helper
def _column_step(iteration: int, state: State, form: Form, rules: Rules) -> None:
    columns, line = state.columns, 2 * iteration * state.keeps
    for c in range(0, columns.shape[1], lanes(columns)):
        total = fma(take_sums(state.sums, c), lowering(columns), get(state.padding, 0, c))
        b, share = _normalise(get(columns, line, c), total, rules.add, rules.floor, rules)
        put(columns, line + 1, c, share)
        put(columns, line + 2 * state.keeps, c, b)


@helper
def _normalise(
    factor: Tile, total: Tile, add: Tile, floor: Tile, rules: Rules
) -> tuple[Tile, Tile]:
    """The new factor of a row or column whose sum is factor · total, and the step's share.

    A factor that has become 0 turns to NaN, so that `out_of_range` sees it at the end.
    """
    if not rules.has_eps:
        return if_above(factor, 0, 1 / total, math.nan), filled(total, 0)
    inverse = 1 / factor
    extra, least = add * inverse, floor * inverse
    divisor = maximum(least, total + extra)
    new = 1 / divisor
    return new, if_above(divisor, least, extra * new, 1)


@helper
def out_of_range(state: State, form: Form) -> Tile:
    """Return 1 for the matrices whose last factors are too small, too large or NaN, or else 0."""
    k = state.k
    (headroom, _, _, least), a, b = _range(k), zeros(k, 1, 1), zeros(k, 1, 1)
    for i in range(len(state.rows) - form.n, len(state.rows)):
        factor = get(state.rows, i, lanes(k))
        a = maximum(if_above(factor, least, factor, math.inf), a)
    for c in range(0, k.shape[1], lanes(k)):
        factor = get(state.columns, state.keeps * (len(state.columns) - 1), c)
        b = maximum(if_above(factor, least, factor, math.inf), b)
    # An entry that underflowed in k is then below 8 times the smallest normal float.
    return if_above(8 * headroom, a * whole_max(b, form), 0, 1)


@helper
def sweep(rows: range, turn: int) -> range:
    """The rows, backwards on every other turn, so that a pass begins with what is in the cache."""
    last = rows.start + (rows.stop - 1 - rows.start) // ROWS * ROWS
    return range(last, rows.start - 1, -ROWS) if turn % 2 else rows


@helper
def exponential(z: Tile, top: Tile, scale: Scale, like: Array) -> Tile:
    """headroom · exp((z − top) / temperature), corrected for the rounding of the exponent."""
    headroom, lift, rest, _ = _range(like)
    x, lost = scaled_difference(z, top, scale)
    e = exp(if_above(-lift, x, x + lift, x)) * if_above(-lift, x, rest, headroom)
    return if_above(e, 0, fma(e, lost, e), e)


@helper
def lowering(like: Array) -> float:
    """What takes the headroom off again."""
    return 1 / _range(like)[0]


@helper
def _range(like: Array) -> tuple[float, float, float, float]:
    return _RANGE_FLOAT32 if like.itemsize == 4 else _RANGE_FLOAT64
