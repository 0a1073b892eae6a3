from dataclasses import replace

import numpy as np
import pytest

from mhc_np import Convention, sinkhorn, sinkhorn_backward
from support import oracle
from support.compare import assert_close
from support.table import CONVENTIONS

PLAIN = Convention()
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-6)])


@oracle.remembered
def exact_sinkhorn(z, rules):
    return np.stack([oracle.rounded(oracle.sinkhorn(oracle.exact(one), rules)) for one in z])


@oracle.remembered
def exact_gradient(grad, z, rules):
    return np.stack([oracle.sinkhorn_gradient(*pair, rules) for pair in zip(grad, z, strict=True)])


def test_worked_example(any_backend):
    logits = [
        [0.5, -1.2, 0.1, -0.5],
        [-0.2, 0.8, -0.9, 0.2],
        [0, 0, 0.5, -0.1],
        [1.2, -0.5, 0.3, -2],
    ]
    want = [
        [0.2994581, 0.1051510, 0.3074854, 0.2879055],
        [0.0918757, 0.4800354, 0.0698877, 0.3582011],
        [0.1280023, 0.2460344, 0.3232744, 0.3026890],
        [0.4806639, 0.1687792, 0.2993524, 0.0512044],
    ]
    np.testing.assert_allclose(sinkhorn(logits, backend=any_backend), want, rtol=0, atol=5e-8)


@DTYPES
@pytest.mark.parametrize("iterations", [1, 20, 200])
@pytest.mark.parametrize("deviation", [1, 4, 15, 40, 100, 1000])
def test_is_exact_at_any_deviation(deviation, iterations, dtype, tolerance, any_backend, rng):
    z = (deviation * rng.standard_normal((6, 4, 4))).astype(dtype)
    want = exact_sinkhorn(z, replace(PLAIN, iterations=iterations))
    assert_close(sinkhorn(z, iterations, backend=any_backend), want, tolerance)


@DTYPES
@pytest.mark.parametrize("name", CONVENTIONS)
def test_small_entries_are_relatively_exact(name, dtype, tolerance, any_backend, rng):
    z = (rng.standard_normal((8, 4, 4)) * rng.choice([1, 10, 30], (8, 1, 1))).astype(dtype)
    z[0, :, 1] -= 22
    z[1, 2] += 100
    got = sinkhorn(z, convention=CONVENTIONS[name], backend=any_backend)
    want = exact_sinkhorn(z, CONVENTIONS[name])
    np.testing.assert_allclose(got, want, rtol=4 * tolerance, atol=1e-36)


@DTYPES
def test_an_entry_that_underflows_grows_back(dtype, tolerance, any_backend):
    low = -120 if dtype == np.float32 else -800
    z = np.array([[[0, low, low], [0, 2 * low, 2 * low], [0, 0, 0]]], dtype)
    want = exact_sinkhorn(z, replace(PLAIN, iterations=1400))
    assert want[0, 0, 1] > 0.1
    assert_close(sinkhorn(z, 1400, backend=any_backend), want, tolerance)


@pytest.mark.parametrize("first", ["row", "column"])
@DTYPES
def test_lines_at_the_ends_of_the_range(first, dtype, tolerance, any_backend, rng, monkeypatch):
    monkeypatch.setattr(oracle.mp, "dps", 400)
    largest = np.finfo(dtype).max
    z = rng.standard_normal((5, 3, 3)).astype(dtype)
    z[0, :, 1] = -1e30
    z[1, 1, :] = -largest
    z[2, :, 0], z[2, :, 2] = largest, -largest
    z[3] *= largest / 8
    z[4, 0, 1] = -largest
    rules = Convention(first=first, iterations=3)
    assert_close(
        sinkhorn(z, convention=rules, backend=any_backend), exact_sinkhorn(z, rules), tolerance
    )


@DTYPES
@pytest.mark.parametrize("name", CONVENTIONS)
def test_gradient_is_exact_with_wide_logits_and_masks(name, dtype, tolerance, any_backend, rng):
    rules = CONVENTIONS[name]
    z = (rng.standard_normal((4, 3, 3)) * np.reshape([4, 15, 100, 2], (4, 1, 1))).astype(dtype)
    z[0, :, 2] -= 18
    z[3, 0, 1] = z[3, 2, 2] = -np.inf
    grad = rng.standard_normal(z.shape).astype(dtype)
    got = sinkhorn_backward(grad, z, convention=rules, backend=any_backend)
    assert_close(got, exact_gradient(grad, z, rules), tolerance, floor=1)
    assert (got[np.isinf(z)] == 0).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_gradient_keeps_its_accuracy_at_any_scale(size, any_backend, rng):
    z = (15 * rng.standard_normal((500, 4, 4))).astype(np.float32)
    grad = rng.standard_normal(z.shape)
    got = sinkhorn_backward((size * grad).astype(np.float32), z, backend=any_backend)
    assert_close(got, size * sinkhorn_backward(grad, z.astype(float), backend="numpy"), 2e-6)


def test_tied_maxima_share_the_gradient_of_the_shift(any_backend, rng):
    rules = CONVENTIONS["shift_add"]
    z, grad = np.array([[1.0, 0, 2], [1, 3, 0], [0, 3, 1]]), rng.standard_normal((3, 3))
    got = sinkhorn_backward(grad, z, convention=rules, backend=any_backend)
    assert_close(got, oracle.sinkhorn_gradient(grad, z, rules), 1e-12)


