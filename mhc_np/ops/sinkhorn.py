"""Sinkhorn's iteration."""

from dataclasses import replace

from mhc_np.arrays import Array, ArrayLike, as_gradient
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.backends import Backend, select_backend, sinkhorn_work
from mhc_np.ops.inputs import as_square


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
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    (..., n, n) array
    """
    z, rules = _check(logits, iterations, convention)
    chosen = _select(backend, z, rules)
    return chosen.sinkhorn(_one_token_axis(z), rules).reshape(z.shape)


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
    z, rules = _check(logits, iterations, convention)
    grad = as_gradient("grad", grad, z.shape, z.dtype)
    chosen = _select(backend, z, rules)
    grad_logits = chosen.sinkhorn_backward(_one_token_axis(grad), _one_token_axis(z), rules)
    return grad_logits.reshape(z.shape)


def _check(
    logits: ArrayLike, iterations: int | None, convention: ConventionLike
) -> tuple[Array, Convention]:
    z, rules = as_square("logits", logits), as_convention(convention)
    return z, rules if iterations is None else replace(rules, iterations=iterations)


def _select(name: str, z: Array, convention: Convention) -> Backend:
    """On large matrices, NumPy's vectorised exp outruns the general kernel."""
    return select_backend(name, sinkhorn_work(z.size, convention) if z.shape[-1] < 32 else 0)


def _one_token_axis(matrices: Array) -> Array:
    return matrices.reshape(-1, *matrices.shape[-2:])
