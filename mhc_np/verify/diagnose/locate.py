"""Finding the steps in which a fault may lie, when no replay names it.

A step is cleared in three ways. Spoiling it in the reference changes no entry that is wrong. Or an
output shows its result, and is right. Or the port comes right on inputs that give the step the
same values as before, and make other steps trivial.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.diagnose.scene import GROSS, Scene
from mhc_np.verify.judge.observation import Failure, Observation, failures_of
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import Evaluation, sites_of, values
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant

Inputs = Mapping[str, Array]
_SPOILING = 1e3  # enough to bring a logit back from any clamp or saturation
_TOKENS_TRIED = 3
_AFTER_LOGITS = "pre_gate post_gate residual aggregate mix output_norm"


class Simplification(NamedTuple):
    """Other inputs for one token. The `unchanged` steps get the same values as before."""

    needs: str  # inputs
    change: Callable[[Inputs, Inputs], Inputs]  # from the inputs and the tensors between the steps
    unchanged: str


def _logits_from_the_bias(inputs: Inputs, inner: Inputs) -> Inputs:
    zeros = {name: 0 * inputs[name] for name in ("weight", "scale") if name in inputs}
    return zeros | {"bias": inner["logits"][0]}


def _one_column_of_weight(inputs: Inputs, inner: Inputs) -> Inputs:
    v = inner["x"][0].ravel() * inputs.get("norm_weight", 1)
    at, weight = np.abs(v[: len(v) // 16 + 1]).argmax(), 0 * inputs["weight"]
    weight[:, at] = np.nan_to_num(inputs["weight"] @ v / v[at], posinf=0, neginf=0)
    return {"weight": weight}


def _unit_norm(inputs: Inputs, inner: Inputs) -> Inputs:
    factor = np.nan_to_num(inner["mean_square"][0, 0] ** -0.5, posinf=1)
    again = inner["1/r"][0, 0] / factor  # what eps had made of the norm
    scaled = {name: inputs[name] * factor for name in ("x", "y", "y_bias") if name in inputs}
    return scaled | {"weight": inputs["weight"] * again}


def _no_scale(inputs: Inputs, inner: Inputs) -> Inputs:
    return {"scale": 1 + 0 * inputs["scale"], "bias": (inner["logits"] - inner["mixes"])[0]}


def _one_stream_a_channel(inputs: Inputs, inner: Inputs) -> Inputs:
    """Each coefficient then shows alone. The logits must no longer depend on x."""
    _, n, width = inputs["x"].shape
    if width <= n or inputs["scale"].any() or any(map(is_gradient, inputs)):
        return {}
    apart = 1.0 * (np.arange(width) % (n + 1) == np.arange(n + 1)[:, None])
    return {"x": apart[None, :n]} | ({"y": apart[None, n]} if "y" in inputs else {})


_SIMPLIFICATIONS = [
    Simplification("bias", _logits_from_the_bias, _AFTER_LOGITS),
    Simplification("weight bias", _one_column_of_weight, f"logits {_AFTER_LOGITS}"),
    Simplification("weight bias", _unit_norm, "logits"),
    Simplification("bias", _no_scale, "projection"),
    Simplification("x bias", _one_stream_a_channel, "logits pre_gate post_gate residual"),
    Simplification("y bias", lambda inputs, _: {"y": 0 * inputs["y"]}, ""),
    Simplification("x y bias", lambda inputs, _: {"x": 0 * inputs["x"]}, ""),
]


def locate(scene: Scene) -> tuple[str, ...]:
    """The steps that the evidence has not cleared, in the op's order."""
    variant, failures = scene.variant, scene.failures
    if len(variant.op.step_names) == 1:
        return variant.op.step_names
    is_backward = is_gradient(failures[0].output)
    failures = [f for f in failures if is_gradient(f.output) == is_backward]
    suspects = upstream_steps(failures) - _shown_right(scene)
    if scene.experiments:
        narrowed = next(filter(None, _by_experiment(scene, failures)), suspects)
        suspects = (suspects & narrowed) or suspects
    return tuple(step for step in variant.op.step_names if step in suspects)


def upstream_steps(failures: Sequence[Failure]) -> set[str]:
    """The steps on which the wrong outputs depend, for any inputs."""
    variant, sizes = failures[0].variant, failures[0].observation.sizes._replace(tokens=1, width=3)
    rng, outputs = np.random.RandomState(0), {failure.output for failure in failures}
    names = [name for name in failures[0].observation.inputs if "copies" not in name]
    inputs = {name: rng.uniform(0.5, 1, variant.shape_of(name, sizes)) for name in names}
    reach = _reach(variant, inputs, outputs, from_nothing=False)
    return {step for step, changed in reach.items() if any(map(np.any, changed.values()))}


def _shown_right(scene: Scene) -> set[str]:
    """The steps whose whole result is among the outputs, and right in every case."""
    op, wrong = scene.variant.op, {failure.output for failure in scene.failures}
    right = set(scene.failures[0].observation.outputs) - wrong
    if is_gradient(scene.failures[0].output):
        return {"logits"} if {"grad_weight", "grad_bias", "grad_scale"} <= right else set()
    # What two steps make, or what a later step reads after it has been stored, shows less.
    shown = {op.made_as(name) for name in right} - {"u", "x_next"}
    return {step.name for step in op.steps if step.makes and set(step.makes) <= shown}


