"""One kernel of each kind against the reference, on Arm. `.ci/run arm` emulates one."""

import platform

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu.tile import registers
from support.compare import as_float64, assert_close, random_like
from support.table import OPS, Inputs

pytestmark = pytest.mark.arm
NAMED = {op.name: op for op in OPS}


def assert_matches_the_reference(name, n=4, dtype=np.float32, with_backward=False, **options):
    """At sizes that end in a partial tile. Emulation makes compiling slow, so one size must do."""
    convention = mhc_np.CONVENTIONS[options.get("convention", "plain")]
    args = NAMED[name].arguments(Inputs((19,), n, 67, dtype, deviation=2, convention=convention))
    kernels, reference = (NAMED[name].bind(backend=b, **options) for b in ("numba", "numpy"))
    got, tolerance = kernels[0](*args), 2e-5 if dtype is np.float32 else 2.0**-8
    assert_close(got, reference[0](*as_float64(args)), tolerance)
    if with_backward:
        grad = random_like(got, np.random.default_rng(1))
        assert_close(kernels[1](grad, *args), reference[1](*as_float64((grad, *args))), tolerance)


def test_the_tiles_suit_arm():
    assert platform.machine().lower() in ("aarch64", "arm64")
    assert (registers.VECTOR_BYTES, registers.ACCUMULATORS) == (16, 24)


def test_a_layer_with_its_backward_pass():
    assert_matches_the_reference("layer", with_backward=True, convention="deepseek_v4")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bits(dtype):
    assert_matches_the_reference("aggregate", dtype=dtype)


def test_the_permutations():
    assert_matches_the_reference("constrain", n=3, convention="mhc_lite")


def test_a_large_sinkhorn():
    assert_matches_the_reference("sinkhorn", n=24)


@pytest.mark.parametrize(
    "name",
    [
        "project_birkhoff",
        "project_simplex-euclidean",
        "mix_history-shared",
        "attend_history",
        "tanh_pre",
        "gated_pre",
    ],
)
def test_the_other_kinds(name):
    assert_matches_the_reference(name)
