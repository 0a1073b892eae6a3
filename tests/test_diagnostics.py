import json

import numpy as np
import pytest

import mhc_np
from mhc_np import diagnostics
from mhc_np.cli import main
from support import models
from support.compare import assert_close
from support.table import Inputs


def test_row_and_column_errors_are_separate():
    h_res = [[0.5, 0.2], [0.5, 0.9]]
    assert diagnostics.row_error(h_res) == pytest.approx(0.4)
    assert diagnostics.column_error(h_res) == pytest.approx(0.1)


@pytest.mark.parametrize("convention", ["plain", "paper", "deepseek_v4"])
def test_iterations_needed_is_the_first_count_that_is_enough(convention, rng):
    z = rng.standard_normal((30, 4, 4)) * rng.uniform(0, 4, (30, 1, 1))
    results = np.array([mhc_np.sinkhorn(z, k, convention=convention) for k in range(1, 41)])
    enough = (np.abs(np.dstack([results.sum(-1), results.sum(-2)]) - 1) <= 1e-4).all(-1)
    want = np.where(enough.any(0), enough.argmax(0) + 1, np.inf)
    assert 0 < np.isinf(want).sum() < 20
    z[0, 0, 0] = want[0] = np.nan
    got = diagnostics.iterations_needed(z, 1e-4, limit=40, convention=convention)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("convention", ["plain", "deepseek_v4"])
def test_gains_are_what_ones_become_through_the_layers(convention, rng):
    matrices = [rng.standard_normal(shape) for shape in [(5, 3, 3), (3, 3), (5, 3, 3)]]
    ones, nothing = np.ones((5, 3, 1)), (np.zeros((5, 1)), np.zeros(3))

    def forward(layers):
        x = ones
        for h_res in layers:
            x = mhc_np.layer_post(x, *nothing, h_res, convention=convention)
        return np.abs(x).max(1).mean()

    def backward(layers):
        grad = ones
        for h_res in reversed(layers):
            grad = mhc_np.layer_post_backward(grad, ones, *nothing, h_res, convention=convention)[0]
        return np.abs(grad).max(1).mean()

    want = [
        np.array([through(matrices[k * alone : k + 1]) for k in range(3)])
        for alone in (1, 0)
        for through in (forward, backward)
    ]
    assert_close(diagnostics.gains(matrices, convention=convention), want, 1e-14)
    want[2:] = [np.array([way(matrices[k:]) for k in range(3)]) for way in (forward, backward)]
    assert_close(diagnostics.gains(matrices, convention=convention, to_end=True), want, 1e-14)


@pytest.mark.parametrize("convention", ["plain", "deepseek_v4"])
@pytest.mark.parametrize("to_end", [False, True])
def test_the_spectral_norm_is_the_most_that_the_layers_lengthen(convention, to_end, rng):
    matrices, want = rng.standard_normal((4, 5, 3, 3)), []
    for k in range(4):
        x = np.tile(np.eye(3), (5, 1, 1))  # each channel is a unit vector over the streams
        for h_res in matrices[k:] if to_end else matrices[: k + 1]:
            x = mhc_np.layer_post(x, 0 * x[:, 0], [0] * 3, h_res, convention=convention)
        want.append(np.sqrt(np.linalg.eigvalsh(x @ x.mT)[:, -1]).mean())
    got = diagnostics.spectral_norms(matrices, convention=convention, to_end=to_end)
    assert_close(got, np.array(want), 1e-13)


def test_spectral_norms_of_one_stream_of_nan_and_of_bad_arguments():
    got = diagnostics.spectral_norms([[[-2]], [[3]], [[np.nan]]], convention="plain")
    np.testing.assert_array_equal(got, [2, 6, np.nan])
    with pytest.raises(ValueError, match="matrices: expected"):
        diagnostics.spectral_norms([], convention="plain")
    with pytest.raises(TypeError, match="to_end: expected True or False"):
        diagnostics.gains([np.eye(2)], convention="plain", to_end="no")


