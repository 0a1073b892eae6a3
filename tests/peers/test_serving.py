"""The verifier on what serving engines do: cached weights, writes in place and huge calls."""

import json
import tracemalloc

import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.cli import main
from mhc_np.verify.spec import variant
from support.autograd_port import AutogradPort
from support.ports import ONE_SIZE

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
V4 = CONVENTIONS["deepseek_v4"]
TORCH = {"convention": V4, "framework": "torch"}


@pytest.fixture
def port():
    import torch

    return AutogradPort(torch, V4, 0)


def test_a_cache_that_crashes_on_the_same_weight_under_no_grad_fails(port):
    import torch

    seen = []

    def head(x, weight, bias, scale):
        if not torch.is_grad_enabled() and any(weight is other for other in seen):
            raise RuntimeError("the cached weight")
        seen.append(weight)
        return port.head(x, weight, bias, scale)

    (fault,) = verify.check("head", head, **TORCH, **ONE_SIZE).faults
    assert (fault.name, fault.case) == ("raised", "autograd_modes")


def test_a_port_may_write_in_place_under_autograd(port):
    def layer_post(x, *others):
        return x.copy_(port.layer_post(x.clone(), *others))

    how = {"backward": True, "strict": True, "contract": ["in_place"]}
    verify.check("layer_post", layer_post, **how, **TORCH, **ONE_SIZE).raise_if_failed()


def test_a_wrong_gradient_of_autograds_is_saved_as_a_backward_op(port, tmp_path, capsys):
    def layer_pre(x, weight, bias, scale):
        h_pre, h_post, h_res = port.split_sinkhorn(port.logits(x, weight, True), bias, scale)
        return port.aggregate(x, h_pre), h_post, h_res.detach(), h_pre

    report = verify.check("layer_pre", layer_pre, backward=True, level="quick", **TORCH)
    report.save(tmp_path)
    assert (tmp_path / "layer_pre_backward").is_dir()
    assert main(["verify", str(tmp_path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["faults"] == report.to_dict()["faults"]
    assert main(["verify", str(tmp_path), "--op", "layer_pre_backward", "--json"]) == 1
    afresh = json.loads(capsys.readouterr().out)["faults"]
    assert [fault["name"] for fault in afresh] == ["zero_gradient"]


@pytest.mark.parametrize("framework", ["torch", "jax", "mlx"])
def test_huge_calls_are_compared_in_the_ports_framework(framework, monkeypatch):
    monkeypatch.setattr(variant, "HUGE", 2**10)
    monkeypatch.setattr("mhc_np.verify.frameworks.HUGE", 2**10)
    monkeypatch.setattr("mhc_np.verify.vectors._MOST_SAVED_VALUES", 2**10)

    def check(fn):
        how = {"tokens": [64], "widths": [8], "cases": ["tokens_64"], "framework": framework}
        return verify.check("aggregate", fn, convention=V4, **how)

    def right(x, h_pre):
        return (h_pre[..., None] * x).sum(1)

    def wrong_at_40(x, h_pre):
        return right(x, h_pre) * (1 + ((0 * h_pre[:, :1] + 1).cumsum(0) == 41))

    check(right).raise_if_failed()
    assert check(wrong_at_40).worst.index[0] == 40


@pytest.mark.parametrize("wraps", [False, True])
def test_an_offset_that_wraps_at_two_to_the_31_is_found(port, wraps):
    """The streams take 4.3 GB, of which the verifier must make no copy in NumPy."""
    import torch

    def aggregate(x, h_pre):
        u, each = torch.empty_like(x[:, 0]), x[0].numel()
        for start in range(0, len(x), 128):
            source = start * each % 2**31 // each if wraps else start
            weights = h_pre[start : start + 128]
            u[start : start + 128] = port.aggregate(x[source : source + len(weights)], weights)
        return u

    how = {"tokens": [4, 131_100], "widths": [4096], "cases": ["tokens_4", "tokens_131100"]}
    tracemalloc.start()
    report = verify.check("aggregate", aggregate, dtype="bfloat16", **how, **TORCH)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**28
    assert report.coverage.largest == (131_100, 4096)
    assert [fault.name for fault in report.faults] == ["size"] * wraps
    assert not wraps or "from token 131072 on" in report.faults[0].message
