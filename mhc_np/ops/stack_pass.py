"""The layers of a stack chained together, forward and backward, on any backend."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike
from mhc_np.backend import Downstream, Post, Upstream
from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, ConventionLike, as_convention, residual_name
from mhc_np.ops.backends import select_for_streams
from mhc_np.ops.ends import Exit, check_hidden
from mhc_np.ops.inputs import Streams, as_tuple, infer_layout, open_streams
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerPullback,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    check_previous_pre,
)
from mhc_np.ops.places import give_all, open_place
from mhc_np.params import LayerParams
from mhc_np.reference.residuals import layout_of

# From a layer's index, its pass and its u, to y.
Sublayer = Callable[[int, LayerPass, Array], Array]


class Ending(NamedTuple):
    """A stack whose last layer has yet to write its streams."""

    post: Post
    last_pre: Array
    out: Array | None  # memory that those may take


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
        self.backend = select_for_streams(backend, streams.values, streams.n)

    @classmethod
    def from_hidden(
        cls, h: ArrayLike, layers: Any, name: str, fs: Any, convention: ConventionLike, backend: str
    ) -> "Stack":
        """`name` is that of the argument `fs`."""
        _check_lists(layers, name, fs)
        rules, place = as_convention(convention), open_place(backend, h)
        _, bias, _ = as_tuple("layers[0]", layers[0], LayerParams._fields)
        layout = infer_layout("layers[0].bias", place.take("layers[0].bias", bias).shape, rules)
        h = check_hidden(h, place)
        streams = Streams(h.reshape(*h.shape[:-1], 1, h.shape[-1]), place)
        streams.n, residual = layout.n, residual_name(rules.residual)
        streams.n_source = f"that the length of layers[0].bias means for the residual {residual!r}"
        stack = cls(streams, layers, rules, backend)
        streams.values = stack.backend.expand(h.reshape(-1, streams.width), layout.n)
        return stack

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

    def call_sublayers(self, fs: Sequence[Callable[[Array], ArrayLike]]) -> Sublayer:
        streams = self.streams
        return lambda index, _, u: streams.vector(f"fs[{index}](u)", fs[index](streams.restore(u)))

    def forward(self, sublayer: Sublayer, interval: int = 0) -> Ending:
        """New streams overwrite the old, unless they are the first or an `interval`-th layer's."""
        with self.backend.recycling():
            return self._forward(sublayer, interval)

    def _forward(self, sublayer: Sublayer, interval: int) -> Ending:
        rules, pre = self.convention, self._first_pre()
        post = out = None
        for index, params in enumerate(self.layers):
            run = LayerPass(
                self.backend, rules, self.layout, params, pre if rules.pre_lag else None
            )
            u = run.pre(self.streams.values) if post is None else run.pre_after(post, out)
            del post  # which frees the last y before the next is made
            post, pre = run.post(sublayer(index, run, u)), run.each_token(run.mappings.pre)
            del u
            is_kept = index % interval == 0 if interval else index == 0
            out, run.x = (None, run.x) if is_kept else (run.x, None)
        assert post is not None
        return Ending(post, pre, out)

    def last_streams(self, ending: Ending) -> Array:
        return self.backend.layer_post(ending.post, self.convention, ending.out)

    def _first_pre(self) -> Any:
        if self.previous_pre is not None:
            return self.previous_pre.values
        if not self.convention.pre_lag:
            return None
        streams = self.streams
        stream_0 = streams.place.constant(np.eye(streams.n, dtype=streams.compute_type)[0])
        return streams.coefficients("stream 0", stream_0, streams.n).values


class Recorded(NamedTuple):
    run: LayerPass  # its x is None unless the layer's streams are kept
    y: Array
    h_post: Array  # for each token
    f_pullback: SublayerPullback


class RecordedStack:
    """A forward pass that keeps what its backward pass needs.

    That is each layer's coefficients, each sublayer's output and pullback, and the streams of every
    `interval`-th layer.
    """

    def __init__(
        self, stack: Stack, f_vjps: Sequence[SublayerVjp], recompute: int | str | None
    ) -> None:
        self.stack, self.f_vjps = stack, f_vjps
        self.interval = _interval(recompute, stack.streams.n, len(stack.layers))
        self.layers: list[Recorded] = []

    def forward(self) -> Ending:
        def sublayer(index: int, run: LayerPass, u: Array) -> Array:
            name, streams = f"f_vjps[{index}]", self.stack.streams
            y, f_pullback = call_sublayer_vjp(name, self.f_vjps[index], streams, u)
            self.layers.append(Recorded(run, y, run.each_token(run.mappings.post), f_pullback))
            return y

        return self.stack.forward(sublayer, self.interval)

    def backward(
        self, grad_x: Array, grad_pre: Array | None, out: Array | None, first_post: Array | None
    ) -> tuple[Downstream, list[LayerParams], list[Any]]:
        """What leaves the first layer, and the lists of the results in the order of the layers.

        `out` is `grad_x` if that may be overwritten. `first_post` is the first layer's
        `earlier_post`.
        """
        with self.stack.backend.recycling():
            return self._backward(grad_x, grad_pre, out, first_post)

    def _backward(
        self, grad_x: Array, grad_pre: Array | None, out: Array | None, first_post: Array | None
    ) -> tuple[Downstream, list[LayerParams], list[Any]]:
        grad_layers, anythings = [], []
        runs: list[LayerPass] = []
        grad_y: Any = None
        for index in reversed(range(len(self.layers))):
            runs = runs or self._rebuild(index)
            run = runs.pop()  # which frees each layer's rebuilt streams as soon as it is done
            _, y, _, f_pullback = self.layers[index]
            grad_u, anything = f_pullback(
                run.sublayer_gradient(grad_x) if grad_y is None else grad_y
            )
            earlier_post = self.layers[index - 1].h_post if index else first_post
            grads = run.backward(Upstream(grad_x, grad_u, grad_pre), y, earlier_post, out)
            grad_x, grad_params, grad_pre, grad_y = grads
            out = grad_x
            grad_layers.append(give_all(LayerParams, grad_params))
            anythings.append(anything)
        return grads, grad_layers[::-1], anythings[::-1]

    def _rebuild(self, last: int) -> list[LayerPass]:
        """The layers up to `last` with their streams, from the nearest one that kept them."""
        first, stack = last - last % self.interval, self.stack
        runs = [self.layers[first].run]
        for before, layer in itertools.pairwise(self.layers[first : last + 1]):
            x = stack.backend.layer_post(runs[-1].post(before.y), stack.convention)
            runs.append(copy.copy(layer.run))
            runs[-1].x = x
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
