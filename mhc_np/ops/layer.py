"""The whole layer, and its first half."""

from collections.abc import Callable
from typing import Any

from mhc_np.arrays import Array, ArrayLike, Shape
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.inputs import (
    Coefficients,
    Streams,
    as_mappings_gradient,
    as_tuple,
    open_streams,
    restore_mappings,
)
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    check_previous_pre,
    select_layer_backend,
)
from mhc_np.ops.places import give_all
from mhc_np.params import LayerParams, Mappings
from mhc_np.reference.residuals import layout_of


def layer_pre(
    x: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, Mappings]:
    """Everything before the sublayer: `compute_logits`, `constrain` and `aggregate`.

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
    streams, rules = open_streams(x, backend), as_convention(convention)
    run = _start(streams, params, rules, backend, _check_previous(streams, previous_pre, rules))
    u = run.pre()
    return streams.restore(u), restore_mappings(run.mappings, _mappings_leading(streams, run))


def layer_pre_backward(
    grad: Any,
    x: ArrayLike,
    params: LayerParams,
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = "plain",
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
    streams, rules = open_streams(x, backend), as_convention(convention)
    previous = _check_previous(streams, previous_pre, rules)
    if grad is None:
        grad = (None, None)
    grad_u, grad_mappings = as_tuple("grad", grad, ("grad_u", "grad_mappings"))
    grad_u = streams.gradient("grad_u", grad_u, streams.width)
    run = _start(streams, params, rules, backend, previous)
    leading, dtype = _mappings_leading(streams, run), streams.compute_type
    grad_mappings = as_mappings_gradient(
        "grad_mappings", grad_mappings, leading, streams.n, dtype, streams.place
    )

    run.replay()
    grad_x, grad_params, grad_previous = run.pre_backward(grad_u, grad_mappings)
    if previous is None or grad_previous is None:
        return streams.restore(grad_x), give_all(grad_params)
    return streams.restore(grad_x), give_all(grad_params), streams.sum_back(grad_previous, previous)


def layer(
    x: ArrayLike,
    params: LayerParams,
    f: Callable[[Array], ArrayLike],
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """One mHC layer around the sublayer `f`: `layer_pre`, then `f`, then `layer_post`.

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
    streams = open_streams(x, backend)
    check_callable("f", f)
    run = _start(streams, params, _without_lag(convention), backend)
    y = streams.vector("f(u)", f(streams.restore(run.pre())))
    return streams.restore(run.post(y))


def layer_vjp(
    x: ArrayLike,
    params: LayerParams,
    f_vjp: SublayerVjp,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, Callable[[ArrayLike], tuple[Array, LayerParams, Any]]]:
    """`layer`, with a function that runs its backward pass.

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
        more than once. It refers to x, y and the parameters without copying them, so leave them
        unchanged until then.
    """
    streams = open_streams(x, backend)
    check_callable("f_vjp", f_vjp)
    run = _start(streams, params, _without_lag(convention), backend)
    y, f_pullback = call_sublayer_vjp("f_vjp", f_vjp, streams, run.pre())

    def pullback(grad_x_next: ArrayLike) -> tuple[Array, LayerParams, Any]:
        grad = streams.gradient("grad_x_next", grad_x_next, streams.n, streams.width)
        grad_x, grad_params, _, anything = run.backward(grad, y, f_pullback)
        return streams.restore(grad_x), give_all(grad_params), anything

    return streams.restore(run.post(y)), pullback


def _start(
    streams: Streams,
    params: LayerParams,
    convention: Convention,
    backend: str,
    previous: Coefficients | None = None,
) -> LayerPass:
    layout = layout_of(streams.n, convention)
    params = streams.params(params, layout)
    chosen = select_layer_backend(backend, streams, layout, convention)
    previous_pre = None if previous is None else previous.values
    return LayerPass(chosen, convention, layout, streams.values, params, previous_pre)


def _mappings_leading(streams: Streams, run: LayerPass) -> Shape:
    return () if run.params is None else streams.leading


def _check_previous(
    streams: Streams, previous_pre: ArrayLike, convention: Convention
) -> Coefficients | None:
    if convention.pre_lag and previous_pre is None:
        raise ValueError(
            "previous_pre: expected the h_pre of the layer before, because the convention "
            "has pre_lag, got None"
        )
    return check_previous_pre(streams, previous_pre, convention)


def _without_lag(convention: ConventionLike) -> Convention:
    rules = as_convention(convention)
    if rules.pre_lag:
        raise ValueError(
            "convention: expected one without pre_lag, got one whose layers aggregate with the "
            "h_pre of the layer before; use stack or stack_streams, or layer_pre with previous_pre"
        )
    return rules
