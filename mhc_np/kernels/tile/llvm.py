"""Generates the LLVM code of tile arithmetic, for CPUs and GPUs alike.

`arithmetic` says what each operation computes. A function here that takes a `builder` emits
instructions for one entry of a tile. `elementwise` and `along_rows` extend it to whole tiles, as a
`Definition`, and `compiled_by` registers that with Numba.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import extending, types

from mhc_np.kernels.runtime import numba_internals as internals

Function = TypeVar("Function", bound=Callable[..., Any])
# Takes the types of the arguments, and returns a signature and a code generator, or None.
Definition = Callable[..., Any]

# ln 2 as a sum of two floats. The first has few bits, so that k · LN2_HIGH is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4
# For each width of float, where exp's Taylor series ends: the next term is below one rounding.
_EXP_DEGREE = {32: 7, 64: 13}


class TileType(types.Type):
    """The Numba type of a tile. Its entries are vectors, or plain numbers if `lanes` is 1."""

    def __init__(self, dtype: Any, shape: tuple[int, ...], lanes: int) -> None:
        self.dtype, self.shape, self.lanes = dtype, shape, lanes
        super().__init__(f"Tile({dtype}, {shape}, {lanes})")

    @property
    def vector(self) -> Any:
        """The LLVM type of one entry."""
        element = ir.FloatType() if self.dtype == types.float32 else ir.DoubleType()
        return element if self.lanes == 1 else ir.VectorType(element, self.lanes)

    def reshaped(self, *shape: int) -> "TileType":
        return TileType(self.dtype, shape, self.lanes)

    def pack(self, builder: Any, vectors: Any) -> Any:
        """Make a tile of the LLVM values of its entries."""
        return internals.pack_array(builder, list(np.ravel(vectors)))

    def unpack(self, context: Any, builder: Any, value: Any, kind: Any) -> Any:
        """Split a tile, or a number, of Numba type `kind` into a NumPy matrix of LLVM values."""
        if not isinstance(kind, TileType):
            number = context.cast(builder, value, kind, self.dtype)
            return np.array([[splat(builder, number, self.lanes)]])
        count = math.prod(kind.shape)
        return np.reshape(internals.unpack_tuple(builder, value, count), kind.shape)


@extending.register_model(TileType)
class _TileModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, math.prod(tile.shape)))


def compiled_by(define: Definition, *kinds: Any) -> Callable[[Function], Function]:
    """A decorator: in kernels, calls of the function compile to the code that `define` gives.

    Each of `kinds` is a pattern of argument types for which that holds. The default is any
    arguments.
    """

    class Template(internals.AbstractTemplate):
        prefer_literal = True

        def generic(self, args: Any, keywords: Any) -> Any:
            definition = define(*args)
            return definition and definition[0]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return define(*signature.args)[1](context, builder, signature, args)

    def register(function: Function) -> Function:
        Template.key = staticmethod(function)
        internals.infer_global(function, types.Function(Template))
        for pattern in kinds or [(types.VarArg(types.Any),)]:
            extending.lower_builtin(function, *pattern)(lower)
        return function

    return register


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """Emit a vector with `scalar` in each of its lanes."""
    if lanes == 1:
        return scalar
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), lanes)(0))


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, whose return type is `result`."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(internals.get_or_insert_function(builder.module, kind, name), args)


def type_name(kind: Any) -> str:
    """The suffix that names an LLVM type in an intrinsic's name, such as "f32" or "v8f32"."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def in_lanes_of(value: Any, element: Any) -> Any:
    """The LLVM type that has `element` in each lane of `value`."""
    vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if vector else element


def operation(emit: Callable[..., Any], shape: tuple[int, ...], *operands: Any) -> Any:
    """The signature and the code generator of an operation whose result is a tile of `shape`.

    ``emit(builder, *matrices)`` gets each operand as a matrix of LLVM values, and returns the
    result's entries.
    """
    (result,) = {kind.reshaped(*shape) for kind in operands if isinstance(kind, TileType)}
    operands = tuple(map(types.unliteral, operands))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        matrices = (result.unpack(context, builder, *pair) for pair in pairs)
        return result.pack(builder, emit(builder, *matrices))

    return result(*operands), codegen


def elementwise(emit: Callable[..., Any]) -> Definition:
    """Define the operation that applies `emit` entry by entry, with broadcasting."""

    def emit_all(builder: Any, *matrices: Any) -> Any:
        return np.frompyfunc(functools.partial(emit, builder), len(matrices), 1)(*matrices)

    def define(*operands: Any) -> Any:
        shapes = [kind.shape for kind in operands if isinstance(kind, TileType)]
        return operation(emit_all, np.broadcast_shapes(*shapes), *operands) if shapes else None

    return define


def along_rows(emit: Callable[..., Any]) -> Definition:
    """Define the operation that reduces each row with `emit`, from left to right."""

    def emit_all(builder: Any, matrix: Any) -> Any:
        return [functools.reduce(functools.partial(emit, builder), row) for row in matrix]

    return lambda tile: operation(emit_all, (tile.shape[0], 1), tile)


