"""Provides scratch memory, for the tiles that do not fit in the registers."""

from typing import Any

import numpy as np
from numba import types

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.buffers import LEAST_LENT, aligned
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.memory import INDEX
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.runtime import numba_internals as internals

_BYTE = np.dtype(np.uint8)


def workspace(vectors: int) -> Array:
    """Allocate that many vectors of scratch for a kernel. One more allows for alignment."""
    size = (vectors + 1) * VECTOR_BYTES
    return np.empty(size, _BYTE) if size < LEAST_LENT else aligned((size,), _BYTE)


@intrinsic
def carve(typer: Any, scratch: Any, like: Any, rows: Any, vectors: Any) -> Any:
    """Cut an aligned matrix from the start of `scratch`. Returns it and the scratch that is left.

    The matrix has `rows` rows of `vectors` vectors, of the float type that `like` is computed in.
    """
    matrix = types.Array(types.float64 if like.dtype == types.float64 else types.float32, 2, "C")
    itemsize, results = matrix.dtype.bitwidth // 8, types.Tuple([matrix, scratch])

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = context.make_array(scratch)(context, builder, args[0])
        row_bytes = builder.mul(args[3], INDEX(VECTOR_BYTES))
        size = builder.mul(args[2], row_bytes)
        if context.enable_boundscheck:
            last = builder.add(size, INDEX(VECTOR_BYTES - 1))
            internals.get_item_pointer(context, builder, scratch, rest, [last], boundscheck=True)

        misplaced = builder.neg(builder.ptrtoint(rest.data, INDEX))
        start = builder.gep(rest.data, [builder.and_(misplaced, INDEX(VECTOR_BYTES - 1))])
        array = context.make_array(matrix)(context, builder)
        shape = [args[2], builder.sdiv(row_bytes, INDEX(itemsize))]
        data, strides = builder.bitcast(start, array.data.type), [row_bytes, INDEX(itemsize)]
        internals.populate_array(array, data, shape, strides, itemsize, None)

        rest.data = builder.gep(rest.data, [size])
        left = builder.sub(builder.extract_value(rest.shape, 0), size)
        rest.shape = builder.insert_value(rest.shape, left, 0)
        return context.make_tuple(builder, results, [array._getvalue(), rest._getvalue()])

    return results(scratch, like, types.intp, types.intp), codegen


@helper
def clear(matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0


@intrinsic
def slots(typer: Any, like: Any, count: Any) -> Any:
    """Reserve `count` values of the type of `like` on the stack. Indices are not checked."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return internals.alloca_once(builder, context.get_value_type(like), count.literal_value)

    return types.CPointer(like)(like, count), codegen
