"""Naming a fault by replaying it: finding the mistakes with which the reference matches the port.

Mistakes are fitted to a little evidence, one at a time, and then tried on every case. A case that
refutes them joins the evidence. They are believed only if they make some output right wherever the
port takes the faulty path, with tolerances of their own.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.conventions import CONVENTIONS
from mhc_np.verify.diagnose.fitting import Misfit, fit
from mhc_np.verify.diagnose.locate import locate, upstream_steps
from mhc_np.verify.diagnose.mistakes import LIMITS, Form, Mistake, forms_of, mistakes_of, tuned
from mhc_np.verify.diagnose.scene import GROSS, Finding, Scene
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.diagnose.words import size_rule
from mhc_np.verify.judge.observation import Failure, Observation, remaining
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec import edits
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant, readings

Made = dict[Mistake, Form]  # the mistakes that a port is thought to make

_MOST_ROUNDS = 4
_PROMISING = 3  # mistakes, that go on from the worst case to all the evidence
_PROGRESS = 0.95  # the most that a new mistake may leave of the misfit
_EVIDENCE_CASES, _EVIDENCE_ROWS, _WIDE_EVIDENCE_ROWS = 3, 6, 2
_WIDE = 1024  # channels
_SAMPLE = 24  # small cases, on which a candidate is tried before all
_FAR = 1e8
_FEWEST_ENTRIES = 16  # that a replay must mend if it leaves others: fewer could be chance


class Trial(NamedTuple):
    """Some mistakes, tried on some cases."""

    made: Made
    variant: Variant
    left: list[Failure]  # that they do not mend
    spoilt: list[Failure]  # right in the port, and wrong in the replay
    path: str  # the sizes at which the port makes them, if not at all
    is_believed: bool

    @property
    def is_complete(self) -> bool:
        return self.is_believed and not self.left


def find_replay(scene: Scene) -> Finding | None:
    search = _Search(scene)
    trial = search.run()
    return search.finding(trial) if trial and search.has_real_limits(trial) else None


class _Search:
    """For the forward pass if that is wrong, and otherwise for the gradients."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.intended = scene, scene.variant
        self.of_gradients = is_gradient(scene.failures[0].output)
        self.failures = self._of_this_pass(scene.failures)
        self.failing = list(dict.fromkeys(failure.observation for failure in self.failures))
        # A large case that passes is slow to judge, and seldom refutes what the others bear out.
        passing = [o for o in scene.observations if o not in self.failing and not o.is_large]
        self.cases = self.failing + passing
        by_size = sorted(self.failing, key=lambda o: o.is_large)
        self.sample = by_size[:_SAMPLE] + passing[:_SAMPLE]
        self.evidence = _evidence(self.failures)

        suspects, self.forms = upstream_steps(self.failures), {}
        for mistake in mistakes_of(self.intended):
            forms = forms_of(mistake, self.intended)
            forms = [form for form in forms if self.of_gradients or form[-1].of == "tensor"]
            if forms and (not mistake.steps or suspects & set(mistake.steps.split())):
                self.forms[mistake] = forms

    def run(self) -> Trial | None:
        made: Made = {}
        believed, tried = None, [made]
        for made_as_named in self._as_named().values():
            if all(o.passes(self._with(made_as_named)) for o in self.evidence):
                if (trial := self._try(made_as_named)).is_complete:
                    return self._simplified(trial)
        for _ in range(_MOST_ROUNDS):
            trials = []
            for candidate in self._candidates(made):
                if candidate not in tried:
                    tried.append(candidate)
                    trials.append(self._try(candidate))
                    if trials[-1].is_complete:
                        return self._simplified(trials[-1])
            if not trials:
                break
            best = min(trials, key=lambda t: (not t.is_believed, self._misfit(t.variant)))
            made, believed = best.made, best if best.is_believed else believed
            counterexamples = best.left + ([] if best.path else best.spoilt)
            self.evidence = _evidence(counterexamples) + self.evidence[:1]
        return believed and self._simplified(believed)

    def _with(self, made: Made) -> Variant:
        return self.intended.edited(edit for form in made.values() for edit in form)

    def _of_this_pass(self, failures: Sequence[Failure]) -> list[Failure]:
        return [failure for failure in failures if is_gradient(failure.output) == self.of_gradients]

    def _candidates(self, made: Made) -> Iterator[Made]:
        """Each adds or refits one mistake. Those that match exactly come as soon as they are found."""
        current = self._with(made)
        screen = Misfit(current, self.evidence[:1])
        misfit = self._misfit = Misfit(current, self.evidence)

        def refit(mistake: Mistake, others: Made, evidence: Misfit) -> Made:
            base = self._with({m: form for m, form in others.items() if m is not mistake})
            return others | {mistake: fit(mistake, self.forms[mistake], base, evidence)}

        # A mistake with no number to fit is the simpler explanation, and one with a name the better.
        scores = {}
        for mistake in sorted(
            self.forms, key=lambda m: (m.name == "unknown", m.grid is LIMITS, bool(m.grid))
        ):
            scores[mistake] = screen(self._with(refit(mistake, made, screen)))
            if scores[mistake] <= screen(current) / 10:
                candidate = refit(mistake, made, misfit)
                if misfit(self._with(candidate)) <= misfit(current) / 100:
                    yield candidate
        promising = [
            refit(m, made, misfit) for m in sorted(scores, key=scores.__getitem__)[:_PROMISING]
        ]
        # Another order and another count hide each other: neither alone comes closer to the port.
        order, count = (
            next((m for m in self.forms if m.name == name), None)
            for name in ("order", "iterations")
        )
        if order and count and not made:
            promising += [
                refit(count, {order: form}, screen) for form in order.usual_forms(current)
            ]
        for candidate in sorted(promising, key=lambda made: misfit(self._with(made)))[:_PROMISING]:
            if misfit(self._with(candidate)) < _PROGRESS * misfit(current):
                yield candidate

    def _try(self, made: Made) -> Trial:
        trial = self._try_on(made, self.sample)
        return self._try_on(made, self.cases) if trial.is_believed else trial

    def _try_on(self, made: Made, cases: Sequence[Observation]) -> Trial:
        variant = self._with(made)
        after = self._of_this_pass(self.scene.failures_under(variant, cases))
        before = {(f.observation, f.output): f for f in self.failures if f.observation in cases}
        left = [f for f in after if (f.observation, f.output) in before]
        spoilt = [f for f in after if _is_right(f.observation, f.output, self.intended)]
        still = {(f.observation, f.output) for f in left}
        mended = [failure for key, failure in before.items() if key not in still]

        def sizes(failures: list[Failure], output: str | None = None) -> set[object]:
            return {f.observation.sizes for f in failures if output in (None, f.output)}

        # What is left of an output must be another path's: a near miss is no replay.
        whole = [
            failure
            for output in dict.fromkeys(f.output for f in mended)
            if not sizes(left, output) or size_rule(sizes(mended, output), sizes(left, output))
            for failure in mended
            if failure.output == output
        ]
        path = size_rule(sizes(mended), sizes(spoilt)) if mended and spoilt else ""
        is_believed = bool(whole) and path is not None and self._comes_closer(variant, whole)
        if is_believed and (left or spoilt):
            is_believed = (
                sum((f.excess > GROSS).any() * f.wrong.sum() for f in whole) >= _FEWEST_ENTRIES
            )
            is_believed &= all(mistake.name != "unknown" for mistake in made)
        return Trial(made, variant, left, spoilt, path or "", is_believed)

    def _comes_closer(self, variant: Variant, mended: list[Failure]) -> bool:
        """A variant must not pass merely because its own tolerances are wide."""
        outputs = {failure.output for failure in mended}
        misfit = Misfit(self.intended, [o.part(outputs) for o in _evidence(mended)])
        return misfit(variant) <= misfit(self.intended) / 2

    def _is_as_good(self, made: Made, trial: Trial) -> bool:
        """Whether these mistakes match the port wherever the trial's do."""
        variant = self._with(made)
        known = {(f.observation, f.output) for f in trial.left + trial.spoilt}
        return variant == trial.variant or all(
            (f.observation, f.output) in known
            for o in [*self.sample, *(o for o in self.cases if not o.is_large)]
            for f in self._of_this_pass(self.scene.failures_under(variant, [o]))
        )

    def has_real_limits(self, trial: Trial) -> bool:
        """A limit that could as well be far larger or smaller only stands for lost values."""
        return not any(
            self._is_as_good(trial.made | {mistake: tuned(form, form[-1].value * factor)}, trial)
            for mistake, form in trial.made.items()
            for factor in (_FAR, 1 / _FAR) * (mistake.grid is LIMITS)
        )

    def _simplified(self, trial: Trial) -> Trial:
        """Undo each mistake, and each part of one, that the match does not need."""
        made = trial.made
        for mistake in list(made):
            for undone in [made[mistake]] + [
                (e,) for e in made[mistake] if e.action is edits.setting
            ]:
                form = tuple(edit for edit in made.get(mistake, ()) if edit not in undone)
                simpler = {m: f for m, f in (made | {mistake: form}).items() if f}
                if simpler and simpler != made and self._is_as_good(simpler, trial):
                    made = simpler
        made = {m: form for m, form in made.items() if self.intended.edited(form) != self.intended}
        simple = self._try(made) if self._with(made) != trial.variant else trial._replace(made=made)
        return simple if simple.is_believed and len(simple.left) <= len(trial.left) else trial

    def _as_named(self) -> dict[str, Made]:
        """The mistakes of following another convention, for each that has tensors of these shapes."""
        own, named = self.intended.convention, {}
        for name, rules in CONVENTIONS.items():
            made = {}
            for mistake, (form, *_) in self.forms.items():
                if all(e.action is edits.setting and hasattr(rules, e.sites[0]) for e in form):
                    form = tuple(e._replace(value=getattr(rules, e.sites[0])) for e in form)
                    if self.intended.edited(form) != self.intended and mistake.name != "pre_lag":
                        made[mistake] = form
            if made and rules.residual == own.residual:
                named[name] = made
        return named

    def finding(self, trial: Trial) -> Finding:
        scene, op = self.scene, self.intended.op
        later = (
            [f for f in scene.failures if f not in self.failures] if not self.of_gradients else []
        )
        # The gradients may follow from the forward pass's mistake, or have a fault of their own.
        keys = {(f.observation, f.output) for f in later}
        under_replay = scene.failures_under(
            trial.variant, dict.fromkeys(f.observation for f in later)
        )
        rest = trial.left + [f for f in under_replay if (f.observation, f.output) in keys]
        if trial.path:
            keys = {(f.observation, f.output) for f in rest}
            left = scene._replace(
                failures=[f for f in scene.failures if (f.observation, f.output) in keys]
            )
        else:
            left = scene._replace(variant=trial.variant, failures=rest)

        rivals = list(self._rivals(trial)) if not trial.left else []
        unmended = {(f.observation, f.output) for f in trial.left}
        own = scene._replace(
            failures=[f for f in self.failures if (f.observation, f.output) not in unmended]
        )
        faults = []
        for mistake in sorted(trial.made, key=list(self.forms).index):
            message = self._words(mistake, trial.made)
            if self.of_gradients and not op.is_backward and trial.made[mistake][-1].of == "tensor":
                message = f"in the backward pass, {message}"
            message += f"; only where {trial.path}" if trial.path else ""
            alike = [mistake, *(m for m, _ in rivals)]
            steps = {step for m in alike for step in m.steps.split() or locate(own)}
            if mistake.name == "unknown":
                faults.append(
                    describe_unknown(own, f"The port matches the reference if {message}.")
                )
            else:
                in_order = tuple(step for step in op.step_names if step in steps)
                faults.append(Fault(mistake.name, message + self._advice(mistake, trial), in_order))

        names = [
            name
            for name, made in self._as_named().items()
            if not trial.left and self._is_as_good(made, trial)
        ]
        notes = (
            [f"the port matches the convention{'s' * (len(names) > 1)} {in_words(names)}"]
            if names
            else []
        )
        notes += [
            f"another explanation fits as well. {m.name}: {self._words(m, made)}"
            for m, made in rivals[:2]
        ]
        return Finding(faults, left, notes)

    def _words(self, mistake: Mistake, made: Made) -> str:
        return mistake.describe(made[mistake], self._with(made), self.intended)

    def _rivals(self, trial: Trial) -> Iterator[tuple[Mistake, Made]]:
        """Other single mistakes that match the port as well as the one that was found."""
        if len(trial.made) > 1:
            return
        ((found, form),) = trial.made.items()
        misfit, said = (
            Misfit(self.intended, _evidence(self.failures)[:1]),
            {self._words(found, trial.made)},
        )
        rivals = [
            (found, tuned(other, form[-1].value) if found.grid else other)
            for other in self.forms[found]
        ]
        if form[-1].sites == ("iterations",):
            rivals.append((found, tuned(form, form[-1].value + 1)))
        for mistake, forms in self.forms.items():
            if mistake is not found and mistake.name != "unknown" and mistake.grid is not LIMITS:
                rivals.append((mistake, fit(mistake, forms, self.intended, misfit)))
        for mistake, other in rivals:
            made = {mistake: other}
            if (
                misfit(self._with(made)) <= 2 * misfit(trial.variant)
                and self._words(mistake, made) not in said
            ):
                if self._is_as_good(made, trial):
                    said.add(self._words(mistake, made))
                    yield mistake, made

    def _advice(self, mistake: Mistake, trial: Trial) -> str:
        """How to declare a rounding, if the replay shows it and the port then passes."""
        precision, edit = self.intended.precision, trial.made[mistake][-1]
        if (
            edit.action is edits.round_to
            and edit.value in ("bfloat16", "float16") != precision.dtype
        ):
            if mistake.declaration in ("weight", "parameters") and edit.value != precision.dtype:
                return f"; if the parameters are {edit.value}, give that as the parameter_dtype"
            if edit.sites[0].startswith("output.") and not precision.has_16_bits:
                return f"; if the streams are {edit.value}, give that as the dtype"
        new = [word for word in mistake.declaration.split() if word not in precision.rounding]
        declared = self.intended.changed({"rounding": precision.rounding | set(new)})
        options = [declared.changed(reading) for reading in readings(declared)]
        if new and (
            len(trial.made) > 1 or any(all(o.passes(v) for o in self.sample) for v in options)
        ):
            return f"; if that is meant, declare the rounding {in_words([f'{chr(34)}{word}{chr(34)}' for word in new])}"
        return ""


