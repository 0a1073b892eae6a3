"""Where the kernels write."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu import mixing
from mhc_np.kernels.cpu.runtime import buffers
from mhc_np.kernels.cpu.runtime.buffers import empty
from support.compare import assert_same_bits


@pytest.mark.parametrize(("values", "alignment"), [(2**15, 64), (2**23, 2**21)])
def test_large_results_start_on_a_cache_line_or_a_huge_page(values, alignment):
    arrays = [empty((values + extra,), np.dtype(np.float32)) for extra in range(8)]
    assert [array.ctypes.data % alignment for array in arrays] == [0] * 8


def lent(extra=0):
    return empty((buffers.LEAST_LENT + extra,), np.dtype(np.uint8))


def memory_of(array):
    return weakref.ref(array.base.base.obj)


@pytest.fixture
def no_timer():
    """Spare memory that starts empty, and that no timer frees during the test."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()
            thread.join()
    buffers._spare = {}
    yield
    buffers.free_spare_memory()


@pytest.mark.usefixtures("no_timer")
def test_memory_is_recycled_only_once_no_view_of_it_is_left():
    first = lent()
    address = first.ctypes.data
    held = [first[4:].view(np.int32), memoryview(first), np.from_dlpack(first)]
    del first
    others = []
    while held:
        others.append(lent())
        assert others[-1].ctypes.data != address
        held.pop()
    assert lent().ctypes.data == address


@pytest.mark.usefixtures("no_timer")
def test_only_the_newest_memory_stays_spare(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_SPARE", 4 * buffers.LEAST_LENT)
    memories = [memory_of(lent(4096 * k)) for k in range(6)]  # none of which fits the next
    assert [memory() is not None for memory in memories] == [False] * 3 + [True] * 3


def test_spare_memory_is_freed_with_no_further_call(monkeypatch):
    monkeypatch.setattr(buffers, "_SPARE_SECONDS", 0.05)
    buffers.free_spare_memory()
    outliving = lent()
    memories = memory_of(lent()), memory_of(outliving)
    deadline = time.monotonic() + 60
    while memories[0]() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    del outliving
    assert [memory() for memory in memories] == [None, None]


def test_threads_never_get_the_same_memory():
    def is_left_alone(value):
        array = lent()
        array[:] = value
        return (array == value).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_left_alone, range(256)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("n", "width"), [(4, 32), (2, 64), (3, 160), (5, 96), (4, 33)])
def test_a_large_out_is_right_at_every_alignment(dtype, n, width, rng, monkeypatch):
    x, y = (rng.standard_normal(shape).astype(dtype) for shape in [(3, n, width), (3, width)])
    args = x, y, rng.random((3, n)), rng.random((3, n, n))
    want = mhc_np.layer_post(*args, backend="numba")
    monkeypatch.setattr(mixing, "_NONTEMPORAL_BYTES", 0)
    assert_same_bits(mhc_np.layer_post(*args, backend="numba"), want)
    for offset in range(33):
        memory = np.zeros(x.size + 64, dtype)
        out = memory[offset : offset + x.size].reshape(x.shape)
        assert_same_bits(mhc_np.layer_post(*args, out=out, backend="numba"), want)
        out[...] = 0
        assert not memory.any()


def test_no_chunk_of_sinkhorn_writes_into_the_next(rng, monkeypatch, request):
    """Threads would show it only by chance. The last chunk first shows it every time."""

    def last_first(work, count, chunk):
        for start in reversed(range(0, count, chunk)):
            work(start, min(start + chunk, count))

    # At this deviation the lanes leave many matrices wrong, for the wide kernel to redo.
    z, grad = 60 * rng.standard_normal((2, 50, 4, 4), np.float32)

    def run():
        options = {"backend": "numba"}
        return mhc_np.sinkhorn(z, **options), mhc_np.sinkhorn_backward(grad, z, **options)

    in_one_chunk = run()
    request.getfixturevalue("small_chunks")
    monkeypatch.setattr("mhc_np.kernels.cpu.tokens.run_in_chunks", last_first)
    assert_same_bits(run(), in_one_chunk)
