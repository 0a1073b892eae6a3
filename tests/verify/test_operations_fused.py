"""The ops that inference engines fuse, and the options that add inputs."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.cli import main
from support.fused_port import FusedPort
from support.table import Inputs

V4 = CONVENTIONS["deepseek_v4"]
NORMED = {"output_norm_eps": 1e-5}
EVERYTHING = NORMED | {"norm_weight": True, "y_bias": True}
LEVELS = pytest.mark.parametrize(
    "level", ["quick", pytest.param("standard", marks=pytest.mark.slow)]
)


def check(op, port, **how):
    return verify.check(op, getattr(port, op), convention=V4, **{"dtype": "bfloat16"} | how)


def test_flashinfers_recording_passes_and_fails_under_another_convention():
    with np.load(Path(__file__).parents[1] / "data" / "post_pre.npz") as stored:
        inputs = dict(stored)
    outputs = {name: inputs.pop(name) for name in ("x_next", "u", "next_post", "next_res")}
    how = {"options": NORMED, "dtype": "float32", "require": "all"}
    verify.compare("post_pre", inputs, outputs, convention="glm5", **how).raise_if_failed()
    assert not verify.compare("post_pre", inputs, outputs, convention="liger", **how).passed
    with pytest.raises(ValueError, match="output_norm_weight: give the option output_norm_eps"):
        verify.compare("post_pre", inputs, outputs, convention="glm5")


@LEVELS
@pytest.mark.parametrize(
    "rounds", [(), ("statistic",), ("product",), ("statistic", "product", "normed")]
)
def test_the_output_norm_may_round_anywhere(rounds, level):
    port = FusedPort(V4, rounds=rounds)
    check("pre_from_projection", port, options=NORMED, level=level).raise_if_failed()


@LEVELS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_option_at_once(dtype, level):
    check("post_pre", FusedPort(V4), options=EVERYTHING, dtype=dtype, level=level).raise_if_failed()


@pytest.mark.parametrize("rounds", [("late",), ("later",), ("late", "later")])
@pytest.mark.slow
def test_reading_the_unrounded_streams_must_be_declared(rounds):
    port = FusedPort(V4, rounds=rounds)
    check("post_pre", port, rounding=["seam"], level="quick").raise_if_failed()
    (fault,) = check("post_pre", port, level="quick").faults
    assert (fault.name, '"seam"' in fault.message) == ("low_precision", True)


@pytest.mark.parametrize("parts", [1, 4])
def test_split_k_parts_count_by_their_sum(parts, tmp_path):
    port = FusedPort(V4, parts=parts)
    check("projection", port, level="quick").raise_if_failed()
    inputs = Inputs((2, 3), dtype=ml_dtypes.bfloat16)
    x, weight = inputs.x(), inputs.params().weight
    dots, squares = port.projection(x.reshape(6, 4, 5), weight)
    flags = ["verify", str(tmp_path / "dump.npz"), "--op", "projection", "--convention", "glm5"]
    for kept, status in ((parts, 0), (parts - 1, 1)):
        if kept:
            np.savez(flags[1], x=x, fn=weight, dots=dots[:kept], squares=squares[:kept])
            assert main(flags) == status


@pytest.mark.parametrize(
    ("bug", "name", "words"),
    [
        ("no_output_norm", "output_norm", "is skipped"),
        ("sum_for_mean", "output_norm", "divides its squares by 1"),
        ("no_output_gain", "output_norm", "output_norm_weight is ignored"),
        ("no_gain", "norm_weight", "norm_weight is ignored"),
        ("no_y_bias", "missing_parameter", "y_bias were 0"),
        ("lost_part", "wiring", "the last part is lost"),
        ("old_streams", "wiring", "reads the old streams"),
    ],
)
@pytest.mark.slow
def test_the_faults_of_a_fused_kernel_are_named(bug, name, words):
    (fault,) = check("post_pre", FusedPort(V4, bug), options=EVERYTHING, level="quick").faults
    assert (fault.name, words in fault.message) == (name, True), fault


def test_vectors_of_a_fused_op_list_its_inputs_in_order(tmp_path):
    flags = "--op post_pre --backward --convention deepseek_v41 --cases mild --format raw"
    flags += " --norm-weight --y-bias --output-norm-eps 1e-6 --grad-next-pre"
    assert main(["vectors", str(tmp_path), *flags.split()]) == 0
    for folder in tmp_path.glob("*/mild"):
        for path in folder.glob("expected_*"):
            np.fromfile(path).astype("f4").tofile(folder / path.name.removeprefix("expected_"))
    assert main(["verify", str(tmp_path), "--strict"]) == 0
    text = (tmp_path / "manifest.json").read_text().rpartition('"inputs"')[2]
    names = [
        "scale",
        "previous_pre",
        "norm_weight",
        "y_bias",
        "output_norm_weight",
        "grad_next_pre",
    ]
    places = [text.index(f'"{name}"') for name in names]
    assert places == sorted(places)
