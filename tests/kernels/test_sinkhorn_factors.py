"""Sinkhorn beyond 8 × 8: small matrices abreast, large ones alone, and one shared by threads."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import Convention, sinkhorn, sinkhorn_backward, verify
from mhc_np.kernels.cpu.residuals import sinkhorn as kernels
from mhc_np.kernels.runtime import threads
from support import oracle
from support.compare import assert_close, assert_same_bits
from support.table import CONVENTIONS, VARIANTS

RULES = {name: CONVENTIONS[name] for name in ("plain", "paper", "deepseek_v4", "megatron", "magi2")}
RULES |= {name: CONVENTIONS[name] for name in ("shift_add", "softmax_max", "matrix_shift_max")}
RULES |= {name: VARIANTS[name] for name in ("motif3", "exp_add", "exp_max")}
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 4e-6)])


def both(grad, z, backend="numba", name="sinkhorn", **options):
    forward, backward = getattr(mhc_np, name), getattr(mhc_np, f"{name}_backward")
    return forward(z, backend=backend, **options), backward(grad, z, backend=backend, **options)


def assert_like_the_reference(grad, z, tolerance, **options):
    """Small entries must be right relative to their own size."""
    got, want = both(grad, z, **options), both(grad, z.astype(float), "numpy", **options)
    assert got[0].dtype == got[1].dtype == z.dtype
    np.testing.assert_allclose(got[0], want[0], rtol=tolerance, atol=1e-36)
    assert_close(got[1], want[1], tolerance, floor=np.abs(grad).max())
    assert not got[1][z == -np.inf].any()


@pytest.fixture
def no_reference(monkeypatch):
    monkeypatch.setattr(kernels, "_beyond_range", None)


def test_values_and_gradients_match_60_digits(rng):
    z, grad = rng.standard_normal((2, 9, 9))
    rules = Convention(guard="add", eps=1e-3, iterations=3)
    want = oracle.rounded(oracle.sinkhorn(oracle.exact(8 * z), rules))
    got = both(grad, 8 * z, convention=rules)
    assert_close(got, (want, oracle.sinkhorn_gradient(grad, 8 * z, rules)), 1e-14)


@DTYPES
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("tokens", "n"), [(18, 9), (3, 16), (3, 29), (3, 67)])
def test_every_convention_with_masks_and_wide_logits(
    tokens, n, name, dtype, tolerance, rng, no_reference
):
    z, grad = rng.standard_normal((2, tokens, n, n)).astype(dtype)
    z *= np.resize([1, 8, 30], (tokens, 1, 1))
    z[0][(rng.random((n, n)) < 0.3) & ~np.eye(n, dtype=bool)] = -np.inf
    z[1] = z[1].round()  # for tied maxima
    assert_like_the_reference(grad, z, tolerance, convention=RULES[name])


@DTYPES
@pytest.mark.parametrize(("n", "name"), [(9, "plain"), (33, "paper"), (10, "magi2")])
def test_logits_beyond_the_range_of_the_factors(n, name, dtype, tolerance, rng):
    z, grad = rng.standard_normal((2, 7, n, n)).astype(dtype)
    z[0] *= 100
    z[1, :, 1] -= 60
    z[2, :, 1] -= 400
    z[3, :, 1] = -1e30
    z[4] *= np.finfo(dtype).max / 8
    z[5] += 1e6
    z[6, :2, 1:] -= 120  # entries that underflow in float32, and grow back
    assert_like_the_reference(grad, z, tolerance, iterations=200, convention=name)


@pytest.mark.parametrize("n", [4, 9, 33])
def test_a_low_temperature_needs_no_reference(n, rng, monkeypatch):
    z, grad = rng.standard_normal((2, 6, n, n), np.float32)
    options = {"name": "project_doubly_stochastic", "temperature": 2.0**-12}
    want = both(grad, z, "numpy", **options)
    for name in ("sinkhorn", "sinkhorn_backward"):
        monkeypatch.setattr(kernels.reference, name, None)
    got = both(grad, z, **options)
    assert_close(got[0], want[0], 1e-6)
    assert_close(got[1], want[1], 1e-6, floor=2**12)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_gradient_keeps_its_accuracy_at_any_scale(size, rng, no_reference):
    z, grad = rng.standard_normal((2, 2, 30, 30), np.float32)
    assert_like_the_reference(size * grad, 8 * z, 4e-6)


@pytest.mark.parametrize("name", ["plain", "deepseek_v4", "magi2"])
@pytest.mark.parametrize("n", [9, 33])
def test_a_matrix_has_the_same_bits_alone_and_beside_undefined_ones(n, name, rng):
    z, grad = 10 * rng.standard_normal((2, 20, n, n), np.float32)
    z[1, 2, 3], z[17, -1, -1], grad[3, -1, -1] = np.nan, np.inf, np.inf
    z[5] *= 10  # which float64 redoes
    z[6:8] *= 1000  # after raising the lowest columns
    together = both(grad, z, convention=name)
    assert np.isnan(together[0][[1, 17]]).all()
    assert np.isnan(together[1][[1, 17]]).all()
    for t in (0, 2, 4, 5, 6, 19):
        assert_same_bits(both(grad[t], z[t], convention=name), (together[0][t], together[1][t]))


@pytest.mark.parametrize("name", ["plain", "deepseek_v4", "magi2"])
def test_threads_share_one_matrix_with_the_same_bits(name, rng, request, monkeypatch):
    z, grad = 3 * rng.standard_normal((2, 150, 150), np.float32)
    unshared = both(grad, z, convention=name)
    request.getfixturevalue("small_chunks")
    for count in (2, 3):
        mhc_np.set_num_threads(count)
        assert_same_bits(both(grad, z, convention=name), unshared)
    # Other threads may come late, or never.
    monkeypatch.setattr(threads, "_start_workers", lambda wanted: 0)
    assert_same_bits(both(grad, z, convention=name), unshared)
    z[100, 7] = np.nan
    assert np.isnan(both(grad, z, convention=name)).all()


@DTYPES
@pytest.mark.parametrize("temperature", [1e-40, 0.05, 3, 1e37])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("project_doubly_stochastic", (20, 4, 4)),
        ("project_doubly_stochastic", (2, 35, 35)),
        ("project_matrix_mixing", (3, 3, 2)),
        ("project_matrix_mixing", (70, 70, 3)),
    ],
)
def test_a_temperature_costs_large_logits_no_digits(
    name, shape, temperature, dtype, tolerance, rng
):
    z, grad = rng.standard_normal((2, *shape))
    z = ((1000 + 8 * z) * min(temperature, 1e35)).astype(dtype)
    z.flat[1] = -np.inf
    scaled = (z.astype(float) - z.max()) / temperature
    grad = (grad * min(temperature, 1)).astype(dtype)
    got, want = both(grad, z, name=name, temperature=temperature), both(grad, scaled, "numpy", name)
    np.testing.assert_allclose(got[0], want[0], rtol=tolerance, atol=1e-36)
    assert_close(got[1], want[1] / temperature, tolerance, floor=1e-31)


def test_long_sums_of_equal_entries_stay_accurate():
    p = sinkhorn(np.zeros((1501, 1501), np.float32), 2, backend="numba")
    np.testing.assert_allclose(p, 1 / 1501, rtol=1e-6)
    assert not sinkhorn_backward(None, p[:40, :40], backend="numba").any()


@DTYPES
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 5, 1), (6, 6, 5), (19, 19, 16), (7, 7, 37)])
def test_matrix_mixing_with_masks_and_in_any_range(shape, dtype, tolerance, rng, small_chunks):
    z, grad = rng.standard_normal((2, *shape)).astype(dtype)
    z[1:, 0, 1:] = z[2:3, 1:2] = -np.inf
    options = {"name": "project_matrix_mixing"}
    for deviation, size in [(1, 1), (12, 1e-30), (12, 1e30), (60, 1), (2000, 1)]:
        assert_like_the_reference(size * grad, deviation * z, tolerance * 4, **options)
    shared = both(grad, z, **options)
    mhc_np.set_num_threads(1)
    assert_same_bits(both(grad, z, **options), shared)
    z[0, 0, 0] = np.nan
    assert np.isnan(both(grad, z, **options)).all()


@DTYPES
@pytest.mark.parametrize("n", [3, 21])
def test_matrix_mixing_of_any_number_of_states(n, dtype, tolerance, rng, small_chunks):
    """A vector holds several pairs, one pair, or a part of one."""
    for states in range(1, 36):
        z, grad = rng.standard_normal((2, n, n, states)).astype(dtype)
        assert_like_the_reference(grad, 3 * z, tolerance, name="project_matrix_mixing")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("deviation", [1, 300])
def test_matrix_mixing_reads_16_bits_as_their_float32(dtype, deviation, rng):
    z, grad = rng.standard_normal((2, 19, 19, 3), np.float32)
    z[0, 1] = -np.inf
    z = (deviation * z).astype(dtype)
    got, want = (both(grad, z, name="project_matrix_mixing") for z in (z, z.astype(np.float32)))
    assert_same_bits(got, want)


@pytest.mark.parametrize("diagonal", [4, 8, 12, 16])
def test_matrix_mixing_near_the_identity_keeps_its_small_gradient(diagonal, rng):
    z, grad = rng.standard_normal((2, 18, 18, 3), np.float32)
    z[..., -1] += diagonal * np.eye(18)
    got, want = (both(grad, z, b, "project_matrix_mixing")[1] for b in ("numba", "numpy"))
    assert_close(got, want, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", "_backward"])
@pytest.mark.parametrize(
    ("name", "convention", "options"),
    [
        ("sinkhorn", "deepseek_v4", {}),
        ("project_doubly_stochastic", None, {"temperature": 0.3}),
        ("project_birkhoff", None, {}),
    ],
)
def test_the_verifier_passes_the_kernels_under_strict(name, convention, options, suffix):
    named = {"convention": convention} if convention else {}
    port = partial(getattr(mhc_np, name + suffix), backend="numba", **named, **options)
    how = {"streams": (9,), "level": "quick", "strict": True}
    verify.check(name + suffix, port, options=options, **named, **how).raise_if_failed()
