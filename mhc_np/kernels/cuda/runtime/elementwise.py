"""The small steps between the main kernels: casts, strided copies, broadcasts and their sums."""

import math
from typing import Any

from numba import cuda

from mhc_np.arrays import DType, Shape, compute_type
from mhc_np.kernels.cuda.runtime.compiler import Constant, Kernel, blocks, device_function
from mhc_np.kernels.cuda.runtime.device_array import DeviceArray
from mhc_np.kernels.cuda.tile.llvm import WIDEST_ACCESS
from mhc_np.kernels.cuda.tile.memory import Matrix, load, load_whole, store, store_whole, zeros
from mhc_np.kernels.cuda.tile.reductions import sum_block, threads_for
from mhc_np.kernels.tile.arithmetic import filled

_SHORT_SUM = 32  # up to this many terms, one thread adds them alone; a longer sum takes a block


def for_each_entry(kernel: Kernel, out: DeviceArray, *args: Any) -> DeviceArray:
    """Launch a thread for each entry of `out`, with every array as one row."""
    threads = threads_for(out.size)
    flat = (a.reshape(a.size) if isinstance(a, DeviceArray) else a for a in (out, *args))
    kernel((blocks(out.size, threads),), threads, *flat)
    return out


def fill(out: DeviceArray, value: float) -> DeviceArray:
    return for_each_entry(_fill, out, compute_type(out.dtype).type(value))


def combine(
    array: DeviceArray, dtype: DType, addend: DeviceArray | None = None, divisor: Any = None
) -> DeviceArray:
    """(array + addend) / divisor, as a new array of `dtype`. Either of the two may be left out."""
    return for_each_entry(_combine, array.device.empty(array.shape, dtype), array, addend, divisor)


def gather(source: DeviceArray, shape: Shape, steps: Shape, first: int = 0) -> DeviceArray:
    """Copy a strided view of `source`, which starts at entry `first`, to a contiguous array."""
    out = source.device.empty(shape, source.dtype)
    return for_each_entry(_gather, out, source, first, *_join_axes(shape, steps))


def broadcast(array: DeviceArray, shape: Shape) -> DeviceArray:
    given = (1,) * (len(shape) - array.ndim) + array.shape
    pairs = zip(given, contiguous_steps(given), strict=True)
    steps = tuple(step if length > 1 else 0 for length, step in pairs)  # 0 repeats the one entry
    return gather(array, shape, steps)


def expand(h: DeviceArray, n: int) -> DeviceArray:
    """Copy (tokens, C) n times, to (tokens, n, C).

    `broadcast` could do this too, but would spend an integer division on every entry.
    """
    x = h.device.empty((len(h), n, h.shape[1]), h.dtype)
    _launch_over_tokens(_expand, x, h)
    return x


def sum_streams(x: DeviceArray) -> DeviceArray:
    """Sum (tokens, n, C) over its streams, to (tokens, C)."""
    total = x.device.empty((len(x), x.shape[2]), x.dtype)
    _launch_over_tokens(_sum_streams, x, total)
    return total


def _launch_over_tokens(kernel: Kernel, x: DeviceArray, h: DeviceArray) -> None:
    """Launch a block for each token. A thread takes `span` channels of each stream at a time.

    Alignment is checked here, once. In the kernels those checks would be most of the work.
    """
    (tokens, n, width), itemsize = x.shape, x.dtype.itemsize
    is_aligned = (x.address | h.address | width * itemsize) % WIDEST_ACCESS == 0
    span = WIDEST_ACCESS // itemsize if is_aligned else 1
    kernel((tokens,), threads_for(blocks(width, span)), x, h, Constant(n), Constant(span))


def sum_to_shape(array: DeviceArray, shape: Shape) -> DeviceArray:
    """Sum over the axes along which an array of `shape` would have been broadcast."""
    if array.size == math.prod(shape):
        return array.reshape(shape)
    kept = (1,) * (array.ndim - len(shape)) + shape
    summed = tuple(n if length == 1 else 1 for n, length in zip(array.shape, kept, strict=True))
    return sum_view(array, kept, summed, contiguous_steps(array.shape)).reshape(shape)


