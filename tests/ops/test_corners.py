"""Guards and wide sums that only rare inputs need."""

import subprocess
import sys

import numpy as np
import pytest

import mhc_np
from mhc_np import Convention
from support.compare import assert_close
from support.table import CONVENTIONS, Inputs


@pytest.mark.parametrize("guard", ["add", "max"])
def test_a_guard_with_no_eps_is_no_guard(guard, backend, rng):
    z = rng.standard_normal((4, 4))
    z[:, 1] -= 2000
    got = mhc_np.sinkhorn(z, convention=Convention(guard=guard), backend=backend)
    assert_close(got, mhc_np.sinkhorn(z, backend="numpy"), 1e-12)


def test_an_entry_that_grew_from_a_subnormal_eps_is_relatively_exact(backend):
    rules = Convention(start="softmax", eps=1e-44, iterations=40)
    z = np.array([[0, -999, -999], [0, -999, -999], [0, 0, 0]], np.float32)
    want = mhc_np.sinkhorn(z.astype(float), convention=rules, backend="numpy")
    assert want.min() > 1e-36
    np.testing.assert_allclose(mhc_np.sinkhorn(z, convention=rules, backend=backend), want, 1e-6)


def test_subtracting_the_maximum_costs_small_entries_no_digits(backend, rng):
    z = (rng.random((32, 4, 4)) - 70 * (1 - np.eye(4))).astype(np.float32)
    want = mhc_np.sinkhorn(z.astype(float), 1, backend="numpy")
    np.testing.assert_allclose(mhc_np.sinkhorn(z, 1, backend=backend), want, 1e-6)


def test_a_floor_stops_the_gradient_in_the_general_kernel_too(rng):
    z, grad = rng.standard_normal((2, 3, 9, 9))
    got, want = (
        mhc_np.sinkhorn_backward(grad, z, convention=CONVENTIONS["large_floor"], backend=backend)
        for backend in ("numba", "numpy")
    )
    assert_close(got, want, 1e-12)


def test_a_projection_that_overflows_does_not_pass_for_a_mask(backend):
    params = Inputs(dtype=np.float32).params()
    x, weight = np.full((3, 4, 5), 1e30, np.float32), np.full_like(params.weight, -1e10)
    got, want = (
        mhc_np.compute_logits(streams, params._replace(weight=weight), backend=chosen)
        for streams, chosen in [(x, backend), (x.astype(float), "numpy")]
    )
    assert (np.isnan(got) | np.isclose(got, want, rtol=2e-6)).all()


def test_an_infinite_logit_in_the_head_gives_nan(backend):
    inputs = Inputs()
    head = inputs.head()
    head.bias[1] = np.inf
    out = mhc_np.collapse(inputs.x(), head, convention="deepseek_v4", backend=backend)
    assert np.isnan(out).all()


def test_sums_over_many_tokens_do_not_drift(backend):
    tokens, tenth = 2**14, np.float32(0.1)
    x, params = np.ones((tokens, 2, 1), np.float32), Inputs((), 2, 1, np.float32).params()
    _, grad = mhc_np.compute_logits_backward(
        np.full((tokens, 8), tenth), x, params, backend=backend
    )
    _, grad_shared = mhc_np.aggregate_backward(tenth * x[:, 0], x, [1, 1], backend=backend)
    assert grad.bias.tolist() == [tokens * tenth] * 8
    assert grad_shared.tolist() == [tokens * tenth] * 2


def test_auto_works_where_numba_cannot_load_its_library(tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('could not load libllvmlite')")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import numpy, mhc_np;"
        "print(mhc_np.aggregate(numpy.ones((4, 2**20)), numpy.ones(4)).max())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("4.0", "")
