"""Writes files and folders atomically: each is there whole, or not at all.

What is replaced hands on its permissions, so that private data stays private.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()  # a link stays a link
    unfinished = _temporary_beside(path)
    try:
        with unfinished.open("wb") as file:
            _take_permissions(unfinished, path)
            file.write(data)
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
        _take_permissions(unfinished, path)
        yield unfinished
        if path.exists():
            for entry in unfinished.rglob("*"):
                _take_permissions(entry, path / entry.relative_to(unfinished))
            path.rename(replaced)
        unfinished.rename(path)
    finally:
        if replaced.exists() and not path.exists():
            replaced.rename(path)
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def _take_permissions(new: Path, old: Path) -> None:
    """Give `new` the owner, the mode and the access lists of `old`, if that exists."""
    if not old.exists():
        return
    before, now = old.stat(), new.stat()
    if before.st_gid != now.st_gid:
        os.chown(new, -1, before.st_gid)
    if before.st_uid != now.st_uid and os.geteuid() == 0:  # only root can give a file away
        os.chown(new, before.st_uid, -1)
    shutil.copystat(old, new)
    os.utime(new)


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")
