"""From observations to a finished report: the part that functions, dumps and vectors share.

A caller makes a `new_report`, chooses the `best_placement`, has `explain` add the faults, and ends
with `finish`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.verify.diagnose.causes import Diagnosis, diagnose, smallest_case
from mhc_np.verify.diagnose.evidence import Evidence
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.diagnose.fitting import Misfit
from mhc_np.verify.diagnose.overflow import find_overflow
from mhc_np.verify.diagnose.unknown import describe_errors, describe_unknown
from mhc_np.verify.judge.observation import Observation, failures_of, of_first_output
from mhc_np.verify.report import Coverage, Fault, Report, list_cases, promote_warnings, worst_entry
from mhc_np.verify.spec.cases import is_combination
from mhc_np.verify.spec.operations import gradients_of
from mhc_np.verify.spec.variant import Variant, as_list, rounding_placements

# With one of these, what is wrong in the stress cases may be one more symptom of it.
_OPEN_ENDED = {"unknown", "undefined", "low_precision", "implicit_gradient", "early_stop"}
_OPEN_ENDED |= {"tail", "size", "batch_dependent", "threshold", "state", "nondeterministic"}
_CASES_FOR_A_PLACEMENT = 3  # on which all placements are tried
_BETTER_PLACEMENT = 0.7  # of the present one's misfit: a smaller gain may be chance
_MOST_EXCESS_COUNTED = 1e3  # so that a few NaN do not decide which failure is shown as the worst


def new_report(intended: Variant) -> Report:
    precision = intended.precision
    return Report(
        op=intended.op.name,
        convention=intended.convention,
        dtype=precision.dtype,
        rounding=sorted(precision.rounding),
        contract=tuple(sorted(intended.contract)),
    )


def new_report_of_files(intended: Variant) -> Report:
    """A new report for recorded results, which cannot show that a port is batch-invariant."""
    report = new_report(intended)
    report.not_checked += intended.contract & {"batch_invariant"}
    return report


def skip(report: Report, case: str, reason: str) -> None:
    report.cases[case], report.skipped[case] = "skipped", reason


def mark(report: Report, case: str, status: str) -> None:
    """Give a case this status, unless it already has a worse one."""
    order = ["passed", "warned", "failed"]
    report.cases[case] = max(report.cases.get(case, "passed"), status, key=order.index)


def best_placement(variant: Variant, observations: Sequence[Observation]) -> Variant:
    """The variant with its declared rounding at the place that fits the observations best."""
    others = rounding_placements(variant)
    failing = [o for o in observations if len(others) > 1 and not (o.stress or o.passes(variant))]
    if not failing:
        return variant
    misfit = Misfit(variant, sorted(failing, key=lambda o: o.is_large)[:_CASES_FOR_A_PLACEMENT])
    best = min(map(variant.changed, others), key=misfit)
    return best if misfit(best) < _BETTER_PLACEMENT * misfit(variant) else variant


def diagnose_in_any_placement(
    intended: Variant, observations: Sequence[Observation], experiments: Experiments | None
) -> Diagnosis:
    """Diagnose, and if errors stay unknown, try once more with the rounding placed elsewhere.

    A fault can hide where the port rounds, so the first placement may have been wrong.
    """
    first = diagnose(intended, observations, experiments)
    if not first.has_unknown or len(rounding_placements(intended)) == 1:
        return first
    better = best_placement(first.variant, observations)
    placement = {"placement": better.placement}
    other = intended.changed(
        rounding_placements(intended)[-1] if better == first.variant else placement
    )
    if other == intended:
        return first
    second = diagnose(other, observations, experiments)
    return first if second.has_unknown or not second.faults else second


def _judge_cases(
    report: Report, intended: Variant, observations: Sequence[Observation], strict: bool
) -> None:
    """Give each case its status, and the report its worst entry and its coverage."""
    for o in observations:
        if o.passes(intended):
            mark(report, o.case, "passed")
        elif o.stress and not strict:
            mark(report, o.case, "warned")
        else:
            mark(report, o.case, "failed")
    if failures := failures_of(intended, [o for o in observations if strict or not o.stress]):
        first = of_first_output(failures)
        plain = [f for f in first if not is_combination(f.observation.case)]
        worst = max(
            plain or first,
            key=lambda f: f.excess.clip(max=_MOST_EXCESS_COUNTED).mean() * f.wrong.mean(),
        )
        observation = worst.observation
        report.worst = worst_entry(
            observation.case, worst.output, worst.verdict, observation.positions
        )

    judged = [o for o in observations if o.outputs and o.rows]
    outputs = dict.fromkeys(name for o in judged for name in o.outputs)
    loose = [
        name
        for name in outputs
        if all(name in o.summary(intended).too_loose for o in judged if name in o.outputs)
    ]
    report.coverage = Coverage.of(intended, [o.sizes for o in judged], loose)


def explain(
    report: Report,
    intended: Variant,
    observations: Sequence[Observation],
    strict: bool,
    experiments: Experiments | None = None,
) -> None:
    """Add to the report the faults that account for the observations' errors.

    Errors in the stress cases get no full search. They become warnings, or faults if `strict`.
    """
    usual = [o for o in observations if not o.stress]
    found, faults, notes = diagnose_in_any_placement(intended, usual, experiments)
    known = {fault.name for fault in report.faults}
    report.faults += [fault for fault in faults if fault.name not in known]
    report.notes += notes

    stressed = failures_of(found, [o for o in observations if o.stress])
    known = {fault.name for fault in report.faults}
    if stressed and not known & _OPEN_ENDED:
        evidence = Evidence(found, observations, stressed)
        overflow = find_overflow(evidence, finite_too=True)
        extra, evidence = (overflow.faults, overflow.rest) if overflow else ([], evidence)
        extra += [describe_unknown(evidence)] if evidence.failures else []
        (report.faults if strict else report.warnings).extend(
            replace(f, case=smallest_case(stressed)) for f in extra if f.name not in known
        )


def describe_only(report: Report, intended: Variant, observations: Sequence[Observation]) -> None:
    """Add the observations' errors as a fault, with no search for their cause."""
    if failures := failures_of(intended, observations):
        report.faults.append(describe_errors(failures))


