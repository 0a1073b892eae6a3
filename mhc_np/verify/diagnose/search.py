"""From a port's wrong outputs to their cause.

A greedy search adds one mistake at a time to the intended variant, to bring it closer to the port.
A mistake is named only when the variant that has it, with tolerances of its own, makes some output
right in every case. What no mistake explains may have a symptom, and is otherwise `unknown`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.conventions import CONVENTIONS
from mhc_np.verify.diagnose.catalogue import SYMPTOMS, mistakes_of
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.diagnose.fitting import Misfit, fit
from mhc_np.verify.diagnose.limits import LIMIT, fit_limit
from mhc_np.verify.diagnose.overflow import split_off_overflow
from mhc_np.verify.diagnose.records import Mistake, Scene
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.judge.observation import Failure, Observation, failures_of, remaining
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Changes, Variant

_MOST_STEPS = 5
_GROSS = 20  # times its bound. A smaller error can be fitted away by chance, and proves nothing.
_EVIDENCE_CASES, _EVIDENCE_ROWS, _WIDE_EVIDENCE_ROWS = 4, 6, 2
_PROMISING = 3  # mistakes
_SAMPLE = 20  # cases, on which a step is tried before all
_WIDE = 1024  # channels
_FEW_CHOICES = 10  # so few that each is tried as another explanation


class Diagnosis(NamedTuple):
    variant: Variant  # the nearest to the port that could be confirmed
    faults: list[Fault]
    notes: list[str]

    @property
    def is_open(self) -> bool:
        return any(fault.name == "unknown" for fault in self.faults)


class Account(NamedTuple):
    """The faults that some of a variant's errors give away, and the errors that remain."""

    faults: list[Fault]
    rest: list[Failure]


def diagnose(
    intended: Variant, observations: Sequence[Observation], experiments: Experiments | None
) -> Diagnosis:
    search = _Search(intended, [o for o in observations if o.rows], experiments)
    found, symptom = search.run()
    replayed = [fault for _, fault in _mistakes_made(found, intended)]
    located, rest = search.account(found)
    notes = search.remarks(found) if replayed and not rest else []
    if rest:
        located = [*located, symptom or search.symptom(found) or describe_unknown(rest)]
    return Diagnosis(found, replayed + located, notes)


