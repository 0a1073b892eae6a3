"""The backward pass of `compute_logits`, and the one write of the streams' gradient."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.backend import Params
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.logits import Projection, compute_logits, part_of, token_group
from mhc_np.kernels.cpu.mixing import (
    CHUNK_VALUES,
    add_weighted,
    fetch_token,
    mix,
    over_tokens,
    stream_group,
)
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.terms import Mixed, Projected
from mhc_np.kernels.cpu.tile.memory import lanes, load, prefetch, repeat, store, workspace, zeros
from mhc_np.kernels.cpu.tile.registers import LONG, SHORT
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.thresholds import LARGEST_NORM, SMALLEST_GRADIENT, TINY
from mhc_np.kernels.tile.arithmetic import fma
from mhc_np.kernels.tile.halves import bits
from mhc_np.layout import parts_of

_BLOCK, _PANEL = 64, 16  # the tokens and vectors of v that the weight's gradient packs at a time
_PADDED_PANEL = _PANEL + 1
_COLUMNS = _PANEL * 16  # a whole number of panels at every vector length


def compute_logits_backward(
    grad: Array,
    x: Array,
    params: Params,
    convention: Convention,
    saved: Projection | None,
) -> tuple[Projected, Array, Array, Array]:
    tokens, n, _ = x.shape
    weight, _, scale = params
    m, length = weight.shape
    dtype = weight.dtype
    if saved is None:
        _, saved = compute_logits(x, params, convention)
    grad_mixes, grad_dots = np.empty((tokens, m), dtype), np.empty((m, tokens), dtype)
    factors, totals = np.empty((tokens, 2), dtype), np.empty(m + len(scale), dtype)
    results = grad_mixes, grad_dots, factors, totals, np.zeros(len(totals))
    v = x.reshape(tokens, length)
    if _through_scale_and_norm(*results, grad, *saved, scale, n, length):
        with np.errstate(all="ignore"):
            grad_dots = (scale[parts_of(m, n)] * grad).T.copy()
            v = np.divide(v, saved.norms[:, :1], dtype=dtype)

    grad_weight = empty(weight.shape, dtype) if tokens else np.zeros_like(weight)
    work = partial(_weight_gradient, grad_weight, grad_dots, bits(v))
    run_in_chunks(work, length, (CHUNK_VALUES // (_COLUMNS * (tokens + m)) + 1) * _COLUMNS)
    return Projected(grad_mixes, weight, factors), grad_weight, totals[:m], totals[m:]


def add_terms(x: Array, terms: Sequence[Any]) -> Array:
    mixed = [term for term in terms if isinstance(term, Mixed)]
    projected = [term for term in terms if isinstance(term, Projected)]
    if not projected:
        return mix(x, *mixed)

    tokens, n, width = x.shape
    dtype = projected[0].weight.dtype
    mixed += [Mixed.nothing(dtype, x.dtype)] * (2 - len(mixed))
    first, second = (Mixed(weights, bits(rows)) for weights, rows in mixed)
    grad_x, group = empty(x.shape, x.dtype), token_group(tokens)

    def work(start: int, stop: int) -> None:
        product = empty((group, n, width), dtype)
        arrays = product, product.reshape(group, -1), bits(grad_x), bits(x)
        _streams_gradient(*arrays, projected[0], first, second, group, stream_group(n), start, stop)

    over_tokens(work, x, multiple=LONG)
    return grad_x


@Kernel
def _through_scale_and_norm(
    grad_mixes: Array,
    grad_dots: Array,
    factors: Array,
    totals: Array,
    wide_totals: Array,
    grad: Array,
    mixes: Array,
    norms: Array,
    scale: Array,
    n: int,
    length: int,
) -> bool:
    """`totals` gets the gradients of the bias and the scale, and `grad_dots` that of weight @ v.

    Returns whether some norm is too extreme for `grad_dots` to be trusted.
    """
    extreme, m = False, grad.shape[1]
    for t in range(len(grad)):
        r, root, along_mixes = norms[t, 0], norms[t, 1], 0.0
        rescaling = _rescaling(grad[t], scale, n, r)
        extreme |= r > LARGEST_NORM
        for k in range(m):
            grad_mix = np.float64(scale[part_of(k, n)]) * grad[t, k]
            grad_mixes[t, k] = grad_mix * rescaling
            grad_dots[k, t] = grad_mix / r
            extreme |= math.isinf(grad_dots[k, t])
            along_mixes += np.float64(grad_mixes[t, k]) * mixes[t, k]
            wide_totals[k] += grad[t, k]
            wide_totals[m + part_of(k, n)] += np.float64(grad[t, k]) * mixes[t, k]
        factors[t, 0] = -along_mixes / (length * (root if root != 0 else 1.0))
        factors[t, 1] = 1 / (r * rescaling)
    for k in range(len(totals)):
        totals[k] = wide_totals[k]
    return extreme


@helper
def _rescaling(grad: Array, scale: Array, n: int, r: float) -> float:
    """A factor that keeps a token's grad_mixes, and their product with the weight, in range."""
    size = 0.0
    for k in range(len(grad)):
        size = max(size, abs(np.float64(scale[part_of(k, n)]) * grad[k]))
    if size == 0:
        return 1.0
    return max(1.0, TINY / max(size, r), SMALLEST_GRADIENT / size)


