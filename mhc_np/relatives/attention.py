"""Attention Residuals: each token attends over its own earlier states, with a learned query."""

import numpy as np

from mhc_np.arrays import Array, ArrayLike, quiet
from mhc_np.checks import check_flag, check_number
from mhc_np.ops.backends import select_kernels
from mhc_np.ops.history import History, check_states_with_channels, is_sizeable, restore_history
from mhc_np.ops.inputs import as_gradient
from mhc_np.reference.mixing import aggregate, aggregate_backward
from mhc_np.reference.projections import softmax, softmax_backward
from mhc_np.relatives.common import (
    check_parameter,
    normalise,
    normalise_backward,
    round_coefficient,
    round_stream,
    to_float64,
)


def attend_history(
    history: History,
    query: ArrayLike,
    norm_weight: ArrayLike = None,
    eps: float = 1e-6,
    *,
    score_scale: float = 1.0,
    mix_normed: bool = False,
    backend: str = "auto",
) -> Array:
    """Mix each token's earlier states by attention, as Kimi K3 and Inkling2 do.

    With N the RMS norm of a state::

        p = softmax over the states of score_scale · query · (norm_weight · N(state))
        u = Σ p · state

    The defaults are Kimi K3's form. Inkling2 has no `norm_weight`, and
    ``score_scale=C**-0.5, mix_normed=True``.

    Parameters
    ----------
    history : sequence of H arrays (..., C), or an array (H, ..., C)
    query : (C,) array
    norm_weight : (C,) array, or None for ones
    eps : float
        The norm's eps, added under its square root.
    score_scale : float
    mix_normed : bool
        Whether u = Σ p · N(state) instead. The norm's weight acts on the scores alone.
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    u : (..., C) array
    """
    first, states, query, weight = _check_arrays(history, query, norm_weight)
    options = _check_options(eps, score_scale, mix_normed)
    kernels = select_kernels(backend, "relatives.attention", is_sizeable(first, len(states)))
    u = (kernels.forward if kernels else _forward)(states, query, weight, *options)
    return u.reshape(first.shape)


@quiet
def attend_history_backward(
    grad: ArrayLike,
    history: History,
    query: ArrayLike,
    norm_weight: ArrayLike = None,
    eps: float = 1e-6,
    *,
    score_scale: float = 1.0,
    mix_normed: bool = False,
    backend: str = "auto",
) -> tuple[History, Array, Array | None]:
    """The backward pass of `attend_history`.

    Returns
    -------
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_query : (C,) array
    grad_norm_weight : (C,) array, or None if `norm_weight` is None
    """
    first, states, query, weight = _check_arrays(history, query, norm_weight)
    options = _, score_scale, _ = _check_options(eps, score_scale, mix_normed)
    grad = as_gradient("grad", grad, first.shape, first.dtype).reshape(-1, len(query))
    kernels = select_kernels(backend, "relatives.attention", is_sizeable(first, len(states)))
    backward = kernels.backward if kernels else _backward
    grad_states, grad_direction = backward(grad, states, query, weight, *options)

    grad_states = grad_states.reshape(len(states), *first.shape)
    grad_history, grad_product = restore_history(grad_states, history), score_scale * grad_direction
    if weight is None:
        return grad_history, round_coefficient(grad_product, first.dtype), None
    grad_query = round_coefficient(grad_product * weight, first.dtype)
    return grad_history, grad_query, round_coefficient(grad_product * query, first.dtype)


@quiet
def _forward(
    history: list[Array],
    query: Array,
    weight: Array | None,
    eps: float,
    score_scale: float,
    mix_normed: bool,
) -> Array:
    states = np.stack([*map(to_float64, history)], axis=1)  # (tokens, H, C)
    normed, _ = normalise(states, eps)
    p = softmax(normed @ _direction(query, weight, score_scale), temperature=1)
    return round_stream(aggregate(normed if mix_normed else states, p), history[0].dtype)


def _backward(
    grad: Array,
    history: list[Array],
    query: Array,
    weight: Array | None,
    eps: float,
    score_scale: float,
    mix_normed: bool,
) -> tuple[Array, Array]:
    """The gradients of the states, as (H, tokens, C), and of the direction.

    A state reaches u through the mix, and through its score, direction · N(state)::

        grad_p = grad · state, or with `mix_normed`, grad · N(state)
        grad_scores = p · (grad_p − Σ p · grad_p)
        grad_direction = Σ grad_scores · N(state)
    """
    states = np.stack([*map(to_float64, history)], axis=1)
    normed, r = normalise(states, eps)
    direction = _direction(query, weight, score_scale)
    scores = normed @ direction
    p = softmax(scores, temperature=1)

    grad_mixed, grad_p = aggregate_backward(to_float64(grad), normed if mix_normed else states, p)
    # softmax ignores a constant in grad_p. Subtracting this one keeps the gradient of a p near 1.
    grad_p -= np.take_along_axis(grad_p, p.argmax(1, keepdims=True), axis=1)
    grad_scores = softmax_backward(grad_p, scores, temperature=1)[:, :, None]
    if mix_normed:
        grad_states = normalise_backward(grad_scores * direction + grad_mixed, normed, r)
    else:
        grad_states = normalise_backward(grad_scores * direction, normed, r) + grad_mixed
    grad_states = round_stream(grad_states.swapaxes(0, 1), history[0].dtype)
    return grad_states, (grad_scores * normed).sum((0, 1))


def _direction(query: Array, weight: Array | None, score_scale: float) -> Array:
    """What a normalised state is multiplied by to give its score."""
    return score_scale * to_float64(query) * (1 if weight is None else weight)


def _check_arrays(
    history: History, query: ArrayLike, norm_weight: ArrayLike
) -> tuple[Array, list[Array], Array, Array | None]:
    """Check the arrays. Returns the first state, then the states, the query and the norm's weight.

    The first state gives the result's shape and type. The states are reshaped to (tokens, C).
    """
    states = check_states_with_channels(history)
    first, width = states[0], states[0].shape[-1]
    expected = (width,), "(C,) for these states", first.dtype
    return (
        first,
        states if first.ndim == 2 else [state.reshape(-1, width) for state in states],
        check_parameter("query", query, *expected),
        None if norm_weight is None else check_parameter("norm_weight", norm_weight, *expected),
    )


def _check_options(eps: float, score_scale: float, mix_normed: bool) -> tuple[float, float, bool]:
    numbers = check_number("eps", eps), check_number("score_scale", score_scale)
    return *numbers, check_flag("mix_normed", mix_normed)
