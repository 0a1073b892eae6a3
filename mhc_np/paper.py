"""mHC in one file that needs only NumPy. Copy it, read it, change it.

Equation numbers are those of "mHC: Manifold-Constrained Hyper-Connections" (arXiv 2512.24880).
A token's state is n streams of width C, so x is (tokens, n, C). A layer has the parameters
weight (m, n·C), bias (m,) and scale (3,), with m = n + n + n² logits. Each backward pass stands
under its forward pass, takes the gradient of the result, and returns those of the arguments.

Left out, and in the package mhc_np: the other conventions and residual constraints, static layers,
stacks, checks of the arguments, 16-bit types, masks, and care for extreme values. Use float64, and
keep the logits of one matrix within a few hundred of each other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Params = tuple[Array, Array, Array]  # weight, bias, scale
ROW, COLUMN = -1, -2  # the axis that a row's sum, or a column's, runs along


class Convention(NamedTuple):
    """The choices on which implementations differ."""

    axes: tuple[int, int] = (ROW, COLUMN)  # in the order in which Sinkhorn normalises them
    iterations: int = 20
    eps: float = 0.0  # added to each entry after Sinkhorn's first step, and to each later sum
    pre_eps: float = 0.0  # added to h_pre
    norm_eps: float = 1e-6  # added to the mean square
    transpose: bool = False  # whether the streams are mixed by the transpose of h_res


PLAIN = Convention()
PAPER = Convention(axes=(COLUMN, ROW), norm_eps=1e-20)
DEEPSEEK_V4 = Convention(eps=1e-6, pre_eps=1e-6, transpose=True)


def sinkhorn(z: Array, c: Convention = PLAIN) -> Array:
    """Eq. 9: from exp(z), make the rows and the columns sum to 1 in turn."""
    p = softmax(z, c.axes[0]) + c.eps
    for axis in (c.axes * c.iterations)[1:]:
        p = p / (p.sum(axis, keepdims=True) + c.eps)
    return p


def sinkhorn_backward(grad: Array, z: Array, c: Convention = PLAIN) -> Array:
    first = softmax(z, c.axes[0])
    p, steps = first + c.eps, []
    for axis in (c.axes * c.iterations)[1:]:
        divisor = p.sum(axis, keepdims=True) + c.eps
        p = p / divisor
        steps.append((axis, divisor, p))
    for axis, divisor, p in reversed(steps):
        grad = (grad - (grad * p).sum(axis, keepdims=True)) / divisor
    return first * (grad - (grad * first).sum(c.axes[0], keepdims=True))


def logits(x: Array, params: Params, c: Convention = PLAIN) -> Array:
    """Eq. 7 and 14 to 16: z = scale · (weight @ v) / r + bias, where v is all of a token."""
    weight, bias, scale = params
    v = x.reshape(len(x), -1)
    r = np.sqrt((v * v).mean(1, keepdims=True) + c.norm_eps)
    return scale[parts(x, bias)] * (v @ weight.T) / r + bias


def logits_backward(
    grad: Array, x: Array, params: Params, c: Convention = PLAIN
) -> tuple[Array, Params]:
    weight, bias, scale = params
    v = x.reshape(len(x), -1)
    r = np.sqrt((v * v).mean(1, keepdims=True) + c.norm_eps)
    mixes = (v @ weight.T) / r
    grad_mixes = scale[parts(x, bias)] * grad
    grad_r = -(grad_mixes * mixes).sum(1, keepdims=True) / r
    grad_v = grad_mixes @ weight / r + grad_r * v / (r * v.shape[1])
    grad_scale = np.bincount(parts(x, bias), (grad * mixes).sum(0))
    return grad_v.reshape(x.shape), (grad_mixes.T @ (v / r), grad.sum(0), grad_scale)


def constrain(z: Array, n: int, c: Convention = PLAIN) -> tuple[Array, Array, Array]:
    """Eq. 8: how much to read of each stream, how much to write to each, and how to mix them."""
    h_pre = sigmoid(z[:, :n]) + c.pre_eps
    h_post = 2 * sigmoid(z[:, n : 2 * n])
    h_res = sinkhorn(z[:, 2 * n :].reshape(-1, n, n), c)
    return h_pre, h_post, h_res


def constrain_backward(
    grads: tuple[Array, Array, Array], z: Array, n: int, c: Convention = PLAIN
) -> Array:
    grad_pre = grads[0] * sigmoid_slope(z[:, :n])
    grad_post = grads[1] * 2 * sigmoid_slope(z[:, n : 2 * n])
    grad_res = sinkhorn_backward(grads[2], z[:, 2 * n :].reshape(-1, n, n), c)
    return np.concatenate([grad_pre, grad_post, grad_res.reshape(-1, n * n)], axis=1)


def layer(x: Array, params: Params, f: Callable[[Array], Array], c: Convention = PLAIN) -> Array:
    """Eq. 3: x_next = h_res @ x + h_post · f(h_pre @ x), around the sublayer f."""
    h_pre, h_post, h_res = constrain(logits(x, params, c), x.shape[1], c)
    u = np.einsum("tj,tjc->tc", h_pre, x)
    return (h_res.mT if c.transpose else h_res) @ x + h_post[:, :, None] * f(u)[:, None, :]


def layer_backward(
    grad: Array,
    x: Array,
    params: Params,
    f: Callable[[Array], Array],
    f_backward: Callable[[Array, Array], Array],
    c: Convention = PLAIN,
) -> tuple[Array, Params]:
    """The backward pass of `layer`. ``f_backward(grad_y, u)`` must give the gradient of u."""
    z, n = logits(x, params, c), x.shape[1]
    h_pre, h_post, h_res = constrain(z, n, c)
    u = np.einsum("tj,tjc->tc", h_pre, x)
    grad_u = f_backward(np.einsum("ti,tic->tc", h_post, grad), u)

    grad_pre = np.einsum("tc,tjc->tj", grad_u, x)
    grad_post = np.einsum("tic,tc->ti", grad, f(u))
    grad_res = x @ grad.mT if c.transpose else grad @ x.mT
    grad_z = constrain_backward((grad_pre, grad_post, grad_res), z, n, c)

    # x acts three times: through the logits, through the mixing, and through u.
    grad_x, grad_params = logits_backward(grad_z, x, params, c)
    grad_x += (h_res if c.transpose else h_res.mT) @ grad
    grad_x += h_pre[:, :, None] * grad_u[:, None, :]
    return grad_x, grad_params


def head(x: Array, params: Params, c: Convention = DEEPSEEK_V4) -> Array:
    """DeepSeek-V4's way from n streams to one: a layer's u alone, so m = n and scale is (1,)."""
    h_pre = sigmoid(logits(x, params, c)) + c.pre_eps
    return np.einsum("tj,tjc->tc", h_pre, x)


def head_backward(
    grad: Array, x: Array, params: Params, c: Convention = DEEPSEEK_V4
) -> tuple[Array, Params]:
    z = logits(x, params, c)
    grad_z = np.einsum("tc,tjc->tj", grad, x) * sigmoid_slope(z)
    grad_x, grad_params = logits_backward(grad_z, x, params, c)
    return grad_x + (sigmoid(z) + c.pre_eps)[:, :, None] * grad[:, None, :], grad_params


def parts(x: Array, bias: Array) -> Array:
    """Which scale each logit takes: 0 for pre, 1 for post, 2 for res."""
    return np.minimum(np.arange(len(bias)) // x.shape[1], 2)


def softmax(z: Array, axis: int) -> Array:
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))


def sigmoid_slope(z: Array) -> Array:
    return sigmoid(z) * sigmoid(-z)
