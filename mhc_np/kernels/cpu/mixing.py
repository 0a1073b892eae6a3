"""The kernels for `aggregate` and `layer_post`, which are short weighted sums of long rows.

Streams may be n copies of one row, as `np.broadcast_to` gives them. Kernels get that row alone.
"""

import functools
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, DType
from mhc_np.backend import Post
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.buffers import CACHE_LINE, empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, Switch, helper
from mhc_np.kernels.cpu.tile.memory import (
    finish_nontemporal,
    lanes,
    load,
    prefetch,
    repeat,
    store,
    zeros,
)
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import load_pair, store_pairs
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.tile.arithmetic import Tile, fma

STREAMS = 4  # in one tile, so that the usual four are read only once
_SPAN = 4  # vectors that are aggregated at a time, so that their sums overlap
_LEAST_FETCHED = 2**17  # values. Smaller streams are in the cache already.
_NONTEMPORAL_BYTES = 2**25  # an output this large would not stay in the caches anyway


class Mixing(NamedTuple):
    """The operands of matrix @ streams + gate ⊗ vector, for each token.

    A matrix or a gate that is empty stands for 0.
    """

    matrix: Array
    streams: Array
    gate: Array
    vector: Array
    transposed: bool  # True if the transpose of the matrix is applied


def mixing_of(post: Post, convention: Convention) -> Mixing:
    """Express `layer_post` as a mixing."""
    x, y, h_post, h_res = post
    return Mixing(h_res, distinct_streams(x), h_post, y, convention.transpose)


@functools.cache
def no_mixing(streams_type: DType, compute_type: DType) -> Mixing:
    """Make an empty mixing, which tells a kernel not to mix."""
    streams, matrix = np.empty((0, 1, 0), streams_type), np.empty((0, 0, 0), compute_type)
    return Mixing(matrix, streams, np.empty((0, 0), compute_type), streams[:, 0], transposed=False)


def distinct_streams(x: Array) -> Array:
    """View x as kernels take it, with n broadcast copies cut down to one row."""
    return x if x.strides[1] else x[:, :1]


def safe_in_place(mixing: Mixing, out: Array) -> Mixing:
    """Return the mixing, with its streams copied if writing `out` would change them too early.

    A tile is read whole before it is written, so only more streams than a tile holds need a copy.
    """
    if out.shape[1] > STREAMS and np.may_share_memory(out, mixing.streams):
        return mixing._replace(streams=mixing.streams.copy())
    return mixing


def expand(h: Array, n: int) -> Array:
    """Make n streams that all equal h. They are views of one copy."""
    copy = empty((len(h), 1, h.shape[1]), h.dtype)
    over_tokens(np.copyto, chunk_of(copy), copy[:, 0], h)
    return np.broadcast_to(copy, (len(h), n, h.shape[1]))


def aggregate(x: Array, h_pre: Array) -> Array:
    u = empty((len(x), x.shape[2]), x.dtype)
    over_tokens(_aggregate, chunk_of(x), u, h_pre, distinct_streams(x))
    return u


def layer_post(post: Post, convention: Convention, out: Array | None = None) -> Array:
    return mix(post.x, mixing_of(post, convention), out)


def mix(like: Array, mixing: Mixing, out: Array | None) -> Array:
    """Compute `mixing` into `out`, or else into a new array of the shape and type of `like`."""
    work = _mix if out is None else _mix_safely
    out = empty(like.shape, like.dtype) if out is None else out
    if out.nbytes >= _NONTEMPORAL_BYTES and _can_bypass_caches(out, mixing):
        work = _mix_nontemporal
    over_tokens(work, chunk_of(out), out, mixing)
    return out


def _can_bypass_caches(out: Array, mixing: Mixing) -> bool:
    """Writing past the caches saves reading `out` into them first, but only in whole lines."""
    pair_bytes = 2 * VECTOR_BYTES if out.itemsize > 2 else VECTOR_BYTES
    return (
        pair_bytes >= CACHE_LINE
        and out.shape[2] * out.itemsize % CACHE_LINE == 0
        and not np.may_share_memory(out, mixing.streams)
    )


def _mix_safely(out: Array, mixing: Mixing) -> None:
    """Run `_mix` into an `out` that may be the mixing's own streams."""
    _mix(out, safe_in_place(mixing, out))


@Kernel
def _aggregate(u: Array, weights: Array, x: Array) -> None:
    for t in range(len(u)):
        aggregate_token(u, weights, x, t)


