"""The kernels of `aggregate` and `layer_post`, and of their backward passes.

A block takes one token, and sweeps once along its width.
"""

import functools
from typing import Any

from numba import cuda

from mhc_np.backend import Aggregated, Mixed
from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.limits import check_streams
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.llvm import WIDEST_ACCESS
from mhc_np.kernels.cuda.tile.memory import Matrix, load, store, zeros
from mhc_np.kernels.cuda.tile.reductions import sum_block, threads_for
from mhc_np.kernels.tile.arithmetic import Tile, add_product, portable
from mhc_np.params import Mappings

FEW_STREAMS = 4  # with more, a thread takes half as much at a time, to spare its registers


def aggregate(x: DeviceArray, h_pre: DeviceArray) -> DeviceArray:
    u = x.device.empty((len(x), x.shape[2]), x.dtype)
    _launch_over_tokens(_aggregate, x, u, x, h_pre)
    return u


def aggregate_backward(
    grad: DeviceArray, x: DeviceArray, h_pre: DeviceArray, alone: bool
) -> tuple[Aggregated | DeviceArray, DeviceArray]:
    grad_x = x.device.empty(x.shape, x.dtype) if alone else None
    grad_pre = x.device.empty(h_pre.shape, h_pre.dtype)
    _launch_over_tokens(_aggregate_backward, x, grad_pre, grad_x, grad, x, h_pre)
    return Aggregated(h_pre, grad) if grad_x is None else grad_x, grad_pre


def layer_post(post: Any, convention: Convention, out: DeviceArray | None = None) -> DeviceArray:
    x = post.x
    out = x.device.empty(x.shape, x.dtype) if out is None else out
    _launch_over_tokens(_layer_post, x, out, *post, convention.transpose)
    return out


def layer_post_backward(grad: DeviceArray, post: Any, convention: Convention) -> tuple[Any, ...]:
    x, y, h_post, h_res = post
    empty = x.device.empty
    grad_x, grad_y = empty(x.shape, x.dtype), empty(y.shape, x.dtype)
    grads = grad_x, grad_y, empty(h_post.shape, h_res.dtype), empty(h_res.shape, h_res.dtype)
    _launch_over_tokens(_layer_post_backward, x, *grads, grad, *post, convention.transpose)
    return grads


def mixing_backward(
    grad: DeviceArray, grad_u: DeviceArray, post: Any, h_pre: Any, convention: Convention
) -> tuple[list[Any], Mappings]:
    x, y, h_post, h_res = post
    grads = x.device.empty_together(h_pre.dtype, h_pre.shape, h_post.shape, h_res.shape)
    _launch_over_tokens(_all_dots, x, *grads, grad, grad_u, x, y, convention.transpose)
    return [Mixed(h_res, grad, convention.transpose), Aggregated(h_pre, grad_u)], Mappings(*grads)


def _launch_over_tokens(kernel: Kernel, x: DeviceArray, *args: Any) -> None:
    """Launch a block for each token of x, with n and `span` added to the kernel's arguments."""
    tokens, n, width = x.shape
    threads, *constants = _plan(n, width, x.dtype.itemsize)
    kernel((tokens,), threads, *args, *constants)


@functools.lru_cache(maxsize=256)
def _plan(n: int, width: int, itemsize: int) -> tuple[int, Constant, Constant]:
    """The threads in a block, n, and the `span` of channels that a thread takes at a time."""
    span = WIDEST_ACCESS // itemsize // (1 if check_streams(n) <= FEW_STREAMS else 2)
    return threads_for(blocks(width, span)), Constant(n), Constant(span)


@portable
def layer_post_tile(streams: Tile, y: Tile, post: Tile, res: Tile, transpose: bool) -> Tile:
    """`layer_post` on some channels of one token."""
    return add_product(res.T if transpose else res, streams, post.T * y)


@Kernel
def _aggregate(u: Matrix, x: Matrix, h_pre: Matrix, n: int, span: int) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    pre = load(h_pre, (t, 0), 1, n)
    while c < x.shape[1]:
        store(u, (t, c), pre @ load(x, (t * n, c), n, span))
        c += cuda.blockDim.x * span


