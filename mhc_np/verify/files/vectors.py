"""Writing the cases, with their expected outputs and tolerances, for ports in other languages."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np import __version__
from mhc_np.arrays import Array, quiet
from mhc_np.checks import check_choice
from mhc_np.extras import import_extra
from mhc_np.files.tensors import FileError
from mhc_np.files.writing import folder_in_place_of
from mhc_np.progress import Progress
from mhc_np.verify.diagnose.conclusion import expected_outputs, required_outputs
from mhc_np.verify.files.manifest import (
    MANIFEST_NAME,
    MANIFEST_VERSION,
    VECTORS_FORMAT,
    Manifest,
    Settings,
    settings_document,
)
from mhc_np.verify.spec.cases import (
    CASES_VERSION,
    Abilities,
    Case,
    Selection,
    is_combination,
    kind_of,
    select_cases,
)
from mhc_np.verify.spec.evaluation import Expected, expect
from mhc_np.verify.spec.inputs import Order, make_inputs, token_order
from mhc_np.verify.spec.operations import OPERATIONS, STATES_FIRST, has_tokens
from mhc_np.verify.spec.steps import RESIDUAL
from mhc_np.verify.spec.variant import PROJECTION_ITERATIONS, Variant, intended, rounding_placements

Groups = dict[str, dict[str, Array]]  # for each of _GROUPS, its tensors by name

FILE_FORMATS = "npz", "safetensors", "raw"
_GROUPS = "inputs", "expected", "tolerances", "outputs"
# Unless a level or cases are named, no larger ones are written.
_MOST_VALUES_OF_A_CASE, _MOST_TOKENS_AT_A_NAMED_WIDTH = 2**16, 33
_MOST_VALUES_OF_A_COMBINATION = 2**13


def write_vectors(
    folder: Path,
    file_format: str,
    ops: list[str],
    settings: Settings,
    selection: Selection,
    small_only: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Write the selected cases of each op into `folder`, and return the manifest."""
    check_destination(folder, overwrite)
    work = list(_plan(ops, settings, selection, small_only))
    entries = []
    with folder_in_place_of(folder) as root, Progress("writing", len(work)) as progress:
        for variant, case in work:
            order = token_order(case)
            first_call = order and Order(*(part[: case.tokens] for part in order))
            groups = arrays_of(variant, make_inputs(case, variant), first_call, settings)
            entries.append(write_case(root, file_format, variant, case, groups))
            progress.advance()
        return write_manifest(root, settings, {"cases": entries})


def write_manifest(root: Path, settings: Settings, contents: dict[str, Any]) -> dict[str, Any]:
    manifest = {
        "format": VECTORS_FORMAT,
        "version": MANIFEST_VERSION,
        "cases_version": CASES_VERSION,
        "written_by": f"mhc-np {__version__}",
        **settings_document(settings),
        **contents,
    }
    text = json.dumps(manifest, indent=1, default=lambda number: number.item())  # NumPy's
    (root / MANIFEST_NAME).write_text(text + "\n", "utf-8")
    return manifest


def settings_of(variant: Variant, options: Mapping[str, Any] | None, strict: bool) -> Settings:
    """The settings from which `variant_of` gives this variant again."""
    precision, options = variant.precision, dict(options or {})
    if "iterations" in variant.op.options:
        options["iterations"] = variant.convention.iterations
    return Settings(
        convention=variant.convention,
        dtype=precision.dtype,
        rounding=sorted(precision.rounding),
        options=options,
        strict=bool(strict),
        parameter_dtype=precision.parameter_dtype,
        contract=sorted(variant.contract),
    )


def variant_of(op: str, settings: Settings) -> Variant:
    """The intended variant of an op. It takes those of the settings' options that it knows."""
    takes = OPERATIONS[op].options if op in OPERATIONS else ()
    given, convention = settings.options or {}, settings.convention
    options = {name: value for name, value in given.items() if name in takes}
    if op.startswith("project_doubly_stochastic"):
        options.setdefault("iterations", PROJECTION_ITERATIONS)
    if convention is not None and given.get("iterations") is not None:
        convention = replace(convention, iterations=given["iterations"])
    dtype, rounding = settings.dtype or "float32", settings.rounding or ()
    contract = settings.contract or ()
    return intended(op, convention, dtype, options, rounding, settings.parameter_dtype, contract)


def required_of(variant: Variant, settings: Settings) -> list[str]:
    """Those of the settings' required outputs that this op has."""
    own = ("all", *variant.op.all_outputs)
    return required_outputs(variant, [name for name in settings.require or () if name in own])


