import gc
import tracemalloc
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu.runtime.buffers import free_spare_memory
from mhc_np.ops import layer_pass
from mhc_np.ops.backends import MANY_VALUES
from support import oracle
from support.compare import assert_close, assert_gradients, assert_same_bits, map_tree
from support.table import VARIANTS, Inputs, tanh_vjp

CONVENTIONS = (
    dict(mhc_np.CONVENTIONS)
    | VARIANTS
    | {
        "last_pre_without_lag": mhc_np.Convention(exit="last_pre"),
        "lag_with_a_head": replace(mhc_np.CONVENTIONS["megatron_dev"], pre_lag=True, norm_eps=0.3),
    }
)


def model(rules, depth, **sizes):
    inputs = Inputs(convention=rules, **sizes)
    layers = [inputs.static_params() if k == 1 else inputs.params() for k in range(depth)]
    return inputs.y(), layers, inputs.head() if rules.exit == "head" else None


@oracle.remembered
def stack_by_loops(h, layers, head, rules):
    x, previous = np.array([h] * 4), np.array([1.0, 0, 0, 0])
    for params in layers:
        exact = map_tree(oracle.exact, (x, *params))
        values = oracle.token(*exact, lambda _: 0, rules)
        u = (previous if rules.pre_lag else values["h_pre"]) @ x
        x, previous = values["x_next"] + np.outer(values["h_post"], np.tanh(u)), values["h_pre"]
    if rules.exit == "head":
        eps = rules.norm_eps if rules.head_norm_eps is None else rules.head_norm_eps
        pre_eps = rules.pre_eps if rules.head_pre_eps is None else rules.head_pre_eps
        inside, outside = (eps, 0) if rules.head_eps_inside else (0, eps)
        r, limit = np.sqrt((x * x).mean() + inside) + outside, rules.gate_clamp or np.inf
        z = np.clip(head.scale * (head.weight @ x.ravel()) / r + head.bias, -limit, limit)
        return (1 / (1 + np.exp(-z)) + pre_eps) @ x
    return {"sum": x.sum(0), "mean": x.mean(0), "last_pre": previous @ x}[rules.exit]


@pytest.mark.parametrize("name", CONVENTIONS)
def test_values_and_gradients(name, backend, rng):
    rules = CONVENTIONS[name]
    h, layers, head = model(rules, 3)
    options = {"convention": rules, "backend": backend}

    def forward(h, layers, head):
        return mhc_np.stack(h, layers, [np.tanh] * 3, head=head, **options)

    out, pullback = mhc_np.stack_vjp(h, layers, [tanh_vjp] * 3, head=head, **options)
    assert_same_bits(out, forward(h, layers, head))
    assert_close(out, np.array([stack_by_loops(row, layers, head, rules) for row in h]), 1e-13)
    grad = rng.standard_normal(out.shape)
    grad_h, grad_layers, _, grad_head = pullback(grad)
    assert_gradients(forward, (h, layers, head), grad, (grad_h, grad_layers, grad_head), rng)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "name",
    ["plain", "deepseek_v4", "deepseek_v41"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS],
)
def test_recompute_gives_the_same_bits_and_calls_each_sublayer_once(name, dtype, backend):
    h, layers, head = model(CONVENTIONS[name], 7, leading=(2, 9), width=33, dtype=dtype)

    def gradients(recompute):
        calls = []

        def sublayer(index):
            def f_vjp(u):
                calls.append(index)
                y, f_pullback = tanh_vjp(u)
                return y, lambda grad_y: (f_pullback(grad_y)[0], index)

            return f_vjp

        f_vjps = [sublayer(index) for index in range(7)]
        options = {"recompute": recompute, "convention": CONVENTIONS[name], "backend": backend}
        out, pullback = mhc_np.stack_vjp(h, layers, f_vjps, head=head, **options)
        pullback(out)
        grad_h, grad_layers, anythings, grad_head = pullback(h)
        assert calls == anythings == list(range(7))
        return out, grad_h, grad_layers, grad_head

    want = gradients(None)
    for recompute in (1, 2, 3, 7, 100, "auto"):
        assert_same_bits(gradients(recompute), want)


