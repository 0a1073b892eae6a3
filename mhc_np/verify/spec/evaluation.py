"""Running a variant on given inputs: its results, and how far an honest port may be from them.

`expect` gives the values with their tolerances. `evaluate` gives the values alone, and is faster.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.arithmetic import Bounded, Copies
from mhc_np.verify.bounds.formats import FORMATS, HALF_TYPES, schemes_of
from mhc_np.verify.bounds.tape import Node, Tape
from mhc_np.verify.spec.operations import has_channels, is_gradient
from mhc_np.verify.spec.variant import Edit, Sizes, Variant

Inputs = Mapping[str, Array]
COEFFICIENTS = "h_pre", "previous_pre", "h_post", "h_res", "weights"
# The tensors that a port may hold in a narrow type, with the rounding that declares it.
_ROUNDED_BY = {
    **dict.fromkeys((*COEFFICIENTS, "gates", "gated", "tanh"), "coefficients"),
    **dict.fromkeys(("dots", "mixes", "scaled", "logits", "z_low", "low"), "logits"),
    **dict.fromkeys(("normed", "gain", "v", "direction"), "normalised"),
}


class Expected(NamedTuple):
    """The right value of an output, with its tolerances.

    A port may be off by `error` before it rounds the output to its type, and by `allowed` after.
    """

    value: Array
    error: Array
    allowed: Array


@quiet
def expect(variant: Variant, inputs: Inputs, names: Collection[str]) -> dict[str, Expected]:
    """Compute the outputs and gradients in `names`, with their tolerances."""
    expected = {}
    for name, result in Evaluation(variant, inputs, with_bounds=True).results(names).items():
        error = np.broadcast_to(result.bound + variant.precision.underflow, result.value.shape)
        allowed = error + output_rounding(variant, name, np.abs(result.value) + error, error)
        expected[name] = Expected(result.value, error, allowed)
    return expected


@quiet
def evaluate(variant: Variant, inputs: Inputs, names: Collection[str]) -> dict[str, Array]:
    """Compute the outputs, gradients and tensors between the steps that are in `names`.

    A name that the op does not have is left out.
    """
    results = Evaluation(variant, inputs, with_bounds=False).results(names)
    return {name: result.value for name, result in results.items()}


def output_rounding(
    variant: Variant, name: str, magnitudes: Array, error: Array | float = 0.0
) -> Array:
    """The error of rounding an output to its type. `magnitudes` include its `error` so far."""
    type_name, precision = variant.type_of(name), variant.precision

    def rounding_to(type_name: str, sizes: Array) -> Array:
        truncates = "truncate" in precision.rounding and type_name in HALF_TYPES
        return FORMATS[type_name].spacing(sizes) / (1 if truncates else 2)

    first, narrow = rounding_to(type_name, magnitudes), precision.held_in("output")
    if narrow in (None, type_name) or variant.op.made_as(name) != "u":
        return first
    # The port may round to the streams' type before it quantises, and does so after it dequantises.
    sizes, slack = np.abs(magnitudes) + first, 2 * (error + first)
    errors = [
        rounding_to(s, sizes) if isinstance(s, str) else s.largest_error(sizes, slack)
        for s in schemes_of(narrow)
    ]
    second = np.max(errors, 0)
    return first + second + rounding_to(type_name, sizes + second)


def generic_inputs(variant: Variant, n: int, upstream: Iterable[str] = ()) -> dict[str, Array]:
    """Inputs, and these upstream gradients, for one small token in which nothing cancels."""
    rng, names = np.random.RandomState(0), (*variant.op.forward_inputs, *upstream)
    inputs = {name: rng.uniform(-1, 1, variant.shape_of(name, Sizes(1, n, 7))) for name in names}
    return {name: abs(a) if name in ("squares", "pre_error") else a for name, a in inputs.items()}


@quiet
@functools.lru_cache(maxsize=64)
def sites_of(variant: Variant) -> frozenset[str]:
    """The sites at which this variant can be edited, found by running it."""
    evaluation = Evaluation(variant, generic_inputs(variant, 2), with_bounds=False)
    evaluation.results(())
    return frozenset(evaluation.sites)


class Evaluation:
    """One run of an op's steps, which holds their tensors by name.

    A step reads `e[name]`, and stores with `e[name] = node`. The variant's edits happen there: when
    a tensor is stored (the sites "step.name", then "name"), or when a step first reads it
    ("step.name"). `nodes` has the tensors as stored, without the edits made on reading.
    """

    def __init__(self, variant: Variant, arrays: Inputs, with_bounds: bool) -> None:
        self.variant, self.convention, self.arrays = variant, variant.convention, arrays
        self.tokens, n, self.width = variant.sizes_of(arrays)
        self.layout = variant.layout(n)
        has_copies = "copies" in arrays and self.tokens
        copies = Copies(arrays["copies"], arrays["net_copies"]) if has_copies else None
        self.tape = Tape(variant.precision, with_bounds, copies)
        self.nodes: dict[str, Node] = {}
        self.sites: set[str] = set()
        self._step, self.site = "input", ""  # where an edit is being applied
        self._seen_by_step: dict[str, Node] = {}
        self.inputs = {name: Node(Bounded(arrays[name])) for name in variant.op.forward_inputs}
        for name, node in self.inputs.items():
            if name == "x" and variant.op.is_broadcast:
                node = self.tape.for_each_stream(node, n)
            node.is_stored = has_channels(name)
            self[name] = node

    def __getitem__(self, name: str) -> Node:
        if name not in self._seen_by_step:
            self._seen_by_step[name] = self._edited(f"{self._step}.{name}", self.nodes[name])
        return self._seen_by_step[name]

    def __setitem__(self, name: str, node: Node) -> None:
        node = self._edited(name, self._edited(f"{self._step}.{name}", node))
        narrow = self.variant.precision.narrow_types.get(_ROUNDED_BY.get(name, ""))
        if narrow or name == "y_bias":  # a port may hold y_bias in the streams' type
            node = self.tape.may_round(node, narrow)
        self.nodes[name] = self._seen_by_step[name] = node

    def is_edited(self, name: str) -> bool:
        """Whether an edit has this site. A step asks before it forms a tensor only for edits.

        Asking also makes the site known to `sites_of`.
        """
        self.sites.add(name)
        return name in self.variant.edits_by_site

    def results(self, names: Collection[str]) -> dict[str, Bounded]:
        """Run the steps, and the backward pass if `names` has a gradient. Return those named."""
        op = self.variant.op
        for step in op.steps:
            self._step, self._seen_by_step = step.name, {}
            step.run(self)
        self._step = "output"
        outputs = {
            name: self._edited(f"output.{name}", self.nodes[op.made_as(name)])
            for name in op.forward_outputs + op.optional_outputs
        }
        if "squares" in outputs:
            outputs["squares"] = self.tape.reshape(outputs["squares"], self.tokens)
        results = {name: node.bounded for name, node in (self.nodes | outputs).items()}
        if any(map(is_gradient, names)):
            results |= self._gradients(outputs, names)
        # The nodes' pullbacks refer to the tape and to this run. Such cycles keep arrays alive.
        self.tape.nodes, self.nodes, self._seen_by_step = [], {}, {}
        return {name: results[name] for name in names if name in results}

    def _gradients(self, outputs: Mapping[str, Node], names: Collection[str]) -> dict[str, Bounded]:
        for name, node in outputs.items():
            if f"grad_{name}" in self.arrays:
                node.gradient_terms.append(Bounded(self.arrays[f"grad_{name}"]))
        for name, node in self.inputs.items():
            node.is_constant = f"grad_{name}" not in names
        self.tape.backward()
        return {f"grad_{name}": self.tape.gradient(node) for name, node in self.inputs.items()}

    def _edited(self, site: str, node: Node) -> Node:
        """Apply the variant's edits at this site."""
        self.sites.add(site)
        for edit in self.variant.edits_by_site.get(site, ()):
            self.site = site
            node = self._apply(edit, node)
        return node

    def _apply(self, edit: Edit, node: Node) -> Node:
        def changed(bounded: Bounded = node.bounded) -> Bounded:
            return edit.action(self, Node(bounded), edit.value).bounded

        if edit.of == "gradient":
            return self.tape.with_other_backward(node, pull=changed)
        if edit.of == "saved":
            return self.tape.with_other_backward(node, recall=changed)
        return edit.action(self, node, edit.value)
