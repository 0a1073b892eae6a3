"""A stack of layers, from one hidden state to another."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike
from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.ops.ends import Exit, copy_into_streams
from mhc_np.ops.inputs import Streams, as_tuple, count_streams
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerPullback,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    select_layer_backend,
)
from mhc_np.ops.places import give_all, open_place
from mhc_np.params import HeadParams, LayerParams

StackGradients = tuple[Array, list[LayerParams], list[Any], HeadParams | None]


def stack(
    h: ArrayLike,
    layers: Sequence[LayerParams],
    fs: Sequence[Callable[[Array], ArrayLike]],
    *,
    head: HeadParams | None = None,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """`expand`, a layer around each sublayer, and the convention's exit.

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
    model = Stack(h, layers, "fs", fs, convention, backend)
    exit_ = model.exit(head)
    _, x, pre = deque(model.forward(fs), maxlen=1).pop()
    return model.streams.restore(exit_.forward(x, pre))


def stack_vjp(
    h: ArrayLike,
    layers: Sequence[LayerParams],
    f_vjps: Sequence[SublayerVjp],
    *,
    head: HeadParams | None = None,
    recompute: int | str | None = None,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, Callable[[ArrayLike], StackGradients]]:
    """`stack`, with a function that runs its backward pass.

    Parameters
    ----------
    h, layers, head, convention, backend
        As in `stack`.
    f_vjps : sequence of callables
        One for each layer, as in `layer_vjp`.
    recompute : int or "auto", optional
        Keep the streams only at every k-th layer, and each sublayer's output. The pullback
        rebuilds the rest, to the same bits, without calling a sublayer again. ``"auto"`` takes
        the k that needs least memory for L layers: sqrt(n·L / (n + 2)) (Eq. 20).

    Returns
    -------
    out : (..., C) array
    pullback : callable
        ``pullback(grad)`` returns ``grad_h, [grad_params], [anything], grad_head or None``, with
        the lists in the order of the layers. It refers to the parameters and the sublayers'
        outputs without copying them, so leave them unchanged until then.
    """
    model = Stack(h, layers, "f_vjps", f_vjps, convention, backend)
    streams, exit_, count = model.streams, model.exit(head), len(model.layers)
    interval = _interval(recompute, streams.n, count)
    kept: list[LayerPass] = []
    sublayers: list[tuple[Array, SublayerPullback]] = []
    x, pre = streams.values, model.first_pre()
    for index, f_vjp in enumerate(f_vjps):
        run = model.start(index, x, pre)
        sublayers.append(call_sublayer_vjp(f"f_vjps[{index}]", f_vjp, streams, run.pre()))
        x, pre = run.advance(sublayers[-1][0])
        if index % interval == 0:
            kept.append(run)

    def rebuild(first: int) -> list[LayerPass]:
        runs = [kept[first // interval]]
        for index in range(first + 1, min(first + interval, count)):
            runs.append(model.start(index, *runs[-1].advance(sublayers[index - 1][0])))
            runs[-1].replay()
        return runs

    def pullback(grad: ArrayLike) -> StackGradients:
        grad = streams.gradient("grad", grad, streams.width)
        grad_x, grad_head, grad_pre = exit_.backward(grad, x, pre)
        grad_layers, anythings = [], []
        for first in reversed(range(0, count, interval)):
            runs = rebuild(first)
            while runs:
                y, f_pullback = sublayers[first + len(runs) - 1]
                grad_x, grad_params, grad_pre, anything = runs.pop().backward(
                    grad_x, y, f_pullback, grad_pre
                )
                grad_layers.append(give_all(grad_params))
                anythings.append(anything)
        grad_h = streams.restore(streams.place.sum_streams(grad_x))
        return grad_h, grad_layers[::-1], anythings[::-1], give_all(grad_head)

    return streams.restore(exit_.forward(x, pre)), pullback


class Stack:
    """A stack's arguments, all checked before any sublayer runs."""

    def __init__(
        self,
        h: ArrayLike,
        layers: Any,
        name: str,
        fs: Any,
        convention: ConventionLike,
        backend: str,
    ) -> None:
        if not isinstance(layers, Sequence) or isinstance(layers, LayerParams):
            raise TypeError(f"layers: expected a list of LayerParams, got {type(layers).__name__}")
        if not layers:
            raise ValueError("layers: expected at least one layer, got none")
        if not isinstance(fs, Sequence):
            raise TypeError(f"{name}: expected a list of functions, got {type(fs).__name__}")
        if len(fs) != len(layers):
            raise ValueError(f"{name}: expected {len(layers)}, one for each layer, got {len(fs)}")
        for index, f in enumerate(fs):
            check_callable(f"{name}[{index}]", f)

        self.convention, place = as_convention(convention), open_place(backend, h)
        _, bias, _ = as_tuple("layers[0]", layers[0], LayerParams._fields)
        n = count_streams("layers[0].bias", place.take("layers[0].bias", bias))
        self.streams = Streams(copy_into_streams(h, n, place), place)
        self.layers = [self.streams.params(p, f"layers[{i}]") for i, p in enumerate(layers)]
        self.backend = select_layer_backend(backend, self.streams, self.convention, len(layers))

    def exit(self, head: Any) -> Exit:
        return Exit(self.backend, self.convention, self.streams, head)

    def forward(
        self, fs: Sequence[Callable[[Array], ArrayLike]]
    ) -> Iterator[tuple[LayerPass, Array, Array]]:
        """Run the layers, and yield each with its output and its h_pre."""
        streams = self.streams
        x, pre = streams.values, self.first_pre()
        for index, f in enumerate(fs):
            run = self.start(index, x, pre)
            x, pre = run.advance(streams.vector(f"fs[{index}](u)", f(streams.restore(run.pre()))))
            yield run, x, pre

    def first_pre(self) -> Array:
        stream_0 = np.eye(self.streams.n)[0].astype(self.streams.compute_type)
        return self.streams.coefficients("stream 0", stream_0, self.streams.n).values

    def start(self, index: int, x: Array, previous_pre: Array) -> LayerPass:
        lagged = previous_pre if self.convention.pre_lag else None
        return LayerPass(self.backend, self.convention, x, self.layers[index], lagged)


def _interval(recompute: int | str | None, n: int, layers: int) -> int:
    if recompute is None:
        return 1
    if isinstance(recompute, str):
        check_choice("recompute", recompute, ("auto",))
        return max(1, round(math.sqrt(n * layers / (n + 2))))
    return check_integer("recompute", recompute, minimum=1)
