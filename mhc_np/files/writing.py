"""Writes files and folders atomically: each is there whole, or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    unfinished = _temporary_beside(path)
    try:
        unfinished.write_bytes(data)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def folder_in_place_of(path: Path) -> Iterator[Path]:
    """Yield a new folder, which takes the place of `path` only if the block succeeds."""
    path = path.resolve()
    unfinished, replaced = _temporary_beside(path), _temporary_beside(path)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        if path.exists():
            path.rename(replaced)
        unfinished.rename(path)
    finally:
        if replaced.exists() and not path.exists():
            replaced.rename(path)
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")
