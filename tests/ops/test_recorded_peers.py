"""Against what other implementations computed: see tests/data/README.md."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from support import models
from support.compare import assert_close
from support.table import WITHOUT_LAG

DATA = Path(__file__).parents[1] / "data"
PEERS = [name for name in WITHOUT_LAG if name not in ("plain", "paper")]
PER_TOKEN = ["u", "h_post", "h_res", "x_next", "grad_x", "grad_y"]


def load(file):
    with np.load(DATA / file) as stored:
        return dict(stored)


def compute(data, dtype, **options):
    x, y, grad_u = data["x"].astype(dtype), data["y"], data["grad_u"]
    params = mhc_np.LayerParams(data["weight"], data["bias"], data["scale"])
    u, h = mhc_np.layer_pre(x, params, **options)
    x_next, pullback = mhc_np.layer_vjp(
        x, params, lambda _: (y, lambda grad_y: (grad_u, grad_y)), **options
    )
    grad_x, grad_params, grad_y = pullback(data["grad_x_next"])
    results = dict(zip(PER_TOKEN, (u, h.post, h.res, x_next, grad_x, grad_y), strict=True))
    return results | {f"grad_{name}": grad for name, grad in grad_params._asdict().items()}


# The peers ran in float32, so their own rounding sets the tolerance. In float32 ours adds to it.
@pytest.mark.parametrize(("dtype", "roundings"), [(np.float64, 1), (np.float32, 2)])
@pytest.mark.parametrize(("file", "tolerance"), [("layer.npz", 1e-6), ("layer_edges.npz", 3e-6)])
@pytest.mark.parametrize("peer", PEERS)
def test_outputs_and_gradients_match(peer, file, tolerance, dtype, roundings, backend):
    data = load(file)
    for name, got in compute(data, dtype, convention=WITHOUT_LAG[peer], backend=backend).items():
        want = data[f"{peer}.{name}"]
        assert_close(got, want, roundings * tolerance)
        if name in PER_TOKEN:
            assert_close(list(got), list(want), 1e-5)


@pytest.mark.parametrize("peer", PEERS)
def test_no_other_convention_matches(peer):
    data = load("layer.npz")
    for other in WITHOUT_LAG.keys() - {peer}:
        results = compute(data, np.float64, convention=WITHOUT_LAG[other])
        with pytest.raises(AssertionError):
            assert_close([*results.values()], [data[f"{peer}.{name}"] for name in results], 1e-3)


@pytest.mark.parametrize("config", [{}, {"layernorm_epsilon": 1e-3}], ids=["default", "stated"])
def test_megatrons_head_takes_both_eps_from_layernorm_epsilon(config, backend, tmp_path):
    data, key = load("megatron_head.npz"), "stated" if config else "default"
    stored = {f"hc_head_{part}": data[part] for part in ("fn", "base", "scale")}
    np.savez(tmp_path / "model.npz", **models.tensors(width=data["x"].shape[-1]) | stored)
    (tmp_path / "config.json").write_text(json.dumps(config))
    _, head, convention = mhc_np.load_checkpoint(tmp_path, convention="megatron_dev")

    def check(convention):
        x, options = data["x"].astype(np.float64), {"convention": convention, "backend": backend}
        grad_x, grads = mhc_np.collapse_backward(data["grad_out"], x, head, **options)
        per_token = [*mhc_np.collapse(x, head, **options), *grad_x]
        assert_close(per_token, [*data[f"{key}.out"], *data[f"{key}.grad_x"]], 1e-5)
        assert_close(grads, [data[f"{key}.grad_{p}"] for p in ("fn", "base", "scale")], 1e-5)

    check(convention)
    for change in ({"head_norm_eps": None}, {"head_pre_eps": None}, {"head_eps_inside": False}):
        with pytest.raises(AssertionError):
            check(replace(convention, **change))
