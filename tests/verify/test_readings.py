"""What is read back from a port's outputs: the quantity, its values, and the steps that remain."""

import json

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import verify
from mhc_np.cli import main
from mhc_np.verify import search
from mhc_np.verify.readings import Measurement, pattern
from support.traced_model import CHECKPOINT, Engine, outcome, planted

HOW = {"convention": "plain", "backend": "numpy"}
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 4, 32), np.float32), RNG.standard_normal((12, 32), np.float32)
WEIGHT = RNG.standard_normal((24, 128), np.float32) / 11
BIAS, SCALE = RNG.standard_normal(24, np.float32), np.float32([0.7, 0.4, 0.5])
PARAMS = mhc_np.LayerParams(WEIGHT, BIAS, SCALE)
INPUTS = {"x": X, **PARAMS._asdict()}
DOTS, R = X.reshape(12, -1) @ WEIGHT.T, np.sqrt((X**2).mean((1, 2)) + 1e-6)[:, None]
SCALES = np.repeat(SCALE, [4, 4, 16])
H = mhc_np.layer_pre(X, PARAMS, **HOW)[1]


@pytest.fixture
def no_search(monkeypatch):
    """The names are not looked for, which takes most of the time."""
    monkeypatch.setattr(search, "_MOST_FINDINGS", 0)


def layer(z=SCALES * DOTS / R + BIAS, **changes):
    """The only fault of a layer with these logits, whose coefficients are then changed."""
    h = mhc_np.constrain(z, **HOW)._replace(**changes)
    x_next = h.res @ X + h.post[..., None] * Y[:, None]
    outputs = {"u": (h.pre[..., None] * X).sum(1), "x_next": x_next}
    (fault,) = verify.compare("layer", INPUTS | {"y": Y}, outputs, convention="plain").faults
    return fault


def assert_reads(fault, quantity, got, want, rtol=1e-3):
    """Each reading is of that quantity, and has its values at the place that it names."""
    assert {reading.quantity for reading in fault.readings} == {quantity}, fault
    for reading in fault.readings:
        at = tuple(int(part.split()[-1]) for part in reading.where.split(", "))
        assert (reading.got, reading.want) == pytest.approx((got[at], want[at]), rtol, 1e-5)


@pytest.mark.usefixtures("no_search")
class TestForward:
    def test_a_gate(self):
        fault = layer(post=H.post**2)
        assert_reads(fault, "h_post", H.post**2, H.post)
        assert fault.steps == ("post_gate", "mix")

    def test_a_matrix_that_sinkhorn_cannot_give(self):
        res = H.res * np.float32([1, 2, 3, 4])
        fault = layer(res=res)
        assert_reads(fault, "h_res", res, H.res)
        assert fault.steps == ("residual", "mix")

    def test_the_norm(self):
        r = np.abs(X).mean((1, 2))[:, None]
        fault = layer(SCALES * DOTS / r + BIAS)
        assert_reads(fault, "r", r[:, 0], R[:, 0])
        assert fault.steps == ("projection", "norm")

    def test_the_scale(self):
        assert_reads(layer(SCALES**2 * DOTS / R + BIAS), "scale", SCALE**2, SCALE)

    def test_the_bias(self):
        fault = layer(SCALES * (DOTS / R + BIAS))
        assert_reads(fault, "bias", SCALES * BIAS, BIAS)
        assert fault.steps == ("logits",)

    def test_the_projection(self):
        z = SCALES * (X[:, :3].reshape(12, -1) @ WEIGHT[:, :96].T) / R + BIAS
        fault = layer(z)
        assert_reads(fault, "logits", z, SCALES * DOTS / R + BIAS)
        assert fault.steps == ("projection", "norm")

    def test_a_second_fault_hides_neither(self):
        fault = layer(pre=H.pre * 3, post=H.post**2)
        assert {reading.quantity for reading in fault.readings} == {"h_pre", "h_post"}

    def test_a_step_before_the_gates_stays_while_nothing_clears_it(self):
        assert "projection" in layer(post=np.roll(H.post, 1, 0)).steps

    def test_no_coefficient_is_read_where_none_explains_the_output(self):
        u = (H.pre[..., None] * X).sum(1)
        (fault,) = verify.compare("layer_pre", INPUTS, {"u": u**3}, convention="plain").faults
        assert_reads(fault, "u", u**3, u)
        assert fault.steps == ("aggregate",)

    def test_no_coefficient_is_read_from_streams_that_are_copies(self):
        x = X[:, :1].repeat(4, 1)
        outputs = {"u": (H.pre[..., None] ** 2 * x).sum(1)}
        report = verify.compare("aggregate", {"x": x, "h_pre": H.pre}, outputs, convention="plain")
        assert {reading.quantity for reading in report.faults[0].readings} == {"u"}

    def test_bfloat16(self):
        x, y = (array.astype(ml_dtypes.bfloat16) for array in (X, Y))
        inputs = {"x": x, "y": y, "h_post": H.post, "h_res": H.res}
        outputs = {"x_next": mhc_np.layer_post(x, y, H.post**2, H.res, **HOW)}
        (fault,) = verify.compare("layer_post", inputs, outputs, convention="plain").faults
        assert_reads(fault, "h_post", H.post**2, H.post, rtol=0.02)

    def test_an_output_with_one_number_for_each_token(self):
        squares = (X**2).sum((1, 2))
        report = verify.compare(
            "projection", {"x": X, "weight": WEIGHT}, {"squares": squares**2}, convention="plain"
        )
        assert_reads(report.faults[0], "squares", squares**2, squares)


