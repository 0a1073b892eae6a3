"""The public functions for PyTorch and JAX, in each of the forms that one of them runs best.

A method has the name and the array arguments of the function that it stands for. Like mhc_np, it
computes in float32 whatever the type of the streams. Unlike it, it takes no care for masks, NaN or
extreme values.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

NORM_EPS = 1e-6
HALVINGS = 20  # of the interval that holds the simplex's threshold


def unrolled(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def total(terms):
    return reduce(operator.add, terms)


@dataclass
class Formulas:
    """The convention `plain`, or with `deepseek_v4` that one. `xp` is torch or jax.numpy."""

    xp: Any
    sigmoid: Callable
    softmax: Callable  # (array, axis)
    cast: Callable  # (array, dtype)
    detach: Callable
    descending: Callable  # sorts along the last axis
    sublayer: Callable  # the identity, with its argument written, as a real sublayer needs
    repeat: Callable = unrolled
    deepseek_v4: bool = False
    # The choices of form.
    normalising: str = "matrices"  # or "vectors", "lines" or "entries"
    threshold: str = "sorting"  # or "bisection"
    matmul: bool = True  # for weighted sums of a few streams, or else they are written out

    # Sinkhorn

    def sinkhorn(self, z, iterations=20):
        return getattr(self, f"_by_{self.normalising}")(self._wide(z), iterations)

    def project_doubly_stochastic(self, z):
        return self.sinkhorn(z, 10)

    def project_matrix_mixing(self, z):
        z = self._wide(z)
        e = self.xp.exp(z - self.detach(z).max())
        a, b = self._factors(e.sum(-1), 10)
        return e * (a * b.mT)[..., None]

    def _by_matrices(self, z, iterations):
        """As anyone would write it. It has the fewest operations, which suits few tokens."""

        def columns(p):
            return p / self._plus_eps(p.sum(-2)[..., None, :])

        def iteration(p):
            return columns(p / self._plus_eps(p.sum(-1)[..., None]))

        return self.repeat(iteration, columns(self._start(z, -1)), iterations - 1)

    def _by_vectors(self, z, iterations):
        """Only the factors of the rows and columns change, by products with the matrix."""
        k = self._start(z, -1)
        a, b = self._factors(k, iterations)
        return a * k * b.mT

    def _factors(self, k, iterations):
        def iteration(factors):
            a = self._updated(factors[0], k @ factors[1])
            return a, self._updated(factors[1], (a.mT @ k).mT)

        ones = self.xp.ones_like(k[..., :1])
        return self.repeat(iteration, (ones, ones), iterations)

    def _by_lines(self, z, iterations):
        """Like `_by_vectors`, with the tokens last."""
        k = self._start(self.xp.moveaxis(z, 0, -1), 1)
        rows, columns = list(k), list(self.xp.moveaxis(k, 1, 0))

        def update_b(a, b):
            return a, self._updated(b, total(map(operator.mul, rows, a)))

        def iteration(factors):
            a, b = factors
            return update_b(self._updated(a, total(map(operator.mul, columns, b))), b)

        ones = self.xp.ones_like(k[0])
        a, b = self.repeat(iteration, update_b(ones, ones), iterations - 1)
        return self.xp.moveaxis(a[:, None] * k * b, -1, 0)

    def _by_entries(self, z, iterations):
        """Like `_by_lines`, with an array of its own for every entry and every factor."""
        first, lines = self._start(self.xp.moveaxis(z, 0, -1), 1), range(z.shape[-1])
        k = [list(row) for row in first]

        def update_b(a, b):
            return a, [self._updated(b[j], total(k[i][j] * a[i] for i in lines)) for j in lines]

        def iteration(factors):
            a, b = factors
            a = [self._updated(a[i], total(k[i][j] * b[j] for j in lines)) for i in lines]
            return update_b(a, b)

        ones = [self.xp.ones_like(k[0][0])] * len(lines)
        a, b = map(self.xp.stack, self.repeat(iteration, update_b(ones, ones), iterations - 1))
        return self.xp.moveaxis(a[:, None] * first * b, -1, 0)

    def _start(self, z, axis):
        e = self.xp.exp(z - self.xp.amax(self.detach(z), axis, keepdims=True))
        return self._plus_eps(e / e.sum(axis, keepdims=True))

    def _updated(self, factor, dot):
        return factor / self._plus_eps(factor * dot) if self.deepseek_v4 else 1 / dot

    def _plus_eps(self, values):
        return values + 1e-6 if self.deepseek_v4 else values

    # The layer

    def compute_logits(self, x, params):
        (weight, bias, scale), n = params, x.shape[1]
        if weight is None:
            return bias[None]
        v = self._wide(x).reshape(len(x), -1)
        counts = n, n, len(bias) - 2 * n
        scales = [self.xp.broadcast_to(s, (k,)) for s, k in zip(scale, counts, strict=False)]
        return self.xp.concatenate(scales) * (v @ weight.T) / self._rms(v) + bias

    def constrain(self, z):
        n, z = round((z.shape[1] + 1) ** 0.5) - 1, self._wide(z)
        pre, post = self._plus_eps(self.sigmoid(z[:, :n])), 2 * self.sigmoid(z[:, n : 2 * n])
        return pre, post, self.sinkhorn(z[:, 2 * n :].reshape(-1, n, n))

    def aggregate(self, x, pre):
        return self.cast(self._mix(pre[:, None], self._wide(x))[:, 0], x.dtype)

    def layer_pre(self, x, params):
        wide = self._wide(x)
        h = self.constrain(self.compute_logits(wide, params))
        return self.cast(self.aggregate(wide, h[0]), x.dtype), h

    def layer_post(self, x, y, post, res):
        mixed = self._mix(res.mT if self.deepseek_v4 else res, self._wide(x))
        return self.cast(mixed + post[:, :, None] * self._wide(y)[:, None], x.dtype)

    def layer_post_pre(self, x, y, post, res, params):
        x = self.layer_post(x, y, post, res)
        return x, *self.layer_pre(x, params)

    def layer(self, x, params):
        """Around the identity, which a compiler may fuse away."""
        u, (_, post, res) = self.layer_pre(x, params)
        return self.layer_post(x, u, post, res)

    def expand(self, h, n=4):
        return self.xp.tile(h[:, None], (1, n, 1))

    def collapse(self, x, head):
        wide = self._wide(x)
        pre = self._plus_eps(self.sigmoid(self.compute_logits(wide, head)))
        return self.cast(self.aggregate(wide, pre), x.dtype)

    def stack(self, h, layers):
        n = layers[0][0].shape[1] // h.shape[1]
        x = self.xp.broadcast_to(h[:, None], (len(h), n, h.shape[1]))
        x, y, (_, post, res) = self._up_to_last_post(x, layers)
        return self.post_and_sum(x, y, post, res)

    def stack_streams(self, x, layers):
        x, y, (pre, post, res) = self._up_to_last_post(x, layers)
        return self.layer_post(x, y, post, res), pre

    def post_and_sum(self, *arguments):
        return self.layer_post(*arguments).sum(1)

    def _up_to_last_post(self, x, layers):
        u, h = self.layer_pre(x, layers[0])
        for params in layers[1:]:
            x, u, h = self.layer_post_pre(x, self.sublayer(u), *h[1:], params)
        return x, self.sublayer(u), h

    def adapt_weight(self, weight):
        return self._wide(weight).reshape(len(weight), -1, 4).mT.reshape(weight.shape)

    # The simplex

    def project_simplex(self, z, budget=1):
        """The search only finds the support, so that autograd need not go through it."""
        z = self._wide(z)
        fixed = budget if isinstance(budget, int) else self.detach(budget)
        support = z > getattr(self, f"_by_{self.threshold}")(self.detach(z), fixed)
        count = self.xp.clip(self._wide(support).sum(-1, keepdims=True), 1)
        return support * (z - ((support * z).sum(-1, keepdims=True) - budget) / count)

    def project_identity_preserving(self, z):
        z = self._wide(z)
        last = z[:, -1:]
        last = self.xp.where(last >= 1, 1.0, self.xp.clip(last, 0.1))
        return self.xp.concatenate([self.project_simplex(z[:, :-1], 1 - last), last], 1)

    def row_softmax(self, z):
        return self.softmax(self._wide(z), -1)

    def _by_sorting(self, z, budget):
        ranks = self.xp.arange(1, z.shape[-1] + 1)
        return self.xp.amax((self.descending(z).cumsum(-1) - budget) / ranks, -1, keepdims=True)

    def _by_bisection(self, z, budget):
        def halve(state):
            high, step = state
            spent = self.xp.clip(z - (high - step), 0).sum(-1, keepdims=True)
            return self.xp.where(spent <= budget, high - step, high), step / 2

        high = self.xp.amax(z, -1, keepdims=True)
        return self.repeat(halve, (high, self.xp.ones_like(high) * budget / 2), HALVINGS)[0]

    # Histories, and the relatives

    def mix_history(self, history, weights):
        return self.cast(self._mix_states(weights, self._wide(history)), history.dtype)

    def history_skip(self, x, history, logits):
        mixed = self._mix_states(self.project_simplex(logits), self._wide(history))
        return self.cast(self._wide(x) + mixed, x.dtype)

    def mix_history_matrix(self, history, weights):
        wide = self._wide(history)
        if self.matmul:
            return self.cast(self.xp.einsum("hti,oih->to", wide, weights), history.dtype)
        matrices = self.xp.swapaxes(weights, 0, 2)
        return self.cast(total(map(operator.matmul, wide, matrices)), history.dtype)

    def attend_history(self, history, query, norm_weight):
        wide, direction = self._wide(history), query * norm_weight
        scores = wide @ direction if self.matmul else (wide * direction).sum(-1)
        p = self.softmax(scores[..., None] / self._rms(wide), 0)
        return self.cast(total(map(operator.mul, p, wide)), history.dtype)

    def tanh_pre(self, x, params):
        (weight, bias, scale), wide = params, self._wide(x)
        t = self.xp.tanh(wide @ weight.T / self._rms(wide)).mT
        pre, post, res = (
            scale[k] * t[:, i] + bias[i] for k, i in enumerate((0, 1, slice(2, None)))
        )
        return self.cast(self.aggregate(wide, pre), x.dtype), (pre, post, res)

    def gated_pre(self, x, params):
        (norm_weight, down, up, inject), wide, n = params, self._wide(x), x.shape[1]
        v = (wide / self._rms(wide)).reshape(len(x), -1) * (1 + norm_weight)
        low = v @ down.T / n
        gated = (self.sigmoid((low * self.sigmoid(low)) @ up.T) * v).reshape(x.shape)
        return self.cast(gated.mean(1), x.dtype), 2 * self.sigmoid(v @ inject.T / n)

    def _mix_states(self, weights, states):
        if self.matmul:
            return (weights @ states.reshape(len(states), -1)).reshape(states.shape[1:])
        return total(map(operator.mul, weights, states))

    def _mix(self, weights, x):
        if self.matmul:
            return weights @ x
        return total(weights[:, :, j, None] * x[:, None, j] for j in range(x.shape[1]))

    def _rms(self, values):
        return self.xp.sqrt((values * values).mean(-1, keepdims=True) + NORM_EPS)

    def _wide(self, values):
        return self.cast(values, self.xp.promote_types(values.dtype, self.xp.float32))


def for_torch(**options):
    import torch

    return Formulas(
        torch,
        torch.sigmoid,
        torch.softmax,
        cast=lambda tensor, dtype: tensor.to(dtype),
        detach=torch.detach,
        descending=lambda z: z.sort(descending=True).values,
        sublayer=lambda u: u,
        **options,
    )


def for_jax(*, loop=True, **options):
    """With `loop`, the iterations are a loop in the compiled code, and are not unrolled."""
    import jax

    def scanned(step, state, count):
        body = jax.checkpoint(lambda state, _: (step(state), None), prevent_cse=False)
        return jax.lax.scan(body, state, length=count)[0]

    return Formulas(
        jax.numpy,
        jax.nn.sigmoid,
        jax.nn.softmax,
        cast=jax.numpy.astype,
        detach=jax.lax.stop_gradient,
        descending=lambda z: jax.lax.top_k(z, z.shape[-1])[0],  # quicker than its sort on a CPU
        sublayer=jax.lax.optimization_barrier,
        repeat=scanned if loop else unrolled,
        **options,
    )
