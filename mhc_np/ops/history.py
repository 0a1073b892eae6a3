"""The public functions that mix a history: a window of H earlier states, oldest first."""

import math
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from mhc_np.arrays import (
    Array,
    ArrayLike,
    Shape,
    as_float,
    as_shaped,
    cast,
    compute_type,
    quiet,
    widen,
)
from mhc_np.checks import check_choice, check_integer, check_number, check_temperature
from mhc_np.ops import projections, simplex
from mhc_np.ops.backends import REAL_WIDTH, select_backend, select_kernels
from mhc_np.ops.inputs import as_gradient
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.reference import history as reference

_MANY_VALUES = 2**15  # in all the states together

History = Any  # a list, tuple or deque of H arrays, or an array whose first axis is H
States = Any  # a checked history: a list, or one array, which saves a small call much Python


def mix_history(history: History, weights: ArrayLike, *, backend: str = "auto") -> Array:
    """The weighted sum of earlier states: Σ_h weights[h] · history[h].

    Parameters
    ----------
    history : sequence of H arrays of one shape, or an array whose first axis is H
        A sequence is read in place, and not gathered into one array.
    weights : (H,), (batch, H) or (batch, seq, H) array
        The axes before H are the first axes of each state, as many as you like. So weights can be
        shared, or be each sample's own, or each token's.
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
    return restore_history(grad_states, history), place.give(grad_weights)


@quiet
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
    iterations: int = 10,
) -> Array:
    """Add to x a mix of the newest K = min(len(history), H) states.

    The weights are the projection of the last K logits. An empty history gives x.

    Parameters
    ----------
    x : array
    history : sequence of arrays like x, or an array of them
    logits : (H,), (batch, H) or (batch, seq, H) array
        The axes before H are the first axes of x. For ``"matrix"`` they are (C, C, H) instead,
        where C is the last axis of x.
    constraint : {"simplex", "identity", "matrix"}
        `project_simplex`; `project_identity_preserving`, whose docstring warns against starting
        from logits of 0; or `project_matrix_mixing`, which mixes the channels too.
    epsilon, temperature, method, iterations
        Passed to that projection, if it takes them. ``method=None`` takes its default.
    backend : {"auto", "numpy", "numba"}
        ``"matrix"`` goes through BLAS on all of them.

    Returns
    -------
    array like x
    """
    project = _choose_projection(constraint, epsilon, temperature, method, iterations)
    x, states, z, count = _check_skip(x, history, logits, constraint, backend)
    if not count:
        return x.copy()
    window, z = states[-count:], np.ascontiguousarray(z[..., -count:])
    weights = project(None, z, backend, is_sizeable(x, count))
    # Either way x is added before 16-bit results are rounded, so that they are rounded once.
    if constraint == "matrix":
        mixed = mix_history_matrix([widen(state) for state in window], weights, backend=backend)
        return cast(widen(x) + mixed, x.dtype)
    return _mix([x, *window], _prepend_weight_of_x(weights, x), backend)


@quiet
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
    iterations: int = 10,
) -> tuple[Array, History, Array]:
    """The backward pass of `history_skip`. States and logits outside the window get zeros.

    Returns
    -------
    grad_x : array
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_logits : array like logits
    """
    project = _choose_projection(constraint, epsilon, temperature, method, iterations)
    x, states, z, count = _check_skip(x, history, logits, constraint, backend)
    grad = as_gradient("grad", grad, x.shape, x.dtype)
    grad_logits = np.zeros(z.shape, compute_type(x.dtype))
    grad_states = np.zeros((0, *x.shape), x.dtype)
    if count:
        window, z = states[-count:], np.ascontiguousarray(z[..., -count:])
        weights = cast(project(None, z, backend, is_sizeable(x, count)), grad_logits.dtype)
        if constraint == "matrix":
            grad_states, grad_weights = _mix_matrix_backward(grad, window, weights, backend)
        else:
            grad_states, grad_weights = _mix_backward(grad, window, weights, backend)
        grad_window = project(cast(grad_weights, z.dtype), z, backend, is_sizeable(x, count))
        grad_logits[..., -count:] = grad_window
    grad_states = cast(grad_states, x.dtype)
    if count < len(states):
        older = np.zeros((len(states) - count, *x.shape), x.dtype)
        grad_states = np.concatenate([older, grad_states])
    return cast(grad, x.dtype).copy(), restore_history(grad_states, history), grad_logits


@quiet
def mix_history_matrix(history: History, weights: ArrayLike, *, backend: str = "auto") -> Array:
    """Mix earlier states and their channels, with a C × C matrix for each state.

    out[..., o] = Σ_{h, i} weights[o, i, h] · history[h][..., i], computed through BLAS.

    Parameters
    ----------
    history : sequence of H arrays (..., C), or an array (H, ..., C)
    weights : (C, C, H) array
        As from `project_matrix_mixing`.
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    (..., C) array
    """
    states, weights = _check_matrix(history, weights)
    rows = _by_token(states)
    mixed = _choose_matrix_mix(rows, backend).mix_history_matrix(rows, weights)
    return cast(mixed, states[0].dtype).reshape(states[0].shape)


def mix_history_matrix_backward(
    grad: ArrayLike, history: History, weights: ArrayLike, *, backend: str = "auto"
) -> tuple[History, Array]:
    """The backward pass of `mix_history_matrix`.

    Returns
    -------
    grad_history : a list if `history` was a sequence, and otherwise an array
    grad_weights : (C, C, H) array
    """
    grad_states, grad_weights = _mix_matrix_backward(
        grad, *_check_matrix(history, weights), backend
    )
    return restore_history(grad_states, history), grad_weights


@quiet
def _mix_matrix_backward(
    grad: ArrayLike, states: States, weights: Array, backend: str
) -> tuple[Array, Array]:
    first, rows = states[0], _by_token(states)
    grad = as_gradient("grad", grad, first.shape, weights.dtype).reshape(rows[0].shape)
    backward = _choose_matrix_mix(rows, backend).mix_history_matrix_backward
    grad_states, grad_weights = backward(grad, rows, weights)
    return cast(grad_states, first.dtype).reshape(len(rows), *first.shape), grad_weights


def _choose_matrix_mix(rows: list[Array], backend: str) -> ModuleType:
    """The reference rearranges the weights, and `blas` the states, which pays for few tokens."""
    tokens, width = rows[0].shape
    is_few = tokens <= 2 * width
    blas = select_kernels(backend, "blas", is_few and len(rows) * width**2 >= _MANY_VALUES)
    return blas if blas and is_few else reference


def _by_token(states: States) -> list[Array]:
    """Reshape each state to (tokens, C), and widen it if it has 16 bits."""
    return [widen(state).reshape(-1, state.shape[-1]) for state in states]


def _mix(states: States, weights: Array, backend: str) -> Array:
    chosen = select_backend(backend, weights, is_sizeable(states[0], len(states)))
    return chosen.mix_history(*_by_sample(states, weights)).reshape(states[0].shape)


def _mix_backward(
    grad: ArrayLike, states: States, weights: Array, backend: str
) -> tuple[Array, Array]:
    first, (rows, weight_rows) = states[0], _by_sample(states, weights)
    grad = as_gradient("grad", grad, first.shape, first.dtype, place_of(first))
    chosen = select_backend(backend, weights, is_sizeable(first, len(states)))
    grad_states, grad_weights = chosen.mix_history_backward(
        grad.reshape(rows[0].shape), rows, weight_rows
    )
    return grad_states.reshape(len(states), *first.shape), grad_weights.reshape(weights.shape)


def _by_sample(states: States, weights: Array) -> tuple[States, Array]:
    """Reshape the states to (samples, length), and the weights to (samples, H).

    A sample is the part of a state that shares one row of weights.
    """
    samples, length = math.prod(weights.shape[:-1]), math.prod(states[0].shape[weights.ndim - 1 :])
    weights = weights.reshape(samples, len(states))
    if isinstance(states, np.ndarray):
        return states.reshape(len(states), samples, length), weights
    return [state.reshape(samples, length) for state in states], weights


def is_sizeable(state: Array, count: int = 1) -> bool:
    """True if "auto" takes the kernels for `count` states like this one, or for these streams."""
    return count * state.size >= _MANY_VALUES or state.shape[-1:] >= (REAL_WIDTH,)


def _is_sequence(history: History) -> bool:
    return isinstance(history, list | tuple | deque)


def restore_history(grad_states: Array, history: History) -> History:
    """Return the states' gradients in the form of `history`: as a list, or as one array."""
    give = place_of(grad_states).give
    if _is_sequence(history):
        return [give(grad_states[h, ...]) for h in range(len(grad_states))]
    return give(grad_states)


