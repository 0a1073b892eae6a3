"""From a port's results to a finished report. Every report ends in `Run.conclude`."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.checks import check_choice, check_flag
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.evidence import Evidence, Finding, find_unknown
from mhc_np.verify.fitting import Budget, best_placement
from mhc_np.verify.forms import Mistake, edit, scale
from mhc_np.verify.judge import Observation, Verdicts, failures_of, of_first_output, verdict
from mhc_np.verify.mistakes import GROSS_MISTAKES
from mhc_np.verify.patterns import find_overflow
from mhc_np.verify.report import Coverage, Fault, Outcome, Report, Worst, first_few, quoted
from mhc_np.verify.search import BUDGET, completed, diagnose, worst_first
from mhc_np.verify.spec.evaluation import evaluate, generic_inputs
from mhc_np.verify.spec.operations import gradients_of, is_gradient
from mhc_np.verify.spec.variant import Variant, as_list

# The roundings that are tried on errors with no name, the narrow ones first.
_NARROW_ROUNDINGS = "fast_math", "tanh_sigmoid", "truncate", "seam", "weight", "parameters"
_WIDE_ROUNDINGS = "float16_sums", "tf32", "logits", "coefficients"
_ROUNDINGS_TRIED = *_NARROW_ROUNDINGS, "normalised", "ggml", *_WIDE_ROUNDINGS
_CASES_FOR_A_ROUNDING = 4  # on which its placement is chosen
_ERRORS_FOR_A_GUESS = 8  # fewer wrong entries may be the tip of a bug, which any slack would hide
_NOTHING_COMPARED = "no result was compared that could have been wrong"
_STATUSES = "passed", "warned", "failed", "skipped"  # a later one replaces an earlier
_UNCHANGED = 1e-3  # a mistake that moves a random token's results by less is none for this op


class Run:
    """One verification: its report, and what is gathered beside that for `conclude`."""

    def __init__(self, report: Outcome, strict: bool) -> None:
        self.outcome, self.strict = report, check_flag("strict", strict)
        self.is_wrong = False  # some result is
        self.is_partial = False  # the user chose some of the cases, which need not show everything
        self.tokens = self.left_out = 0  # all of a recording's, and those that are padding
        self.omitted: list[str] = []  # what was not checked, and could have been
        self.has_shown: dict[Mistake, bool] = {}  # for each gross one that applies to some output
        self.findings: list[Finding] = []
        self.budget = Budget(BUDGET)
        self.passes_with: Callable[[Sequence[str]], bool] = lambda roundings: False  # declared too

    @quiet
    def try_mistakes(
        self, variant: Variant, o: Observation, verdicts: Verdicts | None = None
    ) -> None:
        """See which gross mistakes would have failed here. The `verdicts` save judging it again."""
        upstream, outputs = tuple(filter(is_gradient, o.inputs)), tuple(o.outputs)
        for mistake, faulty in _gross_variants(variant, o.sizes.n, upstream, outputs):
            if o.rows and not self.has_shown.get(mistake):
                verdicts = verdicts or o.judge(variant)
                results = evaluate(faulty, o.inputs, outputs)
                stored = {n: FORMATS[variant.type_of(n)].round(a) for n, a in results.items()}
                found = (verdict(variant, n, a, verdicts[n].expected) for n, a in stored.items())
                self.has_shown[mistake] = any(one.wrong.any() for one in found)

    def conclude(self) -> None:
        """Decide whether the report passes, once its faults have been looked for.

        It passes if no result is wrong, most tokens were judged, and some mistake could have shown.
        Under `strict`, everything must also have been checked, and nothing warned of.
        """
        report, faults = self.outcome, self.outcome.faults
        if self.is_wrong and not faults:
            faults.append(Fault("unknown", "some results are wrong"))
        self._advise_rounding()

        left_out = f"left out {self.left_out} of {self.tokens} tokens, which hold NaN or infinity"
        if 2 * self.left_out > self.tokens:
            name = "nothing_checked" if self.left_out < self.tokens else "undefined"
            faults.append(Fault(name, left_out))
        elif self.left_out:
            report.notes.append(left_out)

        blind = [mistake for mistake, has_shown in self.has_shown.items() if not has_shown]
        report.blind_to = list(dict.fromkeys(mistake.name for mistake in blind))
        needed = "; ".join(dict.fromkeys(str(mistake.words) for mistake in blind))
        message = f"these inputs could not have shown {', '.join(report.blind_to)}. Try {needed}"
        if not faults and not any(self.has_shown.values()):
            faults.append(Fault("nothing_checked", message if blind else _NOTHING_COMPARED))
        elif not faults and blind and not self.is_partial:
            report.warnings.append(Fault("blind", message))

        if self.strict and self.omitted and not faults:
            faults.append(Fault("missing_output", f"strict needs {'; '.join(self.omitted)}"))
        if self.strict:
            report.faults, report.warnings = faults + report.warnings, []

    def _advise_rounding(self) -> None:
        """If the port would pass with some more rounding declared, say so."""
        faults, suggested = self.outcome.faults, [finding.rounding for finding in self.findings]
        is_only_fault = {fault.name for fault in faults} <= {"low_precision", "unknown"}
        if not (suggested and is_only_fault) or None in suggested:
            return
        replayed = tuple(dict.fromkeys(word for words in suggested for word in words or ()))
        declared = {word.partition(":")[0] for word in self.outcome.rounding}
        errors = sum(f.wrong.sum() for finding in self.findings for f in finding.failures)
        guesses = [
            word for word in _ROUNDINGS_TRIED if word != "float16_sums" or "ggml" in declared
        ]
        for words in (replayed, *zip(guesses if errors >= _ERRORS_FOR_A_GUESS else ())):
            new = [word for word in words if word.partition(":")[0] not in declared]
            if new and self.passes_with(new):
                advice = f". If the port rounds so on purpose, declare {quoted(new, len(new))}"
                faults[-1] = replace(faults[-1], message=faults[-1].message.rstrip(".") + advice)
                return


@functools.lru_cache(64)
@quiet
def _gross_variants(
    variant: Variant, n: int, upstream: tuple[str, ...], outputs: tuple[str, ...]
) -> list[tuple[Mistake, Variant]]:
    """The variant with each gross mistake that could change these outputs at all."""
    inputs, found = generic_inputs(variant, n, upstream), []
    right = evaluate(variant, inputs, outputs)
    for mistake in (*GROSS_MISTAKES, *map(_lost_gradient, filter(is_gradient, outputs))):
        for faulty in mistake.usual_variants(variant, bool(upstream)):
            results = evaluate(faulty, inputs, outputs)
            if not all(np.allclose(results[name], right[name], _UNCHANGED) for name in outputs):
                found.append((mistake, faulty))
    return found


@functools.cache
def _lost_gradient(output: str) -> Mistake:
    """The mistake of leaving one gradient at 0, which passes if its tolerance exceeds its value."""
    forms = edit(scale, f"input.{output.removeprefix('grad_')}", 0, of="gradient")
    return Mistake("zero_gradient", "", f"inputs that make {output} exceed its tolerance", forms)


class OpRun(Run):
    """The verification of one op. `required` are the outputs that each case must have."""

    def __init__(self, variant: Variant, strict: bool, required: list[str]) -> None:
        self.variant, self.required, precision = variant, required, variant.precision
        self.report = Report(
            op=variant.op.name,
            convention=variant.convention,
            dtype=precision.dtype,
            rounding=sorted(precision.rounding),
            contract=tuple(sorted(variant.contract)),
            not_checked=[*variant.contract & {"batch_invariant"}],  # unless `check` tests it
        )
        super().__init__(self.report, strict)

    def skip(self, case: str, reason: str) -> None:
        self.report.cases[case], self.report.skipped[case] = "skipped", reason

    def mark(self, case: str, status: str) -> None:
        """Give a case this status, unless it already has a worse one."""
        status = "failed" if self.strict and status == "warned" else status
        earlier = self.report.cases.get(case, status)
        self.report.cases[case] = max(earlier, status, key=_STATUSES.index)

    def explain(self, evidence: Evidence) -> None:
        """Add the faults that account for the failures, and the worst entry."""
        self.findings += diagnose(evidence, self.budget)
        self.report.faults += merged(fault for found in self.findings for fault in found.faults)
        self.report.notes += [note for finding in self.findings for note in finding.notes]
        if evidence.failures:
            self.report.worst = Worst.of(worst_first(of_first_output(evidence.failures))[0])

    def judge_cases(self, variant: Variant, cases: Sequence[Observation]) -> None:
        """Give each case its status, and note what was covered. Call it after `explain`.

        The errors of stress cases get no search, and are warnings.
        """
        report, judged = self.report, [o for o in cases if o.outputs and o.rows]
        usual = [o for o in cases if not o.case.values.stress]
        usual.sort(key=lambda observation: observation.passes(variant))

        def passes_with(roundings: Sequence[str]) -> bool:
            declared = best_placement(variant.declaring(roundings), usual[:_CASES_FOR_A_ROUNDING])
            return all(observation.passes(declared) for observation in usual)

        self.passes_with, self.is_wrong = passes_with, not all(o.passes(variant) for o in usual)
        for o in cases:
            if_wrong = "failed" if o in usual else "warned"
            self.mark(o.case.name, "passed" if o.passes(variant) else if_wrong)
            if o in usual or o.passes(variant):
                self.try_mistakes(variant, o)
        stressed = failures_of(variant, [o for o in judged if o not in usual])
        if report.faults:  # which may explain every error but a NaN that they do not mention
            is_news = all("NaN" not in fault.message for fault in report.faults)
            stressed = [f.only_not_finite() for f in stressed if is_news and f.not_finite.any()]
        if stressed:
            evidence = Evidence(variant, judged, stressed)
            finding = find_overflow(evidence) or find_unknown(evidence)
            report.warnings += [completed(fault, stressed) for fault in finding.faults]
        if judged:
            sharp = {n for o in judged for n in o.outputs if n not in o.summary(variant).too_loose}
            loose = [*dict.fromkeys(n for o in judged for n in o.outputs if n not in sharp)]
            report.coverage = Coverage.of(variant.op, [o.sizes for o in judged], loose)
        # Several calls that make up one case may lack their sums over tokens.
        self.note_outputs({o.case.name: o.outputs for o in cases if 0 < o.rows <= o.sizes.tokens})

    def note_outputs(self, given: Mapping[str, Collection[str]]) -> None:
        """List the outputs that the port left out. `given` has those of each case.

        One that is required, or that other cases have, is a fault. With none required, all count
        under `strict`.
        """
        variant, op, unchecked = self.variant, self.variant.op, []
        seen = [name for names in given.values() for name in names]
        for name in dict.fromkeys([*variant.expected_outputs, *seen, *self.required]):
            lacking = [case for case, names in given.items() if name not in names]
            unchecked += [name] if lacking else []
            if lacking and name in (*self.required, *seen):
                why = "is required" if name in self.required else "is given in other cases"
                message = f"{name} {why}, and missing in {quoted(lacking)}"
                self.report.faults.append(Fault("missing_output", message))
                self.report.cases |= dict.fromkeys(lacking, "failed")
        if variant.has_lag and op.is_backward and op.own_pre and not op.late_gradients:
            unchecked.append(f"the gradient through {op.own_pre} (the option grad_{op.own_pre})")
        self.report.not_checked += unchecked
        self.omitted += [] if self.required else unchecked


def required_outputs(variant: Variant, require: Any, with_autograd: bool = False) -> list[str]:
    """Check the argument `require`, and return the names of the outputs that it stands for."""
    gradients = gradients_of(variant.op.inputs) if with_autograd else ()
    if (names := as_list("require", require)) == ["all"]:
        return [*variant.expected_outputs, *gradients]
    return [check_choice("require", name, variant.op.all_outputs + gradients) for name in names]


def merged(faults: Iterable[Fault]) -> list[Fault]:
    """Make one fault of all those with the same name."""
    by_name, results = defaultdict(list), []
    for fault in faults:
        by_name[fault.name].append(fault)
    for group in by_name.values():
        steps = [step for fault in group for step in fault.steps if all(f.steps for f in group)]
        message = first_few((fault.message for fault in group), between="; also: ")
        results.append(replace(group[0], message=message, steps=tuple(dict.fromkeys(steps))))
    return results
