"""Writing cases as vectors: for ports in other languages, and failures for `Report.save`."""

import contextlib
import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.extras import import_extra
from mhc_np.files.tensors import FileError
from mhc_np.files.writing import folder_in_place_of
from mhc_np.progress import Progress
from mhc_np.verify.judge import Observation, as_floats, row_any, take_rows
from mhc_np.verify.manifest import Manifest, Request, find_manifest
from mhc_np.verify.port import Port, PortError
from mhc_np.verify.report import Fault, Reading, Report
from mhc_np.verify.spec.cases import Abilities, Case, Selection, select_cases
from mhc_np.verify.spec.evaluation import Expected, Inputs, expect
from mhc_np.verify.spec.inputs import Order, make_inputs, token_order
from mhc_np.verify.spec.operations import OPERATIONS, STATES_FIRST, has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant, placements

Plan = list[tuple[str, Case]]  # each case with its op
Groups = dict[str, dict[str, Array]]  # for each of _GROUPS, its tensors by name

FILE_FORMATS = "npz", "safetensors", "raw"
_GROUPS = "inputs", "expected", "tolerances", "outputs"
# Unless a level or cases are named, no larger ones are written.
_MOST_VALUES_OF_A_CASE, _MOST_TOKENS_AT_A_NAMED_WIDTH = 2**16, 33
_MOST_VALUES_OF_A_COMBINATION = 2**13
_MOST_SAVED_VALUES = 2**24  # of the streams: a report holds such a call's outputs until it is freed


class Vector(NamedTuple):
    """A call to be written. `inputs` has its distinct tokens, and `outputs` any of the port's."""

    op: str
    case: Case
    inputs: Inputs
    order: Order | None
    outputs: Inputs


def write_vectors(
    folder: Path, file_format: str, request: Request, plan: Plan, overwrite: bool
) -> None:
    """Write these cases of these ops into `folder`."""
    _check_destination(folder, overwrite)
    entries = []
    with folder_in_place_of(folder) as root, Progress("writing", len(plan)) as progress:
        for op, case in plan:
            inputs, order = make_inputs(case, request.variant(op)), token_order(case)
            first_call = order and Order(*(part[: case.tokens] for part in order))
            vector = Vector(op, case, inputs, first_call, {})
            entries.append(_write(root, file_format, request, vector))
            progress.advance()
        request.write_manifest(root, {"cases": entries})


def plan_vectors(ops: list[str], request: Request, selection: Selection, small_only: bool) -> Plan:
    """Check the selection, and list each case to be written, with its op."""
    request.check_applies(ops)
    plan, unknown = [], set(selection.cases or ())
    for op in ops:
        abilities = Abilities(gradients=OPERATIONS[op].is_backward)
        for case in select_cases(request.variant(op), selection._replace(cases=None), abilities):
            if selection.cases and {case.name, case.kind}.isdisjoint(selection.cases):
                continue
            if case.is_named and case.skip:
                raise ValueError(f"the case {case.name} is {case.skip}")
            unknown -= {case.name, case.kind}
            if not case.skip and not (small_only and _is_large(case, selection)):
                plan.append((op, case))
    for name in sorted(unknown):
        raise ValueError(f"--cases: expected cases of {', '.join(ops)} for files, got {name!r}")
    return plan


def _is_large(case: Case, selection: Selection) -> bool:
    """Whether the case is too large to be written by default."""
    if selection.tokens or (selection.widths and case.tokens <= _MOST_TOKENS_AT_A_NAMED_WIDTH):
        return False
    most = _MOST_VALUES_OF_A_COMBINATION if case.is_combination else _MOST_VALUES_OF_A_CASE
    return max(case.tokens, case.rows) * case.n * case.width > most


def _expected(variant: Variant, inputs: dict[str, Array], names: list[str]) -> dict[str, Expected]:
    """The expected outputs, with tolerances that cover every placement of declared rounding."""
    variants = (variant.edited(placement=placement) for placement in placements(variant))
    usual, *others = (expect(one, inputs, names) for one in variants)
    for other in others:
        for name, (value, error, allowed) in usual.items():
            reach = np.abs(other[name].value - value) + other[name].allowed
            usual[name] = Expected(value, error, np.fmax(allowed, reach))
    return usual


