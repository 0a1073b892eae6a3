"""`check_model`, on an engine in which bugs are planted."""

import gc
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import CONVENTIONS, verify
from mhc_np.cli import main
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.judge import Observation
from support.traced_model import (
    ALL,
    CHECKPOINT,
    LAYERS,
    Engine,
    outcome,
    planted,
    post_at,
    random_checkpoint,
    save_checkpoint,
)

SETUPS = pytest.mark.parametrize(
    ("extras", "dtype"),
    [((), ml_dtypes.bfloat16), pytest.param(ALL, np.float32, marks=pytest.mark.slow)],
    ids=["x and y", "all"],
)


def params_at(layer, change):
    return {"params": lambda self, k: change(LAYERS[k]) if k == layer else LAYERS[k]}


def entry(factors):
    return {"enter": lambda self, h: (h[..., None, :] * np.c_[factors]).astype(h.dtype)}


BUGS = {
    "parameters of layer 5": (2, "wrong_parameters", params_at(2, lambda p: LAYERS[5])),
    "bias of layer 0": (
        3,
        "wrong_parameters",
        params_at(3, lambda p: p._replace(bias=LAYERS[0].bias)),
    ),
    "weight were 0": (
        1,
        "missing_parameter",
        params_at(1, lambda p: p._replace(weight=0 * p.weight)),
    ),
    "bias were 0 and the scale were 1": (
        4,
        "missing_parameter",
        params_at(4, lambda p: p._replace(bias=0 * p.bias, scale=p.scale**0)),
    ),
    "init_params": (
        2,
        "missing_parameter",
        params_at(2, lambda p: mhc_np.init_params(4, 24, layer_index=2)._replace(weight=p.weight)),
    ),
    "stored (n·C, m)": (
        2,
        "weight_layout",
        params_at(2, lambda p: p._replace(weight=p.weight.reshape(96, 24).T)),
    ),
    "post step is skipped": (3, "wiring", post_at(3, lambda right, x, y: x)),
    "applied twice": (5, "wiring", post_at(5, lambda right, x, y: right(right(x, y), y))),
    "y is not added": (1, "wiring", post_at(1, lambda right, x, y: right(x, 0 * y))),
    "plain residual": (2, "wiring", post_at(2, lambda right, x, y: x + y[..., None, :])),
    "copies of the first": (
        2,
        "wiring",
        post_at(2, lambda right, x, y: mhc_np.expand(right(x, y)[..., 0, :], 4)),
    ),
    "before the last layer's post step": (
        3,
        "wiring",
        {"read": lambda self, k, x, trace: trace["layers.2.x"] if k == 3 else x},
    ),
    "fed the mean of the streams": (
        3,
        "wiring",
        {"feed": lambda self, k, x, u: x.astype("f4").mean(-2).astype(x.dtype) if k == 3 else u},
    ),
    "reuses the h_post and h_res of the layer before": (
        3,
        "wiring",
        {"post": lambda self, k, x, y, c: Engine.post(self, k, x, y, self.mappings[k - (k == 3)])},
    ),
    "go through the head and are copied afresh": (
        3,
        "wiring",
        {"hand_over": lambda self, k, x, z: self.enter(self.leave(z, None)) if k == 3 else z},
    ),
    "first stream alone": (0, "wiring", entry([1, 0, 0, 0])),
    "divided by n": (0, "wiring", entry([0.25] * 4)),
    "the mean of the streams": (
        "exit",
        "head",
        {"leave": lambda self, x, pre: mhc_np.collapse(x, convention="glm5")},
    ),
    "last layer's h_pre": (
        "exit",
        "head",
        {"leave": lambda self, x, pre: mhc_np.aggregate(x, pre)},
    ),
    "streams reversed": (4, "unknown", post_at(4, lambda right, x, y: right(x, y)[..., ::-1, :])),
}


@SETUPS
@pytest.mark.parametrize("bug", BUGS)
def test_each_bug_is_found_at_its_layer_and_named(bug, extras, dtype):
    layer, name, methods = BUGS[bug]
    extras += ("u",) * ("fed" in bug)
    report = verify.check_model(planted(dtype=dtype, **methods).run(*extras), CHECKPOINT)
    assert outcome(report) == (layer, [name])
    assert [stage.layer for stage in report.stages if stage.status != "passed"] == [layer]


