"""The projection onto weights that mix channels and states, as `reference.matrix_mixing` does it.

One pass takes exp of the (C, C, H) logits, and sums each pair of channels over its states.
`sinkhorn_factors` balances those totals. A second pass spreads each pair's factor over its states.
All of these carry the headroom of `sinkhorn_factors`.
"""

import functools

import numpy as np

from mhc_np.arrays import FLOAT64, Array, DType, cast
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.residuals.matrices import (
    ROWS,
    Form,
    form_of,
    get,
    get_logits,
    get_unpadded,
    put_unpadded,
    row_maxima,
)
from mhc_np.kernels.cpu.residuals.running import scale_of
from mhc_np.kernels.cpu.residuals.sinkhorn import try_factors
from mhc_np.kernels.cpu.residuals.sinkhorn_factors import exponential, lowering
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.lanes import load_row_sums, max_of_lanes
from mhc_np.kernels.cpu.tile.memory import lanes, prefetch, repeat, token_rows, zeros
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.sinkhorn.rules import is_moderate
from mhc_np.kernels.sinkhorn.steps import Scale
from mhc_np.kernels.tile.arithmetic import Tile, absolute, fma, if_above, maximum, row_max, row_sum
from mhc_np.reference import matrix_mixing as reference

_MOST_CANCELLING = 64  # times, by which a gradient may be smaller than its terms


def project(grad: Array | None, z: Array, convention: Convention, temperature: float) -> Array:
    """Compute the weights, or with a `grad` the gradient of z.

    What float32 cannot hold is redone in float64, and what that cannot hold by the reference.
    """
    result = _try(grad, z, convention, temperature) if is_moderate(temperature) else None
    if result is not None:
        return result
    wide, grad = cast(z, FLOAT64), grad if grad is None else cast(grad, FLOAT64)
    if z.dtype != FLOAT64:
        return cast(project(grad, wide, convention, temperature), z.dtype)
    if grad is None:
        return reference.matrix_mixing(z, convention.iterations, temperature)
    return reference.matrix_mixing_backward(grad, z, convention.iterations, temperature)


def _try(grad: Array | None, z: Array, convention: Convention, temperature: float) -> Array | None:
    (n, _, states), has_grad = z.shape, grad is not None
    form, padding, pairs = _layout(n, states, z.dtype)
    out, totals = empty(z.shape, z.dtype), empty((1, n, n), z.dtype)
    means = empty(totals.shape, z.dtype) if has_grad else totals
    scale, chunk = scale_of(temperature, z.dtype), chunk_of(z, ROWS)
    arrays = out, totals[0], means[0], z if grad is None else grad

    def gather(*parts: Array) -> None:
        _gather(*parts, np.empty((ROWS, n, states), z.dtype), padding, form, scale, has_grad)

    over_tokens(gather, chunk, *arrays, z)
    p, redo = try_factors(convention, 1.0, True, totals)
    through = p
    if has_grad and redo is None:
        through, redo = try_factors(convention, 1.0, True, means, totals)
    spread = functools.partial(_spread, pairs, scale[0], has_grad)
    failed = redo is not None or over_tokens(spread, chunk, *arrays, p[0], through[0])
    return None if failed else out


@functools.lru_cache(maxsize=16)
def _layout(n: int, states: int, dtype: DType) -> tuple[Form, Array, Array]:
    """The form, and two lines: the padding, and the input channel that each entry belongs to."""
    count = VECTOR_BYTES // dtype.itemsize
    pairs = np.arange(-(-n * states // count) * count)[None] // states
    form = form_of(n, dtype.itemsize, exponentiated=True)
    return form, (pairs >= n).astype(dtype), np.minimum(pairs, n - 1).astype(dtype)


@Kernel
def _gather(
    out: Array,
    totals: Array,
    means: Array,
    grad: Array,
    z: Array,
    products: Array,
    padding: Array,
    form: Form,
    scale: Scale,
    has_grad: bool,
) -> None:
    """Write exp(z) to `out`, each pair's total, and the mean of its gradient under that weight."""
    logits, step = token_rows(z), lanes(z)
    for i in range(0, len(z), ROWS):
        top = row_maxima(logits[i : i + ROWS], padding, form)
        for c in range(0, logits.shape[1], step):
            e = exponential(get_logits(logits, i, c, padding), top, scale, z)
            prefetch(logits, (i + ROWS, c), ROWS, 1)
            put_unpadded(token_rows(out), i, c, e)
            if has_grad:
                put_unpadded(token_rows(products), 0, c, e * get_unpadded(token_rows(grad), i, c))
        for row in range(i, min(i + ROWS, len(z))):
            for j in range(0, form.n, step):
                total = _sum_states(out[row], j)
                put_unpadded(totals, row, j, total)
                if has_grad:
                    mean = _sum_states(products[row - i], j) / if_above(total, 0, total, 1)
                    put_unpadded(means, row, j, mean)


@Kernel
def _spread(
    pairs: Array,
    scale: float,
    has_grad: bool,
    out: Array,
    totals: Array,
    means: Array,
    grad: Array,
    p: Array,
    through: Array,
) -> bool:
    """Multiply `out` by p / total, or by (p · (grad − mean) + through) / total.

    Overwrites p and `through`, the gradient of log(total). Returns True if a result is not finite,
    or if the terms of some rows cancel beyond float32's digits, as they do for weights near 1.
    """
    rows, nan = token_rows(out), zeros(out, ROWS, 1)
    for i in range(0, len(out), ROWS):
        for j in range(0, p.shape[1], lanes(p)):
            total, weight = get_unpadded(totals, i, j), get_unpadded(p, i, j) / lowering(p)
            total = if_above(total, 0, total, 1)
            if has_grad:
                rest = get_unpadded(through, i, j) / lowering(p)
                put_unpadded(through, i, j, (rest - weight * get_unpadded(means, i, j)) / total)
            put_unpadded(p, i, j, weight / total)
        terms = sums = zeros(out, ROWS, 1)
        for c in range(0, rows.shape[1], lanes(p)):
            e = get_unpadded(rows, i, c)
            result = e * _of_entries(p, i, c, pairs)
            if has_grad:
                term = result * (get_unpadded(token_rows(grad), i, c) * scale)
                result = fma(e, _of_entries(through, i, c, pairs) * scale, term)
                terms, sums = maximum(absolute(term), terms), maximum(absolute(result), sums)
            put_unpadded(rows, i, c, result * lowering(p))
            nan = fma(0, result, nan)
        terms, sums = max_of_lanes(row_max(terms.T)), max_of_lanes(row_max(sums.T))
        if out.itemsize == 4:
            nan = if_above(terms, sums * _MOST_CANCELLING, 1, nan)
    return lane_sum(row_sum(nan.T))[0] != 0


@helper
def _sum_states(pairs: Array, j: int) -> Tile:
    """The sums of a vector of pairs, from j on."""
    total = zeros(pairs, 1, 1)
    for h in range(0, pairs.shape[1], lanes(pairs)):
        total = total + load_row_sums(pairs, (j, h), pairs.shape[1] - h)
    return total


@helper
def _of_entries(of_pairs: Array, i: int, c: int, pairs: Array) -> Tile:
    """Give each entry of the tile at (i, c) the number of the pair that it belongs to."""
    first, last = int(pairs[0, c]), int(pairs[0, c + lanes(pairs) - 1])
    tile = repeat(of_pairs, (i, first), ROWS, 1)
    for j in range(first + 1, last + 1):
        tile = if_above(j, get(pairs, 0, c), tile, repeat(of_pairs, (i, j), ROWS, 1))
    return tile
