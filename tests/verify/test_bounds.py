"""No false alarms."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.verify.spec.operations import OPERATIONS
from support.own_port import WITHOUT_OWN_PORT, own_port
from support.ports import FEW_SIZES, ONE_SIZE, NumpyPort
from support.table import VARIANTS, Inputs

OWN_OPS = [op for op in OPERATIONS if not op.startswith(WITHOUT_OWN_PORT)]


def slow(*values):
    return [pytest.param(*value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    ("dtype", "level"),
    [("bfloat16", "quick"), *slow(("float32", "standard"), ("bfloat16", "standard"))],
)
@pytest.mark.parametrize("op", OWN_OPS)
def test_our_kernels_pass_even_the_stress_cases(op, dtype, level):
    rules = "deepseek_v4" if OPERATIONS[op].needs_convention else None
    fn = own_port(op, rules, "numba")
    verify.check(op, fn, convention=rules, dtype=dtype, strict=True, level=level).raise_if_failed()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float16", "float32"])
@pytest.mark.parametrize(  # each row meets all the sizes in one type, and so does each type
    ("op", "convention", "streams", "type_for_all_sizes"),
    [
        ("layer_pre_backward", "deepseek_v41", 4, "float16"),
        ("layer_backward", "megatron", 3, "float64"),
        ("layer_backward", "paper", 1, "float32"),
        ("layer", "plain", 8, "float32"),
        ("head_backward", "megatron_dev", 2, "float16"),
    ],
)
def test_our_backends_pass_in_other_conventions_types_and_sizes(
    op, convention, streams, type_for_all_sizes, dtype, backend
):
    fn = own_port(op, convention, backend)
    how = {"convention": convention, "dtype": dtype, "streams": [streams], "strict": True}
    how["require"] = "all"  # which lets a lagged backward pass do without a gradient for h_pre
    sizes = {} if (backend, dtype) == ("numba", type_for_all_sizes) else FEW_SIZES
    verify.check(op, fn, **how, **sizes).raise_if_failed()


@pytest.mark.parametrize("backward", ["", "_backward"])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("project_simplex", {"temperature": 0.3, "method": "softmax"}),
        ("project_identity_preserving", {"epsilon": 0.4, "temperature": 7, "method": "euclidean"}),
        ("project_doubly_stochastic", {"iterations": 3, "temperature": 0.3}),
    ],
)
@pytest.mark.slow
def test_options_reach_the_reference(op, options, backward):
    fn = own_port(op + backward, None, "numpy", **options)
    verify.check(op + backward, fn, options=options, strict=True).raise_if_failed()
    assert not verify.check(op + backward, fn, cases=["mild"]).passed


@pytest.mark.parametrize("level", ["quick", *slow(["standard"])])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("op", ["layer", *slow(["layer_pre"])])
def test_a_plain_port_passes_with_its_sums_in_sequence(op, convention, dtype, level):
    fn = getattr(NumpyPort(CONVENTIONS[convention], sequential=True), op)
    sizes = {} if level == "quick" or (op, convention) == ("layer_pre", "deepseek_v4") else ONE_SIZE
    verify.check(op, fn, convention=convention, dtype=dtype, level=level, **sizes).raise_if_failed()


def head_backward_in_sequence(lost_token=None):
    """Adds one token's gradients after another in float32, as atomics or a small BLAS kernel do."""
    own = own_port("head_backward", "deepseek_v4", "numpy")

    def fn(grad, x, *head):
        identity = x[:, 0, 0] + 1j * grad[:, 0]
        _, firsts, order = np.unique(identity, return_index=True, return_inverse=True)
        each = zip(*(own(grad[t : t + 1], x[t : t + 1], *head) for t in firsts), strict=True)
        grad_x, *grads = (np.array(terms)[order] for terms in each)
        if lost_token is not None:
            grads[0][lost_token] = 0
        return grad_x[:, 0], *(terms.cumsum(0)[-1] for terms in grads)

    return fn


