"""The order of our work among the caller's streams and threads.

A test stalls a stream before it writes an input, so a kernel that failed to wait would read zeros.
Its kernels have run before, because compiling would outlast the stall.
"""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mhc_np
from support.compare import assert_same_bits, map_tree
from support.gpu_libraries import stall, to_host
from support.table import Inputs

pytestmark = pytest.mark.gpu

DEFAULT_STREAM = 1


@pytest.fixture
def case():
    inputs = Inputs((300,), 4, 64, np.float32)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    return x, h_pre, mhc_np.aggregate(x, h_pre, backend="cuda")


def blank_and_values(library, array):
    return library.upload(np.zeros_like(array)), library.upload(array)


class Unknown:
    """An array of some other library, which has the array interface and nothing else."""

    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream}


def test_work_takes_its_place_in_the_callers_stream(case, library):
    x, h_pre, want = case
    with library.side_stream() as stream:
        (late, values), zeros = blank_and_values(library, x), library.upload(np.zeros_like(x))
        weights = library.upload(h_pre)
        stall(stream)
        library.assign(late, values)
        result = mhc_np.aggregate(late, weights)
        library.assign(late, zeros)
        assert result.__cuda_array_interface__["stream"] == stream
        assert_same_bits(library.download(library.adopt(result)), want)


def test_a_call_does_not_wait_for_the_gpu(case, library):
    from cuda.bindings import driver

    x, h_pre, want = case
    with library.side_stream() as stream:
        args = map_tree(library.upload, (x, h_pre))
        mhc_np.aggregate(*args)
        gc.collect()  # freeing one of Numba's arrays may wait for the whole GPU
        stall(stream)
        result = mhc_np.aggregate(*args)
        assert driver.cuStreamQuery(stream) == (driver.CUresult.CUDA_ERROR_NOT_READY,)
        assert_same_bits(to_host(result), want)


@pytest.mark.parametrize("stalled", ["ours", "theirs"])
def test_an_argument_on_another_stream(stalled, case, library, numba):
    x, h_pre, want = case
    streams = numba.upload(x)
    with library.side_stream() as stream:
        late, values = blank_and_values(library, h_pre)
        zeros = library.upload(np.zeros_like(h_pre))
        stall(stream if stalled == "theirs" else DEFAULT_STREAM)
        library.assign(late, values)
        result = mhc_np.aggregate(streams, late)
        library.assign(late, zeros)
        assert_same_bits(to_host(result), want)


@pytest.mark.parametrize("on_default", [True, False], ids=["from_default", "to_default"])
def test_a_result_is_taken_on_another_stream(on_default, case, library, numba):
    x, h_pre, want = case

    def compute(stream):
        (late, values), weights = blank_and_values(numba, x), numba.upload(h_pre)
        stall(stream)
        numba.assign(late, values)
        return mhc_np.aggregate(late, weights), (late, values, weights)

    if on_default:
        result, _inputs = compute(DEFAULT_STREAM)
        with library.side_stream():
            got = library.download(library.adopt(result))
    else:
        with numba.side_stream() as stream:
            result, _inputs = compute(stream)
        got = library.download(library.adopt(result.reshape(*want.shape)))
    assert_same_bits(got, want)


@pytest.mark.parametrize("names_its_stream", [True, False])
def test_an_array_of_an_unknown_library(names_its_stream, case, numba):
    x, h_pre, want = case
    weights = numba.upload(h_pre)
    with numba.side_stream() as stream:
        values, zeros = numba.upload(x), numba.upload(np.zeros_like(x))
        numba.cuda.synchronize()
        stall(DEFAULT_STREAM)
        result = mhc_np.aggregate(Unknown(values, stream if names_its_stream else None), weights)
        numba.assign(values, zeros)
    assert_same_bits(to_host(result), want)


def test_results_of_results_keep_their_stream_alive(numba):
    want = Inputs(dtype=np.float32).logits(4, 4)
    result = numba.cuda.to_device(want, stream=numba.cuda.stream())
    for _ in range(4):
        result, want = mhc_np.sinkhorn(result), mhc_np.sinkhorn(want, backend="cuda")
        gc.collect()
        numba.cuda.current_context().deallocations.clear()  # Numba destroys streams late
    assert_same_bits(to_host(result), want)


def layer_vjp(x, params):
    return mhc_np.layer_vjp(x, params, lambda u: (u, lambda g: (g, None)), backend="cuda")


@pytest.mark.parametrize("on_device", [False, True])
def test_a_pullback_on_another_thread(on_device, library):
    inputs = Inputs((9,), 4, 64, np.float32)
    host = inputs.x(), inputs.params(), inputs.x()
    x, params, grad = map_tree(library.upload, host) if on_device else host
    _, pullback = layer_vjp(x, params)
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(pullback, grad).result()
    assert_same_bits(map_tree(np.asarray, got), layer_vjp(*host[:2])[1](host[2]))


def test_a_pullback_on_another_stream(library):
    inputs = Inputs((9,), 4, 64, np.float32)
    x, params, grad = inputs.x(), inputs.params(), inputs.x()
    want = layer_vjp(x, params)[1](grad)
    _, pullback = layer_vjp(*map_tree(library.upload, (x, params)))
    with library.side_stream() as stream:
        late, values = blank_and_values(library, grad)
        stall(stream)
        library.assign(late, values)
        assert_same_bits(map_tree(to_host, pullback(late)), want)


def test_many_threads_at_once():
    def both(seed):
        inputs = Inputs((40,), 4, 64, np.float32, rng=np.random.default_rng(seed))
        out, pullback = layer_vjp(inputs.x(), inputs.params())
        return out, pullback(inputs.x())

    with ThreadPoolExecutor(4) as pool:
        assert_same_bits([*pool.map(both, range(16))], [*map(both, range(16))])


def test_memory_is_returned_by_a_thread_that_never_used_the_gpu(numba):
    from cuda import core

    z = numba.upload(np.zeros((2**16, 4, 4), np.float32))
    pool = core.Device().memory_resource.attributes
    gc.collect()
    numba.cuda.synchronize()
    before, results = pool.used_mem_current, [mhc_np.sinkhorn(z) for _ in range(4)]
    assert pool.used_mem_current >= before + 4 * z.nbytes
    with ThreadPoolExecutor(1) as threads:
        threads.submit(results.clear).result()
    numba.cuda.synchronize()
    assert pool.used_mem_current == before


def test_a_second_gpu(numba):
    if len(numba.cuda.gpus) < 2:
        pytest.skip("there is only one GPU")
    inputs = Inputs(dtype=np.float32)
    x, params = inputs.x(), inputs.params()
    want, pullback = layer_vjp(x, params)
    with numba.cuda.gpus[1]:
        there = numba.upload(x)
        assert_same_bits(to_host(layer_vjp(there, params)[0]), want)
        with pytest.raises(RuntimeError, match="expected GPU 0, on which this pass began"):
            pullback(x)
    with pytest.raises(ValueError, match="x: expected an array on the current GPU, 0, got one on"):
        layer_vjp(there, params)
