"""What a verification of files is asked to do, and manifest.json, which can state that.

A *dump* holds the inputs and outputs of one call that a port has made. *Vectors* are the cases,
written out for a port in another language. docs/file-formats.md defines the formats.
"""

import contextlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from mhc_np import __version__
from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, plain_fields
from mhc_np.files.documents import (
    check_stored_iterations,
    path_named_in,
    read_json_object,
    stored_convention,
)
from mhc_np.files.tensors import FileError, StoredTensor, open_raw, open_tensors
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.conclusion import required_outputs
from mhc_np.verify.report import Fault, first_few
from mhc_np.verify.spec.cases import CASES_VERSION
from mhc_np.verify.spec.operations import OPERATIONS
from mhc_np.verify.spec.steps import RESIDUAL
from mhc_np.verify.spec.variant import PROJECTION_ITERATIONS, Variant, as_list, intended

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 4  # each has only added keys, so all read alike
VECTORS_FORMAT = "mhc-np vectors"
# Integers are for a trace's "call" and "exit.positions".
_RAW_TYPES = *FORMATS, *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_MOST_NAMES_SHOWN = 12  # in an error
_OTHER_KEYS = "format", "version", "cases_version", "written_by", "cases", "tensors", "recorded"
_KEYS_OF_A_TENSOR = "file", "dtype", "shape"
_TYPES_OF_SETTINGS: dict[str, Any] = dict.fromkeys(("op", "dtype", "parameter_dtype"), str)
_TYPES_OF_SETTINGS |= {"convention": str | dict, "rounding": list, "options": dict, "strict": bool}
_TYPES_OF_SETTINGS |= {"require": list | str, "contract": list, "names": dict}


@dataclass(frozen=True)
class Request:
    """The settings of a verification, from flags or a manifest. None stands for "not given"."""

    op: str | None = None
    convention: Convention | None = None
    dtype: str | None = None
    rounding: list[str] | None = None
    options: dict[str, Any] | None = None
    strict: bool | None = None
    parameter_dtype: str | None = None
    require: list[str] | None = None
    contract: list[str] | None = None
    names: dict[str, str] | None = None

    @classmethod
    def of(cls, variant: Variant, options: Any, strict: bool, require: list[str]) -> "Request":
        """The request whose `variant` is this one again."""
        precision, options = variant.precision, dict(options or {})
        if "iterations" in variant.op.options:
            options["iterations"] = variant.convention.iterations
        request = cls(
            None, variant.convention, precision.dtype, sorted(precision.rounding), options, strict
        )
        request = replace(request, parameter_dtype=precision.parameter_dtype)
        return replace(request, require=require or None, contract=sorted(variant.contract))

    def over(self, defaults: "Request") -> "Request":
        """Fill in from `defaults` each setting that is not given. Dicts are merged."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in given.keys() & {"options", "names"}:
            given[name] = (getattr(defaults, name) or {}) | given[name]
        return replace(defaults, **given)

    def variant(self, op: str) -> Variant:
        """The intended variant of an op. It takes those of the options that it knows."""
        takes = OPERATIONS[check_choice("op", op, OPERATIONS)].options
        given, convention = self.options or {}, self.convention
        options = {name: value for name, value in given.items() if name in takes}
        if op.startswith("project_doubly_stochastic"):
            options.setdefault("iterations", PROJECTION_ITERATIONS)
        if convention is not None and given.get("iterations") is not None:
            convention = replace(convention, iterations=given["iterations"])
        declared = self.rounding or (), self.parameter_dtype, self.contract or ()
        return intended(op, convention, self.dtype or "float32", options, *declared)

    def required(self, variant: Variant) -> list[str]:
        """Those of the required outputs that this op has."""
        own = "all", *variant.op.all_outputs
        return required_outputs(variant, [name for name in self.require or () if name in own])

    def check_applies(self, ops: Collection[str]) -> None:
        """Raise if an option or a required output belongs to none of the ops."""
        operations = [OPERATIONS[op] for op in ops]
        taken = {name for op in operations for name in op.options}
        taken |= {"iterations" for op in operations if op.has(RESIDUAL)}  # through the convention
        for name in map(str, (self.options or {}).keys() - taken):
            raise ValueError(f"{flag_of(name)}: expected an op that takes it, got {', '.join(ops)}")
        outputs = dict.fromkeys(["all", *(name for op in operations for name in op.all_outputs)])
        for name in self.require or ():
            check_choice("--require", name, outputs)

    def write_manifest(self, folder: Path, contents: dict[str, Any]) -> None:
        """Write the manifest of a folder of vectors."""
        document = {"format": VECTORS_FORMAT, "version": MANIFEST_VERSION}
        document |= {"cases_version": CASES_VERSION, "written_by": f"mhc-np {__version__}"}
        document |= {key: value for key, value in vars(self).items() if key not in ("op", "names")}
        document |= {"convention": self.convention and plain_fields(self.convention)} | contents
        text = json.dumps(document, indent=1, default=lambda number: number.item())  # NumPy's
        (folder / MANIFEST_NAME).write_text(text + "\n", "utf-8")


def flag_of(option: str) -> str:
    """The command line's flag for an option. `--eps` is taken: it is short for `--epsilon`."""
    return "--rms-eps" if option == "eps" else f"--{option.replace('_', '-')}"


