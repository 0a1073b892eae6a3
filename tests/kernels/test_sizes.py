"""More streams than a kernel unrolls, and more values than 32 bits can count."""

import os

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu.runtime.compiler import Kernel
from support.compare import as_float64, assert_close, assert_same_bits, random_like
from support.table import OPS, Inputs

KERNEL_OPS = [op for op in OPS if "backend" in op.options]
# On either side of the 2³¹st byte and of the 2³¹st value, and at both ends.
TOKENS, WIDTH = 2**17 + 29, 4096
LIVE_TOKENS = [0, 2**16 - 1, 2**16, 2**17 - 1, 2**17, TOKENS - 1]


def memory():
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 0


needs_memory = pytest.mark.skipif(memory() < 14e9, reason="needs a machine with 14 GB of memory")


@pytest.mark.parametrize(
    ("op", "n"),
    [pytest.param(op, 33, id=f"33-{op.name}") for op in KERNEL_OPS]
    + [
        pytest.param(op, 200, id=f"200-{op.name}", marks=pytest.mark.slow)
        for op in KERNEL_OPS
        if op.layers < 2  # a stack only repeats the layer
    ],
)
def test_any_larger_n_runs_the_code_compiled_for_nine_streams(op, n, monkeypatch):
    def run(n, backend):
        forward, backward = op.bind(backend=backend, convention="deepseek_v4")
        inputs = Inputs((3,), n, 2, deviation=2)
        args = op.arguments(inputs)
        out = forward(*args)
        return out, backward(random_like(out, inputs.rng), *args)

    def refuse(kernel, args):
        raise AssertionError(f"{kernel._function.__name__} was compiled for n = {n}")

    run(9, "numba")
    monkeypatch.setattr(Kernel, "_compile", refuse)
    assert_close(run(n, "numba"), run(n, "numpy"), 1e-12, floor=1)


def among_zeros(live):
    """Pages of zeros that are never written take no memory."""
    array = np.zeros((TOKENS, *live.shape[1:]), live.dtype)
    array[LIVE_TOKENS] = live
    assert array.size > 2**31
    return array


def live_part(array):
    """The live tokens, once all the others are seen to be zero."""
    magnitudes = np.bitwise_or.reduce(array.view(np.uint16), axis=(1, 2)) & 0x7FFF
    assert np.flatnonzero(magnitudes).tolist() == LIVE_TOKENS
    return array[LIVE_TOKENS]


@pytest.mark.slow
@needs_memory
def test_a_layer_on_more_than_2_to_the_31_values():
    inputs = Inputs((len(LIVE_TOKENS),), 4, WIDTH, ml_dtypes.bfloat16, deviation=1)
    x, grad, params = inputs.x(), inputs.x(), inputs.params()

    def run(x, grad, backend, keep=lambda streams: streams):
        out, pullback = mhc_np.layer_vjp(
            x, params, lambda u: (u, lambda g: (g, None)), convention="deepseek_v4", backend=backend
        )
        out = keep(out)  # which frees the rest before the backward pass
        grad_x, grad_params, _ = pullback(grad)
        return (out, keep(grad_x)), grad_params

    streams, grad_params = run(among_zeros(x), among_zeros(grad), "numba", live_part)
    few_streams, few_grad_params = run(x, grad, "numba")
    assert_same_bits(streams, few_streams)
    assert_close(grad_params, few_grad_params, 1e-6)
    # Two roundings to bfloat16 lie between these and float64's.
    assert_close(streams, run(*as_float64((x, grad)), "numpy")[0], 2**-7)


@pytest.mark.slow
@needs_memory
def test_history_of_states_with_more_than_2_to_the_31_values():
    inputs = Inputs((len(LIVE_TOKENS),), 4, WIDTH, ml_dtypes.bfloat16)
    live = inputs.x()
    state, wide = among_zeros(live), live.astype(float)
    got = live_part(mhc_np.mix_history([state, state], [3, -1], backend="numba"))
    assert_close(got, 2 * wide, 0)
    (grad_state,), grad_weights = mhc_np.mix_history_backward(state, [state], [2], backend="numba")
    assert_close(live_part(grad_state), 2 * wide, 0)
    assert_close(grad_weights, np.array([(wide * wide).sum()]), 1e-6)
