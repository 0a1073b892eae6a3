"""Verifying a function by calling it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.conventions import CONVENTIONS, ConventionLike
from mhc_np.verify.assessment import assess, mark, new_report, skip
from mhc_np.verify.cases import Case, kind_of, make_inputs, select_cases
from mhc_np.verify.observations import Observation
from mhc_np.verify.operations import has_tokens
from mhc_np.verify.patterns import failures_of, find_tail
from mhc_np.verify.port import Port, PortError
from mhc_np.verify.report import Fault, Report, list_cases
from mhc_np.verify.variant import Variant, intended

_REPEATS = 3


def check(
    op: str,
    fn: Callable[..., Any],
    *,
    convention: ConventionLike | None = None,
    dtype: Any = "float32",
    framework: str = "numpy",
    device: Any = None,
    backward: bool = False,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    cases: Iterable[str] | None = None,
    streams: Iterable[int] = (4,),
    widths: Iterable[int] | None = None,
    strict: bool = False,
) -> Report:
    """Run a port on the test cases, and say what is wrong with it.

    Parameters
    ----------
    op : str
        The operation that `fn` computes, such as ``"layer_pre"`` or ``"sinkhorn_backward"``.
    fn : callable
        Takes the op's inputs by position. Returns its outputs in order, or some in a dict.
    convention : str or Convention
        Required, except for the ``project_*`` ops.
    dtype : {"float32", "bfloat16", "float16", "float64"}
        Of the streams, or of the logits where there are none.
    framework : {"numpy", "torch", "jax"}
        Whose tensors `fn` gets, on `device`.
    backward : bool
        Also check the gradients that the framework's autograd gives.
    options : dict
        The op's own arguments: ``iterations``, ``temperature``, ``epsilon`` or ``method``.
    rounding : sequence of str
        What the port does on purpose: ``"tf32"``, ``"coefficients"``, ``"atomics"``,
        ``"fast_math"`` or ``"truncate"``.
    cases, streams, widths : sequences
        The names of the cases to run, and the values of n and C that `fn` supports. For the
        simplex projections, `widths` are the lengths of the last axis.
    strict : bool
        Count warnings as faults.

    Returns
    -------
    Report
    """
    variant = intended(op, convention, dtype, options, rounding)
    port = Port(fn, variant, framework, device, backward)
    return _Session(port, variant, strict).run(select_cases(variant, cases, streams, widths))


def identify(
    op: str,
    fn: Callable[..., Any],
    *,
    dtype: Any = "float32",
    framework: str = "numpy",
    device: Any = None,
    backward: bool = False,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    cases: Iterable[str] | None = None,
    streams: Iterable[int] = (4,),
    widths: Iterable[int] | None = None,
    strict: bool = False,
) -> list[str]:
    """The names of the conventions whose values `fn` matches. The arguments are those of `check`.

    Several may match, since an op sees only some of a convention's fields.
    """
    matches: list[str] = []
    seen: dict[tuple[Case, tuple[str, ...]], Observation | PortError] = {}

    def agrees(port: Port, case: Case) -> bool:
        key = case, port.variant.op.inputs
        if key not in seen:
            try:
                seen[key] = port.run(case)
            except PortError as error:
                seen[key] = error
        observation = seen[key]
        return (
            isinstance(observation, Observation)
            and bool(observation.outputs)
            and observation.passes(port.variant)
        )

    for name in CONVENTIONS:
        variant = intended(op, name, dtype, options, rounding)
        port = Port(fn, variant, framework, device, backward)
        selected = select_cases(variant, cases, streams, widths)
        selected = [c for c in selected if c.tokens and not c.skip and (strict or not c.stress)]
        if selected and all(agrees(port, case) for case in selected):
            matches.append(name)
    errors = [result for result in seen.values() if isinstance(result, PortError)]
    if errors and len(errors) == len(seen):
        raise ValueError(
            f"fn: expected a port of {op} for framework={framework!r}, got one that never ran "
            f"({errors[0]})"
        ) from errors[0]
    return matches


class _Session:
    """One run of `check`, with the experiments that only a live function allows."""

    def __init__(self, port: Port, variant: Variant, strict: bool) -> None:
        self.port, self.variant, self.strict = port, variant, strict
        self.report = new_report(variant)
        self.observed: dict[Observation, Case] = {}
        self.errors: dict[tuple[str, bool], list[tuple[str, str]]] = {}

    def run(self, cases: list[Case]) -> Report:
        report = self.report
        for case in cases:
            self._observe(case)
        for (fault, lenient), errors in self.errors.items():
            message = f"{errors[0][1]}, in {list_cases([case for case, _ in errors])}"
            (report.warnings if lenient else report.faults).append(Fault(fault, message))

        observations = list(self.observed)
        returned = {name for o in observations for name in o.outputs}
        if observations:
            partial = {name for o in observations for name in returned - o.outputs.keys()}
            expected = self.variant.op.outputs
            report.not_checked = [n for n in expected if n not in returned] + sorted(partial)
        assess(report, self.variant, observations, self.strict, self._trusted(observations))
        for name, changed in self.port.mutated.items():
            self._fault(
                "mutates_input", f"{name} is changed by the call, in {list_cases(changed)}", changed
            )
        return report

    def _observe(self, case: Case) -> None:
        views = kind_of(case.name) == "views"
        if case.skip or (views and not self.port.framework.has_views):
            return skip(self.report, case.name, case.skip or "the framework has no views")
        mark(self.report, case.name, "passed")
        observation = self._try(case, views=views)
        if views and observation and not observation.passes(self.variant):
            strided, observation = observation, self._try(case)
            if observation and self._differs(strided, observation):
                message = "the result is different when the inputs are slices of larger arrays"
                self._fault("strides", message, [case.name])
        if observation:
            self.observed[observation] = case

    def _try(self, case: Case, **how: Any) -> Observation | None:
        try:
            return self.port.run(case, **how)
        except PortError as error:
            lenient = not self.strict and bool(case.stress or case.tokens == 0 or how.get("views"))
            self.errors.setdefault((error.fault, lenient), []).append((case.name, str(error)))
            mark(self.report, case.name, "warned" if lenient else "failed")
            return None

    def _trusted(self, observations: list[Observation]) -> list[Observation]:
        """Those that a formula could explain, once races and leaks between tokens are ruled out."""
        standard = [o for o in observations if o.tokens and not o.stress]
        failures = failures_of(self.variant, standard)
        if failures and find_tail(failures, standard):  # what is never written varies too
            return observations
        failing = list(dict.fromkeys(failure.observation for failure in failures))
        for observation in [o for o in standard if kind_of(o.case) == "repeat"] + failing[:2]:
            if self._varies(observation):
                # The two calls that showed a fault of strides may have differed by chance.
                self.report.faults = [f for f in self.report.faults if f.name != "strides"]
                return [o for o in observations if o not in failing]
        for observation in [o for o in failing if o.tokens > 1][:3]:
            if self._leaks(observation):
                return [o for o in observations if o.tokens <= 1]
        return observations

    def _varies(self, first: Observation) -> bool:
        atomics = "atomics" in self.variant.precision.rounding
        for _ in range(_REPEATS):
            again = self._rerun(first, dict(first.inputs))
            if again and self._differs(first, again, exactly=not atomics):
                small = not self._differs(first, again)
                advice = (
                    '; only by rounding, so if that is meant, declare "atomics"' if small else ""
                )
                message = f'the same call gives different results, in "{first.case}"{advice}'
                self._fault("nondeterministic", message, [first.case])
                return not small
        return False

    @quiet
    def _leaks(self, first: Observation) -> bool:
        """Keep every other token, and negate and halve the rest, which is exact in any type."""
        for parity in (0, 1):
            kept = np.arange(first.tokens) % 2 == parity
            inputs = {
                name: np.where(kept, array.T, -0.5 * array.T[..., ::-1]).T
                if has_tokens(name)
                else array
                for name, array in first.inputs.items()
            }
            mutated = dict(self.port.mutated)  # halves of float16 subnormals round on the way in
            again, self.port.mutated = self._rerun(first, inputs), mutated
            if again and self._differs(
                first.part(first.outputs, kept), again.part(again.outputs, kept)
            ):
                message = f'a token\'s result changes when only other tokens do, in "{first.case}"'
                self._fault("batch_dependent", message, [first.case])
                return True
        return False

    def _rerun(self, first: Observation, inputs: dict[str, Any]) -> Observation | None:
        case = self.observed[first]
        try:
            return self.port.run(case, make_inputs(case, self.variant) | inputs)
        except PortError as error:
            self._fault(error.fault, f'{error}, on running "{case.name}" again', [case.name])
            return None

    @quiet
    def _differs(self, first: Observation, second: Observation, exactly: bool = False) -> bool:
        for name, (got, expected, _) in first.judge(self.variant).items():
            # A port with a fault in a formula rounds in proportion to its own values.
            room = (
                0
                if exactly
                else 2 * expected.allowed + 1e3 * self.variant.precision.unit * np.abs(got)
            )
            other = second.outputs.get(name, got)
            if (np.abs(got - other) > room).any() or (np.isnan(got) != np.isnan(other)).any():
                return True
        return False

    def _fault(self, name: str, message: str, cases: list[str]) -> None:
        if name == "mutates_input" or all(fault.name != name for fault in self.report.faults):
            self.report.faults.append(Fault(name, message))
        for case in cases:
            mark(self.report, case, "failed")
