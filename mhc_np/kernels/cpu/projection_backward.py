"""The two matrix products in the projection's backward pass, and the sum that makes grad_x.

A token's row of `factors` holds two numbers a and b, then m numbers g, and then zeros:

    grad_x = (a · v + g @ weight) · b + the mixing        grad_weight = Σ over tokens g ⊗ (v · b)

g is s times the gradient of weight @ v / r, where s is 1 unless underflow threatens. b = 1 / (r·s),
and a · v is the term that comes through the norm r. The mixing has the other terms of grad_x: those
through h_res and through u.

All the tokens go through one panel of channels before the next, so the weight and its gradient stay
in the cache. The products work on scratch alone, and hide the fetching of the streams. In between,
`_write_token` goes along each row of the streams once, and rounds grad_x once.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import STREAMS, Mixing, mixed_tile, stream_row
from mhc_np.kernels.cpu.runtime.buffers import CACHE_LINE
from mhc_np.kernels.cpu.runtime.compiler import Switch, helper
from mhc_np.kernels.cpu.tile.memory import (
    add_to,
    lanes,
    load,
    prefetch,
    prefetch_to_l1,
    repeat,
    store,
    zeros,
)
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.tile.arithmetic import Tile, fma

A, B, G = range(3)  # the columns of `factors`
SPAN = 4  # vectors in a row of a tile, which then covers whole cache lines
ROWS = ACCUMULATORS // SPAN  # of a tile: tokens for grad_x, and logits for grad_weight
BLOCK = 48  # tokens whose products are summed in registers; a multiple of ROWS
PANEL_BYTES = 1024  # of one stream. A block's panel and the weight's then fit in the L2 cache.
_SPANS = PANEL_BYTES // VECTOR_BYTES // SPAN  # in a panel of one stream
FEW = 2  # tokens, for which the weight and its gradient are best taken row by row
_CACHED_WEIGHTS = 2**18  # bytes. A larger panel of the weight is read once for a whole block.
_STRIDE = BLOCK + 1  # rows from one span's tokens to the next span's, which are then in other sets


class Operands(NamedTuple):
    """The arrays that have an entry for each token. grad_x may be the mixing's streams.

    grad_y = earlier_post @ grad_x. If it is not wanted, grad_y and earlier_post are empty.
    """

    grad_x: Array
    grad_y: Array
    earlier_post: Array
    x: Array


class _Panel(NamedTuple):
    """Some channels of every stream, cut into spans. Span s of stream j is number j·_SPANS + s."""

    start: int
    end: int
    spans: int  # in one stream


def scratch_for(n: int, m: int) -> int:
    """The number of vectors of scratch that `project_backward` needs."""
    return n * _SPANS * SPAN * (m + _STRIDE + 1)


@helper
def project_backward(
    operands: Operands,
    mixing: Mixing,
    factors: Array,
    weight: Array,
    grad_weight: Array,
    scratch: Array,
    channels: tuple[int, int],
    few: Switch,
) -> None:
    """Write grad_x, grad_y and `grad_weight`, from the first of `channels` up to the second.

    `few` says that there are at most FEW tokens.
    """
    (tokens, n, _), m, x = operands.grad_x.shape, len(weight), operands.x
    # `weights` has a row for each span and logit. `values` has one for each span and token of a
    # block, with g @ weight at first and then v · b.
    weights, scratch = carve(scratch, x, n * _SPANS * m, SPAN)
    values, scratch = carve(scratch, x, n * _SPANS * _STRIDE, SPAN)
    mixed, _ = carve(scratch, x, n, _SPANS * SPAN)
    group, span = ROWS if n * m * PANEL_BYTES <= _CACHED_WEIGHTS else BLOCK, SPAN * lanes(x)
    for start in range(channels[0], channels[1], _SPANS * span):
        end = min(start + _SPANS * span, channels[1])
        panel = _Panel(start, end, (end - start - 1) // span + 1)
        if few is not None:
            _sum_logits_of_few(values, factors, weight, n, panel)
            for t in range(tokens):
                _write_token(operands, mixing, values[t:], mixed, factors, panel, t)
            _sum_few_tokens(grad_weight, factors, values, n, panel)
            continue
        _copy_weights(weights, weight, n, panel)
        for block in range(0, tokens, BLOCK):
            stop = min(block + BLOCK, tokens)
            for first in range(block, stop, group):
                last = min(first + group, stop)
                _sum_logits(values, factors, weights, m, operands, mixing, panel, first, last)
                for t in range(first, last):
                    _write_token(operands, mixing, values[t - block :], mixed, factors, panel, t)
            _sum_tokens(grad_weight, factors, values, x, n, panel, block, stop)


@helper
def _copy_weights(weights: Array, weight: Array, n: int, panel: _Panel) -> None:
    """Copy a panel of the weight, whose own rows would all compete for the same cache sets."""
    m, width, span = len(weight), weight.shape[1] // n, SPAN * lanes(weight)
    for k in range(m):
        for j in range(n):
            for s in range(panel.spans):
                c = panel.start + s * span
                prefetch_to_l1(weight, (k + 1, j * width + c), 1, SPAN)
                values = load(weight, (k, j * width + c), panel.end - c, 1, SPAN)
                store(weights, ((j * _SPANS + s) * m + k, 0), None, values)


@helper
def _sum_logits(
    values: Array,
    factors: Array,
    weights: Array,
    m: int,
    operands: Operands,
    mixing: Mixing,
    panel: _Panel,
    first: int,
    last: int,
) -> None:
    """Write g @ weight to `values`, for the tokens from `first` to `last`.

    Meanwhile their mixing is fetched, a span at a time. All at once, it would stall the loop.
    """
    for j in range(operands.grad_x.shape[1]):
        for s in range(panel.spans):
            number = j * _SPANS + s
            for t in range(first, last, ROWS):
                total = zeros(values, ROWS, SPAN)
                for part in range(ROWS):
                    row, at = divmod(s * ROWS + part, panel.spans)
                    if t + row < last:
                        _fetch(operands, mixing, t + row, j, panel.start + at * values.shape[1])
                    for k in range(part * m // ROWS, (part + 1) * m // ROWS):
                        own = load(weights, (number * m + k, 0), None, 1, SPAN)
                        total = _add_outer(total, repeat(factors, (t, G + k), ROWS, 1), own)
                store(values, (number * _STRIDE + t % BLOCK, 0), None, total)


@helper
def _sum_logits_of_few(values: Array, factors: Array, weight: Array, n: int, panel: _Panel) -> None:
    """Write the bits of `_sum_logits` along the rows of the weight, where it lies."""
    width = weight.shape[1] // n
    for k in range(len(weight)):
        for j in range(n):
            for s in range(panel.spans):
                c = panel.start + s * values.shape[1]
                prefetch_to_l1(weight, (k + 1, j * width + c), 1, SPAN)
                own = load(weight, (k, j * width + c), panel.end - c, 1, SPAN)
                for t in range(len(factors)):
                    at = (j * _SPANS + s) * _STRIDE + t, 0
                    total = load(values, at, None, 1, SPAN) if k else zeros(values, 1, SPAN)
                    store(values, at, None, fma(factors[t, G + k], own, total))


@helper
def _fetch(operands: Operands, mixing: Mixing, t: int, j: int, c: int) -> None:
    """Fetch a span of the mixing's stream j. Its vector, and grad_y, go with the first two."""
    if len(mixing.matrix):
        prefetch(mixing.streams, (t, stream_row(mixing.streams, j), c), 1, SPAN)
    if j == 0 and len(mixing.gate):
        prefetch(mixing.vector, (t, c), 1, SPAN)
    elif j == 1 and len(operands.grad_y):
        prefetch(operands.grad_y, (t, c), 1, SPAN)


