"""The backward pass of `compute_logits`, and the one write of the streams' gradient."""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from mhc_np.arrays import compute_type
from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.access import Matrix, flatten, load, load_whole, row_like, store, zeros
from mhc_np.kernels.cuda.compiler import Constant, Kernel, blocks
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.elementwise import sum_to_shape, sum_view
from mhc_np.kernels.cuda.projection import RUN, TEAM, Projection, compute_logits, logit_group
from mhc_np.kernels.cuda.reductions import threads_for
from mhc_np.kernels.cuda.shares import Aggregated, Mixed, Projected
from mhc_np.kernels.tiles import add_product, filled, fma, if_above

_TOKENS = 4  # in a tile, at most. `grad_dots` is padded with zeros to whole tiles.
CHUNK, _MOST_CHUNKS = 128, 24  # of tokens, which the weight's gradient sums apart
_TURNS = 8  # tiles of tokens for which a thread of the streams' gradient reuses its weights


def compute_logits_backward(
    grad: DeviceArray,
    x: DeviceArray,
    weight: DeviceArray,
    scale: DeviceArray,
    convention: Convention,
    saved: Projection | None,
) -> tuple[Projected, DeviceArray, DeviceArray, DeviceArray]:
    if saved is None:
        _, saved = compute_logits(x, weight, grad, scale, convention)  # any bias will do
    tokens, (m, length), dtype, empty = len(x), weight.shape, weight.dtype, x.device.empty
    group, padded = logit_group(m), blocks(tokens, _TOKENS) * _TOKENS
    grad_dots = empty((blocks(m, group) * group, padded), dtype)
    factors, by_scale = empty((tokens, 2), dtype), empty((tokens, len(scale)), dtype)
    threads = threads_for(padded)
    args = grad_dots, factors, by_scale, grad, *saved, scale, x.shape[1], length
    _through_scale_and_norm((blocks(padded, threads),), threads, *args)
    return (
        Projected(grad_dots, weight.reshape(m, *x.shape[1:]), factors),
        _weight_gradient(grad_dots, x.reshape(tokens, length), m),
        sum_to_shape(grad, (m,)) if tokens != 1 else grad.reshape(m).copy(),
        sum_to_shape(by_scale, scale.shape),
    )


