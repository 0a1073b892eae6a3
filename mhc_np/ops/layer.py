"""The public functions for a whole layer, its first half, and the seam between two layers."""

from collections.abc import Callable
from typing import Any

from mhc_np.arrays import Array, ArrayLike, Shape, widen
from mhc_np.backend import Upstream
from mhc_np.conventions import DEFAULT_CONVENTION, Convention, ConventionLike
from mhc_np.ops.backends import select_for_streams
from mhc_np.ops.inputs import (
    Coefficients,
    Destination,
    Streams,
    as_mappings_gradient,
    as_tuple,
    open_streams,
    restore_mappings,
    with_token_axis,
)
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    check_previous_pre,
)
from mhc_np.ops.mixing import check_post, give_post_gradients
from mhc_np.ops.places import give_all
from mhc_np.origins import convention_for
from mhc_np.params import LayerParams, Mappings
from mhc_np.reference.residuals import layout_of


def layer_pre(
    x: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, Mappings]:
    """Run everything before the sublayer: `compute_logits`, `constrain` and `aggregate`.

    Parameters
    ----------
    x : (..., n, C) array
    params : LayerParams
    previous_pre : (..., n) array
        The h_pre of the layer before, to aggregate with. A convention with `pre_lag` requires
        it, and the others refuse it.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    u : (..., C) array
        The sublayer's input.
    mappings : Mappings
        This layer's own coefficients. A static layer's have no leading axes.
    """
    return layer_pre_saving(
        x, params, previous_pre=previous_pre, convention=convention, backend=backend
    )[:2]


def layer_pre_saving(
    x: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike,
    convention: ConventionLike,
    backend: str,
    out: Array | None = None,
) -> tuple[Array, Mappings, tuple[Array, Array] | None]:
    """Run `layer_pre`, and also return z and the backend's `Saved`, if it saves anything.

    Those have one token axis. `out` is new, contiguous memory that u may take, and is not checked.
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    previous = _check_previous(streams, previous_pre, convention)
    layer_pass = _open_layer(streams, params, convention, backend, previous)
    u = streams.restore(layer_pass.pre(streams.values, with_token_axis(out, streams.width)))
    mappings = restore_mappings(layer_pass.mappings, _mappings_leading(streams, layer_pass))
    return u, mappings, None if layer_pass.saved is None else (layer_pass.logits, layer_pass.saved)


def layer_pre_backward(
    grad: Any,
    x: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """The backward pass of `layer_pre`. `grad` is (grad_u, Mappings); None stands for zero.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_params : LayerParams
    grad_previous_pre : array
        Only under a convention with `pre_lag`.
    """
    return layer_pre_backward_saved(
        grad, x, params, None, previous_pre=previous_pre, convention=convention, backend=backend
    )


def layer_pre_backward_saved(
    grad: Any,
    x: ArrayLike,
    params: LayerParams,
    saved: tuple[Array, Array, Array] | None,
    *,
    previous_pre: ArrayLike,
    convention: ConventionLike,
    backend: str,
    out: Array | None = None,
) -> tuple[Any, ...]:
    """Run `layer_pre_backward`, without the forward pass if something of that was `saved`.

    `saved` is the last result of `layer_pre_saving` and then h_pre, all with one token axis. `out`
    is new, contiguous memory that grad_x may take. Neither is checked.
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    previous = _check_previous(streams, previous_pre, convention)
    grad = as_tuple("grad", (None, None) if grad is None else grad, ("grad_u", "grad_mappings"))
    layer_pass = _open_layer(streams, params, convention, backend, previous)
    if saved is None:
        layer_pass.replay(streams.values)
    else:
        layer_pass.resume(streams.values, *saved)
    out = with_token_axis(out, streams.n, streams.width)
    grad_x, others = _pre_backward(streams, layer_pass, grad, previous, out)
    return streams.restore(grad_x), *others


