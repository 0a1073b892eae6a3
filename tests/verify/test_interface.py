import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, Convention, init_params, verify
from mhc_np.verify.files import recording
from mhc_np.verify.spec.cases import CASES_VERSION, Abilities, Selection, select_cases
from mhc_np.verify.spec.inputs import make_inputs
from mhc_np.verify.spec.variant import intended
from support.own_port import own_port
from support.ports import NumpyPort
from support.table import Inputs

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)


def test_the_cases_change_only_with_their_version():
    digest = hashlib.sha256()
    for op in ("layer", "layer_post", "split_sinkhorn", "sinkhorn", "project_simplex"):
        variant = intended(op, V4, "bfloat16", None, ())
        for case in select_cases(variant, Selection(widths=[32]), Abilities(gradients=True)):
            for array in make_inputs(case, variant).values():
                digest.update(array.astype("<f4").tobytes())
    assert (CASES_VERSION, digest.hexdigest()[:16]) == (3, "45cec43e4cfd487d")


@pytest.mark.slow
def test_sizes_and_cases_can_be_restricted_and_skips_are_reported():
    shapes = set()

    def fn(x, h_pre):
        shapes.add(x.shape[1:])
        return PORT.aggregate(x, h_pre)

    report = verify.check("aggregate", fn, convention=V4, streams=[2, 4], widths=[128, 256])
    assert shapes == {(2, 128), (2, 256), (4, 128), (4, 256)}
    assert (report.passed, report.cases["width_7-n2"]) == (True, "skipped")
    assert "skipped" in str(report)
    ran = sum(status != "skipped" for status in report.cases.values())
    assert f"passed {ran} of {ran} cases" in str(report)
    assert verify.check("aggregate", fn, convention=V4, cases=["mild"]).cases == {"mild": "passed"}


@pytest.mark.parametrize(
    ("fn", "how"),
    [
        (PORT.aggregate, {"cases": ["width_7"], "widths": [64]}),
        (PORT.aggregate, {"cases": []}),
        (lambda x, h: 2 * PORT.aggregate(x, h), {"cases": ["tokens_0"]}),
        (lambda x, h: {}, {}),
    ],
)
def test_a_run_that_checked_nothing_does_not_pass(fn, how):
    report = verify.check("aggregate", fn, convention=V4, **how)
    assert [fault.name for fault in report.faults] == ["nothing_checked"]


def test_outputs_left_out_of_a_dict_are_reported():
    how = {"convention": V4, "level": "quick"}
    report = verify.check("layer_pre", lambda *a: {"h_res": PORT.layer_pre(*a)[2]}, **how)
    assert (report.passed, report.not_checked) == (True, ["u", "h_post"])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda *a: PORT.layer(*a)[0], "expected u, x_next"),
        (lambda *a: PORT.layer(*a)[::-1], "expected u of shape"),
        (lambda *a: {"result": 0}, "got 'result'"),
    ],
)
def test_outputs_that_cannot_be_compared_are_a_fault(fn, words):
    (fault,) = verify.check("layer", fn, convention=V4, cases=["mild"]).faults
    assert fault.name == "shape"
    assert words in fault.message


