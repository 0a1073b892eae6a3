"""The kernels of the two gates. They also make all of an undefined token's coefficients NaN."""

import math
from typing import Any

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, device_function, for_each_token
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.elementwise import for_each_entry
from mhc_np.kernels.cuda.tile.memory import Matrix, is_between, load, store, zeros
from mhc_np.kernels.sinkhorn.steps import total
from mhc_np.kernels.tile.arithmetic import Tile, absolute, exp, filled, if_above, portable
from mhc_np.layout import Layout


def pre_gate(z: DeviceArray, convention: Convention) -> DeviceArray:
    out = z.device.empty(z.shape, z.dtype)
    return for_each_entry(_pre_gate, out, z, z.dtype.type(convention.pre_eps))


def pre_gate_backward(grad: DeviceArray, z: DeviceArray, convention: Convention) -> DeviceArray:
    return for_each_entry(_pre_gate_backward, z.device.empty(z.shape, z.dtype), grad, z)


def gates(
    z: DeviceArray, h_res: DeviceArray, layout: Layout, convention: Convention
) -> tuple[DeviceArray, DeviceArray]:
    pre, post = z.device.empty_together(z.dtype, (len(z), layout.n), (len(z), layout.n))
    numbers = map(z.dtype.type, (convention.pre_eps, convention.post_scale, convention.post_eps))
    for_each_token(_gates, pre, post, h_res, z, layout.post.start, *numbers, Constant(layout.n))
    return pre, post


def gates_backward(
    grad_z: DeviceArray, grad: Any, z: DeviceArray, layout: Layout, convention: Convention
) -> None:
    offsets = layout.post.start, layout.res.start
    options = z.dtype.type(convention.post_scale), Constant(layout.n)
    for_each_token(_gates_backward, grad_z, grad.pre, grad.post, z, *offsets, *options)


@Kernel
def _gates(
    pre: Matrix,
    post: Matrix,
    res: Matrix,
    z: Matrix,
    post_at: int,
    pre_eps: float,
    post_scale: float,
    post_eps: float,
    n: int,
) -> None:
    """Write h_pre and h_post, and NaN over the h_res of an undefined token. One thread a token."""
    t = cuda.grid(1)
    if t < z.shape[0]:
        h_res = load(res, (t * n, 0), n, n)
        nan = _nan_if_invalid(z, t, n) + total(0 * h_res)
        store(pre, (t, 0), sigmoid(load(z, (t, 0), 1, n)) + pre_eps + nan)
        store(post, (t, 0), sigmoid(load(z, (t, post_at), 1, n)) * post_scale + post_eps + nan)
        if not is_between(-1, nan, 1):
            store(res, (t * n, 0), h_res + nan)


@Kernel
def _gates_backward(
    grad_z: Matrix,
    grad_pre: Matrix,
    grad_post: Matrix,
    z: Matrix,
    post_at: int,
    res_at: int,
    post_scale: float,
    n: int,
) -> None:
    """Write the pre and post parts of grad_z, or NaN over all of it for an undefined token."""
    t = cuda.grid(1)
    if t < z.shape[0]:
        nan = _nan_if_invalid(z, t, n)
        for k in range(res_at, z.shape[1], n):
            nan = nan + total(0 * load(grad_z, (t, k), 1, n))
        pre_slope = sigmoid_slope(load(z, (t, 0), 1, n))
        post_slope = sigmoid_slope(load(z, (t, post_at), 1, n))
        store(grad_z, (t, 0), load(grad_pre, (t, 0), 1, n) * pre_slope + nan)
        store(grad_z, (t, post_at), load(grad_post, (t, 0), 1, n) * post_scale * post_slope + nan)
        if not is_between(-1, nan, 1):
            for k in range(res_at, z.shape[1]):
                store(grad_z, (t, k), nan)


@device_function
def _nan_if_invalid(z: Matrix, t: int, n: int) -> Tile:
    """0, or NaN if any of a token's logits is NaN or +inf."""
    nan = zeros(z, 1, 1)
    for k in range(0, z.shape[1], n):
        logits = load(z, (t, k), 1, n)
        nan = nan + total(if_above(math.inf, logits, filled(logits, 0), math.nan))
    return nan


@Kernel
def _pre_gate(out: Matrix, z: Matrix, pre_eps: float) -> None:
    at = 0, cuda.grid(1)
    store(out, at, sigmoid(load(z, at, 1, 1)) + pre_eps)


@Kernel
def _pre_gate_backward(out: Matrix, grad: Matrix, z: Matrix) -> None:
    at = 0, cuda.grid(1)
    store(out, at, load(grad, at, 1, 1) * sigmoid_slope(load(z, at, 1, 1)))


@portable
def sigmoid(z: Tile) -> Tile:
    small = _exp_of_minus_abs(z)
    return if_above(0, z, small, 1) / (1 + small)


@portable
def sigmoid_slope(z: Tile) -> Tile:
    small = _exp_of_minus_abs(z)
    return small / ((1 + small) * (1 + small))


@portable
def _exp_of_minus_abs(z: Tile) -> Tile:
    """exp(−|z|), which never overflows. It is NaN for +inf, which is no valid logit."""
    return if_above(math.inf, z, exp(0 - absolute(z)), math.nan)