@Kernel
def _mix(out: Array, mixing: Mixing) -> None:
    for t in range(len(out)):
        mix_token(out, mixing, t, range(out.shape[2]), False, True)


@Kernel
def _mix_nontemporal(out: Array, mixing: Mixing) -> None:
    """Run `_mix` with stores that go past the caches.

    All rows of `out` must begin at the same offset in a cache line.
    """
    unaligned = -np.int64(out.ctypes.data) % CACHE_LINE // out.itemsize
    for t in range(len(out)):
        mix_token(out, mixing, t, range(unaligned), False, True)
        mix_token(out, mixing, t, range(unaligned, out.shape[2]), True, True)
    finish_nontemporal()


# Whole spans of channels have a loop of their own, in which no load or store needs a mask.


@helper
def aggregate_token(u: Array, weights: Array, x: Array, t: int) -> None:
    """Write u[t] = weights[t] @ x[t]."""
    width, span = x.shape[2], _SPAN * lanes(x)
    rest = width % span
    for c in range(0, width - rest, span):
        if x.itemsize == 2:  # wider streams are read as fast without it
            fetch_next(x, t, 0, x.shape[1], c, _SPAN)
        _aggregate_span(u, weights, x, t, c, span)
    if rest:
        _aggregate_span(u, weights, x, t, width - rest, rest)


@helper
def _aggregate_span(u: Array, weights: Array, x: Array, t: int, c: int, count: int) -> None:
    total = zeros(x, 1, _SPAN)
    for j in range(weights.shape[1]):
        total = fma(weights[t, j], load(x, (t, stream_row(x, j), c), count, 1, _SPAN), total)
    store(u, (t, c), count, total)


@helper
def mix_token(
    out: Array, mixing: Mixing, t: int, channels: range, nontemporal: bool, fetches: Switch
) -> None:
    """Write those channels of token t of the mixing to `out`.

    With `nontemporal`, whole spans go past the caches, and must be aligned. With `fetches`, the
    next token is fetched meanwhile.
    """
    start, stop, span = channels.start, channels.stop, 2 * lanes(out)
    rest = (stop - start) % span
    for i in range(0, out.shape[1], STREAMS):
        for c in range(start, stop - rest, span):
            if fetches is not None:
                fetch_next(mixing.streams, t, i, STREAMS, c, 2)
                if i == 0 and has_next(mixing.vector, t):
                    prefetch(mixing.vector, (t + 1, c), 1, 2)
            store_pairs(out, (t, i, c), span, mixed_tile(out, mixing, t, i, c, span), nontemporal)
        if rest:
            c = stop - rest
            store_pairs(out, (t, i, c), rest, mixed_tile(out, mixing, t, i, c, rest), False)


@helper
def mixed_tile(like: Array, mixing: Mixing, t: int, i: int, c: int, count: int) -> Tile:
    """Compute one tile of token t's mixing: the streams from i on, in `count` channels from c on.

    Each row is a pair of vectors, in the order that `store_pairs` needs for an array `like` that.
    """
    matrix, streams, gate, vector, transposed = mixing
    total = zeros(like, STREAMS, 2)
    if len(gate):
        total = repeat(gate.T, (i, t), STREAMS, 1) * load_pair(vector, (t, c), count, like)
    for j in range(matrix.shape[1]):
        own = matrix[t].T if transposed else matrix[t]
        values = load_pair(streams, (t, stream_row(streams, j), c), count, like)
        total = fma(repeat(own, (i, j), STREAMS, 1), values, total)
    return total


@helper
def has_next(x: Array, t: int) -> bool:
    """True if there is a token after t that is worth fetching."""
    return t + 1 < len(x) and x.size > _LEAST_FETCHED


@helper
def fetch_next(x: Array, t: int, i: int, streams: int, c: int, vectors: int) -> None:
    """Fetch the share of token t + 1 that matches a tile at (i, c) of `streams` × `vectors`.

    It goes in the order of the addresses, which memory delivers faster than rows side by side.
    """
    rows = min(streams, x.shape[1] - i) if has_next(x, t) else 0
    for j in range(rows):
        prefetch(x, (t + 1, i, c * rows + j * vectors * lanes(x)), 1, vectors)


@helper
def stream_row(x: Array, j: int) -> int:
    """The row of x that holds stream j. After `distinct_streams`, one row may hold them all."""
    return min(j, x.shape[1] - 1)
