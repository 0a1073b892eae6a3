"""Sinkhorn's limit by Newton's method, in float64. `reference.residuals.birkhoff` has the formulas.

A step is solved by conjugate gradients, for which a product with the Hessian is one read of the
matrix. The sums of a result show whether it is right. A matrix whose sums are not goes to the
reference, which can start from the best permutation.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import FLOAT64, Array, DType, cast
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.residuals.matrices import (
    ROWS,
    Form,
    add_rows,
    copy,
    fill,
    form_of,
    get,
    get_logits,
    get_rows,
    get_unpadded,
    largest_size,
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
from mhc_np.kernels.cpu.residuals.running import matrices_in, run_haltably, where_marked
from mhc_np.kernels.cpu.residuals.sinkhorn_factors import exponential
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import add_to, is_set, lanes, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.workspace import carve, workspace
from mhc_np.kernels.sinkhorn.rules import is_moderate
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    absolute,
    exp,
    fma,
    if_above,
    maximum,
    row_sum,
)
from mhc_np.layout import Layout
from mhc_np.reference.residuals import birkhoff as reference
from mhc_np.reference.residuals.birkhoff import ROUNDING

# Sinkhorn's own steps come first. They and Newton's are short enough that an entry which
# underflowed at the start could not have grown to matter.
_FIRST_STEPS, _SMALLEST_SUM = 4, 1e-10
_MOST_STEPS, _LONGEST_STEP = 100, 2.0
_DAMPING, _GOAL = 0.1, 0.05  # of a step's solve, as multiples of the largest error of a sum
_MOST_PRODUCTS = 300  # with the Hessian, in one solve
_WORK, _CHUNK_WORK = 2**11, 2**24  # reads of a hard matrix; entries × those reads in a chunk

# The lines of a `State`.
_FACTOR, _SUM, _DIAGONAL, _RESIDUAL, _DIRECTION, _PRODUCT, _SOLUTION = range(7)


class State(NamedTuple):
    p: Array
    lines: Array
    sums: Array  # of the columns
    padding: Array


def tempered(z: Array, temperature: float) -> Array:
    """The limit for (tokens, n, n) logits, divided by the temperature."""
    return _run(temperature, z.dtype, z)


def tempered_backward(grad: Array, z: Array, temperature: float) -> Array:
    limit = _run(temperature, FLOAT64, z)
    return _run(temperature, z.dtype, z, grad, limit)


def forward(z: Array, layout: Layout, convention: Convention) -> Array:
    return tempered(matrices_in(z, layout), 1.0)


def backward(grad: Array, z: Array, layout: Layout, convention: Convention) -> Array:
    """Begin the gradient of z. Only its res part is written."""
    out, grad_res = np.empty_like(z), tempered_backward(grad, matrices_in(z, layout), 1.0)
    out[:, layout.res] = grad_res.reshape(len(z), layout.n**2)
    return out


def _run(temperature: float, dtype: DType, z: Array, *grad_and_limit: Array) -> Array:
    """The limit or, given it and its gradient, that of z. The reference redoes what is left."""
    (tokens, n, _), kernel = z.shape, _gradient if grad_and_limit else _limit
    exact: Any = reference.tempered_backward if grad_and_limit else reference.tempered
    form, out, redo = form_of(n, 8), empty((tokens, n, n), dtype), np.ones(tokens)

    def run(halt: Array, out: Array, redo: Array, *inputs: Array) -> bool:
        wide = out if dtype == FLOAT64 else np.empty(out.shape)
        scratch = workspace((2 * form.rows + form.blocks + _SOLUTION + 2) * form.vectors)
        arrays = wide, redo[None], *(cast(array, FLOAT64) for array in inputs), scratch
        failed = kernel(*arrays, form, 1 / temperature, halt)
        if wide is not out:
            out[:] = cast(wide, dtype)
        return failed

    work, arrays = n * n * _WORK, (out, redo, *(grad_and_limit or [z]))
    if not is_moderate(temperature) or run_haltably(run, form, work, _CHUNK_WORK, *arrays):
        marked, *rest = where_marked(redo, *grad_and_limit[:1], z)
        out[marked] = exact(*(cast(array, dtype) for array in rest), temperature)
    return out


@Kernel
def _limit(
    out: Array, redo: Array, z: Array, scratch: Array, form: Form, scale: float, halt: Array
) -> bool:
    """Write each matrix's limit to `out`. Returns True if any must be redone."""
    state, _ = _carve_state(scratch, z, form)
    p, lines, step, tolerance = state.p[: form.n], state.lines, lanes(z), ROUNDING * form.n
    rows, any_failed = range(0, form.n, ROWS), False
    for t in range(0, len(z), form.abreast):
        copy(z, t, p, rows, True, form)
        logits = p if form.copied else z[t]
        for i in rows:
            top = row_maxima(logits[i : i + ROWS], state.padding, form)
            for c in range(0, p.shape[1], step):
                entries = get_logits(logits, i, c, state.padding)
                put(p, i, c, exponential(entries, top, (scale, 0.0), p))
        fill(lines[_FACTOR : _FACTOR + 1], 1.0)

        error = zeros(z, 1, 1) + 1
        for count in range(_MOST_STEPS):
            error = _rescale(state, if_above(error, tolerance, 1, 0), form)
            if is_set(halt) or not _is_any_above(error, tolerance):
                break
            if count >= _FIRST_STEPS:
                _solve(state, error * _DAMPING, maximum(error * _GOAL, tolerance / 2), form, halt)
            for c in range(0, p.shape[1], step):
                b = 1 / maximum(_SMALLEST_SUM, get(lines, _SUM, c))
                if count >= _FIRST_STEPS:
                    w = maximum(-_LONGEST_STEP, get(lines, _SOLUTION, c))
                    b = exp(if_above(w, _LONGEST_STEP, _LONGEST_STEP, w))
                put(lines, _FACTOR, c, if_above(error, tolerance, b, 1))

        failed = maximum(_is_beyond(error, tolerance), _has_doubtful_zeros(state, form))
        any_failed |= mark(redo, t, failed, form)
        for i in range(0, 0 if form.copied else form.n, ROWS):
            for c in range(0, p.shape[1], step):
                put_unpadded(out[t], i, c, get_rows(p, i, c))
        copy(out, t, p, rows, False, form)
    return any_failed


