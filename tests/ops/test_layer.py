import numpy as np
import pytest

import mhc_np
from support import oracle
from support.compare import (
    as_float64,
    assert_close,
    assert_gradients,
    assert_same_bits,
    leaves,
    map_tree,
    random_like,
)
from support.table import CONVENTIONS, Inputs, tanh_vjp


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("n", "width"), [(1, 1), (3, 2), (4, 5)])
@pytest.mark.parametrize("name", CONVENTIONS)
def test_every_value_matches_plain_loops(name, n, width, static, backend):
    inputs, options = Inputs((), n, width), {"convention": CONVENTIONS[name], "backend": backend}
    params = inputs.static_params() if static else inputs.params()
    for magnitude in (1.0, 1e-3, 1e-10):  # at which each eps of the norm matters
        x = magnitude * inputs.x()
        exact = map_tree(oracle.exact, (x, *params))
        want = oracle.token(*exact, oracle.mp.tanh, CONVENTIONS[name])

        z = mhc_np.compute_logits(x, params, **options)
        u, h = mhc_np.layer_pre(x, params, **options)
        for key, got in [
            ("z", z),
            *zip(("h_pre", "h_post", "h_res"), h, strict=True),
            *zip(("h_pre", "h_post", "h_res"), mhc_np.constrain(z, **options), strict=True),
            ("u", u),
            ("u", mhc_np.aggregate(x, h.pre, backend=backend)),
            ("x_next", mhc_np.layer_post(x, np.tanh(u), h.post, h.res, **options)),
            ("x_next", mhc_np.layer(x, params, np.tanh, **options)),
            ("x_next", mhc_np.layer_vjp(x, params, tanh_vjp, **options)[0]),
        ]:
            assert_close(got, want[key], 1e-13)


def test_gates_and_their_gradients_stay_relatively_exact_when_saturated(backend):
    z = np.array([[value, -value, 0] for value in (-80, -30, 17, 30, 80)], np.float32)
    h = mhc_np.constrain(z, backend=backend)
    grad = mhc_np.constrain_backward((np.ones((5, 1)), np.ones((5, 1)), None), z, backend=backend)
    sigmoid = 1 / (1 + np.exp(-z[:, :2].astype(float)))
    np.testing.assert_allclose(np.hstack([h.pre, h.post / 2]), sigmoid, rtol=3e-7)
    np.testing.assert_allclose(grad[:, :2] / [1, 2], sigmoid * sigmoid[:, ::-1], rtol=5e-7)


@pytest.mark.parametrize("name", ["plain", "unconstrained"])
def test_masked_logits_have_no_weight_and_no_gradient(name, backend, rng):
    options = {"convention": CONVENTIONS[name], "backend": backend}
    z = rng.standard_normal(15)
    z[[0, 4, 7]] = -np.inf
    h = mhc_np.constrain(z, **options)
    grad = mhc_np.constrain_backward(random_like(h, rng), z, **options)
    assert h.pre[0] == h.post[1] == h.res[0, 1] == 0
    assert np.flatnonzero(grad == 0).tolist() == [0, 4, 7]


@pytest.mark.parametrize(
    ("where", "value"), [(0, np.inf), (5, np.nan), (9, np.inf), (slice(8, 12), -np.inf)]
)
def test_one_undefined_logit_spoils_its_whole_token(where, value, backend, rng):
    inputs = Inputs()
    z, params = inputs.logits(24), inputs.params()
    z[1, where] = params.bias[where] = value
    h = mhc_np.constrain(z, backend=backend)
    for array in (*h, mhc_np.constrain_backward(random_like(h, rng), z, backend=backend)):
        assert np.isnan(array[1]).all()
        assert np.isfinite(array[[0, 2]]).all()
    assert np.isnan(mhc_np.layer_pre(inputs.x(), params, backend=backend)[0]).all()


def test_lag_aggregates_with_the_previous_gates_and_returns_its_own(backend):
    inputs = Inputs()
    x, params, previous = inputs.x(), inputs.params(), inputs.coefficients(4)
    u, h = mhc_np.layer_pre(
        x, params, previous_pre=previous, convention="deepseek_v41", backend=backend
    )
    _, own = mhc_np.layer_pre(x, params, convention=CONVENTIONS["deepseek_v41"], backend=backend)
    assert_close(u, np.einsum("tj,tjc->tc", previous, x), 1e-14)
    assert_same_bits(h, own)


