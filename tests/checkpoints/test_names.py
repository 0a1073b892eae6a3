"""Other projects' names for the tensors, a user's own, and draft models."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np import CONVENTIONS, load_checkpoint, verify
from mhc_np.cli import main
from mhc_np.relatives import GatedParams
from support import models
from support.checkpoints import assert_holds, gguf_tensors, named, save_gguf
from support.compare import assert_close, assert_same_bits

DATA = Path(__file__).parents[1] / "data"
RECORDED = {"motif3": "Motif", "xing4": "xing4_0", "openpangu2": "openpangu_v2"}


def recorded(name):
    with np.load(DATA / f"{name}_stack.npz") as stored:
        return dict(stored)


def run_recorded(data, checkpoint, backend="numpy"):
    """The output and the input's gradient, with the recording's sublayer."""

    def sublayer(u):
        return np.roll(np.tanh(u), 1, -1), lambda g: (np.roll(g, -1, -1) / np.cosh(u) ** 2, None)

    layers, head, rules = checkpoint
    options = {"head": head, "convention": rules, "backend": backend}
    out, pullback = mhc_np.stack_vjp(data["h"], layers, [sublayer] * 4, **options)
    return out, pullback(data["grad_out"])[0]


def load_recorded(name, folder):
    np.savez(folder / "model.npz", **{k: a.astype(float) for k, a in recorded(name).items()})
    models.write_config(folder, model_type=RECORDED[name])
    return load_checkpoint(folder)


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_model_loads_and_gives_its_own_numbers(name, backend, tmp_path):
    data, checkpoint = recorded(name), load_recorded(name, tmp_path)
    assert checkpoint.convention == CONVENTIONS.get(name, checkpoint.convention)
    out, grad_h = run_recorded(data, checkpoint, backend)
    assert_close([*out, *grad_h], [*data["out"], *data["grad_h"]], 1e-11)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("motif3", {"start": "shift"}),
        ("motif3", {"guard": "none"}),
        ("motif3", {"guard": "add"}),
        ("motif3", {"eps": 1e-6}),
        ("motif3", {"res_clamp": 30}),
        ("motif3", {"gate_clamp": None}),
        ("motif3", {"norm_eps": 1e-5}),
        ("xing4", {"start": "softmax"}),
        ("xing4", {"guard": "max"}),
        ("xing4", {"res_clamp": None}),
        ("xing4", {"pre_eps": 1e-6}),
        ("openpangu2", {"pre_eps": 0}),
        ("openpangu2", {"norm_eps": 1e-6}),
    ],
    ids=str,
)
def test_the_recordings_tell_each_field_apart(name, change, tmp_path):
    data, checkpoint = recorded(name), load_recorded(name, tmp_path)
    changed = checkpoint._replace(convention=replace(checkpoint.convention, **change))
    with pytest.raises(AssertionError):
        assert_close(list(run_recorded(data, changed)[0]), list(data["out"]), 1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rms_norm.weight": None}, "layers.1.mhc_ffn.rms_norm is missing"),
        ({"rms_norm.weight": np.ones(5)}, "rms_norm.weight: expected a value for each column"),
        ({"proj_pre.weight": np.ones((3, 20))}, "cannot join its pre, post and res pieces"),
        ({"bias_res": np.ones(9)}, "bias_res: expected shape (24,), got (17,)"),
        ({"alpha_res": np.ones(1, np.int8)}, "alpha_res: expected floats"),
    ],
)
def test_what_is_wrong_with_a_piece_is_named(changes, message):
    tensors = recorded("motif3") | {f"model.layers.1.mhc_ffn.{k}": a for k, a in changes.items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        load_checkpoint({k: a for k, a in tensors.items() if a is not None}, convention="motif3")


def as_megatron(tensors, module):
    """From DeepSeek's names. `module` names that of layer k."""
    renamed = {f"decoder.{name}": a for name, a in tensors.items() if "head" in name}
    arrays = [a for name, a in tensors.items() if "head" not in name]
    for k in range(len(arrays) // 3):
        weight, bias, (pre, post, res) = arrays[3 * k : 3 * k + 3]
        ends = {"mapping_proj.weight": weight, "bias": bias}
        ends |= {"alpha_res": res[None], "alpha_post": post[None], "alpha_pre": pre[None]}
        renamed |= {f"{module(k)}.{end}": array for end, array in ends.items()}
    return renamed


@pytest.mark.parametrize(
    "module",
    [
        lambda k: f"decoder.layers.{k // 2}.{('self_attention', 'mlp')[k % 2]}_hyper_connection",
        lambda k: f"decoder.layers.{k}.hyper_connection",
        lambda k: f"model.layers.{k // 2}.{('self_attn', 'mlp')[k % 2]}_hyper_connection",
    ],
    ids=["transformer", "hybrid", "Maxwell"],
)
def test_megatrons_names(module):
    tensors = models.tensors(blocks=6)
    assert_holds(load_checkpoint(as_megatron(tensors, module), convention="megatron_dev"), tensors)


@pytest.mark.parametrize("width", [6, 8])  # with 6, the weights are square
def test_ernies_weights_are_transposed_under_its_own_names_only(width, tmp_path):
    tensors = models.tensors(width=width)
    stored = as_megatron(
        {name: array.T for name, array in tensors.items()},
        lambda k: f"model.layers.{k // 2}.{('self_attention', 'mlp')[k % 2]}_hyper_connection",
    )
    stored = {name.replace("decoder", "model.mhc_contract"): a for name, a in stored.items()}
    models.write_config(tmp_path, model_type="ernie5_5_moe", rms_norm_eps=1e-3, hc_eps=1e-4)
    changes = {"norm_eps_inside": False, "norm_eps": 1e-3, "eps": 1e-4, "pre_eps": 1e-4}
    for saved in (stored, tensors):
        np.savez(tmp_path / "model.npz", **saved)
        assert_holds(checkpoint := load_checkpoint(tmp_path), tensors)
        assert checkpoint.convention == replace(CONVENTIONS["deepseek_v4"], **changes)


def test_motifs_gguf(tmp_path):
    data = recorded("motif3")
    stored = {k.replace("model.layers", "blk"): a.astype("f4") for k, a in data.items() if "." in k}
    n = len(stored["blk.0.mhc_attn.bias_pre"])
    keys = {"mhc.expansion_rate": n, "mhc.sinkhorn_iterations": 7, "mhc.h_post_coefficient": 1.5}
    save_gguf(tmp_path / "a.gguf", stored, architecture="motif3", keys=keys)
    layers, _, convention = load_checkpoint(tmp_path)
    assert_same_bits(layers, load_checkpoint(stored, convention="motif3").layers)
    assert convention == replace(CONVENTIONS["motif3"], iterations=7, post_scale=1.5)


def test_openpangus_gguf(tmp_path):
    data, stored = recorded("openpangu2"), {"blk.0.block_post_norm.weight": np.ones(8, "f4")}
    for name, array in data.items():
        if match := re.search(r"(\d\.\w+|merge)_mhc_module\.(?:branch_|norm_)?([a-z]+)", name):
            renamed = f"blk.{match[1]}_mhc_{match[2]}.weight".replace("blk.merge", "merge")
            stored[renamed] = array.astype("f4")
    keys = {"mhc_num_stream": len(stored["merge_mhc_beta.weight"]), "mhc_recur_norm": 7}
    save_gguf(tmp_path / "a.gguf", stored, 3, 1, architecture="openpangu", keys=keys)
    layers, head, convention = load_checkpoint(tmp_path)
    assert_close((layers, head), load_checkpoint(data, convention=convention)[:2], 2e-7)
    assert convention == replace(CONVENTIONS["deepseek_v4"], norm_eps=1e-5, iterations=7)
    with pytest.raises(ValueError, match="stack_streams"):  # the norm after block 0 is in the way
        mhc_np.stack(data["h"], layers, [np.tanh] * 4, head=head, convention=convention)


@pytest.mark.parametrize(
    "changes",
    [
        {r"(layers\.\d+)": r"\1._checkpoint_wrapped_module"},
        {r"_hc\.(base|scale)": r"_hc._fp32_params.\1"},
        {r"^": "_orig_mod.", r"(layers\.1)\.": r"\1._fsdp_wrapped_module."},
        {r"_hc\.": "_hc.hc_", "fn$": "fn.weight"},
        {r"^model\.": "", r"(\w+)_hc\.": r"hc_\1_pre.hc_"},  # torchtitan
        {r"(\w+)_hc\.": r"hc_\1_layer.hc_pre.hc_", "ffn": "mlp", "fn$": "fn.weight"},
    ],
)
def test_what_wrappers_and_linear_layers_add_to_a_name(changes):
    renamed = tensors = models.tensors(models.TRANSFORMERS)
    for old, new in changes.items():
        renamed = {re.sub(old, new, name): array for name, array in renamed.items()}
    assert renamed.keys() != tensors.keys()
    assert_holds(load_checkpoint(renamed, convention="deepseek_v4"), tensors)


@pytest.mark.parametrize("form", ["mapping", "npz", "gguf"])
def test_a_users_own_names(form, tmp_path):
    tensors = named("h{i}/{sub}/{part}", "exit/{part}")
    source = tensors | {"layers.0.hc_attn_fn": np.ones(3, np.float32)}
    if form == "npz":
        np.savez(tmp_path / "a.npz", **source)
    elif form == "gguf":
        save_gguf(tmp_path / "a.gguf", source)

    def names(name):
        if "/" in name:
            return re.sub(r"h(\d)/(\w+)/", r"layers.\1.hc_\2_", name).replace("exit/", "hc_head_")

    source = source if form == "mapping" else tmp_path
    assert_holds(load_checkpoint(source, convention="deepseek_v4", names=names), tensors)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"names": {}}, TypeError, "names: expected a function"),
        ({"names": len}, TypeError, "names: expected a name or None for 'layers"),
        ({"names": lambda _: "hc_head_fn"}, ValueError, "both stand for hc_head_fn"),
        ({"names": lambda _: None}, ValueError, "found no mHC tensors"),
        ({"part": 0}, TypeError, "part: expected 'mtp', or 'mtp.K'"),
        ({"part": "draft"}, ValueError, "part: expected 'mtp', or 'mtp.K'"),
        ({"part": "mtp.0"}, ValueError, "of the part mtp.0, or of any draft model"),
    ],
)
def test_bad_names_and_parts(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        load_checkpoint(models.tensors(), convention="glm5", **options)


def with_drafts(layer, head, main=models.DEEPSEEK):
    """A model of two blocks and two draft blocks, and the tensors of each of those."""
    rng, drafts = np.random.default_rng(1), []
    for k in range(2):
        where = {"k": k, "after": 2 + k, "sublayer": "{sublayer}", "part": "{part}"}
        block = models.tensors((layer.format(**where), head.format(**where)), blocks=1)
        drafts.append({name: rng.standard_normal(a.shape, "f4") for name, a in block.items()})
    return models.tensors(main) | drafts[0] | drafts[1], drafts


@pytest.mark.parametrize(
    ("layer", "head"),
    [
        ("mtp.{k}.hc_{sublayer}_{part}", "mtp.{k}.hc_head_{part}"),
        ("mtp.{k}.layers.0.hc_{sublayer}_{part}", "mtp.{k}.hc_head_{part}"),
        ("mtp.layers.{k}.{sublayer}_hc.{part}", "mtp.layers.{k}.hc_head.hc_{part}"),
        ("model.mtp_layers.{k}.block.{sublayer}_hc.{part}", "model.mtp_layers.{k}.hc_head_{part}"),
        ("layers.{after}.hc_{sublayer}_{part}", "layers.{after}.hc_head_{part}"),
    ],
)
def test_each_part_loads_alone(layer, head, tmp_path):
    tensors, (first, second) = with_drafts(layer, head)
    np.savez(tmp_path / "model.npz", **tensors)
    models.write_config(tmp_path, num_hidden_layers=2)
    assert_holds(load_checkpoint(tmp_path), models.tensors())
    assert_holds(load_checkpoint(tmp_path, part="mtp.0"), first)
    assert_holds(load_checkpoint(tmp_path, part="mtp.1"), second)
    first_layers = {name: array for name, array in first.items() if "head" not in name}
    assert_holds(load_checkpoint(tmp_path, part="mtp"), first_layers | second)
    with pytest.raises(ValueError, match=r"part mtp\.2, but some of the parts mtp\.0, mtp\.1"):
        load_checkpoint(tmp_path, part="mtp.2")


def test_a_draft_block_never_gets_another_parts_head_or_hides_a_gap():
    tensors, _ = with_drafts("mtp.{k}.hc_{sublayer}_{part}", "mtp.1.hc_head_{part}")
    assert load_checkpoint(tensors, convention="deepseek_v4", part="mtp.0").head is None
    tensors = {name: a for name, a in tensors.items() if not name.startswith("mtp.0")}
    with pytest.raises(ValueError, match=r"mtp\.0\.hc_attn_fn is missing"):
        load_checkpoint(tensors, convention="deepseek_v4", part="mtp")


def test_a_ggufs_draft_block_loads_and_is_inspected(tmp_path, capsys):
    tensors = gguf_tensors(blocks=3)
    head = {k.replace("output_hc", "blk.2.nextn.hc_head"): -a for k, a in tensors.items()}
    head = {name: array for name, array in head.items() if "nextn" in name}
    save_gguf(tmp_path / "a.gguf", tensors | head, blocks=3, drafts=1)
    block = {name: array for name, array in tensors.items() if name.startswith("blk.2")}
    assert_holds(load_checkpoint(tmp_path, part="mtp.0"), block | head)
    assert main(["inspect", str(tmp_path), "--part", "mtp.0", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["layers"]) == 2


@pytest.mark.slow
def test_a_draft_models_trace_is_checked_against_its_part(rng):
    tensors, _ = with_drafts("mtp.{k}.hc_{sublayer}_{part}", "mtp.{k}.hc_head_{part}")
    first, second = (
        load_checkpoint(tensors, convention="deepseek_v4", part=f"mtp.{k}") for k in range(2)
    )
    x, trace, options = rng.standard_normal((5, 4, 6), "f4"), {}, {"convention": "deepseek_v4"}
    for k, params in enumerate(first.layers):
        u, h = mhc_np.layer_pre(x, params, **options)
        trace |= {f"layers.{k}.x": x, f"layers.{k}.u": u, f"layers.{k}.y": np.tanh(u)}
        x = mhc_np.layer_post(x, np.tanh(u), h.post, h.res, **options)
    trace |= {"exit.x": x, "exit.out": mhc_np.collapse(x, first.head, **options)}
    assert verify.check_model(trace, first).passed
    assert verify.check_model(trace, second).layer == 0


def gated_tensors(rng):
    """Qwen4's, with 3 streams of width 5 and a rank of 2, in running order."""
    shapes = {"hc_norm": 15, "input_mix_weight_down": (2, 15), "input_mix_weight_up": (15, 2)}
    return {
        f"model.{module}.{name}.weight": rng.standard_normal(shape, "f4")
        for module in [
            *(f"layers.{i}.{sub}_hyper_connection" for i in range(2) for sub in ("attn", "mlp")),
            "hyper_connection_mixer",
        ]
        for name, shape in (shapes | {"block_inject_weight": (3, 15)}).items()
        if (module, name) != ("hyper_connection_mixer", "block_inject_weight")
    }


def test_qwen4s_gated_residual_loads(rng, tmp_path, capsys):
    np.savez(tmp_path / "model.npz", **(tensors := gated_tensors(rng)))
    text_config = {"model_type": "qwen4_exp_text", "hc_count": 3, "rms_norm_eps": 1e-3}
    models.write_config(tmp_path, model_type="qwen4_exp", text_config=text_config)
    layers, head, convention = load_checkpoint(tmp_path)
    assert_same_bits((layers, head), [*tensors.values()])
    assert {type(params) for params in (*layers, head)} == {GatedParams}
    assert (head.inject, convention.norm_eps) == (None, 1e-3)

    assert main(["diff", str(tmp_path), str(tmp_path)]) == 0
    assert main(["inspect", str(tmp_path)]) == 2
    assert "is not mHC" in capsys.readouterr().err
    with pytest.raises(ValueError, match="is not mHC"):
        load_checkpoint(tmp_path, convention="plain")
    with pytest.raises(TypeError, match=r"expected a tuple \(weight, bias, scale\)"):
        mhc_np.stack(np.ones(5), layers, [np.tanh] * 4, head=head, convention=convention)


def test_qwen4s_norms_that_hold_1_plus_w_load_only_if_the_config_says_so(rng, tmp_path):
    tensors = gated_tensors(rng)
    shifted = {name: a + ("hc_norm" in name) for name, a in tensors.items()}
    np.savez(tmp_path / "model.npz", **shifted)
    for source in (tmp_path, shifted):
        with pytest.raises(ValueError, match=r"hc_norm.*1 \+ w.*preshifted_norm_weights"):
            load_checkpoint(source)
    for stated, want in ((True, tensors), (False, shifted)):
        text_config = {"preshifted_norm_weights": stated}
        models.write_config(tmp_path, model_type="qwen4_exp", text_config=text_config)
        assert_close(load_checkpoint(tmp_path)[:2], [*want.values()], 2e-7)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("layers.0.attn_hyper_connection.input_mix_weight_down", (15, 2), "stored transposed"),
        ("layers.0.attn_hyper_connection.block_inject_weight", (3, 14), "an axis of 15"),
        ("layers.1.mlp_hyper_connection.hc_norm", (5,), r"expected shape \(15,\)"),
    ],
)
def test_a_gated_parameter_of_the_wrong_shape_is_named(name, shape, message, rng):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_checkpoint(gated_tensors(rng) | {f"model.{name}.weight": np.ones(shape)})
