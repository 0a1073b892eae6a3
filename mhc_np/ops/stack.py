"""The public functions that run a stack of layers, on a hidden state or on streams."""

from collections.abc import Callable, Sequence
from typing import Any

from mhc_np.arrays import Array, ArrayLike
from mhc_np.conventions import DEFAULT_CONVENTION, ConventionLike
from mhc_np.ops.inputs import as_gradient, as_tuple
from mhc_np.ops.layer_pass import SublayerVjp
from mhc_np.ops.places import give_all
from mhc_np.ops.stack_pass import RecordedStack, Stack
from mhc_np.origins import check_unchanged_streams
from mhc_np.params import HeadParams, LayerParams

StreamGradients = tuple[Array, list[LayerParams], list[Any], Array | None]
StackGradients = tuple[Array, list[LayerParams], list[Any], HeadParams | None]


def stack(
    h: ArrayLike,
    layers: Sequence[LayerParams],
    fs: Sequence[Callable[[Array], ArrayLike]],
    *,
    head: HeadParams | None = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> Array:
    """Run `expand`, then a layer around each sublayer, and then the convention's exit.

    With `pre_lag`, each layer aggregates with the h_pre of the one before, and the first reads
    stream 0. The exit ``"last_pre"`` aggregates with the last layer's h_pre.

    Parameters
    ----------
    h : (..., C) array
    layers : sequence of LayerParams
    fs : sequence of callables
        One sublayer for each layer, as in `layer`.
    head : HeadParams
        For the exit ``"head"``, and no other.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    (..., C) array
    """
    model = Stack.from_hidden(h, layers, "fs", fs, convention, backend, head=head)
    check_unchanged_streams(layers, with_ends=True)
    exit_ = model.exit(head)
    last_write = model.forward(model.call_sublayers(fs))
    return model.streams.restore(exit_.after(last_write.post, last_write.last_pre))


def stack_vjp(
    h: ArrayLike,
    layers: Sequence[LayerParams],
    f_vjps: Sequence[SublayerVjp],
    *,
    head: HeadParams | None = None,
    recompute: int | str | None = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, Callable[[ArrayLike], StackGradients]]:
    """Run `stack`, and also return a function that runs its backward pass.

    Parameters
    ----------
    h, layers, head, convention, backend
        As in `stack`.
    f_vjps : sequence of callables
        One for each layer, as in `layer_vjp`.
    recompute : int or "auto", optional
        Keep the streams only at every k-th layer. The pullback rebuilds the others from the
        sublayers' outputs and the coefficients, to the same bits, without calling a sublayer
        again. ``"auto"`` takes the k that needs least memory for L layers: sqrt(n·L / (n + 2))
        (Eq. 20).

    Returns
    -------
    out : (..., C) array
    pullback : callable
        ``pullback(grad)`` returns ``grad_h, [grad_params], [anything], grad_head or None``, with
        the lists in the order of the layers. It refers to the parameters and the sublayers'
        outputs without copying them, and raises a RuntimeError if they have changed.
    """
    model = Stack.from_hidden(
        h, layers, "f_vjps", f_vjps, convention, backend, head=head, keeps=True
    )
    check_unchanged_streams(layers, with_ends=True)
    streams, exit_ = model.streams, model.exit(head)
    recorded = RecordedStack(model, f_vjps, recompute)
    last_write = recorded.forward()
    last_pre = last_write.last_pre
    x = model.last_streams(last_write) if exit_.needs_streams else None

    def pullback(grad: ArrayLike) -> StackGradients:
        grad = streams.gradient("grad", grad, streams.width)
        if x is None:
            grad_x, grad_head, grad_last_pre, out = exit_.spread(grad), None, None, None
        else:
            grad_x, grad_head, grad_last_pre = exit_.backward(grad, x, last_pre)
            out = grad_x
        # h enters every stream as a sublayer's output would, with an h_post of 1.
        ones = streams.place.full(last_pre.shape, 1, last_pre.dtype)
        grads, grad_layers, sublayer_grads = recorded.backward(grad_x, grad_last_pre, out, ones)
        assert grads.earlier_y is not None
        grad_h = streams.restore(grads.earlier_y)
        return grad_h, grad_layers, sublayer_grads, give_all(HeadParams, grad_head)

    out = exit_.after(last_write.post, last_pre) if x is None else exit_.forward(x, last_pre)
    return streams.restore(out), pullback


def stack_streams(
    x: ArrayLike,
    layers: Sequence[LayerParams],
    fs: Sequence[Callable[[Array], ArrayLike]],
    *,
    previous_pre: ArrayLike = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, Array]:
    """Run a layer around each sublayer, from streams to streams: `stack` without its two ends.

    Use it to start from streams that differ, to cut a model into stages, or to change the streams
    between two layers.

    Parameters
    ----------
    x : (..., n, C) array
    layers, fs, convention, backend
        As in `stack`.
    previous_pre : (..., n) array, optional
        Under `pre_lag`, the `last_pre` of the stage before. Without it, the first layer reads
        stream 0. Other conventions refuse it.

    Returns
    -------
    x_out : (..., n, C) array
    last_pre : (..., n) array
        The last layer's h_pre.
    """
    model = Stack.from_streams(x, layers, "fs", fs, convention, backend, previous_pre)
    check_unchanged_streams(layers, with_ends=False)
    last_write = model.forward(model.call_sublayers(fs))
    restore = model.streams.restore
    return restore(model.last_streams(last_write)), restore(last_write.last_pre)


def stack_streams_vjp(
    x: ArrayLike,
    layers: Sequence[LayerParams],
    f_vjps: Sequence[SublayerVjp],
    *,
    previous_pre: ArrayLike = None,
    recompute: int | str | None = None,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[tuple[Array, Array], Callable[[Any], StreamGradients]]:
    """Run `stack_streams`, and also return a function that runs its backward pass.

    Parameters
    ----------
    x, layers, previous_pre, convention, backend
        As in `stack_streams`.
    f_vjps, recompute
        As in `stack_vjp`.

    Returns
    -------
    (x_out, last_pre) : arrays
    pullback : callable
        ``pullback((grad_x_out, grad_last_pre or None))`` returns
        ``grad_x, [grad_params], [anything], grad_previous_pre or None``. It refers to x, the
        parameters and the sublayers' outputs without copying them, and raises a RuntimeError if
        they have changed. The results are yours to change.
    """
    model = Stack.from_streams(
        x, layers, "f_vjps", f_vjps, convention, backend, previous_pre, keeps=True
    )
    check_unchanged_streams(layers, with_ends=False)
    streams, recorded = model.streams, RecordedStack(model, f_vjps, recompute)
    last_write = recorded.forward()

    def pullback(grad: Any) -> StreamGradients:
        names = "grad_x_out", "grad_last_pre"
        grad_x, grad_pre = as_tuple("grad", (None, None) if grad is None else grad, names)
        grad_x = streams.gradient("grad_x_out", grad_x, streams.n, streams.width)
        if grad_pre is not None:
            shape, dtype = (*streams.leading, streams.n), streams.compute_type
            grad_pre = as_gradient("grad_last_pre", grad_pre, shape, dtype, streams.place)
            grad_pre = grad_pre.reshape(-1, streams.n)
        grads, grad_layers, sublayer_grads = recorded.backward(grad_x, grad_pre, None, None)
        grad_x, grad_previous = grads.x, grads.previous_pre
        if model.previous_pre is None or grad_previous is None:
            return streams.restore(grad_x), grad_layers, sublayer_grads, None
        grad_previous = streams.sum_back(grad_previous, model.previous_pre)
        return streams.restore(grad_x), grad_layers, sublayer_grads, grad_previous

    x_out, last_pre = model.last_streams(last_write), last_write.last_pre.copy()
    return (streams.restore(x_out), streams.restore(last_pre)), pullback
