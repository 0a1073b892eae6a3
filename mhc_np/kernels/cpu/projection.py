"""Computes weight @ v and the sum of v² for a block of tokens, as `layer_post` writes them.

- `project_many` gets the weight packed, once for the whole call.
- `project_few` has too few tokens to repay that, and packs it in registers as it goes.
- `project_one` does so too, along whole rows of the weight.

A token has the same bits in all three, and so in any batch, because all add up the channels in one
order: panel after panel, and within a panel, stream after stream.

Each first writes `mixing` to x, unless it is empty. Each leaves a token's results in its row of
`sums`: the vectors of the packed logits, then one for the squares. `sums` must start as zeros.
"""

from functools import partial

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import Mixing, mix_token, stream_row
from mhc_np.kernels.cpu.products import (
    SUM_BLOCK,
    Panel,
    multiply_packed,
    multiply_unpacked,
    pack,
    packed_length,
    rows_in_a_vector,
)
from mhc_np.kernels.cpu.runtime.buffers import aligned
from mhc_np.kernels.cpu.runtime.compiler import Kernel, Switch, helper
from mhc_np.kernels.cpu.tile.memory import (
    if_16_bits,
    lanes,
    load,
    prefetch,
    store,
    token_rows,
    zeros,
)
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.shuffles import MOST_LOGITS, shape_of_vector
from mhc_np.kernels.cpu.tile.workspace import carve, clear
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.tile.arithmetic import fma, row_sum

PANEL = 1024  # channels: a page of float32, which memory delivers fastest whole
BLOCK = 16  # tokens that use a panel of the weight while it is in the cache
_CACHED_WEIGHTS = 3 * 2**18  # bytes of a panel of the weight that stay in the L2 cache
_LEAST_PACKED = 2**18  # values, which repay waking a thread
_STRIP = 3  # vectors of logits in a tile of `project_many`: the usual 24 logits fill whole strips
_TOKENS = ACCUMULATORS // _STRIP  # tokens in that tile
_HALF_TOKENS = _TOKENS // 2
_MIXED_SPAN = 4  # vectors that `project_one` mixes between two prefetches
_COPY_ROW = PANEL + 16  # values. The extra cache line puts each row of a copy in other sets.