@pytest.mark.parametrize(
    "h_res", [[], [np.eye(2), np.eye(3)], [np.ones((k, 2, 2)) for k in (2, 3)]]
)
def test_gains_of_layers_that_do_not_fit_are_refused(h_res):
    with pytest.raises(ValueError, match="h_res: expected"):
        diagnostics.gains(h_res, convention="plain")


@pytest.mark.parametrize("convention", ["plain", "deepseek_v4"])
def test_the_second_singular_value_is_what_survives_of_a_difference(convention, rng):
    matrices = mhc_np.project_birkhoff(2 * rng.standard_normal((5, 4, 4)))
    differences, want = np.eye(4) - 1 / 4, []  # as streams of width 4, whose mean is 0
    for h_res in matrices:
        differences = mhc_np.layer_post(differences, [0] * 4, [0] * 4, h_res, convention=convention)
        want.append(np.sqrt(np.linalg.eigvalsh(differences @ differences.T)[-1]))
    got = diagnostics.second_singular_values(matrices, convention=convention)
    assert_close(got, np.array(want), 1e-12)


@pytest.mark.parametrize("h_res", [[[1.0]], [[np.nan, 0], [0, 1]], [[np.inf, 0], [0, 1]]])
def test_a_second_singular_value_that_does_not_exist_is_nan(h_res):
    assert np.isnan(diagnostics.second_singular_values([h_res], convention="plain")).all()


def test_saturation_is_judged_on_the_sigmoid():
    rules = mhc_np.Convention(pre_eps=0.1, post_scale=3)
    mappings = mhc_np.constrain([-5, -4, 4, 5, 5, 4, 0, -5] + [0] * 16, convention=rules)
    pre, post = diagnostics.saturated_gates(mappings, convention=rules)
    assert pre.tolist() == post.tolist() == [True, False, False, True]


def test_stream_distances_tell_copies_from_unrelated_streams(rng):
    x = 7 * rng.standard_normal((50, 3, 200))
    x[:, 2] = x[:, 0]
    want = np.sqrt(2) * np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    np.testing.assert_allclose(diagnostics.stream_distances(x), want, rtol=0.03)
    assert not diagnostics.stream_distances(0 * x).any()


def test_trace_records_each_layer():
    inputs = Inputs()
    h, layers = inputs.y(), [inputs.static_params(), inputs.params()]
    first, second = diagnostics.trace(h, layers, [np.tanh] * 2, convention="glm5")
    x = mhc_np.layer(mhc_np.expand(h, 4), layers[0], np.tanh, convention="glm5")
    assert_close(first.distances, diagnostics.stream_distances(x), 1e-14)
    assert_close(second.mappings, mhc_np.layer_pre(x, layers[1], convention="glm5")[1], 1e-14)
    for trace in (first, second):
        assert_close(mhc_np.sinkhorn(trace.res_logits, convention="glm5"), trace.mappings.res, 0)


@pytest.fixture
def checkpoint(tmp_path):
    np.savez(tmp_path / "model.npz", **models.tensors())
    models.write_config(tmp_path)
    return tmp_path


def write_biases(checkpoint, bias):
    """Every layer gets this bias, and all else is 0."""
    tensors = {name: np.zeros_like(array) for name, array in models.tensors().items()}
    for name in tensors:
        if name.startswith("layers") and name.endswith("base"):
            tensors[name][:] = bias
    np.savez(checkpoint / "model.npz", **tensors)


