"""How kernels are compiled and called."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from mhc_np.kernels.cpu.cache import open_cache
from mhc_np.kernels.threads import run_unbroken

# No fastmath: it would hide NaN, and let LLVM reorder sums. No runtime: kernels never allocate.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A function that kernels call, inlined into them.
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


class Constant(int):
    """An argument whose value is compiled into the kernel."""


class Kernel:
    """A function that Python calls: compiled for each set of types on first use, and cached.

    Arrays must be C-contiguous. Read-only ones run the same code as writable ones.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None
        self._entry_points: dict[tuple[object, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple(
            [
                arg.dtype
                if (kind := type(arg)) is np.ndarray
                else arg
                if kind is Constant
                else kind
                for arg in args
            ]
        )
        entry_point = self._entry_points.get(key)
        if entry_point is None:
            entry_point = self._entry_points[key] = run_unbroken(lambda: self._compile(args))
        return entry_point(*args)

    def _compile(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        with global_compiler_lock:
            if self._dispatcher is None:
                self._dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._function)
                self._dispatcher._cache = open_cache(self._function)
            return self._dispatcher.compile(tuple(_type_of(arg) for arg in args))


def _type_of(arg: Any) -> Any:
    if isinstance(arg, Constant):
        return numba.types.literal(int(arg))
    if isinstance(arg, np.ndarray):
        return numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C")
    return numba.typeof(arg)
