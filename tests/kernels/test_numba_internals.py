"""If one of these fails, Numba has moved something that kernels/runtime/numba_internals.py uses."""

import ast
import importlib
import re
from pathlib import Path

import numba
import pytest

import mhc_np
from support.processes import python

PACKAGE = Path(mhc_np.__file__).parent
INTERNALS = PACKAGE / "kernels" / "runtime" / "numba_internals.py"
IMPORTED = [
    f"{node.module}:{alias.name}"
    for node in ast.parse(INTERNALS.read_text("utf-8")).body
    if isinstance(node, ast.ImportFrom) and node.module.startswith("numba")
    for alias in node.names
]
USED = [
    "numba.core.serialize:dumps",
    "numba.core.caching:CompileResultCacheImpl.locator",
    "numba.core.caching:CompileResultCacheImpl.reduce",
    "numba.core.caching:CompileResultCacheImpl.rebuild",
    "numba.core.caching:NullCache.load_overload",
    "numba.core.caching:NullCache.save_overload",
    "numba.core.codegen:CPUCodegen.magic_tuple",
    "numba.core.codegen:JITCodeLibrary.add_ir_module",
    "numba.core.codegen:JITCodeLibrary._optimize_functions",
    "numba.core.codegen:JITCodeLibrary._optimize_final_module",
    "numba.core.codegen:JITCodeLibrary._get_module_for_linking",
    "numba.core.compiler:Compiler.define_pipelines",
    "numba.core.base:BaseContext.refresh",
]


@pytest.mark.parametrize("name", IMPORTED + USED)
def test_it_is_still_there(name):
    module, _, path = name.partition(":")
    value = importlib.import_module(module)
    for attribute in path.split("."):
        assert hasattr(value, attribute), f"Numba {numba.__version__} has no {name}"
        value = getattr(value, attribute)


def test_a_dispatcher_still_keeps_its_cache_where_we_put_ours():
    assert hasattr(numba.njit(lambda: 0)._cache, "load_overload")


def test_no_other_module_imports_them():
    pattern = re.compile(r"^\s*(from|import) numba\.(core|np)\b|\._cache\b", re.MULTILINE)
    users = [path for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text("utf-8"))]
    assert users == [INTERNALS]


def test_when_one_has_moved_auto_warns_once_and_the_named_backend_raises():
    output = python("""
        import warnings, numba.core.cgutils, numpy as np, mhc_np
        del numba.core.cgutils.pack_array
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *rest: print("warning:", message)
        for _ in range(2):
            assert mhc_np.aggregate(np.ones((64, 4, 4096)), np.ones(4)).max() == 4
        try:
            mhc_np.sinkhorn([[0]], backend="numba")
        except ImportError as error:
            print("error:", error)
    """)
    warning, error = output.splitlines()
    assert re.match(r"warning: 'auto' runs the NumPy reference.*pack_array", warning)
    assert re.match(rf"error: .*failed to load with Numba {numba.__version__}", error)
