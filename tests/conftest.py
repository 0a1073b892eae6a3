import numpy as np
import pytest

import mhc_np
from support.table import BACKENDS


@pytest.fixture
def rng():
    return np.random.default_rng(2025)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def restore_threads():
    before = mhc_np.get_num_threads()
    yield
    mhc_np.set_num_threads(before)
