"""Mixing a window of H earlier states, oldest first, with the backward passes."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array


def mix_history(states: Sequence[Array], weights: Array) -> Array:
    """Σ_h weights[:, h] · states[h], for states (batch, length) and weights (batch, H)."""
    out = weights[:, :1] * states[0]
    for h in range(1, len(states)):
        out += weights[:, h, None] * states[h]
    return out


def mix_history_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    grad_weights = np.stack([(grad * state).sum(-1) for state in states], axis=-1)
    return np.ascontiguousarray(weights.T)[:, :, None] * grad, grad_weights


def mix_history_matrix(states: Sequence[Array], weights: Array) -> Array:
    """out[t, o] = Σ_{h, i} weights[o, i, h] · states[h][t, i]"""
    out = np.zeros(states[0].shape, weights.dtype)
    for state, matrix in zip(states, _matrix_of_each_state(weights), strict=True):
        out += state @ matrix.T
    return out


def mix_history_matrix_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    return grad @ _matrix_of_each_state(weights), np.stack(
        [grad.T @ state for state in states], axis=-1
    )


def _matrix_of_each_state(weights: Array) -> Array:
    """The weights as (H, output, input), made contiguous so that the products go through BLAS."""
    return np.ascontiguousarray(np.moveaxis(weights, -1, 0))
