"""True names, true steps and true advice, for ports written without the package."""

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify import search
from mhc_np.verify.evidence import size_rule
from support import honest_port
from support.ports import NumpyPort
from support.traced_model import CHECKPOINT, Engine, fresh_checkpoint, outcome, planted

V4 = CONVENTIONS["deepseek_v4"]
QUICK = {"convention": V4, "level": "quick"}


def test_a_post_step_that_forgets_y_is_wiring():
    (fault,) = verify.check("layer_post", lambda x, y, p, r: r.mT @ x, **QUICK).faults
    assert (fault.name, fault.steps) == ("wiring", ("mix",))
    assert "y is not added" in fault.message


def sinkhorn(z, eps=1e-6, half_steps=39, sigmoid=False):
    p = np.exp(z - z.max(-1, keepdims=True))
    p = (1 / (1 + np.exp(-z)) if sigmoid else p / p.sum(-1, keepdims=True)) + np.float32(eps)
    for step in range(half_steps):
        p = p / (p.sum(-1 if step % 2 else -2, keepdims=True) + np.float32(eps))
    return p


@pytest.mark.parametrize(
    ("slip", "name", "words"),
    [
        ({"eps": 0.02}, "sinkhorn_eps", "0.02"),
        ({"half_steps": 40}, "iterations", "41"),
        ({"sigmoid": True}, "softmax", "sigmoid"),
    ],
)
def test_slips_in_sinkhorn_are_named(slip, name, words):
    (fault,) = verify.check("sinkhorn", lambda z: sinkhorn(z, **slip), **QUICK).faults
    assert (fault.name, words in fault.message) == (name, True), fault


def test_a_bisection_in_bfloat16_is_not_blamed_on_its_threshold():
    def bisect(z):
        z = z - z.max(-1, keepdims=True)
        low, high = np.full_like(z[:, :1], -1), np.zeros_like(z[:, :1])
        for _ in range(30):
            middle = ((low + high) / 2).astype(z.dtype)
            is_low = np.maximum(z - middle, 0).astype(np.float32).sum(-1, keepdims=True) > 1
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        return np.maximum(z - low, 0).astype(z.dtype)

    report = verify.check("project_simplex", bisect, dtype="bfloat16", level="quick")
    assert [fault.name for fault in report.faults] in (["low_precision"], ["unknown"]), report


@pytest.mark.slow
def test_a_rounding_is_advised_only_if_the_port_then_passes():
    fn, how = NumpyPort(V4, "weight16").layer_pre, {"dtype": ml_dtypes.bfloat16, **QUICK}
    (fault,) = verify.check("layer_pre", fn, **how).faults
    assert (fault.name, fault.message.endswith('"weight"')) == ("low_precision", True)
    assert verify.check("layer_pre", fn, rounding=["weight"], **how).passed


@pytest.mark.slow
def test_a_gradient_that_is_wrong_in_one_part_is_placed():
    def fn(*args):
        grad_x, grad_weight, *others = honest_port.layer_pre_backward(*args)
        grad_weight[8:] = grad_weight[8:, ::-1]
        return grad_x, grad_weight, *others

    (fault,) = verify.check("layer_pre_backward", fn, **QUICK).faults
    assert (fault.name, "projection" in fault.steps) == ("unknown", True)
    assert "8 to 23" in fault.message


@pytest.mark.slow
def test_a_fault_without_a_name_is_narrowed_to_its_step():
    def fn(*args):
        u, h_post, h_res = NumpyPort(V4).layer_pre(*args)
        return u, h_post**1.1, h_res

    (fault,) = verify.check("layer_pre", fn, convention=V4, cases=["mild", "zero_scales"]).faults
    assert fault.name == "unknown"
    assert {"post_gate"} <= set(fault.steps) <= {"logits", "post_gate"}


def test_a_rule_on_sizes_holds_for_every_wrong_size_and_needs_several():
    def sizes(*counts):
        return [(count, 4, 32) for count in counts]

    assert size_rule(sizes(8192, 16385), sizes(16384)) is None
    assert size_rule(sizes(3, 33, 16385), sizes(2, 64, 16384)) == "where tokens is no multiple of 2"
    assert size_rule(sizes(33, 65), sizes(2, 4, 16)).endswith("(33, 4, 32), (65, 4, 32)")


def names(report):
    return [fault.name for fault in report.faults]


