"""The likely mistakes in a model's wiring, replayed with inputs that other layers lend."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.checkpoints.names import layer_name
from mhc_np.ops.initial import init_params
from mhc_np.verify.diagnose.mistakes import mistakes_of
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.model.stages import Model, Place
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.steps import AGGREGATE, MIX
from mhc_np.verify.spec.variant import Variant

Inputs = Callable[[Array], Mapping[str, Array]]  # for the tokens at some positions
_PARAMETERS = "weight", "bias", "scale"


class Hypothesis(NamedTuple):
    """That the port computes `variant`, with some of its inputs replaced."""

    fault: Fault
    variant: Variant
    inputs: Inputs = lambda positions: {}
    pattern: Hashable = None  # what it has in common with the same mistake in another layer
    is_rare: bool = False  # and one of many, so that it is not tried in every layer

    @property
    def kind(self) -> Hashable:
        return self.pattern or self.fault

    def reproduces(self, observation: Observation) -> bool:
        inputs = {**observation.inputs, **self.inputs(observation.positions)}
        return replace(observation, inputs=inputs).passes(self.variant)


def hypotheses(model: Model, place: Place, variant: Variant) -> Iterator[Hypothesis]:
    """The likeliest first, since on streams that are copies several may fit."""
    op = variant.op
    if "weight" in op.inputs:
        yield from _unloaded_parameters(model, place, variant)
    if place == "exit":
        yield from _other_exits(model, variant)
    else:
        yield from _other_mixing(model, place, variant) if op.has(MIX) else ()
        yield from _other_timing(model, place, variant) if op.has(AGGREGATE) else ()
        yield from _other_parameters(model, place, variant) if "weight" in op.inputs else ()


def _shared(variant: Variant, name: str, step: str) -> Iterator[tuple[Fault, Variant]]:
    """The forward mistakes of this name that any port can make in that step."""
    for mistake in mistakes_of(variant):
        steps = mistake.steps.split()
        if mistake.name == name and steps[0] == step:
            own = tuple(step for step in variant.op.step_names if step in steps)
            for form in mistake.usual_forms(variant):
                if form[-1].of == "tensor":
                    found = variant.edited(form)
                    yield Fault(name, mistake.describe(form, found, variant), own), found


def _other_mixing(model: Model, k: int, variant: Variant) -> Iterator[Hypothesis]:
    yield from itertools.starmap(Hypothesis, _shared(variant, "wiring", "mix"))
    for key, message in (
        (f"layers.{k - 1}.y", "the output y of the sublayer before is added, and not its own"),
        (f"layers.{k}.u", "the sublayer is skipped: its input u is added in place of y"),
    ):
        if key in model.trace:
            yield Hypothesis(Fault("wiring", message), variant, _from_trace(model, "y", key))


def _other_timing(model: Model, k: int, variant: Variant) -> Iterator[Hypothesis]:
    op = variant.op
    if k - 1 in model.trace.layers:
        early = replace(variant, op=replace(op, forward_inputs=(*op.inputs, "previous_x")))
        inputs = _from_trace(model, "previous_x", f"layers.{k - 1}.x")
        for fault, found in _shared(early, "wiring", "aggregate"):
            if found.edits[-1].value == "previous_x":
                yield Hypothesis(fault, found, inputs)

    has_u = f"layers.{k}.u" in model.trace
    if has_u and not model.convention.pre_lag and (pre := model.pre_of(k - 1)):
        message = "u is aggregated with the h_pre of the layer before; the convention has no lag"
        yield _with_lag(Fault("pre_lag", message), variant, pre)


def _other_exits(model: Model, variant: Variant) -> Iterator[Hypothesis]:
    yield from itertools.starmap(Hypothesis, _shared(variant, "head", "aggregate"))
    if model.convention.exit != "last_pre" and (pre := model.pre_of(model.depth - 1)):
        right = f"the convention's exit is {model.convention.exit!r}"
        fault = Fault("head", f"the streams are summed with the last layer's h_pre; {right}")
        yield _with_lag(fault, variant, pre)


def _from_trace(model: Model, name: str, key: str) -> Inputs:
    return lambda positions: {name: model.rows(key, positions)}


def _with_lag(fault: Fault, variant: Variant, pre: Mapping[str, Array]) -> Hypothesis:
    """That the port aggregates with this h_pre of an earlier layer."""
    inputs = tuple(dict.fromkeys([*variant.op.inputs, "previous_pre", "pre_error"]))
    lagged = replace(variant, op=replace(variant.op, forward_inputs=inputs))
    return Hypothesis(
        fault,
        lagged.changed({"pre_lag": True}),
        lambda at: {"previous_pre": pre["h_pre"][at], "pre_error": pre["pre_error"][at]},
    )


# Parameters.


def _other_parameters(model: Model, k: int, variant: Variant) -> Iterator[Hypothesis]:
    def taken(other: int, names: tuple[str, ...], positions: Array) -> dict[str, Array]:
        return {name: array for name, array in model.parameters(other).items() if name in names}

    # The nearest first, and of two as near, the other half of the same block.
    others = sorted(set(range(model.depth)) - {k}, key=lambda j: (abs(j - k), j // 2 != k // 2))
    for names in (_PARAMETERS, *((name,) for name in _PARAMETERS), _PARAMETERS[1:]):
        what = "parameters" if names == _PARAMETERS else in_words([*names])
        for other in others:
            message = f"it matches the {what} of layer {other} ({layer_name(other)})"
            yield Hypothesis(
                Fault("wrong_parameters", message),
                variant,
                functools.partial(taken, other, names),
                pattern=(names, other - k),
                is_rare=names != _PARAMETERS,
            )


def _unloaded_parameters(model: Model, place: Place, variant: Variant) -> Iterator[Hypothesis]:
    """At zero or at a usual initial value. A random initial weight cannot be replayed."""
    true = model.parameters(place)
    values: dict[str, dict[str, Array | float]] = {
        "weight": {"0": 0.0},
        "bias": {"0": 0.0},
        "scale": {"1": 1.0, "0.01": 0.01},
    }
    if place != "exit":
        initial = init_params(model.layout.n, 1, layer_index=place, convention=model.convention)
        values["bias"]["that of init_params"] = initial.bias

    def filled(labels: dict[str, str], positions: Array) -> dict[str, Array]:
        return {name: 0 * true[name] + values[name][label] for name, label in labels.items()}

    choices = itertools.product(*([None, *labels] for labels in values.values()))
    for choice in sorted(choices, key=lambda choice: -choice.count(None))[1:]:
        labels = {name: label for name, label in zip(values, choice, strict=True) if label}
        if "weight" not in labels or "scale" not in labels:  # no weight, nothing to scale
            what = in_words([f"the {name} were {label}" for name, label in labels.items()])
            what = what.replace("the weight", "the scale or the weight")  # none can tell which
            fault = Fault("missing_parameter", f"it behaves as if {what}: absent, or never loaded")
            yield Hypothesis(fault, variant, functools.partial(filled, labels))
