from collections import deque

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_close, assert_gradients, assert_same_bits


@pytest.mark.parametrize("shape", [(), (3,), (3, 2, 5), (3, 0, 2), (3, 7000), (0, 4), (3, 0)])
@pytest.mark.parametrize("container", [list, tuple, deque, np.array])
def test_mix_is_the_weighted_sum_and_returns_gradients_as_given(container, shape, backend, rng):
    states, grad = rng.standard_normal((4, *shape)), rng.standard_normal(shape)
    history = container([states[h, ...] for h in range(4)])
    for axes in range(len(shape) + 1):  # shared, by sample, by token and so on
        weights = rng.standard_normal((*shape[:axes], 4))
        spread = np.moveaxis(weights, -1, 0).reshape(4, *shape[:axes], *[1] * (len(shape) - axes))
        assert_close(
            mhc_np.mix_history(history, weights, backend=backend), (spread * states).sum(0), 1e-14
        )

        got, grad_weights = mhc_np.mix_history_backward(grad, history, weights, backend=backend)
        assert type(got) is (np.ndarray if container is np.array else list)
        assert_close(np.array(got), spread * grad, 0)
        summed = tuple(range(weights.ndim, states.ndim))
        assert_close(grad_weights, np.moveaxis((states * grad).sum(summed), 0, -1), 1e-13)


def test_states_of_mixed_types_take_the_first_ones(backend, rng):
    states = rng.standard_normal((3, 50)).astype(ml_dtypes.bfloat16)
    mixed = [states[0], states[1].astype(np.float32), states[2].astype(np.float64)]
    for function, grad in ((mhc_np.mix_history, ()), (mhc_np.mix_history_backward, (states[0],))):
        got, want = (function(*grad, h, [1, 2, 3], backend=backend) for h in (mixed, list(states)))
        assert_same_bits(got, want)


@pytest.mark.parametrize(("states", "logits"), [(5, 3), (2, 4), (3, 3)])
@pytest.mark.parametrize(
    ("options", "project"),
    [
        ({}, mhc_np.project_simplex),
        ({"method": "softmax"}, lambda z: mhc_np.project_simplex(z, method="softmax")),
        (
            {"constraint": "identity", "epsilon": 0.4, "temperature": 3},
            lambda z: mhc_np.project_identity_preserving(z, 0.4, 3),
        ),
    ],
)
def test_skip_mixes_the_newest_states_by_the_last_logits(
    states, logits, options, project, backend, rng
):
    x, history, z = rng.standard_normal(6), rng.standard_normal((states, 6)), rng.random(logits)
    k = min(states, logits)
    got = mhc_np.history_skip(x, history, z, backend=backend, **options)
    assert_close(got, x + project(z[-k:]) @ history[-k:], 1e-14)

    _, grad_history, grad_z = mhc_np.history_skip_backward(
        x, x, history, z, backend=backend, **options
    )
    assert (grad_history.shape, grad_z.shape) == (history.shape, z.shape)
    assert not grad_history[:-k].any()
    assert not grad_z[:-k].any()


@pytest.mark.parametrize("constraint", ["simplex", "identity"])
@pytest.mark.parametrize(("states", "logits"), [(5, 3), (2, 4), (0, 2), (2, 0)])
@pytest.mark.parametrize("leading", [(3,), (3, 2)])
def test_skip_with_logits_for_each_sample_or_token_is_a_call_for_each(
    leading, states, logits, constraint, rng
):
    (x, grad), history = rng.standard_normal((2, 3, 2, 6)), rng.standard_normal((states, 3, 2, 6))
    z = rng.random((*leading, logits))

    def run(grad, *args):
        backward = mhc_np.history_skip_backward(grad, *args, constraint=constraint)
        return mhc_np.history_skip(*args, constraint=constraint), *backward

    out, grad_x, grad_history, grad_z = run(grad, x, history, z)
    for b in np.ndindex(leading):
        got = out[b], grad_x[b], grad_history[:, *b], grad_z[b]
        assert_close(got, run(grad[b], x[b], history[:, *b], z[b]), 1e-14)


