"""`check_model` on runs as real engines make them: no bug may pass, and no right run may fail."""

import json
import runpy
from pathlib import Path
from unittest import mock

import gguf
import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import verify
from mhc_np.cli import main
from mhc_np.files.tensors import StoredTensor
from mhc_np.relatives import gated_pre, gated_pre_backward
from support.traced_model import (
    ALL,
    CHECKPOINT,
    Engine,
    failing_layers,
    outcome,
    planted,
    random_checkpoint,
    save_checkpoint,
)

DATA = Path(__file__).parents[1] / "data"
BF16 = ml_dtypes.bfloat16
LAGGED = random_checkpoint("deepseek_v41")
DTYPES = pytest.mark.parametrize("dtype", [np.float32, BF16])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def without(trace, *names):
    return {name: array for name, array in trace.items() if name not in names}


def failing(report):
    return [stage.layer for stage in report.stages if stage.status == "failed"]


# What was not checked, and what is no padding.


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["exit.out"], "the exit"),
        (["layers.2.u"], "u of layer 2"),
        (["layers.5.x", "layers.5.y", "layers.5.u"], "layer 5"),
        (["input"], None),
    ],
)
def test_strict_needs_every_u_every_layer_and_the_exit(names, words):
    trace = without(planted().run("u"), *names)
    assert verify.check_model(trace, CHECKPOINT).passed
    faults = verify.check_model(trace, CHECKPOINT, strict=True).faults
    assert [fault.name for fault in faults] == ["missing_output"] * bool(words)
    assert all(words in fault.message for fault in faults)


@pytest.mark.parametrize("extras", [("u",), ("u", "x_next")])
def test_nan_that_arises_in_a_layer_is_no_padding(extras):
    trace = Engine(CHECKPOINT, tokens=(16,)).run(*extras)
    names = list(trace)
    for name in set(names[names.index("layers.3.y") :]):
        trace[name] = np.where(np.arange(16) > 0, np.nan, trace[name].T).T.astype("f4")
    report = verify.check_model(trace, CHECKPOINT)
    assert (outcome(report), failing(report)) == ((3, ["undefined"]), [3])
    assert "15 tokens" in report.faults[0].message


def test_nan_that_arises_in_layers_that_are_not_traced_is_no_padding():
    trace = {name: a for name, a in planted().run().items() if not name.startswith("layers.2")}
    trace["layers.3.x"][0, 0] = np.nan
    assert outcome(verify.check_model(trace, CHECKPOINT)) == (3, ["undefined"])


def test_coverage_counts_the_tokens_that_were_judged():
    def padded(self, h):
        h[0] = np.nan
        return Engine.enter(self, h)

    report = verify.check_model(planted(enter=padded).run("u"), CHECKPOINT)
    assert "covered: 5 of 10 tokens\n" in str(report)
    assert {stage.tokens for stage in report.stages} == {5}


# Streams that are changed on purpose.


def with_engram(checkpoint, before, **methods):
    def hand_over(self, k, x, x_next):
        return x_next + np.sin(x_next) if k + 1 == before else x_next

    return planted(checkpoint, hand_over=hand_over, **methods)


@pytest.mark.parametrize("extras", [slow(("u",)), ALL])
def test_changed_streams_pass_if_declared_and_the_layers_around_are_still_checked(extras):
    trace = with_engram(LAGGED, 2).run(*extras)
    undeclared = verify.check_model(trace, LAGGED)
    assert (undeclared.layer, "changed_at" in str(undeclared)) == (1, True)
    report = verify.check_model(trace, LAGGED, changed_at=[2])
    report.raise_if_failed()
    strict = verify.check_model(trace, LAGGED, changed_at=[2], strict=True)
    assert strict.passed == ("x_next" in extras)
    assert "the change of the streams before layer 2" in report.not_checked
    assert ("x_next of layer 1" in report.not_checked) == ("x_next" not in extras)
    for k in (1, 2):
        scaled = trace | {f"layers.{k}.u": 1.02 * trace[f"layers.{k}.u"]}
        assert failing_layers(scaled, LAGGED, changed_at=[2]) == [k]