@pytest.mark.usefixtures("no_search")
class TestBackward:
    def gradients(self, tokens=slice(None), factor=1):
        upstream = Y[tokens], mhc_np.Mappings(None, factor * H.pre[tokens], H.res[tokens])
        grad_x, grads = mhc_np.layer_pre_backward(upstream, X[tokens], PARAMS, **HOW)[:2]
        return {"grad_x": grad_x} | {f"grad_{n}": a for n, a in grads._asdict().items()}

    def fault(self, outputs):
        inputs = INPUTS | {"grad_u": Y, "grad_h_post": H.pre, "grad_h_res": H.res}
        (fault,) = verify.compare("layer_pre_backward", inputs, outputs, convention="plain").faults
        return fault

    def test_a_term_of_grad_x(self):
        outputs = self.gradients()
        outputs["grad_x"] += 2 * H.pre[..., None] * Y[:, None]
        fault = self.fault(outputs)
        assert [(r.got, r.want) for r in fault.readings] == [pytest.approx((3, 1), 1e-3)]
        assert fault.steps == ("aggregate",)

    def test_a_gate(self):
        def port(grad_u, grad_post, grad_res, x, *params):
            upstream = grad_u, mhc_np.Mappings(None, grad_post / 2, grad_res)
            grad_x, grads = mhc_np.layer_pre_backward(upstream, x, PARAMS._make(params), **HOW)[:2]
            return grad_x, *grads

        report = verify.check("layer_pre_backward", port, convention="plain", cases=["mild"])
        (fault,) = report.faults
        assert [r.got / r.want for r in fault.readings] == pytest.approx([0.5] * 4, 1e-2)
        assert fault.steps == ("post_gate",)

    def test_grad_x_alone_clears_no_step_behind_the_dots(self):
        fault = self.fault({"grad_x": self.gradients(factor=0.5)["grad_x"]})
        dots = [r.got / r.want for r in fault.readings if r.quantity == "grad_dots"]
        assert dots == pytest.approx([0.5] * 4, 1e-2)
        assert {"projection", "logits", "post_gate"} <= {*fault.steps}

    def test_a_token_that_counts_five_times(self):
        outputs = self.gradients()
        outputs["grad_weight"] += 4 * self.gradients(slice(11, 12))["grad_weight"]
        fault = self.fault(outputs)
        (reading,) = fault.readings
        assert (reading.where, reading.got, reading.want) == ("token 11", pytest.approx(5, 1e-3), 1)
        assert fault.steps == ("projection",)


@pytest.mark.parametrize(
    ("got", "word"),
    [
        (0 * H.res, "0"),
        (H.res**2, "square"),
        (1.5 * H.res, "1.5 times"),
        (H.res + 0.25, "plus 0.25"),
        (H.res.mT, "transposed"),
        (H.res[::-1], "another token"),
        (H.res[:, ::-1], "[12, 13, 14, 15, 8,"),
        (np.sin(H.res + 1), None),
    ],
)
def test_the_simplest_pattern(got, word):
    words = pattern(Measurement("h_res", got, H.res, np.full(got.shape, 1e-6), np.arange(12)))
    assert word in words if word else not words


