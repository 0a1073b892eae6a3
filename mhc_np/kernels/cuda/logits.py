"""`compute_logits`: the norm and the projection, in one pass over x.

A block takes a tile of tokens and a slice of their values, and holds each panel of the weight in
shared memory for all those tokens. A second kernel adds up the slices. How a token's sums are cut
depends on its length alone, so its bits do not depend on the batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from mhc_np import layout
from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.limits import check_streams
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.llvm import WIDEST
from mhc_np.kernels.cuda.tile.memory import (
    WARP,
    Matrix,
    is_between,
    load,
    load_whole,
    shared,
    store,
    store_whole,
    sum_lanes,
    zeros,
)
from mhc_np.kernels.cuda.tile.reductions import THREADS, threads_for
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_NORM, TINY
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    absolute,
    add_product,
    fma,
    maximum,
    portable,
    row_sum,
    sqrt,
)

RUN = 4  # values of a token that a thread takes at a time
TEAM = 16  # threads that share some tokens, side by side along their values
TEAMS, _WARPS = THREADS // TEAM, THREADS // WARP
_STEP, _PANEL = TEAM * RUN, WARP * RUN
SLICE = 16 * _PANEL
_SLOW_RUN = 16
_MOST_LOGITS_IN_A_TILE = 24  # those of n = 4; more would not fit in a thread's registers

part_of = portable(layout.part_of)


class Projection(NamedTuple):
    """weight @ v / r as two factors, since for a tiny token it may underflow."""

    unit_mixes: DeviceArray  # weight @ v / size, where size is the mean of |v|
    norms: DeviceArray  # (tokens, 3): r, the square root within it, and size / r


def compute_logits(
    x: DeviceArray, params: Any, rules: Convention
) -> tuple[DeviceArray, Projection]:
    weight, bias, scale = params
    tokens, n = len(x), check_streams(x.shape[1])
    m, length = weight.shape
    dtype, empty = weight.dtype, x.device.empty
    v = x.reshape(tokens, length)
    group, slices = logit_group(m), blocks(length, SLICE)
    each = WIDEST // dtype.itemsize  # tokens in a tile
    grid = blocks(tokens, TEAMS * each), slices, blocks(m, group)
    sums = [empty((tokens, slices * columns), dtype) for columns in (grid[2] * group, 1, 1)]
    constants = map(Constant, (each, group, group // _WARPS))
    _sum_slice(grid, THREADS, *sums, v, weight, SLICE, *constants)

    z, saved = empty((tokens, m), dtype), Projection(*(empty((tokens, k), dtype) for k in (m, 3)))
    eps = (math.sqrt(rules.norm_eps), 0) if rules.norm_eps_inside else (0, rules.norm_eps)
    threads = threads_for(tokens * WARP)
    args = z, *saved, *sums, v, weight, bias, scale, n, *map(dtype.type, eps), np.finfo(dtype).tiny
    _logits((blocks(tokens * WARP, threads),), threads, *args)
    return z, saved


def logit_group(m: int) -> int:
    """How many rows of the weight one tile takes."""
    return blocks(min(m, _MOST_LOGITS_IN_A_TILE), _WARPS) * _WARPS


@Kernel
def _sum_slice(
    all_dots: Matrix,
    all_squares: Matrix,
    all_sizes: Matrix,
    v: Matrix,
    weight: Matrix,
    slice_length: int,
    tokens: int,
    group: int,
    rows_per_warp: int,
) -> None:
    thread, first = cuda.threadIdx.x, cuda.blockIdx.y * slice_length
    t, lane = (cuda.blockIdx.x * TEAMS + thread // TEAM) * tokens, thread % TEAM * RUN
    k, row, column = cuda.blockIdx.z * group, thread // WARP * rows_per_warp, thread % WARP * RUN
    panel, dots = shared(v, group, _PANEL), zeros(v, group, tokens)
    squares = sizes = zeros(v, tokens, 1)

    coming = load(v, (t, first + lane), tokens, RUN)  # each load is issued a step before its use
    for c in range(first, min(first + slice_length, v.shape[1]), _PANEL):
        store_whole(panel, (row, column), load(weight, (k + row, c + column), rows_per_warp, RUN))
        cuda.syncthreads()  # the panel is complete
        for step in range(0, min(_PANEL, v.shape[1] - c), _STEP):
            values, coming = coming, load(v, (t, c + step + _STEP + lane), tokens, RUN)
            squares, sizes = squares + row_sum(values * values), sizes + row_sum(absolute(values))
            dots = add_product(load_whole(panel, (0, step + lane), group, RUN), values.T, dots)
        cuda.syncthreads()  # all have read it, so the next may be written

    dots, squares, sizes = sum_lanes(dots, TEAM), sum_lanes(squares, TEAM), sum_lanes(sizes, TEAM)
    if lane == 0:
        store(all_dots, (t, cuda.blockIdx.y * cuda.gridDim.z * group + k), dots.T)
        if k == 0:
            store(all_squares, (t, cuda.blockIdx.y), squares)
            store(all_sizes, (t, cuda.blockIdx.y), sizes)


@Kernel
def _logits(
    z: Matrix,
    unit_mixes: Matrix,
    norms: Matrix,
    dots: Matrix,
    squares: Matrix,
    sizes: Matrix,
    v: Matrix,
    weight: Matrix,
    bias: Matrix,
    scale: Matrix,
    n: int,
    root_of_eps_inside: float,
    eps_outside: float,
    smallest_normal: float,
) -> None:
    """A warp takes one token."""
    t, lane, slices = cuda.grid(1) // WARP, cuda.threadIdx.x % WARP, squares.shape[1]
    if t >= z.shape[0] or lane >= z.shape[1]:
        return
    total_size = _sum_slices(sizes, t, 0, slices)
    size = maximum(smallest_normal, total_size / v.shape[1])
    tiny = is_between(0, total_size, math.inf) and is_between(0, size, TINY)

    mean_square = _sum_slices(squares, t, 0, slices) / v.shape[1]
    root = sqrt(fma(root_of_eps_inside, root_of_eps_inside, mean_square))
    if not is_between(SMALLEST_NORM, root + eps_outside, math.inf):
        unit = maximum(root_of_eps_inside, size)
        mean_square, offset = (
            _slow_dot(v, t, unit, v, t, unit) / v.shape[1],
            root_of_eps_inside / unit,
        )
        root = unit * sqrt(fma(offset, offset, mean_square))
    r = root + eps_outside
    if lane == 0:
        store(norms, (t, 0), r)
        store(norms, (t, 1), root)
        store(norms, (t, 2), size / r)

    for k in range(lane, z.shape[1], WARP):
        dot = _sum_slices(dots, t, k, slices)
        unit_mix = dot / size
        if tiny and is_between(-SMALLEST_DOT, dot, SMALLEST_DOT):
            unit_mix = _slow_dot(v, t, size, weight, k, 1)
        dynamic = load(scale, (0, part_of(k, n)), 1, 1) * unit_mix * (size / r)
        store(unit_mixes, (t, k), unit_mix)
        # An overflow becomes NaN, and does not pass for a mask.
        store(z, (t, k), fma(0, dynamic, dynamic) + load(bias, (0, k), 1, 1))


@device_function
def _sum_slices(sums: Matrix, t: int, k: int, slices: int) -> Tile:
    total, each = zeros(sums, 1, 1), sums.shape[1] // slices
    for index in range(slices):
        total = total + load_whole(sums, (t, index * each + k), 1, 1)
    return total


@device_function
def _slow_dot(a: Matrix, i: int, a_unit: Tile, b: Matrix, j: int, b_unit: Tile) -> Tile:
    """(a[i] / a_unit) · (b[j] / b_unit), for the rare token whose products leave the range."""
    totals = zeros(a, 1, _SLOW_RUN)
    for c in range(0, a.shape[1], _SLOW_RUN):
        left, right = load(a, (i, c), 1, _SLOW_RUN), load(b, (j, c), 1, _SLOW_RUN)
        totals = fma(left / a_unit, right / b_unit, totals)
    return row_sum(totals)
