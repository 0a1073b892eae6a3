"""`layer_post_pre`, and the argument `out`."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_gradients, assert_same_bits, map_tree, random_like
from support.table import VARIANTS, Inputs, post_arguments

LAGGED = mhc_np.CONVENTIONS["deepseek_v41"]


def in_two_steps(x, y, h_post, h_res, params, previous_pre=None, **options):
    x_next = mhc_np.layer_post(x, y, h_post, h_res, **options)
    return x_next, *mhc_np.layer_pre(x_next, params, previous_pre=previous_pre, **options)


def assert_is_the_two_steps(inputs, backend, params=None):
    args = *post_arguments(inputs), params or inputs.params()
    options = {"convention": inputs.convention, "backend": backend}
    if inputs.convention.pre_lag:
        options["previous_pre"] = inputs.coefficients(inputs.n)
    want = in_two_steps(*args, **options)
    assert_same_bits(mhc_np.layer_post_pre(*args, **options), want)
    in_place = mhc_np.layer_post_pre(*args, out=args[0], **options)
    assert in_place[0] is args[0]
    assert_same_bits(in_place, want)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("tokens", "n", "width"), [(1, 4, 133), (5, 3, 9)])
def test_the_bits_are_those_of_the_two_steps(tokens, n, width, dtype, any_backend):
    assert_is_the_two_steps(Inputs((tokens,), n, width, dtype, convention=LAGGED), any_backend)


@pytest.mark.parametrize("n", [4, 9])
@pytest.mark.parametrize(("tokens", "width"), [(0, 3), (2, 600), (14, 257), (150, 4100)])
def test_the_bits_at_the_edges_of_blocks_and_panels(tokens, n, width, backend):
    assert_is_the_two_steps(Inputs((tokens,), n, width, np.float32), backend)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_bits_under_every_variant(name, backend):
    inputs = Inputs((2, 3), convention=VARIANTS[name])
    assert_is_the_two_steps(inputs, backend)
    assert_is_the_two_steps(inputs, backend, inputs.static_params())


def test_a_token_that_the_residual_finds_undefined_is_nan_in_u_too(backend):
    inputs = Inputs()
    params = inputs.params()
    params.bias[8:12] = -np.inf
    x_next, u, _ = mhc_np.layer_post_pre(*post_arguments(inputs), params, backend=backend)
    assert np.isfinite(x_next).all()
    assert np.isnan(u).all()


@pytest.mark.parametrize("rules", [LAGGED, replace(LAGGED, pre_lag=False)], ids=["lag", "no_lag"])
@pytest.mark.parametrize("static", [False, True])
def test_gradients_with_shared_coefficients(rules, static, backend, rng):
    inputs = Inputs((2, 3), convention=rules)
    params = inputs.static_params() if static else inputs.params()
    args = inputs.x(), inputs.y(), inputs.shared(4), inputs.shared(3, 4, 4), params
    args += (inputs.shared(4),) if rules.pre_lag else ()

    def call(function, *args, count):
        lag = {"previous_pre": args[count]} if rules.pre_lag else {}
        return function(*args[:count], **lag, convention=rules, backend=backend)

    def forward(*args):
        return call(mhc_np.layer_post_pre, *args, count=5)

    grad = random_like(forward(*args), rng)
    got = call(mhc_np.layer_post_pre_backward, grad, *args, count=6)
    assert_gradients(forward, args, grad, got, rng)


# From one buffer, an x and an `out` that a kernel must not simply write.
LAYOUTS = {
    "apart": lambda memory: (memory[:5], memory[5:]),
    "one_token_on": lambda memory: (memory[:5], memory[1:6]),
    "one_token_back": lambda memory: (memory[1:6], memory[:5]),
    "reversed": lambda memory: (memory[:5], memory[4::-1]),
    "with_gaps": lambda memory: (memory[::2], memory[::2]),
    "streams_reversed": lambda memory: (memory[:5], memory[:5, ::-1]),
    "other_byte_order": lambda memory: (memory[:5], memory[5:].view(memory.dtype.newbyteorder())),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_lie_anywhere(layout, backend):
    inputs = Inputs((5,), width=40)
    _, *others = post_arguments(inputs)
    for function, more in (mhc_np.layer_post, ()), (mhc_np.layer_post_pre, (inputs.params(),)):
        x, out = LAYOUTS[layout](Inputs((10,), width=40).x())
        want = function(x.copy(), *others, *more, backend=backend)
        got = function(x, *others, *more, out=out, backend=backend)
        assert (got[0] if more else got) is out
        assert_same_bits(map_tree(lambda array: array.astype(float), got), want)


def test_out_may_hold_the_other_arguments(backend):
    inputs = Inputs((24,), width=4)
    x, *others = *post_arguments(inputs), inputs.params()
    want = mhc_np.layer_post_pre(x, *others, backend=backend)
    for k in range(4):
        held = others[k] if k < 3 else others[k].weight
        out = np.resize(held, x.shape)
        inside = out.ravel()[: held.size].reshape(held.shape)
        changed = [*others[:k], inside if k < 3 else others[k]._replace(weight=inside)]
        got = mhc_np.layer_post_pre(x, *changed, *others[k + 1 :], out=out, backend=backend)
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((3, 4, 6)), ValueError, r"shape \(3, 4, 5\), that of x, got \(3, 4, 6\)"),
        (
            np.zeros((3, 4, 5), np.float32),
            TypeError,
            "float64, the type of the result, got float32",
        ),
        (np.zeros((3, 4, 5)).tolist(), TypeError, "an array to write into, got list"),
        (np.broadcast_to(0.0, (3, 4, 5)), ValueError, "a writable array"),
        (np.ma.zeros((3, 4, 5)), TypeError, "a plain array"),
    ],
)
def test_an_unfit_out_is_refused(out, error, message):
    with pytest.raises(error, match=f"out: expected {message}"):
        mhc_np.layer_post(*post_arguments(Inputs()), out=out)


def test_a_wrong_argument_leaves_out_as_it_was(backend):
    x, *others = post_arguments(Inputs())
    before = x.copy()
    with pytest.raises(ValueError, match=r"params\.bias"):
        mhc_np.layer_post_pre(x, *others, Inputs(n=3).params(), out=x, backend=backend)
    assert_same_bits(x, before)


@pytest.mark.peers
def test_out_may_be_a_tensor_outside_autograd(backend):
    import torch

    x, *others = post_arguments(Inputs(dtype=ml_dtypes.bfloat16))
    tensor = torch.tensor(x.astype(np.float32)).bfloat16()
    assert mhc_np.layer_post(tensor, *others, out=tensor, backend=backend) is tensor
    want = mhc_np.layer_post(x, *others, backend=backend)
    assert_same_bits(tensor.float().numpy(), want.astype(np.float32))
    with pytest.raises(ValueError, match="out: expected a tensor outside autograd"):
        mhc_np.layer_post(x, *others, out=tensor.requires_grad_())


def test_a_gradient_that_does_not_depend_on_x_ignores_its_nan(backend):
    inputs = Inputs()
    grad, (x, *others) = inputs.x(), post_arguments(inputs)
    for function, args in [
        (mhc_np.layer_post_backward, lambda x: (grad, x, *others)),
        (mhc_np.aggregate_backward, lambda x: (others[0], x, others[1])),
    ]:
        got, want = (function(*args(x), backend=backend)[0] for x in (x * np.nan, x))
        assert_same_bits(got, want)
