"""Helpers that keep the formulas right for values from 1e-30 to 1e30.

None of this changes a result on ordinary inputs. "Range" in docs/backends.md states the promise.
"""

import functools
from collections.abc import Callable

import numpy as np

from mhc_np.arrays import FLOAT64, Array
from mhc_np.conventions import Convention

# A token or a scale below this is "tiny": times a weight or a gradient of 1e-30, it comes close to
# float32's smallest number, 1e-38. A later factor might make the lost product large again.
TINY = 1e-5
# The squares of a smaller norm have lost their digits even in float64.
SMALLEST_FLOAT64_NORM = 1e-154
# exp of this is finite in float64, and so large that adding an eps to it changes nothing.
LARGEST_EXPONENT = 300.0
# exp of this adds nothing to a row's sum that is at least 1.
_LOWEST_COLUMN = -80.0

Forward = Callable[[Array, Array, Array, Convention], Array]
Gradients = tuple[Array, Array, Array]
Backward = Callable[[Array, Array, Array, Array, Convention], Gradients]


def mean_square(v: Array) -> Array:
    """The mean square of each row, in float64.

    An overflow gives NaN, because v / inf would look like a valid token of zeros.
    """
    return overflow_as_nan(np.square(v, dtype=np.float64).mean(-1, keepdims=True))


def underflowed_norm_as_nan(r: Array, mean_square: Array) -> Array:
    """Replace the norm r by NaN where it was computed from squares that underflowed."""
    return np.where((r < SMALLEST_FLOAT64_NORM) & (mean_square > 0), np.nan, r)


def overflow_as_nan(values: Array) -> Array:
    """Replace infinities by NaN, so that an overflow to −inf is not mistaken for a mask."""
    return np.where(np.isinf(values), np.nan, values)


def lower_large_rows(z: Array) -> Array:
    """Shift down each row whose exp might overflow. Normalising the row cancels the shift."""
    top = z.max(-1, keepdims=True)
    return np.where(top > LARGEST_EXPONENT, z - top + LARGEST_EXPONENT, z)


def shift_rows_then_columns(z: Array) -> Array:
    """Subtract each row's maximum and then each column's, losing nothing in between.

    In a column of −1e30 the first subtraction rounds the rows' maxima away, so what it lost
    (Knuth's two-sum) is added back after the second. Working on z / 2 avoids overflow.
    """
    half = z / 2
    top = half.max(-1, keepdims=True)
    rounded = half - top
    subtracted = half - rounded
    lost = np.where(np.isfinite(rounded), (half - (rounded + subtracted)) + (subtracted - top), 0)
    shifted = (rounded - rounded.max(-2, keepdims=True)) + lost
    return 2 * (shifted - shifted.max(-2, keepdims=True))


def near_zero_for_sinkhorn(z: Array) -> Array:
    """Logits with the same plain Sinkhorn, in which no row and no column lies far from 0.

    The first step cancels a shift of a row, and does not see a very low column. The second cancels
    a shift of that column.
    """
    tops = (z - z.max(-1, keepdims=True)).max(-2, keepdims=True)
    return shift_rows_then_columns(z) + np.maximum(tops, _LOWEST_COLUMN)


def tiny_tokens_in_float64(project: Forward) -> Forward:
    """Decorate `project` so that it recomputes the results of tiny tokens in float64."""

    @functools.wraps(project)
    def in_range(x: Array, weight: Array, scale: Array, convention: Convention) -> Array:
        result, tiny = project(x, weight, scale, convention), _tiny_tokens(x, scale)
        if tiny.any():
            result[tiny] = project(
                _to_float64(x[tiny]), _to_float64(weight), _to_float64(scale), convention
            )
        return result

    return in_range


def tiny_tokens_in_float64_backward(project_backward: Backward) -> Backward:
    """Decorate `project_backward` so that it computes the gradients of tiny tokens in float64.

    Each token must enter the parameters' gradients once, so the first pass leaves the tiny ones
    out.
    """

    @functools.wraps(project_backward)
    def in_range(
        grad: Array, x: Array, weight: Array, scale: Array, convention: Convention
    ) -> Gradients:
        tiny = _tiny_tokens(x, scale)
        if not tiny.any():
            grad_x, grad_weight, grad_scale = project_backward(grad, x, weight, scale, convention)
            return grad_x, grad_weight, grad_scale.astype(x.dtype)

        # A token of ones with no gradient adds nothing. It stands in for each tiny one, because
        # BLAS would round the other tokens differently in a batch of another size.
        others = np.where(tiny[:, None], 0, grad), np.where(tiny[:, None, None], 1, x)
        grad_x, grad_weight, grad_scale = project_backward(*others, weight, scale, convention)
        grad_x[tiny], more_weight, more_scale = project_backward(
            _to_float64(grad[tiny]),
            _to_float64(x[tiny]),
            _to_float64(weight),
            _to_float64(scale),
            convention,
        )
        grad_weight += more_weight
        return grad_x, grad_weight, (grad_scale + more_scale).astype(x.dtype)

    return in_range


def _tiny_tokens(x: Array, scale: Array) -> Array:
    """True for each float32 token whose root mean square is tiny, and for all if a scale is."""
    if x.dtype == FLOAT64:
        return np.zeros(len(x), bool)
    sizes = np.sqrt(np.einsum("tic,tic->t", x, x, dtype=np.float64) / (x.shape[1] * x.shape[2]))
    return _is_tiny(sizes) | _is_tiny(np.abs(scale)).any()


def _is_tiny(sizes: Array) -> Array:
    return (sizes > 0) & (sizes < TINY)


def _to_float64(array: Array) -> Array:
    return array.astype(np.float64)
