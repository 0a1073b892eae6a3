"""True names, true steps and true advice, for ports written without the package."""

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify.diagnose.words import size_rule
from support import honest_port
from support.ports import NumpyPort
from support.wrappers import on_result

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
        ({"eps": 0.02}, "sinkhorn_eps", "eps 0.02"),
        ({"half_steps": 40}, "iterations", "after 41 normalisations"),
        ({"sigmoid": True}, "softmax", "from a sigmoid"),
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
    assert fault.message.endswith(
        'weight to bfloat16; if that is meant, declare the rounding "weight"'
    )
    assert verify.check("layer_pre", fn, rounding=["weight"], **how).passed


@pytest.mark.slow
def test_a_gradient_that_is_wrong_in_one_part_is_placed_in_words():
    def fn(*args):
        grad_x, grad_weight, *others = honest_port.layer_pre_backward(*args)
        grad_weight[8:] = grad_weight[8:, ::-1]
        return grad_x, grad_weight, *others

    (fault,) = verify.check("layer_pre_backward", fn, **QUICK).faults
    assert (fault.name, "projection" in fault.steps) == ("unknown", True)
    assert "only at the res rows" in fault.message
    assert "Right: grad_x, grad_bias and grad_scale in every case" in fault.message


@pytest.mark.slow
def test_a_fault_without_a_name_is_narrowed_to_its_step():
    def fn(*args):
        u, h_post, h_res = NumpyPort(V4).layer_pre(*args)
        return u, h_post**1.1, h_res

    (fault,) = verify.check("layer_pre", fn, **QUICK).faults
    assert fault.name == "unknown"
    assert {"post_gate"} <= set(fault.steps) <= {"logits", "post_gate"}


def test_the_report_says_at_which_scale_an_error_shows():
    wrap = on_result(lambda u, x, _: u + 1e-3 * u**2 * (np.abs(x).max((1, 2)) > 500)[:, None])
    how = {"convention": V4, "cases": ["mild", "mixed_norms", "huge_tokens"]}
    (fault,) = verify.check("aggregate", wrap(NumpyPort(V4).aggregate), **how).faults
    assert "only in tokens whose x reaches" in fault.message


def test_right_results_under_a_lag_pass_without_h_pre(run, tmp_path):
    """Even under strict, as a function and as vectors."""
    fn = NumpyPort(CONVENTIONS["deepseek_v41"]).layer_pre
    how = {"convention": "deepseek_v41", "cases": ["mild"], "strict": True}
    assert verify.check("layer_pre", fn, **how).passed

    flags = "--op", "layer_pre", "--convention", "deepseek_v41", "--cases", "mild"
    assert run("vectors", tmp_path, *flags)[0] == 0
    with np.load(tmp_path / "layer_pre/mild/inputs.npz") as inputs:
        u, h_post, h_res = fn(*inputs.values())
    np.savez(tmp_path / "layer_pre/mild/outputs.npz", u=u, h_post=h_post, h_res=h_res)
    assert run("verify", tmp_path, "--strict")[0] == 0


def test_a_rule_on_sizes_holds_for_every_wrong_size():
    wrong, right = [(8192, 4, 32), (16385, 4, 32)], [(16384, 4, 32)]
    assert size_rule(wrong, right) is None
    assert size_rule([wrong[1], (33, 4, 32)], right) == "tokens is no multiple of 2"
