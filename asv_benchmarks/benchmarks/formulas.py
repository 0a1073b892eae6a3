"""The convention `plain` as anyone would write it. `xp` is numpy, torch or jax.numpy."""


def sinkhorn(xp, z, iterations=20):
    p = xp.exp(z - xp.amax(z, -1)[..., None])
    for _ in range(iterations):
        p = p / p.sum(-1)[..., None]
        p = p / p.sum(-2)[..., None, :]
    return p


def layer(xp, sigmoid, matmul, x, weight, bias, scale):
    """Around the identity. With `matmul` the streams are mixed by one, and otherwise by a sum."""
    tokens, n, _ = x.shape
    v = x.reshape(tokens, -1)
    mixes = (v @ weight.T) / xp.sqrt((v * v).mean(-1) + 1e-6)[:, None]
    pre = sigmoid(scale[0] * mixes[:, :n] + bias[:n])
    post = 2 * sigmoid(scale[1] * mixes[:, n : 2 * n] + bias[n : 2 * n])
    res = sinkhorn(xp, (scale[2] * mixes[:, 2 * n :] + bias[2 * n :]).reshape(tokens, n, n))
    if matmul:
        return res @ x + post[:, :, None] * (pre[:, None] @ x)
    u = sum(pre[:, j, None] * x[:, j] for j in range(n))
    return sum(res[:, :, j, None] * x[:, None, j] for j in range(n)) + post[:, :, None] * u[:, None]
