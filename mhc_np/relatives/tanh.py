"""The original Hyper-Connections (Eq. 5 of the mHC paper): the scheme that mHC repairs."""

from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, quiet
from mhc_np.ops.inputs import Streams, as_mappings_gradient, as_tuple
from mhc_np.params import Mappings
from mhc_np.reference.mixing import aggregate, aggregate_backward
from mhc_np.relatives.common import (
    check_parameter,
    normalise,
    normalise_backward,
    round_coefficient,
    round_stream,
    to_float64,
)


class TanhParams(NamedTuple):
    """The parameters of `tanh_pre`. Row 0 is for h_pre, row 1 for h_post, and the rest for h_res.

    Attributes
    ----------
    weight : (n + 2, C) array
        The same for every stream.
    bias : (n + 2, n) array
    scale : (3,) array
        One factor each for h_pre, h_post and h_res.
    """

    weight: Array
    bias: Array
    scale: Array


@quiet
def tanh_pre(x: ArrayLike, params: TanhParams, eps: float = 1e-6) -> tuple[Array, Mappings]:
    """Everything before the sublayer in the original Hyper-Connections, which constrain nothing.

    Stream j alone decides the coefficients with an index j. With N the RMS norm of a stream::

        t_j = tanh(weight @ N(x_j))
        h_pre[j] = scale[0] · t_j[0] + bias[0, j]
        h_post[j] = scale[1] · t_j[1] + bias[1, j]
        h_res[i, j] = scale[2] · t_j[2 + i] + bias[2 + i, j]
        u = Σ_j h_pre[j] · x_j

    To finish the layer, call ``layer_post(x, y, mappings.post, mappings.res)``.

    Parameters
    ----------
    x : (..., n, C) array
    params : TanhParams
    eps : float
        The norm's eps, added under its square root.

    Returns
    -------
    u : (..., C) array
    mappings : Mappings
    """
    streams = Streams(x)
    weight, bias, scale = _check_params(params, streams)
    x, dtype = to_float64(streams.values), streams.values.dtype
    normed, _ = normalise(x, eps)
    h = scale[_parts(streams.n), None] * np.tanh(weight @ normed.mT) + bias
    u = aggregate(x, h[:, 0])
    mappings = (streams.restore(round_coefficient(h[:, i], dtype)) for i in (0, 1, slice(2, None)))
    return streams.restore(round_stream(u, dtype)), Mappings(*mappings)


@quiet
def tanh_pre_backward(
    grad: Any, x: ArrayLike, params: TanhParams, eps: float = 1e-6
) -> tuple[Array, TanhParams]:
    """The backward pass of `tanh_pre`. `grad` is (grad_u, Mappings); None stands for zero.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : TanhParams
    """
    streams = Streams(x)
    weight, bias, scale = _check_params(params, streams)
    grad_u, grad_h = _check_gradient(grad, streams)
    x, dtype, parts = to_float64(streams.values), streams.values.dtype, _parts(streams.n)
    normed, r = normalise(x, eps)
    z = weight @ normed.mT
    t = np.tanh(z)

    grad_x, grad_h_pre = aggregate_backward(grad_u, x, scale[0] * t[:, 0] + bias[0])
    grad_h[:, 0] += grad_h_pre
    grad_z = scale[parts, None] * grad_h / np.cosh(z) ** 2  # 1 − t² would round to 0 for large z
    grad_x += normalise_backward(grad_z.mT @ weight, normed, r)
    return streams.restore(round_stream(grad_x, dtype)), TanhParams(
        weight=round_coefficient((grad_z @ normed).sum(0), dtype),
        bias=round_coefficient(grad_h.sum(0), dtype),
        scale=round_coefficient(np.bincount(parts, (grad_h * t).sum((0, 2))), dtype),
    )


def _parts(n: int) -> list[int]:
    """Which entry of the scale each row takes."""
    return [0, 1] + [2] * n


def _check_params(params: Any, streams: Streams) -> TanhParams:
    weight, bias, scale = as_tuple("params", params, TanhParams._fields)
    n, width, dtype = streams.n, streams.width, streams.values.dtype
    sizes = f"for the n = {n} streams of x, of width C = {width}"
    return TanhParams(
        check_parameter("params.weight", weight, (n + 2, width), f"(n + 2, C) {sizes}", dtype),
        check_parameter("params.bias", bias, (n + 2, n), f"(n + 2, n) {sizes}", dtype),
        check_parameter("params.scale", scale, (3,), "one each for pre, post, res", dtype),
    )


def _check_gradient(grad: Any, streams: Streams) -> tuple[Array, Array]:
    """Check `grad`. Returns grad_u, and the coefficients' gradients laid out like the bias."""
    names = "grad_u", "grad_mappings"
    grad_u, grad_mappings = (None, None) if grad is None else as_tuple("grad", grad, names)
    pre, post, res = as_mappings_gradient(
        names[1], grad_mappings, streams.leading, streams.n, streams.compute_type, streams.place
    )
    grad_h = np.concatenate([pre[:, None], post[:, None], res], axis=1)
    return to_float64(streams.gradient("grad_u", grad_u, streams.width)), to_float64(grad_h)
