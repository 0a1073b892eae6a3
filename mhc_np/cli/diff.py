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
from mhc_np.checkpoints.stored import Module, Parameter, fold_gain, open_model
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
    print(_compare_conventions(a.convention, b.convention))
    return int(count > 0 or a.convention != b.convention)


def _read(path: Path, part: str | None, assumed: Convention | None) -> Side:
    """Read one checkpoint. Its convention is `assumed` if its config gives none."""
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
        raise ValueError(f"{path}: {error}") from error  # say which checkpoint failed


def _parameters(side: Side, other: Side) -> dict[Key, Parameter]:
    """The parameters of `side`, in the form in which they can be compared with those of `other`.

    A norm's weight stays a parameter of its own if both sides have one. Otherwise it is folded in.
    """
    parameters: dict[Key, Parameter] = {}
    for module_name, module in side.modules.items():
        compared = module if "gain" in other.modules.get(module_name, ()) else fold_gain(module)
        parameters |= {(module_name, name): parameter for name, parameter in compared.items()}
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
            return ", and ".join(filter(None, [move, rounding])) + _describe_difference(
                values, b.values
            )
        if rounding is not None:
            return move
    if a.values.shape != b.values.shape:
        return f"has the shape {a.values.shape} in A, and {b.values.shape} in B"
    return f"has other values, for no known reason{_describe_difference(a.values, b.values)}"


def _candidates(
    key: Key, in_a: dict[Key, Parameter], convention: Convention | None
) -> Iterator[tuple[str, Array]]:
    """Yield (description, values) for what B's parameter may have come from, simplest first."""
    module_name, name = key
    yield "", in_a[key].values
    yield from rearrangements(name, in_a[key].values, _layout(key, in_a, convention))
    for (other_module, other_name), other in in_a.items():
        if other_name == name and other_module != module_name:
            yield f"swapped: B holds A's {name} of {other_module}", other.values


def _layout(key: Key, in_a: dict[Key, Parameter], convention: Convention | None) -> Layout | None:
    """The layout of the logits in this parameter's module, or None if it cannot be inferred."""
    module_name, name = key
    if name not in ("weight", "bias", "scale"):
        return None
    bias, scale = in_a[module_name, "bias"].values, in_a[module_name, "scale"].values
    if module_name == "head":
        return Layout.of_head(bias.size) if bias.size else None
    convention = convention or Convention(residual="identity" if scale.size == 2 else "sinkhorn")
    with contextlib.suppress(ValueError):
        return infer_layout("bias", bias.shape, convention)
    return None


@quiet
def _describe_difference(a: Array, b: Array) -> str:
    """Say how many values differ, and where the largest difference is."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    index = np.unravel_index(np.where(differs, np.abs(a - b), -1).argmax(), a.shape)
    return (
        f"; {differs.sum()} of {a.size} values differ, the most at {list(map(int, index))}: "
        f"{a[index]:.8g} became {b[index]:.8g}"
    )


def _compare_conventions(a: Convention | None, b: Convention | None) -> str:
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
