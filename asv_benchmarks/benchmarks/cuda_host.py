"""The time that the host spends in a call on "cuda", before any kernel has run. It needs no GPU.

The tests' stand-in takes the place of NVIDIA's driver. It is idle: it allocates with malloc, and
returns at once from every launch. Everything above the driver is real: this package, cuda-core,
cuda-bindings, numba-cuda and the compilation of the kernels. A real driver adds its own time.
It is skipped without a `cuda` extra or a C compiler.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

import mhc_np

from . import common


def to_device(array):
    from numba import cuda

    return cuda.to_device(array.view(f"u{array.itemsize}")).view(array.dtype)


def calls():
    """On Numba's device arrays: 8 tokens, C = 4096, bfloat16."""
    x, params, _ = common.layer_inputs(8, dtype="bfloat16")
    _, h_post, h_res = mhc_np.constrain(common.normal(8, 24), backend="numpy")
    x, y, h_post, h_res = map(to_device, (x, x[:, 0].copy(), h_post, h_res))
    params = mhc_np.LayerParams(*map(to_device, params))
    return {
        "sinkhorn": lambda: mhc_np.sinkhorn(h_res),
        "layer_post": lambda: mhc_np.layer_post(x, y, h_post, h_res),
        "layer": lambda: mhc_np.layer(x, params, common.identity),
    }


class HostTime(common.Timed):
    param_names = ("call",)
    params = (["sinkhorn", "layer_post", "layer"],)
    timeout = 180

    def setup(self, name):
        if not (importlib.util.find_spec("numba_cuda") and shutil.which("cc")):
            raise NotImplementedError
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        importlib.import_module("support.stand_in").set_idle(True)
        self.call = calls()[name]
        self.call()

    def time_call(self, name):
        self.call()
