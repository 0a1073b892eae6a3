"""Writing the cases, with their expected outputs and tolerances, for ports in other languages."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np import __version__
from mhc_np.arrays import Array
from mhc_np.extras import import_extra
from mhc_np.files.tensors import FileError
from mhc_np.files.writing import folder_in_place_of
from mhc_np.verify.cases import CASES_VERSION, Case, kind_of, make_inputs, select_cases
from mhc_np.verify.comparing import Progress
from mhc_np.verify.manifest import (
    MANIFEST_NAME,
    MANIFEST_VERSION,
    VECTORS_FORMAT,
    Manifest,
    Settings,
    settings_document,
)
from mhc_np.verify.model import expect
from mhc_np.verify.operations import OPERATIONS
from mhc_np.verify.variant import PROJECTION_ITERATIONS, Variant, intended

FILE_FORMATS = "npz", "safetensors", "raw"
_GROUPS = "inputs", "expected", "tolerances", "outputs"
_NEED_A_FUNCTION = "views", "repeat"


def write_vectors(
    folder: Path,
    file_format: str,
    ops: list[str],
    settings: Settings,
    selection: tuple[Any, Any, Any],
    overwrite: bool,
    progress: Progress,
) -> dict[str, Any]:
    """`selection` is the cases, streams and widths of `check`. Returns the manifest."""
    _check_destination(folder, overwrite)
    work = list(_plan(ops, settings, selection))
    entries = []
    with folder_in_place_of(folder) as unfinished:
        for variant, case in work:
            entries.append(_write_case(unfinished, file_format, variant, case))
            progress(len(entries), len(work))
        manifest = {
            "format": VECTORS_FORMAT,
            "version": MANIFEST_VERSION,
            "cases_version": CASES_VERSION,
            "written_by": f"mhc-np {__version__}",
            **settings_document(settings),
            "cases": entries,
        }
        (unfinished / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
    return manifest


def variant_of(op: str, settings: Settings) -> Variant:
    """Of options that several ops share, each op takes its own."""
    takes = OPERATIONS[op].options if op in OPERATIONS else ()
    options = {name: value for name, value in (settings.options or {}).items() if name in takes}
    if op.startswith("project_doubly_stochastic"):
        options.setdefault("iterations", PROJECTION_ITERATIONS)
    return intended(
        op, settings.convention, settings.dtype or "float32", options, settings.rounding or ()
    )


def check_options_apply(ops: list[str], settings: Settings) -> None:
    taken = {name for op in ops for name in OPERATIONS[op].options}
    if any("sinkhorn" in OPERATIONS[op].stages for op in ops):
        taken.add("iterations")  # through the convention
    for name in (settings.options or {}).keys() - taken:
        raise ValueError(f"--{name}: expected an op that takes it, got {', '.join(ops)}")


def _plan(
    ops: list[str], settings: Settings, selection: tuple[Any, Any, Any]
) -> Iterator[tuple[Variant, Case]]:
    names, streams, widths = selection
    check_options_apply(ops, settings)
    unknown = set(names or ())
    for op in ops:
        variant = variant_of(op, settings)
        offered = select_cases(variant, None, streams, widths)
        known = {name for case in offered for name in (case.name, kind_of(case.name))}
        unknown -= known - set(_NEED_A_FUNCTION)
        own = None if names is None else [name for name in names if name in known]
        for case in select_cases(variant, own, streams, widths):
            if not case.skip and kind_of(case.name) not in _NEED_A_FUNCTION:
                yield variant, case
    if unknown:
        raise ValueError(
            f"--cases: expected cases of {', '.join(ops)} that files can hold, got {min(unknown)!r}"
        )


def _write_case(root: Path, file_format: str, variant: Variant, case: Case) -> dict[str, Any]:
    op = variant.op
    where = f"{op.name}/{case.name}"
    (root / where).mkdir(parents=True)
    inputs = make_inputs(case, variant)
    expected = expect(variant, inputs, op.outputs)
    groups = {
        "inputs": {name: inputs[name] for name in op.inputs},
        "expected": {name: result.value for name, result in expected.items()},
        "tolerances": {name: result.allowed for name, result in expected.items()},
        "outputs": {name: result.value for name, result in expected.items()},  # the port's to write
    }
    entry: dict[str, Any] = {"op": op.name, "name": case.name, "stress": case.stress}
    for group, arrays in groups.items():
        types = {
            name: "float64" if group in ("expected", "tolerances") else variant.type_of(name)
            for name in arrays
        }
        files = dict.fromkeys(arrays, f"{where}/{group}.{file_format}")
        if file_format == "raw":
            prefix = {"expected": "expected_", "tolerances": "tolerance_"}.get(group, "")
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
    return entry


def _encode(array: Array, type_name: str) -> Array:
    """The values are exact in the type. bfloat16 becomes its bits."""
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
    """Even when told to overwrite, replace nothing but vectors and the outputs for them."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileError(f"{folder}: is a file; expected a folder, or a name that is free")
    if Path.cwd().resolve().is_relative_to(folder.resolve()):
        raise FileError(f"{folder}: holds the working directory; name a new folder")
    present = {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    if present and not overwrite:
        raise FileError(f"{folder}: is not empty; give --overwrite to replace vectors in it")
    if (
        folder / MANIFEST_NAME in present
        and (manifest := Manifest(folder / MANIFEST_NAME)).is_vectors
    ):
        present.remove(manifest.path)
        for case in manifest.get(manifest.document, "cases", list):
            entries = [e for group in _GROUPS for e in manifest.get(case, group, dict).values()]
            present -= {
                manifest.file(entry) for entry in [*entries, *filter(None, [case.get("sizes")])]
            }
    if present:
        raise FileError(
            f"{min(present)}: is no part of the vectors, and would be lost; move it first"
        )