def _open_place(backend: str, history: History) -> Place:
    """The place of the call, which its first state decides."""
    return open_place(backend, history[0] if _is_sequence(history) and history else history)


def _check_states(history: History, place: Place, x: Array | None = None) -> States:
    """Return the states, each shaped like x or, without x, like the first."""
    if not _is_sequence(history):
        array = place.take("history", history)
        if array.ndim == 0:
            raise ValueError("history: expected a sequence of states or an array of them, got ()")
        is_whole = place is HOST and array.ndim > 1  # or else an index would not give an array
        history = array if is_whole else [array[h, ...] for h in range(len(array))]
        if len(array) and (x is None or (x.shape, x.dtype) == (array.shape[1:], array.dtype)):
            return history
    if x is None and not len(history):
        raise ValueError("history: expected at least one state, got none")
    like, name = (place.take("history[0]", history[0]), "history[0]") if x is None else (x, "x")
    expected = like.shape, like.dtype, f"that of {name}", place.take
    return [as_shaped(f"history[{h}]", state, *expected) for h, state in enumerate(history)]


def _check_weights(weights: ArrayLike, states: States) -> Array:
    array = cast(place_of(states[0]).take("weights", weights), compute_type(states[0].dtype))
    _check_leading_axes("weights", array.shape, states[0].shape, len(states))
    return array


