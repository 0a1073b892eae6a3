"""The command on damaged files of every kind, in a process that can afford a cap on memory."""

import contextlib
import io
import json
import resource
import shutil
import signal
import warnings
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import mhc_np
from mhc_np.cli import main
from support import models

DATA = Path(__file__).parents[1] / "data"
MEMORY, SECONDS = 2**28, 20  # beyond what is in use already; for one run
SAVERS = {
    "plain.npz": lambda tensors, path: np.savez(path, **tensors),
    "compressed.npz": lambda tensors, path: np.savez_compressed(path, **tensors),
    "model.safetensors": save_file,
}
INSERTS = [b"\xff\xff\xff\x7f", b"\0\0\0\0", b"99999999999", b"-1", b"1e999", b"[", b'"', b"null"]


def fuzz(root, rounds):
    """What went wrong, over `rounds` damaged versions of each file."""
    rng, faults = np.random.default_rng(0), []
    targets = list(write_targets(Path(root), rng))
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY, in_use + MEMORY))
    warnings.simplefilter("error")
    for path, args in targets:
        whole = path.read_bytes()
        assert run(args) == (0, ""), args
        for _ in range(rounds):
            path.write_bytes(damaged(whole, rng))
            status, error = run(args)
            out_of_memory = "MemoryError" in error or "allocate" in error
            if out_of_memory or len(error.splitlines()) != (status == 2):
                faults.append((path.name, status, error))
        path.write_bytes(whole)
    return faults


def run(args):
    signal.alarm(SECONDS)  # which ends the process
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as error,
    ):
        return main([str(arg) for arg in args]), error.getvalue()


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(len(data))
        new = INSERTS[rng.integers(len(INSERTS))] if rng.random() < 0.5 else rng.bytes(1)
        data[at : at + len(new) * (rng.random() < 0.8)] = new
    return data


def write_targets(root, rng):
    """Yield each file with the command that reads it."""
    x, h_pre = rng.standard_normal((2, 4, 3), np.float32), rng.random((2, 4), np.float32)
    dump = {"x": x, "h_pre": h_pre, "u": mhc_np.aggregate(x, h_pre)}
    verify = "verify", "--op", "aggregate", "--convention", "plain"
    weights = models.tensors(blocks=1, n=2, width=2)
    inspect = "inspect", "--tokens", 1, "--tolerance", 1

    for folder, tensors, command in [("dump", dump, verify), ("model", weights, inspect)]:
        (root / folder).mkdir()
        models.write_config(root / folder, hc_mult=2, hc_sinkhorn_iters=20, num_hidden_layers=1)
        for name, save in SAVERS.items():
            save(tensors, root / folder / name)
            yield root / folder / name, (*command, root / folder / name)

    shutil.copytree(root / "model", root / "indexed", ignore=shutil.ignore_patterns("*.npz"))
    index = root / "indexed" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(weights, "model.safetensors")}))
    for path in (index, root / "indexed" / "config.json"):
        yield path, (*inspect, root / "indexed")

    for name, array in dump.items():
        np.save(root / "dump" / name, np.asfortranarray(array))
    yield root / "dump" / "x.npy", (*verify, root / "dump")

    for sample in ("dump-v1", "vectors-v1"):
        folder = shutil.copytree(DATA / sample, root / sample)
        yield folder / "manifest.json", ("verify", folder)
