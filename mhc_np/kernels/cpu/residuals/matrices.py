"""Holds matrices of any size in scratch memory, for `sinkhorn_factors` and `birkhoff`.

Small matrices lie *abreast*: each entry is a vector, with one matrix in each lane. A large matrix
lies alone, and a vector holds neighbouring entries of one of its rows. The same loops serve both,
because a number that belongs to a row always fills a vector: only `whole_sum` and `whole_max` must
know whether the lanes belong together. The choice depends on the matrix's size alone, so its bits
do not depend on the batch.

Rows are padded with zeros to whole vectors, and zero rows are added up to a multiple of `ROWS`. A
*line* is a row of scratch with a number for each column.
"""

import math
from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.lanes import load_columns, max_of_lanes, sum_of_lanes
from mhc_np.kernels.cpu.tile.memory import lanes, load, prefetch, store, token_rows, zeros
from mhc_np.kernels.cpu.tile.registers import VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    absolute,
    add_product,
    filled,
    fma,
    if_above,
    maximum,
    row_max,
)

ROWS = 4  # that a loop takes at a time, so that their sums do not wait for each other
BLOCK = 64  # terms that are summed before their sum joins the total, which keeps it accurate
_MOST_CACHED = 2**22  # entries. A larger matrix is prefetched.
_MOST_ABREAST = 28  # rows. Abreast is faster for many matrices, but one costs as much as 16.


class Form(NamedTuple):
    """How n × n matrices lie in scratch."""

    n: int
    abreast: int  # matrices
    rows: int  # with the padding
    blocks: int  # of rows
    vectors: int  # in a row
    copied: bool  # or else the loops read and write the caller's matrices as they lie
    transposed: bool  # the copies are the transposes


