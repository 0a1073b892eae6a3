import gc
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.ops import layer_pass
from support import oracle
from support.compare import assert_close, assert_gradients, assert_same_bits, map_tree
from support.table import Inputs, tanh_vjp

CONVENTIONS = dict(mhc_np.CONVENTIONS) | {
    "last_pre_without_lag": mhc_np.Convention(exit="last_pre"),
    "lag_with_a_head": replace(mhc_np.CONVENTIONS["megatron_dev"], pre_lag=True, norm_eps=0.3),
}


def model(rules, depth, **sizes):
    inputs = Inputs(**sizes)
    layers = [inputs.static_params() if k == 1 else inputs.params() for k in range(depth)]
    return inputs.y(), layers, inputs.head() if rules.exit == "head" else None


def stack_by_loops(h, layers, head, rules):
    x, previous = np.array([h] * 4), np.array([1.0, 0, 0, 0])
    for params in layers:
        exact = map_tree(oracle.exact, (x, *params))
        values = oracle.token(*exact, lambda _: 0, rules)
        u = (previous if rules.pre_lag else values["h_pre"]) @ x
        x, previous = values["x_next"] + np.outer(values["h_post"], np.tanh(u)), values["h_pre"]
    if rules.exit == "head":
        z = head.scale * (head.weight @ x.ravel()) / np.sqrt((x * x).mean() + rules.norm_eps)
        return (1 / (1 + np.exp(-z - head.bias)) + rules.pre_eps) @ x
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
@pytest.mark.parametrize("name", ["plain", "deepseek_v4", "deepseek_v41"])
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
        out, pullback = mhc_np.stack_vjp(
            h, layers, f_vjps, head=head, recompute=recompute, convention=name, backend=backend
        )
        pullback(out)
        grad_h, grad_layers, anythings, grad_head = pullback(h)
        assert calls == anythings == list(range(7))
        return out, grad_h, grad_layers, grad_head

    for recompute in (1, 2, 3, 7, 100, "auto"):
        assert_same_bits(gradients(recompute), gradients(None))


# For "auto", sqrt(4·depth / 6) is 6.3 and 2.8, and k is the nearest integer.
@pytest.mark.parametrize(
    ("recompute", "depth", "kept"), [(None, 60, 60), (4, 60, 15), ("auto", 60, 10), ("auto", 12, 4)]
)
def test_recompute_keeps_the_streams_of_every_kth_layer(recompute, depth, kept, monkeypatch):
    streams, post = [], layer_pass.LayerPass.post

    def recording_post(self, y):
        x_next = post(self, y)
        streams.append(weakref.ref(x_next))
        return x_next

    monkeypatch.setattr(layer_pass.LayerPass, "post", recording_post)
    h, layers, _ = model(mhc_np.Convention(), depth)
    _, _pullback = mhc_np.stack_vjp(h, layers, [tanh_vjp] * depth, recompute=recompute)
    gc.collect()
    assert sum(reference() is not None for reference in streams) == kept


def test_expand_makes_copies_that_collapse_adds_or_averages(backend, rng):
    h = rng.standard_normal((2, 3, 5))
    x = mhc_np.expand(h, 4)
    assert_same_bits(x, np.stack([h] * 4, axis=-2))
    assert_close(mhc_np.collapse(x, backend=backend), 4 * h, 1e-15)
    assert_close(mhc_np.collapse(x, convention="glm5", backend=backend), h, 1e-15)
    assert mhc_np.collapse_backward(h, x, backend=backend)[1] is None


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
