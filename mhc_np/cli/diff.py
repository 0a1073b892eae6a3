"""``mhc-np diff``: whether two checkpoints hold the same mHC, and if not, how they differ."""

import argparse
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints.config import SHIFTED_NORMS, Config
from mhc_np.checkpoints.differences import Difference, Key, Parameters, find_differences
from mhc_np.checkpoints.loading import to_checkpoint
from mhc_np.checkpoints.names import layer_name, pieces_of
from mhc_np.checkpoints.stored import (
    Module,
    Parameter,
    StoredCheckpoint,
    StoredModel,
    fold_gain,
    open_checkpoint,
)
from mhc_np.cli.options import add_convention_flags, with_settings
from mhc_np.conventions import CONVENTIONS, Convention, describe, differences, plain_fields
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout

_OTHER = "other"  # stands for the module of a tensor that is in no layer and no head


@dataclass
class Side:
    """One of the two checkpoints. It is read even if it cannot be loaded, to show the fault."""

    config: Config
    convention: Convention | None = None
    modules: dict[str, Module] = field(default_factory=dict)
    is_known: bool = True  # no key of its config can have a meaning that we miss
    load_error: str = ""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "diff",
        help="compare the mHC parameters and conventions of two checkpoints",
        description="Compare the mHC parameters, conventions and configs of two checkpoints, and "
        "name each cast, quantisation, transpose, swap, factor and offset. The exit status is 0 "
        "only if they are equal.",
    )
    parser.add_argument("a", type=Path, metavar="A", help="the original: a file or a folder")
    parser.add_argument("b", type=Path, metavar="B", help="its conversion")
    add_convention_flags(parser, "For a checkpoint whose config gives none")
    parser.add_argument("--part", help="compare only draft models: mtp, or mtp.K for one block")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.set and not args.convention:
        raise ValueError("--set: expected a --convention to change, got none")
    a, b = (_read(path, args) for path in (args.a, args.b))
    in_a, in_b = _parameters(a, b), _parameters(b, a)
    found = find_differences(in_a, in_b, lambda key: _layout(key, in_a, a.convention))
    config_lines = list(_compare_configs(a, b))
    errors = [
        f"{name} cannot be loaded: {side.load_error}"
        for name, side in (("A", a), ("B", b))
        if side.load_error
    ]
    differs = bool(found or config_lines) or a.convention != b.convention
    if errors and not differs:
        raise ValueError(errors[0])

    for line in (*_describe_by_cause(found, in_a, in_b), *config_lines, *errors):
        print(line)
    count = len(in_a | in_b)
    print(
        f"{len(found)} of {count} parameters differ."
        if found
        else f"The {count} parameters do not differ."
        if differs
        else f"All {count} parameters are equal."
    )
    print(_compare_conventions(a.convention, b.convention))
    return int(differs)


