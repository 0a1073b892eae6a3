"""The result of a verification, for people and as JSON."""

import json
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mhc_np.conventions import Convention, describe
from mhc_np.files.documents import strict_json
from mhc_np.verify.observations import Verdict
from mhc_np.verify.operations import has_tokens

REPORT_VERSION = 1


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong. docs/faults.md lists the names."""

    name: str
    message: str


@dataclass(frozen=True)
class Worst:
    """The wrong entry that a report shows, from the first stage that is wrong."""

    output: str
    index: tuple[int, ...]
    case: str
    got: float
    want: float
    allowed: float

    def __str__(self) -> str:
        error, digits = abs(self.got - self.want), 4
        if 0 < error < abs(self.want):
            digits = min(max(2 + int(np.log10(abs(self.want) / error)), 4), 17)
        return (
            f'{self.output}[{", ".join(map(str, self.index))}] in case "{self.case}": got '
            f"{self.got:.{digits}g}, want {self.want:.{digits}g}, allowed ±{self.allowed:.1e}"
        )


@dataclass(kw_only=True)
class Report:
    """What `check` and `compare` return. Print it, or call `raise_if_failed` in a test.

    Attributes
    ----------
    faults, warnings : list of Fault
        Each has a `name` and a `message`. Warnings do not fail the report.
    cases : dict
        From each case's name to "passed", "failed", "warned" or "skipped".
    skipped : dict
        From the names of the skipped cases to the reasons.
    not_checked : list of str
        Outputs that the port left out.
    notes : list of str
        Other explanations that fit, and how a dump was read.
    worst : object or None
        The worst entry, with `output`, `index`, `case`, `got`, `want` and `allowed`.
    """

    op: str
    convention: Convention
    dtype: str
    rounding: list[str]
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    cases: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    worst: Worst | None = None

    @property
    def passed(self) -> bool:
        return not self.faults

    def raise_if_failed(self) -> None:
        """Raise an AssertionError whose message is the report."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with null for NaN and infinity."""
        header = {"format": "mhc-np report", "version": REPORT_VERSION, "passed": self.passed}
        return strict_json(header | asdict(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        statuses = list(self.cases.values())
        ran = len(statuses) - statuses.count("skipped")
        outcome, count = ("passed", "passed") if self.passed else ("FAILED", "failed")
        title = f"{self.op}, {describe(self.convention)}, {', '.join([self.dtype, *self.rounding])}"
        lines = [f"{fault.name}: {fault.message}" for fault in self.faults]
        lines += [f"worst: {self.worst}"] if self.worst else []
        lines += [f"warning, {warning.name}: {warning.message}" for warning in self.warnings]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"skipped {list_cases(names)}: {reason}")
        lines += [f"not checked: {', '.join(self.not_checked)}"] if self.not_checked else []
        lines += [f"note: {note}" for note in self.notes]
        wrapped = (
            textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ")
            for line in lines
        )
        return "\n".join([f"{title}: {outcome} {statuses.count(count)} of {ran} cases", *wrapped])


def in_words(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def list_cases(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    shown = ", ".join(f'"{name}"' for name in names[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def worst_entry(case: str, output: str, verdict: Verdict, first_token: int = 0) -> Worst:
    """Among the wrong entries, the one whose error is most visible."""
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs(verdict.got - verdict.expected.value), nan=np.inf)
        prominence = np.where(verdict.wrong, error * np.minimum(verdict.ratio, 100), -1)
    at = np.unravel_index(prominence.argmax(), prominence.shape)
    index = [int(i) for i in at]
    index[0] += first_token if has_tokens(output) else 0
    got, want, allowed = (
        float(a[at]) for a in (verdict.got, verdict.expected.value, verdict.expected.allowed)
    )
    return Worst(output, tuple(index), case, got, want, allowed)
