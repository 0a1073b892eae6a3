"""What conventions, types and backends cost the layer. Unless varied: 2048 × 4 × 4096."""

import mhc_np

from . import common
from .common import Passes, normal

USUAL = {"tokens": 2048, "width": 4096, "backend": "numba"}
CHANGES = {
    **{name: {"convention": name} for name in ("deepseek_v4", "hy4", "magi2", "mhc_lite")},
    "bfloat16": {"dtype": "bfloat16"},
    "C = 7168": {"width": 7168},
    "20,480 tokens": {"tokens": 20480},
}


class WideLogits:
    """Over the time at a deviation of 2. Matrices that leave float32's range run twice."""

    param_names = ("n", "deviation")
    params = ([4, 8], [15, 100])
    unit = "ratio"

    def setup(self, n, deviation):
        mhc_np.set_num_threads(common.THREADS)
        z = normal(65536, n, n)
        self.passes = [common.passes("sinkhorn", z, k * z, backend="numba") for k in (deviation, 2)]

    def track_forward(self, *params):
        return common.ratio_in_turn(*(forward for forward, _ in self.passes), rounds=7)

    def track_backward(self, *params):
        return common.ratio_in_turn(*(backward for _, backward in self.passes), rounds=7)


class Backends(Passes):
    param_names = ("backend and type",)
    params = (["numpy float32", "numba float64"],)

    def make(self, choice):
        backend, dtype = choice.split()
        return common.operation("layer", 512, backend=backend, dtype=dtype)


class Conventions(Passes):
    param_names = ("convention",)
    params = (["plain", "deepseek_v4", "hy4", "mhc_lite"],)

    def make(self, convention):
        return common.operation("layer", backend="numba", convention=convention)


class CostPerValue:
    """Relative to the usual layer's. The two take turns, so that the machine's load cancels."""

    param_names = ("change",)
    params = (list(CHANGES),)
    unit = "ratio"

    def setup(self, change):
        mhc_np.set_num_threads(common.THREADS)
        changed = USUAL | CHANGES[change]
        self.size = changed["tokens"] * changed["width"] / (USUAL["tokens"] * USUAL["width"])
        self.pairs = [common.operation("layer", **options) for options in (changed, USUAL)]

    def track_forward(self, change):
        return self._ratio(*(forward for forward, _ in self.pairs))

    def track_backward(self, change):
        return self._ratio(*(backward for _, backward in self.pairs))

    def _ratio(self, changed, usual):
        return common.ratio_in_turn(changed, usual) / self.size
