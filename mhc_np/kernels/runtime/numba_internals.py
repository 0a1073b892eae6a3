"""Gathers all that the kernels use of Numba which Numba does not document as public.

tests/kernels/test_numba_internals.py names what has moved when a new Numba breaks this module.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import config, serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.cgutils import (
    alloca_once,
    get_item_pointer,
    get_item_pointer2,
    get_or_insert_function,
    intp_t,
    pack_array,
    unpack_tuple,
    voidptr_t,
)
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.np.arrayobj import populate_array

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "HelperCompiler",
    "KernelCompiler",
    "alloca_once",
    "cache_folder",
    "get_host_cpu_features",
    "get_item_pointer",
    "get_item_pointer2",
    "get_or_insert_function",
    "global_compiler_lock",
    "infer_global",
    "intp_t",
    "pack_array",
    "populate_array",
    "replace_cache",
    "unpack_tuple",
    "voidptr_t",
]

# These work on closures and on whole arrays, and kernels have no use for either.
_IDLE_PASSES = "inline_closure_likes", "nopython_rewrites"


def cache_folder(function: Callable[..., Any]) -> Path | None:
    """Where Numba would cache `function`, or None if it finds no folder that it may write to."""
    try:
        return Path(CompileResultCacheImpl(function).locator.get_cache_path())
    except RuntimeError:
        return None


def replace_cache(dispatcher: Any, entry_of: Callable[..., Any]) -> None:
    """Keep what `dispatcher` compiles in ``entry_of(*recipe)``, which has `read` and `write`."""
    if cache_folder(dispatcher.py_func):
        dispatcher._cache = _Cache(dispatcher.py_func, entry_of)


class _Library(JITCodeLibrary):
    """Optimises each function only lightly, since the kernel is optimised again as a whole."""

    def _optimize_functions(self, module: Any) -> None:
        level, config.OPT = config.OPT, min(config.OPT, 1)  # no one else compiles meanwhile
        try:
            super()._optimize_functions(module)
        finally:
            config.OPT = level


class _KernelLibrary(_Library):
    """Holds a kernel's code, and keeps LLVM from unrolling its loops."""

    def add_ir_module(self, module: Any) -> None:
        # Tiles fill the registers already. Unrolled, their loops spill, and compile for longer.
        # This cannot wait for the parsed module: there, Numba 0.61 misplaces the attribute.
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.add("optsize")
        super().add_ir_module(module)


class _HelperLibrary(_Library):
    """Holds a helper's code for callers to inline, and makes no machine code of it."""

    def _optimize_final_module(self) -> None:
        # Each caller inlines and optimises a copy, so machine code made here would never run.
        self._finalized = True
        self._get_module_for_linking()  # which keeps that copy
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class KernelCompiler(Compiler):
    """Numba's usual pipeline, compiling into a library of `library_type`."""

    library_type: Any = _KernelLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
        return [pipeline]


class HelperCompiler(KernelCompiler):
    """The pipeline for functions that only kernels call."""

    library_type = _HelperLibrary


class _Cache(NullCache):
    """Lets a Numba dispatcher load and save its code through `entry_of`."""

    def __init__(self, function: Callable[..., Any], entry_of: Callable[..., Any]) -> None:
        self._format, self._entry_of = CompileResultCacheImpl(function), entry_of

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        payload = self._entry_of(str(signature), context.codegen().magic_tuple()).read()
        return payload and self._format.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        payload = serialize.dumps(self._format.reduce(compiled))
        self._entry_of(str(signature), compiled.codegen.magic_tuple()).write(payload)
