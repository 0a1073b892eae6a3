"""The kernels of `compute_logits`: the norm and the projection, in one pass over x.

v is a token's n·C values, and r is their norm. In the first kernel, a block takes some tokens and a
"slice" of their channels. It copies the weight to shared memory a "panel" of columns at a time, for
all those tokens to use. The second kernel adds up the slices. How a token's sums are cut depends on
its length alone, so its bits do not depend on the batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from mhc_np import layout
from mhc_np.arrays import DType
from mhc_np.conventions import Convention, cached_per_convention
from mhc_np.kernels.cuda.limits import check_streams
from mhc_np.kernels.cuda.mixing import layer_post_tile
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.llvm import WIDEST_ACCESS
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

RUN = 4  # neighbouring values that a thread takes at a time: one widest access in float32
TEAM = 16  # threads that work on the same tokens, side by side along their values
TEAMS, _WARPS = THREADS // TEAM, THREADS // WARP  # in a block
_STEP = TEAM * RUN  # channels that a team takes at a time
_PANEL = WARP * RUN  # columns of the weight in shared memory, so that a warp copies a row at once
SLICE = 16 * _PANEL  # values of a token in one block, so that even one token uses several blocks
_SLOW_RUN = 16  # values that `_rescaled_dot` takes at a time
_MOST_STREAMS_TO_FUSE = 4  # with `layer_post`, whose tiles share the registers with the sums
_MOST_LOGITS_IN_A_TILE = 24  # those of n = 4; more would not fit in a thread's registers

part_of = portable(layout.part_of)


class Projection(NamedTuple):
    """What `compute_logits` saves for its backward pass.

    weight @ v / r is kept as two factors, `unit_mixes` and size / r, since their product may
    underflow for a tiny token.
    """

    unit_mixes: DeviceArray  # (tokens, m): weight @ v / size, where size is the mean of |v|
    norms: DeviceArray  # (tokens, 3): r, the square root within it, and size / r


def compute_logits(
    x: DeviceArray, params: Any, convention: Convention, post: Any = None
) -> tuple[DeviceArray, Projection]:
    """The logits of x, and what the backward pass needs.

    If `post` holds the arguments of `layer_post`, the same pass first writes that step's result to
    x.
    """
    weight, bias, scale = params
    tokens, n, width = x.shape
    dtype, m = weight.dtype, len(weight)
    plan = _plan(convention, check_streams(n), width, m, dtype, SLICE)
    shapes = [(tokens, columns) for columns in (*plan.sum_columns, m, m, 3)]
    *sums, z, unit_mixes, norms = x.device.empty_together(dtype, *shapes)

    mixing = (*post, convention.transpose) if post else (None, None, None, None, False)
    grid = blocks(tokens, TEAMS * plan.constants[1]), *plan.grid
    args = *sums, x, weight.reshape(m * n, width), *mixing, plan.channels, *plan.constants
    _sum_slice(grid, THREADS, *args)

    threads, v = threads_for(tokens * WARP), x.reshape(tokens, n * width)
    args = z, unit_mixes, norms, *sums, v, weight, bias, scale, n, *plan.numbers
    _logits((blocks(tokens * WARP, threads),), threads, *args)
    return z, Projection(unit_mixes, norms)


def can_fuse_layer_post(n: int, m: int) -> bool:
    """True if `compute_logits` can take a `post`, for n streams and m logits.

    All logits must fit in one group, so that the block that writes a value is the only one to read
    it.
    """
    return m <= _MOST_LOGITS_IN_A_TILE and n <= _MOST_STREAMS_TO_FUSE


class _Plan(NamedTuple):
    """What the launches of `compute_logits` need, for any number of tokens."""

    channels: int  # of each stream, in a slice
    grid: tuple[int, int]  # slices, and groups of logits
    sum_columns: tuple[int, int, int]  # of the arrays for the slices' dots, squares and sizes
    constants: tuple[Constant, ...]  # the last four arguments of `_sum_slice`
    numbers: tuple[Any, ...]  # the last three of `_logits`


@cached_per_convention
def _plan(convention: Convention, n: int, width: int, m: int, dtype: DType, values: int) -> _Plan:
    """Cut a token into slices of about `values` values, and the m logits into groups."""
    channels, group = max(values // n // _PANEL, 1) * _PANEL, logit_group(m)
    slices, groups = blocks(width, channels), blocks(m, group)
    constants = n, WIDEST_ACCESS // dtype.itemsize, group, group // _WARPS
    eps = (
        (math.sqrt(convention.norm_eps), 0)
        if convention.norm_eps_inside
        else (0, convention.norm_eps)
    )
    return _Plan(
        channels,
        (slices, groups),
        (slices * groups * group, slices, slices),
        tuple(map(Constant, constants)),
        (*map(dtype.type, eps), np.finfo(dtype).tiny),
    )


def logit_group(m: int) -> int:
    """The number of logits in a group: those rows of the weight that one tile takes."""
    return blocks(min(m, _MOST_LOGITS_IN_A_TILE), _WARPS) * _WARPS


@Kernel
def _sum_slice(
    all_dots: Matrix,
    all_squares: Matrix,
    all_sizes: Matrix,
    x: Matrix,
    weight: Matrix,
    old_x: Matrix,
    y: Matrix,
    h_post: Matrix,
    h_res: Matrix,
    transpose: bool,
    channels: int,
    n: int,
    tokens: int,
    group: int,
    rows_per_warp: int,
) -> None:
    """Over one slice of each token, sum v times each row of the weight, v², and |v|.

    The grid's axes are the tokens, the slices and the groups of logits. A team takes `tokens`
    tokens. Both x and the weight have a row for each stream.

    If `old_x` is given, x is first written as `layer_post` of it. That needs no barrier, because
    each thread reads only the values that it has written.
    """
    thread, first = cuda.threadIdx.x, cuda.blockIdx.y * channels
    t, lane = (cuda.blockIdx.x * TEAMS + thread // TEAM) * tokens, thread % TEAM * RUN
    k, row, column = cuda.blockIdx.z * group, thread // WARP * rows_per_warp, thread % WARP * RUN
    panel, dots = shared(x, group, _PANEL), zeros(x, group, tokens)
    squares = sizes = zeros(x, tokens, 1)

    for c in range(first, min(first + channels, x.shape[1]), _PANEL):
        if old_x is not None:
            for token in range(t, min(t + tokens, y.shape[0])):
                post, res = load(h_post, (token, 0), 1, n), load(h_res, (token * n, 0), n, n)
                for at in range(c + lane, min(c + _PANEL, x.shape[1]), _STEP):
                    streams, output = (
                        load(old_x, (token * n, at), n, RUN),
                        load(y, (token, at), 1, RUN),
                    )
                    store(
                        x, (token * n, at), layer_post_tile(streams, output, post, res, transpose)
                    )
        for j in range(n):
            prefetched = load(x, (t * n + j, c + lane), tokens, RUN, n)  # a step ahead
            weights = load(weight, ((k + row) * n + j, c + column), rows_per_warp, RUN, n)
            store_whole(panel, (row, column), weights)
            cuda.syncthreads()  # the panel is complete
            for step in range(0, min(_PANEL, x.shape[1] - c), _STEP):
                values = prefetched
                if step + _STEP < _PANEL:
                    prefetched = load(x, (t * n + j, c + step + _STEP + lane), tokens, RUN, n)
                squares = squares + row_sum(values * values)
                sizes = sizes + row_sum(absolute(values))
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
    """Add up the slices' sums, and write the logits and the `Projection`. A warp takes one token.

    A sum that has underflowed or overflowed is computed again from rescaled values.
    """
    t, lane, slices = cuda.grid(1) // WARP, cuda.threadIdx.x % WARP, squares.shape[1]
    if t >= z.shape[0] or lane >= z.shape[1]:
        return
    total_size = _add_slices(sizes, t, 0, slices)
    size = maximum(smallest_normal, total_size / v.shape[1])
    tiny = is_between(0, total_size, math.inf) and is_between(0, size, TINY)

    mean_square = _add_slices(squares, t, 0, slices) / v.shape[1]
    root = sqrt(fma(root_of_eps_inside, root_of_eps_inside, mean_square))
    if not is_between(SMALLEST_NORM, root + eps_outside, math.inf):
        unit = maximum(root_of_eps_inside, size)
        mean_square, offset = (
            _rescaled_dot(v, t, unit, v, t, unit) / v.shape[1],
            root_of_eps_inside / unit,
        )
        root = unit * sqrt(fma(offset, offset, mean_square))
    r = root + eps_outside
    if lane == 0:
        store(norms, (t, 0), r)
        store(norms, (t, 1), root)
        store(norms, (t, 2), size / r)

    for k in range(lane, z.shape[1], WARP):
        dot = _add_slices(dots, t, k, slices)
        unit_mix = dot / size
        if tiny and is_between(-SMALLEST_DOT, dot, SMALLEST_DOT):
            unit_mix = _rescaled_dot(v, t, size, weight, k, 1)
        dynamic = load(scale, (0, part_of(k, n)), 1, 1) * unit_mix * (size / r)
        store(unit_mixes, (t, k), unit_mix)
        # An overflow becomes NaN, and does not pass for a mask.
        store(z, (t, k), fma(0, dynamic, dynamic) + load(bias, (0, k), 1, 1))


@device_function
def _add_slices(sums: Matrix, t: int, k: int, slices: int) -> Tile:
    """Add entry k of token t's sums over all slices, in order."""
    total, each = zeros(sums, 1, 1), sums.shape[1] // slices
    for index in range(slices):
        total = total + load_whole(sums, (t, index * each + k), 1, 1)
    return total


@device_function
def _rescaled_dot(a: Matrix, i: int, a_unit: Tile, b: Matrix, j: int, b_unit: Tile) -> Tile:
    """(a[i] / a_unit) · (b[j] / b_unit), for the rare token whose products leave the range."""
    totals = zeros(a, 1, _SLOW_RUN)
    for c in range(0, a.shape[1], _SLOW_RUN):
        left, right = load(a, (i, c), 1, _SLOW_RUN), load(b, (j, c), 1, _SLOW_RUN)
        totals = fma(left / a_unit, right / b_unit, totals)
    return row_sum(totals)
