"""What "auto" chooses, as docs/backends.md gives it."""

import numpy as np
import pytest

import mhc_np
from mhc_np.backend import Backend
from mhc_np.ops import backends
from support.processes import python


@pytest.fixture
def loads(monkeypatch):
    """An entry for each time that the kernels are loaded. The reference runs in their place."""
    loads = []

    def load():
        loads.append(1)
        backends._kernels = Backend()
        return backends._kernels

    monkeypatch.setattr(backends, "_load_kernels", load)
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


def test_about_a_hundred_small_calls_load_the_kernels_once(loads):
    counts = []
    for _ in range(120):
        mhc_np.sinkhorn([[0]], backend="numpy")  # which does not count
        mhc_np.sinkhorn([[0]])
        counts.append(len(loads))
    assert (counts[99], counts[-1]) == (0, 1)


def test_once_they_are_loaded_every_call_takes_them_unless_numpy_is_faster(loads):
    z = np.zeros((1, 1))
    kernels = backends.select_backend("numba", z, 0)
    assert backends.select_backend("auto", z, 0) is kernels
    assert backends.select_backend("auto", z, None) is backends.REFERENCE
    assert backends.select_backend("numpy", z, 2**30) is backends.REFERENCE


def test_the_verifier_takes_the_change_of_backend_for_no_fault():
    """A port that calls this package gets other last bits from some call on."""
    output = python("""
        import sys, mhc_np
        from mhc_np import verify
        from mhc_np.ops import backends

        def check(**options):
            return verify.check("sinkhorn", mhc_np.sinkhorn, convention="plain", **options)

        for cases in (["repeat"], ["views"], ["held_results"], ["reused_tensors"]):
            for calls_left in range(1, 6):
                backends._kernels = None
                backends._reference_work = backends.AUTO_THRESHOLD - calls_left * 10_000
                print(*[fault.name for fault in check(cases=cases).faults])
    """)
    assert output.split() == []
