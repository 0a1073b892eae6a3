"""One table of the differentiable operations, from which the general tests are driven."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import mhc_np
from mhc_np import relatives

BACKENDS = ["numpy", "numba"]
# Those with the usual n² res logits, a shift along the first axis and no clamp. VARIANTS has the
# others.
WITHOUT_LAG = {
    name: replace(c, pre_lag=False)
    for name, c in mhc_np.CONVENTIONS.items()
    if name not in ("hy4", "magi2", "mhc_lite", "motif3", "xing4")
}
# The named ones, and the combinations of fields that none of them has.
CONVENTIONS = WITHOUT_LAG | {
    "unconstrained": mhc_np.Convention(residual="unconstrained", post_scale=1.5),
    "shift_add": mhc_np.Convention(guard="add", eps=1e-2, iterations=3, first="column"),
    "softmax_max": mhc_np.Convention(start="softmax", guard="max", eps=0.3, iterations=2),
    "softmax_unguarded": mhc_np.Convention(start="softmax", eps=1e-3, iterations=1),
    "large_floor": mhc_np.Convention(guard="max", eps=1.2, norm_eps=0.5, norm_eps_inside=False),
    "magi2": mhc_np.CONVENTIONS["magi2"],
    "matrix_shift_max": mhc_np.Convention(start="matrix_shift", guard="max", eps=0.1, iterations=3),
}


class Blend:
    """A user's constraint with n logits: each stream keeps a part, and takes the rest from all."""

    def logit_count(self, n):
        return n

    def forward(self, z, n):
        kept = 1 / (1 + np.exp(-z[:, :, None]))
        return kept * np.eye(n) + (1 - kept) / n

    def backward(self, grad, z, n):
        slope = 1 / (1 + np.exp(-z)) / (1 + np.exp(z))
        return slope * (grad * (np.eye(n) - 1 / n)).sum(-1)


VARIANTS = {
    "hy4": mhc_np.CONVENTIONS["hy4"],
    "mhc_lite": mhc_np.CONVENTIONS["mhc_lite"],
    "motif3": mhc_np.CONVENTIONS["motif3"],
    "xing4": mhc_np.CONVENTIONS["xing4"],
    "birkhoff": mhc_np.Convention(residual="birkhoff", transpose=True),
    "blend": mhc_np.Convention(residual=Blend(), post_eps=0.1),
    "exp_add": mhc_np.Convention(start="exp", guard="add", eps=1e-2, iterations=3),
    "exp_max": mhc_np.Convention(start="exp", guard="max", eps=0.3, first="column"),
    "clamped": mhc_np.Convention(res_clamp=3, gate_clamp=2, exit="head"),
    "res_clamped": mhc_np.Convention(res_clamp=3, residual="permutations"),
    "head_eps_outside": mhc_np.Convention(
        exit="head", head_eps_inside=False, norm_eps=0.1, head_norm_eps=0.3, head_pre_eps=0.05
    ),
}


def res_logits(n, rules):
    if not isinstance(rules.residual, str):
        return rules.residual.logit_count(n)
    return {"identity": 0, "permutations": math.factorial(n)}.get(rules.residual, n * n)


@dataclass
class Inputs:
    """Seeded random arguments. Logits of deviation 4 leave Sinkhorn unconverged."""

    leading: tuple = (3,)
    n: int = 4
    width: int = 5
    dtype: type = np.float64
    deviation: float = 4.0
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    convention: mhc_np.Convention = mhc_np.CONVENTIONS["plain"]  # decides the number of logits

    @property
    def m(self):
        return 2 * self.n + res_logits(self.n, self.convention)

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
        m, length = self.m, self.n * self.width
        return mhc_np.LayerParams(
            self.normal((m, length), self.compute_type, length**-0.5),
            self.normal(m, self.compute_type, self.deviation),
            np.array([0.7, 0.4, 1.3] if m > 2 * self.n else [0.7, 0.4], self.compute_type),
        )

    def head(self):
        weight, bias, _ = self.params()
        return mhc_np.HeadParams(weight[: self.n], bias[: self.n], np.array([0.8], bias.dtype))

    def history(self, states=3):
        return [self.y() for _ in range(states)]

    def shared(self, *shape):
        return self.normal(shape, self.compute_type)

    def static_params(self):
        return mhc_np.LayerParams(None, self.params().bias, None)


