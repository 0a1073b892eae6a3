"""`compute_logits`: the norm and the projection, and with them `aggregate`, in one pass over x."""

import math
from typing import NamedTuple

import numpy as np

from mhc_np import layout
from mhc_np.arrays import Array
from mhc_np.backend import Params
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.gates import sigmoid
from mhc_np.kernels.cpu.mixing import over_tokens, weighted_sum
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Constant, Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lane_sum, lanes, load, prefetch, store, workspace, zeros
from mhc_np.kernels.cpu.tile.registers import LONG, SHORT, VECTOR_BYTES
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_FLOAT64_NORM, SMALLEST_NORM, TINY
from mhc_np.kernels.tile.arithmetic import absolute, fma, maximum
from mhc_np.kernels.tile.halves import bits

BLOCK = 12  # tokens that share a panel of the weight while it is in the cache
_PANEL = 32  # vectors
_PADDED_PANEL = _PANEL + 1  # rows a power of two apart would compete for the same cache sets
_ONE_TOKEN, _MANY_TOKENS = Constant(1), Constant(LONG)
_FEWEST_FOR_A_TILE = 3  # fewer tokens are faster one by one than in a tile that is mostly padding

part_of = helper(layout.part_of)


class Projection(NamedTuple):
    mixes: Array  # float64: weight @ v / r
    norms: Array  # float64, (tokens, 2): r, and the square root within it


class _Results(NamedTuple):
    z: Array
    mixes: Array
    norms: Array
    pre: Array  # (tokens, 1, n): the weights of the streams in u
    u: Array  # (tokens, 1, C). With no tokens, nothing is aggregated.


class _Options(NamedTuple):
    eps_inside: float
    eps_outside: float
    pre_eps: float
    writes_pre: bool  # or else reads it


def compute_logits(x: Array, params: Params, convention: Convention) -> tuple[Array, Projection]:
    z, saved, _ = _run(x, params, convention, None, aggregates=False)
    return z, saved


def logits_and_aggregate(
    x: Array, params: Params, convention: Convention, h_pre: Array | None
) -> tuple[Array, Projection, Array]:
    """Also u, from the given `h_pre`, or else from the pre gate of these logits."""
    return _run(x, params, convention, h_pre, aggregates=True)


def token_group(tokens: int) -> Constant:
    """How many tokens one tile takes. A token's sums have the same order in either."""
    return _ONE_TOKEN if tokens < _FEWEST_FOR_A_TILE else _MANY_TOKENS


def _run(
    x: Array, params: Params, convention: Convention, h_pre: Array | None, aggregates: bool
) -> tuple[Array, Projection, Array]:
    tokens, n, width = x.shape
    m, dtype = len(params.weight), params.weight.dtype
    u = empty((tokens if aggregates else 0, 1, width), x.dtype)
    results = _Results(
        z=np.empty((tokens, m), dtype),
        mixes=np.empty((tokens, m)),
        norms=np.empty((tokens, 2)),
        pre=np.empty((len(u), 1, n), dtype) if h_pre is None else h_pre[:, None],
        u=bits(u),
    )
    eps = (convention.norm_eps, 0.0) if convention.norm_eps_inside else (0.0, convention.norm_eps)
    options = _Options(*eps, convention.pre_eps, h_pre is None)
    x = bits(x)
    v = x.reshape(tokens, n * width)

    def work(start: int, stop: int) -> None:
        shape = min(BLOCK, stop - start), (m + SHORT) * VECTOR_BYTES // dtype.itemsize
        sums = np.empty(shape, dtype)
        _project(results, sums, x, v, params, options, token_group(tokens), start, stop)

    over_tokens(work, x, multiple=BLOCK)
    return results.z, Projection(results.mixes, results.norms), u[:, 0]


@Kernel
def _project(
    results: _Results,
    sums: Array,
    x: Array,
    v: Array,
    params: Params,
    options: _Options,
    group: int,
    start: int,
    stop: int,
) -> None:
    """v is x with its streams end to end, and `sums` a workspace."""
    n = x.shape[1]
    for block in range(start, stop, BLOCK):
        tokens = min(BLOCK, stop - block)
        _dots_and_squares(sums, v, params.weight, block, tokens, group)
        for t in range(block, block + tokens):
            _finish_logits(results, sums, t - block, v, t, n, params, options)
            if len(results.u):
                for j in range(n if options.writes_pre else 0):
                    results.pre[t, 0, j] = sigmoid(results.z[t, j]) + options.pre_eps
                weighted_sum(results.u, results.pre, x, t)


