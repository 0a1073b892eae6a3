"""mHC for NumPy, PyTorch and JAX, in each of the forms that one of them runs best."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

ITERATIONS = 20


def unrolled(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def total(terms):
    return reduce(operator.add, terms)


@dataclass(frozen=True)
class Formulas:
    """The convention `plain`, or with `deepseek_v4` that one. `xp` is numpy, torch or jax.numpy."""

    xp: Any
    sigmoid: Callable
    cast: Callable  # (array, dtype)
    repeat: Callable = unrolled
    sinkhorn_form: str = "matrices"  # the name of a method
    matmul: bool = True  # mixes the streams, and not a sum that is written out
    deepseek_v4: bool = False

    @property
    def eps(self):
        return 1e-6 if self.deepseek_v4 else 0

    def sinkhorn(self, z):
        return getattr(self, self.sinkhorn_form)(z)

    def matrices(self, z):
        """As anyone would write it. It has the fewest operations, which suits few tokens."""

        def columns(p):
            return p / self._plus_eps(p.sum(-2)[..., None, :])

        def iteration(p):
            return columns(p / self._plus_eps(p.sum(-1)[..., None]))

        return self.repeat(iteration, columns(self._softmax(z, -1)), ITERATIONS - 1)

    def lines(self, z):
        """The tokens go last, and only the factors a and b of the rows and columns change."""
        k, lines = self._softmax(self.xp.moveaxis(z, 0, -1), 1), range(z.shape[-1])

        def columns(a, b):
            return a, self._updated(b, total(k[i] * a[i] for i in lines))

        def iteration(factors):
            a, b = factors
            return columns(self._updated(a, total(k[:, j] * b[j] for j in lines)), b)

        ones = self.xp.ones_like(k[0])
        a, b = self.repeat(iteration, columns(ones, ones), ITERATIONS - 1)
        return self.xp.moveaxis(a[:, None] * k * b, -1, 0)

    def entries(self, z):
        """Like `lines`, with an array of its own for every entry and every factor."""
        first, lines = self._softmax(self.xp.moveaxis(z, 0, -1), 1), range(z.shape[-1])
        k = [[first[i, j] for j in lines] for i in lines]

        def columns(a, b):
            return a, [self._updated(b[j], total(k[i][j] * a[i] for i in lines)) for j in lines]

        def iteration(factors):
            a, b = factors
            a = [self._updated(a[i], total(k[i][j] * b[j] for j in lines)) for i in lines]
            return columns(a, b)

        ones = [self.xp.ones_like(k[0][0])] * len(lines)
        a, b = map(self.xp.stack, self.repeat(iteration, columns(ones, ones), ITERATIONS - 1))
        return self.xp.moveaxis(a[:, None] * first * b, -1, 0)

    def pre(self, x, weight, bias, scale):
        """u, h_post and the logits of h_res."""
        (tokens, n, _), wide = x.shape, self.cast(x, weight.dtype)
        v = wide.reshape(tokens, -1)
        mixes = (v @ weight.T) / self.xp.sqrt((v * v).mean(-1) + 1e-6)[:, None]
        pre = self._plus_eps(self.sigmoid(scale[0] * mixes[:, :n] + bias[:n]))
        post = 2 * self.sigmoid(scale[1] * mixes[:, n : 2 * n] + bias[n : 2 * n])
        z_res = (scale[2] * mixes[:, 2 * n :] + bias[2 * n :]).reshape(tokens, n, n)
        return self.cast(self._mix(pre[:, None], wide)[:, 0], x.dtype), post, z_res

    def post(self, x, y, post, res):
        applied = res.mT if self.deepseek_v4 else res
        mixed = self._mix(applied, self.cast(x, res.dtype))
        return self.cast(mixed + post[:, :, None] * self.cast(y, res.dtype)[:, None], x.dtype)

    def layer(self, x, *params):
        """Around the identity, which a compiler may fuse away."""
        u, post, z_res = self.pre(x, *params)
        return self.post(x, u, post, self.sinkhorn(z_res))

    def _mix(self, weights, x):
        if self.matmul:
            return weights @ x
        return total(weights[:, :, j, None] * x[:, None, j] for j in range(x.shape[1]))

    def _softmax(self, z, axis):
        e = self.xp.exp(z - self.xp.amax(z, axis, keepdims=True))
        return self._plus_eps(e / e.sum(axis, keepdims=True))

    def _updated(self, factor, dot):
        return factor / (factor * dot + self.eps) if self.eps else 1 / dot

    def _plus_eps(self, values):
        return values + self.eps if self.eps else values


def for_numpy(**options):
    import numpy as np

    def cast(array, dtype):
        return array.astype(dtype, copy=False)

    return Formulas(np, lambda z: 1 / (1 + np.exp(-z)), cast, **options)


def for_torch(**options):
    import torch

    return Formulas(torch, torch.sigmoid, lambda tensor, dtype: tensor.to(dtype), **options)


def for_jax(*, loop, **options):
    """With `loop`, the iterations are a loop in the compiled code, and are not unrolled."""
    import jax

    def scanned(step, state, count):
        body = jax.checkpoint(lambda state, _: (step(state), None), prevent_cse=False)
        return jax.lax.scan(body, state, length=count)[0]

    repeat = scanned if loop else unrolled
    return Formulas(jax.numpy, jax.nn.sigmoid, jax.numpy.astype, repeat, **options)
