"""The public functions that compute logits from the streams, and coefficients from logits."""

from typing import Any

from mhc_np.arrays import Array, ArrayLike, as_computed
from mhc_np.backend import Backend, Params
from mhc_np.conventions import DEFAULT_CONVENTION, Convention, ConventionLike, as_convention
from mhc_np.layout import Layout
from mhc_np.ops.backends import has_many_steps, select_backend, select_for_streams
from mhc_np.ops.inputs import (
    as_gradient,
    as_mappings_gradient,
    infer_layout,
    open_streams,
    restore_mappings,
)
from mhc_np.ops.places import give_all, open_place
from mhc_np.origins import convention_for
from mhc_np.params import LayerParams, Mappings
from mhc_np.reference.residuals import layout_of


def compute_logits(
    x: ArrayLike,
    params: LayerParams,
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> Array:
    """Compute each token's logits, z = scale · (weight @ v) / r + bias (Eq. 7, 14 to 16).

    v holds the n·C values of a token, and r is their root mean square, with the convention's eps.

    Parameters
    ----------
    x : (..., n, C) array
    params : LayerParams
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    z : (..., m) array
        [pre: n | post: n | res], where Sinkhorn has n² res logits, row by row. A static layer's
        has no leading axes.
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    weight, bias, scale = streams.params(params, layout_of(streams.n, convention))
    chosen = select_for_streams(backend, streams.values, streams.n)
    if weight is None or scale is None:
        return streams.place.give(bias.copy())
    z, _ = chosen.compute_logits(streams.values, Params(weight, bias, scale), convention)
    return streams.restore(z)


def compute_logits_backward(
    grad: ArrayLike,
    x: ArrayLike,
    params: LayerParams,
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, LayerParams]:
    """The backward pass of `compute_logits`.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : LayerParams
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    weight, bias, scale = streams.params(params, layout_of(streams.n, convention))
    chosen = select_for_streams(backend, streams.values, streams.n)
    x, place = streams.values, streams.place
    if weight is None or scale is None:
        grad_bias = place.give(as_gradient("grad", grad, bias.shape, bias.dtype, place).copy())
        return streams.restore(place.full(x.shape, 0, x.dtype)), LayerParams(None, grad_bias, None)

    grad = as_gradient("grad", grad, streams.leading + bias.shape, bias.dtype, place)
    grad_x, grads = chosen.compute_logits_backward(
        grad.reshape(-1, len(bias)), x, Params(weight, bias, scale), convention, None
    )
    return streams.restore(grad_x), give_all(LayerParams, grads)


def constrain(
    logits: ArrayLike, *, convention: ConventionLike = "plain", backend: str = "auto"
) -> Mappings:
    """Turn logits into a layer's coefficients (Eq. 8).

    h_pre = sigmoid(z_pre) + pre_eps, h_post = post_scale · sigmoid(z_post) + post_eps and
    h_res = sinkhorn(z_res), or whichever residual constraint the convention has.

    Parameters
    ----------
    logits : (..., m) array
        As `compute_logits` returns them.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    Mappings
    """
    place = open_place(backend, logits)
    z, convention = as_computed("logits", logits, place.take), as_convention(convention)
    layout = infer_layout("logits", z.shape, convention)
    rows = z.reshape(-1, layout.logits)
    chosen = _select_for_logits(backend, rows, layout, convention)
    return restore_mappings(chosen.constrain(rows, layout, convention), z.shape[:-1])


def constrain_backward(
    grad: Any, logits: ArrayLike, *, convention: ConventionLike = "plain", backend: str = "auto"
) -> Array:
    """The backward pass of `constrain`. `grad` is a `Mappings`, in which None stands for zero.

    Returns
    -------
    grad_logits : (..., m) array
    """
    place = open_place(backend, logits)
    z, convention = as_computed("logits", logits, place.take), as_convention(convention)
    layout = infer_layout("logits", z.shape, convention)
    rows = z.reshape(-1, layout.logits)
    grad = as_mappings_gradient("grad", grad, z.shape[:-1], layout.n, z.dtype, place)
    chosen = _select_for_logits(backend, rows, layout, convention)
    grad_logits = chosen.constrain_backward(grad, rows, layout, convention)
    return place.give(grad_logits.reshape(z.shape))


def _select_for_logits(name: str, rows: Array, layout: Layout, convention: Convention) -> Backend:
    """Choose the backend for `constrain`, by how much work its residual constraint is."""
    logits = len(rows) * (layout.res.stop - layout.res.start)
    is_sinkhorn = convention.residual == "sinkhorn"
    return select_backend(name, rows, has_many_steps(logits, convention, is_sinkhorn))
