"""The backward pass of `compute_logits`, which also adds up and writes the gradient of x.

The mixes are weight @ v / r: the logits before their scale and bias. One kernel takes the gradient
of the logits back to the mixes. From there, one sums the weight's gradient, and another writes that
of x, with the terms from the other steps added in.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import cuda

from mhc_np.arrays import compute_type
from mhc_np.backend import Aggregated, Mixed
from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.logits import RUN, TEAM, Projection, compute_logits, logit_group, part_of
from mhc_np.kernels.cuda.mixing import FEW_STREAMS
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.elementwise import sum_to_shape, sum_view
from mhc_np.kernels.cuda.tile.llvm import WIDEST_ACCESS
from mhc_np.kernels.cuda.tile.memory import (
    Matrix,
    flatten,
    load,
    load_whole,
    row_like,
    store,
    zeros,
)
from mhc_np.kernels.cuda.tile.reductions import threads_for
from mhc_np.kernels.thresholds import SMALLEST_GRADIENT, TINY
from mhc_np.kernels.tile.arithmetic import Tile, absolute, add_product, fma, if_above, maximum, sqrt

_TOKENS = 4  # the most in a tile. `grad_mixes` is padded with zeros to whole tiles.
# The weight's gradient is summed in parallel over chunks of at least CHUNK tokens. Each chunk needs
# memory of the weight's size, so their number is capped.
CHUNK, _MOST_CHUNKS = 128, 24
_TURNS = 8  # tiles of tokens that a thread of `_streams_gradient` takes, to reuse cached weights
_SMALLEST_ROOT = 1e-33  # SMALLEST_GRADIENT divided by its square is still finite


# The h_post of the layer before, and the array that gets the gradient of its sublayer's output.
Earlier = tuple[DeviceArray | None, DeviceArray | None]


class Projected(NamedTuple):
    """The term of the gradient of x that comes through the logits, as its factors.

    The term is (grad_mixes.T @ weight + factors[:, 0] · v) · factors[:, 1].
    """

    grad_mixes: DeviceArray
    weight: DeviceArray
    factors: DeviceArray


def compute_logits_backward(
    grad: DeviceArray,
    x: DeviceArray,
    params: Any,
    convention: Convention,
    saved: Projection | None,
    terms: Sequence[Any] = (),
    out: DeviceArray | None = None,
    earlier: Earlier = (None, None),
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    if saved is None:
        _, saved = compute_logits(x, params, convention)
    weight, _, scale = params
    m, length = weight.shape
    tokens, dtype, empty = len(x), weight.dtype, x.device.empty
    group, padded = logit_group(m), blocks(tokens, _TOKENS) * _TOKENS
    grad_mixes = empty((blocks(m, group) * group, padded), dtype)
    factors, scale_terms = empty((tokens, 2), dtype), empty((tokens, len(scale)), dtype)
    threads = threads_for(padded)
    args = grad_mixes, factors, scale_terms, grad, *saved, scale, x.shape[1], length
    _through_scale_and_norm((blocks(padded, threads),), threads, *args)
    projected = Projected(grad_mixes, weight.reshape(m, *x.shape[1:]), factors)
    return add_terms(x, [*terms, projected], out, earlier), (
        _weight_gradient(grad_mixes, factors, x.reshape(tokens, length), m),
        sum_to_shape(grad, (m,)) if tokens != 1 else grad.reshape(m).copy(),
        sum_to_shape(scale_terms, scale.shape),
    )


def add_terms(
    x: DeviceArray,
    terms: Sequence[Any],
    out: DeviceArray | None = None,
    earlier: Earlier = (None, None),
) -> DeviceArray:
    """Write the gradient of x as the sum of `terms`, in one pass, and the grad_y of `earlier`.

    A term that is already an array is the only one, and is returned as it is.
    """
    if isinstance(terms[0], DeviceArray):
        return terms[0]
    (tokens, n, width), by_kind = x.shape, {type(term): term for term in terms}
    factors_of_terms = (
        *by_kind.get(Projected, (None, None, None)),
        *by_kind.get(Mixed, (None, None, False)),
        *by_kind.get(Aggregated, (None, None)),
    )
    out = x.device.empty(x.shape, x.dtype) if out is None else out
    itemsize = compute_type(x.dtype).itemsize
    # A tile's tokens are halved for float64, and again for many streams.
    tile_tokens = _TOKENS * 4 // itemsize // (1 if n <= FEW_STREAMS else 2)
    threads = threads_for(blocks(tokens, tile_tokens) * TEAM)
    grid = blocks(tokens, threads // TEAM * tile_tokens * _TURNS), blocks(width, TEAM * RUN)
    constants = map(Constant, (tile_tokens, n, n * RUN))
    _streams_gradient(grid, threads, out, x, *factors_of_terms, *earlier, *constants)
    return out


def _weight_gradient(
    grad_mixes: DeviceArray, factors: DeviceArray, v: DeviceArray, m: int
) -> DeviceArray:
    """The gradient of the weight: summed over each chunk of tokens, and then over the chunks."""
    (tokens, length), dtype, rows = v.shape, grad_mixes.dtype, len(grad_mixes)
    chunk = max(CHUNK, blocks(tokens, _MOST_CHUNKS * _TOKENS) * _TOKENS)
    chunks, group, span = blocks(tokens, chunk), logit_group(m), WIDEST_ACCESS // dtype.itemsize
    sums = v.device.empty((m, length) if chunks == 1 else (chunks, rows, length), dtype)
    threads = threads_for(blocks(length, span))
    grid = blocks(length, threads * span), chunks, rows // group
    _sum_chunk(grid, threads, sums, grad_mixes, factors, v, chunk, Constant(group), Constant(span))
    if chunks == 1:
        return sums
    steps = rows * length, 1
    return sum_view(sums, (1, m * length), (chunks, 1), steps).reshape(m, length)


@Kernel
def _through_scale_and_norm(
    grad_mixes: Matrix,
    factors: Matrix,
    scale_terms: Matrix,
    grad: Matrix,
    unit_mixes: Matrix,
    norms: Matrix,
    scale: Matrix,
    n: int,
    length: int,
) -> None:
    """Write the `grad_mixes` and `factors` of a `Projected`. A thread takes one token.

    `scale_terms` gets the token's term of the gradient of the scale.
    """
    t = cuda.grid(1)
    r = load(norms, (t, 0), 1, 1)
    root = load(norms, (t, 1), 1, 1)
    size_over_r = load(norms, (t, 2), 1, 1)
    rescaling = _rescaling(grad, t, scale, n, r)
    along_mixes = zeros(grad, 1, 1)
    last_part = scale.shape[1] - 1  # which also takes the rows that pad `grad_mixes`
    for part in range(last_part + 1):
        factor, total = load(scale, (0, part), 1, 1), zeros(grad, 1, 1)
        for k in range(grad_mixes.shape[0]):
            if min(part_of(k, n), last_part) != part:
                continue
            g, unit_mix = load(grad, (t, k), 1, 1), load(unit_mixes, (t, k), 1, 1)
            grad_mix = if_above(
                absolute(g), absolute(factor), factor * rescaling * g, g * rescaling * factor
            )
            store(grad_mixes, (k, t), grad_mix)
            total, along_mixes = fma(g, unit_mix, total), fma(grad_mix, unit_mix, along_mixes)
        store(scale_terms, (t, part), total * size_over_r)
    store(factors, (t, 0), along_mixes * size_over_r / -length / if_above(root, 0, root, 1))
    store(factors, (t, 1), 1 / r / rescaling)


@device_function
def _rescaling(grad: Matrix, t: int, scale: Matrix, n: int, r: Tile) -> Tile:
    """A factor that keeps a token's grad_mixes, and their product with the weight, in range."""
    root_of_size = zeros(grad, 1, 1)  # the size itself may underflow
    for k in range(grad.shape[1]):
        factor = load(scale, (0, part_of(k, n)), 1, 1)
        roots = sqrt(absolute(factor)) * sqrt(absolute(load(grad, (t, k), 1, 1)))
        root_of_size = maximum(roots, root_of_size)
    root_of_size = if_above(root_of_size, 0, maximum(root_of_size, _SMALLEST_ROOT), 1)
    size = root_of_size * root_of_size
    return maximum(
        1, maximum(TINY / maximum(size, r), SMALLEST_GRADIENT / root_of_size / root_of_size)
    )


