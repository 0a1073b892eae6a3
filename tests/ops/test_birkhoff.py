"""Sinkhorn's limit, against scipy's optimiser and 60-digit arithmetic."""

import numpy as np
import pytest
from scipy import optimize

from mhc_np import project_birkhoff, project_birkhoff_backward, sinkhorn
from support import oracle
from support.compare import assert_close, assert_same_bits


@pytest.mark.parametrize("n", [2, 3, 5])
def test_it_is_the_doubly_stochastic_matrix_nearest_in_kl_divergence(n, rng):
    s = rng.standard_normal(n * n)
    sums = np.vstack([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))[:-1]])
    found = optimize.minimize(
        lambda p: (p @ (np.log(p) - s), np.log(p) + 1 - s),
        np.full(n * n, 1 / n),
        jac=True,
        method="SLSQP",
        bounds=[(1e-12, 1)] * n**2,
        constraints=optimize.LinearConstraint(sums, 1, 1),
        options={"ftol": 1e-15, "maxiter": 500},
    )
    assert_close(project_birkhoff(2 * s.reshape(n, n), 2), found.x.reshape(n, n), 1e-6)


@pytest.mark.parametrize("deviation", [1, 8, 15, 30])
def test_values_and_gradients_match_60_digits(deviation, rng):
    for s in deviation * rng.standard_normal((4, 4, 4)):
        assert_close(project_birkhoff(s), oracle.rounded(oracle.birkhoff(oracle.exact(s))), 1e-13)
        grad, direction = rng.standard_normal((2, 4, 4))
        above, below = (
            np.array(oracle.birkhoff(oracle.exact(s) + step * oracle.exact(direction)))
            for step in (1e-10, -1e-10)
        )
        slope = float(((above - below) * grad).sum() / 2e-10)
        assert (project_birkhoff_backward(grad, s) * direction).sum() == pytest.approx(
            slope, abs=1e-12
        )


@pytest.mark.parametrize("n", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("deviation", [0.1, 4, 15, 100])
def test_every_matrix_converges(n, deviation, rng):
    s, grad = rng.standard_normal((2, 4000 // n**2, n, n))
    p, grad_s = project_birkhoff(deviation * s), project_birkhoff_backward(grad, deviation * s)
    for axis in (1, 2):
        assert np.abs(p.sum(axis) - 1).max() < 1e-13
        assert np.abs(grad_s.sum(axis)).max() < 1e-11  # a constant on a line changes nothing


@pytest.mark.parametrize("deviation", [1e3, 1e5, 1e30])
def test_huge_logits_give_the_best_assignment_or_nan(deviation, rng):
    for s in rng.standard_normal((20, 4, 4)):
        p, best = project_birkhoff(deviation * s), optimize.linear_sum_assignment(-s)
        assert np.isnan(p).all() or np.abs(p[best] - 1).max() < 1e-4


def test_masks_and_what_has_no_solution(rng):
    s = rng.standard_normal((6, 3, 3))
    s[0, 0, 1] = -np.inf
    s[1][np.triu_indices(3, 1)] = -np.inf  # only the diagonal is left a chance
    s[2, :2, 1:] = -np.inf  # two rows need the same column
    s[3, 1, 1], s[4, 1] = np.nan, -np.inf
    p, grad_s = project_birkhoff(s), project_birkhoff_backward(rng.standard_normal(s.shape), s)
    assert_close(p[0], sinkhorn(s[0], 1000), 1e-13)
    assert p[0, 0, 1] == grad_s[0, 0, 1] == 0
    assert_close(p[1], np.eye(3), 1e-13)
    for array in (p, grad_s):
        assert np.isnan(array).sum((1, 2)).tolist() == [0, 0, 9, 9, 9, 0]
    assert_same_bits(p[5], project_birkhoff(s[5]))


def test_a_column_of_minus_1e30_keeps_its_weights():
    s = np.array([[1, -1e30], [0, -1e30]])
    assert_close(project_birkhoff(s), project_birkhoff([[1, 0], [0, 0]]), 1e-14)
