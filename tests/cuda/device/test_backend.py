"""Every operation on a GPU against the NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import as_float64, assert_close, assert_same_bits, leaves, map_tree
from support.gpu_ops import GPU_OPS, draw, every_op, run, with_heavy
from support.table import CONVENTIONS, LAYER_OPS, Inputs

pytestmark = pytest.mark.gpu

# Around the edges of a tile (4 tokens), a warp, a block and a chunk (128); and for the widths, of a
# 128-bit access, a panel (128), a block's sweep (512, 1024) and a slice or piece (2048, 4096).
TOKENS = [0, 1, 2, 3, 5, 31, 32, 33, 127, 129, 261]
WIDTHS = [1, 3, 4, 7, 8, 12, 63, 64, 65, 129, 513, 1032, 2049, 4097]
SIZES = [(tokens, 19) for tokens in TOKENS] + [(7, width) for width in WIDTHS]

full_precision = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)], ids=["float32", "float64"]
)
every_n = pytest.mark.parametrize("n", with_heavy([4, 1, 2, 3, 8], heavy=[1, 2, 3, 8]))


def assert_matches(op, inputs, tolerance, convention="deepseek_v4"):
    grad, args = draw(op, inputs)
    want = run(op, *as_float64((grad, args)), "numpy", convention)
    got = run(op, grad, args, "cuda", convention)
    assert all(type(array) is np.ndarray for array in leaves(got))
    assert_close(got, want, tolerance * max(op.layers, 1), floor=1)


@pytest.mark.parametrize("name", with_heavy(GPU_OPS, heavy=["stack-plain", "stack_streams"]))
@full_precision
@every_n
def test_awkward_sizes(name, n, dtype, tolerance):
    for tokens, width in SIZES:
        assert_matches(GPU_OPS[name], Inputs((tokens,), n, width, dtype, deviation=2), tolerance)


@pytest.mark.parametrize("op", LAYER_OPS, ids=lambda op: op.name)
@full_precision
@every_n
def test_every_convention(op, n, dtype, tolerance):
    for convention in CONVENTIONS.values():
        assert_matches(op, Inputs((3, 11), n, 21, dtype, deviation=2), tolerance, convention)


@pytest.mark.parametrize("name", [name for name, op in GPU_OPS.items() if not op.layers])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("n", "width"), [(4, 70), (4, 1032), (3, 37), pytest.param(8, 36, marks=pytest.mark.heavy)]
)
def test_16_bit_streams_are_rounded_once(name, dtype, n, width):
    op = GPU_OPS[name]
    grad, args = draw(op, Inputs((7,), n, width, dtype, deviation=2))
    want = leaves(run(op, *as_float64((grad, args)), "numpy"))
    types = [array.dtype for array in leaves(run(op, grad, args, "numpy"))]
    got = leaves(run(op, grad, args))
    assert [array.dtype for array in got] == types
    for array, exact in zip(got, want, strict=True):
        rounding = float(ml_dtypes.finfo(dtype).eps) / 2 if array.dtype == dtype else 0
        in_float32 = 2e-5 * np.abs(exact).max(initial=1)
        assert (np.abs(as_float64(array) - exact) <= rounding * np.abs(exact) + in_float32).all()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16], ids=["bfloat16", "float16"])
def test_16_bit_conversions_are_numpys_for_every_value(dtype):
    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        exact, ones = values.astype(np.float32), np.ones((len(values), 1), dtype)
        _, widened = mhc_np.aggregate_backward(ones, values[:, None, None], ones, backend="cuda")
        np.testing.assert_array_equal(widened[:, 0], exact)

        ties = exact[:-1] / 2 + exact[1:] / 2
        near_ties = [np.nextafter(ties, np.float32(limit)) for limit in (np.inf, -np.inf)]
        wide = np.concatenate([exact, ties, *near_ties])
        x = np.zeros((1, len(wide)), dtype)
        (rounded,) = mhc_np.layer_post(x, wide, [1], [[0]], backend="cuda")
        np.testing.assert_array_equal(*as_float64((rounded, wide.astype(dtype))))


@full_precision
@pytest.mark.parametrize("n", [4, 8])
def test_more_iterations_than_shared_memory_holds(n, dtype, tolerance):
    rules = mhc_np.Convention(iterations=53)
    assert_matches(GPU_OPS["sinkhorn"], Inputs((70,), n, dtype=dtype), tolerance, rules)


@pytest.mark.parametrize("magnitude", [1e-30, 1e-20, 1e20, 1e30])
def test_logits_are_right_where_the_squares_leave_float32(magnitude):
    op, rules = GPU_OPS["compute_logits"], mhc_np.Convention(norm_eps=0)
    grad, (x, params) = draw(op, Inputs((5,), width=37, dtype=np.float32))
    args = x * np.float32(magnitude), params
    want = run(op, *as_float64((grad, args)), "numpy", rules)
    assert_close(run(op, grad, args, "cuda", rules), want, 2e-5)


@every_op
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_token(op, value):
    tokens, bad = 19, 17
    grad, args = draw(op, Inputs((tokens,), dtype=np.float32))
    spoiled = map_tree(np.copy, args)
    leaves(spoiled)[0][bad].flat[1] = value
    with np.errstate(all="ignore"):
        pairs = zip(leaves(run(op, grad, spoiled)), leaves(run(op, grad, args)), strict=True)
    per_token = [pair for pair in pairs if pair[0].shape[:1] == (tokens,)]
    assert per_token
    for got, clean in per_token:
        assert_same_bits(np.delete(got, bad, 0), np.delete(clean, bad, 0))
