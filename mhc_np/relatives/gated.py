"""Qwen4's gated residual: a gate on every channel of every stream, and no mixing of the streams."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.checks import check_number
from mhc_np.ops.backends import select_kernels
from mhc_np.ops.history import is_sizeable
from mhc_np.ops.inputs import Streams, as_gradient, as_tuple
from mhc_np.origins import origin_of, pickled_origin, restore_origin
from mhc_np.reference.gates import sigmoid, sigmoid_slope
from mhc_np.relatives.common import (
    check_parameter,
    normalise,
    normalise_backward,
    round_coefficient,
    round_stream,
    to_float64,
)

_DEFAULT_EPS = 1e-6  # `is` tells it from a 1e-6 that the user gave


class GatedParams(NamedTuple):
    """The parameters of `gated_pre`, with their names in transformers. r is the gate's rank.

    Attributes
    ----------
    norm_weight : (n·C,) array
        ``hc_norm.weight``. The norm multiplies by 1 plus this.
    down : (r, n·C) array
        ``input_mix_weight_down.weight``.
    up : (n·C, r) array
        ``input_mix_weight_up.weight``.
    inject : (n, n·C) array, or None at the exit of a stack
        ``block_inject_weight.weight``.
    """

    norm_weight: Array
    down: Array
    up: Array
    inject: Array | None

    def __getstate__(self) -> object:
        return pickled_origin(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_origin(self, state)


@quiet
def gated_pre(
    x: ArrayLike, params: GatedParams, eps: float = _DEFAULT_EPS, *, backend: str = "auto"
) -> tuple[Array, Array | None]:
    """Read the streams as Qwen4's gated residual does, and give the gates that write them.

    With N the RMS norm of each stream on its own, and the n streams side by side::

        v = N(x) · (1 + norm_weight)
        u = the mean over the streams of sigmoid(up @ silu(down @ v / n)) · v
        h_post = 2 · sigmoid(inject @ v / n)

    To write the sublayer's output y, call ``layer_post(x, y, h_post, np.eye(n))``.

    Parameters
    ----------
    x : (..., n, C) array
    params : GatedParams
    eps : float
        The norm's eps, added under its square root. A checkpoint's is ``convention.norm_eps``.
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    u : (..., C) array
    h_post : (..., n) array, or None if `params.inject` is None
    """
    streams = Streams(x)
    params, eps = _check_params(params, streams), _check_eps(eps, params)
    kernels = select_kernels(backend, "relatives.gated", is_sizeable(streams.values))
    u, h_post = _run(kernels and kernels.forward, _forward, streams.values, params, eps)
    return streams.restore(u), None if h_post is None else streams.restore(h_post)


@quiet
def gated_pre_backward(
    grad: Any,
    x: ArrayLike,
    params: GatedParams,
    eps: float = _DEFAULT_EPS,
    *,
    backend: str = "auto",
) -> tuple[Array, GatedParams]:
    """The backward pass of `gated_pre`. `grad` is (grad_u, grad_h_post); None stands for zero.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : GatedParams
    """
    streams = Streams(x)
    params, eps = _check_params(params, streams), _check_eps(eps, params)
    args = *_check_gradient(grad, streams, params), streams.values, params, eps
    kernels = select_kernels(backend, "relatives.gated", is_sizeable(streams.values))
    grad_x, grads = _run(kernels and kernels.backward, _backward, *args)
    return streams.restore(grad_x), GatedParams(*grads)


def _run(kernel: Any, reference: Callable[..., Any], *args: Any) -> Any:
    """Call the kernel, or the reference if there is none or it declines these values."""
    if kernel:
        with contextlib.suppress(FloatingPointError):
            return kernel(*args)
    return reference(*args)


def _forward(x: Array, params: GatedParams, eps: float) -> tuple[Array, Array | None]:
    params, dtype, n = _widen(params), x.dtype, x.shape[1]
    normed, _ = normalise(to_float64(x), eps)
    v, _, _, z_read = _read_gate_logits(normed, params)
    u = round_stream((sigmoid(z_read) * v).reshape(x.shape).mean(1), dtype)
    if params.inject is None:
        return u, None
    return u, round_coefficient(2 * sigmoid(v @ params.inject.T / n), dtype)


def _backward(
    grad_u: Array, grad_h_post: Array, x: Array, params: GatedParams, eps: float
) -> tuple[Array, GatedParams]:
    """v reaches the results in three ways: through the gates on it, their logits, and h_post.

    With g the n copies of grad_u / n, and silu'(z) = sigmoid(z) + z · sigmoid'(z)::

        grad_z_read = g · v · sigmoid'(z_read)
        grad_z_low = upᵀ @ grad_z_read · silu'(z_low)
        grad_z_post = 2 · grad_h_post · sigmoid'(z_post)
        grad_v = g · sigmoid(z_read) + (downᵀ @ grad_z_low + injectᵀ @ grad_z_post) / n
    """
    params, dtype, n = _widen(params), x.dtype, x.shape[1]
    grad_u, grad_h_post = to_float64(grad_u), to_float64(grad_h_post)
    normed, r = normalise(to_float64(x), eps)
    v, z_low, low, z_read = _read_gate_logits(normed, params)

    grad_gated = (grad_u[:, None] / n).repeat(n, axis=1).reshape(v.shape)
    grad_z_read = grad_gated * v * sigmoid_slope(z_read)
    grad_z_low = grad_z_read @ params.up * (sigmoid(z_low) + z_low * sigmoid_slope(z_low))
    grad_v = grad_gated * sigmoid(z_read) + grad_z_low @ params.down / n
    grad_inject = None
    if params.inject is not None:
        grad_z_post = 2 * grad_h_post * sigmoid_slope(v @ params.inject.T / n)
        grad_v += grad_z_post @ params.inject / n
        grad_inject = round_coefficient(grad_z_post.T @ v / n, dtype)

    grad_normed = (grad_v * (1 + params.norm_weight)).reshape(normed.shape)
    grad_x = normalise_backward(grad_normed, normed, r)
    return round_stream(grad_x, dtype), GatedParams(
        norm_weight=round_coefficient((grad_v * normed.reshape(v.shape)).sum(0), dtype),
        down=round_coefficient(grad_z_low.T @ v / n, dtype),
        up=round_coefficient(grad_z_read.T @ low, dtype),
        inject=grad_inject,
    )


def _read_gate_logits(normed: Array, params: GatedParams) -> tuple[Array, Array, Array, Array]:
    """Compute v, the low-rank values before and after silu, and the logits of the gates on v."""
    tokens, n, width = normed.shape
    v = normed.reshape(tokens, n * width) * (1 + params.norm_weight)
    z_low = v @ params.down.T / n
    low = z_low * sigmoid(z_low)
    return v, z_low, low, low @ params.up.T


def _widen(params: GatedParams) -> GatedParams:
    norm_weight, down, up, inject = params
    inject = None if inject is None else to_float64(inject)
    return GatedParams(to_float64(norm_weight), to_float64(down), to_float64(up), inject)


def _check_eps(eps: float, params: Any) -> float:
    origin = origin_of(params) if eps is _DEFAULT_EPS else None
    if origin and origin.convention.norm_eps != eps:
        raise ValueError(
            "eps: expected one, because these parameters are from a checkpoint whose norm has "
            f"{origin.convention.norm_eps:g}; pass eps=checkpoint.convention.norm_eps"
        )
    return check_number("eps", eps)


def _check_params(params: Any, streams: Streams) -> GatedParams:
    norm_weight, down, up, inject = as_tuple("params", params, GatedParams._fields)
    n, length = streams.n, streams.n * streams.width
    down = as_float("params.down", down)
    if down.ndim != 2:
        raise ValueError(f"params.down: expected shape (r, {length}), got {down.shape}")

    def check(name: str, value: ArrayLike, axes: str, *shape: int) -> Array:
        meaning = f"{axes} for the n = {n} streams of x, of width C = {streams.width}"
        return check_parameter(f"params.{name}", value, shape, meaning, streams.values.dtype)

    return GatedParams(
        check("norm_weight", norm_weight, "(n·C,)", length),
        check("down", down, "(r, n·C)", len(down), length),
        check("up", up, "(n·C, r)", length, len(down)),
        None if inject is None else check("inject", inject, "(n, n·C)", n, length),
    )


def _check_gradient(grad: Any, streams: Streams, params: GatedParams) -> tuple[Array, Array]:
    names = "grad_u", "grad_h_post"
    grad_u, grad_h_post = (None, None) if grad is None else as_tuple("grad", grad, names)
    if params.inject is None and grad_h_post is not None:
        raise ValueError("grad_h_post: expected None, because params.inject is None, got a value")
    shape = (*streams.leading, streams.n)
    grad_h_post = as_gradient("grad_h_post", grad_h_post, shape, streams.compute_type)
    grad_u = streams.gradient("grad_u", grad_u, streams.width)
    return grad_u, grad_h_post.reshape(-1, streams.n)
