"""The kernels for h_pre and h_post. They also make all of an undefined token NaN."""

import math
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.layout import Layout
from mhc_np.params import Mappings

_CHUNK = 4096  # tokens: about 0.3 ms of work, which repays waking a thread


class GateSettings(NamedTuple):
    """What a kernel needs of the convention and the layout to compute the gates."""

    post_at: int  # the index of the first post logit
    pre_eps: float
    post_scale: float
    post_eps: float


def gates_of(convention: Convention, layout: Layout) -> GateSettings:
    return GateSettings(
        layout.post.start, convention.pre_eps, convention.post_scale, convention.post_eps
    )


def gates(z: Array, h_res: Array, layout: Layout, convention: Convention) -> tuple[Array, Array]:
    shape = len(z), layout.n
    pre, post = np.empty(shape, z.dtype), np.empty(shape, z.dtype)
    over_tokens(_gates, _CHUNK, pre, post, h_res, z, gates_of(convention, layout))
    return pre, post


def gates_backward(
    grad_z: Array, grad: Mappings, z: Array, layout: Layout, convention: Convention
) -> None:
    numbers = layout.post.start, layout.res.start, convention.post_scale
    over_tokens(_gates_backward, _CHUNK, grad_z, grad.pre, grad.post, z, *numbers)


def pre_gate(z_pre: Array, convention: Convention) -> Array:
    out = np.empty_like(z_pre)
    over_tokens(_pre_gate, _CHUNK, out, z_pre[:0], z_pre, convention.pre_eps)
    return out


def pre_gate_backward(grad: Array, z_pre: Array, convention: Convention) -> Array:
    out = np.empty_like(z_pre)
    over_tokens(_pre_gate, _CHUNK, out, grad, z_pre, convention.pre_eps)
    return out


@Kernel
def _pre_gate(out: Array, grad: Array, z: Array, eps: float) -> None:
    """Write a head's gate or, unless `grad` is empty, the gradient of z."""
    for t in range(len(z)):
        for i in range(z.shape[1]):
            logit = z[t, i]
            out[t, i] = grad[t, i] * _sigmoid_slope(logit) if len(grad) else _sigmoid(logit) + eps


@helper
def write_gates(pre: Array, post: Array, z: Array, t: int, settings: GateSettings) -> bool:
    """Write the gates of token t, and return True if one of its logits is NaN or +inf.

    A head has no h_post, and passes an empty `post`.
    """
    for i in range(pre.shape[1]):
        pre[t, i] = _sigmoid(z[t, i]) + settings.pre_eps
        if len(post):
            post[t, i] = (
                settings.post_scale * _sigmoid(z[t, settings.post_at + i]) + settings.post_eps
            )
    return _has_invalid_logit(z, t)


@Kernel
def _gates(pre: Array, post: Array, res: Array, z: Array, settings: GateSettings) -> None:
    """Write every token's gates. An undefined token becomes NaN in them and in `res`."""
    tokens, n = pre.shape
    for t in range(tokens):
        undefined = write_gates(pre, post, z, t, settings)
        for i in range(n):
            undefined |= _has_nan(res[t], i, 0)
        if undefined:
            _fill_with_nan(pre, t)
            _fill_with_nan(post, t)
            for i in range(n):
                _fill_with_nan(res[t], i)


@Kernel
def _gates_backward(
    grad_z: Array,
    grad_pre: Array,
    grad_post: Array,
    z: Array,
    post_at: int,
    res_at: int,
    post_scale: float,
) -> None:
    """Write the pre and post parts of `grad_z`, whose res part is already there."""
    for t in range(len(z)):
        for i in range(grad_pre.shape[1]):
            k = post_at + i
            grad_z[t, i] = grad_pre[t, i] * _sigmoid_slope(z[t, i])
            grad_z[t, k] = grad_post[t, i] * post_scale * _sigmoid_slope(z[t, k])
        if _has_invalid_logit(z, t) or _has_nan(grad_z, t, res_at):
            _fill_with_nan(grad_z, t)


@helper
def _sigmoid(z: float) -> float:
    """The sigmoid in float64, without overflow. +inf is an invalid logit, and gives NaN."""
    small = math.exp(-abs(np.float64(z)))
    return (1.0 if z >= 0 else small) / (1 + small) if z < math.inf else math.nan


@helper
def _sigmoid_slope(z: float) -> float:
    small = math.exp(-abs(np.float64(z)))
    return small / ((1 + small) * (1 + small)) if z < math.inf else math.nan


@helper
def _has_invalid_logit(z: Array, t: int) -> bool:
    invalid = False
    for k in range(z.shape[1]):
        invalid |= not z[t, k] < math.inf
    return invalid


@helper
def _has_nan(values: Array, row: int, start: int) -> bool:
    nan = False
    for k in range(start, values.shape[1]):
        nan |= math.isnan(values[row, k])
    return nan


@helper
def _fill_with_nan(values: Array, row: int) -> None:
    for k in range(values.shape[1]):
        values[row, k] = math.nan
