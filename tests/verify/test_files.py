import json
import shutil
import struct
import subprocess
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mhc_np import CONVENTIONS
from mhc_np.cli import main
from mhc_np.verify.files import recording, vectors
from support.ports import NumpyPort
from support.table import Inputs

ROOT = Path(__file__).parents[2]
V4 = CONVENTIONS["deepseek_v4"]
FLAGS = ["--op", "layer_pre", "--convention", "deepseek_v4"]


@pytest.fixture
def run(capsys):
    def run(*args):
        status = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        if status == 2:
            assert len(captured.err.splitlines()) == 1
        return status, " ".join((captured.out + captured.err).split())

    return run


def dump(dtype=np.float32, **changes):
    """As a port in the wild saves it: its own names, two leading axes, flat streams."""
    inputs = Inputs((6,), width=10, dtype=dtype)
    x, params = inputs.x(), inputs.params()
    u, post, res = NumpyPort(V4, **changes).layer_pre(x, *params)
    return {
        "hidden_states": x.reshape(2, 3, 40),
        **dict(zip(("fn", "base", "scale"), params, strict=True)),
        "collapsed": u.reshape(2, 3, 10),
        "post": post.reshape(6, 4, 1),
        "comb": res.reshape(2, 3, 4, 4),
    }


def save(form, folder, tensors):
    if form == "safetensors":
        save_file(tensors, path := folder / "dump.safetensors")
        return path
    if form == "raw":
        entries = {}
        (folder / "data").mkdir()
        for name, array in tensors.items():
            (folder / "data" / name).write_bytes(array.tobytes())
            entries[name] = {
                "file": f"data\\{name}",
                "dtype": array.dtype.name,
                "shape": array.shape,
            }
        text = json.dumps({"version": 1, "tensors": entries}, indent=1).replace("\n", "\r\n")
        (folder / "manifest.json").write_bytes(text.encode("utf-8-sig"))
        return folder
    if "fortran" in form:
        tensors = {name: np.asfortranarray(array) for name, array in tensors.items()}
    if "npy" in form:
        for name, array in tensors.items():
            np.save(folder / name, array)
        return folder
    (np.savez_compressed if "compressed" in form else np.savez)(folder / "dump.npz", **tensors)
    return folder / "dump.npz"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "form", ["npz", "compressed", "compressed fortran", "npy", "npy fortran", "safetensors", "raw"]
)
@pytest.mark.parametrize("chunk", [1, 400, 2**19])
def test_dumps_as_people_save_them(form, dtype, chunk, tmp_path, run, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_VALUES", chunk)
    status, output = run("verify", save(form, tmp_path, dump(dtype)), *FLAGS)
    assert status == 0, output
    assert f"{np.dtype(dtype).name}: passed" in output
    assert "hidden_states (2, 3, 40) as x (6, 4, 10)" in output


def test_a_fault_in_a_dump_is_named_and_set_declares_it(tmp_path, run):
    path = save("npz", tmp_path, dump(iterations=10))
    status, output = run("verify", path, *FLAGS, "--json")
    assert (status, json.loads(output)["faults"][0]["name"]) == (1, "iterations")
    assert run("verify", path, *FLAGS, "--set", "iterations=10")[0] == 0


def test_what_is_ambiguous_is_named_and_can_be_settled(tmp_path, run):
    def verify(tensors, *flags):
        return run("verify", save("npz", tmp_path, tensors), *FLAGS, *flags)

    both = dump() | {"x": np.zeros(3)}
    assert "could each be x" in verify(both)[1]
    assert verify(both, "--map", "x=hidden_states")[0] == 0

    halves = dump(ml_dtypes.bfloat16)
    as_bits = {name: a.view(np.uint16) if a.itemsize == 2 else a for name, a in halves.items()}
    widened = {name: array.astype(np.float32) for name, array in halves.items()}
    assert "may be the bits of bfloat16" in verify(as_bits)[1]
    assert "give that as the dtype" in verify(widened)[1]
    assert (
        verify(as_bits, "--dtype", "bfloat16")[0] == verify(widened, "--dtype", "bfloat16")[0] == 0
    )

    for changes, words in [
        ({"fn": dump()["fn"].T}, "transpose it"),
        ({"comb": dump()["comb"].reshape(3, 2, 4, 4)}, "different orders"),
        (
            {"hidden_states": dump()["hidden_states"].reshape(6, 4, 10).mT},
            "streams are on the last axis",
        ),
        ({"post": np.zeros((5, 4))}, "h_post: expected shape (6, 4)"),
        ({"post": np.array([{}])}, "got object"),
        ({"base": None}, "needs bias"),
        ({"post": None, "comb": None, "collapsed": None}, "needs u, h_post, h_res"),
    ]:
        status, output = verify(
            {name: a for name, a in (dump() | changes).items() if a is not None}
        )
        assert (status, words in output) == (2, True), output


@pytest.mark.parametrize("form", ["npz", "npy", "safetensors", "raw"])
def test_a_truncated_file_is_named(form, tmp_path, run):
    path = save(form, tmp_path, dump())
    file = {"npy": path / "fn.npy", "raw": path / "data" / "fn"}.get(form, path)
    file.write_bytes(file.read_bytes()[:-9])
    status, output = run("verify", path, *FLAGS)
    assert (status, f"{file.name}: truncated" in output) == (2, True), output


def test_headers_that_claim_terabytes_allocate_nothing(tmp_path, run):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 4, 4096)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", 2**50) + b"{}")
    for path in (tmp_path, tmp_path / "a.npz", tmp_path / "a.safetensors"):
        status, output = run("verify", path, *FLAGS)
        assert (status, "truncated" in output) == (2, True), output