@helper
def _write_token(
    operands: Operands,
    mixing: Mixing,
    values: Array,
    mixed: Array,
    factors: Array,
    panel: _Panel,
    t: int,
) -> None:
    """Write a panel of token t's gradients, and replace its g @ weight in `values` by v · b."""
    (grad_x, grad_y, earlier_post, x), (start, end, spans) = operands, panel
    for i in range(0, len(mixed), STREAMS):
        for c in range(start, end, 2 * lanes(x)):
            store(mixed, (i, c - start), None, mixed_tile(mixing.matrix, mixing, t, i, c, end - c))
    a, b, span = factors[t, A], factors[t, B], SPAN * lanes(x)
    for s in range(spans):
        c, earlier = start + s * span, zeros(x, 1, SPAN)
        for j in range(len(mixed)):
            at = (j * _SPANS + s) * _STRIDE, 0
            v = load(x, (t, stream_row(x, j), c), end - c, 1, SPAN)
            total = fma(v, a, load(values, at, None, 1, SPAN))
            store(values, at, None, v * b)
            total = fma(total, b, load(mixed, (j, s * span), None, 1, SPAN))
            store(grad_x, (t, j, c), end - c, total)
            if len(grad_y):
                rounded = load(grad_x, (t, j, c), end - c, 1, SPAN)  # as `aggregate` would read it
                earlier = fma(earlier_post[t, j], rounded, earlier)
        if len(grad_y):
            store(grad_y, (t, c), end - c, earlier)


