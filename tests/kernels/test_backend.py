"""The CPU backend may leave any step to `Backend`, and every operation is still right."""

import ml_dtypes
import numpy as np
import pytest

from mhc_np.backend import Aggregated, Backend, Mixed
from mhc_np.kernels.cpu.backend import CpuBackend
from mhc_np.ops import backends
from support.compare import assert_close, random_like
from support.table import OPS, Inputs

OVERRIDDEN = [name for name in vars(CpuBackend) if name in vars(Backend) and name[0] != "_"]
PASSES = ["layer_pre", "post_pre", "head", "layer_backward"]


@pytest.fixture(scope="module")
def calls():
    """For each op: its kernels' two passes, their inputs, and the reference's results."""
    found = []
    for op in (op for op in OPS if "backend" in op.options):
        inputs = Inputs((3,), 4, 19, np.float64)
        args = op.arguments(inputs)
        passes, (forward, backward) = (
            op.bind(backend=name, convention="deepseek_v4") for name in ("numba", "numpy")
        )
        out = forward(*args)
        grad = random_like(out, inputs.rng)
        found.append((passes, grad, args, (out, backward(grad, *args))))
    return found


@pytest.mark.parametrize("also", [[], PASSES], ids=["fused", "step_by_step"])
@pytest.mark.parametrize("step", OVERRIDDEN)
def test_a_step_may_fall_back_to_the_reference(step, also, calls, monkeypatch):
    inherited = {name: vars(Backend)[name] for name in (step, *also)}
    monkeypatch.setattr(backends, "_kernels", type("Partial", (CpuBackend,), inherited)())
    for (forward, backward), grad, args, want in calls:
        assert_close((forward(*args), backward(grad, *args)), want, 1e-12, floor=1)


@pytest.mark.parametrize("backend", [Backend(), CpuBackend()], ids=["numpy", "numba"])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (ml_dtypes.bfloat16, 2**-8)])
def test_terms_add_up_in_every_form(backend, transpose, dtype, tolerance, rng):
    grad, whole = rng.standard_normal((2, 3, 4, 19)).astype(dtype)
    grad_u = rng.standard_normal((3, 19)).astype(dtype)
    h_pre, h_res = rng.random((3, 4), np.float32), rng.random((3, 4, 4), np.float32)
    mixing = "tij,tjc->tic" if transpose else "tji,tjc->tic"
    terms = [
        (Mixed(h_res, grad, transpose), np.einsum(mixing, h_res, grad.astype(float))),
        (Aggregated(h_pre, grad_u), np.einsum("ti,tc->tic", h_pre, grad_u.astype(float))),
        (whole, whole.astype(float)),
    ]
    for chosen in (terms[:2], terms[1:], terms[::2], terms[2:], terms):
        got = backend.add_terms(grad, [term for term, _ in chosen])
        assert got.dtype == dtype
        assert_close(got.astype(float), sum(value for _, value in chosen), tolerance)
