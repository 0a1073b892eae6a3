"""Sinkhorn's iteration."""

from dataclasses import replace

from mhc_np.arrays import Array, ArrayLike
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.backends import Backend, select_backend, sinkhorn_work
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
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    (..., n, n) array
    """
    place = open_place(backend, logits)
    z = as_square("logits", logits, place)
    return place.give(iterate(z, _rules(iterations, convention), backend))


def sinkhorn_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    iterations: int | None = None,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """The exact derivative of the iterations that `sinkhorn` ran, guards included.

    Returns
    -------
    grad_logits : (..., n, n) array
    """
    place = open_place(backend, logits)
    z = as_square("logits", logits, place)
    return place.give(iterate_backward(grad, z, _rules(iterations, convention), backend))


def iterate(z: Array, convention: Convention, backend: str) -> Array:
    """`sinkhorn` of checked logits, with the result left in their place."""
    return _select(backend, z, convention).sinkhorn(_one_token_axis(z), convention).reshape(z.shape)


def iterate_backward(grad: ArrayLike, z: Array, convention: Convention, backend: str) -> Array:
    grad = _one_token_axis(as_gradient("grad", grad, z.shape, z.dtype, place_of(z)))
    chosen = _select(backend, z, convention)
    return chosen.sinkhorn_backward(grad, _one_token_axis(z), convention).reshape(z.shape)


def _rules(iterations: int | None, convention: ConventionLike) -> Convention:
    rules = as_convention(convention)
    return rules if iterations is None else replace(rules, iterations=iterations)


def _select(name: str, z: Array, convention: Convention) -> Backend:
    """On large matrices, NumPy's vectorised exp outruns the general kernel."""
    return select_backend(name, z, sinkhorn_work(z.size, convention) if z.shape[-1] < 32 else 0)


def _one_token_axis(matrices: Array) -> Array:
    return matrices.reshape(-1, *matrices.shape[-2:])
