"""The verifier on every operation that has GPU kernels. `check-gpu` runs one large case of each."""

from dataclasses import replace

import pytest

import mhc_np
from mhc_np import CONVENTIONS, verify
from mhc_np.cli.gpu_cases import OPS, Ports
from mhc_np.conventions import has_clamps
from support.gpu_ops import every_dtype

pytestmark = pytest.mark.gpu

every_op = pytest.mark.parametrize("op", OPS)
# Unless it is told the sizes, the verifier goes on to real ones.
SMALL = {"tokens": [33], "widths": [24], "level": "quick"}
every_size = pytest.mark.parametrize(
    "sizes", [pytest.param(SMALL, id="small"), pytest.param({}, marks=pytest.mark.heavy, id="all")]
)


def check(op, convention, **options):
    port = getattr(Ports(convention), op)
    verify.check(op, port, convention=convention, strict=True, **options).raise_if_failed()


@every_op
@every_size
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_every_op(op, dtype, sizes):
    check(op, "deepseek_v4", dtype=dtype, **sizes)


@pytest.mark.parametrize(
    "name", ["project_doubly_stochastic", "project_doubly_stochastic_backward"]
)
@every_size
def test_the_doubly_stochastic_projection(name, sizes):
    def port(*args):
        return getattr(mhc_np, name)(*args, backend="cuda")

    verify.check(name, port, strict=True, **sizes).raise_if_failed()


@pytest.mark.parametrize("op", ["sinkhorn", "sinkhorn_backward", "layer_pre", "layer_backward"])
@pytest.mark.parametrize("name", CONVENTIONS)
@every_size
def test_every_convention(op, name, sizes):
    """The kernels have no clamps, so motif3 and xing4 are held to the rest of their rules."""
    check(op, replace(CONVENTIONS[name], pre_lag=False, res_clamp=None, gate_clamp=None), **sizes)


@pytest.mark.parametrize("op", ["layer_pre", "layer_pre_backward", "post_pre", "layer_backward"])
@pytest.mark.parametrize("name", [name for name, c in CONVENTIONS.items() if has_clamps(c)])
def test_a_convention_with_clamps_is_refused(op, name):
    with pytest.raises(AssertionError, match=r"no\s+kernel\s+for\s+res_clamp"):
        check(op, name, **SMALL)


@pytest.mark.heavy
@pytest.mark.parametrize("op", ["post_pre", "layer_backward"])
@every_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_other_numbers_of_streams(op, dtype, n):
    check(op, "deepseek_v4", dtype=dtype, streams=[n])
