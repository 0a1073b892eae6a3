"""The package's own CPU kernels, as ports of the verifier's ops."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mhc_np
from mhc_np import relatives
from mhc_np.arrays import Array, widen
from mhc_np.bench.adapter import Adapter
from mhc_np.bench.devices import Function, flatten
from mhc_np.ops.inputs import infer_layout

BACKEND = "numba"
_PUBLIC_NAMES = {"post_pre": "layer_post_pre", "head": "collapse"}
# How many inputs the public function takes as one tuple of parameters.
_GROUPED = {"layer_pre": 3, "post_pre": 3, "head": 3, "tanh_pre": 3, "gated_pre": 4}
_SHARED_KEYWORDS = "convention", "dtype", "options", "parameter_dtype", "seed"


def own_adapters(like: Adapter) -> list[Adapter]:
    """The ports whose calls, one after another, do the work of `like`. Empty if no kernel does."""
    op, keywords = like.op, {name: like.how[name] for name in _SHARED_KEYWORDS}
    if not (pair := _forward_and_backward(like)):
        return []
    forward, backward = op.base, f"{op.base}_backward"
    names = [op.name]
    if like.how["backward"]:  # `layer_vjp` runs the forward pass itself
        names = [backward] if op.base == "layer" else [forward, backward]
    return [Adapter(name, pair[name == backward], keywords) for name in names]


def _forward_and_backward(like: Adapter) -> tuple[Function, Function] | None:
    op, convention = like.op, like.variant.convention
    given = like.how["options"] or {}
    fused = [given[name] for name in given.keys() - op.own_options]
    is_fused = any(value is not None and value is not False for value in fused)
    takes_convention = op.needs_convention or like.how["convention"] in (None, "plain")
    has_lag = "previous_pre" in op.forward_inputs
    if is_fused or not takes_convention or (op.base == "layer" and has_lag):
        return None
    # The inputs themselves show the rank, and whether there is a norm weight.
    options = {
        name: given[name]
        for name in given.keys() - {"rank", "norm_weight"}
        if name in op.own_options
    }
    options["backend"] = BACKEND
    if op.needs_convention and op.base != "aggregate":
        options["convention"] = replace(convention, exit="head") if op.is_head else convention
    if op.base in _WRITTEN_OUT:
        forward, backward = _WRITTEN_OUT[op.base]
        return partial(forward, options), partial(backward, options)

    name = _PUBLIC_NAMES.get(op.base, op.base)
    module = relatives if name in relatives.__all__ else mhc_np
    if not hasattr(module, name):
        return None
    public, public_backward = getattr(module, name), getattr(module, f"{name}_backward")
    count, outputs = len(op.forward_inputs) - has_lag, len(op.forward_outputs)
    alone = count - _GROUPED.get(op.base, 0)

    def call(function: Function, first: tuple[Any, ...], inputs: tuple[Array, ...]) -> Any:
        params = [inputs[alone:count]] if alone < count else []
        lag = {"previous_pre": inputs[-1]} if has_lag else {}
        return function(*first, *inputs[:alone], *params, **lag, **options)

    def run_forward(*inputs: Array) -> Any:
        result = call(public, (), inputs)
        if not op.own_pre:
            return result
        *streams, h = result
        return *streams, h.post, h.res, h.pre

    def run_backward(*arrays: Array) -> list[Array]:
        grad = arrays[:outputs]
        upstream = (*grad[:-2], (None, *grad[-2:])) if op.own_pre else grad
        return flatten(
            call(public_backward, (upstream,) if outputs > 1 else grad, arrays[outputs:])
        )

    return run_forward, run_backward


def _layer(options: dict[str, Any], x: Array, y: Array, *params: Any) -> tuple[Array, Array]:
    u, h = mhc_np.layer_pre(x, mhc_np.LayerParams(*params), **options)
    return u, mhc_np.layer_post(x, y, h.post, h.res, **options)


def _layer_backward(options: dict[str, Any], *arrays: Array) -> tuple[Any, ...]:
    grad_u, grad_x_next, x, y, *params = arrays
    _, pullback = mhc_np.layer_vjp(
        x, mhc_np.LayerParams(*params), lambda u: (y, lambda grad_y: (grad_u, grad_y)), **options
    )
    grad_x, grad_params, grad_y = pullback(grad_x_next)
    return grad_x, grad_y, *grad_params


def _split_sinkhorn(options: dict[str, Any], mixes: Array, bias: Array, scale: Array) -> Any:
    parts = _parts(len(bias), options["convention"])
    return mhc_np.constrain(mixes * widen(scale)[parts] + bias, **options)


def _split_sinkhorn_backward(options: dict[str, Any], *arrays: Array) -> tuple[Array, ...]:
    *grad, mixes, bias, scale = arrays
    parts = _parts(len(bias), options["convention"])
    scales = widen(scale)[parts]
    grad_z = mhc_np.constrain_backward(grad, mixes * scales + bias, **options)
    grad_scale = np.bincount(parts, (grad_z * mixes).sum(0)).astype(grad_z.dtype)
    return (grad_z * scales).astype(mixes.dtype, copy=False), grad_z.sum(0), grad_scale


def _parts(logits: int, convention: mhc_np.Convention) -> Array:
    """Which entry of the scale each logit takes."""
    return np.minimum(np.arange(logits) // infer_layout("bias", (logits,), convention).n, 2)


_WRITTEN_OUT: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "layer": (_layer, _layer_backward),
    "split_sinkhorn": (_split_sinkhorn, _split_sinkhorn_backward),
}