def _is_right(observation: Observation, output: str, variant: Variant) -> bool:
    return all(failure.output != output for failure in observation.summary(variant).failures)


def _evidence(failures: list[Failure]) -> list[Observation]:
    """A few small cases on which to try many variants: each output's worst, and a usual one."""
    gradients = is_gradient(failures[0].output)
    failures = remaining([f.outside(~np.isfinite(f.got)) for f in failures]) or failures
    narrowest = min(f.observation.sizes.width for f in failures)
    failures = [f for f in failures if f.observation.sizes.width < max(_WIDE, 2 * narrowest)]
    worst_first = sorted(
        failures, key=lambda f: -np.log1p(np.fmin(f.excess, 1e9)).mean() * f.wrong.mean()
    )
    leaders = {failure.output: failure for failure in reversed(worst_first)}
    chosen = [worst_first[0], worst_first[len(failures) // 2], *leaders.values(), *worst_first]

    evidence = []
    for observation in list(dict.fromkeys(f.observation for f in chosen))[:_EVIDENCE_CASES]:
        names = [name for name in observation.outputs if is_gradient(name) == gradients]
        own = [f for f in failures if f.observation is observation and has_tokens(f.output)]
        is_wide, rows = observation.sizes.width >= _WIDE, None
        # The parameters' gradients are sums over all the tokens, and worth keeping if they are few.
        if own and (all(map(has_tokens, names)) or observation.rows > 32 or is_wide):
            worst = np.max([failure.excess for failure in own], axis=0)
            wrong = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
            count = min(len(wrong), _WIDE_EVIDENCE_ROWS if is_wide else _EVIDENCE_ROWS)
            rows = wrong[np.linspace(0, len(wrong) - 1, count).astype(int)]
        evidence.append(observation.part(names, rows))
    return evidence
