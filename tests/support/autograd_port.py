"""Honest ports for frameworks with autograd. `xp` is torch or jax.numpy. No mhc_np here."""

import sys
from itertools import permutations

import numpy as np


def clamped(z, limit):
    return z if limit is None else z.clip(-limit, limit)


class AutogradPort:
    """`style` 0 normalises first and multiplies matrices. 1 does neither, and works in logs."""

    def __init__(self, xp, rules, style):
        self.xp, self.rules, self.style = xp, rules, style
        self.is_torch = xp.__name__ == "torch"

    def cast(self, array, dtype):
        return array.to(dtype) if self.is_torch else array.astype(dtype)

    def wide(self, array):
        return array if array.dtype == self.xp.float64 else self.cast(array, self.xp.float32)

    def sigmoid(self, z):
        z = clamped(z, self.rules.gate_clamp)
        return z.sigmoid() if self.is_torch else sys.modules["jax"].nn.sigmoid(z)

    def sinkhorn(self, z):
        xp, rules, z = self.xp, self.rules, clamped(self.wide(z), self.rules.res_clamp)
        axes = (-1, -2) if rules.first == "row" else (-2, -1)

        def in_logs(z, axis):
            z = z - xp.amax(z, axis, keepdims=True)
            return z - xp.log(xp.exp(z).sum(axis, keepdims=True))

        def divide(p, axis):
            total = p.sum(axis, keepdims=True)
            return p / (total.clip(rules.eps) if rules.guard == "max" else total + rules.eps)

        if self.style and rules.guard == "none":
            return xp.exp(self.repeat(rules.iterations, in_logs, axes, z))
        top = xp.amax(z, axes if rules.start == "matrix_shift" else axes[0], keepdims=True)
        p = xp.exp(z if rules.start == "exp" else z - top)
        softmax = rules.start == "softmax"
        p = p / p.sum(axes[0], keepdims=True) + rules.eps if softmax else divide(p, axes[0])
        return self.repeat(rules.iterations - 1, divide, axes, divide(p, axes[1]))

    def repeat(self, count, step, axes, p):
        def iteration(_, p):
            return step(step(p, axes[0]), axes[1])

        if not self.is_torch:  # unrolled, each shape would take XLA ten seconds
            return sys.modules["jax"].lax.fori_loop(0, count, iteration, p)
        for k in range(count):
            p = iteration(k, p)
        return p

    def logits(self, x, weight, inside):
        xp, eps = self.xp, self.rules.norm_eps
        v = self.wide(x).reshape(len(x), weight.shape[1])
        if inside:
            r = xp.sqrt((v * v).mean(-1, keepdims=True) + eps)
        else:
            r = xp.linalg.vector_norm(v, dim=-1, keepdim=True) / v.shape[1] ** 0.5 + eps
        return (v @ weight.T) / r if self.style else (v / r) @ weight.T

    def split_sinkhorn(self, mixes, bias, scale):
        xp, n, mixes = self.xp, 4, self.wide(mixes)
        pre = self.sigmoid(mixes[:, :n] * scale[0] + bias[:n]) + self.rules.pre_eps
        post = self.rules.post_scale * self.sigmoid(
            mixes[:, n : 2 * n] * scale[1] + bias[n : 2 * n]
        )
        post = post + self.rules.post_eps
        if self.rules.residual == "identity":
            return pre, post, xp.eye(n) + xp.zeros((len(mixes), 1, 1))
        res = mixes[:, 2 * n :] * scale[2] + bias[2 * n :]
        if self.rules.residual == "permutations":
            e = xp.exp(res - xp.amax(res, -1, keepdims=True))
            matrices = xp.asarray(np.eye(n, dtype="f4")[list(permutations(range(n)))])
            return pre, post, xp.einsum("tk,kij->tij", e / e.sum(-1, keepdims=True), matrices)
        return pre, post, self.sinkhorn(res.reshape(len(mixes), n, n))

    def mix(self, weights, x):
        if self.style:
            return sum(weights[..., j, None] * x[:, None, j] for j in reversed(range(x.shape[1])))
        return weights @ self.wide(x)

    def aggregate(self, x, h_pre):
        return self.cast(self.mix(h_pre[:, None], x)[:, 0], x.dtype)

    def layer_pre(self, x, weight, bias, scale, previous_pre=None):
        mixes = self.logits(x, weight, self.rules.norm_eps_inside)
        pre, post, res = self.split_sinkhorn(mixes, bias, scale)
        return self.aggregate(x, pre if previous_pre is None else previous_pre), post, res

    def layer_post(self, x, y, h_post, h_res):
        mixed = self.mix(h_res.mT if self.rules.transpose else h_res, x)
        return self.cast(mixed + h_post[..., None] * self.wide(y)[:, None], x.dtype)

    def layer(self, x, y, *params):
        u, post, res = self.layer_pre(x, *params)
        return u, self.layer_post(x, y, post, res)

    def head(self, x, weight, bias, scale):
        z = self.logits(x, weight, True) * scale + bias
        return self.aggregate(x, self.sigmoid(z) + self.rules.pre_eps)
