"""`audit`: the faults that a user's own test would miss."""

import numpy as np
import pytest

from mhc_np import CONVENTIONS, init_params, verify
from support.table import Inputs

V4 = CONVENTIONS["deepseek_v4"]


def test_audit_of_a_typical_weak_test(rng):
    inputs = {"x": rng.standard_normal((16, 4, 64)), **init_params(4, 64, rng=0)._asdict()}
    slipping = verify.audit("layer_pre", inputs, atol=1e-2, rtol=1e-2, convention=V4)
    assert {"transposed", "iterations", "order", "sinkhorn_eps", "pre_eps", "norm_eps"} <= set(
        slipping
    )
    assert {"split_order", "low_precision", "overflow", "tail", "strides"} <= set(slipping)
    assert not {"post_scale", "batch_dependent"} & set(slipping)


def test_audit_of_a_strong_test_lists_nothing(rng):
    logits = (8 * rng.standard_normal((33, 4, 5)) + 100)[..., :4]
    assert verify.audit("sinkhorn", {"logits": logits}, atol=1e-6, rtol=0, convention=V4) == []


def test_audit_notices_a_gradient_check_that_compares_zeros(rng):
    logits = 4 * rng.standard_normal((9, 4, 4))
    for grad, listed in ((np.ones_like(logits), True), (rng.standard_normal(logits.shape), False)):
        inputs = {"grad_h_res": grad, "logits": logits}
        slipping = verify.audit("sinkhorn_backward", inputs, atol=1e-5, rtol=1e-5, convention=V4)
        assert ("zero_gradient" in slipping) == ("implicit_gradient" in slipping) == listed


@pytest.mark.parametrize(("tokens", "width", "listed"), [(8, 5, True), (5, 8, True), (5, 5, False)])
def test_audit_lists_a_tail_unless_both_tokens_and_width_have_one(tokens, width, listed):
    i = Inputs((tokens,), width=width)
    inputs = {"x": i.x(), "h_pre": i.coefficients(4)}
    assert ("tail" in verify.audit("aggregate", inputs, atol=0, rtol=1e-6, convention=V4)) == listed


def test_audit_tells_atol_from_rtol():
    i = Inputs()
    inputs = {"x": 1e-6 * i.x(), "y": 1e-6 * i.y()}
    inputs |= {"h_post": i.coefficients(4), "h_res": i.coefficients(4, 4)}
    assert "transposed" in verify.audit("layer_post", inputs, atol=1e-3, rtol=0, convention="plain")
    assert "transposed" not in verify.audit(
        "layer_post", inputs, atol=0, rtol=1e-3, convention="plain"
    )
