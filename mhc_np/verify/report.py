"""The result of a verification, for people and as JSON."""

import json
import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from mhc_np.arrays import Array
from mhc_np.checks import check_flag
from mhc_np.conventions import Convention, describe, plain_fields
from mhc_np.files.documents import strict_json
from mhc_np.printing import printable
from mhc_np.verify.judge.verdict import Verdict
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Sizes, Variant

REPORT_VERSION = 1
_LINE_WIDTH, _MOST_CASES_SHOWN = 100, 3
_FEWEST_DIGITS, _MOST_DIGITS = 4, 17  # of a printed value; 17 tell any two float64 apart
_MOST_RATIO_COUNTED = 100  # beyond so many tolerances, the larger error is the more visible one
_HOW_TO_REPLAY = 'to replay it with no port: report.save("failure"), then mhc-np verify failure'


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong. docs/faults.md lists the names.

    `steps` are those that the evidence has not cleared, so the faulty step is among them. An empty
    tuple makes no claim. `case` is the smallest that shows the fault, if any one case does.
    """

    name: str
    message: str
    steps: tuple[str, ...] = ()
    case: str = field(default="", compare=False)


@dataclass(frozen=True)
class Worst:
    """The wrong entry that a report shows, from the first output that is wrong."""

    output: str
    index: tuple[int, ...]
    case: str
    got: float
    want: float
    allowed: float

    def __str__(self) -> str:
        error, digits = abs(self.got - self.want), _FEWEST_DIGITS
        if 0 < error < abs(self.want):
            needed = 2 + int(np.log10(abs(self.want) / error))  # to show where the two differ
            digits = min(max(needed, _FEWEST_DIGITS), _MOST_DIGITS)
        return (
            f'{self.output}[{", ".join(map(str, self.index))}] in case "{printable(self.case)}": '
            f"got {self.got:.{digits}g}, want {self.want:.{digits}g}, allowed ±{self.allowed:.1e}"
        )


@dataclass(frozen=True)
class Coverage:
    """The sizes that were checked. `widths` and `streams` are empty for an op that has none."""

    tokens: list[int]
    widths: list[int]
    streams: list[int]
    largest: tuple[int, int]  # the tokens and the width of the call with the most values
    too_loose: list[str]  # outputs whose tolerance is as large as their value

    @classmethod
    def of(
        cls, variant: Variant, sizes: Sequence[Sizes], too_loose: list[str]
    ) -> "Coverage | None":
        """The coverage of calls of these sizes, or None if there were none."""
        if not sizes:
            return None
        tokens, streams, widths = (sorted(set(axis)) for axis in zip(*sizes, strict=True))
        largest = max(sizes, key=lambda size: size.tokens * size.width)
        return cls(
            tokens=tokens,
            widths=widths if variant.op.has_width else [],
            streams=[] if variant.op.is_simplex else streams,
            largest=(largest.tokens, largest.width),
            too_loose=too_loose,
        )

    def __str__(self) -> str:
        def span(sizes: list[int]) -> str:
            return f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 2 else " and ".join(map(str, sizes))

        parts = [f"{span(self.tokens)} tokens"]
        parts += [f"n = {span(self.streams)}"] if self.streams else []
        parts += [f"width {span(self.widths)}"] if self.widths else []
        if len(self.widths) > 1 and len(self.tokens) > 1:
            parts.append("at most {} tokens × {} at once".format(*self.largest))
        return ", ".join(parts)


class Outcome:
    """The base of `Report` and `ModelReport`: whether it passed, and its form as JSON."""

    FORMAT: ClassVar[str]
    convention: Convention
    faults: list[Fault]
    warnings: list[Fault]

    @property
    def passed(self) -> bool:
        return not self.faults

    def raise_if_failed(self) -> None:
        """Raise an AssertionError whose message is the report."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self: Any) -> dict[str, Any]:
        """The report as plain values, with None for NaN and infinity."""
        header = {"format": self.FORMAT, "version": REPORT_VERSION, "passed": self.passed}
        fields = asdict(replace(self, convention=Convention()))  # a user's residual is not copied
        return strict_json(header | fields | {"convention": plain_fields(self.convention)})

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __bool__(self) -> bool:
        return self.passed


