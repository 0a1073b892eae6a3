"""One table of the differentiable operations, from which the general tests are driven."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import mhc_np

BACKENDS = ["numpy", "numba"]
WITHOUT_LAG = {name: replace(c, pre_lag=False) for name, c in mhc_np.CONVENTIONS.items()}
# The named ones, and the combinations of fields that none of them has.
CONVENTIONS = WITHOUT_LAG | {
    "unconstrained": mhc_np.Convention(residual="unconstrained", post_scale=1.5),
    "shift_add": mhc_np.Convention(guard="add", eps=1e-2, iterations=3, first="column"),
    "softmax_max": mhc_np.Convention(start="softmax", guard="max", eps=0.3, iterations=2),
    "softmax_unguarded": mhc_np.Convention(start="softmax", eps=1e-3, iterations=1),
    "large_floor": mhc_np.Convention(guard="max", eps=1.2, norm_eps=0.5, norm_eps_inside=False),
}


@dataclass
class Inputs:
    """Seeded random arguments. Logits of deviation 4 leave Sinkhorn unconverged."""

    leading: tuple = (3,)
    n: int = 4
    width: int = 5
    dtype: type = np.float64
    deviation: float = 4.0
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def compute_type(self):
        return np.float64 if self.dtype == np.float64 else np.float32

    def normal(self, shape, dtype, deviation=1.0):
        return (deviation * self.rng.standard_normal(shape)).astype(dtype)

    def x(self):
        return self.normal((*self.leading, self.n, self.width), self.dtype)

    def y(self):
        return self.normal((*self.leading, self.width), self.dtype)

    def coefficients(self, *shape):
        return self.normal((*self.leading, *shape), self.compute_type)

    def logits(self, *shape):
        return self.normal((*self.leading, *shape), self.dtype, self.deviation)

    def params(self):
        m, length = self.n * (self.n + 2), self.n * self.width
        return mhc_np.LayerParams(
            self.normal((m, length), self.compute_type, length**-0.5),
            self.normal(m, self.compute_type, self.deviation),
            np.array([0.7, 0.4, 1.3], self.compute_type),
        )

    def static_params(self):
        return mhc_np.LayerParams(None, self.params().bias, None)


@dataclass(frozen=True)
class Op:
    name: str
    arguments: Callable[[Inputs], tuple]
    forward: Callable
    backward: Callable  # returns one gradient for each argument
    options: tuple = ("convention", "backend")
    composite: bool = False  # a chain of operations, each of which rounds 16-bit streams

    def bind(self, **options):
        """Forward and backward with those of `options` that the operation takes."""
        taken = {name: value for name, value in options.items() if name in self.options}
        return (
            lambda *args: self.forward(*args, **taken),
            lambda grad, *args: self.backward(grad, *args, **taken),
        )


def public(name, arguments, variant="", options=("convention", "backend"), **fixed):
    def forward(*args, **taken):
        return getattr(mhc_np, name)(*args, **fixed, **taken)

    def backward(*args, **taken):
        return getattr(mhc_np, f"{name}_backward")(*args, **fixed, **taken)

    return Op(f"{name}-{variant}" if variant else name, arguments, forward, backward, options)


def tanh_vjp(u):
    y = np.tanh(u)
    return y, lambda grad_y: (grad_y * (1 - y * y), "the sublayer's own")


def layer(x, params, **options):
    return mhc_np.layer(x, params, np.tanh, **options)


def layer_backward(grad, x, params, **options):
    return mhc_np.layer_vjp(x, params, tanh_vjp, **options)[1](grad)[:2]


def lagged(function):
    def call(*args, convention="plain", **options):
        rules = replace(mhc_np.CONVENTIONS.get(convention, convention), pre_lag=True)
        return function(*args[:-1], previous_pre=args[-1], convention=rules, **options)

    return call


LAYER_OPS = [
    public("sinkhorn", lambda i: (i.logits(i.n, i.n),)),
    public("compute_logits", lambda i: (i.x(), i.params())),
    public("compute_logits", lambda i: (i.x(), i.static_params()), "static"),
    public("constrain", lambda i: (i.logits(i.n * (i.n + 2)),)),
    public("aggregate", lambda i: (i.x(), i.coefficients(i.n)), options=("backend",)),
    public("layer_pre", lambda i: (i.x(), i.params())),
    public("layer_pre", lambda i: (i.x(), i.static_params()), "static"),
    Op(
        "layer_pre-lagged",
        lambda i: (i.x(), i.params(), i.coefficients(i.n)),
        lagged(mhc_np.layer_pre),
        lagged(mhc_np.layer_pre_backward),
    ),
    public("layer_post", lambda i: (i.x(), i.y(), i.coefficients(i.n), i.coefficients(i.n, i.n))),
    Op("layer", lambda i: (i.x(), i.params()), layer, layer_backward, composite=True),
    Op("layer-static", lambda i: (i.x(), i.static_params()), layer, layer_backward, composite=True),
]
OPS = [*LAYER_OPS]