@Kernel
def _gradient(
    out: Array,
    redo: Array,
    grad: Array,
    limit: Array,
    scratch: Array,
    form: Form,
    scale: float,
    halt: Array,
) -> bool:
    """Write p · (grad − a − w) to `out`, with the a and w that make all its lines sum to 0."""
    state, scratch = _carve_state(scratch, grad, form)
    own, _ = carve(scratch, grad, form.n, form.vectors)
    p, lines, step, tolerance = state.p, state.lines, lanes(grad), ROUNDING * form.n
    rows, any_failed, zero = range(0, form.n, ROWS), False, zeros(grad, 1, 1)
    for t in range(0, len(grad), form.abreast):
        for matrices, target in ((limit, p), (grad, own)):
            copy(matrices, t, target, rows, True, form)
            for i in range(0, 0 if form.copied else form.n, ROWS):
                for c in range(0, p.shape[1], step):
                    put(target[: form.n], i, c, get_unpadded(matrices[t], i, c))
        fill(lines[_FACTOR : _FACTOR + 1], 1.0)
        fill(lines[_SOLUTION:], 0.0)
        _rescale(state, zero, form)
        goal, error = tolerance * largest_size(own, form), zero + math.inf

        for rounds in range(3, -1, -1):
            error = _centre(own, state, if_above(error, 4 * goal, 1, 0), form)
            if rounds == 0 or not _is_any_above(error, 4 * goal):
                break
            _solve(state, zero + tolerance, if_above(error, 4 * goal, goal, math.inf), form, halt)
        any_failed |= mark(redo, t, _is_beyond(error, 4 * goal), form)
        result = own if form.copied else out[t]
        for i in rows:
            for c in range(0, p.shape[1], step):
                entries = get_rows(own, i, c) * get_rows(p[: form.n], i, c)
                put_unpadded(result, i, c, entries * scale)
        copy(out, t, own, rows, False, form)
    return any_failed


@helper
def _carve_state(scratch: Array, like: Array, form: Form) -> tuple[State, Array]:
    p, scratch = carve(scratch, like, form.rows, form.vectors)
    lines, scratch = carve(scratch, like, _SOLUTION + 1, form.vectors)
    sums, scratch = carve(scratch, like, form.blocks, form.vectors)
    padding, scratch = carve(scratch, like, 1, form.vectors)
    prepare(p, sums, padding, form)
    return State(p, lines, sums, padding), scratch


@helper
def _rescale(state: State, active: Tile, form: Form) -> Tile:
    """Scale p's columns by their factors, and normalise the rows of the `active` matrices.

    Fills in the column sums, the Hessian's diagonal and the residual. Returns its largest size.
    """
    p, lines, _, padding = state
    unpadded = p[: form.n]
    fill(lines[_SUM : _DIAGONAL + 1], 0.0)
    for i in range(0, form.n, ROWS):
        a = if_above(active, 0, 1 / row_dots(p, i, lines, _FACTOR, form), 1)
        for c in range(0, p.shape[1], lanes(p)):
            put(unpadded, i, c, a * (get_rows(unpadded, i, c) * get(lines, _FACTOR, c)))
            rows = get_rows(p, i, c)
            add_to(lines, (_SUM, c), None, row_sum(rows.T))
            add_to(lines, (_DIAGONAL, c), None, rows.T @ (1 - rows))
    for c in range(0, p.shape[1], lanes(p)):
        put(lines, _RESIDUAL, c, (1 - get(padding, 0, c)) - get(lines, _SUM, c))
    return _largest_residual(lines, form)


