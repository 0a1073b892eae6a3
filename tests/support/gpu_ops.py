"""The rows of the table that have GPU kernels, and how the tests on a GPU run them."""

import importlib
import pkgutil

import ml_dtypes
import numpy as np
import pytest

from mhc_np.kernels import cuda
from support.compare import random_like
from support.table import CUDA_OPS

GPU_OPS = {op.name: op for op in CUDA_OPS}
DTYPES = [np.float32, np.float64, ml_dtypes.bfloat16]

every_op = pytest.mark.parametrize("op", GPU_OPS.values(), ids=GPU_OPS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)


def with_heavy(values, heavy):
    """Those parameters, with the marker on the ones in `heavy`."""
    return [pytest.param(v, marks=pytest.mark.heavy if v in heavy else ()) for v in values]


def all_kernels():
    from mhc_np.kernels.cuda.runtime.compiler import Kernel

    names = [module.name for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, Kernel)}


def draw(op, inputs, convention="plain"):
    """An upstream gradient, and the arguments."""
    args = op.arguments(inputs)
    return random_like(op.bind(backend="numpy", convention=convention)[0](*args), inputs.rng), args


def run(op, grad, args, backend="cuda", convention="deepseek_v4"):
    forward, backward = op.bind(backend=backend, convention=convention)
    return forward(*args), backward(grad, *args)
