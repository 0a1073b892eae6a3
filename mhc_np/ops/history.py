"""Mixing a window of earlier states, oldest first."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mhc_np.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    as_float,
    as_shaped,
    cast,
    compute_type,
    quiet,
    widen,
)
from mhc_np.checks import check_choice
from mhc_np.ops import projections
from mhc_np.ops.backends import select_backend
from mhc_np.ops.inputs import as_gradient
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.reference import history as reference

History = Any  # a list, tuple or deque of H arrays, or an array whose first axis is H


def mix_history(history: History, weights: ArrayLike, *, backend: str = "auto") -> Array:
    """Σ_h weights[h] · history[h].

    Parameters
    ----------
    history : sequence of H arrays of one shape, or an array whose first axis is H
        A sequence is read in place, and not gathered into one array.
    weights : (H,) or (batch, H) array
        With a row for each sample, batch is the first axis of each state.
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    array like one state
    """
    place = _open_place(backend, history)
    states = _check_states(history, place)
    return place.give(_mix(states, _check_weights(weights, states), backend))


def mix_history_backward(
    grad: ArrayLike, history: History, weights: ArrayLike, *, backend: str = "auto"
) -> tuple[History, Array]:
    """The backward pass of `mix_history`.

    Returns
    -------
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_weights : array
    """
    place = _open_place(backend, history)
    states = _check_states(history, place)
    grad_states, grad_weights = _mix_backward(
        grad, states, _check_weights(weights, states), backend
    )
    return as_given(grad_states, history), place.give(grad_weights)


def history_skip(
    x: ArrayLike,
    history: History,
    logits: ArrayLike,
    *,
    constraint: str = "simplex",
    epsilon: float = 0.1,
    temperature: float = 1.0,
    method: str | None = None,
    backend: str = "auto",
) -> Array:
    """x plus a mix of the newest K = min(len(history), H) states.

    The weights are the projection of the last K logits. An empty history gives x.

    Parameters
    ----------
    x : array
    history : sequence of arrays like x, or an array of them
    logits : (H,) or (batch, H) array
        With a row for each sample, batch is the first axis of x.
    constraint : {"simplex", "identity"}
        `project_simplex`, or `project_identity_preserving`, whose docstring warns against
        starting from logits of 0.
    epsilon, temperature, method
        Passed to that projection. ``method=None`` takes its default.
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    array like x
    """
    project, _ = _choose_projection(constraint, epsilon, temperature, method)
    x, states, z, count = _check_skip(x, history, logits, backend)
    weights = _skip_weights(project, z[..., z.shape[-1] - count :], x)
    return _mix([x, *states[len(states) - count :]], weights, backend)


def history_skip_backward(
    grad: ArrayLike,
    x: ArrayLike,
    history: History,
    logits: ArrayLike,
    *,
    constraint: str = "simplex",
    epsilon: float = 0.1,
    temperature: float = 1.0,
    method: str | None = None,
    backend: str = "auto",
) -> tuple[Array, History, Array]:
    """The backward pass of `history_skip`. States and logits outside the window get zeros.

    Returns
    -------
    grad_x : array
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_logits : array like logits
    """
    project, project_backward = _choose_projection(constraint, epsilon, temperature, method)
    x, states, z, count = _check_skip(x, history, logits, backend)
    weights = _skip_weights(project, z[..., z.shape[-1] - count :], x)
    grads, grad_weights = _mix_backward(grad, [x, *states[len(states) - count :]], weights, backend)

    grad_logits = np.zeros(z.shape, weights.dtype)
    if count:
        grad_window = project_backward(grad_weights[..., 1:], z[..., -count:])
        grad_logits[..., -count:] = cast(grad_window, weights.dtype)
    grad_states = grads[1:]
    if count < len(states):
        grad_states = np.concatenate(
            [np.zeros((len(states) - count, *x.shape), x.dtype), grads[1:]]
        )
    return grads[0, ...], as_given(grad_states, history), grad_logits


@quiet
def mix_history_matrix(history: History, weights: ArrayLike) -> Array:
    """out[..., o] = Σ_{h, i} weights[o, i, h] · history[h][..., i], through BLAS.

    Parameters
    ----------
    history : sequence of H arrays (..., C), or an array (H, ..., C)
    weights : (C, C, H) array
        As from `project_matrix_mixing`.

    Returns
    -------
    (..., C) array
    """
    first, rows, weights = _check_matrix(history, weights)
    return cast(reference.mix_history_matrix(rows, weights), first.dtype).reshape(first.shape)


@quiet
def mix_history_matrix_backward(
    grad: ArrayLike, history: History, weights: ArrayLike
) -> tuple[History, Array]:
    """The backward pass of `mix_history_matrix`.

    Returns
    -------
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_weights : (C, C, H) array
    """
    first, rows, weights = _check_matrix(history, weights)
    grad = as_gradient("grad", grad, first.shape, weights.dtype).reshape(rows[0].shape)
    grad_states, grad_weights = reference.mix_history_matrix_backward(grad, rows, weights)
    grad_states = cast(grad_states, first.dtype).reshape(len(rows), *first.shape)
    return as_given(grad_states, history), grad_weights


def _mix(states: list[Array], weights: Array, backend: str) -> Array:
    chosen = select_backend(backend, weights, len(states) * states[0].size)
    return chosen.mix_history(*_by_sample(states, weights)).reshape(states[0].shape)


def _mix_backward(
    grad: ArrayLike, states: list[Array], weights: Array, backend: str
) -> tuple[Array, Array]:
    first, (rows, weight_rows) = states[0], _by_sample(states, weights)
    grad = as_gradient("grad", grad, first.shape, first.dtype, place_of(first))
    chosen = select_backend(backend, weights, len(states) * first.size)
    grad_states, grad_weights = chosen.mix_history_backward(
        grad.reshape(rows[0].shape), rows, weight_rows
    )
    return grad_states.reshape(len(states), *first.shape), grad_weights.reshape(weights.shape)


def _by_sample(states: list[Array], weights: Array) -> tuple[list[Array], Array]:
    """States as (batch, length) and weights as (batch, H). Shared weights make one long sample."""
    shape = states[0].shape if weights.ndim == 2 else (1, *states[0].shape)
    rows = [state.reshape(shape[0], math.prod(shape[1:])) for state in states]
    return rows, weights.reshape(shape[0], len(states))


def _is_sequence(history: History) -> bool:
    return isinstance(history, list | tuple | deque)


def as_given(grad_states: Array, history: History) -> History:
    """The states' gradients as a list if `history` is a sequence, and otherwise as one array."""
    give = place_of(grad_states).give
    if _is_sequence(history):
        return [give(grad_states[h, ...]) for h in range(len(grad_states))]
    return give(grad_states)


