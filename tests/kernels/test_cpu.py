"""The CPU kernels against the float64 reference, and their promise of the same bits."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu import logits_backward
from support.compare import (
    as_float64,
    assert_close,
    assert_same_bits,
    leaves,
    map_tree,
    random_like,
)
from support.table import OPS, Inputs

KERNEL_OPS = [op for op in OPS if "backend" in op.options]
every_op = pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)

# Around the edges of a tile (4 or 6 tokens), a block (12, 64), a reordered weight (48) and the
# lanes (4 to 16); and for the widths, of a vector, a step of 3 or 4 vectors, a panel (96 to 256)
# and a piece of a sum (512 to 4096).
TOKENS = [0, 1, 2, 3, 5, 6, 7, 11, 12, 13, 15, 16, 17, 48, 63, 64, 65, 129]
WIDTHS = [1, 3, 15, 16, 17, 47, 49, 63, 65, 127, 129, 257, 513, 4097]


@pytest.fixture
def small_blocks(monkeypatch):
    """The backward pass then has blocks of 64 tokens, and chunks of 128."""
    monkeypatch.setattr(logits_backward, "BLOCK_VALUES", 1)


def run(op, grad, args, backend="numba"):
    forward, backward = op.bind(backend=backend, convention="deepseek_v4")
    return forward(*args), backward(grad, *args)


def draw(op, inputs):
    args = op.arguments(inputs)
    return random_like(op.bind(backend="numpy")[0](*args), inputs.rng), args


@every_op
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-5)])
@pytest.mark.parametrize(  # each n up to 9 is compiled anew
    "n", [3, 4, 9, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 8))]
)
def test_matches_the_reference_at_awkward_sizes(
    op, n, dtype, tolerance, small_chunks, small_blocks
):
    sizes = [(tokens, 19) for tokens in TOKENS] + [(7, width) for width in WIDTHS]
    for tokens, width in sizes:
        grad, args = draw(op, Inputs((tokens,), n, width, dtype, deviation=2))
        want = run(op, *as_float64((grad, args)), "numpy")
        assert_close(run(op, grad, args), want, tolerance * max(op.layers, 1), floor=1)


def test_matches_the_reference_at_a_real_width():
    op = next(op for op in OPS if op.name == "layer")
    grad, args = draw(op, Inputs((150,), 4, 4096, np.float32))
    assert_close(run(op, grad, args), run(op, *as_float64((grad, args)), "numpy"), 2e-6)


@every_op
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_token_has_the_same_bits_alone_as_in_a_batch(op, dtype):
    tokens = 53
    grad, args = draw(op, Inputs((tokens,), 4, 549, dtype, deviation=30))
    batch = leaves(run(op, grad, args))
    for part in (slice(0, 1), slice(20, 22), slice(29, 37)):
        cut = map_tree(lambda a, part=part: a[part] if a.shape[0] == tokens else a, (grad, args))
        for got, want in zip(leaves(run(op, *cut)), batch, strict=True):
            if want.shape[0] == tokens:
                assert_same_bits(got, want[part])


@every_op
def test_all_results_have_the_same_bits_at_every_thread_count(op, request, small_blocks):
    grad, args = draw(op, Inputs((400,), 4, 110, np.float32, deviation=30))
    in_one_chunk = run(op, grad, args)
    request.getfixturevalue("small_chunks")
    for threads in (1, 2, 5):
        mhc_np.set_num_threads(threads)
        assert_same_bits(run(op, grad, args), in_one_chunk)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_conversions_are_numpys_for_every_value(dtype, rng):
    def assert_equal(got, want):
        np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))

    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        ones = np.ones((len(values), 1), dtype)
        _, widened = mhc_np.aggregate_backward(ones, values[:, None, None], ones, backend="numba")
        assert_equal(widened[:, 0], values)

        exact = values.astype(np.float32)
        ties = exact[:-1] / 2 + exact[1:] / 2
        anything = rng.integers(0, 2**32, 2**16, np.uint32).view(np.float32)
        near_ties = [np.nextafter(ties, np.float32(limit)) for limit in (0, np.inf, -np.inf)]
        wide = np.concatenate([exact, ties, *near_ties, anything, np.float32([65519.99, 65520])])
        x = np.zeros((1, len(wide)), dtype)
        assert_equal(mhc_np.layer_post(x, wide, [1], [[0]], backend="numba")[0], wide.astype(dtype))
