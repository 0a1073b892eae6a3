"""Liger's Triton kernels, under Triton's interpreter."""

import sys

import pytest

from mhc_np import verify

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone"),
]


def liger_layer(x, y, weight, bias, scale):
    from liger_kernel.transformers import functional as liger

    h_pre, h_post, h_res = liger.liger_mhc_coeffs(x, weight.T, bias, *scale, allow_fp32=True)
    return liger.liger_mhc_pre(x, h_pre), liger.liger_mhc_post_res(x, y, h_post, h_res)


@pytest.mark.parametrize(
    "how", [{"backward": True}, {"dtype": "bfloat16", "rounding": ["truncate"]}]
)
def test_the_kernels_pass(how):
    """The interpreter truncates to bfloat16, where a GPU rounds."""
    how = {"convention": "liger", "framework": "torch", "level": "quick", **how}
    verify.check("layer", liger_layer, **how).raise_if_failed()


def test_they_are_told_from_another_convention():
    how = {"framework": "torch", "cases": ["tokens_3"]}
    report = verify.check("layer", liger_layer, convention="deepseek_v4", **how)
    assert "transposed" in [fault.name for fault in report.faults]