def test_a_failed_report_raises_its_text_and_converts_to_json():
    report = verify.check("sinkhorn", lambda z: z * np.nan, convention=V4, cases=["mild"])
    with pytest.raises(AssertionError, match=r"^sinkhorn, deepseek_v4, float32: FAILED 1 of 1"):
        report.raise_if_failed()
    document = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (document["version"], document["passed"], document["worst"]["got"]) == (1, False, None)
    assert not report


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ({"op": "attention"}, ValueError, "op: expected"),
        ({"convention": None}, TypeError, "convention: expected"),
        ({"fn": 3}, TypeError, "fn: expected"),
        ({"dtype": "int8"}, ValueError, "dtype: expected"),
        ({"framework": "tensorflow"}, ValueError, "framework: expected"),
        ({"backward": True}, ValueError, "sinkhorn_backward"),
        ({"options": {"temperature": 2}}, ValueError, "options: expected"),
        ({"rounding": ["fp8"]}, ValueError, "rounding: expected"),
        ({"cases": ["typo"]}, ValueError, "cases: expected .*'mild'"),
        ({"streams": []}, ValueError, "streams: expected"),
        ({"streams": [1000]}, ValueError, "streams: expected at most 32"),
        ({"widths": [10**7]}, ValueError, "widths: expected at most 65536"),
        ({"tokens": [10**9]}, ValueError, "tokens: expected at most 1048576"),
        ({"options": {"iterations": 10**9}}, ValueError, "iterations: expected at most 10000"),
        ({"op": "layer", "convention": "mhc_lite", "streams": [9]}, ValueError, "at most 8"),
        ({"op": "layer", "options": {"y_bias": 1}}, TypeError, "True or False for y_bias"),
        ({"level": "full"}, ValueError, "level: expected"),
        ({"parameter_dtype": "int8"}, ValueError, "parameter_dtype: expected"),
        ({"require": ["u"]}, ValueError, "require: expected one of 'h_res'"),
    ],
)
def test_bad_arguments_are_named(how, error, message):
    with pytest.raises(error, match=message):
        verify.check(**{"op": "sinkhorn", "fn": PORT.sinkhorn, "convention": V4} | how)


