"""NUMBA_ENABLE_CUDASIM=1, where the kernels run as Python. It is slow, so the arrays are tiny."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.cli import gpu_cases, main
from support.compare import assert_close, assert_same_bits, map_tree
from support.gpu_ops import GPU_OPS, draw, run
from support.layouts import strided
from support.table import Inputs

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    ("name", "convention", "dtype", "tolerance"),
    [
        ("layer_post_pre", "deepseek_v4", np.float32, 5e-6),
        ("layer", "mhc_lite", np.float64, 1e-13),
        ("layer-static", "hy4", np.float64, 1e-13),
        ("collapse-head", "plain", np.float64, 1e-13),
        ("layer_post", "plain", ml_dtypes.bfloat16, 2**-7),
        ("mix_history-per_sample", "plain", np.float16, 2**-10),
        ("mix_history-per_token", "plain", np.float32, 5e-6),
    ],
)
def test_matches_the_reference(name, convention, dtype, tolerance):
    op, inputs = GPU_OPS[name], Inputs((2,), 2, 3, dtype, convention=mhc_np.CONVENTIONS[convention])
    case = draw(op, inputs, convention)
    got, want = (run(op, *case, backend, convention) for backend in ("cuda", "numpy"))
    assert_close(got, want, tolerance)


@pytest.mark.parametrize("layout", [np.asarray, strided])
def test_device_arrays_choose_the_backend_and_come_back_as_such(layout):
    from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

    inputs = Inputs((2,), 2, 4, np.float32)
    host = inputs.x(), inputs.y()
    grad, h = (FakeCUDAArray(layout(array)) for array in host)
    got = mhc_np.expand(h, 2), mhc_np.expand_backward(grad, h, 2)
    want = mhc_np.expand(host[1], 2), mhc_np.expand_backward(*host, 2)
    assert_same_bits(map_tree(FakeCUDAArray.copy_to_host, got), want)


def test_check_gpu_passes_and_times_kernels(monkeypatch, capsys):
    """Only the stack's case runs, since it launches most kernels and the others take long."""
    monkeypatch.setattr(gpu_cases.Cases, "all", lambda cases: {"a stack": cases.stack})
    assert main(["check-gpu", "--tokens", "2", "--width", "3", "--repeats", "1"]) == 0
    assert capsys.readouterr().out.count(" mixing.layer_post ") == 2
