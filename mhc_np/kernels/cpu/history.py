"""The kernels for `mix_history`. They get the states' addresses, and read them in place.

A state is a matrix with a row for each sample b. A *task* is one summation block of one sample.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, widen
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import array_at, lanes, load, store, zeros
from mhc_np.kernels.cpu.tile.shuffles import lane_sum
from mhc_np.kernels.cpu.tokens import CHUNK_VALUES
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.kernels.tile.arithmetic import Tile, fma, row_sum

_SPAN = 4  # vectors that are multiplied at a time, so that their sums overlap
_BLOCK = 3 * 2**11  # values of one sample that are summed together: a whole number of spans
_LEAST_VALUES = 2**19  # in a chunk: fewer do not repay waking a thread


class States(NamedTuple):
    """Matrices that a kernel finds by their addresses."""

    addresses: Array
    like: Array  # has their type, and their distance from row to row


class _Addresses(np.ndarray[Any, Any]):
    owners: Sequence[Array]  # which stay alive for as long as any thread has their addresses


def _address(array: Array) -> int:
    """`array.ctypes.data`, five times as fast. In NumPy's ABI it follows the object's header."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value


def states_of(matrices: Sequence[Array]) -> States:
    if isinstance(matrices, np.ndarray):
        return states_along(matrices, 0)
    addresses = np.array([*map(_address, matrices)]).view(_Addresses)
    addresses.owners = matrices
    return States(addresses, matrices[0])


def states_along(array: Array, axis: int) -> States:
    """The matrices at each index of the first or the second of the array's three axes."""
    (first, n, width), start = array.shape, _address(array)
    like = array.reshape(first, n * width) if axis else array[0]
    step = (width if axis else like.size) * array.itemsize
    return States(np.array([start + j * step for j in range(array.shape[axis])]), like)


def of_one_type(states: Sequence[Array]) -> Sequence[Array]:
    """Widen 16-bit states if others have 32 bits."""
    is_mixed = not isinstance(states, np.ndarray) and len({state.dtype for state in states}) > 1
    return [*map(widen, states)] if is_mixed else states


def mix_history(states: Sequence[Array], weights: Array) -> Array:
    out = empty(states[0].shape, states[0].dtype)
    _run(_forward, states, weights, out)
    return out


def mix_history_backward(
    grad: Array, states: Sequence[Array], weights: Array
) -> tuple[Array, Array]:
    grad_states = empty((len(states), *grad.shape), states[0].dtype)
    dots = np.empty((*weights.shape, _count_blocks(grad)))
    _run(_backward, states, weights, grad_states, dots, grad)
    with np.errstate(all="ignore"):
        return grad_states, dots.sum(-1).astype(weights.dtype)


def _count_blocks(state: Array) -> int:
    return -(-state.shape[1] // _BLOCK)


def _run(kernel: Kernel, states: Sequence[Array], weights: Array, *arrays: Array) -> None:
    """Share the tasks among threads. `arrays` are the kernel's first arguments."""
    states, blocks = of_one_type(states), _count_blocks(states[0])
    args = *arrays, states_of(states), weights
    tasks, size = len(weights) * blocks, max(len(states) * states[0].size, 1)
    values = min(max(size // 8, _LEAST_VALUES), CHUNK_VALUES)
    run_in_chunks(lambda *part: kernel(*args, *part), tasks, values * tasks // size + 1)


@Kernel
def _forward(out: Array, states: States, weights: Array, start: int, stop: int) -> None:
    """Write the weighted sum of the states, for the tasks from `start` to `stop`."""
    (addresses, like), length, blocks = states, out.shape[1], -(-out.shape[1] // _BLOCK)
    for task in range(start, stop):
        b, first = task // blocks, task % blocks * _BLOCK
        for c in range(first, min(first + _BLOCK, length), _SPAN * lanes(like)):
            total = zeros(like, 1, _SPAN)
            # Unrolled: one load that hops from state to state misleads the processor's prefetcher.
            for h in range(0, len(addresses), 4):
                total = _add_state(total, states, weights, h, b, c, length - c)
                total = _add_state(total, states, weights, h + 1, b, c, length - c)
                total = _add_state(total, states, weights, h + 2, b, c, length - c)
                total = _add_state(total, states, weights, h + 3, b, c, length - c)
            store(out, (b, c), length - c, total)


@helper
def _add_state(
    total: Tile, states: States, weights: Array, h: int, b: int, c: int, count: int
) -> Tile:
    if h >= len(states.addresses):
        return total
    state = array_at(states.addresses[h], states.like)
    return fma(weights[b, h], load(state, (b, c), count, 1, _SPAN), total)


@Kernel
def _backward(
    out: Array, dots: Array, grad: Array, states: States, weights: Array, start: int, stop: int
) -> None:
    """Write the states' gradients, and in `dots` each block's share of the weights' gradients."""
    (addresses, like), length, blocks = states, grad.shape[1], dots.shape[2]
    for task in range(start, stop):
        b, first = task // blocks, task % blocks * _BLOCK
        for h in range(len(addresses)):
            state, total = array_at(addresses[h], like), zeros(like, 1, _SPAN)
            for c in range(first, min(first + _BLOCK, length), _SPAN * lanes(like)):
                g = load(grad, (b, c), length - c, 1, _SPAN)
                total = fma(g, load(state, (b, c), length - c, 1, _SPAN), total)
                store(out, (h, b, c), length - c, weights[b, h] * g)
            dots[b, h, task % blocks] = lane_sum(row_sum(total))[0]
