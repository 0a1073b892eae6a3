"""A traced model, cut into ops that can each be judged on the port's own inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checkpoints import Checkpoint
from mhc_np.files.tensors import StoredTensor, in_memory
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout
from mhc_np.params import HeadParams
from mhc_np.verify.compare_arrays import as_stored
from mhc_np.verify.files.recording import Recording, as_floats
from mhc_np.verify.model.trace import Trace, count_tokens
from mhc_np.verify.spec.evaluation import expect
from mhc_np.verify.spec.steps import MIX
from mhc_np.verify.spec.variant import Variant, intended, type_name

Place = int | Literal["exit"]
_COEFFICIENTS = "h_pre", "h_post", "h_res"
_TOKENS_AT_ONCE = 32


class Source(NamedTuple):
    """How the port computes a layer's h_pre, as far as that is known."""

    variant: Variant
    parameters: Mapping[str, Array]


class Model:
    """A trace together with its checkpoint.

    `mixing_rounding` is allowed only to the ops that mix the streams.
    """

    def __init__(
        self,
        trace: Trace,
        checkpoint: Checkpoint,
        dtype: Any,
        rounding: Sequence[str],
        mixing_rounding: Sequence[str],
    ) -> None:
        self.trace, self.checkpoint, self.convention = trace, checkpoint, checkpoint.convention
        self.rounding, self.mixing_rounding = rounding, mixing_rounding
        self.depth = len(checkpoint.layers)
        if trace.layers[-1] >= self.depth:
            raise ValueError(
                f"trace: has layer {trace.layers[-1]}, and the checkpoint has only the layers 0 "
                f"to {self.depth - 1}"
            )
        weight, bias, _ = self.parameters(0).values()
        self.layout: Layout = infer_layout("checkpoint: bias", bias.shape, self.convention)
        self.width = weight.shape[-1] // self.layout.n
        first = trace[f"layers.{trace.layers[0]}.x"]
        self.dtype = type_name(dtype or as_floats(first, None).type_name)
        self.tokens = count_tokens(first, self.layout.n * self.width)
        self.sources: dict[int, Source] = {}  # of the layers that have been found to differ

    def parameters(self, place: Place) -> dict[str, Array]:
        given = self.checkpoint.head if place == "exit" else self.checkpoint.layers[place]
        if given is None:
            raise ValueError("checkpoint: expected a head for this convention's exit, got none")
        return {
            name: as_stored(f"checkpoint: {name}", array).read_all().astype(np.float64)
            for name, array in zip(HeadParams._fields, given, strict=True)
        }

    def rows(self, name: str, positions: Sequence[int] | Array) -> Array:
        """Some tokens of the streams, or of a tensor of one vector for each token."""
        is_streams = name.endswith((".x", ".x_next"))
        shape = (self.layout.n, self.width) if is_streams else (self.width,)
        tensor, each = as_floats(self.trace[name], self.dtype), int(np.prod(shape))
        if count_tokens(tensor, each) != self.tokens:
            raise ValueError(
                f"{tensor.origin}: expected {self.tokens} tokens like the first layer, got the "
                f"shape {tensor.shape}"
            )
        rows = [tensor.read(at * each, (at + 1) * each) for at in positions]
        return np.array(rows, np.float64).reshape(-1, *shape)

    def chunks_of_tokens(self) -> Iterator[range]:
        for start in range(0, self.tokens, _TOKENS_AT_ONCE):
            yield range(start, min(start + _TOKENS_AT_ONCE, self.tokens))

    def entering(self, k: int) -> str:
        """The name of the streams that enter layer k, or the exit after the last layer."""
        return "exit.x" if k == self.depth else f"layers.{k}.x"

    def leaving(self, k: int) -> str | None:
        """The name under which the trace has the streams that leave layer k."""
        names = f"layers.{k}.x_next", self.entering(k + 1)
        return next((name for name in names if name in self.trace), None)

    def variant(self, op: str) -> Variant:
        variant = intended(op, self.convention, self.dtype, None, self.rounding)
        if not variant.op.has(MIX):
            return variant
        return intended(
            op, self.convention, self.dtype, None, [*self.rounding, *self.mixing_rounding]
        )

    def recordings(self, place: Place) -> Iterator[Recording]:
        return self._of_the_exit() if place == "exit" else self.of_layer(place, self.leaving(place))

    def of_layer(self, k: int, x_next: str | None) -> Iterator[Recording]:
        """Two ops if the trace has the coefficients that join them, and otherwise one."""
        names = {name: f"layers.{k}.{name}" for name in ("x", "y", "u", *_COEFFICIENTS)}
        tensors = {name: self.trace[key] for name, key in names.items() if key in self.trace}
        if x_next:
            tensors["x_next"] = self.trace[x_next]
        tensors |= _stored(self.parameters(k))
        if self.convention.pre_lag:
            previous = self.pre_of(k - 1) if "u" in tensors else None
            if previous is None:
                tensors.pop("u", None)
            tensors |= _stored(previous or self._exactly(np.zeros(self.layout.n)), "previous_pre")

        identity = _stored({"h_res": np.eye(self.layout.n)})
        for_mixing = (identity if self.convention.residual == "identity" else {}) | tensors
        if {"h_post", "h_res"} <= for_mixing.keys():
            yield from self._recording(k, "layer_pre", tensors)
            yield from self._recording(k, "layer_post", for_mixing)
        else:
            yield from self._recording(k, "layer", tensors)

    def pre_of(self, k: int) -> dict[str, Array] | None:
        """Layer k's h_pre, and how far the port's own may be from it. None if it is not known."""
        n = self.layout.n
        if k == -1:
            return self._exactly(np.eye(n)[0])
        if f"layers.{k}.h_pre" in self.trace:
            given = as_floats(self.trace[f"layers.{k}.h_pre"], self.dtype).read_all()
            return self._exactly(given.reshape(-1, n))
        if k not in self.trace.layers:
            return None
        variant, parameters = self.sources.get(k) or (self.variant("layer_pre"), self.parameters(k))
        found = self._exactly(np.zeros(n))
        for tokens in self.chunks_of_tokens():
            x = self.rows(f"layers.{k}.x", tokens)
            unused = {"y": x[:, 0], "previous_pre": x[..., 0], "pre_error": x[..., 0]}
            h_pre = expect(variant, {"x": x, **unused, **parameters}, ["h_pre"])["h_pre"]
            found["h_pre"][tokens], found["pre_error"][tokens] = h_pre.value, h_pre.allowed
        return found

    def _exactly(self, h_pre: Array) -> dict[str, Array]:
        zeros = np.zeros((self.tokens, self.layout.n))
        return {"h_pre": zeros + h_pre, "pre_error": zeros}

    def _of_the_exit(self) -> Iterator[Recording]:
        if "exit.out" not in self.trace:
            return
        x, out, n = self.trace["exit.x"], self.trace["exit.out"], self.layout.n
        kind = self.convention.exit
        if kind == "head":
            tensors = {"x": x, "out": out} | _stored(self.parameters("exit"))
            yield from self._recording("exit", "head", tensors)
            return
        even = self._exactly(np.ones(n) / (n if kind == "mean" else 1))
        if pre := self.pre_of(self.depth - 1) if kind == "last_pre" else even:
            yield from self._recording("exit", "aggregate", {"x": x, "out": out} | _stored(pre))

    def _recording(
        self, place: Place, op_name: str, tensors: Mapping[str, StoredTensor]
    ) -> Iterator[Recording]:
        """None at all if the trace has none of the op's outputs."""
        variant = self.variant(op_name)
        op = variant.op
        if op_name == "layer":
            op = replace(op, optional_outputs=_COEFFICIENTS)
        elif place == "exit":
            op = replace(op, forward_outputs=("out",))
        if op_name != "layer_post" and "pre_error" in tensors:
            op = replace(op, forward_inputs=(*op.forward_inputs, "pre_error"))
        own = {name: tensors[name] for name in op.inputs + op.all_outputs if name in tensors}
        if own.keys() & set(op.all_outputs):
            try:
                names = {name: name for name in own}
                recording = Recording(replace(variant, op=op), own, names, self.dtype)
            except ValueError as error:
                where = "the exit" if place == "exit" else f"layer {place}"
                raise ValueError(f"trace: at {where}, {error}") from error
            yield recording


def _stored(arrays: Mapping[str, Array], pre_as: str = "h_pre") -> dict[str, StoredTensor]:
    return {
        pre_as if name == "h_pre" else name: in_memory(name, array)
        for name, array in arrays.items()
    }
