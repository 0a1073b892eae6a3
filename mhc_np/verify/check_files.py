"""`mhc-np verify`: verifying a dump of a port's tensors, or its outputs for exported vectors."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.files.tensors import FileError, StoredTensor, open_tensors
from mhc_np.progress import Progress
from mhc_np.verify.compare_arrays import compare_recording
from mhc_np.verify.diagnose import conclusion
from mhc_np.verify.files import names
from mhc_np.verify.files.manifest import Manifest, Settings, list_keys, open_dump
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.files.saved_failures import recorded_faults
from mhc_np.verify.files.vectors import check_settings_apply, required_of, variant_of
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.report import Fault, Report, in_words, list_cases, promote_warnings
from mhc_np.verify.spec.operations import OPERATIONS
from mhc_np.verify.spec.variant import Variant


def verify_files(
    path: Path, flags: Settings, manifest: Manifest | None, cases: list[str] | None
) -> list[Report]:
    """Verify a dump or a folder of vectors.

    A dump and a saved failure give one report. Vectors give one for each op that has outputs.
    """
    if manifest is not None and manifest.is_vectors:
        faults = [] if cases or flags.op else recorded_faults(manifest, flags)
        reports = (
            [_verify_saved_failure(manifest, flags, faults)]
            if faults
            else _verify_vectors(manifest, flags, cases)
        )
    elif cases is not None:
        raise ValueError("--cases: expected a folder of vectors, got a dump, which is one case")
    else:
        reports = [_verify_dump(path, flags, manifest)]
    if manifest is not None and (unknown := manifest.unknown_keys()):
        keys = list_keys(unknown)
        reports[0].warnings.append(Fault("unknown_key", f"{manifest.path}: ignored {keys}"))
    if flags.strict:
        for report in reports:
            promote_warnings(report)
    return reports


def _verify_dump(path: Path, flags: Settings, manifest: Manifest | None) -> Report:
    if flags.op is None:
        raise ValueError("--op: expected the operation that the dump holds, got none")
    if (
        flags.convention is None
        and OPERATIONS[check_choice("op", flags.op, OPERATIONS)].needs_convention
    ):
        raise ValueError("--convention: expected the one that the port follows, got none")
    variant = variant_of(flags.op, flags)
    check_settings_apply([flags.op], flags)
    with contextlib.ExitStack() as resources:
        stored = open_dump(path, manifest, resources)
        recording = _recording(variant, stored, flags, flags.dtype)
        names.refuse_undeclared_inputs(variant.op, stored)
        return compare_recording(recording, required_of(variant, flags))


def _recording(
    variant: Variant, stored: dict[str, StoredTensor], settings: Settings, dtype: str | None
) -> Recording:
    """Find the op's tensors among the stored ones. All inputs and some output must be there."""
    op = variant.op
    for name in settings.names.keys() - {*op.inputs, *op.all_outputs}:
        raise ValueError(
            f"--map: expected one of {', '.join(op.inputs + op.all_outputs)}, got {name!r}"
        )
    keys = names.match_names(op, op.inputs + op.all_outputs, stored, settings.names)
    names.require(op, keys, stored)
    if not keys.keys() & set(op.all_outputs):
        names.require(op, keys, stored, op.outputs)
    return Recording(variant, {name: stored[key] for name, key in keys.items()}, keys, dtype)


def _verify_vectors(
    manifest: Manifest, settings: Settings, cases: list[str] | None
) -> list[Report]:
    """Judge the port's outputs for the chosen cases, with a report for each op that has any."""
    by_op: dict[str, list[Any]] = {}
    for entry in manifest.get(manifest.document, "cases", list):
        op, name = manifest.get(entry, "op", str), manifest.get(entry, "name", str)
        if settings.op in (None, op) and (cases is None or name in cases):
            by_op.setdefault(op, []).append(entry)
    for name in set(cases or ()) - {entry["name"] for group in by_op.values() for entry in group}:
        raise ValueError(f"--cases: expected cases of {manifest.path}, got {name!r}")
    variants = {op: variant_of(op, settings) for op in by_op}
    if by_op:
        check_settings_apply(list(by_op), replace(settings, options=None))

    reports, absent = [], []
    with Progress("checking", sum(map(len, by_op.values()))) as progress:
        for op, group in by_op.items():
            report = _verify_op(manifest, group, variants[op], settings, progress)
            if report.skipped.keys() != report.cases.keys() or not report.passed:
                reports.append(report)
            else:
                absent.append(op)
    if all(report.skipped.keys() == report.cases.keys() for report in reports):
        raise FileError(f"{manifest.path}: found no outputs of {settings.op or 'any op'} to check")
    reports[-1].notes += [f"the port wrote no outputs for {', '.join(absent)}"] if absent else []
    return reports


