"""The search for the causes of a port's wrong outputs.

Each finder accounts for some of the failures, or for none. The first that succeeds is accepted, and
the search starts again on what it leaves, so that one fault does not hide another.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mhc_np.verify.diagnose import noise, positions, solvers
from mhc_np.verify.diagnose.evidence import GROSS, Evidence, Finding, explaining_all
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.diagnose.naming import find_replay
from mhc_np.verify.diagnose.overflow import find_overflow
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.judge.observation import Failure, Observation, failures_of
from mhc_np.verify.report import Fault
from mhc_np.verify.spec.variant import Variant

# Those that are quick and sure come before the replay, and those that say less after it.
_FINDERS: list[Callable[[Evidence], Finding | None]] = [
    positions.find_wrap,
    positions.find_tail,
    noise.find_truncation,
    find_overflow,
    find_replay,
    solvers.find_early_stop,
    positions.find_leak,
    solvers.find_limit_gradient,
    noise.find_noise,
    positions.find_size,
    solvers.find_threshold,
]
_MOST_FINDINGS = 4  # after these, what is left is described and not searched


class Diagnosis(NamedTuple):
    """The result of the search: the faults, and notes for the report."""

    variant: Variant  # the nearest to the port that could be confirmed
    faults: list[Fault]
    notes: list[str]

    @property
    def has_unknown(self) -> bool:
        """Whether some errors were left with no name."""
        return any(fault.name == "unknown" for fault in self.faults)


def diagnose(
    intended: Variant, observations: Sequence[Observation], experiments: Experiments | None
) -> Diagnosis:
    """Account for every failure of the observations. What no finder explains is `unknown`."""
    observations = [observation for observation in observations if observation.rows]
    evidence = Evidence(intended, observations, failures_of(intended, observations), experiments)
    findings: list[Finding] = []
    while evidence.failures:
        finders = _FINDERS if len(findings) < _MOST_FINDINGS else []
        finding = next(filter(None, (find(evidence) for find in finders)), None)
        finding = finding or explaining_all(evidence, describe_unknown(evidence))
        left = {failure.key for failure in finding.rest.failures}
        case = smallest_case(
            [f for f in evidence.failures if f.key not in left] or evidence.failures
        )
        findings.append(finding._replace(faults=[replace(f, case=case) for f in finding.faults]))
        evidence = finding.rest
    faults: dict[object, Fault] = {}
    for k, finding in enumerate(findings):
        for fault in finding.faults:  # a later finding of the same name is most likely the same
            is_new = all(fault.name != f.name for earlier in findings[:k] for f in earlier.faults)
            faults |= {fault: fault} if is_new else {}
    notes = [note for finding in findings for note in finding.notes]
    return Diagnosis(evidence.variant, list(faults.values()), notes)


def smallest_case(failures: Sequence[Failure]) -> str:
    """The name of the smallest case among the failures.

    Cases with gross errors come first, since a slight error may not come again.
    """
    smallest = min(failures, key=lambda f: (f.excess.max() < GROSS, f.observation.sizes.values))
    return smallest.observation.case
