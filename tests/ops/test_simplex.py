from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, special

import mhc_np
from mhc_np import (
    project_identity_preserving,
    project_identity_preserving_backward,
    project_simplex,
    project_simplex_backward,
)
from support.compare import assert_close, assert_gradients

SIZES = [1, 2, 3, 5, 16, 33, 64]
ROW_PROJECTIONS = [
    ("project_simplex", "euclidean"),
    ("project_simplex", "softmax"),
    ("project_identity_preserving", "clamp"),
    ("project_identity_preserving", "euclidean"),
    ("project_identity_preserving", "softmax"),
]


def nearest_by_scipy(s, lower, budget):
    # |w − s|² / 2, less what is constant on the simplex and would drown the solver's last steps.
    s = s - s.max()
    result = optimize.minimize(
        lambda w: (w @ (w / 2 - s), w - s),
        lower + (budget - lower.sum()) / len(s),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(lower, np.inf),
        constraints=optimize.LinearConstraint(np.ones(len(s)), budget, budget),
        options={"ftol": 1e-13, "maxiter": 500},
    )
    assert result.status in (0, 8), result.message  # 8: rounding leaves no step that improves
    return result.x


def assert_optimal(weights, s, lower, budget):
    """Feasible, and s − w is one number on the free entries and no larger on the others."""
    assert (weights >= lower).all()
    assert abs(weights.sum() - budget) < 1e-14
    residual, free = s - weights, weights > lower
    assert (residual.max() - residual[free] < 1e-14).all()
    assert_close(weights, nearest_by_scipy(s, lower, budget), 1e-6, floor=1)


@pytest.mark.parametrize("deviation", [0.05, 0.5, 3])
@pytest.mark.parametrize("size", SIZES)
def test_euclidean_projections_solve_their_least_squares_problems(size, deviation, rng):
    for logits in deviation * rng.standard_normal((4, size)):
        s, epsilon = logits / 0.8, rng.uniform(0, 0.6)
        assert_optimal(project_simplex(logits, 0.8), s, np.zeros(size), 1)
        floored = project_identity_preserving(logits, epsilon, 0.8, method="euclidean")
        assert_optimal(floored, s, np.append(np.zeros(size - 1), epsilon), 1)

        *older, last = project_identity_preserving(logits, epsilon, 0.8)
        assert last == (np.clip(s[-1], epsilon, 1) if size > 1 else 1)
        if last < 1:
            assert_optimal(np.array(older), s[:-1], np.zeros(size - 1), 1 - last)


@pytest.mark.parametrize(
    ("function", "logits", "options", "want"),
    [
        (project_simplex, [0, 0.5, 1], {}, [0, 0.25, 0.75]),
        (project_simplex, [3, 3, 3, 0], {}, [1 / 3, 1 / 3, 1 / 3, 0]),
        (project_simplex, [0, 1], {}, [0, 1]),
        (project_simplex, [-np.inf, -7, -7.5], {}, [0, 0.75, 0.25]),
        (project_simplex, [1e308, -1e308, 1e308], {"temperature": 1e-6}, [0.5, 0, 0.5]),
        (project_simplex, [-5], {}, [1]),
        (project_identity_preserving, [2, 0, -1], {}, [0.9, 0, 0.1]),
        (project_identity_preserving, [0.2, 0, 0.5], {}, [0.35, 0.15, 0.5]),
        (project_identity_preserving, [5, 5, 1], {}, [0, 0, 1]),
        (project_identity_preserving, [5, 4, 0], {"epsilon": 1}, [0, 0, 1]),
        (project_identity_preserving, [5, 4, -1], {"epsilon": 0}, [1, 0, 0]),
        (project_identity_preserving, [1, 1, -np.inf], {}, [0.45, 0.45, 0.1]),
        (project_identity_preserving, [-np.inf, -np.inf, 0.3], {}, [0, 0, 1]),
        (project_identity_preserving, [-np.inf, -np.inf], {"method": "euclidean"}, [0, 1]),
        (project_identity_preserving, [-5], {}, [1]),
    ],
)
def test_worked_examples_with_exact_zeros(function, logits, options, want):
    np.testing.assert_allclose(function(logits, **options), want, rtol=1e-15, atol=0)


