from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import optimize, special

import mhc_np
from mhc_np import (
    project_identity_preserving,
    project_identity_preserving_backward,
    project_simplex,
    project_simplex_backward,
    verify,
)
from support.compare import as_type, assert_close, assert_gradients, assert_same_bits

on_both_backends = pytest.mark.usefixtures("default_backend")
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
@on_both_backends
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
@on_both_backends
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
@on_both_backends
def test_float32_is_right_at_large_offsets_and_any_temperature(offset, temperature, rng):
    logits = (offset + 16 * rng.standard_normal((8, 8))).astype(np.float32)
    want = [exact_simplex(row, temperature) for row in logits]
    np.testing.assert_allclose(project_simplex(logits, temperature), want, rtol=1e-7, atol=1e-15)


@on_both_backends
def test_softmax_methods(rng):
    logits = 1e3 + rng.standard_normal((4, 5))
    p = special.softmax(logits / 2, axis=-1)
    assert_close(project_simplex(logits, 2, method="softmax"), p, 1e-13)
    got = project_identity_preserving(logits, 0.3, 2, method="softmax")
    assert_close(got, 0.7 * p + [0, 0, 0, 0, 0.3], 1e-13)


@pytest.mark.parametrize(("name", "method"), ROW_PROJECTIONS)
@pytest.mark.parametrize("size", [1, 2, 7, 400])
@on_both_backends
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
@on_both_backends
def test_an_undefined_row_is_all_nan_and_alone(name, method, row):
    logits = np.array([np.zeros(len(row)), row])
    for got in (
        getattr(mhc_np, name)(logits, method=method),
        getattr(mhc_np, f"{name}_backward")(np.ones(logits.shape), logits, method=method),
    ):
        assert np.isfinite(got[0]).all()
        assert np.isnan(got[1]).all()


@pytest.mark.parametrize("method", ["euclidean", "softmax"])
@on_both_backends
def test_a_wholly_masked_row_has_no_simplex_projection(method):
    got = project_simplex([[0, 0], [-np.inf, -np.inf]], method=method)
    np.testing.assert_array_equal(got, [[0.5, 0.5], [np.nan, np.nan]])


@on_both_backends
def test_subgradients_at_kinks():
    grad = [1.0, 2, 6]
    assert project_simplex_backward(grad, [0, 0.5, 0.5]).tolist() == [0, -2, 2]
    assert project_identity_preserving_backward(grad, [0, 0, 0.1]).tolist() == [-0.5, 0.5, 0]
    assert project_identity_preserving_backward(grad, [0, 0, 1]).tolist() == [0, 0, 0]


@on_both_backends
def test_many_rows_give_what_each_gives_alone(rng):
    logits, grad = rng.standard_normal((2, 5000, 16))
    np.testing.assert_array_equal(project_simplex(logits)[-3:], project_simplex(logits[-3:]))
    got = project_simplex_backward(grad, logits)[-3:]
    np.testing.assert_array_equal(got, project_simplex_backward(grad[-3:], logits[-3:]))


@pytest.mark.parametrize(("name", "method"), ROW_PROJECTIONS)
@pytest.mark.parametrize("size", [1, 2, 8, 9, 33, 383, 384, 385, 386, 2000])
def test_the_kernel_is_the_reference_and_a_row_keeps_its_bits(name, method, size, rng):
    """The rows are flat or steep, have ties and kinks, and are masked or undefined."""
    logits = np.round(rng.standard_normal((70, size)) * 8) * rng.choice([2**-12, 1 / 8, 8], (70, 1))
    logits[rng.random(logits.shape) < rng.choice([0, 0.3, 0.99, 1], (70, 1))] = -np.inf
    logits[range(4), [0, size // 2, 0, -1]] = np.nan, np.nan, np.inf, np.nan
    grad = rng.standard_normal(logits.shape)
    floors = [{"epsilon": e} for e in (0, 0.25, 1)] if "identity" in name else [{}]
    for floor, dtype in product(floors, (np.float32, np.float64)):
        options = floor | {"temperature": 0.5, "method": method}
        for function, args in ((name, [logits]), (f"{name}_backward", [grad, logits])):
            run, args = partial(getattr(mhc_np, function), **options), as_type(args, dtype)
            got = run(*args, backend="numba")
            np.testing.assert_allclose(
                got, run(*args, backend="numpy"), rtol=2 * np.finfo(dtype).eps, atol=1e-14
            )
            assert_same_bits(run(*(a[40:43] for a in args), backend="numba"), got[40:43])


@on_both_backends
def test_a_long_float32_row_of_tiny_weights_sums_to_1():
    logits = np.zeros(100_000, np.float32)
    logits[7] = 0.7
    assert project_simplex(logits).sum(dtype=float) == pytest.approx(1, rel=1e-7)


@pytest.mark.parametrize(("name", "method"), ROW_PROJECTIONS)
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_the_verifier_passes_the_kernel(name, method, suffix):
    port = partial(getattr(mhc_np, name + suffix), method=method, backend="numba")
    options = {"method": method}
    verify.check(name + suffix, port, options=options, level="quick", strict=True).raise_if_failed()


@pytest.mark.parametrize(("shape", "takes_kernel"), [((32, 16), False), ((2, 4096), True)])
def test_auto_goes_by_the_number_of_logits(shape, takes_kernel, monkeypatch):
    monkeypatch.setattr("mhc_np.kernels.cpu.simplex.project", lambda _, rows, *options: 0 * rows)
    assert project_simplex(np.ones(shape)).any() != takes_kernel
