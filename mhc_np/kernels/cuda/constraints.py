"""Sinkhorn, and `constrain` around it. A thread takes one token, and holds it in registers."""

import math
from typing import Any

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.access import (
    Matrix,
    flatten,
    load,
    load_whole,
    row_like,
    shared,
    store,
    store_whole,
    zeros,
)
from mhc_np.kernels.cuda.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.gates import sigmoid, sigmoid_slope
from mhc_np.kernels.cuda.limits import check_sinkhorn
from mhc_np.kernels.cuda.wide_steps import normalise, start, start_backward, undo, value
from mhc_np.kernels.sinkhorn_rules import Rules, rules_of
from mhc_np.kernels.sinkhorn_steps import orient, total
from mhc_np.kernels.tiles import Tile, filled, if_above, portable
from mhc_np.params import Mappings

_THREADS = 32  # a layer has few tokens for a GPU, and small blocks spread them over all of it
HISTORY_BYTES = 20 * 2**10  # of shared memory: 20 iterations at n = 4 in float32


def sinkhorn(logits: DeviceArray, convention: Convention) -> DeviceArray:
    out = logits.device.empty(logits.shape, logits.dtype)
    _over_tokens(_sinkhorn, logits.shape[1], convention, out, logits)
    return out


def sinkhorn_backward(
    grad: DeviceArray, logits: DeviceArray, convention: Convention
) -> DeviceArray:
    out, n = logits.device.empty(logits.shape, logits.dtype), logits.shape[1]
    _over_tokens(_sinkhorn_backward, n, convention, out, grad, logits, *_history(n, logits))
    return out


def constrain(z: DeviceArray, n: int, convention: Convention) -> Any:
    tokens, number = len(z), z.dtype.type
    pre, post, res = (z.device.empty((tokens, *shape), z.dtype) for shape in [(n,), (n,), (n, n)])
    gates = number(convention.pre_eps), number(convention.post_scale)
    residual = convention.residual == "sinkhorn", Constant(n * n)
    _over_tokens(_constrain, n, convention, pre, post, res, z, *gates, *residual)
    return Mappings._make((pre, post, res))


def constrain_backward(
    grad: Mappings, z: DeviceArray, n: int, convention: Convention
) -> DeviceArray:
    out = z.device.empty(z.shape, z.dtype)
    options = z.dtype.type(convention.post_scale), convention.residual == "sinkhorn"
    _over_tokens(_constrain_backward, n, convention, out, *grad, z, *options, *_history(n, z))
    return out


