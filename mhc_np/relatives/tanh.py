"""The original Hyper-Connections (Eq. 5 of the mHC paper): the scheme that mHC repairs."""

from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, quiet
from mhc_np.checks import check_number
from mhc_np.ops.backends import select_kernels
from mhc_np.ops.history import is_sizeable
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


def tanh_pre(
    x: ArrayLike, params: TanhParams, eps: float = 1e-6, *, backend: str = "auto"
) -> tuple[Array, Mappings]:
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
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    u : (..., C) array
    mappings : Mappings
    """
    streams = Streams(x)
    x, params = streams.values, _check_params(params, streams)
    kernels = select_kernels(backend, "relatives.tanh", is_sizeable(x))
    u, *h = (kernels.forward if kernels else _forward)(x, *params, check_number("eps", eps))
    return streams.restore(u), Mappings(*map(streams.restore, h))


@quiet
def tanh_pre_backward(
    grad: Any, x: ArrayLike, params: TanhParams, eps: float = 1e-6, *, backend: str = "auto"
) -> tuple[Array, TanhParams]:
    """The backward pass of `tanh_pre`. `grad` is (grad_u, Mappings); None stands for zero.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : TanhParams
    """
    streams = Streams(x)
    x, params, dtype = streams.values, _check_params(params, streams), streams.values.dtype
    grad_u, grad_h = _check_gradient(grad, streams)
    kernels = select_kernels(backend, "relatives.tanh", is_sizeable(x))
    backward = kernels.backward if kernels else _backward
    grad_x, grad_weight, t = backward(grad_u, grad_h, x, *params, check_number("eps", eps))
    grad_scale = np.bincount(_parts(streams.n), (grad_h * t).sum((0, 2)))
    grads = (round_coefficient(a, dtype) for a in (grad_weight, grad_h.sum(0), grad_scale))
    return streams.restore(grad_x), TanhParams(*grads)


@quiet
def _forward(x: Array, weight: Array, bias: Array, scale: Array, eps: float) -> tuple[Array, ...]:
    """u, h_pre, h_post and h_res."""
    dtype, x = x.dtype, to_float64(x)
    normed, _ = normalise(x, eps)
    h = scale[_parts(x.shape[1]), None] * np.tanh(to_float64(weight) @ normed.mT) + bias
    mappings = (round_coefficient(h[:, i], dtype) for i in (0, 1, slice(2, None)))
    return round_stream(aggregate(x, h[:, 0]), dtype), *mappings


def _backward(
    grad_u: Array, grad_h: Array, x: Array, weight: Array, bias: Array, scale: Array, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x and of the weight, and the tanh. `grad_h` gains what comes through u.

    Column j of h, which is shaped like the bias, is scale · tanh(z_j) + bias_j. With
    z_j = weight @ N(x_j)::

        grad_z_j = scale · grad_h_j / cosh²(z_j)
        grad_weight = Σ_j grad_z_j ⊗ N(x_j)
        the gradient of N(x_j) = weightᵀ @ grad_z_j
    """
    dtype, (grad_u, x, weight) = x.dtype, map(to_float64, (grad_u, x, weight))
    normed, r = normalise(x, eps)
    z = weight @ normed.mT
    t = np.tanh(z)

    grad_x, grad_h_pre = aggregate_backward(grad_u, x, scale[0] * t[:, 0] + bias[0])
    grad_h[:, 0] += grad_h_pre
    # The slope of tanh is 1 / cosh², since 1 − t² would round to 0 for large z.
    grad_z = scale[_parts(x.shape[1]), None] * grad_h / np.cosh(z) ** 2
    grad_x += normalise_backward(grad_z.mT @ weight, normed, r)
    return round_stream(grad_x, dtype), (grad_z @ normed).sum(0), t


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
    grad_h = np.concatenate([pre[:, None], post[:, None], res], axis=1, dtype=np.float64)
    return streams.gradient("grad_u", grad_u, streams.width), grad_h
