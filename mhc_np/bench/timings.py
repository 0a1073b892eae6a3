"""The result of `compare`: as a table, as JSON and as a picture."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mhc_np import __version__
from mhc_np.conventions import Convention, describe, plain_fields
from mhc_np.files import pictures
from mhc_np.kernels.runtime.threads import get_num_threads
from mhc_np.printing import printable
from mhc_np.verify import Fault

TIMINGS_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Row:
    """One port at one size. A port that is wrong there has `faults`, and None for the figures.

    Attributes
    ----------
    port, device : str
    tokens : int
    streams, width : int or None
        n and C, if the op has them.
    seconds : float or None
        The median time of a call.
    spread : float or None
        The distance between the quartiles of the rounds' times, as a share of `seconds`.
    share_of_copy : float or None
        The time in which the device copies the fewest bytes that the op must move, over `seconds`.
    same_bits : tuple of str
        The other ports whose results have the same bits, among the results that both return.
    not_checked : tuple of str
        The outputs that the port leaves out, and may not have spent time on.
    faults : tuple of Fault
    """

    port: str
    device: str
    tokens: int
    streams: int | None
    width: int | None
    seconds: float | None = None
    spread: float | None = None
    share_of_copy: float | None = None
    same_bits: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()


def _this_machine() -> dict[str, Any]:
    system = f"{platform.system()} {platform.machine()}"
    return {"platform": system, "threads": get_num_threads(), "mhc_np": __version__}


@dataclass(frozen=True, kw_only=True, repr=False)
class Timings:
    """What `compare` returns: a `Row` in `rows` for each size and port. It prints as a table."""

    op: str
    convention: Convention | None  # None for an op that takes none
    dtype: str
    backward: bool
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=_this_machine)

    def to_json(self) -> str:
        """All the fields, after ``"format": "mhc-np timings"`` and a ``"version"``."""
        header = {"format": "mhc-np timings", "version": TIMINGS_VERSION}
        fields = asdict(replace(self, convention=None))  # a user's residual is not copied
        fields["convention"] = self.convention and plain_fields(self.convention)
        for row in fields["rows"]:
            row["faults"] = [{key: f[key] for key in ("name", "message")} for f in row["faults"]]
        return json.dumps(header | fields, indent=2)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw time against tokens, with a copy's time beneath, as .png, .svg or .pdf."""
        pictures.check_can_draw(Path(path))
        shapes = list(dict.fromkeys(map(_shape, self.rows)))
        figure = pictures.new_figure(2.5 + 4.5 * len(shapes), 4)
        panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
        lines: dict[str, Any] = {}
        for axes, shape in zip(panels, shapes, strict=True):
            lines |= self._draw(axes, [row for row in self.rows if _shape(row) == shape])
            axes.set_title(shape, fontsize="medium")
        panels[0].set_ylabel("ms for a call")
        figure.suptitle(printable(self._title()), x=0.01, ha="left", parse_math=False)
        legend = figure.legend(
            lines.values(), [""] * len(lines), loc="outside right center", frameon=False
        )
        for text, label in zip(legend.get_texts(), lines, strict=True):
            text.set(text=label, parse_math=False)  # a name may hold $ or begin with _
        pictures.save(figure, Path(path))

    def __repr__(self) -> str:
        lines = [self._title()]
        for shape in dict.fromkeys(map(_shape, self.rows)):
            rows = [row for row in self.rows if _shape(row) == shape]
            lines += [shape] if shape else []
            header = ["tokens", "port", "ms", "spread", "of a copy", ""]
            lines += _aligned([header, *map(self._cells, rows)])
        messages = {(row.port, f.name): f.message for row in self.rows[::-1] for f in row.faults}
        lines += [f"{port}, {name}: {text}" for (port, name), text in reversed(messages.items())]
        return "\n".join(map(printable, lines + [f"note: {note}" for note in self.notes]))

    def _title(self) -> str:
        op = f"{self.op} with backward" if self.backward else self.op
        convention = [describe(self.convention)] if self.convention else []
        return ", ".join([op, *convention, self.dtype])

    def _label(self, row: Row) -> str:
        is_mixed = any(other.device != row.device for other in self.rows)
        return f"{row.port} ({row.device})" if is_mixed else row.port

    def _cells(self, row: Row) -> list[str]:
        first = [str(row.tokens), printable(self._label(row))]
        if row.seconds is None:
            return [*first, "", "", "", f"not timed: {', '.join(f.name for f in row.faults)}"]
        remarks = [f"same bits as {', '.join(row.same_bits)}"] if row.same_bits else []
        remarks += [f"leaves out {', '.join(row.not_checked)}"] if row.not_checked else []
        ms = 1e3 * row.seconds
        figures = f"{ms:#.3g}" if ms < 99.9 else f"{ms:.0f}", f"{row.spread:.0%}"
        return [*first, *figures, f"{row.share_of_copy:.1%}", "; ".join(remarks)]

    def _draw(self, axes: Any, rows: list[Row]) -> dict[str, Any]:
        """Draw one shape's rows. Returns the line for each label of the legend."""
        lines = {}
        copies: dict[str, dict[int, float]] = {}
        rows = sorted(rows, key=lambda row: row.tokens)
        for k, port in enumerate(dict.fromkeys(row.port for row in self.rows)):
            own = [row for row in rows if row.port == port]
            ms = [1e3 * (row.seconds or float("nan")) for row in own]
            errors = [time * (row.spread or 0) / 2 for time, row in zip(ms, own, strict=True)]
            is_wrong = any(row.faults for row in self.rows if row.port == port)
            label = printable(self._label(own[0])) + "\n(not drawn where wrong)" * is_wrong
            tokens = [row.tokens for row in own]
            lines[label] = axes.errorbar(tokens, ms, errors, fmt=f"o-C{k}", markersize=4)[0]
        for row in rows:
            if row.seconds and row.share_of_copy:
                copies.setdefault(row.device, {})[row.tokens] = (
                    1e3 * row.seconds * row.share_of_copy
                )
        for device, times in copies.items():
            (lines[f"a copy on {device}"],) = axes.plot(
                times.keys(), times.values(), ".:", color="0.5"
            )
        counts = sorted({row.tokens for row in rows})
        axes.set(xlim=(counts[0] / 1.4, counts[-1] * 1.4), xlabel="tokens", xscale="log")
        if copies:  # a logarithmic axis needs a value
            axes.set_yscale("log")
        axes.set_xticks(counts, map(str, counts))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(color="0.92")
        return lines


def _shape(row: Row) -> str:
    sizes = {"n =": row.streams, "width": row.width}
    return ", ".join(f"{name} {size}" for name, size in sizes.items() if size)


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            f"{c:{side}{w}}" for c, side, w in zip(row, "><>>><", widths, strict=True)
        ).rstrip()
        for row in table
    ]
