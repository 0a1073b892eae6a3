"""Both products of the projection's backward pass, for some tokens, a panel of channels at a time.

With g the gradient of weight @ v / r, and a and b a token's two numbers in `through_norm`:

    grad_x = (g @ weight + a · v) · b + the mixing        grad_weight = Σ over tokens g ⊗ (v · b)
"""

from typing import NamedTuple

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.mixing import (
    STREAMS,
    Mixing,
    aggregate_token,
    coefficients,
    mixed,
    stream,
)
from mhc_np.kernels.cpu.runtime.compiler import helper
from mhc_np.kernels.cpu.tile.memory import (
    lanes,
    load,
    prefetch,
    repeat,
    repeat_padded,
    store,
    zeros,
)
from mhc_np.kernels.cpu.tile.registers import LONG, SHORT, VECTOR_BYTES
from mhc_np.kernels.cpu.tile.workspace import carve
from mhc_np.kernels.tile.arithmetic import add_product, fma

_SPANS = 768 // VECTOR_BYTES // SHORT  # of SHORT vectors each, in a panel of one stream
_PANEL = _SPANS * SHORT
_ROW = _PANEL + 1  # rows a power of two apart would compete for the same cache sets


class Targets(NamedTuple):
    """Unless they are empty, grad_y = earlier_post @ grad_x: the start of the layer before."""

    grad_x: Array
    earlier_post: Array
    grad_y: Array


class Factors(NamedTuple):
    by_token: Array  # g
    by_logit: Array  # its transpose
    through_norm: Array


def room_for(tokens: int, n: int, width: int, m: int) -> int:
    """The vectors of workspace that `project_backward` or `project_token_backward` needs."""
    return max(_ROW * n * (m + LONG + tokens), n * (width + 2))


@helper
def project_backward(
    targets: Targets,
    grad_weight: Array,
    factors: Factors,
    mixing: Mixing,
    x: Array,
    weight: Array,
    room: Array,
    first: int,
    stop: int,
    adds: bool,
) -> None:
    """The factors' rows begin at the `first` token."""
    (_, n, width), span = targets.grad_x.shape, SHORT * lanes(x)
    weights, room = carve(room, x, n * _SPANS, len(weight) * SHORT)
    by_row, _ = carve(room, x, LONG, n * _ROW)  # the products, with a token's streams side by side
    products, room = carve(room, x, LONG * n, _ROW)
    normalised, room = carve(room, x, (stop - first) * n, _ROW)
    for start in range(0, width, _SPANS * span):
        end = min(start + _SPANS * span, width)
        _pack_weights(weights, weight, n, start, end)
        for group in range(first, stop, LONG):
            coming = (group + LONG, start) if group + LONG < stop else (first, end)
            for t in range(coming[0], coming[0] + LONG):
                prefetch(mixing.vector, (t, coming[1]), _PANEL)
                prefetch(targets.grad_y, (t, coming[1]), _PANEL)
            by_token = factors.by_token[group - first : stop - first]
            _multiply(by_row, by_token, weights, end - start, x, mixing, coming)
            for t in range(group, min(group + LONG, stop)):
                own = products[(t - group) * n : (t - group + 1) * n]
                copy = normalised[(t - first) * n : (t - first + 1) * n]
                through_norm = factors.through_norm[t - first]
                _write_token(targets, copy, own, through_norm, mixing, x, t, start, end)
        _sum_tokens(grad_weight, factors.by_logit, normalised, n, start, end, adds)


