"""The layers of a stack chained together, forward and backward, on any backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike
from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.ends import Exit, copy_into_streams
from mhc_np.ops.inputs import Streams, as_tuple, infer_layout, open_streams
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerPullback,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    check_previous_pre,
    select_layer_backend,
)
from mhc_np.ops.places import give_all, open_place
from mhc_np.params import LayerParams
from mhc_np.reference.residuals import layout_of


class Stack:
    """A stack's arguments, all checked before any sublayer runs."""

    def __init__(
        self,
        streams: Streams,
        layers: Sequence[LayerParams],
        convention: Convention,
        backend: str,
        previous_pre: ArrayLike = None,
    ) -> None:
        self.streams, self.convention = streams, convention
        self.layout = layout_of(streams.n, convention)
        self.layers = [
            streams.params(params, self.layout, f"layers[{index}]")
            for index, params in enumerate(layers)
        ]
        self.previous_pre = check_previous_pre(streams, previous_pre, convention)
        self.backend = select_layer_backend(backend, streams, self.layout, convention, len(layers))

    @classmethod
    def from_hidden(
        cls, h: ArrayLike, layers: Any, name: str, fs: Any, convention: ConventionLike, backend: str
    ) -> "Stack":
        """`name` is that of the argument `fs`."""
        _check_lists(layers, name, fs)
        rules, place = as_convention(convention), open_place(backend, h)
        _, bias, _ = as_tuple("layers[0]", layers[0], LayerParams._fields)
        layout = infer_layout("layers[0].bias", place.take("layers[0].bias", bias).shape, rules)
        return cls(Streams(copy_into_streams(h, layout.n, place), place), layers, rules, backend)

    @classmethod
    def from_streams(
        cls,
        x: ArrayLike,
        layers: Any,
        name: str,
        fs: Any,
        convention: ConventionLike,
        backend: str,
        previous_pre: ArrayLike,
    ) -> "Stack":
        _check_lists(layers, name, fs)
        streams = open_streams(x, backend)
        return cls(streams, layers, as_convention(convention), backend, previous_pre)

    def exit(self, head: Any) -> Exit:
        return Exit(self.backend, self.convention, self.streams, head)

    def forward(
        self,
        fs: Sequence[Callable[[Array], ArrayLike]],
        observe: Callable[[LayerPass, Array], None] | None = None,
    ) -> tuple[Array, Array]:
        """The last streams and the last h_pre. `observe` sees each layer and its output."""
        streams = self.streams
        x, pre = streams.values, self.first_pre()
        for index, f in enumerate(fs):
            run = self.start(index, x, pre)
            y = streams.vector(f"fs[{index}](u)", f(streams.restore(run.pre())))
            x, pre = run.advance(y)
            if observe:
                observe(run, x)
        return x, pre

    def first_pre(self) -> Array:
        if self.previous_pre is not None:
            return self.previous_pre.values
        stream_0 = np.eye(self.streams.n)[0].astype(self.streams.compute_type)
        return self.streams.coefficients("stream 0", stream_0, self.streams.n).values

    def start(self, index: int, x: Array, previous_pre: Array) -> LayerPass:
        lagged = previous_pre if self.convention.pre_lag else None
        return LayerPass(self.backend, self.convention, self.layout, x, self.layers[index], lagged)


class RecordedStack:
    """A forward pass that keeps what its backward pass needs.

    That is each sublayer's output and pullback, and the streams of every `interval`-th layer.
    """

    def __init__(
        self, stack: Stack, f_vjps: Sequence[SublayerVjp], recompute: int | str | None
    ) -> None:
        self.stack, self.f_vjps = stack, f_vjps
        self.interval = _interval(recompute, stack.streams.n, len(stack.layers))
        self.kept: list[LayerPass] = []
        self.sublayers: list[tuple[Array, SublayerPullback]] = []

    def forward(self) -> tuple[Array, Array]:
        stack = self.stack
        x, pre = stack.streams.values, stack.first_pre()
        for index, f_vjp in enumerate(self.f_vjps):
            run = stack.start(index, x, pre)
            y, f_pullback = call_sublayer_vjp(f"f_vjps[{index}]", f_vjp, stack.streams, run.pre())
            self.sublayers.append((y, f_pullback))
            x, pre = run.advance(y)
            if index % self.interval == 0:
                self.kept.append(run)
        return x, pre

    def backward(
        self, grad_x: Array, grad_pre: Array | None
    ) -> tuple[Array, list[LayerParams], list[Any], Array | None]:
        """From the gradients of `forward`'s results to those of the first layer's x and h_pre.

        Between them are the lists, in the order of the layers.
        """
        grad_layers, anythings = [], []
        for first in reversed(range(0, len(self.sublayers), self.interval)):
            runs = self._rebuild(first)
            while runs:  # popping frees each layer's streams as soon as it is done
                y, f_pullback = self.sublayers[first + len(runs) - 1]
                grad_x, grad_params, grad_pre, anything = runs.pop().backward(
                    grad_x, y, f_pullback, grad_pre
                )
                grad_layers.append(give_all(grad_params))
                anythings.append(anything)
        return grad_x, grad_layers[::-1], anythings[::-1], grad_pre

    def _rebuild(self, first: int) -> list[LayerPass]:
        """The layers from one that was kept up to the next."""
        runs = [self.kept[first // self.interval]]
        for index in range(first + 1, min(first + self.interval, len(self.sublayers))):
            y, _ = self.sublayers[index - 1]
            runs.append(self.stack.start(index, *runs[-1].advance(y)))
            runs[-1].replay()
        return runs


def _check_lists(layers: Any, name: str, fs: Any) -> None:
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


def _interval(recompute: int | str | None, n: int, layers: int) -> int:
    if recompute is None:
        return 1
    if isinstance(recompute, str):
        check_choice("recompute", recompute, ("auto",))
        return max(1, round(math.sqrt(n * layers / (n + 2))))
    return check_integer("recompute", recompute, minimum=1)