def test_inspect_prints_each_layer_and_draws(checkpoint, capsys):
    assert main(["inspect", str(checkpoint), "--plot", str(checkpoint / "a.png")]) == 0
    output = capsys.readouterr().out
    for part in ("deepseek_v4", "synthetic", "0.attn", "1.ffn", "never diverge: none"):
        assert part in output
    assert (checkpoint / "a.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_finds_planted_trouble(checkpoint, capsys):
    write_biases(checkpoint, [-9, 0, 0, 0, 0, 0, 1, 2, *2 * np.eye(4).ravel()])
    assert main(["inspect", str(checkpoint), "--json", "--set", "residual=unconstrained"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["never_diverge"] == [[0, 1]]
    assert [layer["composite_forward_gain"] for layer in report["layers"]] == [2, 4, 8, 16]
    last = report["layers"][-1]
    assert (last["row_error"], last["saturated_pre"], last["saturated_post"]) == (1, 0.25, 0)


def test_inspect_sees_signed_matrices_amplify_while_the_gain_stays_at_one(checkpoint, capsys):
    write_biases(checkpoint, [0] * 8 + [*(3 * np.eye(4) - 0.5).ravel()])
    flags = ["inspect", str(checkpoint), "--set", "residual=unconstrained"]
    assert main([*flags, "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert [layer["composite_forward_gain"] for layer in layers] == [1] * 4
    assert [layer["composite_spectral_norm"] for layer in layers] == pytest.approx([3, 9, 27, 81])
    assert main(flags) == 0
    assert " 81 " in capsys.readouterr().out


def test_inspect_sees_streams_collapse_while_the_gain_stays_at_one(checkpoint, capsys):
    mostly_mean = np.log(0.1 * np.eye(4) + 0.9 / 4)  # keeps a tenth of any difference
    write_biases(checkpoint, [0] * 4 + [np.log(3)] * 4 + [*mostly_mean.ravel()])
    assert main(["inspect", str(checkpoint), "--json"]) == 0
    for k, layer in enumerate(json.loads(capsys.readouterr().out)["layers"], 1):
        assert layer["composite_forward_gain"] == pytest.approx(1, abs=1e-4)
        assert layer["composite_second_singular_value"] == pytest.approx(0.1**k, rel=1e-3)
        assert layer["mean_h_pre"] + layer["mean_h_post"] == pytest.approx(
            [0.5] * 4 + [1.5] * 4, 1e-5
        )
    assert main(["inspect", str(checkpoint)]) == 0
    assert "less than 1% of any difference" in capsys.readouterr().out


@pytest.mark.parametrize("kept", [(0, 1, 2, 3), (1, 3)])
def test_inspect_measures_the_streams_of_a_trace(kept, checkpoint, rng, capsys):
    layers, _, convention = mhc_np.load_checkpoint(checkpoint)
    x, trace, means = 1 + rng.standard_normal((2, 20, 4, 6)), {}, []
    for k, params in enumerate(layers):
        u, h = mhc_np.layer_pre(x, params, convention=convention)
        trace |= {f"layers.{k}.x": x, f"layers.{k}.y": np.tanh(u)} if k in kept else {}
        x = mhc_np.layer_post(x, np.tanh(u), h.post, h.res, convention=convention)
        closest = np.sort(diagnostics.stream_distances(x).ravel())[4]
        means.append([*h.pre.mean((0, 1)), *h.post.mean((0, 1)), closest])
    np.savez(path := checkpoint / "trace.npz", **trace)
    flags = ["inspect", str(checkpoint), "--trace", str(path)]

    assert main([*flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens"], "synthetic" in report["note"]) == (40, False)
    for k, row in zip(kept, report["layers"], strict=True):
        got = [*row["mean_h_pre"], *row["mean_h_post"], row["closest_streams"]]
        assert got == pytest.approx(means[k], 1e-6)
    assert (row["name"], row["composite_forward_gain"] is None) == ("1.ffn", len(kept) == 2)
    assert main([*flags, "--tokens", "7"]) == 0
    assert "7 tokens" in capsys.readouterr().out

    for wrong, message in [
        ({"layers.9.x": x, "layers.9.y": u}, "has layer 9"),
        ({"layers.3.x": x.reshape(2, 20, 2, 12)}, "expected 4 streams of width 6"),
    ]:
        np.savez(path, **trace | wrong)
        assert main(flags) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot", "a.txt"], "plot: expected"),
        (["--set", "iterations"], "FIELD=VALUE"),
        (["--set", "rounds=3"], "got 'rounds'"),
        (["--set", "eps=small"], "eps: expected a number"),
    ],
)
def test_inspect_refuses_bad_flags(flags, message, checkpoint, capsys):
    assert main(["inspect", str(checkpoint), *flags]) == 2
    assert message in capsys.readouterr().err
