"""What "auto" chooses, as docs/backends.md gives it."""

import numpy as np
import pytest

import mhc_np
from mhc_np.backend import Backend
from mhc_np.ops import backends
from support.compare import assert_same_bits
from support.table import OPS, Inputs


@pytest.fixture
def loads(monkeypatch):
    """An entry for each time that the kernels are loaded. The reference runs in their place."""
    loads = []

    def load():
        loads.append(1)
        backends._kernels = Backend()
        return backends._kernels

    monkeypatch.setattr(backends, "_kernels", None)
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


@pytest.mark.parametrize(
    ("tokens", "width", "takes_kernels"),
    [(1, 511, False), (1, 512, True), (511, 64, False), (512, 64, True)],
)
def test_every_function_of_the_streams_chooses_alike(tokens, width, takes_kernels, loads):
    x, params = np.ones((tokens, 4, width), np.float32), mhc_np.init_params(4, width, rng=0)
    for call in (
        lambda: mhc_np.layer(x, params, np.tanh),
        lambda: mhc_np.compute_logits(x, params),
        lambda: mhc_np.layer_post(x, x[:, 0], np.ones(4), np.eye(4)),
        lambda: mhc_np.collapse(x),
        lambda: mhc_np.stack(x[:, 0], [params] * 3, [np.tanh] * 3),
    ):
        backends._kernels = None
        call()
        assert (backends._kernels is not None) == takes_kernels


def test_no_number_of_toy_calls_loads_the_kernels(loads):
    for _ in range(200):
        mhc_np.sinkhorn([[0]])
    assert not loads


@pytest.mark.parametrize(
    "op", [op for op in OPS if "backend" in op.options], ids=lambda op: op.name
)
def test_a_toy_call_has_the_references_bits_after_the_kernels_have_run(op):
    args = op.arguments(Inputs((3,), 4, 19, np.float32))
    results = {name: op.bind(backend=name)[0](*args) for name in ("numba", "auto", "numpy")}
    assert_same_bits(results["auto"], results["numpy"])
