"""Chooses and runs the Sinkhorn kernels. A slower one redoes what the fastest could not."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, cached_per_convention
from mhc_np.kernels.cpu.residuals import sinkhorn_general, sinkhorn_lanes, sinkhorn_wide
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Constant
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.kernels.runtime.threads import run_apart
from mhc_np.kernels.sinkhorn import wide
from mhc_np.kernels.sinkhorn.rules import Rules, fits_in_registers, rules_of
from mhc_np.layout import Layout

# Work is entries × iterations. The general kernel is far slower, so its chunks hold less of it.
_LANE_WORK, _GENERAL_WORK = 2**21, 2**16  # in one chunk
_LONG_WORK = 2**24  # a chunk of more may keep Ctrl-C waiting for a second
_MOST_LANES = 16  # in any vector. A multiple of this many matrices leaves no lane idle.
_MOST_ITERATIONS = 2**61  # kernels count the steps in 64 bits

# The slow kernels watch a flag `halt`, which Ctrl-C sets. This one is never set.
NEVER_HALT = np.zeros(1, np.uint8)


class Plan(NamedTuple):
    """Which kernels to run, and their settings. Each row of z holds a matrix, from `offset` on."""

    offset: int
    n: Constant
    rules: Rules
    in_lanes: bool  # `sinkhorn_lanes` goes first
    in_wide_lanes: bool  # `sinkhorn_wide` takes what is left, instead of `sinkhorn_general`
    chunk: int  # matrices


def sinkhorn(logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    return _of_rows(logits.reshape(tokens, n * n), plan_for(convention, n, 0))


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    rows = logits.reshape(tokens, n * n)
    return _of_rows_backward(grad, rows, plan_for(convention, n, 0)).reshape(logits.shape)


def forward(z: Array, layout: Layout, convention: Convention) -> Array:
    return _of_rows(z, plan_for(convention, layout.n, layout.res.start))


def backward(grad: Array, z: Array, layout: Layout, convention: Convention) -> Array:
    return _of_rows_backward(grad, z, plan_for(convention, layout.n, layout.res.start))


@cached_per_convention
def plan_for(convention: Convention, n: int, offset: int) -> Plan:
    if convention.iterations > _MOST_ITERATIONS:
        raise ValueError(f"iterations: expected at most 2**61, got {convention.iterations}")
    in_lanes = fits_in_registers(n, convention)
    in_wide_lanes = in_lanes and convention.iterations <= wide.MOST_ITERATIONS
    each = n * n * convention.iterations
    if in_lanes:
        chunk = (_LANE_WORK // each // _MOST_LANES + 1) * _MOST_LANES
    else:
        chunk = _GENERAL_WORK // each + 1
    return Plan(offset, Constant(n), rules_of(convention), in_lanes, in_wide_lanes, chunk)


def _of_rows(z: Array, plan: Plan) -> Array:
    """Run Sinkhorn on the matrix in each row of z. Returns (tokens, n, n)."""
    tokens, n = len(z), plan.n
    out = empty((tokens, n * n), z.dtype)
    _run(_forward, plan, out, z)
    return out.reshape(tokens, n, n)


def _of_rows_backward(grad: Array, z: Array, plan: Plan) -> Array:
    """The backward pass of `_of_rows`. Only the matrices' entries of the result are written."""
    out = empty(z.shape, z.dtype)
    _run(_backward, plan, out, grad.reshape(len(z), plan.n**2), z)
    return out


def _run(work: Callable[..., object], plan: Plan, *arrays: Array) -> None:
    """Call ``work(plan, halt, *arrays)`` on each chunk, so that Ctrl-C never waits for long."""
    tokens, chunk = len(arrays[0]), plan.chunk
    if min(tokens, chunk) * plan.n**2 * plan.rules.iterations <= _LONG_WORK:
        over_tokens(partial(work, plan, NEVER_HALT), chunk, *arrays)
        return

    def task(halt: Array) -> bool:
        return over_tokens(lambda *parts: halt[0] or work(plan, halt, *parts), chunk, *arrays)

    _run_until_interrupted(task)


def _run_until_interrupted(task: Callable[[Array], bool]) -> bool:
    """Call ``task(halt)`` on another thread. Ctrl-C sets `halt`, which stops its kernels."""
    halt = np.zeros_like(NEVER_HALT)
    try:
        return run_apart(lambda: task(halt))
    finally:
        halt[0] = 1


def _forward(plan: Plan, halt: Array, out: Array, z: Array) -> None:
    """Run the forward kernels on one chunk."""
    offset, n, rules, in_lanes, in_wide_lanes, _ = plan
    redo = np.empty((1, len(z)), z.dtype)
    if not in_lanes:
        redo[:] = 1
    elif not sinkhorn_lanes.forward(out, redo, z, offset, n, rules, halt):
        return
    if in_wide_lanes:
        sinkhorn_wide.forward(out, redo, z, offset, n, rules)
    else:
        scratch = np.empty((2, n, n)), np.empty((3, n))
        sinkhorn_general.forward(out, redo, *scratch, z, offset, rules, halt)


def _backward(plan: Plan, halt: Array, out: Array, grad: Array, z: Array) -> None:
    """Run the backward kernels on one chunk."""
    offset, n, rules, in_lanes, in_wide_lanes, _ = plan
    redo, steps = np.empty((1, len(z)), z.dtype), 2 * rules.iterations
    if in_lanes:
        room = workspace(sinkhorn_lanes.group_for(z) * 2 * steps * n)
        if not sinkhorn_lanes.backward(out, redo, room, grad, z, offset, n, rules, halt):
            return
    else:
        redo[:] = 1
    if in_wide_lanes:
        sinkhorn_wide.backward(out, redo, room, grad, z, offset, n, rules)
    else:
        scratch = np.empty((3, n, n)), np.empty((steps + 2, n))
        sinkhorn_general.backward(out, redo, *scratch, grad, z, offset, rules, halt)
