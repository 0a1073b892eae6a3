"""The rows of the table that have GPU kernels, and how the tests on a GPU run them."""

import ml_dtypes
import numpy as np
import pytest

from support.compare import random_like
from support.table import CUDA_OPS

GPU_OPS = {op.name: op for op in CUDA_OPS}
DTYPES = [np.float32, np.float64, ml_dtypes.bfloat16]

every_op = pytest.mark.parametrize("op", GPU_OPS.values(), ids=GPU_OPS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)


def draw(op, inputs):
    """An upstream gradient, and the arguments."""
    args = op.arguments(inputs)
    return random_like(op.bind(backend="numpy")[0](*args), inputs.rng), args


def run(op, grad, args, backend="cuda", convention="deepseek_v4"):
    forward, backward = op.bind(backend=backend, convention=convention)
    return forward(*args), backward(grad, *args)