def product(a: Any, b: Any, *addend: Any) -> Any:
    """The definition of a @ b, added to a third tile if there is one."""

    def emit(builder: Any, left: Any, right: Any, total: Any = None) -> Any:
        sums = []
        for i, j in np.ndindex(a.shape[0], b.shape[1]):
            pairs = list(zip(left[i], right[:, j], strict=True))
            entry = builder.fmul(*pairs.pop(0)) if total is None else total[i, j]
            for pair in pairs:
                entry = fma(builder, *pair, entry)
            sums.append(entry)
        return sums

    if not (isinstance(a, TileType) and isinstance(b, TileType)):
        return None
    return operation(emit, (a.shape[0], b.shape[1]), a, b, *addend)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    # Every GPU has the instruction. A CPU without it would call a slow routine for llvm.fma.
    name = "fmuladd" if isinstance(a.type, ir.VectorType) else "fma"
    return call_llvm(builder, f"llvm.{name}.{type_name(a.type)}", a.type, a, b, c)


def absolute(builder: Any, x: Any) -> Any:
    info, integers = _float_format(x)  # NVVM has no llvm.fabs
    unsigned = builder.and_(builder.bitcast(x, integers), integers((1 << info.bits - 1) - 1))
    return builder.bitcast(unsigned, x.type)


def sqrt(builder: Any, x: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.{type_name(x.type)}", x.type, x)


def if_above(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


def maximum(builder: Any, a: Any, b: Any) -> Any:
    return if_above(builder, a, b, a, b)


def exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^k · exp(r), with k = round(x / ln 2) and a Taylor series in what is left."""
    floats, (info, _) = x.type, _float_format(x)
    rounded = fma(builder, x, floats(1 / math.log(2)), _rounding_constant(x))
    k = builder.fsub(rounded, _rounding_constant(x))
    r = fma(builder, k, floats(-LN2_LOW), fma(builder, k, floats(-LN2_HIGH), x))
    degree = _EXP_DEGREE[info.bits]
    series = floats(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = fma(builder, series, r, floats(1 / math.factorial(power)))
    result = builder.fmul(series, _as_exponent(builder, rounded))
    return if_above(builder, floats(info.minexp * math.log(2)), x, floats(0.0), result)


def nearest_integer(builder: Any, x: Any) -> Any:
    return builder.fsub(builder.fadd(x, _rounding_constant(x)), _rounding_constant(x))


def power_of_two(builder: Any, k: Any) -> Any:
    clamped = maximum(builder, k, k.type(float(_float_format(k)[0].minexp - 1)))
    return _as_exponent(builder, builder.fadd(clamped, _rounding_constant(k)))


def mantissa(builder: Any, x: Any) -> Any:
    info, integers = _float_format(x)
    fraction = builder.and_(builder.bitcast(x, integers), integers((1 << info.nmant) - 1))
    return builder.bitcast(builder.or_(fraction, integers(info.maxexp - 1 << info.nmant)), x.type)


def exponent(builder: Any, x: Any) -> Any:
    """Emit floor(log2 x) as a float, with no conversion from an integer.

    The exponent's bits become the last bits of a float so large that they count as units.
    Subtracting that float and the bias leaves the exponent.
    """
    info, integers = _float_format(x)
    field = builder.lshr(builder.bitcast(x, integers), integers(info.nmant))
    large = builder.or_(field, integers(info.maxexp - 1 + info.nmant << info.nmant))
    return builder.fsub(builder.bitcast(large, x.type), x.type(2.0**info.nmant + info.maxexp - 1))


def _float_format(x: Any) -> tuple[Any, Any]:
    """NumPy's `finfo` for the floats in x, and the LLVM integer type of the same size and lanes."""
    single = getattr(x.type, "element", x.type) == ir.FloatType()
    info = np.finfo(np.float32 if single else np.float64)
    return info, in_lanes_of(x, ir.IntType(info.bits))


def _rounding_constant(x: Any) -> Any:
    """The constant whose addition rounds x to an integer k.

    The last bits of the sum then hold k plus the exponent's bias, ready for `_as_exponent`.
    """
    info, _ = _float_format(x)
    return x.type(1.5 * 2.0**info.nmant + info.maxexp - 1)


def _as_exponent(builder: Any, rounded: Any) -> Any:
    """Emit 2^k, from the sum of k and the `_rounding_constant`."""
    info, integers = _float_format(rounded)
    shifted = builder.shl(builder.bitcast(rounded, integers), integers(info.nmant))
    return builder.bitcast(shifted, rounded.type)


_PAIRS = (TileType, TileType), (TileType, types.Number), (types.Number, TileType)
compiled_by(elementwise(ir.IRBuilder.fadd), *_PAIRS)(operator.add)
compiled_by(elementwise(ir.IRBuilder.fsub), *_PAIRS)(operator.sub)
compiled_by(elementwise(ir.IRBuilder.fmul), *_PAIRS)(operator.mul)
compiled_by(elementwise(ir.IRBuilder.fdiv), *_PAIRS)(operator.truediv)
compiled_by(product, _PAIRS[0])(operator.matmul)


@extending.infer_getattr
class _TileAttributes(internals.AttributeTemplate):
    key = TileType

    def resolve_T(self, tile: TileType) -> TileType:
        return tile.reshaped(*tile.shape[::-1])


@extending.lower_getattr(TileType, "T")
def _transpose(context: Any, builder: Any, tile: TileType, value: Any) -> Any:
    return tile.pack(builder, tile.unpack(context, builder, value, tile).T)
