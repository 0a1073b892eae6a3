"""`layer` called again and again on few tokens. What it remembers of a call must not show."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_same_bits
from support.table import Inputs


def in_two_halves(x, params, f, convention="plain"):
    options = {"convention": convention, "backend": "numba"}
    u, (_, h_post, h_res) = mhc_np.layer_pre(x, params, **options)
    return mhc_np.layer_post(x, f(u), h_post, h_res, **options)


@pytest.mark.parametrize("name", ["plain", "deepseek_v4"])
@pytest.mark.parametrize("leading", [(), (1,), (12,), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_it_has_the_bits_of_the_two_halves(name, leading, dtype):
    inputs = Inputs(leading, 4, 37, dtype)
    for _ in range(2):
        x, params = inputs.x(), inputs.params()
        want = in_two_halves(x, params, np.tanh, name)
        assert_same_bits(mhc_np.layer(x, params, np.tanh, convention=name, backend="numba"), want)


@pytest.mark.parametrize(
    "f",
    [np.ndarray.tolist, np.asfortranarray, lambda u: u.astype(np.float32) / 3],
    ids=["list", "strided", "wider"],
)
def test_the_sublayer_may_return_another_kind_of_array_from_call_to_call(f):
    inputs = Inputs((2, 3), 4, 37, ml_dtypes.bfloat16)
    x, params = inputs.x(), inputs.params()
    for sublayer in (np.tanh, f, np.tanh):
        got = mhc_np.layer(x, params, sublayer, backend="numba")
        assert_same_bits(got, in_two_halves(x, params, sublayer))


@pytest.mark.parametrize("logit", [np.nan, np.inf, -np.inf, -100])
def test_an_unusual_logit_gives_the_same_bits_and_calls_the_sublayer_once(logit):
    inputs, calls = Inputs((2,), 4, 37, np.float32), []
    x, params = inputs.x(), inputs.params()
    params.bias[9::4] = logit
    got = mhc_np.layer(x, params, lambda u: calls.append(u) or u, backend="numba")
    assert_same_bits(got, in_two_halves(x, params, np.copy))
    assert len(calls) == 1


def test_wrong_arguments_are_refused_after_right_ones():
    inputs = Inputs((1,), 4, 37, np.float32)
    x, params = inputs.x(), inputs.params()
    mhc_np.layer(x, params, abs, backend="numba")
    with pytest.raises(ValueError, match=r"params\.weight: expected shape"):
        mhc_np.layer(x, params._replace(weight=params.weight[1:]), abs, backend="numba")
    with pytest.raises(ValueError, match=r"f\(u\): expected shape"):
        mhc_np.layer(x, params, lambda u: u[:, 1:], backend="numba")
