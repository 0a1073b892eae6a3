"""The mistakes that only a whole model can make. Each is replayed before it is named."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checkpoints.names import layer_name
from mhc_np.ops.initial import init_params
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.model.stages import Model, Place
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.evaluation import Evaluation
from mhc_np.verify.spec.steps import AGGREGATE, MIX, Step, step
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


# The post step.


@step()
def _NO_POST_STEP(e: Evaluation) -> None:
    e["x_next"] = e["x"]


@step()
def _WITHOUT_Y(e: Evaluation) -> None:
    e["x_next"] = e["mixed"]


@step()
def _WITHOUT_STREAMS(e: Evaluation) -> None:
    e["x_next"] = e["written"]


@step()
def _PLAIN_RESIDUAL(e: Evaluation) -> None:
    e["x_next"] = e.tape.add(e["x"], e.tape.reshape(e["y"], e.tokens, 1, e.width))


@step()
def _POST_STEP_AGAIN(e: Evaluation) -> None:
    e["x"] = e.tape.may_round(e["x_next"])
    MIX.run(e)


def _copies_of(weights: Callable[[int], Array]) -> Step:
    """Every stream becomes this mixture of them all."""

    def run(e: Evaluation) -> None:
        n, tape = e.layout.n, e.tape
        mixture = tape.constant(np.broadcast_to(weights(n), (e.tokens, n, n)))
        e["x_next"] = tape.matmul(mixture, tape.may_round(e["x_next"]))

    return Step((), run)


_AFTER_THE_MIXING = {
    "the post step is skipped: the streams leave as they entered": _NO_POST_STEP,
    "the sublayer's output y is not added to the streams": _WITHOUT_Y,
    "the old streams are dropped: only h_post · y is left": _WITHOUT_STREAMS,
    "y is added to every stream as in a plain residual, with no h_post or h_res": _PLAIN_RESIDUAL,
    "the post step is applied twice": _POST_STEP_AGAIN,
    "the streams are replaced by copies of their mean": _copies_of(lambda n: np.ones(n) / n),
    "the streams are replaced by copies of their sum": _copies_of(np.ones),
    "the streams are replaced by copies of the first": _copies_of(lambda n: np.eye(n)[0]),
}


def _other_mixing(model: Model, k: int, variant: Variant) -> Iterator[Hypothesis]:
    for message, last in _AFTER_THE_MIXING.items():
        op = replace(variant.op, steps=(*variant.op.steps, last))
        yield Hypothesis(Fault("wiring", message), replace(variant, op=op))
    for name, key, message in (
        ("y", f"layers.{k - 1}.y", "the output y of the sublayer before is added, and not its own"),
        ("y", f"layers.{k}.u", "the sublayer is skipped: its input u is added in place of y"),
    ):
        if key in model.trace:
            yield Hypothesis(Fault("wiring", message), variant, _from_trace(model, name, key))


# Steps in the wrong order.


def _reading_previous_x(*readers: str) -> Step:
    def run(e: Evaluation) -> None:
        e.read_by |= dict.fromkeys(readers, e["previous_x"])

    return Step((), run)


_BEFORE_THE_PROJECTION = {
    "its coefficients come": _reading_previous_x("squares", "dots"),
    "its coefficients and u come": _reading_previous_x("squares", "dots", "u"),
    "u comes": _reading_previous_x("u"),
}


def _other_timing(model: Model, k: int, variant: Variant) -> Iterator[Hypothesis]:
    op = variant.op
    for what, first in _BEFORE_THE_PROJECTION.items() if k - 1 in model.trace.layers else ():
        early = replace(op, steps=(first, *op.steps), forward_inputs=(*op.inputs, "previous_x"))
        message = f"{what} from the streams as they were before the last layer's post step"
        inputs = _from_trace(model, "previous_x", f"layers.{k - 1}.x")
        yield Hypothesis(Fault("wiring", message), replace(variant, op=early), inputs)

    has_u = f"layers.{k}.u" in model.trace
    if has_u and not model.convention.pre_lag and (pre := model.pre_of(k - 1)):
        lagged = replace(op, forward_inputs=(*op.inputs, "previous_pre", "pre_error"))
        message = "u is aggregated with the h_pre of the layer before; the convention has no lag"
        yield Hypothesis(
            Fault("pre_lag", message),
            replace(variant, op=lagged).changed({"pre_lag": True}),
            _with_lag(pre),
        )


def _other_exits(model: Model, variant: Variant) -> Iterator[Hypothesis]:
    right = f"the convention's exit is {model.convention.exit!r}"
    for kind in ("mean", "sum", "first", "last"):
        what = "of the streams" if kind in ("mean", "sum") else "stream"
        fault = Fault("head", f"the result is the {kind} {what}; {right}")
        yield Hypothesis(fault, variant.changed({"fixed_exit": kind}))
    if model.convention.exit != "last_pre" and (pre := model.pre_of(model.depth - 1)):
        inputs = dict.fromkeys([*variant.op.inputs, "previous_pre", "pre_error"])
        lagged = replace(variant, op=replace(variant.op, forward_inputs=tuple(inputs)))
        fault = Fault("head", f"the streams are summed with the last layer's h_pre; {right}")
        yield Hypothesis(fault, lagged.changed({"pre_lag": True}), _with_lag(pre))


def _from_trace(model: Model, name: str, key: str) -> Inputs:
    return lambda positions: {name: model.rows(key, positions)}


def _with_lag(pre: Mapping[str, Array]) -> Inputs:
    return lambda at: {"previous_pre": pre["h_pre"][at], "pre_error": pre["pre_error"][at]}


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

    choices = product(*([None, *labels] for labels in values.values()))
    for choice in sorted(choices, key=lambda choice: -choice.count(None))[1:]:
        labels = {name: label for name, label in zip(values, choice, strict=True) if label}
        if "weight" not in labels or "scale" not in labels:  # no weight, nothing to scale
            what = in_words([f"the {name} were {label}" for name, label in labels.items()])
            what = what.replace("the weight", "the scale or the weight")  # none can tell which
            fault = Fault("missing_parameter", f"it behaves as if {what}: absent, or never loaded")
            yield Hypothesis(fault, variant, functools.partial(filled, labels))
