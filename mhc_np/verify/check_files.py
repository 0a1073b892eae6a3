"""`mhc-np verify`: verifying a dump of a port's tensors, or its outputs for exported vectors."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.files.tensors import FileError, StoredTensor, open_tensors
from mhc_np.progress import Progress
from mhc_np.verify.conclusion import OpRun
from mhc_np.verify.dumps import verify_recording
from mhc_np.verify.evidence import Evidence
from mhc_np.verify.fitting import best_placement
from mhc_np.verify.judge import Observation, failures_of
from mhc_np.verify.manifest import Manifest, Request, open_dump
from mhc_np.verify.recording import Recording, match_names, refuse_undeclared_inputs, require_names
from mhc_np.verify.report import Fault, Report, Worst, in_words, quoted
from mhc_np.verify.spec.factors import SINGLE
from mhc_np.verify.spec.operations import OPERATIONS, Operation
from mhc_np.verify.vectors import recorded_faults

Chosen = list[str] | None  # the names of some cases, or None for all


def verify_files(
    path: Path, request: Request, manifest: Manifest | None, cases: Chosen
) -> list[Report]:
    """Verify a dump or a folder of vectors.

    A dump and a saved failure give one report. Vectors give one for each op.
    """
    if cases is not None and not (manifest and manifest.is_vectors):
        raise ValueError("--cases: expected a folder of vectors, got a dump, which is one case")
    with contextlib.ExitStack() as resources:
        if not (manifest and manifest.is_vectors):
            runs = [_verify_dump(request, open_dump(path, manifest, resources))]
        elif not cases and (faults := recorded_faults(manifest, request)):
            runs = [_verify_saved_failure(manifest, request, faults)]
        else:
            runs = _verify_vectors(manifest, request, cases)
        runs[0].report.warnings += manifest.warnings() if manifest else []
        for run in runs:
            run.conclude()
    return [run.report for run in runs]


def _verify_dump(request: Request, stored: dict[str, StoredTensor]) -> OpRun:
    if request.op is None:
        raise ValueError("--op: expected the operation that the dump holds, got none")
    op = OPERATIONS[check_choice("op", request.op, OPERATIONS)]
    if request.convention is None and op.needs_convention:
        raise ValueError("--convention: expected the one that the port follows, got none")
    variant = request.variant(op.name)
    request.check_applies([op.name])
    keys = _keys(variant.op, stored, request)
    refuse_undeclared_inputs(variant.op, stored)
    recording = Recording(variant, {name: stored[key] for name, key in keys.items()}, request.dtype)
    return verify_recording(recording, keys, bool(request.strict), request.required(variant))


def _keys(op: Operation, stored: Collection[str], request: Request) -> dict[str, str]:
    """Find the op's tensors among the stored ones. All inputs and some output must be there."""
    wanted, mapping = op.inputs + op.all_outputs, request.names or {}
    for name in mapping:
        check_choice("--map", name, wanted)
    keys = match_names(op, wanted, stored, mapping)
    require_names(op, keys, stored)
    if keys.keys().isdisjoint(op.all_outputs):
        require_names(op, keys, stored, op.outputs)
    return keys


def _verify_vectors(manifest: Manifest, request: Request, cases: Chosen) -> list[OpRun]:
    """Judge the port's outputs for the chosen cases, each of which must have some."""
    by_op: dict[str, list[Any]] = defaultdict(list)
    for entry in manifest.get(manifest.document, "cases", list):
        op, name = manifest.get(entry, "op", str), manifest.get(entry, "name", str)
        if request.op in (None, op) and (cases is None or name in cases):
            by_op[check_choice("op", op, OPERATIONS)].append(entry)
    for name in set(cases or ()) - {entry["name"] for group in by_op.values() for entry in group}:
        raise ValueError(f"--cases: expected cases of {manifest.path}, got {name!r}")
    if by_op:
        replace(request, options=None).check_applies(by_op)

    runs, has_outputs = [], False
    for op, entries in by_op.items():
        variant, observations = request.variant(op), []
        runs.append(run := OpRun(variant, bool(request.strict), request.required(variant)))
        # Only a choice of cases, made when they were written, leaves out the first.
        has_first = any(entry["name"].startswith(SINGLE[0].name) for entry in entries)
        run.is_partial = bool(cases) or "recorded" in manifest.document or not has_first
        with Progress(f"checking {op}", len(entries)) as progress:
            for entry in entries:
                if found := _observe(manifest, entry, request):
                    observations.append(found)
                else:
                    run.mark(entry["name"], "failed")
                progress.advance()
        absent, variant = list(run.report.cases), best_placement(variant, observations)
        usual = [o for o in observations if o.rows and not o.case.values.stress]
        run.explain(Evidence(variant, usual, failures_of(variant, usual)))
        if absent:
            message = f"no outputs for {quoted(absent)}; to check fewer cases, give --op or --cases"
            run.report.faults.append(Fault("missing_output", message))
        run.judge_cases(variant, observations)
        has_outputs |= bool(observations)
    if not has_outputs:
        raise FileError(f"{manifest.path}: found no outputs of {request.op or 'any op'} to check")
    return runs


def _verify_saved_failure(manifest: Manifest, request: Request, faults: list[Fault]) -> OpRun:
    """Judge the cases that `Report.save` wrote, and report the faults that it recorded.

    The faults are not diagnosed again, since naming them took other cases.
    """
    run = OpRun(request.variant(manifest.get(manifest.document["recorded"], "op", str)), False, [])
    report, shown = run.report, set()
    for entry in manifest.get(manifest.document, "cases", list):
        variant = request.variant(manifest.get(entry, "op", str))
        run.mark(manifest.get(entry, "name", str), "failed")
        found = _observe(manifest, entry, request)
        if found and (failures := failures_of(best_placement(variant, [found]), [found])):
            report.worst = report.worst or Worst.of(failures[0])
            shown.add(found.case.name)
    report.faults += faults
    report.notes.append("the faults are named as `check` found them, until the outputs change")
    if names := [fault.name for fault in faults if fault.case not in shown]:
        report.notes.append(f"the files do not show {in_words(names)}: only the port can")
    return run


def _observe(manifest: Manifest, entry: Any, request: Request) -> Observation | None:
    """Read one case of the vectors with the port's outputs, or return None if it wrote none.

    The stored expected values are not read: they are for the port's own use.
    """
    variant, wanted = request.variant(entry["op"]), manifest.get(entry, "outputs", dict)
    written = {name: output for name, output in wanted.items() if manifest.file(output).exists()}
    if not written:
        return None
    with contextlib.ExitStack() as resources:
        ours = manifest.open(manifest.get(entry, "inputs", dict), resources)
        theirs: dict[str, StoredTensor] = {}
        for path in {manifest.file(output) for output in written.values()}:
            if path.suffix in (".npz", ".safetensors"):  # whose tensors may have other names
                theirs |= open_tensors(path, resources)
        stored = theirs | manifest.open(written, resources, may_lack=True) | ours
        try:
            keys = _keys(variant.op, stored, request)
            missing, unread = wanted.keys() - keys, theirs.keys() - {*keys.values(), *ours}
            if missing and unread:
                problem = f"the outputs lack {min(missing)}, and hold {min(unread)}"
                raise ValueError(f"{problem}, which is no output of the op; rename it, or --map it")
            tensors = {name: stored[key] for name, key in keys.items()}
            recording = Recording(variant, tensors, variant.precision.dtype)
        except ValueError as error:
            raise FileError(f"{entry['op']}/{entry['name']}: {error}") from error
        return recording.whole(entry["name"], manifest.get(entry, "stress", bool))
