"""The backward passes of `aggregate` and `layer_post`, which are dot products of long rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, compute_type
from mhc_np.backend import Aggregated, Mixed, Post, Term, sum_terms
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.mixing import (
    STREAMS,
    Mixing,
    aggregate_token,
    distinct_streams,
    fetch_next,
    mix,
    mix_token,
    no_mixing,
    stream_row,
)
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.tile.arithmetic import fma
from mhc_np.params import Mappings

_SUM_BLOCK_VECTORS = 256  # in a summation block. A longer sum in float32 would cost accuracy.


def mixing_backward(
    grad: Array, grad_u: Array, post: Post, h_pre: Array, convention: Convention
) -> tuple[list[Term], Mappings]:
    dots = _all_dots(grad, grad_u, post.x, post.y, convention.transpose)
    return [Mixed(post.h_res, grad, convention.transpose), Aggregated(h_pre, grad_u)], dots


def aggregate_backward(grad: Array, x: Array, h_pre: Array, alone: bool) -> tuple[Term, Array]:
    # Memory sets the speed, so the products that are dropped cost little.
    return Aggregated(h_pre, grad), _all_dots(x, grad, x, grad, transpose=False).pre


def layer_post_backward(
    grad: Array,
    post: Post,
    convention: Convention,
    out: tuple[Array | None, Array | None] = (None, None),
) -> tuple[Array, Array, Array, Array]:
    (x, y, h_post, h_res), (grad_x, grad_y) = post, out
    grad_x = empty(x.shape, x.dtype) if grad_x is None else grad_x
    grad_y = empty(y.shape, x.dtype) if grad_y is None else grad_y
    dots, mixing = _zero_dots(x), as_mixing(x, [Mixed(h_res, grad, convention.transpose)])
    arrays = grad_x, grad_y, dots, mixing, distinct_streams(x), y, h_post
    over_tokens(_post_backward, chunk_of(x), *arrays)
    return grad_x, grad_y, dots.post, dots.res


def add_terms(x: Array, terms: Sequence[Term]) -> Array:
    return mix(x, as_mixing(x, terms), None)


def as_mixing(x: Array, terms: Sequence[Term]) -> Mixing:
    """Express the sum of the terms as a mixing, for a kernel to compute."""
    dtype = compute_type(x.dtype)
    matrix, streams, gate, vector, transposed = no_mixing(x.dtype, dtype)
    for term in terms:
        if isinstance(term, Mixed):
            matrix, streams = term.h_res, distinct_streams(term.grad_x_next)
            transposed = not term.transpose
        elif isinstance(term, Aggregated):
            gate, vector = term
        else:  # it has no factors, so NumPy adds them all
            identity = np.tile(np.eye(x.shape[1], dtype=dtype), (len(x), 1, 1))
            return as_mixing(x, [Mixed(identity, sum_terms(terms), transpose=False)])
    return Mixing(matrix, streams, gate, vector, transposed)


def _zero_dots(x: Array) -> Mappings:
    (tokens, n, _), dtype = x.shape, compute_type(x.dtype)
    pre, post = np.zeros((tokens, n), dtype), np.zeros((tokens, n), dtype)
    return Mappings(pre, post, np.zeros((tokens, n, n), dtype))


def _all_dots(grad: Array, grad_u: Array, x: Array, y: Array, transpose: bool) -> Mappings:
    """Compute the gradients of h_pre, h_post and h_res, from those of x_next and u."""
    dots, streams = _zero_dots(x), distinct_streams(x)
    over_tokens(_dots, chunk_of(x), distinct_streams(grad), grad_u, streams, y, dots, transpose)
    return dots


@Kernel
def _dots(grad: Array, grad_u: Array, x: Array, y: Array, out: Mappings, transpose: bool) -> None:
    for t in range(len(x)):
        _add_dots(out, grad, grad_u, x, y, t, transpose)


@Kernel
def _post_backward(
    grad_x: Array, grad_y: Array, dots: Mappings, mixing: Mixing, x: Array, y: Array, h_post: Array
) -> None:
    """Take each token through all of `layer_post_backward`, while its gradient is in the cache."""
    grad, width = mixing.streams, x.shape[2]
    for t in range(len(x)):
        _add_dots(dots, grad, y, x, y, t, not mixing.transposed)
        aggregate_token(grad_y, h_post, grad, t)
        mix_token(grad_x, mixing, t, range(width), False, None)


@helper
def _add_dots(
    out: Mappings, grad: Array, grad_u: Array, x: Array, y: Array, t: int, transpose: bool
) -> None:
    """Add token t's dot products to `out`: x with grad_u, `grad` with y, and `grad` with x."""
    n, width, block = out.pre.shape[1], x.shape[2], _SUM_BLOCK_VECTORS * lanes(x)
    for start in range(0, width, block):
        for i in range(0, n, STREAMS):
            for j in range(0, n, STREAMS):
                pre = post = zeros(x, STREAMS, 1)
                res = zeros(x, STREAMS, STREAMS)
                for c in range(start, min(start + block, width), lanes(x)):
                    if i == 0:
                        fetch_next(x, t, j, STREAMS, c, 1)
                    if j == 0:
                        fetch_next(grad, t, i, STREAMS, c, 1)
                    grads = load(grad, (t, stream_row(grad, i), c), width - c, STREAMS, 1)
                    streams = load(x, (t, stream_row(x, j), c), width - c, STREAMS, 1)
                    pre = fma(streams, load(grad_u, (t, c), width - c, 1, 1), pre)
                    post = fma(grads, load(y, (t, c), width - c, 1, 1), post)
                    res = fma(grads, streams.T, res)
                _add_sums(out, (lane_sum(pre), lane_sum(post), lane_sum(res)), t, i, j, transpose)


@helper
def _add_sums(out: Mappings, sums: Any, t: int, i: int, j: int, transpose: bool) -> None:
    """Add to `out` the sums of one tile: the gradient's streams from i on, by x's from j on."""
    (pre, post, res), n = sums, out.pre.shape[1]
    for a in range(min(STREAMS, n - i)):
        if j == 0:
            out.post[t, i + a] += post[a]
        for b in range(min(STREAMS, n - j)):
            if i + a == 0:
                out.pre[t, j + b] += pre[b]
            row, column = (j + b, i + a) if transpose else (i + a, j + b)
            out.res[t, row, column] += res[a * STREAMS + b]
