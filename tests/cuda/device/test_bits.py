"""The promise of the same bits: alone as in a batch, on every run, and past 2³¹ values."""

import ml_dtypes
import pytest

import mhc_np
from support.compare import assert_close, assert_same_bits, leaves, map_tree
from support.gpu_libraries import to_host
from support.gpu_ops import GPU_OPS, draw, every_dtype, every_op, run, with_heavy
from support.table import Inputs

pytestmark = pytest.mark.gpu

BUSY_TOKENS = 1031  # enough blocks to fill a GPU, so that their order varies from run to run
PERIOD = 257  # tokens. An offset that wrapped at a power of two would land on other values.
HUGE = 2**31


@every_op
@every_dtype
@pytest.mark.parametrize("width", with_heavy([149, 1056], heavy=[1056]))
def test_a_token_has_the_same_bits_alone_as_in_a_batch(op, dtype, width):
    tokens = 137
    grad, args = draw(op, Inputs((tokens,), 4, width, dtype, deviation=30))
    batch = leaves(run(op, grad, args))
    for part in (slice(0, 1), slice(21, 23), slice(67, 68), slice(126, 137)):
        cut = map_tree(lambda a, part=part: a[part] if a.shape[0] == tokens else a, (grad, args))
        for got, want in zip(leaves(run(op, *cut)), batch, strict=True):
            if want.shape[0] == tokens:
                assert_same_bits(got, want[part])


@pytest.mark.heavy
@every_op
@every_dtype
def test_all_results_have_the_same_bits_on_every_run(op, dtype):
    grad, args = draw(op, Inputs((BUSY_TOKENS,), 4, 600, dtype))
    first = run(op, grad, args)
    for _ in range(3):
        assert_same_bits(run(op, grad, args), first)


def identity_layer(grad, x, params):
    out, pullback = mhc_np.layer_vjp(x, params, lambda u: (u, lambda g: (g, None)), backend="cuda")
    return out, pullback(grad)[:2]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["layer", "aggregate", "layer_post", "mix_history-shared"])
def test_streams_of_more_than_2_to_the_31_values(name, numba):
    """A short batch, repeated, gives its own results again and again. This takes about 20 GB."""
    op, inputs = GPU_OPS[name], Inputs((PERIOD,), 4, 4096, ml_dtypes.bfloat16)
    x, repeats = inputs.x(), HUGE // (PERIOD * 4 * 4096) + 2
    call = {
        "layer": lambda x, params: identity_layer(x, x, params),
        "aggregate": lambda x, y, h_pre: run(op, y, (x, h_pre)),
        "layer_post": lambda x, *rest: run(op, x, (x, *rest)),
        "mix_history-shared": lambda x, weights: run(op, x, ([x], weights)),
    }[name]
    rest = {
        "layer": (inputs.params(),),
        "aggregate": (inputs.y(), inputs.coefficients(4)),
        "layer_post": (inputs.y(), inputs.coefficients(4), inputs.coefficients(4, 4)),
        "mix_history-shared": (inputs.shared(1),),
    }[name]

    def repeated(array):
        period = numba.upload(array)
        if len(array) != PERIOD:
            return period
        shape, bits = (repeats * PERIOD, *array.shape[1:]), f"u{array.itemsize}"
        whole = numba.cuda.device_array(shape, bits).view(array.dtype)
        for start in range(0, len(whole), PERIOD):
            whole[start : start + PERIOD].copy_to_device(period)
        return whole

    huge = map_tree(repeated, (x, *rest))
    assert huge[0].size > HUGE
    for got, want in zip(leaves(call(*huge)), leaves(call(x, *rest)), strict=True):
        if len(want) != PERIOD:  # a sum over the tokens
            assert_close(to_host(got), repeats * want, 1e-4)
            continue
        for repeat in (0, repeats // 2, repeats - 2, repeats - 1):
            assert_same_bits(to_host(got[repeat * PERIOD : (repeat + 1) * PERIOD]), want)