@pytest.mark.usefixtures("default_backend")
@pytest.mark.parametrize("states", [0, 1, 2, 3, 5])
def test_matrix_skip_normalises_over_the_states_that_there_are(states, rng):
    (x, grad), history = rng.standard_normal((2, 2, 6, 4)), rng.standard_normal((states, 2, 6, 4))
    z, k = 3 * rng.standard_normal((4, 4, 3)), min(states, 3)
    options = {"constraint": "matrix", "iterations": 2, "temperature": 1.5}
    weights = np.exp(z[..., 3 - k :] / 1.5)
    for axes in [(1, 2), (0, 2)] * 2:
        weights /= weights.sum(axes, keepdims=True)
    want = x + np.einsum("oih,habi->abo", weights, history[states - k :])
    assert_close(mhc_np.history_skip(x, list(history), z, **options), want, 1e-14)

    got = mhc_np.history_skip_backward(grad, x, history, z, **options)
    assert_gradients(lambda *a: mhc_np.history_skip(*a, **options), (x, history, z), grad, got, rng)
    assert not got[2][..., : 3 - k].any()


def test_skip_refuses_logits_for_another_batch():
    with pytest.raises(ValueError, match=r"logits: .* \(..., H\) .* shape \(3, 5\), got \(2, 4\)"):
        mhc_np.history_skip(np.ones((3, 5)), [], np.ones((2, 4)))


def test_an_empty_history_gives_x(backend, rng):
    x, grad = rng.standard_normal((2, 3, 4))
    assert_same_bits(mhc_np.history_skip(x, [], [1, 2], backend=backend), x)
    grad_x, grad_history, grad_z = mhc_np.history_skip_backward(
        grad, x, [], [1, 2], backend=backend
    )
    assert_same_bits(grad_x, grad)
    assert (grad_history, grad_z.tolist()) == ([], [0, 0])


@pytest.mark.parametrize(("tokens", "width"), [(0, 4), (1, 4), (3, 9), (5, 9), (9, 9), (130, 140)])
def test_matrix_mix_is_indexed_by_output_input_and_age(tokens, width, backend, rng):
    history, weights = rng.standard_normal((3, 1, tokens, width)), rng.random((width, width, 3))
    grad = rng.standard_normal(history.shape[1:])
    got = mhc_np.mix_history_matrix(list(history), weights, backend=backend)
    assert_close(got, np.einsum("oih,habi->abo", weights, history), 1e-14)
    want = np.einsum("oih,abo->habi", weights, grad), np.einsum("abo,habi->oih", grad, history)
    got = mhc_np.mix_history_matrix_backward(grad, history, weights, backend=backend)
    assert_close(got, want, 1e-14)


@pytest.mark.parametrize("method", ["clamp", "euclidean", "softmax"])
def test_skip_passes_its_options_to_the_backward_pass(method, backend, rng):
    options = {"constraint": "identity", "epsilon": 0.6, "temperature": 2, "method": method}
    (x, grad), history = rng.standard_normal((2, 6)), rng.standard_normal((3, 6))
    args = x, history, np.array([0.3, 0.5, 0.7])  # under this floor, and over the default one
    got = mhc_np.history_skip_backward(grad, *args, backend=backend, **options)
    assert_gradients(lambda *a: mhc_np.history_skip(*a, **options), args, grad, got, rng)


def test_narrow_logits_cost_a_float64_skip_no_digits(backend, rng):
    x, history, z = rng.standard_normal(6), rng.standard_normal((3, 6)), rng.random(3, np.float32)
    weights = np.exp(z.astype(float))
    got = mhc_np.history_skip(x, history, z, method="softmax", backend=backend)
    assert_close(got, x + weights @ history / weights.sum(), 1e-14)


def test_a_weights_gradient_beyond_float32_is_infinite_without_a_warning(backend):
    state = np.full(2**15, 1e17, np.float32)  # no part of the sum overflows, but the whole does
    _, grad_weights = mhc_np.mix_history_backward(2 * state, [state], [1], backend=backend)
    assert grad_weights.tolist() == [np.inf]


def test_float16_states_are_not_read_as_bfloat16(backend):
    states = np.float16([[1, 2], [10, 20], [100, 200]])
    assert mhc_np.mix_history(states, [1, 2, 3], backend=backend).tolist() == [321, 642]
