"""What a variant computes from given inputs, and how far an honest port of it may stray."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.arithmetic import Bounded
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.bounds.tape import Elementwise, Node, Tape
from mhc_np.verify.spec.operations import has_channels, has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant

COEFFICIENTS = "h_pre", "previous_pre", "h_post", "h_res", "weights"
_PARTS_OF_LOGITS = "dots", "mixes", "scaled", "logits"


class Expected(NamedTuple):
    """A port may be off by `error` before it rounds its output, and by `allowed` after."""

    value: Array
    error: Array
    allowed: Array


@quiet
def expect(
    variant: Variant, inputs: Mapping[str, Array], names: Collection[str]
) -> dict[str, Expected]:
    """The outputs and gradients in `names`, with their tolerances."""
    expected = {}
    for name, result in Evaluation(variant, inputs, with_bounds=True).results(names).items():
        error = np.broadcast_to(result.bound + variant.precision.underflow, result.value.shape)
        allowed = error + output_rounding(variant, name, np.abs(result.value) + error)
        expected[name] = Expected(result.value, error, allowed)
    return expected


@quiet
def values(
    variant: Variant, inputs: Mapping[str, Array], names: Collection[str]
) -> dict[str, Array]:
    """`names` may also be those of tensors between the steps, if the op has them."""
    results = Evaluation(variant, inputs, with_bounds=False).results(names)
    return {name: result.value for name, result in results.items()}


def output_rounding(variant: Variant, name: str, magnitudes: Array) -> Array:
    """The error of rounding an output to its type."""
    type_name, precision = variant.type_of(name), variant.precision
    truncates = "truncate" in precision.rounding and type_name in ("bfloat16", "float16")
    return FORMATS[type_name].spacing(magnitudes) / (1 if truncates else 2)


def limiter(kind: str, limit: float) -> Elementwise:
    """A cap is from above and a floor from below. A flush makes small values 0.

    A cut-off does that to negative values too, however large.
    """
    if kind == "cut-off":
        return lambda a: np.where(a < limit, 0, a)
    if kind == "flush":
        return lambda a: np.where(np.abs(a) < limit, 0, a)
    low = {"clamp": -limit, "cap": -np.inf, "floor": limit}[kind]
    return lambda a: np.clip(a, low, np.inf if kind == "floor" else limit)


class Evaluation:
    """The tensors of one run of an op's steps, by name.

    Whatever a variant does to a tensor as a whole, such as rounding it, happens when it is set.
    """

    def __init__(self, variant: Variant, arrays: Mapping[str, Array], with_bounds: bool) -> None:
        self.variant, self.rules, self.arrays = variant, variant.convention, arrays
        self.tokens, n, self.width = variant.sizes_of(arrays)
        self.layout = variant.layout(n)
        self.repeats = arrays.get("repeats")
        mean_repeats = 1 if self.repeats is None or not self.tokens else self.repeats.mean()
        self.tape = Tape(variant.precision, with_bounds, mean_repeats)
        self.nodes: dict[str, Node] = {}
        self.read_by: dict[str, Node] = {}  # the streams that a step reads, if they are not x
        self.inputs = {name: Node(Bounded(arrays[name])) for name in variant.op.forward_inputs}
        for name, node in self.inputs.items():
            node.is_stored = has_channels(name)
            self[name] = self._as_loaded(name, node)

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def __setitem__(self, name: str, node: Node) -> None:
        tape, variant, precision = self.tape, self.variant, self.variant.precision
        if name in variant.limited:
            node = tape.limit(node, limiter(variant.limit_kind, variant.limit))
        if name in variant.rounded:
            format_ = FORMATS[variant.rounded_to]
            node = tape.round(node, format_.round, lambda g: tape.math.rounded(g, format_.unit))
        if name in variant.declared_rounded:
            node = tape.round(node, FORMATS[precision.dtype].round)
        if (
            (name in COEFFICIENTS and precision.holds_in_16_bits("coefficients"))
            or (name in _PARTS_OF_LOGITS and precision.holds_in_16_bits("logits"))
            or name == "y_bias"
        ):
            node = tape.may_round(node)
        self.nodes[name] = node

    def rounds(self, name: str) -> bool:
        return name in self.variant.rounded or name in self.variant.declared_rounded

    def streams(self, reader: str) -> Node:
        return self.read_by.get(reader, self["x"])

    def results(self, names: Collection[str]) -> dict[str, Bounded]:
        op = self.variant.op
        for step in op.steps:
            step.run(self)
        outputs = {
            name: self[op.made_as(name)] for name in op.forward_outputs + op.optional_outputs
        }
        if "squares" in outputs:
            outputs["squares"] = self.tape.reshape(outputs["squares"], self.tokens)
        results = {name: node.bounded for name, node in (self.nodes | outputs).items()}
        if any(map(is_gradient, names)):
            results |= self._gradients(outputs, names)
        self.tape.nodes.clear()  # they refer back to the tape, and would keep its arrays alive
        return {name: results[name] for name in names if name in results}

    def _gradients(self, outputs: Mapping[str, Node], names: Collection[str]) -> dict[str, Bounded]:
        """A token that is repeated k times joins the parameters' sums with k times its gradient."""
        for name, node in outputs.items():
            if f"grad_{name}" in self.arrays:
                upstream = self._limited(f"grad_{name}", Bounded(self.arrays[f"grad_{name}"]))
                node.gradient_terms.append(self._times_repeats(upstream, 1))
        for name, node in self.inputs.items():
            node.is_constant = f"grad_{name}" not in names
        self.tape.backward()
        gradients = {}
        for name, node in self.inputs.items():
            gradient = self.tape.gradient(node)
            if has_tokens(name):
                gradient = self._times_repeats(gradient, -1)
            gradients[f"grad_{name}"] = self._limited(f"grad_{name}", gradient)
        return gradients

    def _times_repeats(self, gradient: Bounded, power: int) -> Bounded:
        if self.repeats is None:
            return gradient
        factors = self.repeats**power
        return gradient.map(lambda array: (array.T * factors).T)

    def _limited(self, name: str, gradient: Bounded) -> Bounded:
        if name not in self.variant.limited:
            return gradient
        function = limiter(self.variant.limit_kind, self.variant.limit)
        return self.tape.limit(Node(gradient), function).bounded

    def _as_loaded(self, name: str, node: Node) -> Node:
        for replaced, value in self.variant.replaced:
            if replaced == name:
                return self.tape.constant(np.full(node.shape, value))
        if name in self.variant.one_plus:
            return self.tape.add(node, self.tape.constant(1))
        return node