def finish(
    report: Report,
    intended: Variant,
    observations: Sequence[Observation],
    strict: bool,
    required: Sequence[str],
    judged_apart: Sequence[str] = (),
    controls: Sequence[Observation] = (),
) -> None:
    """Complete a report whose faults have been looked for: statuses, coverage, missing outputs.

    `judged_apart` are outputs that were checked, though the observations may lack them. `controls`
    are no cases of the report, and only show that the port gets something right.
    """
    _judge_cases(report, intended, observations, strict)
    # Several calls that make up one case may lack their sums over tokens.
    whole = [o for o in observations if 0 < o.rows <= o.sizes.tokens]
    given = {o.case: {*o.outputs, *judged_apart} for o in whole}
    _note_missing_outputs(report, intended, given, required)
    if strict:
        promote_warnings(report)
    # No report passes while a case fails, or before something has been found right.
    if report.passed:
        describe_only(
            report, intended, [o for o in observations if report.cases[o.case] == "failed"]
        )
    is_any_right = any(
        o.outputs and o.rows and o.passes(intended) for o in (*observations, *controls)
    )
    if report.passed and not (is_any_right or judged_apart):
        report.faults.append(Fault("nothing_checked", "no output was compared and found right"))


def required_outputs(variant: Variant, require: Any, with_autograd: bool = False) -> list[str]:
    """Check the argument `require`, and return the names of the outputs that it stands for."""
    op = variant.op
    gradients = gradients_of(op.inputs) if with_autograd else ()
    names = as_list("require", require)
    if names == ["all"]:
        return [*expected_outputs(variant), *gradients]
    return [check_choice("require", name, op.all_outputs + gradients) for name in names]


def expected_outputs(variant: Variant) -> list[str]:
    """The outputs that a port should return for the op to be checked in full.

    Under a lag they include h_pre, since only the next layer would show that it is wrong.
    """
    op = variant.op
    own_pre = [op.own_pre] if variant.has_lag and op.own_pre and not op.is_backward else []
    is_unused = variant.convention.residual == "identity" and "h_res" in op.forward_inputs
    return [name for name in (*op.outputs, *own_pre) if not (is_unused and name == "grad_h_res")]


def _note_missing_outputs(
    report: Report,
    variant: Variant,
    by_case: Mapping[str, Collection[str]],
    required: Sequence[str],
) -> None:
    """List the outputs that the port left out, as not checked.

    One that is required, or that other cases have, is also a fault. `by_case` has the outputs that
    each case has.
    """
    op = variant.op
    if not by_case:
        return
    seen = dict.fromkeys(name for names in by_case.values() for name in names)
    expected = expected_outputs(variant)
    for name in dict.fromkeys([*expected, *seen, *required]):
        lacking = [case for case, names in by_case.items() if name not in names]
        if not lacking:
            continue
        report.not_checked.append(name)
        if name in required or len(lacking) < len(by_case):
            why = "is required" if name in required else "is given in other cases"
            report.faults.append(
                Fault("missing_output", f"{name} {why}, and missing in {list_cases(lacking)}")
            )
            for case in lacking:
                mark(report, case, "failed")
        elif name == op.own_pre:
            message = (
                f"with pre_lag only the next layer uses {name}, so it is checked only if the port "
                "returns it: last in its tuple, or in a dict"
            )
            report.warnings.append(Fault("missing_output", message))
    if variant.has_lag and op.is_backward and op.own_pre and not op.late_gradients:
        report.not_checked.append(f"the gradient through {op.own_pre}")
        report.notes.append(f"to check that, give the option grad_{op.own_pre}")
