"""Finding the steps in which a fault may lie, when no replay says so.

A step is cleared if perturbing it in the reference changes no entry that is wrong; if an output
shows its result, and is right; or if the port comes right on inputs that give the step the same
values as before, and make other steps trivial.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.diagnose.evidence import GROSS, Evidence
from mhc_np.verify.judge.observation import Failure, Observation, failures_of
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, sites_of
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.steps import AGGREGATE, LOGITS, MIX
from mhc_np.verify.spec.variant import Variant

Inputs = Mapping[str, Array]
_PERTURBATION = 1e3  # enough to bring a logit back from any clamp or saturation
_TOKENS_TRIED = 3  # in experiments, each of which calls the port many times
_FAILURES_TRIED = 8  # for a result that no coefficients could give
_MOST_EXCESS_RANKED = 1e4  # errors beyond this are all alike in being easy to see
_UNCHANGED = 1e-12  # a relative change that the reference's own rounding could make
_AFTER_LOGITS = "pre_gate post_gate residual aggregate mix output_norm"


class Simplification(NamedTuple):
    """A change to one token's inputs that makes some steps trivial.

    The `unchanged` steps get the same values as before. So if the port comes right, they are
    cleared.
    """

    needs: str  # the names of the inputs that the op must have
    change: Callable[[Inputs, Inputs], Inputs]  # from the inputs and the tensors between the steps
    unchanged: str  # the names of steps


def _logits_from_the_bias(inputs: Inputs, inner: Inputs) -> Inputs:
    """Put the logits in the bias, and make the weight and the scale 0."""
    zeros = {name: 0 * inputs[name] for name in ("weight", "scale") if name in inputs}
    return zeros | {"bias": inner["logits"][0]}


def _one_column_of_weight(inputs: Inputs, inner: Inputs) -> Inputs:
    """Get the same projection from one column of the weight, so that its sums have one term."""
    v = inner["x"][0].ravel() * inputs.get("norm_weight", 1)
    # An early column, which a sum that loses its later parts still has.
    at, weight = np.abs(v[: len(v) // 16 + 1]).argmax(), 0 * inputs["weight"]
    weight[:, at] = np.nan_to_num(inputs["weight"] @ v / v[at], posinf=0, neginf=0)
    return {"weight": weight}


def _unit_norm(inputs: Inputs, inner: Inputs) -> Inputs:
    """Scale the token to a mean square of 1, and the weight to give the same mixes."""
    factor = np.nan_to_num(inner["mean_square"][0, 0] ** -0.5, posinf=1)
    again = inner["1/r"][0, 0] / factor  # what eps had made of the norm
    scaled = {name: inputs[name] * factor for name in ("x", "y", "y_bias") if name in inputs}
    return scaled | {"weight": inputs["weight"] * again}


def _no_scale(inputs: Inputs, inner: Inputs) -> Inputs:
    """Make the scale 1, and change the bias to give the same logits."""
    return {"scale": 1 + 0 * inputs["scale"], "bias": (inner["logits"] - inner["mixes"])[0]}


def _one_stream_a_channel(inputs: Inputs, inner: Inputs) -> Inputs:
    """Make each channel 1 in just one of the streams or y, so that each coefficient shows alone.

    That needs logits that no longer depend on x. Where it does not apply, nothing is changed.
    """
    _, n, width = inner["x"].shape
    if (
        width <= n
        or inputs["x"].ndim == 2
        or inputs["scale"].any()
        or any(map(is_gradient, inputs))
    ):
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


def locate(evidence: Evidence) -> tuple[str, ...]:
    """The steps that the evidence has not cleared, in the op's order."""
    variant, failures = evidence.variant, evidence.failures
    if len(variant.op.step_names) == 1:
        return variant.op.step_names
    is_backward = is_gradient(failures[0].output)
    failures = [f for f in failures if is_gradient(f.output) == is_backward]
    if step := next(filter(None, map(_wrong_mixing_step, failures[:_FAILURES_TRIED])), None):
        return (step,)
    suspects = upstream_steps(failures) - _steps_shown_right(evidence)
    if evidence.experiments:
        narrowed = next(filter(None, _by_experiment(evidence, failures)), suspects)
        suspects = (suspects & narrowed) or suspects
    return tuple(step for step in variant.op.step_names if step in suspects)


def upstream_steps(failures: Sequence[Failure]) -> set[str]:
    """The steps on which the wrong outputs depend at all, found on a small random token."""
    variant, sizes = failures[0].variant, failures[0].observation.sizes._replace(tokens=1, width=3)
    rng, outputs = np.random.RandomState(0), {failure.output for failure in failures}
    names = [name for name in failures[0].observation.inputs if "copies" not in name]
    inputs = {name: rng.uniform(0.5, 1, variant.shape_of(name, sizes)) for name in names}
    reach = _entries_reached(variant, inputs, outputs, adds_to_gradients=False)
    return {step for step, changed in reach.items() if any(map(np.any, changed.values()))}


