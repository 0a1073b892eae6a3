"""The kernel for `project_simplex` and `project_identity_preserving`, in float64.

Every method gives the last entry a *floor*, and shares the *budget*, which is 1 − floor, by a
softmax or by the Euclidean projection.

Rows are copied to a scratch matrix. A long row fills it alone, and short rows take one lane each,
so the two differ only in whether a sum goes across the lanes. The matrix's last row holds the last
entries, apart from the *older* ones. Of a long row, only the spans that can get weight are copied.
"""

import sys
from math import inf, log, nan
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, compute_type, widen
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.lanes import max_of_lanes
from mhc_np.kernels.cpu.tile.memory import lanes, load, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.wide import (
    LANES,
    SPAN,
    VECTORS,
    WIDE,
    load_wide,
    load_wide_columns,
    store_wide,
)
from mhc_np.kernels.cpu.tile.workspace import carve, workspace
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    exp,
    filled,
    fma,
    if_above,
    maximum,
    nearest_integer,
    power_of_two,
    row_max,
    row_sum,
)

_LONG_ROW = 384  # entries, from which the sums across lanes cost less than transposing
_CHUNK_VALUES = 2**17


class _Plan(NamedTuple):
    epsilon: float
    temperature: float
    least_shift: float  # −inf makes NaN of a row that is wholly masked
    is_softmax: bool
    is_clamp: bool
    is_long: bool
    is_rounded: bool  # the weights go straight to float32