@Kernel
def _weight_gradient(out: Array, grad_dots: Array, v: Array, start: int, stop: int) -> None:
    """out[:, start:stop] = grad_dots @ v[:, start:stop]. One thread sums a column, in order."""
    (m, tokens), step, span = grad_dots.shape, lanes(v), SHORT * lanes(v)
    packed = workspace(v, _BLOCK, _PADDED_PANEL)
    for panel in range(start, stop, _PANEL * step):
        count = min(_PANEL * step, stop - panel)
        for block in range(0, tokens, _BLOCK):
            size = min(_BLOCK, tokens - block)
            for i in range(size):
                for c in range(0, count, step):
                    store(packed, (i, c), step, load(v, (block + i, panel + c), count - c, 1, 1))

            ahead = 0  # the next block's vectors, which arrive during the arithmetic
            for k in range(0, m, LONG):
                for c in range(0, count, span):
                    total = zeros(v, LONG, SHORT)
                    for i in range(size):
                        if ahead < _BLOCK * _PANEL:
                            row, column = block + _BLOCK + ahead // _PANEL, ahead % _PANEL * step
                            prefetch(v, (row, panel + column), 1)
                        ahead += 1
                        values = load(packed, (i, c), count - c, 1, SHORT)
                        total = fma(repeat(grad_dots, (k, block + i), LONG), values, total)
                    if block > 0:
                        total = total + load(out, (k, panel + c), count - c, LONG, SHORT)
                    store(out, (k, panel + c), count - c, total)


@Kernel
def _streams_gradient(
    product: Array,
    flat_product: Array,
    out: Array,
    x: Array,
    projected: Projected,
    mixed: Mixed,
    mixed2: Mixed,
    tokens: int,
    streams: int,
    start: int,
    stop: int,
) -> None:
    """`product` and `flat_product` are two views of one workspace, for `tokens` tokens."""
    _, n, width = x.shape
    grad_mixes, weight, factors = projected
    weights, rows = mixed
    weights2, rows2 = mixed2
    span = SHORT * lanes(x)
    for first in range(start, stop, tokens):
        _multiply(flat_product, grad_mixes, weight, first, tokens, x, rows)
        for t in range(first, min(first + tokens, stop)):
            for c in range(0, width, span):
                fetch_token(rows2, t + 1, c)
                for j in range(0, n, streams):
                    total = load(product, (t - first, j, c), width - c, streams, SHORT)
                    total = fma(factors[t, 0], load(x, (t, j, c), width - c, streams, SHORT), total)
                    total = add_weighted(total * factors[t, 1], weights, rows, t, j, c, streams)
                    total = add_weighted(total, weights2, rows2, t, j, c, streams)
                    store(out, (t, j, c), width - c, total)


@helper
def _multiply(
    out: Array, left: Array, weight: Array, first: int, tokens: int, wanted: Array, wanted2: Array
) -> None:
    """out = left[first : first + tokens] @ weight, while those tokens of `wanted` arrive."""
    (m, length), span = weight.shape, SHORT * lanes(weight)
    ahead, pace = 0, tokens * span // m
    # One token waits for the weight, which arrives faster a few rows at a time.
    rows = SHORT if tokens == 1 else m
    for first_row in range(0, m, rows):
        for c in range(0, length, span):
            total = zeros(weight, tokens, SHORT)
            if first_row > 0:
                total = load(out, (0, c), length - c, tokens, SHORT)
            for k in range(first_row, min(first_row + rows, m)):
                if tokens > 1:
                    prefetch(wanted, (first, 0, ahead), 1)
                    prefetch(wanted2, (first, 0, ahead), 1)
                    ahead += pace
                values = load(weight, (k, c), length - c, 1, SHORT)
                total = fma(repeat(left, (first, k), tokens), values, total)
            store(out, (0, c), length - c, total)
