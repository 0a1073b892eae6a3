import json
import re
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mhc_np
from mhc_np import CONVENTIONS, adapt_weight, adapt_weight_backward, load_checkpoint
from mhc_np.cli import main
from support import models
from support.checkpoints import assert_holds, gguf_tensors, named, save_gguf
from support.compare import assert_close, assert_gradients, assert_same_bits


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
            {"model_type": "Motif", "mhc_h_post_alpha_end": 0.5, "rms_norm_eps": 1e-5},
            replace(CONVENTIONS["motif3"], post_scale=1.5),  # its mHC norm has an eps of its own
        ),
        (
            {
                "model_type": "xing4_0",
                "hc_eps": 1e-4,
                "mhc_h_res_clamp_min": -9,
                "mhc_h_res_clamp_max": 9,
            },
            replace(CONVENTIONS["xing4"], eps=1e-4, res_clamp=9),
        ),
        (
            {"model_type": "openpangu_v2", "mhc_recur_norm": 3},
            replace(CONVENTIONS["deepseek_v4"], norm_eps=1e-5, iterations=3),
        ),
        (
            {"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"], "hc_eps": 0},
            replace(CONVENTIONS["deepseek_v4"], eps=0, pre_eps=0),
        ),
        (
            {"model_type": None, "architectures": ["Glm5NextForConditionalGeneration"]},
            CONVENTIONS["glm5"],
        ),
        (
            {"model_type": "maxwell_moe", "mhc_sinkhorn_iterations": 3, "rms_norm_eps": 1e-5},
            replace(CONVENTIONS["deepseek_v4"], norm_eps_inside=False, iterations=3),
        ),
        ({"mhc_convention": "xing4", "rms_norm_eps": 0.1}, CONVENTIONS["xing4"]),
        (
            {"model_type": "gpt2", "mhc_convention": {"iterations": 5, "exit": "mean"}},
            mhc_np.Convention(iterations=5, exit="mean"),
        ),
        (
            {
                "mhc_convention": "megatron_dev",
                "layernorm_epsilon": 1e-3,
                "mhc_sinkhorn_iterations": 3,
                "mhc_norm_eps_inside_sqrt": True,
                "mhc_learned_output_contract": False,
            },
            replace(
                CONVENTIONS["deepseek_v4"],
                **dict.fromkeys(["norm_eps", "head_norm_eps", "head_pre_eps"], 1e-3),
                iterations=3,
                exit="mean",
            ),
        ),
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
        ({}, {"hc_mult": "4"}, "hc_mult: expected an integer, got '4'"),
        ({}, {"mhc_num_stream": 8}, "mhc_num_stream 8"),
        ({}, {"model_type": "xing4_0", "mhc_h_res_clamp_max": 5}, "clamps of one size"),
        ({"layers.0.hc_attn_fn": np.ones((32, 24))}, {}, "(32, 24): it is stored transposed"),
        ({"hc_head_fn": np.ones((24, 4))}, {}, "(24, 4): it is stored transposed"),
        ({"hc_head_fn.weight": np.ones((4, 24))}, {}, "both stand for hc_head_fn"),
        ({}, {"hc_eps": -1}, "config.json: hc_eps: expected"),
        ({}, {"model_type": "llama"}, "got None and model_type 'llama'"),
        ({}, {"model_type": "x", "architectures": ["DeepseekV42ForCausalLM"]}, "got None"),
        ({}, {"architectures": ["Glm5NextForCausalLM"]}, "two models, deepseek_v4 and glm5_next"),
        ({}, {"mhc_convention": "mine"}, "config.json: mhc_convention: expected one of"),
        ({}, {"mhc_convention": {"iters": 3}}, "mhc_convention: field: expected one of"),
        ({}, {"mhc_convention": {"iterations": 10**9}}, "at most 10000 iterations"),
        ({}, {"hidden_size": 24}, "hidden_size 24, and the tensors the width C = 6"),
        ({}, {"num_residual_streams": 2}, "num_residual_streams 2"),
        ({}, {"use_mhc": False}, "use_mhc false"),
        ({"layers.1.hc_ffn_fn_scale_inv": np.ones(1)}, {}, "cannot apply the tensor layers.1.hc_"),
        ({"layers.1.hc_ffn_fn.lora_A.weight": np.ones(1)}, {}, "hc_ffn_fn.lora_A.weight, which"),
        ({"layers.0.hc_attn_norm.weight": np.ones(24)}, {}, "hc_attn_norm.weight, which"),
        ({"hc_head_fn.scales": np.ones(1)}, {}, "hc_head_fn.scales, which"),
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


