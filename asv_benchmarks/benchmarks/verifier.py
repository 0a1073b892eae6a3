"""The verifier's own time and memory, without the port's."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np

import mhc_np
from mhc_np import verify

from . import common

CONVENTION = "deepseek_v4"


def layer_backward(grad_u, grad_x_next, x, y, *params):
    """The op with the most steps, on the kernels."""
    params, how = mhc_np.LayerParams(*params), {"convention": CONVENTION, "backend": "numba"}
    grad_y = []

    def sublayer(u):
        return y, lambda grad: (grad_y.append(grad) or grad_u, None)

    grad_x, grad_params, _ = mhc_np.layer_vjp(x, params, sublayer, **how)[1](grad_x_next)
    return grad_x, grad_y[0], *grad_params


def layer_pre(x, *params):
    u, h = mhc_np.layer_pre(x, mhc_np.LayerParams(*params), convention=CONVENTION, backend="numba")
    return u, h.post, h.res


def with_a_bug(port):
    """The bug has no name, so that the search tries all that it knows."""

    @functools.wraps(port)
    def wrong(*args):
        first, *others = port(*args)
        return first[:, ::-1], *others

    return wrong


class Check:
    """In float32. A standard check of `layer_pre` should take under 5 s.

    One that fails should take at most three times as long as one that passes.
    """

    ARGUMENTS = {  # noqa: RUF012
        "quick": (layer_backward, {"level": "quick"}),
        "standard": (layer_backward, {}),
        "standard, C = 7168": (layer_backward, {"widths": [7168]}),
        "standard, layer_pre": (layer_pre, {}),
        "failing": (with_a_bug(layer_backward), {}),
        "failing, layer_pre": (with_a_bug(layer_pre), {}),
    }
    param_names = ("level",)
    params = (list(ARGUMENTS),)
    timeout = 300

    def setup(self, level):
        mhc_np.set_num_threads(common.THREADS)
        self.port, self.how = self.ARGUMENTS[level]
        verify.check(self.port.__name__, self.port, convention=CONVENTION, cases=["mild"])

    @common.with_unit("seconds")
    def track_time(self, level):
        in_the_port = []

        def timed(*args):
            start = time.perf_counter()
            results = self.port(*args)
            in_the_port.append(time.perf_counter() - start)
            return results

        start = time.perf_counter()
        self._check(level, timed)
        return time.perf_counter() - start - sum(in_the_port)

    def peakmem_check(self, level):
        self._check(level, self.port)

    def _check(self, level, fn):
        report = verify.check(self.port.__name__, fn, convention=CONVENTION, **self.how)
        assert report.passed != level.startswith("failing"), report


class Model(common.Timed):
    """A trace of 86 layers, 64 tokens and C = 4096 in bfloat16, with x and y alone.

    A wrong one should take under a minute.
    """

    param_names = ("layers",)
    params = (["right", "swapped in pairs", "reversed"],)
    number, warmup_time, timeout = 1, 0, 300

    def setup(self, layers):
        scale = np.full(3, 2, np.float32)
        true = [mhc_np.init_params(4, 4096, rng=k)._replace(scale=scale) for k in range(86)]
        self.checkpoint = mhc_np.Checkpoint(true, None, mhc_np.CONVENTIONS["glm5"])
        used = [true[k ^ 1 if layers == "swapped in pairs" and k >= 14 else k] for k in range(86)]
        self.folder = tempfile.TemporaryDirectory()

        def save(name, array):
            np.save(Path(self.folder.name, f"{name}.npy"), array)

        x = common.normal(64, 4, 4096, dtype="bfloat16")
        for k, params in enumerate(used):
            y = common.normal(64, 4096, dtype="bfloat16", seed=k + 1)
            save(f"layers.{k}.x", x)
            save(f"layers.{k}.y", y)
            x = mhc_np.layer(x, params, lambda u, y=y: y, convention="glm5", backend="numpy")
            x = x[:, ::-1] if layers == "reversed" and k >= 14 else x
        save("exit.x", x)

    def teardown(self, layers):
        self.folder.cleanup()

    def time_check_model(self, layers):
        report = verify.check_model(self.folder.name, self.checkpoint)
        assert report.layer == (None if layers == "right" else 14), report

    def peakmem_check_model(self, layers):
        self.time_check_model(layers)
