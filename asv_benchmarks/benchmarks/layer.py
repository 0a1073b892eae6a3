"""The time of Sinkhorn, of the layer and of each of its steps. Unless varied: 2048 × 4 × 4096."""

import mhc_np

from . import common, formulas
from .common import BACKENDS, Passes, Timed, normal

USUAL = {"tokens": 2048, "width": 4096, "backend": "numba"}
CHANGES = {
    **{name: {"convention": name} for name in ("deepseek_v4", "hy4", "magi2", "mhc_lite")},
    "bfloat16": {"dtype": "bfloat16"},
    "C = 7168": {"width": 7168},
    "20,480 tokens": {"tokens": 20480},
}


class Sinkhorn(Passes):
    param_names = ("backend", "n", "dtype", "convention")
    params = (BACKENDS, [2, 4, 8], ["float32", "float64"], ["plain", "deepseek_v4"])

    def make(self, backend, n, dtype, convention):
        if backend == "numpy" and (n, dtype, convention) != (4, "float32", "plain"):
            raise NotImplementedError
        z = normal(65536, n, n, dtype=dtype)
        return common.passes("sinkhorn", z, 2 * z, backend=backend, convention=convention)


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


class Steps(Passes):
    param_names = ("operation", "backend", "dtype")
    params = (
        [
            "compute_logits",
            "constrain",
            "aggregate",
            "layer_pre",
            "layer_post",
            "layer_post_pre",
            "collapse",
            "layer",
        ],
        BACKENDS,
        ["float32", "bfloat16", "float64"],
    )

    def make(self, name, backend, dtype):
        if backend == "numpy" and dtype != "float32":
            raise NotImplementedError
        return common.operation(name, dtype=dtype, backend=backend)


class Shapes(Passes):
    param_names = ("tokens × n × C",)
    params = (
        [
            *((tokens, 4, 4096) for tokens in (1, 8, 32, 256, 2048, 20480)),
            *((2048, 4, width) for width in (64, 7168)),
            *((2048, n, 4096) for n in (2, 8)),
        ],
    )

    def make(self, shape):
        return common.operation("layer", *shape, backend="numba")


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


class DirectNumPy(Timed):
    """The yardstick: the formulas in float32, without the reference's care for range."""

    def setup(self):
        self.z, (self.x, self.parameters, _) = 2 * normal(65536, 4, 4), common.layer_inputs(2048)

    def time_sinkhorn(self):
        formulas.for_numpy().sinkhorn(self.z)

    def time_layer(self):
        formulas.for_numpy().layer(self.x, *self.parameters)
