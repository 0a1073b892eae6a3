"""The residual constraints other than Sinkhorn's, and the rarer fields of a convention."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import CONVENTIONS, Convention, diagnostics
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
from support.table import LAYER_OPS, VARIANTS, Blend, Inputs, layer, layer_backward

DATA = Path(__file__).parents[1] / "data"
every_variant = pytest.mark.parametrize("rules", VARIANTS.values(), ids=VARIANTS)


def recorded(name):
    with np.load(DATA / f"{name}.npz") as stored:
        return dict(stored)


@every_variant
@pytest.mark.parametrize("n", [1, 3, 4])
def test_every_value_matches_plain_loops(rules, n, backend):
    inputs, options = Inputs((), n, 5, convention=rules), {"convention": rules, "backend": backend}
    x, params = inputs.x(), inputs.params()
    want = oracle.token(*map_tree(oracle.exact, (x, *params)), oracle.mp.tanh, rules)
    z = mhc_np.compute_logits(x, params, **options)
    u, h = mhc_np.layer_pre(x, params, **options)
    got = z, *h, u, mhc_np.layer(x, params, np.tanh, **options)
    assert_close(got, list(want.values()), 1e-13)
    assert_same_bits(mhc_np.constrain(z, **options), h)


@every_variant
def test_gradients_match_differences(rules, backend, rng):
    for op in LAYER_OPS:
        forward, backward = op.bind(convention=rules, backend=backend)
        args = op.arguments(Inputs(convention=rules))
        grad = random_like(forward(*args), rng)
        assert_gradients(forward, args, grad, backward(grad, *args), rng)


@every_variant
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_token_has_the_same_bits_alone_and_nan_stays_in_its_token(rules, dtype):
    inputs = Inputs((19,), 4, 33, dtype, convention=rules)
    x, grad, params = inputs.x(), inputs.x(), inputs.params()
    x[5, 1, 2] = np.nan
    options = {"convention": rules, "backend": "numba"}

    def run(tokens):
        grad_x, _ = layer_backward(grad[tokens], x[tokens], params, **options)
        return layer(x[tokens], params, **options), grad_x

    with np.errstate(invalid="ignore"):
        whole = run(slice(None))
    for t in (0, 4, 18):
        assert_same_bits(run(t), [array[t] for array in whole])
    for array in whole:
        assert np.isnan(array.astype(float)).all((1, 2)).tolist() == [t == 5 for t in range(19)]
    assert [array.size for array in run(slice(0))] == [0, 0]


@pytest.mark.parametrize("start", ["matrix_shift", "exp"])
@pytest.mark.parametrize(("guard", "eps"), [("add", 1e-12), ("max", 1e-6), ("none", 0)])
@pytest.mark.parametrize(("deviation", "offset"), [(15, 0), (60, 0), (3, 70), (3, -60), (3, 2000)])
def test_other_starts_are_exact_at_large_logits(start, guard, eps, deviation, offset, backend, rng):
    rules = Convention(start=start, guard=guard, eps=eps, iterations=4)
    z = (deviation * rng.standard_normal((4, 3, 3)) + offset).astype(np.float32)
    grad = rng.standard_normal(z.shape, np.float32)
    want = np.array([oracle.rounded(oracle.sinkhorn(oracle.exact(m), rules)) for m in z])
    want_grad = oracle.sinkhorn_gradient(grad[0], z[0], rules)
    for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 3e-6)):
        options = {"convention": rules, "backend": backend}
        assert_close(mhc_np.sinkhorn(z.astype(dtype), **options), want, tolerance)
        got = mhc_np.sinkhorn_backward(grad, z.astype(dtype), **options)[0]
        assert_close(got, want_grad, tolerance, floor=1)


@pytest.mark.parametrize("name", ["hy4", "magi2", "mhc_lite"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 5e-6)])
def test_the_recordings_match(name, dtype, tolerance, any_backend):
    data = recorded(name)
    params = mhc_np.LayerParams(data["weight"], data["bias"], data["scale"])
    seen = []

    def sublayer(u):
        seen.append(u)
        return data["y"], lambda grad_y: (data["grad_u"], grad_y)

    x_next, pullback = mhc_np.layer_vjp(
        data["x"].astype(dtype), params, sublayer, convention=name, backend=any_backend
    )
    names = ["u", "x_next", "grad_x", "grad_weight", "grad_bias", "grad_scale", "grad_y"]
    got = seen, x_next, pullback(data["grad_x_next"])
    assert_close(got, [data[name] for name in names], tolerance)


def test_magi2s_sinkhorn_matches_where_its_shift_matters(any_backend):
    data, options = recorded("magi2"), {"convention": "magi2", "backend": any_backend}
    z, want = data["wide_logits"], (data["wide_h_res"], data["wide_grad_logits"])
    for dtype, tolerance in ((np.float64, 1e-13), (np.float32, 5e-6)):
        got = (
            mhc_np.sinkhorn(z.astype(dtype), **options),
            mhc_np.sinkhorn_backward(data["wide_grad_h_res"], z.astype(dtype), **options),
        )
        assert_close(got, want, tolerance)
    row_shift = mhc_np.sinkhorn(z, convention=replace(CONVENTIONS["magi2"], start="shift"))
    assert np.abs(row_shift - want[0]).max() > 1e-3


def test_the_lag_of_deepseek_v41_matches_a_recorded_model(backend):
    data = as_float64([*recorded("deepseek_v41_stack").values()])
    h, matrices, want, *stacked = data
    layers = [mhc_np.LayerParams(*params) for params in zip(*stacked, strict=True)]

    def rms(u):
        return u / np.sqrt((u * u).mean(-1, keepdims=True) + 1e-20)

    def run(rules):
        fs = [lambda u, matrix=matrix: np.tanh(rms(u) @ matrix) for matrix in matrices]
        return rms(mhc_np.stack(h, layers, fs, convention=rules, backend=backend))

    assert_close(run(CONVENTIONS["deepseek_v41"]), want, 1e-6)  # the peer ran in float32
    assert np.abs(run(replace(CONVENTIONS["deepseek_v41"], pre_lag=False)) - want).max() > 0.01


def test_a_clamp_takes_masks_and_passes_the_gradient_at_its_limit(backend):
    options = {"convention": Convention(gate_clamp=2, res_clamp=1), "backend": backend}
    z = np.array([2, -2.5, -np.inf, 0, 0, 1, np.inf, -np.inf])
    clamped = np.array([2, -2, -2, 0, 0, 1, 1, -1.0])
    assert_close(mhc_np.constrain(z, **options), mhc_np.constrain(clamped), 1e-15)
    grad = np.ones(2), np.ones(2), np.eye(2)
    passes = mhc_np.constrain_backward(grad, z, **options) != 0
    assert passes.tolist() == [True, False, False, True, True, True, False, False]


@every_variant
def test_initial_parameters_suit_the_constraint(rules, rng):
    params = mhc_np.init_params(4, 64, rng=0, convention=rules)
    _, h = mhc_np.layer_pre(rng.standard_normal((4, 64)), params, convention=rules)
    if not isinstance(rules.residual, Blend) and not rules.res_clamp:
        assert_close(h.res, np.eye(4), 0.2)
    assert_close(h.res.sum(-1), np.ones(4), 0.02)


class StartedBlend(Blend):
    def initial_logits(self, h_res):
        kept = h_res[0, 0] - h_res[0, 1]
        return np.full(len(h_res), np.log(kept / (1 - kept)))


def test_a_users_constraint_may_give_its_initial_logits():
    started, plain = (
        mhc_np.init_params(4, 8, rng=0, convention=Convention(residual=kind()))
        for kind in (StartedBlend, Blend)
    )
    h = mhc_np.constrain(started.bias, convention=VARIANTS["blend"])
    assert_close(h.res, 0.9 * np.eye(4) + 0.025, 1e-7)
    assert not plain.bias[8:].any()


@pytest.mark.parametrize(
    ("logits", "words"), [(np.eye(2), r"shape \(2,\), got \(2, 2\)"), ([0, np.nan], "no NaN")]
)
def test_bad_initial_logits_from_a_users_constraint_are_named(logits, words):
    wrong = type("Wrong", (Blend,), {"initial_logits": lambda *args: logits})
    with pytest.raises(ValueError, match=rf"Wrong\.initial_logits: expected .*{words}"):
        mhc_np.init_params(2, 8, convention=Convention(residual=wrong()))


def test_a_stack_says_which_n_it_inferred_and_from_what():
    layers = [mhc_np.init_params(4, 5, rng=0)]  # Sinkhorn's 24 logits, which Blend has for n = 8
    with pytest.raises(ValueError, match=r"n = 8 streams .*layers\[0\].bias .*'Blend', got"):
        mhc_np.stack(np.ones(5), layers, [np.tanh], convention=VARIANTS["blend"])


def test_unconstrained_parameters_begin_at_the_same_matrix():
    rules = Convention(residual="unconstrained")
    res = mhc_np.init_params(4, 8, rng=0, convention=rules).bias[8:].reshape(4, 4)
    assert_close(res, 0.9 * np.eye(4) + 0.025, 1e-7)


@every_variant
def test_diagnostics_take_every_constraint(rules):
    inputs = Inputs(convention=rules)
    x, layers = mhc_np.expand(h := inputs.y(), 4), [inputs.params(), inputs.params()]
    traces = diagnostics.trace(h, layers, [np.tanh] * 2, convention=rules)
    assert_same_bits(traces[0].mappings, mhc_np.layer_pre(x, layers[0], convention=rules)[1])
    assert traces[0].res_logits[0].size == inputs.m - 8
    assert np.isfinite(diagnostics.gains([t.mappings.res for t in traces], convention=rules)).all()


def test_a_gate_at_its_post_eps_is_saturated():
    rules = Convention(post_eps=0.5)
    mappings = mhc_np.constrain([0, -20, 0], convention=rules)
    assert diagnostics.saturated_gates(mappings, convention=rules)[1].all()


def test_static_parameters_take_any_number_of_res_logits():
    params = mhc_np.LayerParams.static([0, 0], [0, 0], [0, -np.inf])
    _, h = mhc_np.layer_pre(np.ones((2, 3)), params, convention="mhc_lite")
    assert h.res.tolist() == [[1, 0], [0, 1]]
    params = mhc_np.LayerParams.static([0, 0], [0, 0], [])
    assert mhc_np.layer_pre(np.ones((2, 3)), params, convention="hy4")[1].res.trace() == 2


@pytest.mark.parametrize("n", [9, 13, 10**6])
def test_too_many_permutations_are_refused_at_once(n):
    with pytest.raises(ValueError, match=f"n! logits.*at most 8 streams, got {n}"):
        mhc_np.init_params(n, 4096, convention="mhc_lite")


def test_parameters_for_another_residual_are_refused():
    inputs = Inputs()
    with pytest.raises(ValueError, match=r"expected shape \(8,\), 4 pre \+ 4 post logits"):
        mhc_np.layer_pre(inputs.x(), inputs.params(), convention="hy4")
    with pytest.raises(ValueError, match=r"logits: expected.*'permutations'.*got \(24,\)"):
        mhc_np.constrain(np.zeros(24), convention="mhc_lite")


@pytest.mark.parametrize(
    ("residual", "error", "words"),
    [
        ("sinkhorm", ValueError, "expected one of 'sinkhorn'"),
        (None, TypeError, "lacks logit_count, forward, backward"),
        (Blend, TypeError, "an instance, got the class Blend"),
    ],
)
def test_an_unknown_residual_is_an_error(residual, error, words):
    with pytest.raises(error, match=f"residual: .*{words}"):
        Convention(residual=residual)


def test_a_users_constraint_may_be_unhashable_limited_and_careless(backend):
    @dataclass
    class Careless(Blend):
        table: np.ndarray

        def logit_count(self, n):
            assert n == 4
            return n

        def forward(self, z, n):
            result = super().forward(z, n)
            z[...] = 0
            return result.tolist()

    inputs = Inputs(dtype=np.float32, convention=VARIANTS["blend"])
    z, grad = inputs.logits(12), (None, None, inputs.coefficients(4, 4))

    def run(residual):
        options = {"convention": Convention(residual=residual), "backend": backend}
        return mhc_np.constrain(z, **options), mhc_np.constrain_backward(grad, z, **options)

    for _ in range(2):
        assert_same_bits(run(Careless(np.ones(3))), run(Blend()))
    assert {array.dtype.name for array in leaves(run(Blend()))} == {"float32"}


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_wrong_shape_from_a_users_constraint_is_named(method):
    wrong = type("Wrong", (Blend,), {method: lambda *args: np.ones(3)})
    inputs = Inputs(convention=Convention(residual=wrong()))
    with pytest.raises(ValueError, match=rf"Wrong\.{method}: expected a result of shape \(3, 4"):
        layer_backward(inputs.x(), inputs.x(), inputs.params(), convention=inputs.convention)


def test_pickles_of_the_first_release_load_whole():
    stored = pickle.loads((DATA / "objects-v1.pickle").read_bytes())
    for name, convention in stored["conventions"].items():
        as_then = replace(CONVENTIONS[name], head_norm_eps=None, head_pre_eps=None)
        assert (vars(convention), hash(convention)) == (vars(as_then), hash(as_then))
    assert_same_bits(stored["checkpoint"].layers, mhc_np.init_params(2, 3, rng=0))
    assert "FAILED 1 of 1" in str(stored["report"])
    assert stored["report"].to_dict()["worst"]["output"] == "h_res"
