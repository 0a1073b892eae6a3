import gc
import importlib.util
import os

import numpy as np
import pytest

import mhc_np
from support import stand_in
from support.table import BACKENDS, Op


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the GPU's kernels on the CPU")


def pytest_configure():
    # For the workers of -n: BLAS threads that outnumber the cores spin, and slow all tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's
    os.environ["TRITON_INTERPRET"] = "1"  # which must be set before anything imports Triton


def repeats_the_numpy_case(item):
    """An op that takes no `backend` runs the same code under each."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    op = params.get("op")
    return isinstance(op, Op) and "backend" not in op.options and params.get("backend") == "numba"


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not repeats_the_numpy_case(item)]
    # The verifier's tests need few kernels. One worker runs them while the other compiles.
    items.sort(key=lambda item: item.path.parent.name != "verify")


def pytest_collection_finish():
    # Without this, Python's collector walks all the tests and all of Numba's objects too often.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def cuda_setting(request):
    """These tests run only when they are asked for, so they fail where others would skip."""
    markers = {marker.name for marker in request.node.iter_markers()}
    if not markers & {"simulator", "stand_in", "gpu"}:
        return
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.fail("needs numba-cuda: pip install '.[cuda13]'", pytrace=False)
    if ("simulator" in markers) != (os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"):
        pytest.fail("set NUMBA_ENABLE_CUDASIM=1 for -m simulator, and for that alone", False)
    if request.config.getoption("--stand-in"):
        stand_in.install()
    elif "stand_in" in markers:
        pytest.fail("needs the option --stand-in", pytrace=False)


@pytest.fixture
def rng():
    return np.random.default_rng(2025)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def default_backend(backend):
    """Each backend in turn is what "auto" means."""
    before = mhc_np.get_backend()
    mhc_np.set_backend(backend)
    yield
    mhc_np.set_backend(before)


@pytest.fixture(params=[*BACKENDS, pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def any_backend(request):
    """For tests that are small enough for the stand-in driver."""
    return request.param


@pytest.fixture
def small_chunks(monkeypatch, restore_threads):
    """Even small calls are shared out among the threads."""
    for name, value in [
        ("tokens.CHUNK_VALUES", 1),
        ("tokens._LEAST_VALUES", 1),
        ("history.CHUNK_VALUES", 1),
        ("simplex._CHUNK_VALUES", 1),
        ("backend._COLLAPSED_VALUES", 1),
        ("gates._CHUNK", 5),
        ("residuals.sinkhorn._LANE_WORK", 1),
        ("residuals.sinkhorn._FACTOR_WORK", 1),
        ("residuals.sinkhorn.LEAST_SHARED", 1),
        ("residuals.matrix_mixing.LEAST_SHARED", 1),
        ("residuals.birkhoff._CHUNK_WORK", 1),
    ]:
        monkeypatch.setattr(f"mhc_np.kernels.cpu.{name}", value)


@pytest.fixture
def restore_threads():
    before = mhc_np.get_num_threads()
    yield
    mhc_np.set_num_threads(before)
