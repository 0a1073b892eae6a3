"""The kernels of the forward pass: `layer_post`, `compute_logits`, the gates and `aggregate`.

Each takes a block of tokens through all of them, so the streams come from memory only once.
"""

import math
from typing import NamedTuple

import numpy as np

from mhc_np import layout
from mhc_np.arrays import Array
from mhc_np.backend import Params
from mhc_np.kernels.cpu.float_range import is_zero, sums_in_float64
from mhc_np.kernels.cpu.gates import GateSettings, write_gates
from mhc_np.kernels.cpu.mixing import Mixing, aggregate_token
from mhc_np.kernels.cpu.projection import project_few, project_many, project_one
from mhc_np.kernels.cpu.runtime.compiler import Kernel, Switch, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load
from mhc_np.kernels.cpu.tile.shuffles import lane_sum, unroll
from mhc_np.kernels.cpu.tile.workspace import carve, clear
from mhc_np.kernels.thresholds import SMALLEST_DOT, SMALLEST_FLOAT64_NORM, SMALLEST_NORM, TINY

part_of = helper(layout.part_of)
# A token's row of `saved` is float64. It holds weight @ v / r, and then these two columns.
R, ROOT = -2, -1  # the norm r, and the square root within it


class ForwardOutputs(NamedTuple):
    """What the pass writes for each token. No clamp is applied to the gates."""

    z: Array
    saved: Array
    h_pre: Array
    h_post: Array  # empty for a head
    u: Array  # empty if it is not wanted


class Settings(NamedTuple):
    """What the kernels need of the convention and the layout."""

    eps_inside: float  # r = sqrt(mean(v²) + eps_inside) + eps_outside
    eps_outside: float
    gates: GateSettings
    vectors: int  # the result of `logit_vectors`
    block: int  # that of `block_for`


@Kernel
def forward_few(
    outputs: ForwardOutputs,
    applied_pre: Array,
    x: Array,
    mixing: Mixing,
    params: Params,
    settings: Settings,
    scratch: Array,
) -> bool:
    """Write the `outputs`, a block of tokens at a time. Returns True if a logit is NaN or +inf.

    A `mixing` that is not empty is first written to x. `applied_pre` has the weights for u, and may
    be `outputs.h_pre` itself.
    """
    (tokens, n), invalid = outputs.h_pre.shape, False
    sums, scratch = carve(scratch, x, settings.block, settings.vectors + 1)
    for block in range(0, tokens, len(sums)):
        stop = min(block + len(sums), tokens)
        clear(sums)
        if stop - block == 1:
            project_one(sums, scratch, x, mixing, params.weight, n, block)
        else:
            project_few(sums, scratch, x, mixing, params.weight, n, block, stop)
        invalid |= _finish_block(outputs, applied_pre, sums, x, params, settings, block, stop)
    return invalid


@Kernel
def forward_many(
    packed: Array,
    short_strip: Switch,
    outputs: ForwardOutputs,
    applied_pre: Array,
    x: Array,
    mixing: Mixing,
    params: Params,
    settings: Settings,
    scratch: Array,
) -> bool:
    """Do as `forward_few` does, with a `packed` weight."""
    (tokens, n), invalid = outputs.h_pre.shape, False
    sums, scratch = carve(scratch, x, settings.block, settings.vectors + 1)
    for block in range(0, tokens, len(sums)):
        stop = min(block + len(sums), tokens)
        clear(sums)
        project_many(sums, scratch, x, mixing, packed, short_strip, n, block, stop)
        invalid |= _finish_block(outputs, applied_pre, sums, x, params, settings, block, stop)
    return invalid


@helper
def _finish_block(
    outputs: ForwardOutputs,
    applied_pre: Array,
    sums: Array,
    x: Array,
    params: Params,
    settings: Settings,
    block: int,
    stop: int,
) -> bool:
    """Turn a block's `sums` into its outputs. Returns True if a logit is NaN or +inf."""
    invalid = False
    for t in range(block, stop):
        _finish_logits(outputs, sums, t - block, x, t, params, settings)
        invalid |= write_gates(outputs.h_pre, outputs.h_post, outputs.z, t, settings.gates)
        if len(outputs.u):
            aggregate_token(outputs.u, applied_pre, x, t)
    return invalid


@helper
def _finish_logits(
    outputs: ForwardOutputs, sums: Array, row: int, x: Array, t: int, params: Params, norm: Settings
) -> None:
    """Turn token t's `row` of `sums` into its z and its row of `saved`.

    The sum of squares is redone in float64 if it overflowed or lost digits to underflow, and so is
    a very small dot product of a token that is tiny but not zero. If even float64 cannot hold the
    norm, the logits are NaN.
    """
    (m, length), n, step = params.weight.shape, outputs.h_pre.shape[1], lanes(x)
    squares = lane_sum(load(sums, (row, sums.shape[1] - step), None, 1, 1))[0]
    root = math.sqrt(np.float64(squares) / length + norm.eps_inside)
    tiny = squares < TINY * TINY * length and not is_zero(x, t)
    if (tiny and root + norm.eps_outside < SMALLEST_NORM) or not root < math.inf:
        exact, _ = sums_in_float64(x, t, n, params.weight, m - 1)
        root = math.sqrt(exact / length + norm.eps_inside)
        if not (root + norm.eps_outside >= SMALLEST_FLOAT64_NORM and root < math.inf):
            root = math.nan
    r = root + norm.eps_outside
    z, saved = outputs.z, outputs.saved
    saved[t, R], saved[t, ROOT] = r, root

    for k in range(m):
        dot = 0.0
        for lane in range(k * unroll(x), (k + 1) * unroll(x)):
            dot += sums[row, lane]
        if tiny and abs(dot) < SMALLEST_DOT:
            _, dot = sums_in_float64(x, t, n, params.weight, k)
        saved[t, k] = dot / r
        z[t, k] = params.scale[part_of(k, n)] * saved[t, k]
        # An overflow must not pass for a bias of −inf, which masks the logit.
        z[t, k] = math.nan if math.isinf(z[t, k]) else z[t, k] + params.bias[k]
