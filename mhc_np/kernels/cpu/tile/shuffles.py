"""Moves values between the lanes of vectors, mostly on their way from or to an array.

A projection keeps several logits in each vector. Where a vector has more lanes than that, each
logit gets `unroll` neighbouring lanes, one for each of as many neighbouring channels.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.cpu.tile.memory import INDEX, INT32, Cursor, index_of, tile_of
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.runtime import numba_internals as internals
from mhc_np.kernels.tile import halves
from mhc_np.kernels.tile.llvm import TileType, splat

MOST_LOGITS = 8  # in a vector. The usual 24 logits then fill three vectors exactly.
_SHUFFLE_BITS = 128  # within a part of this size, x86 shuffles are cheapest


def shape_of_vector(itemsize: int) -> tuple[int, int]:
    """The number of logits in a vector of floats of that size, and of lanes for each."""
    lanes = VECTOR_BYTES // itemsize
    return min(lanes, MOST_LOGITS), max(lanes // MOST_LOGITS, 1)


def _unroll(tile: TileType) -> int:
    return shape_of_vector(tile.dtype.bitwidth // 8)[1]


@intrinsic
def unroll(typer: Any, array: Any) -> Any:
    """How many neighbouring channels of `array` a projection multiplies at a time."""
    return types.intp(array), lambda *_: INDEX(_unroll(tile_of(array, 1, 1)))


@intrinsic
def repeat_unrolled(typer: Any, array: Any, index: Any, rows: Any) -> Any:
    """Load `unroll` entries from each of `rows` rows, and repeat them to fill a vector."""
    tile = tile_of(array, rows, 1)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cursor = Cursor(context, builder, signature, args)
        vectors = [_repeat_unrolled(cursor, tile, row, 0) for row in range(tile.shape[0])]
        return tile.pack(builder, vectors)

    return tile(array, index_of(array), rows), codegen


@intrinsic
def spread_unrolled(typer: Any, array: Any, index: Any, rows: Any) -> Any:
    """Load a vector's entries from each of `rows` rows, each `unroll` of them repeated likewise."""
    vector = tile_of(array, rows, 1)
    starts = range(0, vector.lanes, _unroll(vector))
    tile = vector.reshaped(vector.shape[0], len(starts))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cursor = Cursor(context, builder, signature, args)
        places = itertools.product(range(tile.shape[0]), starts)
        return tile.pack(builder, [_repeat_unrolled(cursor, tile, *place) for place in places])

    return tile(array, index_of(array), rows), codegen


