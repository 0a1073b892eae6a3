"""``mhc-np diff``: whether two checkpoints hold the same mHC, and if not, how they differ."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints.conversions import rearrangements, rounding_between
from mhc_np.checkpoints.names import layer_name
from mhc_np.checkpoints.stored import Module, Parameter, open_model, without_gain
from mhc_np.cli.options import add_convention_flags, with_settings
from mhc_np.conventions import CONVENTIONS, Convention, describe, differences, plain_fields
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout

Key = tuple[str, str]  # a layer's name or "head", and the name of one of its parameters


class Side(NamedTuple):
    """One of the two checkpoints. Its shapes are not checked, since they may be the fault."""

    modules: dict[str, Module]
    convention: Convention | None


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "diff",
        help="compare the mHC parameters and conventions of two checkpoints",
        description="Compare the mHC parameters and conventions of two checkpoints, and name each "
        "cast, quantisation, transpose and swap. The exit status is 0 only if they are equal.",
    )
    parser.add_argument("a", type=Path, metavar="A", help="the original: a file or a folder")
    parser.add_argument("b", type=Path, metavar="B", help="its conversion")
    add_convention_flags(parser, "For a checkpoint whose config gives none")
    parser.add_argument("--part", help="compare draft models: mtp, or mtp.K for one block")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.set and not args.convention:
        raise ValueError("--set: expected a --convention to change, got none")
    assumed = with_settings(CONVENTIONS[args.convention], args.set) if args.convention else None
    a, b = (_read(path, args.part, assumed) for path in (args.a, args.b))
    in_a, in_b = _parameters(a, b), _parameters(b, a)
    keys = list(in_a | in_b)
    changes = {key: _change(key, in_a, in_b, a.convention) for key in keys}
    for key, change in changes.items():
        if change:
            names = dict.fromkeys(side[key].name for side in (in_a, in_b) if key in side)
            print(f"{' '.join(key)} ({' | '.join(names)}): {change}")

    count = sum(map(bool, changes.values()))
    print(
        f"{count} of {len(keys)} parameters differ."
        if count
        else f"All {len(keys)} parameters are equal."
    )
    print(_about_conventions(a.convention, b.convention))
    return int(count > 0 or a.convention != b.convention)


def _read(path: Path, part: str | None, assumed: Convention | None) -> Side:
    try:
        with open_model(path, part=part) as model:
            modules = {layer_name(k): layer for k, layer in enumerate(model.layers)}
            if head := model.head():
                modules["head"] = head
            config = model.config
            if model.is_gated:
                return Side(modules, config.gated_convention())
            return Side(modules, config.convention() if config.has_convention() else assumed)
    except (ValueError, TypeError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error  # which of the two it is


def _parameters(side: Side, other: Side) -> dict[Key, Parameter]:
    """A norm's weight is compared on its own if both sides have one, and is else folded in."""
    parameters: dict[Key, Parameter] = {}
    for place, module in side.modules.items():
        compared = module if "gain" in other.modules.get(place, ()) else without_gain(module)
        parameters |= {(place, name): parameter for name, parameter in compared.items()}
    return parameters


def _change(
    key: Key, in_a: dict[Key, Parameter], in_b: dict[Key, Parameter], convention: Convention | None
) -> str:
    """Say how B's parameter came from A's, or return "" if they are equal."""
    if key not in in_a or key not in in_b:
        return f"only in {'A' if key in in_a else 'B'}"
    a, b = in_a[key], in_b[key]
    for move, values in _candidates(key, in_a, convention):
        rounding = rounding_between(a._replace(values=values), b)
        if rounding:
            return ", and ".join(filter(None, [move, rounding])) + _distance(values, b.values)
        if rounding is not None:
            return move
    if a.values.shape != b.values.shape:
        return f"has the shape {a.values.shape} in A, and {b.values.shape} in B"
    return f"has other values, for no known reason{_distance(a.values, b.values)}"


def _candidates(
    key: Key, in_a: dict[Key, Parameter], convention: Convention | None
) -> Iterator[tuple[str, Array]]:
    """What B's parameter may have been made from, the simplest first."""
    place, name = key
    yield "", in_a[key].values
    yield from rearrangements(name, in_a[key].values, _layout(key, in_a, convention))
    for (other_place, other_name), other in in_a.items():
        if other_name == name and other_place != place:
            yield f"swapped: B holds A's {name} of {other_place}", other.values


def _layout(key: Key, in_a: dict[Key, Parameter], convention: Convention | None) -> Layout | None:
    place, name = key
    if name not in ("weight", "bias", "scale"):
        return None
    bias, scale = in_a[place, "bias"].values, in_a[place, "scale"].values
    if place == "head":
        return Layout.of_head(bias.size) if bias.size else None
    rules = convention or Convention(residual="identity" if scale.size == 2 else "sinkhorn")
    with contextlib.suppress(ValueError):
        return infer_layout("bias", bias.shape, rules)
    return None


@quiet
def _distance(a: Array, b: Array) -> str:
    a, b = a.astype(np.float64), b.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    index = np.unravel_index(np.where(differs, np.abs(a - b), -1).argmax(), a.shape)
    return (
        f"; {differs.sum()} of {a.size} values differ, the most at {list(map(int, index))}: "
        f"{a[index]:.8g} became {b[index]:.8g}"
    )


def _about_conventions(a: Convention | None, b: Convention | None) -> str:
    if a is None and b is None:
        return "Neither has a config that gives its convention, so those are not compared."
    if a is None or b is None:
        side = "A" if a is None else "B"
        return f"{side} has no config that gives its convention. State it with --convention."
    if a == b:
        return f"Both conventions are {describe(a)}."
    theirs = plain_fields(b)
    fields = (f"{k} is {v} in A and {theirs[k]} in B" for k, v in differences(a, b).items())
    return f"The conventions differ: {'; '.join(fields)}."
