"""The picture of ``mhc-np inspect --plot``."""

import math
from pathlib import Path
from typing import Any

from mhc_np.cli import pictures


def draw(report: dict[str, Any], path: Path) -> None:
    layers = report["layers"]
    columns = min(len(layers), 8 if len(layers) <= 32 else 16)
    rows = math.ceil(len(layers) / columns)
    maps_height = 0.4 + rows * min(10 / columns + 0.1, 2.2)
    figure = pictures.new_figure(11, 3.4 + maps_height)
    top, bottom = figure.subfigures(2, 1, height_ratios=[3.4, maps_height])

    top.suptitle("Amax gain against depth, on synthetic streams")
    titles = {"": "Each layer", "composite_": "Product from the first layer"}
    for axes, (prefix, title) in zip(top.subplots(1, 2), titles.items(), strict=True):
        peak = 0.0
        for direction, style in (("forward", "-"), ("backward", "--")):
            values = [layer[f"{prefix}{direction}_gain"] for layer in layers]
            axes.plot(values, style, marker=".", label=direction)
            peak = max([peak, *filter(math.isfinite, values)])
        axes.set(title=title, xlabel="layer, in running order", ylabel="gain")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.ticklabel_format(useOffset=False)
        if peak > 10:
            axes.set_yscale("log")
        axes.legend()

    bottom.suptitle("h_res, averaged over tokens")
    grid = bottom.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, layer in zip(grid.flat, layers, strict=False):
        image = axes.imshow(layer["mean_h_res"], vmin=0, vmax=1)
        axes.set_title(layer["name"], fontsize=8, pad=2)
    bottom.colorbar(image, ax=grid, shrink=0.8, pad=0.01, aspect=12 * maps_height / 3 + 8)
    pictures.save(figure, path)
