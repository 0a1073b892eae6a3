"""The kernels for `attend_history` and `tanh_pre`, in float64.

Both multiply each normalised state, or stream, by the rows of a weight, turn those logits z into
coefficients, and sum the states. So a token comes from memory once, and then from the cache.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import FLOAT64, Array, compute_type
from mhc_np.kernels.cpu.history import States, of_one_type, states_along, states_of
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import array_at, prefetch, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.wide import LANES, SPAN, VECTORS, WIDE, load_wide, store_wide
from mhc_np.kernels.cpu.tile.workspace import carve, workspace
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.thresholds import SMALLEST_FLOAT64_NORM
from mhc_np.kernels.tile.arithmetic import fma, row_sum
from mhc_np.kernels.tile.halves import as_stored

_LEAST_VALUES, _MOST_VALUES = 2**18, 2**21  # of the states in one chunk


class _Token(NamedTuple):
    """The scratch matrices for one token. Apart from the weight, each has a column for a state."""

    weight: Array  # widened, and shared by all tokens
    z: Array
    inverse_norm: Array
    mixing: Array  # what each state is multiplied by, in u
    grad_z: Array
    radial: Array  # mean(grad · N(state)), for the gradient that reaches N(state)


def attend(
    history: Sequence[Array], query: Array, weight: Array | None, *options: float | bool
) -> Array:
    """`options` are eps, score_scale and mix_normed."""
    states, u = of_one_type(history), empty(history[0].shape, history[0].dtype)
    args = as_stored(u), states_of(states), query[None], _row_or_empty(weight, query), *options
    _run(_attend, args, len(u), 1, len(history), len(query))
    return u


def attend_backward(
    grad: Array, history: Sequence[Array], query: Array, weight: Array | None, *options: float
) -> tuple[Array, Array]:
    """The gradients of the states, and of score_scale · query · weight."""
    states, out = of_one_type(history), empty((len(history), *grad.shape), history[0].dtype)
    arrays = states_along(out, 0), as_stored(grad), states_of(states), query[None]
    args = *arrays, _row_or_empty(weight, query), *options
    return out, _run_backward(_attend_backward, args, len(grad), 1, len(history), len(query))[0]


def tanh_pre(x: Array, weight: Array, bias: Array, scale: Array, eps: float) -> tuple[Array, ...]:
    """u, h_pre, h_post and h_res."""
    (tokens, n, width), dtype = x.shape, compute_type(x.dtype)
    u, res = empty((tokens, width), x.dtype), np.empty((tokens, n, n), dtype)
    pre, post = np.empty((tokens, n), dtype), np.empty((tokens, n), dtype)
    args = as_stored(u), pre, post, res, states_along(x, 1), weight, bias, scale, eps
    _run(_tanh, args, tokens, n + 2, n, width)
    return u, pre, post, res


def tanh_pre_backward(
    grad_u: Array, grad_h: Array, x: Array, weight: Array, bias: Array, scale: Array, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x and of the weight, and the tanh. `grad_h` gains what comes through u."""
    (tokens, n, width), out, tanh = x.shape, empty(x.shape, x.dtype), np.empty_like(grad_h)
    arrays = states_along(out, 1), tanh, grad_h, as_stored(grad_u), states_along(x, 1)
    args = *arrays, weight, bias, scale, eps
    return out, _run_backward(_tanh_backward, args, tokens, n + 2, n, width), tanh


