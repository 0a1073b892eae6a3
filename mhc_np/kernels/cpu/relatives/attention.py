"""The kernels for `attend_history`. Their weight is one row: score_scale · query · norm_weight."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.history import States, of_one_type, states_along, states_of
from mhc_np.kernels.cpu.relatives import states as passes
from mhc_np.kernels.cpu.relatives.states import GROUP
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.workspace import clear


class _Query(NamedTuple):
    query: Array
    norm_weight: Array  # empty for ones
    eps: float
    score_scale: float
    mix_normed: bool


def forward(history: Sequence[Array], query: Array, weight: Array | None, *options: Any) -> Array:
    states, u = of_one_type(history), empty(history[0].shape, history[0].dtype)
    args = u, states_of(states), _as_rows(query, weight, *options)
    passes.run(_forward, args, len(u), 1, len(states), len(query))
    return u


def backward(
    grad: Array, history: Sequence[Array], query: Array, weight: Array | None, *options: Any
) -> tuple[Array, Array]:
    states, out = of_one_type(history), empty((len(history), *grad.shape), history[0].dtype)
    arrays = states_along(out, 0), grad, states_of(states)
    args = *arrays, _as_rows(query, weight, *options)
    return out, passes.run_backward(_backward, args, len(grad), 1, len(states), len(query))[0]


def _as_rows(query: Array, weight: Array | None, *options: Any) -> _Query:
    return _Query(query[None], query[None][:0] if weight is None else weight[None], *options)


@Kernel
def _forward(u: Array, states: States, q: _Query, memory: Array, start: int, stop: int) -> None:
    n = len(states.addresses)
    scratch = passes.prepare(memory, n, q.query, q.norm_weight, q.score_scale, 1)
    for t in range(start, stop):
        passes.project(scratch, states, t, u.shape[1], q.eps, 1, GROUP)
        _softmax(scratch.mixing[0], scratch.z[0], n)
        for j in range(n if q.mix_normed else 0):
            scratch.mixing[0, j] *= scratch.inverse_norm[0, j]
        passes.mix(u, scratch, states, t)


@Kernel
def _backward(
    grad_direction: Array,
    grad_states: States,
    grad: Array,
    states: States,
    q: _Query,
    memory: Array,
    start: int,
    stop: int,
) -> None:
    n = len(states.addresses)
    scratch = passes.prepare(memory, n, q.query, q.norm_weight, q.score_scale, 1)
    p, grad_p, inverse_norm = scratch.mixing[0], scratch.grad_mixing[0], scratch.inverse_norm[0]
    clear(scratch.grad_weight)
    for t in range(start, stop):
        passes.project(scratch, states, t, grad.shape[1], q.eps, 1, GROUP)
        passes.mix_backward(scratch, grad, states, t, GROUP)
        top, mean = _softmax(p, scratch.z[0], n), 0.0
        for j in range(n):
            grad_p[j] *= inverse_norm[j] if q.mix_normed else 1.0
            scratch.radial[0, j] = p[j] * grad_p[j] if q.mix_normed else 0.0
        for j in range(n):  # subtracting the top one keeps the gradient of a p near 1
            mean += p[j] * (grad_p[j] - grad_p[top])
        for j in range(n):
            scratch.grad_z[0, j] = p[j] * (grad_p[j] - grad_p[top] - mean)
            scratch.mixing[0, j] *= inverse_norm[j] if q.mix_normed else 1.0
        passes.write_gradients(grad_states, grad, scratch, states, t, GROUP)
    passes.unpack_grad_weight(grad_direction, scratch)


@helper
def _softmax(p: Array, z: Array, n: int) -> int:
    """Write the softmax of the first n of z to p, and return the index of the largest."""
    top, total = 0, 0.0
    for j in range(n):
        top = j if z[j] > z[top] else top
    for j in range(n):
        p[j] = math.exp(z[j] - z[top])
        total += p[j]
    for j in range(n):
        p[j] /= total
    return top