def test_no_framework_is_imported_until_it_is_asked_for():
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import mhc_np.verify
        assert not {"jax", "numba", "ml_dtypes"} & set(sys.modules)
        mhc_np.verify.check("sinkhorn", abs, convention="plain", framework="torch")
    """
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install ".[torch]"' in error


@pytest.mark.parametrize("name", CONVENTIONS)
@pytest.mark.slow
def test_identify_tells_every_convention_from_the_others(name):
    convention, logit_counts = CONVENTIONS[name], set()

    def port(x, y, weight, bias, *rest):
        logit_counts.add((x.shape[1], len(bias)))
        return NumpyPort(convention).layer(x, y, weight, bias, *rest)

    assert verify.identify("layer", port, dtype="bfloat16") == [name]
    if convention.residual != "permutations":  # whose port raises on Sinkhorn's sizes
        assert all(count == n * (n + 2) for n, count in logit_counts)


def test_identify_keeps_the_sizes_for_a_port_that_matches_nothing():
    shapes = set()

    def port(x, weight, bias, scale, *lagged):
        shapes.add((len(weight), len(bias), len(scale)))
        return {"u": 0 * x[:, 0]}

    assert verify.identify("layer_pre", port, level="quick") == []
    assert shapes == {(24, 24, 3)}


def test_identify_tries_another_size_for_a_port_that_refuses_sinkhorns():
    def port(x, weight, bias, scale):
        return NumpyPort(CONVENTIONS["hy4"]).layer_pre(x, weight.reshape(8, -1), bias, scale)

    assert verify.identify("layer_pre", port, level="quick") == ["hy4"]


@pytest.mark.parametrize("flag", ["strict", "backward"])
@pytest.mark.parametrize("way_in", [verify.check, verify.identify])
def test_a_word_is_no_flag(way_in, flag):
    with pytest.raises(TypeError, match=flag):
        way_in("project_simplex", lambda z: z, **{flag: "no"})


def test_a_heads_own_eps_counts_and_is_named():
    right = CONVENTIONS["megatron_dev"]
    how = {"convention": right, "level": "quick", "widths": [32]}
    assert verify.check("head", NumpyPort(right).head, **how).passed
    report = verify.check("head", NumpyPort(right, head_pre_eps=None).head, **how)
    assert [fault.name for fault in report.faults] == ["pre_eps"]


def test_identify_lists_all_that_an_op_cannot_tell_apart_and_none_for_a_wrong_port():
    assert verify.identify("sinkhorn", NumpyPort(CONVENTIONS["plain"]).sinkhorn) == [
        "plain",
        "transformer_engine",
    ]
    assert verify.identify("sinkhorn", NumpyPort(V4, iterations=19).sinkhorn) == []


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


@pytest.fixture
def recorded(monkeypatch):
    """A backward pass of 50 tokens, which is compared 7 at a time."""
    monkeypatch.setattr(recording, "CHUNK_VALUES", 7 * (4 * 8 + 8 * 16))
    i = Inputs((50,), width=8, dtype=np.float32)
    inputs = {"grad_u": i.y(), "grad_x_next": i.x(), "x": i.x(), "y": i.y(), **i.params()._asdict()}

    def record(convention=V4):
        outputs = own_port("layer_backward", convention, "numpy")(*inputs.values())
        return inputs, {
            f"grad_{name}": a for name, a in zip(list(inputs)[2:], outputs, strict=True)
        }

    return record


@pytest.mark.slow
def test_compare_in_chunks_judges_every_token_and_the_sums(recorded):
    assert verify.compare("layer_backward", *recorded(), convention=V4).passed
    for name, index in (("grad_x", (37, 2, 5)), ("grad_weight", (3, 9))):
        inputs, outputs = recorded()
        outputs[name][index] += 0.01
        report = verify.compare("layer_backward", inputs, outputs, convention=V4)
        assert (report.faults[0].name, report.worst.output, report.worst.index) == (
            "unknown",
            name,
            index,
        )


@pytest.mark.slow
def test_compare_in_chunks_diagnoses(recorded):
    report = verify.compare("layer_backward", *recorded("liger"), convention="megatron_dev")
    assert "transposed" in [fault.name for fault in report.faults]
    assert "all 50 tokens were checked" in str(report)
    inputs, outputs = recorded()
    outputs["grad_y"][48:] = 0
    assert verify.compare("layer_backward", inputs, outputs, convention=V4).faults[0].name == "tail"


def test_compare_fails_where_the_reference_is_undefined():
    nan = np.full((2, 4, 4), np.nan)
    report = verify.compare("sinkhorn", {"logits": nan}, {"h_res": nan}, convention=V4)
    assert [fault.name for fault in report.faults] == ["undefined"]


def test_a_count_that_is_given_for_the_doubly_stochastic_projection_holds():
    op, twenty = "project_doubly_stochastic", Convention(iterations=20)
    for count, how in ((10, {}), (10, {"convention": "plain"}), (20, {"convention": twenty})):
        fn = own_port(op, None, "numpy", iterations=count)
        assert verify.check(op, fn, cases=["wide_logits"], **how).passed


def test_compare_takes_bits_and_refuses_an_ambiguous_shape(rng):
    inputs = Inputs(dtype=ml_dtypes.bfloat16)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    bits = {"x": x.view("u2"), "h_pre": h_pre}, {"u": PORT.aggregate(x, h_pre).view("u2")}
    assert verify.compare("aggregate", *bits, convention=V4, dtype="bfloat16").passed
    flat = rng.standard_normal((16, 16))
    with pytest.raises(ValueError, match=r"may mean \(1, 16, 16\) or \(16, 4, 4\)"):
        verify.compare("sinkhorn", {"logits": flat}, {"h_res": flat}, convention=V4)


def test_identify_names_nothing_for_a_port_that_returns_nothing():
    assert verify.identify("sinkhorn", lambda z: {}, cases=["mild"]) == []


def test_identify_counts_the_stress_cases_only_when_strict():
    fn, cases = NumpyPort(CONVENTIONS["plain"]).sinkhorn, ["wide_logits", "extreme_logits"]
    with np.errstate(all="ignore"):
        assert "plain" in verify.identify("sinkhorn", fn, cases=cases)
        assert verify.identify("sinkhorn", fn, cases=cases, strict=True) == []


def test_an_output_that_only_some_cases_return_is_reported():
    def fn(x, *params):
        u, h_post, h_res = PORT.layer_pre(x, *params)
        return {"u": u, "h_post": h_post, "h_res": h_res if len(x) > 3 else None}

    report = verify.check("layer_pre", fn, convention=V4, cases=["mild", "tokens_3"])
    assert (report.not_checked, report.faults[0].name) == (["h_res"], "missing_output")


@pytest.mark.parametrize(("tokens", "width", "listed"), [(8, 5, True), (5, 8, True), (5, 5, False)])
def test_audit_lists_a_tail_unless_both_tokens_and_width_have_one(tokens, width, listed):
    i = Inputs((tokens,), width=width)
    inputs = {"x": i.x(), "h_pre": i.coefficients(4)}
    assert ("tail" in verify.audit("aggregate", inputs, atol=0, rtol=1e-6, convention=V4)) == listed


def test_compare_takes_the_bits_of_float16():
    inputs = Inputs(dtype=np.float16)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    bits = {"x": x.view("i2"), "h_pre": h_pre}, {"u": PORT.aggregate(x, h_pre).view("u2")}
    assert verify.compare("aggregate", *bits, convention=V4, dtype="float16").passed


def test_compare_takes_one_set_of_coefficients_for_all_tokens():
    inputs = Inputs(dtype=np.float32)
    x, h_pre = inputs.x(), inputs.shared(4)
    outputs = {"u": h_pre @ x}
    assert verify.compare("aggregate", {"x": x, "h_pre": h_pre}, outputs, convention=V4).passed
    assert not verify.compare("aggregate", {"x": x, "h_pre": -h_pre}, outputs, convention=V4).passed


def test_compare_in_chunks_judges_the_parameters_gradients_alone(recorded):
    inputs, outputs = recorded()
    for factor, passes in ((1, True), (1.01, False)):
        alone = {"grad_bias": factor * outputs["grad_bias"]}
        assert verify.compare("layer_backward", inputs, alone, convention=V4).passed == passes


def test_compare_takes_names_in_any_case():
    inputs = Inputs(dtype=np.float32)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    named = {"X": x, "H_pre": h_pre}, {"Out": PORT.aggregate(x, h_pre)}
    assert verify.compare("aggregate", *named, convention=V4).passed


def test_a_port_may_return_its_matrices_flattened():
    def fn(logits):
        return PORT.sinkhorn(logits).reshape(len(logits), 16)

    assert verify.check("sinkhorn", fn, convention=V4, cases=["mild"]).passed


def test_a_case_that_a_temperature_takes_beyond_float16_is_skipped():
    def status(temperature):
        options = {"temperature": temperature}
        fn = own_port("project_simplex", None, "numpy", **options)
        report = verify.check(
            "project_simplex", fn, dtype="float16", options=options, cases=["mild", "offset_up"]
        )
        return report.cases["offset_up"]

    assert (status(1), status(1000)) == ("passed", "skipped")


@pytest.mark.slow
def test_a_fault_in_a_later_tile_of_tokens_is_caught_at_a_real_width():
    def one_tile(x, h_pre):
        return (h_pre[:, None] @ x)[:, 0] * (np.arange(len(x)) < 128)[:, None]

    report = verify.check("aggregate", one_tile, convention="plain", widths=[4096])
    statuses = [report.cases[f"tokens_{count}"] for count in (128, 129, 4101)]
    assert statuses == ["passed", "failed", "failed"]


def test_a_port_that_raises_is_located_and_not_taken_for_an_unknown_convention():
    def for_torch(z):
        return z.softmax(-1)

    place = f"AttributeError at test_interface.py:{for_torch.__code__.co_firstlineno + 1}: "
    assert place in str(verify.check("sinkhorn", for_torch, convention="plain"))
    with pytest.raises(ValueError, match=f"framework='numpy'.*never ran.*{place}"):
        verify.identify("sinkhorn", for_torch)
