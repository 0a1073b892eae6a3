"""`compute_logits`: the norm and the projection, and with them `aggregate`, in one pass over x."""

import math
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import FAINT, Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.buffers import empty
from mhc_np.kernels.cpu.compiler import Constant, Kernel, helper
from mhc_np.kernels.cpu.gates import constrain, sigmoid
from mhc_np.kernels.cpu.mixing import aggregate, over_tokens, weighted_sum
from mhc_np.kernels.cpu.tile_memory import lane_sum, lanes, load, prefetch, store, workspace, zeros
from mhc_np.kernels.cpu.vectors import LONG, SHORT, VECTOR_BYTES
from mhc_np.kernels.halves import bits
from mhc_np.kernels.tiles import absolute, fma, maximum
from mhc_np.params import Mappings

BLOCK = 12  # tokens that share a panel of the weight while it is in the cache
_PANEL = 32  # vectors
_PADDED_PANEL = _PANEL + 1  # rows a power of two apart would compete for the same cache sets
_ONE_TOKEN, _MANY_TOKENS = Constant(1), Constant(LONG)


class Projection(NamedTuple):
    mixes: Array  # float64: weight @ v / r
    norms: Array  # float64, (tokens, 2): r, and the square root within it


def compute_logits(
    x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
) -> tuple[Array, Projection]:
    z, saved, _ = _run(x, weight, bias, scale, convention, None, 0)
    return z, saved


def layer_pre(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    convention: Convention,
    previous_pre: Array | None,
) -> tuple[Array, Projection, Mappings, Array]:
    z, saved, u = _run(x, weight, bias, scale, convention, previous_pre, len(x))
    mappings = constrain(z, x.shape[1], convention)
    # Sinkhorn may have found a token undefined, which the fused pass could not know.
    if previous_pre is None and math.isnan(mappings.pre.max(initial=0)):
        u = aggregate(x, mappings.pre)
    return z, saved, mappings, u


def head(x: Array, weight: Array, bias: Array, scale: Array, convention: Convention) -> Array:
    return _run(x, weight, bias, scale, convention, None, len(x))[2]


def token_group(tokens: int) -> Constant:
    """How many tokens one tile takes. A token's sums have the same order in either."""
    return _ONE_TOKEN if tokens < 3 else _MANY_TOKENS


def _run(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    convention: Convention,
    h_pre: Array | None,
    aggregated: int,
) -> tuple[Array, Projection, Array]:
    (tokens, n, width), m, dtype = x.shape, len(weight), weight.dtype
    z, mixes = np.empty((tokens, m), dtype), np.empty((tokens, m))
    norms, u = np.empty((tokens, 2)), empty((aggregated, 1, width), x.dtype)
    pre = np.empty((aggregated, 1, n), dtype) if h_pre is None else h_pre[:, None]
    eps = (convention.norm_eps, 0.0) if convention.norm_eps_inside else (0.0, convention.norm_eps)
    x = bits(x)
    args = z, mixes, norms, bits(u), pre, x, x.reshape(tokens, n * width), weight, bias, scale
    options = *eps, h_pre is None, convention.pre_eps, token_group(tokens)

    def work(start: int, stop: int) -> None:
        shape = min(BLOCK, stop - start), (m + SHORT) * VECTOR_BYTES // dtype.itemsize
        _project(np.empty(shape, dtype), *args, *options, start, stop)

    over_tokens(work, x, multiple=BLOCK)
    return z, Projection(mixes, norms), u[:, 0]


@Kernel
def _project(
    sums: Array,
    z: Array,
    mixes: Array,
    norms: Array,
    u: Array,
    pre: Array,
    x: Array,
    v: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    eps_inside: float,
    eps_outside: float,
    own_pre: bool,
    pre_eps: float,
    group: int,
    start: int,
    stop: int,
) -> None:
    """v is x with its streams end to end. If u has no tokens, nothing is aggregated."""
    (m, length), step = weight.shape, lanes(v)
    for block in range(start, stop, BLOCK):
        tokens = min(BLOCK, stop - block)
        _dots_and_squares(sums, v, weight, block, tokens, group)
        for i in range(tokens):
            t = block + i
            squares = lane_sum(load(sums, (i, sums.shape[1] - step), step, 1, 1))[0]
            root = math.sqrt(np.float64(squares) / length + eps_inside)
            faint = squares < FAINT**2 * length and not _is_zero(v, t)
            if (faint and root + eps_outside < 1e-13) or not root < math.inf:
                root = math.sqrt(_wide_dot(v, t, v, t) / length + eps_inside)
                if not (root + eps_outside >= 1e-154 and root < math.inf):  # beyond float64 too
                    root = math.nan
            norms[t, 0], norms[t, 1] = root + eps_outside, root
            for k in range(m):
                dot = np.float64(lane_sum(load(sums, (i, k * step), step, 1, 1))[0])
                if faint and abs(dot) < 1e-33:
                    dot = _wide_dot(v, t, weight, k)
                mixes[t, k] = dot / norms[t, 0]
                z[t, k] = scale[part_of(k, x.shape[1])] * mixes[t, k]
                # An overflow must not pass for a mask.
                z[t, k] = math.nan if math.isinf(z[t, k]) else z[t, k] + bias[k]
            if len(u):
                for j in range(x.shape[1] if own_pre else 0):
                    pre[t, 0, j] = sigmoid(z[t, j]) + pre_eps
                weighted_sum(u, pre, x, t)


@helper
def part_of(logit: int, n: int) -> int:
    """Which scale a logit takes: that of pre, post or res."""
    return (logit >= n) + (logit >= 2 * n)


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
    """Padding is common, and must not take the slow way of a faint token."""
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
