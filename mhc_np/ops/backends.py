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
_NAMES = "auto", "numpy", "numba", "cuda"

# Below this much work NumPy takes a few milliseconds, and loading the kernels does not pay.
AUTO_THRESHOLD = 2**20
_LEAST_WORK = 10_000  # that a call counts as, for the time of its Python

_kernels: Backend | None = None  # once they are loaded
_reference_work = 0  # that "auto" has run without them
_has_warned = False


def select_backend(name: str, first: Array, work: int | None) -> Backend:
    """`first` has been taken by its `Place`.

    `work` counts stream values, plus `residual_work`. It is None if the kernels would be no faster.
    """
    global _reference_work
    if not isinstance(first, np.ndarray):
        return _load_gpu_kernels()
    if check_choice("backend", name, _NAMES) == "numba":
        return _kernels or _load_kernels()
    if name == "numpy" or work is None:
        return REFERENCE
    if _kernels is None:
        _reference_work += max(work, _LEAST_WORK)
        if _reference_work >= AUTO_THRESHOLD and not _has_warned:
            _try_kernels()
    return _kernels or REFERENCE


def loaded_kernels(name: str, first: Array) -> Backend | None:
    """What `select_backend` will choose for any work, if that is known without counting it."""
    if type(first) is not np.ndarray:
        return _load_gpu_kernels()
    wants_kernels = type(name) is str and name in ("auto", "numba")
    return _kernels if wants_kernels else None


def sinkhorn_work(entries: int, convention: Convention) -> int:
    return entries * convention.iterations * 2


def residual_work(tokens: int, layout: Layout, convention: Convention) -> int:
    logits = tokens * (layout.res.stop - layout.res.start)
    return sinkhorn_work(logits, convention) if convention.residual == "sinkhorn" else logits


@functools.cache
def _load_gpu_kernels() -> Backend:
    return importlib.import_module("mhc_np.kernels.cuda.backend").CudaBackend()


def _load_kernels() -> Backend:
    global _kernels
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
    _kernels = module.CpuBackend()
    return _kernels


def _try_kernels() -> None:
    global _has_warned
    try:
        _load_kernels()
    except ImportError as error:
        _has_warned = True  # first, since a filter may turn the warning into an exception
        message = f"'auto' runs the NumPy reference, which is several times slower. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
