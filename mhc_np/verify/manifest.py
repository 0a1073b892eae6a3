"""manifest.json: what a folder of vectors or a dump holds. docs/file-formats.md defines it."""

import contextlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from mhc_np.checks import check_choice, check_integer
from mhc_np.conventions import Convention, as_convention
from mhc_np.files.documents import check_stored_iterations, path_named_in, read_json_object
from mhc_np.files.tensors import FileError, StoredTensor, open_raw, open_tensors
from mhc_np.verify.precision import FORMATS

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 1
VECTORS_FORMAT = "mhc-np vectors"


@dataclass
class Settings:
    """How to verify. None stands for "not given"."""

    op: str | None = None
    convention: Convention | None = None
    dtype: str | None = None
    rounding: list[str] | None = None
    options: dict[str, Any] | None = None
    strict: bool | None = None
    names: dict[str, str] = field(default_factory=dict)

    def over(self, defaults: "Settings") -> "Settings":
        """Each setting, or else its default. Dicts are merged."""
        merged = {}
        for name, value in vars(self).items():
            default = getattr(defaults, name)
            both = isinstance(value, dict) and isinstance(default, dict)
            merged[name] = default | value if both else default if value is None else value
        return Settings(**merged)


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path, self.document = path, read_json_object(path)
        version = self.get(self.document, "version", int)
        if version != MANIFEST_VERSION:
            raise FileError(
                f"{path}: expected version {MANIFEST_VERSION}, got {version}; "
                "a newer version needs a newer mhc-np"
            )
        self.is_vectors = self.document.get("format") == VECTORS_FORMAT

    def get(self, entry: Any, key: str, kind: Any, required: bool = True) -> Any:
        if not isinstance(entry, dict):
            raise FileError(f"{self.path}: expected an object with {key!r}, got {entry!r:.60}")
        value = entry.get(key)
        if not isinstance(value, kind) and (required or value is not None):
            expected = getattr(kind, "__name__", kind)
            raise FileError(f"{self.path}: expected {key!r} of type {expected}, got {value!r:.60}")
        return value

    def settings(self) -> Settings:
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
        names = optional("names", dict) or {}
        return Settings(
            optional("op", str),
            None if convention is None else as_convention(convention),
            optional("dtype", str),
            optional("rounding", list),
            optional("options", dict),
            optional("strict", bool),
            {name: self.get(names, name, str) for name in names},
        )

    def file(self, entry: Any) -> Path:
        return path_named_in(self.path, self.get(entry, "file", str), follow_links=False)

    def shape(self, entry: Any) -> tuple[int, ...]:
        label = f"{self.path}: shape"
        return tuple(check_integer(label, n, minimum=0) for n in self.get(entry, "shape", list))

    def open(
        self, entries: dict[str, Any], resources: contextlib.ExitStack
    ) -> dict[str, StoredTensor]:
        """Each entry names a raw file, or a container that holds a tensor of the entry's name."""
        containers: dict[Path, dict[str, StoredTensor]] = {}
        tensors = {}
        for name, entry in entries.items():
            path = self.file(entry)
            if path.suffix not in (".npz", ".npy", ".safetensors"):
                dtype = check_choice(f"{self.path}: dtype of {name}", entry.get("dtype"), FORMATS)
                tensors[name] = open_raw(path, dtype, self.shape(entry), resources)
                continue
            if path not in containers:
                containers[path] = open_tensors(path, resources)
            key = path.stem if path.suffix == ".npy" else name
            if key in containers[path]:
                tensors[name] = containers[path][key]
        return tensors


def settings_document(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in asdict(settings).items() if key not in ("op", "names")}