class Manifest:
    """A manifest's document, with readers that check what they return."""

    def __init__(self, path: Path) -> None:
        self.path, self.document = path, read_json_object(path)
        version = self.get(self.document, "version", int)
        if not 1 <= version <= MANIFEST_VERSION:
            raise FileError(f"{path}: {unknown_version(version, MANIFEST_VERSION)}")
        self.is_vectors = self.document.get("format") == VECTORS_FORMAT

    def get(self, entry: Any, key: str, kind: Any, required: bool = True) -> Any:
        """Return `entry[key]`, or raise a `FileError` if that is not of the type `kind`."""
        if not isinstance(entry, dict):
            raise FileError(f"{self.path}: expected an object with {key!r}, got {entry!r:.60}")
        value = entry.get(key)
        if not isinstance(value, kind) and (required or value is not None):
            expected = getattr(kind, "__name__", kind)
            raise FileError(f"{self.path}: expected {key!r} of type {expected}, got {value!r:.60}")
        return value

    def request(self) -> Request:
        """The settings that the manifest states, with their types checked."""
        stated = {k: self.get(self.document, k, t, False) for k, t in _TYPES_OF_SETTINGS.items()}
        check_stored_iterations(self.path, (stated["options"] or {}).get("iterations"))
        for name in stated["names"] or ():
            self.get(stated["names"], name, str)
        if stated["convention"] is not None:
            stated["convention"] = stored_convention(self.path, "convention", stated["convention"])
        stated["require"] = stated["require"] and as_list("require", stated["require"])
        return Request(**stated)

    def warnings(self, unused: Collection[str] = ()) -> list[Fault]:
        """Warn of the keys that have no meaning, or are `unused` here. They may be misspelt."""
        known = {*_OTHER_KEYS, *(item.name for item in fields(Request))}
        unknown = [k for k, v in self.document.items() if k not in known or (v and k in unused)]
        for name, entry in (self.get(self.document, "tensors", dict, required=False) or {}).items():
            extra = entry.keys() - set(_KEYS_OF_A_TENSOR) if isinstance(entry, dict) else ()
            unknown += [f"tensors.{name}.{key}" for key in sorted(extra)]
        return ignored_keys(self.path, unknown)

    def file(self, entry: Any) -> Path:
        return path_named_in(self.path, self.get(entry, "file", str), follow_links=False)

    def shape(self, entry: Any) -> tuple[int, ...]:
        label = f"{self.path}: shape"
        return tuple(check_integer(label, n, minimum=0) for n in self.get(entry, "shape", list))

    def open(
        self, entries: dict[str, Any], resources: contextlib.ExitStack, may_lack: bool = False
    ) -> dict[str, StoredTensor]:
        """Open the tensors that these entries describe.

        Each entry names a raw file, or a container that holds a tensor of the entry's name. With
        `may_lack`, a tensor that its container does not hold is left out.
        """
        containers: dict[Path, dict[str, StoredTensor]] = {}
        tensors = {}
        for name, entry in entries.items():
            path = self.file(entry)
            if path.suffix not in (".npz", ".npy", ".safetensors"):
                label = f"{self.path}: dtype of {name}"
                dtype = check_choice(label, entry.get("dtype"), _RAW_TYPES)
                tensors[name] = open_raw(path, dtype, self.shape(entry), resources)
                continue
            if path not in containers:
                containers[path] = open_tensors(path, resources)
            key = path.stem if path.suffix == ".npy" else name
            if key in containers[path]:
                tensors[name] = containers[path][key]
            elif not may_lack:
                held = some_of(containers[path])
                raise FileError(f"{path}: lacks {name}, which the manifest names; it has {held}")
        return tensors


def find_manifest(path: Path) -> Manifest | None:
    """Read the manifest that `path` is, or that the folder `path` holds. None if there is none."""
    if not path.exists():
        raise FileError(f"{path}: no such file or folder")
    if path.is_dir():
        return Manifest(path / MANIFEST_NAME) if (path / MANIFEST_NAME).exists() else None
    return Manifest(path) if path.suffix == ".json" else None


def open_dump(
    path: Path, manifest: Manifest | None, resources: contextlib.ExitStack
) -> dict[str, StoredTensor]:
    """Open a dump's tensors: those of its manifest, of one file, or of a folder's .npy files."""
    if manifest is not None:
        return manifest.open(manifest.get(manifest.document, "tensors", dict), resources)
    if not path.is_dir():
        return open_tensors(path, resources)
    files = sorted(file for file in path.glob("*.npy") if not file.name.startswith("."))
    if not files:
        raise FileError(f"{path}: holds neither .npy files nor a {MANIFEST_NAME}")
    return {name: t for file in files for name, t in open_tensors(file, resources).items()}


def ignored_keys(origin: object, keys: Sequence[str]) -> list[Fault]:
    """The warning that these keys have no effect, if there are any."""
    return [Fault("unknown_key", f"{origin}: ignored {some_of(map(repr, keys))}")] if keys else []


def unknown_version(version: object, newest: int) -> str:
    return f"expected version 1 to {newest}, got {version}; a newer version needs a newer mhc-np"


def some_of(names: Iterable[str]) -> str:
    return first_few(sorted(names), _MOST_NAMES_SHOWN) or "nothing"