def _read(path: Path, args: argparse.Namespace) -> Side:
    try:
        with open_checkpoint(path) as checkpoint:
            return _read_parts(checkpoint, args)
    except (ValueError, TypeError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error  # say which checkpoint failed


def _read_parts(checkpoint: StoredCheckpoint, args: argparse.Namespace) -> Side:
    """Read the part that was asked for, or else every tensor that has to do with mHC."""
    config, unread = checkpoint.config, dict.fromkeys(checkpoint.related_names)
    parts = [args.part] if args.part else checkpoint.index.parts() or [None]
    models, side = [StoredModel(checkpoint, part) for part in parts], Side(config)
    if models[0].is_gated:
        side.convention = config.gated_convention()
    elif config.has_convention():
        side.convention = config.convention()
    else:
        side.is_known = bool(args.convention) and not config.values
        if args.convention:
            side.convention = with_settings(config.convention(args.convention), args.set)

    for model in models:
        prefix = f"{model.part}/" if model.part != args.part else ""
        side.modules |= {prefix + layer_name(k): layer for k, layer in enumerate(model.layers)}
        if head := model.head():
            side.modules[f"{prefix}head"] = head
        for module in (*model.layer_names, model.head_names() or {}):
            for name in pieces_of(module):
                unread.pop(name, None)
        if side.convention and not side.load_error:
            try:
                to_checkpoint(model, None if model.is_gated else side.convention)
            except (ValueError, TypeError) as error:
                side.load_error = str(error)
    if not args.part:
        side.modules[_OTHER] = {name: checkpoint.read_as_stored(name) for name in unread}
    return side


def _parameters(side: Side, other: Side) -> dict[Key, Parameter]:
    """The parameters of `side`, in the form in which they can be compared with those of `other`.

    A norm's weight stays a parameter of its own if both sides have one. Otherwise it is folded in.
    """
    parameters: dict[Key, Parameter] = {}
    for module_name, module in side.modules.items():
        compared = module if "gain" in other.modules.get(module_name, ()) else fold_gain(module)
        parameters |= {Key(module_name, name): parameter for name, parameter in compared.items()}
    return parameters


def _layout(key: Key, in_a: Parameters, convention: Convention | None) -> Layout | None:
    """The layout of the logits in this parameter's module, or None if it cannot be inferred."""
    if key.parameter not in ("weight", "bias", "scale"):
        return None
    bias, scale = (in_a[Key(key.module, name)].values for name in ("bias", "scale"))
    if key.module.endswith("head"):
        return Layout.of_head(bias.size) if bias.size else None
    convention = convention or CONVENTIONS["hy4" if scale.size == 2 else "plain"]
    with contextlib.suppress(ValueError):
        return infer_layout("bias", bias.shape, convention)
    return None


def _describe_by_cause(
    found: dict[Key, Difference], in_a: Parameters, in_b: Parameters
) -> Iterator[str]:
    """Yield a line for each cause, with all the parameters that share it."""
    groups = defaultdict(list)
    for key, difference in found.items():
        groups[difference.cause, difference.distance].append(key)
    modules = dict.fromkeys(key.module for key in {**in_a, **in_b})
    positions = {module: k for k, module in enumerate(modules)}
    for (cause, distance), keys in groups.items():
        if len(keys) == 1:
            names = dict.fromkeys(side[keys[0]].name for side in (in_a, in_b) if keys[0] in side)
            subject = f"{' '.join(keys[0])} ({' | '.join(names)})"
        else:
            subject = f"{len(keys)} parameters ({_list_parameters(keys, positions)})"
        source, *others = {found[key].source for key in keys}
        if others:
            source = f"the layer {abs(distance)} {'later' if distance > 0 else 'earlier'}"
        changes = {
            key: (expected, in_b[key].values)
            for key in keys
            if (expected := found[key].expected) is not None
        }
        yield f"{subject}: {cause.format(source)}{_describe_values(changes)}"


def _list_parameters(keys: list[Key], positions: dict[str, int]) -> str:
    """Name the parameters briefly, as in "weight, bias of 0.attn to 3.ffn; scale of head"."""
    modules_of, parameters_of = defaultdict(list), defaultdict(list)
    for module, parameter in keys:
        modules_of[parameter].append(module)
    for parameter, modules in modules_of.items():
        runs = itertools.groupby(enumerate(modules), lambda pair: positions[pair[1]] - pair[0])
        spans = [[module for _, module in run] for _, run in runs]
        listed = (f"{s[0]} to {s[-1]}" if len(s) > 2 else ", ".join(s) for s in spans)
        parameters_of[", ".join(listed)].append(parameter)
    return "; ".join(f"{', '.join(names)} of {where}" for where, names in parameters_of.items())


@quiet
def _describe_values(changes: dict[Key, tuple[Array, Array]]) -> str:
    """Say how many values differ, and where the largest difference is."""
    count, size, largest, where = 0, 0, -1.0, ""
    for key, (a, b) in changes.items():
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gaps = np.where(differs, np.abs(a.astype(np.float64) - b), -1)
        index = np.unravel_index(gaps.argmax(), a.shape)
        count, size = count + differs.sum(), size + a.size
        if not (gaps[index] <= largest or np.isnan(largest)):
            tensor = f"{' '.join(key)} " if len(changes) > 1 else ""
            largest = gaps[index]
            where = f"{tensor}{list(map(int, index))}: {a[index]:.8g} became {b[index]:.8g}"
    return f"; {count} of {size} values differ, the most at {where}" if changes else ""


def _compare_configs(a: Side, b: Side) -> Iterator[str]:
    """Yield a line for each difference of the configs that the conventions do not show."""
    ours, theirs, shown = _settings(a), _settings(b), []
    if a.convention and b.convention:
        fields = plain_fields(b.convention)
        shown = [(v, fields[k]) for k, v in differences(a.convention, b.convention).items()]
    elif a.config.type_names and b.config.type_names and not (a.convention or b.convention):
        ours["the model's type"], theirs["the model's type"] = (
            " / ".join(side.config.type_names) for side in (a, b)
        )
    for key in ours | theirs:
        # Where a side is known, its convention holds all that its config leaves unsaid.
        is_comparable = (key in ours and key in theirs) or not (a.is_known or b.is_known)
        pair = ours.get(key), theirs.get(key)
        if is_comparable and pair[0] != pair[1] and pair not in shown:
            stated = ("not stated" if value is None else value for value in pair)
            yield "The configs differ: {} is {} in A and {} in B.".format(key, *stated)


def _settings(side: Side) -> dict[str, Any]:
    config = side.config
    settings = config.mhc_settings() | {SHIFTED_NORMS: bool(config.flag(SHIFTED_NORMS))}
    if side.convention and side.convention.residual == "sinkhorn":
        settings.setdefault("iterations", side.convention.iterations)
    if config.values:
        changed_at = ", ".join(map(layer_name, sorted(config.changed_at())))
        settings["where the streams change"] = f"before {changed_at}" if changed_at else None
    return settings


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
