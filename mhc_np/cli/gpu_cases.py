"""The calls of ``mhc-np check-gpu``, which between them launch every CUDA kernel.

The GPU gets many copies of a few tokens, and the reference gets one. Every copy is judged.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import mhc_np
from mhc_np.arrays import FLOAT32, Array, DType

_STREAMS, _DISTINCT_TOKENS, _CONVENTION = 4, 32, "deepseek_v4"


class Draw:
    """Random arguments: the same ones for any number of `copies` of the tokens."""

    def __init__(self, tokens: int, copies: int, width: int, dtype: DType) -> None:
        self.tokens, self.copies, self.width, self.dtype = tokens, copies, width, dtype
        self.rng = np.random.default_rng(0)

    def each_token(self, *shape: int, dtype: DType = FLOAT32) -> Array:
        values = self.rng.standard_normal((self.tokens, *shape)).astype(dtype)
        return np.tile(values, (self.copies, *[1] * len(shape)))

    def x(self) -> Array:
        return self.each_token(_STREAMS, self.width, dtype=self.dtype)

    def y(self) -> Array:
        return self.each_token(self.width, dtype=self.dtype)

    def post(self) -> tuple[Array, ...]:
        return self.x(), self.y(), self.each_token(_STREAMS), self.each_token(_STREAMS, _STREAMS)

    def params(self, logits: int = 24, scales: int = 3) -> mhc_np.LayerParams:
        length = _STREAMS * self.width
        weight = self.rng.standard_normal((logits, length)) / math.sqrt(length)
        return mhc_np.LayerParams(weight, self.rng.standard_normal(logits), np.ones(scales))

    def like(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self.like, result))
        return self.each_token(*result.shape[1:], dtype=result.dtype)


Case = Callable[[Draw, str], Any]  # from the arguments and a backend to the results


def _both_passes(name: str, arguments: Callable[[Draw], tuple[Any, ...]], **options: Any) -> Case:
    def case(draw: Draw, backend: str) -> Any:
        args = arguments(draw)
        result = getattr(mhc_np, name)(*args, backend=backend, **options)
        backward = getattr(mhc_np, f"{name}_backward")
        return result, backward(draw.like(result), *args, backend=backend, **options)

    return case


def _constrain(residual: str, res_logits: int) -> Case:
    rules = mhc_np.Convention(residual=residual)
    return _both_passes("constrain", lambda d: (d.each_token(8 + res_logits),), convention=rules)


def _identity_vjp(u: Array) -> tuple[Array, Any]:
    return u, lambda grad_y: (grad_y, None)


def _layer(draw: Draw, backend: str, static: bool = False) -> Any:
    params = draw.params()
    params = mhc_np.LayerParams(None, params.bias, None) if static else params
    out, pullback = mhc_np.layer_vjp(
        draw.x(), params, _identity_vjp, convention=_CONVENTION, backend=backend
    )
    return out, pullback(draw.x())


def _stack(draw: Draw, backend: str) -> Any:
    layers, head = [draw.params(), draw.params()], mhc_np.HeadParams._make(draw.params(_STREAMS, 1))
    out, pullback = mhc_np.stack_vjp(
        draw.y(), layers, [_identity_vjp] * 2, head=head, convention=_CONVENTION, backend=backend
    )
    return out, pullback(draw.y())[0]


CASES: dict[str, Case] = {
    "aggregate": _both_passes("aggregate", lambda d: (d.x(), d.each_token(_STREAMS))),
    "layer_post": _both_passes("layer_post", Draw.post, convention=_CONVENTION),
    "sinkhorn": _both_passes("sinkhorn", lambda d: (4 * d.each_token(_STREAMS, _STREAMS),)),
    "constrain, unconstrained": _constrain("unconstrained", 16),
    "constrain, identity": _constrain("identity", 0),
    "constrain, permutations": _constrain("permutations", 24),
    "layer_pre": _both_passes("layer_pre", lambda d: (d.x(), d.params()), convention=_CONVENTION),
    "layer_post_pre": _both_passes("layer_post_pre", lambda d: (*d.post(), d.params())),
    "layer_vjp": _layer,
    "layer_vjp, static": lambda draw, backend: _layer(draw, backend, static=True),
    "stack_vjp, with a head": _stack,
    "mix_history": _both_passes("mix_history", lambda d: ([d.y(), d.y()], d.each_token(2))),
}


class Cases:
    def __init__(self, tokens: int, width: int, dtype: DType, backend: str = "cuda") -> None:
        self.distinct, self.width, self.dtype = math.gcd(tokens, _DISTINCT_TOKENS), width, dtype
        self.copies, self.backend = tokens // self.distinct, backend

    def check(self, name: str) -> str:
        got, want = (
            _leaves(CASES[name](Draw(self.distinct, copies, self.width, self.dtype), backend))
            for copies, backend in ((self.copies, self.backend), (1, "numpy"))
        )
        # A result that has no token axis is a sum over the tokens.
        got = [
            ours / self.copies if ours.shape == one.shape else ours.reshape(-1, *one.shape)
            for ours, one in zip(got, want, strict=True)
        ]
        return judge(got, want, tolerance_of(self.dtype))


def tolerance_of(dtype: DType) -> float:
    """Of an array's largest entry. In bfloat16, one rounding the other way is up to 2⁻⁷."""
    return 2**-6 if dtype.itemsize == 2 else 1e-4


def judge(got: Sequence[Array], want: Sequence[Array], tolerance: float) -> str:
    worst = 0.0
    for index, (ours, right) in enumerate(zip(got, want, strict=True)):
        right = right.astype(np.float32)
        error = float(np.abs(ours.astype(np.float32) - right).max() / np.abs(right).max())
        if not error <= tolerance:
            raise ArithmeticError(f"result {index} is off by {error:.1e} of its largest entry")
        worst = max(worst, error)
    return f"ok, to {worst:.0e}"


def _leaves(tree: Any) -> list[Array]:
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _leaves(branch)]
    return [] if tree is None else [tree]
