"""The sigmoid, and the head's gates."""

import math

from numba import cuda

from mhc_np.conventions import Convention
from mhc_np.kernels.cuda.access import Matrix, load, store
from mhc_np.kernels.cuda.compiler import Kernel
from mhc_np.kernels.cuda.device_array import DeviceArray
from mhc_np.kernels.cuda.elementwise import for_each_entry
from mhc_np.kernels.tiles import Tile, absolute, exp, if_above, portable


def pre_gate(z: DeviceArray, convention: Convention) -> DeviceArray:
    out = z.device.empty(z.shape, z.dtype)
    return for_each_entry(_pre_gate, out, z, z.dtype.type(convention.pre_eps))


def pre_gate_backward(grad: DeviceArray, z: DeviceArray) -> DeviceArray:
    return for_each_entry(_pre_gate_backward, z.device.empty(z.shape, z.dtype), grad, z)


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
    small = _exp_of_minus_size(z)
    return if_above(0, z, small, 1) / (1 + small)


@portable
def sigmoid_slope(z: Tile) -> Tile:
    small = _exp_of_minus_size(z)
    return small / ((1 + small) * (1 + small))


@portable
def _exp_of_minus_size(z: Tile) -> Tile:
    """exp(−|z|), which never overflows. It is NaN for +inf, which is no valid logit."""
    return if_above(math.inf, z, exp(0 - absolute(z)), math.nan)
