"""What happens where there is no GPU, or something else is missing. None of this needs one."""

import importlib.util
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np.arrays import is_on_device
from mhc_np.cli import gpu_cases, main
from mhc_np.ops import places
from support.compare import assert_same_bits
from support.processes import python

needs_extra = pytest.mark.skipif(
    importlib.util.find_spec("numba_cuda") is None, reason="needs numba-cuda"
)

ASK_FOR_CUDA = """
import numpy as np, mhc_np
try:
    mhc_np.sinkhorn(np.zeros((4, 4)), backend="cuda")
except RuntimeError as error:
    print(error)
assert mhc_np.sinkhorn(np.zeros((4, 4)))[0, 0] == 0.25
"""
WORKING_DRIVER = """
from unittest import mock
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError
from numba.cuda.cudadrv import nvvm
driver.cuInit = mock.Mock(return_value=(driver.CUresult.CUDA_SUCCESS,))
driver.cuDriverGetVersion = mock.Mock(return_value=(0, driver.CUDA_VERSION))
"""


def error_after(setup, **env):
    """The error of asking for "cuda" in a new process, in which the default backend still works."""
    message = python(setup + ASK_FOR_CUDA, NUMBA_ENABLE_CUDASIM="0", **env)
    assert message.startswith("backend: 'cuda' needs ")
    assert "\n" not in message
    return message


def test_without_the_extra():
    message = error_after("import sys; sys.modules['numba_cuda'] = None")
    assert "numba-cuda" in message
    assert 'pip install ".[cuda13]"' in message


@needs_extra
def test_with_a_broken_extra():
    assert "failed to import" in error_after("import sys; sys.modules['cuda.core'] = None")


def test_with_an_extra_that_refuses_this_python():
    message = error_after("""
import importlib.machinery, sys
from unittest import mock
sys.modules["numba_cuda"] = mock.Mock(__spec__=importlib.machinery.ModuleSpec("numba_cuda", None))
sys.modules["numba"] = mock.Mock()
type(sys.modules["numba"]).cuda = mock.PropertyMock(side_effect=NotImplementedError("bytecode"))
""")
    assert f"Python 3.{sys.version_info.minor} (NotImplementedError" in message


@needs_extra
def test_with_whatever_this_machine_has_and_its_gpus_hidden():
    message = error_after("", CUDA_VISIBLE_DEVICES="")
    assert "driver" in message


@needs_extra
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("driver.cuInit.side_effect = DynamicLibNotFoundError", "libcuda was not found"),
        ("driver.cuInit.return_value = (driver.CUresult.CUDA_ERROR_NO_DEVICE,)", "a GPU, and"),
        (
            "driver.cuInit.return_value = (driver.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)",
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        ),
        ("driver.cuDriverGetVersion.return_value = 0, 11080", "this one is for CUDA 11"),
        ("mock.patch('importlib.metadata.version', lambda _: '1.2.1').start()", "cuda-core 1.3.1"),
        ("nvvm.is_available = lambda: False", "NVVM"),
        ("nvvm.is_available = mock.Mock(side_effect=DynamicLibNotFoundError)", "NVVM"),
    ],
    ids=[
        "driver",
        "gpu",
        "broken_driver",
        "old_driver",
        "old_core",
        "nvvm_bindings",
        "nvvm_library",
    ],
)
def test_the_error_names_what_is_missing(change, named):
    assert named in error_after(WORKING_DRIVER + change)


def test_check_gpu_prints_the_versions_and_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(places, "_device_type", places._device_type.__wrapped__)
    assert main(["check-gpu"]) == 2
    output = capsys.readouterr()
    assert f"numpy {np.__version__}" in output.out
    assert output.err.startswith("mhc-np check-gpu: backend: 'cuda' needs the package numba-cuda")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_the_cases_of_check_gpu_pass_right_kernels_at_their_real_width(dtype):
    cases = gpu_cases.Cases(256, 4096, np.dtype(dtype), "numba")
    assert {check() for check in cases.all().values()} == {"ok"}


def test_ctrl_c_within_the_verifier_stops_check_gpu(monkeypatch):
    monkeypatch.setattr(mhc_np, "aggregate", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        gpu_cases.Cases(2, 3, np.dtype(np.float32)).all()["aggregate"]()


def test_host_arrays_never_touch_cuda():
    code = """
        import sys
        before = set(sys.modules)
        import numpy as np, mhc_np, mhc_np.verify
        for backend in ("auto", "numpy", "numba"):
            mhc_np.aggregate(np.ones((2, 4, 8)), np.ones(4), backend=backend)
        print([name for name in sys.modules.keys() - before if "cuda" in name.split(".")])
    """
    assert python(code) == "[]"


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_host_tensors_are_not_taken_for_device_arrays(framework, dtype):
    library, z = pytest.importorskip(framework), np.arange(16, dtype=np.float32).reshape(4, 4)
    if framework == "torch":
        tensor = library.tensor(z, dtype=getattr(library, dtype), requires_grad=True)
    else:
        tensor = library.device_put(z.astype(dtype), library.devices("cpu")[0])
    assert not is_on_device(tensor)
    assert_same_bits(mhc_np.sinkhorn(tensor), mhc_np.sinkhorn(z))


@pytest.mark.peers
def test_a_deleted_array_of_jaxs_says_so():
    array = pytest.importorskip("jax.numpy").ones((4, 4))
    array.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        mhc_np.sinkhorn(array)
