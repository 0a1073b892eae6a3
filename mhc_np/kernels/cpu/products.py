"""The inner loops of the projection: dot products between the rows of two matrices.

One matrix is *packed*: transposed, so that a vector holds the same `unroll` channels of several of
its rows. The other is read where it lies, and as many of its channels are repeated across a vector.

A dot product is kept as `unroll` partial sums, which `logits` adds at the end. Each grows channel
by channel within a summation block, and the blocks are then added up. Both loops here keep that
order, so they give the same bits.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.buffers import CACHE_LINE
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.memory import (
    lanes,
    load,
    prefetch,
    prefetch_to_l1,
    repeat,
    store,
    zeros,
)
from mhc_np.kernels.cpu.tile.shuffles import (
    MOST_LOGITS,
    load_transposed,
    repeat_unrolled,
    spread_unrolled,
    unroll,
)
from mhc_np.kernels.tile.arithmetic import add_product, fma

SUM_BLOCK = 256  # channels. A longer sum in float32 would cost accuracy.
_LEAD = 2 * SUM_BLOCK  # channels between those that are multiplied and those that are fetched


class Panel(NamedTuple):
    """A part of `matrix`: in all its rows, `length` columns from `column` on."""

    matrix: Array
    column: int
    length: int


@helper
def rows_in_a_vector(like: Array) -> int:
    """How many rows of a matrix share each vector when it is packed."""
    return lanes(like) // unroll(like)


@helper
def packed_length(like: Array, count: int) -> int:
    """The length of a `packed` array for `count` channels: a row holds `unroll` of them.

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
            store(packed, (c // unroll(packed), v * step), None, values)


@helper
def multiply_packed(
    sums: Array,
    v: int,
    panel: Panel,
    packed: Array,
    rows: int,
    vectors: int,
    ahead: tuple[Panel, Panel, Array],
) -> None:
    """Multiply the first `rows` rows of `panel` by the first `vectors` vectors of `packed`.

    The products are added to `sums`, from its vector v on. Meanwhile what lies `ahead` is
    fetched, a little at a time so as not to stall the loop: as many rows of two panels, and a row
    of a packed array for each cache line of channels.
    """
    (matrix, column, count), step = panel, unroll(packed)
    at, line = (0, v * lanes(packed)), CACHE_LINE // matrix.itemsize
    half = count // (2 * line) * line
    for first in range(0, count, SUM_BLOCK):
        dots, end = zeros(packed, rows, vectors), min(first + SUM_BLOCK, count)
        for start in range(first, end, line):
            # Half a panel out of step, or the fetched lines would evict those in use.
            offset = start - half if start >= half else start - half + count
            if ahead[0].length:
                prefetch(ahead[0].matrix, (0, ahead[0].column + offset), rows, 1)
            if ahead[1].length:
                prefetch(ahead[1].matrix, (0, ahead[1].column + offset), rows, 1)
            prefetch(ahead[2], (start // line, 0), 1, vectors)
            for i in range(start // step, min(start + line, end) // step):
                values = repeat_unrolled(matrix, (0, column + i * step), rows)
                dots = fma(values, load(packed, (i, 0), None, 1, vectors), dots)
        if end % step:  # one channel is left, and the packed one beside it is 0
            values = repeat(matrix, (0, column + end - 1), rows, 1)
            dots = fma(values, load(packed, (end // step, 0), None, 1, vectors), dots)
        store(sums, at, None, dots + load(sums, at, None, rows, vectors))


@helper
def multiply_unpacked(
    sums: Array, v: int, apart: int, copy: Array, panel: Panel, rows: int, ahead: Panel
) -> None:
    """Multiply `rows` rows of `copy` by one vector's rows of `panel`, packed in registers.

    `copy` is padded with zeros. Summation block b is added to vector v + b·`apart` of `sums`.
    The rows are fetched some way in advance, at the end from the panel `ahead`.
    """
    matrix, column, count = panel
    for first in range(0, count, SUM_BLOCK):
        dots, end = zeros(copy, rows, 1), min(first + SUM_BLOCK, count)
        source, start = matrix, column + first + _LEAD
        if first + _LEAD >= count:
            source, start = ahead.matrix, ahead.column + first + _LEAD - count
        for c in range(first, end, lanes(copy)):
            prefetch_to_l1(source, (0, start + c - first), MOST_LOGITS, 1)
            values = load_transposed(matrix, (0, column + c), count - c)
            dots = add_product(spread_unrolled(copy, (0, c), rows), values, dots)
        at = 0, (v + first // SUM_BLOCK * apart) * lanes(copy)
        store(sums, at, None, dots + load(sums, at, None, rows, 1))
