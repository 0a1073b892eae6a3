"""The search for the causes of wrong outputs, in functions, files and models alike.

`diagnose` tries the finders in turn. The main one, `_Search`, has one rule: mistakes are named only
if the reference with them reproduces the port in every case that they would touch, or in all those
of one scope. The evidence must be too much for chance, and no other name may fit as well.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from mhc_np.conventions import CONVENTIONS
from mhc_np.verify.bounds.formats import TYPED_ROUNDINGS
from mhc_np.verify.evidence import (
    Evidence,
    Finding,
    find_unknown,
    locate,
    spaced,
    steps_before,
    with_readings,
)
from mhc_np.verify.fitting import Budget, Misfit, clips_only_some, fit
from mhc_np.verify.forms import LIMITS, Form, Mistake, settings
from mhc_np.verify.judge import GROSS, Failure, Observation, failures_of, of_first_pass
from mhc_np.verify.patterns import (
    find_early_stop,
    find_leak,
    find_limit_gradient,
    find_noise,
    find_not_finite,
    find_size,
    find_tail,
    find_threshold,
    find_wrap,
    find_zero_gradient,
)
from mhc_np.verify.report import Fault, first_few, in_words
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Edit, Set, Variant, placements

Cases = list[Observation]
Guess = dict[Mistake, Form]  # the mistakes that a port is thought to make

# The work is bounded by counts and not by a clock, so the same evidence always gets the same names.
BUDGET = 1.5e10  # about 20 s at a real width
_MOST_FINDINGS, _MOST_MISTAKES = 4, 3  # of a diagnosis, and of a finding
_PROMISING, _REFITS = 4, 3  # guesses in each round that are replayed, and how often each is
_FIRST_CASES = 16  # of the failing ones and of the others, on which a guess is replayed first
_COST_OF_BOUNDS = 5  # in evaluations without them
_PROGRESS = 0.95  # the most that a further mistake may leave of the misfit
_LEAST_GAIN = 2  # the factor by which a replay must divide the misfit of what it mends
# The samples are small, because hundreds of variants are evaluated on them.
_SAMPLES, _ROWS, _WIDE_ROWS, _WIDE = 3, 6, 2, 1024
# Evidence is counted in wrong tokens. One with a gross error counts as several, and is enough for a
# mistake that the port makes only in some scope. Each fitted number or further mistake needs more.
_GROSS_TOKEN, _LEAST_TOKENS, _TOKENS_PER_CHOICE = 8, 2, 3

_NO_FORMULA = "unknown", "size", "batch_dependent"  # names that leave open what the port computes

# A fault can hide where the port does its declared rounding, so that is fitted like a mistake.
_PLACEMENT = Mistake("", "", "", lambda variant: settings(placement=placements(variant)))


def diagnose(evidence: Evidence, budget: Budget) -> list[Finding]:
    """Account for every failure. The search starts again on what each finding leaves."""
    # Those that are quick and sure come before the replay, and those that say less after it.
    finders = [find_wrap, find_tail, find_not_finite, find_zero_gradient]
    finders += [lambda evidence: _Search(evidence, budget).run(), find_early_stop, find_leak]
    finders += [find_limit_gradient, find_noise, find_size, find_threshold]
    if any(failure.known for failure in evidence.failures):  # which no replay can reach
        finders = [find_zero_gradient]
    findings: list[Finding] = []
    while evidence.failures:
        found = (find(evidence) for find in finders if len(findings) < _MOST_FINDINGS)
        finding = next(filter(None, found), None) or find_unknown(evidence)
        own = evidence.only(finding.failures)
        faults = [with_readings(f, own) if f.name in _NO_FORMULA else f for f in finding.faults]
        faults = [completed(fault, finding.failures) for fault in faults]
        findings.append(finding._replace(faults=faults))
        explained = {failure.key for failure in finding.failures}
        others = (failure for failure in evidence.failures if failure.key not in explained)
        evidence = finding.rest or evidence.only(others)
    return findings


def completed(fault: Fault, failures: Sequence[Failure]) -> Fault:
    """Give the fault its smallest case, among those with gross errors if any, and mention NaN."""
    outputs = [*dict.fromkeys(f.output for f in failures if f.not_finite.any())]
    if outputs and "NaN" not in fault.message:
        fault = replace(fault, message=f"{fault.message} ({in_words(outputs)}: NaN or infinite)")
    sizes = [(f.severity.max() < GROSS, f.sizes.values) for f in failures]
    return replace(fault, case=failures[sizes.index(min(sizes))].observation.case.name)


class _Replay(NamedTuple):
    """A guess, and how it fared on the cases."""

    guess: Guess
    mended: list[Failure]
    against: list[Failure]  # where the port does not match it, though it touches the output
    scope: str | None  # None if it is refuted, or the evidence is too thin

    @property
    def names(self) -> set[str]:
        return {mistake.name for mistake in self.guess} - {""}

    def is_as_good_as(self, other: "_Replay") -> bool:
        is_as_wide = len(self.mended) >= len(other.mended) and (other.against or not self.against)
        return self.scope is not None and bool(is_as_wide)


class _Search:
    """Looks for mistakes in the forward pass if that is wrong, and otherwise in the gradients."""

    def __init__(self, evidence: Evidence, budget: Budget) -> None:
        self.evidence, self.budget, self.intended = evidence, budget, evidence.variant
        failures = worst_first(of_first_pass(evidence.failures))
        self.wrong = {failure.key: failure for failure in failures}
        self.of_gradients, self.samples = is_gradient(failures[0].output), _samples_of(failures)
        worst, *others = dict.fromkeys(failure.observation for failure in failures)
        failing = [worst, *sorted(others, key=lambda o: (o.is_large, o.sizes != worst.sizes))]
        passing = sorted(evidence.passing, key=lambda o: o.is_large)
        passing = [o for k, o in enumerate(passing) if k < _FIRST_CASES or not o.is_large]
        self.cases = failing + passing
        self.first_cases = failing[:_FIRST_CASES] + passing[:_FIRST_CASES]

        suspects = set().union(*steps_before(failures).values())
        self.forms = {
            mistake: forms
            for mistake in (_PLACEMENT, *evidence.mistakes)
            if not mistake.steps or suspects & set(mistake.steps.split())
            if (forms := mistake.forms_for(self.intended, self.of_gradients))
        }

    def run(self) -> Finding | None:
        """Try the other conventions. Then add one mistake in each round, until the port matches."""
        if matches := self._other_conventions():
            note = f"the port matches the convention {' or '.join(matches)}"
            return self._finding(min(matches.values(), key=lambda r: len(r.guess)), [], [note])
        # Limits can imitate much, so they are tried last, and only alone.
        last = [mistake for mistake in self.forms if mistake.grid is LIMITS]
        tiers = [[mistake for mistake in self.forms if mistake not in last], last]
        chosen: Guess = {}
        samples = self.samples
        for _ in range(_MOST_MISTAKES):
            replays = []
            for mistakes in tiers[: 1 if chosen else 2]:
                guesses = self._promising(chosen, mistakes, samples)
                replays += [self._refined(guess, samples) for guess in guesses[:1]]
                if not any(r.scope is not None and not r.against for r in replays):
                    replays += [self._refined(guess, samples) for guess in guesses[1:_PROMISING]]
                if accepted := [replay for replay in replays if replay.scope is not None]:
                    best = min(accepted, key=lambda r: (bool(r.against), -len(r.mended)))
                    return self._finding(best, guesses + [replay.guess for replay in accepted])
            misfit = self._misfit({}, samples)
            named = [r for r in replays if r.guess.keys().isdisjoint(last)]
            if not named:
                return None
            nearest = min(named, key=lambda replay: misfit(self._variant(replay.guess)))
            chosen, samples = nearest.guess, _samples_of(nearest.against) + samples[:1]
        return None

    def _variant(self, guess: Guess) -> Variant:
        return self.intended.edited(*(change for form in guess.values() for change in form))

    def _misfit(self, guess: Guess, samples: Sequence[Observation]) -> Misfit:
        return Misfit(self._variant(guess), samples, self.budget)

    def _fitted(self, guess: Guess, mistakes: Iterable[Mistake], misfit: Misfit) -> Guess:
        """The guess with each of these mistakes added, or fitted again."""
        for mistake in mistakes:
            base = self._variant(_without(guess, mistake))
            guess = guess | {mistake: fit(mistake, self.forms[mistake], base, misfit)}
        return guess

    def _promising(self, chosen: Guess, mistakes: list[Mistake], samples: Cases) -> list[Guess]:
        """The guesses that add one mistake and come closer to the worst sample, the best first."""
        worst, misfit = self._misfit(chosen, samples[:1]), self._misfit(chosen, samples)
        guesses = [self._fitted(chosen, [mistake], worst) for mistake in mistakes]
        # Another order and another count hide each other: neither alone comes closer to the port.
        pair = [next((m for m in mistakes if m.name == n), None) for n in ("order", "iterations")]
        if pair[0] and pair[1] and not chosen:
            guesses += [self._fitted({pair[0]: f}, [pair[1]], worst) for f in self.forms[pair[0]]]
        most = _PROGRESS * worst(self._variant(chosen))
        by_variant = {self._variant(guess): guess for guess in reversed(guesses)}
        closer = sorted((v for v in reversed(by_variant) if worst(v) < most), key=worst)
        best = closer[: 4 * _PROMISING]  # among which all the samples break ties
        best.sort(key=lambda v: (worst(v), misfit(v), _choices(by_variant[v])))
        return [by_variant[variant] for variant in best]

    def _refined(self, guess: Guess, samples: list[Observation]) -> _Replay:
        """Replay the guess. While it does not match, fit it again to the cases that refute it."""
        replays = [self._tested(guess)]
        while replays[-1].against and len(replays) < _REFITS:
            samples = samples + _samples_of(replays[-1].against)[:1]
            guess = self._fitted(guess, guess, self._misfit(guess, samples))
            if guess == replays[-1].guess:
                break
            replays.append(self._tested(guess))
        return min(reversed(replays), key=lambda r: (r.scope is None, bool(r.against)))

    def _other_conventions(self) -> dict[str, _Replay]:
        """The named conventions that the port matches, with the mistakes that each amounts to."""
        matches, misfit = {}, self._misfit({}, self.samples)
        for name, convention in CONVENTIONS.items():
            other, guess = self.intended.edited(convention=convention), {}
            for mistake, (form, *_) in self.forms.items():
                own = [c.field for c in form if isinstance(c, Set) and hasattr(convention, c.field)]
                changed = [name for name in own if other.get(name) != self.intended.get(name)]
                if new := [Set(name, other.get(name)) for name in changed]:
                    guess[mistake] = cast(Form, tuple(new))
            is_alike = all(other.get(f) == self.intended.get(f) for f in ("residual", "pre_lag"))
            if is_alike and misfit(self._variant(guess)) < misfit(self.intended) / _LEAST_GAIN:
                matches[name] = self._tested(guess)
        return {n: r for n, r in matches.items() if r.scope is not None and not r.against}

    def _tested(self, guess: Guess) -> _Replay:
        """Replay the guess on the first cases, and on all if those accept it."""
        first = self._replay(guess, self.first_cases)
        return first if first.scope is None else self._replay(guess, self.cases)

    def _replay(self, guess: Guess, cases: Sequence[Observation]) -> _Replay:
        """Judge the cases under the guess, until one refutes it."""
        variant, replay = self._variant(guess), _Replay(guess, [], [], "")
        for case in cases:
            self.budget.spend([case], _COST_OF_BOUNDS)
            failures = case.failures(variant)
            after = {f.key: f for f in failures if is_gradient(f.output) == self.of_gradients}
            before = [f for f in case.failures(self.intended) if f.key in self.wrong]
            replay.mended.extend(f for f in before if f.key not in after)
            found = [f for f in after.values() if self._speaks_against(f, replay.mended)]
            replay.against.extend(found)
            if not replay.mended or (found and self._scope(replay) is None) or self.budget.left < 0:
                return replay._replace(against=replay.against or [*after.values()], scope=None)
        return replay._replace(scope=self._scope(replay) if self._is_enough(replay) else None)

    def _speaks_against(self, failure: Failure, mended: list[Failure]) -> bool:
        """Whether a failure under a guess does. Another fault may spoil an output of its own."""
        before = self.wrong.get(failure.key)
        if before is None:
            return failure.output not in failure.observation.summary(self.intended).wrong
        is_untouched = np.allclose(failure.severity, before.severity, rtol=1e-3)
        return not is_untouched or any(other.output == failure.output for other in mended)

    def _scope(self, replay: _Replay) -> str | None:
        inside, outside = ([f.observation for f in fs] for fs in (replay.mended, replay.against))
        return self.evidence.scope(inside, outside)

    def _is_enough(self, replay: _Replay) -> bool:
        """Whether what the replay mends is too much for chance, beside what speaks against it."""
        guess, mended, against, _ = replay
        inside = list(dict.fromkeys(failure.observation for failure in mended))
        left = [failure.observation for failure in against if failure.key in self.wrong]
        sizes, cases = {o.sizes for o in inside}, {o.case for o in inside}
        if len({o.sizes for o in left} - sizes) >= len(sizes):  # it mends a minority
            return False
        # While the streams are copies, only the sums of h_res show, and many mistakes change those.
        is_in_h_res = any(m.name == "transposed" or m.steps.startswith("residual") for m in guess)
        edits = (change for form in guess.values() for change in form if isinstance(change, Edit))
        is_in_h_res |= any(edit.sites in [("h_res",), ("applied",)] for edit in edits)
        if all(map(_has_copies, inside)) and (left or (against and is_in_h_res)):
            return False

        # Slight errors count only where no other failure, and no token beside them, disagrees.
        is_contested = bool(left) or any(f.observation.case in cases for f in against)
        tokens = dict.fromkeys(inside, 0)
        for f in mended:
            slight = (f.ratio > 1) & (not is_contested)
            count = np.where(f.ratio > GROSS, _GROSS_TOKEN, slight).sum()
            tokens[f.observation] = max(tokens[f.observation], count)
        least = _GROSS_TOKEN if against else _LEAST_TOKENS
        if sum(tokens.values()) < least + _TOKENS_PER_CHOICE * _choices(guess):
            return False

        # A limit or a tail that takes all values only imitates their loss.
        limits = [form for m, form in guess.items() if m.grid is LIMITS or m.name == "tail"]
        if not all(clips_only_some(form, self.intended, inside[:_FIRST_CASES]) for form in limits):
            return False
        # A variant must not pass merely because its own tolerances are wide.
        samples = [o.part({f.output for f in mended}) for o in _samples_of(mended)]
        misfit = Misfit(self.intended, samples, Budget())
        return misfit(self._variant(guess)) <= misfit(self.intended) / _LEAST_GAIN

    def _simplest(self, replay: _Replay) -> _Replay:
        """Drop each mistake that the match does not need, such as one that makes up for another."""
        for mistake in replay.guess:
            if others := _without(replay.guess, mistake):
                simpler = self._refined(others, self.samples)
                replay = simpler if simpler.is_as_good_as(replay) else replay
        return replay

    def _finding(self, replay: _Replay, others: list[Guess], notes: Sequence[str] = ()) -> Finding:
        """Word the replay's faults. If one of the `others` fits alike, there is no name."""
        evidence, replay = self.evidence, self._simplest(replay)
        variant, misfit = self._variant(replay.guess), self._misfit({}, self.samples[:1])
        near = [g for g in others if misfit(self._variant(g)) <= _LEAST_GAIN * misfit(variant)]
        unrelated = [g for g in near if replay.names.isdisjoint(mistake.name for mistake in g)]
        if any(failure.ratio.max() > GROSS for failure in replay.mended):
            # A fitted number that lands on another mistake's gross errors only imitates it.
            unrelated = [g for g in unrelated if _choices(g) <= _choices(replay.guess)]
        rivals = [self._refined(guess, self.samples) for guess in unrelated]
        rivals = [rival for rival in rivals if rival.is_as_good_as(replay)]
        faults = [self._fault(mistake, replay, near) for mistake in replay.guess if mistake.name]
        if rivals:
            faults += [self._fault(m, rival, []) for rival in rivals for m in rival.guess if m.name]
            alike = first_few((f"{f.name}, if {f.message}" for f in faults), between="; ")
            steps = tuple(dict.fromkeys(step for fault in faults for step in fault.steps))
            faults = [Fault("unknown", f"the inputs cannot tell these apart: {alike}", steps)]

        # Wrong gradients are judged again, since they may follow from a forward mistake.
        still = {f.key: f for f in failures_of(variant, evidence.failing)}
        explained = [f for f in evidence.failures if f.key not in still]
        rest = evidence.only(still[f.key] for f in evidence.failures if f.key in still)
        is_rounding = any("low_precision" in r.names for r in (replay, *rivals))
        rounding = self._declaration(replay.guess) if is_rounding and not rivals else None
        # A forward rounding that no word declares could pass only under a bound meant for another.
        rounding = rounding if rounding or self.of_gradients else None
        # Outside the scope, the port is still to be held to the intended variant.
        later = None if replay.against else rest._replace(variant=variant)
        return Finding(faults, explained, later, rounding, notes)

    def _fault(self, mistake: Mistake, replay: _Replay, near: list[Guess]) -> Fault:
        """The fault for one of the replay's mistakes. Its steps cover `near` ones of its name."""
        form, name, op = replay.guess[mistake], mistake.name, self.intended.op
        message = mistake.describe(form, self.intended)
        if self.of_gradients and not op.is_backward and form[-1].of == "tensor":
            message = f"in the backward pass, {message}"
        alike = [mistake, *(other for guess in near for other in guess if other.name == name)]
        located = locate(self.evidence.only(replay.mended))
        steps = {step for other in alike for step in other.steps.split() or located}
        where = f"; only {replay.scope}" if replay.scope else ""
        return Fault(name, message + where, tuple(step for step in op.step_names if step in steps))

    def _declaration(self, guess: Guess) -> tuple[str, ...]:
        """The roundings that stand for the guess's mistakes, each with its type if it needs one."""
        dtype = self.intended.precision.dtype
        suffix = {m: f":{form[-1].value}" * (form[-1].value != dtype) for m, form in guess.items()}
        words = [(word, suffix[m]) for m in guess for word in m.declaration.split()]
        return tuple(word + own if word in TYPED_ROUNDINGS else word for word, own in words)