def _steps_shown_right(evidence: Evidence) -> set[str]:
    """The steps whose whole result is among the outputs, and right in every case."""
    op, wrong = evidence.variant.op, {failure.output for failure in evidence.failures}
    right = set(evidence.failures[0].observation.outputs) - wrong
    if is_gradient(evidence.failures[0].output):
        return {"logits"} if {"grad_weight", "grad_bias", "grad_scale"} <= right else set()
    # What two steps make, or what a later step reads after it has been stored, shows less.
    shown = {op.made_as(name) for name in right} - {"u", "x_next"}
    return {step.name for step in op.steps if step.makes and set(step.makes) <= shown}


@quiet
def _wrong_mixing_step(failure: Failure) -> str | None:
    """Name the step that makes u or x_next, if no coefficients could give the port's result.

    The result must be a linear combination of the streams and y, which least squares tests.
    """
    variant, observation, op = failure.variant, failure.observation, failure.variant.op
    step = {"u": AGGREGATE, "x_next": MIX}.get(op.made_as(failure.output))
    if step is None or not op.has(step) or variant.output_norm_eps is not None:
        return None
    row = int(failure.excess.argmax())
    token = observation.part([], np.array([row])).inputs
    if step is AGGREGATE:  # which in a fused op reads the new streams
        basis = evaluate(variant, token, ["x"])["x"][0]
    else:
        basis = np.vstack([token["x"][0], token["y"], *filter(np.any, [token.get("y_bias", 0)])])
    got = np.atleast_2d(failure.got[row]).astype(np.float64)
    if not np.isfinite(got).all() or got.shape[1] < 2 * len(basis):
        return None
    lengths = np.linalg.norm(basis, axis=1, keepdims=True)
    basis = basis / np.where(lengths > 0, lengths, 1)
    coefficients = got @ np.linalg.pinv(basis)
    format_ = FORMATS[variant.precision.dtype]
    rounding = format_.spacing(np.abs(coefficients) @ np.abs(basis))
    is_beyond = np.linalg.norm(got - coefficients @ basis) > GROSS * np.linalg.norm(rounding)
    return step.name if is_beyond else None


def _by_experiment(evidence: Evidence, failures: Sequence[Failure]) -> Iterator[set[str] | None]:
    """Yield, for a few wrong tokens, the steps that stay suspect when that token fills a call."""
    finite = [f for f in failures if np.isfinite(f.got).all() and f.excess.max() > GROSS]
    ranked = sorted(
        finite,
        key=lambda f: (
            f.observation.is_large,
            f.observation.sizes.width <= f.observation.sizes.n,
            -np.median(np.minimum(f.excess, _MOST_EXCESS_RANKED)),
        ),
    )
    for failure in ranked[:_TOKENS_TRIED]:
        observation = failure.observation
        row = int(failure.excess.argmax()) if has_tokens(failure.output) else 0
        token = {n: a[[row]] if has_tokens(n) else a for n, a in observation.inputs.items()}
        yield _Experiment(evidence, observation, is_gradient(failure.output)).suspects(token)