@pytest.mark.parametrize(
    ("layer", "head", "mlp"),
    [
        ("model.layers.{i}.{sub}_hc.{part}", "model.hc_head.{part}", "ffn"),
        ("layers.{i}.hc_{sub}_layer.hc_pre.hc_{part}", "hc_head.hc_head_{part}", "mlp"),
        ("m.layers.{i}.hc_pre.hc_{sub}_layer.hc_{part}", "m.hc_pre.hc_head.hc_head_{part}", "mlp"),
    ],
)
@pytest.mark.parametrize("model_type", ["hy_v4", "hy_v4_vl", "hy_v4_flash"])
def test_hy4_loads_under_each_of_its_names(layer, head, mlp, model_type, tmp_path, capsys):
    np.savez(tmp_path / "model.npz", **(tensors := named(layer, head, "hy4", mlp)))
    config = {"model_type": model_type, "hc_magnitude": 1.5, "hc_eps": 1e-3, "rms_norm_eps": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = load_checkpoint(tmp_path)
    assert_holds(checkpoint, tensors)
    changes = {"post_scale": 1.5, "pre_eps": 1e-3, "post_eps": 1e-3, "norm_eps": 0.1}
    assert checkpoint.convention == replace(CONVENTIONS["hy4"], **changes)
    is_drawn = (model_type, mlp) == ("hy_v4", "ffn")  # once, since names do not change a picture
    plot = ["--plot", str(tmp_path / "plot.png")] if is_drawn else []
    assert main(["inspect", str(tmp_path), *plot]) == 0
    assert "4 layers, 4 streams of width 8, hy4 with" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["", ".weight"])
@pytest.mark.parametrize(
    ("kind", "error"), [("F32", 0), ("F16", 5e-4), ("BF16", 4e-3), ("Q8_0", 5e-3)]
)
def test_gguf_loads_with_the_convention_of_its_metadata(suffix, kind, error, tmp_path):
    tensors = gguf_tensors(suffix)
    save_gguf(tmp_path / "model.gguf", tensors, types=gguf.GGMLQuantizationType[kind])
    layers, head, convention = load_checkpoint(tmp_path / "model.gguf")
    assert_close((layers, head), [*tensors.values()], error)
    changes = {"iterations": 7, "eps": 1e-4, "pre_eps": 1e-4, "norm_eps": 1e-5}
    assert convention == replace(CONVENTIONS["deepseek_v4"], **changes)


def test_a_split_gguf_loads_from_its_folder_or_any_shard_and_needs_them_all(tmp_path):
    save_gguf(tmp_path / "model.gguf", tensors := gguf_tensors(), split_max_tensors=6)
    first, second, last = sorted(tmp_path.iterdir())
    for source in (tmp_path, first, last):
        assert_holds(load_checkpoint(source), tensors)
    second.unlink()
    with pytest.raises(ValueError, match=f"{second.name}: no such file; the model has 3 shards"):
        load_checkpoint(first)


@pytest.mark.parametrize(
    ("stored", "stated", "marked", "loaded"), [(2, 2, False, 2), (2, 3, False, 2), (3, 3, True, 2)]
)
def test_a_draft_block_of_a_gguf_is_left_out_and_no_other(stored, stated, marked, loaded, tmp_path):
    marks = {"blk.2.nextn.enorm.weight": np.ones(8, np.float32)} if marked else {}
    save_gguf(tmp_path / "a.gguf", gguf_tensors(blocks=stored) | marks, stated, drafts=1)
    assert len(load_checkpoint(tmp_path).layers) == 2 * loaded


