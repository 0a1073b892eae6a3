import numpy as np
import pytest

import mhc_np
from support.gpu_libraries import CuPy, Numba, PyTorch


@pytest.fixture(scope="session", autouse=True)
def real_gpu():
    """These tests are run on purpose, so a missing GPU is a failure and not a skip."""
    from numba import config

    if config.ENABLE_CUDASIM:
        pytest.fail("these tests need a real GPU: unset NUMBA_ENABLE_CUDASIM", pytrace=False)
    try:
        mhc_np.sinkhorn(np.zeros((0, 4, 4)), backend="cuda")
        return
    except RuntimeError as error:
        reason = str(error)
    pytest.fail(f"these tests need a real GPU. {reason}", pytrace=False)


@pytest.fixture(params=[Numba, CuPy, PyTorch])
def library(request):
    return request.param()


@pytest.fixture
def numba():
    return Numba()


@pytest.fixture
def pytorch():
    return PyTorch()
