"""The parameters of a layer, the coefficients that they produce, and their initial values."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from mhc_np.arrays import Array, ArrayLike, as_computed, as_shaped, bfloat16, cast, is_float
from mhc_np.checks import check_integer


class LayerParams(NamedTuple):
    """The parameters of one layer, laid out as in DeepSeek-V4's checkpoints.

    With n streams of width C there are m = n² + 2n logits: n for h_pre, n for h_post, and n²
    for h_res, row by row.

    Attributes
    ----------
    weight : (m, n·C) array, or None in a static layer
    bias : (m,) array
    scale : (3,) array, or None in a static layer
        One factor each for the pre, post and res logits.
    """

    weight: Array | None
    bias: Array
    scale: Array | None

    @classmethod
    def static(cls, pre: ArrayLike, post: ArrayLike, res: ArrayLike) -> "LayerParams":
        """A layer whose logits are the same for every token: z = bias.

        Parameters
        ----------
        pre, post : (n,) array
        res : (n, n) array
            Raw logits, before the sigmoids and Sinkhorn.
        """
        pre = as_computed("pre", pre)
        if pre.ndim != 1 or pre.size == 0:
            raise ValueError(f"pre: expected shape (n,) with n >= 1, got {pre.shape}")
        n = len(pre)
        post = as_shaped("post", post, (n,), pre.dtype, "(n,) like pre")
        res = as_shaped("res", res, (n, n), pre.dtype, "(n, n) for the n of pre")
        return cls(None, np.concatenate([pre, post, res.ravel()]), None)


class HeadParams(NamedTuple):
    """The parameters of the learned exit from a stack.

    Attributes
    ----------
    weight : (n, n·C) array
    bias : (n,) array
    scale : (1,) array
    """

    weight: Array
    bias: Array
    scale: Array


class Mappings(NamedTuple):
    """The coefficients with which a layer reads, writes and mixes its streams.

    Attributes
    ----------
    pre : (..., n) array
        h_pre, the weight of each stream in the sublayer's input.
    post : (..., n) array
        h_post, the weight of the sublayer's output in each stream.
    res : (..., n, n) array
        h_res as Sinkhorn left it, whatever the convention's `transpose`.
    """

    pre: Array
    post: Array
    res: Array


def init_params(
    n: int,
    width: int,
    *,
    layer_index: int = 0,
    rng: Any = None,
    dtype: npt.DTypeLike = np.float32,
) -> LayerParams:
    """Parameters that start close to a plain residual connection, with no gate saturated.

    h_pre sums to about 1 and gives half of that to stream ``layer_index % n``, h_post is about 1,
    and h_res is about 0.9·I + 0.1/n. The favoured stream and the random weight tell apart streams
    that begin as copies. The scale is the paper's 0.01.

    Parameters
    ----------
    n, width : int
        The number of streams, and the width C of each.
    layer_index : int
        The layer's position in its stack.
    rng : numpy.random.Generator, seed or None
    dtype : float dtype
    """
    n = check_integer("n", n, minimum=1)
    width = check_integer("width", width, minimum=1)
    layer_index = check_integer("layer_index", layer_index, minimum=0)
    try:
        # NumPy knows that name only once ml_dtypes has been imported.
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
    # A single stream would need a gate of 1, which a sigmoid reaches only when saturated.
    pre = np.minimum(0.5 * identity[layer_index % n] + 0.5 / n, 0.95)
    res = 0.9 * identity + 0.1 / n
    bias = np.concatenate([np.log(pre / (1 - pre)), np.zeros(n), np.log(res).ravel()])
    weight = generator.standard_normal((len(bias), n * width)) / np.sqrt(n * width)
    return LayerParams(*(cast(array, result_type) for array in (weight, bias, np.full(3, 0.01))))
