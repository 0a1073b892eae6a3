"""Test vectors: written by the package, answered by a port, and verified."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mhc_np import CONVENTIONS
from mhc_np.verify import vectors
from support.ports import NumpyPort

ROOT = Path(__file__).parents[2]
V4 = CONVENTIONS["deepseek_v4"]
FLAGS = ["--op", "layer_pre", "--convention", "deepseek_v4"]


def read(folder, name, entry):
    """A reader written from the documentation of the format."""
    path = folder / entry["file"]
    if path.suffix == ".bin":
        return np.fromfile(path, entry["dtype"]).reshape(entry["shape"])
    if path.suffix == ".safetensors":
        return load_file(path)[name]
    with np.load(path) as arrays:
        return arrays[name].view(entry["dtype"])


def answer(folder, port):
    """Write the port's outputs, and return whether they lie within the stored tolerances."""
    within = []
    for case in json.loads((folder / "manifest.json").read_text())["cases"]:
        inputs, expected, tolerances = (
            [read(folder, *item) for item in case[group].items()]
            for group in ("inputs", "expected", "tolerances")
        )
        with np.errstate(all="ignore"):
            outputs = dict(zip(case["outputs"], getattr(port, case["op"])(*inputs), strict=True))
        for (name, entry), want, allowed in zip(
            case["outputs"].items(), expected, tolerances, strict=True
        ):
            within.append((np.abs(outputs[name].astype(float) - want) <= allowed).all())
            path = folder / entry["file"]
            if path.suffix == ".bin":
                path.write_bytes(outputs[name].tobytes())
            else:
                np.savez(path, **outputs) if path.suffix == ".npz" else save_file(outputs, path)
    return all(within)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", ["npz", "safetensors", "raw"])
@pytest.mark.slow
def test_vectors_round_trip_with_no_flag_given_twice(form, dtype, tmp_path, run):
    folder, flags = tmp_path / "v", [*FLAGS, "--set", "iterations=7", "--dtype", dtype]
    assert run("vectors", folder, *flags, "--format", form, "--widths", 8, "--streams", 3)[0] == 0
    assert run("verify", folder)[0] == 2
    assert answer(folder, NumpyPort(V4, iterations=7))
    assert run("verify", folder)[0] == 0
    assert not answer(folder, NumpyPort(V4, iterations=7, post_scale=1))
    status, output = run("verify", folder, "--cases", "mild-n3")
    assert (status, "post_scale: h_post is 1·sigmoid" in output) == (1, True)


