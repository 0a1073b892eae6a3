"""Roundings that name a type, on ports that quantise as the engines do."""

from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import verify
from mhc_np.cli import main

V4 = {"convention": "deepseek_v4"}


def in_blocks(size, quantise):
    def rounding(array):
        length = array.shape[-1]
        padded = np.pad(array.astype(np.float32), [(0, 0), (0, -length % size)])
        blocks = padded.reshape(len(array), padded.shape[1] // size, size)
        return quantise(blocks).reshape(padded.shape)[:, :length]

    return rounding


def e4m3(size, scale_of):
    def quantise(blocks):
        scale = scale_of(np.abs(blocks).max(-1, keepdims=True))
        levels = np.clip(blocks * (1 / scale), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        return levels.astype(np.float32) * scale

    return in_blocks(size, quantise)


def q8_0(blocks):
    kind = gguf.GGMLQuantizationType.Q8_0
    return gguf.dequantize(gguf.quantize(blocks, kind), kind) if blocks.size else blocks


def q8_k(blocks):
    inverse = -127 / np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30)
    return np.rint(blocks * inverse) * (1 / inverse)


def power(direction, values):
    return np.exp2(direction(np.log2(np.maximum(values, 1e-37))))


WAYS = {
    "float16": lambda a: a.astype(np.float16).astype(np.float32),
    "bfloat16": lambda a: a.astype(ml_dtypes.bfloat16).astype(np.float32),
    "fp8 of vLLM": e4m3(128, lambda top: np.maximum(top, 1e-10) / 448),
    "fp8 of DeepGEMM": e4m3(128, lambda top: np.maximum(top, 1e-4) / 448),
    "fp8 with UE8M0": e4m3(128, lambda top: power(np.ceil, np.maximum(top, 1e-4) / 448)),
    "mxfp8 rounded up": e4m3(32, lambda top: power(np.ceil, top / 448)),
    "mxfp8 of the OCP": e4m3(32, lambda top: power(np.floor, top / 256)),
    "q8_0": in_blocks(32, q8_0),
    "q8_k": in_blocks(256, q8_k),
}


def head(factor=1, **rounded):
    """DeepSeek-V4's, which rounds the tensors that are named."""

    def held(what, array):
        return WAYS[rounded[what]](array) if what in rounded else array

    def port(x, weight, bias, scale):
        wide = x.astype(np.float32)
        v = wide.reshape(len(x), x.shape[1] * x.shape[2])
        v = v / np.sqrt((v * v).mean(1, keepdims=True) + np.float32(1e-6))
        mixes = held("logits", held("normalised", v) @ held("weight", weight).T)
        h_pre = 0.5 + 0.5 * np.tanh((scale * mixes + bias).astype(float) / 2) + 1e-6
        out = np.einsum("tj,tjc->tc", held("coefficients", h_pre.astype(np.float32)), wide)
        return held("output", (factor * out).astype(x.dtype)).astype(x.dtype)

    return port


def passes(port, rounding, dtype=np.float32):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((24, 4, 200)) * np.geomspace(1e-3, 10, 24)[:, None, None]
    arrays = rng.standard_normal((4, 800)) / 28, rng.standard_normal(4), np.ones(1)
    inputs = {"x": x.astype(dtype)}
    inputs |= mhc_np.HeadParams(*(array.astype(np.float32) for array in arrays))._asdict()
    outputs = {"out": port(**inputs)}
    return verify.compare("head", inputs, outputs, rounding=rounding, **V4)


@pytest.fixture
def no_search(monkeypatch):
    """For tests of the verdict alone, since looking for a cause takes far longer."""
    monkeypatch.setattr("mhc_np.verify.search._MOST_FINDINGS", 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("what", ["weight", "normalised", "output"])
def test_a_rounding_passes_only_if_declared_and_hides_no_small_error(what, way, no_search):
    declared = [f"{what}:{way.split()[0]}"]
    for dtype in (np.float32, ml_dtypes.bfloat16):
        passes(head(**{what: way}), declared, dtype).raise_if_failed()
    assert not passes(head(**{what: way}), [])
    assert not passes(head(1.002, **{what: way}), declared)


@pytest.mark.parametrize("way", ["float16", "bfloat16", "q8_0"])
@pytest.mark.parametrize("what", ["logits", "coefficients"])
def test_the_roundings_that_widen_tolerances_take_a_type(what, way, no_search):
    passes(head(**{what: way}), [f"{what}:{way}"]).raise_if_failed()
    assert not passes(head(**{what: way}), [what])
    assert not passes(head(1.02, **{what: way}), [f"{what}:{way}"])


def test_ggml_follows_the_weights_type_where_that_is_known(no_search):
    for way in ("float16", "bfloat16", "q8_0", "q8_k"):
        assert passes(head(normalised=way), ["ggml"])
        port = head(normalised=way, weight="q8_0")
        assert passes(port, ["ggml", "weight:q8_0"]).passed == (way == "q8_0")


def test_the_report_says_which_type_to_declare():
    (fault,) = passes(head(weight="bfloat16"), []).faults
    assert (fault.name, fault.message[-17:]) == ("low_precision", '"weight:bfloat16"')


@pytest.mark.parametrize(
    ("what", "way", "dtype"),
    [("output", "fp8 with UE8M0", "bfloat16")]
    + [
        pytest.param(what, way, ("float32", "bfloat16")[(i + j) % 2], marks=pytest.mark.slow)
        for i, what in enumerate(["weight", "normalised", "output"])
        for j, way in enumerate(WAYS)
    ],
)
def test_every_case_of_check_allows_it(what, way, dtype):
    how = {"rounding": [f"{what}:{way.split()[0]}"], "dtype": dtype, "level": "quick"}
    verify.check("head", head(**{what: way}), **how, **V4).raise_if_failed()


def test_files_take_it(tmp_path, rng, no_search):
    x, h_pre = rng.standard_normal((4, 4, 64), np.float32), rng.random((4, 4), np.float32)
    np.savez(tmp_path / "u.npz", x=x, h_pre=h_pre, u=WAYS["q8_0"](mhc_np.aggregate(x, h_pre)))
    command = ["verify", str(tmp_path / "u.npz"), "--op", "aggregate", "--convention", "plain"]
    statuses = [main([*command, "--rounding", w]) for w in ("output:q8_0", "output", "output:q9")]
    assert statuses == [0, 1, 2]


@pytest.mark.parametrize(
    ("rounding", "words"),
    [
        (["outputs"], "expected one of 'coefficients', .* 'float16_sums', got 'outputs'"),
        (["tf32:fp8"], "before a type: expected one of 'coefficients', .* 'output', got 'tf32'"),
        (["output:int8"], "type of output: expected one of 'float16', .* 'q8_k', got 'int8'"),
        (["weight:fp8", "weight:q8_0"], "one type for weight, got fp8 and q8_0"),
    ],
)
def test_a_wrong_word_gets_the_right_ones(rounding, words):
    with pytest.raises(ValueError, match=words):
        passes(head(), rounding)


def test_mxfp8_refuses_a_scale_that_wastes_the_range():
    """With the block's largest value scaled to 1, and not to 256, its small values are lost."""
    x = np.zeros((1, 4, 32), np.float32)
    x[0, 0] = [1, *[2.0**-11] * 31]
    inputs, how = {"x": x, "h_pre": np.ones((1, 4), np.float32)}, {"rounding": ["output:mxfp8"]}
    for top, passes in [(256, True), (1, False)]:
        u = e4m3(32, lambda largest, top=top: power(np.floor, largest / top))(x.sum(1))
        report = verify.compare("aggregate", inputs, {"u": u}, convention="plain", **how)
        assert report.passed == passes


# llama.cpp on Arm, which adds up the products of an F16 weight in float16.

F16 = ["ggml", "weight:float16"]


def test_a_real_run_on_arm_passes_as_ggml_and_a_small_error_does_not(no_search):
    inputs = dict(np.load(Path(__file__).parents[1] / "data/llama_cpp/pre_gate_f16_arm.npz"))
    out = inputs.pop("out")

    def passes(factor, rounding):
        return verify.compare("head", inputs, {"out": factor * out}, rounding=rounding, **V4).passed

    assert [passes(factor, F16) for factor in (1, 1.005, 1.05)] == [True, False, False]
    assert [passes(factor, [*F16, "float16_sums"]) for factor in (1, 1.05)] == [True, False]
    assert not passes(1, ["normalised:float16", "weight:float16"])


def like_llama_cpp(lanes, width, fused=True):
    """The inputs and outputs of layer_pre. With no `lanes`, it adds up in float32, as on x86."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((8, 4, width), np.float32)
    weight = (rng.standard_normal((24, 4 * width)) / width**0.5).astype(np.float16)
    bias, scale = rng.standard_normal(24, np.float32), np.float32([0.5, 0.2, 1])
    v = x.reshape(8, -1) / np.sqrt((x * x).mean((1, 2)) + np.float32(1e-6))[:, None]
    terms = v.astype(np.float16)[:, None].astype(np.float64) * weight
    if lanes:
        sums = np.float16(0)
        for step in np.split(terms if fused else terms.astype(np.float16), 4 * width // lanes, -1):
            sums = (sums + step).astype(np.float16)
        a, b, c, d = np.split(sums, 4, -1)
        terms = (a + c) + (b + d) if lanes == 32 else sums
    z = terms.sum(-1, np.float32) * np.repeat(scale, [4, 4, 16]) + bias
    gates = 1 / (1 + np.exp(-z[:, :8]))
    h_res = mhc_np.sinkhorn(z[:, 8:].reshape(8, 4, 4), backend="numpy", **V4)
    u = ((gates[:, :4, None] + np.float32(1e-6)) * x).sum(1)
    inputs = {"x": x, "weight": weight.astype(np.float32), "bias": bias, "scale": scale}
    return inputs, {"u": u, "h_post": 2 * gates[:, 4:], "h_res": h_res}


@pytest.mark.parametrize(("lanes", "width"), [(32, 32), (8, 32), (8, 4096)])
def test_ggml_allows_the_float16_sums_of_one_token_and_of_a_batch(lanes, width, no_search):
    inputs, outputs = like_llama_cpp(lanes, width)
    for rounding in (F16, [*F16, "float16_sums"]):
        assert verify.compare("layer_pre", inputs, outputs, rounding=rounding, **V4).passed
        scaled = outputs | {"u": np.float32(1.05) * outputs["u"]}
        assert not verify.compare("layer_pre", inputs, scaled, rounding=rounding, **V4).passed


def test_a_run_on_x86_gets_none_of_the_slack_for_arm(no_search):
    inputs, outputs = like_llama_cpp(None, 1024)
    assert verify.compare("layer_pre", inputs, outputs, rounding=F16, **V4).passed
    outputs["h_post"] *= np.float32(1.0002)
    assert not verify.compare("layer_pre", inputs, outputs, rounding=F16, **V4).passed


def test_float16_sums_in_another_order_are_advised_their_own_word():
    run = like_llama_cpp(16, 1024, fused=False)
    (fault,) = verify.compare("layer_pre", *run, rounding=F16, **V4).faults
    assert fault.message.endswith('"float16_sums"')
    assert verify.compare("layer_pre", *run, rounding=[*F16, "float16_sums"], **V4).passed