def test_static_coefficients_have_no_token_axes(backend):
    inputs = Inputs((2, 3))
    x, params = inputs.x(), inputs.static_params()
    u, h = mhc_np.layer_pre(x, params, backend=backend)
    z = mhc_np.compute_logits(x, params, backend=backend)
    assert [a.shape for a in (u, z, *h)] == [(2, 3, 5), (24,), (4,), (4,), (4, 4)]
    assert not np.shares_memory(z, params.bias)
    _, grad = mhc_np.layer_pre_backward((u, h), x, params, backend=backend)
    assert (grad.weight, grad.bias.shape, grad.scale) == (None, (24,), None)


@pytest.mark.parametrize("given", [(), (3,), (2, 1), (1, 3), (1, 1)])
def test_coefficients_broadcast_and_their_gradients_sum_back(given, backend, rng):
    inputs = Inputs((2, 3))
    x, y, grad = inputs.x(), inputs.y(), inputs.x()
    gate, res = rng.standard_normal((*given, 4)), rng.standard_normal((*given, 4, 4))
    axes = tuple(i for i, size in enumerate((1, 1, *given)[-2:]) if size == 1)

    got = mhc_np.layer_post(x, y, gate, res, backend=backend)
    assert_close(got, res @ x + gate[..., None] * y[..., None, :], 1e-14)
    _, _, grad_gate, grad_res = mhc_np.layer_post_backward(grad, x, y, gate, res, backend=backend)
    assert_close(grad_gate, (grad * y[..., None, :]).sum(-1).sum(axes).reshape(gate.shape), 1e-14)
    assert_close(grad_res, (grad @ x.mT).sum(axes).reshape(res.shape), 1e-14)
    _, grad_gate = mhc_np.aggregate_backward(y, x, gate, backend=backend)
    assert_close(grad_gate, (x * y[..., None, :]).sum(-1).sum(axes).reshape(gate.shape), 1e-14)


def test_none_stands_for_a_zero_gradient(backend, rng):
    inputs = Inputs()
    x, params = inputs.x(), inputs.params()
    grad_u, (pre, post, res) = random_like(mhc_np.layer_pre(x, params), rng)
    for sparse, dense in [
        ((grad_u, None), (grad_u, (0 * pre, 0 * post, 0 * res))),
        ((None, mhc_np.Mappings(None, post, None)), (0 * grad_u, (0 * pre, post, 0 * res))),
    ]:
        got, want = (
            mhc_np.layer_pre_backward(grad, x, params, backend=backend) for grad in (sparse, dense)
        )
        assert_close(got, want, 0)
    assert not any(a.any() for a in leaves(mhc_np.layer_pre_backward(None, x, params)))


