"""The relatives against their sources' recorded outputs: see tests/data/README.md.

Their rows in support/table.py bring the tests of gradients, types, layouts and range.
"""

import pickle
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import origins, relatives, verify
from mhc_np.relatives import GatedParams, TanhParams
from support.compare import as_float64, assert_close, random_like
from support.own_port import own_port
from support.table import Inputs, gated, tanh_params

with np.load(Path(__file__).parents[1] / "data/relatives.npz") as stored:
    DATA = {name: array.astype(np.float64) for name, array in stored.items()}
X, GRAD_U = DATA["x"], DATA["grad_u"]
HISTORY = X.swapaxes(0, 1)
on_both_backends = pytest.mark.usefixtures("default_backend")
FLOAT32_SOURCE, FLOAT64_SOURCE = 2e-6, 1e-13  # the tolerances that their own rounding sets


def recorded(source, *names):
    return [DATA[f"{source}.{name}"] for name in names]


def assert_matches(source, tolerance, **results):
    for name, got in results.items():
        [want] = recorded(source, name)
        assert_close(got, want, tolerance)
        if len(got) == len(X):  # the tokens' sizes differ, so hold each to its own
            assert_close(list(got), list(want), 5 * tolerance)


def named_gradients(grads):
    return {f"grad_{name}": grad for name, grad in grads._asdict().items() if grad is not None}


@on_both_backends
def test_gated_pre_is_qwen4s():
    params = GatedParams(*recorded("qwen4", *GatedParams._fields))
    u, h_post = relatives.gated_pre(X, params)
    grad_x, grads = relatives.gated_pre_backward((GRAD_U, DATA["grad_h_post"]), X, params)
    assert_matches(
        "qwen4", FLOAT32_SOURCE, u=u, h_post=h_post, grad_x=grad_x, **named_gradients(grads)
    )


@on_both_backends
def test_gated_pre_without_inject_is_qwen4s_exit():
    params = GatedParams(*recorded("qwen4", "norm_weight", "down", "up"), None)
    u, h_post = relatives.gated_pre(X, params)
    grad_x, grads = relatives.gated_pre_backward((GRAD_U, None), X, params)
    assert (h_post, grads.inject) == (None, None)
    assert_matches("qwen4_exit", FLOAT32_SOURCE, u=u, grad_x=grad_x, **named_gradients(grads))


@on_both_backends
def test_attend_history_is_kimi_k3s():
    args = HISTORY, *recorded("kimi_k3", "query", "norm_weight"), 1e-5
    grad_history, grad_query, grad_weight = relatives.attend_history_backward(GRAD_U, *args)
    assert_matches(
        "kimi_k3",
        FLOAT64_SOURCE,
        u=relatives.attend_history(*args),
        grad_x=grad_history.swapaxes(0, 1),
        grad_query=grad_query,
        grad_norm_weight=grad_weight,
    )


@on_both_backends
def test_attend_history_with_its_options_is_inkling2s():
    args = list(HISTORY), DATA["inkling2.query"]
    options = {"score_scale": X.shape[-1] ** -0.5, "mix_normed": True}
    u = relatives.attend_history(*args, **options)
    states, grad_query, grad_weight = relatives.attend_history_backward(GRAD_U, *args, **options)
    assert (type(states), grad_weight) == (list, None)
    grad_x = np.stack(states, axis=1)
    assert_matches("inkling2", FLOAT32_SOURCE, u=u, grad_x=grad_x, grad_query=grad_query)


@on_both_backends
def test_tanh_pre_and_layer_post_are_the_original_hyper_connections():
    params = TanhParams(*recorded("hyper_connections", *TanhParams._fields))
    u, h = relatives.tanh_pre(X, params, eps=0)
    post = X, DATA["y"], h.post, h.res
    through_post, _, grad_post, grad_res = mhc_np.layer_post_backward(DATA["grad_x_next"], *post)
    grad = GRAD_U, (None, grad_post, grad_res)
    grad_x, grads = relatives.tanh_pre_backward(grad, X, params, eps=0)
    pre, post_alone, res = grads.scale  # the source has one scale for both h_pre and h_res
    assert_matches(
        "hyper_connections",
        FLOAT64_SOURCE,
        u=u,
        x_next=mhc_np.layer_post(*post),
        grad_x=grad_x + through_post,
        **named_gradients(grads._replace(scale=np.array([pre + res, post_alone]))),
    )


@on_both_backends
def test_tanh_pre_has_a_scale_for_each_part_and_its_eps_inside_the_root():
    params = TanhParams(np.ones((3, 2)), np.zeros((3, 1)), np.array([1, 2, 3]))
    _, h = relatives.tanh_pre([[3, 3]], params, eps=16)  # N(x) = 3 / 5
    assert [array.item() for array in h] == pytest.approx(np.tanh(1.2) * np.array([1, 2, 3]))


