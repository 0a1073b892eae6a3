"""`check` and `identify`: their arguments, and what a port may return."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest

from mhc_np import CONVENTIONS, Convention, verify
from mhc_np.verify.spec.cases import CASES_VERSION, Abilities, Selection, select_cases
from mhc_np.verify.spec.inputs import make_inputs
from mhc_np.verify.spec.variant import intended
from support.own_port import own_port
from support.ports import NumpyPort

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)


def test_the_cases_change_only_with_their_version():
    digest = hashlib.sha256()
    for op in ("layer", "layer_post", "split_sinkhorn", "sinkhorn", "project_simplex"):
        variant = intended(op, V4, "bfloat16", None, ())
        for case in select_cases(variant, Selection(), Abilities(gradients=True)):
            digest.update(case.name.encode())
            for array in make_inputs(case, variant).values() if case.width < 300 else ():
                digest.update(array.astype("<f4").tobytes())
    assert (CASES_VERSION, digest.hexdigest()[:16]) == (4, "4d63eeee582b6df3")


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
        (lambda x, h: {}, {"level": "quick"}),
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
    assert (document["version"], document["passed"], document["worst"]["got"]) == (2, False, None)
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


def test_a_count_that_is_given_for_the_doubly_stochastic_projection_holds():
    op, twenty = "project_doubly_stochastic", Convention(iterations=20)
    for count, how in ((10, {}), (10, {"convention": "plain"}), (20, {"convention": twenty})):
        fn = own_port(op, None, "numpy", iterations=count)
        assert verify.check(op, fn, cases=["wide_logits"], **how).passed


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

    place = f"AttributeError at test_check_function.py:{for_torch.__code__.co_firstlineno + 1}: "
    assert place in str(verify.check("sinkhorn", for_torch, convention="plain"))
    with pytest.raises(ValueError, match=f"framework='numpy'.*never ran.*{place}"):
        verify.identify("sinkhorn", for_torch)


@pytest.mark.parametrize("ending", [["h_pre"], ["logits"], ["h_pre", "logits"], [None, "logits"]])
def test_a_tuple_may_end_with_optional_outputs_and_they_are_judged(ending):
    def fn(*inputs, factor=1):
        own = own_port("layer_pre", V4, "numpy")(*inputs)
        own[ending[-1]] *= factor
        return [own.get(name) for name in ("u", "h_post", "h_res", *ending)]

    how = {"convention": V4, "cases": ["tokens_0", "tokens_1", "mild"], "strict": True}
    verify.check("layer_pre", fn, **how).raise_if_failed()
    assert verify.check("layer_pre", lambda *a: fn(*a, factor=2), **how).worst.output == ending[-1]


@pytest.mark.parametrize(
    ("op", "shown"),
    [("project_simplex", False), ("project_birkhoff", False), ("project_doubly_stochastic", True)],
)
def test_a_title_has_a_convention_only_if_the_op_has(op, shown):
    report = verify.check(op, lambda z: z, cases=["mild"])
    assert ("plain" in str(report).splitlines()[0]) == shown