def test_a_failed_layers_arrays_are_freed_without_the_garbage_collector():
    """The collector may not run for many layers, whose arrays would then pile up."""
    trace = planted(**BUGS["streams reversed"][2]).run(*ALL)
    gc.freeze()  # which hides the objects that exist already
    gc.disable()
    try:
        assert not verify.check_model(trace, CHECKPOINT).passed
        assert not [item for item in gc.get_objects() if type(item) in (Observation, Node)]
    finally:
        gc.enable()
        gc.unfreeze()


@pytest.mark.parametrize("extras", [(), ("u",), ("h_post",), ("u", "h_pre"), ALL])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_an_honest_engine_passes(convention, extras):
    checkpoint = random_checkpoint(convention, depth=3)
    dtype = [np.float32, ml_dtypes.bfloat16, np.float16][len(extras) % 3]
    report = verify.check_model(Engine(checkpoint, dtype).run(*extras), checkpoint)
    report.raise_if_failed()
    assert report.layer is None
    assert report.not_checked == ["u of layers 0 to 2"] * ("u" not in extras) + ["gradients"]


def test_two_swapped_layers_are_one_fault_that_says_whose_parameters_each_has():
    swapped = planted(params=lambda self, k: LAYERS[{1: 4, 4: 1}.get(k, k)])
    report = verify.check_model(swapped.run("u"), CHECKPOINT)
    assert outcome(report) == (1, ["wrong_parameters"])
    assert [stage.layer for stage in report.stages if stage.faults] == [1, 4]
    assert "3 after" in report.stages[1].faults[0].message
    assert "3 before" in report.stages[4].faults[0].message


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"transpose": False}, "transposed"),
        ({"iterations": 3}, "iterations"),
        ({"norm_eps": 1e-3}, "norm_eps"),
        ({"pre_lag": True}, "pre_lag"),
    ],
)
@pytest.mark.parametrize("extras", [("u",), ALL])
@pytest.mark.slow
def test_a_fault_in_every_layer_is_reported_once(changes, name, extras):
    report = verify.check_model(Engine(CHECKPOINT, **changes).run(*extras), CHECKPOINT)
    assert outcome(report) in ((0, [name]), (1, [name]))  # layer 0 mixes copies, which hides much
    assert all(stage.faults for stage in report.stages[1:-1])


def test_parameters_of_zeros_cannot_be_told_from_a_plain_residual_and_both_are_offered():
    zeros = mhc_np.LayerParams(*(0 * array for array in LAYERS[0]))
    trace = planted(dtype=ml_dtypes.bfloat16, params=lambda self, k: zeros).run()
    report = verify.check_model(trace, CHECKPOINT)
    assert outcome(report) == (0, ["unknown"])
    assert all(name in report.faults[0].message for name in ("missing_parameter", "wiring"))


def test_different_faults_say_where_they_are():
    methods = params_at(1, lambda p: LAYERS[0]) | post_at(4, lambda right, x, y: x)
    stages = verify.check_model(planted(**methods).run(), CHECKPOINT).stages
    found = {
        stage.layer: [fault.name for fault in stage.faults] for stage in stages if stage.faults
    }
    assert found == {1: ["wrong_parameters"], 4: ["wiring"]}


@pytest.mark.slow
def test_a_fault_with_no_name_is_given_to_every_layer_that_fails():
    checkpoint = random_checkpoint(depth=8, width=4)
    noisy = planted(checkpoint, post=lambda self, *a: Engine.post(self, *a)[..., ::-1, :])
    report = verify.check_model(noisy.run("h_post", "h_res"), checkpoint)
    assert outcome(report) == (0, ["unknown"])
    assert [stage.status for stage in report.stages] == ["failed"] * 8 + ["passed"]
    assert all(stage.faults for stage in report.stages[:-1])