@pytest.mark.parametrize("name", ["../secret", "..\\secret", "/etc/hostname", "C:\\secret", "link"])
def test_a_manifest_cannot_leave_its_folder(name, tmp_path, run):
    (folder := tmp_path / "dump").mkdir()
    (tmp_path / "secret").write_bytes(bytes(4))
    (folder / "link").symlink_to(tmp_path / "secret")
    entry = {"file": name, "dtype": "float32", "shape": [1]}
    (folder / "manifest.json").write_text(json.dumps({"version": 1, "tensors": {"x": entry}}))
    status, output = run("verify", folder, *FLAGS)
    assert (status, "leaves the folder" in output) == (2, True)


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


def test_missing_outputs_are_skips(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--cases", "mild", "tokens_3")
    answer(tmp_path, NumpyPort(V4))
    (tmp_path / "layer_pre/tokens_3/outputs.npz").unlink()
    status, output = run("verify", tmp_path)
    assert (status, 'skipped "tokens_3"' in output) == (0, True)
    assert run("verify", tmp_path, "--strict")[0] == 1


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


def test_an_op_without_outputs_fails_only_when_strict(tmp_path, run):
    run("vectors", tmp_path, *FLAGS, "--op", "layer", "--cases", "mild")
    answer(tmp_path, NumpyPort(V4, iterations=2))
    (tmp_path / "layer/mild/outputs.npz").unlink()
    assert run("verify", tmp_path, "--iterations", 2)[0] == 0
    assert run("verify", tmp_path, "--iterations", 2, "--strict")[0] == 1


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


def test_an_option_given_as_a_flag_overrides_the_manifests(tmp_path, run):
    logits = np.float32([[0, 0.5, 1]])
    folder = save("raw", tmp_path, {"logits": logits, "weights": np.float32([[0, 0.25, 0.75]])})
    manifest = json.loads((folder / "manifest.json").read_text("utf-8-sig"))
    manifest |= {"op": "project_simplex", "options": {"temperature": 3}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert run("verify", folder)[0] == 1
    assert run("verify", folder, "--temperature", 1)[0] == 0


@pytest.mark.parametrize("sample", ["vectors-v1", "dump-v1", "vectors-v2", "dump-v2"])
def test_files_of_every_version_still_open(sample, run):
    assert run("verify", ROOT / "tests" / "data" / sample)[0] == 0


@pytest.mark.skipif(shutil.which("cc") is None, reason="no C compiler")
@pytest.mark.parametrize(
    ("iterations", "status", "words"), [(20, 0, "passed"), (19, 1, "matches 19")]
)
def test_the_c_example(iterations, status, words, tmp_path, run):
    folder, program = tmp_path / "vectors", tmp_path / "layer_port"
    run("vectors", folder, "--convention", "deepseek_v4", "--op", "layer", "--format", "raw")
    source = ROOT / "docs/examples/layer_port.c"
    build = [
        "cc",
        "-O2",
        "-Wall",
        "-Werror",
        f"-DITERATIONS={iterations}",
        source,
        "-o",
        program,
        "-lm",
    ]
    subprocess.run(build, check=True)
    subprocess.run([program, *folder.glob("layer/*")], check=True)
    got, output = run("verify", folder)
    assert (got, words in output, "skipped" in output) == (status, True, False), output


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


def with_manifest(folder, tensors, **changes):
    save("raw", folder, tensors)
    manifest = json.loads((folder / "manifest.json").read_text("utf-8-sig"))
    manifest |= {"op": "layer_pre", "convention": "deepseek_v4"} | changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize(("iterations", "status"), [(3, 0), (20, 1)])
def test_a_manifests_iterations_apply_to_a_layer(iterations, status, tmp_path, run):
    folder = with_manifest(tmp_path, dump(iterations=iterations), options={"iterations": 3})
    assert run("verify", folder)[0] == status


def test_a_manifests_unknown_keys_are_a_warning(tmp_path, run):
    status, output = run("verify", with_manifest(tmp_path, dump(), roundings=["tf32"]))
    assert (status, "warning, unknown_key" in output, "'roundings'" in output) == (0, True, True)
    assert run("verify", tmp_path, "--strict")[0] == 1


def test_a_tensor_that_its_file_lacks_is_an_error(tmp_path, run):
    tensors = dump()
    entries = {name: {"file": "dump.npz"} for name in tensors}
    del tensors["comb"]
    save("npz", tmp_path, tensors)
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "tensors": entries}))
    status, output = run("verify", tmp_path, *FLAGS)
    assert (status, "dump.npz: lacks comb" in output) == (2, True)


