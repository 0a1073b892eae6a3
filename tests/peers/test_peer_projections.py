"""Peers are imported inside the tests: without them this group fails, and does not skip."""

import numpy as np
import pytest

import mhc_np
from support.compare import assert_close

pytestmark = pytest.mark.peers


def assert_matches(theirs, name, logits, rng, **options):
    import torch

    tensor, grad = torch.tensor(logits, requires_grad=True), rng.standard_normal(logits.shape)
    out = theirs(tensor)
    out.backward(torch.tensor(grad))
    assert_close(getattr(mhc_np, name)(tensor, **options), out.detach().numpy(), 1e-12)
    got = getattr(mhc_np, f"{name}_backward")(grad, logits, **options)
    assert_close(got, tensor.grad.numpy(), 1e-12, floor=1)


@pytest.mark.parametrize("size", [1, 2, 16, 64])
def test_entmax(size, rng):
    from entmax import sparsemax

    logits = rng.standard_normal((200, size)) * rng.uniform(0, 3, (200, 1))
    assert_matches(lambda z: sparsemax(z / 2), "project_simplex", logits, rng, temperature=2)


def test_the_mhc_package(rng):
    from mhc import constraints as theirs

    z, softmax = 4 * rng.standard_normal((50, 6, 6)), {"temperature": 2, "method": "softmax"}
    assert_matches(lambda t: theirs.project_simplex(t, 2), "project_simplex", z, rng, **softmax)
    assert_matches(
        lambda t: theirs.project_identity_preserving(t, 0.3, 2),
        "project_identity_preserving",
        z,
        rng,
        epsilon=0.3,
        **softmax,
    )
    rules = mhc_np.Convention(guard="add", eps=1e-9, iterations=10)
    assert_matches(theirs.project_doubly_stochastic, "sinkhorn", z, rng, convention=rules)


def test_tensors_of_other_frameworks_are_taken(backend, rng):
    import jax.numpy as jnp
    import ml_dtypes
    import torch

    x = rng.standard_normal((3, 4, 8)).astype(ml_dtypes.bfloat16)
    want = mhc_np.aggregate(x, [1, 2, 3, 4], backend=backend)
    for tensor in (jnp.asarray(x), torch.tensor(x.astype("f4"), requires_grad=True).bfloat16()):
        got = mhc_np.aggregate(tensor, torch.arange(1, 5), backend=backend)
        assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())


def test_torchs_thread_count_is_left_alone(restore_threads):
    import torch

    torch.set_num_threads(1)
    mhc_np.set_num_threads(3)
    mhc_np.sinkhorn(np.zeros((50000, 4, 4)), backend="numba")
    assert torch.get_num_threads() == 1
