import numpy as np
import pytest
from scipy import optimize, special

import mhc_np
from mhc_np import (
    project_doubly_stochastic,
    project_matrix_mixing,
    project_matrix_mixing_backward,
)
from support import oracle
from support.compare import assert_close, assert_gradients

# Sinkhorn's kernels are compiled for each n, and the large ones take long.
KERNELS_ARE_SLOW = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("numba", marks=pytest.mark.slow)]
)


@KERNELS_ARE_SLOW
@pytest.mark.parametrize("n", [1, 2, 3, 5, 8])
def test_converged_sinkhorn_is_the_kl_projection_on_the_birkhoff_polytope(n, backend, rng):
    logits = rng.standard_normal((n, n))
    s = logits.ravel() / 1.5
    sums = np.vstack([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))])[:-1]
    result = optimize.minimize(
        lambda p: (special.kl_div(p, np.exp(s)).sum(), np.log(p) - s),
        np.full(n * n, 1 / n),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(1e-9, 2),
        constraints=optimize.LinearConstraint(sums, 1, 1),
        options={"ftol": 1e-15, "maxiter": 1000},
    )
    got = project_doubly_stochastic(logits, 500, 1.5, backend=backend)
    assert_close(got.ravel(), result.x, 1e-6, floor=1)


@KERNELS_ARE_SLOW
@pytest.mark.parametrize("temperature", [1e-6, 1e-3, 1, 37, 1e3, 1e6])
@pytest.mark.parametrize("offset", [0, 1e8, -1e8])
def test_float32_is_right_at_large_offsets_and_any_temperature(offset, temperature, backend, rng):
    logits = (offset + 16 * rng.standard_normal((8, 8))).astype(np.float32)
    rules = mhc_np.Convention(iterations=10)
    want = oracle.rounded(oracle.sinkhorn(oracle.exact(logits) / temperature, rules))
    assert_close(project_doubly_stochastic(logits, 10, temperature, backend=backend), want, 3e-7)


@pytest.mark.parametrize("deviation", [1, 30, 1000])
def test_matrix_mixing_follows_its_definition(deviation, backend, rng):
    logits, grad = deviation * rng.standard_normal((3, 3, 4)), rng.standard_normal((3, 3, 4))
    logits[0, 1] = logits[2, 2, 1] = -np.inf
    w = np.frompyfunc(oracle.mp.exp, 1, 1)(oracle.exact(logits) / 0.7)
    for _ in range(6):
        w = w / w.sum((1, 2))[:, None, None]
        w = w / w.sum((0, 2))[None, :, None]
    assert_close(project_matrix_mixing(logits, 6, 0.7, backend=backend), oracle.rounded(w), 1e-12)

    got = project_matrix_mixing_backward(grad, logits, 6, 0.7, backend=backend)
    assert (got[np.isinf(logits)] == 0).all()
    assert_gradients(
        lambda z: project_matrix_mixing(z, 6, 0.7, backend=backend), (logits,), grad, got, rng, 1e-3
    )


def test_matrix_mixing_counts_tied_states_in_rows_and_columns_far_from_0(backend, rng):
    masks = np.where(rng.random((4, 4, 3)) < 0.4, -np.inf, 0)
    masks[..., 0], grad = 0, rng.standard_normal(masks.shape)

    def both(shifts):
        weights = project_matrix_mixing(masks + shifts, backend=backend)
        return weights, project_matrix_mixing_backward(grad, masks + shifts, backend=backend)

    assert_close(both(np.array([1e24, 0, -1e30, 5])[:, None, None]), both(0), 1e-13)
    low_column = np.array([0, 0, -1, 0])[:, None]
    assert_close(both(1e30 * low_column), both(64 * low_column), 1e-13)


@pytest.mark.parametrize("shape", [(2, 2, 256), (2, 2, 20001), (100, 100, 200)])
def test_matrix_mixing_sums_many_equal_states_accurately(shape, backend):
    logits = np.zeros(shape, np.float32)
    logits[..., 0] = 0.3
    weights = project_matrix_mixing(logits, 1, backend=backend)
    np.testing.assert_allclose(weights.sum((0, 2), float), 1, rtol=2e-6)


def test_matrix_mixing_of_one_age_is_doubly_stochastic(rng):
    logits = rng.standard_normal((5, 5)).astype(np.float16)
    got = project_matrix_mixing(logits[..., None])
    assert got.dtype == np.float32
    assert_close(got[..., 0], project_doubly_stochastic(logits), 1e-7)


def test_a_large_matrix(backend, rng):
    logits = 3 * rng.standard_normal((200, 200))
    p = np.exp(logits)
    for _ in range(10):
        p /= p.sum(1, keepdims=True)
        p /= p.sum(0, keepdims=True)
    assert_close(project_doubly_stochastic(logits, backend=backend), p, 1e-13)


def test_matrix_mixing_of_float32_divides_by_the_temperature_in_float64(rng):
    logits = (1e5 + rng.standard_normal((3, 3, 2))).astype(np.float32)
    grad, near_zero = rng.standard_normal(logits.shape), logits.astype(float) - 1e5
    assert_close(
        project_matrix_mixing(logits, 6, 0.7), project_matrix_mixing(near_zero, 6, 0.7), 1e-7
    )
    got, want = (project_matrix_mixing_backward(grad, z, 6, 0.7) for z in (logits, near_zero))
    assert_close(got, want, 1e-7)
