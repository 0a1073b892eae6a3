"""The kernel for the two matrix products in the projection's backward pass.

A token's row of `factors` holds m numbers g, and then two numbers a and b:

    grad_x = (a · v + g @ weight) · b + the mixing        grad_weight = Σ over tokens g ⊗ (v · b)

g is s times the gradient of weight @ v / r, where s is 1 unless underflow threatens. b = 1 / (r·s),
and a · v is the term that comes through the norm r. The mixing has the other terms of grad_x: those
through h_res and through u.

The work goes through blocks of tokens, and for each block through panels of channels. A panel of
one stream is cut into spans, each as wide as a tile. Every term of grad_x is added to the same
tile in registers, so grad_x is written and rounded only once.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import Mixing, aggregate_token, stream_row
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, prefetch, repeat, store, token_rows, zeros
from mhc_np.kernels.cpu.tile.registers import ACCUMULATORS, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.tile.arithmetic import Tile, fma

SPAN = 4  # vectors in a row of a tile, which then covers whole cache lines
ROWS = ACCUMULATORS // SPAN  # of a tile: tokens for grad_x, and logits for grad_weight
BLOCK = 48  # tokens whose products are summed in registers; a multiple of ROWS
PANEL_BYTES = 1024  # of one stream. A block's panel and the weight's then fit in the L2 cache.
_SPANS = PANEL_BYTES // VECTOR_BYTES // SPAN  # in a panel of one stream


class Targets(NamedTuple):
    """The arrays that are written for each token, and the weights for the second of them.

    grad_y = earlier_post @ grad_x. If it is not wanted, grad_y and earlier_post are empty.
    """

    grad_x: Array
    earlier_post: Array
    grad_y: Array


class _Sources(NamedTuple):
    """What is read for each token."""

    factors: Array
    x: Array
    mixing: Mixing


class _Buffers(NamedTuple):
    """The workspace for one panel. Span s of stream j has the number j·_SPANS + s."""

    weights: Array  # for each span, a row for each logit
    normalised: Array  # v · b: for each span, a row for each of BLOCK tokens
    grad_x: Array  # for each of ROWS tokens, a row with all the spans


def room_for(n: int, m: int) -> int:
    """The number of vectors of workspace that `project_backward` needs."""
    return n * _SPANS * SPAN * (m + BLOCK + ROWS) + ROWS


@Kernel
def project_backward(
    targets: Targets,
    grad_weight: Array,
    factors: Array,
    mixing: Mixing,
    x: Array,
    weight: Array,
    room: Array,
    channels: tuple[int, int],
) -> None:
    """Write the targets and `grad_weight`, from the first of `channels` up to the second.

    grad_x may be the same memory as the mixing's streams.
    """
    (tokens, n, _), panel = targets.grad_x.shape, _SPANS * SPAN * lanes(x)
    weights, room = carve(room, x, n * _SPANS * len(weight), SPAN)
    normalised, room = carve(room, x, n * _SPANS * BLOCK, SPAN)
    grad_x, _ = carve(room, x, ROWS, n * _SPANS * SPAN + 1)  # + 1 staggers the rows in the cache
    buffers = _Buffers(weights, normalised, grad_x)
    sources = _Sources(factors, x, mixing)
    for block in range(0, tokens, BLOCK):
        stop = min(block + BLOCK, tokens)
        for start in range(channels[0], channels[1], panel):
            end = min(start + panel, channels[1])
            _copy_weights(weights, weight, n, start, end)
            for first in range(block, stop, ROWS):
                coming = first + ROWS, start
                if first + ROWS >= stop:
                    coming = (block, end) if end < channels[1] else (stop, channels[0])
                _compute_grad_x(buffers, sources, targets, first, start, end, coming)
                for t in range(first, min(first + ROWS, stop)):
                    _write_token(targets, buffers.grad_x[t - first :], t, start, end)
            _sum_tokens(grad_weight, factors[block:stop], normalised, n, start, end, block > 0)


@helper
def _copy_weights(weights: Array, weight: Array, n: int, start: int, end: int) -> None:
    """Copy a panel of the weight, whose own rows would all compete for the same cache sets."""
    m, width, span = len(weight), weight.shape[1] // n, SPAN * lanes(weight)
    for k in range(m):
        for j in range(n):
            for s, c in enumerate(range(start, end, span)):
                prefetch(weight, (k + 1, j * width + c), 1, SPAN)
                values = load(weight, (k, j * width + c), end - c, 1, SPAN)
                store(weights, ((j * _SPANS + s) * m + k, 0), span, values)


@helper
def _compute_grad_x(
    buffers: _Buffers,
    sources: _Sources,
    targets: Targets,
    t: int,
    start: int,
    end: int,
    coming: tuple[int, int],
) -> None:
    """Compute a panel of grad_x and of v · b into the buffers, for ROWS tokens from t on.

    Between the multiplications, the panel at the `coming` token and channel is fetched.
    """
    (factors, x, mixing), (_, n, width) = sources, targets.grad_x.shape
    m, span = len(buffers.weights) // (n * _SPANS), SPAN * lanes(x)
    for j in range(n):
        for s, c in enumerate(range(start, end, span)):
            number = j * _SPANS + s
            weights = buffers.weights[number * m :]
            # Half a panel out of step, or the fetched lines would evict those in use.
            token, channel = coming[0], coming[1] + (s + _SPANS // 2) % _SPANS * span

            prefetch(x, (token, stream_row(x, j), channel), ROWS, SPAN)
            v = load(token_rows(x), (t, stream_row(x, j) * width + c), end - c, ROWS, SPAN)
            normalised = v * repeat(factors, (t, m + 1), ROWS, 1)
            store(buffers.normalised, (number * BLOCK + t % BLOCK, 0), span, normalised)
            total = v * repeat(factors, (t, m), ROWS, 1)
            total = _add_products(total, factors, t, weights, 0, m // 3)

            prefetch(mixing.streams, (token, stream_row(mixing.streams, j), channel), ROWS, SPAN)
            total = _add_products(total, factors, t, weights, m // 3, 2 * m // 3)

            if j == 0:
                prefetch(mixing.vector, (token, channel), ROWS, SPAN)
            elif j == 1 and len(targets.grad_y):
                prefetch(targets.grad_y, (token, channel), ROWS, SPAN)
            total = _add_products(total, factors, t, weights, 2 * m // 3, m)

            total = total * repeat(factors, (t, m + 1), ROWS, 1)
            if end - c >= span:  # whole vectors are multiplied straight from memory
                total = _add_mixing(total, mixing, t, j, c, span)
            else:
                total = _add_mixing(total, mixing, t, j, c, end - c)
            store(buffers.grad_x, (0, number * span), span, total)


@helper
def _add_products(
    total: Tile, factors: Array, t: int, weights: Array, start: int, stop: int
) -> Tile:
    """Add g @ weight, for the logits from `start` to `stop`."""
    for k in range(start, stop):
        values = load(weights, (k, 0), SPAN * lanes(weights), 1, SPAN)
        total = _add_outer(total, repeat(factors, (t, k), ROWS, 1), values)
    return total


@helper
def _add_mixing(total: Tile, mixing: Mixing, t: int, j: int, c: int, count: int) -> Tile:
    """Add stream j of the mixing, for the tokens from t on and the channels from c on."""
    matrix, streams, gate, vector, transposed = mixing
    n, width = matrix.shape[1], streams.shape[2]
    for k in range(n):
        entry = k * n + j if transposed else j * n + k
        values = load(
            token_rows(streams), (t, stream_row(streams, k) * width + c), count, ROWS, SPAN
        )
        total = fma(repeat(token_rows(matrix), (t, entry), ROWS, 1), values, total)
    if len(gate):
        total = fma(repeat(gate, (t, j), ROWS, 1), load(vector, (t, c), count, ROWS, SPAN), total)
    return total


@helper
def _write_token(targets: Targets, results: Array, t: int, start: int, end: int) -> None:
    """Write a panel of token t's targets, from the first row of `results`."""
    (grad_x, earlier_post, grad_y), span = targets, SPAN * lanes(results)
    for j in range(grad_x.shape[1]):
        for c in range(start, end, span):
            values = load(results, (0, j * _SPANS * span + c - start), span, 1, SPAN)
            store(grad_x, (t, j, c), end - c, values)
    if len(grad_y):
        aggregate_token(grad_y, earlier_post, grad_x, t, start, end)