@pytest.mark.slow
def test_under_a_lag_the_next_layer_is_not_blamed_and_a_missing_lag_is_named():
    checkpoint = random_checkpoint("deepseek_v41")
    swapped = planted(checkpoint, params=lambda self, k: checkpoint.layers[4 if k == 2 else k])
    report = verify.check_model(swapped.run(*ALL), checkpoint)
    assert [stage.layer for stage in report.stages if stage.status == "failed"] == [2]
    report = verify.check_model(Engine(checkpoint, pre_lag=False).run("u"), checkpoint)
    assert outcome(report) == (0, ["pre_lag"])
    report = verify.check_model(Engine(checkpoint, exit="mean").run(), checkpoint)
    assert outcome(report) == ("exit", ["head"])


@pytest.mark.parametrize("extras", [(), ALL])
def test_a_result_that_is_lost_between_two_layers(extras):
    lossy = planted(hand_over=lambda self, k, x, x_next: x if k == 3 else x_next)
    assert outcome(verify.check_model(lossy.run(*extras), CHECKPOINT)) == (3, ["wiring"])


@pytest.mark.parametrize("extras", [(), ALL])
def test_layers_that_are_skipped_fail_and_layers_that_are_not_traced_do_not(extras):
    def without(trace, *layers):
        return {k: a for k, a in trace.items() if k.split(".")[1:2] not in [[j] for j in layers]}

    skipping = planted(hand_over=lambda self, k, x, x_next: x if k in (2, 3) else x_next)
    report = verify.check_model(without(skipping.run(*extras), "2", "3"), CHECKPOINT)
    assert outcome(report) == (2, ["wiring"])
    report = verify.check_model(without(planted().run(*extras), "0", "2", "5"), CHECKPOINT)
    report.raise_if_failed()
    assert {"layers 0, 2 and 5", "the entry"} <= set(report.not_checked)


def test_padding_is_left_out_but_a_trace_of_nan_does_not_pass():
    def padded(self, h):
        h[0, 1] = np.nan
        return Engine.enter(self, h)

    report = verify.check_model(planted(enter=padded).run(*ALL), CHECKPOINT)
    assert (report.passed, "1 of 10 tokens" in report.notes[0]) == (True, True)
    trace = planted().run()
    trace["layers.2.y"] = np.nan * trace["layers.2.y"]
    assert outcome(verify.check_model(trace, CHECKPOINT)) == (2, ["undefined"])
    report = verify.check_model(planted(**post_at(1, lambda r, x, y: np.nan * x)).run(), CHECKPOINT)
    assert (report.layer, len(report.faults)) == (1, 1)


def test_one_layer_with_no_output_and_no_tokens_check_nothing():
    trace = planted().run()
    one = {name: trace[name] for name in ("layers.1.x", "layers.1.y")}
    for empty in (one, Engine(CHECKPOINT, tokens=(0,)).run()):
        assert outcome(verify.check_model(empty, CHECKPOINT)) == (None, ["nothing_checked"])


def test_a_fault_in_a_late_chunk_of_tokens_is_found(monkeypatch):
    def spoil(right, x, y):
        x_next = right(x, y)
        x_next[-1, -1] = x[-1, -1]
        return x_next

    monkeypatch.setattr("mhc_np.verify.recording.CHUNK_VALUES", 500)
    report = verify.check_model(planted(**post_at(2, spoil)).run(), CHECKPOINT)
    assert report.layer == 2
    assert report.faults[0].message.endswith("; only in token 9")


def test_undeclared_rounding_is_named_and_declared_rounding_passes():
    def post(self, k, x, y, c):
        rounded = (array.astype(x.dtype) for array in (c.post, c.res))
        return mhc_np.layer_post(x, y, *rounded, convention=self.rules)

    trace = planted(dtype=ml_dtypes.bfloat16, post=post).run()
    assert outcome(verify.check_model(trace, CHECKPOINT)) == (0, ["low_precision"])
    widened = {name: array.astype(np.float32) for name, array in trace.items()}
    assert verify.check_model(widened, CHECKPOINT, dtype="bfloat16", rounding=["coefficients"])


