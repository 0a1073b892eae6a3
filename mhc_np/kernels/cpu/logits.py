"""The forward pass over the streams: `layer_post`, `compute_logits` and `aggregate` in one."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mhc_np import layout
from mhc_np.arrays import Array, DType, compute_type
from mhc_np.backend import Params
from mhc_np.conventions import Convention, remembered
from mhc_np.kernels.cpu.gates import Gates, gates_of, write_gates
from mhc_np.kernels.cpu.mixing import (
    Mixing,
    aggregate_token,
    mix_token,
    no_mixing,
    safe_in_place,
    stored,
    stream,
)
from mhc_np.kernels.cpu.projection import (
    BLOCK,
    FEWEST_FOR_A_GROUP,
    FEWEST_TO_REORDER,
    Weight,
    project,
    project_token,
    reorder,
    room_for,
)
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lane_sum, lanes, load, zeros
from mhc_np.kernels.cpu.tile.registers import LONG
from mhc_np.kernels.cpu.tile.workspace import carve, clear, workspace
from mhc_np.kernels.cpu.tokens import chunk_of, even_chunk, over_tokens
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_FLOAT64_NORM, SMALLEST_NORM, TINY
from mhc_np.kernels.tile.arithmetic import absolute, maximum
from mhc_np.kernels.tile.halves import bits
from mhc_np.layout import Layout

part_of = helper(layout.part_of)
# What is saved of a token, in float64: weight @ v / r, and after it these.
R, ROOT = -2, -1  # the norm, and the square root within it


class Front(NamedTuple):
    """What the pass computes. The gates know nothing yet of clamps or of undefined tokens."""

    z: Array
    saved: Array
    h_pre: Array
    h_post: Array  # empty for a head
    u: Array  # empty if it is not wanted


class _Norm(NamedTuple):
    eps_inside: float
    eps_outside: float


class ForwardPass:
    """Holds what does not depend on the tokens, so that small calls need not work it out."""

    def __init__(self, convention: Convention, n: int, width: int, m: int, dtype: DType) -> None:
        eps, self.dtype = convention.norm_eps, compute_type(dtype)
        self.norm = _Norm(eps, 0.0) if convention.norm_eps_inside else _Norm(0.0, eps)
        self.gates, self.room = gates_of(convention, Layout.of_head(n)), room_for(n, width, m)
        self.no_mixing = no_mixing(dtype, self.dtype)
        self.not_reordered = np.empty((0, 0), self.dtype)

    def run(
        self,
        x: Array,
        params: Params,
        previous_pre: Array | None = None,
        mixing: Mixing | None = None,
        aggregates: bool = True,
    ) -> tuple[Front, bool]:
        """Also whether some logit is invalid. With a `mixing`, the pass first writes that to x."""
        (tokens, n, width), m, dtype = x.shape, len(params.bias), self.dtype
        z, saved = np.empty((tokens, m), dtype), np.empty((tokens, m + 2))
        pre, post = np.empty((tokens, n), dtype), np.empty((tokens if m > n else 0, n), dtype)
        front = Front(z, saved, pre, post, empty((tokens if aggregates else 0, width), x.dtype))
        applied = pre if previous_pre is None else previous_pre
        by_token = stored(x), mixing or self.no_mixing, applied, z, saved, pre, post, bits(front.u)
        if tokens <= BLOCK:
            return front, self._on_chunk(params, self.not_reordered, *by_token)
        ordered = reorder(params.weight, n) if tokens >= FEWEST_TO_REORDER else self.not_reordered
        chunk = min(chunk_of(x, BLOCK), even_chunk(x, LONG))
        return front, over_tokens(partial(self._on_chunk, params, ordered), chunk, *by_token)

    def _on_chunk(
        self,
        params: Params,
        ordered: Array,
        x: Array,
        mixing: Mixing,
        applied: Array,
        *front: Array,
    ) -> bool:
        if mixing is not self.no_mixing:
            mixing = safe_in_place(mixing, x)
        options = self.norm, self.gates, workspace(self.room)
        return forward_kernel(Front(*front), applied, x, mixing, params, ordered, *options)


_remembered_pass = remembered(ForwardPass)


def pass_for(x: Array, params: Params, convention: Convention) -> ForwardPass:
    _, n, width = x.shape
    return _remembered_pass(convention, n, width, len(params.bias), x.dtype)


def compute_logits(x: Array, params: Params, convention: Convention) -> tuple[Array, Array]:
    front, _ = pass_for(x, params, convention).run(x, params, aggregates=False)
    return front.z, front.saved


@Kernel
def forward_kernel(
    front: Front,
    applied_pre: Array,
    x: Array,
    mixing: Mixing,
    params: Params,
    ordered: Array,
    norm: _Norm,
    gates: Gates,
    room: Array,
) -> bool:
    (tokens, _, width), invalid = x.shape, False
    for block in range(0, tokens, BLOCK):
        stop = min(block + BLOCK, tokens)
        sums, rest = carve(room, x, stop - block + LONG - 1, len(params.bias) + LONG)
        clear(sums)
        if stop - block >= FEWEST_FOR_A_GROUP:
            project(sums, rest, x, mixing, Weight(params.weight, ordered), block, stop)
        for t in range(block, stop):
            if stop - block < FEWEST_FOR_A_GROUP:
                if len(mixing.gate):
                    mix_token(x, mixing, t, 0, width)
                project_token(sums[t - block :], rest, x, params.weight, t)
            _finish_logits(front, sums, t - block, x, t, params, norm)
            invalid |= write_gates(front.h_pre, front.h_post, front.z, t, gates)
            if len(front.u):
                aggregate_token(front.u, applied_pre, x, t, 0, width)
    return invalid


@helper
def _finish_logits(
    front: Front, sums: Array, row: int, x: Array, t: int, params: Params, norm: _Norm
) -> None:
    """From token t's `row` of partial sums. One that left the range is redone in float64."""
    (m, length), n, step = params.weight.shape, front.h_pre.shape[1], lanes(x)
    squares = lane_sum(load(sums, (row, sums.shape[1] - step), step, 1, 1))[0]
    root = math.sqrt(np.float64(squares) / length + norm.eps_inside)
    tiny = squares < TINY**2 * length and not _is_zero(x, t)
    if (tiny and root + norm.eps_outside < SMALLEST_NORM) or not root < math.inf:
        root = math.sqrt(_wide_squares(x, t, n) / length + norm.eps_inside)
        if not (root + norm.eps_outside >= SMALLEST_FLOAT64_NORM and root < math.inf):
            root = math.nan
    r = root + norm.eps_outside
    z, saved = front.z, front.saved
    saved[t, R], saved[t, ROOT] = r, root

    for k in range(m):
        dot = np.float64(lane_sum(load(sums, (row, k * step), step, 1, 1))[0])
        if tiny and abs(dot) < SMALLEST_DOT:
            dot = _wide_dot(x, t, n, params.weight[k])
        saved[t, k] = dot / r
        z[t, k] = params.scale[part_of(k, n)] * saved[t, k]
        # An overflow must not pass for a mask.
        z[t, k] = math.nan if math.isinf(z[t, k]) else z[t, k] + params.bias[k]


@helper
def _is_zero(x: Array, t: int) -> bool:
    """Padding is common, and must not take the slow way of a tiny token."""
    (_, rows, width), largest = x.shape, zeros(x, 1, 1)
    for j in range(rows):
        for c in range(0, width, lanes(x)):
            largest = maximum(largest, absolute(load(x, (t, j, c), width - c, 1, 1)))
    return lane_sum(largest)[0] == 0


@helper
def _wide_squares(x: Array, t: int, n: int) -> float:
    total = 0.0
    for j in range(n):
        for c in range(x.shape[2]):
            total += _wide_value(x, t, j, c) ** 2
    return total


@helper
def _wide_dot(x: Array, t: int, n: int, row: Array) -> float:
    total, width = 0.0, x.shape[2]
    for j in range(n):
        for c in range(width):
            total += _wide_value(x, t, j, c) * row[j * width + c]
    return total


@helper
def _wide_value(x: Array, t: int, j: int, c: int) -> float:
    return np.float64(lane_sum(load(x, (t, stream(x, j), c), 1, 1, 1))[0])
