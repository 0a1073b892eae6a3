"""What a check covers, what it says of that, and what it costs."""

import io
import sys

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, progress, verify
from support import honest_port
from support.own_port import own_port
from support.ports import NumpyPort
from support.table import Inputs
from support.wrappers import on_result, where_size

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)


def names(faults):
    return [fault.name for fault in faults]


def shapes_seen(**how):
    shapes = []

    def fn(x, h_pre):
        shapes.append(x.shape)
        return PORT.aggregate(x, h_pre)

    report = verify.check("aggregate", fn, convention=V4, **how)
    report.raise_if_failed()
    return report, {(tokens, width) for tokens, _, width in shapes}


@pytest.mark.slow
def test_the_standard_level_reaches_the_sizes_at_which_kernels_switch_paths():
    report, shapes = shapes_seen()
    counts = {tokens for tokens, _ in shapes}
    for low, high in [(8, 256), (256, 1024), (1024, 2048), (2048, 4096), (4096, 10**6)]:
        assert low in counts
        assert {count % 8 == 0 for count in counts if low <= count < high} == {True, False}
    assert {5120, 7168} <= {width for _, width in shapes}
    assert any(tokens >= 512 and width > 4096 for tokens, width in shapes)
    assert f"covered: 1 to {max(counts)} tokens, n = 4, width 1 to 7168" in str(report)
    assert max(counts) > 65535


@pytest.mark.slow
def test_each_named_width_gets_1024_tokens_and_named_counts_are_kept_to():
    _, shapes = shapes_seen(widths=[64, 2560])
    assert {width for tokens, width in shapes if tokens >= 1024} == {64, 2560}
    report, shapes = shapes_seen(tokens=[1, 300], widths=[8])
    assert shapes == {(1, 8), (300, 8)}
    assert report.skipped["tokens_3"] == "not among the sizes that were named"


@pytest.mark.parametrize("how", [{}, {"widths": [64, 128, 4096, 7168]}, {"streams": [2, 4]}])
def test_the_quick_level_has_at_most_five_shapes(how):
    assert len(shapes_seen(level="quick", **how)[1]) <= 5


@pytest.mark.slow
def test_the_thorough_level_reaches_16385():
    _, shapes = shapes_seen(level="thorough", dtype="bfloat16")
    assert {(16385, 1024), (1031, 16385), (4096, 7168)} <= shapes


def test_a_port_for_one_token_still_sees_every_value_and_its_sums_are_judged():
    how = {"convention": V4, "tokens": [1], "cases": ["tiny_tokens", "mild"]}
    verify.check("head_backward", honest_port.head_backward, **how).raise_if_failed()
    assert names(verify.check("head", NumpyPort(V4, norm_eps=1e-9).head, **how).faults) == [
        "norm_eps"
    ]


@pytest.mark.parametrize("token", [0, 18, 2000, 4100])
def test_one_wrong_entry_among_thousands_of_copies_is_found_where_it_is(token):
    def spoil(u, *_):
        u[token, 7] *= 1.0001
        return u

    fn = on_result(spoil)(PORT.aggregate)
    report = verify.check("aggregate", fn, convention=V4, cases=["tokens_4101"])
    assert report.worst.index == (token, 7)
    assert str(token) in report.faults[0].message


@pytest.mark.slow
def test_one_token_missing_from_a_sum_of_thousands_is_found():
    def fn(grad, x, *params):
        grad_x, *_ = honest_port.head_backward(grad, x, *params)
        return grad_x, *honest_port.head_backward(grad[:-1], x[:-1], *params)[1:]

    assert not verify.check("head_backward", fn, convention=V4, cases=["tokens_4101"]).passed


@pytest.mark.slow
def test_a_fault_at_one_stream_count_is_a_size():
    fn = where_size(lambda tokens, n, width: n == 8)(PORT.aggregate)
    (fault,) = verify.check("aggregate", fn, convention=V4, streams=[2, 4, 8], widths=[8]).faults
    assert (fault.name, "only where n = 8" in fault.message) == ("size", True)


def test_a_lag_needs_h_pre():
    def check(**changes):
        fn = NumpyPort(CONVENTIONS["deepseek_v41"], **changes).layer_pre
        return verify.check("layer_pre", fn, convention="deepseek_v41", level="quick")

    report = check(pre_eps=0.5)
    assert (report.not_checked, names(report.warnings)) == (["h_pre"], [])
    assert names(check(pre_eps=0.5, returns_pre=True).faults) == ["pre_eps"]
    assert (check(returns_pre=True).passed, check(returns_pre=True).warnings) == (True, [])