def sum_view(source: DeviceArray, kept: Shape, summed: Shape, steps: Shape) -> DeviceArray:
    """Sum a strided view of `source` over some of its axes, to an array of shape `kept`.

    An axis to keep has its length in `kept` and 1 in `summed`, and an axis to sum has the reverse.
    """
    out, terms = source.device.empty(kept, source.dtype), math.prod(summed)
    if terms == 0:
        return fill(out, 0)
    args = terms, *_join_axes(kept, steps), *_join_axes(summed, steps)
    if terms <= _SHORT_SUM:
        return for_each_entry(_short_sum, out, source, *args)
    _long_sum((out.size,), threads_for(terms), out.reshape(out.size), source.reshape(-1), *args)
    return out


def contiguous_steps(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Shape, steps: Shape) -> bool:
    axes = zip(shape, steps, contiguous_steps(shape), strict=True)
    return all(length == 1 or step == wanted for length, step, wanted in axes)


def _join_axes(shape: Shape, steps: Shape) -> tuple[Shape, Shape]:
    """Merge axes that are adjacent in memory. Returns the lengths and steps, innermost first."""
    lengths: list[int] = []
    joined: list[int] = []
    for length, step in zip(reversed(shape), reversed(steps), strict=True):
        if lengths and step == lengths[-1] * joined[-1]:
            lengths[-1] *= length
        elif length != 1:
            lengths.append(length)
            joined.append(step)
    return tuple(lengths or [1]), tuple(joined or [0])


@Kernel
def _fill(out: Matrix, value: float) -> None:
    store(out, (0, cuda.grid(1)), filled(zeros(out, 1, 1), value))


@Kernel
def _combine(out: Matrix, array: Matrix, addend: Matrix, divisor: float | None) -> None:
    at = 0, cuda.grid(1)
    entry = load(array, at, 1, 1)
    if addend is not None:
        entry = entry + load(addend, at, 1, 1)
    if divisor is not None:
        entry = entry / divisor
    store(out, at, entry)


@Kernel
def _gather(out: Matrix, source: Matrix, first: int, lengths: Shape, steps: Shape) -> None:
    index = cuda.grid(1)
    if index < out.shape[1]:
        store(out, (0, index), load(source, (0, first + _offset(index, lengths, steps)), 1, 1))


@Kernel
def _expand(x: Matrix, h: Matrix, n: int, span: int) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    while c < x.shape[1]:
        values = load_whole(h, (t, c), 1, span)
        for stream in range(n):
            store_whole(x, (t * n + stream, c), values)
        c += cuda.blockDim.x * span


@Kernel
def _sum_streams(x: Matrix, h: Matrix, n: int, span: int) -> None:
    t, c = cuda.blockIdx.x, cuda.threadIdx.x * span
    while c < x.shape[1]:
        total = load_whole(x, (t * n, c), 1, span)
        for stream in range(1, n):
            total = total + load_whole(x, (t * n + stream, c), 1, span)
        store_whole(h, (t, c), total)
        c += cuda.blockDim.x * span


@Kernel
def _short_sum(
    out: Matrix,
    source: Matrix,
    terms: int,
    kept: Shape,
    steps: Shape,
    summed: Shape,
    sum_steps: Shape,
) -> None:
    """`sum_view`, with a thread for each entry of `out`."""
    index, total = cuda.grid(1), zeros(source, 1, 1)
    if index < out.shape[1]:
        first = _offset(index, kept, steps)
        for term in range(terms):
            total = total + load(source, (0, first + _offset(term, summed, sum_steps)), 1, 1)
        store(out, (0, index), total)


@Kernel
def _long_sum(
    out: Matrix,
    source: Matrix,
    terms: int,
    kept: Shape,
    steps: Shape,
    summed: Shape,
    sum_steps: Shape,
) -> None:
    """`sum_view`, with a block for each entry of `out`."""
    first, total = _offset(cuda.blockIdx.x, kept, steps), zeros(source, 1, 1)
    term = cuda.threadIdx.x
    while term < terms:
        total = total + load(source, (0, first + _offset(term, summed, sum_steps)), 1, 1)
        term += cuda.blockDim.x
    total = sum_block(total, source, 1, 1)
    if cuda.threadIdx.x == 0:
        store(out, (0, cuda.blockIdx.x), total)


@device_function
def _offset(index: int, lengths: Shape, steps: Shape) -> int:
    """The offset in memory of a view's entry number `index`, for axes from `_join_axes`."""
    offset, last = 0, len(lengths) - 1
    for axis in range(last):
        offset += index % lengths[axis] * steps[axis]
        index //= lengths[axis]
    return offset + index * steps[last]