@quiet
def _groups(variant: Variant, vector: Vector, required: list[str]) -> Groups:
    """The arrays of one call, for each of `_GROUPS`.

    The outputs are the port's to write, so that group only gives their shapes.
    """
    inputs, order = {name: vector.inputs[name] for name in variant.op.inputs}, vector.order
    inputs = take_rows(inputs, slice(order.rows.max() + 1 if order else None))
    names = list(dict.fromkeys(variant.expected_outputs + required))
    expected = _expected(variant, inputs | (order.counts() if order else {}), names)

    def filled(arrays: Inputs) -> dict[str, Array]:
        return _states_first({n: order.expand(n, a) if order else a for n, a in arrays.items()})

    values = filled({name: result.value for name, result in expected.items()})
    allowed = filled({name: result.allowed for name, result in expected.items()})
    tolerances = {name: np.abs(array) for name, array in allowed.items()}
    return dict(zip(_GROUPS, (filled(inputs), values, tolerances, values), strict=True))


def _states_first(arrays: Inputs) -> dict[str, Array]:
    return {name: a.swapaxes(0, 1) if name in STATES_FIRST else a for name, a in arrays.items()}


def _write(root: Path, file_format: str, request: Request, vector: Vector) -> dict[str, Any]:
    """Write one case's files, and return its entry for the manifest."""
    variant, case = request.variant(vector.op), vector.case
    where = f"{vector.op}/{case.name}"
    (root / where).mkdir(parents=True)
    entry: dict[str, Any] = {"op": variant.op.name, "name": case.name, "stress": case.values.stress}
    for group, arrays in _groups(variant, vector, request.required(variant)).items():
        prefix = {"expected": "expected_", "tolerances": "tolerance_"}.get(group, "")
        types = {name: "float64" if prefix else variant.type_of(name) for name in arrays}
        files = dict.fromkeys(arrays, f"{where}/{group}.{file_format}")
        if file_format == "raw":
            files = {name: f"{where}/{prefix}{name}.bin" for name in arrays}
        entry[group] = {
            name: {"file": files[name], "dtype": types[name], "shape": list(array.shape)}
            for name, array in arrays.items()
        }
        if group != "outputs":
            encoded = {name: _encode(array, types[name]) for name, array in arrays.items()}
            _save(root, file_format, files, encoded)
    if file_format == "raw":
        entry["sizes"] = {"file": f"{where}/sizes.txt"}
        (root / where / "sizes.txt").write_text(f"{case.tokens} {case.n} {case.width}\n", "utf-8")
    if outputs := {n: a for n, a in vector.outputs.items() if n in variant.op.all_outputs}:
        _save(root, "npz", {"": f"{where}/outputs.npz"}, _states_first(outputs))
    return entry


def _encode(array: Array, type_name: str) -> Array:
    """Convert values that are exact in the type, to little-endian. bfloat16 becomes its bits."""
    if type_name == "bfloat16":
        return (array.astype(np.float32, order="C").view(np.uint32) >> 16).astype("<u2")
    return array.astype(np.dtype(type_name).newbyteorder("<"), order="C")


def _save(root: Path, file_format: str, files: dict[str, str], arrays: dict[str, Array]) -> None:
    if file_format == "raw":
        for name, array in arrays.items():
            (root / files[name]).write_bytes(array.tobytes())
        return
    (path,) = {root / file for file in files.values()}
    if file_format == "npz":
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        return
    extra = {"extra": "safetensors", "purpose": "Writing .safetensors files"}
    bfloat16 = import_extra("ml_dtypes", **extra).bfloat16
    typed = {name: a.view(bfloat16) if a.dtype.kind == "u" else a for name, a in arrays.items()}
    path.write_bytes(import_extra("safetensors.numpy", **extra).save(typed))


