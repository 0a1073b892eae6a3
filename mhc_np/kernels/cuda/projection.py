"""`compute_logits`: the norm and the projection, in one pass over x.

A block takes a tile of tokens and a slice of their values, and holds each panel of the weight in
shared memory for all those tokens. A second kernel adds up the slices. How a token's sums are cut
depends on its length alone, so its bits do not depend on the batch.
"""

import math
from typing import NamedTuple

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.access import (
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
from mhc_np.kernels.cuda.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.limits import check_streams
from mhc_np.kernels.cuda.reductions import THREADS, threads_for
from mhc_np.kernels.tiles import Tile, add_product, fma, if_above, row_sum, sqrt

RUN = 4  # values of a token that a thread takes at a time
TEAM = 16  # threads that share some tokens, side by side along their values
TEAMS, _WARPS = THREADS // TEAM, THREADS // WARP
_STEP, _PANEL = TEAM * RUN, WARP * RUN
SLICE = 16 * _PANEL


class Projection(NamedTuple):
    mixes: DeviceArray  # weight @ v / r
    norms: DeviceArray  # (tokens, 2): r, and the square root within it


def compute_logits(
    x: DeviceArray, weight: DeviceArray, bias: DeviceArray, scale: DeviceArray, rules: Convention
) -> tuple[DeviceArray, Projection]:
    tokens, n, (m, length) = len(x), check_streams(x.shape[1]), weight.shape
    v, dtype, empty = x.reshape(tokens, length), weight.dtype, x.device.empty
    group, slices, each = logit_group(m), blocks(length, SLICE), 16 // dtype.itemsize
    grid = blocks(tokens, TEAMS * each), slices, blocks(m, group)
    dots, squares = empty((tokens, slices * grid[2] * group), dtype), empty((tokens, slices), dtype)
    sizes = Constant(each), Constant(group), Constant(group // _WARPS)
    _dots_and_squares(grid, THREADS, dots, squares, v, weight, SLICE, *sizes)

    z, saved = empty((tokens, m), dtype), Projection(*(empty((tokens, k), dtype) for k in (m, 2)))
    eps = (math.sqrt(rules.norm_eps), 0) if rules.norm_eps_inside else (0, rules.norm_eps)
    threads = threads_for(tokens * WARP)
    args = z, *saved, dots, squares, v, bias, scale, n, *map(dtype.type, eps)
    _logits((blocks(tokens * WARP, threads),), threads, *args)
    return z, saved


def logit_group(m: int) -> int:
    """How many rows of the weight one tile takes."""
    return blocks(min(m, 24), _WARPS) * _WARPS


@Kernel
def _dots_and_squares(
    all_dots: Matrix,
    all_squares: Matrix,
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
    panel, dots, squares = shared(v, group, _PANEL), zeros(v, group, tokens), zeros(v, tokens, RUN)

    coming = load(v, (t, first + lane), tokens, RUN)  # each load is issued a step before its use
    for c in range(first, min(first + slice_length, v.shape[1]), _PANEL):
        store_whole(panel, (row, column), load(weight, (k + row, c + column), rows_per_warp, RUN))
        cuda.syncthreads()  # the panel is complete
        for step in range(0, _PANEL, _STEP):
            values, coming = coming, load(v, (t, c + step + _STEP + lane), tokens, RUN)
            squares = fma(values, values, squares)
            dots = add_product(load_whole(panel, (0, step + lane), group, RUN), values.T, dots)
        cuda.syncthreads()  # all have read it, so the next may be written

    dots, sum_of_squares = sum_lanes(dots, TEAM), sum_lanes(row_sum(squares), TEAM)
    if lane == 0:
        store(all_dots, (t, cuda.blockIdx.y * cuda.gridDim.z * group + k), dots.T)
        if k == 0:
            store(all_squares, (t, cuda.blockIdx.y), sum_of_squares)


@Kernel
def _logits(
    z: Matrix,
    mixes: Matrix,
    norms: Matrix,
    dots: Matrix,
    squares: Matrix,
    v: Matrix,
    bias: Matrix,
    scale: Matrix,
    n: int,
    root_of_eps_inside: float,
    eps_outside: float,
) -> None:
    """A warp takes one token."""
    t, lane, slices = cuda.grid(1) // WARP, cuda.threadIdx.x % WARP, squares.shape[1]
    if t >= z.shape[0] or lane >= z.shape[1]:
        return
    mean_square = _sum_slices(squares, t, 0, slices) / v.shape[1]
    root = sqrt(fma(root_of_eps_inside, root_of_eps_inside, mean_square))
    if not is_between(1e-13, root + eps_outside, math.inf):
        root = _rescaled_root(v, t, if_above(root, 1, 2.0**-80, 2.0**80), root_of_eps_inside)
    r = root + eps_outside
    if lane == 0:
        store(norms, (t, 0), r)
        store(norms, (t, 1), root)

    for k in range(lane, z.shape[1], WARP):
        mix = _sum_slices(dots, t, k, slices) / r
        mix = fma(0, mix, mix)  # an overflow becomes NaN, and does not pass for a mask
        part = 0 if k < n else 1 if k < 2 * n else 2
        store(mixes, (t, k), mix)
        store(z, (t, k), fma(load(scale, (0, part), 1, 1), mix, load(bias, (0, k), 1, 1)))


@device_function
def _sum_slices(sums: Matrix, t: int, k: int, slices: int) -> Tile:
    total, each = zeros(sums, 1, 1), sums.shape[1] // slices
    for index in range(slices):
        total = total + load_whole(sums, (t, index * each + k), 1, 1)
    return total


@device_function
def _rescaled_root(v: Matrix, t: int, factor: Tile, root_of_eps: float) -> Tile:
    """Slowly, for the rare token whose squares leave the float's range."""
    squares = zeros(v, 1, 16)
    for c in range(0, v.shape[1], 16):
        values = load(v, (t, c), 1, 16) * factor
        squares = fma(values, values, squares)
    offset = factor * root_of_eps
    root = sqrt(fma(offset, offset, row_sum(squares) / v.shape[1])) / factor
    return fma(0, root, root)  # v / inf would pass for a token of zeros