def exact_simplex(logits, temperature):
    """By dropping entries that fall below the threshold until none does, in rationals."""
    s = [Fraction(float(value)) / Fraction(temperature) for value in logits]
    support = s
    while min(support) <= (threshold := (sum(support) - 1) / len(support)):
        support = [value for value in support if value > threshold]
    return np.array([float(max(value - threshold, 0)) for value in s])


@pytest.mark.parametrize("temperature", [1e-6, 1e-3, 1, 37, 1e3, 1e6])
@pytest.mark.parametrize("offset", [0, 1e8, -1e8])
def test_float32_is_right_at_large_offsets_and_any_temperature(offset, temperature, rng):
    logits = (offset + 16 * rng.standard_normal((8, 8))).astype(np.float32)
    want = [exact_simplex(row, temperature) for row in logits]
    np.testing.assert_allclose(project_simplex(logits, temperature), want, rtol=1e-7, atol=1e-15)


def test_softmax_methods(rng):
    logits = 1e3 + rng.standard_normal((4, 5))
    p = special.softmax(logits / 2, axis=-1)
    assert_close(project_simplex(logits, 2, method="softmax"), p, 1e-13)
    got = project_identity_preserving(logits, 0.3, 2, method="softmax")
    assert_close(got, 0.7 * p + [0, 0, 0, 0, 0.3], 1e-13)


@pytest.mark.parametrize(("name", "method"), ROW_PROJECTIONS)
@pytest.mark.parametrize("size", [1, 2, 7])
def test_gradients_with_masks_and_on_both_sides_of_the_clamp(name, method, size, rng):
    logits, grad = 0.6 * rng.standard_normal((2, 60, size))
    masked = (rng.random(logits.shape) < 0.3) & (
        np.arange(size) != rng.integers(size, size=(60, 1))
    )
    logits[masked] = -np.inf
    options = {"temperature": 0.7, "method": method}
    got = getattr(mhc_np, f"{name}_backward")(grad, logits, **options)
    assert (got[masked] == 0).all()
    forward = getattr(mhc_np, name)
    assert_gradients(lambda z: forward(z, **options), (logits,), grad, got, rng, step=1e-5)


@pytest.mark.parametrize(("name", "method"), ROW_PROJECTIONS)
@pytest.mark.parametrize(
    "row", [[0, np.nan, 1], [np.inf, 0, 1], [0, 1, np.inf], [np.nan], [np.inf]]
)
def test_an_undefined_row_is_all_nan_and_alone(name, method, row):
    logits = np.array([np.zeros(len(row)), row])
    for got in (
        getattr(mhc_np, name)(logits, method=method),
        getattr(mhc_np, f"{name}_backward")(np.ones(logits.shape), logits, method=method),
    ):
        assert np.isfinite(got[0]).all()
        assert np.isnan(got[1]).all()


@pytest.mark.parametrize("method", ["euclidean", "softmax"])
def test_a_wholly_masked_row_has_no_simplex_projection(method):
    got = project_simplex([[0, 0], [-np.inf, -np.inf]], method=method)
    np.testing.assert_array_equal(got, [[0.5, 0.5], [np.nan, np.nan]])


def test_subgradients_at_kinks():
    grad = [1.0, 2, 6]
    assert project_simplex_backward(grad, [0, 0.5, 0.5]).tolist() == [0, -2, 2]
    assert project_identity_preserving_backward(grad, [0, 0, 0.1]).tolist() == [-0.5, 0.5, 0]
    assert project_identity_preserving_backward(grad, [0, 0, 1]).tolist() == [0, 0, 0]


def test_many_rows_give_what_each_gives_alone(rng):
    logits, grad = rng.standard_normal((2, 5000, 16))
    np.testing.assert_array_equal(project_simplex(logits)[-3:], project_simplex(logits[-3:]))
    got = project_simplex_backward(grad, logits)[-3:]
    np.testing.assert_array_equal(got, project_simplex_backward(grad[-3:], logits[-3:]))
