"""The picture of ``mhc-np verify --plot``."""

import math
from pathlib import Path

from mhc_np.files import pictures
from mhc_np.verify.report import ModelReport

_LOWEST = 1e-2  # an exact result is drawn here


def draw(report: ModelReport, path: Path) -> None:
    numbers = [stage.layer for stage in report.stages if isinstance(stage.layer, int)]
    exit_depth = max(numbers, default=0) + 1 + len(numbers) // 30
    finite = [stage.ratio for stage in report.stages if math.isfinite(stage.ratio)]
    highest = 10 * max([1, *finite])

    figure = pictures.new_figure(10, 4)
    axes = figure.subplots()
    points: dict[tuple[str, str, str], list[tuple[int, float]]] = {}
    for stage in report.stages:
        if stage.status == "not checked":
            continue
        style = (
            ("passes", "tab:blue", "o") if stage.status == "passed" else ("fails", "tab:red", "X")
        )
        if not math.isfinite(stage.ratio):
            style = "NaN, infinite or absent", "tab:red", "^"
        depth = stage.layer if isinstance(stage.layer, int) else exit_depth
        points.setdefault(style, []).append((depth, min(max(stage.ratio, _LOWEST), highest)))
    for (label, colour, marker), group in points.items():
        axes.scatter(*zip(*group, strict=True), label=label, color=colour, marker=marker, zorder=3)
    axes.axhline(1, color="grey", linestyle="--", label="tolerance")

    ticks = numbers[:: -(-len(numbers) // 16) or 1]
    labels = [str(tick) for tick in ticks]
    if any(stage.layer == "exit" for stage in report.stages):
        ticks.append(exit_depth)
        labels.append("exit")
    axes.set_xticks(ticks, labels)
    axes.set(yscale="log", ylim=(_LOWEST / 2, 2 * highest), title=report.title)
    axes.set(xlabel="layer, in running order", ylabel="largest error / its tolerance")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    pictures.save(figure, path)