@pytest.mark.slow
def test_a_backward_op_takes_the_gradient_of_h_pre_as_an_option():
    def ignoring(*args):
        return own_port("layer_pre_backward", "deepseek_v41", "numpy")(*args[:8])

    how = {"convention": "deepseek_v41", "cases": ["mild"]}
    report = verify.check("layer_pre_backward", ignoring, **how)
    assert (report.passed, report.not_checked) == (
        True,
        ["the gradient through h_pre (the option grad_h_pre)"],
    )
    assert not verify.check("layer_pre_backward", ignoring, options={"grad_h_pre": True}, **how)


def test_required_outputs_must_be_there():
    def fn(*args):
        return {"u": PORT.layer_pre(*args)[0]}

    for require, missing in (("u", 0), (["h_res"], 1), ("all", 2)):
        report = verify.check("layer_pre", fn, convention=V4, cases=["mild"], require=require)
        assert names(report.faults) == ["missing_output"] * missing


def test_parameters_come_in_the_type_that_is_asked_for():
    def fn(grad, x, *params):
        assert {array.dtype.name for array in params} == {"bfloat16"}
        grad_x, *grads = honest_port.head_backward(grad, x, *params)
        return grad_x, *(array.astype(ml_dtypes.bfloat16) for array in grads)

    how = {"parameter_dtype": "bfloat16", "level": "quick", "strict": True}
    verify.check("head_backward", fn, convention=V4, **how).raise_if_failed()


def test_another_type_of_result_is_a_warning_unless_strict():
    def fn(x, h_pre):
        return PORT.aggregate(x.astype(np.float32), h_pre)

    how = {"convention": V4, "dtype": "bfloat16", "cases": ["mild"]}
    (warning,) = verify.check("aggregate", fn, **how).warnings
    assert (warning.name, warning.message) == ("dtype", "u is float32, and not bfloat16")
    assert names(verify.check("aggregate", fn, strict=True, **how).faults) == ["dtype"]


def test_an_output_whose_tolerance_is_as_large_as_its_value_is_no_check(rng):
    z = rng.standard_normal((9, 4, 4), np.float32)
    for grad, loose in ((np.ones_like(z), ["grad_logits"]), (z[::-1], [])):
        outputs = {"grad_logits": own_port("sinkhorn_backward", "plain", "numpy")(grad, z)}
        inputs = {"grad_h_res": grad, "logits": z}
        report = verify.compare("sinkhorn_backward", inputs, outputs, convention="plain")
        assert (report.passed, report.coverage.too_loose) == (not loose, loose)


@pytest.mark.parametrize("name", ["grad_scale", "grad_bias", "grad_weight"])
@pytest.mark.slow
def test_the_bound_on_a_sum_over_8192_tokens_stays_below_its_value(name):
    i = Inputs((8192,), width=4, dtype=ml_dtypes.bfloat16, deviation=1)
    inputs = {"grad_u": i.y(), "grad_x_next": i.x(), "x": i.x(), "y": i.y(), **i.params()._asdict()}
    grads = own_port("layer_backward", V4, "numpy")(*inputs.values())
    right = dict(zip(["grad_weight", "grad_bias", "grad_scale"], grads[2:], strict=True))[name]
    how = {"convention": V4, "rounding": ["coefficients"]}
    assert not verify.compare("layer_backward", inputs, {name: -right}, **how).passed


def test_different_exceptions_are_kept_apart_and_show_the_innermost_frame():
    def fn(x, h_pre):
        if len(x) == 3:
            raise KeyError("three")
        return np.linalg.inv(x) if len(x) < 3 else PORT.aggregate(x, h_pre)

    cases = ["mild", "tokens_1", "tokens_2", "tokens_3"]
    inverse, key = verify.check("aggregate", fn, convention=V4, cases=cases).faults
    assert inverse.message.startswith("LinAlgError at _linalg.py:")
    assert "(from test_cases.py:" in inverse.message
    assert inverse.message.endswith('in "tokens_1", "tokens_2"')
    assert key.message.startswith("KeyError at test_cases.py:")


@pytest.mark.parametrize(
    ("factor", "faults"), [(1, ["interrupted"]), (2, ["unknown", "interrupted"])]
)
def test_ctrl_c_gives_a_partial_report_that_does_not_pass(factor, faults):
    def fn(x, h_pre):
        if len(x) == 3:
            raise KeyboardInterrupt
        return factor * PORT.aggregate(x, h_pre)

    report = verify.check("aggregate", fn, convention=V4)
    assert names(report.faults) == faults
    assert report.cases["mild"] == ("passed" if factor == 1 else "failed")
    assert report.skipped["tokens_3"] == report.skipped["views"] == "interrupted"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_is_erased(is_terminal, monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    verify.check("aggregate", PORT.aggregate, convention=V4, level="quick")
    assert ("checking aggregate [###" in screen.getvalue()) == is_terminal
    assert screen.getvalue().rstrip("\r").rpartition("\r")[2].strip() == ""
