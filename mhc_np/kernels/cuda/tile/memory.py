"""What a GPU thread can do beyond tile arithmetic: reach memory, and the other threads.

Kernels see every array as a matrix. `rows`, `columns` and `lanes` must be constants. 16-bit
matrices are widened on load and rounded on store. Compiled kernels run the code from `llvm` in
place of the bodies below, which run in Numba's CUDA simulator.
"""

import sys
import threading
from typing import Any

import numpy as np

from mhc_np.arrays import compute_type
from mhc_np.kernels.cuda.tile import llvm as code
from mhc_np.kernels.tile.arithmetic import Tile
from mhc_np.kernels.tile.llvm import compiled_by

Matrix = Any
Index = tuple[int, int]
WARP = 32  # threads


@compiled_by(code.zeros)
def zeros(like: Matrix, rows: int, columns: int) -> Tile:
    """A tile of zeros, in the type that is computed with for the matrix `like`."""
    return np.zeros((rows, columns), compute_type(like.dtype))


@compiled_by(code.load)
def load(matrix: Matrix, index: Index, rows: int, columns: int, step: int = 1) -> Tile:
    """Load the tile whose first entry is at `index`, taking every `step`-th row.

    Entries past the matrix's end are 0. A tile that fits and is aligned is read up to 128 bits at a
    time.
    """
    assert matrix.size, "the compiled code reads the first entry"
    (i, j), tile = index, zeros(matrix, rows, columns)
    part = matrix[i : i + rows * step : step, j : j + columns]
    tile[: part.shape[0], : part.shape[1]] = part
    return tile


@compiled_by(code.store)
def store(matrix: Matrix, index: Index, tile: Tile) -> None:
    """Store a tile with its first entry at `index`. Entries past the matrix's end are dropped."""
    rows, columns = (max(length - at, 0) for length, at in zip(matrix.shape, index, strict=True))
    matrix[_slices_of(index, *tile.shape)] = tile[:rows, :columns]


@compiled_by(code.load_whole)
def load_whole(matrix: Matrix, index: Index, rows: int, columns: int) -> Tile:
    """`load` without its checks, for a tile that is known to fit and to be aligned."""
    _assert_whole(matrix, index, rows, columns)
    return load(matrix, index, rows, columns)


@compiled_by(code.store_whole)
def store_whole(matrix: Matrix, index: Index, tile: Tile) -> None:
    """`store` without its checks, for a tile that is known to fit and to be aligned."""
    _assert_whole(matrix, index, *tile.shape)
    store(matrix, index, tile)


@compiled_by(code.shared)
def shared(like: Matrix, rows: int, columns: int) -> Matrix:
    """A matrix in the block's shared memory. Each call in the source has its own."""
    caller, unset = sys._getframe(1), zeros(like, rows, columns) + np.nan
    return block_memory().setdefault((caller.f_code, caller.f_lineno, rows, columns), unset)


@compiled_by(code.sum_lanes)
def sum_lanes(tile: Tile, lanes: int) -> Tile:
    """Sum the tiles of each group of `lanes` neighbouring threads, and give each of them the sum.

    `lanes` is a power of two, at most a warp. Every thread of the block must call it.
    """
    thread: Any = threading.current_thread()
    tiles, first = block_memory().setdefault("tiles", {}), thread.thread_id // lanes * lanes
    tiles[thread.thread_id] = tile
    thread.syncthreads()
    sums = np.array([tiles[first + lane] for lane in range(lanes)])
    thread.syncthreads()
    while len(sums) > 1:
        sums = sums[::2] + sums[1::2]
    return sums[0]


@compiled_by(code.flatten)
def flatten(tile: Tile) -> Tile:
    """The tile's entries as one row."""
    return tile.reshape(1, -1)


@compiled_by(code.row_like)
def row_like(tile: Tile, row: int, like: Tile) -> Tile:
    """One row of `tile`, reshaped to the shape of `like`. `row` need not be a constant."""
    return tile[row].reshape(like.shape)


@compiled_by(code.is_between)
def is_between(low: float, tile: Tile, high: float) -> bool:
    """True if low < the tile's only entry < high, and so False for NaN."""
    return low < tile.item() < high


def block_memory() -> dict[Any, Any]:
    """A dict that the simulated threads of one block share."""
    thread: Any = threading.current_thread()
    return vars(thread._manager).setdefault("mhc_np", {})


def _slices_of(index: Index, rows: int, columns: int) -> tuple[slice, slice]:
    assert min(index) >= 0, "the compiled code checks only the far ends"
    return slice(index[0], index[0] + rows), slice(index[1], index[1] + columns)


def _assert_whole(matrix: Matrix, index: Index, rows: int, columns: int) -> None:
    vector_length = code.entries_in_one_access(columns, matrix.itemsize)
    assert index[1] % vector_length == matrix.shape[1] % vector_length == 0, "a misaligned access"
    assert index[0] + rows <= matrix.shape[0], "an access below the matrix"
    assert index[1] + columns <= matrix.shape[1], "an access beside the matrix"
