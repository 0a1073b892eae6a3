"""The decorators `Kernel` and `helper`, which compile functions with Numba."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Literal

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
from mhc_np.kernels.tile.halves import stored_type

# No fastmath: it would hide NaN, and let LLVM reorder sums. No runtime: kernels never allocate.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A function that kernels call, inlined into them.
helper = numba.njit(
    forceinline=True, no_cpython_wrapper=True, pipeline_class=HelperCompiler, **_OPTIONS
)


class Constant(int):
    """An argument whose value is compiled into the kernel."""


# An argument that is True or None. Given None, Numba compiles nothing of ``if switch is not None``.
Switch = Literal[True] | None


class Kernel:
    """A function that Python calls: compiled for each set of types on first use, and cached.

    Arrays must be C-contiguous. Read-only ones run the same code as writable ones, and 16-bit ones
    are seen as their `stored_type`. From call to call, only the arrays' types and the values of
    `Constant`s may change the code that is needed. A named tuple's class is part of its type, so
    every caller must pass the same class.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None
        self._form_of: Callable[[tuple[Any, ...]], object] = lambda _: None  # until the first call
        self._entry_points: dict[object, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        return (self._entry_points.get(self._form_of(args)) or self.entry_point(args))(*args)

    def entry_point(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """The compiled code for arguments of these types. It does not check them again."""
        if not self._entry_points:
            self._form_of = _form_reader(args)
        form = self._form_of(args)
        if form not in self._entry_points:
            self._entry_points[form] = run_unbroken(lambda: self._compile(args))
        return self._entry_points[form]

    def _compile(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """Compile the function for these arguments, or load it, and return its entry point."""
        with global_compiler_lock, _collector_paused():
            if self._dispatcher is None:
                jit = numba.njit(nogil=True, pipeline_class=_AnnouncingCompiler, **_OPTIONS)
                self._dispatcher = jit(self._function)
                replace_cache(self._dispatcher, partial(CacheEntry, self._function))
            return self._dispatcher.compile(tuple(_type_of(arg) for arg in args))


class FixedKernel:
    """Calls a kernel whose arguments always have the same types, and looks at them only once."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.call: Callable[..., Any] = self._first_call

    def _first_call(self, *args: Any) -> Any:
        self.call = self._kernel.entry_point(args)
        return self.call(*args)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take a sixth of a compilation's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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


def _form_reader(args: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], object]:
    """Make a function that reads, from arguments like these, what decides the compiled code.

    It runs on every call of the kernel, so it is written out as one expression.
    """
    terms = []
    for i, arg in enumerate(args):
        fields = [f for f in getattr(arg, "_fields", ()) if isinstance(getattr(arg, f), np.ndarray)]
        if isinstance(arg, np.ndarray):
            terms.append(f"args[{i}].dtype")
        elif fields:
            terms += [f"args[{i}].{field}.dtype" for field in fields]
        else:
            terms.append(f"args[{i}]" if isinstance(arg, Constant) else f"type(args[{i}])")
    reader: Callable[[tuple[Any, ...]], object] = eval(f"lambda args: ({', '.join(terms)},)")
    return reader


def _type_of(arg: Any) -> Any:
    """The Numba type that the kernel is compiled for. Every array counts as writable."""
    if isinstance(arg, Constant):
        return numba.types.literal(int(arg))
    if isinstance(arg, np.ndarray):
        return numba.types.Array(numba.from_dtype(stored_type(arg.dtype)), arg.ndim, "C")
    if isinstance(arg, tuple):
        return numba.types.BaseTuple.from_types([*map(_type_of, arg)], type(arg))
    return numba.typeof(arg)
