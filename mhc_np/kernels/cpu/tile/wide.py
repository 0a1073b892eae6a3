"""Loads and stores float64 tiles, whatever the type of the array.

A kernel that waits for memory loses little by computing in float64. In return it needs no care for
float32's range, or for the rounding of long sums.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.cpu.tile.memory import INDEX, Cursor, index_of
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.cpu.tile.shuffles import transpose
from mhc_np.kernels.runtime.numba_internals import unpack_tuple
from mhc_np.kernels.tile.llvm import TileType, in_lanes_of

LANES = VECTOR_BYTES // 8
VECTORS = 4  # in a row of a tile, so that their sums overlap
SPAN = VECTORS * LANES  # the entries in such a row
WIDE = np.empty(0)  # the `like` argument that asks for float64


class _WideCursor(Cursor):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lanes = LANES

    def read(self, row: int, column: int, count: Any = None) -> Any:
        value = super().read(row, column, count)
        return self.builder.fpext(value, in_lanes_of(value, ir.DoubleType()))

    def write(self, row: int, column: int, value: Any, count: Any = None) -> None:
        if self.size < 8:
            value = self.builder.fptrunc(value, in_lanes_of(value, ir.FloatType()))
        super().write(row, column, value, count)


def _loading(vectors: int, array: Any) -> Any:
    tile = TileType(types.float64, (1, vectors), LANES)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _WideCursor(context, builder, signature, args).read_tile(tile, args[2])

    return tile(array, index_of(array), types.intp), codegen


@intrinsic
def load_wide(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to SPAN entries of one row, as `load` does."""
    return _loading(VECTORS, array)


@intrinsic
def load_vector(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to LANES entries of one row."""
    return _loading(1, array)


@intrinsic
def load_wide_columns(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to LANES columns of LANES rows. Each column becomes one vector of the tile."""
    tile = TileType(types.float64, (LANES, 1), LANES)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = _WideCursor(context, builder, signature, args).read_tile(tile, args[2])
        vectors = tile.unpack(context, builder, rows, tile).ravel()
        return tile.pack(builder, transpose(builder, tile, list(vectors)))

    return tile(array, index_of(array), types.intp), codegen


@intrinsic
def store_wide(typer: Any, array: Any, index: Any, count: Any, tile: Any) -> Any:
    """Store a float64 tile. On its way to 16 bits it is rounded to float32."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _WideCursor(context, builder, signature, args).write_tile(tile, args[3], args[2])

    return types.void(array, index_of(array), types.intp, tile), codegen


class _ScatteredCursor(_WideCursor):
    """A tile's rows lie in different arrays of one shape, whose addresses are argument 3."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        super().__init__(context, builder, signature, args)
        self.addresses = unpack_tuple(builder, args[3])

    def locate(self, row: int, column: Any, check: bool) -> Any:
        self.array.data = self.builder.inttoptr(self.addresses[row], self.array.data.type)
        return super().locate(0, column, check)


@intrinsic
def next_entries(typer: Any, array: Any, first: Any, count: Any) -> Any:
    """A tuple of `count` entries, from `first` on. The last stands in for any that are lacking."""
    entries = types.UniTuple(array.dtype, count.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = context.make_array(array)(context, builder, args[0])
        last, values = builder.sub(given.nitems, INDEX(1)), []
        for k in range(len(entries)):
            index = builder.add(args[1], INDEX(k))
            index = builder.select(builder.icmp_signed("<", index, last), index, last)
            values.append(builder.load(builder.gep(given.data, [index])))
        return context.make_tuple(builder, entries, values)

    return entries(array, types.intp, count), codegen


@intrinsic
def gather(typer: Any, like: Any, index: Any, count: Any, addresses: Any) -> Any:
    """Load a column of vectors: one from the `array_at` each address of a tuple."""
    tile = TileType(types.float64, (len(addresses), 1), LANES)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _ScatteredCursor(context, builder, signature, args).read_tile(tile, args[2])

    return tile(like, index_of(like), types.intp, addresses), codegen


@intrinsic
def scatter(typer: Any, like: Any, index: Any, count: Any, addresses: Any, tile: Any) -> Any:
    """The reverse of `gather`. If an address is repeated, its first vector stays."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _ScatteredCursor(context, builder, signature, args).write_tile(tile, args[4], args[2])

    return types.void(like, index_of(like), types.intp, addresses, tile), codegen
