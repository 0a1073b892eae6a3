"""Computes weight @ v and the sum of v² for a block of tokens, as `layer_post` writes them.

`products` multiplies a packed matrix by one that is read in place. There are three ways to use it:

- `project_many` gets the weight packed, once for the whole call, and reads the streams in place.
- `project_few` has too few tokens to repay that. It packs the streams, a panel of them at a time.
- `project_one` packs the weight in registers, as it uses it.

A token has the same bits in all three, and so in any batch, because all add up the channels in one
order: panel after panel, and within a panel, stream after stream.

Each first writes `mixing` to x, unless it is empty. Each leaves a token's results in its row of
`sums`: the vectors of the packed logits, then one for the squares. `sums` must start as zeros.
"""

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import Mixing, mix_token, stream_row
from mhc_np.kernels.cpu.products import (
    PIECE,
    Panel,
    dot_piece,
    multiply,
    pack,
    packed_length,
    rows_in_a_vector,
)
from mhc_np.kernels.cpu.runtime.buffers import aligned
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import if_16_bits, lanes, load, store, token_rows, zeros
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import run_length, shape_of_vector
from mhc_np.kernels.cpu.tile.workspace import carve, clear
from mhc_np.kernels.tile.arithmetic import fma, row_sum

PANEL = 1024  # channels: a page of float32, which memory delivers fastest whole
BLOCK = 16  # tokens that use a panel of the weight while it is in the cache
_STRIP = 3  # vectors of logits in a tile of `project_many`: the usual 24 logits fill whole strips
_GROUP = ACCUMULATORS // _STRIP  # tokens in that tile
# Rows of the weight in a tile of `project_few`. They share one set of the L1 cache, which has
# eight lines.
_WEIGHT_ROWS = 6
_COPY_ROW = PANEL + 16  # values. The extra cache line puts each row of a copy in other sets.


