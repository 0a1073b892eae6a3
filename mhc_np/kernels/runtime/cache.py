"""Keeps compiled kernels on disk.

Numba's own cache misses edits to other files and changes of flags. It raises where no folder is
writable or a file is damaged, and it shares one index between processes. Here each compiled kernel
has one file, which is named by a hash of all that went into it, has a checksum, and is replaced
atomically.
"""

import contextlib
import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba

from mhc_np.files.writing import write_atomically
from mhc_np.kernels.runtime.numba_internals import cache_folder

_DIGEST_SIZE = hashlib.sha256().digest_size


class CacheEntry:
    """The file for one compiled form of `function`. `recipe` tells the forms apart."""

    def __init__(self, function: Any, *recipe: object) -> None:
        versions = sys.version, numba.__version__, llvmlite.__version__
        flags = bool(numba.config.BOUNDSCHECK), int(numba.config.OPT)
        digest = hashlib.sha256(repr((recipe, versions, flags, _source_digest())).encode())
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        folder = cache_folder(function)
        self._path = folder and folder / f"{name}-{digest.hexdigest()[:32]}.nbc"

    def read(self) -> bytes | None:
        """Return what was written, or None if the file is missing or damaged."""
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        checksum, payload = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def write(self, payload: bytes) -> None:
        """Store the payload, if there is a folder that can be written to."""
        if self._path:
            with contextlib.suppress(OSError):  # the next process then compiles again
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, hashlib.sha256(payload).digest() + payload)


@functools.cache
def _source_digest() -> str:
    """A hash of every source file that a kernel may depend on."""
    package = Path(__file__).parents[2]  # kernels take constants from outside their folder too
    patterns = "kernels/**/*.py", "reference/**/*.py", "*.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
