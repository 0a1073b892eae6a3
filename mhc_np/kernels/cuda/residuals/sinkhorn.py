"""Sinkhorn. A thread takes one token, and holds its matrix in registers."""

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.limits import check_sinkhorn
from mhc_np.kernels.cuda.runtime.compiler import (
    TOKEN_THREADS,
    Constant,
    Kernel,
    device_function,
    for_each_token,
)
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.memory import (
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
from mhc_np.kernels.sinkhorn.rules import Rules, rules_of
from mhc_np.kernels.sinkhorn.steps import orient, total
from mhc_np.kernels.sinkhorn.wide import (
    normalise,
    normalise_backward,
    start,
    start_backward,
    value,
)
from mhc_np.kernels.tile.arithmetic import Tile, portable
from mhc_np.layout import Layout

SCRATCH_BYTES = 20 * 2**10  # of shared memory: the divisors of 20 iterations at n = 4 in float32


def sinkhorn(logits: DeviceArray, convention: Convention) -> DeviceArray:
    tokens, n, _ = logits.shape
    return _launch(logits.reshape(tokens, n * n), 0, n, convention)


def sinkhorn_backward(
    grad: DeviceArray, logits: DeviceArray, convention: Convention
) -> DeviceArray:
    tokens, n, _ = logits.shape
    rows = logits.reshape(tokens, n * n)
    return _launch_backward(grad, rows, 0, n, convention).reshape(logits.shape)


def forward(z: DeviceArray, layout: Layout, convention: Convention) -> DeviceArray:
    return _launch(z, layout.res.start, layout.n, convention)


def backward(
    grad: DeviceArray, z: DeviceArray, layout: Layout, convention: Convention
) -> DeviceArray:
    return _launch_backward(grad, z, layout.res.start, layout.n, convention)


def _launch(z: DeviceArray, offset: int, n: int, convention: Convention) -> DeviceArray:
    """Run Sinkhorn on the n × n matrix that each row of z holds, from column `offset` on."""
    check_sinkhorn(n, convention)
    out, rules = z.device.empty((len(z), n, n), z.dtype), rules_of(convention, z.dtype.type)
    for_each_token(_sinkhorn, out, z, offset, Constant(n * n), rules, Constant(n))
    return out


def _launch_backward(
    grad: DeviceArray, z: DeviceArray, offset: int, n: int, convention: Convention
) -> DeviceArray:
    check_sinkhorn(n, convention)
    out, rules = z.device.empty(z.shape, z.dtype), rules_of(convention, z.dtype.type)
    rows_for_divisors = max(SCRATCH_BYTES // (TOKEN_THREADS * z.dtype.itemsize), 2 * n)
    sizes = Constant(n * n), Constant(n * n + rows_for_divisors)
    for_each_token(_sinkhorn_backward, out, grad, z, offset, *sizes, rules, Constant(n))
    return out


@Kernel
def _sinkhorn(out: Matrix, z: Matrix, offset: int, entries: int, rules: Rules, n: int) -> None:
    t = cuda.grid(1)
    if t < z.shape[0]:
        logits = row_like(load(z, (t, offset), 1, entries), 0, zeros(z, n, n))
        store(out, (t * n, 0), _iterate(logits, rules))


@Kernel
def _sinkhorn_backward(
    out: Matrix,
    grad: Matrix,
    z: Matrix,
    offset: int,
    entries: int,
    scratch_rows: int,
    rules: Rules,
    n: int,
) -> None:
    t = cuda.grid(1)
    scratch = shared(z, scratch_rows, TOKEN_THREADS)
    if t < z.shape[0]:
        g = load(grad, (t * n, 0), n, n)
        logits = row_like(load(z, (t, offset), 1, entries), 0, g)
        store(out, (t, offset), flatten(_iterate_backward(g, logits, scratch, entries, rules, n)))


@portable
def _iterate(logits: Tile, rules: Rules) -> Tile:
    """Sinkhorn of one matrix."""
    m, e, nan = start(orient(logits, rules), rules)
    for iteration in range(rules.iterations):
        if iteration > 0:
            m, e, nan, _ = normalise(m, e, nan, rules)
        m, e, nan, _ = normalise(m.T, e.T, nan, rules)
        m, e = m.T, e.T
    return orient(value(m, e) + total(nan), rules)


@device_function
def _iterate_backward(
    grad: Tile, logits: Tile, scratch: Matrix, entries: int, rules: Rules, n: int
) -> Tile:
    """The backward pass of `_iterate`: run it again, keep its divisors, and undo each step.

    Each thread has its own column of `scratch`, so no barrier is needed. It keeps the logits there,
    to spare registers, and below them the divisors. If there is no room for all iterations, they
    are undone a window at a time, each after a new forward pass.
    """
    g, column = orient(grad, rules), cuda.threadIdx.x
    store_whole(scratch, (0, column), flatten(orient(logits, rules)).T)
    stop, window = rules.iterations, (scratch.shape[0] - entries) // (2 * n)
    while stop > 0:
        first = max(stop - window, 0)
        m, e, nan = start(row_like(load_whole(scratch, (0, column), entries, 1).T, 0, g), rules)
        for iteration in range(stop):
            row = entries + max(iteration - first, 0) * 2 * n
            if iteration > 0:
                m, e, nan, divisor = normalise(m, e, nan, rules)
                store_whole(scratch, (row, column), divisor)
            m, e, nan, divisor = normalise(m.T, e.T, nan, rules)
            store_whole(scratch, (row + n, column), divisor)
            m, e = m.T, e.T
        if stop == rules.iterations:
            g = g * value(m, e) + total(nan)

        while stop > first:
            stop -= 1
            row = entries + (stop - first) * 2 * n
            g, m, e = normalise_backward(
                g.T, m.T, e.T, load_whole(scratch, (row + n, column), n, 1), rules
            )
            g, m, e = g.T, m.T, e.T
            if stop > 0:
                g, m, e = normalise_backward(
                    g, m, e, load_whole(scratch, (row, column), n, 1), rules
                )
    z = row_like(load_whole(scratch, (0, column), entries, 1).T, 0, g)
    return orient(start_backward(g, z, rules), rules)
