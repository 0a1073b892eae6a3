"""The decorators `Kernel` and `helper`, which compile functions with Numba."""

import operator
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from mhc_np.kernels.runtime.cache import CacheEntry
from mhc_np.kernels.runtime.numba_internals import (
    HelperCompiler,
    KernelCompiler,
    cache_folder,
    global_compiler_lock,
    replace_cache,
)
from mhc_np.kernels.runtime.threads import run_unbroken

# No fastmath: it would hide NaN, and let LLVM reorder sums. No runtime: kernels never allocate.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A function that kernels call, inlined into them.
helper = numba.njit(
    forceinline=True, no_cpython_wrapper=True, pipeline_class=HelperCompiler, **_OPTIONS
)


class Constant(int):
    """An argument whose value is compiled into the kernel."""


class Kernel:
    """A function that Python calls: compiled for each set of types on first use, and cached.

    Arrays must be C-contiguous. Read-only ones run the same code as writable ones. From call to
    call, only the arrays' types and the values of `Constant`s may change the code that is needed.
    A named tuple's class is part of its type, so every caller must pass the same class.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None
        self._form_readers: list[Callable[[Any], object]] = []
        self._entry_points: dict[tuple[object, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        if not self._form_readers:
            self._form_readers = [*map(_form_reader, args)]
        key = tuple(map(operator.call, self._form_readers, args))
        entry_point = self._entry_points.get(key)
        if entry_point is None:
            entry_point = self._entry_points[key] = run_unbroken(lambda: self._compile(args))
        return entry_point(*args)

    def _compile(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """Compile the function for these arguments, or load it, and return its entry point."""
        with global_compiler_lock:
            if self._dispatcher is None:
                jit = numba.njit(nogil=True, pipeline_class=_AnnouncingCompiler, **_OPTIONS)
                self._dispatcher = jit(self._function)
                replace_cache(self._dispatcher, partial(CacheEntry, self._function))
            return self._dispatcher.compile(tuple(_type_of(arg) for arg in args))


class _AnnouncingCompiler(KernelCompiler):
    """Numba makes one of these only for a kernel that is not in the cache."""

    def define_pipelines(self) -> Any:
        _announce_compiling()
        return super().define_pipelines()


@cache  # which says it once in a process
def _announce_compiling() -> None:
    """Tell a person at a terminal why the program stands still."""
    if sys.stderr and sys.stderr.isatty():
        is_kept = cache_folder(_type_of)
        when = "this happens once" if is_kept else "set NUMBA_CACHE_DIR to do so only once"
        print(f"mhc_np: compiling a kernel for this processor; {when}", file=sys.stderr)


def _form_reader(arg: Any) -> Callable[[Any], object]:
    """Choose a function that reads, from arguments like `arg`, what decides the compiled code.

    It runs on every call of the kernel, so only built-in functions are chosen.
    """
    if isinstance(arg, np.ndarray):
        return operator.attrgetter("dtype")
    fields = getattr(arg, "_fields", ())
    if arrays := [name for name in fields if isinstance(getattr(arg, name), np.ndarray)]:
        return operator.attrgetter(*(f"{name}.dtype" for name in arrays))
    return int if isinstance(arg, Constant) else type


def _type_of(arg: Any) -> Any:
    """The Numba type that the kernel is compiled for. Every array counts as writable."""
    if isinstance(arg, Constant):
        return numba.types.literal(int(arg))
    if isinstance(arg, np.ndarray):
        return numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C")
    if isinstance(arg, tuple):
        return numba.types.BaseTuple.from_types([*map(_type_of, arg)], type(arg))
    return numba.typeof(arg)