def _verify_saved_failure(manifest: Manifest, settings: Settings, faults: list[Fault]) -> Report:
    """Judge the cases that `Report.save` wrote, and report the faults that it recorded.

    The faults are not diagnosed again, since naming them took other cases.
    """
    op = manifest.get(manifest.document["recorded"], "op", str)
    report = conclusion.new_report(variant_of(op, settings))
    report.faults, unseen = faults, {fault.case for fault in faults}
    for entry in manifest.get(manifest.document, "cases", list):
        variant = variant_of(manifest.get(entry, "op", str), settings)
        conclusion.mark(report, manifest.get(entry, "name", str), "failed")
        if found := _observe(manifest, entry, variant, settings):
            variant = conclusion.best_placement(variant, [found])
            conclusion.finish(report, variant, [found], strict=True, required=())
            unseen -= set() if found.passes(variant) else {found.case}
    report.notes.append("the faults are named as `check` found them, until the outputs change")
    if names := [fault.name for fault in faults if fault.case in unseen]:
        report.notes.append(f"the files do not show {in_words(names)}: only the port can")
    return report


def _verify_op(
    manifest: Manifest, entries: list[Any], variant: Variant, settings: Settings, progress: Progress
) -> Report:
    """Judge the port's outputs for all the vectors of one op."""
    report, strict = conclusion.new_report_of_files(variant), bool(settings.strict)
    required, observations = required_of(variant, settings), []
    for entry in entries:
        if found := _observe(manifest, entry, variant, settings):
            observations.append(found)
        else:
            conclusion.skip(report, entry["name"], "the port wrote no outputs")
        progress.advance()
    if report.skipped and (strict or required):
        report.faults.append(
            Fault("missing_output", f"no outputs for {list_cases([*report.skipped])}")
        )
    if observations:
        variant = conclusion.best_placement(variant, observations)
        conclusion.explain(report, variant, observations, strict)
        listed = [name for name in entries[0]["outputs"] if strict and name in variant.op.outputs]
        conclusion.finish(report, variant, observations, strict, required + listed)
    return report


def _observe(
    manifest: Manifest, entry: Any, variant: Variant, settings: Settings
) -> Observation | None:
    """Read one case of the vectors with the port's outputs, or return None if it wrote none.

    The stored expected values are not read: they are for the port's own use.
    """
    wanted = manifest.get(entry, "outputs", dict)
    written = {name: output for name, output in wanted.items() if manifest.file(output).exists()}
    if not written:
        return None
    with contextlib.ExitStack() as resources:
        stored = manifest.open(manifest.get(entry, "inputs", dict), resources)
        theirs: dict[str, StoredTensor] = {}
        for path in {manifest.file(output) for output in written.values()}:
            if path.suffix in (".npz", ".safetensors"):  # whose tensors may have other names
                theirs |= open_tensors(path, resources)
        theirs |= manifest.open(written, resources, may_lack=True)
        try:
            recording = _recording(variant, theirs | stored, settings, variant.precision.dtype)
            missing = wanted.keys() - set(recording.outputs)
            unread = theirs.keys() - {*recording.stored_as.values(), *stored}
            if missing and unread:
                raise ValueError(
                    f"the outputs lack {min(missing)}, and hold {min(unread)}, which is none of "
                    f"{', '.join(variant.op.all_outputs)}; rename it, or --map it"
                )
        except ValueError as error:
            raise FileError(f"{entry['op']}/{entry['name']}: {error}") from error
        return recording.whole(entry["name"], manifest.get(entry, "stress", bool))