def logit_vectors(m: int, itemsize: int) -> int:
    """The number of vectors that m logits are packed into."""
    vectors = -(-m // shape_of_vector(itemsize)[0])
    if vectors % _STRIP == 2:
        vectors += 1  # a padded strip is faster than two single vectors
    return vectors


def has_short_strip(vectors: int) -> Switch:
    """True if the last strip of that many vectors of logits has only one."""
    return vectors % _STRIP == 1 or None


def block_for(n: int, width: int, m: int, itemsize: int) -> int:
    """The number of tokens in a block: more if a panel of the weight cannot stay in the cache."""
    return BLOCK if n * min(width, PANEL) * m * itemsize <= _CACHED_WEIGHTS else 4 * BLOCK


def scratch_for(block: int, n: int, width: int, m: int, itemsize: int) -> int:
    """The number of vectors of scratch for a block's `sums` and any of the projections."""
    copy = _COPY_ROW * itemsize // VECTOR_BYTES
    for_one = n * -(-width // PANEL) * (copy + PANEL // SUM_BLOCK)
    return block * (logit_vectors(m, itemsize) + 1) + max(block * copy, for_one)


def pack_weight(weight: Array, n: int) -> Array:
    """Pack the weight for `project_many`: a matrix for each strip of logits."""
    (m, length), lane_count = weight.shape, VECTOR_BYTES // weight.itemsize
    vectors = logit_vectors(m, weight.itemsize)
    rows = n * -(-length // n // lane_count) * shape_of_vector(weight.itemsize)[0]
    packed = aligned((-(-vectors // _STRIP), rows, min(vectors, _STRIP) * lane_count), weight.dtype)
    strips = _LEAST_PACKED // packed[0].size + 1
    run_in_chunks(partial(_pack_weight, packed, weight, n), len(packed), strips)
    return packed


@Kernel
def _pack_weight(packed: Array, weight: Array, n: int, begin: int, end: int) -> None:
    width = weight.shape[1] // n
    for strip in range(begin, end):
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
    sums: Array,
    scratch: Array,
    x: Array,
    mixing: Mixing,
    packed: Array,
    short_strip: Switch,
    n: int,
    block: int,
    stop: int,
) -> None:
    """Project the tokens from `block` to `stop` by groups, each while the next one is fetched."""
    width, group = x.shape[2], _TOKENS if len(sums) == BLOCK else len(sums)
    widened, _ = carve(scratch, x, group, _COPY_ROW // lanes(x))
    for start in range(0, width, PANEL):
        count = min(PANEL, width - start)
        for first in range(block, stop, group):
            last = min(first + group, stop)
            _mix_panel(x, mixing, first, last, start, count)
            token, channel = last, start
            if last == stop:
                token, channel = (block, start + count) if start + count < width else (stop, 0)

            for j in range(n):
                for strip in range(len(packed)):
                    row, v = _packed_row(sums, n, j, start, count), strip * _STRIP
                    weights, wraps = packed[strip, row:], strip + 1 == len(packed)
                    row += packed_length(sums, count) if wraps else 0
                    for t in range(first, last, _TOKENS):
                        own, rows = sums[t - block :], widened[t - first :]
                        panel = _panel_of(x[t:last], j, start, count)
                        copy = if_16_bits(x, rows, None)
                        if copy is not None and strip == 0:  # first, because it also fills the copy
                            _add_squares(own, panel, _TOKENS, copy)
                        values = if_16_bits(x, Panel(rows, 0, count), panel)
                        share = (t - first) * packed_length(sums, count) // group
                        upcoming = packed[0 if wraps else strip + 1, row + share :]
                        streams, y = _inputs_of(x, mixing, j, token + t - first, channel, not strip)
                        ahead = streams, y, upcoming
                        if short_strip is not None and wraps:
                            multiply_packed(own, v, values, weights, _TOKENS, 1, ahead)
                        else:
                            multiply_packed(own, v, values, weights, _TOKENS, _STRIP, ahead)
                        if copy is None and strip == 0:  # last, when the panel is in the L1 cache
                            _add_squares(own, panel, _TOKENS, copy)


@helper
def _inputs_of(
    x: Array, mixing: Mixing, j: int, t: int, start: int, wanted: bool
) -> tuple[Panel, Panel]:
    """The panels of the streams and of y to prefetch for stream j, from that token and channel on.

    They are empty unless they are `wanted`. y is fetched with stream 0 only.
    """
    mixes, count = len(mixing.gate) > 0, PANEL if wanted else 0
    streams = _panel_of((mixing.streams if mixes else x)[t:], j, start, count)
    return streams, Panel(mixing.vector[t:], start, count if mixes and j == 0 else 0)


@helper
def project_few(
    sums: Array,
    scratch: Array,
    x: Array,
    mixing: Mixing,
    weight: Array,
    n: int,
    block: int,
    stop: int,
) -> None:
    """Project the tokens from `block` to `stop`. Reading the weight sets the speed."""
    width, m, rows = x.shape[2], len(weight), rows_in_a_vector(weight)
    copy, _ = carve(scratch, x, _TOKENS, _COPY_ROW // lanes(x))
    for start in range(0, width, PANEL):
        count = min(PANEL, width - start)
        _mix_panel(x, mixing, block, stop, start, count)
        for j in range(n):
            column = j * width + start
            following = column + width if j + 1 < n else start + count
            for first in range(block, stop, _TOKENS):
                own, tokens = sums[first - block :], min(_TOKENS, stop - first)
                for t in range(tokens):
                    panel = _panel_of(x[first + t :], j, start, count)
                    _add_squares(own[t:], panel, 1, copy[t:])
                for k in range(0, m, rows):
                    ahead = Panel(weight[k + rows :], column, count)
                    if k + rows >= m:
                        ahead = Panel(weight, following, count)
                    v, panel = k // rows, Panel(weight[k:], column, count)
                    if tokens <= _HALF_TOKENS:
                        multiply_unpacked(own, v, 0, copy[:tokens], panel, _HALF_TOKENS, ahead)
                    else:
                        multiply_unpacked(own, v, 0, copy[:tokens], panel, _TOKENS, ahead)


@helper
def project_one(
    sums: Array, scratch: Array, x: Array, mixing: Mixing, weight: Array, n: int, t: int
) -> None:
    """Project token t alone.

    Its speed is set by reading the weight, which is fastest in whole rows. So the summation blocks
    are multiplied in the order of the weight, and only then added in the usual order.
    """
    width, rows, step = x.shape[2], rows_in_a_vector(weight), lanes(x)
    panels = n * ((width - 1) // PANEL + 1)
    copy, scratch = carve(scratch, x, panels, _COPY_ROW // step)
    dots, _ = carve(scratch, x, panels, PANEL // SUM_BLOCK)
    for c in range(0, width if len(mixing.gate) else 0, _MIXED_SPAN * step):
        prefetch(weight, (0, c), MOST_LOGITS, _MIXED_SPAN)  # so that memory is not idle meanwhile
        _mix_panel(x, mixing, t, t + 1, c, min(_MIXED_SPAN * step, width - c))
    for p in range(panels):
        start = p // n * PANEL
        _add_squares(sums, _panel_of(x[t:], p % n, start, min(PANEL, width - start)), 1, copy[p:])

    last = (len(weight) - 1) // rows * rows
    for k in range(0, len(weight), rows):
        clear(dots)
        for j in range(n):
            for start in range(0, width, PANEL):
                p, count = start // PANEL * n + j, min(PANEL, width - start)
                panel = Panel(weight[k:], j * width + start, count)
                wraps, column = divmod(panel.column + count, n * width)
                ahead = Panel(weight[min(k + wraps * rows, last) :], column, count)
                multiply_unpacked(dots[p:], 0, 1, copy[p:], panel, 1, ahead)
        total = zeros(x, 1, 1)
        for p in range(panels):
            for c in range(0, dots.shape[1], step):
                total = load(dots, (p, c), None, 1, 1) + total
        store(sums, (0, k // rows * step), None, total)


@helper
def _mix_panel(x: Array, mixing: Mixing, first: int, stop: int, start: int, count: int) -> None:
    """Write a panel of the mixing, if any, to x for the tokens from `first` to `stop`."""
    if len(mixing.gate):
        for t in range(first, stop):
            mix_token(x, mixing, t, range(start, start + count), False, None)


@helper
def _panel_of(x: Array, j: int, start: int, count: int) -> Panel:
    """View `count` channels of stream j as a panel, with a row for each token."""
    width = x.shape[2]
    return Panel(token_rows(x), stream_row(x, j) * width + start, count)


@helper
def _add_squares(sums: Array, panel: Panel, tokens: int, copy: Array | None) -> None:
    """Add the squares of the panel's first `tokens` rows to the last vector of their `sums`.

    A `copy` receives the same values, widened and padded with zeros.
    """
    (matrix, column, count), step = panel, lanes(sums)
    squares = zeros(sums, tokens, 2)
    for c in range(0, count, 2 * step):
        values = load(matrix, (0, column + c), count - c, tokens, 2)
        squares = fma(values, values, squares)
        if copy is not None:
            store(copy, (0, c), None, values)
    last = 0, sums.shape[1] - step
    store(sums, last, None, row_sum(squares) + load(sums, last, None, tokens, 1))
