"""A `CacheEntry` in the place of Numba's own cache."""

import contextlib
import pickle
from typing import Any

from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, NullCache

from mhc_np.kernels.cache import CacheEntry


class KernelCache(NullCache):
    def __init__(self, function: Any) -> None:
        self._function, self._format = function, CompileResultCacheImpl(function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        payload = self._entry(signature, context.codegen()).read()
        return payload and self._format.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        payload = serialize.dumps(self._format.reduce(compiled))
        self._entry(signature, compiled.codegen).write(payload)

    def _entry(self, signature: Any, codegen: Any) -> CacheEntry:
        return CacheEntry(self._function, str(signature), codegen.magic_tuple())


def open_cache(function: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it may write to
        return KernelCache(function)
    return NullCache()
