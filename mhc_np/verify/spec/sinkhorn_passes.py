"""Sinkhorn's forward and backward pass for a variant.

Most mistakes are only another `Convention`, which the reference runs. The others are written here.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.conventions import Convention, entry_eps
from mhc_np.reference.gates import sigmoid
from mhc_np.reference.residuals import sinkhorn as reference
from mhc_np.reference.residuals.sinkhorn import COLUMN, ROW, first_axis_as_rows
from mhc_np.verify.bounds.probing import Backward, tokens_innermost
from mhc_np.verify.spec.limit_gradient import limit_gradient

_MOST_CACHED_VALUES = 2**12  # enough for the samples of a diagnosis, and keeps the cache small
_FIELDS = "iterations", "first", "start", "guard", "eps"  # of a convention, that Sinkhorn reads


def sinkhorn_passes(
    convention: Convention, choices: Mapping[str, Any]
) -> tuple[Callable[[Array], Array], Backward]:
    """Return the forward and the backward pass. With no `choices` they are the reference's.

    The choices are `half_steps`, `sigmoid_start`, and for the backward pass alone
    `backward_iterations`, `softmax_with_eps` and `limit_gradient`.
    """
    backward_convention = convention
    if "backward_iterations" in choices:
        backward_convention = replace(convention, iterations=choices["backward_iterations"])

    def forward(z: Array) -> Array:
        if choices.keys() & {"half_steps", "sigmoid_start"}:
            log_p = _iterate(
                first_axis_as_rows(tokens_innermost(z), convention), convention, choices
            )[0]
            return first_axis_as_rows(np.exp(log_p), convention)
        if z.size > _MOST_CACHED_VALUES:
            return reference.sinkhorn(tokens_innermost(z), convention)
        return _cached_sinkhorn(
            z.tobytes(), z.shape, tuple(getattr(convention, f) for f in _FIELDS)
        )

    def backward(g: Array, z: Array) -> Array:
        g, z = tokens_innermost(g), tokens_innermost(z)  # either may have an axis of probes
        if choices.keys() & {"half_steps", "sigmoid_start", "softmax_with_eps"}:
            return _other_backward(g, z, backward_convention, choices)
        return reference.sinkhorn_backward(g, z, backward_convention)

    if choices.get("limit_gradient"):
        return forward, limit_gradient(choices["limit_gradient"], convention)
    return forward, backward


@functools.lru_cache(maxsize=256)
def _cached_sinkhorn(data: bytes, shape: Shape, settings: tuple[Any, ...]) -> Array:
    """Run Sinkhorn with a cache: a diagnosis tries hundreds of variants that leave it alone."""
    convention = Convention(**dict(zip(_FIELDS, settings, strict=True)))
    return reference.sinkhorn(tokens_innermost(np.frombuffer(data).reshape(shape)), convention)


def _iterate(
    z: Array, convention: Convention, choices: Mapping[str, Any]
) -> tuple[Array, list[tuple[int, reference.Divisor]]]:
    """Run Sinkhorn. Return log p, and the axis and divisor of each normalisation but the first."""
    log_p, steps = reference.start(z, convention), []
    if "sigmoid_start" in choices:
        log_p = np.log(sigmoid(z) + entry_eps(convention))
    for step in range(1, choices.get("half_steps", 2 * convention.iterations)):
        axis = COLUMN if step % 2 else ROW
        log_p, divisor = reference.normalise(log_p, axis, convention)
        steps.append((axis, divisor))
    return log_p, steps


def _other_backward(
    g: Array, z: Array, convention: Convention, choices: Mapping[str, Any]
) -> Array:
    """The backward pass for the choices that the reference cannot run."""
    z = first_axis_as_rows(z, convention)
    log_p, steps = _iterate(z, convention, choices)
    g = first_axis_as_rows(g, convention) * np.exp(log_p)  # the gradient by log p
    for axis, divisor in reversed(steps):
        g = g - divisor.slope * np.exp(log_p) * g.sum(axis, keepdims=True)
        log_p = log_p + np.log(divisor.value)
    if "sigmoid_start" in choices:
        g = g * sigmoid(z) * sigmoid(-z) / np.exp(log_p)
    elif "softmax_with_eps" in choices:
        g = g - np.exp(log_p) * g.sum(ROW, keepdims=True)
    else:
        g = reference.start_backward(g, z, convention)
    return first_axis_as_rows(g, convention)