# For "auto", sqrt(4·depth / 6) is 6.3 and 2.8, and k is the nearest integer.
@pytest.mark.parametrize(
    ("recompute", "depth", "kept"), [(None, 60, 60), (4, 60, 15), ("auto", 60, 10), ("auto", 12, 4)]
)
def test_recompute_keeps_the_streams_of_every_kth_layer(recompute, depth, kept, monkeypatch):
    streams, post = [], layer_pass.LayerPass.post

    def recording_post(self, y):
        streams.append(weakref.ref(self.x))
        return post(self, y)

    monkeypatch.setattr(layer_pass.LayerPass, "post", recording_post)
    h, layers, _ = model(mhc_np.Convention(), depth)
    options = {"recompute": recompute, "backend": "numpy"}
    _, _pullback = mhc_np.stack_vjp(h, layers, [tanh_vjp] * depth, **options)
    gc.collect()
    assert sum(reference() is not None for reference in streams) == kept


@pytest.mark.parametrize("recompute", [None, 2, 9])
@pytest.mark.parametrize("n", [4, pytest.param(9, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["plain", "deepseek_v4", "deepseek_v41"])
def test_a_stack_changes_no_array_that_another_holds(name, n, recompute, backend, monkeypatch):
    monkeypatch.setattr("mhc_np.kernels.cpu.runtime.buffers.LEAST_LENT", 0)
    rules, held = CONVENTIONS[name], []
    h, layers, head = model(rules, 5, n=n, leading=(14,), width=1200)  # whose u is recycled

    def hold(array):
        held.append((array, array.copy()))
        return array

    def f_vjp(u):  # the identity, so that y is u and grad_u is grad_y
        return hold(u), lambda grad_y: (hold(grad_y), None)

    options = {"convention": rules, "backend": backend}
    x, fs = hold(mhc_np.expand(hold(h), n)), [hold] * 5
    map_tree(hold, (layers, mhc_np.stack(h, layers, fs, head=head, **options)))
    map_tree(hold, mhc_np.stack_streams(x, layers, fs, **options))
    options["recompute"] = recompute
    for out, pullback in (
        mhc_np.stack_vjp(h, layers, [f_vjp] * 5, head=head, **options),
        mhc_np.stack_streams_vjp(x, layers, [f_vjp] * 5, **options),
    ):
        first = map_tree(hold, pullback(map_tree(hold, out))[:2])
        assert_same_bits(pullback(out)[:2], first)
    assert_same_bits(*map(list, zip(*held, strict=True)))


def test_h_may_be_changed_once_a_stack_has_started(backend):
    h, layers, _ = model(mhc_np.Convention(), 2)
    out, pullback = mhc_np.stack_vjp(h, layers, [tanh_vjp] * 2, backend=backend)
    want = out, pullback(out)[:2]

    def spoiling_vjp(u):
        h[:] = np.nan
        return tanh_vjp(u)

    out, pullback = mhc_np.stack_vjp(h, layers, [spoiling_vjp] * 2, backend=backend)
    assert_same_bits((out, pullback(out)[:2]), want)


def test_a_stack_on_the_kernels_holds_one_set_of_streams(restore_threads):
    """And none at all for one layer, whose input is copies and whose output is collapsed."""
    mhc_np.set_num_threads(1)
    h, layers, _ = model(mhc_np.Convention(), 4, leading=(512,), width=1024, dtype=np.float32)

    def peak(depth):
        free_spare_memory()
        tracemalloc.start()
        mhc_np.stack(h, layers[-depth:], [np.negative] * depth, backend="numba")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size / h.nbytes

    peak(4)  # which compiles
    assert peak(1) < 4.5  # h's copy, u or the result, y, and some tokens' streams
    assert peak(4) < 4 + 4.5


def test_expand_makes_copies_that_collapse_adds_or_averages(backend, rng):
    h = rng.standard_normal((2, 3, 5))
    x = mhc_np.expand(h, 4)
    assert_same_bits(x, np.stack([h] * 4, axis=-2))
    assert_close(mhc_np.collapse(x, backend=backend), 4 * h, 1e-15)
    assert_close(mhc_np.collapse(x, convention="glm5", backend=backend), h, 1e-15)
    assert mhc_np.collapse_backward(h, x, backend=backend)[1] is None


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("n", [1, 4, 7])
def test_expand_backward_has_the_same_bits_in_a_batch_that_runs_on_the_kernels(dtype, n, rng):
    grad = rng.standard_normal((MANY_VALUES // 101 + 1, n, 101)).astype(dtype)
    grad[0, 0, :3] = np.inf, np.nan, -0.0
    got = mhc_np.expand_backward(grad, grad[:, 0], n)
    assert_same_bits(got[:3], mhc_np.expand_backward(grad[:3], grad[:3, 0], n))
    assert_close(got[1:], grad[1:].astype(float).sum(1), 2 * float(ml_dtypes.finfo(dtype).eps))


def test_an_infinite_logit_in_the_head_gives_nan(backend):
    inputs = Inputs()
    head = inputs.head()
    head.bias[1] = np.inf
    out = mhc_np.collapse(inputs.x(), head, convention="deepseek_v4", backend=backend)
    assert np.isnan(out).all()
    _, grad_head = mhc_np.collapse_backward(
        inputs.y(), inputs.x(), head, convention="deepseek_v4", backend=backend
    )
    assert np.isnan(grad_head.bias[1])


@pytest.mark.parametrize("recompute", [None, 2])
@pytest.mark.parametrize("name", ["glm5", "deepseek_v41", "mhc_lite"])
def test_a_model_cut_into_stages_gives_the_bits_of_the_whole(name, recompute, backend):
    rules, inputs = CONVENTIONS[name], Inputs((2, 3), convention=CONVENTIONS[name])
    x, layers, grad = inputs.x(), [inputs.params() for _ in range(5)], inputs.x()
    original, options = x.copy(), {"convention": rules, "backend": backend, "recompute": recompute}

    def stage(x, layers, previous_pre=None):
        lag = previous_pre if rules.pre_lag else None
        f_vjps = [tanh_vjp] * len(layers)
        return mhc_np.stack_streams_vjp(x, layers, f_vjps, previous_pre=lag, **options)

    whole, pull_whole = stage(x, layers)
    (middle, middle_pre), pull_first = stage(x, layers[:2])
    end, pull_second = stage(middle, layers[2:], middle_pre)
    assert_same_bits((end, x), (whole, original))

    grad_middle, later, _, grad_middle_pre = pull_second((grad, None))
    grad_x, earlier, _, nothing = pull_first((grad_middle, grad_middle_pre))
    assert_same_bits((grad_x, earlier + later), pull_whole((grad, None))[:2])
    assert (nothing, grad_middle_pre is not None) == (None, rules.pre_lag)


def test_stack_is_stack_streams_between_its_two_ends(backend):
    h, layers, _ = model(CONVENTIONS["deepseek_v41"], 3)
    options = {"convention": "deepseek_v41", "backend": backend}
    x, last_pre = mhc_np.stack_streams(mhc_np.expand(h, 4), layers, [np.tanh] * 3, **options)
    out = mhc_np.aggregate(x, last_pre, backend=backend)
    assert_same_bits(out, mhc_np.stack(h, layers, [np.tanh] * 3, **options))


def test_last_pre_has_a_gradient_without_a_lag_too(backend, rng):
    inputs = Inputs()
    x, layers = inputs.x(), [inputs.params(), inputs.static_params()]
    grad = inputs.x(), inputs.coefficients(4)

    def forward(x, layers):
        return mhc_np.stack_streams(x, layers, [np.tanh] * 2, backend=backend)

    _, pullback = mhc_np.stack_streams_vjp(x, layers, [tanh_vjp] * 2, backend=backend)
    assert_gradients(forward, (x, layers), grad, pullback(grad)[:2], rng)
    with pytest.raises(ValueError, match=r"previous_pre: expected None.*no pre_lag"):
        mhc_np.stack_streams(x, layers, [np.tanh] * 2, previous_pre=grad[1])


def test_the_results_of_stack_streams_vjp_may_be_changed_before_its_pullback(backend):
    inputs = Inputs()
    grad = inputs.x(), inputs.coefficients(4)
    results, pullback = mhc_np.stack_streams_vjp(
        inputs.x(), [inputs.params()], [tanh_vjp], backend=backend
    )
    before = pullback(grad)[:2]
    for result in results:
        result += 1
    assert_same_bits(pullback(grad)[:2], before)
