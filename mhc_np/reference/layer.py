"""The mHC layer, each step with its backward pass. Equation numbers are those of the paper.

x is (tokens, n, C); every other array has the same token axis, except the parameters.
"""

import numpy as np

from mhc_np.arrays import FAINT, Array
from mhc_np.conventions import Convention
from mhc_np.params import Mappings
from mhc_np.reference.sinkhorn import sinkhorn, sinkhorn_backward


def compute_logits(
    x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
) -> Array:
    """z = scale · (weight @ v) / r + bias (Eq. 7, 14 to 16)."""
    v, r, _ = _flatten_and_norm(x, scale, convention)
    dynamic = (scale[_parts(x, weight)] * ((v / r) @ weight.T)).astype(x.dtype, copy=False)
    return np.where(np.isinf(dynamic), np.nan, dynamic) + bias  # an overflow is not a mask


def compute_logits_backward(
    grad: Array, x: Array, weight: Array, scale: Array, convention: Convention
) -> tuple[Array, Array, Array, Array]:
    v, r, root = _flatten_and_norm(x, scale, convention)
    mixes, parts = (v / r) @ weight.T, _parts(x, weight)
    grad_mixes = scale[parts].astype(v.dtype) * grad

    # v acts through weight @ v and through r. A bare root has no derivative at 0: take 0.
    dr_dv = v / np.where(root == 0, 1, root) / v.shape[1]
    grad_v = (grad_mixes @ weight - (grad_mixes * mixes).sum(1, keepdims=True) * dr_dv) / r
    grad_weight = grad_mixes.T @ (v / r)
    grad_scale = np.bincount(parts, _sum_tokens(grad * mixes))
    grads = grad_v.reshape(x.shape), grad_weight, _sum_tokens(grad), grad_scale
    grad_x, grad_weight, grad_bias, grad_scale = (g.astype(x.dtype, copy=False) for g in grads)
    return grad_x, grad_weight, grad_bias, grad_scale


def constrain(z: Array, n: int, convention: Convention) -> Mappings:
    """Gates by sigmoid, and the mixing matrix by Sinkhorn (Eq. 8)."""
    z_pre, z_post, z_res = _split(z, n)
    h_pre = pre_gate(z_pre, convention)
    h_post = convention.post_scale * sigmoid(z_post)
    if convention.residual == "sinkhorn":
        h_res = sinkhorn(z_res, convention)
    else:
        h_res = np.where(z_res == -np.inf, 0, z_res)

    undefined = _undefined_tokens(z, h_res)
    h_pre[undefined] = h_post[undefined] = h_res[undefined] = np.nan
    return Mappings(h_pre, h_post, h_res)


def constrain_backward(grad: Mappings, z: Array, n: int, convention: Convention) -> Array:
    z_pre, z_post, z_res = _split(z, n)
    grad_pre = grad.pre * sigmoid_slope(z_pre)
    grad_post = grad.post * convention.post_scale * sigmoid_slope(z_post)
    if convention.residual == "sinkhorn":
        grad_res = sinkhorn_backward(grad.res, z_res, convention)
    else:
        grad_res = np.where(z_res == -np.inf, 0, grad.res)

    grad_z = np.concatenate([grad_pre, grad_post, grad_res.reshape(len(z), n * n)], axis=1)
    grad_z[_undefined_tokens(z, grad_res)] = np.nan
    return grad_z


def aggregate(x: Array, h_pre: Array) -> Array:
    """u = Σ_j h_pre[j] · x[j], the sublayer's input."""
    return _weighted_sum(h_pre, x)


def aggregate_backward(grad: Array, x: Array, h_pre: Array) -> tuple[Array, Array]:
    return _outer(h_pre, grad), _dot_streams(x, grad)


def layer_post(x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention) -> Array:
    """x_next[i] = Σ_j h_res[i, j] · x[j] + h_post[i] · y (Eq. 3)."""
    applied = h_res.mT if convention.transpose else h_res
    return applied @ x + _outer(h_post, y)


def layer_post_backward(
    grad: Array, x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention
) -> tuple[Array, Array, Array, Array]:
    applied = h_res.mT if convention.transpose else h_res
    grad_h_res = x @ grad.mT if convention.transpose else grad @ x.mT
    return applied.mT @ grad, _weighted_sum(h_post, grad), _dot_streams(grad, y), grad_h_res


def pre_gate(z: Array, convention: Convention) -> Array:
    return np.where(z == np.inf, np.nan, sigmoid(z) + convention.pre_eps)


def pre_gate_backward(grad: Array, z: Array) -> Array:
    return np.where(z == np.inf, np.nan, grad * sigmoid_slope(z))


def sigmoid(z: Array) -> Array:
    small = np.exp(-np.abs(z))  # never overflows
    return np.where(z >= 0, 1, small) / (1 + small)


def sigmoid_slope(z: Array) -> Array:
    return sigmoid(z) * sigmoid(-z)  # s·(1 − s) would round to 0 for large z


def _flatten_and_norm(x: Array, scale: Array, convention: Convention) -> tuple[Array, Array, Array]:
    """v, r and the square root within r: in float64, if float32 might lose a faint product."""
    v = x.reshape(len(x), x.shape[1] * x.shape[2])
    mean_square = np.square(v, dtype=np.float64).mean(1, keepdims=True)
    mean_square[np.isinf(mean_square)] = np.nan  # v / inf would pass for a token of zeros
    if convention.norm_eps_inside:
        r = root = np.sqrt(mean_square + convention.norm_eps)
    else:
        root = np.sqrt(mean_square)
        r = root + convention.norm_eps
    r[(r < 1e-154) & (mean_square > 0)] = np.nan  # the squares have lost their digits

    sizes = np.append(np.sqrt(mean_square), np.abs(scale))
    if ((sizes > 0) & (sizes < FAINT)).any():
        return v.astype(np.float64), r, root
    return v, r.astype(v.dtype), root.astype(v.dtype)


def _parts(x: Array, weight: Array) -> Array:
    """Which scale each logit takes: that of pre, post or res. A head has only the first."""
    return np.minimum(np.arange(len(weight)) // x.shape[1], 2)


def _split(z: Array, n: int) -> tuple[Array, Array, Array]:
    return z[:, :n], z[:, n : 2 * n], z[:, 2 * n :].reshape(len(z), n, n)


def _undefined_tokens(z: Array, matrices: Array) -> Array:
    return (np.isnan(z) | (z == np.inf)).any(1) | np.isnan(matrices).any((1, 2))


def _weighted_sum(weights: Array, streams: Array) -> Array:
    return (weights[:, None, :] @ streams)[:, 0]


def _dot_streams(streams: Array, vector: Array) -> Array:
    return (streams @ vector[:, :, None])[:, :, 0]


def _outer(weights: Array, vector: Array) -> Array:
    return weights[:, :, None] * vector[:, None, :]


def _sum_tokens(values: Array) -> Array:
    return values.sum(0, dtype=np.float64)
