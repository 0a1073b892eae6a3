"""`constrain`: the two gates around Sinkhorn, and the rule that NaN takes a whole token."""

import math

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.compiler import Kernel, helper
from mhc_np.kernels.cpu.sinkhorn_dispatch import sinkhorn_of_rows, sinkhorn_of_rows_backward
from mhc_np.kernels.threads import run_in_chunks
from mhc_np.params import Mappings
from mhc_np.reference import layer as reference

_CHUNK = 4096  # tokens

# A head's n gates for each token are too little work for a kernel.
pre_gate, pre_gate_backward = quiet(reference.pre_gate), quiet(reference.pre_gate_backward)


def constrain(z: Array, n: int, convention: Convention) -> Mappings:
    tokens = len(z)
    if convention.residual == "sinkhorn":
        res = sinkhorn_of_rows(z, n, convention)
    else:
        res = np.where(z[:, 2 * n :] == -np.inf, 0, z[:, 2 * n :]).reshape(tokens, n, n)
    pre, post = np.empty((tokens, n), z.dtype), np.empty((tokens, n), z.dtype)
    args = pre, post, res.reshape(tokens, n * n), z, convention.pre_eps, convention.post_scale
    run_in_chunks(lambda start, stop: _gates(*args, start, stop), tokens, _CHUNK)
    return Mappings(pre, post, res)


def constrain_backward(grad: Mappings, z: Array, n: int, convention: Convention) -> Array:
    if convention.residual == "sinkhorn":
        grad_z = sinkhorn_of_rows_backward(grad.res, z, n, convention)
    else:
        grad_z = np.empty_like(z)
        grad_z[:, 2 * n :] = np.where(z[:, 2 * n :] == -np.inf, 0, grad.res.reshape(-1, n * n))
    args = grad_z, grad.pre, grad.post, z, convention.post_scale
    run_in_chunks(lambda start, stop: _gates_backward(*args, start, stop), len(z), _CHUNK)
    return grad_z


@Kernel
def _gates(
    pre: Array,
    post: Array,
    res: Array,
    z: Array,
    pre_eps: float,
    post_scale: float,
    start: int,
    stop: int,
) -> None:
    n = pre.shape[1]
    for t in range(start, stop):
        for i in range(n):
            pre[t, i] = sigmoid(z[t, i]) + pre_eps
            post[t, i] = post_scale * sigmoid(z[t, n + i])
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
    post_scale: float,
    start: int,
    stop: int,
) -> None:
    n = grad_pre.shape[1]
    for t in range(start, stop):
        for i in range(n):
            grad_z[t, i] = grad_pre[t, i] * _sigmoid_slope(z[t, i])
            grad_z[t, n + i] = grad_post[t, i] * post_scale * _sigmoid_slope(z[t, n + i])
        if _undefined(z[t], grad_z[t, 2 * n :]):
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
