"""How kernels are compiled and called."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from mhc_np.kernels.runtime.cache import CacheEntry
from mhc_np.kernels.runtime.numba_internals import global_compiler_lock, replace_cache
from mhc_np.kernels.runtime.threads import run_unbroken

# No fastmath: it would hide NaN, and let LLVM reorder sums. No runtime: kernels never allocate.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A function that kernels call, inlined into them.
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


class Constant(int):
    """An argument whose value is compiled into the kernel."""


class Kernel:
    """A function that Python calls: compiled for each set of types on first use, and cached.

    Arrays must be C-contiguous. Read-only ones run the same code as writable ones. A named tuple
    holds either arrays, or numbers whose types never vary.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None
        self._entry_points: dict[tuple[object, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple(map(_form_of, args))
        entry_point = self._entry_points.get(key)
        if entry_point is None:
            entry_point = self._entry_points[key] = run_unbroken(lambda: self._compile(args))
        return entry_point(*args)

    def _compile(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        with global_compiler_lock:
            if self._dispatcher is None:
                self._dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._function)
                replace_cache(self._dispatcher, partial(CacheEntry, self._function))
            return self._dispatcher.compile(tuple(_type_of(arg) for arg in args))


def _form_of(arg: Any) -> object:
    """What a compiled kernel depends on: cheap to compute, and hashable."""
    kind = type(arg)
    if kind is np.ndarray:
        return arg.dtype
    if isinstance(arg, tuple) and type(arg[0]) is np.ndarray:
        return tuple([array.dtype for array in arg])
    return arg if kind is Constant else kind


def _type_of(arg: Any) -> Any:
    if isinstance(arg, Constant):
        return numba.types.literal(int(arg))
    if isinstance(arg, np.ndarray):
        return numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C")
    if isinstance(arg, tuple):
        return numba.types.BaseTuple.from_types([*map(_type_of, arg)], type(arg))
    return numba.typeof(arg)
