"""``mhc-np inspect``: the diagnostics of every layer of a checkpoint."""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np import diagnostics
from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints import Checkpoint
from mhc_np.checkpoints.loading import to_checkpoint
from mhc_np.checkpoints.names import layer_name
from mhc_np.checkpoints.stored import WIDE_TYPES, Module, open_model
from mhc_np.checks import check_integer, check_number
from mhc_np.cli import inspect_plot, inspect_table, pictures
from mhc_np.cli.options import add_convention_flags, with_settings
from mhc_np.conventions import CONVENTIONS, plain_fields
from mhc_np.files.documents import strict_json
from mhc_np.ops.inputs import infer_layout
from mhc_np.progress import Progress

FORMAT_VERSION = 1
_COPY_DISTANCE = 1e-3  # streams closer than this count as copies
SYNTHETIC = (
    "The streams are synthetic: Gaussian inputs, and Gaussian noise for each sublayer's output. "
    "Real text will give other figures."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="print the stability diagnostics of a checkpoint",
        description=f"Print the stability diagnostics of each mHC layer. {SYNTHETIC}",
    )
    parser.add_argument(
        "checkpoint", type=Path, help="an .npz, .safetensors or .gguf file, or a folder"
    )
    add_convention_flags(parser, "Default: from config.json")
    parser.add_argument("--part", help="a draft model: mtp, or mtp.K for one of its blocks")
    parser.add_argument("--tokens", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--tolerance", type=float, default=1e-3, help="of the iterations needed (%(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print the data as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the measures and each h_res"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    tokens = check_integer("--tokens", args.tokens, minimum=1)
    seed = check_integer("--seed", args.seed, minimum=0)
    tolerance = check_number("--tolerance", args.tolerance)
    if args.plot:
        pictures.check_can_draw(args.plot)
    model, narrow = _load(args)
    report = _measure(model, tokens, seed, tolerance) | {"stored_narrow": narrow}
    print(
        json.dumps(strict_json(report))
        if args.json
        else inspect_table.text(report, model.convention) + _narrow_note(narrow)
    )
    if args.plot:
        inspect_plot.draw(report, args.plot)
    return 0


def _load(args: argparse.Namespace) -> tuple[Checkpoint, dict[str, Counter[str]]]:
    """Load the checkpoint, and count its parameters that are stored narrower than float32."""
    with open_model(args.checkpoint, part=args.part) as stored:
        if stored.is_gated:
            raise ValueError("Qwen4's gated residual is not mHC, and has no mixing to inspect")
        named = CONVENTIONS[args.convention] if args.convention else stored.config.convention()
        model = to_checkpoint(stored, with_settings(named, args.set))
        head = stored.head() if model.head else None
        return model, _count_narrow([*stored.layers, head or {}])


def _count_narrow(modules: list[Module]) -> dict[str, Counter[str]]:
    """For each type narrower than float32, how many parameters of each name are stored in it."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for module in modules:
        for name, parameter in module.items():
            if parameter.type_name not in WIDE_TYPES:
                counts[parameter.type_name][name] += 1
    return counts


def _narrow_note(narrow: dict[str, Counter[str]]) -> str:
    return "".join(
        f"\nStored as {type_name}, which is narrower than float32: "
        f"{', '.join(f'{name} ({count}×)' for name, count in counts.items())}."
        for type_name, counts in narrow.items()
    )


@quiet
def _measure(model: Checkpoint, tokens: int, seed: int, tolerance: float) -> dict[str, Any]:
    """Run the layers on synthetic streams, and return the report as ``--json`` prints it."""
    layers, _, convention = model
    rng = np.random.default_rng(seed)
    n = infer_layout("bias", layers[0].bias.shape, convention).n
    width = np.asarray(layers[0].weight).shape[1] // n
    progress = Progress("layers", len(layers))

    def noise(u: Array) -> Array:
        progress.advance()
        return rng.standard_normal(u.shape)

    h = rng.standard_normal((tokens, width))
    with progress:
        traces = diagnostics.trace(h, layers, [noise] * len(layers), convention=convention)
    h_res = [trace.mappings.res for trace in traces]
    gains = diagnostics.gains(h_res, convention=convention)
    norms = diagnostics.spectral_norms(h_res, convention=convention)
    second = diagnostics.second_singular_values(h_res, convention=convention)
    needed = np.zeros(len(layers))  # no other constraint has iterations to count
    if convention.residual == "sinkhorn":
        logits = [trace.res_logits for trace in traces]
        needed = diagnostics.iterations_needed(
            logits, tolerance, limit=inspect_table.ITERATION_LIMIT, convention=convention
        )
    rows = []
    for k, (_, mappings, distances) in enumerate(traces):
        pre, post = diagnostics.saturated_gates(mappings, convention=convention)
        rows.append(
            {
                "name": layer_name(k),
                "row_error": diagnostics.row_error(mappings.res).max(),
                "column_error": diagnostics.column_error(mappings.res).max(),
                "iterations_needed": needed[k].max(),
                **{f"{name}_gain": series[k] for name, series in gains._asdict().items()},
                "composite_spectral_norm": norms[k],
                "composite_second_singular_value": second[k],
                "saturated_pre": pre.mean(),
                "saturated_post": post.mean(),
                "closest_streams": distances[~np.eye(n, dtype=bool)].min(initial=np.inf),
                "mean_h_pre": mappings.pre.mean(0).tolist(),
                "mean_h_post": mappings.post.mean(0).tolist(),
                "mean_h_res": mappings.res.mean(0).tolist(),
            }
        )
    farthest = np.max([trace.distances for trace in traces], axis=0)
    return {
        "format": "mhc-np inspection",
        "version": FORMAT_VERSION,
        "note": SYNTHETIC,
        "convention": plain_fields(convention),
        "streams": n,
        "width": width,
        "tokens": tokens,
        "seed": seed,
        "tolerance": tolerance,
        "never_diverge": np.argwhere(np.triu(farthest < _COPY_DISTANCE, 1)).tolist(),
        "layers": rows,
    }
