"""From a port's wrong outputs to their cause.

A greedy search turns one knob at a time towards the outputs. An explanation is given only when the
variant that it describes, with tolerances of its own, reproduces them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.conventions import CONVENTIONS, differences
from mhc_np.verify import patterns
from mhc_np.verify.fitting import Misfit, fit
from mhc_np.verify.knobs import Changes, faults_of, knobs_of
from mhc_np.verify.observations import Observation, by_token
from mhc_np.verify.operations import has_tokens
from mhc_np.verify.patterns import Failure, failures_of
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.variant import Variant

_MOST_FAULTS = 5
_GROSS = 20  # tolerances
_EVIDENCE_CASES, _EVIDENCE_TOKENS = 4, 6
# Rounding that can be declared, with the share of its tolerance that its errors usually use up.
_DECLARABLE = [
    ("fast_math", 0.1, "approximate exp or reciprocal"),
    ("truncate", 0.1, "truncating to 16 bits in place of rounding"),
    ("coefficients", 0.07, "coefficients or products held in the streams' type"),
    ("tf32", 0.01, "a projection in TF32"),
]


class Diagnosis(NamedTuple):
    variant: Variant  # the nearest to the port that could be confirmed
    faults: list[Fault]
    notes: list[str]


def diagnose(intended: Variant, observations: Sequence[Observation]) -> Diagnosis:
    search = _Search(intended, [o for o in observations if o.tokens])
    found, unreplayable = search.run()
    faults = [Fault(name, message) for _, name, message in faults_of(found, intended)]
    located, rest = search.locate(found)
    notes = search.remarks(found) if faults and not rest else []
    if rest and not unreplayable:
        located += search.last_resort(found, rest)
    return Diagnosis(found, faults + located + unreplayable, notes)


class _Search:
    def __init__(self, intended: Variant, observations: list[Observation]) -> None:
        self.intended, self.observations = intended, observations
        self.visited = {intended}
        self.rivals: list[Variant] = []  # what the last step would have chosen otherwise

    def run(self) -> tuple[Variant, list[Fault]]:
        """The variant found, and the fault that accounts for what it leaves, if one does."""
        current, rest = self.intended, self.locate(self.intended)[1]
        if rest and (named := self._named_convention(rest)):
            return self._simplified(named), []
        for _ in range(_MOST_FAULTS):
            if not rest:
                break
            step = self._step(current, rest)
            after = rest if step is None else self.locate(step)[1]
            if after and (faults := self._unreplayable(current, rest)):
                return current, faults
            if step is None:
                break
            current, rest = step, after
        found = self._simplified(current)
        return found if not rest or self._mends_a_gross_error(found) else self.intended, []

    def locate(self, variant: Variant) -> tuple[list[Fault], list[Failure]]:
        """The faults that the place of the errors gives away, and the errors that remain."""
        observations = self.observations
        failures = failures_of(variant, observations)
        if not failures:
            return [], []
        if tail := patterns.find_tail(failures, observations):
            return tail, []
        overflow, failures = patterns.find_overflow(variant, failures, observations, False)
        tail = patterns.find_tail(failures, observations) if failures and overflow else []
        return overflow + tail, [] if tail else failures

    def last_resort(self, variant: Variant, rest: list[Failure]) -> list[Fault]:
        overflow, outside = patterns.find_overflow(variant, rest, self.observations, True)
        if not outside and not all(patterns.hazardous(variant, o).all() for o in self.observations):
            return overflow
        return [patterns.describe_unknown(rest)]

    def remarks(self, found: Variant) -> list[str]:
        """The named conventions that the port matches, and other explanations that fit."""
        notes, faults = [], faults_of(found, self.intended)
        if found.changed(vars(self.intended.convention)) == self.intended:
            names = [name for name in CONVENTIONS if self._as_good(self._as_named(name), found)]
            plural = "s" * (len(names) > 1)
            notes += [f"the port matches the convention{plural} {in_words(names)}"] if names else []

        rivals = list(self.rivals)
        for knob, _, _ in faults:
            rivals += [found.changed(choice) for choice in knob.choices if len(knob.choices) <= 6]
            if knob.tuned == "iterations":
                rivals.append(found.changed({"iterations": found.get("iterations") + 1}))
        said = {message for _, _, message in faults}
        for rival in rivals:
            other = [(n, m) for _, n, m in faults_of(rival, self.intended) if m not in said]
            if other and self._as_good(rival, found):
                said |= {message for _, message in other}
                explanation = "; ".join(f"{name}: {message}" for name, message in other)
                notes.append(f"another explanation fits as well. {explanation}")
        return notes

    def _wrong_outputs(self, variant: Variant) -> set[str]:
        return {failure.output for failure in self.locate(variant)[1]}

    def _mends_a_gross_error(self, variant: Variant) -> bool:
        """An error just over the tolerance can be fitted away by chance, and proves nothing."""
        mended = self._wrong_outputs(self.intended) - self._wrong_outputs(variant)
        failures = self.locate(self.intended)[1]
        return any(f.verdict.ratio.max() > _GROSS for f in failures if f.output in mended)

    def _as_good(self, variant: Variant, found: Variant) -> bool:
        if not all(o.passes(found) for o in self.observations):
            return self._wrong_outputs(variant) <= self._wrong_outputs(found)
        # The cases that the intended variant fails are the likeliest to refute this one.
        ordered = sorted(self.observations, key=lambda o: o.passes(self.intended))
        return all(o.passes(variant) for o in ordered)

    def _simplified(self, found: Variant) -> Variant:
        """Undo each change that makes no output right."""
        for knob in knobs_of(found):
            for names in [knob.fields] + [[name] for name in knob.fields if len(knob.fields) > 1]:
                simpler = found.changed({name: self.intended.get(name) for name in names})
                if simpler != found and self._as_good(simpler, found):
                    found = simpler
        return found

    def _as_named(self, name: str) -> Variant:
        changes = differences(CONVENTIONS[name], self.intended.convention)
        return self.intended.changed({k: changes[k] for k in changes.keys() - {"exit", "pre_lag"}})

    def _named_convention(self, rest: list[Failure]) -> Variant | None:
        evidence = _evidence(rest)
        for variant in map(self._as_named, CONVENTIONS):
            if all(o.passes(variant) for o in evidence) and not self.locate(variant)[1]:
                return variant
        return None

    def _step(self, current: Variant, rest: list[Failure]) -> Variant | None:
        misfit, knobs = Misfit(current, _evidence(rest)), knobs_of(current)
        if not rest[0].output.startswith("grad_"):
            knobs = [knob for knob in knobs if not knob.gradient_only]
        elif not current.op.is_backward:  # the forward pass was checked, and is right
            knobs = [knob for knob in knobs if knob.gradient_only]
        fits: list[Changes] = sorted(
            (fit(k, misfit) for k in knobs), key=lambda c: round(misfit(c), 9)
        )
        # The evidence is a sample, so a step that suits it may still spoil some other output.
        wrong = {failure.output for failure in rest}
        for rank, changes in enumerate(fits[:3]):
            step = current.changed(changes)
            if step in self.visited or misfit(changes) >= 0.95 * misfit({}):
                break
            if misfit(changes) < 0.5 * misfit({}) or self._wrong_outputs(step) <= wrong:
                close = [c for c in fits[rank + 1 : 3] if misfit(c) <= 2 * misfit(changes)]
                self.rivals = [current.changed(rival) for rival in close]
                self.visited.add(step)
                return step
        return None

    def _unreplayable(self, variant: Variant, rest: list[Failure]) -> list[Fault]:
        """Faults whose effect depends on the port's order of summation, or on its solver."""
        precision = variant.precision
        narrow = "float16" if precision.dtype == "float16" else "bfloat16"
        advice = '{}; if that is meant, declare the rounding "{}"'.format
        candidates: list[tuple[Changes, float, str]] = [
            *(
                ({"rounding": precision.rounding | {name}}, used, advice(what, name))
                for name, used, what in _DECLARABLE
            ),
            ({"sums": narrow}, 0.01, f"sums accumulated in {narrow}"),
            *(
                ({"arithmetic": name}, 0, f"arithmetic in {name}")
                for name in ("float16", "bfloat16")
            ),
        ]
        for changes, used, what in candidates:
            looser, first = variant.changed(changes), rest[0]
            if (first.observation.judge(looser)[first.output].wrong & first.wrong).any():
                continue
            # Beside 16-bit arithmetic, or where rounding alone would do, a turned knob is a guess.
            if variant != self.intended and (
                "rounding" not in changes or not self.locate(self.intended.changed(changes))[1]
            ):
                continue
            one_sided = "truncate" in looser.precision.rounding - precision.rounding
            if (
                patterns.looks_like_rounding(rest, looser, one_sided, used)
                and not self.locate(looser)[1]
            ):
                return [Fault("low_precision", f"the errors of {first.output} are those of {what}")]
        if self._simplified(variant) != variant:  # a guess that has not been borne out
            return []
        finite = [
            o for o in self.observations if all(np.isfinite(a).all() for a in o.outputs.values())
        ]
        return patterns.find_implicit_gradient(variant, rest, finite)


