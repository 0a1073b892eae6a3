"""Chooses the backend of a call, and loads the kernels on first use."""

import functools
import importlib
import os
import sys
import warnings
from types import ModuleType

import numpy as np

from mhc_np.arrays import Array
from mhc_np.backend import Backend
from mhc_np.checks import check_choice
from mhc_np.conventions import Convention, built_in_residual
from mhc_np.kernels.runtime.threads import run_unbroken
from mhc_np.reference.residuals.birkhoff import COST_IN_STEPS

REFERENCE = Backend()
_HOST_NAMES = "auto", "numpy", "numba"
_NAMES = *_HOST_NAMES, "cuda"

# Below these sizes "auto" runs the reference, so that a small call does not wait for the compiler.
REAL_WIDTH = 512  # channels, at any number of tokens
MANY_VALUES = 2**18  # in all of x, if its streams are narrower than that
MANY_STEPS = 2**18  # of a residual: its logits, times the normalisations that each goes through

_VARIABLE = "MHC_NP_BACKEND"
_setting = os.environ.get(_VARIABLE) or "auto"
_kernels: Backend | None = None  # once they are loaded
_has_warned = False


def set_backend(name: str) -> None:
    """Choose what ``backend="auto"`` means for arrays on the host, in the whole process.

    Parameters
    ----------
    name : {"auto", "numpy", "numba"}
        ``"numba"`` suits a loop of small calls, and ``"numpy"`` never compiles. ``"auto"`` goes by
        the size of each call. A call that names its own backend gets that one.
    """
    global _setting
    _setting = check_choice("name", name, _HOST_NAMES)


def get_backend() -> str:
    """Return the name that `set_backend` set. At first it is ``MHC_NP_BACKEND``, or "auto"."""
    return check_choice(_VARIABLE, _setting, _HOST_NAMES)


def select_backend(name: str, first: Array, wants_kernels: bool) -> Backend:
    """Return the backend of that name. "auto" takes the CPU kernels if `wants_kernels`.

    `first` is an array of the call that its `Place` has taken. If it lies on a GPU, the backend is
    "cuda".
    """
    if not isinstance(first, np.ndarray):
        return _load_gpu_kernels()
    return _select_on_host(check_choice("backend", name, _NAMES), wants_kernels)


def select_kernels(name: str, module: str, wants_kernels: bool) -> ModuleType | None:
    """Return that module of `kernels.cpu`, or None if the call is to run its reference.

    This is for functions outside the layer, which run on the host alone.
    """
    check_choice("backend", name, _HOST_NAMES)
    if _select_on_host(name, wants_kernels) is REFERENCE:
        return None
    return _import_kernels(module)


def select_for_streams(name: str, x: Array, n: int) -> Backend:
    """Choose the backend by the size of the streams.

    Every function of the same streams gets the same backend, so that their results fit together.
    """
    tokens, _, width = x.shape
    return select_backend(name, x, width >= REAL_WIDTH or tokens * n * width >= MANY_VALUES)


def has_many_steps(logits: int, convention: Convention, is_sinkhorn: bool) -> bool:
    """True if constraining that many residual logits is enough work for the kernels."""
    others = COST_IN_STEPS if built_in_residual(convention) == "birkhoff" else 1
    return logits * (2 * convention.iterations if is_sinkhorn else others) >= MANY_STEPS


def _select_on_host(name: str, wants_kernels: bool) -> Backend:
    if name == "auto" and _setting != "auto":
        name = get_backend()
    if name == "numba":
        return _kernels or _load_kernels()
    if name == "numpy" or not wants_kernels:
        return REFERENCE
    if _kernels is None and not _has_warned:
        _try_kernels()
    return _kernels or REFERENCE


@functools.cache
def _import_kernels(module: str) -> ModuleType:
    return run_unbroken(lambda: importlib.import_module(f"mhc_np.kernels.cpu.{module}"))


@functools.cache
def _load_gpu_kernels() -> Backend:
    return importlib.import_module("mhc_np.kernels.cuda.backend").CudaBackend()


def _load_kernels() -> Backend:
    """Import the CPU kernels, or raise an ImportError that says what to do."""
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
    """Load the CPU kernels for "auto". If that fails, warn instead of raising."""
    global _has_warned
    try:
        _load_kernels()
    except ImportError as error:
        _has_warned = True  # first, since a filter may turn the warning into an exception
        message = f"'auto' runs the NumPy reference, which is several times slower. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
