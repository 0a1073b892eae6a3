"""Runs the Sinkhorn kernels: in lanes where they apply, and the general one for the rest."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu import sinkhorn_general, sinkhorn_lanes
from mhc_np.kernels.cpu.buffers import empty
from mhc_np.kernels.cpu.compiler import Constant
from mhc_np.kernels.cpu.sinkhorn_rules import rules_of
from mhc_np.kernels.cpu.tiles import VECTOR_BYTES
from mhc_np.kernels.threads import run_in_chunks

_LANE_WORK, _GENERAL_WORK = 2**21, 2**16  # entries × iterations in one chunk


def sinkhorn(logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    return sinkhorn_of_rows(logits.reshape(tokens, n * n), n, convention)


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    tokens, n, _ = logits.shape
    return sinkhorn_of_rows_backward(grad, logits.reshape(tokens, n * n), n, convention).reshape(
        logits.shape
    )


def sinkhorn_of_rows(z: Array, n: int, convention: Convention) -> Array:
    """Sinkhorn of the last n² entries of each row."""
    tokens, offset, rules = len(z), z.shape[1] - n * n, rules_of(convention)
    out, redo = empty((tokens, n * n), z.dtype), np.empty((1, tokens), z.dtype)
    in_lanes, chunk = _plan(n, convention)

    def work(start: int, stop: int) -> None:
        if not in_lanes:
            redo[0, start:stop] = 1
        elif not sinkhorn_lanes.forward(out, redo, z, offset, Constant(n), rules, start, stop):
            return
        workspaces = np.empty((2, n, n)), np.empty((3, n))
        sinkhorn_general.forward(out, redo, *workspaces, z, offset, rules, start, stop)

    run_in_chunks(work, tokens, chunk)
    return out.reshape(tokens, n, n)


def sinkhorn_of_rows_backward(grad: Array, z: Array, n: int, convention: Convention) -> Array:
    """An array like z, of which only the last n² entries of each row are written."""
    tokens, offset, rules = len(z), z.shape[1] - n * n, rules_of(convention)
    grad, steps = grad.reshape(tokens, n * n), 2 * rules.iterations
    out, redo = empty(z.shape, z.dtype), np.empty((1, tokens), z.dtype)
    in_lanes, chunk = _plan(n, convention)

    def work(start: int, stop: int) -> None:
        if in_lanes:
            history = empty((steps, 2, n, VECTOR_BYTES // z.itemsize), z.dtype)
            arrays = out, redo, history, grad, z
            if not sinkhorn_lanes.backward(*arrays, offset, Constant(n), rules, start, stop):
                return
        else:
            redo[0, start:stop] = 1
        workspaces = np.empty((3, n, n)), np.empty((steps + 2, n))
        sinkhorn_general.backward(out, redo, *workspaces, grad, z, offset, rules, start, stop)

    run_in_chunks(work, tokens, chunk)
    return out


def _plan(n: int, convention: Convention) -> tuple[bool, int]:
    """Whether the lanes apply, and the matrices in a chunk."""
    work = n * n * convention.iterations
    if n > sinkhorn_lanes.MAX_STREAMS or 0 < convention.eps < sinkhorn_lanes.MIN_EPS:
        return False, _GENERAL_WORK // work + 1
    # Whole vectors, so that no two threads write the same matrix.
    return True, (_LANE_WORK // work // 16 + 1) * 16