@pytest.mark.parametrize(
    ("config", "before"),
    [
        ({"model_type": "deepseek_v41", "engram_layer_ids": [1]}, 2),
        ({"model_type": "hy_v4_flash", "engram_layer_ids": [1, 3]}, 4),
        ({"model_type": "openpangu_v2", "block_post_layernorm_idx": [0]}, 2),
        ({"model_type": "openpangu_v2", "block_post_layernorm_idx": [2]}, 6),
    ],
)
def test_a_config_says_where_the_streams_change(config, before, tmp_path):
    named = {"deepseek_v41": "deepseek_v41", "hy_v4_flash": "hy4", "openpangu_v2": "deepseek_v4"}
    path = save_checkpoint(tmp_path, random_checkpoint(named[config["model_type"]]), **config)
    checkpoint = mhc_np.load_checkpoint(path)
    verify.check_model(with_engram(checkpoint, before).run(*ALL[:2]), path).raise_if_failed()
    report = verify.check_model(with_engram(checkpoint, 3).run("u", "x_next"), path)
    assert outcome(report) == (2, ["wiring"])
    assert "the streams were to be changed before" in report.notes[0]


@pytest.mark.parametrize(
    ("value", "error"), [([7], ValueError), ([-1], ValueError), ("a", TypeError)]
)
def test_changed_at_takes_only_layers(value, error):
    with pytest.raises(error, match="changed_at: expected"):
        verify.check_model(planted().run(), CHECKPOINT, changed_at=value)


# llama.cpp.


@pytest.mark.parametrize("name", ["deepseek41_f32", "deepseek4_f16", "deepseek4_q8_0"])
def test_a_real_llama_cpp_passes_and_fails_once_a_u_is_scaled(name):
    model, trace = (DATA / "llama_cpp" / f"{name}{suffix}" for suffix in (".gguf", ".npz"))
    verify.check_model(trace, model, rounding=["ggml"]).raise_if_failed()
    undeclared = verify.check_model(trace, model)
    assert undeclared.passed == name.endswith("f32")
    assert all(fault.message.endswith('"ggml"') for fault in undeclared.faults)
    with np.load(trace) as arrays:
        scaled = {**arrays, "layers.0.ffn.u": 1.02 * arrays["layers.0.ffn.u"]}
    assert failing_layers(scaled, model, rounding=["ggml"]) == [1]


@pytest.mark.parametrize("name", ["deepseek41_f32", "deepseek4_q8_0"])
def test_the_guides_recipe_makes_a_trace_of_llama_cpps_tensors(name, tmp_path):
    model, theirs = (
        DATA / "llama_cpp" / f"{name}.gguf",
        {"exit.x": "h_nextn", "exit.out": "hc_head"},
    )
    theirs |= {"layers.0.attn.x": "hc_init", "layers.1.attn.x": "engram_out-1"}
    for i in range(2):
        names = ["hc_attn_pre", "attn_out", "hc_attn_post", "hc_ffn_pre", "ffn_out"]
        ours = ["attn.u", "attn.y", "ffn.x", "ffn.u", "ffn.y"]
        theirs |= {f"layers.{i}.{a}": f"{b}-{i}" for a, b in zip(ours, names, strict=True)}
    with np.load(model.with_suffix(".npz")) as arrays:
        for key, array in arrays.items():
            array[-1 if key == "exit.out" else slice(None)].tofile(tmp_path / f"{theirs[key]}.bin")
    recipe = runpy.run_path(str(DATA.parents[1] / "docs" / "examples" / "llama_cpp_trace.py"))
    report = verify.check_model(recipe["trace_of"](tmp_path, model), model, rounding=["ggml"])
    assert [stage.status for stage in report.stages] == ["passed"] * (4 if "41" in name else 3)


def through(kind):
    kind = gguf.GGMLQuantizationType[kind]
    return lambda values: gguf.dequantize(gguf.quantize(values, kind), kind)


def through_q8_k(values):
    blocks = values.reshape(-1, 256)
    factor = np.float32(127) / np.abs(blocks).max(1, keepdims=True)
    return (np.rint(blocks * factor) / factor).reshape(values.shape)


