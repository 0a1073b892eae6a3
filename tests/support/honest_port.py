"""A plain port of deepseek_v4, forward and backward, whose source is mutated and rewritten.

It computes in float32, or in float64 if it is given that. It must not import mhc_np.
"""

import numpy as np

EPS, PRE_EPS, NORM_EPS = 1e-6, 1e-6, 1e-6


def load(array):
    return array.astype(np.float64 if array.itemsize == 8 else np.float32)


def store(array, like):
    return array.astype(like.dtype)


def matmul(a, b):
    return a @ b


def sigmoid(z):
    gate = 1 / (1 + np.exp(-z))
    return gate


def sigmoid_slope(z):
    slope = sigmoid(z) * sigmoid(-z)
    return slope


def sinkhorn_steps(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    first = e / e.sum(-1, keepdims=True)
    p = first + EPS
    steps = []
    for step in range(1, 40):
        axis = -2 if step % 2 else -1
        divisor = p.sum(axis, keepdims=True) + EPS
        p = p / divisor
        steps.append((axis, divisor, p))
    return first, steps, p


def sinkhorn(logits):
    h_res = sinkhorn_steps(load(logits))[2]
    return h_res


def sinkhorn_backward(grad, logits):
    first, steps, _ = sinkhorn_steps(load(logits))
    for axis, divisor, p in reversed(steps):
        grad = (grad - (grad * p).sum(axis, keepdims=True)) / divisor
    grad_z = first * (grad - (grad * first).sum(-1, keepdims=True))
    return grad_z


def project(x, weight, bias, scale):
    tokens, n, width = x.shape
    v = load(x).reshape(tokens, n * width)
    w = load(weight)
    r = np.sqrt((v * v).mean(-1, keepdims=True) + NORM_EPS)
    mixes = matmul(v, w.T) / r
    parts = np.minimum(np.arange(len(bias)) // n, 2)
    scales = load(scale)[parts]
    z = scales * mixes + load(bias)
    return v, w, r, mixes, parts, scales, z


def project_backward(grad_z, x, weight, bias, scale):
    v, w, r, mixes, parts, scales, _ = project(x, weight, bias, scale)
    grad_mixes = scales * grad_z
    along = (grad_mixes * mixes).sum(-1, keepdims=True)
    grad_v = (matmul(grad_mixes, w) - along * (v / r) / v.shape[1]) / r
    grad_weight = matmul(grad_mixes.T, v / r)
    grad_bias = grad_z.sum(0)
    by_logit = (grad_z * mixes).sum(0)
    grad_scale = np.bincount(parts, by_logit).astype(v.dtype)
    return grad_v.reshape(x.shape), grad_weight, grad_bias, grad_scale


def constrain(z, n):
    h_pre = sigmoid(z[:, :n]) + PRE_EPS
    h_post = 2 * sigmoid(z[:, n : 2 * n])
    h_res = sinkhorn(z[:, 2 * n :].reshape(len(z), n, n))
    return h_pre, h_post, h_res


def aggregate(x, h_pre):
    u = matmul(h_pre[:, None, :], load(x))[:, 0]
    return store(u, x)


def aggregate_terms(grad, x, h_pre):
    grad_x = h_pre[:, :, None] * load(grad)[:, None, :]
    grad_pre = matmul(load(x), load(grad)[:, :, None])[:, :, 0]
    return grad_x, grad_pre


def aggregate_backward(grad, x, h_pre):
    grad_x, grad_pre = aggregate_terms(grad, x, h_pre)
    return store(grad_x, x), grad_pre


def layer_post(x, y, h_post, h_res):
    mixed = matmul(h_res.mT, load(x))
    written = h_post[:, :, None] * load(y)[:, None, :]
    x_next = mixed + written
    return store(x_next, x)


def layer_post_backward(grad, x, y, h_post, h_res):
    g = load(grad)
    grad_x = matmul(h_res, g)
    grad_y = matmul(h_post[:, None, :], g)[:, 0]
    grad_post = matmul(g, load(y)[:, :, None])[:, :, 0]
    grad_res = matmul(load(x), g.mT)
    return store(grad_x, x), store(grad_y, y), grad_post, grad_res


def layer_pre(x, weight, bias, scale):
    h_pre, h_post, h_res = constrain(project(x, weight, bias, scale)[6], x.shape[1])
    return aggregate(x, h_pre), h_post, h_res


def layer_pre_backward(grad_u, grad_post, grad_res, x, weight, bias, scale):
    tokens, n, _ = x.shape
    z = project(x, weight, bias, scale)[6]
    direct, grad_pre = aggregate_terms(grad_u, x, constrain(z, n)[0])
    by_pre = grad_pre * sigmoid_slope(z[:, :n])
    by_post = 2 * grad_post * sigmoid_slope(z[:, n : 2 * n])
    by_res = sinkhorn_backward(grad_res, z[:, 2 * n :].reshape(tokens, n, n))
    grad_z = np.concatenate([by_pre, by_post, by_res.reshape(tokens, n * n)], 1)
    through_logits, *grad_params = project_backward(grad_z, x, weight, bias, scale)
    grad_x = direct + through_logits
    return store(grad_x, x), *grad_params


def layer(x, y, weight, bias, scale):
    u, h_post, h_res = layer_pre(x, weight, bias, scale)
    return u, layer_post(x, y, h_post, h_res)


def head(x, weight, bias, scale):
    h_pre = sigmoid(project(x, weight, bias, scale)[6]) + PRE_EPS
    return aggregate(x, h_pre)


def head_backward(grad, x, weight, bias, scale):
    z = project(x, weight, bias, scale)[6]
    direct, grad_pre = aggregate_terms(grad, x, sigmoid(z) + PRE_EPS)
    grad_z = grad_pre * sigmoid_slope(z)
    through_logits, *grad_params = project_backward(grad_z, x, weight, bias, scale)
    grad_x = direct + through_logits
    return store(grad_x, x), *grad_params
