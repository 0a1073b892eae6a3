"""The verifier on every operation that has GPU kernels. `check-gpu` runs one large case of each."""

from dataclasses import replace

import pytest

from mhc_np import CONVENTIONS, verify
from mhc_np.cli.gpu_cases import Ports
from mhc_np.conventions import has_clamps
from mhc_np.verify.spec.operations import OPERATIONS
from support.gpu_ops import every_dtype
from support.own_port import WITHOUT_OWN_PORT, own_port

pytestmark = pytest.mark.gpu

WITHOUT_KERNELS = (
    "project_simplex",
    "project_identity_preserving",
    "project_birkhoff",
    "gated_pre",
    "attend_history",
    "tanh_pre",
    *WITHOUT_OWN_PORT,
)
every_op = pytest.mark.parametrize(
    "op", [op for op in OPERATIONS if not op.startswith(WITHOUT_KERNELS)]
)
# Unless it is told the sizes, the verifier goes on to real ones.
SMALL = {"tokens": [33], "widths": [24], "level": "quick"}
every_size = pytest.mark.parametrize(
    "sizes", [pytest.param(SMALL, id="small"), pytest.param({}, marks=pytest.mark.heavy, id="all")]
)


def check(op, convention, **options):
    """`Ports` comes first, because it reaches the fused kernels."""
    port = getattr(Ports(convention), op, None) or own_port(op, convention, "cuda")
    verify.check(op, port, convention=convention, strict=True, **options).raise_if_failed()


@every_op
@every_size
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_every_op(op, dtype, sizes):
    check(op, None if op.startswith("project_") else "deepseek_v4", dtype=dtype, **sizes)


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
