"""``mhc-np diff``, on conversions with a planted change."""

import json
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from mhc_np.checkpoints import differences
from mhc_np.cli import main
from support import models
from support.checkpoints import gguf_tensors, named, save_gguf

WEIGHT, BIAS, SCALE = (f"layers.1.hc_attn_{part}" for part in ("fn", "base", "scale"))
UNKNOWN = "has other values, for no known reason"
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def original():
    return named("layers.{i}.hc_{sub}_{part}", "hc_head_{part}")


@pytest.fixture
def diff(tmp_path, capsys):
    """Compares two paths or sets of tensors. Returns the status, each change, and the summary."""

    def run(a, b, *flags):
        paths = [a, b]
        for k, side in enumerate(paths):
            if isinstance(side, dict):
                paths[k] = tmp_path / f"{k}.npz"
                np.savez(paths[k], **side)
        status, (out, error) = main(["diff", *map(str, paths), *flags]), capsys.readouterr()
        changes = re.findall(r"^(\S+ \S+) \(.*?\): ([^;\n]*)", out, re.MULTILINE)
        return status, dict(changes), out + error

    return run


def bfloat16(array):
    return array.astype(ml_dtypes.bfloat16)


def res_transposed(array):
    return array[[*range(8), *(8 + 4 * j + i for i in range(4) for j in range(4))]]


def nudged(array):
    array = array.copy()
    array[-1, -1] = np.nextafter(array[-1, -1], np.float32(9))
    return array


@pytest.mark.parametrize(
    ("name", "convert", "want"),
    [
        (WEIGHT, bfloat16, "B is cast to bfloat16"),
        (BIAS, lambda a: bfloat16(a).astype("f4"), "B is cast to bfloat16"),
        (SCALE, lambda a: a.astype("f2"), "B is cast to float16"),
        (
            WEIGHT,
            lambda a: (a.view("u4") & 0xFFFF0000).view("f4"),
            "B is cast to bfloat16 by truncation",
        ),
        (WEIGHT, lambda a: gguf.dequantize(gguf.quantize(a, Q8_0), Q8_0), "B is quantised to Q8_0"),
        (WEIGHT, lambda a: a.T, "transposed"),
        (WEIGHT, lambda a: bfloat16(a.T), "transposed, and B is cast to bfloat16"),
        (WEIGHT, lambda a: a.T.reshape(a.shape), "transposed, but with its old shape"),
        (
            WEIGHT,
            lambda a: a[:, [8 * i + c for c in range(8) for i in range(4)]],
            "B has its streams last (column c·n + i)",
        ),
        (WEIGHT, res_transposed, "its res logits are transposed"),
        (BIAS, res_transposed, "its res logits are transposed"),
        (BIAS, lambda a: np.roll(a, 16), "its parts are swapped: A's come in B as res, pre, post"),
        (SCALE, lambda a: a[[1, 0, 2]], "its parts are swapped: A's come in B as post, pre, res"),
        (WEIGHT, lambda a: a[:, :8], "has the shape (24, 32) in A, and (24, 8) in B"),
        (WEIGHT, nudged, UNKNOWN),
        (WEIGHT, lambda a: bfloat16(1.02 * a), "B = 1.02·A"),
        (WEIGHT, lambda a: a / np.float32(8), "B = 0.125·A"),
        (WEIGHT, lambda a: (3 * a - 0.25).astype("f2"), "B = 3·A - 0.25"),
        (BIAS, lambda a: bfloat16(a + 1), "B = A + 1"),
        (SCALE, lambda a: -2 * a, "B = -2·A"),
        (SCALE, lambda a: a + 0.001, UNKNOWN),  # as one of Adam's steps may
        (BIAS, np.zeros_like, "B is 0 throughout"),
        (WEIGHT, lambda a: a + 0.1 * a**2, UNKNOWN),
        (BIAS, lambda a: a * np.nan, UNKNOWN),
    ],
)
def test_one_changed_tensor_is_found_and_explained(name, convert, want, diff):
    tensors = original()
    status, changes, summary = diff(tensors, tensors | {name: convert(tensors[name])})
    parameter = {WEIGHT: "weight", BIAS: "bias", SCALE: "scale"}[name]
    assert (status, changes) == (1, {f"1.attn {parameter}": want})
    assert "1 of 15 parameters differ" in summary


