"""The public projections, which turn logits into mixing weights that meet a constraint."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_computed, cast, quiet
from mhc_np.checks import check_choice, check_integer, check_number
from mhc_np.conventions import Convention
from mhc_np.ops.inputs import as_gradient, check_square
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.ops.sinkhorn import iterate, iterate_backward
from mhc_np.reference import projections as reference
from mhc_np.reference.residuals.birkhoff import birkhoff, birkhoff_backward

# The default method of each projection comes first.
SIMPLEX_METHODS = "euclidean", "softmax"
IDENTITY_METHODS = "clamp", "euclidean", "softmax"
_BLOCK_VALUES = 2**15  # temporaries of this size stay in the cache
# NumPy is slow along a short contiguous axis, so rows up to this long are stored column by column.
_SHORT_ROW = 64


def project_simplex(
    logits: ArrayLike, temperature: float = 1.0, *, method: str = "euclidean"
) -> Array:
    """The point nearest to logits / temperature whose entries are at least 0 and sum to 1.

    This is also called sparsemax.

    Parameters
    ----------
    logits : (..., H) array
        −inf masks an entry.
    temperature : float
        Near 0 the result is one-hot, and when high it is 1/H.
    method : {"euclidean", "softmax"}
        ``"softmax"`` gives softmax(logits / temperature) instead.

    Returns
    -------
    weights : (..., H) array
        Zeros are exact.
    """
    rows, temperature = _check_rows(logits), _check_temperature(temperature)
    softmax = check_choice("method", method, SIMPLEX_METHODS) == "softmax"
    project = reference.softmax if softmax else reference.simplex
    return _by_blocks(lambda z: project(z, temperature), rows)


def project_simplex_backward(
    grad: ArrayLike, logits: ArrayLike, temperature: float = 1.0, *, method: str = "euclidean"
) -> Array:
    """The backward pass of `project_simplex`. An entry whose weight is 0 gets no gradient.

    Returns
    -------
    grad_logits : (..., H) array
    """
    rows, temperature = _check_rows(logits), _check_temperature(temperature)
    grad = as_gradient("grad", grad, rows.shape, rows.dtype)
    if check_choice("method", method, SIMPLEX_METHODS) == "softmax":
        return _by_blocks(lambda g, z: reference.softmax_backward(g, z, temperature), grad, rows)
    return _by_blocks(lambda g, z: reference.simplex_backward(g, z, temperature)[0], grad, rows)


def project_identity_preserving(
    logits: ArrayLike, epsilon: float = 0.1, temperature: float = 1.0, *, method: str = "clamp"
) -> Array:
    """Project logits onto weights that sum to 1, and give the newest state at least `epsilon`.

    **With the default method, do not start training from logits of 0.** The last one is then below
    `epsilon`, where the clamp gives it a gradient of 0, so it never moves. Start it between
    ``epsilon * temperature`` and ``temperature``, or use the method ``"softmax"``.

    Parameters
    ----------
    logits : (..., H) array
        One for each state, with the newest last.
    epsilon : float in [0, 1]
    temperature : float
    method : {"clamp", "euclidean", "softmax"}
        With s = logits / temperature,
        ``"clamp"`` clamps the last entry of s to [epsilon, 1], and projects the others on the
        simplex whose sum is what remains. ``"euclidean"`` is the nearest point to s that meets
        the constraints. ``"softmax"`` is (1 − epsilon)·softmax(s), plus epsilon on the last entry.

    Returns
    -------
    weights : (..., H) array
    """
    options = check_identity_options(epsilon, temperature, method)
    return _by_blocks(lambda z: reference.identity_preserving(z, *options), _check_rows(logits))


def project_identity_preserving_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    epsilon: float = 0.1,
    temperature: float = 1.0,
    *,
    method: str = "clamp",
) -> Array:
    """The backward pass of `project_identity_preserving`.

    Under ``"clamp"``, a last weight of exactly `epsilon` or 1 gets no gradient.

    Returns
    -------
    grad_logits : (..., H) array
    """
    rows, options = _check_rows(logits), check_identity_options(epsilon, temperature, method)
    grad = as_gradient("grad", grad, rows.shape, rows.dtype)
    return _by_blocks(
        lambda g, z: reference.identity_preserving_backward(g, z, *options), grad, rows
    )


def project_doubly_stochastic(
    logits: ArrayLike, iterations: int = 10, temperature: float = 1.0, *, backend: str = "auto"
) -> Array:
    """`sinkhorn` of logits / temperature in the convention ``"plain"``, at any size.

    Parameters
    ----------
    logits : (..., n, n) array
        For (C, C, H) logits over a history, use `project_matrix_mixing`.
    iterations : int
    temperature : float
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    weights : (..., n, n) array
        Columns sum to 1, and rows as nearly as the iterations allow.
    """
    place = open_place(backend, logits)
    z, convention = _check_matrices(logits, place), Convention(iterations=iterations)
    weights = iterate(_divide(z, _check_temperature(temperature)), convention, backend)
    return place.give(cast(weights, z.dtype))


def project_doubly_stochastic_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    iterations: int = 10,
    temperature: float = 1.0,
    *,
    backend: str = "auto",
) -> Array:
    """The backward pass of `project_doubly_stochastic`, in O(n² + iterations·n) memory.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    place, temperature = open_place(backend, logits), _check_temperature(temperature)
    z, convention = _check_matrices(logits, place), Convention(iterations=iterations)
    grad_s = iterate_backward(grad, _divide(z, temperature), convention, backend)
    return place.give(cast(_divide(grad_s, temperature), z.dtype))