@on_both_backends
def test_a_state_with_nearly_all_the_attention_keeps_its_gradient():
    history, query = np.array([[1.0], [-1.0]]), [30.0]  # u = tanh(query)
    _, grad_query, _ = relatives.attend_history_backward([1], history, query, eps=0)
    assert grad_query == pytest.approx(np.cosh(query) ** -2.0, rel=1e-12, abs=0)


@on_both_backends
def test_none_stands_for_a_gradient_of_zero():
    inputs = Inputs()
    x = inputs.x()
    for name, params in ("gated_pre", gated(inputs)), ("tanh_pre", tanh_params(inputs)):
        grad_x, grads = getattr(relatives, f"{name}_backward")(None, x, params)
        assert_close((grad_x, *grads), [np.zeros_like(array) for array in (x, *params)], 0)


@pytest.mark.parametrize("z", [1e-200, 1e-5, 0.0199, 0.0201, 0.5, 30, 300])
def test_tanh_and_its_slope_keep_their_digits_at_any_size(z, backend):
    params = TanhParams(np.full((3, 1), -z), np.zeros((3, 1)), np.ones(3))
    _, h = relatives.tanh_pre([[1]], params, 0, backend=backend)
    _, grads = relatives.tanh_pre_backward(
        (None, (None, [1], None)), [[1]], params, 0, backend=backend
    )
    got = h.post.item(), grads.weight[1, 0]
    assert got == pytest.approx((np.tanh(-z), np.cosh(z) ** -2), rel=1e-14, abs=0)


@pytest.mark.parametrize("count", [1, 4, 5, 13])
@pytest.mark.parametrize("mix_normed", [False, True])
def test_the_kernels_attend_to_any_number_of_states_of_mixed_types(count, mix_normed, rng):
    inputs = Inputs((5,), width=37, dtype=np.float32, rng=rng)
    history = [inputs.y().astype(ml_dtypes.bfloat16), *inputs.history(count - 1)]
    args, grad = (history, inputs.shared(37), inputs.shared(37)), inputs.y()
    got, want = (
        (
            relatives.attend_history(*args, mix_normed=mix_normed, backend=name),
            relatives.attend_history_backward(grad, *args, mix_normed=mix_normed, backend=name),
        )
        for name in ("numba", "numpy")
    )
    assert_close(got, want, 1e-6)


@pytest.mark.parametrize("n", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 5, 6, 7))])
def test_the_tanh_kernels_take_any_number_of_streams(n, rng):
    inputs = Inputs((5,), n=n, width=37, dtype=np.float32, rng=rng)
    args = inputs.x(), tanh_params(inputs)
    grad = random_like(relatives.tanh_pre(*args, backend="numpy"), rng)
    got, want = (
        (
            relatives.tanh_pre(*args, backend=name),
            relatives.tanh_pre_backward(grad, *args, backend=name),
        )
        for name in ("numba", "numpy")
    )
    assert_close(got, want, 1e-6)


def test_a_gated_gradient_that_underflows_on_the_way_is_not_lost(backend):
    inputs = Inputs(dtype=np.float32)
    x, grad, (norm_weight, down, up, _) = 1e-30 * inputs.x(), 1e-20 * inputs.y(), gated(inputs)
    params = GatedParams(norm_weight, 1e15 * down, 1e15 * up, None)
    got = relatives.gated_pre_backward((grad, None), x, params, 1, backend=backend)
    want = relatives.gated_pre_backward(*as_float64(((grad, None), x, params)), 1, backend="numpy")
    assert_close(got[0], want[0], 1e-6)


@pytest.mark.parametrize(("eps", "size"), [(1e-80, 0), (1e-60, 0), (1e60, 1e30), (1e88, 1e30)])
def test_the_gated_norm_takes_any_eps(eps, size, backend):
    inputs = Inputs(dtype=np.float32)
    args = size * inputs.x(), gated(inputs)
    want = relatives.gated_pre(*as_float64(args), eps, backend="numpy")
    assert_close(relatives.gated_pre(*args, eps, backend=backend), want, 1e-6)