@helper
def project_token_backward(
    targets: Targets,
    grad_weight: Array,
    factors: Factors,
    mixing: Mixing,
    x: Array,
    weight: Array,
    room: Array,
) -> None:
    """For a batch of one token, which waits for the weight. That arrives fastest row by row."""
    (_, n, width), m, step = targets.grad_x.shape, len(weight), lanes(x)
    products, room = carve(room, x, n, (width - 1) // step + 1)
    normalised, room = carve(room, x, n, (width - 1) // step + 1)
    for k in range(0, m, LONG):
        g = repeat_padded(factors.by_logit, (k, 0), LONG, 1).T
        for j in range(n):
            for c in range(0, width, step):
                total = load(products, (j, c), step, 1, 1) if k else zeros(x, 1, 1)
                weights = load(weight, (k, j * width + c), width - c, LONG, 1)
                store(products, (j, c), step, add_product(g, weights, total))
    _write_token(targets, normalised, products, factors.through_norm[0], mixing, x, 0, 0, width)
    for k in range(m):
        for j in range(n):
            for c in range(0, width, step):
                values = load(normalised, (j, c), step, 1, 1)
                store(grad_weight, (k, j * width + c), width - c, factors.by_logit[k, 0] * values)


@helper
def _pack_weights(weights: Array, weight: Array, n: int, start: int, end: int) -> None:
    """A row of `weights` gets one span of one stream, for all the logits."""
    width, span = weight.shape[1] // n, SHORT * lanes(weight)
    for k in range(len(weight)):
        for j in range(n):
            prefetch(weight, (k + 1, j * width + start), _PANEL)
            for s, c in enumerate(range(start, end, span)):
                values = load(weight, (k, j * width + c), end - c, 1, SHORT)
                store(weights, (j * _SPANS + s, k * span), span, values)


@helper
def _multiply(
    products: Array,
    by_token: Array,
    weights: Array,
    count: int,
    x: Array,
    mixing: Mixing,
    coming: tuple[int, int],
) -> None:
    """g @ weight for LONG tokens in `count` channels, while the `coming` tokens' arrive."""
    step, (t, start) = lanes(x), coming
    span = SHORT * step
    for j in range(len(weights) // _SPANS):
        for c in range(0, count, span):
            for i in range(LONG):
                prefetch(x, (t + i, stream(x, j), start + c), SHORT)
                prefetch(mixing.streams, (t + i, stream(mixing.streams, j), start + c), SHORT)
            total = zeros(x, LONG, SHORT)
            for k in range(weights.shape[1] // span):
                values = load(weights, (j * _SPANS + c // span, k * span), span, 1, SHORT)
                total = fma(repeat(by_token, (0, k), LONG), values, total)
            store(products, (0, j * _ROW * step + c), span, total)


@helper
def _write_token(
    targets: Targets,
    normalised: Array,
    products: Array,
    through_norm: Array,
    mixing: Mixing,
    x: Array,
    t: int,
    start: int,
    end: int,
) -> None:
    """Write a panel of token t's targets, and keep v · b in `normalised`."""
    grad_x, earlier_post, grad_y = targets
    a, b, step = through_norm[0], through_norm[1], lanes(x)
    for i in range(0, len(products), STREAMS):
        tiles = coefficients(mixing, t, i)
        for c in range(start, end, step):
            values = load(x, (t, stream(x, i), c), end - c, STREAMS, 1)
            store(normalised, (i, c - start), step, values * b)
            total = fma(a, values, load(products, (i, c - start), step, STREAMS, 1))
            total = fma(total, b, mixed(mixing, tiles, t, i, c, end - c))
            store(grad_x, (t, i, c), end - c, total)
    if len(grad_y):
        aggregate_token(grad_y, earlier_post, grad_x, t, start, end)


@helper
def _sum_tokens(
    grad_weight: Array, by_logit: Array, normalised: Array, n: int, start: int, end: int, adds: bool
) -> None:
    (m, length), span = grad_weight.shape, SHORT * lanes(grad_weight)
    for j in range(n):
        for c in range(0, end - start, span):
            for k in range(0, m, LONG):
                at, count = (k, j * (length // n) + start + c), end - start - c
                for i in range(LONG):
                    prefetch(grad_weight, (k + i, at[1] + span), SHORT)
                total = zeros(grad_weight, LONG, SHORT)
                for t in range(len(normalised) // n):
                    values = load(normalised, (t * n + j, c), span, 1, SHORT)
                    total = fma(repeat(by_logit, (k, t), LONG), values, total)
                if adds:
                    total = total + load(grad_weight, at, count, LONG, SHORT)
                store(grad_weight, at, count, total)