class _Search:
    def __init__(
        self, intended: Variant, observations: list[Observation], experiments: Experiments | None
    ) -> None:
        self.intended, self.observations, self.experiments = intended, observations, experiments
        self.mistakes = mistakes_of(intended)
        self.visited = {intended}
        small = [o for o in observations if not o.is_large] or observations
        self.sample = small[:_SAMPLE]  # the cases of values come first
        self.rivals: list[Variant] = []  # what the last step would have chosen otherwise
        self.earlier_evidence: list[Observation] = []
        self._accounts: dict[Variant, Account] = {}
        self._symptoms: dict[Variant, Fault | None] = {}

    def run(self) -> tuple[Variant, Fault | None]:
        """The variant found, and a symptom that bears it out where it leaves errors."""
        current, rest = self.intended, self.account(self.intended).rest
        if rest and (named := self._named_convention(rest)):
            return self._simplified(named), None
        for _ in range(_MOST_STEPS):
            if not rest:
                break
            step = self._step(current, rest)
            if step is None or self.account(step).rest:
                symptom = self.symptom(current)
                # Rounding's symptoms hold only if every output is right but for the rounding.
                if symptom and symptom.name == "low_precision":
                    return current, symptom
                if symptom or step is None:
                    break
            current, rest = step, self.account(step).rest
        found = self._simplified(current)
        return found if self._is_earned(found) else self.intended, None

    def account(self, variant: Variant) -> Account:
        if variant not in self._accounts:
            self._accounts[variant] = self._account(failures_of(variant, self.observations))
        return self._accounts[variant]

    def symptom(self, variant: Variant) -> Fault | None:
        """One that accounts for all that the variant leaves."""
        if variant not in self._symptoms:
            scene = self._scene(variant, self.account(variant).rest)
            self._symptoms[variant] = _first_symptom(scene, certain=False)
        return self._symptoms[variant]

    def remarks(self, found: Variant) -> list[str]:
        """The named conventions that the port matches, and other explanations that fit."""
        notes, made = [], _mistakes_made(found, self.intended)
        if found.changed(vars(self.intended.convention)) == self.intended:
            names = [
                name for name, named in self._as_named().items() if self._is_as_good(named, found)
            ]
            plural = "s" * (len(names) > 1)
            notes += [f"the port matches the convention{plural} {in_words(names)}"] if names else []

        rivals = list(self.rivals)
        for mistake, _ in made:
            choices = mistake.choices_for(self.intended)
            rivals += [found.changed(choice) for choice in choices if len(choices) <= _FEW_CHOICES]
            if mistake.tuned == "iterations":
                rivals.append(found.changed({"iterations": found.get("iterations") + 1}))
        said = {fault for _, fault in made}
        for rival in rivals:
            other = [
                fault for _, fault in _mistakes_made(rival, self.intended) if fault not in said
            ]
            if other and self._is_as_good(rival, found):
                said.update(other)
                explanation = "; ".join(f"{fault.name}: {fault.message}" for fault in other)
                notes.append(f"another explanation fits as well. {explanation}")
        return notes

    def _account(self, failures: list[Failure]) -> Account:
        if not failures:
            return Account([], [])
        scene = self._scene(failures[0].variant, failures)
        if fault := _first_symptom(scene, certain=True):
            return Account([fault], [])
        message, rest = split_off_overflow(scene, finite_too=False)
        if message is None:
            return Account([], rest)
        fault = _first_symptom(scene._replace(failures=rest), certain=True) if rest else None
        overflow = Fault("overflow", message)
        return Account([overflow, fault], []) if fault else Account([overflow], rest)

    def _scene(self, variant: Variant, failures: list[Failure]) -> Scene:
        return Scene(variant, self.observations, failures, self.experiments)

    def _wrong_outputs(self, variant: Variant) -> set[str]:
        return {failure.output for failure in self.account(variant).rest}

    def _is_earned(self, found: Variant) -> bool:
        """It must come closer to the port, and not pass because its own tolerances are wide."""
        mended = self._wrong_outputs(self.intended) - self._wrong_outputs(found)
        failures = [f for f in self.account(self.intended).rest if f.output in mended]
        if not failures or not self._wrong_outputs(found) <= self._wrong_outputs(self.intended):
            return False
        if self.account(found).rest and all(f.excess.max() < _GROSS for f in failures):
            return False
        evidence = [observation.part(mended) for observation in _evidence(failures)]
        misfit = Misfit(self.intended, evidence)
        return misfit.of(found) <= misfit({}) / 2

    def _is_as_good(self, variant: Variant, found: Variant) -> bool:
        if self.account(found) != Account([], []):
            wrong = {failure.output for failure in failures_of(found, self.sample)}
            if any(failure.output not in wrong for failure in failures_of(variant, self.sample)):
                return False
            return self._wrong_outputs(variant) <= self._wrong_outputs(found)
        # The cases that the intended variant fails are the likeliest to refute this one.
        ordered = sorted(self.observations, key=lambda o: (o.passes(self.intended), o.is_large))
        return variant == found or all(o.passes(variant) for o in ordered)

    def _simplified(self, found: Variant) -> Variant:
        """Undo each change that makes no output right."""
        for mistake in self.mistakes:
            fields = mistake.fields(self.intended)
            is_separable = mistake.name in ("sinkhorn_eps", "norm_eps", "split_order")
            for names in [fields] + [[name] for name in fields if is_separable]:
                simpler = found.changed({name: self.intended.get(name) for name in names})
                if simpler != found and self._is_as_good(simpler, found):
                    found = simpler
        return found

    def _as_named(self) -> dict[str, Variant]:
        """The intended variant under each convention that has tensors of the same shapes."""
        own = self.intended.convention
        kept = {"exit": own.exit, "pre_lag": own.pre_lag}
        return {
            name: self.intended.changed(vars(rules) | kept)
            for name, rules in CONVENTIONS.items()
            if rules.residual == own.residual
        }

    def _named_convention(self, rest: list[Failure]) -> Variant | None:
        evidence = _evidence(rest)
        for variant in self._as_named().values():
            if all(o.passes(variant) for o in evidence) and not self.account(variant).rest:
                return variant
        return None

    def _candidates(self, current: Variant, first_wrong: str) -> list[Mistake]:
        """Those with few forms come first."""
        mistakes = sorted(self.mistakes, key=lambda m: (m is LIMIT, bool(m.tuned)))
        if not is_gradient(first_wrong):
            return [mistake for mistake in mistakes if not mistake.gradient_only]
        if current.op.is_backward:
            return mistakes
        return [m for m in mistakes if m.gradient_only or m is LIMIT]  # the forward pass is right

    def _step(self, current: Variant, rest: list[Failure]) -> Variant | None:
        """Each mistake is fitted to the worst case alone, and the most promising to them all."""
        evidence = _evidence(rest)
        alike = [o for o in self.earlier_evidence if o.outputs.keys() == evidence[0].outputs.keys()]
        self.earlier_evidence = evidence
        screen, misfit = Misfit(current, evidence[:1]), Misfit(current, evidence + alike[:2])
        scores, fits = {}, {}
        for mistake in self._candidates(current, rest[0].output):
            scores[mistake] = screen(self._fit(mistake, screen))
            if scores[mistake] <= screen({}) / 10:
                step = fits[mistake] = current.changed(self._fit(mistake, misfit))
                if misfit.of(step) == 0 < misfit({}) and self._leaves_nothing(step):
                    self.rivals = []
                    return step
        for mistake in sorted(scores, key=scores.__getitem__)[:_PROMISING]:
            if mistake not in fits and scores[mistake] < 0.97 * screen({}):
                fits[mistake] = current.changed(self._fit(mistake, misfit))

        steps = sorted(fits.values(), key=misfit.of)
        for rank, step in enumerate(steps[:_PROMISING]):
            if step in self.visited or misfit.of(step) >= 0.95 * misfit({}):
                break
            if self._is_progress(current, step, is_close=misfit.of(step) < misfit({}) / 2):
                self.rivals = [s for s in steps[rank + 1 :] if misfit.of(s) <= 2 * misfit.of(step)]
                self.visited.add(step)
                return step
        return self._other_order_and_count(current, misfit)

    def _other_order_and_count(self, current: Variant, misfit: Misfit) -> Variant | None:
        """These two mistakes hide each other: neither alone comes closer to such a port."""
        counts = [mistake for mistake in self.mistakes if mistake.tuned == "iterations"]
        if not (current.runs_sinkhorn and counts):
            return None
        other = current.changed({"first": "column" if current.get("first") == "row" else "row"})
        step = other.changed(self._fit(counts[0], Misfit(other, misfit.evidence[:1])))
        if step in self.visited or misfit.of(step) >= misfit({}) / 2:
            return None
        self.visited.add(step)
        return step

    def _fit(self, mistake: Mistake, misfit: Misfit) -> Changes:
        if mistake is LIMIT:
            return fit_limit(misfit, self.intended)
        return fit(mistake, misfit, self.intended)

    def _leaves_nothing(self, step: Variant) -> bool:
        return not self._spoils_a_case(self.intended, step) and not self.account(step).rest

    def _spoils_a_case(self, current: Variant, step: Variant) -> bool:
        """The evidence is a sample, so a step that suits it may be wrong elsewhere."""
        return any(o.passes(current) and not o.passes(step) for o in self.sample)

    def _is_progress(self, current: Variant, step: Variant, is_close: bool) -> bool:
        """It must make more entries right. The first step may instead come much closer."""

        def wrong_entries(variant: Variant) -> float:
            return sum(failure.wrong.mean() for failure in failures_of(variant, self.sample))

        if is_close and current == self.intended:
            return True
        return wrong_entries(step) < 0.98 * wrong_entries(current) or (
            is_close and not self._spoils_a_case(current, step)
        )


