"""Honest ports that nobody chose: seeded rewrites of one port that change only its rounding."""
# ruff: noqa: E501  (the tables read best with one rewrite to a line)

import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.mutants import INPUTS, SOURCE, build

MATMUL = "    return a @ b\n"
SIGMOID = "gate = 1 / (1 + np.exp(-z))"
MIXES = "mixes = matmul(v, w.T) / r"
NORM = "r = np.sqrt((v * v).mean(-1, keepdims=True) + NORM_EPS)"
# At most one rewrite of each piece of the source is made.
REWRITES = {
    MATMUL: [
        "    return np.einsum('...ik,...kj->...ij', a, b)\n",
        "    return a[..., ::-1].copy() @ b[..., ::-1, :].copy()\n",
        "    return (a.astype(float) @ b).astype(a.dtype)\n",
        "    return sum((a[..., k::3] @ b[..., k::3, :] for k in (1, 2)), a[..., ::3] @ b[..., ::3, :])\n",
        "    tiles = range(0, max(a.shape[-1], 1), 64)\n"
        "    return sum(a[..., k : k + 64] @ b[..., k : k + 64, :] for k in tiles)\n",
    ],
    SIGMOID: [
        "gate = np.exp(-np.logaddexp(0, -z))",
        "gate = np.where(z < 0, np.exp(z) / (1 + np.exp(z)), 1 / (1 + np.exp(-z)))",
        "gate = np.reciprocal(1 + np.exp2(z * -1.4426950408889634))",
    ],
    "slope = sigmoid(z) * sigmoid(-z)": ["slope = sigmoid(z) * (1 - sigmoid(z))"],
    "p = p / divisor": ["p = p * (1 / divisor)", "p = np.exp(np.log(p) - np.log(divisor))"],
    "divisor = p.sum(axis, keepdims=True) + EPS": [
        "divisor = np.flip(p, axis).sum(axis, keepdims=True) + EPS",
        "divisor = p.sum(axis, keepdims=True, initial=EPS)",
    ],
    "first = e / e.sum(-1, keepdims=True)": [
        "first = np.exp(z - (z.max(-1, keepdims=True) + np.log(e.sum(-1, keepdims=True))))"
    ],
    NORM: [
        "r = np.sqrt((v * v).cumsum(-1)[:, -1:] / v.shape[1] + NORM_EPS)",
        "r = np.sqrt(np.linalg.norm(v, axis=-1, keepdims=True) ** 2 * (1 / v.shape[1]) + NORM_EPS)",
        "r = 1 / ((load(x) ** 2).mean(2).mean(1)[:, None] + NORM_EPS) ** -0.5",
    ],
    MIXES: ["mixes = matmul(v / r, w.T)", "mixes = matmul(v, w.T) * (1 / r)"],
    "matmul(grad_mixes.T, v / r)": ["matmul((grad_mixes / r).T, v)"],
    "grad_bias = grad_z.sum(0)": ["grad_bias = grad_z.T.copy().sum(1)"],
}
# Each rounding that can be declared, with the ways in which a port may do it.
ROUNDINGS = {
    "weight": [{"w = load(weight)": "w = half(weight)"}],
    "parameters": [
        {"w = load(weight)": "w = half(weight)", "load(bias)": "half(bias)", "load(scale)": "half(scale)"}
    ],
    "normalised": [
        {MIXES: "mixes = matmul(half(v / r), w.T)", "grad_mixes.T, v / r": "grad_mixes.T, half(v / r)"},
    ],
    "logits": [
        {MIXES: "mixes = half(matmul(v, w.T) / r)"},
        {MIXES: "mixes = half(matmul(v, w.T)) / r"},
        {"z = scales * mixes + load(bias)": "z = half(half(scales * half(mixes)) + load(bias))"},
    ],
    "coefficients": [
        {"matmul(h_pre[": "matmul(half(h_pre)[", "matmul(h_res": "matmul(half(h_res)"},
        {"matmul(h_res": "matmul(half(h_res)", "= h_post[": "= half(h_post)[", "mixed + written": "half(mixed) + half(written)"},
    ],
    "tanh_sigmoid": [{SIGMOID: "gate = 0.5 * np.tanh(0.5 * z) + 0.5"}],
    "tf32": [{MIXES: "mixes = matmul(cut(v, 13), cut(w, 13).T) / r"}],
    "truncate": [{"array.astype(like.dtype)": "cut(array, 16 * (like.dtype.name == 'bfloat16')).astype(like.dtype)"}],
}  # fmt: skip
CONVENTIONS = {"deepseek_v4": {}, "glm5": {"1e-6, 1e-6, 1e-6": "1e-6, 1e-6, 1e-5"}}


class Variation(NamedTuple):
    op: str
    dtype: str
    convention: str
    rounding: list
    changes: dict

    def port(self):
        source = SOURCE
        for old, new in (self.changes | CONVENTIONS[self.convention]).items():
            assert old in SOURCE, old
            source = source.replace(old, new)
        narrow = np.dtype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)

        def half(array):
            return array.astype(narrow).astype(np.float32)

        def cut(array, bits):
            return (np.array(array, order="C").view(np.uint32) >> bits << bits).view(np.float32)

        return build(source, self.op, half=half, cut=cut)


def variation(seed):
    rng = random.Random(seed)
    op, dtype = rng.choice(list(INPUTS)), rng.choice(["float32", "bfloat16", "bfloat16", "float16"])
    rounding, changes = rng.sample(list(ROUNDINGS), rng.choice([0, 1, 1, 2])), {}
    for name in rounding:
        changes = rng.choice(ROUNDINGS[name]) | changes
    for old, forms in REWRITES.items():
        if rng.random() < 0.6 and not any(old in other or other in old for other in changes):
            changes[old] = rng.choice(forms)
    return Variation(op, dtype, rng.choice(list(CONVENTIONS)), rounding, changes)