def test_names_by_block_flat_streams_and_a_misspelt_name():
    trace = {}
    for name, array in planted(**params_at(3, lambda p: LAYERS[0])).run().items():
        if name.startswith("layers."):
            _, k, tensor = name.split(".")
            name = f"layers.{int(k) // 2}.{['attn', 'ffn'][int(k) % 2]}.{tensor}"
        trace[name] = array.reshape(10, -1)
    report = verify.check_model(trace | {"layers.0.hres": trace["input"]}, CHECKPOINT)
    assert outcome(report) == (3, ["wrong_parameters"])
    assert [warning.name for warning in report.warnings] == ["unknown_key"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("layers.2.y"), "lacks layers.2.y"),
        (lambda t: t.pop("exit.x"), "lacks exit.x"),
        (lambda t: t.clear(), "expected tensors such as layers.0.x"),
        (lambda t: t.update(version=np.array(4)), "needs a newer mhc-np"),
        (lambda t: t.update({"layers.0.ffn.x": t["input"]}), "both mean layers.1.x"),
        (lambda t: t.update({"layers.6.x": t["exit.x"], "layers.6.y": t["input"]}), "0 to 5"),
        (lambda t: t.update({"layers.3.y": t["input"][:1]}), "at layer 3, y: expected shape"),
        (lambda t: t.update({"layers.0.x": t["exit.x"][..., :5]}), "96 values for each token"),
        (lambda t: t.update({"input": t["input"][:1]}), "expected 10 tokens"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(change, words):
    trace = planted().run()
    change(trace)
    with pytest.raises(ValueError, match=words):
        verify.check_model(trace, CHECKPOINT)


def test_a_transposed_weight_in_a_checkpoint_of_ones_own_is_refused_as_that():
    layers = [params._replace(weight=params.weight.T) for params in LAYERS]
    with pytest.raises(ValueError, match=r"got \(96, 24\): it is transposed"):
        verify.check_model(planted().run(), CHECKPOINT._replace(layers=layers))


def test_ctrl_c_gives_the_layers_so_far():
    class Interrupting(dict):
        def __getitem__(self, name):
            if name == "layers.3.y":
                raise KeyboardInterrupt
            return super().__getitem__(name)

    report = verify.check_model(Interrupting(planted().run()), CHECKPOINT)
    assert (outcome(report), len(report.stages)) == ((None, ["interrupted"]), 3)


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    checkpoint, trace = save_checkpoint(tmp_path, CHECKPOINT), str(tmp_path / "trace.npz")
    command = ["verify", trace, "--checkpoint", checkpoint]
    np.savez(trace, version=1, **Engine(CHECKPOINT, ml_dtypes.bfloat16, iterations=2).run())
    assert main([*command, "--json", "--plot", str(tmp_path / "depth.png")]) == 1
    document = json.loads(capsys.readouterr().out)
    assert (document["format"], document["version"]) == ("mhc-np model report", 2)
    assert (document["layer"], document["faults"][0]["name"]) == (1, "iterations")
    assert (tmp_path / "depth.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, "--set", "iterations=2"]) == 0
    assert verify.check_model(trace, checkpoint).layer == 1
    assert main([*command, "--op", "layer"]) == main(["verify", trace, "--plot", "a.png"]) == 2


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_trace_of_each_version_still_opens(version):
    folder = Path(__file__).parents[1] / "data" / f"trace-v{version}"
    report = verify.check_model(folder / "trace.npz", folder / "model.npz")
    assert (report.passed, report.warnings) == (True, []), report
    assert ("gradients" in report.not_checked) == (version == 1)


@pytest.mark.parametrize("integers", ["int32", "int64", "uint8"])
def test_a_raw_trace_with_integer_calls_and_positions(integers, tmp_path):
    trace = Engine(CHECKPOINT).run()
    trace = {
        key: a.reshape(-1, *a.shape[-(2 if key.endswith(".x") else 1) :])
        for key, a in trace.items()
    }
    tokens = len(trace["exit.x"])
    positions = np.array([1, tokens - 1], integers)
    trace |= {key: trace[key][positions] for key in ("exit.x", "exit.out")}
    trace |= {"exit.positions": positions, "call": (np.arange(tokens) > 1).astype(integers)}
    entries = {}
    for key, array in trace.items():
        array.tofile(tmp_path / f"{key}.bin")
        entries[key] = {"file": f"{key}.bin", "dtype": array.dtype.name, "shape": array.shape}
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 3, "tensors": entries}))
    assert verify.check_model(tmp_path, CHECKPOINT).passed
