"""Every backward pass against numerical derivatives, with random upstream gradients."""

import pytest

from support.compare import assert_gradients, random_like
from support.table import CONVENTIONS, LAYER_OPS, OPS, Inputs


def check(op, inputs, **options):
    forward, backward = op.bind(**options)
    args = op.arguments(inputs)
    grad = random_like(forward(*args), inputs.rng)
    assert_gradients(forward, args, grad, backward(grad, *args), inputs.rng)


@pytest.mark.parametrize("name", CONVENTIONS)
@pytest.mark.parametrize(
    "op", [op for op in LAYER_OPS if "convention" in op.options], ids=lambda op: op.name
)
def test_in_every_convention(op, name, backend):
    check(op, Inputs(), convention=CONVENTIONS[name], backend=backend)


@pytest.mark.parametrize(
    ("leading", "n", "width", "deviation"),
    [((), 1, 3, 1), ((2, 2), 3, 1, 1), ((5,), 4, 7, 15), ((2,), 9, 2, 4)],
)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_at_other_sizes_and_deviations(op, leading, n, width, deviation, backend):
    check(op, Inputs(leading, n, width, deviation=deviation), backend=backend)


def test_the_check_notices_an_error_of_one_part_in_a_million():
    inputs, op = Inputs(), LAYER_OPS[0]
    args = op.arguments(inputs)
    grad = random_like(op.forward(*args), inputs.rng)
    with pytest.raises(AssertionError):
        assert_gradients(op.forward, args, grad, op.backward(grad, *args) * (1 + 1e-6), inputs.rng)
