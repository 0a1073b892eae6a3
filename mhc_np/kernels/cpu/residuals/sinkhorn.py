"""Runs the Sinkhorn kernels: in lanes where they apply, and the general one for the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.residuals import sinkhorn_general, sinkhorn_lanes
from mhc_np.kernels.cpu.runtime.buffers import aligned, empty
from mhc_np.kernels.cpu.runtime.compiler import Constant
from mhc_np.kernels.cpu.runtime.halting import NEVER, run_until_interrupted
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.sinkhorn.rules import fits_in_registers, rules_of
from mhc_np.layout import Layout

_LANE_WORK, _GENERAL_WORK = 2**21, 2**16  # entries × iterations in one chunk
_LONG_WORK = 2**24  # a chunk of more may keep Ctrl-C waiting for a second
_MOST_ITERATIONS = 2**61  # kernels count the steps in 64 bits


def sinkhorn(logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    return _of_rows(logits.reshape(tokens, n * n), 0, n, convention)


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    rows = logits.reshape(tokens, n * n)
    return _of_rows_backward(grad, rows, 0, n, convention).reshape(logits.shape)


def forward(z: Array, layout: Layout, convention: Convention) -> Array:
    return _of_rows(z, layout.res.start, layout.n, convention)


def backward(grad: Array, z: Array, layout: Layout, convention: Convention) -> Array:
    return _of_rows_backward(grad, z, layout.res.start, layout.n, convention)


def _of_rows(z: Array, offset: int, n: int, convention: Convention) -> Array:
    """Each row of z holds a matrix, from `offset` on."""
    tokens, rules = len(z), rules_of(convention)
    out, redo = empty((tokens, n * n), z.dtype), np.empty((1, tokens), z.dtype)
    in_lanes, chunk = _plan(n, convention)

    def work(halt: Array, start: int, stop: int) -> None:
        options = rules, halt, start, stop
        if not in_lanes:
            redo[0, start:stop] = 1
        elif not sinkhorn_lanes.forward(out, redo, z, offset, Constant(n), *options):
            return
        workspaces = np.empty((2, n, n)), np.empty((3, n))
        sinkhorn_general.forward(out, redo, *workspaces, z, offset, *options)

    _run(work, tokens, chunk, n * n * rules.iterations)
    return out.reshape(tokens, n, n)


def _of_rows_backward(grad: Array, z: Array, offset: int, n: int, convention: Convention) -> Array:
    """An array like z, of which only the entries from `offset` on are written."""
    tokens, rules = len(z), rules_of(convention)
    grad, steps = grad.reshape(tokens, n * n), 2 * rules.iterations
    out, redo = empty(z.shape, z.dtype), np.empty((1, tokens), z.dtype)
    in_lanes, chunk = _plan(n, convention)

    def work(halt: Array, start: int, stop: int) -> None:
        options = rules, halt, start, stop
        if in_lanes:
            width = VECTOR_BYTES // z.itemsize
            group = sinkhorn_lanes.GROUP if stop - start > width else 1
            history = aligned((group, 2, steps, n, width), z.dtype)
            arrays = out, redo, history, grad, z
            if not sinkhorn_lanes.backward(*arrays, offset, Constant(n), *options):
                return
        else:
            redo[0, start:stop] = 1
        workspaces = np.empty((3, n, n)), np.empty((steps + 2, n))
        sinkhorn_general.backward(out, redo, *workspaces, grad, z, offset, *options)

    _run(work, tokens, chunk, n * n * rules.iterations)
    return out


def _run(work: Callable[[Array, int, int], Any], tokens: int, chunk: int, each: int) -> None:
    """`each` is the work of one matrix, which no chunk can be less than."""
    if min(tokens, chunk) * each <= _LONG_WORK:
        run_in_chunks(partial(work, NEVER), tokens, chunk)
        return

    def task(halt: Array) -> None:
        run_in_chunks(lambda start, stop: halt[0] or work(halt, start, stop), tokens, chunk)

    run_until_interrupted(task)


def _plan(n: int, convention: Convention) -> tuple[bool, int]:
    """Whether the lanes apply, and the matrices in a chunk."""
    if convention.iterations > _MOST_ITERATIONS:
        raise ValueError(f"iterations: expected at most 2**61, got {convention.iterations}")
    work = n * n * convention.iterations
    if not fits_in_registers(n, convention):
        return False, _GENERAL_WORK // work + 1
    # Whole vectors, so that no two threads write the same matrix.
    return True, (_LANE_WORK // work // 16 + 1) * 16