@Kernel
def _sum_chunk(
    sums: Matrix, grad_mixes: Matrix, factors: Matrix, v: Matrix, chunk: int, group: int, span: int
) -> None:
    """The weight's gradient over one chunk of tokens. A thread sums `span` columns, in order."""
    c = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * span
    first, k, total = cuda.blockIdx.y * chunk, cuda.blockIdx.z * group, zeros(v, group, span)
    if c >= v.shape[1]:
        return
    prefetched = load(v, (first, c), _TOKENS, span)
    for t in range(first, min(first + chunk, v.shape[0]), _TOKENS):
        values = prefetched * load(factors, (t, 1), _TOKENS, 1)
        prefetched = load(v, (t + _TOKENS, c), _TOKENS, span)
        total = add_product(load_whole(grad_mixes, (k, t), group, _TOKENS), values, total)
    store(sums, (cuda.blockIdx.y * grad_mixes.shape[0] + k, c), total)


@Kernel
def _streams_gradient(
    out: Matrix,
    x: Matrix,
    grad_mixes: Matrix,
    weight: Matrix,
    factors: Matrix,
    h_res: Matrix,
    grad_x_next: Matrix,
    transpose: bool,
    h_pre: Matrix,
    grad_u: Matrix,
    earlier_post: Matrix,
    grad_y: Matrix,
    tokens: int,
    n: int,
    entries: int,
) -> None:
    """Write the gradient of x as the sum of the terms that are not None, and any grad_y.

    A block keeps to a few channels, whose weights stay in its cache, and loops over tokens. A team
    takes `tokens` of them at a time.
    """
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
                products = fma(load_whole(grad_mixes, (k, first), 1, tokens).T, weights, products)

        for t in range(first, min(first + tokens, count)):
            total = row_like(products, t - first, zeros(x, n, RUN))
            if weight is not None:
                total = fma(load_whole(factors, (t, 0), 1, 1), load(x, (t * n, c), n, RUN), total)
                total = total * load_whole(factors, (t, 1), 1, 1)
            if h_res is not None:
                res, g = load(h_res, (t * n, 0), n, n), load(grad_x_next, (t * n, c), n, RUN)
                total = add_product(res if transpose else res.T, g, total)
            if h_pre is not None:
                total = fma(load(h_pre, (t, 0), 1, n).T, load(grad_u, (t, c), 1, RUN), total)
            store(out, (t * n, c), total)
            if grad_y is not None:  # read back, to use the values as they were rounded
                written = load(out, (t * n, c), n, RUN)
                store(grad_y, (t, c), load(earlier_post, (t, 0), 1, n) @ written)
