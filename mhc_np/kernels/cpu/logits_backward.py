"""The backward pass over the streams: the gradients of x and of the parameters, in one.

Tokens come in blocks that stay in the cache. A thread sums the parameters' gradients over a chunk
of blocks, and the chunks' sums are added in order, so no result depends on the number of threads.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, cast
from mhc_np.backend import Params, Term
from mhc_np.kernels.cpu.logits import ROOT, R, part_of
from mhc_np.kernels.cpu.mixing import Mixing, safe_in_place, stored
from mhc_np.kernels.cpu.mixing_backward import as_mixing
from mhc_np.kernels.cpu.projection_backward import (
    Factors,
    Targets,
    project_backward,
    project_token_backward,
    room_for,
)
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes
from mhc_np.kernels.cpu.tile.workspace import carve, workspace
from mhc_np.kernels.cpu.tokens import cut
from mhc_np.kernels.runtime.threads import sum_in_chunks
from mhc_np.kernels.thresholds import SMALLEST_GRADIENT, TINY
from mhc_np.kernels.tile.halves import bits

TOKENS = 48  # whose products with one panel are summed in registers
BLOCK_VALUES = 2**20  # of the streams, in a block
BLOCKS_IN_A_CHUNK = 3

# From a block's first token and its end, the gradient of its logits and the other terms of x's.
Upstream = Callable[[int, int], tuple[Array, Sequence[Term]]]


class _Sums(NamedTuple):
    weight: Array
    bias_and_scale: Array  # float64


def gradients(
    upstream: Upstream,
    x: Array,
    params: Params,
    saved: Array,
    out: Array | None,
    earlier_post: Array | None = None,
) -> tuple[Array, Params, Array | None]:
    """Those of x and of the parameters, and with `earlier_post` also the aggregate of x's."""
    (tokens, n, width), (weight, bias, scale) = x.shape, params
    m, dtype = len(bias), weight.dtype
    grad_x = empty(x.shape, x.dtype) if out is None else out
    grad_y = empty((0 if earlier_post is None else tokens, width), x.dtype)
    gate = np.empty((0, n), dtype) if earlier_post is None else earlier_post
    by_token = Targets(bits(grad_x), gate, bits(grad_y)), stored(x), saved
    block = max(BLOCK_VALUES // (TOKENS * n * width), 1) * TOKENS

    def on_chunk(start: int, stop: int) -> _Sums:
        sums = _Sums(empty(weight.shape, dtype), np.zeros(m + len(scale)))
        room = workspace(room_for(min(TOKENS, tokens), n, width, m) + 4 * TOKENS * (m + 1))
        for first in range(start, stop, block):
            last = min(first + block, stop)
            grad_z, terms = upstream(first, last)
            targets, streams, saved = by_token if tokens <= block else cut(by_token, first, last)
            mixing = safe_in_place(as_mixing(streams, terms), targets.grad_x)
            _backward(targets, sums, first > start, grad_z, mixing, streams, saved, params, room)
        return sums

    if tokens:
        grad_weight, totals = sum_in_chunks(on_chunk, _add, tokens, block * BLOCKS_IN_A_CHUNK)
    else:
        grad_weight, totals = np.zeros_like(weight), np.zeros(m + len(scale))
    totals = cast(totals, dtype)
    grad_params = Params(grad_weight, totals[:m], totals[m:])
    return grad_x, grad_params, None if earlier_post is None else grad_y


def _add(total: _Sums, more: _Sums) -> None:
    with np.errstate(all="ignore"):
        for left, right in zip(total, more, strict=True):
            left += right


@Kernel
def _backward(
    targets: Targets,
    sums: _Sums,
    adds: bool,
    grad_z: Array,
    mixing: Mixing,
    x: Array,
    saved: Array,
    params: Params,
    room: Array,
) -> None:
    """Unless it `adds`, the weight's sum starts afresh."""
    (tokens, m), n, step = grad_z.shape, targets.grad_x.shape[1], lanes(x)
    by_token, room = carve(room, x, TOKENS, m // step + 1)
    by_logit, room = carve(room, x, m, TOKENS // step + 1)
    through_norm, room = carve(room, x, TOKENS, 1)
    factors = Factors(by_token, by_logit, through_norm)
    for first in range(0, tokens, TOKENS):
        stop = min(first + TOKENS, tokens)
        for t in range(first, stop):
            _through_scale_and_norm(factors, t - first, sums, grad_z[t], saved[t], params, n)
        if tokens == 1 and not adds:
            project_token_backward(targets, sums.weight, factors, mixing, x, params.weight, room)
        else:
            project_backward(
                targets, sums.weight, factors, mixing, x, params.weight, room, first, stop, adds
            )
        adds = True


@helper
def _through_scale_and_norm(
    factors: Factors, row: int, sums: _Sums, grad: Array, saved: Array, params: Params, n: int
) -> None:
    """From one token's gradient of the logits to its `row` of the factors."""
    (m, length), along_mixes = params.weight.shape, 0.0
    r, root = saved[R], saved[ROOT]
    rescaling = _rescaling(grad, params.scale, n, r)
    for k in range(m):
        factors.by_token[row, k] = np.float64(params.scale[part_of(k, n)]) * grad[k] * rescaling
        factors.by_logit[k, row] = factors.by_token[row, k]
        along_mixes += factors.by_token[row, k] * saved[k]
        sums.bias_and_scale[k] += grad[k]
        sums.bias_and_scale[m + part_of(k, n)] += grad[k] * saved[k]
    factors.through_norm[row, 0] = -along_mixes / (length * (root if root != 0 else 1.0))
    factors.through_norm[row, 1] = 1 / (r * rescaling)


@helper
def _rescaling(grad: Array, scale: Array, n: int, r: float) -> float:
    """A factor that keeps a token's gradients, and their product with the weight, in range."""
    size = 0.0
    for k in range(len(grad)):
        size = max(size, abs(np.float64(scale[part_of(k, n)]) * grad[k]))
    if size == 0:
        return 1.0
    return max(1.0, TINY / max(size, r), SMALLEST_GRADIENT / size)