def test_the_rounded_side_may_be_the_first(diff):
    wide = {name: array.astype(float) / 3 for name, array in original().items()}
    _, changes, _ = diff({name: array.astype("f4") for name, array in wide.items()}, wide)
    assert changes == {"15 parameters": "A is cast to float32"}


def test_the_same_values_are_equal_under_other_names_and_types(diff):
    tensors = {name: bfloat16(array) for name, array in models.tensors().items()}
    tensors[BIAS][8:10] = -np.inf, np.nan
    renamed = zip(models.tensors(models.TRANSFORMERS), tensors.values(), strict=True)
    status, changes, summary = diff(tensors, {name: a.astype(float) for name, a in renamed})
    assert (status, changes) == (0, {})
    assert "All 15 parameters are equal.\nNeither has a config" in summary


def test_swapped_and_missing_layers(diff):
    tensors, other = original(), WEIGHT.replace("attn", "ffn")
    swapped = tensors | {WEIGHT: tensors[other], other: bfloat16(tensors[WEIGHT])}
    assert diff(tensors, swapped)[1] == {
        "1.attn weight": "swapped: B holds A's values of 1.ffn",
        "1.ffn weight": "swapped: B holds A's values of 1.attn, and B is cast to bfloat16",
    }
    status, changes, _ = diff(tensors, {k: a for k, a in tensors.items() if "layers.0" in k})
    assert (status, changes) == (1, {"9 parameters": "only in A"})
    status, _, error = diff(tensors, {k: a for k, a in tensors.items() if k != BIAS})
    assert status == 2
    assert f"1.npz: the tensor {BIAS} is missing" in error


@pytest.mark.parametrize(
    ("kind", "factor"), [("Q8_0", 1.02), ("Q5_1", 1.2), ("Q4_0", 1.3), ("MXFP4", 1.3)]
)
def test_a_quantisation_is_named_only_if_it_explains_the_error(kind, factor, diff, tmp_path):
    tensors, types = gguf_tensors(), gguf.GGMLQuantizationType[kind]
    save_gguf(tmp_path / "a.gguf", tensors)
    tensors["blk.0.hc_ffn_fn.weight"] *= factor
    tensors["blk.1.hc_ffn_fn.weight"] = res_transposed(tensors["blk.1.hc_ffn_fn.weight"])
    save_gguf(tmp_path / "b.gguf", tensors, types=types)
    status, changes, _ = diff(tmp_path / "a.gguf", tmp_path / "b.gguf")
    assert (status, len(changes), changes.pop("0.ffn weight")) == (1, 3, UNKNOWN)
    assert changes["1.ffn weight"].startswith("its res logits are transposed, and")
    assert all(f"B is quantised to {kind}" in change for change in changes.values())


def test_a_norms_weight_is_compared_alone_or_folded_in(diff):
    with np.load(Path(__file__).parents[1] / "data/openpangu2_stack.npz") as stored:
        tensors = {name: array for name, array in stored.items() if "layers.0" in name}
    folded = {}
    for sub, theirs in (("attn", "attn"), ("ffn", "mlp")):
        alpha, beta, gain, weight = (tensors[k] for k in sorted(tensors) if f".{theirs}_" in k)
        parts = {"fn": weight * gain, "base": beta, "scale": alpha}
        folded |= {f"layers.0.hc_{sub}_{part}": array for part, array in parts.items()}
    assert diff(tensors, folded)[:2] == (0, {})
    name = "model.layers.0.mlp_mhc_module.norm_gamma"
    changes = diff(tensors, tensors | {name: bfloat16(tensors[name])})[1]
    assert changes == {"0.ffn gain": "B is cast to bfloat16"}


