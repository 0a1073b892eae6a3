"""The two gates, and the rule that NaN takes a whole token."""

import math

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.layout import Layout
from mhc_np.params import Mappings

_CHUNK = 4096  # tokens: about 0.3 ms of work, which repays waking a thread


def gates(z: Array, h_res: Array, layout: Layout, convention: Convention) -> tuple[Array, Array]:
    tokens, n = len(z), layout.n
    pre, post = np.empty((tokens, n), z.dtype), np.empty((tokens, n), z.dtype)
    numbers = convention.pre_eps, convention.post_scale, convention.post_eps
    args = pre, post, h_res.reshape(tokens, n * n), z, layout.post.start, *numbers
    run_in_chunks(lambda start, stop: _gates(*args, start, stop), tokens, _CHUNK)
    return pre, post


def gates_backward(
    grad_z: Array, grad: Mappings, z: Array, layout: Layout, convention: Convention
) -> None:
    offsets = layout.post.start, layout.res.start
    args = grad_z, grad.pre, grad.post, z, *offsets, convention.post_scale
    run_in_chunks(lambda start, stop: _gates_backward(*args, start, stop), len(z), _CHUNK)


@Kernel
def _gates(
    pre: Array,
    post: Array,
    res: Array,
    z: Array,
    post_at: int,
    pre_eps: float,
    post_scale: float,
    post_eps: float,
    start: int,
    stop: int,
) -> None:
    for t in range(start, stop):
        for i in range(pre.shape[1]):
            pre[t, i] = sigmoid(z[t, i]) + pre_eps
            post[t, i] = post_scale * sigmoid(z[t, post_at + i]) + post_eps
        if _undefined(z[t], res[t]):
            _spoil(pre[t])
            _spoil(post[t])
            _spoil(res[t])


@Kernel
def _gates_backward(
    grad_z: Array,
    grad_pre: Array,
    grad_post: Array,
    z: Array,
    post_at: int,
    res_at: int,
    post_scale: float,
    start: int,
    stop: int,
) -> None:
    for t in range(start, stop):
        for i in range(grad_pre.shape[1]):
            k = post_at + i
            grad_z[t, i] = grad_pre[t, i] * _sigmoid_slope(z[t, i])
            grad_z[t, k] = grad_post[t, i] * post_scale * _sigmoid_slope(z[t, k])
        if _undefined(z[t], grad_z[t, res_at:]):
            _spoil(grad_z[t])


@helper
def sigmoid(z: float) -> float:
    small = math.exp(-abs(np.float64(z)))
    return (1.0 if z >= 0 else small) / (1 + small) if z < math.inf else math.nan


@helper
def _sigmoid_slope(z: float) -> float:
    small = math.exp(-abs(np.float64(z)))
    return small / ((1 + small) * (1 + small))


@helper
def _undefined(z: Array, matrix: Array) -> bool:
    undefined = False
    for i in range(len(z)):
        undefined |= not z[i] < math.inf
    for i in range(len(matrix)):
        undefined |= math.isnan(matrix[i])
    return undefined


@helper
def _spoil(values: Array) -> None:
    for i in range(len(values)):
        values[i] = math.nan
