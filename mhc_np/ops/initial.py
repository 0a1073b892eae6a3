"""The parameters with which a layer begins its training."""

from typing import Any

import numpy as np
import numpy.typing as npt

from mhc_np.arrays import bfloat16, cast, is_float
from mhc_np.checks import check_integer
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.layout import join
from mhc_np.params import LayerParams
from mhc_np.reference.residuals import layout_of, residual_of

_INITIAL_SCALE = 0.01  # the paper's
# A single stream would need an h_pre of 1, which a sigmoid reaches only when it is saturated.
_LARGEST_PRE = 0.95


def init_params(
    n: int,
    width: int,
    *,
    layer_index: int = 0,
    rng: Any = None,
    dtype: npt.DTypeLike = np.float32,
    convention: ConventionLike = "plain",
) -> LayerParams:
    """Parameters that start close to a plain residual connection, with no gate saturated.

    h_pre sums to about 1: half is spread evenly, and half goes to stream ``layer_index % n``.
    h_post is about 1, and h_res about 0.9·I + 0.1/n. The favoured stream and the random weight
    tell apart streams that begin as copies. The scale is the paper's 0.01.

    Parameters
    ----------
    n, width : int
        The number of streams, and the width C of each.
    layer_index : int
        The layer's position in its stack.
    rng : numpy.random.Generator, seed or None
    dtype : float dtype
    convention : str or Convention
        Its `residual` decides the res logits. A user's own constraint is asked for its
        ``initial_logits(h_res)``. If it has no such method they are 0, whatever h_res that gives.
    """
    n = check_integer("n", n, minimum=1)
    width = check_integer("width", width, minimum=1)
    layer_index = check_integer("layer_index", layer_index, minimum=0)
    convention = as_convention(convention)
    layout = layout_of(n, convention)
    try:
        # NumPy knows the name "bfloat16" only once ml_dtypes has been imported.
        result_type = bfloat16() if str(dtype) == "bfloat16" else np.dtype(dtype)
    except TypeError as error:
        raise TypeError(f"dtype: expected a float type, got {dtype!r}") from error
    if not is_float(result_type):
        raise TypeError(f"dtype: expected a float type, got {result_type}")
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng: expected a Generator, a seed or None, got {rng!r}") from error

    identity = np.eye(n)
    pre = np.minimum(0.5 * identity[layer_index % n] + 0.5 / n, _LARGEST_PRE)
    res = 0.9 * identity + 0.1 / n
    bias = join(np.log(pre / (1 - pre)), np.zeros(n), residual_of(convention).initial_logits(res))
    weight = generator.standard_normal((len(bias), n * width)) / np.sqrt(n * width)
    scale = np.full(layout.scales, _INITIAL_SCALE)
    return LayerParams(*(cast(array, result_type) for array in (weight, bias, scale)))
