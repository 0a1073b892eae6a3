"""Verifying files: a dump of a port's own tensors, or its outputs for exported vectors."""

import contextlib
from pathlib import Path
from typing import Any

from mhc_np.files.tensors import FileError, StoredTensor, open_tensors
from mhc_np.verify import layouts
from mhc_np.verify.assessment import assess, new_report, skip
from mhc_np.verify.comparing import Progress, Recording, compare_recording
from mhc_np.verify.manifest import MANIFEST_NAME, Manifest, Settings
from mhc_np.verify.observations import Observation
from mhc_np.verify.report import Fault, Report, list_cases
from mhc_np.verify.variant import Variant
from mhc_np.verify.vectors import check_options_apply, variant_of


def verify_files(
    path: Path,
    flags: Settings,
    manifest: Manifest | None,
    cases: list[str] | None,
    progress: Progress,
) -> list[Report]:
    """One report for a dump, and for vectors one for each op that has outputs."""
    if manifest is not None and manifest.is_vectors:
        return _verify_vectors(manifest, flags, cases, progress)
    if cases is not None:
        raise ValueError("--cases: expected a folder of vectors, got a dump, which is one case")
    if flags.op is None:
        raise ValueError("--op: expected the operation that the dump holds, got none")
    if flags.convention is None and not flags.op.startswith("project_"):
        raise ValueError("--convention: expected the one that the port follows, got none")
    variant = variant_of(flags.op, flags)
    check_options_apply([flags.op], flags)
    with contextlib.ExitStack() as resources:
        if manifest is not None:
            stored = manifest.open(manifest.get(manifest.document, "tensors", dict), resources)
        else:
            stored = _open_dump(path, resources)
        return [compare_recording(_recording(variant, stored, flags, flags.dtype), progress)]


def find_manifest(path: Path) -> Manifest | None:
    if path.is_dir():
        return Manifest(path / MANIFEST_NAME) if (path / MANIFEST_NAME).exists() else None
    return Manifest(path) if path.suffix == ".json" else None


def _open_dump(path: Path, resources: contextlib.ExitStack) -> dict[str, StoredTensor]:
    if not path.is_dir():
        return open_tensors(path, resources)
    files = sorted(file for file in path.glob("*.npy") if not file.name.startswith("."))
    if not files:
        raise FileError(f"{path}: holds neither .npy files nor a {MANIFEST_NAME}")
    return {name: t for file in files for name, t in open_tensors(file, resources).items()}


def _recording(
    variant: Variant, stored: dict[str, StoredTensor], settings: Settings, dtype: str | None
) -> Recording:
    op = variant.op
    for name in settings.names.keys() - {*op.inputs, *op.all_outputs}:
        raise ValueError(
            f"--map: expected one of {', '.join(op.inputs + op.all_outputs)}, got {name!r}"
        )
    names = layouts.match_names(op, op.inputs + op.all_outputs, stored, settings.names)
    layouts.require(op, names, stored)
    if not names.keys() & set(op.all_outputs):
        layouts.require(op, names, stored, op.outputs)
    return Recording(variant, {name: stored[key] for name, key in names.items()}, names, dtype)


def _verify_vectors(
    manifest: Manifest, settings: Settings, cases: list[str] | None, progress: Progress
) -> list[Report]:
    by_op: dict[str, list[Any]] = {}
    entries = manifest.get(manifest.document, "cases", list)
    for entry in entries:
        op, name = manifest.get(entry, "op", str), manifest.get(entry, "name", str)
        if settings.op in (None, op) and (cases is None or name in cases):
            by_op.setdefault(op, []).append(entry)
    for name in set(cases or ()) - {entry["name"] for group in by_op.values() for entry in group}:
        raise ValueError(f"--cases: expected cases of {manifest.path}, got {name!r}")

    reports, absent, done, total = [], [], 0, sum(map(len, by_op.values()))
    for op, group in by_op.items():
        variant = variant_of(op, settings)
        report, observations = new_report(variant), []
        for entry in group:
            if found := _observe(manifest, entry, variant, settings):
                observations += found
            else:
                skip(report, entry["name"], "the port wrote no outputs")
            progress(done := done + 1, total)
        if not observations and not settings.strict:
            absent.append(op)
            continue
        assess(report, variant, observations, bool(settings.strict))
        _note_omissions(report, variant, observations, bool(settings.strict))
        reports.append(report)
    if all(report.skipped.keys() == report.cases.keys() for report in reports):
        raise FileError(f"{manifest.path}: found no outputs of {settings.op or 'any op'} to check")
    reports[-1].notes += [f"the port wrote no outputs for {', '.join(absent)}"] if absent else []
    return reports


def _observe(
    manifest: Manifest, entry: Any, variant: Variant, settings: Settings
) -> list[Observation]:
    """The expected values are computed afresh: the stored ones are for the port's own use."""
    wanted = manifest.get(entry, "outputs", dict)
    written = {name: output for name, output in wanted.items() if manifest.file(output).exists()}
    if not written:
        return []
    with contextlib.ExitStack() as resources:
        stored = manifest.open(manifest.get(entry, "inputs", dict), resources)
        for path in {manifest.file(output) for output in written.values()}:
            if path.suffix in (".npz", ".safetensors"):  # whose tensors may have other names
                stored = open_tensors(path, resources) | stored
        stored = manifest.open(written, resources) | stored
        try:
            recording = _recording(variant, stored, settings, variant.precision.dtype)
        except ValueError as error:
            raise FileError(f"{entry['op']}/{entry['name']}: {error}") from error
        return [recording.whole(entry["name"], manifest.get(entry, "stress", bool))]


def _note_omissions(
    report: Report, variant: Variant, observations: list[Observation], strict: bool
) -> None:
    report.not_checked = [
        n for n in variant.op.outputs if any(n not in o.outputs for o in observations)
    ]
    if strict and report.skipped:
        report.faults.append(Fault("raised", f"no outputs for {list_cases(list(report.skipped))}"))
