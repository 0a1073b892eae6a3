"""The forward pass over the streams: `layer_post`, `compute_logits` and `aggregate` in one."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mhc_np import layout
from mhc_np.arrays import Array, DType, Shape, compute_type
from mhc_np.backend import Params, Saved
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.gates import Gates, gates_of, write_gates
from mhc_np.kernels.cpu.mixing import (
    Mixing,
    aggregate_token,
    no_mixing,
    safe_in_place,
    stored,
    stream,
)
from mhc_np.kernels.cpu.projection import (
    BLOCK,
    logit_vectors,
    pack_weight,
    project_few,
    project_many,
    project_one,
    room_for,
)
from mhc_np.kernels.cpu.residuals import sinkhorn, sinkhorn_lanes
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.runtime.halting import NEVER
from mhc_np.kernels.cpu.tile.memory import lanes, load, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum, run_length
from mhc_np.kernels.cpu.tile.workspace import carve, clear, workspace
from mhc_np.kernels.cpu.tokens import chunk_of, over_tokens
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_FLOAT64_NORM, SMALLEST_NORM, TINY
from mhc_np.kernels.tile.arithmetic import absolute, maximum
from mhc_np.kernels.tile.halves import bits
from mhc_np.layout import Layout
from mhc_np.params import Mappings

part_of = helper(layout.part_of)
# What is saved of a token, in float64: weight @ v / r, and after it these.
R, ROOT = -2, -1  # the norm, and the square root within it


_FEWEST_TO_PACK = 64  # tokens in each thread's turn, which repay packing the weight


class Outputs(NamedTuple):
    """What `forward_kernel` writes for each token. The gates know nothing of clamps."""

    z: Array
    saved: Array
    h_pre: Array
    h_post: Array  # empty for a head
    u: Array  # empty if it is not wanted


class _Norm(NamedTuple):
    eps_inside: float
    eps_outside: float


class ForwardPass:
    """Runs the pass for one convention and one shape of token. It is made once and kept.

    It holds all that does not depend on the tokens, because for a few of them Python takes a good
    part of the time. With a `plan`, each thread also runs Sinkhorn on the logits that it has made.
    """

    def __init__(
        self, convention: Convention, shape: Shape, m: int, dtype: DType, plan: sinkhorn.Plan | None
    ) -> None:
        n, width = shape
        eps, self.dtype, self.plan = convention.norm_eps, compute_type(dtype), plan
        norm = _Norm(eps, 0.0) if convention.norm_eps_inside else _Norm(0.0, eps)
        self.settings = (
            norm,
            gates_of(convention, Layout.of_head(n)),
            logit_vectors(m, self.dtype.itemsize),
        )
        self.room = room_for(n, width, m, self.dtype.itemsize)
        self.no_mixing = no_mixing(dtype, self.dtype)
        self.not_packed = np.empty((0, 0, 0), self.dtype)

    def run(
        self,
        x: Array,
        params: Params,
        previous_pre: Array | None = None,
        mixing: Mixing | None = None,
        aggregates: bool = True,
    ) -> tuple[Array, Saved, Mappings, Array, bool]:
        """Compute z, what is saved, the mappings and u. A `mixing` is first written to x.

        The last result is True if the mappings are final. For that the pass needs a `plan`, and
        every logit must be valid and within the range of Sinkhorn's fastest kernel.
        """
        (tokens, n, width), m, dtype = x.shape, len(params.bias), self.dtype
        z, saved = np.empty((tokens, m), dtype), np.empty((tokens, m + 2))
        pre, post = np.empty((tokens, n), dtype), np.empty((tokens if m > n else 0, n), dtype)
        res = np.empty((tokens if self.plan else 0, n * n), dtype)
        u = empty((tokens if aggregates else 0, width), x.dtype)
        applied = pre if previous_pre is None else previous_pre
        by_token = stored(x), mixing or self.no_mixing, applied, res, z, saved, pre, post, bits(u)
        if tokens <= BLOCK:
            needs_care = self._run_chunk(params, self.not_packed, *by_token)
        else:
            chunk = min(chunk_of(x, BLOCK), self.plan.chunk if self.plan else tokens)
            packed = pack_weight(params.weight, n) if chunk >= _FEWEST_TO_PACK else self.not_packed
            needs_care = over_tokens(partial(self._run_chunk, params, packed), chunk, *by_token)
        return z, saved, Mappings(pre, post, res.reshape(-1, n, n)), u, not needs_care

    def _run_chunk(
        self,
        params: Params,
        packed: Array,
        x: Array,
        mixing: Mixing,
        applied: Array,
        res: Array,
        *outputs: Array,
    ) -> bool:
        """Returns True unless the mappings are final."""
        plan, room = self.plan, workspace(self.room)
        mixing = safe_in_place(mixing, x)
        invalid = forward_kernel(
            Outputs(*outputs), applied, x, mixing, params, packed, *self.settings, room
        )
        if invalid or plan is None:
            return True
        redo = np.empty((1, len(x)), self.dtype)
        return (
            sinkhorn_lanes.forward(res, redo, outputs[0], plan.offset, plan.n, plan.rules, NEVER)
            > 0
        )


@Kernel
def forward_kernel(
    outputs: Outputs,
    applied_pre: Array,
    x: Array,
    mixing: Mixing,
    params: Params,
    packed: Array,
    norm: _Norm,
    gates: Gates,
    vectors: int,
    room: Array,
) -> bool:
    """Write the `outputs`, a block of tokens at a time. Returns True if some logit is invalid."""
    (tokens, n), invalid = outputs.h_pre.shape, False
    sums, room = carve(room, x, BLOCK, vectors + 1)
    for block in range(0, tokens, BLOCK):
        stop = min(block + BLOCK, tokens)
        clear(sums)
        if len(packed):
            project_many(sums, room, x, mixing, packed, n, block, stop)
        elif stop - block == 1:
            project_one(sums, room, x, mixing, params.weight, n, block)
        else:
            project_few(sums, room, x, mixing, params.weight, n, block, stop)
        for t in range(block, stop):
            _finish_logits(outputs, sums, t - block, x, t, params, norm)
            invalid |= write_gates(outputs.h_pre, outputs.h_post, outputs.z, t, gates)
            if len(outputs.u):
                aggregate_token(outputs.u, applied_pre, x, t, 0, x.shape[2])
    return invalid


@helper
def _finish_logits(
    outputs: Outputs, sums: Array, row: int, x: Array, t: int, params: Params, norm: _Norm
) -> None:
    """From token t's `row` of partial sums. One that left the range is redone in float64."""
    (m, length), n, step = params.weight.shape, outputs.h_pre.shape[1], lanes(x)
    squares = lane_sum(load(sums, (row, sums.shape[1] - step), step, 1, 1))[0]
    root = math.sqrt(np.float64(squares) / length + norm.eps_inside)
    tiny = squares < TINY**2 * length and not _is_zero(x, t)
    if (tiny and root + norm.eps_outside < SMALLEST_NORM) or not root < math.inf:
        root = math.sqrt(_wide_squares(x, t, n) / length + norm.eps_inside)
        if not (root + norm.eps_outside >= SMALLEST_FLOAT64_NORM and root < math.inf):
            root = math.nan
    r = root + norm.eps_outside
    z, saved = outputs.z, outputs.saved
    saved[t, R], saved[t, ROOT] = r, root

    for k in range(m):
        dot = 0.0
        for lane in range(k * run_length(x), (k + 1) * run_length(x)):
            dot += sums[row, lane]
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
