"""Finds out whether the CUDA kernels can run, before any of them is imported."""

import importlib
import importlib.metadata
import re
import sys
from typing import Any

_OLDEST_CORE = 1, 3, 1  # the first that exports bfloat16


def device_type() -> Any:
    """The subclass of `Device` to use. Raises a RuntimeError that names anything missing."""
    try:
        from numba import config, cuda
    except (ImportError, OSError) as error:
        raise _missing(
            f"numba-cuda, which failed to import ({error}). Installing a PyTorch before 2.11 "
            "can cause that, by its older cuda-bindings: upgrade it, and install the extra again"
        ) from error
    except Exception as error:  # on a Python that it does not know, NotImplementedError
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        raise _missing(f"numba-cuda, which failed to import on {python} ({error!r})") from error
    if _version_of("cuda-core") < _OLDEST_CORE:  # numba-cuda alone accepts an older one
        raise _missing("cuda-core 1.3.1 or later, which the extras cuda12 and cuda13 install")
    if config.ENABLE_CUDASIM:
        return importlib.import_module("mhc_np.kernels.cuda.runtime.simulator").Simulator

    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # its type depends on the version of cuda-bindings
        raise _missing("NVIDIA's driver, and libcuda was not found") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise _missing("a GPU, and the driver sees none (see CUDA_VISIBLE_DEVICES)")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _missing(f"a working driver, and starting it gave {status.name}")
    installed, driven = driver.CUDA_VERSION // 1000, driver.cuDriverGetVersion()[1] // 1000
    if driven < installed:
        raise _missing(
            f"a driver for CUDA {installed}, which its packages are for, and this one is for "
            f"CUDA {driven} (the extra cuda12 installs those for CUDA 12)"
        )
    if not _has_nvvm(cuda.cudadrv.nvvm):
        raise _missing("the compiler NVVM, which the extras cuda12 and cuda13 install")
    return importlib.import_module("mhc_np.kernels.cuda.runtime.gpu").Gpu


def _version_of(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(package))))


def _has_nvvm(nvvm: Any) -> bool:
    try:
        return nvvm.is_available()
    except RuntimeError:  # what it does when the library is not found
        return False


def _missing(what: str) -> RuntimeError:
    return RuntimeError(f"backend: 'cuda' needs {what}; 'numba' and 'numpy' run without a GPU")
