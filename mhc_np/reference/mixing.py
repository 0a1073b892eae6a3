"""Reading the streams into the sublayer's input, and writing its output back (Eq. 3)."""

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.reference import Step


def aggregate(x: Array, h_pre: Array) -> Array:
    """u = Σ_j h_pre[j] · x[j]"""
    return _weighted_sum(h_pre, x)


def aggregate_backward(grad: Array, x: Array, h_pre: Array) -> tuple[Array, Array]:
    return _outer(h_pre, grad), _dot_streams(x, grad)


def layer_post(x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention) -> Array:
    """x_next[i] = Σ_j h_res[i, j] · x[j] + h_post[i] · y"""
    applied = h_res.mT if convention.transpose else h_res
    return applied @ x + _outer(h_post, y)


def layer_post_backward(
    grad: Array, x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention
) -> tuple[Array, Array, Array, Array]:
    applied = h_res.mT if convention.transpose else h_res
    grad_h_res = x @ grad.mT if convention.transpose else grad @ x.mT
    return applied.mT @ grad, _weighted_sum(h_post, grad), _dot_streams(grad, y), grad_h_res


def _weighted_sum(weights: Array, streams: Array) -> Array:
    return (weights[:, None, :] @ streams)[:, 0]


def _dot_streams(streams: Array, vector: Array) -> Array:
    return (streams @ vector[:, :, None])[:, :, 0]


def _outer(weights: Array, vector: Array) -> Array:
    return weights[:, :, None] * vector[:, None, :]


AGGREGATE = Step(("x", "h_pre"), "u", aggregate, aggregate_backward)
LAYER_POST = Step(("x", "y", "h_post", "h_res"), "x_next", layer_post, layer_post_backward)
