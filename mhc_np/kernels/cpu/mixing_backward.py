"""The backward passes of `aggregate` and `layer_post`, which are dot products of long rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, cast, compute_type
from mhc_np.backend import Aggregated, Mixed, Post, Term, sum_terms
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.mixing import (
    STREAMS,
    Mixing,
    aggregate,
    distinct_streams,
    mix,
    no_mixing,
    stream_row,
)
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.tile.arithmetic import fma
from mhc_np.kernels.tile.halves import as_stored
from mhc_np.params import Mappings

_PIECE_VECTORS = 256  # in a piece. A longer sum in float32 would cost accuracy.


def mixing_backward(
    grad: Array, grad_u: Array, post: Post, h_pre: Array, convention: Convention
) -> tuple[list[Term], Mappings]:
    dots = _all_dots(grad, grad_u, post.x, post.y, convention.transpose)
    return [Mixed(post.h_res, grad, convention.transpose), Aggregated(h_pre, grad_u)], dots


# The next two use the same kernel, and drop the results that they do not need. Memory sets their
# speed, so the spare products cost little.


def aggregate_backward(grad: Array, x: Array, h_pre: Array, alone: bool) -> tuple[Term, Array]:
    return Aggregated(h_pre, grad), _all_dots(x, grad, x, grad, transpose=False).pre


def layer_post_backward(
    grad: Array, post: Post, convention: Convention
) -> tuple[Array, Array, Array, Array]:
    x, y, h_post, h_res = post
    dots = _all_dots(grad, y, x, y, convention.transpose)
    grad_y = cast(aggregate(grad, h_post), x.dtype)
    grad_x = add_terms(x, [Mixed(h_res, grad, convention.transpose)])
    return grad_x, grad_y, dots.post, dots.res


def add_terms(x: Array, terms: Sequence[Term]) -> Array:
    return mix(x, as_mixing(x, terms), None)


def as_mixing(x: Array, terms: Sequence[Term]) -> Mixing:
    """Express the sum of the terms as a mixing, for a kernel to compute."""
    dtype = compute_type(x.dtype)
    mixed = next((term for term in terms if isinstance(term, Mixed)), None)
    aggregated = next((term for term in terms if isinstance(term, Aggregated)), None)
    factored = [term for term in (mixed, aggregated) if term is not None]
    if len(terms) > len(factored):  # some are not factors, so NumPy adds them all
        total = sum_terms(terms)
        identity = np.tile(np.eye(total.shape[1], dtype=dtype), (len(total), 1, 1))
        mixed, aggregated = Mixed(identity, total, transpose=False), None

    mixing = no_mixing(x.dtype, dtype)
    if mixed:
        streams = distinct_streams(mixed.grad_x_next)
        mixing = mixing._replace(
            matrix=mixed.h_res, streams=streams, transposed=not mixed.transpose
        )
    if aggregated:
        mixing = mixing._replace(gate=aggregated.h_pre, vector=as_stored(aggregated.grad_u))
    return mixing


def _all_dots(grad: Array, grad_u: Array, x: Array, y: Array, transpose: bool) -> Mappings:
    """Compute the gradients of h_pre, h_post and h_res, from those of x_next and u."""
    (tokens, n, _), dtype = x.shape, compute_type(x.dtype)
    pre, post = np.zeros((tokens, n), dtype), np.zeros((tokens, n), dtype)
    dots = Mappings(pre, post, np.zeros((tokens, n, n), dtype))
    over_tokens(
        _dots,
        chunk_of(x),
        distinct_streams(grad),
        as_stored(grad_u),
        distinct_streams(x),
        as_stored(y),
        dots,
        transpose,
    )
    return dots


@Kernel
def _dots(grad: Array, grad_u: Array, x: Array, y: Array, out: Mappings, transpose: bool) -> None:
    """Add each token's dot products to `out`: x with grad_u, `grad` with y, and `grad` with x."""
    (tokens, n), width, piece = out.pre.shape, x.shape[2], _PIECE_VECTORS * lanes(x)
    for t in range(tokens):
        for start in range(0, width, piece):
            for i in range(0, n, STREAMS):
                for j in range(0, n, STREAMS):
                    pre = post = zeros(x, STREAMS, 1)
                    res = zeros(x, STREAMS, STREAMS)
                    for c in range(start, min(start + piece, width), lanes(x)):
                        grads = load(grad, (t, stream_row(grad, i), c), width - c, STREAMS, 1)
                        streams = load(x, (t, stream_row(x, j), c), width - c, STREAMS, 1)
                        pre = fma(streams, load(grad_u, (t, c), width - c, 1, 1), pre)
                        post = fma(grads, load(y, (t, c), width - c, 1, 1), post)
                        res = fma(grads, streams.T, res)
                    sums = lane_sum(pre), lane_sum(post), lane_sum(res)
                    _add_sums(out, sums, t, i, j, transpose)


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