@DTYPES
@pytest.mark.parametrize("iterations", [20, 200])
def test_masked_entries_are_exactly_zero(iterations, dtype, tolerance, any_backend, rng):
    z = (4 * rng.standard_normal((6, 4, 4))).astype(dtype)
    masked = (rng.random(z.shape) < 0.4) & ~np.eye(4, dtype=bool)
    masked[0] = [[0, 1, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 0]]  # no permutation is left
    z[masked] = -np.inf
    got = sinkhorn(z, iterations, backend=any_backend)
    assert (got[masked] == 0).all()
    assert_close(got, exact_sinkhorn(z, replace(PLAIN, iterations=iterations)), tolerance)


@pytest.mark.parametrize("iterations", [1, 20])
@pytest.mark.parametrize(
    ("where", "value"),
    [((1, 2), np.nan), ((1, 2), np.inf), ((1,), -np.inf), ((slice(None), 2), -np.inf)],
)
def test_an_undefined_matrix_is_all_nan_and_alone(where, value, iterations, any_backend, rng):
    for n in [4] if any_backend == "cuda" else [4, 9]:
        assert_nan_and_alone(where, value, n, iterations, any_backend, rng)


def assert_nan_and_alone(where, value, n, iterations, backend, rng):
    z, grad = rng.standard_normal((2, 3, n, n))
    z[1][where] = value
    for got in (
        sinkhorn(z, iterations, backend=backend),
        sinkhorn_backward(grad, z, iterations, backend=backend),
    ):
        assert np.isnan(got[1]).all()
        assert np.isfinite(got[[0, 2]]).all()


@pytest.mark.parametrize("name", ["megatron", "deepseek_v4"])
def test_a_guard_defines_a_masked_column(name, any_backend, rng):
    z = rng.standard_normal((1, 4, 4))
    z[0, :, 2] = -np.inf
    got = sinkhorn(z, convention=name, backend=any_backend)
    assert_close(got, exact_sinkhorn(z, CONVENTIONS[name]), 1e-12)


def test_an_eps_too_small_for_float32_still_counts(backend):
    rules = Convention(start="softmax", eps=1e-60, iterations=300)
    z = np.array([[[0, -999, -999], [0, -999, -999], [0, 0, 0]]], np.float32)
    assert_close(sinkhorn(z, convention=rules, backend=backend), exact_sinkhorn(z, rules), 1e-6)


@pytest.mark.parametrize("guard", ["add", "max"])
def test_a_guard_with_no_eps_is_no_guard(guard, backend, rng):
    z = rng.standard_normal((4, 4))
    z[:, 1] -= 2000
    got = sinkhorn(z, convention=Convention(guard=guard), backend=backend)
    assert_close(got, sinkhorn(z, backend="numpy"), 1e-12)


def test_an_entry_that_grew_from_a_subnormal_eps_is_relatively_exact(backend):
    rules = Convention(start="softmax", eps=1e-44, iterations=40)
    z = np.array([[0, -999, -999], [0, -999, -999], [0, 0, 0]], np.float32)
    want = sinkhorn(z.astype(float), convention=rules, backend="numpy")
    assert want.min() > 1e-36
    np.testing.assert_allclose(sinkhorn(z, convention=rules, backend=backend), want, 1e-6)


def test_subtracting_the_maximum_costs_small_entries_no_digits(backend, rng):
    z = (rng.random((32, 4, 4)) - 70 * (1 - np.eye(4))).astype(np.float32)
    want = sinkhorn(z.astype(float), 1, backend="numpy")
    np.testing.assert_allclose(sinkhorn(z, 1, backend=backend), want, 1e-6)


def test_a_floor_stops_the_gradient_of_a_large_matrix_too(rng):
    z, grad = rng.standard_normal((2, 3, 9, 9))
    got, want = (
        sinkhorn_backward(grad, z, convention=CONVENTIONS["large_floor"], backend=backend)
        for backend in ("numba", "numpy")
    )
    assert_close(got, want, 1e-12)


def test_a_far_column_beside_large_logits_does_not_underflow(backend, rng, monkeypatch):
    monkeypatch.setattr(oracle.mp, "dps", 100)
    z = 1e4 + rng.standard_normal((1, 3, 3))
    z[..., 1] = -1e30
    assert_close(sinkhorn(z, backend=backend), exact_sinkhorn(z, PLAIN), 1e-11)


@pytest.mark.parametrize(
    "rules",
    [
        Convention(guard="add", eps=0.5, iterations=2),
        Convention(start="softmax", guard="max", eps=3, iterations=2),
    ],
    ids=["the shift does not cancel", "the floor spares the softmax"],
)
def test_the_first_steps_gradient_on_a_large_matrix_with_tied_maxima(rules, rng):
    z, grad = rng.integers(-3, 1, (9, 9)).astype(float), rng.standard_normal((9, 9))
    assert (z == z.max(1, keepdims=True)).sum() > len(z)
    got, want = (
        sinkhorn_backward(grad, z, convention=rules, backend=b) for b in ("numba", "numpy")
    )
    assert_close(got, want, 1e-12)
