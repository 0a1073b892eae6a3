"""Room for tiles that do not fit in the registers."""

from typing import Any

import numpy as np
from numba import types

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.runtime import numba_internals as internals

_INDEX = internals.intp_t


def workspace(vectors: int) -> Array:
    """Room for that many vectors, for Python to hand to a kernel. It has one to spare."""
    return np.empty((vectors + 1) * VECTOR_BYTES, np.uint8)


@intrinsic
def carve(typer: Any, room: Any, like: Any, rows: Any, vectors: Any) -> Any:
    """An aligned matrix at the start of a `workspace`, and the room that is left after it."""
    matrix = types.Array(types.float64 if like.dtype == types.float64 else types.float32, 2, "C")
    itemsize, results = matrix.dtype.bitwidth // 8, types.Tuple([matrix, room])

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = context.make_array(room)(context, builder, args[0])
        row_bytes = builder.mul(args[3], _INDEX(VECTOR_BYTES))
        size = builder.mul(args[2], row_bytes)
        if context.enable_boundscheck:
            last = builder.add(size, _INDEX(VECTOR_BYTES - 1))
            internals.get_item_pointer(context, builder, room, rest, [last], boundscheck=True)

        misplaced = builder.neg(builder.ptrtoint(rest.data, _INDEX))
        start = builder.gep(rest.data, [builder.and_(misplaced, _INDEX(VECTOR_BYTES - 1))])
        array = context.make_array(matrix)(context, builder)
        shape = [args[2], builder.sdiv(row_bytes, _INDEX(itemsize))]
        data, strides = builder.bitcast(start, array.data.type), [row_bytes, _INDEX(itemsize)]
        internals.populate_array(array, data, shape, strides, itemsize, None)

        rest.data = builder.gep(rest.data, [size])
        left = builder.sub(builder.extract_value(rest.shape, 0), size)
        rest.shape = builder.insert_value(rest.shape, left, 0)
        return context.make_tuple(builder, results, [array._getvalue(), rest._getvalue()])

    return results(room, like, types.intp, types.intp), codegen


@helper
def clear(matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


@intrinsic
def slots(typer: Any, like: Any, count: Any) -> Any:
    """Room on the stack for `count` tiles of one type, to be indexed. Indices are not checked."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return internals.alloca_once(builder, context.get_value_type(like), count.literal_value)

    return types.CPointer(like)(like, count), codegen
