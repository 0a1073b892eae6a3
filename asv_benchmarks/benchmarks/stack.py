"""Sixty layers around a sublayer that keeps nothing."""

import mhc_np

from . import common
from .common import Passes, normal, with_unit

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


class Expand(Passes):
    def make(self):
        return common.passes("expand", normal(2048, 4, 4096), normal(2048, 4096), 4)


@with_unit("of the peak without it")
def track_peak_memory_with_recompute():
    def peak(recompute):
        forward, h = stack_passes(recompute)
        forward()[1](h)
        return common.peak_bytes(lambda: forward()[1](h))[0]

    return peak("auto") / peak(None)
