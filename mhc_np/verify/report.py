"""The result of a verification, for people and as JSON."""

import itertools
import json
import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.checkpoints.names import layer_name
from mhc_np.checks import check_flag
from mhc_np.conventions import Convention, describe, plain_fields
from mhc_np.files.documents import strict_json
from mhc_np.printing import printable
from mhc_np.verify.judge import Failure
from mhc_np.verify.spec.operations import OPERATIONS, Operation, has_tokens
from mhc_np.verify.spec.steps import SINKHORN
from mhc_np.verify.spec.variant import Sizes

REPORT_VERSION = 2
LayerId = int | Literal["exit"]  # how a report refers to a layer, or to the exit
_LINE_WIDTH, _MOST_RUNS_SHOWN = 100, 6
_FEWEST_DIGITS, _MOST_DIGITS = 4, 17  # of a printed value; 17 tell any two float64 apart
_MOST_RATIO_COUNTED = 100  # beyond so many tolerances, the larger error is the more visible one
_HOW_TO_REPLAY = 'to replay it with no port: report.save("failure"), then mhc-np verify failure'


@dataclass(frozen=True)
class Reading:
    """A value that was read back from the port's outputs, beside the right one.

    `quantity` is a name such as "h_post" or "r", and `where` is words: "token 1, stream 0".
    """

    quantity: str
    where: str
    got: float
    want: float


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong. docs/faults.md lists the names.

    `steps` are those that the evidence has not cleared, so the faulty step is among them. An empty
    tuple makes no claim. `case` is the smallest that shows the fault, if any one case does. A fault
    with no formula to its name has `readings`: some wrong values of the first wrong quantity.
    """

    name: str
    message: str
    steps: tuple[str, ...] = ()
    case: str = field(default="", compare=False)
    readings: tuple[Reading, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Worst:
    """The wrong entry that a report shows, from the first output that is wrong."""

    output: str
    index: tuple[int, ...]
    case: str
    got: float
    want: float
    allowed: float

    @classmethod
    @quiet
    def of(cls, failure: Failure) -> "Worst":
        """Among the failure's wrong entries, the one whose error is most visible."""
        (got, (want, _, allowed), ratio), observation = failure.verdict, failure.observation
        error = np.nan_to_num(np.abs(got - want), nan=np.inf) * ratio.clip(max=_MOST_RATIO_COUNTED)
        at = np.unravel_index(np.where(ratio > 1, error, -1).argmax(), got.shape)
        index = (observation.positions[at[0]], *at[1:]) if has_tokens(failure.output) else at
        numbers = (float(array[at]) for array in (got, want, allowed))
        return cls(failure.output, tuple(map(int, index)), observation.case.name, *numbers)

    def __str__(self) -> str:
        got, want = side_by_side(self.got, self.want)
        return (
            f'{self.output}[{", ".join(map(str, self.index))}] in case "{printable(self.case)}": '
            f"got {got}, want {want}, allowed ±{self.allowed:.1e}"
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
    def of(cls, op: Operation, sizes: Sequence[Sizes], too_loose: list[str]) -> "Coverage":
        """The coverage of calls of these sizes."""
        tokens, streams, widths = (sorted(set(axis)) for axis in zip(*sizes, strict=True))
        largest = max(sizes, key=lambda size: size.tokens * size.width)
        widths, streams = widths if op.has_width else [], [] if op.is_simplex else streams
        return cls(tokens, widths, streams, (largest.tokens, largest.width), too_loose)

    def __str__(self) -> str:
        def span(sizes: list[int]) -> str:
            return f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 2 else " and ".join(map(str, sizes))

        parts = [f"{span(self.tokens)} tokens"]
        parts += [f"n = {span(self.streams)}"] if self.streams else []
        parts += [f"width {span(self.widths)}"] if self.widths else []
        if len(self.widths) > 1 and len(self.tokens) > 1:
            parts.append("at most {} tokens × {} at once".format(*self.largest))
        loose = "; hardly checked, with a tolerance as large as the value: " * bool(self.too_loose)
        return ", ".join(parts) + loose + ", ".join(self.too_loose)


@dataclass(kw_only=True, repr=False)
class Outcome:
    """What `Report` and `ModelReport` share: the faults, the text and the JSON."""

    FORMAT: ClassVar[str]
    convention: Convention
    dtype: str
    rounding: list[str]
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    blind_to: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def passed(self) -> bool:
        return not self.faults

    def raise_if_failed(self) -> None:
        """Raise an AssertionError whose message is the report."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, with None for NaN and infinity."""
        header = {"format": self.FORMAT, "version": REPORT_VERSION, "passed": self.passed}
        fields = asdict(replace(self, convention=Convention()))  # a user's residual is not copied
        return strict_json(header | fields | {"convention": plain_fields(self.convention)})

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        unchecked = [f"not checked: {'; '.join(self.not_checked)}"] if self.not_checked else []
        title = "; ".join([self.title, *unchecked]) if self.passed else self.title
        lines = [f"{fault.name}: {fault.message}" for fault in self.faults]
        lines += [f"warning, {warning.name}: {warning.message}" for warning in self.warnings]
        lines += [] if self.passed else unchecked
        if self.blind_to and all(f.name != "blind" for f in self.faults + self.warnings):
            lines.append(f"blind to: {', '.join(self.blind_to)}")
        lines += self._details() + [f"note: {note}" for note in self.notes]
        wrapper = textwrap.TextWrapper(_LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
        return "\n".join([printable(title), *(wrapper.fill(printable(line)) for line in lines)])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"blind_to": []} | state)  # which a pickle of version 1 lacks

    def _details(self) -> list[str]:
        raise NotImplementedError


