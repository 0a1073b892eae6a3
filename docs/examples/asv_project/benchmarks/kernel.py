"""The kernel's adapter, which serves `verify.check` and `bench.compare` too, and its benchmarks."""

import ctypes
import os

import numpy as np

from mhc_np import bench

FLOATS = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
library = ctypes.CDLL(os.path.join(os.environ["ASV_ENV_DIR"], "kernel.so"))  # the commit's build
library.layer_post.argtypes = [ctypes.c_long] * 2 + [FLOATS] * 5
library.layer_post.restype = None


def layer_post(x, y, h_post, h_res):
    x_next = np.empty_like(x)
    library.layer_post(*y.shape, x, y, h_post, h_res, x_next)
    return x_next


LayerPost = bench.suite("layer_post", layer_post, convention="plain", tokens=[8, 256])
