"""The picture of ``mhc-np inspect --plot``."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.files import pictures

Layers = list[dict[str, Any]]
_WIDTH = 13  # inches
_MOST_NAMES = 12  # layers that are named along an axis; more would crowd it
_LARGEST_LINEAR_GAIN = 10  # a larger one gets a log axis, on which gains near 1 can still be read
_NARROWEST_AXIS = 0.98, 1.02  # a tighter axis of gains would make rounding look like trouble
_GAINS = {"forward": "forward_gain", "backward": "backward_gain"}
_COMPOSITE_GAINS = {
    "forward": "composite_forward_gain",
    "backward": "composite_backward_gain",
    "spectral norm": "composite_spectral_norm",
}


def draw(report: dict[str, Any], path: Path) -> None:
    """Save a picture of the report: the gains against depth, the gates, and each layer's h_res."""
    layers = report["layers"]
    columns = min(len(layers), 12 if len(layers) <= 36 else 15)
    rows = math.ceil(len(layers) / columns)
    heights = 3.8, 2.6, 1.0 + rows * min(11 / columns + 0.1, 2.0)
    figure = pictures.new_figure(_WIDTH, sum(heights))
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=heights)
    _draw_depth(top, layers, "a trace's" if report["trace"] else "synthetic")
    _draw_gates(middle, layers, report["convention"]["post_scale"])
    _draw_matrices(bottom, layers, rows, columns, report["convention"]["transpose"])
    pictures.save(figure, path)


def _draw_depth(figure: Any, layers: Layers, streams: str) -> None:
    """Plot each layer's gains, those of the product so far, and its second singular value."""
    figure.suptitle(f"The mixing against depth, on {streams} streams")
    each, product, second = figure.subplots(1, 3)
    for axes, title, lines in [
        (each, "Gain of each layer", _GAINS),
        (product, "Gain from the first layer", _COMPOSITE_GAINS),
    ]:
        peak = 0.0
        for (label, key), style in zip(lines.items(), ("C0-", "C1--", "C3:"), strict=False):
            values = [layer[key] for layer in layers]
            axes.plot(values, style, marker=".", label=label)
            peak = max([peak, *filter(math.isfinite, values)])
        axes.ticklabel_format(axis="y", useOffset=False)
        if peak > _LARGEST_LINEAR_GAIN:
            axes.set_yscale("log")
        else:
            low, high = axes.get_ylim()
            axes.set_ylim(min(low, _NARROWEST_AXIS[0]), max(high, _NARROWEST_AXIS[1]))
        axes.set_title(title, pad=24)
        axes.legend(
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=3,
            frameon=False,
            borderpad=0,
            columnspacing=1,
            fontsize=9,
        )

    values = [layer["composite_second_singular_value"] for layer in layers]
    second.plot(values, "C2", marker=".")
    second.set_title("What is left of the streams' differences\n(second singular value)")
    if any(0 < value < math.inf for value in values):
        second.set_yscale("log")
    for axes in (each, product, second):
        _name_layers(axes, layers)


def _draw_gates(figure: Any, layers: Layers, post_scale: float) -> None:
    gates = (
        ("pre", "how much of each stream is read", 1),
        ("post", "how much is written", post_scale),
    )
    for axes, (gate, meaning, largest) in zip(figure.subplots(1, 2), gates, strict=True):
        values = np.transpose([layer[f"mean_h_{gate}"] for layer in layers])
        image = axes.imshow(values, vmin=0, vmax=largest, aspect="auto", interpolation="nearest")
        axes.set(title=f"h_{gate}: {meaning}", ylabel="stream")
        axes.yaxis.get_major_locator().set_params(integer=True)
        _name_layers(axes, layers)
        figure.colorbar(image, pad=0.01)


def _draw_matrices(figure: Any, layers: Layers, rows: int, columns: int, transpose: bool) -> None:
    figure.suptitle(f"h_res as it is applied{' (transposed)' * transpose}, averaged over tokens")
    figure.supxlabel("from stream (the source)", fontsize="medium")
    figure.supylabel("to stream", fontsize="medium")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat[len(layers) :]:
        axes.set_axis_off()
    entries = np.array([layer["mean_h_res"] for layer in layers])
    entries = entries[np.isfinite(entries)]  # with no constraint, they can lie outside [0, 1]
    low, high = entries.min(initial=0), entries.max(initial=1)
    for k, (axes, layer) in enumerate(zip(grid.flat, layers, strict=False)):
        matrix = np.array(layer["mean_h_res"])
        image = axes.imshow(matrix.T if transpose else matrix, vmin=low, vmax=high)
        streams = range(0, len(matrix), math.ceil(len(matrix) / 4))
        is_lowest, is_leftmost = k + columns >= len(layers), k % columns == 0
        axes.set(xticks=streams if is_lowest else [], yticks=streams if is_leftmost else [])
        axes.tick_params(labelsize=7, length=0)
        axes.set_title(layer["name"], fontsize=8, pad=2)
    figure.colorbar(image, ax=grid, shrink=0.8, pad=0.01, aspect=4 * rows + 8)


def _name_layers(axes: Any, layers: Layers) -> None:
    named = range(0, len(layers), math.ceil(len(layers) / _MOST_NAMES))
    axes.set_xticks(named, [layers[k]["name"] for k in named], rotation=90, fontsize=8)
    axes.set_xlabel("layer")