def test_pullback_can_be_called_again_and_passes_on_the_sublayers_result(backend):
    inputs = Inputs()
    _, pullback = mhc_np.layer_vjp(inputs.x(), inputs.params(), tanh_vjp, backend=backend)
    grad = inputs.x()
    first, _, again = pullback(grad), pullback(inputs.x()), pullback(grad)
    assert first[2] == "the sublayer's own"
    assert isinstance(first[1], mhc_np.LayerParams)
    assert_same_bits(again[:2], first[:2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CONVENTIONS)
def test_an_all_zero_token_has_finite_gradients(name, dtype, backend):
    inputs = Inputs(dtype=dtype)
    x = inputs.x()
    x[1] = 0
    out, pullback = mhc_np.layer_vjp(
        x, inputs.params(), tanh_vjp, convention=CONVENTIONS[name], backend=backend
    )
    assert all(np.isfinite(array).all() for array in leaves((out, pullback(inputs.x())[:2])))


@pytest.mark.parametrize("magnitude", [1e-30, 1e-20, 1e20, 1e30])
def test_float32_logits_are_right_where_the_squares_leave_its_range(magnitude, backend):
    inputs = Inputs(dtype=np.float32)
    x, params, grad = inputs.x() * np.float32(magnitude), inputs.params(), inputs.logits(24)
    rules = mhc_np.Convention(norm_eps=0)
    got, want = (
        (
            mhc_np.compute_logits(streams, params, convention=rules, backend=chosen),
            mhc_np.compute_logits_backward(grad, streams, params, convention=rules, backend=chosen),
        )
        for streams, chosen in [(x, backend), (x.astype(float), "numpy")]
    )
    assert_close(got, want, 2e-6)


def test_a_norm_beyond_float64_gives_nan(backend):
    inputs = Inputs()
    assert np.isnan(
        mhc_np.compute_logits(1e200 * inputs.x(), inputs.params(), backend=backend)
    ).all()


def test_a_projection_that_overflows_does_not_pass_for_a_mask(backend):
    params = Inputs(dtype=np.float32).params()
    x, weight = np.full((3, 4, 5), 1e30, np.float32), np.full_like(params.weight, -1e10)
    got, want = (
        mhc_np.compute_logits(streams, params._replace(weight=weight), backend=chosen)
        for streams, chosen in [(x, backend), (x.astype(float), "numpy")]
    )
    assert (np.isnan(got) | np.isclose(got, want, rtol=2e-6)).all()


def test_sums_over_many_tokens_do_not_drift(backend):
    tokens, tenth = 2**14, np.float32(0.1)
    x, params = np.ones((tokens, 2, 1), np.float32), Inputs((), 2, 1, np.float32).params()
    _, grad = mhc_np.compute_logits_backward(
        np.full((tokens, 8), tenth), x, params, backend=backend
    )
    _, grad_shared = mhc_np.aggregate_backward(tenth * x[:, 0], x, [1, 1], backend=backend)
    assert grad.bias.tolist() == [tokens * tenth] * 8
    assert grad_shared.tolist() == [tokens * tenth] * 2


def test_the_kernels_sums_over_a_long_width_do_not_drift():
    width, tenth = 2**18, np.float32(0.1)
    x, grad = np.ones((1, 1, width), np.float32), np.full((1, width), tenth)
    _, grad_h_pre = mhc_np.aggregate_backward(grad, x, [1], backend="numba")
    np.testing.assert_allclose(grad_h_pre, [width * float(tenth)], rtol=1e-5)


@pytest.mark.parametrize("given", [(), (3,), (2, 1)])
def test_previous_gates_broadcast_and_their_gradient_sums_back(given, backend, rng):
    inputs, options = Inputs((2, 3)), {"convention": "deepseek_v41", "backend": backend}
    x, params, previous = inputs.x(), inputs.params(), rng.standard_normal((*given, 4))

    def forward(previous):
        return mhc_np.layer_pre(x, params, previous_pre=previous, **options)

    grad = random_like(forward(previous), rng)
    *_, got = mhc_np.layer_pre_backward(grad, x, params, previous_pre=previous, **options)
    assert_gradients(forward, (previous,), grad, got, rng)


def assert_logits_match_float64(grad, x, params, backend):
    def run(backend, grad, *args):
        options = {"convention": mhc_np.Convention(norm_eps=0), "backend": backend}
        grad_x, grad_params = mhc_np.compute_logits_backward(grad, *args, **options)
        return mhc_np.compute_logits(*args, **options), grad_x, grad_params.weight

    got, want = run(backend, grad, x, params), run("numpy", *as_float64((grad, x, params)))
    assert_close(got, want, 2e-6, floor=np.finfo(np.float32).smallest_normal)


def test_a_faint_token_of_negative_values_is_not_taken_for_zeros(backend):
    inputs = Inputs(dtype=np.float32)
    x = -1e-30 * np.abs(inputs.x())
    assert_logits_match_float64(inputs.logits(24), x, inputs.params(), backend)


def test_a_faint_negative_scale_keeps_the_gradient(backend):
    inputs = Inputs(dtype=np.float32)
    weight, bias, scale = inputs.params()
    params = mhc_np.LayerParams(1e30 * weight, bias, -1e-30 * scale)
    assert_logits_match_float64(1e-20 * inputs.logits(24), inputs.x(), params, backend)


@pytest.mark.parametrize("huge", [0, 1, 2])
def test_one_huge_token_anywhere_keeps_its_share_of_the_weights_gradient(huge, backend):
    inputs = Inputs(dtype=np.float32)
    x = inputs.x()
    x[huge] *= 1e30
    assert_logits_match_float64(1e-20 * inputs.logits(24), x, inputs.params(), backend)
