"""The limits that some conventions put on the logits, before the gates and the residual."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, has_clamps
from mhc_np.layout import Layout, parts_of


def clamp(z: Array, limit: Array | float | None) -> Array:
    """Clamp z to ±limit. A limit of None leaves it as it is."""
    return z if limit is None else np.clip(z, -limit, limit).astype(z.dtype, copy=False)


def clamp_backward(grad: Array, z: Array, limit: Array | float | None) -> Array:
    """Zero the gradient of each logit that lies beyond the limit.

    A logit exactly at the limit keeps its gradient, as in PyTorch. A NaN gradient stays NaN.
    """
    if limit is None:
        return grad
    return np.where((np.abs(z) > limit) & ~np.isnan(grad), 0, grad)


def limits_of(layout: Layout, convention: Convention) -> Array | None:
    """The limit of each logit in z, or None if the convention has no clamps."""
    if not has_clamps(convention):
        return None
    gates, res = convention.gate_clamp or np.inf, convention.res_clamp or np.inf
    return np.array([gates, gates, res])[parts_of(layout.logits, layout.n)]
