"""The forward pass over the streams: `layer_post`, `compute_logits` and `aggregate` in one."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mhc_np import layout
from mhc_np.arrays import Array
from mhc_np.backend import Params
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.gates import sigmoid
from mhc_np.kernels.cpu.mixing import (
    Mixing,
    aggregate_token,
    mix_token,
    no_mixing,
    safe_in_place,
    stored,
    stream,
)
from mhc_np.kernels.cpu.projection import BLOCK, FEWEST_FOR_A_GROUP, Weight, prepare, project, project_token, room_for
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lane_sum, lanes, load, zeros
from mhc_np.kernels.cpu.tile.registers import LONG
from mhc_np.kernels.cpu.tile.workspace import carve, clear, workspace
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_FLOAT64_NORM, SMALLEST_NORM, TINY
from mhc_np.kernels.tile.arithmetic import absolute, maximum
from mhc_np.kernels.tile.halves import bits

part_of = helper(layout.part_of)
# What is saved of a token, in float64: weight @ v / r, and after it these.
R, ROOT = -2, -1  # the norm, and the square root within it


class _Results(NamedTuple):
    z: Array
    saved: Array
    pre: Array  # the weights of the streams in u
    u: Array  # with no tokens, nothing is aggregated


class _Options(NamedTuple):
    eps_inside: float
    eps_outside: float
    pre_eps: float
    writes_pre: bool  # or else reads it


def compute_logits(x: Array, params: Params, convention: Convention) -> tuple[Array, Array]:
    z, saved, _ = logits_and_aggregate(x, params, convention, None, aggregates=False)
    return z, saved


def logits_and_aggregate(
    x: Array,
    params: Params,
    convention: Convention,
    h_pre: Array | None,
    mixing: Mixing | None = None,
    aggregates: bool = True,
) -> tuple[Array, Array, Array]:
    """z, what is saved, and u: from `h_pre`, or else from the pre gate of these logits.

    With a `mixing`, the pass first writes that to x.
    """
    tokens, n, width = x.shape
    m, dtype = len(params.weight), params.weight.dtype
    z, saved = np.empty((tokens, m), dtype), np.empty((tokens, m + 2))
    u = empty((tokens if aggregates else 0, width), x.dtype)
    results = _Results(z, saved, np.empty((tokens, n), dtype) if h_pre is None else h_pre, bits(u))
    eps = (convention.norm_eps, 0.0) if convention.norm_eps_inside else (0.0, convention.norm_eps)
    options = _Options(*eps, convention.pre_eps, h_pre is None)
    work = partial(_on_chunk, params, prepare(params.weight, n, tokens), options)
    over_tokens(work, chunk_of(x, BLOCK), stored(x), mixing or no_mixing(x.dtype, dtype), results)
    return z, saved, u


def _on_chunk(
    params: Params, weight: Weight, options: _Options, x: Array, mixing: Mixing, results: _Results
) -> None:
    room = workspace(room_for(results.pre.shape[1], x.shape[2], len(params.bias)))
    _forward(results, x, safe_in_place(mixing, x), params, weight, options, room)


@Kernel
def _forward(
    results: _Results,
    x: Array,
    mixing: Mixing,
    params: Params,
    weight: Weight,
    options: _Options,
    room: Array,
) -> None:
    (tokens, _, width), n = x.shape, results.pre.shape[1]
    for block in range(0, tokens, BLOCK):
        stop = min(block + BLOCK, tokens)
        sums, rest = carve(room, x, stop - block + LONG - 1, len(params.bias) + LONG)
        clear(sums)
        if stop - block >= FEWEST_FOR_A_GROUP:
            project(sums, rest, x, mixing, weight, block, stop)
        for t in range(block, stop):
            if stop - block < FEWEST_FOR_A_GROUP:
                if len(mixing.gate):
                    mix_token(x, mixing, t, 0, width)
                project_token(sums[t - block :], rest, x, params.weight, t)
            _finish_logits(results, sums, t - block, x, t, params, options)
            if len(results.u):
                for j in range(n if options.writes_pre else 0):
                    results.pre[t, j] = sigmoid(results.z[t, j]) + options.pre_eps
                aggregate_token(results.u, results.pre, x, t, 0, width)


@helper
def _finish_logits(
    results: _Results, sums: Array, row: int, x: Array, t: int, params: Params, options: _Options
) -> None:
    """From token t's `row` of partial sums. One that left the range is redone in float64."""
    (m, length), n, step = params.weight.shape, results.pre.shape[1], lanes(x)
    squares = lane_sum(load(sums, (row, sums.shape[1] - step), step, 1, 1))[0]
    root = math.sqrt(np.float64(squares) / length + options.eps_inside)
    tiny = squares < TINY**2 * length and not _is_zero(x, t)
    if (tiny and root + options.eps_outside < SMALLEST_NORM) or not root < math.inf:
        root = math.sqrt(_wide_squares(x, t, n) / length + options.eps_inside)
        if not (root + options.eps_outside >= SMALLEST_FLOAT64_NORM and root < math.inf):
            root = math.nan
    r = root + options.eps_outside
    z, saved = results.z, results.saved
    saved[t, R], saved[t, ROOT] = r, root

    for k in range(m):
        dot = np.float64(lane_sum(load(sums, (row, k * step), step, 1, 1))[0])
        if tiny and abs(dot) < SMALLEST_DOT:
            dot = _wide_dot(x, t, n, params.weight[k])
        saved[t, k] = dot / r
        z[t, k] = params.scale[part_of(k, n)] * saved[t, k]
        # An overflow must not pass for a mask.
        z[t, k] = math.nan if math.isinf(z[t, k]) else z[t, k] + params.bias[k]


@helper
def _is_zero(x: Array, t: int) -> bool:
    """Padding is common, and must not take the slow way of a tiny token."""
    (_, rows, width), largest = x.shape, zeros(x, 1, 1)
    for j in range(rows):
        for c in range(0, width, lanes(x)):
            largest = maximum(largest, absolute(load(x, (t, j, c), width - c, 1, 1)))
    return lane_sum(largest)[0] == 0


@helper
def _wide_squares(x: Array, t: int, n: int) -> float:
    total = 0.0
    for j in range(n):
        for c in range(x.shape[2]):
            total += _wide_value(x, t, j, c) ** 2
    return total


@helper
def _wide_dot(x: Array, t: int, n: int, row: Array) -> float:
    total, width = 0.0, x.shape[2]
    for j in range(n):
        for c in range(width):
            total += _wide_value(x, t, j, c) * row[j * width + c]
    return total


@helper
def _wide_value(x: Array, t: int, j: int, c: int) -> float:
    return np.float64(lane_sum(load(x, (t, stream(x, j), c), 1, 1, 1))[0])
