"""weight @ v and the sum of v² for a block of tokens, while `layer_post` writes those tokens.

The channels are cut into panels. For a group of LONG tokens, a panel is mixed, stored, copied into
the L1 cache, and multiplied there by the weight, SHORT logits at a time. Meanwhile the next group
arrives from memory.

A token has the same bits in any batch because its sums always have one order: within a panel,
stream after stream; and then panel after panel.
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import Mixing, mix_token, stream
from mhc_np.kernels.cpu.runtime.buffers import aligned
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import lanes, load, prefetch, store, zeros
from mhc_np.kernels.cpu.tile.registers import LONG, SHORT, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.tile.arithmetic import fma, row_sum

BLOCK = 12  # tokens that use a panel of the weight while it is in the L2 cache
PANEL = 1024 // VECTOR_BYTES  # vectors of each stream
FEWEST_FOR_A_GROUP = 3  # fewer tokens are faster one by one than in a tile that is mostly padding
FEWEST_TO_REORDER = 48  # tokens that repay a copy of the weight
_SPAN = 4  # vectors that are copied at a time
_PIECE = PANEL * LONG // 8 if LONG <= 4 else PANEL  # vectors that are asked for at a time


class Weight(NamedTuple):
    """`ordered` is empty, or holds the weight in the order in which `project` reads it."""

    rows: Array
    ordered: Array


def reorder(weight: Array, n: int) -> Array:
    """The weight's rows lie a power of two apart, and so the caches hold few of them."""
    (m, length), step = weight.shape, VECTOR_BYTES // weight.itemsize
    vectors = -(-m // SHORT) * n * -(-length // n // step)
    ordered = aligned((SHORT, (vectors + PANEL) * step), weight.dtype)
    _reorder(ordered, weight, n)
    return ordered


def room_for(n: int, width: int, m: int) -> int:
    """The vectors of workspace that `project` or `project_token` needs, with their sums."""
    return (BLOCK + LONG) * (m + LONG) + LONG * (n * PANEL + width // PANEL + 1)


@Kernel
def _reorder(ordered: Array, weight: Array, n: int) -> None:
    (m, length), step, at = weight.shape, lanes(weight), 0
    width = length // n
    for start in range(0, width, PANEL * step):
        for k in range(0, m, SHORT):
            for j in range(n):
                for c in range(start, min(start + PANEL * step, width), step):
                    values = load(weight, (k, j * width + c), width - c, SHORT, 1)
                    store(ordered, (0, at), step, values)
                    at += step


@helper
def project(
    sums: Array, room: Array, x: Array, mixing: Mixing, weight: Weight, block: int, stop: int
) -> None:
    """Add to each token's row of `sums` a vector for each logit, and to the last its squares.

    Unless `mixing` is empty, it is first written to x.
    """
    width, step = x.shape[2], lanes(x)
    n = weight.rows.shape[1] // width
    packed, _ = carve(room, x, LONG, n * PANEL + 1)
    for start in range(0, width, PANEL * step):
        end = min(start + PANEL * step, width)
        for first in range(block, stop, LONG):
            for t in range(first, first + LONG):
                if t < stop and len(mixing.gate):
                    mix_token(x, mixing, t, start, end)
                _pack(packed[t - first :], sums[t - block :], x, n, min(t, stop - 1), start, end)

            coming = (first + LONG, start) if first + LONG < stop else (block, end)
            if coming[1] == width:
                coming = stop, 0
            _multiply(sums[first - block :], packed, weight, start, end, x, mixing, coming)


@helper
def project_token(sums: Array, room: Array, x: Array, weight: Array, t: int) -> None:
    """`project` for one token, which waits for the weight. That arrives fastest row by row."""
    (m, length), width, step = weight.shape, x.shape[2], lanes(x)
    n, panel = length // width, PANEL * step
    packed, room = carve(room, x, 1, n * PANEL)
    by_panel, _ = carve(room, x, (width - 1) // panel + 1, LONG)
    for start in range(0, width, panel):
        _pack(packed, sums, x, n, t, start, min(start + panel, width))
    for k in range(0, m, LONG):
        for j in range(n):
            for p in range(len(by_panel)):
                dots = load(by_panel, (p, 0), LONG * step, 1, LONG) if j else zeros(x, 1, LONG)
                for c in range(p * panel, min((p + 1) * panel, width), step):
                    weights = load(weight, (k, j * width + c), width - c, LONG, 1).T
                    dots = fma(load(x, (t, stream(x, j), c), width - c, 1, 1), weights, dots)
                store(by_panel, (p, 0), LONG * step, dots)
        total = zeros(x, 1, LONG)
        for p in range(len(by_panel)):
            total = load(by_panel, (p, 0), LONG * step, 1, LONG) + total
        store(sums, (0, k * step), LONG * step, total)


@helper
def _pack(packed: Array, sums: Array, x: Array, n: int, t: int, start: int, end: int) -> None:
    """Copy a panel of token t into the first row of `packed`, and add up its squares."""
    squares, step = zeros(x, 1, _SPAN), lanes(x)
    for j in range(n):
        for c in range(0, end - start, _SPAN * step):
            values = load(x, (t, stream(x, j), start + c), end - start - c, 1, _SPAN)
            squares = fma(values, values, squares)
            store(packed, (0, j * PANEL * step + c), _SPAN * step, values)
    last = 0, sums.shape[1] - step
    store(sums, last, step, row_sum(squares) + load(sums, last, step, 1, 1))


@helper
def _multiply(
    sums: Array,
    packed: Array,
    weight: Weight,
    start: int,
    end: int,
    x: Array,
    mixing: Mixing,
    coming: tuple[int, int],
) -> None:
    """Add the products of a packed panel to `sums`, and fetch the `coming` token and channel."""
    (m, length), width, step = weight.rows.shape, x.shape[2], lanes(x)
    n, strips, count = length // width, (m - 1) // SHORT + 1, end - start
    whole, padded = count // step * step, (count + step - 1) // step * step
    source = weight.ordered if len(weight.ordered) else weight.rows
    for strip in range(strips):
        dots = zeros(x, LONG, SHORT)
        for j in range(n):
            _fetch(x, mixing, coming, j, strip, strips)
            row, column, at = strip * SHORT, j * width + start, j * PANEL * step
            if len(weight.ordered):
                row, column = 0, start * n * strips + (strip * n + j) * padded
            for c in range(0, whole, step):
                weights = load(source, (row, column + c), step, SHORT, 1).T
                dots = fma(load(packed, (0, at + c), step, LONG, 1), weights, dots)
            if whole < count:
                weights = load(source, (row, column + whole), count - whole, SHORT, 1).T
                dots = fma(load(packed, (0, at + whole), step, LONG, 1), weights, dots)
        place, span = (0, strip * SHORT * step), SHORT * step
        store(sums, place, span, dots + load(sums, place, span, LONG, SHORT))


@helper
def _fetch(
    x: Array, mixing: Mixing, coming: tuple[int, int], j: int, turn: int, turns: int
) -> None:
    """Ask for stream j of a group's panel, a few pieces in each turn."""
    (first, start), pieces = coming, PANEL // _PIECE
    for piece in range(turn, LONG * pieces, turns):
        t, c = first + piece // pieces, start + piece % pieces * _PIECE * lanes(x)
        if len(mixing.gate):
            prefetch(mixing.streams, (t, stream(mixing.streams, j), c), _PIECE)
            if j == 0:
                prefetch(mixing.vector, (t, c), _PIECE)
        else:
            prefetch(x, (t, stream(x, j), c), _PIECE)
