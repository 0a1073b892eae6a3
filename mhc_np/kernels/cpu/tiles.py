"""Tiles: small matrices whose entries are SIMD vectors, held in registers.

Inside a kernel, tiles have ``+ - * / @`` and ``.T``, and broadcast as NumPy arrays do. Every
operation is unrolled into LLVM's portable vector instructions, in a fixed order, and works on each
lane alone. A number beside a tile takes the tile's type. `tile_memory` loads and stores them.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AttributeTemplate

Tile = Any  # for annotations: tiles exist only in compiled code

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
# The accumulators of a matrix product, LONG × SHORT, leave room for its operands: AVX-512 and Arm
# have 32 registers, and the others 16.
LONG, SHORT = (6, 4) if "+avx512f" in _FEATURES or "+neon" in _FEATURES else (4, 3)

intrinsic = extending.intrinsic(prefer_literal=True)


class TileType(types.Type):
    def __init__(self, dtype: Any, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        element = ir.FloatType() if dtype == types.float32 else ir.DoubleType()
        self._vector = element, self.lanes
        super().__init__(f"Tile({dtype}, {shape})")

    @property
    def vector(self) -> Any:
        return ir.VectorType(*self._vector)

    def pack(self, builder: Any, vectors: Any) -> Any:
        return cgutils.pack_array(builder, list(np.ravel(vectors)))

    def unpack(self, context: Any, builder: Any, value: Any, kind: Any) -> Any:
        """A tile or a number, as a NumPy matrix of LLVM vectors."""
        if not isinstance(kind, TileType):
            number = context.cast(builder, value, kind, self.dtype)
            return np.array([[splat(builder, number, self.lanes)]])
        count = math.prod(kind.shape)
        return np.reshape(cgutils.unpack_tuple(builder, value, count), kind.shape)


@extending.register_model(TileType)
class _TileModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, math.prod(tile.shape)))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), lanes)(0))


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def vector_name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _operation(emit: Callable[..., Any], shape: tuple[int, ...], *operands: Any) -> Any:
    """The signature and code generator of ``emit(builder, *matrices of vectors)``."""
    dtypes = {kind.dtype for kind in operands if isinstance(kind, TileType)}
    (dtype,) = dtypes
    result = TileType(dtype, shape)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        return result.pack(
            builder, emit(builder, *(result.unpack(context, builder, *p) for p in pairs))
        )

    return result(*operands), codegen


def _elementwise(emit: Callable[..., Any], *operands: Any) -> Any:
    def emit_all(builder: Any, *matrices: Any) -> Any:
        return np.frompyfunc(functools.partial(emit, builder), len(matrices), 1)(*matrices)

    shapes = [kind.shape for kind in operands if isinstance(kind, TileType)]
    return _operation(emit_all, np.broadcast_shapes(*shapes), *operands)


def _along_rows(emit: Callable[..., Any], tile: TileType) -> Any:
    def emit_all(builder: Any, matrix: Any) -> Any:
        return [functools.reduce(functools.partial(emit, builder), row) for row in matrix]

    return _operation(emit_all, (tile.shape[0], 1), tile)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{vector_name(a.type)}", a.type, a, b, c)


def _if_above(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return _if_above(builder, a, b, a, b)


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^k · exp(r), with k = round(x / ln 2) and a Taylor series in what is left."""
    floats = x.type
    info = np.finfo(np.float32 if floats.element == ir.FloatType() else np.float64)
    integers = ir.VectorType(ir.IntType(info.bits), floats.count)
    # Adding this rounds to an integer, and leaves k plus the exponent's bias in the last bits.
    rounder = floats(1.5 * 2.0**info.nmant + info.maxexp - 1)
    rounded = _fma(builder, x, floats(1 / math.log(2)), rounder)
    k = builder.fsub(rounded, rounder)
    r = _fma(builder, k, floats(-0.693359375), x)  # ln 2 in two parts, the first of few bits
    r = _fma(builder, k, floats(2.1219444005469057e-4), r)
    degree = 7 if info.bits == 32 else 13
    series = floats(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = _fma(builder, series, r, floats(1 / math.factorial(power)))
    two_to_k = builder.shl(builder.bitcast(rounded, integers), integers(info.nmant))
    result = builder.fmul(series, builder.bitcast(two_to_k, floats))
    return _if_above(builder, floats(info.minexp * math.log(2)), x, floats(0.0), result)


@intrinsic
def fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once where the CPU can."""
    return _elementwise(_fma, a, b, c)


@intrinsic
def if_above(typer: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a > b, and `otherwise` elsewhere, which includes NaN."""
    return _elementwise(_if_above, a, b, then, otherwise)


@intrinsic
def maximum(typer: Any, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return _elementwise(_maximum, a, b)


@intrinsic
def filled(typer: Any, like: Any, value: Any) -> Any:
    return _elementwise(lambda builder, _, number: number, like, value)


@intrinsic
def exp(typer: Any, x: Any) -> Any:
    """For x <= 0. What would be subnormal is 0."""
    return _elementwise(_exp, x)


@intrinsic
def row_sum(typer: Any, tile: Any) -> Any:
    return _along_rows(ir.IRBuilder.fadd, tile)


@intrinsic
def row_max(typer: Any, tile: Any) -> Any:
    return _along_rows(_maximum, tile)


def _matmul(a: TileType, b: TileType) -> Any:
    def dot(builder: Any, row: Any, column: Any) -> Any:
        total = builder.fmul(row[0], column[0])
        for left, right in zip(row[1:], column[1:], strict=True):
            total = _fma(builder, left, right, total)
        return total

    def emit(builder: Any, left: Any, right: Any) -> Any:
        return [dot(builder, row, column) for row in left for column in right.T]

    return _operation(emit, (a.shape[0], b.shape[1]), a, b)


def _define_operator(function: Any, define: Callable[[Any, Any], Any]) -> None:
    def result_type(a: Any, b: Any) -> Any:
        has_tile = isinstance(a, TileType) or isinstance(b, TileType)
        return define(a, b)[0].return_type if has_tile else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return define(*signature.args)[1](context, builder, signature, args)

    extending.type_callable(function)(lambda context: result_type)
    for pair in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
        extending.lower_builtin(function, *pair)(lower)


_define_operator(operator.add, functools.partial(_elementwise, ir.IRBuilder.fadd))
_define_operator(operator.sub, functools.partial(_elementwise, ir.IRBuilder.fsub))
_define_operator(operator.mul, functools.partial(_elementwise, ir.IRBuilder.fmul))
_define_operator(operator.truediv, functools.partial(_elementwise, ir.IRBuilder.fdiv))
_define_operator(operator.matmul, _matmul)


@extending.infer_getattr
class _TileAttributes(AttributeTemplate):
    key = TileType

    def resolve_T(self, tile: TileType) -> TileType:
        return TileType(tile.dtype, tile.shape[::-1])


@extending.lower_getattr(TileType, "T")
def _transpose(context: Any, builder: Any, tile: TileType, value: Any) -> Any:
    return tile.pack(builder, tile.unpack(context, builder, value, tile).T)
