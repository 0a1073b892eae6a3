"""Generates the LLVM code with which GPU kernels reach memory and each other.

A function here that shares its name with one in `memory` is its `Definition`: it takes the types of
the arguments, and returns a signature and a code generator. `memory` says what each does.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.runtime import numba_internals as internals
from mhc_np.kernels.tile import halves
from mhc_np.kernels.tile.llvm import TileType, call_llvm, operation

WIDEST_ACCESS = 16  # bytes in a GPU's widest load or store
_INT16, _INT32, _INT64 = map(ir.IntType, (16, 32, 64))
_INDEX = types.UniTuple(types.int64, 2)
_FLOAT16_BITS = types.int16  # see `halves`. Every GPU has instructions that convert these.
_SHARED_SPACE = 3  # NVVM's address space for shared memory
_shared_names = (f"shared_{count}" for count in itertools.count())


class Matrix(NamedTuple):
    """How a compiled kernel receives a C-contiguous array of two axes."""

    data: int
    shape: tuple[int, int]


def matrix_type(dtype: Any) -> Any:
    return types.NamedTuple([types.CPointer(dtype), _INDEX], Matrix)


def entries_in_one_access(columns: int, itemsize: int) -> int:
    """The most entries that fit in one access: a power of two that divides `columns`."""
    return min(columns & -columns, WIDEST_ACCESS // itemsize)


class _TileAccess:
    """Generates the loads and stores of the part of a matrix that a tile covers.

    One access moves a vector of neighbouring entries. A "unit" is what one register holds of it: an
    entry, or two 16-bit ones. Units are not converted until the branches of a load have joined, so
    that nothing waits for one load before the next has been issued.
    """

    def __init__(
        self, context: Any, builder: Any, kind: Any, args: Any, tile: TileType, step: Any = None
    ) -> None:
        self.builder, self.tile, self.dtype = builder, tile, kind[0].dtype
        self.data, shape = internals.unpack_tuple(builder, args[0], 2)
        self.rows, self.columns = internals.unpack_tuple(builder, shape, 2)
        self.i, self.j = internals.unpack_tuple(builder, args[1], 2)
        self.first = builder.add(builder.mul(self.i, self.columns), self.j)
        # The distance, in rows of the matrix, between neighbouring rows of the tile.
        self.step = _INT64(1) if step is None else step
        self.element, self.itemsize = context.get_data_type(self.dtype), self.dtype.bitwidth // 8
        self.vector_length = entries_in_one_access(tile.shape[1], self.itemsize)
        self.paired = self.itemsize == 2 and self.vector_length > 1
        self.unit = _INT32 if self.paired else self.element
        self.units = self.vector_length // 2 if self.paired else self.vector_length
        self.vectors = list(
            itertools.product(range(tile.shape[0]), range(0, tile.shape[1], self.vector_length))
        )

    def is_whole(self) -> Any:
        """Emit the test that the tile lies within the matrix, and that its vectors are aligned."""
        builder, (rows, columns) = self.builder, self.tile.shape
        address = builder.ptrtoint(builder.gep(self.data, [self.first]), _INT64)
        if rows > 1:  # the later rows are aligned too if a row's length in bytes is
            address = builder.or_(address, builder.mul(self.columns, _INT64(self.itemsize)))
        misalignment = builder.and_(address, _INT64((self.vector_length - 1) * self.itemsize))
        aligned = builder.icmp_unsigned("==", misalignment, _INT64(0))
        return builder.and_(aligned, self._is_inside(rows - 1, columns - 1))

    def read_runs(self) -> list[Any]:
        """Load a whole, aligned tile a vector at a time. Returns its units."""
        builder, size = self.builder, self.vector_length * self.itemsize
        loaded = [builder.load(self._vector_address(*at), align=size) for at in self.vectors]
        return [builder.extract_element(r, _INT32(k)) for r in loaded for k in range(self.units)]

    def read_entries(self) -> list[Any]:
        """Load the tile an entry at a time, with 0 outside the matrix. Returns its units.

        To avoid branches, an entry outside reads the matrix's first entry, and discards it.
        """
        builder, entries = self.builder, []
        for at in np.ndindex(self.tile.shape):
            inside = self._is_inside(*at)
            address = builder.gep(self.data, [builder.select(inside, self._offset(*at), _INT64(0))])
            entries.append(builder.select(inside, builder.load(address), self.element(0)))
        return self._as_units(entries)

    def write_runs(self, entries: list[Any]) -> None:
        builder, units = self.builder, iter(self._as_units(entries))
        for at in self.vectors:
            vector = ir.VectorType(self.unit, self.units)(ir.Undefined)
            for k in range(self.units):
                vector = builder.insert_element(vector, next(units), _INT32(k))
            builder.store(
                vector, self._vector_address(*at), align=self.vector_length * self.itemsize
            )

    def write_entries(self, entries: list[Any]) -> None:
        for at, entry in zip(np.ndindex(self.tile.shape), entries, strict=True):
            with self.builder.if_then(self._is_inside(*at)):
                self.builder.store(entry, self.builder.gep(self.data, [self._offset(*at)]))

    def as_tile(self, units: list[Any]) -> Any:
        """Turn loaded units into a tile, widening 16-bit entries."""
        builder = self.builder
        if self.paired:
            halved = (builder.lshr(unit, _INT32(shift)) for unit in units for shift in (0, 16))
            units = [builder.trunc(half, _INT16) for half in halved]
        if self.itemsize == 2:
            units = [_widen(builder, unit, self.dtype) for unit in units]
        return self.tile.pack(builder, units)

    def as_entries(self, context: Any, value: Any) -> list[Any]:
        """Turn a tile into entries of the matrix's type, ready to be stored."""
        builder, wide = self.builder, _compute_type(self.dtype)
        values = self.tile.unpack(context, builder, value, self.tile).ravel()
        entries = [context.cast(builder, entry, self.tile.dtype, wide) for entry in values]
        if self.itemsize == 2:
            return [_narrow(builder, entry, self.dtype) for entry in entries]
        return entries

    def _as_units(self, entries: list[Any]) -> list[Any]:
        if not self.paired:
            return entries
        builder, words = self.builder, [self.builder.zext(entry, _INT32) for entry in entries]
        pairs = zip(words[::2], words[1::2], strict=True)
        return [builder.or_(low, builder.shl(high, _INT32(16))) for low, high in pairs]

    def _offset(self, row: int, column: int) -> Any:
        start = self.builder.add(self.first, self.builder.mul(self.columns, self._rows_down(row)))
        return self.builder.add(start, _INT64(column))

    def _rows_down(self, row: int) -> Any:
        return self.builder.mul(self.step, _INT64(row))

    def _vector_address(self, row: int, column: int) -> Any:
        address = self.builder.gep(self.data, [self._offset(row, column)])
        return self.builder.bitcast(address, ir.VectorType(self.unit, self.units).as_pointer())

    def _is_inside(self, row: int, column: int) -> Any:
        builder = self.builder
        return builder.and_(
            builder.icmp_signed(">", builder.sub(self.rows, self.i), self._rows_down(row)),
            builder.icmp_signed(">", builder.sub(self.columns, self.j), _INT64(column)),
        )