@pytest.mark.parametrize("tokens", [(1,), (2, 5), pytest.param((64,), marks=pytest.mark.slow)])
def test_one_iteration_that_barely_shows_is_not_called_rounding(tokens):
    checkpoint = fresh_checkpoint(depth=8)
    trace = Engine(checkpoint, ml_dtypes.bfloat16, tokens, iterations=1).run("u")
    assert set(names(verify.check_model(trace, checkpoint))) <= {"iterations", "unknown"}


@pytest.mark.parametrize("checkpoint", [CHECKPOINT, fresh_checkpoint()], ids=["trained", "fresh"])
def test_one_token_of_an_engine_that_only_rounds_gets_no_other_name(checkpoint):
    def post(self, k, x, y, c):
        h_post, h_res = c.post.astype(x.dtype), c.res.astype(x.dtype)
        return h_post[..., None] * y[..., None, :] + sum(
            h_res[:, j, :, None] * x[:, None, j] for j in range(4)
        )

    engine = planted(checkpoint, ml_dtypes.bfloat16, post=post)
    engine.tokens = (1,)
    report = verify.check_model(engine.run("u"), checkpoint)
    assert names(report) in (["low_precision"], ["unknown"]), report
    assert report.faults[0].message.endswith('"coefficients"')


@pytest.mark.parametrize("layers", [range(6), [0]], ids=["every layer", "layer 0"])
def test_a_transpose_is_not_named_from_streams_that_are_copies(layers):
    def post(self, k, x, y, c):
        scaled = c.res.sum(-1)[..., None] * x + c.post[..., None] * y[..., None, :]
        return scaled if k in layers else Engine.post(self, k, x, y, c)

    sharp = CHECKPOINT._replace(layers=[p._replace(scale=4 * p.scale) for p in CHECKPOINT.layers])
    report = verify.check_model(planted(sharp, post=post).run(), sharp)
    assert outcome(report) == (0, ["wiring" if len(layers) > 1 else "unknown"])


@pytest.mark.parametrize(("slip", "name"), [(lambda h: h / 2, "post_scale"), (np.sqrt, "size")])
def test_a_wrong_formula_at_ragged_widths_is_no_tail(slip, name):
    def fn(x, *params):
        u, h_post, h_res = NumpyPort(V4).layer_pre(x, *params)
        return u, slip(h_post) if x.shape[-1] % 256 else h_post, h_res

    cases = ["mild", *(f"width_{width}" for width in (64, 65, 256, 257, 512, 1024))]
    assert names(verify.check("layer_pre", fn, convention=V4, cases=cases)) == [name]


def test_a_workspace_that_is_never_zeroed_is_state():
    workspace = {}

    def fn(x, h_pre):
        u = workspace.setdefault(x.shape, np.zeros_like(x[:, 0]))
        u += NumpyPort(V4).aggregate(x, h_pre)
        return u.copy()

    assert names(verify.check("aggregate", fn, **QUICK)) == ["state"]
    assert names(verify.check("aggregate", fn, convention=V4, widths=[8], tokens=[5])) == ["state"]


def test_overflow_lists_only_the_hazard_that_it_needs():
    fn = NumpyPort(V4, "unshifted").layer_pre
    (fault,) = verify.check("layer_pre", fn, convention=V4, widths=[32], tokens=[16]).faults
    assert fault.name == "overflow"
    assert [word in fault.message for word in ("exp", "zero", "float16")] == [True, False, False]


@pytest.mark.parametrize("position", [1, 3])
def test_a_gradient_that_is_all_zero_has_a_name(position):
    def fn(*args):
        grads = list(honest_port.layer_post_backward(*args))
        grads[position] *= 0
        return grads

    assert names(verify.check("layer_post_backward", fn, **QUICK)) == ["zero_gradient"]


def test_nan_is_mentioned_beside_a_fault_that_has_a_name():
    def fn(*args):
        u, h_post, h_res = NumpyPort(V4, iterations=3).layer_pre(*args)
        u[len(u) // 2, 0] = np.nan
        return u, h_post, h_res

    report = verify.check("layer_pre", fn, convention=V4, cases=["mild", "wide_logits"])
    assert (names(report), "NaN" in report.faults[0].message) == (["unknown", "iterations"], True)


def test_a_search_that_has_spent_its_budget_names_nothing(monkeypatch):
    fn = NumpyPort(V4, iterations=3).sinkhorn
    assert names(verify.check("sinkhorn", fn, **QUICK)) == ["iterations"]
    monkeypatch.setattr("mhc_np.verify.conclusion.BUDGET", search.BUDGET / 1e5)
    assert names(verify.check("sinkhorn", fn, **QUICK)) == ["unknown"]
