"""Stacks: eight layers at a real size, and sixty small ones for `recompute`."""

import mhc_np

from . import common
from .common import Passes, Timed, normal, with_unit

LAYERS, TOKENS, WIDTH = 60, 512, 1024


def stack_passes(recompute):
    h, layers = normal(TOKENS, WIDTH), [mhc_np.init_params(4, WIDTH, rng=k) for k in range(LAYERS)]

    def f_vjp(u):
        return 0.1 * u, lambda grad_y: (0.1 * grad_y, None)

    def forward():
        return mhc_np.stack_vjp(h, layers, [f_vjp] * LAYERS, recompute=recompute, backend="numba")

    return forward, h


class Stack(Passes):
    param_names = ("recompute",)
    params = ([None, "auto"],)

    def make(self, recompute):
        forward, h = stack_passes(recompute)
        _, pullback = forward()
        return forward, lambda: pullback(h)


class RealSize(Timed):
    """Eight layers of 2,048 tokens, around the identity."""

    param_names = ("dtype",)
    params = (["float32", "bfloat16"],)

    def setup(self, dtype):
        mhc_np.set_num_threads(common.THREADS)
        _, self.layers, _ = common.stack_inputs(1, 8)
        self.h = normal(2048, 4096, dtype=dtype)
        self._both(self.h[:256])  # compiling is measured elsewhere

    def time_forward(self, dtype):
        mhc_np.stack(self.h, self.layers, [common.identity] * 8, backend="numba")

    def time_forward_and_backward(self, dtype):
        self._both(self.h)

    def _both(self, h):
        mhc_np.stack_vjp(h, self.layers, [common.identity_vjp] * 8, backend="numba")[1](h)


@with_unit("of the peak without it")
def track_peak_memory_with_recompute():
    def peak(recompute):
        forward, h = stack_passes(recompute)
        forward()[1](h)
        return common.peak_bytes(lambda: forward()[1](h))[0]

    return peak("auto") / peak(None)
