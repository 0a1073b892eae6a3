"""The kernels for `tanh_pre`."""

import math
from functools import cache

import numpy as np

from mhc_np.arrays import Array, compute_type
from mhc_np.kernels.cpu.history import States, states_along
from mhc_np.kernels.cpu.relatives import states as passes
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Constant, Kernel, helper
from mhc_np.kernels.cpu.tile.memory import load, store
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS
from mhc_np.kernels.cpu.tile.wide import LANES
from mhc_np.kernels.cpu.tile.workspace import clear
from mhc_np.kernels.tile.arithmetic import absolute, exp, if_above


def forward(x: Array, weight: Array, bias: Array, scale: Array, eps: float) -> tuple[Array, ...]:
    (tokens, n, width), dtype = x.shape, compute_type(x.dtype)
    u, res = empty((tokens, width), x.dtype), np.empty((tokens, n, n), dtype)
    pre, post = np.empty((tokens, n), dtype), np.empty((tokens, n), dtype)
    args = u, pre, post, res, states_along(x, 1), weight, bias, scale, eps, *_tile(n)
    passes.run(_forward, args, tokens, n + 2, n, width)
    return u, pre, post, res


def backward(
    grad_u: Array, grad_h: Array, x: Array, weight: Array, bias: Array, scale: Array, eps: float
) -> tuple[Array, Array, Array]:
    (tokens, n, width), out, tanh = x.shape, empty(x.shape, x.dtype), np.empty_like(grad_h)
    arrays = states_along(out, 1), tanh, grad_h, grad_u, states_along(x, 1)
    args = *arrays, weight, bias, scale, eps, *_tile(n)
    return out, passes.run_backward(_backward, args, tokens, n + 2, n, width), tanh


@cache
def _tile(n: int) -> tuple[Constant, Constant]:
    """How many rows of the weight and streams to take at a time, so that few are padding."""
    rows, group = ACCUMULATORS // passes.GROUP, passes.GROUP
    if n <= 8:  # all larger n share one compilation
        rows, group = _even_part(n + 2, rows), _even_part(n, group)
    return Constant(rows), Constant(group)


def _even_part(count: int, most: int) -> int:
    """The least size that cuts `count` into as few parts as the size `most` does."""
    return math.ceil(count / math.ceil(count / most))


@Kernel
def _forward(
    u: Array,
    pre: Array,
    post: Array,
    res: Array,
    x: States,
    weight: Array,
    bias: Array,
    scale: Array,
    eps: float,
    rows: int,
    group: int,
    memory: Array,
    start: int,
    stop: int,
) -> None:
    n = len(x.addresses)
    scratch = passes.prepare(memory, n, weight, weight[:0], 1.0, rows)
    tanh = scratch.z
    for t in range(start, stop):
        passes.project(scratch, x, t, u.shape[1], eps, rows, group)
        _write_tanh(tanh, scratch.grad_z, scratch.z, n)
        for j in range(n):
            pre[t, j] = scratch.mixing[0, j] = scale[0] * tanh[0, j] + bias[0, j]
            post[t, j] = scale[1] * tanh[1, j] + bias[1, j]
            for i in range(n):
                res[t, i, j] = scale[2] * tanh[2 + i, j] + bias[2 + i, j]
        passes.mix(u, scratch, x, t)


@Kernel
def _backward(
    grad_weight: Array,
    grad_x: States,
    tanh: Array,
    grad_h: Array,
    grad_u: Array,
    x: States,
    weight: Array,
    bias: Array,
    scale: Array,
    eps: float,
    rows: int,
    group: int,
    memory: Array,
    start: int,
    stop: int,
) -> None:
    n = len(x.addresses)
    scratch = passes.prepare(memory, n, weight, weight[:0], 1.0, rows)
    clear(scratch.grad_weight)
    for t in range(start, stop):
        passes.project(scratch, x, t, grad_u.shape[1], eps, rows, group)
        passes.mix_backward(scratch, grad_u, x, t, group)
        _write_tanh(tanh[t], scratch.grad_z, scratch.z, n)
        for j in range(n):
            grad_h[t, 0, j] += scratch.grad_mixing[0, j]
            for k in range(n + 2):
                scratch.grad_z[k, j] *= scale[min(k, 2)] * grad_h[t, k, j]
            scratch.mixing[0, j], scratch.radial[0, j] = scale[0] * tanh[t, 0, j] + bias[0, j], 0.0
        passes.write_gradients(grad_x, grad_u, scratch, x, t, group)
    passes.unpack_grad_weight(grad_weight, scratch)


@helper
def _write_tanh(tanh: Array, slope: Array, z: Array, n: int) -> None:
    for k in range(len(z)):
        for j in range(0, n, LANES):
            a = load(z, (k, j), LANES, 1, 1)
            e, square = exp(-2 * absolute(a)), a * a
            inverse = 1 / (1 + e)
            far = if_above(a, 0, 1 - e, e - 1) * inverse  # 1 − e loses its digits near 0
            near = a * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
            store(tanh, (k, j), n - j, if_above(0.02, absolute(a), near, far))
            store(slope, (k, j), n - j, 4 * e * inverse * inverse)