@intrinsic
def load_transposed(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load a vector from each of as many rows as it holds logits, and transpose them.

    Vector i of the resulting column holds the i-th `unroll` entries of every row.
    """
    vector = tile_of(array, 1, 1)
    tile = vector.reshaped(vector.lanes // _unroll(vector), 1)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = Cursor(context, builder, signature, args).read_tile(tile, args[2])
        vectors = tile.unpack(context, builder, rows, tile).ravel()
        return tile.pack(builder, transpose(builder, tile, list(vectors)))

    return tile(array, index_of(array), types.intp), codegen


@intrinsic
def load_pair(typer: Any, array: Any, index: Any, count: Any, target: Any) -> Any:
    """Load two vectors, for arithmetic lane by lane whose result `store_pairs` puts in `target`.

    For a bfloat16 `target`, one vector gets the even entries and the other the odd ones. Those
    are the halves of 32-bit words, so they are widened and rounded without crossing lanes.
    """
    tile = tile_of(array, 1, 2)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cursor = Cursor(context, builder, signature, args)
        if target.dtype != types.uint16:
            return cursor.read_tile(tile, args[2])
        if array.dtype != types.uint16:
            low, high = tile.unpack(context, builder, cursor.read_tile(tile, args[2]), tile)[0]
            orders = (range(first, 2 * tile.lanes, 2) for first in (0, 1))
            return tile.pack(builder, [shuffle(builder, low, high, order) for order in orders])
        words = ir.VectorType(INT32, tile.lanes)
        result = internals.alloca_once(builder, words)
        for limit in cursor.whole_or_part(tile, args[2]):
            builder.store(builder.bitcast(cursor.read_stored(0, 0, 2, limit), words), result)
        both = builder.load(result)
        pair = builder.shl(both, words(16)), builder.and_(both, words(0xFFFF0000))
        return tile.pack(builder, [builder.bitcast(half, tile.vector) for half in pair])

    return tile(array, index_of(array), types.intp, target), codegen


@intrinsic
def store_pairs(typer: Any, array: Any, index: Any, count: Any, tile: Any, nontemporal: Any) -> Any:
    """Store a tile whose rows are pairs of vectors, in the order that `load_pair` gives.

    With `nontemporal`, a constant, the tile goes past the caches. It must then be whole and
    aligned.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cursor, rows = Cursor(context, builder, signature, args), []
        for pair in tile.unpack(context, builder, args[3], tile):
            rows.append(_join_pair(builder, pair, array.dtype))
        for limit in cursor.whole_or_part(tile, args[2]):
            for row, vectors in reversed(list(enumerate(rows))):  # as in `Cursor.write_tile`
                if nontemporal.literal_value and limit is None:
                    cursor.write_nontemporal(row, vectors)
                    continue
                for j, vector in enumerate(vectors):
                    cursor.write_stored(row, j * tile.lanes, vector, limit)

    return types.void(array, index_of(array), types.intp, tile, nontemporal), codegen


def _join_pair(builder: Any, pair: Any, dtype: Any) -> list[Any]:
    """Convert a pair to the vectors that are stored: two of floats, or one of 16-bit values."""
    if dtype.bitwidth > 16:
        return list(pair)
    first, second = (halves.narrow(builder, vector, dtype) for vector in pair)
    lanes = first.type.count
    if dtype != types.uint16:
        return [shuffle(builder, first, second, range(2 * lanes))]
    words = ir.VectorType(INT32, lanes)
    both = builder.or_(
        builder.zext(first, words), builder.shl(builder.zext(second, words), words(16))
    )
    return [builder.bitcast(both, ir.VectorType(first.type.element, 2 * lanes))]


@intrinsic
def load_matrices(typer: Any, array: Any, index: Any, n: Any) -> Any:
    """Load an n × n tile with one matrix in each lane. Each comes from n² entries of one row."""
    tile = tile_of(array, n, n)
    entries = n.literal_value**2

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cursor = Cursor(context, builder, signature, args)
        cursor.check_extent(INDEX(entries))
        vectors = []
        for column in range(0, entries, tile.lanes):
            rows = [cursor.read(row, column, INDEX(entries)) for row in range(tile.lanes)]
            vectors += transpose(builder, tile, rows)
        return tile.pack(builder, vectors[:entries])

    return tile(array, index_of(array), n), codegen


@intrinsic
def store_matrices(typer: Any, array: Any, index: Any, tile: Any) -> Any:
    """Store the matrix in each lane to a row of its own. This is the reverse of `load_matrices`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cursor = Cursor(context, builder, signature, args)
        vectors = list(tile.unpack(context, builder, args[2], tile).ravel())
        cursor.check_extent(INDEX(len(vectors)))
        padded = vectors + [tile.vector(None)] * tile.lanes
        for column in range(0, len(vectors), tile.lanes):
            rows = transpose(builder, tile, padded[column : column + tile.lanes])
            for row, vector in reversed(list(enumerate(rows))):  # as in `Cursor.write_tile`
                cursor.write(row, column, vector, INDEX(len(vectors)))

    return types.void(array, index_of(array), tile), codegen


@intrinsic
def lane_sum(typer: Any, tile: Any) -> Any:
    """Sum the lanes of each vector of the tile. Returns a tuple of the sums, row by row."""
    sums = types.UniTuple(tile.dtype, tile.shape[0] * tile.shape[1])

    def add_in_pairs(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            low, high = (shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, INT32(0))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = tile.unpack(context, builder, args[0], tile).ravel()
        return context.make_tuple(builder, sums, [add_in_pairs(builder, v) for v in vectors])

    return sums(tile), codegen


def _repeat_unrolled(cursor: Cursor, tile: TileType, row: int, column: int) -> Any:
    """Emit the load of `unroll` entries, repeated to fill a vector.

    They are read as one float of their size, which the processor can load into every lane.
    """
    builder, length = cursor.builder, _unroll(tile)
    whole = ir.DoubleType() if length * tile.dtype.bitwidth == 64 else ir.FloatType()
    cursor.pointer(row, column + length - 1)  # for the bounds check
    address = builder.bitcast(cursor.pointer(row, column), whole.as_pointer())
    entries = builder.load(address, align=tile.dtype.bitwidth // 8)
    return builder.bitcast(splat(builder, entries, tile.lanes // length), tile.vector)


def shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    """Emit a vector of the lanes that `order` picks from a and b, laid end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(order))([*map(int, order)]))


def transpose(builder: Any, tile: TileType, vectors: list[Any]) -> list[Any]:
    """Transpose the square matrix whose rows are `vectors`, each cut into that many equal cells.

    Each round interleaves pairs of vectors, by one instruction for each result: first the cells
    within each 128-bit part, and then whole parts.
    """
    size, parts = len(vectors), tile.lanes * tile.dtype.bitwidth // _SHUFFLE_BITS
    grid = np.array(vectors).reshape(parts, size // parts)
    lanes = np.arange(2 * tile.lanes)

    def interleave(line: Any, groups: int) -> Any:
        half = len(line) // 2
        # The axes: which vector, which group, its low or high half, which cell, and the lane.
        order = lanes.reshape(2, groups, 2, half, -1).transpose(2, 1, 3, 0, 4).reshape(2, -1)
        pairs = zip(line[:half], line[half:], strict=True)
        return [shuffle(builder, a, b, side) for a, b in pairs for side in order]

    for lines, groups in ((grid, parts), (grid.T, 1)):
        for line in lines:
            for _ in range(len(line).bit_length() - 1):
                line[:] = interleave(line, groups)
    return list(grid.ravel())
