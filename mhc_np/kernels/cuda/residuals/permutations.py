"""The mixture of permutations. A thread takes one token, and reads each P_k from a table."""

import math

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.limits import refusal
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, device_function, for_each_token
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.memory import Matrix, load, store, zeros
from mhc_np.kernels.sinkhorn.steps import exp_of_difference
from mhc_np.kernels.tile.arithmetic import Tile, filled, fma, maximum, row_sum
from mhc_np.layout import Layout
from mhc_np.reference.residuals.permutations import matrices

_MOST_STREAMS = 5  # a thread adds its n! terms in turn, and more would cost float32 its digits


def forward(z: DeviceArray, layout: Layout, convention: Convention) -> DeviceArray:
    n, table = layout.n, _table(layout.n, z)
    out = z.device.empty((len(z), n * n), z.dtype)
    for_each_token(_mixture, out, z, layout.res.start, table, Constant(n * n))
    return out.reshape(len(z), n, n)


def backward(
    grad: DeviceArray, z: DeviceArray, layout: Layout, convention: Convention
) -> DeviceArray:
    entries, table = layout.n**2, _table(layout.n, z)
    grad_z, rows = z.device.empty(z.shape, z.dtype), grad.reshape(len(z), entries)
    for_each_token(_mixture_backward, grad_z, rows, z, layout.res.start, table, Constant(entries))
    return grad_z


def check_streams(n: int) -> None:
    if n > _MOST_STREAMS:
        raise refusal(f"the residual 'permutations' with more than {_MOST_STREAMS} streams")


def _table(n: int, z: DeviceArray) -> DeviceArray:
    """The permutation matrices on the device, one in each row."""
    check_streams(n)
    return z.device.constant(matrices(n).astype(z.dtype))


@Kernel
def _mixture(out: Matrix, z: Matrix, offset: int, table: Matrix, entries: int) -> None:
    t = cuda.grid(1)
    if t < z.shape[0]:
        store(out, (t, 0), _weighted_sum(z, t, offset, table, entries)[0])


@Kernel
def _mixture_backward(
    grad_z: Matrix, grad: Matrix, z: Matrix, offset: int, table: Matrix, entries: int
) -> None:
    t = cuda.grid(1)
    if t < z.shape[0]:
        h_res, top, total = _weighted_sum(z, t, offset, table, entries)
        g = load(grad, (t, 0), 1, entries)
        for k in range(table.shape[0]):
            weight = exp_of_difference(load(z, (t, offset + k), 1, 1), top) / total
            above_mean = row_sum(g * (load(table, (k, 0), 1, entries) - h_res))
            store(grad_z, (t, offset + k), weight * above_mean)


@device_function
def _weighted_sum(
    z: Matrix, t: int, offset: int, table: Matrix, entries: int
) -> tuple[Tile, Tile, Tile]:
    """Compute token t's h_res as one row. Also returns the maximum and the sum of its softmax."""
    top = filled(zeros(z, 1, 1), -math.inf)
    for k in range(table.shape[0]):
        top = maximum(top, load(z, (t, offset + k), 1, 1))
    total, matrix = zeros(z, 1, 1), zeros(z, 1, entries)
    for k in range(table.shape[0]):
        weight = exp_of_difference(load(z, (t, offset + k), 1, 1), top)
        total = total + weight
        matrix = fma(weight, load(table, (k, 0), 1, entries), matrix)
    return matrix / total, top, total
