"""Reads JSON files, and checks the values and paths in them."""

import json
import math
import os
from dataclasses import fields
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.conventions import Convention, as_convention
from mhc_np.files.tensors import FileError

_MOST_ITERATIONS = 10_000  # of Sinkhorn; far above the 20 that models use
_MOST_BYTES = 2**27  # the index of a large model has a few tens of megabytes


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8, 16 or 32, with or without a BOM."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
            found[key] = value
        return found

    if not path.is_file():
        raise FileError(f"{path}: no such file")
    if path.stat().st_size > _MOST_BYTES:
        raise FileError(f"{path}: too large for a JSON file of this kind")
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise FileError(f"{path}: expected a JSON object, got {type(document).__name__}")
    return document


def check_stored_iterations(document: object, count: object) -> None:
    """Refuse a count of iterations so large that a damaged file could keep us busy for days."""
    if isinstance(count, int) and count > _MOST_ITERATIONS:
        raise FileError(f"{document}: expected at most {_MOST_ITERATIONS} iterations, got {count}")


def stored_convention(document: object, key: str, value: Any) -> Convention:
    """The convention that a document gives under `key`: a name, or an object of fields."""
    try:
        if not isinstance(value, dict):
            return as_convention(value)
        check_stored_iterations("iterations", value.get("iterations"))
        known = [item.name for item in fields(Convention)]
        return Convention(**{check_choice("field", k, known): v for k, v in value.items()})
    except (ValueError, TypeError) as error:
        raise FileError(f"{document}: {key}: {str(error).removeprefix('convention: ')}") from error


def path_named_in(document: Path, name: object, *, follow_links: bool) -> Path:
    """Resolve a file name that `document` gives, relative to the document's folder.

    The name may use either slash, and must not leave the folder. Only with `follow_links` may it be
    a link that points outside.
    """
    if not isinstance(name, str) or not name or "\0" in name:
        raise FileError(f"{document}: expected a file name, got {name!r}")
    relative = PurePosixPath(name.replace("\\", "/"))
    path = document.parent / relative
    leaves = relative.is_absolute() or bool(PureWindowsPath(name).drive) or ".." in relative.parts
    real = Path(os.path.realpath(path))  # `resolve` raises a RuntimeError on a loop of links
    if leaves or not (follow_links or real.is_relative_to(document.parent.resolve())):
        raise FileError(f"{document}: the path {name!r} leaves the folder")
    return path


def strict_json(value: Any) -> Any:
    """Replace each NaN and infinity in `value` by None, since JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