def _check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless the vectors may be written to this folder.

    It must be new or empty. With `overwrite` it may also hold vectors and their outputs, but
    nothing else.
    """
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileError(f"{folder}: is a file; expected a folder, or a name that is free")
    if Path.cwd().resolve().is_relative_to(folder.resolve()):
        raise FileError(f"{folder}: holds the working directory; name a new folder")
    present = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    if present and not overwrite:
        advice = "give --overwrite, or overwrite=True, to replace vectors in it"
        raise FileError(f"{folder}: is not empty; {advice}")
    if (manifest := find_manifest(folder)) and manifest.is_vectors:
        present.discard(manifest.path)
        for case in manifest.get(manifest.document, "cases", list):
            entries = [e for group in _GROUPS for e in manifest.get(case, group, dict).values()]
            present -= {manifest.file(entry) for entry in [*entries, case.get("sizes")] if entry}
    for path in sorted(present):
        raise FileError(f"{path}: is no part of the vectors, and would be lost; move it first")


# Saved failures.


class Failures(NamedTuple):
    """What a failing report keeps for `save`. It holds no reference to the port."""

    request: Request
    calls: list[Vector]

    def save(self, report: Report, folder: Path, overwrite: bool) -> None:
        _check_destination(folder, overwrite)
        with folder_in_place_of(folder) as root:
            entries = [_write(root, "npz", self.request, call) for call in self.calls]
            files = {output["file"] for entry in entries for output in entry["outputs"].values()}
            digests = {file: _digest(root / file) for file in sorted(files)}
            faults = [asdict(fault) for fault in report.faults]
            recorded = {"op": report.op, "faults": faults, "digests": digests}
            self.request.write_manifest(root, {"recorded": recorded, "cases": entries})


def keep_failures(
    report: Report, port: Port, seen: list[Observation], cases: list[Case], request: Request
) -> Failures:
    """Collect, for `Report.save`, the call that shows each fault.

    A fault that no single case shows gets the first case that failed. Calls that are too large are
    left out.
    """
    observed = {observation.case.name: observation for observation in seen}
    known = {case.name: case for case in (*cases, *(observation.case for observation in seen))}
    failed = next((name for name, status in report.cases.items() if status == "failed"), "")
    chosen = filter(None, map(known.get, dict.fromkeys(f.case or failed for f in report.faults)))
    small = [case for case in chosen if case.sizes.values <= _MOST_SAVED_VALUES]
    calls = [_failing_call(port, case, observed.get(case.name)) for case in small]
    # A call that is saved as the backward op takes the gradient of the op's own h_pre only if the
    # option of that name is set.
    own_pre = f"grad_{port.variant.op.own_pre}"
    if any(call.op != report.op and np.any(call.inputs.get(own_pre, 0)) for call in calls):
        request = Request(options={own_pre: True}).over(request)
    return Failures(request, calls)


def _failing_call(port: Port, case: Case, seen: Observation | None) -> Vector:
    """Reduce a case to one call with all its outputs. `seen` is None if the port raised."""
    op, inputs, order = port.variant.op.name, make_inputs(case, port.variant), token_order(case)
    failures = seen.failures(port.variant) if seen else []
    if order and len(order.rows) > case.tokens:  # of the case's several calls, the first wrong one
        wrong = [row_any(f.wrong).argmax() for f in failures if has_tokens(f.output)]
        start = min(wrong, default=0) // case.tokens * case.tokens
        inputs, order = take_rows(inputs, order.rows[start : start + case.tokens]), None

    outputs = seen.outputs if seen and not case.distinct else {}
    if seen and case.distinct:  # an observation has only one copy of each token, so ask again
        plain = case if order else case.with_rows(case.tokens, case.tokens)
        with contextlib.suppress(PortError):
            results = port.finish(port.start(plain, inputs, port.tensors(inputs, order)))
            outputs = {name: as_floats(array) for name, array in results.items()}
    if seen and port.backward and failures and is_gradient(failures[0].output):
        # `seen` lacks the upstream gradients that autograd did not use. Save those as 0.
        inputs = {name: array * (name in seen.inputs) for name, array in inputs.items()}
        op = f"{op}_backward"
    return Vector(op, case, inputs, order, outputs)


def recorded_faults(manifest: Manifest, request: Request) -> list[Fault]:
    """The faults that `Report.save` recorded, or none if the outputs or settings have changed."""
    recorded = manifest.get(manifest.document, "recorded", dict, required=False)
    if recorded is None or request != replace(manifest.request(), strict=request.strict):
        return []
    digests = manifest.get(recorded, "digests", dict)
    if any(_digest(manifest.file({"file": file})) != digest for file, digest in digests.items()):
        return []
    faults = []
    for entry in manifest.get(recorded, "faults", list):
        name, message, case = (manifest.get(entry, key, str) for key in ("name", "message", "case"))
        steps = tuple(map(str, manifest.get(entry, "steps", list)))
        kinds = {"quantity": str, "where": str, "got": float, "want": float}.items()
        saved = manifest.get(entry, "readings", list, required=False) or ()
        readings = tuple(Reading(*(manifest.get(own, *kind) for kind in kinds)) for own in saved)
        faults.append(Fault(name, message, steps, case, readings))
    return faults


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
