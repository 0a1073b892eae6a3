"""Tiles: small matrices held in registers. On a CPU each entry is a SIMD vector.

Inside a kernel, tiles have ``+ - * / @`` and ``.T``, and broadcast as NumPy arrays do. Every
operation is unrolled, in a fixed order, and works on each lane alone. A number beside a tile takes
the tile's type, so no literal widens float32 code.

Compiled kernels run the code from `llvm` in place of the bodies below. In the CUDA simulator the
bodies run, and a tile is a NumPy matrix.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending

from mhc_np.kernels.runtime.numba_internals import HelperCompiler
from mhc_np.kernels.tile import llvm as code
from mhc_np.kernels.tile.llvm import along_rows, compiled_by, elementwise

Tile = Any


def portable(function: Any) -> Any:
    """Decorate a function of tiles, so that the kernels of both backends can call it."""
    on_cpu = {"forceinline": True, "pipeline_class": HelperCompiler}  # which compiles sooner
    extending.overload(function, on_cpu, strict=False, target="cpu")(lambda *_: function)
    return extending.register_jitable(forceinline=True)(function)


@compiled_by(elementwise(code.fma))
def fma(a: Tile, b: Tile, c: Tile) -> Tile:
    """a·b + c, rounded once where the processor can."""
    return a * b + c


@compiled_by(code.product)
def add_product(a: Tile, b: Tile, c: Tile) -> Tile:
    """a @ b + c, with the terms added to c in order."""
    return a @ b + c


@compiled_by(elementwise(code.if_above))
def if_above(a: Tile, b: Tile, then: Tile, otherwise: Tile) -> Tile:
    """`then` where a > b, and `otherwise` elsewhere, including where a or b is NaN."""
    return np.asarray(np.where(a > b, then, otherwise), np.result_type(a, b, then, otherwise))


@compiled_by(elementwise(code.maximum))
def maximum(a: Tile, b: Tile) -> Tile:
    """The larger of a and b, entry by entry. Where either is NaN, the result is b."""
    return if_above(a, b, a, b)


@compiled_by(elementwise(lambda builder, like, value: value))
def filled(like: Tile, value: Any) -> Tile:
    """A tile of the shape and type of `like`, with `value` in every entry."""
    return np.full_like(like, value)


@compiled_by(along_rows(ir.IRBuilder.fadd))
def row_sum(tile: Tile) -> Tile:
    return tile.sum(1, keepdims=True)


@compiled_by(along_rows(code.maximum))
def row_max(tile: Tile) -> Tile:
    return tile.max(1, keepdims=True)


@compiled_by(elementwise(code.absolute))
def absolute(x: Tile) -> Tile:
    return np.abs(x)


@compiled_by(elementwise(code.sqrt))
def sqrt(x: Tile) -> Tile:
    return np.sqrt(x)


@compiled_by(elementwise(code.exp))
def exp(x: Tile) -> Tile:
    """e^x, for x < 80. A result that would be subnormal is 0."""
    return _flush_subnormals(np.exp(x))


@compiled_by(elementwise(code.nearest_integer))
def nearest_integer(x: Tile) -> Tile:
    """Round x to a whole number, still as a float. |x| must be below 2²²."""
    return np.rint(x)


@compiled_by(elementwise(code.power_of_two))
def power_of_two(k: Tile) -> Tile:
    """2^k, for k whole or −inf. It must not overflow, and a result that would be subnormal is 0."""
    return _flush_subnormals(np.exp2(k))


@compiled_by(elementwise(code.mantissa))
def mantissa(x: Tile) -> Tile:
    """The m in [1, 2) for which x = m · 2^exponent(x). x must be positive and normal."""
    return 2 * np.frexp(x)[0]


@compiled_by(elementwise(code.exponent))
def exponent(x: Tile) -> Tile:
    """floor(log2 x), as a float. x must be positive and normal."""
    return (np.frexp(x)[1] - 1).astype(x.dtype)


def _flush_subnormals(x: Tile) -> Tile:
    return np.where(x < np.finfo(x.dtype).tiny, 0, x)