def like_ggml(checkpoint, narrow):
    """An engine that passes v / r of layer k through narrow[k]."""

    def logits(self, k, x):
        weight, bias, scale = self.layers[k]
        v = x.reshape(*x.shape[:-2], -1)
        v = narrow[k](
            v / np.sqrt((v * v).mean(-1, keepdims=True) + np.float32(self.rules.norm_eps))
        )
        return v @ weight.T * np.repeat(scale, [4, 4, 16]) + bias

    return planted(checkpoint, logits=logits)


def test_each_layer_of_a_gguf_file_is_held_to_its_own_weights_type(tmp_path, rng):
    types, writer = (
        ["BF16", "Q4_K", "F32", "Q8_0"],
        gguf.GGUFWriter(tmp_path / "m.gguf", "glm5next"),
    )
    for k, (weight, bias, scale) in enumerate(random_checkpoint("glm5", 4, width=64).layers):
        name, kind = (
            f"blk.{k // 2}.hc_{['attn', 'ffn'][k % 2]}",
            gguf.GGMLQuantizationType[types[k]],
        )
        if types[k] == "Q4_K":  # which the package reads and cannot write: two scales, then bits
            packed = rng.integers(256, size=(24, 144), dtype=np.uint8)
            packed[:, :4] = np.array([2e-4, 15e-4], np.float16).view(np.uint8)
        else:
            packed = gguf.quantize(weight, kind)
        writer.add_tensor(f"{name}_fn.weight", packed, raw_dtype=kind)
        writer.add_tensor(f"{name}_base.weight", bias)
        writer.add_tensor(f"{name}_scale.weight", scale)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    checkpoint = mhc_np.load_checkpoint(tmp_path)
    narrow = [through("BF16"), through_q8_k, through("F32"), through("Q8_0")]
    trace = like_ggml(checkpoint, narrow).run("u")
    verify.check_model(trace, tmp_path, rounding=["ggml"], strict=True).raise_if_failed()
    report = verify.check_model(trace, tmp_path)
    assert failing(report) == [0, 1, 3]
    assert all('"ggml"' in fault.message for fault in report.faults)
    trace = like_ggml(checkpoint, [narrow[0], narrow[1], narrow[0], narrow[3]]).run("u")
    assert failing_layers(trace, tmp_path, rounding=["ggml"]) == [2]


@pytest.mark.parametrize(
    ("narrow", "rounding"), [("F32", ["weight:q8_0"]), ("Q8_0", ["weight:q8_0", "ggml"])]
)
def test_a_quantised_weight_is_named_with_what_to_declare(narrow, rounding):
    checkpoint = random_checkpoint("glm5", 2)
    layers = [p._replace(weight=through("Q8_0")(p.weight)) for p in checkpoint.layers]
    trace = like_ggml(checkpoint._replace(layers=layers), [through(narrow)] * 2).run("u")
    report = verify.check_model(trace, checkpoint)
    assert outcome(report) == (0, ["low_precision"])
    assert "quantised to q8_0" in report.faults[0].message
    assert report.faults[0].message.endswith(", ".join(f'"{word}"' for word in rounding))
    assert verify.check_model(trace, checkpoint, rounding=rounding).passed


# An exit for some of the tokens.


@pytest.mark.parametrize("checkpoint", [CHECKPOINT, LAGGED], ids=["head", "lag"])
@pytest.mark.parametrize("names", [["exit.out"], ["exit.out", "exit.x"]])
@pytest.mark.parametrize(
    ("positions", "keys"),
    [
        ([9], {}),
        ([4, 9], {}),
        ([7, 8, 9], {"call": np.array([0] * 8 + [1, 2])}),
        ([6, 2], {"exit.positions": np.array([6, 2])}),
    ],
)
def test_an_exit_for_the_last_tokens_is_checked(positions, keys, names, checkpoint):
    trace = Engine(checkpoint).run("u") | keys
    trace |= {name: np.concatenate(trace[name])[positions] for name in names}
    report = verify.check_model(trace, checkpoint, strict=True)
    assert f"covered: 10 tokens, and {len(positions)} at the exit" in str(report)


