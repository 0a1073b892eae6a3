"""The parameters of a layer, and the coefficients that they produce."""

from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_computed, as_shaped
from mhc_np.origins import pickled_origin, restore_origin


class LayerParams(NamedTuple):
    """The parameters of one layer, laid out as in DeepSeek-V4's checkpoints.

    With n streams of width C there are m logits: n for h_pre, n for h_post, and those of the
    residual constraint. Sinkhorn has n², row by row, which makes m = n² + 2n.

    Attributes
    ----------
    weight : (m, n·C) array, or None in a static layer
    bias : (m,) array
    scale : (3,) array, or None in a static layer
        One factor each for the pre, post and res logits. It is (2,) if there are no res logits.
    """

    weight: Array | None
    bias: Array
    scale: Array | None

    def __getstate__(self) -> object:
        return pickled_origin(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_origin(self, state)

    @classmethod
    def static(cls, pre: ArrayLike, post: ArrayLike, res: ArrayLike) -> "LayerParams":
        """A layer whose logits are the same for every token: z = bias.

        Parameters
        ----------
        pre, post : (n,) array
        res : (n, n) array, or (k,) for a residual constraint with k logits
            Raw logits, before the sigmoids and the constraint.
        """
        pre = as_computed("pre", pre)
        if pre.ndim != 1 or pre.size == 0:
            raise ValueError(f"pre: expected shape (n,) with n >= 1, got {pre.shape}")
        n = len(pre)
        post = as_shaped("post", post, (n,), pre.dtype, "(n,) like pre")
        res = as_computed("res", res)
        shape = res.shape if res.ndim == 1 else (n, n)
        res = as_shaped("res", res, shape, pre.dtype, "(n, n) for the n of pre, or one axis")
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

    def __getstate__(self) -> object:
        return pickled_origin(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_origin(self, state)


class Mappings(NamedTuple):
    """The coefficients with which a layer reads, writes and mixes its streams.

    Attributes
    ----------
    pre : (..., n) array
        h_pre, the weight of each stream in the sublayer's input.
    post : (..., n) array
        h_post, the weight of the sublayer's output in each stream.
    res : (..., n, n) array
        h_res, the matrix that mixes the streams. It is stored as the constraint gave it, even if
        the convention applies its transpose.
    """

    pre: Array
    post: Array
    res: Array
