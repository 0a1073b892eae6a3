"""Each fault's record drives its diagnosis, `audit`, and a test that plants it."""

import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import pytest
from mhc_np.verify.diagnose.catalogue import MISTAKES, SYMPTOMS

from mhc_np import CONVENTIONS, verify
from mhc_np.verify.spec.evaluation import values
from mhc_np.verify.spec.variant import intended
from support.faulty import PLANTED
from support.table import Inputs

V4 = CONVENTIONS["deepseek_v4"]
# A mistake is planted in the first of these that can make it.
HOSTS = [
    ("sinkhorn", V4, {}),
    ("aggregate", V4, {}),
    ("layer_post", V4, {}),
    ("project_identity_preserving", None, {"method": "euclidean"}),
    ("project_birkhoff", None, {}),
    ("head", V4, {}),
    ("split_sinkhorn", V4, {}),
    ("sinkhorn_backward", V4, {}),
    ("head_backward", V4, {}),
    ("split_sinkhorn", replace(V4, res_clamp=20, gate_clamp=10), {}),
    ("layer_pre", CONVENTIONS["deepseek_v41"], {}),
    ("head", V4, {"norm_weight": True, "output_norm_eps": 1e-3}),
    ("post_pre", V4, {}),
]


def planted(mistake):
    for op, convention, options in HOSTS:
        dtype = "bfloat16" if op == "post_pre" else "float32"
        variant = intended(op, convention, dtype, options, ())
        if mistake.applies(variant) and (variant.op.is_backward or not mistake.gradient_only):
            forms = mistake.usual_forms(variant) or [
                variant.changed(mistake.choices_for(variant)[0])
            ]
            return op, {"convention": convention, "options": options, "dtype": dtype}, forms[0]
    raise AssertionError(f"no host for {mistake.describe.__name__}")


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.describe.__name__)
@pytest.mark.slow
def test_every_mistake_is_named_when_it_is_planted(mistake):
    op, how, faulty = planted(mistake)

    def port(*arrays):
        inputs = {name: a.astype(float) for name, a in zip(faulty.op.inputs, arrays, strict=True)}
        return {
            n: a.astype(faulty.type_of(n))
            for n, a in values(faulty, inputs, faulty.op.outputs).items()
        }

    report = verify.check(op, port, level="quick", **how)
    assert [fault.name for fault in report.faults] == [mistake.name], report


def test_audit_lists_every_fault_that_a_blind_test_can_let_through():
    i = Inputs((8,), width=8)
    inputs = {"grad_u": i.y(), "grad_x_next": i.x(), "x": i.x(), "y": i.y(), **i.params()._asdict()}
    variant = intended("layer_backward", V4, "float32", None, ())
    want = {mistake.name for mistake in MISTAKES if mistake.applies(variant)}
    want |= {symptom.name for symptom in SYMPTOMS if symptom.slips_through} - {"threshold"}
    assert set(verify.audit("layer_backward", inputs, atol=1e30, rtol=0, convention=V4)) == want
    assert {"pre_scale", "unconstrained", "norm_gradient"} <= want


def test_every_symptom_is_planted_in_some_port_that_does_not_use_the_package():
    names = {name for port in PLANTED for name in port.faults.split()}
    assert {symptom.name for symptom in SYMPTOMS} - names == set()


def test_every_name_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "faults.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE))))
    assert {record.name for record in MISTAKES + SYMPTOMS} - listed == set()