def _evidence(rest: list[Failure]) -> list[Observation]:
    """A few small cases on which to try many variants: each output's worst, and a usual one."""
    gradients = rest[0].output.startswith("grad_")
    rest = [f for f in rest if f.output.startswith("grad_") == gradients]
    rest = patterns.remaining([f.outside(~np.isfinite(f.verdict.got)) for f in rest]) or rest
    ratios = {id(f): np.where(f.wrong, np.fmin(f.verdict.ratio, 1e9), 0) for f in rest}
    worst_first = sorted(rest, key=lambda f: -np.log1p(ratios[id(f)]).mean())
    leaders = {f.output: f for f in reversed(worst_first)}
    chosen = [worst_first[0], worst_first[len(rest) // 2], *leaders.values(), *worst_first]

    evidence = []
    for observation in list(dict.fromkeys(f.observation for f in chosen))[:_EVIDENCE_CASES]:
        names = [name for name in observation.outputs if name.startswith("grad_") == gradients]
        own = [f for f in rest if f.observation is observation and has_tokens(f.output)]
        tokens = None
        # Gradients of the parameters are sums over all the tokens, and worth keeping.
        if own and (all(map(has_tokens, names)) or observation.tokens > 64):
            worst = np.max([by_token(ratios[id(f)]) for f in own], axis=0)
            wrong = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
            tokens = wrong[:: -(-len(wrong) // _EVIDENCE_TOKENS)]
        evidence.append(observation.part(names, tokens))
    return evidence
