"""What "auto" chooses, as docs/backends.md gives it."""

import numpy as np
import pytest

import mhc_np
from mhc_np.ops import backends, numpy_backend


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
def test_auto_weighs_the_matrices_and_their_iterations(
    shape, iterations, takes_kernels, monkeypatch
):
    loads = []
    monkeypatch.setattr(backends, "_kernels_load", lambda: True)
    monkeypatch.setattr(backends, "_load_kernels", lambda: loads.append(shape) or numpy_backend)
    mhc_np.sinkhorn(np.zeros(shape), iterations)
    assert bool(loads) == takes_kernels
