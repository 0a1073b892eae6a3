"""The text of ``mhc-np inspect``."""

import math
import textwrap
from typing import Any

from mhc_np.conventions import Convention, describe

ITERATION_LIMIT = 1000  # the count of iterations needed stops here, and is shown as above it
_COLLAPSED = 0.01  # with less than this share of their difference left, streams count as merged

# For each key of a layer's report: the two lines of its heading, and its format.
_MIXING = {
    "row_error": ("row", "error", ".1e"),
    "column_error": ("column", "error", ".1e"),
    "iterations_needed": ("iter.", "needed", ".0f"),
    "forward_gain": ("gain", "forward", ".3f"),
    "backward_gain": ("gain", "backward", ".3f"),
    "composite_forward_gain": ("product", "forward", ".4g"),
    "composite_backward_gain": ("product", "backward", ".4g"),
    "composite_spectral_norm": ("product", "norm", ".4g"),
    "composite_second_singular_value": ("product", "2nd s.v.", ".3g"),
}
_GATES = {
    "mean_h_pre": ("h_pre", "of each stream", "5.2f"),
    "mean_h_post": ("h_post", "of each stream", "5.2f"),
    "saturated_pre": ("saturated", "h_pre", ".0%"),
    "saturated_post": ("saturated", "h_post", ".0%"),
    "closest_streams": ("closest", "streams", ".1e"),
}


def text(report: dict[str, Any], convention: Convention) -> str:
    """The report as two tables, of the mixing and of the gates, each with its explanation."""
    layers = report["layers"]
    pairs = ", ".join(f"{i} and {j}" for i, j in report["never_diverge"])
    return "\n\n".join(
        [
            f"{len(layers)} layers, {report['streams']} streams of width {report['width']}, "
            f"{describe(convention)}.\n{_paragraph(report['note'])}",
            _paragraph(
                "The mixing matrix h_res. How far its sums are from 1, and the iterations that "
                f"would bring them within {report['tolerance']:g}, are the worst of "
                f"{report['tokens']} tokens. The rest are means. A gain above 1 amplifies. The "
                "product runs from the first row. Its spectral norm is the most that it can "
                "amplify, which the gains miss if entries are negative. Its second singular value "
                "is how much survives of a difference between the streams."
            ),
            _table(layers, _MIXING),
            _paragraph(
                "The gates, as means over the tokens. A saturated gate is within 1% of its limit, "
                "and hardly learns. The distance of the closest streams is 0 for copies, and about "
                "1.4 for unrelated ones."
            ),
            _table(layers, _GATES),
            f"Streams that never diverge: {pairs or 'none'}.{_collapse_note(layers)}",
        ]
    )


def _collapse_note(layers: list[dict[str, Any]]) -> str:
    """A sentence that names the first layer after which the streams have merged, or ""."""
    for layer in layers:
        if layer["composite_second_singular_value"] < _COLLAPSED:
            return "\n" + _paragraph(
                f"After layer {layer['name']}, less than {_COLLAPSED:.0%} of any difference "
                "between the first streams is left: only later sublayers' outputs tell them apart."
            )
    return ""


def _table(layers: list[dict[str, Any]], columns: dict[str, tuple[str, str, str]]) -> str:
    rows = [
        ["", *(top for top, _, _ in columns.values())],
        ["layer", *(bottom for _, bottom, _ in columns.values())],
        *(
            [
                layer["name"],
                *(_cell(key, layer[key], form) for key, (_, _, form) in columns.items()),
            ]
            for layer in layers
        ),
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(map(str.rjust, cells, (width + 2 for width in widths)))
        for name, *cells in rows
    )


def _cell(key: str, value: Any, form: str) -> str:
    if isinstance(value, list):
        return "".join(format(entry, form) for entry in value)
    if math.isinf(value) and key in ("iterations_needed", "closest_streams"):
        return f">{ITERATION_LIMIT}" if key == "iterations_needed" else "-"
    return format(value, form)


def _paragraph(words: str) -> str:
    return textwrap.fill(words, 96)
