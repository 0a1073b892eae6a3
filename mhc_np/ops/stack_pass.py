"""Chains the layers of a stack, forward and backward, on any backend."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike
from mhc_np.backend import Downstream, Post, Upstream
from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, ConventionLike, residual_name
from mhc_np.ops.backends import select_for_streams
from mhc_np.ops.ends import Exit, check_hidden
from mhc_np.ops.inputs import Streams, as_tuple, infer_layout, open_streams
from mhc_np.ops.kept import Kept
from mhc_np.ops.layer_pass import (
    LayerPass,
    SublayerPullback,
    SublayerVjp,
    call_sublayer_vjp,
    check_callable,
    check_previous_pre,
)
from mhc_np.ops.places import give_all, open_place
from mhc_np.origins import convention_for
from mhc_np.params import LayerParams
from mhc_np.reference.residuals import layout_of

# Runs a sublayer: it takes the layer's index, its pass and u, and returns y.
Sublayer = Callable[[int, LayerPass, Array], Array]


class LastWrite(NamedTuple):
    """The last layer's `layer_post`, which is left undone so that the exit can fuse with it."""

    post: Post
    last_pre: Array
    out: Array | None  # memory that the new streams may take


class Stack:
    """Runs a stack's forward pass. All its arguments are checked before any sublayer runs."""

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
        cls,
        h: ArrayLike,
        layers: Any,
        name: str,
        fs: Any,
        convention: ConventionLike,
        backend: str,
        *,
        head: Any = None,
        keeps: bool = False,
    ) -> "Stack":
        """Make a stack whose streams are copies of h. The first layer's bias tells n.

        `fs` are the sublayers, and `name` is what errors call them. With `keeps`, the arguments
        are kept for a pullback.
        """
        _check_lists(layers, name, fs)
        convention, place = convention_for(convention, head, *layers), open_place(backend, h)
        _, bias, _ = as_tuple("layers[0]", layers[0], LayerParams._fields)
        layout = infer_layout(
            "layers[0].bias", place.take("layers[0].bias", bias).shape, convention
        )
        h = check_hidden(h, place)
        streams = Streams(h.reshape(*h.shape[:-1], 1, h.shape[-1]), place)
        streams.n, residual = layout.n, residual_name(convention.residual)
        streams.n_source = f"that the length of layers[0].bias means for the residual {residual!r}"
        if keeps:
            streams.kept = Kept()  # without h, which `expand` copies
        stack = cls(streams, layers, convention, backend)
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
        *,
        keeps: bool = False,
    ) -> "Stack":
        """Make a stack that starts from the streams x. The rest is as in `from_hidden`."""
        _check_lists(layers, name, fs)
        streams = open_streams(x, backend)
        if keeps:
            streams.keep_arguments()
        return cls(streams, layers, convention_for(convention, *layers), backend, previous_pre)

    def exit(self, head: Any) -> Exit:
        return Exit(self.backend, self.convention, self.streams, head)

    def call_sublayers(self, fs: Sequence[Callable[[Array], ArrayLike]]) -> Sublayer:
        """Wrap the user's functions as one `Sublayer`, which checks what they return."""
        streams = self.streams
        return lambda index, _, u: streams.vector(f"fs[{index}](u)", fs[index](streams.restore(u)))

    def forward(self, sublayer: Sublayer, interval: int = 0) -> LastWrite:
        """Run every layer, up to the last one's `layer_post`.

        Each layer's new streams may overwrite its input. But the first layer's input is kept, and
        given an `interval`, so is that of every `interval`-th layer.
        """
        convention, pre = self.convention, self._first_pre()
        post = out = None
        for index, params in enumerate(self.layers):
            layer_pass = LayerPass(
                self.backend, convention, self.layout, params, pre if convention.pre_lag else None
            )
            if post is None:
                u = layer_pass.pre(self.streams.values)
            else:
                u = layer_pass.pre_after(post, out)
            del post  # which frees the last y before the next is made
            post = layer_pass.post(sublayer(index, layer_pass, u))
            pre = layer_pass.each_token(layer_pass.mappings.pre)
            del u
            is_kept = index % interval == 0 if interval else index == 0
            out = None
            if not is_kept:  # the next streams may overwrite this layer's input
                out, layer_pass.x = layer_pass.x, None
        assert post is not None
        return LastWrite(post, pre, out)

    def last_streams(self, last_write: LastWrite) -> Array:
        """Run the last layer's `layer_post`."""
        return self.backend.layer_post(last_write.post, self.convention, last_write.out)

    def _first_pre(self) -> Any:
        """The first layer's `previous_pre`: the user's, or else weights that pick stream 0.

        It is None without `pre_lag`.
        """
        if self.previous_pre is not None:
            return self.previous_pre.values
        if not self.convention.pre_lag:
            return None
        streams = self.streams
        stream_0 = streams.place.constant(np.eye(streams.n, dtype=streams.compute_type)[0])
        return streams.coefficients("stream 0", stream_0, streams.n).values


