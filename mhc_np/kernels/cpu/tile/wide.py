"""Loads and stores float64 tiles, whatever the type of the array.

A kernel that waits for memory loses little by computing in float64. In return it needs no care for
float32's range, or for the rounding of long sums.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.cpu.tile.memory import Cursor, index_of
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.tile.llvm import TileType, call_llvm, in_lanes_of, type_name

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


@intrinsic
def load_wide(typer: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to SPAN entries of one row, as `load` does."""
    tile = TileType(types.float64, (1, VECTORS), LANES)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _WideCursor(context, builder, signature, args).read_tile(tile, args[2])

    return tile(array, index_of(array), types.intp), codegen


@intrinsic
def store_wide(typer: Any, array: Any, index: Any, count: Any, tile: Any) -> Any:
    """Store a float64 tile. On its way to 16 bits it is rounded to float32."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _WideCursor(context, builder, signature, args).write_tile(tile, args[3], args[2])

    return types.void(array, index_of(array), types.intp, tile), codegen


@intrinsic
def lane_max(typer: Any, tile: Any) -> Any:
    """The largest lane of a tile of one vector."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = tile.unpack(context, builder, args[0], tile).item()
        name = f"llvm.vector.reduce.fmax.{type_name(vector.type)}"
        return call_llvm(builder, name, vector.type.element, vector)

    return tile.dtype(tile), codegen