@pytest.mark.parametrize("kept", [0, 10, 300, -50])
def test_a_truncated_gguf_is_named(kept, tmp_path):
    save_gguf(path := tmp_path / "a.gguf", gguf_tensors())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"a\.gguf: truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize("convention", [None, "plain"])
def test_another_model_is_refused_by_name(convention, tmp_path):
    np.savez(tmp_path / "model.npz", embed=np.ones(3))
    models.write_config(tmp_path, model_type="llama")
    with pytest.raises(
        ValueError, match=r"cannot load the model_type 'llama'.*no mHC tensors.*names="
    ):
        load_checkpoint(tmp_path, convention=convention)


def test_one_shard_does_not_pass_for_a_shorter_model(tmp_path):
    save_file(models.tensors(blocks=1), tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(ValueError, match=r"model-00002-of-00002\.safetensors: no such file"):
        load_checkpoint(tmp_path, convention="glm5")


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_a_folder_with_two_models_is_refused_and_each_loads_by_name(tmp_path):
    old, single = models.tensors(), tmp_path / "model.safetensors"
    new, options = {name: -array for name, array in old.items()}, {"convention": "deepseek_v4"}
    save_shards(tmp_path, old, index=True)
    save_file(new, single)
    with pytest.raises(ValueError, match=r"both .*model\.safetensors and the shards of"):
        load_checkpoint(tmp_path, **options)
    assert_holds(load_checkpoint(single, **options), new)
    for name in ("model.safetensors.index.json", "part1.safetensors"):
        assert_holds(load_checkpoint(tmp_path / name, **options), old)

    for shard in tmp_path.glob("part*"):
        shard.unlink()
    assert_holds(load_checkpoint(tmp_path, **options), new)  # the index is a leftover
    write_index(tmp_path, dict.fromkeys(new, single.name))  # as MLX writes it
    assert_holds(load_checkpoint(tmp_path, **options), new)

    np.savez(tmp_path / "model.npz", **old)
    with pytest.raises(ValueError, match=r"both .*index\.json and .*model\.npz"):
        load_checkpoint(tmp_path, **options)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"both .*model\.safetensors and .*model\.npz"):
        load_checkpoint(tmp_path, **options)


def test_an_index_that_is_out_of_date_hides_no_layer_and_no_duplicate(tmp_path):
    tensors = models.tensors(blocks=3)
    save_file(tensors, tmp_path / "a.safetensors")
    listed = {name: "a.safetensors" for name in tensors if not name.startswith("layers.2")}
    write_index(tmp_path, listed | {"mtp.0.hc_attn_fn": "absent.safetensors"})
    assert_holds(load_checkpoint(tmp_path, convention="deepseek_v4"), tensors)

    write_index(tmp_path, listed | dict.fromkeys(models.tensors(blocks=4).keys() - tensors, "b"))
    with pytest.raises(ValueError, match="b: no such file"):
        load_checkpoint(tmp_path, convention="deepseek_v4")
    save_file({"hc_head_scale": np.ones(1, "f4")}, tmp_path / "b.safetensors")
    write_index(tmp_path, listed | {"hc_head_scale": "b.safetensors"})
    with pytest.raises(ValueError, match="hc_head_scale is in both"):
        load_checkpoint(tmp_path, convention="deepseek_v4")


def test_an_unknown_tensor_of_a_module_is_refused_until_it_is_skipped():
    tensors, options = models.tensors(models.TRANSFORMERS), {"convention": "deepseek_v4"}
    stored = tensors | {"model.layers.0.attn_hc._extra_state": b"", "model.hc_head.norm": [1.0]}
    with pytest.raises(ValueError, match=r"cannot apply the tensor model\.hc_head\.norm"):
        load_checkpoint(stored, **options)
    skip = {"names": lambda name: None if name.endswith("norm") else name}
    assert_holds(load_checkpoint(stored, **options, **skip), tensors)


