"""The public projections of logits onto matrices whose rows and columns sum to 1."""

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_computed, cast, quiet
from mhc_np.checks import check_choice, check_integer, check_temperature
from mhc_np.conventions import Convention
from mhc_np.ops.inputs import as_gradient, check_square
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.ops.sinkhorn import iterate, iterate_backward
from mhc_np.reference import matrix_mixing as reference
from mhc_np.reference.residuals.birkhoff import birkhoff, birkhoff_backward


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
    weights = iterate(_divide(z, check_temperature(temperature)), convention, backend)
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
    place, temperature = open_place(backend, logits), check_temperature(temperature)
    z, convention = _check_matrices(logits, place), Convention(iterations=iterations)
    grad_s = iterate_backward(grad, _divide(z, temperature), convention, backend)
    return place.give(cast(_divide(grad_s, temperature), z.dtype))


@quiet
def project_birkhoff(
    logits: ArrayLike, temperature: float = 1.0, *, backend: str = "auto"
) -> Array:
    """The limit of `project_doubly_stochastic`: all rows and columns sum to 1, to rounding.

    Parameters
    ----------
    logits : (..., n, n) array
        −inf masks an entry.
    temperature : float
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    weights : (..., n, n) array
        A matrix is NaN if its masks admit no solution. It may also be NaN if
        logits / temperature spans more than a million.
    """
    check_choice("backend", backend, ("auto", "numpy", "numba"))
    z, temperature = _check_matrices(logits), check_temperature(temperature)
    return cast(birkhoff(_as_float64_batch(z) / temperature), z.dtype).reshape(z.shape)


@quiet
def project_birkhoff_backward(
    grad: ArrayLike, logits: ArrayLike, temperature: float = 1.0, *, backend: str = "auto"
) -> Array:
    """The backward pass of `project_birkhoff`: that of the limit, and not of any iteration.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    check_choice("backend", backend, ("auto", "numpy", "numba"))
    z, temperature = _check_matrices(logits), check_temperature(temperature)
    grad = as_gradient("grad", grad, z.shape, z.dtype)
    grad_s = birkhoff_backward(_as_float64_batch(grad), _as_float64_batch(z) / temperature)
    return cast(grad_s / temperature, z.dtype).reshape(z.shape)


@quiet
def project_matrix_mixing(
    logits: ArrayLike, iterations: int = 10, temperature: float = 1.0, *, backend: str = "auto"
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
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    weights : (C, C, H) array
    """
    check_choice("backend", backend, ("auto", "numpy", "numba"))
    z = _check_mixing_logits(logits)
    options = _check_iterations(iterations), check_temperature(temperature)
    return cast(reference.matrix_mixing(cast(z, FLOAT64), *options), z.dtype)


@quiet
def project_matrix_mixing_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    iterations: int = 10,
    temperature: float = 1.0,
    *,
    backend: str = "auto",
) -> Array:
    """The backward pass of `project_matrix_mixing`.

    Returns
    -------
    grad_logits : (C, C, H) array
    """
    check_choice("backend", backend, ("auto", "numpy", "numba"))
    z = _check_mixing_logits(logits)
    options = _check_iterations(iterations), check_temperature(temperature)
    grad = as_gradient("grad", grad, z.shape, FLOAT64)
    return cast(reference.matrix_mixing_backward(grad, cast(z, FLOAT64), *options), z.dtype)


def _check_iterations(iterations: int) -> int:
    return check_integer("iterations", iterations, minimum=1)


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
