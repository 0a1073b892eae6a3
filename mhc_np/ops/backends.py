"""The choice of a backend."""

import functools
import importlib
import sys
import warnings

import numpy as np

from mhc_np.arrays import Array
from mhc_np.backend import Backend
from mhc_np.checks import check_choice
from mhc_np.conventions import Convention
from mhc_np.kernels.runtime.threads import run_unbroken
from mhc_np.layout import Layout

REFERENCE = Backend()
_has_warned = False

# Below this much work NumPy takes a few milliseconds, and loading the kernels does not pay.
AUTO_THRESHOLD = 2**20


def select_backend(name: str, first: Array, work: int) -> Backend:
    """`first` has been taken by its `Place`. `work` counts stream values, plus `residual_work`."""
    if not isinstance(first, np.ndarray):
        return _load_gpu_kernels()
    if check_choice("backend", name, ("auto", "numpy", "numba", "cuda")) == "numba":
        return _load_kernels()
    if name == "auto" and work >= AUTO_THRESHOLD and _kernels_load():
        return _load_kernels()
    return REFERENCE


def sinkhorn_work(entries: int, convention: Convention) -> int:
    return entries * convention.iterations * 2


def residual_work(tokens: int, layout: Layout, convention: Convention) -> int:
    logits = tokens * (layout.res.stop - layout.res.start)
    return sinkhorn_work(logits, convention) if convention.residual == "sinkhorn" else logits


@functools.cache
def _load_gpu_kernels() -> Backend:
    return importlib.import_module("mhc_np.kernels.cuda.backend").CudaBackend()


@functools.cache
def _load_kernels() -> Backend:
    try:
        run_unbroken(lambda: importlib.import_module("numba"))
    except Exception as error:  # a build for another NumPy raises SystemError, among others
        raise ImportError(
            f"backend: 'numba' needs Numba, which failed to import ({error}); "
            "backend='numpy' works without it"
        ) from error
    try:
        module = run_unbroken(lambda: importlib.import_module("mhc_np.kernels.cpu.backend"))
    except Exception as error:  # Numba has moved something that the kernels use
        version = sys.modules["numba"].__version__
        raise ImportError(
            f"backend: the kernels of 'numba' failed to load with Numba {version} ({error}); "
            "install an older Numba, or use backend='numpy'"
        ) from error
    return module.CpuBackend()


@functools.cache
def _kernels_load() -> bool:
    global _has_warned
    try:
        _load_kernels()
    except ImportError as error:
        if not _has_warned:
            _has_warned = True  # first, since a filter may turn the warning into an exception
            message = f"'auto' runs the NumPy reference, which is several times slower. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return False
    return True