@dataclass(kw_only=True, repr=False)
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
    blind_to : list of str
        The names of the gross mistakes that these inputs could not have shown.
    notes : list of str
        Such as another convention that the port matches, and how a dump was read.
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
    cases: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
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
            raise ValueError("only a report of `check`, with a built-in constraint, can be saved")
        self._failures.save(self, Path(folder), overwrite)

    @property
    def title(self) -> str:
        counts = Counter(self.cases.values())
        outcome = f"passed {counts['passed']}" if self.passed else f"FAILED {counts['failed']}"
        outcome += f" of {len(self.cases) - counts['skipped']} cases"
        outcome = outcome if self.passed or counts["failed"] else "FAILED"
        op = OPERATIONS[self.op]
        convention = [describe(self.convention)] if op.needs_convention or op.has(SINKHORN) else []
        parts = [self.op, *convention, self.dtype, *self.rounding, *self.contract]
        seed = "" if self.seed is None else f" (seed {self.seed})"
        return f"{', '.join(parts)}: {outcome}{seed}"

    def _details(self) -> list[str]:
        lines = [f"worst: {self.worst}"] if self.worst else []
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"skipped {quoted(names)}: {reason}")
        lines += [f"covered: {self.coverage}"] if self.passed and self.coverage else []
        return lines + ([_HOW_TO_REPLAY] if self._failures and self._failures.calls else [])


@dataclass
class Stage:
    """The outcome for one layer, or the exit. `ratio` is its largest error over the tolerance."""

    layer: LayerId
    status: Literal["passed", "failed", "not checked"] = "not checked"
    ratio: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    tokens: int = 0  # that were judged

    def fail(self, fault: Fault) -> None:
        """Add a fault that has no measured error. The ratio becomes inf, unless it is above 1."""
        self.status, self.ratio = "failed", self.ratio if self.ratio > 1 else float("inf")
        self.faults.append(fault)


@dataclass(kw_only=True, repr=False)
class ModelReport(Outcome):
    """What `check_model` returns.

    Attributes
    ----------
    layer : int, "exit" or None
        The first that is wrong.
    faults, warnings : list of Fault
        A fault that many layers share is here once.
    stages : list
        Each has the `layer`, its `status`, its own `faults`, the `ratio` of its largest error
        to the tolerance, and the number of `tokens` that were judged.
    not_checked, blind_to, notes : list of str
        As in a `Report`.
    """

    FORMAT = "mhc-np model report"

    tokens: int
    layer: LayerId | None = None
    stages: list[Stage] = field(default_factory=list)

    @property
    def title(self) -> str:
        count = sum(stage.layer != "exit" for stage in self.stages)
        size = f"{count} {plural('layer', count)}" + " and the exit" * (count < len(self.stages))
        outcome = "passed" if self.passed else "FAILED"
        if self.layer == "exit":
            outcome += " at the exit"
        elif self.layer is not None:
            outcome += f" from layer {self.layer} ({layer_name(self.layer)})"
        parts = [size, describe(self.convention), self.dtype, *self.rounding]
        return f"{', '.join(parts)}: {outcome}"

    def _details(self) -> list[str]:
        if self.layer is not None:
            right = [stage.layer for stage in self.stages if stage.status == "passed"]
            return [f"right, on their own inputs: {list_layers(right)}"] if right else []
        counts = {s.layer: s.tokens for s in self.stages if s.status != "not checked"}
        at_exit = counts.pop("exit", None)
        least = min(counts.values(), default=at_exit)
        words = (
            f"{least} of " * (least != self.tokens)
            + f"{self.tokens} {plural('token', self.tokens)}"
        )
        words += f", and {at_exit} at the exit" * (at_exit not in (None, least))
        return [f"covered: {words}"] if self.passed else []


def side_by_side(got: float, want: float) -> tuple[str, str]:
    """Print two numbers with enough digits to show where they differ."""
    error = abs(got - want)
    needed = 2 + int(np.log10(abs(want) / error)) if 0 < error < abs(want) else 0
    digits = min(max(needed, _FEWEST_DIGITS), _MOST_DIGITS)
    return f"{got:.{digits}g}", f"{want:.{digits}g}"


def in_words(names: Sequence[str]) -> str:
    """Join the names as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def plural(noun: str, count: int) -> str:
    """The noun, with an s unless the count is 1."""
    return noun if count == 1 else f"{noun}s"


def first_few(items: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """Join the first few distinct items, and count the rest."""
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return between.join(distinct[:most]) + more


def quoted(names: Iterable[str], most: int = 3) -> str:
    return first_few((f'"{name}"' for name in names), most)


def list_layers(layers: Sequence[LayerId]) -> str:
    """Words such as "layers 0 to 13, 20 and the exit"."""
    numbers = [layer for layer in layers if isinstance(layer, int)]
    return list_numbers("layer", numbers, *["the exit"] * ("exit" in layers))


def list_numbers(noun: str, numbers: Sequence[int], *others: str) -> str:
    """Words such as "calls 0 to 3 and 7", with the `others` at the end."""
    runs: list[str] = []
    # Along consecutive numbers, a number minus its index stays the same.
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(k) for _, k in group]
        runs += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    if len(runs) > _MOST_RUNS_SHOWN:
        runs = [*runs[: _MOST_RUNS_SHOWN - 2], "...", runs[-1]]
    if runs:
        runs[0] = f"{plural(noun, len(numbers))} {runs[0]}"
    return in_words([*runs, *others])