@quiet
def project_birkhoff(logits: ArrayLike, temperature: float = 1.0) -> Array:
    """The limit of `project_doubly_stochastic`: all rows and columns sum to 1, to rounding.

    Parameters
    ----------
    logits : (..., n, n) array
        −inf masks an entry.
    temperature : float

    Returns
    -------
    weights : (..., n, n) array
        A matrix is NaN if its masks admit no solution. It may also be NaN if
        logits / temperature spans more than a million.
    """
    z, temperature = _check_matrices(logits), _check_temperature(temperature)
    return cast(birkhoff(_as_float64_batch(z) / temperature), z.dtype).reshape(z.shape)


@quiet
def project_birkhoff_backward(
    grad: ArrayLike, logits: ArrayLike, temperature: float = 1.0
) -> Array:
    """The backward pass of `project_birkhoff`: that of the limit, and not of any iteration.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    z, temperature = _check_matrices(logits), _check_temperature(temperature)
    grad = as_gradient("grad", grad, z.shape, z.dtype)
    grad_s = birkhoff_backward(_as_float64_batch(grad), _as_float64_batch(z) / temperature)
    return cast(grad_s / temperature, z.dtype).reshape(z.shape)


@quiet
def project_matrix_mixing(
    logits: ArrayLike, iterations: int = 10, temperature: float = 1.0
) -> Array:
    """Project logits onto weights that mix both channels and states, for `mix_history_matrix`.

    From exp(logits / temperature), each iteration makes every output channel's weights sum to 1
    over (input, state), and then every input channel's over (output, state).

    Parameters
    ----------
    logits : (C, C, H) array
        Indexed by output channel, input channel and state, the oldest first.
    iterations : int
    temperature : float

    Returns
    -------
    weights : (C, C, H) array
    """
    z = _check_mixing_logits(logits)
    options = _check_iterations(iterations), _check_temperature(temperature)
    return cast(reference.matrix_mixing(cast(z, FLOAT64), *options), z.dtype)


@quiet
def project_matrix_mixing_backward(
    grad: ArrayLike, logits: ArrayLike, iterations: int = 10, temperature: float = 1.0
) -> Array:
    """The backward pass of `project_matrix_mixing`.

    Returns
    -------
    grad_logits : (C, C, H) array
    """
    z = _check_mixing_logits(logits)
    options = _check_iterations(iterations), _check_temperature(temperature)
    grad = as_gradient("grad", grad, z.shape, FLOAT64)
    return cast(reference.matrix_mixing_backward(grad, cast(z, FLOAT64), *options), z.dtype)


def check_identity_options(
    epsilon: float, temperature: float, method: str
) -> tuple[float, float, str]:
    """Check and return the options of `project_identity_preserving`."""
    return (
        check_number("epsilon", epsilon, maximum=1),
        _check_temperature(temperature),
        check_choice("method", method, IDENTITY_METHODS),
    )


def _check_temperature(temperature: float) -> float:
    return check_number("temperature", temperature, positive=True)


def _check_iterations(iterations: int) -> int:
    return check_integer("iterations", iterations, minimum=1)


def _check_rows(logits: ArrayLike) -> Array:
    rows = as_computed("logits", logits)
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"logits: expected shape (..., H) with H >= 1, got {rows.shape}")
    return rows


def _check_matrices(logits: ArrayLike, place: Place = HOST) -> Array:
    z = as_computed("logits", logits, place.take)
    if z.ndim == 3 and z.shape[0] == z.shape[1] != z.shape[2]:
        raise ValueError(
            f"logits: expected square matrices, shape (..., n, n), got {z.shape}; "
            "for logits of shape (C, C, H), use project_matrix_mixing"
        )
    return check_square("logits", z)


def _check_mixing_logits(logits: ArrayLike) -> Array:
    z = as_computed("logits", logits)
    if z.ndim != 3 or z.shape[0] != z.shape[1] or z.size == 0:
        raise ValueError(f"logits: expected shape (C, C, H) with C, H >= 1, got {z.shape}")
    return z


def _as_float64_batch(array: Array) -> Array:
    return cast(array, FLOAT64).reshape(-1, *array.shape[-2:])


def _divide(array: Array, temperature: float) -> Array:
    """Divide by the temperature in float64, so that large logits keep their differences."""
    return array if temperature == 1 else place_of(array).divide(array, temperature)


@quiet
def _by_blocks(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply `function` to the arrays' rows, a block at a time and in float64.

    The result has the shape and the type of the first array.
    """
    out, entries = np.empty_like(arrays[0]), arrays[0].shape[-1]
    out_rows, *rows = (array.reshape(-1, entries) for array in (out, *arrays))
    step = _BLOCK_VALUES // entries + 1
    order: Literal["C", "F"] = "F" if entries <= _SHORT_ROW else "C"
    for start in range(0, len(out_rows), step):
        block = slice(start, start + step)
        out_rows[block] = function(*(array[block].astype(FLOAT64, order) for array in rows))
    return out