@helper
def _sum_tokens(
    grad_weight: Array,
    factors: Array,
    values: Array,
    x: Array,
    n: int,
    panel: _Panel,
    block: int,
    stop: int,
) -> None:
    """Add a block's terms to a panel of grad_weight. The first block writes it instead.

    Meanwhile the next block of x is fetched, a cache line at a time.
    """
    (start, end, spans), width = panel, x.shape[2]
    coming, channel = (stop, start) if stop < len(x) else (0, end)
    for j in range(n):
        row, offset = coming, 0
        for s in range(spans):
            c, own = start + s * values.shape[1], values[(j * _SPANS + s) * _STRIDE :]
            for k in range(0, len(grad_weight), ROWS):
                prefetch_to_l1(grad_weight, (k, j * width + c), ROWS, SPAN)
                total = zeros(values, ROWS, SPAN)
                for t in range(stop - block):
                    if row < min(coming + BLOCK, len(x)):
                        prefetch(x, (row, stream_row(x, j), channel + offset), 1, 1)
                        offset += CACHE_LINE // x.itemsize
                        if offset >= end - start:
                            row, offset = row + 1, 0
                    column = repeat(factors, (block + t, G + k), 1, ROWS).T
                    total = _add_outer(total, column, load(own, (t, 0), None, 1, SPAN))
                if block:
                    add_to(grad_weight, (k, j * width + c), end - c, total)  # rows past m add 0
                else:
                    store(grad_weight, (k, j * width + c), end - c, total)


@helper
def _sum_few_tokens(
    grad_weight: Array, factors: Array, values: Array, n: int, panel: _Panel
) -> None:
    """Write the bits of `_sum_tokens` along the rows of grad_weight."""
    width = grad_weight.shape[1] // n
    for k in range(len(grad_weight)):
        for j in range(n):
            for s in range(panel.spans):
                c, total = panel.start + s * values.shape[1], zeros(values, 1, SPAN)
                prefetch_to_l1(grad_weight, (k + 1, j * width + c), 1, SPAN)
                for t in range(len(factors)):
                    own = load(values, ((j * _SPANS + s) * _STRIDE + t, 0), None, 1, SPAN)
                    total = fma(factors[t, G + k], own, total)
                store(grad_weight, (k, j * width + c), panel.end - c, total)


@helper
def _add_outer(total: Tile, column: Tile, row: Tile) -> Tile:
    """Return total + column ⊗ row. It goes column by column, so `row` needs only one register."""
    return fma(column.T, row.T, total.T).T
