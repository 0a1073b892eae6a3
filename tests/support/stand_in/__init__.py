"""A stand-in for NVIDIA's driver, which runs the compiled kernels on the CPU.

All above the driver is real: the package, numba-cuda, NVVM, the assembler and cuda-core. The
stand-in interprets the PTX from which each cubin was assembled, one thread at a time. A launch
fails, with the reason on stderr, at a race, a misaligned access or one out of bounds.

| file | job |
|---|---|
| driver.c | the functions of libcuda |
| streams.c | the order of work |
| threads.c, instructions.c | running a launch |
| memory.c | allocations, and races in them |
| ptx.py | reading PTX |
"""

import ctypes
import functools
import importlib.metadata
import subprocess
import tempfile
from pathlib import Path

from support.stand_in.ptx import Kernel, read_kernel

_kernels = []  # the driver points into them


@functools.cache
def install():
    """Load the stand-in, and return it. Call it before anything has loaded the real driver."""
    driver = _build()
    from mhc_np.kernels.cuda.runtime import compiler, gpu

    compiler.compile_ptx = _kept_on_disk(compiler.compile_ptx)
    load_cubin = gpu.Gpu._load

    def load(device, kernel, args):
        loaded = load_cubin(device, kernel, args)
        ptx = compiler.compile_ptx(kernel, args, tuple(device.gpu.compute_capability))
        _kernels.append(read_kernel(kernel.name, ptx, driver))
        ctypes.cast(int(loaded.handle), ctypes.POINTER(Kernel))[0] = _kernels[-1]
        return loaded

    gpu.Gpu._load = load
    return driver


def set_idle(is_idle):
    """While it is idle, kernels are compiled and launched, but do nothing."""
    ctypes.c_bool.in_dll(install(), "is_idle").value = is_idle


def instruction_count():
    """How many PTX instructions all threads have run so far, but for moves."""
    return ctypes.c_uint64.in_dll(install(), "instruction_count").value


def _build():
    from cuda.bindings.driver import CUDA_VERSION

    exact = "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"
    as_libcuda = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"
    sources = Path(__file__).parent.glob("*.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        flags = "-O1", f"-DDRIVER_VERSION={CUDA_VERSION}", *exact, *as_libcuda
        subprocess.run(["cc", *flags, *sources, "-lm", "-o", library], check=True)
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _kept_on_disk(compile_ptx):
    """The package's cache keeps only the cubin, and compiling is most of the tests' time."""
    from mhc_np.kernels.cuda.runtime.compiler import type_of
    from mhc_np.kernels.runtime.cache import CacheEntry

    versions = [importlib.metadata.version(name) for name in ("numba-cuda", "cuda-bindings")]

    def cached(kernel, args, capability):
        types = [str(type_of(arg)) for arg in args]
        entry = CacheEntry(kernel.function, "PTX", types, capability, versions)
        if not (ptx := entry.read()):
            entry.write(ptx := compile_ptx(kernel, args, capability).encode())
        return ptx.decode()

    return cached
