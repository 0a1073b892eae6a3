"""Between arrays and tiles.

A tile's rows follow the second-last axis of the array, from `index` on. Rows past the end load
as the last one and are not stored, so a kernel needs no other code for its last few rows. Only
`count` entries of the last axis are touched, and lanes beyond them load as 0. `rows` and `columns`
must be constants. 16-bit arrays are widened on load and rounded on store.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.kernels.cpu.runtime.buffers import CACHE_LINE
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES, intrinsic
from mhc_np.kernels.runtime import numba_internals as internals
from mhc_np.kernels.tile import halves
from mhc_np.kernels.tile.llvm import TileType, call_llvm, splat, type_name

_INT32 = ir.IntType(32)
_INDEX = internals.intp_t


class _Place:
    """Generates the accesses to an array from one index on."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder = context, builder
        self.kind, index_kind = signature.args[:2]
        self.array = context.make_array(self.kind)(context, builder, args[0])
        self.index = internals.unpack_tuple(builder, args[1], len(index_kind))
        self.lanes = _tile_of(self.kind, 1, 1).lanes
        self.stored = ir.VectorType(context.get_data_type(self.kind.dtype), self.lanes)

    def pointer(self, row: int, column: Any, checked: bool = True) -> Any:
        builder = self.builder
        *outer, i, j = self.index
        if row:
            last = builder.sub(builder.extract_value(self.array.shape, len(outer)), _INDEX(1))
            i = self.smaller(builder.add(i, _INDEX(row)), last)
        index = [*outer, i, builder.add(j, _INDEX(column) if isinstance(column, int) else column)]
        check = checked and self.context.enable_boundscheck
        return internals.get_item_pointer(
            self.context, builder, self.kind, self.array, index, boundscheck=check
        )

    def entry(self, row: int, column: int) -> Any:
        """The number there, or 0 past the end of either axis."""
        builder, (i, j) = self.builder, self.index[-2:]
        *_, rows, columns = internals.unpack_tuple(builder, self.array.shape)
        inside = builder.and_(
            builder.icmp_signed("<", builder.add(i, _INDEX(row)), rows),
            builder.icmp_signed("<", builder.add(j, _INDEX(column)), columns),
        )
        last = builder.sub(builder.sub(columns, _INDEX(1)), j)
        number = builder.load(self.pointer(row, self.smaller(_INDEX(column), last)))
        return builder.select(inside, number, number.type(0))

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def check_extent(self, count: Any) -> None:
        """With NUMBA_BOUNDSCHECK, raise unless `count` entries lie within the last axis."""
        self.pointer(0, 0)
        self.pointer(0, self.builder.sub(count, _INDEX(1)))

    def read(self, row: int, column: int, count: Any = None) -> Any:
        address, alignment = self._address(row, column)
        if count is None:
            value = self.builder.load(address, align=alignment)
        else:
            args = address, _INT32(alignment), self._mask(column, count), self.stored(None)
            value = call_llvm(self.builder, self._masked("load"), self.stored, *args)
        return halves.widen(self.builder, value, self.kind.dtype) if alignment == 2 else value

    def write(self, row: int, column: int, value: Any, count: Any = None) -> None:
        address, alignment = self._address(row, column)
        if alignment == 2:
            value = halves.narrow(self.builder, value, self.kind.dtype)
        if count is None:
            self.builder.store(value, address, align=alignment)
        else:
            args = value, address, _INT32(alignment), self._mask(column, count)
            call_llvm(self.builder, self._masked("store"), ir.VoidType(), *args)

    def whole_or_part(self, tile: TileType, count: Any) -> Any:
        """Yield None in the branch where `count` covers the tile, and `count` in the other."""
        span = _INDEX(tile.shape[1] * self.lanes)
        self.check_extent(self.smaller(count, span))
        with self.builder.if_else(self.builder.icmp_signed(">=", count, span), True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    yield limit

    def _address(self, row: int, column: int) -> tuple[Any, int]:
        pointer = self.pointer(row, column, checked=False)
        return self.builder.bitcast(
            pointer, self.stored.as_pointer()
        ), self.kind.dtype.bitwidth // 8

    def _mask(self, column: int, count: Any) -> Any:
        positions = ir.VectorType(_INT32, self.lanes)(list(range(column, column + self.lanes)))
        limit = splat(self.builder, self.builder.trunc(count, _INT32), self.lanes)
        return self.builder.icmp_signed("<", positions, limit)

    def _masked(self, action: str) -> str:
        return f"llvm.masked.{action}.{type_name(self.stored)}.p0{type_name(self.stored)}"


def _tile_of(array: Any, rows: Any, columns: Any) -> TileType:
    dtype = types.float64 if array.dtype == types.float64 else types.float32
    shape = tuple(getattr(size, "literal_value", size) for size in (rows, columns))
    return TileType(dtype, shape, VECTOR_BYTES * 8 // dtype.bitwidth)


def _index_of(array: Any) -> Any:
    return types.UniTuple(types.intp, array.ndim)


@intrinsic
def lanes(typer: Any, array: Any) -> Any:
    """How many entries of `array` one vector holds."""
    return types.intp(array), lambda *_: _INDEX(_tile_of(array, 1, 1).lanes)


@intrinsic
def zeros(typer: Any, like: Any, rows: Any, columns: Any) -> Any:
    tile = _tile_of(like, rows, columns)
    return tile(like, rows, columns), lambda context, *_: context.get_constant_null(tile)


@intrinsic
def load(typer: Any, array: Any, index: Any, count: Any, rows: Any, columns: Any) -> Any:
    """`columns` consecutive vectors from each of `rows` rows."""
    tile = _tile_of(array, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _Place(context, builder, signature, args)
        result = internals.alloca_once(builder, context.get_value_type(tile))
        for limit in place.whole_or_part(tile, args[2]):
            vectors = [place.read(i, j * tile.lanes, limit) for i, j in np.ndindex(tile.shape)]
            builder.store(tile.pack(builder, vectors), result)
        return builder.load(result)

    return tile(array, _index_of(array), types.intp, rows, columns), codegen


@intrinsic
def store(typer: Any, array: Any, index: Any, count: Any, tile: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # Rows past the end land on the last one, so they go first and are overwritten.
        place = _Place(context, builder, signature, args)
        vectors = tile.unpack(context, builder, args[3], tile)
        for limit in place.whole_or_part(tile, args[2]):
            for (i, j), vector in reversed(list(np.ndenumerate(vectors))):
                place.write(i, j * tile.lanes, vector, limit)

    return types.void(array, _index_of(array), types.intp, tile), codegen


@intrinsic
def repeat(typer: Any, array: Any, index: Any, rows: Any) -> Any:
    """One entry from each of `rows` rows, in every lane."""
    tile = _tile_of(array, rows, 1)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _Place(context, builder, signature, args)
        entries = [builder.load(place.pointer(i, 0)) for i in range(tile.shape[0])]
        return tile.pack(builder, [splat(builder, entry, tile.lanes) for entry in entries])

    return tile(array, _index_of(array), rows), codegen


@intrinsic
def repeat_padded(typer: Any, array: Any, index: Any, rows: Any, columns: Any) -> Any:
    """Each of `rows` × `columns` entries in every lane. Those past the ends are 0."""
    tile = _tile_of(array, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _Place(context, builder, signature, args)
        entries = [place.entry(i, j) for i, j in np.ndindex(tile.shape)]
        return tile.pack(builder, [splat(builder, entry, tile.lanes) for entry in entries])

    return tile(array, _index_of(array), rows, columns), codegen


@intrinsic
def lane_sum(typer: Any, tile: Any) -> Any:
    """A tuple with the sum over the lanes of each entry, row by row."""
    sums = types.UniTuple(tile.dtype, tile.shape[0] * tile.shape[1])

    def add_in_pairs(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            low, high = (_shuffle(builder, vector, vector, range(i, i + half)) for i in (0, half))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, _INT32(0))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = tile.unpack(context, builder, args[0], tile).ravel()
        return context.make_tuple(builder, sums, [add_in_pairs(builder, v) for v in vectors])

    return sums(tile), codegen


@intrinsic
def load_matrices(typer: Any, array: Any, index: Any, n: Any) -> Any:
    """An n × n tile with one matrix in each lane, from n² entries of successive rows."""
    tile = _tile_of(array, n, n)
    entries = n.literal_value**2

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = _Place(context, builder, signature, args)
        place.check_extent(_INDEX(entries))
        vectors = []
        for column in range(0, entries, tile.lanes):
            rows = [place.read(row, column, _INDEX(entries)) for row in range(tile.lanes)]
            vectors += _transpose_lanes(builder, rows)
        return tile.pack(builder, vectors[:entries])

    return tile(array, _index_of(array), n), codegen


@intrinsic
def store_matrices(typer: Any, array: Any, index: Any, tile: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = _Place(context, builder, signature, args)
        vectors = list(tile.unpack(context, builder, args[2], tile).ravel())
        place.check_extent(_INDEX(len(vectors)))
        padded = vectors + [tile.vector(None)] * tile.lanes
        for column in range(0, len(vectors), tile.lanes):
            rows = _transpose_lanes(builder, padded[column : column + tile.lanes])
            for row, vector in reversed(list(enumerate(rows))):  # as in `store`
                place.write(row, column, vector, _INDEX(len(vectors)))

    return types.void(array, _index_of(array), tile), codegen


@intrinsic
def prefetch(typer: Any, array: Any, index: Any, vectors: Any) -> Any:
    """Ask for `vectors` vectors to be brought into the L2 cache. Any index is harmless."""
    tile, per_line = _tile_of(array, 1, vectors), CACHE_LINE * 8 // array.dtype.bitwidth

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = _Place(context, builder, signature, args)
        for column in range(0, tile.shape[1] * tile.lanes, per_line):
            address = builder.bitcast(place.pointer(0, column, checked=False), internals.voidptr_t)
            options = map(_INT32, (0, 2, 1))  # for reading, into L2, as data
            call_llvm(builder, "llvm.prefetch.p0i8", ir.VoidType(), address, *options)

    return types.void(array, _index_of(array), vectors), codegen


@intrinsic
def array_at(typer: Any, address: Any, like: Any) -> Any:
    """The array at `address`, which must have the type and the shape of `like`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(like)(context, builder, args[1])
        array.data = builder.inttoptr(args[0], array.data.type)
        return array._getvalue()

    return like(address, like), codegen


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(order))(list(order)))


def _transpose_lanes(builder: Any, vectors: list[Any]) -> list[Any]:
    """Exchange the index of the vector and that of the lane, one bit at a time."""
    size, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        low = [lane - bit + size if lane & bit else lane for lane in range(size)]
        for i in (i for i in range(size) if not i & bit):
            pair = vectors[i], vectors[i + bit]
            vectors[i] = _shuffle(builder, *pair, low)
            vectors[i + bit] = _shuffle(builder, *pair, [lane + bit for lane in low])
    return vectors
