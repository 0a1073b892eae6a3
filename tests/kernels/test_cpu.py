"""The CPU kernels against the float64 reference, and their promise of the same bits."""

from collections import defaultdict
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.kernels.cpu import logits_backward
from mhc_np.kernels.cpu.runtime import compiler
from mhc_np.kernels.cpu.tokens import chunk_of
from support.compare import (
    as_float64,
    as_type,
    assert_close,
    assert_same_bits,
    leaves,
    map_tree,
    random_like,
)
from support.table import OPS, Inputs

KERNEL_OPS = [op for op in OPS if "backend" in op.options]
every_op = pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)

# Around the edges of a tile (3 to 8 tokens), a block (16, 48), a packed weight (64) and the lanes
# (4 to 16); and for the widths, of a vector, a span of 2 or 4 vectors, a panel (128 to 1024)
# and a summation block (256 to 4096).
TOKENS = [0, 1, 2, 3, 5, 6, 7, 9, 11, 12, 13, 15, 16, 17, 48, 49, 63, 64, 65, 129]
WIDTHS = [1, 3, 15, 16, 17, 47, 49, 63, 65, 127, 129, 257, 513, 1025, 4097]


@pytest.fixture
def small_tasks(monkeypatch):
    """Even a small backward pass is cut into parts and slices."""
    monkeypatch.setattr(logits_backward, "LEAST_TASK", 2**12)


def run(op, grad, args, backend="numba"):
    forward, backward = op.bind(backend=backend, convention="deepseek_v4")
    return forward(*args), backward(grad, *args)


def draw(op, inputs):
    args = op.arguments(inputs)
    return random_like(op.bind(backend="numba")[0](*args), inputs.rng), args


def ops_and_stream_counts():
    """Each n up to 9 is compiled anew, and the reference takes long for a stack of 9 streams."""
    for n, op in product([3, 4, 9, 1, 2, 8], KERNEL_OPS):
        is_quick = n in (3, 4) or (n == 9 and op.layers < 2)
        yield pytest.param(op, n, id=f"{n}-{op.name}", marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("op", "n"), list(ops_and_stream_counts()))
def test_matches_the_reference_at_awkward_sizes(op, n, small_chunks, small_tasks):
    sizes = [(tokens, 19) for tokens in TOKENS] + [(7, width) for width in WIDTHS]
    for tokens, width in sizes:
        grad, args = draw(op, Inputs((tokens,), n, width, np.float64, deviation=2))
        want = run(op, grad, args, "numpy")
        for dtype, tolerance in ((np.float64, 1e-13), (np.float32, 2e-5)):
            got = run(op, *as_type((grad, args), dtype))
            assert_close(got, want, tolerance * max(op.layers, 1), floor=1)


def test_matches_the_reference_at_a_real_width():
    op = next(op for op in OPS if op.name == "layer")
    grad, args = draw(op, Inputs((150,), 4, 4096, np.float32))
    assert_close(run(op, grad, args), run(op, *as_float64((grad, args)), "numpy"), 2e-6)


@pytest.mark.parametrize(("n", "width"), [(9, 1030), (16, 200)])
def test_a_weight_too_large_for_the_cache_gives_the_same_bits_in_any_batch(n, width):
    op = next(op for op in OPS if op.name == "layer")
    grad, (x, params) = draw(op, Inputs((137,), n, width, np.float64, deviation=2))
    out, (grad_x, _) = batch = run(op, grad, (x, params))
    assert_close(batch, run(op, grad, (x, params), "numpy"), 1e-13, floor=1)
    for part in (slice(136, 137), slice(3, 5), slice(20, 83)):
        few_out, (few_grad_x, _) = run(op, grad[part], (x[part], params))
        assert_same_bits((few_out, few_grad_x), (out[part], grad_x[part]))


@pytest.mark.parametrize("n", [2, 3, 4, 6, 9])  # their logits end in every kind of strip
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_the_three_projections_are_right_and_agree_bit_for_bit(n, dtype):
    for width in WIDTHS[:-1]:
        inputs = Inputs((70,), n, width, dtype)
        x, params = inputs.x(), inputs.params()
        many = mhc_np.compute_logits(x, params, backend="numba")
        want = mhc_np.compute_logits(*as_float64((x, params)), backend="numpy")
        assert_close(many, want, 1e-13 if dtype is np.float64 else 2e-6)
        for part in (slice(69, 70), slice(3, 6), slice(20, 33), slice(30, 63)):
            assert_same_bits(mhc_np.compute_logits(x[part], params, backend="numba"), many[part])


@pytest.mark.parametrize(
    "op", [op for op in KERNEL_OPS if not op.uses_blas], ids=lambda op: op.name
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_token_has_the_same_bits_alone_as_in_a_batch(op, dtype, restore_threads):
    mhc_np.set_num_threads(1)  # whose turn has enough tokens to pack the weight for
    tokens = 69
    grad, args = draw(op, Inputs((tokens,), 4, 1061, dtype, deviation=30))
    batch = leaves(run(op, grad, args))
    for part in (slice(0, 1), slice(20, 22), slice(29, 40)):
        cut = map_tree(lambda a, part=part: a[part] if a.shape[0] == tokens else a, (grad, args))
        for got, want in zip(leaves(run(op, *cut)), batch, strict=True):
            if want.shape[0] == tokens:
                assert_same_bits(got, want[part])


@every_op
def test_all_results_have_the_same_bits_at_every_thread_count(op, request, monkeypatch):
    monkeypatch.setattr(logits_backward, "LEAST_TASK", 2**16)  # three sections, in up to 3 slices
    grad, args = draw(op, Inputs((150,), 4, 530, np.float32, deviation=30))
    in_few_chunks = run(op, grad, args)
    request.getfixturevalue("small_chunks")
    for threads in (1, 2, 5):
        mhc_np.set_num_threads(threads)
        assert_same_bits(run(op, grad, args), in_few_chunks)


def test_which_call_comes_first_does_not_change_what_is_compiled(monkeypatch):
    """If it did, a kernel that is in the cache would be compiled again for the next program."""
    signatures, call = defaultdict(set), compiler.Kernel.__call__

    def recording(kernel, *args):
        form = compiler._form_reader(args)(args)
        signatures[kernel._function, form].add(tuple(map(compiler._type_of, args)))
        return call(kernel, *args)

    monkeypatch.setattr(compiler.Kernel, "__call__", recording)
    for op in KERNEL_OPS:
        run(op, *draw(op, Inputs((70,), dtype=np.float32)))
    assert len(signatures) > 10
    assert [function for (function, _), seen in signatures.items() if len(seen) > 1] == []


def test_2048_tokens_make_work_for_64_threads(restore_threads):
    mhc_np.set_num_threads(64)
    x = np.broadcast_to(np.float32(0), (2048, 4, 4096))
    part, channels = logits_backward.task_shape(*x.shape)
    assert 2048 // chunk_of(x, 16) >= 64
    assert (2048 // part) * (4096 // channels) >= 64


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
