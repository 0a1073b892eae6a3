"""``mhc-np inspect``: the diagnostics of every layer of a checkpoint."""

import argparse
import contextlib
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np import compute_logits, constrain, diagnostics, layer_post
from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints import Checkpoint
from mhc_np.checkpoints.loading import to_checkpoint
from mhc_np.checkpoints.names import layer_name
from mhc_np.checkpoints.stored import WIDE_TYPES, Module, open_model
from mhc_np.checks import check_integer, check_number
from mhc_np.cli import inspect_plot, inspect_table
from mhc_np.cli.options import add_convention_flags, with_settings
from mhc_np.conventions import Convention, plain_fields
from mhc_np.files import pictures
from mhc_np.files.documents import strict_json
from mhc_np.ops.inputs import infer_layout
from mhc_np.progress import Progress
from mhc_np.verify.trace import Tokens, Trace

Traces = dict[int, diagnostics.LayerTrace]  # by the index of the layer

FORMAT_VERSION = 1
_NOISE_TOKENS = 32
_COPY_DISTANCE = 1e-3  # streams closer than this count as copies
SYNTHETIC = (
    "The streams are synthetic: Gaussian inputs, and Gaussian noise for each sublayer's output. "
    "Real text will give other figures: see --trace."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="print the stability diagnostics of a checkpoint",
        description="Print the stability diagnostics of each mHC layer, on noise or on a trace.",
    )
    parser.add_argument(
        "checkpoint", type=Path, help="an .npz, .safetensors or .gguf file, or a folder"
    )
    add_convention_flags(parser, "Default: from config.json")
    parser.add_argument("--part", help="a draft model: mtp, or mtp.K for one of its blocks")
    parser.add_argument("--trace", type=Path, help="use this trace's streams in place of noise")
    parser.add_argument("--tokens", type=int, help=f"default: {_NOISE_TOKENS}, or all of a trace's")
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
    tokens = None if args.tokens is None else check_integer("--tokens", args.tokens, minimum=1)
    seed = check_integer("--seed", args.seed, minimum=0)
    tolerance = check_number("--tolerance", args.tolerance)
    if args.plot:
        pictures.check_can_draw(args.plot)
    with contextlib.ExitStack() as resources:
        trace = Trace(args.trace, resources) if args.trace else None
        model, narrow = _load(args, trace.request.convention if trace else None)
        n = infer_layout("bias", model.layers[0].bias.shape, model.convention).n
        width = model.layers[0].weight.shape[1] // n
        if trace:
            traces = _run_on_trace(model, n, width, trace, tokens)
        else:
            traces = _run_on_noise(model, width, tokens or _NOISE_TOKENS, seed)
    report = {
        "format": "mhc-np inspection",
        "version": FORMAT_VERSION,
        "note": f"The streams are those of the trace {args.trace}." if trace else SYNTHETIC,
        "trace": str(args.trace) if trace else None,
        "convention": plain_fields(model.convention),
        "streams": n,
        "width": width,
        "seed": seed,
        "tolerance": tolerance,
        **_measure(traces, model.convention, tolerance),
        "stored_narrow": narrow,
    }
    print(
        json.dumps(strict_json(report))
        if args.json
        else inspect_table.text(report, model.convention) + _narrow_note(narrow)
    )
    if args.plot:
        inspect_plot.draw(report, args.plot)
    return 0


def _load(
    args: argparse.Namespace, of_trace: Convention | None
) -> tuple[Checkpoint, dict[str, Counter[str]]]:
    """Load the checkpoint, and count its parameters that are stored narrower than float32."""
    with open_model(args.checkpoint, part=args.part) as stored:
        if stored.is_gated:
            raise ValueError("Qwen4's gated residual is not mHC, and has no mixing to inspect")
        named = stored.config.convention(args.convention or of_trace)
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


def _run_on_noise(model: Checkpoint, width: int, tokens: int, seed: int) -> Traces:
    layers, _, convention = model
    rng, progress = np.random.default_rng(seed), Progress("layers", len(layers))

    def noise(u: Array) -> Array:
        progress.advance()
        return rng.standard_normal(u.shape)

    h = rng.standard_normal((tokens, width))
    with progress:
        traces = diagnostics.trace(h, layers, [noise] * len(layers), convention=convention)
    return dict(enumerate(traces))


def _run_on_trace(model: Checkpoint, n: int, width: int, trace: Trace, most: int | None) -> Traces:
    """Run each layer that the trace has on its own x and y there, for the first `most` tokens."""
    if trace.layers[-1] >= len(model.layers):
        raise ValueError(
            f"--trace: has layer {trace.layers[-1]}, and the checkpoint {len(model.layers)} layers"
        )
    tokens, traces = Tokens(trace, trace.request.dtype or "float32", n, width), {}
    at = np.arange(tokens.count)[:most]
    if not at.size:
        raise ValueError("--trace: has no tokens")
    options: dict[str, Any] = {"convention": model.convention, "backend": "numpy"}
    with Progress("layers", len(trace.layers)) as progress:
        for k in trace.layers:
            stored = trace[f"layers.{k}.x"]
            is_flat = len(stored.shape) < 2 or stored.shape[-1] == n * width
            if not is_flat and stored.shape[-2:] != (n, width):
                raise ValueError(
                    f"{stored.origin}: expected {n} streams of width {width}, as the checkpoint "
                    f"has, got the shape {stored.shape}"
                )
            x, y = (tokens.rows(f"layers.{k}.{name}", at) for name in "xy")
            logits = compute_logits(x, model.layers[k], **options)
            h, res_logits = constrain(logits, **options), logits[:, 2 * n :]
            if res_logits.shape[1] == n * n:
                res_logits = res_logits.reshape(-1, n, n)
            distances = diagnostics.stream_distances(layer_post(x, y, h.post, h.res, **options))
            traces[k] = diagnostics.LayerTrace(res_logits, h, distances)
            progress.advance()
    return traces


@quiet
def _measure(by_layer: Traces, convention: Convention, tolerance: float) -> dict[str, Any]:
    """The figures of the report, as ``--json`` prints them."""
    traces, first = list(by_layer.values()), min(by_layer)
    tokens, n = traces[0].mappings.pre.shape
    h_res = [trace.mappings.res for trace in traces]
    gains = diagnostics.gains(h_res, convention=convention)
    norms = diagnostics.spectral_norms(h_res, convention=convention)
    second = diagnostics.second_singular_values(h_res, convention=convention)
    needed = np.zeros(len(traces))  # no other constraint has iterations to count
    if convention.residual == "sinkhorn":
        logits = [trace.res_logits for trace in traces]
        needed = diagnostics.iterations_needed(
            logits, tolerance, limit=inspect_table.ITERATION_LIMIT, convention=convention
        )
    rows = []
    for k, (index, (_, mappings, distances)) in enumerate(by_layer.items()):
        pre, post = diagnostics.saturated_gates(mappings, convention=convention)
        rows.append(
            {
                "name": layer_name(index),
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
        if index != first + k:  # a product across a layer that the trace lacks is unknown
            rows[-1] |= {key: np.nan for key in rows[-1] if key.startswith("composite")}
    farthest = np.max([trace.distances for trace in traces], axis=0)
    return {
        "tokens": tokens,
        "never_diverge": np.argwhere(np.triu(farthest < _COPY_DISTANCE, 1)).tolist(),
        "layers": rows,
    }
