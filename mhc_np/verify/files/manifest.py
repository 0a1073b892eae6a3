"""Reading manifest.json, which says what a folder of vectors or a dump holds, and opening dumps.

docs/file-formats.md defines the format.
"""

import contextlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, as_convention, plain_fields
from mhc_np.files.documents import check_stored_iterations, path_named_in, read_json_object
from mhc_np.files.tensors import FileError, StoredTensor, open_raw, open_tensors
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.files.names import MOST_NAMES_SHOWN
from mhc_np.verify.report import in_words
from mhc_np.verify.spec.variant import as_list

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 3  # each has only added keys, so all read alike
VECTORS_FORMAT = "mhc-np vectors"
# Integers are for a trace's "call" and "exit.positions".
_RAW_TYPES = *FORMATS, *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_MOST_KEYS_SHOWN = 6
_OTHER_KEYS = "format", "version", "cases_version", "written_by", "cases", "tensors", "recorded"
_KEYS_OF_A_TENSOR = "file", "dtype", "shape"


@dataclass
class Settings:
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
    names: dict[str, str] = field(default_factory=dict)

    def over(self, defaults: "Settings") -> "Settings":
        """Fill in from `defaults` each setting that is not given. Dicts are merged."""
        merged: dict[str, Any] = {}
        for name, value in vars(self).items():
            default = getattr(defaults, name)
            if isinstance(value, dict) and isinstance(default, dict):
                merged[name] = default | value
            else:
                merged[name] = default if value is None else value
        return Settings(**merged)


class Manifest:
    """A manifest's document, with readers that check what they return."""

    def __init__(self, path: Path) -> None:
        self.path, self.document = path, read_json_object(path)
        version = self.get(self.document, "version", int)
        if not 1 <= version <= MANIFEST_VERSION:
            raise FileError(
                f"{path}: expected version 1 to {MANIFEST_VERSION}, got {version}; "
                "a newer version needs a newer mhc-np"
            )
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

    def settings(self) -> Settings:
        """The settings that the manifest states, with their types checked."""

        def optional(key: str, kind: Any) -> Any:
            return self.get(self.document, key, kind, required=False)

        convention = optional("convention", str | dict)
        for holder in (convention, optional("options", dict)):
            if isinstance(holder, dict):
                check_stored_iterations(self.path, holder.get("iterations"))
        if isinstance(convention, dict):
            known = [item.name for item in fields(Convention)]
            convention = Convention(
                **{check_choice("convention", k, known): v for k, v in convention.items()}
            )
        names, require = optional("names", dict) or {}, optional("require", list | str)
        return Settings(
            optional("op", str),
            None if convention is None else as_convention(convention),
            optional("dtype", str),
            optional("rounding", list),
            optional("options", dict),
            optional("strict", bool),
            optional("parameter_dtype", str),
            None if require is None else as_list("require", require),
            optional("contract", list),
            {name: self.get(names, name, str) for name in names},
        )

    def unknown_keys(self) -> list[str]:
        """The keys that have no meaning. They deserve a warning, as they may be misspelt."""
        known = {*_OTHER_KEYS, *(item.name for item in fields(Settings))}
        unknown = [key for key in self.document if key not in known]
        for name, entry in (self.get(self.document, "tensors", dict, required=False) or {}).items():
            extra = entry.keys() - set(_KEYS_OF_A_TENSOR) if isinstance(entry, dict) else ()
            unknown += [f"tensors.{name}.{key}" for key in sorted(extra)]
        return unknown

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
                dtype = check_choice(
                    f"{self.path}: dtype of {name}", entry.get("dtype"), _RAW_TYPES
                )
                tensors[name] = open_raw(path, dtype, self.shape(entry), resources)
                continue
            if path not in containers:
                containers[path] = open_tensors(path, resources)
            key = path.stem if path.suffix == ".npy" else name
            if key in containers[path]:
                tensors[name] = containers[path][key]
            elif not may_lack:
                held = ", ".join(sorted(containers[path])[:MOST_NAMES_SHOWN]) or "nothing"
                raise FileError(
                    f"{path}: lacks {name}, which the manifest puts there; it has {held}"
                )
        return tensors


def settings_document(settings: Settings) -> dict[str, Any]:
    """The settings as a manifest of vectors stores them."""
    document = {key: value for key, value in vars(settings).items() if key not in ("op", "names")}
    return document | {"convention": settings.convention and plain_fields(settings.convention)}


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


def list_keys(keys: list[str]) -> str:
    """The first few keys, quoted, for a warning."""
    return in_words([repr(key) for key in keys[:_MOST_KEYS_SHOWN]])
