"""`check_model` on a training step, whose gradients are the package's hand-derived ones."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import verify
from support.traced_model import Engine, failing_layers, outcome, random_checkpoint

CHECKPOINT = random_checkpoint(depth=3)
SUMS = "grad_weight", "grad_bias", "grad_scale"


def trained(checkpoint=CHECKPOINT, spoil=lambda k, grads: grads, counted=1, at_exit=1):
    """`spoil` changes the coefficients' gradients. The masks choose the tokens of the parameters'
    gradients, and those that have a loss."""
    engine, rng = Engine(checkpoint, tokens=(2, 6)), np.random.default_rng(3)
    trace, (layers, head, rules) = engine.run("u"), checkpoint
    how, mask = {"convention": rules}, np.float32(counted)[..., None]
    grad = rng.standard_normal(trace["exit.out"].shape, "f4") * np.float32(at_exit)[..., None]
    trace["exit.grad_out"], grad_pre = grad, None
    if rules.exit == "last_pre":
        grad_x, grad_pre = mhc_np.aggregate_backward(grad, trace["exit.x"], engine.mappings[-1].pre)
    else:
        grad_x, _ = mhc_np.collapse_backward(grad, trace["exit.x"], head, **how)
        _, sums = mhc_np.collapse_backward(grad * mask, trace["exit.x"], head, **how)
        trace |= {f"exit.{name}": array for name, array in zip(SUMS, sums or (), strict=False)}
    trace["exit.grad_x"] = grad_x

    for k in reversed(range(len(layers))):
        x, y, c = trace[f"layers.{k}.x"], trace[f"layers.{k}.y"], engine.mappings[k]
        first = np.broadcast_to(np.eye(4, dtype="f4")[0], c.pre.shape)
        lag = {"previous_pre": engine.mappings[k - 1].pre if k else first} if rules.pre_lag else {}
        mixed, grad_y, *coefficients = mhc_np.layer_post_backward(
            grad_x, x, y, c.post, c.res, **how
        )
        grad_u = np.roll(grad_y, 1, -1)  # as if from a sublayer
        grads = spoil(k, mhc_np.Mappings(grad_pre, *coefficients))
        read, _, *previous = mhc_np.layer_pre_backward((grad_u, grads), x, layers[k], **lag, **how)
        grads = mhc_np.Mappings(
            *(g if g is None else (g.T * np.transpose(counted)).T.astype("f4") for g in grads)
        )
        sums = mhc_np.layer_pre_backward((grad_u * mask, grads), x, layers[k], **lag, **how)[1]
        grad_x, grad_pre = mixed + read, previous[0] if previous else None
        own = {"grad_x": grad_x, "grad_y": grad_y, "grad_u": grad_u} | dict(
            zip(SUMS, sums, strict=True)
        )
        trace |= {f"layers.{k}.{name}": array for name, array in own.items()}
    return trace


@pytest.mark.parametrize("convention", ["deepseek_v4", "deepseek_v41", "glm5", "hy4"])
@pytest.mark.slow
def test_right_gradients_pass_and_each_fails_once_it_is_scaled(convention):
    checkpoint = random_checkpoint(convention, depth=3)
    trace = trained(checkpoint)
    report = verify.check_model(trace, checkpoint, strict=True)
    assert (report.passed, report.not_checked) == (True, []), report
    for name in ("layers.1.grad_y", "layers.0.grad_x", *(f"layers.2.{name}" for name in SUMS)):
        scaled = trace | {name: 1.01 * trace[name]}
        assert failing_layers(scaled, checkpoint) == [int(name.split(".")[1])], name


@pytest.mark.slow
def test_a_detached_h_res_is_named():
    report = verify.check_model(
        trained(spoil=lambda k, grads: grads._replace(res=None)), CHECKPOINT
    )
    assert outcome(report) in ((0, ["zero_gradient"]), (1, ["zero_gradient"]))


def test_under_a_lag_a_lost_gradient_of_h_pre_fails_in_the_layer_that_made_it():
    checkpoint = random_checkpoint("deepseek_v41", depth=3)
    trace = trained(checkpoint, lambda k, grads: grads._replace(pre=None) if k == 1 else grads)
    assert failing_layers(trace, checkpoint) == [1]


@pytest.mark.parametrize("chunk", [2**19, 1000], ids=["one chunk", "several"])
@pytest.mark.parametrize(
    ("counted", "keys", "words"),
    [
        (np.arange(12) < 6, {}, "has only part 1 of 2 of the tokens"),
        (np.arange(12) % 6 < 4, {}, "lacks part 3 of 3 of axis 1"),
        (np.arange(12) > 4, {"call": np.arange(12) // 5}, "lacks call 0"),
    ],
)
@pytest.mark.slow
def test_parameter_gradients_that_lack_a_ranks_tokens_are_named(
    counted, keys, words, chunk, monkeypatch
):
    monkeypatch.setattr("mhc_np.verify.recording.CHUNK_VALUES", chunk)
    partial, trace = trained(counted=counted.reshape(2, 6)), trained() | keys
    assert verify.check_model(trace, CHECKPOINT).passed
    trace |= {name: partial[name] for name in partial if name.endswith(SUMS[1:])}
    report = verify.check_model(trace, CHECKPOINT)
    assert outcome(report) == (0, ["missing_tokens"])
    assert f"grad_bias and grad_scale {words}" in report.faults[0].message


@pytest.mark.parametrize("chunk", [pytest.param(2**19, marks=pytest.mark.slow), 1000])
def test_other_wrong_sums_are_not_blamed_on_a_rank(chunk, monkeypatch):
    monkeypatch.setattr("mhc_np.verify.recording.CHUNK_VALUES", chunk)
    trace = trained()
    trace["layers.1.grad_bias"] /= 2
    report = verify.check_model(trace, CHECKPOINT)
    assert outcome(report) == (1, ["unknown"])
    assert " 0.5 " in report.faults[0].message


def test_a_wrong_sum_is_reported_in_a_trace_of_one_token_with_no_token_axis():
    whole = trained()
    trace = {name: array[0, 0] for name, array in whole.items() if not name.endswith(SUMS)}
    trace["layers.1.grad_bias"] = whole["layers.1.grad_bias"]  # which sums over all the tokens
    assert failing_layers(trace, CHECKPOINT) == [1]


def test_gradients_that_cannot_be_judged_are_listed():
    trace = trained()
    del trace["layers.1.grad_u"], trace["layers.2.grad_scale"]
    assert verify.check_model(trace, CHECKPOINT).not_checked == [
        "grad_x, grad_weight and grad_bias of layer 1",
        "grad_scale of layers 1 and 2",
    ]


def test_gradients_in_16_bits_and_an_exit_for_the_last_tokens_pass():
    trace = trained(at_exit=np.tile(np.arange(6) == 5, (2, 1)))
    for name, array in trace.items():
        if name.endswith(SUMS):
            trace[name] = array.astype(ml_dtypes.bfloat16)
        elif name.startswith("exit."):
            trace[name] = array[:, -1]
    report = verify.check_model(trace, CHECKPOINT)
    assert (report.passed, report.not_checked) == (True, []), report


@pytest.mark.parametrize(("key", "name"), [("grad_u", "undefined"), ("grad_x", "unknown")])
def test_nan_in_a_gradient_is_blamed_on_the_layer_where_it_arises(key, name):
    trace = trained()
    trace[f"layers.2.{key}"][0, 3, 0] = np.nan
    for k in (2, 1, 0):  # all that is computed from it
        for own in ("grad_x",) if k == 2 else ("grad_x", "grad_y", "grad_u"):
            trace[f"layers.{k}.{own}"][0, 3] = np.nan
        for own in SUMS if (k, key) != (2, "grad_x") else ():
            trace[f"layers.{k}.{own}"] *= np.nan
    report = verify.check_model(trace, CHECKPOINT)
    assert (outcome(report), "NaN" in report.faults[0].message) == ((2, [name]), True)
    assert [stage.status for stage in report.stages[:2]] == ["passed"] * 2


def test_strict_needs_every_gradient_of_a_trace_that_has_some():
    trace = trained()
    del trace["layers.2.grad_scale"]
    assert outcome(verify.check_model(trace, CHECKPOINT, strict=True)) == (None, ["missing_output"])
