"""Attention Residuals: each token attends over its own earlier states, with a learned query."""

import numpy as np

from mhc_np.arrays import Array, ArrayLike, quiet
from mhc_np.checks import check_flag, check_number
from mhc_np.ops.history import History, check_states_with_channels, restore_history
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


@quiet
def attend_history(
    history: History,
    query: ArrayLike,
    norm_weight: ArrayLike = None,
    eps: float = 1e-6,
    *,
    score_scale: float = 1.0,
    mix_normed: bool = False,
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

    Returns
    -------
    u : (..., C) array
    """
    first, states, query, weight = _check_arrays(history, query, norm_weight)
    score_scale, mix_normed = _check_options(score_scale, mix_normed)
    normed, _ = normalise(states, eps)
    p = softmax(normed @ (score_scale * query * weight), temperature=1)
    u = aggregate(normed if mix_normed else states, p)
    return round_stream(u, first.dtype).reshape(first.shape)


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
) -> tuple[History, Array, Array | None]:
    """The backward pass of `attend_history`.

    Returns
    -------
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_query : (C,) array
    grad_norm_weight : (C,) array, or None if `norm_weight` is None
    """
    first, states, query, weight = _check_arrays(history, query, norm_weight)
    score_scale, mix_normed = _check_options(score_scale, mix_normed)
    grad = to_float64(as_gradient("grad", grad, first.shape, first.dtype)).reshape(-1, len(query))
    normed, r = normalise(states, eps)
    direction = score_scale * query * weight
    scores = normed @ direction
    p = softmax(scores, temperature=1)

    grad_mixed, grad_p = aggregate_backward(grad, normed if mix_normed else states, p)
    # softmax ignores a constant in grad_p. Subtracting this one keeps the gradient of a p near 1.
    grad_p -= np.take_along_axis(grad_p, p.argmax(1, keepdims=True), axis=1)
    grad_scores = softmax_backward(grad_p, scores, temperature=1)[:, :, None]
    grad_direction = (grad_scores * normed).sum((0, 1))
    if mix_normed:
        grad_states = normalise_backward(grad_scores * direction + grad_mixed, normed, r)
    else:
        grad_states = normalise_backward(grad_scores * direction, normed, r) + grad_mixed

    grad_states = round_stream(grad_states.swapaxes(0, 1), first.dtype)
    grad_weight = round_coefficient(grad_direction * score_scale * query, first.dtype)
    return (
        restore_history(grad_states.reshape(len(grad_states), *first.shape), history),
        round_coefficient(grad_direction * score_scale * weight, first.dtype),
        None if norm_weight is None else grad_weight,
    )


def _check_arrays(
    history: History, query: ArrayLike, norm_weight: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    """Check the arrays. Returns the first state, then the states, the query and the norm's weight.

    The first state gives the result's shape and type. The others are in float64, with the states
    stacked as (tokens, H, C).
    """
    states = check_states_with_channels(history)
    first, width = states[0], states[0].shape[-1]
    meaning = "(C,) for these states"
    weight = np.ones(width) if norm_weight is None else norm_weight
    return (
        first,
        np.stack([to_float64(state).reshape(-1, width) for state in states], axis=1),
        check_parameter("query", query, (width,), meaning, first.dtype),
        check_parameter("norm_weight", weight, (width,), meaning, first.dtype),
    )


def _check_options(score_scale: float, mix_normed: bool) -> tuple[float, bool]:
    return check_number("score_scale", score_scale), check_flag("mix_normed", mix_normed)
