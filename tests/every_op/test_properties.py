"""Every operation on seeded random shapes, types, layouts and conventions, all at once."""

import zlib

import ml_dtypes
import numpy as np
import pytest

from support.compare import as_float64, assert_close, assert_same_bits, map_tree, random_like
from support.layouts import LAYOUTS
from support.table import CONVENTIONS, OPS, Inputs

# For the 16-bit types, half a unit in the last place is added to float32's.
TOLERANCES = {
    np.float64: 1e-13,
    np.float32: 2e-5,
    np.float16: 2e-5 + 2**-11,
    ml_dtypes.bfloat16: 2e-5 + 2**-8,
}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def in_any_layout(array, rng):
    for _ in range(rng.integers(3)):
        array = pick(rng, LAYOUTS)(array)
    return array


def check_one_draw(op, backend, rng, dtypes, counts):
    leading = tuple(
        int(size) for size in rng.integers(1, 6, rng.integers(op.name.endswith("sample"), 4))
    )
    n, width, dtype = pick(rng, counts), int(2 ** rng.uniform(1, 8)), pick(rng, dtypes)
    convention = pick(rng, [*CONVENTIONS.values()])
    print(leading, n, width, dtype, convention)  # pytest shows it on failure

    def run(backend, grad, args):
        forward, backward = op.bind(backend=backend, convention=convention)
        return forward(*args), backward(grad, *args)

    args = op.arguments(Inputs(leading, n, width, dtype, deviation=2, rng=rng))
    grad = random_like(op.bind(backend="numpy")[0](*args), rng)
    moved = map_tree(lambda array: in_any_layout(array, rng), (grad, args))
    before = map_tree(np.copy, moved)
    got = run(backend, *moved)
    assert_same_bits(moved, before)
    assert_same_bits(got, run(backend, grad, args))
    want = run("numpy", *as_float64((grad, args)))
    assert_close(got, want, TOLERANCES[dtype] * max(op.layers, 1), floor=1)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("draws", "dtypes", "counts"),
    [
        pytest.param(5, [np.float64, np.float32], [1, 3, 4, 9], id="few"),
        pytest.param(50, [*TOLERANCES], [1, 2, 3, 4, 5, 7, 9], id="many", marks=pytest.mark.slow),
    ],
)
def test_any_call_agrees_with_float64_whatever_its_layout(op, draws, dtypes, counts, backend):
    rng = np.random.default_rng([zlib.crc32(op.name.encode()), draws])
    for _ in range(draws):
        # Whole layers round 16-bit streams between their steps, which float64 does not.
        check_one_draw(op, backend, rng, dtypes[:2] if op.layers else dtypes, counts)
