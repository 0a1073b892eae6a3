import dataclasses

import numpy as np
import pytest

import mhc_np
from support.compare import assert_close, assert_same_bits
from support.processes import python
from support.table import tanh_vjp


@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_initial_layer_is_near_a_plain_residual_and_unsaturated(n, rng):
    params = mhc_np.init_params(n, 64, layer_index=5, rng=1)
    h = rng.standard_normal((10, 1, 64)).astype(np.float32)
    x = h.repeat(n, 1)
    assert_close(mhc_np.layer(x, params, np.tanh), x + np.tanh(h), 0.03)

    _, (pre, post, res) = mhc_np.layer_pre(x, params)
    assert (pre.argmax(-1) == 5 % n).all()
    assert all(((gate > 0.04) & (gate < 0.96)).all() for gate in (pre, post / 2))
    assert (res > 0.01).all()
    assert_close(res[0], np.eye(n), 0.1)
    assert_same_bits(params.scale, np.float32([0.01] * 3))


def test_initial_layer_tells_copies_apart(rng):
    x = rng.standard_normal((10, 1, 64)).repeat(4, 1)
    x_next, _ = mhc_np.layer_vjp(x, mhc_np.init_params(4, 64, rng=0), tanh_vjp)
    assert (np.abs(np.diff(x_next, axis=1)).max(axis=(0, 2)) > 1e-3).all()


def test_initial_values_follow_the_seed_and_the_type():
    assert_same_bits(mhc_np.init_params(2, 3, rng=7), mhc_np.init_params(2, 3, rng=7))
    assert {array.dtype.name for array in mhc_np.init_params(2, 3, dtype="f8")} == {"float64"}


def test_static_parameters_are_the_logits_in_order():
    params = mhc_np.LayerParams.static([1, 2], [3, 4], [[5, 6], [7, 8]])
    assert (params.weight, params.bias.tolist(), params.scale) == (None, [*range(1, 9)], None)


def test_conventions_are_read_only_and_default_to_plain():
    assert mhc_np.CONVENTIONS["plain"] == mhc_np.Convention()
    with pytest.raises(TypeError):
        mhc_np.CONVENTIONS["mine"] = mhc_np.Convention()
    with pytest.raises(dataclasses.FrozenInstanceError):
        mhc_np.CONVENTIONS["plain"].eps = 1


def test_numpy_scalars_in_a_convention_do_not_widen_results(backend):
    rules = mhc_np.Convention(pre_eps=np.float64(1e-6), post_scale=3, iterations=np.int32(2))
    h = mhc_np.constrain(np.zeros(24, np.float32), convention=rules, backend=backend)
    assert {array.dtype.name for array in h} == {"float32"}


def test_bfloat16_by_name_imports_its_package_or_says_how_to_install_it():
    call = "print(mhc_np.init_params(2, 3, dtype='bfloat16').weight.dtype)"
    assert python(f"import mhc_np; {call}") == "bfloat16"
    assert 'pip install ".[bfloat16]"' in python(f"""
        import sys, mhc_np
        sys.modules["ml_dtypes"] = None
        try:
            {call}
        except ImportError as error:
            print(error)
    """)