def test_a_partial_exit_is_read_as_often_for_many_tokens_as_for_few():
    def reads(tokens):
        trace = Engine(CHECKPOINT, tokens=(tokens,)).run()
        trace = {
            name: array for name, array in trace.items() if name.startswith(("layers.5", "exit"))
        }
        trace |= {name: trace[name][::2] for name in ("exit.x", "exit.out")}
        with mock.patch.object(
            StoredTensor, "read_all", autospec=True, side_effect=read_all
        ) as spy:
            assert verify.check_model(
                trace | {"exit.positions": np.arange(0, tokens, 2)}, CHECKPOINT
            )
        return spy.call_count

    read_all = StoredTensor.read_all
    assert reads(16) == reads(256)


def test_a_partial_exit_fails_if_it_is_another_tokens():
    trace = planted().run("u")
    first = {name: trace[name][0, 0] for name in ("exit.out", "exit.x")}
    assert failing_layers(trace | first, CHECKPOINT) == [5]
    del first["exit.x"]
    assert failing_layers(trace | first, CHECKPOINT) == ["exit"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"exit.out": np.ones((3, 24))}, "the last of each sequence or call"),
        ({"exit.positions": np.array([10])}, "distinct tokens from 0 to 9"),
        ({"call": np.zeros(3)}, "a number for each of 10 tokens"),
        ({"call": np.full(10, 0.5)}, "call: expected integers"),
        ({"exit.out_normed": np.ones((10, 24))}, "Give it as exit.norm_weight"),
        ({"exit.out_normed": np.ones((10, 24)), "exit.norm_weight": np.ones(3)}, r"shape \(24,\)"),
    ],
)
def test_tokens_and_norms_that_make_no_sense_are_refused(keys, words):
    with pytest.raises(ValueError, match=words):
        verify.check_model(planted().run() | keys, CHECKPOINT)


# u after the sublayer's norm.

NORMS = np.random.default_rng(2).uniform(0.5, 1.5, (7, 24)).astype(np.float32)
NORM_NAMES = [f"layers.{k // 2}.{['attn', 'ffn'][k % 2]}_norm.weight" for k in range(6)]


def after_norms(trace, eps, suffix="_normed"):
    """With each norm's weight in the streams' type, as engines hold it."""
    trace = dict(trace)
    for name, weight in zip([*(f"layers.{k}.u" for k in range(6)), "exit.out"], NORMS, strict=True):
        u = trace.pop(name)
        wide = u.astype("f4")
        normed = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + np.float32(eps))
        trace[name + suffix] = normed.astype(u.dtype) * weight.astype(u.dtype)
    return trace


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        ("deepseek_v4", BF16),
        slow("deepseek_v4", np.float32),
        slow("deepseek_v41", BF16),
        slow("deepseek_v41", np.float32),
    ],
)
@pytest.mark.slow
def test_u_after_the_norm_is_judged_with_the_checkpoints_weight(model_type, dtype, tmp_path):
    norms = zip([*NORM_NAMES, "norm.weight"], NORMS, strict=True)
    config = {"model_type": model_type, "rms_norm_eps": 0.1}
    path = save_checkpoint(tmp_path, random_checkpoint(model_type), norms, **config)
    raw = Engine(mhc_np.load_checkpoint(path), dtype).run("u")
    trace = after_norms(raw, 0.1)
    verify.check_model(trace, path, strict=True).raise_if_failed()
    report = verify.check_model(trace | {"layers.3.u_normed": raw["layers.3.u"]}, path)
    assert outcome(report) == (3, ["output_norm"])
    assert "skipped" in report.faults[0].message
    report = verify.check_model(after_norms(raw, 0.1, suffix=""), path)
    assert outcome(report) == (0, ["output_norm"])
    assert "save it as u_normed" in report.faults[0].message


def test_a_trace_may_bring_its_norms_weights_and_a_wrong_u_shows_through_the_norm():
    weights = {f"layers.{k}.norm_weight": NORMS[k] for k in range(6)} | {
        "exit.norm_weight": NORMS[6]
    }
    eps = CHECKPOINT.convention.norm_eps
    assert verify.check_model(
        after_norms(planted().run("u"), eps) | weights, CHECKPOINT, strict=True
    )
    engine = planted(feed=lambda self, k, x, u: x.mean(-2) if k == 2 else u)
    report = verify.check_model(after_norms(engine.run("u"), eps) | weights, CHECKPOINT)
    assert outcome(report) == (2, ["wiring"])