class _Experiment:
    """Narrows down the suspect steps, by calls of the observation's size on one token."""

    def __init__(self, evidence: Evidence, observation: Observation, is_backward: bool) -> None:
        self.evidence, self.variant, self.observation = evidence, evidence.variant, observation
        self.is_backward, self.adds_to_gradients = is_backward, False

    def suspects(self, token: Inputs) -> set[str] | None:
        """The steps that stay suspect for this token, or None if the fault does not show on it.

        A backward pass is tried with each upstream gradient alone.
        """
        upstream = [name for name in token if is_gradient(name)]
        zeros = {name: 0 * token[name] for name in upstream}
        if not self.is_backward:
            return self._narrow({name: a for name, a in token.items() if name not in upstream})
        without = self._run({**token, **zeros})
        self.adds_to_gradients = without is None or bool(without[1])
        alone = [self._narrow({**token, **zeros, name: token[name]}) for name in upstream]
        found = [steps for steps in alone if steps]
        # A fault that shows with every upstream gradient most likely lies where their paths meet.
        return set().union(*found) if found else self._narrow(token)

    def _narrow(self, inputs: Inputs) -> set[str] | None:
        """Try each simplification in turn, and keep those under which the port is still wrong.

        Returns the steps that stay suspect, or None if the inputs show no gross error.
        """
        result = self._run(inputs)
        if not (result and _is_gross(result[1])):
            return None
        suspects = self._steps_reaching(*result) or set(self.variant.op.step_names)
        if not self.variant.op.has(LOGITS):
            return suspects
        for needs, change, unchanged in _SIMPLIFICATIONS:
            if not set(needs.split()) <= inputs.keys():
                continue
            inner = evaluate(self.variant, inputs, ["x", "mixes", "logits", "mean_square", "1/r"])
            with np.errstate(all="ignore"):
                changes = change(inputs, inner)
            if not changes or not (result := self._run({**inputs, **changes})):
                continue
            observation, failures = result
            if _is_gross(failures):
                inputs = {**inputs, **changes}
                suspects = (suspects & self._steps_reaching(observation, failures)) or suspects
            elif not failures:
                reach = _entries_reached(
                    self.variant, observation.inputs, observation.outputs, adds_to_gradients=False
                )
                visible = {s for s, changed in reach.items() if any(map(np.any, changed.values()))}
                suspects = (suspects - (set(unchanged.split()) & visible)) or suspects
        return (suspects - {"logits"} or suspects) if self._clears_logits(inputs) else suspects

    def _clears_logits(self, inputs: Inputs) -> bool:
        """Whether a call in which all logits are the same clears the step "logits".

        None of them can then be misread. So an output that is right shows the logits to be right,
        also for another output that is still wrong.
        """
        if self.is_backward or inputs["scale"].any():
            return False
        gates = inputs["bias"][: 2 * self.observation.sizes.n]
        for logit in (gates.min(), gates.max()):
            if result := self._run({**inputs, "bias": np.full_like(inputs["bias"], logit)}):
                observation, failures = result
                # Equal res logits give the same h_res whatever they are, so it shows nothing.
                right = {name for name in observation.outputs if not name.endswith("res")}
                right -= {failure.output for failure in failures}
                reach = _entries_reached(
                    self.variant, observation.inputs, right, adds_to_gradients=False
                )
                if _is_gross(failures) and any(map(np.any, reach["logits"].values())):
                    return True
        return False

    def _run(self, token: Inputs) -> tuple[Observation, list[Failure]] | None:
        """Call the port on copies of the token, and judge this pass. None if that cannot run."""
        experiments = self.evidence.experiments
        observation = experiments and experiments.with_one_token(self.observation, token)
        if not observation:
            return None
        own = observation.part(
            [n for n in observation.outputs if is_gradient(n) == self.is_backward]
        )
        return own, failures_of(self.variant, [own])

    def _steps_reaching(self, observation: Observation, failures: list[Failure]) -> set[str]:
        """The steps that can change the wrong entries.

        An output whose errors may follow from another's adds no steps of its own.
        """
        outputs = [failure.output for failure in failures]
        reach = _entries_reached(self.variant, observation.inputs, outputs, self.adds_to_gradients)
        groups = [
            {step for step, changed in reach.items() if (changed[f.output] & f.wrong).any()}
            for f in failures
        ]
        least = [steps for steps in groups if not any(other < steps for other in groups)]
        return set().union(*least) if all(groups) else set()


def _is_gross(failures: list[Failure]) -> bool:
    """Whether the outputs are finite, and some error is too large to be chance."""
    is_finite = all(np.isfinite(failure.got).all() for failure in failures)
    return is_finite and any(failure.excess.max() > GROSS for failure in failures)


@quiet
def _entries_reached(
    variant: Variant,
    inputs: Inputs,
    outputs: Sequence[str] | set[str] | Inputs,
    adds_to_gradients: bool,
) -> dict[str, dict[str, Array]]:
    """For each step, masks of the outputs' entries that change when the step is perturbed.

    With `adds_to_gradients`, a perturbed backward pass gives a gradient even where it gets none.
    """
    right, reach = evaluate(variant, inputs, outputs), {}
    for name in variant.op.step_names:
        made = {f"{name}.{t}" for step in variant.op.steps if step.name == name for t in step.makes}
        own = {site for site in sites_of(variant) if site.startswith(f"{name}.")}
        trials = [
            [
                Edit(_perturb, tuple(made & own), (sign, True)),
                Edit(_perturb, tuple(own), (sign, adds_to_gradients), "gradient"),
            ]
            for sign in (1, -1)
        ]
        results = [evaluate(variant.edited(edits), inputs, outputs) for edits in trials]
        reach[name] = {
            output: np.any([~np.isclose(r[output], value, _UNCHANGED, 0) for r in results], axis=0)
            for output, value in right.items()
        }
    return reach


def _perturb(e: Evaluation, node: Node, how: tuple[int, bool]) -> Node:
    """An edit's action: add large noise of one sign to a tensor, or else scale it by noise."""
    sign, adds = how
    noise = np.random.RandomState(0).uniform(0.5, 1, node.shape)
    if not adds:
        return e.tape.scale(node, 1 + noise)
    is_a_square = node.shape == (e.tokens, 1) and (node.value >= 0).all()
    perturbation = (1 if is_a_square else sign) * _PERTURBATION * noise * (1 + np.abs(node.value))
    return e.tape.add(node, e.tape.constant(perturbation))
