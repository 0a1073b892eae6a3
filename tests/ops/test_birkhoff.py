"""Sinkhorn's limit, against scipy's optimiser and 60-digit arithmetic."""

import numpy as np
import pytest
from scipy import optimize

from mhc_np import project_birkhoff, project_birkhoff_backward, sinkhorn
from support import oracle
from support.compare import assert_close, assert_same_bits


@pytest.fixture(autouse=True)
def on_each_backend(backend, monkeypatch):
    monkeypatch.setattr("mhc_np.ops.backends._setting", backend)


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


def awkward_logits(n, span, count, rng):
    """Ties, chains and masks: all have a solution, which is far from where Newton would start."""
    shape, lower = (count, n, n), np.tri(n, dtype=bool)
    chosen, low = rng.random(shape) < rng.random((count, 1, 1)), -span * rng.random(shape)
    permutations = np.eye(n, dtype=bool)[rng.random((count, n)).argsort()]
    return np.concatenate(
        [
            low,
            np.where(chosen, 0, -span),
            np.where(lower, 0, low[:, :1, :1]),
            np.where(lower, low, -np.inf),
            np.where(permutations | (rng.random(shape) < 3 / n), low * rng.random(shape), -np.inf),
            -span * (rng.random((count, n, 1)) - rng.random((count, 1, n))) ** 2,
        ]
    )


@pytest.mark.parametrize("span", [25.0, 100.0, 800.0, 1e6])
@pytest.mark.parametrize(
    ("n", "count"),
    [
        (5, 100),
        (12, 10),
        (39, 1),
        pytest.param(5, 3000, marks=pytest.mark.slow),
        pytest.param(130, 2, marks=pytest.mark.slow),
    ],
)
def test_awkward_matrices_reach_the_limit(n, count, span, rng):
    s = awkward_logits(n, span, count, rng)
    p = project_birkhoff(s)
    assert max(np.abs(p.sum(axis) - 1).max() for axis in (1, 2)) < 1e-14 * n
    assert not p[s == -np.inf].any()
    # Only the limit has those sums and also the form exp(s + row's constant + column's constant).
    lines = np.hstack([np.kron(np.eye(n), np.ones((n, 1))), np.kron(np.ones((n, 1)), np.eye(n))])
    for k in rng.choice(len(s), 6, replace=False):
        used = p[k].ravel() > 1e-200
        shifts = np.log(p[k].ravel()[used]) - s[k].ravel()[used]
        fitted = lines[used] @ np.linalg.lstsq(lines[used], shifts)[0]
        assert np.abs(fitted - shifts).max() < 1e-13 * n * span
        # That cannot see an entry that is wrongly 0, but the entropy is at most n·log n.
        best = s[k][optimize.linear_sum_assignment(np.fmin(-s[k], 1e12))].sum()
        assert p[k].ravel()[used] @ s[k].ravel()[used] >= best - n * np.log(n)


@pytest.mark.parametrize("n", [2, 12, 39])
@pytest.mark.parametrize("mask", [-np.inf, -1e30])
def test_a_triangle_is_the_identity(n, mask, rng):
    s, grad = np.where(np.tri(n), 0, mask), rng.standard_normal((n, n))
    assert_same_bits(project_birkhoff(s), np.eye(n))
    assert not project_birkhoff_backward(grad, s).any()


def test_a_triangle_with_a_finite_mask_shares_it_around_the_longest_cycle():
    p = project_birkhoff(np.where(np.tri(12), 0, -100.0))
    assert [*np.diag(p, -1), p[0, -1]] == pytest.approx([np.exp(-100 / 12)] * 12, rel=1e-2)
    assert_close(project_birkhoff(np.where(np.tri(12), 0, -400.0)), np.eye(12), 2e-14)


def test_two_valued_matrices_match_60_digits(rng):
    for s in np.where(rng.random((3, 5, 5)) < 0.35, 0, -60.0) + rng.standard_normal((3, 5, 5)):
        assert_close(project_birkhoff(s), oracle.rounded(oracle.birkhoff(oracle.exact(s))), 1e-13)


def test_just_the_masks_that_admit_no_permutation_give_nan(rng):
    allowed = rng.random((300, 6, 6)) < 0.4
    possible = [mask[optimize.linear_sum_assignment(~mask)].all() for mask in allowed]
    p = project_birkhoff(np.where(allowed, rng.standard_normal(allowed.shape), -np.inf))
    assert 50 < sum(possible) < 250
    assert np.isfinite(p).sum((1, 2)).tolist() == [36 * each for each in possible]


@pytest.mark.parametrize("deviation", [1e3, 1e5, 1e30])
def test_huge_logits_give_the_best_assignment_or_beyond_a_million_nan(deviation, rng):
    for s in rng.standard_normal((20, 4, 4)):
        p, best = project_birkhoff(deviation * s), optimize.linear_sum_assignment(-s)
        assert (deviation > 1e6 and np.isnan(p).all()) or np.abs(p[best] - 1).max() < 1e-4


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


@pytest.mark.parametrize("backend", ["numba"])
@pytest.mark.parametrize("n", [3, 10, 37, 70])
def test_the_kernel_needs_no_reference_for_ordinary_logits(n, rng, monkeypatch):
    s, grad = rng.standard_normal((2, 3, n, n))
    s *= np.reshape([1, 4, 15], (3, 1, 1))
    s[0, 0, 1] = -np.inf
    options = {"temperature": 0.8, "backend": "numpy"}
    want = project_birkhoff(s, **options), project_birkhoff_backward(grad, s, **options)
    monkeypatch.setattr("mhc_np.reference.residuals.birkhoff.birkhoff", None)
    got = project_birkhoff(s, 0.8), project_birkhoff_backward(grad, s, 0.8)
    assert_close(got, want, 1e-12)
    for k in range(3):
        alone = project_birkhoff(s[k], 0.8), project_birkhoff_backward(grad[k], s[k], 0.8)
        assert_same_bits(alone, (got[0][k], got[1][k]))


@pytest.mark.parametrize("size", [1e-200, 1e-30, 1e200])
def test_the_gradient_keeps_its_accuracy_at_any_scale(size, rng):
    s, grad = 3 * rng.standard_normal((2, 5, 4, 4))
    got = project_birkhoff_backward(size * grad, s)
    assert_close(got / size, project_birkhoff_backward(grad, s), 1e-13)