# Reports that must not mislead.


def prefill_and_decoding(dtype, spoil):
    """One call of 8 tokens and three of one, in which `spoil` changes h_res."""

    def post(self, k, x, y, c):
        res = np.concatenate([c.res[:8], spoil(c.res[8:])])
        return Engine.post(self, k, x, y, c._replace(res=res))

    engine = planted(dtype=dtype, post=post)
    engine.tokens = (11,)
    return engine.run("u"), {"call": np.array([0] * 8 + [1, 2, 3])}


@pytest.mark.parametrize(
    ("has_calls", "dtype"),
    [(True, np.float32), (False, BF16), slow(True, BF16), slow(False, np.float32)],
)
@pytest.mark.slow
def test_a_transpose_that_is_missing_only_in_decoding_is_named_so(has_calls, dtype):
    trace, calls = prefill_and_decoding(dtype, lambda res: res.mT)
    (fault,) = verify.check_model(trace | calls if has_calls else trace, CHECKPOINT).faults
    where = "calls 1 to 3" if has_calls else "tokens 8 to 10"
    assert (fault.name, f"; only in {where}" in fault.message) == ("transposed", True)


@pytest.mark.slow
@DTYPES
def test_an_unknown_fault_in_decoding_is_no_tail(dtype):
    trace, _ = prefill_and_decoding(dtype, lambda res: res[:, ::-1])
    report = verify.check_model(trace, CHECKPOINT)
    (fault,) = report.faults
    assert (fault.name, "tokens 8 to 10" in fault.message) == ("unknown", True)


@DTYPES
def test_a_lagged_h_pre_that_is_lost_at_a_pipelines_boundary_is_named(dtype):
    engine = planted(LAGGED, dtype, feed=lambda self, k, x, u: x[..., 0, :] if k == 4 else u)
    report = verify.check_model(engine.run("u"), LAGGED)
    assert outcome(report) == (4, ["pre_lag"])
    assert "is lost" in report.faults[0].message


def test_an_mlp_that_reuses_all_of_the_attentions_coefficients_is_named():
    def logits(self, k, x):
        self.z = self.z if k % 2 else Engine.logits(self, k, x)
        return self.z

    report = verify.check_model(planted(logits=logits).run("u"), CHECKPOINT)
    assert (outcome(report), failing(report)) == ((1, ["wiring"]), [1, 3, 5])


# Other models, and files.


def test_a_draft_model_is_checked_as_a_part_with_its_own_norm(tmp_path):
    draft = random_checkpoint(depth=8)
    draft = draft._replace(layers=draft.layers[6:])
    others = {"norm.weight": NORMS[0], "mtp.0.norm.weight": NORMS[6]}
    for stem, params in zip(["attn", "ffn", "head"], [*draft.layers, draft.head], strict=True):
        others |= {
            f"mtp.0.hc_{stem}_{p}": a for p, a in zip(["fn", "base", "scale"], params, strict=True)
        }
    path = save_checkpoint(tmp_path, CHECKPOINT, others, engram_layer_ids=[1])
    trace = Engine(draft).run("u")
    out = trace.pop("exit.out")
    trace["exit.out_normed"] = NORMS[6] * out / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6)
    report = verify.check_model(trace, path, part="mtp.0", strict=True)
    assert (report.passed, report.not_checked) == (True, ["gradients"])
    np.savez(dump := tmp_path / "trace.npz", **trace)
    assert main(["verify", str(dump), "--checkpoint", path, "--part", "mtp.0", "--strict"]) == 0
    assert failing_layers(without(trace, "exit.out_normed"), path) == [0, 1]
    headless = without(trace, "exit.out_normed"), draft._replace(head=None)
    report = verify.check_model(*headless, strict=True)
    assert (report.passed, "which has no head" in report.not_checked[0]) == (True, True)
    with pytest.raises(ValueError, match="part: expected None with a Checkpoint"):
        verify.check_model(trace, draft, part="mtp.0")