def layer_post_pre(
    x: ArrayLike,
    y: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    out: ArrayLike = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, Array, Mappings]:
    """Run one layer's `layer_post` and the next one's `layer_pre` in one pass, to the same bits.

    Parameters
    ----------
    x, y, h_post, h_res, out
        As in `layer_post`, of the layer that ends.
    params, previous_pre
        As in `layer_pre`, of the layer that begins.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    x_next : (..., n, C) array
    u : (..., C) array
    mappings : Mappings
        u and the mappings are those of the layer that begins.
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    post, *_ = check_post(streams, y, h_post, h_res)
    previous = _check_previous(streams, previous_pre, convention)
    layer_pass = _open_layer(streams, params, convention, backend, previous)
    parameters = layer_pass.params or [layer_pass.bias]
    destination = Destination(out, streams, *post[1:], layer_pass.previous_pre, *parameters)
    u = streams.restore(layer_pass.pre_after(post, destination.direct))
    mappings = restore_mappings(layer_pass.mappings, _mappings_leading(streams, layer_pass))
    return destination.give(layer_pass.x), u, mappings


def layer_post_pre_backward(
    grad: Any,
    x: ArrayLike,
    y: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Any, ...]:
    """The backward pass of `layer_post_pre`, at the x from before any `out` overwrote it.

    `grad` is (grad_x_next, grad_u, Mappings); None stands for zero.

    Returns
    -------
    grad_x, grad_y, grad_h_post, grad_h_res : arrays of the shapes of the arguments
    grad_params : LayerParams
    grad_previous_pre : array
        Only under a convention with `pre_lag`.
    """
    streams, convention = open_streams(x, backend), convention_for(convention, params)
    post, *given = check_post(streams, y, h_post, h_res)
    previous = _check_previous(streams, previous_pre, convention)
    names = "grad_x_next", "grad_u", "grad_mappings"
    grad_x_next, *grad_pre = as_tuple("grad", (None,) * 3 if grad is None else grad, names)
    grad_x_next = streams.gradient("grad_x_next", grad_x_next, streams.n, streams.width)
    layer_pass = _open_layer(streams, params, convention, backend, previous)

    layer_pass.replay(layer_pass.backend.layer_post(post, convention))
    through_pre, others = _pre_backward(streams, layer_pass, grad_pre, previous, None)
    total = layer_pass.backend.add(widen(through_pre), widen(grad_x_next))
    grads = layer_pass.backend.layer_post_backward(total, post, convention)
    return *give_post_gradients(streams, grads, *given), *others


def layer(
    x: ArrayLike,
    params: LayerParams,
    f: Callable[[Array], ArrayLike],
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> Array:
    """Run one mHC layer around the sublayer `f`: `layer_pre`, then `f`, then `layer_post`.

    Parameters
    ----------
    x : (..., n, C) array
    params : LayerParams
    f : callable
        Takes u and returns y, both (..., C).
    convention : str or Convention
        One without `pre_lag`.
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    x_next : (..., n, C) array
    """
    check_callable("f", f)
    convention, streams = _without_lag(convention, params), open_streams(x, backend)
    layer_pass = _open_layer(streams, params, convention, backend)
    y = streams.vector("f(u)", f(streams.restore(layer_pass.pre(streams.values))))
    return streams.restore(layer_pass.backend.layer_post(layer_pass.post(y), layer_pass.convention))


def layer_vjp(
    x: ArrayLike,
    params: LayerParams,
    f_vjp: SublayerVjp,
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, Callable[[ArrayLike], tuple[Array, LayerParams, Any]]]:
    """Run `layer`, and also return a function that runs its backward pass.

    Parameters
    ----------
    x : (..., n, C) array
    params : LayerParams
    f_vjp : callable
        ``f_vjp(u)`` returns ``y, f_pullback``, and ``f_pullback(grad_y)`` returns
        ``grad_u, anything``: the sublayer's own gradients, for example.
    convention : str or Convention
        One without `pre_lag`.
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    x_next : (..., n, C) array
    pullback : callable
        ``pullback(grad_x_next)`` returns ``grad_x, grad_params, anything``, and may be called
        more than once. It refers to x, y and the parameters without copying them, and raises
        a RuntimeError if it finds that they have changed.
    """
    streams = open_streams(x, backend)
    check_callable("f_vjp", f_vjp)
    kept = streams.keep_arguments()
    layer_pass = _open_layer(streams, params, _without_lag(convention, params), backend)
    y, f_pullback = call_sublayer_vjp("f_vjp", f_vjp, streams, layer_pass.pre(streams.values))

    def pullback(grad_x_next: ArrayLike) -> tuple[Array, LayerParams, Any]:
        grad = streams.gradient("grad_x_next", grad_x_next, streams.n, streams.width)
        grad_u, sublayer_grads = f_pullback(layer_pass.sublayer_gradient(grad))
        grads = layer_pass.backward(Upstream(grad, grad_u, None), y)
        kept.check()
        return streams.restore(grads.x), give_all(LayerParams, grads.params), sublayer_grads

    x_next = layer_pass.backend.layer_post(layer_pass.post(y), layer_pass.convention)
    return streams.restore(x_next), pullback


def _pre_backward(
    streams: Streams,
    layer_pass: LayerPass,
    grad: Any,
    previous: Coefficients | None,
    out: Array | None,
) -> tuple[Array, list[Any]]:
    """Check `grad`, and run the backward pass of `layer_pre`.

    Returns the gradient of x, and a list that is ready for the user: the gradients of the
    parameters and, if there is one, of `previous_pre`.
    """
    grad_u, grad_mappings = grad
    grad_u = streams.gradient("grad_u", grad_u, streams.width)
    leading, dtype = _mappings_leading(streams, layer_pass), streams.compute_type
    grad_mappings = as_mappings_gradient(
        "grad_mappings", grad_mappings, leading, streams.n, dtype, streams.place
    )
    grad_x, grad_params, grad_previous = layer_pass.pre_backward(grad_u, grad_mappings, out)
    others = [give_all(LayerParams, grad_params)]
    if previous is not None and grad_previous is not None:
        others.append(streams.sum_back(grad_previous, previous))
    return grad_x, others


def _open_layer(
    streams: Streams,
    params: LayerParams,
    convention: Convention,
    backend: str,
    previous: Coefficients | None = None,
) -> LayerPass:
    """Check the parameters, choose the backend, and return a pass that has not yet run."""
    layout = layout_of(streams.n, convention)
    params = streams.params(params, layout)
    chosen = select_for_streams(backend, streams.values, streams.n)
    previous_pre = None if previous is None else previous.values
    return LayerPass(chosen, convention, layout, params, previous_pre)


def _mappings_leading(streams: Streams, layer_pass: LayerPass) -> Shape:
    """The leading axes of the mappings that the user gets. A static layer's have none."""
    return () if layer_pass.params is None else streams.leading


def _check_previous(
    streams: Streams, previous_pre: ArrayLike, convention: Convention
) -> Coefficients | None:
    """Check `previous_pre`, which a single layer with `pre_lag` cannot do without."""
    if convention.pre_lag and previous_pre is None:
        raise ValueError(
            "previous_pre: expected the h_pre of the layer before, because the convention "
            "has pre_lag, got None"
        )
    return check_previous_pre(streams, previous_pre, convention)


def _without_lag(convention: ConventionLike, params: LayerParams) -> Convention:
    """Look up the convention, and refuse one with `pre_lag`."""
    convention = convention_for(convention, params)
    if convention.pre_lag:
        raise ValueError(
            "convention: expected one without pre_lag, got one whose layers aggregate with the "
            "h_pre of the layer before; use stack or stack_streams, or layer_pre with previous_pre"
        )
    return convention