def _history(n: int, z: DeviceArray) -> tuple[Constant, Constant]:
    """The rows of shared memory that hold the logits, and all its rows."""
    for_divisors = max(HISTORY_BYTES // (_THREADS * z.dtype.itemsize), 2 * n)
    return Constant(n * n), Constant(n * n + for_divisors)


def _over_tokens(kernel: Kernel, n: int, convention: Convention, *args: Any) -> None:
    check_sinkhorn(n, convention)
    tokens, rules = len(args[0]), rules_of(convention, args[0].dtype.type)
    kernel((blocks(tokens, _THREADS),), _THREADS, *args, rules, Constant(n))


@Kernel
def _sinkhorn(out: Matrix, z: Matrix, rules: Rules, n: int) -> None:
    at = cuda.grid(1) * n, 0
    if at[0] < z.shape[0]:
        store(out, at, _iterate(load(z, at, n, n), rules))


@Kernel
def _sinkhorn_backward(
    out: Matrix, grad: Matrix, z: Matrix, entries: int, history_rows: int, rules: Rules, n: int
) -> None:
    at, history = (cuda.grid(1) * n, 0), shared(z, history_rows, _THREADS)
    if at[0] < z.shape[0]:
        store(out, at, _replay(load(grad, at, n, n), load(z, at, n, n), history, entries, rules, n))


@Kernel
def _constrain(
    pre: Matrix,
    post: Matrix,
    res: Matrix,
    z: Matrix,
    pre_eps: float,
    post_scale: float,
    constrained: bool,
    entries: int,
    rules: Rules,
    n: int,
) -> None:
    t = cuda.grid(1)
    if t < z.shape[0]:
        z_pre, z_post, z_res, nan = _split(z, t, n, entries)
        h_res = _iterate(z_res, rules) if constrained else if_above(z_res, -math.inf, z_res, 0)
        nan = nan + total(0 * h_res)
        store(pre, (t, 0), sigmoid(z_pre) + pre_eps + nan)
        store(post, (t, 0), sigmoid(z_post) * post_scale + nan)
        store(res, (t * n, 0), h_res + nan)


@Kernel
def _constrain_backward(
    out: Matrix,
    grad_pre: Matrix,
    grad_post: Matrix,
    grad_res: Matrix,
    z: Matrix,
    post_scale: float,
    constrained: bool,
    entries: int,
    history_rows: int,
    rules: Rules,
    n: int,
) -> None:
    t, history = cuda.grid(1), shared(z, history_rows, _THREADS)
    if t < z.shape[0]:
        z_pre, z_post, z_res, nan = _split(z, t, n, entries)
        g = load(grad_res, (t * n, 0), n, n)
        if constrained:
            g = _replay(g, z_res, history, entries, rules, n)
        else:
            g = if_above(z_res, -math.inf, g, 0)
        nan = nan + total(0 * g)
        store(out, (t, 0), load(grad_pre, (t, 0), 1, n) * sigmoid_slope(z_pre) + nan)
        store(out, (t, n), load(grad_post, (t, 0), 1, n) * post_scale * sigmoid_slope(z_post) + nan)
        store(out, (t, 2 * n), flatten(g + nan))


@device_function
def _split(z: Matrix, t: int, n: int, entries: int) -> tuple[Tile, Tile, Tile, Tile]:
    """A token's logits, and 0, or NaN if any of them is NaN or +inf."""
    pre, post, res = load(z, (t, 0), 1, n), load(z, (t, n), 1, n), load(z, (t, 2 * n), 1, entries)
    nan = _nan_if_undefined(pre) + _nan_if_undefined(post) + _nan_if_undefined(res)
    return pre, post, row_like(res, 0, zeros(z, n, n)), nan


@portable
def _nan_if_undefined(z: Tile) -> Tile:
    return total(if_above(math.inf, z, filled(z, 0), math.nan))


@portable
def _iterate(logits: Tile, rules: Rules) -> Tile:
    m, e, nan = start(orient(logits, rules), rules)
    for iteration in range(rules.iterations):
        if iteration > 0:
            m, e, nan, _ = normalise(m, e, nan, rules)
        m, e, nan, _ = normalise(m.T, e.T, nan, rules)
        m, e = m.T, e.T
    return orient(value(m, e) + total(nan), rules)


@device_function
def _replay(grad: Tile, logits: Tile, history: Matrix, entries: int, rules: Rules, n: int) -> Tile:
    """The backward pass of `_iterate`.

    Each thread has its own column of `history`, so no barrier is needed. It keeps the logits there,
    to spare registers, and below them the divisors. If there is no room for all iterations, they
    are undone a window at a time, each after a new forward pass.
    """
    g, column = orient(grad, rules), cuda.threadIdx.x
    store_whole(history, (0, column), flatten(orient(logits, rules)).T)
    stop, window = rules.iterations, (history.shape[0] - entries) // (2 * n)
    while stop > 0:
        first = max(stop - window, 0)
        m, e, nan = start(row_like(load_whole(history, (0, column), entries, 1).T, 0, g), rules)
        for iteration in range(stop):
            row = entries + max(iteration - first, 0) * 2 * n
            if iteration > 0:
                m, e, nan, divisor = normalise(m, e, nan, rules)
                store_whole(history, (row, column), divisor)
            m, e, nan, divisor = normalise(m.T, e.T, nan, rules)
            store_whole(history, (row + n, column), divisor)
            m, e = m.T, e.T
        if stop == rules.iterations:
            g = g * value(m, e) + total(nan)

        while stop > first:
            stop -= 1
            row = entries + (stop - first) * 2 * n
            g, m, e = undo(g.T, m.T, e.T, load_whole(history, (row + n, column), n, 1), rules)
            g, m, e = g.T, m.T, e.T
            if stop > 0:
                g, m, e = undo(g, m, e, load_whole(history, (row, column), n, 1), rules)
    z = row_like(load_whole(history, (0, column), entries, 1).T, 0, g)
    return orient(start_backward(g, z, rules), rules)
