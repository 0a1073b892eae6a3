"""Triton's interpreter as the manual's example mends it, and Liger's kernels under it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mhc_np import verify

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone"),
]


@pytest.fixture
def liger_layer(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from test_triton_kernels import layer

    return layer


def test_the_example_passes_when_it_is_copied(tmp_path):
    for name in ("triton_on_cpu.py", "test_triton_kernels.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()
    assert not (tmp_path / "failures").exists()


def test_the_kernels_pass_in_float32(liger_layer):
    how = {"convention": "liger", "framework": "torch", "backward": True}
    verify.check("layer", liger_layer, cases=["wide_logits", "width_65"], **how).raise_if_failed()


def test_they_are_told_from_another_convention(liger_layer):
    how = {"framework": "torch", "cases": ["tokens_3"]}
    report = verify.check("layer", liger_layer, convention="deepseek_v4", **how)
    assert "transposed" in [fault.name for fault in report.faults]


@pytest.mark.usefixtures("liger_layer")
def test_an_autotuned_product_in_bfloat16_is_pytorchs():
    import torch

    from support.triton_product import product

    a, b = torch.randint(-50, 50, (2, 16, 16), generator=torch.manual_seed(0)).bfloat16()
    out = torch.empty_like(a)
    product[(1,)](a, b, out)
    assert torch.equal(out, (a.float() @ b.float()).bfloat16())
