"""Whatever is done to a file, the command ends with a verdict or with one clear line."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import mhc_np
from mhc_np.cli import main
from support import models
from support.processes import python

DATA = Path(__file__).parents[1] / "data"
ODD_VALUES = [None, True, -1, 1.5, 10**30, "", "x", [], [[]], [-1], [0, 10**30], {}, {"a": 1}]


def assert_ends_cleanly(args, capsys):
    status, error = main([str(arg) for arg in args]), capsys.readouterr().err
    assert status in (0, 1, 2)
    assert len(error.splitlines()) == (status == 2), error


def damaged(data, rng):
    """Headers lie at the start of a file, and a zip's directory at its end."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        data[rng.integers(-200, 200) % len(data)] = rng.choice([*b"0123456789-(),'\0\xff"])
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("form", ["npy", "npz", "compressed.npz", "safetensors"])
def test_damaged_dumps(form, tmp_path, rng, capsys):
    x, h_pre = rng.standard_normal((2, 4, 3), np.float32), rng.random((2, 4), np.float32)
    tensors, path = (
        {"x": x, "h_pre": h_pre, "u": mhc_np.aggregate(x, h_pre)},
        tmp_path / f"x.{form}",
    )
    if form == "npy":
        for name, array in tensors.items():
            np.save(tmp_path / name, array)
    elif form == "safetensors":
        save_file(tensors, path)
    else:
        (np.savez if form == "npz" else np.savez_compressed)(path, **tensors)
    whole, target = path.read_bytes(), tmp_path if form == "npy" else path
    for _ in range(120):
        path.write_bytes(damaged(whole, rng))
        assert_ends_cleanly(
            ["verify", target, "--op", "aggregate", "--convention", "plain"], capsys
        )


def with_each_value_replaced(node, rng):
    keys = range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
    for key in keys:
        if key in ("expected", "tolerances"):
            continue
        odd = [ODD_VALUES[k] for k in rng.choice(len(ODD_VALUES), 2)]
        for value in (*odd, *with_each_value_replaced(node[key], rng)):
            changed = node.copy()
            changed[key] = value
            yield changed


@pytest.mark.parametrize("sample", ["dump-v1", pytest.param("vectors-v1", marks=pytest.mark.slow)])
def test_manifests_with_odd_values(sample, tmp_path, rng, capsys):
    folder = shutil.copytree(DATA / sample, tmp_path / sample)
    for document in with_each_value_replaced(
        json.loads((folder / "manifest.json").read_text()), rng
    ):
        (folder / "manifest.json").write_text(json.dumps(document))
        assert_ends_cleanly(["verify", folder], capsys)


def test_configs_with_odd_values(tmp_path, capsys):
    np.savez(tmp_path / "model.npz", **models.tensors(blocks=1))
    for key in (
        "model_type",
        "text_config",
        "hc_mult",
        "hc_eps",
        "hc_sinkhorn_iters",
        "num_hidden_layers",
    ):
        for value in ODD_VALUES:
            models.write_config(tmp_path, **{key: value})
            assert_ends_cleanly(["inspect", tmp_path, "--tokens", 1, "--tolerance", 1], capsys)


def refusal(args, capsys):
    assert main([str(arg) for arg in args]) == 2
    return capsys.readouterr().err


SINKHORN = "--op", "sinkhorn", "--convention", "plain"


@pytest.mark.parametrize(
    ("descr", "shape", "words"),
    [
        ((), (), "damaged"),
        ("<f4", (0, 10**30), "no array can have"),
        ("<f4", (10**4000, 10**4000), "no array can have"),
        ("<f4", (0, 10**9, 10**9), "expected some tokens"),
    ],
    ids=["no type", "long axis", "axes of 4000 digits", "no tokens"],
)
def test_a_header_with_nothing_behind_it(descr, shape, words, tmp_path, capsys):
    for name in ("logits", "h_res"):
        with (tmp_path / f"{name}.npy").open("wb") as file:
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
    message = refusal(["verify", tmp_path, *SINKHORN], capsys)
    assert words in message
    assert ".npy" in message


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compression_with_no_bound_on_memory_is_refused(method, tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "dump.npz", "w", method) as archive:
        archive.writestr("logits.npy", bytes(1000))
    assert "deflate" in refusal(["verify", tmp_path / "dump.npz", *SINKHORN], capsys)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_loop_of_links(tmp_path, capsys):
    folder = shutil.copytree(DATA / "dump-v1", tmp_path / "dump")
    (folder / "z.bin").unlink()
    (folder / "z.bin").symlink_to("z.bin")
    assert "z.bin: no such file" in refusal(["verify", folder], capsys)


def test_a_missing_dump_is_reported_before_any_missing_flag(tmp_path, capsys):
    assert "absent: no such file or folder" in refusal(["verify", tmp_path / "absent"], capsys)


def test_a_long_value_is_not_quoted_whole(tmp_path, capsys):
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "convention": "x" * 10**5}))
    message = refusal(["verify", tmp_path], capsys)
    assert "convention: expected" in message
    assert len(message) < 1100


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.slow
def test_every_reader_under_a_cap_on_memory_and_time(tmp_path):
    code = f"from support.fuzzing import fuzz; print(fuzz({str(tmp_path)!r}, 500))"
    assert python(code, cwd=DATA.parent, OPENBLAS_NUM_THREADS="1") == "[]"
