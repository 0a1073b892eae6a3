"""The public projections of rows of logits onto weights that sum to 1."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, as_computed, quiet
from mhc_np.checks import check_choice, check_number, check_temperature
from mhc_np.ops.inputs import as_gradient
from mhc_np.reference import projections as reference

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
    rows, temperature = _check_rows(logits), check_temperature(temperature)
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
    rows, temperature = _check_rows(logits), check_temperature(temperature)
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
    rows = as_computed("logits", logits)
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"logits: expected shape (..., H) with H >= 1, got {rows.shape}")
    return rows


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