def test_conventions_are_compared(diff, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for folder in (a, b):
        folder.mkdir()
        np.savez(folder / "model.npz", **original())

    def assert_says(status, words, *flags):
        got, changes, summary = diff(a, b, *flags)
        assert (got, changes) == (status, {})
        assert words in summary

    models.write_config(a)
    assert_says(1, "B has no config that gives its convention")
    assert_says(0, "Both conventions are deepseek_v4.", "--convention", "deepseek_v4")
    assert_says(2, "--set: expected a --convention", "--set", "iterations=7")
    models.write_config(b, hc_sinkhorn_iters=7)
    assert_says(1, "iterations is 20 in A and 7 in B")
    assert_says(1, "iterations is 20 in A and 7 in B", "--convention", "deepseek_v4")


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("start", ["ones", "stored ones", "trained"])
def test_an_optimisers_step_is_no_cast(start, backwards, diff, rng):
    before = {name: bfloat16(a).astype("f4") for name, a in original().items()}
    if start != "trained":
        before |= {name: np.ones_like(a) for name, a in before.items() if "fn" not in name}
    step = 1e-6 if start == "trained" else 1e-3
    after = {
        name: a + np.float32(step) * np.resize(np.float32([1, -1, 1]), a.shape)
        for name, a in before.items()
        if "head" not in name
    }
    if start == "stored ones" and not backwards:
        before = {name: bfloat16(a) for name, a in before.items()}
    sides = before, before | after
    status, changes, _ = diff(*sides[:: -1 if backwards else 1])
    assert (status, set(changes.values()) - {"B is 1 throughout"}) == (1, {UNKNOWN})


def test_a_step_from_bfloat16_is_no_cast_to_float16(diff):
    before = np.linspace(1, 1.9, 24).astype(ml_dtypes.bfloat16).astype("f4")
    a, b = (original() | {BIAS: bias} for bias in (before, before + np.sin(range(24)) * 4e-4))
    assert diff(a, b)[1] == {"1.attn bias": UNKNOWN}


@pytest.mark.parametrize(
    ("parts", "convert", "count", "cause"),
    [
        ("fn base scale", lambda a: bfloat16(a).astype("f4"), 81, "B is cast to bfloat16"),
        ("scale", lambda a: bfloat16(a).astype("f4"), 27, "B is cast to bfloat16"),
        (
            "fn base scale",
            lambda a: (a.view("u4") & 0xFFFF0000).view("f4"),
            81,
            "B is cast to bfloat16 by truncation",
        ),
        ("fn", lambda a: a.T, 27, "transposed"),
        ("scale", lambda a: a / np.float32(32**0.5), 27, "B = 0.1767767·A"),
        ("scale", lambda a: 2 * a + 1, 27, "B = 2·A + 1"),
        ("fn base scale", lambda a: a * np.float32(0.999), 81, "B = 0.999·A"),
    ],
)
def test_a_shared_cause_is_printed_once(parts, convert, count, cause, diff):
    a = named("layers.{i}.hc_{sub}_{part}", "hc_head_{part}", blocks=13)
    b = a | {name: convert(a[name]) for name in a if name.endswith(tuple(parts.split()))}
    _, changes, text = diff(a, b)
    assert changes == {f"{count} parameters": cause}
    assert "of 0.attn to head)" in text


def test_layers_that_are_off_by_one_take_linear_work(diff, monkeypatch):
    a, calls = models.tensors(blocks=30), []
    b = a | {re.sub(r"\d+", lambda k: str(int(k[0]) - 1), name): a[name] for name in a}
    real = differences.roundings_between
    monkeypatch.setattr(differences, "roundings_between", lambda *p: calls.append(p) or real(*p))
    changes = diff(a, {name: b[name] for name in a})[1]
    assert changes == {"174 parameters": "swapped: B holds A's values of the layer 2 later"}
    assert len(calls) < 2 * 174


def test_a_value_that_several_layers_have_names_none_of_them(diff):
    a = original() | {name: np.float32([1, 1, 2]) for name in original() if "ffn_scale" in name}
    assert diff(a, a | {SCALE: np.float32([1, 1, 2])})[1] == {"1.attn scale": UNKNOWN}


def test_draft_models_and_unknown_tensors_are_compared(diff):
    draft = named("mtp.{i}.hc_{sub}_{part}", "mtp.0.hc_head_{part}", blocks=1)
    tensors = original() | draft
    changed = tensors | {"mtp.0.hc_head_fn": tensors["mtp.0.hc_head_fn"].T}
    assert diff(tensors, changed)[:2] == (1, {"mtp.0/head weight": "transposed"})
    assert diff(tensors, changed, "--part", "mtp.0")[:2] == (1, {"head weight": "transposed"})
    assert diff(tensors, original())[:2] == (1, {"9 parameters": "only in A"})
    assert diff(draft, draft)[:2] == (0, {})
    for name in ("draft.hc_attn_fn", f"{WEIGHT}.scales", "mtp.1.hc_head_base"):
        a, b = (tensors | {name: np.uint8([value])} for value in (1, 2))
        assert diff(a, b)[:2] == (1, {f"other {name}": UNKNOWN})


MINE = {"model_type": "mine"}
GLM = {"model_type": "glm5_next"}


@pytest.mark.parametrize(
    ("a", "b", "flags", "status", "words"),
    [
        ({"hc_sinkhorn_iters": 20}, {"hc_sinkhorn_iters": 3}, [], 1, "is 20 in A and 3 in B"),
        ({"mhc_iters": 20}, {"mhc_iters": 3}, ["--convention", "glm5"], 1, "mhc_iters is 20 in A"),
        ({"mix": {"n_iter": 20}}, {"mix": {"n_iter": 3}}, [], 1, "mix.n_iter is 20 in A"),
        ({"hc_eps": 0.1}, {}, [], 1, "hc_eps is 0.1 in A and not stated in B"),
        ({"hc_mult": 4}, {"hc_mult": 2}, [], 1, "streams is 4 in A and 2 in B"),
        ({}, {"model_type": "yours"}, [], 1, "is mine in A and yours in B"),
        (GLM, {"mhc_recur_norm": 3}, ["--convention", "glm5"], 1, "is 20 in A and 3 in B"),
        (GLM, {"mhc_recur_norm": 20}, ["--convention", "glm5"], 0, "are equal"),
        ({"hc_sinkhorn_iters": 3, "vocab_size": 1}, {"mhc_recur_norm": 3}, [], 0, "are equal"),
        (GLM, GLM | {"engram_layer_ids": [1]}, [], 1, "before 1.attn in B"),
        (GLM, GLM | {"hc_mult": 2}, [], 2, "B cannot be loaded: config.json has hc_mult 2"),
        (GLM, GLM | {"num_hidden_layers": 1}, [], 1, "only in A"),
        (GLM, GLM | {"num_hidden_layers": 3}, [], 2, "layers.2.hc_attn_fn is missing"),
        ({}, {}, ["--convention", "hy4"], 2, "A cannot be loaded"),
    ],
)
def test_equal_tensors_under_other_configs(a, b, flags, status, words, diff, tmp_path):
    for name, config in (("a", a), ("b", b)):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "model.npz", **original())
        (tmp_path / name / "config.json").write_text(json.dumps(MINE | config))
    got, _, text = diff(tmp_path / "a", tmp_path / "b", *flags)
    assert (got, words in text, "are equal" in text) == (status, True, status == 0)
