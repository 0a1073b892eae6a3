"""``mhc-np verify`` and ``mhc-np vectors``: verification through files."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from mhc_np.cli import verify_plot
from mhc_np.cli.options import add_convention_flags, split_pair, with_settings
from mhc_np.conventions import CONVENTIONS
from mhc_np.files import pictures
from mhc_np.verify.bounds.formats import FORMATS, ROUNDINGS, TYPES
from mhc_np.verify.check_files import verify_files
from mhc_np.verify.check_trace import check_model
from mhc_np.verify.manifest import Request, find_manifest, flag_of
from mhc_np.verify.report import REPORT_VERSION
from mhc_np.verify.spec.cases import ANY_STREAMS, LEVELS, Selection
from mhc_np.verify.spec.operations import OPERATIONS
from mhc_np.verify.spec.variant import CONTRACTS
from mhc_np.verify.trace import open_checkpoint_info
from mhc_np.verify.vectors import FILE_FORMATS, plan_vectors, write_vectors

_LAYER_OPS = ["sinkhorn", "split_sinkhorn", "layer_pre", "aggregate", "layer_post", "layer", "head"]
_OP_OPTIONS = {
    "iterations": int,
    "temperature": float,
    "epsilon": float,
    "method": str,
    "output_norm_eps": float,
    "eps": float,
    "rank": int,
    "score_scale": float,
}
_OP_SWITCHES = "norm_weight", "y_bias", "grad_h_pre", "grad_next_pre", "mix_normed", "broadcast"


def add_parser(commands: Any) -> None:
    verify = commands.add_parser(
        "verify",
        help="check a port's saved outputs",
        description="Check a dump of a port's tensors, the trace of a whole model, or a port's "
        "outputs for exported vectors. Flags override the manifest. Exit status: 0 passed, "
        "1 failed, 2 could not check.",
    )
    verify.add_argument(
        "dump",
        type=Path,
        help="an .npz or .safetensors file, a folder of .npy files, or a manifest or its folder",
    )
    verify.add_argument("--op", choices=OPERATIONS, metavar="OP", help="%(choices)s")
    verify.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="OURS=YOURS",
        help="the name of a tensor, as in x=hidden; may be repeated",
    )
    verify.add_argument("--json", action="store_true", help="print the reports as JSON")
    verify.add_argument(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="the dump is the trace of a whole model, whose true parameters are here",
    )
    verify.add_argument("--part", help="of the checkpoint, such as mtp.0 for a draft model")
    verify.add_argument(
        "--changed-at",
        nargs="+",
        action="extend",
        type=lambda k: int(k) if k.isdecimal() else k,
        metavar="K",
        help="the layers, or exit, before which a model changes its streams on purpose",
    )
    verify.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw a model's errors against depth"
    )
    verify.set_defaults(run=run_verify)

    vectors = commands.add_parser(
        "vectors",
        help="write test vectors for a port in any language",
        description="Write the test cases, their expected outputs and their tolerances.",
    )
    vectors.add_argument("folder", type=Path)
    vectors.add_argument("--format", choices=FILE_FORMATS, default="npz", help="default: npz")
    vectors.add_argument(
        "--op",
        nargs="+",
        action="extend",
        choices=OPERATIONS,
        metavar="OP",
        help=f"default: {', '.join(_LAYER_OPS)}",
    )
    vectors.add_argument("--backward", action="store_true", help="add each op's backward pass")
    vectors.add_argument("--streams", nargs="+", type=int, default=ANY_STREAMS, metavar="N")
    vectors.add_argument("--widths", nargs="+", type=int, metavar="C")
    vectors.add_argument("--tokens", nargs="+", type=int, metavar="COUNT")
    vectors.add_argument(
        "--level", choices=LEVELS, help="default: the cases of standard that make small files"
    )
    vectors.add_argument("--seed", type=int, default=0, help="draws other values and sizes")
    vectors.add_argument(
        "--overwrite", action="store_true", help="replace vectors, and outputs for them"
    )
    vectors.set_defaults(run=run_vectors)

    for parser in (verify, vectors):
        add_convention_flags(parser, "Required, except for the project_* ops and the relatives")
        parser.add_argument("--dtype", choices=FORMATS, help="of the streams")
        parser.add_argument("--parameter-dtype", choices=FORMATS, help="of weight, bias and scale")
        parser.add_argument(
            "--require",
            nargs="+",
            action="extend",
            metavar="OUTPUT",
            help="the outputs that every case must have, or all",
        )
        parser.add_argument(
            "--rounding",
            nargs="+",
            action="extend",
            metavar="WHAT[:TYPE]",
            help=f"what the port does on purpose: {', '.join(ROUNDINGS)}. "
            f"Types: {', '.join(TYPES)}",
        )
        parser.add_argument(
            "--contract",
            nargs="+",
            action="extend",
            choices=CONTRACTS,
            metavar="WORD",
            help="what the port need not do, or promises: %(choices)s",
        )
        parser.add_argument("--cases", nargs="+", action="extend", metavar="CASE")
        parser.add_argument(
            "--strict",
            action="store_true",
            default=None,
            help="pass only if every output was checked, and nothing was warned of",
        )
        for name, kind in _OP_OPTIONS.items():
            parser.add_argument(
                flag_of(name), dest=name, type=kind, help="for the ops that take it"
            )
        for name in _OP_SWITCHES:
            switch = argparse.BooleanOptionalAction
            parser.add_argument(flag_of(name), action=switch, help="for the ops that take it")


def run_verify(args: argparse.Namespace) -> int:
    if args.checkpoint:
        return _run_verify_model(args)
    for name in ("plot", "part", "changed_at"):
        if getattr(args, name):
            raise ValueError(
                f"{flag_of(name)}: expected a --checkpoint, since it is for a whole model"
            )
    manifest = find_manifest(args.dump)
    names = dict(split_pair("--map", pair, "OURS=YOURS") for pair in args.map)
    stated = Request(op=args.op, names=names or None).over(
        manifest.request() if manifest else Request()
    )
    reports = verify_files(args.dump, _request(args, stated), manifest, args.cases)
    passed = all(reports)
    if args.json:
        documents = [report.to_dict() for report in reports]
        summary = {
            key: [item for d in documents for item in d[key]] for key in ("faults", "warnings")
        }
        header = {"format": "mhc-np verification", "version": REPORT_VERSION, "passed": passed}
        print(json.dumps(header | summary | {"reports": documents}, indent=2))
    else:
        print(*reports, sep="\n")
    return 0 if passed else 1


def _run_verify_model(args: argparse.Namespace) -> int:
    for_ops = ("op", "map", "cases", "require", "parameter_dtype", "contract")
    for name in (*for_ops, *_OP_OPTIONS, *_OP_SWITCHES):
        if name != "iterations" and getattr(args, name) not in (None, []):
            raise ValueError(
                f"{flag_of(name)}: is for the dump of one op, and not for --checkpoint"
            )
    if args.plot:
        pictures.check_can_draw(args.plot)
    manifest = find_manifest(args.dump)
    stated = manifest.request() if manifest else Request()
    named = args.convention or stated.convention
    with open_checkpoint_info(args.checkpoint, named, None, args.part) as checkpoint_info:
        request = _request(
            args, Request(convention=checkpoint_info.checkpoint.convention).over(stated)
        )
        report = check_model(
            args.dump,
            checkpoint_info,
            convention=request.convention,
            dtype=request.dtype,
            rounding=request.rounding or (),
            strict=bool(request.strict),
            changed_at=args.changed_at or (),
        )
    print(report.to_json() if args.json else report)
    if args.plot:
        verify_plot.draw(report, args.plot)
    return 0 if report.passed else 1


def run_vectors(args: argparse.Namespace) -> int:
    request = _request(args, Request(dtype="float32"))
    ops = args.op or _LAYER_OPS
    if request.convention is None and any(OPERATIONS[op].needs_convention for op in ops):
        raise ValueError(f"--convention: expected one of {', '.join(CONVENTIONS)}, got none")
    ops = list(
        dict.fromkeys(ops + [f"{OPERATIONS[op].base}_backward" for op in ops if args.backward])
    )
    level = args.level or "standard"
    selection = Selection(args.cases, args.streams, args.widths, args.tokens, level, args.seed)
    small_only = not (args.level or args.cases)
    plan = plan_vectors(ops, request, selection, small_only)
    write_vectors(args.folder, args.format, request, plan, args.overwrite)
    print(f"Wrote {len(plan)} cases of {', '.join(ops)} to {args.folder}.")
    print(f"Write the outputs that its manifest names, then run: mhc-np verify {args.folder}")
    return 0


def _request(args: argparse.Namespace, defaults: Request) -> Request:
    given = {name: getattr(args, name) for name in (*_OP_OPTIONS, *_OP_SWITCHES)}
    flags = Request(
        convention=CONVENTIONS.get(args.convention),
        dtype=args.dtype,
        rounding=args.rounding,
        options={name: value for name, value in given.items() if value is not None} or None,
        strict=args.strict,
        parameter_dtype=args.parameter_dtype,
        require=args.require,
        contract=args.contract,
    )
    request = flags.over(defaults)
    if args.set and request.convention is None:
        raise ValueError("--set: expected a --convention to change, got none")
    if request.convention is not None:
        # --iterations N and --set iterations=N mean the same, whichever the op looks at.
        changes = list(args.set)
        if args.iterations is not None:
            changes.append(f"iterations={args.iterations}")
        convention = with_settings(request.convention, changes)
        request = replace(request, convention=convention)
        if any(change.strip().startswith("iterations") for change in changes):
            request = Request(options={"iterations": convention.iterations}).over(request)
    return request