def test_a_case_without_outputs_fails_unless_others_are_chosen(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild", "tokens_3")
    answer(tmp_path, NumpyPort(V4))
    (tmp_path / "layer_pre/tokens_3/outputs.npz").unlink()
    status, output = run("verify", tmp_path)
    assert (status, "missing_output" in output, "tokens_3" in output) == (1, True, True)
    assert run("verify", tmp_path, "--cases", "mild", "--strict")[0] == 0
    assert run("verify", tmp_path, "--cases", "mild", "tokens_3")[0] == 1


def test_an_output_missing_from_one_case_is_reported(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild", "tokens_3", "--format", "raw")
    answer(tmp_path, NumpyPort(V4))
    (tmp_path / "layer_pre/tokens_3/h_res.bin").unlink()
    status, output = run("verify", tmp_path)
    assert (status, 'h_res is given in other cases, and missing in "tokens_3"' in output) == (
        1,
        True,
    )


def test_a_stress_case_in_files_warns_unless_strict(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild", "extreme_logits")
    assert not answer(tmp_path, NumpyPort(V4, "unshifted"))
    status, output = run("verify", tmp_path)
    assert (status, "warning, overflow" in output) == (0, True)
    assert run("verify", tmp_path, "--strict")[0] == 1


def test_an_op_without_outputs_fails_unless_another_is_chosen(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--op", "layer", "--cases", "mild")
    answer(tmp_path, NumpyPort(V4, iterations=2))
    (tmp_path / "layer/mild/outputs.npz").unlink()
    assert run("verify", tmp_path, "--iterations", 2)[0] == 1
    assert run("verify", tmp_path, "--iterations", 2, "--op", "layer_pre")[0] == 0


def test_vectors_never_lose_a_file(tmp_path, run, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    folder = tmp_path / "v"
    command = [
        "vectors",
        folder,
        "--convention",
        "plain",
        "--cases",
        "mild",
        "--backward",
        "--format",
        "raw",
    ]
    assert run(*command)[0] == 0
    assert (folder / "layer_backward/mild/grad_u.bin").exists()
    (notes := folder / "layer" / "notes.txt").write_text("mine")
    before = contents()
    assert "give --overwrite" in run(*command)[1]
    assert "notes.txt: is no part of the vectors" in run(*command, "--overwrite")[1]
    assert contents() == before
    notes.unlink()
    assert run(*command, "--overwrite")[0] == 0

    def interrupted(*args):
        raise KeyboardInterrupt

    before = contents()
    monkeypatch.setattr(vectors, "_save", interrupted)
    assert run(*command, "--overwrite")[0] == 130
    assert (contents(), list(tmp_path.iterdir())) == (before, [folder])


def test_vectors_never_replace_the_working_directory(tmp_path, run, monkeypatch):
    (inside := tmp_path / "empty").mkdir()
    monkeypatch.chdir(inside)
    for folder in (".", "..", inside):
        status, output = run("vectors", folder, *FLAGS, "--cases", "mild", "--overwrite")
        assert (status, "holds the working directory" in output) == (2, True), output


@pytest.mark.parametrize("sample", ["vectors-v1", "dump-v1", "vectors-v2", "dump-v2", "vectors-v4"])
def test_files_of_every_version_still_open(sample, run):
    assert run("verify", ROOT / "tests" / "data" / sample)[0] == 0


@pytest.mark.skipif(shutil.which("cc") is None, reason="no C compiler")
@pytest.mark.slow
def test_the_c_example_fails_with_one_iteration_less(tmp_path, run):
    """The manual runs it as it is."""
    folder, program = tmp_path / "vectors", tmp_path / "layer_port"
    run("vectors", folder, "--convention", "deepseek_v4", "--op", "layer", "--format", "raw")
    source = ROOT / "docs/examples/layer_port.c"
    build = ["cc", "-O2", "-Wall", "-Werror", "-DITERATIONS=19", source, "-o", program, "-lm"]
    subprocess.run(build, check=True)
    subprocess.run([program, *folder.glob("layer/*")], check=True)
    got, output = run("verify", folder)
    assert (got, "matches 19" in output, "skipped" in output) == (1, True, False), output


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_a_misspelt_output_is_an_error(flags, tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild")
    answer(tmp_path, NumpyPort(V4))
    with np.load(path := tmp_path / "layer_pre/mild/outputs.npz") as stored:
        outputs = dict(stored)
    np.savez(path, u=outputs["u"], h_post=outputs["h_post"], hres=0 * outputs["h_res"])
    status, output = run("verify", tmp_path, *flags)
    assert (status, "lack h_res, and hold hres" in output) == (2, True)


@pytest.mark.parametrize("flags", [["--strict"], ["--require", "all"], ["--require", "h_res"]])
def test_an_output_that_is_never_written_fails_only_if_it_is_required(flags, tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild", "--format", "raw")
    answer(tmp_path, NumpyPort(V4))
    (tmp_path / "layer_pre/mild/h_res.bin").unlink()
    status, output = run("verify", tmp_path)
    assert (status, "not checked: h_res" in output) == (0, True)
    assert run("verify", tmp_path, *flags)[0] == 1


@pytest.mark.slow
def test_vectors_are_small_unless_a_level_is_named_and_large_ones_find_a_size(tmp_path, run):
    flags = ["--op", "layer", "--convention", "deepseek_v4"]
    run("vectors", small := tmp_path / "small", *flags)
    assert sum(path.stat().st_size for path in small.rglob("*")) < 15e6
    run("vectors", large := tmp_path / "large", *flags, "--level", "standard", "--widths", 8)

    class FirstTile(NumpyPort):
        def layer(self, x, *others):
            return [(a.T * (np.arange(len(x)) < 2048)).T for a in super().layer(x, *others)]

    answer(large, FirstTile(V4))
    status, output = run("verify", large)
    assert (status, "size:" in output and "tokens ≥ 2055" in output) == (1, True), output


@pytest.mark.parametrize("name", ["hy4", "mhc_lite", "deepseek_v41"])
def test_vectors_of_other_conventions_and_of_few_tokens(name, tmp_path, run):
    flags = ["--op", "layer", "--convention", name, "--level", "quick", "--tokens", 2, 40]
    assert run("vectors", tmp_path, *flags)[0] == 0
    assert answer(tmp_path, NumpyPort(CONVENTIONS[name], returns_pre=name == "deepseek_v41"))
    status, output = run("verify", tmp_path, "--strict")
    assert (status, "covered: 2 and 40 tokens" in output) == (0, True), output


def test_cases_that_were_chosen_in_writing_need_not_show_everything(run, tmp_path):
    flags = "--op", "layer_post", "--cases", "tiny_tokens", "--strict"
    run("vectors", tmp_path / "v", "--convention", "plain", *flags)
    case = tmp_path / "v" / "layer_post" / "tiny_tokens"
    np.savez(case / "outputs.npz", x_next=np.load(case / "expected.npz")["x_next"].astype("f4"))
    status, text = run("verify", tmp_path / "v")
    assert (status, "post_scale" in text) == (0, True)