def _mistakes_made(found: Variant, intended: Variant) -> list[tuple[Mistake, Fault]]:
    return [
        (mistake, Fault(mistake.name, mistake.describe(found, intended)))
        for mistake in mistakes_of(intended)
        if mistake.is_made(found, intended)
    ]


def _first_symptom(scene: Scene, certain: bool) -> Fault | None:
    for symptom in SYMPTOMS:
        if symptom.find and symptom.is_certain == certain and (message := symptom.find(scene)):
            return Fault(symptom.name, message)
    return None


def _evidence(rest: list[Failure]) -> list[Observation]:
    """A few small cases on which to try many variants: each output's worst, and a usual one."""
    gradients = is_gradient(rest[0].output)
    rest = [failure for failure in rest if is_gradient(failure.output) == gradients]
    rest = remaining([f.outside(~np.isfinite(f.got)) for f in rest]) or rest
    rest = [f for f in rest if f.observation.sizes.width < _WIDE] or rest
    worst_first = sorted(
        rest, key=lambda f: -np.log1p(np.fmin(f.excess, 1e9)).mean() * f.wrong.mean()
    )
    leaders = {failure.output: failure for failure in reversed(worst_first)}
    chosen = [worst_first[0], worst_first[len(rest) // 2], *leaders.values(), *worst_first]

    evidence = []
    for observation in list(dict.fromkeys(f.observation for f in chosen))[:_EVIDENCE_CASES]:
        names = [name for name in observation.outputs if is_gradient(name) == gradients]
        own = [f for f in rest if f.observation is observation and has_tokens(f.output)]
        is_wide, rows = observation.sizes.width >= _WIDE, None
        # The parameters' gradients are sums over all the tokens, and worth keeping if they are few.
        if own and (all(map(has_tokens, names)) or observation.rows > 32 or is_wide):
            worst = np.max([failure.excess for failure in own], axis=0)
            wrong = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
            count = min(len(wrong), _WIDE_EVIDENCE_ROWS if is_wide else _EVIDENCE_ROWS)
            rows = wrong[np.linspace(0, len(wrong) - 1, count).astype(int)]
        evidence.append(observation.part(names, rows))
    return evidence