def check_settings_apply(ops: list[str], settings: Settings) -> None:
    """Raise if an option or a required output belongs to none of the ops."""
    operations = [OPERATIONS[op] for op in ops]
    taken = {name for op in operations for name in op.options}
    if any(op.has(RESIDUAL) for op in operations):
        taken.add("iterations")  # through the convention
    for name in (settings.options or {}).keys() - taken:
        raise ValueError(
            f"{flag_of(str(name))}: expected an op that takes it, got {', '.join(ops)}"
        )
    outputs = dict.fromkeys(["all", *(name for op in operations for name in op.all_outputs)])
    for name in settings.require or ():
        check_choice("--require", name, outputs)


def flag_of(option: str) -> str:
    """The command line's flag for an option. `--eps` is taken: it is short for `--epsilon`."""
    return "--rms-eps" if option == "eps" else f"--{option.replace('_', '-')}"


def _plan(
    ops: list[str], settings: Settings, selection: Selection, small_only: bool
) -> Iterator[tuple[Variant, Case]]:
    """Check the selection, and yield each case to be written, with its variant."""
    check_settings_apply(ops, settings)
    unknown = set(selection.cases or ())
    for op in ops:
        variant = variant_of(op, settings)
        abilities = Abilities(gradients=variant.op.is_backward)
        for case in select_cases(variant, selection._replace(cases=None), abilities):
            names = {case.name, kind_of(case.name)}
            if selection.cases and names.isdisjoint(selection.cases):
                continue
            if case.is_named and case.skip:
                raise ValueError(f"the case {case.name} is {case.skip}")
            unknown -= names
            if not case.skip and not (small_only and _is_large(case, selection)):
                yield variant, case
    if unknown:
        raise ValueError(
            f"--cases: expected cases of {', '.join(ops)} that files can hold, got {min(unknown)!r}"
        )


def _is_large(case: Case, selection: Selection) -> bool:
    """Whether the case is too large to be written by default."""
    if selection.tokens or (selection.widths and case.tokens <= _MOST_TOKENS_AT_A_NAMED_WIDTH):
        return False
    most = _MOST_VALUES_OF_A_COMBINATION if is_combination(case.name) else _MOST_VALUES_OF_A_CASE
    return max(case.tokens, case.rows) * case.n * case.width > most


def _expected(variant: Variant, inputs: dict[str, Array], names: list[str]) -> dict[str, Expected]:
    """The expected outputs, with tolerances that cover every placement of declared rounding."""
    usual, *others = (
        expect(variant.changed(r), inputs, names) for r in rounding_placements(variant)
    )
    for other in others:
        for name, (value, error, allowed) in usual.items():
            reach = np.abs(other[name].value - value) + other[name].allowed
            usual[name] = Expected(value, error, np.fmax(allowed, reach))
    return usual


@quiet
def arrays_of(
    variant: Variant, drawn: Mapping[str, Array], order: Order | None, settings: Settings
) -> Groups:
    """The arrays of one call, for each of `_GROUPS`, from its distinct tokens.

    The outputs are the port's to write, so that group only gives their shapes.
    """
    inputs = {name: drawn[name] for name in variant.op.inputs}
    if order is not None:
        inputs = {
            name: a[: order.rows.max() + 1] if has_tokens(name) else a for name, a in inputs.items()
        }
    repeats = {} if order is None else order.counts()
    names = list(dict.fromkeys(expected_outputs(variant) + required_of(variant, settings)))
    expected = _expected(variant, inputs | repeats, names)
    values = {name: result.value for name, result in expected.items()}
    tolerances = {name: result.allowed for name, result in expected.items()}
    groups = dict(zip(_GROUPS, (inputs, values, tolerances, values), strict=True))
    if order is not None:
        groups = {g: {n: order.expand(n, a) for n, a in groups[g].items()} for g in groups}
        groups["tolerances"] = {name: np.abs(a) for name, a in groups["tolerances"].items()}
    return {
        group: {name: a.swapaxes(0, 1) if name in STATES_FIRST else a for name, a in arrays.items()}
        for group, arrays in groups.items()
    }


def write_case(
    root: Path, file_format: str, variant: Variant, case: Case, groups: Groups
) -> dict[str, Any]:
    """Write one case's files, and return its entry for the manifest."""
    where = f"{variant.op.name}/{case.name}"
    (root / where).mkdir(parents=True)
    entry: dict[str, Any] = {"op": variant.op.name, "name": case.name, "stress": case.values.stress}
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


def check_destination(folder: Path, overwrite: bool) -> None:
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
        raise FileError(
            f"{folder}: is not empty; give --overwrite, or overwrite=True, to replace vectors in it"
        )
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
