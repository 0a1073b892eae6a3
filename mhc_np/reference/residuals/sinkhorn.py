"""Sinkhorn's iteration (Eq. 9) and its exact derivative.

The matrix is held as the logarithms of its entries, in float64. An entry far too small for a
float can grow back over the iterations, so it must not underflow. Rows are normalised first: for a
convention that begins with the columns, the matrix is transposed on the way in and out.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, active_guard, entry_eps, shift_of
from mhc_np.reference import float_range

ROW, COLUMN = -1, -2  # the axis that a row's sum, or a column's, runs along
MATRIX = ROW, COLUMN


class Divisor(NamedTuple):
    """What a normalisation divides each row or column by: its sum, after the convention's guard."""

    value: Array
    slope: Array | float  # the derivative of `value` with respect to the sum


def sinkhorn(logits: Array, convention: Convention) -> Array:
    """From exp(logits), make rows and columns sum to 1 in turn. An undefined matrix is all NaN."""
    log_p = start(first_axis_as_rows(logits, convention).astype(np.float64), convention)
    for axis in later_axes(convention):
        log_p, _ = normalise(log_p, axis, convention)
    undefined = np.isnan(log_p).any(MATRIX, keepdims=True)
    p = np.where(undefined, np.nan, np.exp(log_p))
    return first_axis_as_rows(p, convention).astype(logits.dtype, order="C")


def sinkhorn_backward(grad: Array, logits: Array, convention: Convention) -> Array:
    """Run the iteration again, keeping only its divisors, and then undo it step by step."""
    z = first_axis_as_rows(logits, convention).astype(np.float64)
    log_p, steps = start(z, convention), []
    for axis in later_axes(convention):
        log_p, divisor = normalise(log_p, axis, convention)
        steps.append((axis, divisor))

    # g is the gradient of log p. A step is log p' = log p − log divisor(Σ p), and the derivative
    # of that last term with respect to log p is slope · p'.
    g = first_axis_as_rows(grad, convention) * np.exp(log_p)
    for axis, divisor in reversed(steps):
        g -= divisor.slope * np.exp(log_p) * g.sum(axis, keepdims=True)
        log_p += np.log(divisor.value)
    g = start_backward(g, z, convention)
    return first_axis_as_rows(g, convention).astype(logits.dtype, order="C")


def start(z: Array, convention: Convention) -> Array:
    """Take exp of the logits and normalise the rows once. Returns the logarithm of the result."""
    shifted, divisor = _first_step(z, convention)
    if entry_eps(convention):
        return np.log(np.exp(shifted) / divisor.value + entry_eps(convention))
    if active_guard(convention) == "none":
        # The next step cancels any factor on a column, so bring each clear of underflow.
        shifted = float_range.shift_rows_then_columns(z)
    return shifted - np.log(divisor.value)


def start_backward(g: Array, z: Array, convention: Convention) -> Array:
    """The gradient of the logits, from g, that of the result of `start`."""
    shifted, divisor = _first_step(z, convention)
    p = np.exp(shifted) / divisor.value
    if entry_eps(convention):
        g = g * (p / (p + entry_eps(convention)))
    g = g - divisor.slope * p * g.sum(ROW, keepdims=True)
    if shift_of(convention) == "none":
        return g

    # Under a guard the shift does not cancel, so the maximum has a gradient. Ties share it.
    axis = ROW if shift_of(convention) == "row" else MATRIX
    is_max = shifted == 0
    return g - is_max / is_max.sum(axis, keepdims=True) * g.sum(axis, keepdims=True)


def normalise(log_p: Array, axis: int, convention: Convention) -> tuple[Array, Divisor]:
    """Divide each row or column by its guarded sum. Returns the new log p, and the divisor."""
    divisor = _divisor(log_p, axis, active_guard(convention), convention.eps)
    return log_p - np.log(divisor.value), divisor


def later_axes(convention: Convention) -> Iterator[int]:
    """The axis of each normalisation after the one in `start`."""
    return (COLUMN if step % 2 else ROW for step in range(1, 2 * convention.iterations))


def first_axis_as_rows(matrices: Array, convention: Convention) -> Array:
    """Transpose the matrices if the convention normalises columns first. It is its own inverse."""
    return matrices if convention.first == "row" else matrices.mT


def _first_step(z: Array, convention: Convention) -> tuple[Array, Divisor]:
    """The logits less their shift, and the divisor of the first normalisation."""
    if shift_of(convention) == "none":
        shifted = float_range.lower_large_rows(z)
    else:
        shifted = z - z.max(ROW if shift_of(convention) == "row" else MATRIX, keepdims=True)
    guard = "none" if convention.start == "softmax" else active_guard(convention)
    return shifted, _divisor(shifted, ROW, guard, convention.eps)


def _divisor(log_p: Array, axis: int, guard: str, eps: float) -> Divisor:
    total = np.exp(log_p).sum(axis, keepdims=True)
    if guard == "add":
        return Divisor(total + eps, 1.0)
    if guard == "max":
        return Divisor(np.maximum(total, eps), total > eps)
    return Divisor(total, 1.0)


# Sinkhorn as a residual constraint.


def logit_count(n: int) -> int:
    return n * n


def forward(z_res: Array, n: int, convention: Convention) -> Array:
    return sinkhorn(z_res.reshape(len(z_res), n, n), convention)


def backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return sinkhorn_backward(grad, z_res.reshape(grad.shape), convention).reshape(z_res.shape)


def initial_logits(h_res: Array) -> Array:
    return np.log(h_res).ravel()
