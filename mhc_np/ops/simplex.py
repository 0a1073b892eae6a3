"""The public projections of rows of logits onto weights that sum to 1."""

from typing import Literal

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_float, compute_type, quiet
from mhc_np.checks import check_choice, check_number, check_temperature
from mhc_np.ops.backends import select_kernels
from mhc_np.ops.inputs import as_gradient
from mhc_np.reference import projections as reference

# The default method of each projection comes first.
SIMPLEX_METHODS = "euclidean", "softmax"
IDENTITY_METHODS = "clamp", "euclidean", "softmax"
_BLOCK_VALUES = 2**15  # temporaries of this size stay in the cache
# NumPy is slow along a short contiguous axis, so rows up to this long are stored column by column.
_SHORT_ROW = 64
_MANY_LOGITS = 2**12  # from which "auto" takes the kernel

Options = tuple[float | None, float, str]  # epsilon, or None for no floor; temperature; method


def project_simplex(
    logits: ArrayLike,
    temperature: float = 1.0,
    *,
    method: str = "euclidean",
    backend: str = "auto",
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
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    weights : (..., H) array
        Zeros are exact.
    """
    return project(None, _check_rows(logits), check_simplex_options(temperature, method), backend)


def project_simplex_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    temperature: float = 1.0,
    *,
    method: str = "euclidean",
    backend: str = "auto",
) -> Array:
    """The backward pass of `project_simplex`. An entry whose weight is 0 gets no gradient.

    Returns
    -------
    grad_logits : (..., H) array
    """
    rows, options = _check_rows(logits), check_simplex_options(temperature, method)
    return project(_check_gradient(grad, rows), rows, options, backend)


def project_identity_preserving(
    logits: ArrayLike,
    epsilon: float = 0.1,
    temperature: float = 1.0,
    *,
    method: str = "clamp",
    backend: str = "auto",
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
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    weights : (..., H) array
    """
    options = check_identity_options(epsilon, temperature, method)
    return project(None, _check_rows(logits), options, backend)


def project_identity_preserving_backward(
    grad: ArrayLike,
    logits: ArrayLike,
    epsilon: float = 0.1,
    temperature: float = 1.0,
    *,
    method: str = "clamp",
    backend: str = "auto",
) -> Array:
    """The backward pass of `project_identity_preserving`.

    Under ``"clamp"``, a last weight of exactly `epsilon` or 1 gets no gradient.

    Returns
    -------
    grad_logits : (..., H) array
    """
    rows, options = _check_rows(logits), check_identity_options(epsilon, temperature, method)
    return project(_check_gradient(grad, rows), rows, options, backend)


def project(
    grad: Array | None, rows: Array, options: Options, backend: str, wants_kernel: bool = False
) -> Array:
    """The weights of checked rows or, given the weights' gradient, that of the rows."""
    shape = -1, rows.shape[-1]
    grad = None if grad is None else grad.reshape(shape)
    kernels = select_kernels(backend, "simplex", wants_kernel or rows.size >= _MANY_LOGITS)
    run = kernels.project if kernels else _project_by_blocks
    return run(grad, rows.reshape(shape), *options).reshape(rows.shape)


def check_simplex_options(temperature: float, method: str) -> Options:
    """Check and return the options of `project_simplex`."""
    return None, check_temperature(temperature), check_choice("method", method, SIMPLEX_METHODS)


def check_identity_options(
    epsilon: float, temperature: float, method: str
) -> tuple[float, float, str]:
    """Check and return the options of `project_identity_preserving`."""
    return (
        check_number("epsilon", epsilon, maximum=1),
        check_temperature(temperature),
        check_choice("method", method, IDENTITY_METHODS),
    )


def _check_rows(logits: ArrayLike) -> Array:
    rows = as_float("logits", logits)
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"logits: expected shape (..., H) with H >= 1, got {rows.shape}")
    return rows


def _check_gradient(grad: ArrayLike, rows: Array) -> Array:
    return as_gradient("grad", grad, rows.shape, compute_type(rows.dtype))


@quiet
def _project_by_blocks(
    grad: Array | None, rows: Array, epsilon: float | None, temperature: float, method: str
) -> Array:
    """Run the reference in float64, on a block of rows at a time."""
    out, entries = np.empty(rows.shape, compute_type(rows.dtype)), rows.shape[1]
    step = _BLOCK_VALUES // entries + 1
    order: Literal["C", "F"] = "F" if entries <= _SHORT_ROW else "C"
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        z = rows[block].astype(FLOAT64, order)
        if grad is None:
            out[block] = reference.project(z, epsilon, temperature, method)
        else:
            g = grad[block].astype(FLOAT64, order)
            out[block] = reference.project_backward(g, z, epsilon, temperature, method)
    return out