def _by_experiment(scene: Scene, failures: Sequence[Failure]) -> Iterator[set[str] | None]:
    """For a few wrong tokens in turn, the steps that stay suspect when that token fills a call."""
    finite = [f for f in failures if np.isfinite(f.got).all() and f.excess.max() > GROSS]
    ranked = sorted(
        finite,
        key=lambda f: (
            f.observation.is_large,
            f.observation.sizes.width <= f.observation.sizes.n,
            -np.median(np.minimum(f.excess, 1e4)),
        ),
    )
    for failure in ranked[:_TOKENS_TRIED]:
        observation = failure.observation
        row = failure.excess.argmax() if has_tokens(failure.output) else 0
        token = {n: a[[row]] if has_tokens(n) else a for n, a in observation.inputs.items()}
        yield _Experiment(scene, observation, is_gradient(failure.output)).suspects(token)


class _Experiment:
    """Calls of the size of `observation`, in which all tokens are the same."""

    def __init__(self, scene: Scene, observation: Observation, is_backward: bool) -> None:
        self.scene, self.variant, self.observation = scene, scene.variant, observation
        self.is_backward, self.from_nothing = is_backward, False

    def suspects(self, token: Inputs) -> set[str] | None:
        """None if the fault does not show in such a call."""
        upstream = [name for name in token if is_gradient(name)]
        zeros = {name: 0 * token[name] for name in upstream}
        if not self.is_backward:
            return self._narrow({name: a for name, a in token.items() if name not in upstream})
        without = self._run({**token, **zeros})
        self.from_nothing = without is None or bool(without[1])
        alone = [self._narrow({**token, **zeros, name: token[name]}) for name in upstream]
        found = [steps for steps in alone if steps]
        # A fault that shows with every upstream gradient most likely lies where their paths meet.
        return set().union(*found) if found else self._narrow(token)

    def _narrow(self, inputs: Inputs) -> set[str] | None:
        result = self._run(inputs)
        if not (result and _is_gross(result[1])):
            return None
        suspects = self._reaching(*result) or set(self.variant.op.step_names)
        for needs, change, unchanged in _SIMPLIFICATIONS:
            if not set(needs.split()) <= inputs.keys():
                continue
            inner = values(self.variant, inputs, ["x", "mixes", "logits", "mean_square", "1/r"])
            with np.errstate(all="ignore"):
                changes = change(inputs, inner)
            if not changes or not (result := self._run({**inputs, **changes})):
                continue
            observation, failures = result
            if _is_gross(failures):
                inputs = {**inputs, **changes}
                suspects = (suspects & self._reaching(observation, failures)) or suspects
            elif not failures:
                reach = _reach(self.variant, observation.inputs, observation.outputs, False)
                visible = {s for s, changed in reach.items() if any(map(np.any, changed.values()))}
                suspects = (suspects - (set(unchanged.split()) & visible)) or suspects
        return suspects

    def _run(self, token: Inputs) -> tuple[Observation, list[Failure]] | None:
        experiments = self.scene.experiments
        observation = experiments and experiments.with_one_token(self.observation, token)
        if not observation:
            return None
        own = observation.part(
            [n for n in observation.outputs if is_gradient(n) == self.is_backward]
        )
        return own, failures_of(self.variant, [own])

    def _reaching(self, observation: Observation, failures: list[Failure]) -> set[str]:
        """The steps that can change the wrong entries. An output whose errors may follow from
        another's adds none of its own."""
        outputs = [failure.output for failure in failures]
        reach = _reach(self.variant, observation.inputs, outputs, self.from_nothing)
        groups = [
            {step for step, changed in reach.items() if (changed[f.output] & f.wrong).any()}
            for f in failures
        ]
        least = [steps for steps in groups if not any(other < steps for other in groups)]
        return set().union(*least) if all(groups) else set()


def _is_gross(failures: list[Failure]) -> bool:
    is_finite = all(np.isfinite(failure.got).all() for failure in failures)
    return is_finite and any(failure.excess.max() > GROSS for failure in failures)


@quiet
def _reach(
    variant: Variant, inputs: Inputs, outputs: Sequence[str] | set[str] | Inputs, from_nothing: bool
) -> dict[str, dict[str, Array]]:
    """For each step, the entries of each output that change when the step is spoilt.

    With `from_nothing`, a spoilt backward pass gives a gradient even where it gets none.
    """
    right, reach = values(variant, inputs, outputs), {}
    for name in variant.op.step_names:
        made = {f"{name}.{t}" for step in variant.op.steps if step.name == name for t in step.makes}
        own = {site for site in sites_of(variant) if site.startswith(f"{name}.")}
        trials = [
            [
                Edit(_spoil, tuple(made & own), (sign, True)),
                Edit(_spoil, tuple(own), (sign, from_nothing), "gradient"),
            ]
            for sign in (1, -1)
        ]
        results = [values(variant.edited(edits), inputs, outputs) for edits in trials]
        reach[name] = {
            output: np.any([~np.isclose(r[output], value, 1e-12, 0) for r in results], axis=0)
            for output, value in right.items()
        }
    return reach


def _spoil(e: Evaluation, node: Node, how: tuple[int, bool]) -> Node:
    sign, adds = how
    noise = np.random.RandomState(0).uniform(0.5, 1, node.shape)
    if not adds:
        return e.tape.scale(node, 1 + noise)
    is_a_square = node.shape == (e.tokens, 1) and (node.value >= 0).all()
    spoilt = (1 if is_a_square else sign) * _SPOILING * noise * (1 + np.abs(node.value))
    return e.tape.add(node, e.tape.constant(spoilt))