def _open_place(backend: str, history: History) -> Place:
    return open_place(backend, history[0] if _is_sequence(history) and history else history)


def _check_states(history: History, place: Place, x: Array | None = None) -> list[Array]:
    """The states, each like x or, without an x, like the first."""
    if not _is_sequence(history):
        array = place.take("history", history)
        if array.ndim == 0:
            raise ValueError("history: expected a sequence of states or an array of them, got ()")
        history = [array[h, ...] for h in range(len(array))]
    if x is None and not history:
        raise ValueError("history: expected at least one state, got none")
    like, name = (place.take("history[0]", history[0]), "history[0]") if x is None else (x, "x")
    return [
        as_shaped(f"history[{h}]", state, like.shape, like.dtype, f"that of {name}", place.take)
        for h, state in enumerate(history)
    ]


def _check_weights(weights: ArrayLike, states: list[Array]) -> Array:
    array = cast(place_of(states[0]).take("weights", weights), compute_type(states[0].dtype))
    shared, each = (len(states),), (*states[0].shape[:1], len(states))
    if array.shape not in (shared, each):
        raise ValueError(
            f"weights: expected shape {shared} or, by sample, {each}, got {array.shape}"
        )
    return array


def check_states_with_channels(history: History) -> list[Array]:
    states = _check_states(history, HOST)
    shape = states[0].shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"history: expected states of shape (..., C) with C >= 1, got {shape}")
    return states


def _check_matrix(history: History, weights: ArrayLike) -> tuple[Array, list[Array], Array]:
    states = check_states_with_channels(history)
    first, width = states[0], states[0].shape[-1]
    shape, dtype = (width, width, len(states)), compute_type(first.dtype)
    weights = as_shaped("weights", weights, shape, dtype, "(C, C, H) for this history")
    return first, [widen(state).reshape(-1, width) for state in states], weights


def _check_skip(
    x: ArrayLike, history: History, logits: ArrayLike, backend: str
) -> tuple[Array, list[Array], Array, int]:
    check_choice("backend", backend, ("auto", "numpy", "numba"))  # projections run on the host
    x, z = as_float("x", x), cast(as_float("logits", logits), FLOAT64)
    if z.ndim == 0 or z.shape[:-1] not in ((), x.shape[:1]):
        by_sample = f" or, by sample, ({len(x)}, H)" if x.ndim else ""
        raise ValueError(f"logits: expected shape (H,){by_sample}, got {z.shape}")
    states = _check_states(history, HOST, x)
    return x, states, z, min(len(states), z.shape[-1])


def _skip_weights(project: Callable[[Array], Array], window: Array, x: Array) -> Array:
    """x joins the mix with a weight of 1, so that 16-bit results are rounded once."""
    *batch, count = window.shape
    weights = np.ones((*batch, 1 + count), compute_type(x.dtype))
    if count:
        weights[..., 1:] = cast(project(window), weights.dtype)
    return weights


def _choose_projection(
    constraint: str, epsilon: float, temperature: float, method: str | None
) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """The projection and its backward pass. Options are checked even if the history is empty."""
    simplex = check_choice("constraint", constraint, ("simplex", "identity")) == "simplex"
    methods = projections.SIMPLEX_METHODS if simplex else projections.IDENTITY_METHODS
    method = methods[0] if method is None else check_choice("method", method, methods)
    projections.check_identity_options(epsilon, temperature, method)
    options: dict[str, Any] = {"temperature": temperature, "method": method}
    if simplex:
        return (
            partial(projections.project_simplex, **options),
            partial(projections.project_simplex_backward, **options),
        )
    return (
        partial(projections.project_identity_preserving, epsilon=epsilon, **options),
        partial(projections.project_identity_preserving_backward, epsilon=epsilon, **options),
    )
