"""Where the kernels write."""

import weakref

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu import mixing
from mhc_np.kernels.cpu.runtime.buffers import empty, recycling
from support.compare import assert_same_bits


@pytest.mark.parametrize(("values", "alignment"), [(2**15, 64), (2**23, 2**21)])
def test_large_results_start_on_a_cache_line_or_a_huge_page(values, alignment):
    arrays = [empty((values + extra,), np.dtype(np.float32)) for extra in range(8)]
    assert [array.ctypes.data % alignment for array in arrays] == [0] * 8


def test_memory_is_recycled_only_once_no_view_of_it_is_left():
    def new():
        return empty((2**16,), np.dtype(np.float32))

    with recycling():
        first = new()
        address = first.ctypes.data
        held = [first[5:].view(np.int32), memoryview(first), np.from_dlpack(first)]
        del first
        others = []
        while held:
            others.append(new())
            assert others[-1].ctypes.data != address
            held.pop()
        again = new()
        assert again.ctypes.data == address
        memory = weakref.ref(again.base.base.obj)
    del again
    assert memory() is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("n", "width"), [(4, 32), (3, 160), (5, 96), (4, 33)])
def test_a_large_out_is_right_at_every_alignment(dtype, n, width, rng, monkeypatch):
    monkeypatch.setattr(mixing, "_NONTEMPORAL_BYTES", 0)
    x, y = (rng.standard_normal(shape).astype(dtype) for shape in [(3, n, width), (3, width)])
    args = x, y, rng.random((3, n)), rng.random((3, n, n))
    want = mhc_np.layer_post(*args, backend="numba")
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
