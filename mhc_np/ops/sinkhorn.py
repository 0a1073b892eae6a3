"""The public functions for Sinkhorn's iteration."""

from dataclasses import replace

from mhc_np.arrays import Array, ArrayLike
from mhc_np.backend import Backend
from mhc_np.checks import check_integer
from mhc_np.conventions import Convention, ConventionLike, as_convention, cached_per_convention
from mhc_np.ops.backends import has_many_steps, select_backend
from mhc_np.ops.inputs import as_gradient, as_square
from mhc_np.ops.places import open_place, place_of


def sinkhorn(
    logits: ArrayLike,
    iterations: int | None = None,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """Normalise the rows and the columns of exp(logits) in turn (Eq. 9).

    The count of iterations is fixed. Only the sums along the axis normalised last are sure to be
    1: at the logits of trained models, the others are often off by a few percent.

    Parameters
    ----------
    logits : (..., n, n) array
        −inf masks an entry.
    iterations : int, optional
        By default, the convention's count.
    convention : str or Convention
        Its `res_clamp` applies, and its `residual` is not looked at.
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    (..., n, n) array
    """
    place = open_place(backend, logits)
    z = as_square("logits", logits, place)
    return place.give(iterate(z, as_convention_with(iterations, convention), backend))


def sinkhorn_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    iterations: int | None = None,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """The backward pass of `sinkhorn`: the exact derivative of its iterations, guards included.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    place = open_place(backend, logits)
    z = as_square("logits", logits, place)
    return place.give(
        iterate_backward(grad, z, as_convention_with(iterations, convention), backend)
    )


def iterate(z: Array, convention: Convention, backend: str) -> Array:
    """Run `sinkhorn` on checked logits. The result is not yet given to the user."""
    chosen = _select(backend, z, convention)
    result = chosen.sinkhorn(chosen.clamp(one_token_axis(z), convention.res_clamp), convention)
    return result if z.ndim == 3 else result.reshape(z.shape)


def iterate_backward(grad: ArrayLike, z: Array, convention: Convention, backend: str) -> Array:
    """Run `sinkhorn_backward` on checked logits. The result is not yet given to the user."""
    grad = one_token_axis(as_gradient("grad", grad, z.shape, z.dtype, place_of(z)))
    chosen = _select(backend, z, convention)
    matrices, limit = one_token_axis(z), convention.res_clamp
    grad_clamped = chosen.sinkhorn_backward(grad, chosen.clamp(matrices, limit), convention)
    return chosen.clamp_backward(grad_clamped, matrices, limit).reshape(z.shape)


def as_convention_with(iterations: int | None, convention: ConventionLike) -> Convention:
    """Look up the convention, and replace its count of iterations if one is given."""
    convention = as_convention(convention)
    if iterations is None:
        return convention
    return _with_iterations(convention, check_integer("iterations", iterations, minimum=1))


@cached_per_convention
def _with_iterations(convention: Convention, iterations: int) -> Convention:
    """Replace the count. The result is cached, because backends key their own caches on it."""
    return replace(convention, iterations=iterations)


def _select(name: str, z: Array, convention: Convention) -> Backend:
    return select_backend(name, z, has_many_steps(z.size, convention, is_sinkhorn=True))


def one_token_axis(matrices: Array) -> Array:
    return matrices if matrices.ndim == 3 else matrices.reshape(-1, *matrices.shape[-2:])
