"""Converts a weight from the layouts of other projects to this package's."""

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_computed, as_shaped, quiet
from mhc_np.checks import check_integer
from mhc_np.conventions import RESIDUALS, Convention
from mhc_np.ops.inputs import as_gradient
from mhc_np.reference.residuals import layouts_with


@quiet
def adapt_weight(
    weight: ArrayLike,
    n: int,
    *,
    transposed: bool = False,
    streams_last: bool = False,
    norm_weight: ArrayLike = None,
) -> Array:
    """Bring a layer's or a head's weight from another layout into this package's.

    Parameters
    ----------
    weight : (m, n·C) array
        m is the number of logits of a head, or of a layer with a built-in residual constraint.
    n : int
        The number of streams.
    transposed : bool
        The weight is (n·C, m), as in Liger.
    streams_last : bool
        Channel c of stream i is in column c·n + i, as in TransformerEngine, and not i·C + c.
    norm_weight : (n·C,) array, optional
        The norm's learned weight, in the order of the weight's columns, to fold in.

    Returns
    -------
    (m, n·C) array
    """
    rows, gain = _check_weights(weight, n, transposed, norm_weight)
    m, length = rows.shape
    if gain is not None:
        rows = rows * gain
    if streams_last:
        rows = rows.reshape(m, length // n, n).mT
    return rows.copy().reshape(m, length)


@quiet
def adapt_weight_backward(
    grad: ArrayLike,
    weight: ArrayLike,
    n: int,
    *,
    transposed: bool = False,
    streams_last: bool = False,
    norm_weight: ArrayLike = None,
) -> tuple[Array, Array | None]:
    """The backward pass of `adapt_weight`, with which a norm weight can be trained or checked.

    Returns
    -------
    grad_weight : array
        In the layout of `weight`.
    grad_norm_weight : (n·C,) array, or None if no `norm_weight` was given
    """
    rows, gain = _check_weights(weight, n, transposed, norm_weight)
    m, length = rows.shape
    grad_rows = as_gradient("grad", grad, rows.shape, rows.dtype)
    if streams_last:
        streams = grad_rows.reshape(m, n, length // n).swapaxes(0, 1)
        grad_rows = np.stack([*streams], -1).reshape(m, length)  # a transposing copy is far slower
    grad_gain = None
    if gain is not None:
        grad_gain = (grad_rows * rows).sum(0)
        grad_rows = grad_rows * gain
    return (grad_rows.T if transposed else grad_rows).copy(), grad_gain


def _check_weights(
    weight: ArrayLike, n: int, transposed: bool, norm_weight: ArrayLike
) -> tuple[Array, Array | None]:
    """Check the arguments. Returns the weight with a row for each logit, and the norm's weight."""
    array, n = as_computed("weight", weight), check_integer("n", n, minimum=1)
    rows = array.T if transposed else array
    if rows.ndim != 2 or rows.shape[1] % n or not _is_count_of_logits(len(rows), n):
        layout = "(n·C, m)" if transposed else "(m, n·C)"
        raise ValueError(
            f"weight: expected shape {layout}, where m counts the logits of a head or a layer "
            f"with {n} streams, got {array.shape}"
        )
    if norm_weight is None:
        return rows, None
    return rows, as_shaped("norm_weight", norm_weight, rows.shape[1:], rows.dtype, "(n·C,)")


def _is_count_of_logits(m: int, n: int) -> bool:
    """True if a head, or a layer with some built-in constraint, has m logits for n streams."""
    layouts = (found for r in RESIDUALS for found in layouts_with(m, Convention(residual=r)))
    return m == n or any(layout.n == n for layout in layouts)
