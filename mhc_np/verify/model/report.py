"""The result of verifying a model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from mhc_np.checkpoints.names import layer_name
from mhc_np.conventions import Convention, describe
from mhc_np.verify.report import Fault, Outcome, as_text, in_words, plural

LayerId = int | Literal["exit"]  # how a report refers to a layer, or to the exit

# The messages of these differ from layer to layer, though the cause is likely the same.
_QUOTED_FROM_WORST_LAYER = "unknown", "overflow", "tail", "early_stop", "undefined"
_MERGED_BY_NAME = *_QUOTED_FROM_WORST_LAYER, "wrong_parameters"
_MOST_RUNS_SHOWN = 6  # of consecutive numbers, in one list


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
    not_checked, notes : list of str
    """

    FORMAT = "mhc-np model report"

    convention: Convention
    dtype: str
    rounding: list[str]
    tokens: int
    layer: LayerId | None = None
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        layers = [stage.layer for stage in self.stages]
        count = len(layers) - layers.count("exit")
        size = f"{count} {plural('layer', count)}"
        if "exit" in layers:
            size += " and the exit"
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
        words = f"{self.tokens} tokens"
        if least != self.tokens:
            words = f"{least} of {words}"
        if at_exit not in (None, least):
            words += f", and {at_exit} at the exit"
        return words

    def _overview(self) -> str:
        """One line on which layers pass and which fail."""
        judged = [stage for stage in self.stages if stage.status != "not checked"]
        statuses = [stage.status for stage in judged]
        before = [stage.layer for stage in judged[: statuses.index("failed")]]
        failing = [stage.layer for stage in judged if stage.status == "failed"]
        parts, wrong = [], list_layers(failing)
        if before:
            parts.append(f"{list_layers(before)} {'passes' if len(before) == 1 else 'pass'}")
            wrong = wrong.removeprefix("layers ").removeprefix("layer ")  # the noun is said once
        parts.append(f"{wrong} {'fails' if len(failing) == 1 else 'fail'}")
        if len(before) + len(failing) < len(judged):
            parts.append("the rest pass on their own inputs")
        return "; ".join(parts)


def merge_faults(stages: Sequence[Stage]) -> list[Fault]:
    """Merge the faults that several stages share, and say in which layers each occurs.

    Errors are quoted from the stage in which they are largest.
    """
    groups: dict[object, list[tuple[Stage, Fault]]] = {}
    for stage in stages:
        for fault in stage.faults:
            kind = fault.name if fault.name in _MERGED_BY_NAME else (fault.name, fault.message)
            groups.setdefault(kind, []).append((stage, fault))
    failing = [stage.layer for stage in stages if stage.status == "failed"]
    merged = []
    for group in groups.values():
        stage, fault = group[0]
        layers = list(dict.fromkeys(stage.layer for stage, _ in group))
        where = f"at {list_layers(layers)}" if layers != failing else ""
        if fault.name in _QUOTED_FROM_WORST_LAYER and len(layers) > 1:
            stage, fault = max(group, key=lambda pair: pair[0].ratio)
            others = list_layers([layer for layer in layers if layer != stage.layer])
            where = f"at {list_layers([stage.layer])}, the worst; also at {others}"
        elif where and any(other.message != fault.message for _, other in group):
            where = f"at {list_layers(layers[:1])}; likewise {list_layers(layers[1:] or layers)}"
        message = f"{fault.message.rstrip('.')} ({where})" if where else fault.message
        steps = tuple(dict.fromkeys(step for _, other in group for step in other.steps))
        steps = steps if all(other.steps for _, other in group) else ()
        merged.append(replace(fault, message=message, steps=steps))
    return merged


def list_layers(layers: Sequence[LayerId]) -> str:
    """Words such as "layers 0 to 13, 20 and the exit"."""
    numbers = [layer for layer in layers if isinstance(layer, int)]
    others = ["the exit"] if "exit" in layers else []
    return list_numbers("layer", numbers, *others)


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


def label(k: int) -> str:
    """Layer k by its number, and by its name in a checkpoint."""
    return f"layer {k} ({layer_name(k)})"