@helper
def _finish_logits(
    results: _Results,
    sums: Array,
    row: int,
    v: Array,
    t: int,
    n: int,
    params: Params,
    options: _Options,
) -> None:
    """From token t's `row` of partial sums. One that left the range is redone in float64."""
    length, step = v.shape[1], lanes(v)
    squares = lane_sum(load(sums, (row, sums.shape[1] - step), step, 1, 1))[0]
    root = math.sqrt(np.float64(squares) / length + options.eps_inside)
    tiny = squares < TINY**2 * length and not _is_zero(v, t)
    if (tiny and root + options.eps_outside < SMALLEST_NORM) or not root < math.inf:
        root = math.sqrt(_wide_dot(v, t, v, t) / length + options.eps_inside)
        if not (root + options.eps_outside >= SMALLEST_FLOAT64_NORM and root < math.inf):
            root = math.nan
    r = root + options.eps_outside
    results.norms[t, 0], results.norms[t, 1] = r, root

    z = results.z
    for k in range(len(params.weight)):
        dot = np.float64(lane_sum(load(sums, (row, k * step), step, 1, 1))[0])
        if tiny and abs(dot) < SMALLEST_DOT:
            dot = _wide_dot(v, t, params.weight, k)
        results.mixes[t, k] = dot / r
        z[t, k] = params.scale[part_of(k, n)] * results.mixes[t, k]
        # An overflow must not pass for a mask.
        z[t, k] = math.nan if math.isinf(z[t, k]) else z[t, k] + params.bias[k]


@helper
def _dots_and_squares(
    sums: Array, v: Array, weight: Array, block: int, tokens: int, group: int
) -> None:
    """Give each token a vector of partial sums for each logit, and a last one for its squares."""
    (m, length), step = weight.shape, lanes(v)
    packed = workspace(v, group, _PADDED_PANEL)
    squares_at = sums.shape[1] - step
    for i in range(tokens):
        for c in range(0, sums.shape[1], step):
            store(sums, (i, c), step, zeros(v, 1, 1))

    # The next block arrives from memory during the arithmetic, a little in each step.
    ahead, pace = 0, group * SHORT * step // m
    for panel in range(0, length, _PANEL * step):
        count = min(_PANEL * step, length - panel)
        whole = count - count % step
        for i in range(0, tokens, group):
            squares = zeros(v, group, 1)
            for c in range(0, count, step):
                values = load(v, (block + i, panel + c), count - c, group, 1)
                squares = fma(values, values, squares)
                store(packed, (0, c), step, values)
            store(
                sums, (i, squares_at), step, squares + load(sums, (i, squares_at), step, group, 1)
            )

            for k in range(0, m, SHORT):
                dots = zeros(v, group, SHORT)
                for c in range(0, whole, step):
                    prefetch(v, (block + BLOCK, ahead), 1)
                    ahead += pace
                    weights = load(weight, (k, panel + c), step, SHORT, 1)
                    dots = fma(load(packed, (0, c), step, group, 1), weights.T, dots)
                if whole < count:
                    weights = load(weight, (k, panel + whole), count - whole, SHORT, 1)
                    dots = fma(load(packed, (0, whole), step, group, 1), weights.T, dots)
                dots = dots + load(sums, (i, k * step), SHORT * step, group, SHORT)
                store(sums, (i, k * step), SHORT * step, dots)


@helper
def _is_zero(v: Array, t: int) -> bool:
    """Padding is common, and must not take the slow way of a tiny token."""
    length, largest = v.shape[1], zeros(v, 1, 1)
    for c in range(0, length, lanes(v)):
        values = load(v, (t, c), length - c, 1, 1)
        largest = maximum(largest, absolute(values))
    return lane_sum(largest)[0] == 0


@helper
def _wide_dot(left: Array, i: int, right: Array, j: int) -> float:
    """left[i] · right[j] in float64, for products that leave float32's range."""
    total = 0.0
    for c in range(left.shape[1]):
        a, b = load(left, (i, c), 1, 1, 1), load(right, (j, c), 1, 1, 1)
        total += np.float64(lane_sum(a)[0]) * lane_sum(b)[0]
    return total
