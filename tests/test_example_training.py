import runpy
from pathlib import Path

import numpy as np
import pytest

from support.table import VARIANTS

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/train_char_lm.py"))


@pytest.mark.slow
def test_a_short_run_learns_and_plots(tmp_path):
    flags = ["--steps", "24", "--seeds", "1", "--rate", "0.04"]  # HC's growth then starts in time
    results = EXAMPLE["main"]([*flags, "--plot", str(tmp_path / "a.png")])
    for name, [history] in results.items():
        assert history[-1, 1] < history[0, 1] - 1.5, name
    assert results["mHC"][0, :, 2:].max() < 1.1 < results["HC"][0, :, 2:].max(0).min()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_another_constraint_trains_with_no_other_change(monkeypatch):
    monkeypatch.setitem(EXAMPLE["RULES"], "blend", VARIANTS["blend"])  # which has n res logits
    history = EXAMPLE["train"]("blend", seed=0, steps=1, rate=0.01)
    assert history[1, 1] < history[0, 1]


@pytest.mark.parametrize("name", EXAMPLE["RULES"])
def test_the_models_gradients_are_right(name, rng):
    model, batch = EXAMPLE["Model"](EXAMPLE["RULES"][name], 16, 0), rng.integers(16, size=(2, 9))
    model.embedding = model.arrays[0] = model.embedding.astype(np.float64)
    grads = model.loss_vjp(batch)[1]()
    for array, grad in list(zip(model.arrays, grads, strict=True))[:: len(grads) // 7]:
        index, losses, values = np.unravel_index(np.abs(grad).argmax(), grad.shape), [], []
        for step in (1e-5, -2e-5):
            array[index] += step
            values.append(float(array[index]))
            losses.append(model.loss_vjp(batch)[0])
        array[index] += 1e-5
        assert (losses[0] - losses[1]) / (values[0] - values[1]) == pytest.approx(grad[index], 1e-3)