def _check_leading_axes(name: str, shape: Shape, state: Shape, count: int | None = None) -> None:
    """Check that `shape` is some first axes of a state and then H, which must equal any `count`."""
    if shape and shape[:-1] == state[: len(shape) - 1] and count in (None, shape[-1]):
        return
    last = "H" if count is None else count
    raise ValueError(
        f"{name}: expected shape ({last},), or (..., {last}) after the first axes of the states' "
        f"shape {state}, got {shape}"
    )


def check_states_with_channels(history: History) -> States:
    """Return the history as (..., C) states on the host."""
    states = _check_states(history, HOST)
    shape = states[0].shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"history: expected states of shape (..., C) with C >= 1, got {shape}")
    return states


def _check_matrix(history: History, weights: ArrayLike) -> tuple[States, Array]:
    states = check_states_with_channels(history)
    width, dtype = states[0].shape[-1], compute_type(states[0].dtype)
    shape = width, width, len(states)
    return states, as_shaped("weights", weights, shape, dtype, "(C, C, H) for this history")


def _check_skip(
    x: ArrayLike, history: History, logits: ArrayLike, constraint: str, backend: str
) -> tuple[Array, States, Array, int]:
    """Check the arrays of `history_skip`. Returns x, the states, the logits, and its K.

    The logits are as wide as the arithmetic, or wider, so that they cost it no digits.
    """
    check_choice("backend", backend, ("auto", "numpy", "numba"))  # projections run on the host
    x, z = as_float("x", x), as_float("logits", logits)
    z = cast(z, compute_type(z.dtype if z.itemsize == 8 else x.dtype))
    if constraint != "matrix":
        _check_leading_axes("logits", z.shape, x.shape)
    elif z.ndim != 3 or z.shape[:2] != x.shape[-1:] * 2 or not len(z):
        raise ValueError(
            f"logits: expected shape (C, C, H), where C >= 1 is the last axis of x's {x.shape}, "
            f"got {z.shape}"
        )
    states = _check_states(history, HOST, x)
    return x, states, z, min(len(states), z.shape[-1])


def _prepend_weight_of_x(weights: Array, x: Array) -> Array:
    """Put a weight of 1 first, so that x can be mixed in as one more state."""
    joined = np.empty((*weights.shape[:-1], weights.shape[-1] + 1), compute_type(x.dtype))
    joined[..., 0], joined[..., 1:] = 1, weights
    return joined


def _choose_projection(
    constraint: str, epsilon: float, temperature: float, method: str | None, iterations: int
) -> Callable[[Array | None, Array, str, bool], Array]:
    """Return the constraint's projection in the form of `simplex.project`, with the options bound.

    The options are checked here, since with an empty history the projection is never called.
    """
    check_choice("constraint", constraint, ("simplex", "identity", "matrix"))
    epsilon = check_number("epsilon", epsilon, maximum=1)
    matrix_options = (
        check_integer("iterations", iterations, minimum=1),
        check_temperature(temperature),
    )
    if constraint == "matrix":
        if method is not None:
            raise ValueError(f"method: expected None for the constraint 'matrix', got {method!r}")
        return lambda grad, z, backend, _: (
            projections.project_matrix_mixing(z, *matrix_options, backend=backend)
            if grad is None
            else projections.project_matrix_mixing_backward(
                grad, z, *matrix_options, backend=backend
            )
        )
    has_floor = constraint == "identity"
    methods = simplex.IDENTITY_METHODS if has_floor else simplex.SIMPLEX_METHODS
    method = methods[0] if method is None else check_choice("method", method, methods)
    options = epsilon if has_floor else None, matrix_options[1], method
    return lambda grad, z, *choice: simplex.project(grad, z, options, *choice)
