"""Loads tiles from arrays, and stores them.

A tile's rows follow the second-last axis of the array, from `index` on. Rows past the end load
as the last one and are not stored, so a kernel needs no other code for its last few rows. Only
`count` entries of the last axis are touched, and lanes beyond them load as 0. A `count` of None
means the whole tile, and compiles sooner. `rows` and `columns` must be constants. 16-bit arrays are
widened on load and rounded on store.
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

INT32 = ir.IntType(32)
INDEX = internals.intp_t


class Cursor:
    """Emits the loads and stores of an array, at rows and columns that count from one index.

    The array and the index are the intrinsic's first two arguments.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder = context, builder
        self.kind, index_kind = signature.args[:2]
        self.array = context.make_array(self.kind)(context, builder, args[0])
        self.index = internals.unpack_tuple(builder, args[1], len(index_kind))
        self.lanes = tile_of(self.kind, 1, 1).lanes
        self.size = self.kind.dtype.bitwidth // 8  # of an entry, in bytes
        self.shape = internals.unpack_tuple(builder, self.array.shape)
        self.strides = internals.unpack_tuple(builder, self.array.strides)
        self._rows: dict[tuple[Any, int], Any] = {}

    def pointer(self, row: int, column: Any, checked: bool = True) -> Any:
        """The address of an entry. A row past the end gives the last row."""
        builder, check = self.builder, checked and self.context.enable_boundscheck
        column = builder.add(self.index[-1], INDEX(column) if isinstance(column, int) else column)
        if check or self.kind.layout != "C":
            return self.locate(row, column, check)
        key = builder.block, row  # a row's address serves all its columns, which makes less code
        if key not in self._rows:
            self._rows[key] = self.locate(row, INDEX(0), False)
        return builder.gep(self._rows[key], [column])

    def locate(self, row: int, column: Any, check: bool) -> Any:
        """Emit what `pointer` does, for a `column` that counts from the start of the row."""
        builder, (*outer, i, _) = self.builder, self.index
        if row:
            i = self.smaller(builder.add(i, INDEX(row)), builder.sub(self.shape[-2], INDEX(1)))
        layout, index = (
            (self.array.data, self.shape, self.strides, self.kind.layout),
            [*outer, i, column],
        )
        return internals.get_item_pointer2(self.context, builder, *layout, index, boundscheck=check)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def check_extent(self, count: Any) -> None:
        """With NUMBA_BOUNDSCHECK, raise unless `count` entries lie within the last axis."""
        if self.context.enable_boundscheck:
            self.pointer(0, 0)
            self.pointer(0, self.builder.sub(count, INDEX(1)))

    def read(self, row: int, column: int, count: Any = None) -> Any:
        """Load one vector as floats. With a `count`, only that many entries of the row are read."""
        value = self.read_stored(row, column, 1, count)
        return halves.widen(self.builder, value, self.kind.dtype) if self.size == 2 else value

    def write(self, row: int, column: int, value: Any, count: Any = None) -> None:
        """Store one vector of floats, rounded if the array has 16 bits. `count` is as in `read`."""
        if self.size == 2:
            value = halves.narrow(self.builder, value, self.kind.dtype)
        self.write_stored(row, column, value, count)

    def read_stored(self, row: int, column: int, vectors: int, count: Any) -> Any:
        """Load the entries of that many vectors, in the type in which they are stored."""
        kind = ir.VectorType(self.context.get_data_type(self.kind.dtype), vectors * self.lanes)
        address = self._address(row, column, kind)
        if count is None:
            return self.builder.load(address, align=self.size)
        args = address, INT32(self.size), self._mask(column, count, kind), kind(None)
        return call_llvm(self.builder, _masked("load", kind), kind, *args)

    def write_stored(self, row: int, column: int, value: Any, count: Any) -> None:
        """Store entries that already have the array's type."""
        address = self._address(row, column, value.type)
        if count is None:
            self.builder.store(value, address, align=self.size)
        else:
            args = value, address, INT32(self.size), self._mask(column, count, value.type)
            call_llvm(self.builder, _masked("store", value.type), ir.VoidType(), *args)

    def write_nontemporal(self, row: int, vectors: list[Any]) -> None:
        """Write whole, aligned vectors past the caches. A row past the end would cost as much."""
        builder = self.builder
        exists = builder.icmp_signed("<", builder.add(self.index[-2], INDEX(row)), self.shape[-2])
        with builder.if_then(exists, likely=True):
            for j, vector in enumerate(vectors):
                address = self._address(row, j * self.lanes, vector.type)
                store = builder.store(vector, address, align=VECTOR_BYTES)
                store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    def write_tile(self, tile: TileType, value: Any, count: Any) -> None:
        # Rows past the end land on the last one, so they go first and are overwritten.
        vectors = tile.unpack(self.context, self.builder, value, tile)
        for limit in self.whole_or_part(tile, count):
            for (i, j), vector in reversed(list(np.ndenumerate(vectors))):
                self.write(i, j * tile.lanes, vector, limit)

    def read_tile(self, tile: TileType, count: Any) -> Any:
        result = internals.alloca_once(self.builder, self.context.get_value_type(tile))
        for limit in self.whole_or_part(tile, count):
            vectors = [self.read(i, j * tile.lanes, limit) for i, j in np.ndindex(tile.shape)]
            self.builder.store(tile.pack(self.builder, vectors), result)
        return self.builder.load(result)

    def whole_or_part(self, tile: TileType, count: Any) -> Any:
        """Emit a branch on whether `count` covers the tile, so that a whole tile needs no mask.

        A loop over this emits its body twice: with None for a whole tile, and with `count`.
        """
        span = INDEX(tile.shape[1] * self.lanes)
        if count.type != INDEX:  # it is None
            self.check_extent(span)
            yield None
            return
        self.check_extent(self.smaller(count, span))
        is_whole = self.builder.icmp_signed(">=", count, span)
        with self.builder.if_else(is_whole, likely=True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    yield limit

    def _address(self, row: int, column: int, kind: Any) -> Any:
        return self.builder.bitcast(self.pointer(row, column, checked=False), kind.as_pointer())

    def _mask(self, column: int, count: Any, kind: Any) -> Any:
        positions = ir.VectorType(INT32, kind.count)(list(range(column, column + kind.count)))
        limit = splat(self.builder, self.builder.trunc(count, INT32), kind.count)
        return self.builder.icmp_signed("<", positions, limit)


def _masked(action: str, kind: Any) -> str:
    return f"llvm.masked.{action}.{type_name(kind)}.p0{type_name(kind)}"


def tile_of(array: Any, rows: Any, columns: Any) -> TileType:
    """The type of a tile of that shape for `array`: float32, unless the array is float64."""
    dtype = types.float64 if array.dtype == types.float64 else types.float32
    shape = tuple(getattr(size, "literal_value", size) for size in (rows, columns))
    return TileType(dtype, shape, VECTOR_BYTES * 8 // dtype.bitwidth)


def index_of(array: Any) -> Any:
    """The type of an index into `array`."""
    return types.UniTuple(types.intp, array.ndim)


def _count_type(count: Any) -> Any:
    return types.none if count == types.none else types.intp


@intrinsic
def lanes(typer: Any, array: Any) -> Any:
    """How many entries of `array` one vector holds."""
    return types.intp(array), lambda *_: INDEX(tile_of(array, 1, 1).lanes)


@intrinsic
def zeros(typer: Any, like: Any, rows: Any, columns: Any) -> Any:
    """Make a tile of zeros, of the type that `load` would give for `like`."""
    tile = tile_of(like, rows, columns)
    return tile(like, rows, columns), lambda context, *_: context.get_constant_null(tile)


@intrinsic
def load(typer: Any, array: Any, index: Any, count: Any, rows: Any, columns: Any) -> Any:
    """Load `columns` consecutive vectors from each of `rows` rows."""
    tile = tile_of(array, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return Cursor(context, builder, signature, args).read_tile(tile, args[2])

    return tile(array, index_of(array), _count_type(count), rows, columns), codegen


@intrinsic
def store(typer: Any, array: Any, index: Any, count: Any, tile: Any) -> Any:
    """Store a tile. This is the reverse of `load`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        Cursor(context, builder, signature, args).write_tile(tile, args[3], args[2])

    return types.void(array, index_of(array), _count_type(count), tile), codegen


@intrinsic
def add_to(typer: Any, array: Any, index: Any, count: Any, tile: Any) -> Any:
    """Add a tile to the array, a vector at a time. Rows past the end are added to the last one."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cursor = Cursor(context, builder, signature, args)
        vectors = tile.unpack(context, builder, args[3], tile)
        for limit in cursor.whole_or_part(tile, args[2]):
            for (i, j), vector in np.ndenumerate(vectors):
                total = builder.fadd(vector, cursor.read(i, j * tile.lanes, limit))
                cursor.write(i, j * tile.lanes, total, limit)

    return types.void(array, index_of(array), _count_type(count), tile), codegen


@intrinsic
def repeat(typer: Any, array: Any, index: Any, rows: Any, columns: Any) -> Any:
    """Load `rows` × `columns` single entries, and repeat each in all the lanes of a vector.

    Unlike `load`, it does not widen, so the array must be float32 or float64.
    """
    tile = tile_of(array, rows, columns)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cursor = Cursor(context, builder, signature, args)
        entries = [builder.load(cursor.pointer(i, j)) for i, j in np.ndindex(tile.shape)]
        return tile.pack(builder, [splat(builder, entry, tile.lanes) for entry in entries])

    return tile(array, index_of(array), rows, columns), codegen


@intrinsic
def prefetch(typer: Any, array: Any, index: Any, count: Any, vectors: Any) -> Any:
    """Fetch into the L2 cache `vectors` vectors at each of `count` indices of the *first* axis.

    An index outside the array is harmless, though slow if no memory is there.
    """
    return _prefetching(array, count, vectors, level=2)


@intrinsic
def prefetch_to_l1(typer: Any, array: Any, index: Any, count: Any, vectors: Any) -> Any:
    return _prefetching(array, count, vectors, level=1)


def _prefetching(array: Any, count: Any, vectors: Any, level: int) -> Any:
    tile = tile_of(array, count, vectors)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cursor = Cursor(context, builder, signature, args)
        start = builder.bitcast(cursor.pointer(0, 0, checked=False), internals.voidptr_t)
        for _ in range(tile.shape[0]):
            for offset in range(0, tile.shape[1] * tile.lanes * cursor.size, CACHE_LINE):
                address = builder.gep(start, [INDEX(offset)])
                options = map(INT32, (0, 4 - level, 1))  # for reading, its locality, as data
                call_llvm(builder, "llvm.prefetch.p0i8", ir.VoidType(), address, *options)
            start = builder.gep(start, [cursor.strides[0]])

    return types.void(array, index_of(array), count, vectors), codegen


@intrinsic
def finish_nontemporal(typer: Any) -> Any:
    """Wait for the stores that went past the caches, so that other threads see them."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), codegen


@intrinsic
def if_16_bits(typer: Any, like: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` if `like` has 16 bits, or else `otherwise`. The two may differ in type."""
    chosen = 1 if like.dtype.bitwidth == 16 else 2

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[chosen]

    return (like, then, otherwise)[chosen](like, then, otherwise), codegen


@intrinsic
def token_rows(typer: Any, array: Any) -> Any:
    """View a C-contiguous array of three axes as a matrix, with one row for each token."""
    matrix, itemsize = array.copy(ndim=2), array.dtype.bitwidth // 8

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = context.make_array(array)(context, builder, args[0])
        tokens, rows, columns = internals.unpack_tuple(builder, given.shape)
        result, length = context.make_array(matrix)(context, builder), builder.mul(rows, columns)
        strides = [builder.mul(length, INDEX(itemsize)), INDEX(itemsize)]
        internals.populate_array(result, given.data, [tokens, length], strides, itemsize, None)
        return result._getvalue()

    return matrix(array), codegen


@intrinsic
def array_at(typer: Any, address: Any, like: Any) -> Any:
    """View the memory at `address` as an array of the type and the shape of `like`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(like)(context, builder, args[1])
        array.data = builder.inttoptr(args[0], array.data.type)
        return array._getvalue()

    return like(address, like), codegen


@intrinsic
def is_set(typer: Any, flag: Any) -> Any:
    """Read a flag that another thread may set. The load is atomic, so it stays inside a loop."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(flag)(context, builder, args[0]).data
        return builder.load_atomic(data, "monotonic", 1)

    return types.uint8(flag), codegen