def project(
    grad: Array | None, rows: Array, epsilon: float | None, temperature: float, method: str
) -> Array:
    """The weights or, given their gradient, that of the rows. No `epsilon` means no floor."""
    out, entries = empty(rows.shape, compute_type(rows.dtype)), rows.shape[1]
    is_softmax, is_long = method == "softmax", entries >= _LONG_ROW
    least_shift = -inf if epsilon is None or is_softmax else -sys.float_info.max
    flags = is_softmax, method == "clamp", is_long, out.itemsize == 4 and grad is None
    plan = _Plan(epsilon or 0.0, temperature, least_shift, *flags)
    height = -(-(entries - 1) // SPAN) + 1 if is_long else entries
    grad = out[:0] if grad is None else grad

    def work(out: Array, grad: Array, rows: Array) -> None:
        starts = np.arange(0, height * SPAN, SPAN)
        _project(out, grad, widen(rows), plan, workspace(2 * height * VECTORS), starts)

    over_tokens(work, _CHUNK_VALUES // entries + 1, out, grad, rows)
    return out


@Kernel
def _project(out: Array, grad: Array, z: Array, plan: _Plan, scratch: Array, starts: Array) -> None:
    """Run the backward pass too, unless `grad` is empty."""
    all_s, scratch = carve(scratch, WIDE, len(starts), VECTORS)
    all_g, scratch = carve(scratch, WIDE, len(starts), VECTORS)
    for first in range(0, len(z), 1 if plan.is_long else SPAN):
        is_sparse = plan.is_long and not plan.is_softmax
        older = _find_spans(starts, z, first, plan) if is_sparse else len(starts) - 1
        s, g = all_s[: older + 1], all_g[: older + 1]
        _pack(s, z, first, starts, plan)
        floor = _share_budget(s, plan)
        elsewhere = 0 * _get(s, older)  # or NaN, if the row is undefined
        if len(grad):
            _pack(g, grad, first, starts, plan)
            _share_budget_backward(g, s, floor, plan)
        else:
            _put(s, older, _get(s, older) + floor)
        _unpack(out, s, first, starts, elsewhere, plan)


@helper
def _share_budget(s: Array, plan: _Plan) -> Tile:
    """Replace the logits by their shares of the budget, and return the floor."""
    older = len(s) - 1
    last = _get(s, older)
    top, floor = filled(last, -inf), filled(last, plan.epsilon)
    for k in range(older):
        top = maximum(_get(s, k), top)
    if plan.is_long:
        top = maximum(max_of_lanes(row_max(top)), top)
    if plan.is_clamp:
        floor = maximum(last / plan.temperature, floor)
        floor, last = if_above(floor, 1, 1, floor), if_above(inf, last, -inf, nan)
    if not plan.is_softmax:
        floor = if_above(top, -inf, floor, 1)  # if the older entries are masked
    top = maximum(maximum(last, top), plan.least_shift)

    _put(s, older, last)
    total = zeros(s, 1, VECTORS)
    for k in range(len(s)):
        if k == older:
            total = _across_lanes(total, plan)
        shifted = _get(s, k) - top
        if plan.temperature != 1:
            shifted = shifted / plan.temperature
        # Lower entries get no weight. Either way NaN stays, and makes the total NaN.
        shifted = _exp(shifted, plan) if plan.is_softmax else maximum(-1, shifted)
        total = total + shifted
        _put(s, k, shifted)

    if plan.is_softmax:
        factor = (1 - floor) / total
        for k in range(len(s)):
            _put(s, k, factor * _get(s, k))
    else:
        _put(s, older, _get(s, older) - floor)
        threshold = _find_threshold(s, 1 - floor, plan) + 0 * total
        for k in range(len(s)):
            _put(s, k, maximum(0, _get(s, k) - threshold))
    return floor


@helper
def _exp(x: Tile, plan: _Plan) -> Tile:
    """For weights that are rounded to float32, half of the series gives digits enough: 5e-9."""
    if not plan.is_rounded:
        return exp(x)
    k = nearest_integer(maximum(-800, x) * (1 / log(2)))
    r, series = fma(k, -log(2), maximum(-800, x)), filled(x, 1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = fma(series, r, 1 / factorial)
    return series * power_of_two(k)


@helper
def _find_threshold(s: Array, budget: Tile, plan: _Plan) -> Tile:
    """Michelot's method: raise the threshold to that of the entries above it, until it stays."""
    threshold = if_above(budget, 0, -1, 0)
    while True:
        total = count = zeros(s, 1, VECTORS)
        for k in range(len(s)):
            if k == len(s) - 1:
                total, count = _across_lanes(total, plan), _across_lanes(count, plan)
            entry = _get(s, k)
            total = if_above(entry, threshold, total + entry, total)
            count = if_above(entry, threshold, count + 1, count)
        raised = maximum((total - budget) / count, threshold)
        if lane_sum(row_sum(raised - threshold))[0] == 0:
            return threshold
        threshold = raised


@helper
def _share_budget_backward(g: Array, s: Array, floor: Tile, plan: _Plan) -> None:
    """Replace the shares by the logits' gradient: slope · (g − the mean of g, weighted by slope).

    The slope is the share under a softmax, and otherwise 1 wherever there is a share.
    """
    older = len(s) - 1
    total = slopes = zeros(s, 1, VECTORS)
    for k in range(len(s)):
        if k == older:
            total, slopes = _across_lanes(total, plan), _across_lanes(slopes, plan)
        slope = _slope(_get(s, k), plan)
        total, slopes = if_above(slope, 0, total + slope * _get(g, k), total), slopes + slope
    mean, factor = total / slopes, 1 / plan.temperature
    for k in range(len(s)):
        slope = _slope(_get(s, k), plan)
        if k == older:  # a floor that is not clamped takes from the budget
            slope = slope + if_above(floor, plan.epsilon, if_above(1, floor, 1, 0), 0)
        _put(s, k, if_above(slope, 0, slope * (_get(g, k) - mean) * factor, slope))


@helper
def _slope(share: Tile, plan: _Plan) -> Tile:
    return share if plan.is_softmax else if_above(share, 0, 1, share)


@helper
def _across_lanes(total: Tile, plan: _Plan) -> Tile:
    return filled(total, lane_sum(row_sum(total))[0]) if plan.is_long else total


@helper
def _find_spans(starts: Array, z: Array, row: int, plan: _Plan) -> int:
    """List where each span starts that may have weight or NaN, and return how many there are."""
    final, count = (len(starts) - 2) * SPAN, 0
    top = filled(zeros(z, 1, 2), -inf)
    for c in range(0, final, 2 * lanes(z)):
        top = maximum(load(z, (row, c), SPAN, 1, 2), top)
    least = max_of_lanes(row_max(top)) - 1.001 * plan.temperature  # 1.001 outweighs its rounding
    for start in range(0, final, SPAN):
        hits = zeros(z, 1, 2)
        for c in range(start, start + SPAN, 2 * lanes(z)):
            hits = if_above(least, load(z, (row, c), SPAN, 1, 2), hits, 1)
        starts[count] = start
        count += lane_sum(row_sum(hits))[0] > 0
    starts[count] = final
    return count + 1


@helper
def _pack(s: Array, rows: Array, first: int, starts: Array, plan: _Plan) -> None:
    """Copy the rows from `first` on that fit in the scratch matrix. Masks pad a long row."""
    older = rows.shape[1] - 1
    if plan.is_long:
        masks = filled(zeros(s, 1, VECTORS), -inf)
        _put(s, len(s) - 2, masks)
        _put(s, len(s) - 1, filled(masks, rows[first, older]))
        for k in range(len(s) - 1):
            count = older - starts[k]
            store_wide(s, (k, 0), count, load_wide(rows, (first, starts[k]), count))
    else:
        for lane in range(0, min(SPAN, len(rows) - first), LANES):
            for k in range(0, len(s), LANES):
                columns = load_wide_columns(rows, (first + lane, k), len(s) - k)
                store_wide(s, (k, lane), LANES, columns)


@helper
def _unpack(rows: Array, s: Array, first: int, starts: Array, elsewhere: Tile, plan: _Plan) -> None:
    older = rows.shape[1] - 1
    if plan.is_long:
        for c in range(0, older if len(s) < len(starts) else 0, SPAN):
            store_wide(rows, (first, c), older - c, elsewhere)
        for k in range(len(s) - 1):
            store_wide(rows, (first, starts[k]), older - starts[k], _get(s, k))
        rows[first, older] = s[len(s) - 1, 0]
    else:
        for lane in range(0, min(SPAN, len(rows) - first), LANES):
            for k in range(0, len(s), LANES):
                columns = load_wide_columns(s, (k, lane), LANES)
                store_wide(rows, (first + lane, k), len(s) - k, columns)


@helper
def _get(s: Array, k: int) -> Tile:
    return load_wide(s, (k, 0), SPAN)


@helper
def _put(s: Array, k: int, values: Tile) -> None:
    store_wide(s, (k, 0), SPAN, values)