def test_a_manifest_cannot_name_a_users_residual(tmp_path, run):
    status, output = run(
        "verify", with_manifest(tmp_path, dump(), convention={"residual": "Blend"})
    )
    assert (status, "got 'Blend'" in output) == (2, True)


@pytest.mark.parametrize("chunk", [1, 2**19])
def test_padding_of_nan_is_left_out_and_counted(chunk, tmp_path, run, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_VALUES", chunk)
    tensors = dump()
    tensors["hidden_states"][0, 0], tensors["hidden_states"][1, 2, 5] = np.nan, np.inf
    tensors["collapsed"][0, 0] = 7
    status, output = run("verify", save("npz", tmp_path, tensors), *FLAGS)
    assert (status, "left out 2 of 6 tokens" in output) == (0, True), output
    tensors["collapsed"][1, 1] = np.nan
    status, output = run("verify", save("npz", tmp_path, tensors), *FLAGS)
    assert (status, "u[4, 0]" in output) == (1, True), output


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
    assert (status, "size: u is wrong at the token counts 2055," in output) == (1, True), output


@pytest.mark.parametrize("name", ["hy4", "mhc_lite", "deepseek_v41"])
def test_vectors_of_other_conventions_and_of_few_tokens(name, tmp_path, run):
    flags = ["--op", "layer", "--convention", name, "--level", "quick", "--tokens", 2, 40]
    assert run("vectors", tmp_path, *flags)[0] == 0
    assert answer(tmp_path, NumpyPort(CONVENTIONS[name], returns_pre=name == "deepseek_v41"))
    status, output = run("verify", tmp_path, "--strict")
    assert (status, "covered: 2 and 40 tokens" in output) == (0, True), output
