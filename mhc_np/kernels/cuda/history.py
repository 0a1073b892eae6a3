"""The kernels of `mix_history`. They read the states in place, through a table of addresses."""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from mhc_np.arrays import compute_type
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.runtime.elementwise import sum_to_shape
from mhc_np.kernels.cuda.tile.llvm import WIDEST_ACCESS
from mhc_np.kernels.cuda.tile.memory import Matrix, load, store, zeros
from mhc_np.kernels.cuda.tile.reductions import sum_block, threads_for
from mhc_np.kernels.tile.arithmetic import add_product, fma

CHUNK = 4096  # values of one sample that a block takes, so that a long sample uses many blocks


def mix_history(states: Sequence[DeviceArray], weights: DeviceArray) -> DeviceArray:
    out = weights.device.empty(states[0].shape, states[0].dtype)
    _launch_over_pieces(_forward, states, weights, out)
    return out


def mix_history_backward(
    grad: DeviceArray, states: Sequence[DeviceArray], weights: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    grad_states = grad.device.empty((len(states), *grad.shape), states[0].dtype)
    dots = grad.device.empty((*weights.shape, blocks(grad.shape[1], CHUNK)), weights.dtype)
    _launch_over_pieces(_backward, states, weights, grad_states, dots, grad)
    return grad_states, sum_to_shape(dots, (*weights.shape, 1)).reshape(weights.shape)


def _launch_over_pieces(
    kernel: Kernel, states: Sequence[DeviceArray], weights: DeviceArray, *arrays: DeviceArray
) -> None:
    """Launch a block for each chunk of each sample. `arrays` are the kernel's first arguments."""
    (batch, length), span = states[0].shape, WIDEST_ACCESS // states[0].dtype.itemsize
    if len({state.dtype for state in states}) > 1:
        states = [state.astype(compute_type(state.dtype)) for state in states]
    chunks, threads = blocks(length, CHUNK), threads_for(blocks(length, span))
    kernel((batch * chunks,), threads, *arrays, [*states], weights, chunks, CHUNK, Constant(span))


@Kernel
def _forward(out: Matrix, states: Any, weights: Matrix, chunks: int, chunk: int, span: int) -> None:
    """Write one chunk of one sample: the weighted sum of its states."""
    b, first = cuda.blockIdx.x // chunks, cuda.blockIdx.x % chunks * chunk
    c = first + cuda.threadIdx.x * span
    while c < min(first + chunk, out.shape[1]):
        total = zeros(out, 1, span)
        for h in range(weights.shape[1]):
            total = fma(load(weights, (b, h), 1, 1), load(states[h], (b, c), 1, span), total)
        store(out, (b, c), total)
        c += cuda.blockDim.x * span


@Kernel
def _backward(
    grad_states: Matrix,
    dots: Matrix,
    grad: Matrix,
    states: Any,
    weights: Matrix,
    chunks: int,
    chunk: int,
    span: int,
) -> None:
    """Write one chunk of each state's gradient, and in `dots` its term of each weight's gradient.

    The chunk of `grad` is read again for each state, from the cache after the first time.
    """
    (batch, count), b, index = weights.shape, cuda.blockIdx.x // chunks, cuda.blockIdx.x % chunks
    for h in range(count):
        weight, dot = load(weights, (b, h), 1, 1), zeros(grad, 1, 1)
        c = index * chunk + cuda.threadIdx.x * span
        while c < min((index + 1) * chunk, grad.shape[1]):
            g = load(grad, (b, c), 1, span)
            dot = add_product(g, load(states[h], (b, c), 1, span).T, dot)
            store(grad_states, (h * batch + b, c), weight * g)
            c += cuda.blockDim.x * span
        dot = sum_block(dot, grad, 1, 1)
        if cuda.threadIdx.x == 0:
            store(dots, (b * count + h, index), dot)