def test_a_config_that_is_a_broken_link_does_not_pass_for_none(tmp_path):
    np.savez(tmp_path / "model.npz", **models.tensors())
    (tmp_path / "config.json").symlink_to("absent")
    with pytest.raises(ValueError, match=r"config\.json: no such file"):
        load_checkpoint(tmp_path, convention="glm5")


def test_a_renamed_shard_of_a_gguf_does_not_pass_for_the_whole(tmp_path):
    save_gguf(tmp_path / "model.gguf", gguf_tensors(), split_max_tensors=12)
    first = min(tmp_path.iterdir()).rename(tmp_path / "renamed.gguf")
    with pytest.raises(ValueError, match="is one of 2 shards, but found 1"):
        load_checkpoint(first, convention="glm5")


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_a_big_endian_gguf_is_right_or_refused(kind, tmp_path):
    for order in gguf.GGUFEndian:
        types = gguf.GGMLQuantizationType[kind]
        save_gguf(tmp_path / f"{order.name}.gguf", gguf_tensors(), types=types, endianess=order)
    if kind in ("BF16", "Q8_0"):
        with pytest.raises(ValueError, match=f"hc_attn_fn.weight: is {kind} in a big-endian file"):
            load_checkpoint(tmp_path / "BIG.gguf")
        return
    got, want = (load_checkpoint(tmp_path / f"{name}.gguf") for name in ("BIG", "LITTLE"))
    assert_same_bits(got[:2], want[:2])
    assert got.convention == want.convention


