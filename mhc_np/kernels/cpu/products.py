"""The inner loops of the projection: dot products between the rows of two matrices.

A *run* is 1 or 2 neighbouring channels: 2 for float32 on AVX-512. One matrix is *packed*:
transposed, so that a vector holds the same run of several of its rows. The other is read where it
lies, and each of its runs is repeated to fill a vector. Either the weight or the streams can be the
packed one.

A dot product is kept as one partial sum for each lane of its run, and `logits._finish_logits` adds
those. A partial sum grows run by run within each *piece* of PIECE channels, and the pieces are then
added up. Every loop here keeps that order, so all give the same bits.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.buffers import CACHE_LINE
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, prefetch, repeat, store, zeros
from mhc_np.kernels.cpu.tile.shuffles import load_transposed, repeat_runs, run_length, spread_runs
from mhc_np.kernels.tile.arithmetic import Tile, add_product, fma

PIECE = 256  # channels. A longer sum in float32 would cost accuracy.


class Panel(NamedTuple):
    """A part of `matrix`: in all its rows, `length` columns from `column` on."""

    matrix: Array
    column: int
    length: int


@helper
def rows_in_a_vector(like: Array) -> int:
    """How many rows of a matrix share each vector when it is packed."""
    return lanes(like) // run_length(like)


@helper
def packed_length(like: Array, count: int) -> int:
    """The length of a `packed` array for `count` channels: it has one row for each run.

    The channels are first padded to whole vectors.
    """
    return (count + lanes(like) - 1) // lanes(like) * rows_in_a_vector(like)


@helper
def pack(packed: Array, panel: Panel) -> None:
    """Transpose `panel` into `packed`. Lanes beyond its rows repeat the last one."""
    (matrix, column, count), step = panel, lanes(packed)
    for v in range(packed.shape[1] // step):
        rows = matrix[min(v * rows_in_a_vector(packed), len(matrix) - 1) :]
        for c in range(0, count, step):
            values = load_transposed(rows, (0, column + c), count - c)
            store(packed, (c // run_length(packed), v * step), step, values)


@helper
def multiply(
    sums: Array,
    v: int,
    panel: Panel,
    packed: Array,
    rows: int,
    vectors: int,
    ahead: tuple[Panel, Panel] | None,
) -> None:
    """Multiply the first `rows` rows of `panel` by the first `vectors` vectors of `packed`.

    The products are added to `sums`, from its vector v on. Meanwhile as many rows of the panels
    `ahead` are fetched, a cache line of each at a time. Fetching them all at once would stall the
    loop.
    """
    (matrix, column, count), step, run = panel, lanes(packed), run_length(packed)
    at, span, line = (0, v * step), vectors * step, CACHE_LINE // matrix.itemsize
    half = count // (2 * line) * line
    for piece in range(0, count, PIECE):
        dots, end = zeros(packed, rows, vectors), min(piece + PIECE, count)
        for start in range(piece, end, line):
            if ahead is not None:
                # Half a panel out of step, or the fetched lines would evict those in use.
                offset = start - half if start >= half else start - half + count
                prefetch(ahead[0].matrix, (0, ahead[0].column + offset), rows, 1)
                if ahead[1].length:
                    prefetch(ahead[1].matrix, (0, ahead[1].column + offset), rows, 1)
            for i in range(start // run, min(start + line, end) // run):
                values = repeat_runs(matrix, (0, column + i * run), rows)
                dots = fma(values, load(packed, (i, 0), span, 1, vectors), dots)
        if end % run:  # the last run has one channel, and the packed one is padded with 0
            values = repeat(matrix, (0, column + end - 1), rows, 1)
            dots = fma(values, load(packed, (end // run, 0), span, 1, vectors), dots)
        store(sums, at, span, dots + load(sums, at, span, rows, vectors))


@helper
def dot_piece(piece: Panel, single: Array, start: int) -> Tile:
    """Multiply a piece's first rows by one other row, into one vector of partial sums.

    Each of those rows gets one run of lanes, whose sum is its dot product. The other row is the
    first of `single`, from `start` on, and is padded with zeros. The piece is packed in registers.
    """
    (matrix, column, count), dots = piece, zeros(single, 1, 1)
    for c in range(0, count, lanes(single)):
        values = load_transposed(matrix, (0, column + c), count - c)
        dots = add_product(spread_runs(single, (0, start + c)), values, dots)
    return dots