@pytest.mark.parametrize("extras", [(), ("h_post",)])
@pytest.mark.slow
def test_qwen4s_gated_residual_is_checked(extras, tmp_path, rng):
    shapes = {"hc_norm": 32, "input_mix_weight_down": (3, 32), "input_mix_weight_up": (32, 3)}
    modules = [f"layers.{i}.{sub}_hyper_connection" for i in range(2) for sub in ("attn", "mlp")]
    tensors = {
        f"{module}.{name}.weight": rng.standard_normal(shape, "f4")
        for module in [*modules, "hyper_connection_mixer"]
        for name, shape in (shapes | {"block_inject_weight": (4, 32)}).items()
        if "mixer" not in module or name in shapes
    }
    np.savez(tmp_path / "model.npz", **tensors)
    config = {"model_type": "qwen4_exp", "rms_norm_eps": 0.1, "ple_layer_ids": [2]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers, head, _ = mhc_np.load_checkpoint(tmp_path)

    def run(eps=0.1, factor=1):
        x, trace = mhc_np.expand(np.random.default_rng(1).standard_normal((6, 8), "f4"), 4), {}
        for k, params in enumerate(layers):
            x = x + np.sin(x) if k == 2 else x
            u, h_post = gated_pre(x, params, eps)
            own = {"x": x.reshape(6, 32), "u": u, "y": np.cos(u), "h_post": h_post}
            trace |= {f"layers.{k}.{name}": own[name] for name in ("x", "u", "y", *extras)}
            x = trace[f"layers.{k}.x_next"] = x + factor * h_post[..., None] * own["y"][:, None]
        return trace | {"exit.x": x, "exit.out": gated_pre(x, head, eps)[0]}

    verify.check_model(run(), tmp_path, strict=True).raise_if_failed()
    trace = run()
    x, grad_x_next = trace["layers.3.x"].reshape(6, 4, 8), np.cos(trace["exit.x"])
    y, grad_u = trace["layers.3.y"], np.sin(trace["layers.3.u"])
    grad = grad_u, (grad_x_next * y[:, None]).sum(-1)
    grad_x = grad_x_next + gated_pre_backward(grad, x, layers[3], 0.1)[0]
    trace |= {"exit.grad_x": grad_x_next, "layers.3.grad_u": grad_u, "layers.3.grad_x": grad_x}
    report = verify.check_model(trace, tmp_path)
    assert (report.passed, report.not_checked[-1]) == (True, "the parameters' gradients")
    assert failing_layers(trace | {"layers.3.grad_x": grad_x_next}, tmp_path) == [3]
    assert outcome(verify.check_model(run(eps=1e-6), tmp_path)) == (0, ["norm_eps"])
    assert outcome(verify.check_model(run(factor=0), tmp_path)) == (0, ["wiring"])


def test_a_manifest_ignores_nothing_in_silence(tmp_path, capsys):
    path, folder = save_checkpoint(tmp_path, CHECKPOINT), tmp_path / "trace"
    folder.mkdir()
    np.savez(folder / "t.npz", **(trace := planted().run("u")), **{"\x1b[2J": np.ones(1)})
    tensors = {name: {"file": "t.npz"} for name in trace}
    manifest = {"version": 2, "tensors": tensors, "roundng": [], "\x1b[1m": 1, "require": "all"}
    manifest |= {"options": {"iterations": 3}, "names": {"x": "hidden"}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    report = verify.check_model(folder, path)
    assert (report.passed, {warning.name for warning in report.warnings}) == (True, {"unknown_key"})
    assert all(f"'{key}'" in str(report) for key in ("roundng", "require", "options", "names"))
    assert "\x1b" not in str(report) + str(verify.check_model(folder / "t.npz", path))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"strict": True}))
    assert not verify.check_model(folder, path).passed


def test_the_command_is_strict_about_the_exit_and_takes_changed_at(tmp_path):
    path, dump = save_checkpoint(tmp_path, CHECKPOINT), str(tmp_path / "trace.npz")
    np.savez(dump, **without(with_engram(CHECKPOINT, 6).run("u", "x_next"), "exit.out"))
    command = ["verify", dump, "--checkpoint", path]
    assert main(command) == 1
    assert main([*command, "--changed-at", "exit"]) == 0
    assert main([*command, "--changed-at", "exit", "--strict"]) == 1
    assert main(["verify", dump, "--changed-at", "2"]) == 2
