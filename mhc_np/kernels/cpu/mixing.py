"""`aggregate` and `layer_post`: short weighted sums of long rows.

Streams may be n copies of one row, as `np.broadcast_to` gives them. Kernels get that row alone.
"""

import functools
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, DType
from mhc_np.backend import Post
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, repeat_padded, store, zeros
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.tile.arithmetic import Tile, add_product, fma
from mhc_np.kernels.tile.halves import bits

STREAMS = 4  # in one tile
_SPAN = 2  # vectors that are aggregated at a time


class Mixing(NamedTuple):
    """matrix @ streams + gate ⊗ vector for each token. A matrix or gate with no tokens is 0."""

    matrix: Array
    streams: Array
    gate: Array
    vector: Array
    transposed: bool  # the matrix is applied so


def mixing_of(post: Post, convention: Convention) -> Mixing:
    x, y, h_post, h_res = post
    return Mixing(h_res, stored(x), h_post, bits(y), convention.transpose)


@functools.cache
def no_mixing(streams_type: DType, compute_type: DType) -> Mixing:
    """For a kernel that may mix, and is not to."""
    streams, matrix = bits(np.empty((0, 1, 0), streams_type)), np.empty((0, 0, 0), compute_type)
    return Mixing(matrix, streams, np.empty((0, 0), compute_type), streams[:, 0], False)


def stored(x: Array) -> Array:
    """The streams as kernels take them."""
    return bits(x if x.strides[1] else x[:, :1])


def safe_in_place(mixing: Mixing, out: Array) -> Mixing:
    """A tile is read whole before it is written, so only streams that fill several need a copy."""
    if out.shape[1] > STREAMS and np.may_share_memory(out, mixing.streams):
        return mixing._replace(streams=mixing.streams.copy())
    return mixing


def expand(h: Array, n: int) -> Array:
    """One copy stands for all n."""
    copy = empty((len(h), 1, h.shape[1]), h.dtype)
    over_tokens(np.copyto, chunk_of(copy), copy[:, 0], h)
    return np.broadcast_to(copy, (len(h), n, h.shape[1]))


def aggregate(x: Array, h_pre: Array) -> Array:
    u = empty((len(x), x.shape[2]), x.dtype)
    over_tokens(_aggregate, chunk_of(x), bits(u), h_pre, stored(x))
    return u


def layer_post(post: Post, convention: Convention, out: Array | None = None) -> Array:
    return mix(post.x, mixing_of(post, convention), out)


def mix(like: Array, mixing: Mixing, out: Array | None) -> Array:
    work = mix_kernel if out is None else _mix_safely
    out = empty(like.shape, like.dtype) if out is None else out
    over_tokens(work, chunk_of(out), bits(out), mixing)
    return out


def _mix_safely(out: Array, mixing: Mixing) -> None:
    mix_kernel(out, safe_in_place(mixing, out))


@Kernel
def _aggregate(u: Array, weights: Array, x: Array) -> None:
    for t in range(len(u)):
        aggregate_token(u, weights, x, t, 0, u.shape[1])


@Kernel
def mix_kernel(out: Array, mixing: Mixing) -> None:
    for t in range(len(out)):
        mix_token(out, mixing, t, 0, out.shape[2])


# Each loop along the channels holds the coefficients of the first STREAMS streams in a tile, with
# zeros for those that are not there. Any further streams join one by one.


@helper
def aggregate_token(u: Array, weights: Array, x: Array, t: int, start: int, stop: int) -> None:
    """u[t] = weights[t] @ x[t], in the channels from `start` to `stop`."""
    first_weights, span = repeat_padded(weights, (t, 0), 1, STREAMS), _SPAN * lanes(x)
    for c in range(start, stop, span):
        total = first_weights @ load(x, (t, 0, c), stop - c, STREAMS, _SPAN)
        for j in range(STREAMS, weights.shape[1]):
            total = fma(weights[t, j], load(x, (t, stream(x, j), c), stop - c, 1, _SPAN), total)
        store(u, (t, c), stop - c, total)


@helper
def mix_token(out: Array, mixing: Mixing, t: int, start: int, stop: int) -> None:
    """out[t] = `mixing`, in the channels from `start` to `stop`."""
    for i in range(0, out.shape[1], STREAMS):
        tiles = coefficients(mixing, t, i)
        for c in range(start, stop, lanes(out)):
            store(out, (t, i, c), stop - c, mixed(mixing, tiles, t, i, c, stop - c))


@helper
def coefficients(mixing: Mixing, t: int, i: int) -> tuple[Tile, Tile]:
    """The tiles of the matrix and the gate that `mixed` needs for the streams from i on."""
    matrix, gate = zeros(mixing.matrix, STREAMS, STREAMS), zeros(mixing.matrix, STREAMS, 1)
    if len(mixing.matrix):
        row, column = (0, i) if mixing.transposed else (i, 0)
        matrix = repeat_padded(mixing.matrix, (t, row, column), STREAMS, STREAMS)
    if len(mixing.gate):
        gate = repeat_padded(mixing.gate, (t, i), 1, STREAMS).T
    return matrix.T if mixing.transposed else matrix, gate


@helper
def mixed(mixing: Mixing, tiles: tuple[Tile, Tile], t: int, i: int, c: int, count: int) -> Tile:
    """The mixing's streams from i on, in a vector of at most `count` channels from c on."""
    matrix, streams, _, vector, transposed = mixing
    total = tiles[1] * load(vector, (t, c), count, 1, 1)
    total = add_product(tiles[0], load(streams, (t, 0, c), count, STREAMS, 1), total)
    for j in range(STREAMS, matrix.shape[1]):
        if transposed:
            column = repeat_padded(matrix, (t, j, i), 1, STREAMS).T
        else:
            column = repeat_padded(matrix, (t, i, j), STREAMS, 1)
        total = fma(column, load(streams, (t, stream(streams, j), c), count, 1, 1), total)
    return total


@helper
def stream(x: Array, j: int) -> int:
    """Where stream j lies in x, which may hold one row for all."""
    return min(j, x.shape[1] - 1)
