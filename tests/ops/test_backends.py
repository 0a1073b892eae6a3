"""What "auto" chooses, as docs/backends.md gives it."""

import re
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np.backend import Backend
from mhc_np.ops import backends
from support.compare import assert_same_bits
from support.processes import python
from support.table import OPS, Inputs


@pytest.fixture
def loads(monkeypatch):
    """An entry for each time that the kernels are loaded. The reference runs in their place."""
    loads = []

    def load():
        loads.append(1)
        backends._kernels = Backend()
        return backends._kernels

    monkeypatch.setattr(backends, "_setting", "auto")
    monkeypatch.setattr(backends, "_kernels", None)
    monkeypatch.setattr(backends, "_load_kernels", load)
    return loads


@pytest.mark.parametrize(
    ("shape", "iterations", "takes_kernels"),
    [
        ((400, 4, 4), 20, False),
        ((420, 4, 4), 20, True),
        ((420, 4, 4), 2, False),
        ((1, 200, 200), 20, True),
    ],
)
def test_auto_weighs_the_matrices_and_their_iterations(shape, iterations, takes_kernels, loads):
    mhc_np.sinkhorn(np.zeros(shape), iterations)
    assert bool(loads) == takes_kernels


@pytest.mark.parametrize(
    ("tokens", "width", "takes_kernels"),
    [(1, 511, False), (1, 512, True), (1023, 64, False), (1024, 64, True)],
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


@pytest.mark.parametrize(
    ("setting", "named", "width", "takes_kernels"),
    [
        ("numba", "auto", 8, True),
        ("numpy", "auto", 512, False),
        ("numba", "numpy", 512, False),
        ("numpy", "numba", 8, True),
    ],
)
def test_the_setting_says_what_auto_means(setting, named, width, takes_kernels, loads):
    mhc_np.set_backend(setting)
    assert mhc_np.get_backend() == setting
    mhc_np.collapse(np.ones((4, width)), backend=named)
    assert bool(loads) == takes_kernels


@pytest.mark.parametrize("name", ["cuda", "Numba", None])
def test_a_wrong_setting_is_refused_and_changes_nothing(name, loads):
    with pytest.raises((ValueError, TypeError), match="name: expected one of"):
        mhc_np.set_backend(name)
    assert mhc_np.get_backend() == "auto"


def test_the_variable_gives_the_first_setting():
    code = """
        import sys, numpy as np, mhc_np
        try:
            mhc_np.collapse(np.ones((4, 4096)))
            print(mhc_np.get_backend(), "numba" in sys.modules)
        except ValueError as error:
            print(error)
    """
    assert python(code, MHC_NP_BACKEND="numpy") == "numpy False"
    assert re.match("MHC_NP_BACKEND: .* got 'fast'", python(code, MHC_NP_BACKEND="fast"))


def test_the_readmes_first_example_needs_no_compiler(loads):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    names = {}
    exec(re.search("```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert "grad_x" in names
    assert not loads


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
