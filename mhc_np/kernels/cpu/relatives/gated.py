"""`gated_pre`, with its matrix products left to BLAS, and kernels for all that lies between them.

One gate serves three times: mean_j sigmoid(z_j) · v_j is u, and with one j it is silu or h_post.
Large logits, underflow or an extreme eps raise `FloatingPointError`, and the reference takes over.
"""

import numpy as np

from mhc_np.arrays import Array, DType, compute_type
from mhc_np.kernels.cpu.blas import product, sum_of_outer_products
from mhc_np.kernels.cpu.mixing import fetch_next
from mhc_np.kernels.cpu.relatives.states import inverse_norm_of, sum_over_chunks
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import add_to, lanes, load, prefetch, store, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tile.wide import SPAN, VECTORS, WIDE, load_wide
from mhc_np.kernels.cpu.tokens import chunk_of, cut, over_tokens
from mhc_np.kernels.tile.arithmetic import Tile, absolute, exp, fma, if_above, row_sum

Params = tuple[Array, Array, Array, Array | None]  # norm_weight, down, up, inject

# An array with no larger entry may owe much to terms that underflowed in float32.
_FAINT = 1e-25
_LARGEST_LOGIT = 128  # float32's error grows with the logits, and nears 2e-5 at this size
_SPAN = 4  # vectors that are normalised at a time
_BLOCK = 32  # tokens that are summed before their sum joins the float64 total


def forward(x: Array, params: Params, eps: float) -> tuple[Array, Array | None]:
    v, _, _, _, z_read, z_post = _read_gate_logits(x, params, eps)
    u = _gate(z_read, v.reshape(x.shape), x.dtype)
    return u, None if z_post is None else _gate(z_post, np.full_like(z_post, 2), v.dtype)


def backward(
    grad_u: Array, grad_h_post: Array, x: Array, params: Params, eps: float
) -> tuple[Array, Params]:
    (tokens, n, width), (norm_weight, down, up, inject) = x.shape, params
    v, inverse_norm, z_low, low, z_read, z_post = _read_gate_logits(x, params, eps)
    grad_z_read, through_gate = _gate_backward(grad_u, z_read, v.reshape(x.shape))
    grad_low, grad_up = product(grad_z_read, up), sum_of_outer_products(grad_z_read, low)
    grad_z_low = np.add(*_gate_backward(grad_low, z_low.copy(), z_low)) / n
    is_faint = _is_faint(low, x, down) or _is_faint(grad_z_read, grad_u, x)
    is_faint |= _is_faint(grad_low, grad_z_read, up) or _is_faint(grad_z_low, grad_low)
    del grad_z_read  # so that its memory can be used again
    grad_v = product(grad_z_low, down)
    grad_z_post, grad_inject = grad_h_post[:, :0], None
    if z_post is not None:
        grad_z_post = _gate_backward(grad_h_post, z_post, np.full_like(z_post, 2 / n))[0]
        grad_inject = sum_of_outer_products(grad_z_post, v)
        is_faint |= _is_faint(grad_z_post, grad_h_post)

    grad_x, inject = empty(x.shape, x.dtype), down[:0] if inject is None else inject
    grads = grad_x, grad_v.reshape(x.shape), through_gate.reshape(x.shape), grad_z_post
    arrays = *grads, x, inverse_norm
    weights = norm_weight.reshape(n, width), inject.reshape(-1, n, width)

    def work(grad_weight: Array, start: int, stop: int) -> None:
        grad_weight[:], block = 0, np.zeros(grad_weight.shape, v.dtype)
        _normalise_backward(grad_weight, block, *cut(arrays, start, stop), *weights)

    grad_weight = sum_over_chunks(work, tokens, n * width, n, width).ravel().astype(v.dtype)
    _decline_if(is_faint or _is_faint(grad_v, grad_u) or _is_faint(grad_v, grad_z_post, inject))
    return grad_x, (grad_weight, sum_of_outer_products(grad_z_low, v), grad_up, grad_inject)


def _decline_if(is_unsafe: bool) -> None:
    if is_unsafe:
        raise FloatingPointError


def _is_faint(array: Array, *factors: Array) -> bool:
    """True if all entries are tiny, and no factor of theirs is 0 throughout."""
    if not array.size or abs(array.flat[0]) >= _FAINT:  # which nearly always settles it
        return False
    return all(f.flat[:1].any() or f.any() for f in factors) and np.abs(array).max() < _FAINT


def _read_gate_logits(
    x: Array, params: Params, eps: float
) -> tuple[Array, Array, Array, Array, Array, Array | None]:
    """v, 1 / r, the low-rank values before and after silu, and the logits of both kinds of gate."""
    _decline_if(not 1e-60 <= (eps or 1) <= 1e60)  # 1 / r could leave float32's range
    (tokens, n, width), (norm_weight, down, up, inject) = x.shape, params
    v, inverse_norm = empty((tokens, n * width), compute_type(x.dtype)), np.empty((tokens, n))

    def normalise(*arrays: Array) -> None:
        _normalise(*arrays, norm_weight.reshape(n, width), eps)

    over_tokens(normalise, chunk_of(x), v.reshape(x.shape), inverse_norm, x)
    z_low = product(v, down.T)[:, None] / n
    low = _gate(z_low, z_low, v.dtype)
    z_post = None if inject is None else product(v, inject.T)[:, None] / n
    return v, inverse_norm, z_low, low, product(low, up.T).reshape(x.shape), z_post


