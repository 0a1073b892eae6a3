"""What it takes to pass: everything checked, most tokens judged, and a chance to have failed."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import CONVENTIONS, verify
from support.own_port import own_port
from support.ports import NumpyPort
from support.table import Inputs
from support.traced_model import CHECKPOINT, Engine, fresh_checkpoint, planted

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)
MILD = {"convention": V4, "cases": ["mild"]}


def names(faults):
    return [fault.name for fault in faults]


def first_line(report):
    return str(report).splitlines()[0]


def layer_pre_inputs(tokens=8):
    inputs = Inputs((tokens,), width=8, dtype=np.float32)
    return {"x": inputs.x(), **inputs.params()._asdict()}


def only_u(*inputs):
    return {"u": PORT.layer_pre(*inputs)[0]}


def of_a_function(**how):
    return verify.check("layer_pre", only_u, **MILD, **how)


def of_a_dump(**how):
    inputs = layer_pre_inputs()
    return verify.compare("layer_pre", inputs, only_u(*inputs.values()), convention=V4, **how)


@pytest.mark.parametrize("report_on", [of_a_function, of_a_dump])
def test_strict_needs_every_output_unless_fewer_are_required(report_on):
    lenient = report_on()
    assert (lenient.passed, lenient.not_checked) == (True, ["h_post", "h_res"])
    assert "h_res" in first_line(lenient)
    assert names(report_on(strict=True).faults) == ["missing_output"]
    assert report_on(strict=True, require=["u"]).passed


@pytest.mark.parametrize("returns_pre", [False, True])
def test_under_a_lag_strict_needs_h_pre(returns_pre):
    fn = NumpyPort(CONVENTIONS["deepseek_v41"], returns_pre=returns_pre).layer_pre
    report = verify.check("layer_pre", fn, convention="deepseek_v41", cases=["mild"], strict=True)
    assert names(report.faults) == ([] if returns_pre else ["missing_output"])


def test_the_first_line_of_a_models_pass_says_what_it_left_out():
    line = first_line(verify.check_model(planted().run(), CHECKPOINT))
    assert ("u of layers 0 to 5" in line, "gradients" in line) == (True, True)


@pytest.mark.parametrize(("padded", "faults"), [(4, []), (5, ["nothing_checked"])])
def test_most_tokens_must_be_judged(padded, faults):
    inputs = layer_pre_inputs()
    inputs["x"][:padded] = np.nan
    outputs = dict(zip(("u", "h_post", "h_res"), PORT.layer_pre(*inputs.values()), strict=True))
    report = verify.compare("layer_pre", inputs, outputs, convention=V4, strict=True)
    assert (names(report.faults), report.coverage.tokens) == (faults, [8 - padded])

    def enter(self, h):
        h.reshape(10, -1)[: padded + 1] = np.nan
        return Engine.enter(self, h)

    assert names(verify.check_model(planted(enter=enter).run("u"), CHECKPOINT).faults) == faults


@pytest.mark.parametrize(
    ("op", "inputs", "outputs"),
    [
        ("aggregate", {"x": (5, 4, 8), "h_pre": (5, 4)}, {"u": (5, 8)}),
        ("projection", {"x": (5, 4, 8), "weight": (24, 32)}, {"dots": (5, 24), "squares": 5}),
        ("sinkhorn_backward", {"grad_h_res": (5, 4, 4), "z": (5, 4, 4)}, {"grad_z": (5, 4, 4)}),
    ],
)
def test_a_dump_of_zeros_checks_nothing(op, inputs, outputs):
    zeros = ({name: np.zeros(s, "f4") for name, s in own.items()} for own in (inputs, outputs))
    assert names(verify.compare(op, *zeros, convention=V4).faults) == ["nothing_checked"]


def test_a_trace_of_zeros_checks_nothing():
    trace = {name: 0 * array for name, array in planted().run("u").items()}
    assert names(verify.check_model(trace, CHECKPOINT).faults) == ["nothing_checked"]


def test_streams_that_are_copies_are_blind_to_the_mixing():
    checkpoint = fresh_checkpoint(weight=0)
    unmixed = planted(
        checkpoint, post=lambda self, k, x, y, c: x + c.post[..., None] * y[..., None, :]
    )
    report = verify.check_model(unmixed.run("u"), checkpoint)
    assert (report.passed, names(report.warnings)) == (True, ["blind"])
    assert {"wiring", "transposed"} <= set(report.blind_to)
    assert json.loads(report.to_json())["blind_to"] == report.blind_to
    assert names(verify.check_model(unmixed.run("u"), checkpoint, strict=True).faults) == ["blind"]
    assert verify.check_model(planted().run("u"), CHECKPOINT).blind_to == []


def test_a_dump_is_blind_only_to_what_its_own_data_hide():
    inputs = Inputs((6,), width=8, dtype=np.float32)
    x, y, h_post, h_res = inputs.x(), inputs.y(), inputs.coefficients(4), inputs.coefficients(4, 4)

    def blind_to(y=y, h_res=h_res):
        given = {"x": x, "y": y, "h_post": h_post, "h_res": h_res}
        outputs = {"x_next": PORT.layer_post(*given.values())}
        return verify.compare("layer_post", given, outputs, convention=V4).blind_to

    assert blind_to() == []
    assert blind_to(y=0 * y) == ["post_scale"]
    assert blind_to(h_res=h_res + h_res.mT) == ["transposed"]


@pytest.mark.parametrize("factor", [1, 0])
def test_each_gradient_must_have_been_able_to_fail(factor):
    inputs = layer_pre_inputs() | {"y": Inputs((8,), width=8, dtype=np.float32).y()}
    inputs["scale"] = factor * inputs["scale"]  # at 0, so is grad_weight
    x, y, params = inputs["x"], inputs["y"], [inputs[name] for name in ("weight", "bias", "scale")]
    upstream = {"grad_u": y[::-1], "grad_x_next": x[::-1]}
    gradients = own_port("layer_backward", V4, "numpy")(*upstream.values(), x, y, *params)
    outputs = dict(zip(["grad_x", "grad_y", "grad_weight"], gradients[:3], strict=True))
    report = verify.compare("layer_backward", upstream | inputs, outputs, convention=V4)
    assert (report.passed, "zero_gradient" in report.blind_to) == (True, factor == 0)


def test_a_rounding_that_hides_one_iteration_does_not_pass_strict():
    checkpoint = fresh_checkpoint()
    trace = Engine(checkpoint, ml_dtypes.bfloat16, iterations=1).run("u")
    report = verify.check_model(trace, checkpoint, rounding=["coefficients"], strict=True)
    assert (report.passed, "iterations" in report.blind_to) == (False, True)


def test_no_rounding_is_advised_for_one_wrong_entry():
    inputs = layer_pre_inputs()
    h_post = PORT.layer_pre(*inputs.values())[1]
    h_post.flat[h_post.argmin()] *= np.float32(1.0001)
    how = {"inputs": inputs, "outputs": {"h_post": h_post}, "convention": V4}
    assert verify.compare("layer_pre", rounding=["tf32"], **how).passed
    (fault,) = verify.compare("layer_pre", **how).faults
    assert "declare" not in fault.message


def test_one_chosen_case_need_not_show_everything():
    fn = NumpyPort(V4).layer_post
    report = verify.check("layer_post", fn, convention=V4, cases=["tiny_tokens"], strict=True)
    assert (report.passed, report.blind_to) == (True, ["post_scale"])
    assert "post_scale" in str(report)


def through_tanh(mixes, bias, scale, slip=1):
    z = mixes * np.repeat(scale, [4, 4, 16]) + bias
    gates = np.float32(0.5) * np.tanh(z[:, :8] / 2) + np.float32(0.5)
    h_res = PORT.sinkhorn(z[:, 8:].reshape(-1, 4, 4))
    return gates[:, :4] + np.float32(1e-6), 2 * gates[:, 4:] ** np.float32(slip), h_res


def test_a_rounding_that_cannot_be_replayed_is_advised_only_if_the_port_then_passes():
    how = {"convention": V4, "level": "quick"}
    (fault,) = verify.check("split_sinkhorn", through_tanh, **how).faults
    assert fault.message.endswith('"tanh_sigmoid"')
    assert verify.check("split_sinkhorn", through_tanh, rounding=["tanh_sigmoid"], **how).passed
    report = verify.check("split_sinkhorn", lambda *a: through_tanh(*a, slip=1.01), **how)
    assert (report.passed, "tanh_sigmoid" in str(report)) == (False, False)


def test_a_report_that_was_pickled_before_blind_to_still_prints():
    report = verify.check("sinkhorn", PORT.sinkhorn, **MILD)
    del report.blind_to
    assert pickle.loads(pickle.dumps(report)).to_dict()["blind_to"] == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_report_keeps_every_key_of_each_version(version):
    stored = json.loads((Path(__file__).parents[1] / f"data/reports-v{version}.json").read_text())
    of_an_op = verify.check("sinkhorn", lambda z: mhc_np.sinkhorn(z, backend="numpy").mT, **MILD)
    reports = of_an_op, verify.check_model(Engine(CHECKPOINT, iterations=2).run(), CHECKPOINT)
    for old, new in zip(stored, (report.to_dict() for report in reports), strict=True):
        assert (old["format"], old["version"]) == (new["format"], version)
        for part in (lambda d: d, lambda d: d["convention"], lambda d: d["faults"][0]):
            assert part(old).keys() <= part(new).keys()