@pytest.mark.parametrize(("tokens", "n"), [(4608, 4), *slow((259, 4), (4096, 2), (16385, 4))])
def test_repeated_tokens_may_be_added_in_sequence_but_none_may_be_lost(tokens, n):
    sizes = {"tokens": [tokens], "streams": [n], "cases": [f"tokens_{tokens}"]}
    honest = verify.check(
        "head_backward", head_backward_in_sequence(), convention="deepseek_v4", **sizes
    )
    honest.raise_if_failed()
    lossy = verify.check(
        "head_backward", head_backward_in_sequence(-1), convention="deepseek_v4", **sizes
    )
    assert not lossy.passed


@pytest.mark.slow
def test_an_error_of_1e_4_in_a_sum_over_16385_tokens_is_caught():
    honest = head_backward_in_sequence()

    def slightly_large(*inputs):
        grad_x, *sums = honest(*inputs)
        return grad_x, *(total * np.float32(1.0001) for total in sums)

    sizes = {"tokens": [16385], "cases": ["tokens_16385"]}
    report = verify.check("head_backward", slightly_large, convention="deepseek_v4", **sizes)
    assert not report.passed


@pytest.mark.parametrize("op", ["layer_pre", "layer_backward"])
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_every_variant_can_be_verified(name, op):
    rules = VARIANTS[name]
    report = verify.check(op, own_port(op, rules, "numba"), convention=rules, **FEW_SIZES)
    report.raise_if_failed()
    assert report.to_dict()["convention"]["residual"] in ("Blend", rules.residual)
    other = replace(rules, post_scale=2.01)
    report = verify.check(op, own_port(op, other, "numba"), convention=rules, cases=["tokens_3"])
    assert [fault.name for fault in report.faults] == ["post_scale"]


@pytest.mark.parametrize(
    ("bug", "rounding"),
    [
        ("tf32", "tf32"),
        ("coefficients16", "coefficients"),
        ("mixes_in_16", "coefficients"),
        ("truncates", "truncate"),
    ],
)
@pytest.mark.slow
def test_declared_rounding_is_allowed_and_hides_no_fault(bug, rounding):
    def check(declared, sizes=FEW_SIZES, **changes):
        fn = NumpyPort(CONVENTIONS["deepseek_v4"], bug, **changes).layer
        return verify.check(
            "layer", fn, convention="deepseek_v4", dtype="bfloat16", rounding=declared, **sizes
        )

    check([rounding], {}).raise_if_failed()
    (fault,) = check([]).faults
    assert fault.name == "low_precision"
    assert f'"{rounding}"' in fault.message
    assert [fault.name for fault in check([rounding], pre_eps=0).faults] == ["pre_eps"]


@pytest.mark.parametrize("convention", ["plain", "deepseek_v4", "megatron"])
@pytest.mark.parametrize(("n", "iterations"), [(4, 20), (4, 100), *slow((2, 20), (8, 5))])
def test_many_matrices_at_trained_deviations_pass(convention, n, iterations, rng):
    z, grad = rng.standard_normal((2, 3200 // n**2, n, n), np.float32)
    z *= rng.uniform(1, 12, (len(z), 1, 1)).astype(np.float32)
    rules = replace(CONVENTIONS[convention], iterations=iterations)
    for fn in (NumpyPort(rules).sinkhorn, own_port("sinkhorn", rules, "numba")):
        verify.compare("sinkhorn", {"z": z}, {"h_res": fn(z)}, convention=rules).raise_if_failed()
    outputs = {"grad_logits": own_port("sinkhorn_backward", rules, "numba")(grad, z)}
    inputs = {"grad_h_res": grad, "logits": z}
    verify.compare("sinkhorn_backward", inputs, outputs, convention=rules).raise_if_failed()


@pytest.mark.parametrize("outlier", [300, 2000, 5000, 7e4])
def test_sequential_sums_pass_with_one_huge_channel(outlier):
    inputs = Inputs((8,), width=4096, dtype=np.float32)
    x, params = inputs.x(), inputs.params()._replace(weight=0.04 * inputs.shared(24, 16384))
    x[:, :, 17] = outlier
    results = NumpyPort(CONVENTIONS["deepseek_v4"], sequential=True).layer_pre(x, *params)
    outputs = dict(zip(("u", "h_post", "h_res"), results, strict=True))
    report = verify.compare(
        "layer_pre", {"x": x, **params._asdict()}, outputs, convention="deepseek_v4"
    )
    report.raise_if_failed()