def form_of(n: int, itemsize: int, transposed: bool = False, alone: bool = False) -> Form:
    count = VECTOR_BYTES // itemsize
    abreast = count if n <= _MOST_ABREAST and not alone else 1
    sizes = -(-n // ROWS) * ROWS, -(-n // BLOCK), -(-n * abreast // count)
    return Form(n, abreast, *sizes, abreast > 1 or transposed, transposed)


@helper
def get(matrix: Array, i: int, c: int) -> Tile:
    return load(matrix, (i, c), None, 1, 1)


@helper
def get_rows(matrix: Array, i: int, c: int) -> Tile:
    return load(matrix, (i, c), None, ROWS, 1)


@helper
def put(matrix: Array, i: int, c: int, tile: Tile) -> None:
    store(matrix, (i, c), None, tile)


@helper
def get_unpadded(matrix: Array, i: int, c: int) -> Tile:
    """Like `get_rows`, for rows that may end within a vector. Lanes beyond the end are 0."""
    return load(matrix, (i, c), matrix.shape[1] - c, ROWS, 1)


@helper
def put_unpadded(matrix: Array, i: int, c: int, tile: Tile) -> None:
    store(matrix, (i, c), matrix.shape[1] - c, tile)


@helper
def get_logits(z: Array, i: int, c: int, padding: Array) -> Tile:
    """Like `get_unpadded`, with masks where the line `padding` is 1."""
    return if_above(get(padding, 0, c), 0, -math.inf, get_unpadded(z, i, c))


@helper
def fill(matrix: Array, value: float) -> None:
    for i in range(len(matrix)):
        for c in range(0, matrix.shape[1], lanes(matrix)):
            put(matrix, i, c, zeros(matrix, 1, 1) + value)


@helper
def prepare(k: Array, sums: Array, padding: Array, form: Form) -> None:
    """Clear k's added rows and the column sums, and make a line that is 1 in the padding."""
    for matrix in (k[form.n :], sums, padding):
        fill(matrix, 0.0)
    for j in range(form.n * form.abreast, padding.shape[1]):
        padding[0, j] = 1


@helper
def whole_sum(tile: Tile, form: Form) -> Tile:
    """Finish sums along rows, of which each lane has a part unless the matrices lie abreast."""
    return tile if form.abreast > 1 else sum_of_lanes(tile)


@helper
def whole_max(tile: Tile, form: Form) -> Tile:
    return tile if form.abreast > 1 else max_of_lanes(tile)


@helper
def row_maxima(z: Array, padding: Array, form: Form) -> Tile:
    """The largest logit of each row, where rows `ROWS` apart count as one. NaN is passed over."""
    top = filled(zeros(z, ROWS, 1), -math.inf)
    for i in range(0, len(z), ROWS):
        for c in range(0, z.shape[1], lanes(z)):
            top = maximum(get_logits(z, i, c, padding), top)
    return whole_max(top, form)


@helper
def largest_size(matrix: Array, form: Form) -> Tile:
    """The largest absolute value in the matrix. NaN is passed over."""
    size = zeros(matrix, ROWS, 1)
    for i in range(0, len(matrix), ROWS):
        for c in range(0, matrix.shape[1], lanes(matrix)):
            size = maximum(absolute(get_unpadded(matrix, i, c)), size)
    return whole_max(row_max(size.T), form)


@helper
def row_dots(k: Array, i: int, lines: Array, line: int, form: Form) -> Tile:
    """The products of a line with `ROWS` rows from i on. The last row stands in for added ones."""
    total, width, block = zeros(k, ROWS, 1), k.shape[1], BLOCK * lanes(k)
    k = k[: form.n]  # in the loop, a slice would cost more than the products
    for first in range(0, width, block):
        part = zeros(k, ROWS, 1)
        for c in range(first, min(first + block, width), lanes(k)):
            part = fma(get_rows(k, i, c), get(lines, line, c), part)
        total = total + part
    return whole_sum(total, form)


@helper
def add_rows(sums: Array, weights: Tile, k: Array, i: int, step: int) -> None:
    """Add `ROWS` weighted rows from i on to the column sums, which have a line for each block.

    The rows that come next are `step` further on.
    """
    block = i // BLOCK
    for c in range(0, k.shape[1], lanes(k)):
        if k.size > _MOST_CACHED:
            prefetch(k, (i + step, c), ROWS, 1)
        put(sums, block, c, add_product(weights.T, get_rows(k, i, c), get(sums, block, c)))


@helper
def take_sums(sums: Array, c: int) -> Tile:
    """Return a vector of the column sums, and leave 0 in its place."""
    total = zeros(sums, 1, 1)
    for block in range(len(sums)):
        total = total + get(sums, block, c)
        put(sums, block, c, zeros(sums, 1, 1))
    return total


@helper
def mark(redo: Array, t: int, failed: Tile, form: Form) -> bool:
    """Write 1 to the row `redo` for each matrix that has `failed`. Returns True if any has."""
    store(redo, (0, t), min(form.abreast, redo.shape[1] - t), failed)
    return lane_sum(failed)[0] > 0


@helper
def copy(matrices: Array, t: int, own: Array, rows: range, inward: bool, form: Form) -> None:
    """Copy the matrices from t on to those `rows` of `own`, or back, if the form needs copies.

    The last matrix fills any idle lanes.
    """
    if not form.copied:
        return
    n, step, stop = form.n, lanes(own), rows.stop
    outer, inner = matrices[t], own[:n]
    if form.abreast > 1:
        outer, inner, stop = token_rows(matrices)[t : t + step], inner.reshape(n * n, step), n * n
    target, source = (inner, outer) if inward else (outer, inner)
    turns = form.abreast > 1 and form.transposed
    if turns and not inward:
        _transpose_abreast(own, n)
    for row in range(rows.start, stop, step):
        for c in range(0, inner.shape[1], step):
            i, j = (row, c) if inward else (c, row)
            put_unpadded(target, i, j, load_columns(source, (j, i), source.shape[1] - i))
    if turns and inward:
        _transpose_abreast(own, n)


@helper
def _transpose_abreast(k: Array, n: int) -> None:
    for i in range(n):
        for j in range(i):
            lower, upper = get(k, i, j * lanes(k)), get(k, j, i * lanes(k))
            put(k, i, j * lanes(k), upper)
            put(k, j, i * lanes(k), lower)
