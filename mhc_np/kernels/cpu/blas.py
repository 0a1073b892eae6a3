"""Arranges matrix products as BLAS does them best. A row's last bits then depend on the batch."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.buffers import empty

_FEW_ROWS, _MANY_ROWS = 4, 128


def product(rows: Array, weight: Array) -> Array:
    """rows @ weight. With few rows, BLAS would spend most of its time rearranging the weight."""
    if len(rows) < _FEW_ROWS:
        return (rows[:, None] @ weight)[:, 0]
    if len(rows) < _MANY_ROWS and not weight.flags.c_contiguous:
        return np.ascontiguousarray((weight.T @ rows.T).T)
    return np.matmul(rows, weight, out=empty((len(rows), weight.shape[1]), weight.dtype))


def sum_of_outer_products(a: Array, b: Array) -> Array:
    out = empty((a.shape[1], b.shape[1]), a.dtype)
    return (np.multiply if len(a) == 1 else np.matmul)(a.T, b, out=out)  # @ is slow for one row


def mix_history_matrix(states: Sequence[Array], weights: Array) -> Array:
    """One product, with the states interleaved as the weights are."""
    return product(_interleave(states), weights.reshape(len(weights), -1).T)


def mix_history_matrix_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    grad_states = product(grad, weights.reshape(len(weights), -1)).reshape(*grad.shape, len(states))
    grad_weights = sum_of_outer_products(grad, _interleave(states)).reshape(weights.shape)
    return np.ascontiguousarray(grad_states.transpose(2, 0, 1)), grad_weights


def _interleave(states: Sequence[Array]) -> Array:
    tokens, width = states[0].shape
    return np.stack(states, axis=-1).reshape(tokens, width * len(states))
