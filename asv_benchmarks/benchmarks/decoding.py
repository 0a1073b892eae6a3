"""A layer on few tokens, as in decoding: bfloat16, `deepseek_v4`, and the default backend."""

import mhc_np

from . import common
from .common import with_unit


def layer_on(tokens, width=4096):
    mhc_np.set_num_threads(common.THREADS)
    x, params, _ = common.layer_inputs(tokens, width=width, dtype="bfloat16")
    mhc_np.layer(x, params, common.identity, convention="deepseek_v4", backend="numba")
    return lambda: mhc_np.layer(x, params, common.identity, convention="deepseek_v4")


class FewTokens:
    param_names = ("tokens",)
    params = ([1, 8, 32],)

    def setup(self, tokens):
        self.layer, self.one = layer_on(tokens), layer_on(1)

    def time_layer(self, tokens):
        self.layer()

    @with_unit("times one token's")
    def track_time_over_one_token(self, tokens):
        return common.ratio_in_turn(self.layer, self.one, budget=0.02)


class Python:
    """With C = 8 the kernels take about 2 µs, and the rest is Python."""

    def setup(self):
        self.layer = layer_on(1, width=8)

    def time_layer(self):
        self.layer()


@with_unit("times that of weight @ v in BLAS")
def track_one_token():
    x, params, _ = common.layer_inputs(1)
    v = x.ravel()
    return common.ratio_in_turn(layer_on(1), lambda: params.weight @ v, budget=0.02)