def test_readings_are_in_the_json_and_in_a_saved_failure(tmp_path, capsys):
    def port(x, y, h_post, h_res):
        return mhc_np.layer_post(x, y, h_post**2, h_res, **HOW)

    report = verify.check("layer_post", port, convention="plain", cases=["mild"])
    readings = report.to_dict()["faults"][0]["readings"]
    assert [own["got"] for own in readings] == pytest.approx(
        [r["want"] ** 2 for r in readings], 1e-4
    )
    report.save(tmp_path / "failure")
    assert main(["verify", str(tmp_path / "failure"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["faults"][0]["readings"] == readings != []


# Whole models.


def mixing(change):
    """An engine whose post step gets `change(k, all x so far, coefficients)`: x and those."""
    seen = []

    def post(self, k, x, y, c):
        seen.append(x)
        x, c = change(k, seen, c)
        return c.res.mT @ x + c.post[..., None] * y[..., None, :]

    return planted(post=post).run("u")


@pytest.mark.parametrize(
    ("change", "layers"),
    [
        (lambda k, xs, c: (xs[-1 - k % 2], c), [1, 3, 5]),
        (lambda k, xs, c: (xs[-1], c._replace(post=c.post[:1])), [0, 1, 2, 3, 4, 5]),
        (lambda k, xs, c: (xs[-1].reshape(2, 5, -1, 4).mT, c), [0, 1, 2, 3, 4, 5]),
    ],
    ids=["the attention's streams", "one sequence's gate", "(C, n)"],
)
def test_wiring_is_named(change, layers):
    report = verify.check_model(mixing(change), CHECKPOINT)
    assert outcome(report) == (layers[0], ["wiring"])
    assert [stage.layer for stage in report.stages if stage.faults] == layers
    assert ("every ffn layer" in str(report)) == (layers == [1, 3, 5])


@pytest.mark.usefixtures("no_search")
def test_a_gate_is_read_against_the_streams_of_the_layer_before():
    trace = mixing(lambda k, xs, c: (xs[-2], c._replace(post=c.post**2)) if k % 2 else (xs[-1], c))
    (fault,) = verify.check_model(trace, CHECKPOINT).faults
    assert {reading.quantity for reading in fault.readings} == {"h_post"}
    assert all(r.got == pytest.approx(r.want**2, 1e-3) for r in fault.readings)


@pytest.mark.usefixtures("no_search")
def test_it_says_when_the_first_token_alone_is_right():
    factors = np.float32([1, 2, 3, 4, 5])[:, None]
    trace = mixing(lambda k, xs, c: (xs[-1], c._replace(post=factors * c.post)))
    assert "first token" in verify.check_model(trace, CHECKPOINT).faults[0].message


@pytest.mark.usefixtures("no_search")
@pytest.mark.parametrize("drift", [0.03, 3])
def test_an_older_checkpoint_is_suggested_if_every_layer_is_a_little_off(drift):
    noise = 1 + drift * np.random.default_rng(1).standard_normal((24, 96), np.float32)
    layers = [layer._replace(weight=noise * layer.weight) for layer in CHECKPOINT.layers]
    report = verify.check_model(Engine(CHECKPOINT._replace(layers=layers)).run("u"), CHECKPOINT)
    assert any("older" in note for note in report.notes) == (drift < 1)


def with_drafts(dtype=np.float32):
    trace = Engine(CHECKPOINT, dtype).run("u")
    leaving = [*(trace[f"layers.{k}.x"] for k in range(1, 6)), trace["exit.x"]]
    means = {f"layers.{k}.mean_next": x.sum(-2) / dtype(4) for k, x in enumerate(leaving)}
    return trace | means | {"exit.draft_x": trace["exit.x"].reshape(2, 5, -1)}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_what_a_draft_receives_passes(dtype):
    report = verify.check_model(with_drafts(dtype), CHECKPOINT, strict=True)
    assert report.passed, report


@pytest.mark.parametrize(
    ("key", "make", "expected"),
    [
        (
            "layers.2.mean_next",
            lambda t: t["layers.2.y"] + t["layers.2.x"].mean(-2),
            (2, ["wiring"]),
        ),
        ("layers.2.mean_next", lambda t: t["layers.2.mean_next"] * 1.0001, (2, ["unknown"])),
        ("layers.2.mean_next", lambda t: t["layers.2.mean_next"] * np.nan, (2, ["unknown"])),
        ("exit.draft_x", lambda t: t["layers.5.x"], ("exit", ["wiring"])),
        ("exit.draft_x", lambda t: t["exit.x"].mT.reshape(2, 5, -1), ("exit", ["wiring"])),
    ],
)
def test_a_wrong_input_of_a_draft_fails(key, make, expected):
    trace = with_drafts()
    report = verify.check_model(trace | {key: make(trace)}, CHECKPOINT)
    assert outcome(report) == expected
    assert [reading.quantity for reading in report.faults[0].readings] == [key.split(".")[-1]]


def test_a_mean_whose_streams_are_not_traced_is_not_checked():
    trace = {key: array for key, array in with_drafts().items() if "exit" not in key}
    assert any("5.mean_next" in own for own in verify.check_model(trace, CHECKPOINT).not_checked)


@pytest.mark.parametrize("tokens", [(12,), (2, 6)])
def test_a_recorded_gate_does_not_explain_itself(tokens):
    trace = Engine(CHECKPOINT, tokens=tokens, post_scale=1).run("u", "h_post")
    assert outcome(verify.check_model(trace, CHECKPOINT)) == (0, ["post_scale"])
