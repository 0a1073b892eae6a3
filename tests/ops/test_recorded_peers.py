"""Against what other implementations computed: see tests/data/README.md."""

from pathlib import Path

import numpy as np
import pytest

import mhc_np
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
