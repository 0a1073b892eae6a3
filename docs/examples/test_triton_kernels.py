"""A complete test file for a project's Triton kernels, here Liger's. It needs no GPU.

Copy it with triton_on_cpu.py, and change `layer` and `HOW`. Each case is one test item. One that
fails is saved in the folder "failures", for `mhc-np verify` to replay on any machine.
"""

import pytest
import torch

from mhc_np import verify

ON_A_GPU = torch.cuda.is_available()
if not ON_A_GPU:
    import triton_on_cpu  # noqa: F401

HOW = {
    "convention": "liger",
    "framework": "torch",
    "device": "cuda" if ON_A_GPU else "cpu",
    "dtype": "bfloat16",
    "backward": True,
    "strict": True,
    "contract": ["contiguous", "nonempty"],
    "rounding": ["atomics"],
    "level": "standard" if ON_A_GPU else "quick",  # the interpreter is slow
}


def layer(x, y, weight, bias, scale):
    from liger_kernel.transformers import functional as liger

    h_pre, h_post, h_res = liger.liger_mhc_coeffs(x, weight.T, bias, *scale, allow_fp32=True)
    return liger.liger_mhc_pre(x, h_pre), liger.liger_mhc_post_res(x, y, h_post, h_res)


@pytest.mark.parametrize("case", verify.cases("layer", **HOW))
def test_layer(case):
    report = verify.check("layer", layer, cases=[case], **HOW)
    report.save(f"failures/{case}", overwrite=True)
    report.raise_if_failed()
