"""The section "Range" of docs/backends.md: right or non-finite, and never plausible but wrong."""

import zlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import as_float64, assert_same_bits, leaves, map_tree, random_like
from support.table import CONVENTIONS, OPS, Inputs

# project_birkhoff may give NaN for huge logits, in float64 too. It has tests of its own for them.
IN_RANGE = [op for op in OPS if op.name != "project_birkhoff"]
every_op = pytest.mark.parametrize("op", IN_RANGE, ids=lambda op: op.name)
LOGITS = next(op for op in OPS if op.name == "compute_logits")
NO_EPS = mhc_np.Convention(norm_eps=0)
TOLERANCE, UNDERFLOW = 2e-5, 1e-37


@pytest.fixture(autouse=True)
def linear_sublayer(monkeypatch):
    """It has no scale of its own. tanh would magnify the rounding of u as the streams grow."""
    monkeypatch.setattr("support.table.tanh_vjp", lambda u: (u / 2, lambda g: (g / 2, None)))


def times(tree, exponent):
    return map_tree(lambda array: (array * 10.0**exponent).astype(array.dtype), tree)


def with_weights(argument, exponent, scale_exponent):
    if isinstance(argument, mhc_np.LayerParams | mhc_np.HeadParams):
        weight, bias, scale = argument
        return type(argument)(times(weight, exponent), bias, times(scale, scale_exponent))
    if isinstance(argument, list):
        return [with_weights(item, exponent, scale_exponent) for item in argument]
    return times(argument, exponent)


def draw(op, rng, streams, weights, scales, gradients, dtype=np.float32):
    """The arguments are exponents of ten."""
    first, *rest = args = op.arguments(Inputs((5,), 4, 19, dtype, deviation=1, rng=rng))
    grad = random_like(op.bind(backend="numpy")[0](*args), rng)
    return times(grad, gradients), (times(first, streams), *with_weights(rest, weights, scales))


def run(op, backend, convention, grad, args):
    forward, backward = op.bind(backend=backend, convention=convention)
    return leaves(forward(*args)), leaves(backward(grad, *args))


def assert_right_or_not_finite(op, backend, convention, grad, args):
    """Returns whether all is finite."""
    values, grads = run(op, backend, convention, grad, args)
    want_values, want_grads = run(op, "numpy", convention, *as_float64((grad, args)))
    if op.layers > 1:  # the parameters' gradients cancel while the streams are still copies
        grads, want_grads = grads[:1], want_grads[:1]
    # A projection's gradient is a difference of terms as large as the one that came in.
    floor = np.abs(leaves(grad)[0]).max() if len(args) == 1 else 0
    floors = [0] * len(values) + [floor] * len(grads)
    for k, (got, want) in enumerate(zip(values + grads, want_values + want_grads, strict=True)):
        rounding = 2**-8 if got.itemsize == 2 else 0
        size = np.abs(want).max(initial=floors[k])
        error = np.abs(got.astype(float) - want)[np.isfinite(got)].max(initial=0)
        assert error <= (TOLERANCE * max(op.layers, 1) + rounding) * size + UNDERFLOW, f"array {k}"
    return all(np.isfinite(array).all() for array in values + grads)


def any_convention(rng):
    convention = [*CONVENTIONS.values()][rng.integers(len(CONVENTIONS))]
    return replace(convention, norm_eps=0) if rng.random() < 0.3 else convention


@every_op
@pytest.mark.parametrize("draws", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_float32_is_right_or_not_finite(op, draws, backend):
    rng = np.random.default_rng([zlib.crc32(op.name.encode()), draws])
    for _ in range(draws):
        streams, weights, gradients = rng.uniform(-30, 30, 3)
        if op.name == "layer_post_pre":  # its second half reads new streams, of about h_res times x
            weights = max(weights, -30 - streams)
        # The logits stay moderate: the rounding of large ones would decide the result.
        scales = rng.uniform(-30, 30 if op is LOGITS else -weights)
        if op.layers or op.name == "collapse-head":  # they hold gradients of coefficients inside
            gradients = max(gradients, -30 - streams)
        convention = any_convention(rng)
        print(streams, weights, scales, gradients, convention)  # pytest shows it on failure
        call = draw(op, rng, streams, weights, scales, gradients)
        assert_right_or_not_finite(op, backend, convention, *call)


def test_the_logits_are_right_or_not_finite_on_any_backend(any_backend, rng):
    finite = 0
    for _ in range(40):
        exponents, convention = rng.uniform(-30, 30, 4), any_convention(rng)
        print(exponents, convention)
        call = draw(LOGITS, rng, *exponents)
        finite += assert_right_or_not_finite(LOGITS, any_backend, convention, *call)
    assert finite >= 20


@pytest.mark.parametrize("exponent", [-30, 30])
def test_a_norm_whose_squares_leave_the_range_is_right(exponent, any_backend, rng):
    call = draw(LOGITS, rng, exponent, 0, 0, 0)
    assert assert_right_or_not_finite(LOGITS, any_backend, NO_EPS, *call)


@every_op
@pytest.mark.parametrize(("streams", "gradients"), [(-30, 0), (30, 0), (0, -30), (0, 30)])
def test_one_extreme_gives_finite_results(op, streams, gradients, backend, rng):
    call = draw(op, rng, streams, 0, 0, gradients)
    assert assert_right_or_not_finite(op, backend, mhc_np.CONVENTIONS["paper"], *call)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("exponents", "norm_eps"),
    [
        pytest.param((-30, -20, 20, 0), 0, id="weight @ v"),
        pytest.param((-30, -30, 0, 30), 1e-6, id="weight @ v over r"),
        pytest.param((-30, -30, 0, -30), 0, id="grad @ weight"),
        pytest.param((30, 0, 0, -20), 1e-6, id="grad over r"),
        pytest.param((0, 30, -30, -30), 1e-6, id="scale times grad"),
    ],
)
def test_a_product_that_underflows_on_the_way_is_not_lost(
    exponents, norm_eps, dtype, any_backend, rng
):
    call = draw(LOGITS, rng, *exponents, dtype)
    assert assert_right_or_not_finite(
        LOGITS, any_backend, mhc_np.Convention(norm_eps=norm_eps), *call
    )


def test_a_logit_that_overflows_is_not_taken_for_a_mask(any_backend):
    params = mhc_np.LayerParams(np.full((3, 1), -1e30), np.zeros(3), np.full(3, 1e30))
    assert np.isnan(mhc_np.compute_logits(np.float32([[1]]), params, backend=any_backend)).all()


def test_a_float64_norm_whose_squares_underflow_gives_nan(backend):
    x, params = 1e-161 * Inputs().x(), Inputs().params()
    assert np.isnan(mhc_np.compute_logits(x, params, convention=NO_EPS, backend=backend)).all()
    assert np.isfinite(mhc_np.compute_logits(x, params, backend=backend)).all()


def test_a_token_keeps_its_bits_among_tokens_of_other_magnitudes(rng):
    grad, (x, params) = draw(LOGITS, rng, 0, -10, 0, -10)
    x *= np.float32([1e-30, 1e-7, 1, 1e7, 1e30])[:, None, None]
    (z,), (grad_x, *_) = run(LOGITS, "numba", NO_EPS, grad, (x, params))
    for t in range(len(x)):
        (own_z,), (own_grad_x, *_) = run(LOGITS, "numba", NO_EPS, grad[t], (x[t], params))
        assert_same_bits((own_z, own_grad_x), (z[t], grad_x[t]))
