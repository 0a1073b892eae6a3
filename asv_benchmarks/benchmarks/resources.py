"""Allocation, accuracy and start-up. asv's peakmem would count the compiler, so these track."""

import os
import subprocess
import sys
import tempfile

import numpy as np

import mhc_np

from . import common
from .common import normal, with_unit

STEPS = ["compute_logits", "aggregate", "layer_pre", "layer_post", "layer"]


def beyond_results(function):
    function()
    peak, results = common.peak_bytes(function)
    return peak - results


class Allocation:
    """The peak beyond the results. `layer` holds u or grad_y, a quarter of the streams."""

    param_names = ("operation", "dtype", "tokens")
    params = (STEPS, ["float32", "bfloat16"], [2048, 20480])
    unit = "of the streams' size"

    def setup(self, name, dtype, tokens):
        if tokens > 2048 and (name, dtype) != ("layer", "float32"):
            raise NotImplementedError
        mhc_np.set_num_threads(common.THREADS)
        self.passes = common.operation(name, tokens, dtype=dtype, backend="numba")
        self.streams = tokens * 4 * 4096 * (4 if dtype == "float32" else 2)

    def track_forward(self, *params):
        return beyond_results(self.passes[0]) / self.streams

    def track_backward(self, *params):
        return beyond_results(self.passes[1]) / self.streams


class LargeMatrixAllocation:
    param_names = ("backend", "iterations")
    params = (common.BACKENDS, [10, 40])
    unit = "float64 matrices"

    def track_backward(self, backend, iterations):
        z = normal(1024, 1024)
        _, backward = common.passes("project_doubly_stochastic", z, z, iterations, backend=backend)
        return beyond_results(backward) / (8 * z.size)


@with_unit("of one state's size")
def track_mix_history_allocation():
    states = [normal(512, 4096, seed=seed) for seed in range(8)]
    return beyond_results(lambda: mhc_np.mix_history(states, normal(8))) / states[0].nbytes


class Accuracy:
    """The largest error in float32, relative to the largest entry of the float64 result."""

    param_names = ("backend",)
    params = (common.BACKENDS,)
    unit = "relative error"

    def error(self, backend, backward):
        got = common.operation("layer", 256, backend=backend)[backward]()
        x, params, grad = common.layer_inputs(256)
        out, pullback = mhc_np.layer_vjp(
            x.astype(float), params, common.identity_vjp, backend="numpy"
        )
        pairs = zip(
            common.leaves(got), common.leaves(pullback(grad) if backward else out), strict=True
        )
        return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs)

    def track_forward(self, backend):
        return self.error(backend, False)

    def track_backward(self, backend):
        return self.error(backend, True)


def timeraw_import():
    return "import mhc_np"


class FirstCall:
    """In a new process, Numba's import included."""

    CALLS = (
        ("sinkhorn", "m.sinkhorn(x[..., :4], **k)"),
        ("layer", "m.layer(x, p, abs, **k)"),
        ("layer_pre_backward", "m.layer_pre_backward(None, x, p, **k)"),
        ("layer_vjp and pullback", "m.layer_vjp(x, p, lambda u: (u, lambda g: (g, 0)), **k)[1](x)"),
    )
    param_names = ("call", "cache")
    params = ([name for name, _ in CALLS], ["cold", "filled"])
    unit = "seconds"

    def track_first_call(self, call, cache):
        code = (
            "import time, numpy as np, mhc_np as m; k = {'backend': 'numba'}; "
            "x, p = np.ones((128, 4, 256), 'f4'), m.init_params(4, 256); "
            f"start = time.perf_counter(); {dict(self.CALLS)[call]}; "
            "print(time.perf_counter() - start)"
        )
        command = [sys.executable, "-c", code]
        if cache == "filled":
            subprocess.check_output(command)  # which fills the usual cache
            return float(subprocess.check_output(command))
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | {"NUMBA_CACHE_DIR": folder}
            return float(subprocess.check_output(command, env=env))