def test_the_other_ways_in_which_configs_and_tensors_are_saved(tmp_path):
    tensors = models.tensors(blocks=3)
    tensors["hc_head_scale"] = tensors["hc_head_scale"].reshape(())
    save_shards(tmp_path, tensors, index=True)
    config = {"model_type": "deepseek_v4", "n_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers, head, _ = load_checkpoint(tmp_path / "model.safetensors.index.json")
    assert (len(layers), head.scale.shape) == (4, (1,))
    config = {"model_type": "deepseek_v41", "text_config": {"model_type": "deepseek_v4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_checkpoint(tmp_path).convention == CONVENTIONS["deepseek_v41"]


@pytest.mark.parametrize("unused", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu])
def test_unused_float8_tensors_do_no_harm(unused, tmp_path):
    tensors = models.tensors()
    np.savez(tmp_path / "a.npz", **tensors, other=np.ones(3, unused))
    assert_holds(load_checkpoint(tmp_path / "a.npz", convention="deepseek_v4"), tensors)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("streams_last", [False, True])
def test_the_gradients_of_an_adapted_weight(transposed, streams_last, rng):
    weight, gain = rng.standard_normal((12, 8) if transposed else (8, 12)), rng.random(12)
    grad, layout = rng.standard_normal((8, 12)), {"transposed": transposed}
    layout["streams_last"] = streams_last

    def forward(weight, gain=None):
        return adapt_weight(weight, 4, norm_weight=gain, **layout)

    claimed = adapt_weight_backward(grad, weight, 4, norm_weight=gain, **layout)
    assert_gradients(forward, (weight, gain), grad, claimed, rng)
    assert_gradients(
        forward, (weight,), grad, adapt_weight_backward(grad, weight, 4, **layout), rng
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.int8, np.int32])
def test_bit_patterns_and_quantised_integers_are_refused_in_any_source(dtype, tmp_path):
    tensors = models.tensors()
    tensors["layers.1.hc_ffn_fn"] = np.ones((24, 24), dtype)
    np.savez(path := tmp_path / "a.npz", **tensors)
    with np.load(path) as opened:
        for source in (path, opened, tensors):
            with pytest.raises(ValueError, match=f"hc_ffn_fn: expected floats.*{dtype.__name__}"):
                load_checkpoint(source, convention="glm5")


def test_a_mapping_may_hold_lists_and_the_bfloat16_that_numpy_loads(tmp_path):
    tensors = {name: a.astype(ml_dtypes.bfloat16) for name, a in models.tensors().items()}
    np.savez(tmp_path / "a.npz", **tensors)
    with np.load(tmp_path / "a.npz") as opened:
        assert_holds(load_checkpoint(opened, convention="deepseek_v4"), tensors)
    checkpoint = load_checkpoint(tensors | {"hc_head_scale": [2]}, convention="deepseek_v4")
    assert checkpoint.head.scale.tolist() == [2]


def set_ggml_type(path, name, code):
    (field,) = (t.field for t in gguf.GGUFReader(path, "r+").tensors if t.name == name)
    field.parts[4][0] = code


@pytest.mark.parametrize("code", [39, 139], ids=["MXFP4", "of a fork"])
def test_the_types_of_a_ggufs_other_tensors_do_not_matter(code, tmp_path):
    experts = {"blk.0.ffn_up_exps.weight": np.ones((2, 32), np.float32)}
    save_gguf(path := tmp_path / "a.gguf", experts | (tensors := gguf_tensors()))
    set_ggml_type(path, *experts, code)
    assert_holds(load_checkpoint(path), tensors)


@pytest.mark.parametrize(("code", "words"), [(139, "139"), (9, "Q8_1")])
def test_an_mhc_tensor_of_an_unreadable_ggml_type_is_named(code, words, tmp_path):
    save_gguf(path := tmp_path / "a.gguf", gguf_tensors())
    set_ggml_type(path, "blk.1.hc_attn_fn.weight", code)
    with pytest.raises(ValueError, match=f"hc_attn_fn.weight: has the ggml type {words}, which"):
        load_checkpoint(path)


def test_only_the_models_own_file_in_a_folder_is_read(tmp_path):
    save_gguf(tmp_path / "qwen.gguf", tensors := gguf_tensors())
    want = load_checkpoint(tmp_path).convention
    save_gguf(tmp_path / "mmproj-f16.gguf", {"v.w": np.ones(8, "f4")}, 1, architecture="clip")
    np.savez(tmp_path / "trace.npz", input=np.ones(3))
    assert_holds(checkpoint := load_checkpoint(tmp_path), tensors)
    assert checkpoint.convention == want
    save_gguf(tmp_path / "other.gguf", tensors)
    with pytest.raises(ValueError, match=r"in both .*other\.gguf and .*qwen\.gguf"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("form", ["npz", "safetensors", "index", "gguf"])
def test_control_characters_in_names_do_not_reach_the_terminal(form, tmp_path, capsys):
    tensors = {f"\x1b[2J\x9b.{name}": array for name, array in gguf_tensors().items()}

    def save(path):
        if form == "npz":
            np.savez(path, **tensors)
        elif form == "gguf":
            save_gguf(path, tensors)
        elif form == "index":
            path.mkdir(exist_ok=True)
            save_shards(path, tensors, index=True)
        else:
            save_file(tensors, path)
        return str(path)

    first = save(tmp_path / f"a.{form}")
    assert_holds(load_checkpoint(first, convention="deepseek_v4"), tensors)
    tensors[next(iter(tensors))] = np.ones((3, 32), np.float32)
    second = save(tmp_path / f"b.{form}")
    with pytest.raises(ValueError, match=r"\\x1b\[2J\\x9b\.blk\.0"):
        load_checkpoint(second, convention="glm5")
    assert main(["inspect", second, "--convention", "glm5"]) == 2
    assert main(["diff", first, second]) == 1
    for text in capsys.readouterr():
        assert "\\x1b" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("kind", "want"), [("F32", None), ("BF16", "bfloat16"), ("F16", "float16"), ("Q8_0", "Q8_0")]
)
def test_inspect_says_which_parameters_are_stored_narrow(kind, want, tmp_path, capsys):
    save_gguf(tmp_path / "a.gguf", gguf_tensors(), types=gguf.GGMLQuantizationType[kind])
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["stored_narrow"] == ({want: {"weight": 5}} if want else {})
    assert main(["inspect", str(tmp_path)]) == 0
    said = re.findall(r"Stored as (\w+), .*: weight \(5×\)", capsys.readouterr().out)
    assert said == ([want] if want else [])
