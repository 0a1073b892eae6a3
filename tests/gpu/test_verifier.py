"""The verifier on every operation that has GPU kernels."""

from dataclasses import replace

import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.conventions import has_clamps
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.inputs import make_inputs
from mhc_np.verify.spec.operations import OPERATIONS
from mhc_np.verify.spec.variant import intended
from support.gpu_ops import every_dtype
from support.own_port import WITHOUT_OWN_PORT, own_port

pytestmark = pytest.mark.gpu

WITHOUT_KERNELS = (
    "project_simplex",
    "project_identity_preserving",
    "project_birkhoff",
    *WITHOUT_OWN_PORT,
)
every_op = pytest.mark.parametrize(
    "op", [op for op in OPERATIONS if not op.startswith(WITHOUT_KERNELS)]
)

TOKENS, WIDTH = 2051, 4096


def convention_for(op):
    return None if op.startswith("project_") else "deepseek_v4"


def check(op, convention, **options):
    fn = own_port(op, convention, "cuda")
    verify.check(op, fn, convention=convention, strict=True, **options).raise_if_failed()


@every_op
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_every_case(op, dtype):
    check(op, convention_for(op), dtype=dtype)


@pytest.mark.parametrize("op", ["sinkhorn", "layer_pre", "layer"])
@pytest.mark.parametrize("backward", ["", "_backward"])
@pytest.mark.parametrize("convention", [k for k, c in CONVENTIONS.items() if not has_clamps(c)])
def test_every_convention(op, backward, convention):
    rules = CONVENTIONS[convention]
    check(op + backward, replace(rules, pre_lag=False) if op == "layer" else rules)


@pytest.mark.parametrize("op", ["layer", "layer_backward"])
@every_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_other_numbers_of_streams(op, dtype, n):
    check(op, "deepseek_v4", dtype=dtype, streams=[n])


@every_op
@every_dtype
def test_thousands_of_tokens_at_a_real_width(op, dtype):
    convention = convention_for(op)
    variant = intended(op, convention, dtype.__name__, None, ())
    drawn = make_inputs(Case("real_size", tokens=TOKENS, width=WIDTH), variant)
    inputs = {name: drawn.pop(name).astype(variant.type_of(name)) for name in variant.op.inputs}
    outputs = own_port(op, convention, "cuda")(*inputs.values())
    if not isinstance(outputs, dict):
        arrays = [outputs] if isinstance(outputs, np.ndarray) else outputs
        outputs = dict(zip(variant.op.all_outputs, arrays, strict=False))
    report = verify.compare(op, inputs, outputs, convention=convention)
    report.raise_if_failed()
    assert not report.not_checked
