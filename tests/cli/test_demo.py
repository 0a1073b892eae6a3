import subprocess
import sys

import numpy as np
import pytest

from mhc_np.backend import Backend
from mhc_np.cli import main
from mhc_np.kernels.cpu.backend import CpuBackend
from support.processes import BESIDE_THE_PACKAGE, python


def test_demo_passes_and_prints_every_part():
    command = [sys.executable, "-m", "mhc_np", "demo", "--tokens", "16"]
    output = subprocess.check_output(command, cwd=BESIDE_THE_PACKAGE, text=True)
    for part in ("Compiling", "column sums", "grad_weight", "central differences", "Speed-up"):
        assert part in output
    assert output.count(" ok\n") == 6


@pytest.mark.parametrize(
    "setup", ["sys.modules['numba'] = None", "os.environ['MHC_NP_BACKEND'] = 'numpy'"]
)
def test_demo_without_numba(setup):
    output = python(f"""
        import os, sys
        {setup}
        from mhc_np.cli import main
        assert main(["demo", "--tokens", "4"]) == 0 and not sys.modules.get("numba")
    """)
    assert output.count(" ok\n") == 6
    assert "Speed-up" not in output


@pytest.mark.parametrize("factor", [1.0001, np.nan])
def test_demo_fails_on_a_wrong_kernel(factor, monkeypatch, capsys):
    right = CpuBackend.layer_post
    monkeypatch.setattr(CpuBackend, "layer_post", lambda _, *args: right(*args) * factor)
    assert main(["demo", "--tokens", "4"]) == 1
    assert "x_next" in next(line for line in capsys.readouterr().out.split("\n") if "FAIL" in line)


def test_demo_fails_on_a_wrong_gradient_that_both_backends_share(monkeypatch, capsys):
    for backend in (CpuBackend(), Backend()):

        def wrong(_, grad, *args, right=backend.mixing_backward):
            return right(1.01 * grad, *args)

        monkeypatch.setattr(type(backend), "mixing_backward", wrong)
    assert main(["demo", "--tokens", "4"]) == 1
    assert "all inputs" in next(
        line for line in capsys.readouterr().out.split("\n") if "FAIL" in line
    )


def test_a_bad_flag_is_one_line(capsys):
    assert main(["demo", "--tokens", "0"]) == 2
    assert capsys.readouterr().err == (
        "mhc-np demo: --tokens: expected an integer of at least 1, got 0\n"
    )
