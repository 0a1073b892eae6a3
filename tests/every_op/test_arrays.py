"""What every operation promises about types, layouts and isolation, on every backend."""

import inspect

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.arrays import widen
from support.compare import (
    as_float64,
    assert_close,
    assert_same_bits,
    leaves,
    map_tree,
    random_like,
)
from support.layouts import LAYOUTS
from support.table import OPS, Inputs

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
every_op_on_tokens = pytest.mark.parametrize(
    "op", [op for op in OPS if op.has_tokens], ids=lambda op: op.name
)
HALVES = [np.float16, ml_dtypes.bfloat16]


def prepare(op, inputs, backend):
    forward, backward = op.bind(backend=backend, convention="deepseek_v4")
    args = op.arguments(inputs)
    grad = random_like(forward(*args), inputs.rng)
    return lambda grad, args: (forward(*args), backward(grad, *args)), grad, args


def test_the_table_has_every_public_operation():
    functions = {
        name
        for module in (mhc_np, mhc_np.relatives)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    others = {
        "adapt_weight",
        "adapt_weight_backward",
        "init_params",
        "load_checkpoint",
        "get_backend",
        "set_backend",
        "get_num_threads",
        "set_num_threads",
    }
    operations = {
        name.removesuffix("_backward").removesuffix("_vjp") for name in functions - others
    }
    assert operations == {op.name.partition("-")[0] for op in OPS}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits_and_is_left_unchanged(op, layout, backend):
    run, grad, args = prepare(op, Inputs((2, 3), dtype=np.float32), backend)
    moved = map_tree(layout, (grad, args))
    before = map_tree(np.copy, moved)
    got = run(*moved)
    assert_same_bits(got, run(grad, args))
    assert_same_bits(moved, before)
    assert all(type(array) is np.ndarray and array.flags.writeable for array in leaves(got))


@every_op
def test_results_share_no_memory_with_the_inputs(op, backend):
    run, grad, args = prepare(op, Inputs(), backend)
    results = leaves(run(grad, args))
    assert not any(np.shares_memory(a, b) for a in results for b in leaves((grad, args)))


@every_op
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_first_array_sets_the_type(op, dtype, backend):
    run, grad, (first, *rest) = prepare(op, Inputs(), backend)
    other = np.float64 if dtype == np.float32 else np.float32
    grad, rest = map_tree(lambda array: array.astype(other), (grad, rest))
    results = run(grad, (map_tree(lambda array: array.astype(dtype), first), *rest))
    assert {array.dtype for array in leaves(results)} == {np.dtype(dtype)}


@pytest.mark.parametrize("op", [op for op in OPS if not op.layers], ids=lambda op: op.name)
@pytest.mark.parametrize(  # float16 would compile all the kernels once more
    "dtype", [ml_dtypes.bfloat16, pytest.param(np.float16, marks=pytest.mark.slow)]
)
def test_16_bit_streams_are_computed_in_float32_and_rounded_once(op, dtype, backend):
    inputs = Inputs((7,), width=70, dtype=dtype)
    run, grad, args = prepare(op, inputs, backend)
    wide = run(*map_tree(lambda array: array.astype(np.float32), (grad, args)))

    def rounded(array):
        is_stream = array.shape[-1] == inputs.width and inputs.leading[0] in array.shape
        return array.astype(dtype) if is_stream else array

    assert_same_bits(run(grad, args), map_tree(rounded, wide))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_float32_sublayer_output_is_not_rounded_on_the_way_in(dtype, backend):
    inputs = Inputs(dtype=dtype, width=200)
    x, rest = inputs.x(), (Inputs(width=200).y(), inputs.coefficients(4), inputs.coefficients(4, 4))
    want = mhc_np.layer_post(x.astype(np.float32), *rest, backend=backend).astype(dtype)
    assert_same_bits(mhc_np.layer_post(x, *rest, backend=backend), want)


def test_lists_and_integers_become_float64(backend):
    want = mhc_np.sinkhorn(np.array([[1.0, 2], [5, 3]]), backend=backend)
    for logits in ([[1, 2], [5, 3]], np.int8([[1, 2], [5, 3]]), [*np.float32([[1, 2], [5, 3]])]):
        assert_same_bits(mhc_np.sinkhorn(logits, backend=backend), want)


@every_op_on_tokens
@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_zero_tokens_give_empty_results_and_zero_parameter_gradients(op, leading, backend):
    forward, backward = op.bind(backend=backend)
    args = op.arguments(Inputs(leading))
    grad = map_tree(np.zeros_like, forward(*args))
    for gradient, array in zip(leaves(backward(grad, *args)), leaves(args), strict=True):
        assert gradient.shape == array.shape
        assert not gradient.any()


@every_op_on_tokens
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_token(op, value, backend):
    tokens, bad = 19, 17
    run, grad, args = prepare(op, Inputs((tokens,), dtype=np.float32), backend)
    clean = run(grad, args)
    leaves(args)[0][bad].flat[1] = value
    others = np.arange(tokens) != bad
    pairs = zip(leaves(run(grad, args)), leaves(clean), strict=True)
    per_token = [(got, want) for got, want in pairs if got.shape[:1] == (tokens,)]
    assert per_token
    for got, want in per_token:
        assert_same_bits(got[others], want[others])


@every_op
def test_float32_agrees_with_float64(op, backend):
    run, grad, args = prepare(op, Inputs((2, 5), width=33, dtype=np.float32), backend)
    reference, _, _ = prepare(op, Inputs(), "numpy")
    assert_close(run(grad, args), reference(*as_float64((grad, args))), 5e-6 * max(op.layers, 1))


def test_every_bfloat16_widens_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256).T
    np.testing.assert_array_equal(widen(values), values.astype(np.float32), strict=True)
