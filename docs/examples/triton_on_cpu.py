"""Run real Triton kernels on a CPU. Import this before anything that imports Triton.

Triton's interpreter cannot time autotune configs, truncates to bfloat16 where a GPU rounds, and
multiplies the bits of bfloat16 as integers in `tl.dot`. This mends all three, for Triton 3.9.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

prune_configs = Autotuner.prune_configs
cast, create_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def first_config(autotuner, arguments):
    """Of those that the kernel's own pruning leaves. A lone config is not timed."""
    return prune_configs(autotuner, arguments)[:1]


def widened(tensor):
    """The interpreter holds bfloat16 as its bits."""
    if tensor.dtype.scalar != tl.bfloat16:
        return tensor
    return TensorHandle(tensor.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def cast_to_nearest(builder, tensor, dtype):
    tensor = widened(tensor)
    if dtype.scalar != tl.bfloat16:
        return cast(builder, tensor, dtype)
    return TensorHandle(tensor.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def dot_in_float32(builder, a, b, *others):
    return create_dot(builder, widened(a), widened(b), *others)


Autotuner.prune_configs = first_config
InterpreterBuilder.cast_impl = cast_to_nearest
InterpreterBuilder.create_dot = dot_in_float32