def zeros(like: Any, rows: Any, columns: Any) -> Any:
    tile = _tile_of(like, rows, columns)
    return tile(like, rows, columns), lambda context, *_: context.get_constant_null(tile)


def load(matrix: Any, index: Any, rows: Any, columns: Any, *step: Any) -> Any:
    tile = _tile_of(matrix, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        access, incoming = _TileAccess(context, builder, matrix, args, tile, *args[4:]), []
        with builder.if_else(access.is_whole(), likely=True) as branches:
            for branch, read in zip(branches, (access.read_runs, access.read_entries), strict=True):
                with branch:
                    incoming.append((read(), builder.block))
        units = [builder.phi(access.unit) for _ in incoming[0][0]]
        for values, block in incoming:
            for unit, value in zip(units, values, strict=True):
                unit.add_incoming(value, block)
        return access.as_tile(units)

    return tile(matrix, _INDEX, rows, columns, *[types.int64] * len(step)), codegen


def load_whole(matrix: Any, index: Any, rows: Any, columns: Any) -> Any:
    tile = _tile_of(matrix, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        access = _TileAccess(context, builder, matrix, args, tile)
        return access.as_tile(access.read_runs())

    return tile(matrix, _INDEX, rows, columns), codegen


def store(matrix: Any, index: Any, tile: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        access = _TileAccess(context, builder, matrix, args, tile)
        entries = access.as_entries(context, args[2])
        with builder.if_else(access.is_whole(), likely=True) as (whole, part):
            with whole:
                access.write_runs(entries)
            with part:
                access.write_entries(entries)

    return types.void(matrix, _INDEX, tile), codegen


def store_whole(matrix: Any, index: Any, tile: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        access = _TileAccess(context, builder, matrix, args, tile)
        access.write_runs(access.as_entries(context, args[2]))

    return types.void(matrix, _INDEX, tile), codegen


def shared(like: Any, rows: Any, columns: Any) -> Any:
    tile = _tile_of(like, rows, columns)
    kind = matrix_type(tile.dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        storage = ir.ArrayType(tile.vector, tile.shape[0] * tile.shape[1])
        memory = ir.GlobalVariable(builder.module, storage, next(_shared_names), _SHARED_SPACE)
        memory.linkage, memory.align, memory.initializer = (
            "internal",
            WIDEST_ACCESS,
            storage(ir.Undefined),
        )
        generic = builder.addrspacecast(memory, storage.as_pointer())
        shape = context.make_tuple(builder, _INDEX, [*map(_INT64, tile.shape)])
        data = builder.bitcast(generic, tile.vector.as_pointer())
        return context.make_tuple(builder, kind, [data, shape])

    return kind(like, rows, columns), codegen


def sum_lanes(tile: Any, lanes: Any) -> Any:
    def shuffle(builder: Any, value: Any, distance: int) -> Any:
        words = ir.VectorType(_INT32, tile.dtype.bitwidth // 32)
        parts, result = builder.bitcast(value, words), ir.LiteralStructType((_INT32, ir.IntType(1)))
        for k in map(_INT32, range(words.count)):
            whole_warp, butterfly, last_lane = _INT32(-1), _INT32(3), _INT32(31)
            word = builder.extract_element(parts, k)
            args = whole_warp, butterfly, word, _INT32(distance), last_lane
            other = call_llvm(builder, "llvm.nvvm.shfl.sync.i32", result, *args)
            parts = builder.insert_element(parts, builder.extract_value(other, 0), k)
        return builder.bitcast(parts, value.type)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = tile.unpack(context, builder, args[0], tile).ravel()
        for power in range(lanes.literal_value.bit_length() - 1):
            values = [builder.fadd(v, shuffle(builder, v, 1 << power)) for v in values]
        return tile.pack(builder, values)

    return tile(tile, lanes), codegen


def flatten(tile: Any) -> Any:
    return operation(lambda builder, matrix: matrix, (1, tile.shape[0] * tile.shape[1]), tile)


def row_like(tile: Any, row: Any, like: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen, *others = tile.unpack(context, builder, args[0], tile)
        for k, other in enumerate(others, 1):
            wanted = builder.icmp_signed("==", args[1], _INT64(k))
            chosen = [builder.select(wanted, *pair) for pair in zip(other, chosen, strict=True)]
        return like.pack(builder, chosen)

    return like(tile, types.int64, like), codegen


def is_between(low: Any, tile: Any, high: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        a, x, b = (tile.unpack(context, builder, *pair).item() for pair in pairs)
        return builder.and_(builder.fcmp_ordered("<", a, x), builder.fcmp_ordered("<", x, b))

    return types.boolean(types.unliteral(low), tile, types.unliteral(high)), codegen


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype != _FLOAT16_BITS:
        return halves.widen(builder, stored, dtype)
    signature = ir.FunctionType(ir.FloatType(), [_INT16])
    return builder.asm(signature, "cvt.f32.f16 $0, $1;", "=f,h", [stored], side_effect=False)


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype != _FLOAT16_BITS:
        return halves.narrow(builder, value, dtype)
    signature = ir.FunctionType(_INT16, [ir.FloatType()])
    return builder.asm(signature, "cvt.rn.f16.f32 $0, $1;", "=h,f", [value], side_effect=False)


def _compute_type(dtype: Any) -> Any:
    return types.float64 if dtype == types.float64 else types.float32


def _tile_of(like: Any, rows: Any, columns: Any) -> TileType:
    return TileType(_compute_type(like[0].dtype), (rows.literal_value, columns.literal_value), 1)
