"""Dumps: the inputs and outputs that a port saved on its own."""

import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from mhc_np import CONVENTIONS, verify
from mhc_np.verify import recording
from support.own_port import own_port
from support.ports import NumpyPort
from support.table import Inputs

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)
FLAGS = ["--op", "layer_pre", "--convention", "deepseek_v4"]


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
    def verified(tensors, *flags):
        return run("verify", save("npz", tmp_path, tensors), *FLAGS, *flags)

    both = dump() | {"x": np.zeros(3)}
    assert "could each be x" in verified(both)[1]
    assert verified(both, "--map", "x=hidden_states")[0] == 0

    halves = dump(ml_dtypes.bfloat16)
    as_bits = {name: a.view(np.uint16) if a.itemsize == 2 else a for name, a in halves.items()}
    widened = {name: array.astype(np.float32) for name, array in halves.items()}
    assert "may be the bits of bfloat16" in verified(as_bits)[1]
    assert "low_precision" in verified(widened)[1]
    assert (
        verified(as_bits, "--dtype", "bfloat16")[0]
        == verified(widened, "--dtype", "bfloat16")[0]
        == 0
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
        status, output = verified(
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


def test_an_option_given_as_a_flag_overrides_the_manifests(tmp_path, run):
    logits = np.float32([[0, 0.5, 1]])
    folder = save("raw", tmp_path, {"logits": logits, "weights": np.float32([[0, 0.25, 0.75]])})
    manifest = json.loads((folder / "manifest.json").read_text("utf-8-sig"))
    manifest |= {"op": "project_simplex", "options": {"temperature": 3}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert run("verify", folder)[0] == 1
    assert run("verify", folder, "--temperature", 1)[0] == 0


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


@pytest.fixture
def recorded(monkeypatch):
    """A backward pass of 50 tokens, which is compared 7 at a time."""
    monkeypatch.setattr(recording, "CHUNK_VALUES", 7 * (4 * 8 + 8 * 16))
    i = Inputs((50,), width=8, dtype=np.float32)
    inputs = {"grad_u": i.y(), "grad_x_next": i.x(), "x": i.x(), "y": i.y(), **i.params()._asdict()}

    def record(convention=V4):
        outputs = own_port("layer_backward", convention, "numpy")(*inputs.values())
        return inputs, {
            f"grad_{name}": a for name, a in zip(list(inputs)[2:], outputs, strict=True)
        }

    return record


@pytest.mark.slow
def test_compare_in_chunks_judges_every_token_and_the_sums(recorded):
    assert verify.compare("layer_backward", *recorded(), convention=V4).passed
    for name, index in (("grad_x", (37, 2, 5)), ("grad_weight", (3, 9))):
        inputs, outputs = recorded()
        outputs[name][index] += 0.01
        report = verify.compare("layer_backward", inputs, outputs, convention=V4)
        assert (report.faults[0].name, report.worst.output, report.worst.index) == (
            "unknown",
            name,
            index,
        )


@pytest.mark.slow
def test_compare_in_chunks_diagnoses(recorded):
    report = verify.compare("layer_backward", *recorded("liger"), convention="megatron_dev")
    assert "transposed" in [fault.name for fault in report.faults]
    inputs, outputs = recorded()
    outputs["grad_y"][48:] = 0
    assert verify.compare("layer_backward", inputs, outputs, convention=V4).faults[0].name == "tail"


def test_compare_fails_where_the_reference_is_undefined():
    nan = np.full((2, 4, 4), np.nan)
    report = verify.compare("sinkhorn", {"logits": nan}, {"h_res": nan}, convention=V4)
    assert [fault.name for fault in report.faults] == ["undefined"]


def test_compare_takes_bits_and_refuses_an_ambiguous_shape(rng):
    inputs = Inputs(dtype=ml_dtypes.bfloat16)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    bits = {"x": x.view("u2"), "h_pre": h_pre}, {"u": PORT.aggregate(x, h_pre).view("u2")}
    assert verify.compare("aggregate", *bits, convention=V4, dtype="bfloat16").passed
    flat = rng.standard_normal((16, 16))
    with pytest.raises(ValueError, match=r"may mean \(1, 16, 16\) or \(16, 4, 4\)"):
        verify.compare("sinkhorn", {"logits": flat}, {"h_res": flat}, convention=V4)


def test_compare_takes_the_bits_of_float16():
    inputs = Inputs(dtype=np.float16)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    bits = {"x": x.view("i2"), "h_pre": h_pre}, {"u": PORT.aggregate(x, h_pre).view("u2")}
    assert verify.compare("aggregate", *bits, convention=V4, dtype="float16").passed


def test_compare_takes_one_set_of_coefficients_for_all_tokens():
    inputs = Inputs(dtype=np.float32)
    x, h_pre = inputs.x(), inputs.shared(4)
    outputs = {"u": h_pre @ x}
    assert verify.compare("aggregate", {"x": x, "h_pre": h_pre}, outputs, convention=V4).passed
    assert not verify.compare("aggregate", {"x": x, "h_pre": -h_pre}, outputs, convention=V4).passed


def test_compare_in_chunks_judges_the_parameters_gradients_alone(recorded):
    inputs, outputs = recorded()
    for factor, passes in ((1, True), (1.01, False)):
        alone = {"grad_bias": factor * outputs["grad_bias"]}
        assert verify.compare("layer_backward", inputs, alone, convention=V4).passed == passes


def test_compare_takes_names_in_any_case():
    inputs = Inputs(dtype=np.float32)
    x, h_pre = inputs.x(), inputs.coefficients(4)
    named = {"X": x, "H_pre": h_pre}, {"Out": PORT.aggregate(x, h_pre)}
    assert verify.compare("aggregate", *named, convention=V4).passed
