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
    matrices = np.ascontiguousarray(weights.transpose(2, 0, 1))  # so that BLAS takes them
    out = states[0] @ matrices[0].T
    for h in range(1, len(states)):
        out += states[h] @ matrices[h].T
    return out


def mix_history_matrix_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    grad_states = grad @ np.ascontiguousarray(weights.transpose(2, 0, 1))
    return grad_states, np.stack([grad.T @ state for state in states], axis=-1)