@helper
def _sum_tokens(
    grad_weight: Array,
    factors: Array,
    normalised: Array,
    n: int,
    start: int,
    end: int,
    accumulate: bool,
) -> None:
    """Write a panel of grad_weight for one block of tokens. With `accumulate`, add to it."""
    (m, length), span = grad_weight.shape, SPAN * lanes(grad_weight)
    for j in range(n):
        for s, c in enumerate(range(start, end, span)):
            column, own = j * (length // n) + c, normalised[(j * _SPANS + s) * BLOCK :]
            for k in range(0, m, ROWS):
                following = (k + ROWS, column) if k + ROWS < m else (0, column + span)
                prefetch(grad_weight, following, ROWS, SPAN)
                total = zeros(grad_weight, ROWS, SPAN)
                for t in range(len(factors)):
                    values = load(own, (t, 0), span, 1, SPAN)
                    total = _add_outer(total, repeat(factors, (t, k), 1, ROWS).T, values)
                if accumulate:
                    total = total + load(grad_weight, (k, column), end - c, ROWS, SPAN)
                store(grad_weight, (k, column), end - c, total)


@helper
def _add_outer(total: Tile, column: Tile, row: Tile) -> Tile:
    """Return total + column ⊗ row. It goes column by column, so `row` needs only one register."""
    return fma(column.T, row.T, total.T).T