def _without(guess: Guess, mistake: Mistake) -> Guess:
    return {other: form for other, form in guess.items() if other is not mistake}


def _choices(guess: Guess) -> int:
    """How much freedom a guess has: its fitted numbers, and its mistakes beyond the first."""
    return len(guess) - 1 + sum(bool(mistake.grid) for mistake in guess)


def _has_copies(observation: Observation) -> bool:
    x = observation.inputs.get("x", np.zeros(0))
    return x.ndim == 3 and x.shape[1] > 1 and bool((x == x[:, :1]).all())


def worst_first(failures: Sequence[Failure]) -> list[Failure]:
    """Sort failures by how much they show, and how cheaply.

    Streams that are copies hide much. A combination has many extreme values at once, on which too
    many mistakes look alike. A later output's errors may follow from an earlier one's.
    """

    def key(f: Failure) -> tuple[float, ...]:
        case, size = f.observation.case, np.log1p(np.fmin(f.severity, 1e9)).mean() * f.wrong.mean()
        is_poor = _has_copies(f.observation), case.width >= _WIDE, case.is_combination
        return *is_poor, f.variant.op.position_of(f.output), -size

    return sorted(failures, key=key)


def _samples_of(failures: Sequence[Failure]) -> list[Observation]:
    """Cut a few wrong tokens from the worst case, a middling one, and the worst of each output."""
    ranked = worst_first(failures)
    by_output = {failure.output: failure for failure in reversed(ranked)}
    chosen = [*ranked[:1], *ranked[len(ranked) // 3 :][:1], *by_output.values(), *ranked]
    samples = []
    for case in list(dict.fromkeys(failure.observation for failure in chosen))[:_SAMPLES]:
        names = [n for n in case.outputs if is_gradient(n) == is_gradient(ranked[0].output)]
        own = [f.severity for f in ranked if f.observation is case and has_tokens(f.output)]
        is_wide, rows = case.sizes.width >= _WIDE, None
        # The parameters' gradients need all the tokens, and are worth that if they are few.
        if own and (all(map(has_tokens, names)) or case.rows > 5 * _ROWS or is_wide):
            worst = np.max(own, axis=0)
            wrong = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
            right = np.flatnonzero(worst == 0)[:1]  # which rules out mistakes that spare no token
            rows = np.array([*spaced(wrong, _WIDE_ROWS if is_wide else _ROWS), *right])
        samples.append(case.part(names, rows))
    return samples