def add_shares(x: DeviceArray, shares: Sequence[Any]) -> DeviceArray:
    if isinstance(shares[0], DeviceArray):
        return shares[0]
    (tokens, n, width), by_kind = x.shape, {type(share): share for share in shares}
    terms = (
        *by_kind.get(Projected, (None, None, None)),
        *by_kind.get(Mixed, (None, None, False)),
        *by_kind.get(Aggregated, (None, None)),
    )
    out, itemsize = x.device.empty(x.shape, x.dtype), compute_type(x.dtype).itemsize
    each = _TOKENS * 4 // itemsize // (1 if n <= 4 else 2)
    threads = threads_for(blocks(tokens, each) * TEAM)
    grid = blocks(tokens, threads // TEAM * each * _TURNS), blocks(width, TEAM * RUN)
    constants = map(Constant, (each, n, n * RUN))
    _streams_gradient(grid, threads, out, x, *terms, *constants)
    return out


def _weight_gradient(grad_dots: DeviceArray, v: DeviceArray, m: int) -> DeviceArray:
    (tokens, length), dtype, rows = v.shape, grad_dots.dtype, len(grad_dots)
    chunk = max(CHUNK, blocks(tokens, _MOST_CHUNKS * _TOKENS) * _TOKENS)
    chunks, group, span = blocks(tokens, chunk), logit_group(m), 16 // dtype.itemsize
    sums = v.device.empty((m, length) if chunks == 1 else (chunks, rows, length), dtype)
    threads = threads_for(blocks(length, span))
    grid = blocks(length, threads * span), chunks, rows // group
    _sum_chunk(grid, threads, sums, grad_dots, v, chunk, Constant(group), Constant(span))
    if chunks == 1:
        return sums
    steps = rows * length, 1
    return sum_view(sums, (1, m * length), (chunks, 1), steps).reshape(m, length)


@Kernel
def _through_scale_and_norm(
    grad_dots: Matrix,
    factors: Matrix,
    by_scale: Matrix,
    grad: Matrix,
    mixes: Matrix,
    norms: Matrix,
    scale: Matrix,
    n: int,
    length: int,
) -> None:
    """`grad_dots` gets the gradient of weight @ v, and `by_scale` each token's of the scales."""
    t, parts, along_mixes = cuda.grid(1), scale.shape[1], zeros(grad, 1, 1)
    r = load(norms, (t, 0), 1, 1) if t < grad.shape[0] else filled(along_mixes, 1)
    for part in range(parts):
        factor, total = load(scale, (0, part), 1, 1), zeros(grad, 1, 1)
        for k in range(part * n, (part + 1) * n if part + 1 < parts else grad_dots.shape[0]):
            g = load(grad, (t, k), 1, 1)
            total = fma(g, load(mixes, (t, k), 1, 1), total)
            store(grad_dots, (k, t), factor * g / r)
        store(by_scale, (t, part), total)
        along_mixes = fma(factor, total, along_mixes)
    root = load(norms, (t, 1), 1, 1)
    store(factors, (t, 0), along_mixes / -length / if_above(root, 0, root, 1))
    store(factors, (t, 1), 1 / r)


@Kernel
def _sum_chunk(
    sums: Matrix, grad_dots: Matrix, v: Matrix, chunk: int, group: int, span: int
) -> None:
    """grad_dots @ v over one chunk of tokens. A thread sums `span` columns, in order."""
    c = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * span
    first, k, total = cuda.blockIdx.y * chunk, cuda.blockIdx.z * group, zeros(v, group, span)
    if c >= v.shape[1]:
        return
    coming = load(v, (first, c), _TOKENS, span)
    for t in range(first, min(first + chunk, v.shape[0]), _TOKENS):
        values, coming = coming, load(v, (t + _TOKENS, c), _TOKENS, span)
        total = add_product(load_whole(grad_dots, (k, t), group, _TOKENS), values, total)
    store(sums, (cuda.blockIdx.y * grad_dots.shape[0] + k, c), total)


@Kernel
def _streams_gradient(
    out: Matrix,
    x: Matrix,
    grad_dots: Matrix,
    weight: Matrix,
    factors: Matrix,
    h_res: Matrix,
    grad_x_next: Matrix,
    transpose: bool,
    h_pre: Matrix,
    grad_u: Matrix,
    tokens: int,
    n: int,
    entries: int,
) -> None:
    """A block keeps to a few channels, whose weights stay in its cache, and goes over tokens."""
    teams, count = cuda.blockDim.x // TEAM, x.shape[0] // n
    c = (cuda.blockIdx.y * TEAM + cuda.threadIdx.x % TEAM) * RUN
    for turn in range(_TURNS):
        first = ((cuda.blockIdx.x * _TURNS + turn) * teams + cuda.threadIdx.x // TEAM) * tokens
        if first >= count or c >= x.shape[1]:
            return
        products = zeros(x, tokens, entries)
        if weight is not None:
            for k in range(weight.shape[0] // n):
                weights = flatten(load(weight, (k * n, c), n, RUN))
                products = fma(load_whole(grad_dots, (k, first), 1, tokens).T, weights, products)

        for t in range(first, min(first + tokens, count)):
            total = row_like(products, t - first, zeros(x, n, RUN))
            if weight is not None:
                through_norm = load_whole(factors, (t, 0), 1, 1) * load(x, (t * n, c), n, RUN)
                total = fma(through_norm, load_whole(factors, (t, 1), 1, 1), total)
            if h_res is not None:
                res, g = load(h_res, (t * n, 0), n, n), load(grad_x_next, (t * n, c), n, RUN)
                total = add_product(res if transpose else res.T, g, total)
            if h_pre is not None:
                total = fma(load(h_pre, (t, 0), 1, n).T, load(grad_u, (t, c), 1, RUN), total)
            store(out, (t * n, c), total)
