"""From the streams to the logits: z = scale · (weight @ v) / r + bias (Eq. 7, 14 to 16).

v is a token's n·C values, stream after stream, and r is their root mean square.
"""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.layout import parts_of
from mhc_np.reference import Step, float_range


def compute_logits(
    x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
) -> Array:
    return float_range.overflow_as_nan(project(x, weight, scale, convention)) + bias


def compute_logits_backward(
    grad: Array, x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
) -> tuple[Array, Array, Array, Array]:
    grad_x, grad_weight, grad_scale = project_backward(grad, x, weight, scale, convention)
    return grad_x, grad_weight, _sum_tokens(grad).astype(x.dtype), grad_scale


@float_range.tiny_tokens_in_float64
def project(x: Array, weight: Array, scale: Array, convention: Convention) -> Array:
    """The logits without their bias: scale · (weight @ v) / r."""
    v, parts = _flatten(x), parts_of(len(weight), x.shape[1])
    r, _ = norm(v, convention)
    return scale[parts] * ((v / r) @ weight.T)


@float_range.tiny_tokens_in_float64_backward
def project_backward(
    grad: Array, x: Array, weight: Array, scale: Array, convention: Convention
) -> tuple[Array, Array, Array]:
    v, parts = _flatten(x), parts_of(len(weight), x.shape[1])
    r, root = norm(v, convention)
    mixes = (v / r) @ weight.T
    grad_mixes = scale[parts] * grad

    # v acts through weight @ v and through r. The root has no derivative at 0, so take 0 there.
    dr_dv = v / np.where(root == 0, 1, root) / v.shape[1]
    grad_v = (grad_mixes @ weight - (grad_mixes * mixes).sum(1, keepdims=True) * dr_dv) / r
    grad_weight = grad_mixes.T @ (v / r)
    grad_scale = np.bincount(parts, _sum_tokens(grad * mixes))
    return grad_v.reshape(x.shape), grad_weight, grad_scale


def norm(v: Array, convention: Convention) -> tuple[Array, Array]:
    """Each token's norm r, and the square root in it, which is r less any eps added outside."""
    mean_square = float_range.mean_square(v)
    if convention.norm_eps_inside:
        r = root = np.sqrt(mean_square + convention.norm_eps)
    else:
        root = np.sqrt(mean_square)
        r = root + convention.norm_eps
    return float_range.underflowed_norm_as_nan(r, mean_square).astype(v.dtype), root.astype(v.dtype)


def _flatten(x: Array) -> Array:
    tokens, n, width = x.shape
    return x.reshape(tokens, n * width)


def _sum_tokens(values: Array) -> Array:
    return values.sum(0, dtype=np.float64)


LOGITS = Step(("x", "weight", "bias", "scale"), "logits", compute_logits, compute_logits_backward)