@dataclass(frozen=True)
class Op:
    name: str
    arguments: Callable[[Inputs], tuple]
    forward: Callable
    backward: Callable  # returns one gradient for each argument
    options: tuple = ("convention", "backend")
    layers: int = 0  # whole layers in a chain: each rounds 16-bit streams and adds its own error
    has_tokens: bool = True
    uses_blas: bool = False  # whose bits depend on the batch

    def bind(self, **options):
        """Forward and backward with those of `options` that the operation takes."""
        taken = {name: value for name, value in options.items() if name in self.options}
        return (
            lambda *args: self.forward(*args, **taken),
            lambda grad, *args: self.backward(grad, *args, **taken),
        )


def public(name, arguments, variant="", options=("convention", "backend"), **fixed):
    module = relatives if name in relatives.__all__ else mhc_np

    def forward(*args, **taken):
        return getattr(module, name)(*args, **taken | fixed)

    def backward(*args, **taken):
        return getattr(module, f"{name}_backward")(*args, **taken | fixed)

    return Op(f"{name}-{variant}" if variant else name, arguments, forward, backward, options)


def with_blas(*args, **fixed):
    return replace(public(*args, options=BACKEND, **fixed), uses_blas=True)


def tanh_vjp(u):
    y = np.tanh(u)
    return y, lambda grad_y: (grad_y * (1 - y * y), "the sublayer's own")


def tanh(u):
    return tanh_vjp(u)[0]


def layer(x, params, **options):
    return mhc_np.layer(x, params, tanh, **options)


def layer_backward(grad, x, params, **options):
    return mhc_np.layer_vjp(x, params, tanh_vjp, **options)[1](grad)[:2]


def lagged(function):
    def call(*args, convention="plain", **options):
        rules = replace(mhc_np.CONVENTIONS.get(convention, convention), pre_lag=True)
        return function(*args[:-1], previous_pre=args[-1], convention=rules, **options)

    return call


def post_arguments(i):
    return i.x(), i.y(), i.coefficients(i.n), i.coefficients(i.n, i.n)


LAYER_OPS = [
    public("sinkhorn", lambda i: (i.logits(i.n, i.n),)),
    public("compute_logits", lambda i: (i.x(), i.params())),
    public("compute_logits", lambda i: (i.x(), i.static_params()), "static"),
    public("constrain", lambda i: (i.logits(i.m),)),
    public("aggregate", lambda i: (i.x(), i.coefficients(i.n)), options=("backend",)),
    public("layer_pre", lambda i: (i.x(), i.params())),
    public("layer_pre", lambda i: (i.x(), i.static_params()), "static"),
    Op(
        "layer_pre-lagged",
        lambda i: (i.x(), i.params(), i.coefficients(i.n)),
        lagged(mhc_np.layer_pre),
        lagged(mhc_np.layer_pre_backward),
    ),
    public("layer_post", post_arguments),
    replace(public("layer_post_pre", lambda i: (*post_arguments(i), i.params())), layers=1),
    Op("layer", lambda i: (i.x(), i.params()), layer, layer_backward, layers=1),
    Op("layer-static", lambda i: (i.x(), i.static_params()), layer, layer_backward, layers=1),
]


def stack_op(name):
    def split(layers, head=None):
        return {"layers": layers, "head": head, "convention": name}

    def arguments(i):
        head = (i.head(),) if mhc_np.CONVENTIONS[name].exit == "head" else ()
        return i.y(), [i.params(), i.static_params(), i.params()], *head

    def forward(h, *params, **options):
        return mhc_np.stack(h, fs=[tanh] * 3, **split(*params), **options)

    def backward(grad, h, *params, **options):
        _, pullback = mhc_np.stack_vjp(h, f_vjps=[tanh_vjp] * 3, **split(*params), **options)
        grad_h, grad_layers, _, grad_head = pullback(grad)
        return grad_h, grad_layers, grad_head

    return Op(f"stack-{name}", arguments, forward, backward, ("backend",), layers=3)


def per_sample(i):
    return i.history(), i.shared(*(*i.leading, i.width)[:1], 3)


def per_token(i):
    return i.history(), i.coefficients(3)


def cube_of_logits(i):
    return (i.normal((i.n, i.n, 3), i.dtype, i.deviation),)


def stack_streams(x, layers, previous_pre, **options):
    lag = {"previous_pre": previous_pre, "convention": "deepseek_v41"}
    return mhc_np.stack_streams(x, layers, [tanh] * 2, **lag, **options)