def sum_over_chunks(
    work: Callable[[Array, int, int], object], tokens: int, values: int, *shape: int
) -> Array:
    """Add up what ``work(sums, start, stop)`` adds to float64 zeros, for tokens of `values` values.

    The chunks do not depend on the number of threads, so neither do the bits of the sum.
    """
    chunk = _chunk(tokens, values)
    sums = empty((-(-tokens // chunk) or 1, *shape), FLOAT64)

    def work_on_zeros(start: int, stop: int) -> None:
        sums[start // chunk] = 0
        work(sums[start // chunk], start, stop)

    run_in_chunks(work_on_zeros, tokens, chunk)
    return sums.sum(0) if len(sums) > 1 else sums[0]


def _chunk(tokens: int, values: int) -> int:
    return -(-min(max(tokens * values // 16, _LEAST_VALUES), _MOST_VALUES) // values)


def _row_or_empty(vector: Array | None, like: Array) -> Array:
    return like[None][:0] if vector is None else vector[None]


def _scratch(rows: int, n: int, width: int) -> Array:
    return workspace(rows * (width // LANES + VECTORS) + (2 * rows + 3) * n)


def _run(kernel: Kernel, args: tuple[object, ...], tokens: int, *sizes: int) -> None:
    """`sizes` are the weight's rows, the number of states, and their width."""
    chunk = _chunk(tokens, sizes[1] * sizes[2])
    run_in_chunks(lambda *part: kernel(*args, _scratch(*sizes), *part), tokens, chunk)


def _run_backward(
    kernel: Kernel, args: tuple[object, ...], tokens: int, rows: int, n: int, width: int
) -> Array:
    """Like `_run`, and returns the weight's gradient."""

    def work(grad_weight: Array, start: int, stop: int) -> None:
        kernel(grad_weight, *args, _scratch(rows, n, width), start, stop)

    return sum_over_chunks(work, tokens, n * width, rows, width)


@Kernel
def _attend(
    u: Array,
    states: States,
    query: Array,
    norm_weight: Array,
    eps: float,
    score_scale: float,
    mix_normed: bool,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    token = _prepare(scratch, states, query, norm_weight, score_scale)
    for t in range(start, stop):
        _project(token, states, t, u.shape[1], eps)
        _softmax(token, len(states.addresses))
        for j in range(len(states.addresses) if mix_normed else 0):
            token.mixing[0, j] *= token.inverse_norm[0, j]
        _mix(u, token, states, t)


@Kernel
def _attend_backward(
    grad_direction: Array,
    grad_states: States,
    grad: Array,
    states: States,
    query: Array,
    norm_weight: Array,
    eps: float,
    score_scale: float,
    mix_normed: bool,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    token, n = _prepare(scratch, states, query, norm_weight, score_scale), len(states.addresses)
    p, grad_p = token.mixing, token.grad_z
    for t in range(start, stop):
        _project(token, states, t, grad.shape[1], eps)
        top, mean = _softmax(token, n), 0.0
        for j in range(n):
            factor = token.inverse_norm[0, j] if mix_normed else 1.0
            grad_p[0, j] = (
                factor
                * dot(array_at(states.addresses[j], states.like), t, grad, t, grad.shape[1])[0]
            )
            token.radial[0, j] = p[0, j] * grad_p[0, j] if mix_normed else 0.0
        constant = grad_p[0, top]  # subtracting it keeps the gradient of a p near 1
        for j in range(n):
            mean += p[0, j] * (grad_p[0, j] - constant)
        for j in range(n):
            token.grad_z[0, j] = p[0, j] * (grad_p[0, j] - constant - mean)
            token.mixing[0, j] *= token.inverse_norm[0, j] if mix_normed else 1.0
        _write_gradients(grad_states, grad_direction, grad, token, states, t)


@Kernel
def _tanh(
    u: Array,
    pre: Array,
    post: Array,
    res: Array,
    x: States,
    weight: Array,
    bias: Array,
    scale: Array,
    eps: float,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    token, n = _prepare(scratch, x, weight, weight[:0], 1.0), len(x.addresses)
    for t in range(start, stop):
        _project(token, x, t, u.shape[1], eps)
        for j in range(n):
            pre[t, j] = token.mixing[0, j] = scale[0] * math.tanh(token.z[0, j]) + bias[0, j]
            post[t, j] = scale[1] * math.tanh(token.z[1, j]) + bias[1, j]
            for i in range(n):
                res[t, i, j] = scale[2] * math.tanh(token.z[2 + i, j]) + bias[2 + i, j]
        _mix(u, token, x, t)


@Kernel
def _tanh_backward(
    grad_weight: Array,
    grad_x: States,
    tanh: Array,
    grad_h: Array,
    grad_u: Array,
    x: States,
    weight: Array,
    bias: Array,
    scale: Array,
    eps: float,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    token, n = _prepare(scratch, x, weight, weight[:0], 1.0), len(x.addresses)
    for t in range(start, stop):
        _project(token, x, t, grad_u.shape[1], eps)
        for j in range(n):
            grad_h[t, 0, j] += dot(array_at(x.addresses[j], x.like), t, grad_u, t, grad_u.shape[1])[
                0
            ]
            for k in range(n + 2):
                tanh[t, k, j], cosh = math.tanh(token.z[k, j]), math.cosh(token.z[k, j])
                token.grad_z[k, j] = scale[min(k, 2)] * grad_h[t, k, j] / (cosh * cosh)
            token.mixing[0, j], token.radial[0, j] = scale[0] * tanh[t, 0, j] + bias[0, j], 0.0
        _write_gradients(grad_x, grad_weight, grad_u, token, x, t)


@helper
def _prepare(scratch: Array, states: States, weight: Array, gain: Array, scale: float) -> _Token:
    """Carve the scratch matrices, and widen scale · weight · gain. An empty gain stands for 1."""
    (rows, width), vectors = weight.shape, -(-len(states.addresses) // LANES)
    wide, scratch = carve(scratch, WIDE, rows, -(-width // SPAN) * VECTORS)
    z, scratch = carve(scratch, WIDE, rows, vectors)
    grad_z, scratch = carve(scratch, WIDE, rows, vectors)
    inverse_norm, scratch = carve(scratch, WIDE, 1, vectors)
    mixing, scratch = carve(scratch, WIDE, 1, vectors)
    radial, scratch = carve(scratch, WIDE, 1, vectors)
    for k in range(rows):
        for c in range(0, width, SPAN):
            values = scale * load_wide(weight, (k, c), width - c)
            if len(gain):
                values = values * load_wide(gain, (k, c), width - c)
            store_wide(wide, (k, c), SPAN, values)
    return _Token(wide, z, inverse_norm, mixing, grad_z, radial)


@helper
def dot(a: Array, i: int, b: Array, k: int, width: int) -> tuple[float, float]:
    """a[i] · b[k] and a[i] · a[i], over the first `width` columns."""
    products = squares = zeros(WIDE, 1, VECTORS)
    for c in range(0, width, SPAN):
        values = load_wide(a, (i, c), width - c)
        products = fma(values, load_wide(b, (k, c), width - c), products)
        squares = fma(values, values, squares)
    return lane_sum(row_sum(products))[0], lane_sum(row_sum(squares))[0]


@helper
def inverse_norm_of(squares: float, width: int, eps: float) -> float:
    """1 / r, or NaN if the squares have left float64's range."""
    r = math.sqrt(squares / width + eps)
    return math.nan if r == math.inf or (r < SMALLEST_FLOAT64_NORM and squares > 0) else 1 / r


@helper
def _project(token: _Token, states: States, t: int, width: int, eps: float) -> None:
    """Find the norms and z."""
    for j in range(len(states.addresses)):
        for k in range(len(token.weight)):
            product, squares = dot(
                array_at(states.addresses[j], states.like), t, token.weight, k, width
            )
            if k == 0:
                token.inverse_norm[0, j] = inverse_norm_of(squares, width, eps)
            token.z[k, j] = product * token.inverse_norm[0, j]


@helper
def _softmax(token: _Token, n: int) -> int:
    """Write the softmax of z to `mixing`, and return the index of its largest entry."""
    top, total = 0, 0.0
    for j in range(n):
        top = j if token.z[0, j] > token.z[0, top] else top
    for j in range(n):
        token.mixing[0, j] = math.exp(token.z[0, j] - token.z[0, top])
        total += token.mixing[0, j]
    for j in range(n):
        token.mixing[0, j] /= total
    return top


@helper
def _mix(u: Array, token: _Token, states: States, t: int) -> None:
    width = u.shape[1]
    for c in range(0, width, SPAN):
        total = zeros(WIDE, 1, VECTORS)
        for j in range(len(states.addresses)):
            state = array_at(states.addresses[j], states.like)
            prefetch(state, (t + 1, c), 1, 2)
            total = fma(token.mixing[0, j], load_wide(state, (t, c), width - c), total)
        store_wide(u, (t, c), width - c, total)


@helper
def _write_gradients(
    grad_states: States, grad_weight: Array, grad_u: Array, token: _Token, states: States, t: int
) -> None:
    """Write the states' gradients, through u and through z, and add to that of the weight."""
    (rows, width), n = grad_weight.shape, len(states.addresses)
    for j in range(n):
        for k in range(rows):
            token.radial[0, j] += token.grad_z[k, j] * token.z[k, j]
        token.radial[0, j] /= -width
    for c in range(0, width, SPAN):
        g = load_wide(grad_u, (t, c), width - c)
        for j in range(n):
            state, inverse_norm = (
                array_at(states.addresses[j], states.like),
                token.inverse_norm[0, j],
            )
            prefetch(state, (t + 1, c), 1, 2)
            normed = inverse_norm * load_wide(state, (t, c), width - c)
            total = token.radial[0, j] * normed
            for k in range(rows):
                grad_z = token.grad_z[k, j]
                total = fma(grad_z, load_wide(token.weight, (k, c), SPAN), total)
                so_far = load_wide(grad_weight, (k, c), width - c)
                store_wide(grad_weight, (k, c), width - c, fma(grad_z, normed, so_far))
            total = fma(token.mixing[0, j], g, inverse_norm * total)
            store_wide(
                array_at(grad_states.addresses[j], grad_states.like), (t, c), width - c, total
            )
