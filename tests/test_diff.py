"""``mhc-np diff``, on conversions with a planted change."""

import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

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
        changes = dict(re.findall(r"^(\S+ \w+) \(.*?\): ([^;\n]*)", out, re.MULTILINE))
        return status, changes, " ".join(out.splitlines()[-2:]) + error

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
        (WEIGHT, lambda a: bfloat16(1.02 * a), UNKNOWN),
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
    assert list(changes.values()) == ["A is cast to float32"] * 15


def test_the_same_values_are_equal_under_other_names_and_types(diff):
    tensors = {name: bfloat16(array) for name, array in models.tensors().items()}
    tensors[BIAS][8:10] = -np.inf, np.nan
    renamed = zip(models.tensors(models.TRANSFORMERS), tensors.values(), strict=True)
    status, changes, summary = diff(tensors, {name: a.astype(float) for name, a in renamed})
    assert (status, changes) == (0, {})
    assert "All 15 parameters are equal. Neither has a config" in summary


def test_swapped_and_missing_layers(diff):
    tensors, other = original(), WEIGHT.replace("attn", "ffn")
    swapped = tensors | {WEIGHT: tensors[other], other: bfloat16(tensors[WEIGHT])}
    assert diff(tensors, swapped)[1] == {
        "1.attn weight": "swapped: B holds A's weight of 1.ffn",
        "1.ffn weight": "swapped: B holds A's weight of 1.attn, and B is cast to bfloat16",
    }
    status, changes, _ = diff(tensors, {k: a for k, a in tensors.items() if "layers.0" in k})
    assert (status, list(changes.values())) == (1, ["only in A"] * 9)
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
    assert (status, len(changes), changes.pop("0.ffn weight")) == (1, 5, UNKNOWN)
    assert changes["1.ffn weight"].startswith("its res logits are transposed, and")
    assert all(f"B is quantised to {kind}" in change for change in changes.values())


def test_a_norms_weight_is_compared_alone_or_folded_in(diff):
    with np.load(Path(__file__).parent / "data/openpangu2_stack.npz") as stored:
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


def test_a_draft_model_is_compared_on_request(diff):
    tensors = original() | named("mtp.{i}.hc_{sub}_{part}", "mtp.0.hc_head_{part}", blocks=1)
    changed = tensors | {"mtp.0.hc_head_fn": tensors["mtp.0.hc_head_fn"].T}
    assert diff(tensors, changed)[:2] == (0, {})
    assert diff(tensors, changed, "--part", "mtp.0")[:2] == (1, {"head weight": "transposed"})
