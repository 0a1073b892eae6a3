"""Decoding: few tokens through 32 layers, whose weights together do not stay in the cache.

All is in bfloat16, under `deepseek_v4`, on the default backend.
"""

import mhc_np

from . import common
from .common import Timed, with_unit

DEPTH, CONVENTION = 32, "deepseek_v4"


def decoder(tokens, way="stack", width=4096):
    """A function that runs all the layers. Each sublayer returns the same y at no cost."""
    mhc_np.set_num_threads(common.THREADS)
    _, layers, _ = common.stack_inputs(1, DEPTH, width)
    x = common.normal(tokens, 4, width, dtype="bfloat16")
    y = common.normal(tokens, width, dtype="bfloat16", seed=1)
    options = {"convention": CONVENTION, "backend": "auto" if width == 4096 else "numba"}

    def stack():
        mhc_np.stack_streams(x, layers, [lambda u: y] * DEPTH, **options)

    def loop():
        streams = x.copy()
        _, h = mhc_np.layer_pre(streams, layers[0], **options)
        for params in layers[1:]:
            *_, h = mhc_np.layer_post_pre(streams, y, h.post, h.res, params, out=streams, **options)
        mhc_np.layer_post(streams, y, h.post, h.res, out=streams, **options)

    run = stack if way == "stack" else loop
    run()  # compiling is measured elsewhere
    return run


class Layers(Timed):
    """As one call of `stack_streams`, or as a loop over `layer_post_pre`."""

    param_names = ("tokens", "way")
    params = ([1, 8, 32], ["stack", "loop"])

    def setup(self, tokens, way):
        self.decode = decoder(tokens, way)

    def time_32_layers(self, tokens, way):
        self.decode()


class Python(Timed):
    """With C = 8 the kernels take about 2 µs a layer, and the rest is Python."""

    param_names = ("way",)
    params = (["stack", "loop"],)

    def setup(self, way):
        self.decode = decoder(1, way, width=8)

    def time_32_layers(self, way):
        self.decode()


@with_unit("times that of weight @ v in BLAS")
def track_one_token():
    """One token must read every weight, so BLAS doing just that is the floor."""
    _, layers, _ = common.stack_inputs(1, DEPTH)
    v = common.normal(4 * 4096)
    return common.ratio_in_turn(decoder(1), lambda: [p.weight @ v for p in layers])