def stack_streams_backward(grad, x, layers, previous_pre, **options):
    lag = {"previous_pre": previous_pre, "convention": "deepseek_v41"}
    _, pullback = mhc_np.stack_streams_vjp(x, layers, [tanh_vjp] * 2, **lag, **options)
    grad_x, grad_layers, _, grad_previous = pullback(grad)
    return grad_x, grad_layers, grad_previous


BACKEND = ("backend",)
STACK_OPS = [
    public("expand", lambda i: (i.y(),), options=(), n=3),
    public("collapse", lambda i: (i.x(),), "mean", convention="glm5"),
    public("collapse", lambda i: (i.x(), i.head()), "head", convention="megatron_dev"),
    *map(stack_op, ["plain", "deepseek_v4", "deepseek_v41"]),
    Op(
        "stack_streams",
        lambda i: (i.x(), [i.params(), i.params()], i.coefficients(i.n)),
        stack_streams,
        stack_streams_backward,
        BACKEND,
        layers=2,
    ),
]
PROJECTION_OPS = [
    *(
        public(
            name, lambda i: (i.logits(i.n + 2),), method, BACKEND, temperature=6.0, method=method
        )
        for name, methods in [
            ("project_simplex", ["euclidean", "softmax"]),
            ("project_identity_preserving", ["clamp", "euclidean", "softmax"]),
        ]
        for method in methods
    ),
    public(
        "project_doubly_stochastic", lambda i: (i.logits(i.n, i.n),), "", BACKEND, temperature=0.7
    ),
    public("project_birkhoff", lambda i: (i.logits(i.n, i.n),), "", BACKEND, temperature=1.5),
    replace(
        public("project_matrix_mixing", cube_of_logits, "", BACKEND, temperature=0.7),
        has_tokens=False,
    ),
]
HISTORY_OPS = [
    public("mix_history", lambda i: (i.history(), i.shared(3)), "shared", BACKEND),
    public("mix_history", per_sample, "per_sample", BACKEND),
    public("mix_history", per_token, "per_token", BACKEND),
    public(
        "history_skip", lambda i: (i.y(), i.history(4), i.shared(3)), "", BACKEND, temperature=4
    ),
    public(
        "history_skip",
        lambda i: (i.y(), i.history(3), i.shared(4)),
        "identity",
        BACKEND,
        constraint="identity",
        temperature=4,
    ),
    public(
        "history_skip",
        lambda i: (i.y(), *per_sample(i)),
        "per_sample",
        BACKEND,
        temperature=4,
    ),
    # These two have tests of their own on the kernels: C × C weights are too slow at every width.
    public(
        "history_skip",
        lambda i: (i.y(), i.history(2), i.shared(i.width, i.width, 3)),
        "matrix",
        (),
        constraint="matrix",
    ),
    public(
        "mix_history_matrix", lambda i: (i.history(), i.shared(i.width, i.width, 3)), options=()
    ),
]


def gated(i, rank=3):
    length = i.n * i.width
    shapes = (length,), (rank, length), (length, rank), (i.n, length)
    deviations = 0.5, i.deviation * length**-0.5, 1, i.deviation * length**-0.5
    arrays = (i.normal(a, i.compute_type, b) for a, b in zip(shapes, deviations, strict=True))
    return relatives.GatedParams(*arrays)


def tanh_params(i):
    weight = i.normal((i.n + 2, i.width), i.compute_type, i.width**-0.5)
    return relatives.TanhParams(weight, i.shared(i.n + 2, i.n), i.shared(3))


def attention(i):
    return i.history(), i.normal(i.width, i.compute_type, i.deviation * i.width**-0.5)


RELATIVE_OPS = [
    with_blas("gated_pre", lambda i: (i.x(), gated(i)), eps=0.1),
    with_blas("gated_pre", lambda i: (i.x(), gated(i)._replace(inject=None)), "exit", eps=0.1),
    public("tanh_pre", lambda i: (i.x(), tanh_params(i)), "", BACKEND, eps=0.1),
    public("attend_history", lambda i: (*attention(i), i.shared(i.width)), "", BACKEND, eps=0.1),
    public(
        "attend_history", attention, "normed", BACKEND, eps=0.1, score_scale=0.4, mix_normed=True
    ),
]
OPS = [*LAYER_OPS, *STACK_OPS, *PROJECTION_OPS, *HISTORY_OPS, *RELATIVE_OPS]
CUDA_OPS = [
    op
    for op in OPS
    if op in (*LAYER_OPS, *STACK_OPS) or op.name.startswith(("mix_history-", "project_doubly"))
    if "backend" in op.options
]
