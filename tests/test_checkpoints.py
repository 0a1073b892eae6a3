import json
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mhc_np
from mhc_np import CONVENTIONS, adapt_weight, load_checkpoint
from support import models
from support.compare import assert_close, assert_same_bits


def assert_holds(checkpoint, tensors):
    want = [array.astype(np.float32) for array in tensors.values()]
    assert_same_bits((checkpoint.layers, checkpoint.head), want)


def save_shards(folder, tensors, index):
    where = {name: f"part{k % 3}.safetensors" for k, name in enumerate(tensors)}
    for file in set(where.values()):
        save_file({n: tensors[n] for n in tensors if where[n] == file}, folder / file)
    if index:
        where["embed.weight"] = "never-downloaded.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("spelling", [models.DEEPSEEK, models.TRANSFORMERS])
@pytest.mark.parametrize("form", ["mapping", "npz", "compressed", "file", "shards", "index"])
def test_loads_in_running_order(form, spelling, dtype, tmp_path):
    tensors = {name: a.astype(dtype) for name, a in models.tensors(spelling, blocks=11).items()}
    stored = dict(sorted(tensors.items())) | {"embed.weight": np.zeros(3, np.int8)}
    if form in ("file", "shards"):
        stored["scale"] = np.ones((), ml_dtypes.float8_e4m3fn)  # which NumPy cannot be given
    stored |= {f"mtp.0.{name}": a for name, a in models.tensors(spelling, 1, n=2).items()}
    if form == "mapping":
        source = stored
    elif form == "file":
        save_file(stored, source := tmp_path / "model.safetensors")
    elif form in ("npz", "compressed"):
        save = np.savez if form == "npz" else np.savez_compressed
        save(source := str(tmp_path / "model.npz"), **stored, pickled=np.array([{}]))
    else:
        save_shards(source := tmp_path, stored, index=form == "index")
    checkpoint = load_checkpoint(source, convention="deepseek_v4")
    assert_holds(checkpoint, tensors)
    assert checkpoint.convention == CONVENTIONS["deepseek_v4"]


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ({}, CONVENTIONS["deepseek_v4"]),
        (
            {"hc_eps": 1e-4, "rms_norm_eps": 1e-3, "hc_sinkhorn_iters": 7},
            replace(
                CONVENTIONS["deepseek_v4"], eps=1e-4, pre_eps=1e-4, norm_eps=1e-3, iterations=7
            ),
        ),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, CONVENTIONS["deepseek_v41"]),
        (
            {"text_config": {"model_type": "glm5_next_text", "hc_sinkhorn_iters": 3}},
            replace(CONVENTIONS["glm5"], iterations=3),
        ),
    ],
)
def test_the_convention_comes_from_the_config_unless_it_is_given(config, want, tmp_path):
    np.savez(tmp_path / "model.npz", **models.tensors())
    models.write_config(tmp_path, **config)
    assert load_checkpoint(tmp_path).convention == want
    assert (load_checkpoint(tmp_path / "model.npz").head is None) == (want.exit != "head")
    assert load_checkpoint(tmp_path, convention="liger").convention == CONVENTIONS["liger"]


def test_layers_past_the_configs_count_are_left_out(tmp_path):
    np.savez(tmp_path / "model.npz", **models.tensors(blocks=3))
    models.write_config(tmp_path, num_hidden_layers=2)
    assert len(load_checkpoint(tmp_path).layers) == 4


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"layers.1.hc_attn_base": None}, {}, "layers.1.hc_attn_base is missing"),
        ({"hc_head_fn": None}, {}, "hc_head_fn is missing"),
        ({}, {"num_hidden_layers": 10**9}, "layers.2.hc_attn_fn is missing"),
        (
            {"layers.1.hc_ffn_fn": np.ones((24, 8))},
            {},
            "hc_ffn_fn: expected shape (24, 24), got (24, 8)",
        ),
        ({"layers.0.hc_attn_fn": np.ones(5)}, {}, "hc_attn_fn: expected shape (24, 4·C), got (5,)"),
        ({"layers.0.hc_attn_base": np.ones(7)}, {}, "hc_attn_base: expected shape (..., n² + 2n)"),
        ({"hc_head_scale": np.ones(1, np.int8)}, {}, "hc_head_scale: expected floats"),
        ({"hc_head_scale": np.array([{}])}, {}, "hc_head_scale: expected floats"),
        ({"teacher.layers.0.hc_attn_fn": np.ones(1)}, {}, "more than one model"),
        ({}, {"hc_mult": 2}, "hc_mult 2"),
        ({}, {"hc_eps": -1}, "config.json: hc_eps: expected"),
        ({}, {"model_type": "llama"}, "got None and model_type 'llama'"),
    ],
)
def test_what_is_wrong_is_named(changes, config, message, tmp_path):
    tensors = {name: a for name, a in (models.tensors() | changes).items() if a is not None}
    np.savez(tmp_path / "model.npz", **tensors)
    models.write_config(tmp_path, **config)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_checkpoint(tmp_path)


def test_sources_that_cannot_be_loaded(tmp_path):
    def refused(source, message, convention="plain"):
        with pytest.raises(ValueError, match=message):
            load_checkpoint(source, convention=convention)

    refused(models.tensors(), "convention: expected .* no config.json", None)
    refused({"embed": np.ones(3)}, "no mHC tensors")
    refused(tmp_path, "holds no .safetensors")
    refused(tmp_path / "absent.npz", "absent.npz: no such file")
    (tmp_path / "model.pt").touch()
    refused(tmp_path / "model.pt", "never opened")

    np.savez(tmp_path / "a.npz", **models.tensors())
    for name in ("a.safetensors", "b.safetensors"):
        save_file(models.tensors(), tmp_path / name)
    refused(tmp_path, "is in both")
    for file in (tmp_path / "a.npz", tmp_path / "a.safetensors"):
        file.write_bytes(file.read_bytes()[:-40])
        refused(file, f"{file.name}: truncated")
    index = {"weight_map": {"hc_head_fn": "../b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, "leaves the folder")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("streams_last", [False, True])
def test_an_adapted_weight_gives_the_other_layouts_logits(transposed, streams_last, rng):
    x, weight, gain = rng.standard_normal((3, 5)), rng.standard_normal((15, 15)), rng.random(15)
    v = x.T.ravel() if streams_last else x.ravel()
    normed = gain * v / np.sqrt((v * v).mean() + 1e-6)
    adapted = adapt_weight(
        weight, 3, transposed=transposed, streams_last=streams_last, norm_weight=gain
    )
    got = mhc_np.compute_logits(x, mhc_np.LayerParams(adapted, np.zeros(15), np.ones(3)))
    assert_close(got, normed @ weight if transposed else weight @ normed, 1e-14)


def test_a_weight_in_another_layout_than_declared_is_refused():
    with pytest.raises(ValueError, match=r"weight: expected shape \(m, n·C\).*got \(64, 24\)"):
        adapt_weight(np.ones((64, 24)), 4)
