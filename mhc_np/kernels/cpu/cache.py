"""The disk cache of compiled kernels.

Numba's own misses edits to other files and changed flags, raises where no folder is writable or a
file is damaged, and shares one index between processes. Here each kernel has one file, named by
everything that went into it, checksummed, and replaced atomically.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, NullCache

from mhc_np.files.writing import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


class KernelCache(NullCache):
    def __init__(self, function: Any) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._format = CompileResultCacheImpl(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        return self._format.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.codegen)
        payload = serialize.dumps(self._format.reduce(compiled))
        # A cache that cannot be written costs time and nothing else.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(payload).digest() + payload)

    def _path(self, signature: Any, codegen: Any) -> Path:
        versions = sys.version, numba.__version__, llvmlite.__version__
        flags = bool(numba.config.BOUNDSCHECK), int(numba.config.OPT)
        recipe = repr((str(signature), codegen.magic_tuple(), versions, flags, _source_digest()))
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        return Path(self._format.locator.get_cache_path(), f"{self._name}-{digest}.nbc")


def open_cache(function: Any) -> Any:
    try:
        return KernelCache(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return NullCache()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
