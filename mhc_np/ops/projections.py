"""The public projections of logits onto matrices whose rows and columns sum to 1."""

from types import ModuleType

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_computed, as_float, cast, compute_type
from mhc_np.checks import check_integer, check_temperature
from mhc_np.conventions import Convention
from mhc_np.ops.backends import (
    MANY_STEPS,
    REFERENCE,
    has_many_steps,
    select_backend,
    select_kernels,
)
from mhc_np.ops.inputs import as_gradient, check_square
from mhc_np.ops.places import HOST, Place, open_place, place_of
from mhc_np.ops.sinkhorn import as_convention_with, iterate, iterate_backward, one_token_axis
from mhc_np.reference import matrix_mixing
from mhc_np.reference.residuals import birkhoff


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
    place, temperature = open_place(backend, logits), check_temperature(temperature)
    z, convention = _check_matrices(logits, place), _plain_with(iterations)
    if kernels := _sinkhorn_kernels(backend, z, convention):
        return kernels.tempered(convention, temperature, one_token_axis(z)).reshape(z.shape)
    return place.give(cast(iterate(_divide(z, temperature), convention, backend), z.dtype))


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
    z, convention = _check_matrices(logits, place), _plain_with(iterations)
    if kernels := _sinkhorn_kernels(backend, z, convention):
        arrays = map(one_token_axis, (as_gradient("grad", grad, z.shape, z.dtype), z))
        return kernels.tempered(convention, temperature, *arrays).reshape(z.shape)
    grad_s = iterate_backward(grad, _divide(z, temperature), convention, backend)
    return place.give(cast(_divide(grad_s, temperature), z.dtype))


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
    z, temperature = _check_matrices(logits), check_temperature(temperature)
    return _solver(backend, z).tempered(one_token_axis(z), temperature).reshape(z.shape)


def project_birkhoff_backward(
    grad: ArrayLike, logits: ArrayLike, temperature: float = 1.0, *, backend: str = "auto"
) -> Array:
    """The backward pass of `project_birkhoff`: that of the limit, and not of any iteration.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    z, temperature = _check_matrices(logits), check_temperature(temperature)
    arrays = map(one_token_axis, (as_gradient("grad", grad, z.shape, z.dtype), z))
    return _solver(backend, z).tempered_backward(*arrays, temperature).reshape(z.shape)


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
    z, convention = _check_mixing_logits(logits), _plain_with(iterations)
    temperature = check_temperature(temperature)
    if kernels := _mixing_kernels(backend, z, convention):
        return kernels.project(None, z, convention, temperature)
    weights = matrix_mixing.matrix_mixing(cast(z, FLOAT64), iterations, temperature)
    return cast(weights, compute_type(z.dtype))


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
    z, convention = _check_mixing_logits(logits), _plain_with(iterations)
    temperature, dtype = check_temperature(temperature), compute_type(z.dtype)
    if kernels := _mixing_kernels(backend, z, convention):
        grad = as_gradient("grad", grad, z.shape, dtype)
        return kernels.project(grad, z, convention, temperature)
    wide = as_gradient("grad", grad, z.shape, FLOAT64), cast(z, FLOAT64)
    return cast(matrix_mixing.matrix_mixing_backward(*wide, iterations, temperature), dtype)


def _plain_with(iterations: int) -> Convention:
    return as_convention_with(check_integer("iterations", iterations, minimum=1), "plain")


def _sinkhorn_kernels(backend: str, z: Array, convention: Convention) -> ModuleType | None:
    """The CPU kernels, which take a temperature themselves, or None for another backend."""
    chosen = select_backend(backend, z, has_many_steps(z.size, convention, is_sinkhorn=True))
    if chosen is REFERENCE or place_of(z) is not HOST:
        return None
    return select_kernels("numba", "residuals.sinkhorn", True)


def _mixing_kernels(backend: str, z: Array, convention: Convention) -> ModuleType | None:
    wants_kernels = has_many_steps(z.size, convention, is_sinkhorn=True)
    return select_kernels(backend, "residuals.matrix_mixing", wants_kernels)


def _solver(backend: str, z: Array) -> ModuleType:
    """The module that finds Sinkhorn's limit: the kernels' or the reference's."""
    wants_kernels = z.size * birkhoff.COST_IN_STEPS >= MANY_STEPS
    return select_kernels(backend, "residuals.birkhoff", wants_kernels) or birkhoff


def _check_matrices(logits: ArrayLike, place: Place = HOST) -> Array:
    z = as_computed("logits", logits, place.take)
    if z.ndim == 3 and z.shape[0] == z.shape[1] != z.shape[2]:
        raise ValueError(
            f"logits: expected square matrices, shape (..., n, n), got {z.shape}; "
            "for logits of shape (C, C, H), use project_matrix_mixing"
        )
    return check_square("logits", z)


def _check_mixing_logits(logits: ArrayLike) -> Array:
    z = as_float("logits", logits)
    if z.ndim != 3 or z.shape[0] != z.shape[1] or z.size == 0:
        raise ValueError(f"logits: expected shape (C, C, H) with C, H >= 1, got {z.shape}")
    return z


def _divide(array: Array, temperature: float) -> Array:
    """Divide by the temperature in float64, so that large logits keep their differences."""
    return array if temperature == 1 else place_of(array).divide(array, temperature)
