"""The order of our work among the caller's streams and threads.

A test stalls a stream before it writes an input, so a kernel that failed to wait would read zeros.
Its kernels have run before, because compiling would outlast the stall.
"""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_same_bits, map_tree
from support.gpu_libraries import LikeJax, stall, to_host
from support.gpu_ops import GPU_OPS, draw, every_op, run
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


@pytest.fixture
def identity_sublayers(monkeypatch):
    """The table's own are NumPy's, which would wait for their input."""
    monkeypatch.setattr("support.table.tanh_vjp", lambda u: (u, lambda grad_y: (grad_y, None)))


def assert_does_not_wait(op, inputs, convention, library):
    from cuda.bindings import driver

    host = draw(op, inputs, convention)
    with library.side_stream() as stream:
        device = map_tree(library.upload, host)
        want = map_tree(to_host, run(op, *device, "auto", convention))
        gc.collect()  # freeing one of Numba's arrays may wait for the whole GPU
        stall(stream)
        results = run(op, *device, "auto", convention)
        assert driver.cuStreamQuery(stream) == (driver.CUresult.CUDA_ERROR_NOT_READY,)
        assert_same_bits(map_tree(to_host, results), want)


@pytest.mark.usefixtures("identity_sublayers")
@every_op
def test_a_call_does_not_wait_for_the_gpu(op, library):
    assert_does_not_wait(op, Inputs(dtype=np.float32), "deepseek_v4", library)


@pytest.mark.usefixtures("identity_sublayers")
@pytest.mark.parametrize("name", ["hy4", "mhc_lite"])
def test_a_layer_with_another_residual_does_not_wait(name, library):
    inputs = Inputs(dtype=np.float32, convention=mhc_np.CONVENTIONS[name])
    assert_does_not_wait(GPU_OPS["layer"], inputs, name, library)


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


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("reader", ["default", "side"])
def test_an_array_like_jaxs_is_read_once_it_is_ready(reader, dtype, numba):
    """As the first array it is read on the default stream, and otherwise on that of the first."""
    inputs = Inputs((30,), 4, 64, dtype)
    x, h_pre, grad = inputs.x(), inputs.coefficients(4), inputs.y()
    want = mhc_np.aggregate_backward(grad, x, h_pre, backend="cuda")
    with numba.side_stream():
        device = map_tree(numba.upload, [grad, x, h_pre])
    position = 1 if reader == "default" else 0
    with numba.side_stream() as stream:
        late, values = blank_and_values(numba, (grad, x)[position])
        device[position] = LikeJax(late)
        stall(stream)
        numba.assign(late, values)
    assert_same_bits(map_tree(to_host, mhc_np.aggregate_backward(*device)), want)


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

    z = numba.upload(np.zeros((2**10, 4, 4), np.float32))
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


@contextlib.contextmanager
def capturing(stream):
    """Gives a list, which afterwards holds the graph."""
    from cuda.bindings import driver

    graphs, mode = [], driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    gc.collect()  # freeing one of Numba's arrays would spoil the capture
    assert driver.cuStreamBeginCapture(stream, mode) == (0,)
    try:
        yield graphs
    finally:
        status, graph = driver.cuStreamEndCapture(stream)
    assert status == 0
    graphs.append(graph)


def test_a_graph_takes_a_call_with_out_and_survives_those_that_are_refused(library, numba):
    from cuda.bindings import driver

    host = GPU_OPS["layer_post"].arguments(Inputs(dtype=np.float32))
    want, outside = mhc_np.layer_post(*host, backend="cuda"), numba.upload(host[1])
    with library.side_stream() as stream:
        x, y, *others = map_tree(library.upload, host)
        with capturing(stream) as graphs:
            for reason, given, out in [
                ("this call allocates memory", y, None),
                ("this call allocates memory", host[1], x),
                ("y names no CUDA stream", Unknown(outside, None), x),
                ("y is on a CUDA stream outside the capture", outside, x),
            ]:
                with pytest.raises(RuntimeError, match=f"in a CUDA graph here, because {reason}"):
                    mhc_np.layer_post(x, given, *others, out=out)
            mhc_np.layer_post(x, y, *others, out=x)
        assert_same_bits(library.download(x), host[0])
        assert driver.cuGraphLaunch(driver.cuGraphInstantiate(*graphs, 0)[1], stream) == (0,)
        assert_same_bits(library.download(x), want)
