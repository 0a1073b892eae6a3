"""The result of verifying a model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from mhc_np.checkpoints.names import layer_name
from mhc_np.conventions import Convention, describe
from mhc_np.verify.report import Fault, Outcome, as_text, in_words

Place = int | Literal["exit"]  # how a report refers to a layer, or to the exit

# The messages of these differ from layer to layer, though the cause is likely the same.
_TOLD_BY_THE_WORST = "unknown", "overflow", "tail", "early_stop", "undefined"
_TOLD_ONCE = *_TOLD_BY_THE_WORST, "wrong_parameters"
_MOST_RUNS_SHOWN = 6


@dataclass
class Stage:
    """One layer, or the exit. `ratio` is that of its largest error to the tolerance."""

    layer: Place
    status: Literal["passed", "failed", "not checked"] = "not checked"
    ratio: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    tokens: int = 0  # that were judged

    def fail(self, fault: Fault) -> None:
        """For a fault that has no size."""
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
    not_checked, notes : list of str
    """

    FORMAT = "mhc-np model report"

    convention: Convention
    dtype: str
    rounding: list[str]
    tokens: int
    layer: Place | None = None
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        places = [stage.layer for stage in self.stages]
        count = len(places) - places.count("exit")
        size = f"{count} layer{'s' * (count != 1)}{' and the exit' * ('exit' in places)}"
        outcome = "passed" if self.passed else "FAILED"
        if self.layer is not None:
            outcome += " at the exit" if self.layer == "exit" else f" from {label(self.layer)}"
        parts = [size, describe(self.convention), self.dtype, *self.rounding]
        return f"{', '.join(parts)}: {outcome}"

    def __repr__(self) -> str:
        lines = [f"{fault.name}: {fault.message}" for fault in self.faults]
        lines += [self._overview()] if self.layer is not None else []
        lines += [f"warning, {warning.name}: {warning.message}" for warning in self.warnings]
        lines += [f"not checked: {'; '.join(self.not_checked)}"] if self.not_checked else []
        lines += [f"covered: {self._coverage()}"] if self.passed else []
        return as_text(self.title, lines + [f"note: {note}" for note in self.notes])

    def _coverage(self) -> str:
        counts = {s.layer: s.tokens for s in self.stages if s.status != "not checked"}
        at_exit = counts.pop("exit", None)
        least = min(counts.values(), default=at_exit)
        words = f"{least} of " * (least != self.tokens) + f"{self.tokens} tokens"
        return words + f", and {at_exit} at the exit" * (at_exit not in (None, least))

    def _overview(self) -> str:
        judged = [stage for stage in self.stages if stage.status != "not checked"]
        statuses = [stage.status for stage in judged]
        before = [stage.layer for stage in judged[: statuses.index("failed")]]
        failing = [stage.layer for stage in judged if stage.status == "failed"]
        parts = [f"{list_places(before)} pass{'es' * (len(before) == 1)}"] if before else []
        wrong = list_places(failing)
        wrong = wrong.removeprefix("layers ").removeprefix("layer ") if before else wrong
        parts.append(f"{wrong} fail{'s' * (len(failing) == 1)}")
        if len(before) + len(failing) < len(judged):
            parts.append("the rest pass on their own inputs")
        return "; ".join(parts)


def merge_faults(stages: Sequence[Stage]) -> list[Fault]:
    """Each cause once. Errors are quoted from the stage in which they are largest."""
    groups: dict[object, list[tuple[Stage, Fault]]] = {}
    for stage in stages:
        for fault in stage.faults:
            kind = fault.name if fault.name in _TOLD_ONCE else (fault.name, fault.message)
            groups.setdefault(kind, []).append((stage, fault))
    failing = [stage.layer for stage in stages if stage.status == "failed"]
    merged = []
    for group in groups.values():
        stage, fault = group[0]
        places = list(dict.fromkeys(stage.layer for stage, _ in group))
        where = f"at {list_places(places)}" if places != failing else ""
        if fault.name in _TOLD_BY_THE_WORST and len(places) > 1:
            stage, fault = max(group, key=lambda pair: pair[0].ratio)
            others = list_places([place for place in places if place != stage.layer])
            where = f"at {list_places([stage.layer])}, the worst; also at {others}"
        elif where and any(other.message != fault.message for _, other in group):
            where = f"at {list_places(places[:1])}; likewise {list_places(places[1:] or places)}"
        message = f"{fault.message.rstrip('.')} ({where})" if where else fault.message
        steps = tuple(dict.fromkeys(step for _, other in group for step in other.steps))
        steps = steps if all(other.steps for _, other in group) else ()
        merged.append(replace(fault, message=message, steps=steps))
    return merged


def list_places(places: Sequence[Place]) -> str:
    """As in "layers 0 to 13, 20 and the exit"."""
    numbers = [place for place in places if isinstance(place, int)]
    return list_numbers("layer", numbers, *["the exit"] * ("exit" in places))


def list_numbers(noun: str, numbers: Sequence[int], *others: str) -> str:
    runs: list[str] = []
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(k) for _, k in group]
        runs += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    if len(runs) > _MOST_RUNS_SHOWN:
        runs = [*runs[: _MOST_RUNS_SHOWN - 2], "...", runs[-1]]
    if runs:
        runs[0] = f"{noun}{'s' * (len(numbers) > 1)} {runs[0]}"
    return in_words([*runs, *others])


def label(k: int) -> str:
    return f"layer {k} ({layer_name(k)})"
