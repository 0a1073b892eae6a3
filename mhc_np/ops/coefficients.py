"""From the streams to the logits, and from the logits to the coefficients."""

from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_computed, as_gradient
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.ops.backends import select_backend, sinkhorn_work
from mhc_np.ops.inputs import (
    Streams,
    as_mappings_gradient,
    count_streams,
    restore_mappings,
    sum_scale_gradient,
)
from mhc_np.params import LayerParams, Mappings


def compute_logits(
    x: ArrayLike,
    params: LayerParams,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """z = scale · (weight @ v) / r + bias (Eq. 7, 14 to 16).

    v holds the n·C values of a token, and r is their root mean square, with the convention's eps.

    Parameters
    ----------
    x : (..., n, C) array
    params : LayerParams
    convention : str or Convention
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    z : (..., n² + 2n) array
        [pre: n | post: n | res: n², row by row]. A static layer's has no leading axes.
    """
    streams, rules = Streams(x), as_convention(convention)
    weight, bias, scale = streams.params(params)
    chosen = select_backend(backend, streams.values.size)
    if weight is None or scale is None:
        return bias.copy()
    return streams.restore(chosen.compute_logits(streams.values, weight, bias, scale, rules)[0])


def compute_logits_backward(
    grad: ArrayLike,
    x: ArrayLike,
    params: LayerParams,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, LayerParams]:
    """The backward pass of `compute_logits`.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : LayerParams
    """
    streams, rules = Streams(x), as_convention(convention)
    weight, bias, scale = streams.params(params)
    chosen = select_backend(backend, streams.values.size)
    if weight is None or scale is None:
        grad_bias = as_gradient("grad", grad, bias.shape, bias.dtype).copy()
        return streams.restore(np.zeros_like(streams.values)), LayerParams(None, grad_bias, None)

    grad = as_gradient("grad", grad, streams.leading + bias.shape, bias.dtype)
    share, grad_weight, grad_bias, grad_scale = chosen.compute_logits_backward(
        grad.reshape(-1, len(bias)), streams.values, weight, scale, rules, None
    )
    grad_params = LayerParams(grad_weight, grad_bias, sum_scale_gradient(grad_scale, streams.n))
    return streams.restore(chosen.add_shares(streams.values, [share])), grad_params


def constrain(
    logits: ArrayLike, *, convention: ConventionLike = "plain", backend: str = "auto"
) -> Mappings:
    """Turn logits into a layer's coefficients (Eq. 8).

    h_pre = sigmoid(z_pre) + pre_eps, h_post = post_scale · sigmoid(z_post) and
    h_res = sinkhorn(z_res).

    Parameters
    ----------
    logits : (..., n² + 2n) array
        As `compute_logits` returns them.
    convention : str or Convention
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    Mappings
    """
    z, rules = as_computed("logits", logits), as_convention(convention)
    n = count_streams("logits", z)
    chosen = select_backend(backend, sinkhorn_work(z.size, rules))
    return restore_mappings(chosen.constrain(z.reshape(-1, z.shape[-1]), n, rules), z.shape[:-1])


def constrain_backward(
    grad: Any, logits: ArrayLike, *, convention: ConventionLike = "plain", backend: str = "auto"
) -> Array:
    """The backward pass of `constrain`. `grad` is a `Mappings`, in which None stands for zero.

    Returns
    -------
    grad_logits : (..., n² + 2n) array
    """
    z, rules = as_computed("logits", logits), as_convention(convention)
    n = count_streams("logits", z)
    grad = as_mappings_gradient("grad", grad, z.shape[:-1], n, z.dtype)
    chosen = select_backend(backend, sinkhorn_work(z.size, rules))
    return chosen.constrain_backward(grad, z.reshape(-1, z.shape[-1]), n, rules).reshape(z.shape)
