"""What "auto" chooses, as docs/backends.md gives it."""

import numpy as np
import pytest

import mhc_np
from mhc_np.ops import backends


@pytest.fixture
def loads(monkeypatch):
    """An entry for each time that the kernels are chosen. The reference runs in their place."""
    loads = []
    monkeypatch.setattr(backends, "_kernels_load", lambda: True)
    monkeypatch.setattr(backends, "_load_kernels", lambda: loads.append(1) or backends.REFERENCE)
    return loads


@pytest.mark.parametrize(
    ("shape", "iterations", "takes_kernels"),
    [
        ((1500, 4, 4), 20, False),
        ((1700, 4, 4), 20, True),
        ((1700, 4, 4), 2, False),
        ((30, 31, 31), 20, True),
        ((30, 32, 32), 20, False),
    ],
)
def test_auto_weighs_the_matrices_and_their_iterations(shape, iterations, takes_kernels, loads):
    mhc_np.sinkhorn(np.zeros(shape), iterations)
    assert bool(loads) == takes_kernels


@pytest.mark.parametrize(("depth", "takes_kernels"), [(1, False), (5, True)])
def test_auto_weighs_all_the_layers_of_a_stack(depth, takes_kernels, loads):
    h = np.ones((64, 1024), np.float32)  # in four streams, a quarter of a million values
    mhc_np.stack(h, [mhc_np.init_params(4, 1024, rng=0)] * depth, [np.tanh] * depth)
    assert bool(loads) == takes_kernels