@Kernel
def _aggregate_backward(
    grad_pre: Matrix, grad_x: Matrix, grad: Matrix, x: Matrix, h_pre: Matrix, n: int, span: int
) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    pre, dots = load(h_pre, (t, 0), 1, n), zeros(x, 1, n)
    while c < x.shape[1]:
        g, streams = load(grad, (t, c), 1, span), load(x, (t * n, c), n, span)
        dots = add_product(g, streams.T, dots)
        if grad_x is not None:
            store(grad_x, (t * n, c), pre.T * g)
        c += cuda.blockDim.x * span
    dots = sum_block(dots, x, 1, n)
    if cuda.threadIdx.x == 0:
        store(grad_pre, (t, 0), dots)


@Kernel
def _layer_post(
    out: Matrix,
    x: Matrix,
    y: Matrix,
    h_post: Matrix,
    h_res: Matrix,
    transpose: bool,
    n: int,
    span: int,
) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    post, res = load(h_post, (t, 0), 1, n), load(h_res, (t * n, 0), n, n)
    while c < x.shape[1]:
        streams, output = load(x, (t * n, c), n, span), load(y, (t, c), 1, span)
        store(out, (t * n, c), layer_post_tile(streams, output, post, res, transpose))
        c += cuda.blockDim.x * span


@Kernel
def _layer_post_backward(
    grad_x: Matrix,
    grad_y: Matrix,
    grad_post: Matrix,
    grad_res: Matrix,
    grad: Matrix,
    x: Matrix,
    y: Matrix,
    h_post: Matrix,
    h_res: Matrix,
    transpose: bool,
    n: int,
    span: int,
) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    post, res = load(h_post, (t, 0), 1, n), load(h_res, (t * n, 0), n, n)
    applied = res.T if transpose else res
    post_dots, applied_dots = zeros(x, 1, n), zeros(x, n, n)
    while c < x.shape[1]:
        g, streams = load(grad, (t * n, c), n, span), load(x, (t * n, c), n, span)
        post_dots = add_product(load(y, (t, c), 1, span), g.T, post_dots)
        applied_dots = add_product(g, streams.T, applied_dots)
        store(grad_y, (t, c), post @ g)
        store(grad_x, (t * n, c), applied.T @ g)
        c += cuda.blockDim.x * span
    post_dots, applied_dots = sum_block(post_dots, x, 1, n), sum_block(applied_dots, x, n, n)
    if cuda.threadIdx.x == 0:
        store(grad_post, (t, 0), post_dots)
        store(grad_res, (t * n, 0), applied_dots.T if transpose else applied_dots)


@Kernel
def _all_dots(
    grad_pre: Matrix,
    grad_post: Matrix,
    grad_res: Matrix,
    grad: Matrix,
    grad_u: Matrix,
    x: Matrix,
    y: Matrix,
    transpose: bool,
    n: int,
    span: int,
) -> None:
    """Write the gradients of all three coefficients, reading x and `grad` only once."""
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    pre_dots, post_dots, applied_dots = zeros(x, 1, n), zeros(x, 1, n), zeros(x, n, n)
    while c < x.shape[1]:
        g, streams = load(grad, (t * n, c), n, span), load(x, (t * n, c), n, span)
        pre_dots = add_product(load(grad_u, (t, c), 1, span), streams.T, pre_dots)
        post_dots = add_product(load(y, (t, c), 1, span), g.T, post_dots)
        applied_dots = add_product(g, streams.T, applied_dots)
        c += cuda.blockDim.x * span
    pre_dots, post_dots = sum_block(pre_dots, x, 1, n), sum_block(post_dots, x, 1, n)
    applied_dots = sum_block(applied_dots, x, n, n)
    if cuda.threadIdx.x == 0:
        store(grad_pre, (t, 0), pre_dots)
        store(grad_post, (t, 0), post_dots)
        store(grad_res, (t * n, 0), applied_dots.T if transpose else applied_dots)