class RecordedLayer(NamedTuple):
    """What the backward pass needs of one layer."""

    layer_pass: LayerPass  # whose x is None unless the layer's streams are kept
    y: Array
    h_post: Array  # for each token
    f_pullback: SublayerPullback


class RecordedStack:
    """Runs a stack's forward pass, keeping what is needed to run its backward pass.

    That is each layer's coefficients, each sublayer's output and pullback, and the streams of every
    `interval`-th layer.
    """

    def __init__(
        self, stack: Stack, f_vjps: Sequence[SublayerVjp], recompute: int | str | None
    ) -> None:
        self.stack, self.f_vjps = stack, f_vjps
        self.interval = _interval(recompute, stack.streams.n, len(stack.layers))
        self.layers: list[RecordedLayer] = []

    def forward(self) -> LastWrite:
        def sublayer(index: int, layer_pass: LayerPass, u: Array) -> Array:
            name, streams = f"f_vjps[{index}]", self.stack.streams
            y, f_pullback = call_sublayer_vjp(name, self.f_vjps[index], streams, u)
            h_post = layer_pass.each_token(layer_pass.mappings.post)
            self.layers.append(RecordedLayer(layer_pass, y, h_post, f_pullback))
            return y

        return self.stack.forward(sublayer, self.interval)

    def backward(
        self, grad_x: Array, grad_pre: Array | None, out: Array | None, first_post: Array | None
    ) -> tuple[Downstream, list[LayerParams], list[Any]]:
        """Run the backward pass, from the gradients of the last streams and the last h_pre.

        Returns the gradients that leave the first layer, and lists of the layers' and the
        sublayers' own gradients, first layer first. `out` is `grad_x` if that may be overwritten.
        `first_post` is the first layer's `earlier_post`: see `Backend.layer_backward`.
        """
        grad_layers, sublayer_grads = [], []
        passes: list[LayerPass] = []
        grad_y: Any = None
        for index in reversed(range(len(self.layers))):
            passes = passes or self._rebuild(index)
            layer_pass = passes.pop()  # which frees its rebuilt streams as soon as it is done
            _, y, _, f_pullback = self.layers[index]
            grad_u, own_grads = f_pullback(
                layer_pass.sublayer_gradient(grad_x) if grad_y is None else grad_y
            )
            earlier_post = self.layers[index - 1].h_post if index else first_post
            grads = layer_pass.backward(Upstream(grad_x, grad_u, grad_pre), y, earlier_post, out)
            grad_x, grad_params, grad_pre, grad_y = grads
            out = grad_x
            grad_layers.append(give_all(LayerParams, grad_params))
            sublayer_grads.append(own_grads)
        assert self.stack.streams.kept
        self.stack.streams.kept.check()
        return grads, grad_layers[::-1], sublayer_grads[::-1]

    def _rebuild(self, last: int) -> list[LayerPass]:
        """Recompute the streams up to layer `last`, from the nearest layer that kept them.

        Returns the passes of all those layers, each with its x.
        """
        first, stack = last - last % self.interval, self.stack
        passes = [self.layers[first].layer_pass]
        for before, layer in itertools.pairwise(self.layers[first : last + 1]):
            x = stack.backend.layer_post(passes[-1].post(before.y), stack.convention)
            passes.append(copy.copy(layer.layer_pass))
            passes[-1].x = x
        return passes


def _check_lists(layers: Any, name: str, fs: Any) -> None:
    """Check that `layers` and `fs` are lists of the same length, and that `fs` holds functions."""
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
    """Turn the argument `recompute` into k, where every k-th layer keeps its streams."""
    if recompute is None:
        return 1
    if isinstance(recompute, str):
        check_choice("recompute", recompute, ("auto",))
        return max(1, round(math.sqrt(n * layers / (n + 2))))  # which needs the least memory
    return check_integer("recompute", recompute, minimum=1)
