"""docs/examples/distilgpt2_to_mhc.py: a trained model, whose activations have real outliers."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np import cli, verify
from support.autograd_port import AutogradPort

pytestmark = pytest.mark.peers
EXAMPLE = Path(__file__).parents[2] / "docs/examples/distilgpt2_to_mhc.py"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilgpt2") / "mhc"
    return folder, *runpy.run_path(str(EXAMPLE))["run"](folder)


@pytest.fixture
def trace(example):
    with np.load(example[0] / "trace.npz") as file:
        return dict(file)


def test_the_logits_start_unchanged_and_the_model_learns_and_passes(example, trace):
    folder, change, losses, report = example
    assert change < 1e-3  # of logits of about 100
    assert losses[-1] < losses[0] - 1
    assert (report.faults, report.warnings, report.not_checked) == ([], [], [])
    assert [stage.status for stage in report.stages] == ["passed"] * 13
    assert report.convention == mhc_np.Convention(exit="mean")
    x = trace["layers.8.x"]
    assert abs(x).max() > 500 * np.median(abs(x))
    assert abs(x - x.mean(-2, keepdims=True)).max() > 1
    assert cli.main(["inspect", str(folder), "--trace", str(folder / "trace.npz")]) == 0


@pytest.mark.parametrize("style", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_honest_ports_raise_no_false_alarm_on_its_activations(example, trace, dtype, style):
    import torch

    checkpoint = mhc_np.load_checkpoint(example[0])
    port, theirs = AutogradPort(torch, checkpoint.convention, style), {}
    x = torch.tensor(trace["layers.0.x"][0]).to(getattr(torch, dtype))
    for k, params in enumerate(checkpoint.layers):
        y = torch.tensor(trace[f"layers.{k}.y"][0]).to(x.dtype)
        u, h_post, h_res = port.layer_pre(x, *map(torch.tensor, params))
        theirs |= {f"layers.{k}.x": x, f"layers.{k}.u": u, f"layers.{k}.y": y}
        x = port.layer_post(x, y, h_post, h_res)
    theirs |= {"exit.x": x, "exit.out": x.float().mean(1).to(x.dtype)}
    verify.check_model(theirs, example[0], strict=True).raise_if_failed()


def test_the_outliers_hide_no_fault(example, trace):
    checkpoint = mhc_np.load_checkpoint(example[0])
    layers = {name: trace[name] for name in ("layers.8.x", "layers.8.u", "layers.8.y")}
    x, _, y = layers.values()
    _, h = mhc_np.layer_pre(x, checkpoint.layers[8], convention=checkpoint.convention)
    layers["layers.8.x_next"] = mhc_np.layer_post(x, y, h.post, h.res.mT)
    assert [fault.name for fault in verify.check_model(layers, example[0]).faults] == ["transposed"]
