"""Sinkhorn's iteration (Eq. 9) and its exact derivative.

The matrix is held as the logarithms of its entries, in float64. An entry far too small for a
float can grow back over the iterations, and this way it does.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention

ROW, COLUMN = -1, -2  # the axis that a row's sum, or a column's, runs along


class Step(NamedTuple):
    """One normalisation."""

    axis: int
    divisor: Array
    slope: Array | float  # the derivative of the divisor by the sum


def sinkhorn(logits: Array, convention: Convention) -> Array:
    z = first_axis_as_rows(logits, convention).astype(np.float64)
    log_p, _ = deque(normalisations(z, convention), maxlen=1).pop()
    undefined = np.isnan(log_p).any(axis=(ROW, COLUMN), keepdims=True)
    p = np.where(undefined, np.nan, np.exp(log_p))
    return first_axis_as_rows(p, convention).astype(logits.dtype, order="C")


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    z = first_axis_as_rows(logits, convention).astype(np.float64)
    matrices, (first, *later) = zip(*normalisations(z, convention), strict=True)
    log_p = matrices[-1]  # they are all one array, which each step changed in place

    # g is the gradient by log p. A step is log p' = log p − log divisor(Σ p), and the derivative
    # of that last term by log p is slope · p'.
    g = first_axis_as_rows(grad, convention) * np.exp(log_p)
    for step in reversed(later):
        g -= step.slope * np.exp(log_p) * g.sum(step.axis, keepdims=True)
        log_p += np.log(step.divisor)

    shifted = z - z.max(ROW, keepdims=True)
    p = np.exp(shifted) / first.divisor
    if convention.start == "softmax" and convention.eps > 0:
        g *= p / (p + convention.eps)
    g -= first.slope * p * g.sum(ROW, keepdims=True)

    # Under a guard the shift does not cancel, so the maximum has a gradient. Ties share it.
    is_max = shifted == 0
    g -= is_max / is_max.sum(ROW, keepdims=True) * g.sum(ROW, keepdims=True)
    return first_axis_as_rows(g, convention).astype(logits.dtype, order="C")


def normalisations(z: Array, convention: Convention) -> Iterator[tuple[Array, Step]]:
    """Yield each step, rows first, with the logarithm of the matrix that it leaves."""
    guard = convention.guard if convention.eps > 0 else "none"
    softmax = convention.start == "softmax"

    shifted = z - z.max(ROW, keepdims=True)
    step = _normalisation(shifted, ROW, "none" if softmax else guard, convention.eps)
    if softmax and convention.eps > 0:
        log_p = np.log(np.exp(shifted) / step.divisor + convention.eps)
    elif guard == "none":
        # The next step cancels any factor on a column, so lift each clear of underflow.
        log_p = _shift_rows_then_columns(z) - np.log(step.divisor)
    else:
        log_p = shifted - np.log(step.divisor)
    yield log_p, step

    for count in range(1, 2 * convention.iterations):
        step = _normalisation(log_p, COLUMN if count % 2 else ROW, guard, convention.eps)
        log_p -= np.log(step.divisor)
        yield log_p, step


def _normalisation(log_p: Array, axis: int, guard: str, eps: float) -> Step:
    total = np.exp(log_p).sum(axis, keepdims=True)
    if guard == "add":
        return Step(axis, total + eps, 1.0)
    if guard == "max":
        return Step(axis, np.maximum(total, eps), total > eps)
    return Step(axis, total, 1.0)


def _shift_rows_then_columns(z: Array) -> Array:
    """Subtract each row's maximum and then each column's, losing nothing in between.

    In a column of −1e30 the first subtraction rounds the rows' maxima away, so what it lost
    (Knuth's two-sum) is added back after the second. Halves cannot overflow.
    """
    half = z / 2
    top = half.max(ROW, keepdims=True)
    rounded = half - top
    subtracted = half - rounded
    lost = np.where(np.isfinite(rounded), (half - (rounded + subtracted)) + (subtracted - top), 0)
    shifted = (rounded - rounded.max(COLUMN, keepdims=True)) + lost
    return 2 * (shifted - shifted.max(COLUMN, keepdims=True))


def first_axis_as_rows(matrices: Array, convention: Convention) -> Array:
    return matrices if convention.first == "row" else matrices.mT
