"""Each row of the table of mistakes drives its diagnosis, `audit`, and a test that plants it."""

import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify.forms import LIMITS, tuned
from mhc_np.verify.mistakes import MISTAKES
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.evaluation import evaluate
from mhc_np.verify.spec.inputs import make_inputs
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
    ("layer_post", V4, {"y_bias": True}),
    ("layer_post_backward", V4, {}),
    ("head_backward", V4, {"output_norm_eps": 1e-3}),
    ("post_pre", V4, {}),
    ("gated_pre", None, {}),
    ("attend_history", None, {}),
    ("tanh_pre", None, {}),
]


def with_mistake(mistake, variant):
    """The variant with some form of the mistake, or None."""
    forms = mistake.forms_for(variant, variant.op.is_backward)
    usual = mistake.usual_variants(variant, variant.op.is_backward)
    if forms and mistake.grid and (mistake.grid is LIMITS or not usual):
        return variant.edited(*tuned(forms[0], 0.25 if mistake.grid is LIMITS else mistake.grid[2]))
    return usual[0] if usual else None


def planted(mistake):
    for op, convention, options in HOSTS:
        dtype = "bfloat16" if op == "post_pre" or mistake.declaration == "truncate" else "float32"
        contract = ["implicit_gradient"] * (mistake.name == "implicit_gradient")
        variant = intended(op, convention, dtype, options, (), contract=contract)
        if faulty := with_mistake(mistake, variant):
            how = {
                "convention": convention,
                "options": options,
                "dtype": dtype,
                "contract": contract,
            }
            return op, how, variant, faulty
    raise AssertionError(f"no host for {mistake}")


PLANTED_NAMES = {name for port in PLANTED for name in port.faults.split()}
# The first row of each name that no independent port has.
ONLY_IN_THE_TABLE = {m.name: m for m in reversed(MISTAKES) if m.name not in PLANTED_NAMES}


def test_every_mistake_can_be_made_and_put_in_words():
    for mistake in MISTAKES:
        right, faulty = planted(mistake)[2:]
        form = mistake.forms_for(right, right.op.is_backward)[0]
        assert mistake.describe(tuned(form, 2) if mistake.grid else form, right)
        case = Case("mild", tokens=3, width=8)
        assert evaluate(faulty, make_inputs(case, right), right.op.outputs), mistake


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ONLY_IN_THE_TABLE.values(), ids=ONLY_IN_THE_TABLE)
def test_a_mistake_that_no_port_has_is_named_when_the_reference_makes_it(mistake):
    op, how, _, faulty = planted(mistake)

    def port(*arrays):
        inputs = {name: a.astype(float) for name, a in zip(faulty.op.inputs, arrays, strict=True)}
        if op == "attend_history":
            inputs["history"] = inputs["history"].swapaxes(0, 1)
        outputs = evaluate(faulty, inputs, faulty.op.outputs)
        return {name: array.astype(faulty.type_of(name)) for name, array in outputs.items()}

    report = verify.check(op, port, level="quick", **how)
    assert [fault.name for fault in report.faults] == [mistake.name], report
    assert mistake.name != "unknown" or "matches the reference" in report.faults[0].message


def test_audit_lists_every_fault_that_a_blind_test_can_let_through():
    i = Inputs((8,), width=8)
    inputs = {"grad_u": i.y(), "grad_x_next": i.x(), "x": i.x(), "y": i.y(), **i.params()._asdict()}
    variant = intended("layer_backward", V4, "float32", None, ())
    want = {mistake.name for mistake in MISTAKES if mistake.forms_for(variant, True)} - {"unknown"}
    want |= {"overflow", "tail", "early_stop", "batch_dependent", "implicit_gradient", "strides"}
    assert set(verify.audit("layer_backward", inputs, atol=1e30, rtol=0, convention=V4)) == want
    assert {"pre_scale", "unconstrained", "norm_gradient"} <= want


def names_outside_the_table():
    source = "".join(p.read_text("utf-8") for p in Path(verify.__file__).parent.rglob("*.py"))
    return set(re.findall(r'(?:Fault\(|Varies\(|PortError\(|_finding\(\w+,)\s*"(\w+)"', source))


def test_every_other_fault_of_a_port_is_planted_in_one_that_does_not_use_the_package():
    not_the_ports = {"interrupted", "nothing_checked", "undefined", "unknown_key", "blind"}
    assert names_outside_the_table() - not_the_ports - PLANTED_NAMES <= {
        "missing_tokens",
        "wiring",
        "wrong_parameters",
    }


def test_every_name_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "faults.md").read_text("utf-8")
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE))))
    assert ({mistake.name for mistake in MISTAKES} | names_outside_the_table()) - listed == set()
