"""The search for mistakes with which the reference matches the port. `naming` words the result.

Mistakes are fitted to a few sample tokens, one at a time, and then tried on every case. A case that
refutes them joins the samples. They are accepted only if they make some output right at all the
sizes at which the port makes them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.conventions import CONVENTIONS
from mhc_np.verify.diagnose.evidence import GROSS, Evidence
from mhc_np.verify.diagnose.fitting import Misfit, fit, samples_of, spares_some
from mhc_np.verify.diagnose.forms import LIMITS, Form, Mistake, forms_of, tuned
from mhc_np.verify.diagnose.locate import upstream_steps
from mhc_np.verify.diagnose.mistakes import mistakes_of
from mhc_np.verify.diagnose.words import size_rule
from mhc_np.verify.judge.observation import Failure, Observation
from mhc_np.verify.spec.edits import setting
from mhc_np.verify.spec.operations import is_gradient
from mhc_np.verify.spec.variant import Sizes, Variant

Mistakes = dict[Mistake, Form]  # the mistakes that a port is thought to make

_MOST_ROUNDS = 4  # each adds a mistake, or refits one
_PROMISING = 3  # mistakes, that go on from the worst sample to all the samples
_PROGRESS = 0.95  # the most that a new mistake may leave of the misfit
# A mistake is tried at once if it leaves at most these shares of the misfit: the first on the
# worst sample, and then the second on all samples.
_NEAR_MATCH, _MATCH = 0.1, 0.01
_LEAST_GAIN = 2  # the factor by which a replay must divide the misfit of what it mends
_RIVAL_MISFIT = 2  # times the replay's: a mistake with more is no rival, and need not be tried
_SAME_EXCESS = 1e-3  # a relative change below which a mistake has not touched a failure
_FIRST_CASES = 24  # of the failing ones and of the others, on which a replay is tried before all
_FAR = 1e8  # a factor that takes a limit beyond all values
_FEWEST_ENTRIES = 16  # that a replay must mend if it leaves others: fewer could be chance


class Replay(NamedTuple):
    """Some mistakes, and how they fared on the cases."""

    mistakes: Mistakes
    variant: Variant
    left: list[Failure]  # the failures that they do not mend
    broken: list[Failure]  # right in the port, and wrong in the replay
    size_condition: str  # the sizes at which the port makes them, in words; empty for all sizes
    is_accepted: bool  # the evidence is strong enough to report them

    @property
    def is_complete(self) -> bool:
        """Whether the mistakes are accepted, and leave no failure."""
        return self.is_accepted and not self.left


class Search:
    """Looks for mistakes in the forward pass if that is wrong, and otherwise in the gradients.

    `forms` has the mistakes that could reach the wrong outputs, each with its forms.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.intended = evidence, evidence.variant
        self.of_gradients = is_gradient(evidence.failures[0].output)
        self.failures = self._of_this_pass(evidence.failures)
        failing = list(dict.fromkeys(failure.observation for failure in self.failures))
        # A large case that passes is slow to judge, and seldom refutes what the others bear out.
        passing = [o for o in evidence.observations if o not in failing and not o.is_large]
        self.cases = sorted(failing, key=lambda o: o.is_large) + passing
        self.first_cases = self.cases[: min(len(failing), _FIRST_CASES)] + passing[:_FIRST_CASES]

        suspects, self.forms = upstream_steps(self.failures), {}
        for mistake in mistakes_of(self.intended):
            forms = forms_of(mistake, self.intended)
            forms = [form for form in forms if self.of_gradients or form[-1].of == "tensor"]
            if forms and (not mistake.steps or suspects & set(mistake.steps.split())):
                self.forms[mistake] = forms

    def run(self) -> Replay | None:
        """Return the best replay that is accepted, with no needless mistakes, or None."""
        found = self._best_replay()
        found = found and self._simplified(found)
        return found if found and self._has_real_limits(found) else None

    def variant_with(self, mistakes: Mistakes) -> Variant:
        return self.intended.edited(edit for form in mistakes.values() for edit in form)

    def other_conventions(self) -> dict[str, Mistakes]:
        """The mistakes that following each other convention would amount to."""
        named = {}
        for name, convention in CONVENTIONS.items():
            mistakes = {}
            for mistake, (form, *_) in self.forms.items():
                if all(e.action is setting and hasattr(convention, e.sites[0]) for e in form):
                    form = tuple(e._replace(value=getattr(convention, e.sites[0])) for e in form)
                    if self.intended.edited(form) != self.intended and mistake.name != "pre_lag":
                        mistakes[mistake] = form
            if mistakes and convention.residual == self.intended.convention.residual:
                named[name] = mistakes
        return named

    def rivals(self, replay: Replay) -> Iterator[Mistakes]:
        """Other single mistakes that match the port as well as the one that was found."""
        if len(replay.mistakes) > 1 or replay.left:
            return
        ((found, form),) = replay.mistakes.items()
        misfit, value = Misfit(self.intended, samples_of(self.failures)[:1]), form[-1].value
        fitted = self.forms[found][0][-1]
        if found.grid and fitted.action is setting and fitted.sites != form[-1].sites:
            value = self.intended.get(fitted.sites[0])  # the number was right, and has been undone
        rivals = [{found: tuned(f, value) if found.grid else f} for f in self.forms[found]]
        if form[-1].sites == ("iterations",):
            rivals.append({found: tuned(form, value + 1)})
        for mistake, forms in self.forms.items():
            if mistake is not found and mistake.name != "unknown" and mistake.grid is not LIMITS:
                rivals.append({mistake: fit(mistake, forms, self.intended, misfit)})
        for mistakes in rivals:
            is_near = misfit(self.variant_with(mistakes)) <= _RIVAL_MISFIT * misfit(replay.variant)
            if mistakes != replay.mistakes and is_near and self.is_as_good(mistakes, replay):
                yield mistakes

    def is_as_good(self, mistakes: Mistakes, replay: Replay) -> bool:
        """Whether these mistakes match the port wherever the replay's do."""
        variant = self.variant_with(mistakes)
        known = {failure.key for failure in replay.left + replay.broken}
        return variant == replay.variant or all(
            failure.key in known
            for case in dict.fromkeys(self.first_cases + [o for o in self.cases if not o.is_large])
            for failure in self._failures_under(variant, [case])
        )

    def _best_replay(self) -> Replay | None:
        """Try the other conventions, and then add or refit one mistake in each round."""
        samples = samples_of(self.failures)
        for mistakes in self.other_conventions().values():
            fits = all(sample.passes(self.variant_with(mistakes)) for sample in samples)
            if fits and (replay := self._try(mistakes)).is_complete:
                return replay

        mistakes, accepted = {}, None
        tried = [mistakes]
        for _ in range(_MOST_ROUNDS):
            misfit, replays = Misfit(self.variant_with(mistakes), samples), []
            for candidate in self._candidates(mistakes, misfit):
                if candidate not in tried:
                    tried.append(candidate)
                    replays.append(self._try(candidate))
                    if replays[-1].is_complete:
                        return replays[-1]
            if not replays:
                break
            best = min(
                replays,
                key=lambda r: (not r.is_accepted, misfit(r.variant), len(r.left + r.broken)),
            )
            mistakes, accepted = best.mistakes, best if best.is_accepted else accepted
            counterexamples = best.left + ([] if best.size_condition else best.broken)
            if not counterexamples:
                break
            samples = samples_of(counterexamples) + samples[:1]
        # Some of the mistakes may only chase another fault that has no name.
        alone = (self._try({m: form}) for m, form in mistakes.items() if {m: form} not in tried)
        return accepted or next((replay for replay in alone if replay.is_accepted), None)

    def _candidates(self, mistakes: Mistakes, misfit: Misfit) -> Iterator[Mistakes]:
        """Yield promising guesses, each of which adds one to `mistakes` or refits one.

        A close match comes as soon as it is found, so that the caller can stop early.
        """
        current = self.variant_with(mistakes)
        on_worst = Misfit(current, misfit.samples[:1])

        def refit(mistake: Mistake, others: Mistakes, against: Misfit) -> Mistakes:
            base = self.variant_with({m: form for m, form in others.items() if m is not mistake})
            return others | {mistake: fit(mistake, self.forms[mistake], base, against)}

        def share_left(candidate: Mistakes, of: Misfit = misfit) -> float:
            return of(self.variant_with(candidate)) / (of(current) or 1)

        scores = {}
        for mistake in sorted(self.forms, key=_complexity):
            scores[mistake] = share_left(refit(mistake, mistakes, on_worst), on_worst)
            if scores[mistake] <= _NEAR_MATCH:
                candidate = refit(mistake, mistakes, misfit)
                if share_left(candidate) <= _MATCH:
                    yield candidate
        best = sorted(scores, key=scores.__getitem__)[:_PROMISING]
        promising = [refit(mistake, mistakes, misfit) for mistake in best]

        # Another order and another count hide each other: neither alone comes closer to the port.
        first_of_name = {mistake.name: mistake for mistake in reversed(self.forms)}
        if not mistakes and {"order", "iterations"} <= first_of_name.keys():
            order, count = first_of_name["order"], first_of_name["iterations"]
            promising += [refit(count, {order: f}, on_worst) for f in order.usual_forms(current)]
        best_first = sorted(promising, key=share_left)[:_PROMISING]
        yield from (candidate for candidate in best_first if share_left(candidate) < _PROGRESS)

    def _try(self, mistakes: Mistakes) -> Replay:
        """Replay the mistakes on the first cases, and on all if those accept them."""
        replay = self._try_on(mistakes, self.first_cases)
        return self._try_on(mistakes, self.cases) if replay.is_accepted else replay

    def _try_on(self, mistakes: Mistakes, cases: Sequence[Observation]) -> Replay:
        """Replay the mistakes on these cases, and decide whether to accept them."""
        variant = self.variant_with(mistakes)
        before = {f.key: f for f in self.failures if f.observation in cases}
        after = {f.key: f for f in self._failures_under(variant, cases)}
        left = [failure for key, failure in after.items() if key in before]
        mended = [failure for key, failure in before.items() if key not in after]
        broken = [f for f in after.values() if f.observation.is_right(f.output, self.intended)]

        whole = [failure for failure in mended if _is_mended(failure.output, mended, left)]
        # An output that the mistakes change and yet leave wrong speaks against them.
        changed = [
            f for f in left if not np.allclose(f.excess, before[f.key].excess, rtol=_SAME_EXCESS)
        ]
        if not all(_is_mended(output, mended, left) for output in {f.output for f in changed}):
            whole = []
        size_condition = size_rule(_sizes(mended), _sizes(broken)) if mended else None
        is_accepted = (
            bool(whole) and size_condition is not None and self._reduces_misfit(variant, whole)
        )
        if left or broken:
            entries = sum(f.wrong.sum() for f in whole if f.excess.max() > GROSS)
            is_accepted &= entries >= _FEWEST_ENTRIES
            is_accepted &= not left or all(mistake.name != "unknown" for mistake in mistakes)
        return Replay(mistakes, variant, left, broken, size_condition or "", is_accepted)

    def _reduces_misfit(self, variant: Variant, mended: list[Failure]) -> bool:
        """Whether the variant is much closer to the port than the intended one is.

        A variant must not pass merely because its own tolerances are wide.
        """
        outputs = {failure.output for failure in mended}
        misfit = Misfit(self.intended, [sample.part(outputs) for sample in samples_of(mended)])
        return misfit(variant) <= misfit(self.intended) / _LEAST_GAIN

    def _has_real_limits(self, replay: Replay) -> bool:
        """Whether each clamp or other limit in the replay is likely to be the port's own.

        A limit that changes nearly all values only imitates their loss. So does one that would
        match as well with a far larger or smaller number.
        """
        limits = {
            mistake: form for mistake, form in replay.mistakes.items() if mistake.grid is LIMITS
        }
        failing = list(dict.fromkeys(f.observation for f in self.failures))[:_FIRST_CASES]
        return all(
            spares_some(form, self.intended, failing) for form in limits.values()
        ) and not any(
            self.is_as_good(
                replay.mistakes | {mistake: tuned(form, form[-1].value * factor)}, replay
            )
            for mistake, form in limits.items()
            for factor in (_FAR, 1 / _FAR)
        )

    def _simplified(self, replay: Replay) -> Replay:
        """Undo each mistake, and each setting within one, that the match does not need."""
        mistakes = self._without_compensating(replay)
        for mistake, whole in dict(mistakes).items():
            for undone in [whole, *((edit,) for edit in whole if edit.action is setting)]:
                form = tuple(edit for edit in mistakes.get(mistake, ()) if edit not in undone)
                simpler = {m: f for m, f in (mistakes | {mistake: form}).items() if f}
                if simpler and simpler != mistakes and self.is_as_good(simpler, replay):
                    mistakes = simpler
        mistakes = {
            m: form for m, form in mistakes.items() if self.intended.edited(form) != self.intended
        }
        if self.variant_with(mistakes) == replay.variant:
            return replay._replace(mistakes=mistakes)
        simple = self._try(mistakes)
        return simple if simple.is_accepted and len(simple.left) <= len(replay.left) else replay

    def _without_compensating(self, replay: Replay) -> Mistakes:
        """Drop any mistake that only makes up for a poor fit of another's number."""
        mistakes = replay.mistakes
        for compensating in sorted(replay.mistakes, key=lambda mistake: mistake.name != "unknown"):
            others = {m: form for m, form in mistakes.items() if m is not compensating}
            left = self._try_on(others, self.first_cases).left if others else []
            for mistake in (m for m in others if m.grid and left):
                base = self.variant_with({m: f for m, f in others.items() if m is not mistake})
                misfit = Misfit(replay.variant, samples_of(left) + samples_of(self.failures)[:1])
                refitted = others | {mistake: fit(mistake, self.forms[mistake], base, misfit)}
                if self.is_as_good(refitted, replay):
                    mistakes = refitted
                    break
        return mistakes

    def _failures_under(self, variant: Variant, cases: Sequence[Observation]) -> list[Failure]:
        return self._of_this_pass(self.evidence.failures_under(variant, cases))

    def _of_this_pass(self, failures: Sequence[Failure]) -> list[Failure]:
        return [failure for failure in failures if is_gradient(failure.output) == self.of_gradients]


def _complexity(mistake: Mistake) -> tuple[bool, ...]:
    """A key that sorts named mistakes first, and among them those with no number to fit."""
    return mistake.name == "unknown", mistake.grid is LIMITS, bool(mistake.grid)


def _sizes(failures: Sequence[Failure], output: str | None = None) -> set[Sizes]:
    return {f.observation.sizes for f in failures if output in (None, f.output)}


def _is_mended(output: str, mended: Sequence[Failure], left: Sequence[Failure]) -> bool:
    """Whether a replay mends this output, and does not merely come near it.

    It must mend more sizes than it leaves, and one condition on sizes must part the two.
    """
    right, wrong = (_sizes(failures, output) for failures in (mended, left))
    return len(right) > len(wrong) and size_rule(right, wrong, most_conditions=1) is not None