def logit_vectors(m: int, itemsize: int) -> int:
    """The number of vectors that m logits are packed into."""
    vectors = -(-m // shape_of_vector(itemsize)[0])
    if vectors % _STRIP == 2:
        vectors += 1  # a padded strip is faster than two single vectors
    return vectors


def room_for(n: int, width: int, m: int, itemsize: int) -> int:
    """The number of vectors of workspace for a block's `sums` and any of the three projections."""
    sums, copy = logit_vectors(m, itemsize) + 1, _COPY_ROW * itemsize // VECTOR_BYTES
    for_few = BLOCK * (2 * copy + m)  # a copy, the same packed, and sums by logit
    for_one = n * -(-width // PIECE) * (PIECE * itemsize // VECTOR_BYTES + 1)
    return BLOCK * sums + max(for_few, for_one)


def pack_weight(weight: Array, n: int) -> Array:
    """Pack the weight for `project_many`: a matrix for each strip of logits."""
    (m, length), lane_count = weight.shape, VECTOR_BYTES // weight.itemsize
    vectors = logit_vectors(m, weight.itemsize)
    rows = n * -(-length // n // lane_count) * shape_of_vector(weight.itemsize)[0]
    packed = aligned((-(-vectors // _STRIP), rows, min(vectors, _STRIP) * lane_count), weight.dtype)
    _pack_weight(packed, weight, n)
    return packed


@Kernel
def _pack_weight(packed: Array, weight: Array, n: int) -> None:
    width = weight.shape[1] // n
    for strip in range(len(packed)):
        rows = weight[strip * _STRIP * rows_in_a_vector(weight) :]
        for start in range(0, width, PANEL):
            count = min(PANEL, width - start)
            for j in range(n):
                first = _packed_row(weight, n, j, start, count)
                pack(packed[strip, first:], Panel(rows, j * width + start, count))


@helper
def _packed_row(like: Array, n: int, j: int, start: int, count: int) -> int:
    """The row of the packed weight at which a panel of stream j begins.

    Panels are packed in the order in which they are used.
    """
    return n * packed_length(like, start) + j * packed_length(like, count)


@helper
def project_many(
    sums: Array, room: Array, x: Array, mixing: Mixing, packed: Array, n: int, block: int, stop: int
) -> None:
    """Project the tokens from `block` to `stop` by groups, each while the next one is fetched."""
    width, vectors = x.shape[2], sums.shape[1] // lanes(x) - 1
    widened, _ = carve(room, x, _GROUP, _COPY_ROW // lanes(x))
    for start in range(0, width, PANEL):
        count = min(PANEL, width - start)
        for first in range(block, stop, _GROUP):
            _mix_panel(x, mixing, first, min(first + _GROUP, stop), start, count)
            coming = first + _GROUP, start
            if first + _GROUP >= stop:
                coming = (block, start + count) if start + count < width else (stop, 0)

            own = sums[first - block :]
            for j in range(n):
                panel, copy = _panel_of(x[first:stop], j, start, count), Panel(widened, 0, count)
                if x.itemsize == 2:  # first, because it also fills the widened copy
                    _add_squares(own, panel, _GROUP, copy)
                values, ahead = if_16_bits(x, copy, panel), _inputs_of(x, mixing, j, coming)
                for strip in range(len(packed)):
                    weights, v = packed[strip, _packed_row(x, n, j, start, count) :], strip * _STRIP
                    if v + 1 < vectors:
                        multiply(own, v, values, weights, _GROUP, _STRIP, ahead)
                    else:
                        multiply(own, v, values, weights, _GROUP, 1, ahead)
                if x.itemsize > 2:  # last, when the panel is in the L1 cache
                    _add_squares(own, panel, _GROUP, None)


@helper
def _inputs_of(x: Array, mixing: Mixing, j: int, coming: tuple[int, int]) -> tuple[Panel, Panel]:
    """The panels of the streams and of y to prefetch for stream j.

    `coming` is the token and the channel at which they begin. y is fetched with stream 0 only.
    """
    (t, start), mixes = coming, len(mixing.gate) > 0
    streams = _panel_of((mixing.streams if mixes else x)[t:], j, start, PANEL)
    return streams, Panel(mixing.vector[t:], start, PANEL if mixes and j == 0 else 0)


@helper
def project_few(
    sums: Array, room: Array, x: Array, mixing: Mixing, weight: Array, n: int, block: int, stop: int
) -> None:
    """Project the tokens from `block` to `stop` together, reading the weight once."""
    tokens, width, m, run = stop - block, x.shape[2], len(weight), run_length(x)
    in_a_vector = rows_in_a_vector(x)
    copy, room = carve(room, x, 2 * in_a_vector, _COPY_ROW // lanes(x))
    packed, room = carve(room, x, packed_length(x, PANEL), 2 if tokens > in_a_vector else 1)
    by_logit, _ = carve(room, x, m, (tokens - 1) // in_a_vector + 1)
    clear(by_logit)
    # `pack` reads these rows, which no token fills. Stray bits might be subnormals, which are slow.
    clear(copy[tokens : packed.shape[1] // run])

    for start in range(0, width, PANEL):
        count = min(PANEL, width - start)
        _mix_panel(x, mixing, block, stop, start, count)
        for j in range(n):
            for first in range(0, tokens, 2 * in_a_vector):
                for t in range(first, min(first + 2 * in_a_vector, tokens)):
                    panel = _panel_of(x[block + t :], j, start, count)
                    _add_squares(sums[t:], panel, 1, Panel(copy[t - first :], 0, count))
                pack(packed, Panel(copy, 0, count))
                for k in range(0, m, _WEIGHT_ROWS):
                    v, rows = first // in_a_vector, Panel(weight[k:], j * width + start, count)
                    if tokens - first > in_a_vector:
                        multiply(by_logit[k:], v, rows, packed, _WEIGHT_ROWS, 2, None)
                    else:
                        multiply(by_logit[k:], v, rows, packed, _WEIGHT_ROWS, 1, None)

    for t in range(tokens):
        for i in range(m * run):
            sums[t, i] = by_logit[i // run, t * run + i % run]


@helper
def project_one(
    sums: Array, room: Array, x: Array, mixing: Mixing, weight: Array, n: int, t: int
) -> None:
    """Project token t alone.

    Its speed is set by reading the weight, which is fastest in whole rows. So the pieces are
    multiplied in the order of the weight, and only then added in the usual order.
    """
    width, step = x.shape[2], lanes(x)
    pieces = (width - 1) // PIECE + 1
    copy, room = carve(room, x, n, pieces * PIECE // step)
    dots, _ = carve(room, x, n, pieces)
    _mix_panel(x, mixing, t, t + 1, 0, width)
    for start in range(0, width, PANEL):
        for j in range(n):
            panel = _panel_of(x[t:], j, start, min(PANEL, width - start))
            _add_squares(sums, panel, 1, Panel(copy[j:], start, panel.length))

    for k in range(0, len(weight), rows_in_a_vector(x)):
        for j in range(n):
            for p in range(pieces):
                piece = Panel(weight[k:], j * width + p * PIECE, min(PIECE, width - p * PIECE))
                store(dots, (j, p * step), step, dot_piece(piece, copy[j:], p * PIECE))
        total = zeros(x, 1, 1)
        for first in range(0, pieces, PANEL // PIECE):
            for j in range(n):
                for p in range(first, min(first + PANEL // PIECE, pieces)):
                    total = load(dots, (j, p * step), step, 1, 1) + total
        store(sums, (0, k * run_length(x)), step, total)


@helper
def _mix_panel(x: Array, mixing: Mixing, first: int, stop: int, start: int, count: int) -> None:
    """Write a panel of the mixing, if any, to x for the tokens from `first` to `stop`."""
    if len(mixing.gate):
        for t in range(first, stop):
            mix_token(x, mixing, t, start, start + count, False)


@helper
def _panel_of(x: Array, j: int, start: int, count: int) -> Panel:
    """View `count` channels of stream j as a panel, with a row for each token."""
    width = x.shape[2]
    return Panel(token_rows(x), stream_row(x, j) * width + start, count)


@helper
def _add_squares(sums: Array, panel: Panel, tokens: int, copy: Panel | None) -> None:
    """Add the squares of the panel's first `tokens` rows to the last vector of their `sums`.

    A `copy` receives the same values, widened and padded with zeros.
    """
    (matrix, column, count), step = panel, lanes(sums)
    squares = zeros(sums, tokens, 2)
    for c in range(0, count, 2 * step):
        values = load(matrix, (0, column + c), count - c, tokens, 2)
        squares = fma(values, values, squares)
        if copy is not None:
            store(copy.matrix, (0, copy.column + c), 2 * step, values)
    last = 0, sums.shape[1] - step
    store(sums, last, step, row_sum(squares) + load(sums, last, step, tokens, 1))
