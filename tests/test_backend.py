"""Each step is what its declaration says, and the backends keep to the steps."""

import numpy as np
import pytest

import mhc_np
from mhc_np.conventions import RESIDUALS
from mhc_np.reference.gates import POST_GATE, PRE_GATE
from mhc_np.reference.logits import LOGITS
from mhc_np.reference.mixing import AGGREGATE, LAYER_POST
from mhc_np.reference.residuals import RESIDUAL, layout_of
from mhc_np.tensors import TENSORS, Kind
from support.compare import assert_gradients, assert_same_bits
from support.table import Inputs


@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize(
    "step", [LOGITS, PRE_GATE, POST_GATE, RESIDUAL, AGGREGATE, LAYER_POST], ids=lambda s: s.output
)
def test_a_step_has_its_declared_shapes_and_the_right_gradients(step, residual, rng):
    """A new residual constraint is tested here with no more work."""
    rules = mhc_np.Convention(residual=residual)
    options = {AGGREGATE: (), RESIDUAL: (3, rules)}.get(step, (rules,))

    def draw(name):
        tokens = () if TENSORS[name].kind is Kind.PARAMETER else (2,)
        return rng.standard_normal(tokens + TENSORS[name].shape(layout_of(3, rules), 5))

    args, grad = [draw(name) for name in step.inputs], draw(step.output)
    assert step.run(*args, *options).shape == grad.shape
    claimed = step.run_backward(grad, *args, *options)
    assert_gradients(lambda *args: step.run(*args, *options), args, grad, claimed, rng)


@pytest.mark.parametrize("tokens", [2, 9])
def test_one_tiny_token_does_not_change_the_others_in_the_reference(tokens):
    inputs = Inputs((tokens,), 4, 64, np.float32)
    x, params, grad = inputs.x(), inputs.params(), inputs.coefficients(24)

    def others():
        z = mhc_np.compute_logits(x, params, backend="numpy")
        grad_x, _ = mhc_np.compute_logits_backward(grad, x, params, backend="numpy")
        return z[1:], grad_x[1:]

    before = others()
    x[0] *= 1e-20
    assert_same_bits(others(), before)
