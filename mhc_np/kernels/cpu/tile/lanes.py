"""Combines and transposes the lanes of whole vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.cpu.tile.memory import INT32, Cursor, index_of, tile_of
from mhc_np.kernels.cpu.tile.registers import intrinsic
from mhc_np.kernels.cpu.tile.shuffles import shuffle, transpose
from mhc_np.kernels.tile.llvm import elementwise, in_lanes_of, maximum


@intrinsic
def sum_of_lanes(typer: Any, tile: Any) -> Any:
    """Fill each vector of the tile with the sum of its lanes."""
    return _combine_lanes(ir.IRBuilder.fadd, tile)


@intrinsic
def max_of_lanes(typer: Any, tile: Any) -> Any:
    """Fill each vector of the tile with the largest of its lanes, none of which may be NaN."""
    return _combine_lanes(maximum, tile)


@intrinsic
def load_columns(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load a vector from each of as many rows as it has lanes, and transpose them."""
    tile = tile_of(array, tile_of(array, 1, 1).lanes, 1)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = Cursor(context, builder, signature, args).read_tile(tile, args[2])
        vectors = tile.unpack(context, builder, rows, tile).ravel()
        return tile.pack(builder, transpose(builder, tile, list(vectors)))

    return tile(array, index_of(array), types.intp), codegen


@intrinsic
def permute(typer: Any, tile: Any, sources: Any) -> Any:
    """Give each lane the value of the lane that `sources` names: truncated, modulo the lanes."""

    def emit(builder: Any, vector: Any, numbers: Any) -> Any:
        integers = in_lanes_of(vector, ir.IntType(tile.dtype.bitwidth))
        numbers, result = builder.fptosi(numbers, integers), vector
        numbers = builder.and_(numbers, integers(tile.lanes - 1))
        for lane in map(INT32, range(tile.lanes)):  # LLVM makes one instruction of these
            value = builder.extract_element(vector, builder.extract_element(numbers, lane))
            result = builder.insert_element(result, value, lane)
        return result

    return elementwise(emit)(tile, sources)


def _combine_lanes(combine: Any, tile: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for bit in range(tile.lanes.bit_length() - 1):
            partners = np.arange(tile.lanes) ^ (1 << bit)
            vector = combine(builder, vector, shuffle(builder, vector, vector, partners))
        return vector

    return elementwise(emit)(tile)
