"""From observations to a finished report: the part that every way of verifying shares."""

from collections.abc import Sequence

from mhc_np.verify import patterns
from mhc_np.verify.diagnosis import diagnose
from mhc_np.verify.observations import Observation
from mhc_np.verify.patterns import failures_of
from mhc_np.verify.report import Fault, Report, worst_entry
from mhc_np.verify.variant import Variant

# Faults that no variant reproduces, so that their share in other errors cannot be taken out.
_OPEN_ENDED = "unknown", "undefined", "low_precision", "implicit_gradient", "tail"


def new_report(intended: Variant) -> Report:
    precision = intended.precision
    return Report(
        op=intended.op.name,
        convention=intended.convention,
        dtype=precision.dtype,
        rounding=sorted(precision.rounding),
    )


def skip(report: Report, case: str, reason: str) -> None:
    report.cases[case], report.skipped[case] = "skipped", reason


def mark(report: Report, case: str, status: str) -> None:
    """A case keeps the worst status that it is given."""
    order = ["passed", "warned", "failed"]
    report.cases[case] = max(report.cases.get(case, "passed"), status, key=order.index)


def assess(
    report: Report,
    intended: Variant,
    observations: Sequence[Observation],
    strict: bool,
    trusted: Sequence[Observation] | None = None,
) -> None:
    """Judge the observations, and diagnose those that can be `trusted` (by default, all)."""
    for o in observations:
        lenient = o.stress and not strict
        mark(report, o.case, "passed" if o.passes(intended) else "warned" if lenient else "failed")
    failures = failures_of(intended, [o for o in observations if strict or not o.stress])
    if failures and report.worst is None:
        first = [f for f in failures if f.output == failures[0].output]
        worst = max(first, key=lambda f: f.verdict.ratio.clip(max=1e3).mean())
        report.worst = worst_entry(
            worst.observation.case, worst.output, worst.verdict, worst.observation.first_token
        )

    trusted = observations if trusted is None else trusted
    found, faults, notes = diagnose(intended, [o for o in trusted if not o.stress])
    report.faults += faults
    report.notes += notes
    # What is left of the stress cases, unless it may be one more symptom of a fault.
    stressed = failures_of(found, [o for o in trusted if o.stress])
    if stressed and not any(fault.name in _OPEN_ENDED for fault in faults):
        overflow, rest = patterns.find_overflow(found, stressed, trusted, True)
        extra = overflow + ([patterns.describe_unknown(rest)] if rest else [])
        known = {fault.name for fault in faults}
        (report.faults if strict else report.warnings).extend(
            f for f in extra if f.name not in known
        )
    if not report.faults and not any(
        o.outputs and o.tokens for o in observations if o.passes(intended)
    ):
        report.faults.append(Fault("nothing_checked", "no output was compared and found right"))