@pytest.mark.parametrize("large", ["down", "up", "inject"])
def test_a_gate_that_is_open_between_large_terms_is_right(large, backend):
    """The first token's terms cancel, which in float32 would leave mostly their rounding."""
    inputs = Inputs((9,), dtype=np.float32)
    x, params, grad = inputs.x(), gated(inputs), (inputs.y(), np.ones((9, 4), np.float32))
    normed = x[0] / np.sqrt(np.mean(x[0].astype(float) ** 2, -1, keepdims=True) + 1e-6)
    v = normed.ravel() * (1 + params.norm_weight.astype(float))
    z_low = params.down @ v / 4
    read = z_low / (1 + np.exp(-z_low)) if large == "up" else v
    weight = 1e5 * getattr(params, large).astype(float)
    weight -= np.outer(weight @ read, read) / (read @ read)
    args = x, params._replace(**{large: weight.astype(np.float32)})
    assert_close(
        relatives.gated_pre(*args, backend=backend),
        relatives.gated_pre(*as_float64(args), backend="numpy"),
        1e-6,
    )
    assert_close(
        relatives.gated_pre_backward(grad, *args, backend=backend),
        relatives.gated_pre_backward(*as_float64((grad, *args)), backend="numpy"),
        1e-6,
    )


def test_the_gated_norms_gradient_stays_accurate_over_many_equal_tokens(backend, rng):
    x, norm_weight, down, up = (rng.random(s, np.float32) for s in [(2, 4), 8, (2, 8), (8, 2)])
    grad, params, tokens = x[0], GatedParams(norm_weight, down, up, None), 2**15 + 5
    _, of_one = relatives.gated_pre_backward(*as_float64(((grad, None), x, params)))
    grad, x = np.tile(grad, (tokens, 1)), np.tile(x, (tokens, 1, 1))
    _, got = relatives.gated_pre_backward((grad, None), x, params, backend=backend)
    assert_close(got.norm_weight, tokens * of_one.norm_weight, 1e-6)


@pytest.mark.parametrize("zero", ["x", "grad_u", *GatedParams._fields])
def test_an_argument_of_zeros_keeps_the_gated_gradient_on_the_kernels(zero, monkeypatch):
    inputs = Inputs(dtype=np.float32)
    given = {"x": inputs.x(), "grad_u": inputs.y(), **gated(inputs)._asdict()}
    x, grad_u, *params = (array * (name != zero) for name, array in given.items())
    args = (grad_u, x[..., 0] + 1), x, GatedParams(*params)
    want = relatives.gated_pre_backward(*args, backend="numpy")
    monkeypatch.setattr(relatives.gated, "_backward", None)
    assert_close(relatives.gated_pre_backward(*args, backend="numba"), want, 1e-5)


@pytest.mark.parametrize("suffix", ["", "_backward"])
@pytest.mark.parametrize("op", ["gated_pre", "attend_history", "tanh_pre"])
@pytest.mark.parametrize("backend", ["numba"])
@pytest.mark.usefixtures("default_backend")
def test_the_verifier_passes_the_kernels(op, suffix):
    port = own_port(op + suffix, None, "numba")
    verify.check(op + suffix, port, level="quick", strict=True).raise_if_failed()


def test_a_checkpoints_parameters_do_not_run_with_the_default_eps():
    inputs = Inputs()
    x, params = inputs.x(), gated(inputs)
    origins.remember(params, origins.Origin(mhc_np.Convention(norm_eps=1e-3)))
    for given in (params, pickle.loads(pickle.dumps(params)), params._replace(inject=None)):
        for call in (relatives.gated_pre, partial(relatives.gated_pre_backward, None)):
            with pytest.raises(ValueError, match=r"eps=checkpoint\.convention\.norm_eps"):
                call(x, given)
            assert call(x, given, 1e-6)[0].shape[-1] == inputs.width


x, GATED, TANH = Inputs().x(), gated(Inputs()), tanh_params(Inputs())
EXIT = GATED._replace(inject=None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: relatives.gated_pre(x.reshape(3, 20), GATED), "n = 3 streams of x"),
        (lambda: relatives.gated_pre(x, GATED[:3]), r"params: expected a tuple \(norm_weight,"),
        (lambda: relatives.gated_pre(x, GATED._replace(up=GATED.down)), r"params.up: .*\(20, 3\)"),
        (lambda: relatives.gated_pre(x, GATED._replace(down=1)), r"params.down: .*\(r, 20\)"),
        (lambda: relatives.gated_pre(x, GATED, -1), "eps: expected"),
        (lambda: relatives.gated_pre_backward((None, x[..., 0]), x, EXIT), "inject is None"),
        (lambda: relatives.tanh_pre(x, Inputs().params()), r"params.weight: .*\(n \+ 2, C\)"),
        (lambda: relatives.tanh_pre_backward(x[:, 0], x, TANH), "grad: expected a tuple"),
        (lambda: relatives.attend_history([], [1]), "at least one state"),
        (lambda: relatives.attend_history([1, 2], [1]), r"states of shape \(..., C\)"),
        (lambda: relatives.attend_history(x, np.ones((3, 5))), r"query: expected shape \(5,\)"),
        (lambda: relatives.attend_history(x, x[0, 0], 1e-6), "norm_weight: expected shape"),
        (lambda: relatives.attend_history(x, x[0, 0], mix_normed="no"), "True or False"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
