"""The reference as a backend: it widens 16-bit streams, and rounds them on the way out."""

import functools
from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, cast, quiet, widen
from mhc_np.conventions import Convention
from mhc_np.params import Mappings
from mhc_np.reference import history, layer
from mhc_np.reference import sinkhorn as reference_sinkhorn

sinkhorn = quiet(reference_sinkhorn.sinkhorn)
sinkhorn_backward = quiet(reference_sinkhorn.sinkhorn_backward)
constrain = quiet(layer.constrain)
constrain_backward = quiet(layer.constrain_backward)
pre_gate = quiet(layer.pre_gate)
pre_gate_backward = quiet(layer.pre_gate_backward)


@quiet
def compute_logits(
    x: Array, weight: Array, bias: Array, scale: Array, convention: Convention
) -> tuple[Array, None]:
    return layer.compute_logits(widen(x), weight, bias, scale, convention), None


def layer_pre(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    convention: Convention,
    previous_pre: Array | None,
) -> tuple[Array, None, Mappings, Array]:
    z, _ = compute_logits(x, weight, bias, scale, convention)
    mappings = constrain(z, x.shape[1], convention)
    return z, None, mappings, aggregate(x, mappings.pre if previous_pre is None else previous_pre)


def head(x: Array, weight: Array, bias: Array, scale: Array, convention: Convention) -> Array:
    z, _ = compute_logits(x, weight, bias, scale, convention)
    return aggregate(x, pre_gate(z, convention))


@quiet
def compute_logits_backward(
    grad: Array, x: Array, weight: Array, scale: Array, convention: Convention, saved: None
) -> tuple[Array, Array, Array, Array]:
    return layer.compute_logits_backward(grad, widen(x), weight, scale, convention)


@quiet
def aggregate(x: Array, h_pre: Array) -> Array:
    return cast(layer.aggregate(widen(x), h_pre), x.dtype)


@quiet
def aggregate_backward(grad: Array, x: Array, h_pre: Array, alone: bool) -> tuple[Array, Array]:
    return layer.aggregate_backward(widen(grad), widen(x), h_pre)


@quiet
def layer_post(x: Array, y: Array, h_post: Array, h_res: Array, convention: Convention) -> Array:
    return cast(layer.layer_post(widen(x), widen(y), h_post, h_res, convention), x.dtype)


@quiet
def layer_post_backward(
    grad: Array,
    x: Array,
    y: Array,
    h_post: Array,
    h_res: Array,
    convention: Convention,
    alone: bool,
) -> tuple[Array, Array, Array, Array]:
    share, grad_y, grad_h_post, grad_h_res = layer.layer_post_backward(
        widen(grad), widen(x), widen(y), h_post, h_res, convention
    )
    return share, cast(grad_y, x.dtype), grad_h_post, grad_h_res


@quiet
def add_shares(x: Array, shares: Sequence[Array]) -> Array:
    return cast(functools.reduce(np.add, shares), x.dtype)


@quiet
def mix_history(states: Sequence[Array], weights: Array) -> Array:
    return cast(history.mix_history([*map(widen, states)], weights), states[0].dtype)


@quiet
def mix_history_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    grad_states, grad_weights = history.mix_history_backward(
        widen(grad), [*map(widen, states)], weights
    )
    return cast(grad_states, states[0].dtype), grad_weights