@helper
def _centre(g: Array, state: State, active: Tile, form: Form) -> Tile:
    """Take the solution from g's columns, and from the rows their means under p, if `active`.

    Makes the column sums of p · g the residual, and returns its largest size.
    """
    p, lines, _, _ = state
    unpadded = p[: form.n]
    fill(lines[_RESIDUAL : _RESIDUAL + 1], 0.0)
    for i in range(0, form.n, ROWS):
        mean = zeros(p, ROWS, 1)
        for c in range(0, p.shape[1], lanes(p)):
            put(g, i, c, get_rows(g, i, c) - get(lines, _SOLUTION, c))
            mean = fma(get_rows(g, i, c), get_rows(unpadded, i, c), mean)
        mean = whole_sum(mean, form) * active
        for c in range(0, p.shape[1], lanes(p)):
            rows = get_rows(g, i, c) - mean
            put(g, i, c, rows)
            add_to(lines, (_RESIDUAL, c), None, rows.T @ get_rows(p, i, c))
    return _largest_residual(lines, form)


@helper
def _solve(state: State, damping: Tile, goal: Tile, form: Form, halt: Array) -> None:
    """Solve (Δ + damping · I) w = residual, until no entry of the residual is above the `goal`.

    These are conjugate gradients, preconditioned by the diagonal.
    """
    p, lines, sums, _ = state
    columns, zero = range(0, p.shape[1], lanes(p)), zeros(p, 1, 1)
    fill(lines[_DIRECTION:], 0.0)
    for c in columns:
        put(lines, _FACTOR, c, 1 / (absolute(get(lines, _DIAGONAL, c)) + damping))
    before = zero + 1
    for _ in range(min(3 * form.n, _MOST_PRODUCTS)):
        size, squares, curvature = _largest_residual(lines, form), zero, zero
        if is_set(halt) or not _is_any_above(size, goal):
            break
        for c in columns:
            r = get(lines, _RESIDUAL, c)
            squares = fma(r * r, get(lines, _FACTOR, c), squares)
        squares = whole_sum(squares, form)
        kept, before = if_above(size, goal, squares / before, 0), squares
        for c in columns:
            descent = get(lines, _RESIDUAL, c) * get(lines, _FACTOR, c)
            put(lines, _DIRECTION, c, fma(kept, get(lines, _DIRECTION, c), descent))
        for i in range(0, form.n, ROWS):
            add_rows(sums, row_dots(p, i, lines, _DIRECTION, form), p, i, ROWS)
        for c in columns:
            d = get(lines, _DIRECTION, c)
            product = (get(lines, _SUM, c) + damping) * d - take_sums(sums, c)
            put(lines, _PRODUCT, c, product)
            curvature = fma(d, product, curvature)
        curvature = whole_sum(curvature, form)
        length = if_above(size, goal, if_above(curvature, 0, squares / curvature, 0), 0)
        for c in columns:
            add_to(lines, (_SOLUTION, c), None, length * get(lines, _DIRECTION, c))
            put(lines, _RESIDUAL, c, get(lines, _RESIDUAL, c) - length * get(lines, _PRODUCT, c))


@helper
def _largest_residual(lines: Array, form: Form) -> Tile:
    """The largest size of the residual's entries, or NaN if any is not finite."""
    size = nan = zeros(lines, 1, 1)
    for c in range(0, lines.shape[1], lanes(lines)):
        r = get(lines, _RESIDUAL, c)
        size, nan = maximum(absolute(r), size), fma(0, r, nan)
    return whole_max(size, form) + whole_sum(nan, form)


@helper
def _is_any_above(values: Tile, limit: Tile) -> bool:
    return lane_sum(if_above(values, limit, 1, 0))[0] > 0


@helper
def _is_beyond(error: Tile, limit: Tile) -> Tile:
    """1 where the error is above the limit or NaN, and 0 elsewhere."""
    return if_above(error, limit, 1, if_above(1, 0 * error, 0, 1))


@helper
def _has_doubtful_zeros(state: State, form: Form) -> Tile:
    """Return 1 if the matrix has masks, and entries so small that they may be on their way to 0.

    An entry that no permutation can use is at most the sum of the columns' errors.
    """
    p, limit = state.p[: form.n], 2 * ROUNDING * form.n**2
    has_masks = has_small = zeros(p, 1, 1)
    for i in range(form.n):
        for c in range(0, p.shape[1], lanes(p)):
            entry = get(p, i, c) + get(state.padding, 0, c)
            has_masks = if_above(entry, 0, has_masks, 1)
            has_small = if_above(entry, limit, has_small, if_above(entry, 0, 1, has_small))
    return whole_max(has_masks, form) * whole_max(has_small, form)
