"""`aggregate` and `layer_post`: short weighted sums of long rows, and their dot products."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Constant, Kernel, helper
from mhc_np.kernels.cpu.terms import Mixed
from mhc_np.kernels.cpu.tile.memory import lane_sum, lanes, load, prefetch, repeat, store, zeros
from mhc_np.kernels.cpu.tile.registers import SHORT
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.tile.arithmetic import Tile, fma
from mhc_np.kernels.tile.halves import bits

CHUNK_VALUES = 2**21  # of the streams, in one thread's turn
_SUM_LENGTH = 4096  # longer sums are cut into pieces, to keep them accurate


def aggregate(x: Array, h_pre: Array) -> Array:
    tokens, _, width = x.shape
    return mix(x, Mixed(h_pre[:, None], x)).reshape(tokens, width)


def aggregate_backward(grad: Array, x: Array, h_pre: Array, alone: bool) -> tuple[Mixed, Array]:
    grad_h_pre = np.zeros((len(x), 1, x.shape[1]), h_pre.dtype)
    over_tokens(partial(_dots, grad_h_pre, bits(grad[:, None]), bits(x)), x)
    return Mixed(h_pre[:, :, None], grad[:, None]), grad_h_pre[:, 0]


def layer_post(x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention) -> Array:
    applied = h_res.mT.copy() if convention.transpose else h_res
    return mix(x, Mixed(applied, x), Mixed(h_post[:, :, None], y[:, None]))


def layer_post_backward(
    grad: Array,
    x: Array,
    y: Array,
    h_post: Array,
    h_res: Array,
    convention: Convention,
    alone: bool,
) -> tuple[Mixed, Array, Array, Array]:
    grad_y = empty(y.shape, x.dtype)
    grad_h_post, grad_applied = (
        np.zeros(h_post.shape, h_post.dtype),
        np.zeros(h_res.shape, h_res.dtype),
    )
    results = bits(grad_y[:, None]), grad_h_post[:, None], grad_applied
    inputs = bits(grad), bits(x), bits(y[:, None]), h_post[:, None]
    over_tokens(partial(_post_backward, *results, *inputs, stream_group(x.shape[1])), x)
    if convention.transpose:
        return Mixed(h_res, grad), grad_y, grad_h_post, grad_applied.mT.copy()
    return Mixed(h_res.mT.copy(), grad), grad_y, grad_h_post, grad_applied


def mix(x: Array, first: Mixed, second: Mixed | None = None) -> Array:
    """The sum of one or two products, in the type of the streams x."""
    count = first.weights.shape[1]
    out = empty((len(x), count, x.shape[2]), x.dtype)
    if second is None:
        second = Mixed.nothing(first.weights.dtype, x.dtype)
    terms = first.weights, bits(first.rows), second.weights, bits(second.rows)
    over_tokens(partial(_mix, bits(out), *terms, stream_group(count)), x)
    return out


def stream_group(count: int) -> Constant:
    """How many of `count` streams one tile takes."""
    return Constant(count if count <= 2 else 4)


def over_tokens(work: Callable[[int, int], object], x: Array, multiple: int = 1) -> None:
    """Share out the tokens of x, in chunks that are a multiple of `multiple`."""
    tokens, n, width = x.shape
    run_in_chunks(work, tokens, (CHUNK_VALUES // (multiple * n * width) + 1) * multiple)


@Kernel
def _mix(
    out: Array,
    weights: Array,
    rows: Array,
    weights2: Array,
    rows2: Array,
    group: int,
    start: int,
    stop: int,
) -> None:
    _, count, width = out.shape
    for t in range(start, stop):
        for c in range(0, width, SHORT * lanes(out)):
            fetch_token(rows, t + 1, c)
            fetch_token(rows2, t + 1, c)
            for i in range(0, count, group):
                total = add_weighted(zeros(out, group, SHORT), weights, rows, t, i, c, group)
                total = add_weighted(total, weights2, rows2, t, i, c, group)
                store(out, (t, i, c), width - c, total)


@Kernel
def _dots(out: Array, left: Array, right: Array, start: int, stop: int) -> None:
    for t in range(start, stop):
        _add_dots(out, left, right, t, 1)


@Kernel
def _post_backward(
    grad_y: Array,
    grad_post: Array,
    grad_applied: Array,
    grad: Array,
    x: Array,
    y: Array,
    post: Array,
    group: int,
    start: int,
    stop: int,
) -> None:
    for t in range(start, stop):
        _add_dots(grad_applied, grad, x, t, group)
        _add_dots(grad_post, y, grad, t, 1)
        weighted_sum(grad_y, post, grad, t)


@helper
def add_weighted(
    total: Tile, weights: Array, rows: Array, t: int, i: int, c: int, group: int
) -> Tile:
    """total + weights[t, i : i + group] @ rows[t, :, c:]"""
    _, count, width = rows.shape
    for j in range(count):
        values = load(rows, (t, j, c), width - c, 1, SHORT)
        total = fma(repeat(weights, (t, i, j), group), values, total)
    return total


@helper
def weighted_sum(out: Array, weights: Array, rows: Array, t: int) -> None:
    """out[t, 0] = weights[t, 0] @ rows[t], for rows that are in the cache already."""
    width = rows.shape[2]
    for c in range(0, width, SHORT * lanes(rows)):
        total = add_weighted(zeros(rows, 1, SHORT), weights, rows, t, 0, c, 1)
        store(out, (t, 0, c), width - c, total)


@helper
def fetch_token(rows: Array, t: int, c: int) -> None:
    """Ask for the part of a token that a later sweep along the width will read at c."""
    for j in range(rows.shape[1]):
        prefetch(rows, (t, j, c), SHORT)


@helper
def _add_dots(out: Array, left: Array, right: Array, t: int, group: int) -> None:
    """out[t] += left[t] @ right[t].T"""
    (_, count, others), width = out.shape, left.shape[2]
    for piece in range(0, width, _SUM_LENGTH):
        for i in range(0, count, group):
            for j in range(0, others, 4):
                total = zeros(left, group, 4)
                for c in range(piece, min(piece + _SUM_LENGTH, width), lanes(left)):
                    columns = load(right, (t, j, c), width - c, 4, 1).T
                    total = fma(load(left, (t, i, c), width - c, group, 1), columns, total)
                sums = lane_sum(total)
                for a in range(min(group, count - i)):
                    for b in range(min(4, others - j)):
                        out[t, i + a, j + b] += sums[a * 4 + b]
