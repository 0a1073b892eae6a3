import numpy as np
import pytest

import mhc_np
from support.gpu_libraries import CuPy, Numba, PyTorch


@pytest.fixture(autouse=True)
def some_gpu(cuda_setting):
    """These tests are run on purpose, so a missing GPU is a failure and not a skip."""
    try:
        mhc_np.sinkhorn(np.zeros((0, 4, 4)), backend="cuda")
        return
    except RuntimeError as error:
        reason = str(error)
    pytest.fail(f"these tests need a GPU, or --stand-in. {reason}", pytrace=False)


@pytest.fixture
def real_gpu(request):
    if request.config.getoption("--stand-in"):
        pytest.skip("the stand-in cannot run other libraries' kernels")


@pytest.fixture(params=[Numba, CuPy, PyTorch])
def library(request):
    if request.param is not Numba:
        request.getfixturevalue("real_gpu")
    return request.param()


@pytest.fixture
def numba():
    return Numba()


@pytest.fixture
def pytorch(real_gpu):
    return PyTorch()
