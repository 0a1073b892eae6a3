"""Compiles a kernel for its arguments, to a cubin. Nothing here needs a GPU."""

import contextlib
import importlib.metadata
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import config, cuda, types

from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.llvm import matrix_type
from mhc_np.kernels.runtime.cache import CacheEntry
from mhc_np.kernels.tile.halves import stored_type

# Decorates a function that kernels call. Unlike a `portable` one, it may use `cuda`.
device_function = cuda.jit(device=True, **{} if config.ENABLE_CUDASIM else {"forceinline": True})

Grid = tuple[int, ...]
_LARGEST_GRID = 2**31 - 1, 65535, 65535  # CUDA's limit
# The threads in a block, if each takes one token. Small blocks spread few tokens over a whole GPU.
TOKEN_THREADS = 32


class Constant(int):
    """An argument whose value is compiled into the kernel."""


class Kernel:
    """A function that runs on the GPU, as ``kernel(grid, threads, *arguments)``.

    The first argument is an array, and gives the device. The kernel sees each array as a matrix,
    with all axes but the last joined, and a list of arrays as a table of matrices. A None argument
    removes the branches that test for it. Floats must be NumPy's, so that none widens the kernel.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.lstrip('_')}"

    def __call__(self, grid: Grid, threads: int, *args: Any) -> None:
        if max(grid) > _LARGEST_GRID[1] and any(map(operator.gt, grid, _LARGEST_GRID)):
            raise ValueError(
                f"backend: 'cuda' takes at most {_LARGEST_GRID} blocks of work at once, and "
                f"arrays of this shape need {grid}"
            )
        if all(grid):
            device = args[0].device
            if device.recorded is not None:
                device.recorded.append((self, grid, threads, args))
            device.launch(self, grid, threads, args)


class Cubin(NamedTuple):
    """A compiled kernel: the name of its entry point, and its machine code."""

    entry: str
    code: bytes


def blocks(count: int, each: int) -> int:
    """The number of blocks of `each` items that cover `count` items."""
    return -(-count // each)


def for_each_token(kernel: Kernel, *args: Any) -> None:
    """Launch a thread for each entry along the first axis of the first argument."""
    kernel((blocks(len(args[0]), TOKEN_THREADS),), TOKEN_THREADS, *args)


def unpack(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Split a kernel's arguments into its signature and the values of its parameters.

    The signature is a hashable key of all that the compiled code depends on. An array gives three
    parameters: its address, rows and columns. A list of arrays stays whole, as one.
    """
    signature: list[Any] = []
    parameters: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is DeviceArray:
            signature.append(arg.dtype)
            parameters += arg.address, arg.rows, arg.columns
        elif kind is Constant:
            signature.append(arg)
            parameters.append(arg)
        elif kind is list:
            signature.append((list, arg[0].dtype))
            parameters.append(arg)
        elif isinstance(arg, tuple):
            signature.append((kind, len(arg), type(arg[-1])))
            parameters += arg
        else:
            signature.append((kind,))  # in a tuple, or np.float32 would equal an array's dtype
            parameters.append(0 if arg is None else arg)
    return tuple(signature), parameters


def type_of(arg: Any) -> Any:
    """The Numba type as which a kernel receives this argument."""
    if isinstance(arg, DeviceArray):
        return matrix_type(numba.from_dtype(stored_type(arg.dtype)))
    if isinstance(arg, Constant):
        return types.literal(int(arg))
    return types.CPointer(type_of(arg[0])) if isinstance(arg, list) else numba.typeof(arg)


def compile_ptx(kernel: Kernel, args: tuple[Any, ...], capability: tuple[int, int]) -> str:
    with _with_row_stack():
        return cuda.compile_ptx(kernel.function, tuple(map(type_of, args)), cc=capability)[0]


def link(ptx: str, capability: tuple[int, int], **options: Any) -> tuple[Cubin, str]:
    """Assemble PTX for a GPU of that compute capability. Returns the cubin and the log."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    settings = LinkerOptions(arch="sm_{}{}".format(*capability), **options)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=settings)
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return Cubin(entry, bytes(linker.link("cubin").code)), linker.get_info_log()


def compile_cubin(kernel: Kernel, args: tuple[Any, ...], capability: tuple[int, int]) -> Cubin:
    """Compile a kernel for these arguments, or read it from the disk cache."""
    versions = [importlib.metadata.version(name) for name in ("numba-cuda", "cuda-bindings")]
    entry = CacheEntry(kernel.function, [str(type_of(arg)) for arg in args], capability, versions)
    if stored := entry.read():
        name, _, code = stored.partition(b"\0")
        return Cubin(name.decode(), code)
    cubin, _ = link(compile_ptx(kernel, args, capability), capability)
    entry.write(cubin.entry.encode() + b"\0" + cubin.code)
    return cubin


@contextlib.contextmanager
def _with_row_stack() -> Iterator[None]:
    """Provide np.row_stack for a while: numba-cuda 0.30 looks it up, and NumPy 2.5 has none."""
    names = vars(np)
    missing = "row_stack" not in names
    names.setdefault("row_stack", np.vstack)
    try:
        yield
    finally:
        if missing:
            names.pop("row_stack", None)