@dataclass(kw_only=True)
class Report(Outcome):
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
    coverage : object or None
        What was reached: the lists `tokens`, `widths` and `streams`, the `largest` call, and in
        `too_loose` the outputs whose tolerance is as large as their value.
    seed : int or None
        From which `check` drew the cases.
    """

    FORMAT = "mhc-np report"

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
    coverage: Coverage | None = None
    seed: int | None = None
    contract: tuple[str, ...] = ()
    _failures = cast(Any, None)  # what `save` writes. It is no field, and so no part of the JSON.

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the smallest failing case of each fault as vectors, with the port's outputs.

        ``mhc-np verify FOLDER`` then fails in the same way, with no port. A report that passed
        writes nothing. The folder must be new or empty, unless you `overwrite` earlier vectors.
        """
        check_flag("overwrite", overwrite)
        if self.passed:
            return
        if self._failures is None:
            raise ValueError(
                "only a report of `check` can be saved, and none for a constraint of your own"
            )
        self._failures.save(self, Path(folder), overwrite)

    def __repr__(self) -> str:
        statuses = list(self.cases.values())
        ran = len(statuses) - statuses.count("skipped")
        outcome, count = ("passed", "passed") if self.passed else ("FAILED", "failed")
        declared = [self.dtype, *self.rounding, *self.contract]
        title = ", ".join([self.op, describe(self.convention), *declared])
        lines = [f"{fault.name}: {fault.message}" for fault in self.faults]
        lines += [f"worst: {self.worst}"] if self.worst else []
        lines += [f"warning, {warning.name}: {warning.message}" for warning in self.warnings]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"skipped {list_cases(names)}: {reason}")
        lines += [f"not checked: {', '.join(self.not_checked)}"] if self.not_checked else []
        if self.passed and self.coverage:
            lines.append(f"covered: {self.coverage}")
            if loose := self.coverage.too_loose:
                lines.append(
                    f"hardly checked, with a tolerance as large as the value: {', '.join(loose)}"
                )
        lines += [f"note: {note}" for note in self.notes]
        lines += [_HOW_TO_REPLAY] if self._failures and self._failures.calls else []
        seed = "" if self.seed is None else f" (seed {self.seed})"
        return as_text(f"{title}: {outcome} {statuses.count(count)} of {ran} cases{seed}", lines)


def promote_warnings(report: Outcome) -> None:
    """Make the warnings faults, as `strict` asks. An optional output stays optional."""
    report.faults += [warning for warning in report.warnings if warning.name != "missing_output"]
    report.warnings = [warning for warning in report.warnings if warning.name == "missing_output"]


def as_text(title: str, lines: list[str]) -> str:
    """A report's text: the title, and below it the lines, indented and wrapped."""
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([printable(title), *(wrapper.fill(printable(line)) for line in lines)])


def in_words(names: list[str]) -> str:
    """Join the names as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def plural(noun: str, count: int) -> str:
    """The noun, with an s unless the count is 1."""
    return noun if count == 1 else f"{noun}s"


def list_cases(names: list[str]) -> str:
    """Quote the first few names, and count the rest."""
    names = list(dict.fromkeys(names))
    shown = ", ".join(f'"{name}"' for name in names[:_MOST_CASES_SHOWN])
    hidden = len(names) - _MOST_CASES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def worst_entry(case: str, output: str, verdict: Verdict, positions: Array) -> Worst:
    """Among the wrong entries, the one whose error is most visible."""
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs(verdict.got - verdict.expected.value), nan=np.inf)
        prominence = np.where(
            verdict.wrong, error * np.minimum(verdict.ratio, _MOST_RATIO_COUNTED), -1
        )
    at = np.unravel_index(prominence.argmax(), prominence.shape)
    index = [int(i) for i in at]
    if has_tokens(output):
        index[0] = int(positions[index[0]])
    got, want, allowed = (
        float(a[at]) for a in (verdict.got, verdict.expected.value, verdict.expected.allowed)
    )
    return Worst(output, tuple(index), case, got, want, allowed)