def _gate(z: Array, v: Array, dtype: DType) -> Array:
    out = empty((len(z), z.shape[2]), dtype)
    _decline_if(over_tokens(_gate_kernel, chunk_of(z), out, z, v))
    return out


def _gate_backward(grad: Array, z: Array, v: Array) -> tuple[Array, Array]:
    """The gradients of z and of v, with a row for each token. The second takes z's memory."""
    grad_z, shape = empty(z.shape, z.dtype), (len(z), z.shape[1] * z.shape[2])
    _decline_if(over_tokens(_gate_backward_kernel, chunk_of(z), grad_z, z, grad, v))
    return grad_z.reshape(shape), z.reshape(shape)


@Kernel
def _normalise(v: Array, inverse_norm: Array, x: Array, norm_weight: Array, eps: float) -> None:
    tokens, n, width = x.shape
    for t in range(tokens):
        for j in range(n):
            squares = zeros(WIDE, 1, VECTORS)
            for c in range(0, width, SPAN):
                values = load_wide(x, (t, j, c), width - c)
                squares = fma(values, values, squares)
            inverse_norm[t, j] = inverse_norm_of(lane_sum(row_sum(squares))[0], width, eps)
            for c in range(0, width, _SPAN * lanes(x)):
                prefetch(x, (t, j + 1, c), 1, _SPAN)
                normed = inverse_norm[t, j] * load(x, (t, j, c), width - c, 1, _SPAN)
                gain = 1 + load(norm_weight, (j, c), width - c, 1, _SPAN)
                store(v, (t, j, c), width - c, normed * gain)


@Kernel
def _normalise_backward(
    grad_weight: Array,
    block: Array,
    grad_x: Array,
    grad_v: Array,
    through_gate: Array,
    grad_z_post: Array,
    x: Array,
    inverse_norm: Array,
    norm_weight: Array,
    inject: Array,
) -> None:
    """First complete `grad_v`, with what comes through the gates on v and through h_post."""
    tokens, n, width = x.shape
    for t in range(tokens):
        for j in range(n):
            radial, factor = zeros(x, 1, _SPAN), inverse_norm[t, j]
            for c in range(0, width, _SPAN * lanes(x)):
                at, count = (t, j, c), width - c
                prefetch(x, (t, j + 1, c), 1, _SPAN)
                prefetch(through_gate, (t, j + 1, c), 1, _SPAN)
                g = load(grad_v, at, count, 1, _SPAN) + load(through_gate, at, count, 1, _SPAN)
                for i in range(len(inject)):
                    g = fma(grad_z_post[t, i], load(inject, (i, j, c), count, 1, _SPAN), g)
                normed = factor * load(x, at, count, 1, _SPAN)
                add_to(block, (j, c), count, g * normed)
                g = g * (1 + load(norm_weight, (j, c), count, 1, _SPAN))
                store(grad_v, at, count, g)
                radial = fma(g, normed, radial)
            mean = lane_sum(row_sum(radial * (1 / width)))[0]
            for c in range(0, width, _SPAN * lanes(x)):
                at, count = (t, j, c), width - c
                prefetch(grad_v, (t, j + 1, c), 1, _SPAN)
                normed, g = factor * load(x, at, count, 1, _SPAN), load(grad_v, at, count, 1, _SPAN)
                store(grad_x, at, count, factor * fma(-mean, normed, g))
            if (tokens - 1 - t) % _BLOCK == 0:
                for c in range(width):
                    grad_weight[j, c] += block[j, c]
                    block[j, c] = 0


@Kernel
def _gate_kernel(out: Array, z: Array, v: Array) -> bool:
    """Write mean_j sigmoid(z_j) · v_j. Like its backward, return True if a logit is too large."""
    (tokens, n, width), large = z.shape, zeros(z, 1, 2)
    for t in range(tokens):
        for c in range(0, width, 2 * lanes(z)):
            fetch_next(z, t, 0, n, c, 2)
            fetch_next(v, t, 0, n, c, 2)
            total = zeros(z, 1, 2)
            for j in range(n):
                gate, _, large = _sigmoid(load(z, (t, j, c), width - c, 1, 2), large)
                total = fma(gate, load(v, (t, j, c), width - c, 1, 2), total)
            store(out, (t, c), width - c, total / n)
    return lane_sum(row_sum(large))[0] > 0


@Kernel
def _gate_backward_kernel(grad_z: Array, z: Array, grad: Array, v: Array) -> bool:
    (tokens, n, width), large = z.shape, zeros(z, 1, 2)
    for t in range(tokens):
        for c in range(0, width, 2 * lanes(z)):
            fetch_next(z, t, 0, n, c, 2)
            fetch_next(v, t, 0, n, c, 2)
            g = load(grad, (t, c), width - c, 1, 2) / n
            for j in range(n):
                gate, slope, large = _sigmoid(load(z, (t, j, c), width - c, 1, 2), large)
                store(grad_z, (t, j, c), width - c, g * load(v, (t, j, c), width - c, 1, 2) * slope)
                store(z, (t, j, c), width - c, g * gate)
    return lane_sum(row_sum(large))[0] > 0


@helper
def _sigmoid(z: Tile, large: Tile) -> tuple[Tile, Tile, Tile]:
    """The sigmoid, its slope, and `large` with a 1 in each lane where z is too large."""
    small, large = exp(0 - absolute(z)), if_above(absolute(z), _LARGEST_LOGIT, 1, large)
    larger = 1 / (1 + small)
    return if_above(z, 0, larger, small * larger), small * larger * larger, large
