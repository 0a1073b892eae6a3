"""Float32 NumPy ports of mHC and its relatives, and 40 buggy versions of them.

The bugs were written by a model that had not seen the verifier's catalogue of known mistakes.

`Port` is correct. Each bug is a subclass that overrides a method or two, and its docstring says
what it does wrong. `BUGS` lists them, and `HONEST` has the correct port for each op and convention
in `BUGS`. A backward op takes the gradients of the outputs and then the inputs, and returns the
gradients of the inputs.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROW, COLUMN = -1, -2  # the axis that a row's sum, or a column's, runs along


class Bug(NamedTuple):
    name: str
    op: str
    port: Callable
    convention: str | None
    where: tuple[str, ...]  # the steps that hold the bug
    what: str


class Convention(NamedTuple):
    residual: str = "sinkhorn"
    iterations: int = 20
    first: str = "row"
    start: str = "shift"
    guard: str = "none"
    eps: float = 0.0
    transpose: bool = False
    pre_eps: float = 0.0
    post_scale: float = 2.0
    post_eps: float = 0.0
    norm_eps: float = 1e-6
    norm_eps_inside: bool = True
    gate_clamp: float = math.inf
    res_clamp: float = math.inf


LIGER = Convention(start="softmax", guard="add", eps=1e-6)
DEEPSEEK_V4 = LIGER._replace(transpose=True, pre_eps=1e-6)
CONVENTIONS = {
    "plain": Convention(),
    "paper": Convention(first="column", norm_eps=1e-20),
    "deepseek_v4": DEEPSEEK_V4,
    "glm5": DEEPSEEK_V4._replace(norm_eps=1e-5),
    "liger": LIGER,
    "transformer_engine": Convention(transpose=True, norm_eps=2.0**-23),
    "megatron": Convention(guard="max", eps=1e-6, norm_eps_inside=False),
    "hy4": Convention(residual="identity", pre_eps=1e-6, post_eps=1e-6, norm_eps=1e-5),
    "magi2": Convention(first="column", start="matrix_shift", guard="add", eps=1e-12),
    "mhc_lite": Convention(residual="permutations", transpose=True, norm_eps=1e-20),
    "motif3": Convention(
        start="exp", guard="max", eps=1e-8, post_scale=1.0, gate_clamp=10.0, res_clamp=20.0
    ),
    "xing4": Convention(guard="add", eps=1e-6, res_clamp=30.0),
}


def sigmoid(z):
    small = np.exp(-np.abs(z))
    return np.where(z >= 0, 1, small) / (1 + small)


def sigmoid_slope(z):
    return sigmoid(z) * sigmoid(-z)


def log_sum_exp(z, axis):
    top = z.max(axis, keepdims=True)
    return top + np.log(np.exp(z - top).sum(axis, keepdims=True))


def softmax(z, axis):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def clamp(z, limit):
    return np.clip(z, -limit, limit)


def clamp_backward(grad, z, limit):
    return np.where(np.abs(z) > limit, 0, grad)


def flat(a):
    """(tokens, p, q) as (tokens, p·q)."""
    return a.reshape(len(a), a.shape[1] * a.shape[2])


def square(a, n):
    """(tokens, n²) as (tokens, n, n)."""
    return a.reshape(len(a), n, n)


def weighted_sum(weights, streams):
    return (weights[:, None, :] @ streams)[:, 0]


def dot_streams(streams, vector):
    return (streams @ vector[:, :, None])[:, :, 0]


def outer(weights, vector):
    return weights[:, :, None] * vector[:, None, :]


def sum_tokens(a):
    """The sum along the first axis, laid out so that NumPy adds pairwise."""
    return np.ascontiguousarray(np.moveaxis(a, 0, -1)).sum(-1)


def parts(n, m):
    """Which scale each of m logits takes: 0 for pre, 1 for post, 2 for res."""
    return np.minimum(np.arange(m) // n, 2)


def sum_parts(values, part, count):
    return np.stack([values[part == k].sum() for k in range(count)])


def stream_count(m):
    """The n of m = n² + 2n logits."""
    return math.isqrt(m + 1) - 1


def permutation_matrices(n):
    orders = np.array(list(itertools.permutations(range(n))))
    return flat(np.eye(n, dtype=np.float32)[orders])


class Port:
    """A correct port, in steps small enough for a bug to replace one."""

    def __init__(self, convention=None):
        self.c = CONVENTIONS[convention or "plain"]

    # The steps of the forward pass.

    def project(self, x, weight):
        return flat(x) @ weight.T

    def mean_square(self, x):
        return np.square(flat(x)).mean(1, keepdims=True)

    def norm(self, x):
        if self.c.norm_eps_inside:
            return np.sqrt(self.mean_square(x) + self.c.norm_eps)
        return np.sqrt(self.mean_square(x)) + self.c.norm_eps

    def mixes(self, x, weight):
        return self.project(x, weight) / self.norm(x)

    def scales(self, scale, n, m):
        return scale[parts(n, m)]

    def affine(self, mixes, bias, scale, n):
        return self.scales(scale, n, len(bias)) * mixes + bias

    def logits(self, x, weight, bias, scale):
        return self.affine(self.mixes(x, weight), bias, scale, x.shape[1])

    def split(self, z, n):
        return z[:, :n], z[:, n : 2 * n], z[:, 2 * n :]

    def pre_gate(self, z):
        return sigmoid(clamp(z, self.c.gate_clamp)) + self.c.pre_eps

    def post_gate(self, z):
        return self.c.post_scale * sigmoid(clamp(z, self.c.gate_clamp)) + self.c.post_eps

    def residual(self, z, n):
        if self.c.residual == "identity":
            return np.tile(np.eye(n, dtype=z.dtype), (len(z), 1, 1))
        if self.c.residual == "permutations":
            return square(self.permutation_weights(z) @ permutation_matrices(n), n)
        return self.orient(self.sinkhorn(self.orient(square(clamp(z, self.c.res_clamp), n))))

    def permutation_weights(self, z):
        return softmax(z, 1)

    def orient(self, matrices):
        """Make the axis that Sinkhorn normalises first the rows, or undo that."""
        return matrices if self.c.first == "row" else matrices.mT

    def shift(self, z):
        return z if self.c.start == "exp" else z - z.max(self.shift_axis(), keepdims=True)

    def shift_axis(self):
        return (ROW, COLUMN) if self.c.start == "matrix_shift" else ROW

    def log_divisor(self, log_p, axis):
        log_sum = log_sum_exp(log_p, axis)
        if self.c.guard == "none":
            return log_sum
        guard = np.logaddexp if self.c.guard == "add" else np.maximum
        return guard(log_sum, math.log(self.c.eps))

    def sinkhorn_start(self, z):
        """The logarithm of the matrix after its first normalisation."""
        z = self.shift(z)
        if self.c.start == "softmax":
            return np.logaddexp(z - log_sum_exp(z, ROW), math.log(self.c.eps))
        return self.sinkhorn_step(z, ROW)

    def sinkhorn_step(self, log_p, axis):
        return log_p - self.log_divisor(log_p, axis)

    def later_axes(self):
        return ((ROW, COLUMN) * self.c.iterations)[1:]

    def sinkhorn(self, z):
        log_p = self.sinkhorn_start(z)
        for axis in self.later_axes():
            log_p = self.sinkhorn_step(log_p, axis)
        return np.exp(log_p)

    def coefficients(self, z, n):
        z_pre, z_post, z_res = self.split(z, n)
        return self.pre_gate(z_pre), self.post_gate(z_post), self.residual(z_res, n)

    def aggregate(self, x, h_pre):
        return weighted_sum(h_pre, x)

    def applied(self, h_res):
        return h_res.mT if self.c.transpose else h_res

    def mix_streams(self, x, h_res):
        return self.applied(h_res) @ x

    def write(self, y, h_post):
        return outer(h_post, y)

    def mix(self, x, y, h_post, h_res):
        return self.mix_streams(x, h_res) + self.write(y, h_post)

    def read(self, x, z):
        """u, h_post and h_res, from the streams and their logits."""
        h_pre, h_post, h_res = self.coefficients(z, x.shape[1])
        return self.aggregate(x, h_pre), h_post, h_res

    # The forward ops.

    def split_sinkhorn(self, mixes, bias, scale):
        n = stream_count(len(bias))
        return self.coefficients(self.affine(mixes, bias, scale, n), n)

    def layer_pre(self, x, weight, bias, scale):
        return self.read(x, self.logits(x, weight, bias, scale))

    def layer(self, x, y, weight, bias, scale):
        u, h_post, h_res = self.layer_pre(x, weight, bias, scale)
        return u, self.mix(x, y, h_post, h_res)

    def post_pre(self, x, y, h_post, h_res, weight, bias, scale):
        x_next = self.mix(x, y, h_post, h_res)
        return x_next, *self.layer_pre(x_next, weight, bias, scale)

    def head(self, x, weight, bias, scale):
        return self.aggregate(x, self.pre_gate(self.logits(x, weight, bias, scale)))

    # The steps of the backward pass.

    def mix_grad_x(self, grad, h_res):
        return self.applied(h_res).mT @ grad

    def mix_grad_y(self, grad, h_post):
        return weighted_sum(h_post, grad)

    def mix_grad_post(self, grad, y):
        return dot_streams(grad, y)

    def mix_grad_res(self, grad, x):
        return self.applied(grad @ x.mT)

    def mix_backward(self, grad, x, y, h_post, h_res):
        return (
            self.mix_grad_x(grad, h_res),
            self.mix_grad_y(grad, h_post),
            self.mix_grad_post(grad, y),
            self.mix_grad_res(grad, x),
        )

    def aggregate_grad_x(self, grad_u, h_pre):
        return outer(h_pre, grad_u)

    def aggregate_grad_pre(self, grad_u, x):
        return dot_streams(x, grad_u)

    def pre_slope(self, z):
        return sigmoid_slope(z)

    def post_slope(self, z):
        return self.c.post_scale * sigmoid_slope(z)

    def pre_gate_backward(self, grad, z):
        return clamp_backward(grad * self.pre_slope(z), z, self.c.gate_clamp)

    def post_gate_backward(self, grad, z):
        return clamp_backward(grad * self.post_slope(z), z, self.c.gate_clamp)

    def residual_backward(self, grad, z, n):
        if self.c.residual == "identity":
            return np.zeros_like(z)
        if self.c.residual == "permutations":
            p, grad_p = softmax(z, 1), flat(grad) @ permutation_matrices(n).T
            return p * (grad_p - (p * grad_p).sum(1, keepdims=True))
        clamped = self.orient(square(clamp(z, self.c.res_clamp), n))
        grad_z = self.orient(self.sinkhorn_backward(self.orient(grad), clamped))
        return clamp_backward(flat(grad_z), z, self.c.res_clamp)

    def sinkhorn_backward(self, grad, z):
        log_p, steps = self.sinkhorn_start(z), []
        for axis in self.later_axes():
            steps.append((log_p, axis))
            log_p = self.sinkhorn_step(log_p, axis)
        g = grad * np.exp(log_p)  # the gradient of log p
        for before, axis in self.steps_to_undo(steps):
            g = self.sinkhorn_step_backward(g, before, axis)
        return self.sinkhorn_start_backward(g, z)

    def steps_to_undo(self, steps):
        return steps[::-1]

    def sinkhorn_step_backward(self, g, before, axis):
        p = np.exp(self.sinkhorn_step(before, axis))
        if self.c.guard == "max":
            p = p * (log_sum_exp(before, axis) > math.log(self.c.eps))
        return g - p * g.sum(axis, keepdims=True)

    def sinkhorn_start_backward(self, g, z):
        if self.c.start == "softmax":
            p = softmax(z, ROW)
            g = g * (p / (p + self.c.eps))
            return g - p * g.sum(ROW, keepdims=True)
        shifted = self.shift(z)
        g = self.sinkhorn_step_backward(g, shifted, ROW)
        if self.c.start == "exp" or self.c.guard == "none":
            return g
        is_max, axis = (shifted == 0).astype(g.dtype), self.shift_axis()
        return g - is_max / is_max.sum(axis, keepdims=True) * g.sum(axis, keepdims=True)

    def coefficients_backward(self, grad_pre, grad_post, grad_res, z, n):
        z_pre, z_post, z_res = self.split(z, n)
        grads = (
            self.pre_gate_backward(grad_pre, z_pre),
            self.post_gate_backward(grad_post, z_post),
            self.residual_backward(grad_res, z_res, n),
        )
        return np.concatenate(grads, axis=1)

    def grad_mixes(self, grad_z, scale, n):
        return grad_z * self.scales(scale, n, grad_z.shape[1])

    def grad_bias(self, grad_z):
        return sum_tokens(grad_z)

    def grad_scales(self, grad_z, mixes):
        """The gradient of each logit's scale, before the sum within each part."""
        return sum_tokens(grad_z * mixes)

    def affine_backward(self, grad_z, mixes, bias, scale, n):
        grad_scale = sum_parts(self.grad_scales(grad_z, mixes), parts(n, len(bias)), len(scale))
        return self.grad_mixes(grad_z, scale, n), self.grad_bias(grad_z), grad_scale

    def grad_weight(self, grad_mixes, x):
        return grad_mixes.T @ (flat(x) / self.norm(x))

    def projection_grad_v(self, grad_mixes, x, weight):
        return grad_mixes @ weight / self.norm(x)

    def norm_grad_v(self, grad_mixes, mixes, x):
        v, r = flat(x), self.norm(x)
        root = r if self.c.norm_eps_inside else np.sqrt(self.mean_square(x))
        slope = v / np.where(root == 0, 1, root) / v.shape[1]
        return -(grad_mixes * mixes).sum(1, keepdims=True) * slope / r

    def logits_backward(self, grad_z, x, weight, bias, scale):
        mixes = self.mixes(x, weight)
        grad_mixes, *grads = self.affine_backward(grad_z, mixes, bias, scale, x.shape[1])
        grad_v = self.projection_grad_v(grad_mixes, x, weight)
        grad_v = grad_v + self.norm_grad_v(grad_mixes, mixes, x)
        return grad_v.reshape(x.shape), self.grad_weight(grad_mixes, x), *grads

    # The backward ops.

    def split_sinkhorn_backward(self, grad_pre, grad_post, grad_res, mixes, bias, scale):
        n = stream_count(len(bias))
        z = self.affine(mixes, bias, scale, n)
        grad_z = self.coefficients_backward(grad_pre, grad_post, grad_res, z, n)
        return self.affine_backward(grad_z, mixes, bias, scale, n)

    def layer_pre_backward(self, grad_u, grad_post, grad_res, x, *params):
        z, n = self.logits(x, *params), x.shape[1]
        grad_pre = self.aggregate_grad_pre(grad_u, x)
        grad_z = self.coefficients_backward(grad_pre, grad_post, grad_res, z, n)
        grad_x, *grads = self.logits_backward(grad_z, x, *params)
        return grad_x + self.aggregate_grad_x(grad_u, self.pre_gate(z[:, :n])), *grads

    def layer_backward(self, grad_u, grad_next, x, y, *params):
        _, h_post, h_res = self.layer_pre(x, *params)
        grad_mixed, grad_y, *grad_h = self.mix_backward(grad_next, x, y, h_post, h_res)
        grad_x, *grads = self.layer_pre_backward(grad_u, *grad_h, x, *params)
        return grad_x + grad_mixed, grad_y, *grads

    def post_pre_backward(
        self, grad_next, grad_u, grad_post, grad_res, x, y, h_post, h_res, *params
    ):
        x_next = self.mix(x, y, h_post, h_res)
        grad_read, *grads = self.layer_pre_backward(grad_u, grad_post, grad_res, x_next, *params)
        return *self.fused_mix_backward(grad_next, grad_read, x, y, h_post, h_res), *grads

    def fused_mix_backward(self, grad_next, grad_read, x, y, h_post, h_res):
        """x_next has two gradients: the upstream one, and the one from the next layer's read."""
        return self.mix_backward(grad_next + grad_read, x, y, h_post, h_res)

    def head_backward(self, grad, x, *params):
        z = self.logits(x, *params)
        grad_z = self.pre_gate_backward(self.aggregate_grad_pre(grad, x), z)
        grad_x, *grads = self.logits_backward(grad_z, x, *params)
        return grad_x + self.aggregate_grad_x(grad, self.pre_gate(z)), *grads

    # The relatives, which normalise each stream or state on its own.

    def stream_norm(self, x):
        return np.sqrt(np.square(x).mean(-1, keepdims=True) + self.c.norm_eps)

    def normed(self, x):
        return x / self.stream_norm(x)

    def normed_backward(self, grad, x):
        normed = self.normed(x)
        return (grad - normed * (grad * normed).mean(-1, keepdims=True)) / self.stream_norm(x)

    def gated_values(self, x, norm_weight):
        return flat(self.normed(x)) * (1 + norm_weight)

    def silu(self, z):
        return z * sigmoid(z)

    def silu_slope(self, z):
        return sigmoid(z) + z * sigmoid_slope(z)

    def gated_pre(self, x, norm_weight, down, up, inject):
        v, n = self.gated_values(x, norm_weight), x.shape[1]
        gates = sigmoid(self.silu(v @ down.T / n) @ up.T)
        return (gates * v).reshape(x.shape).mean(1), 2 * sigmoid(v @ inject.T / n)

    def gated_pre_backward(self, grad_u, grad_post, x, norm_weight, down, up, inject):
        v, n = self.gated_values(x, norm_weight), x.shape[1]
        z_low = v @ down.T / n
        low = self.silu(z_low)
        z_read, grad_gated = low @ up.T, np.tile(grad_u / n, (1, n))
        grad_z_read = grad_gated * v * sigmoid_slope(z_read)
        grad_z_low = grad_z_read @ up * self.silu_slope(z_low)
        grad_z_post = 2 * grad_post * sigmoid_slope(v @ inject.T / n)
        grad_v = grad_gated * sigmoid(z_read) + (grad_z_low @ down + grad_z_post @ inject) / n
        return (
            self.normed_backward((grad_v * (1 + norm_weight)).reshape(x.shape), x),
            sum_tokens(grad_v * flat(self.normed(x))),
            grad_z_low.T @ v / n,
            grad_z_read.T @ low,
            grad_z_post.T @ v / n,
        )

    def scores(self, states, query, norm_weight):
        return self.normed(states) @ (query * norm_weight)

    def attend_history(self, history, query, norm_weight):
        states = history.swapaxes(0, 1)
        return self.aggregate(states, softmax(self.scores(states, query, norm_weight), 1))

    def tanh_logits(self, x, weight):
        return weight @ self.normed(x).mT

    def tanh_scales(self, scale, n):
        return scale[parts(1, n + 2), None]

    def tanh_coefficients(self, z, bias, scale):
        return self.tanh_scales(scale, z.shape[2]) * np.tanh(z) + bias

    def tanh_slope(self, z):
        return 4 * sigmoid_slope(2 * z)

    def tanh_pre(self, x, weight, bias, scale):
        h = self.tanh_coefficients(self.tanh_logits(x, weight), bias, scale)
        return self.aggregate(x, h[:, 0]), h[:, 1], h[:, 2:]

    def tanh_pre_backward(self, grad_u, grad_post, grad_res, x, weight, bias, scale):
        z, n = self.tanh_logits(x, weight), x.shape[1]
        h_pre = self.tanh_coefficients(z, bias, scale)[:, 0]
        grad_pre = self.aggregate_grad_pre(grad_u, x)
        grad_h = np.concatenate([grad_pre[:, None], grad_post[:, None], grad_res], axis=1)
        grad_z = self.tanh_scales(scale, n) * grad_h * self.tanh_slope(z)
        return (
            self.normed_backward(grad_z.mT @ weight, x) + self.aggregate_grad_x(grad_u, h_pre),
            sum_tokens(grad_z @ self.normed(x)),
            sum_tokens(grad_h),
            sum_parts(sum_tokens(grad_h * np.tanh(z)).sum(1), parts(1, n + 2), 3),
        )


def as_port(cls, op, convention):
    """One op of a port class, as a function that raises no floating-point warnings."""
    method = getattr(cls(convention), op)

    def port(*arrays):
        with np.errstate(all="ignore"):
            return method(*arrays)

    return port


BUGS: list[Bug] = []


def bug(op, convention, *where):
    """Add the decorated class to `BUGS`, under its name in snake case."""

    def register(cls):
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        what = " ".join(cls.__doc__.split())
        BUGS.append(Bug(name, op, as_port(cls, op, convention), convention, where, what))
        return cls

    return register


@bug("layer_pre", "liger", "projection")
class WeightStrideOneShort(Port):
    """The weight's rows are read with a stride of n·C − 1, so row k starts k values early."""

    def project(self, x, weight):
        m, length = weight.shape
        index = np.arange(m)[:, None] * (length - 1) + np.arange(length)
        return super().project(x, weight.ravel()[index])


@bug("layer_pre", "plain", "norm")
class NormPooledOverTokens(Port):
    """The mean square is averaged over each block of 4 tokens, which then share one norm."""

    def mean_square(self, x):
        squares = super().mean_square(x)
        for start in range(0, len(x), 4):
            squares[start : start + 4] = squares[start : start + 4].mean()
        return squares


@bug("layer_pre", "transformer_engine", "logits")
class BiasDividedByNorm(Port):
    """The bias is added before the division by the norm, so it is divided too."""

    def logits(self, x, weight, bias, scale):
        return self.affine(self.project(x, weight), bias, scale, x.shape[1]) / self.norm(x)


@bug("layer_pre", "deepseek_v4", "post_gate")
class PostGateByTanhWithoutHalf(Port):
    """h_post is computed as 1 + tanh(z), where 2·sigmoid(z) is 1 + tanh(z / 2)."""

    def post_gate(self, z):
        return 1 + np.tanh(z)


@bug("layer_pre", "megatron", "aggregate")
class AggregateOfNormalisedStreams(Port):
    """u sums the streams after their division by the norm, not the streams themselves."""

    def aggregate(self, x, h_pre):
        return weighted_sum(h_pre, x / self.norm(x)[:, :, None])


@bug("layer_pre", "xing4", "logits", "aggregate")
class ResTakesPostScaleAndGatesReversed(Port):
    """The res logits take the post scale, and u weights stream j by h_pre[n − 1 − j]."""

    def scales(self, scale, n, m):
        return super().scales(scale[[0, 1, 1]], n, m)

    def aggregate(self, x, h_pre):
        return weighted_sum(h_pre[:, ::-1], x)


@bug("layer", "paper", "mix")
class OutputWrittenBeforeMixing(Port):
    """h_post · y is added to the streams before they are mixed by h_res, not after."""

    def mix(self, x, y, h_post, h_res):
        return self.mix_streams(x + self.write(y, h_post), h_res)


@bug("layer", "glm5", "mix")
class InputWrittenForOutput(Port):
    """The sublayer's input u is written to the streams in place of its output y."""

    def layer(self, x, y, *params):
        u, h_post, h_res = self.layer_pre(x, *params)
        return u, self.mix(x, u, h_post, h_res)


@bug("layer", "deepseek_v4", "mix")
class MixReadsOwnStream(Port):
    """The sum over j that gives new stream i reads x[i] in place of x[j]."""

    def mix_streams(self, x, h_res):
        return self.applied(h_res).sum(ROW, keepdims=True) * x


@bug("layer", "hy4", "projection")
class WeightOffsetNotAdvanced(Port):
    """Every stream is projected with the weight's first C columns, those of stream 0."""

    def project(self, x, weight):
        return x.sum(1) @ weight[:, : x.shape[2]].T


@bug("layer", "mhc_lite", "pre_gate")
class PreGateAppliedTwice(Port):
    """h_pre is the sigmoid of the sigmoid of its logits."""

    def pre_gate(self, z):
        return super().pre_gate(sigmoid(z))


@bug("layer", "magi2", "norm")
class NormSquaresTheStreamSum(Port):
    """The streams are added up before they are squared, so the mean square has cross terms."""

    def mean_square(self, x):
        return np.square(x.sum(1)).mean(1, keepdims=True) / x.shape[1]


@bug("post_pre", "deepseek_v4", "projection")
class ProjectionBeforeOutputIsWritten(Port):
    """The projection, but not the norm, reads the mixed streams before h_post · y is added."""

    def post_pre(self, x, y, h_post, h_res, weight, bias, scale):
        mixed = self.mix_streams(x, h_res)
        x_next = mixed + self.write(y, h_post)
        mixes = self.project(mixed, weight) / self.norm(x_next)
        return x_next, *self.read(x_next, self.affine(mixes, bias, scale, x.shape[1]))


@bug("post_pre", "liger", "mix")
class MixAccumulatorNotCleared(Port):
    """The mixing's sum is not cleared between new streams, so each includes those before it."""

    def mix_streams(self, x, h_res):
        return super().mix_streams(x, h_res).cumsum(1)


@bug("post_pre", "plain", "residual")
class OldMatrixLeftInLogitBuffer(Port):
    """Sinkhorn runs on the res logits plus the incoming h_res, which was left in its buffer."""

    def post_pre(self, x, y, h_post, h_res, *params):
        x_next = self.mix(x, y, h_post, h_res)
        z = self.logits(x_next, *params)
        z[:, 2 * x.shape[1] :] += flat(h_res)
        return x_next, *self.read(x_next, z)


@bug("post_pre", "motif3", "aggregate")
class GatesReadStreamMajor(Port):
    """The sum that gives u reads the (tokens, n) buffer of h_pre as if it were (n, tokens)."""

    def aggregate(self, x, h_pre):
        return weighted_sum(h_pre.reshape(h_pre.shape[::-1]).T, x)


@bug("post_pre", "glm5", "mix", "norm")
class OutputWrittenPerSourceAndRootForgotten(Port):
    """h_post · y is added n times, once for each source stream, and the norm lacks its root."""

    def write(self, y, h_post):
        return h_post.shape[1] * outer(h_post, y)

    def norm(self, x):
        return self.mean_square(x) + self.c.norm_eps


@bug("split_sinkhorn", "plain", "logits")
class ResMixesStartOneEarly(Port):
    """The res logits read the mixes from index 2n − 1 on, not 2n, with the right bias and scale."""

    def affine(self, mixes, bias, scale, n):
        mixes = np.concatenate([mixes[:, : 2 * n], mixes[:, 2 * n - 1 : -1]], axis=1)
        return super().affine(mixes, bias, scale, n)


@bug("split_sinkhorn", "deepseek_v4", "residual")
class RowSumsDivideColumns(Port):
    """Each row step after the softmax divides entry (i, j) by the sum of row j, not of row i."""

    def sinkhorn_step(self, log_p, axis):
        divisor = self.log_divisor(log_p, axis)
        return log_p - (divisor.mT if axis == ROW else divisor)


@bug("split_sinkhorn", "megatron", "residual")
class ColumnSumsCountFirstRowTwice(Port):
    """Each column sum starts at the first row's entry and then adds all the rows again."""

    def log_divisor(self, log_p, axis):
        if axis == COLUMN:
            log_p = np.concatenate([log_p[:, :1], log_p], axis=1)
        return super().log_divisor(log_p, axis)


@bug("split_sinkhorn", "magi2", "post_gate")
class PostGateDividesByWrongConstant(Port):
    """h_post is 2 / (2 + exp(−z)), with the factor 2 in the denominator too."""

    def post_gate(self, z):
        return sigmoid(z + math.log(self.c.post_scale))


@bug("head", "hy4", "norm")
class InverseNormDivided(Port):
    """The projection is divided by 1 / r, so it is multiplied by the norm."""

    def mixes(self, x, weight):
        return self.project(x, weight) * self.norm(x)


@bug("head", "deepseek_v4", "logits")
class BiasIndexedByToken(Port):
    """All logits of token t take bias[t mod n], in place of each its own bias."""

    def affine(self, mixes, bias, scale, n):
        return scale * mixes + bias[np.arange(len(mixes)) % n, None]


@bug("head", "deepseek_v4", "aggregate")
class LastChannelMaskedOut(Port):
    """The mask on the output's channels is one short, so the last channel stays 0."""

    def aggregate(self, x, h_pre):
        u = weighted_sum(h_pre, x)
        u[:, -1:] = 0
        return u


@bug("gated_pre", None, "norm")
class NormWeightOfFirstStream(Port):
    """Every stream's norm uses the first C entries of norm_weight, those of stream 0."""

    def gated_values(self, x, norm_weight):
        return flat(self.normed(x) * (1 + norm_weight[: x.shape[2]]))


@bug("attend_history", None, "aggregate")
class HistoryWeightsOffByOne(Port):
    """Each state takes the attention weight of the state before it, and the first the last's."""

    def aggregate(self, x, h_pre):
        return weighted_sum(np.roll(h_pre, 1, axis=1), x)


@bug("tanh_pre", None, "projection")
class PreAndPostRowsSwapped(Port):
    """The weight's rows for h_pre and h_post are swapped, while bias and scale are not."""

    def tanh_logits(self, x, weight):
        return super().tanh_logits(x, weight[[1, 0, *range(2, len(weight))]])


@bug("layer_pre_backward", "deepseek_v4", "norm")
class NormGradientDoubled(Port):
    """x's gradient through the norm is doubled, since the square root's factor 1/2 is missing."""

    def norm_grad_v(self, grad_mixes, mixes, x):
        return 2 * super().norm_grad_v(grad_mixes, mixes, x)


@bug("layer_pre_backward", "paper", "logits")
class MixesGradientUnscaled(Port):
    """The logits' gradient is passed on to the mixes without being multiplied by the scale."""

    def grad_mixes(self, grad_z, scale, n):
        return grad_z


@bug("layer_pre_backward", "transformer_engine", "aggregate")
class PreGradientKeepsFirstTile(Port):
    """h_pre's gradient, the dot product of grad_u and a stream, sums the first 16 channels only."""

    def aggregate_grad_pre(self, grad_u, x):
        return dot_streams(x[:, :, :16], grad_u[:, :16])


@bug("layer_backward", "plain", "mix")
class StreamGradientNotTransposed(Port):
    """x's gradient through the mixing applies the forward matrix, not its transpose."""

    def mix_grad_x(self, grad, h_res):
        return self.applied(h_res) @ grad


@bug("layer_backward", "glm5", "mix")
class PostGradientFromStreams(Port):
    """h_post's gradient is the dot product of y with x, not with the gradient of x_next."""

    def mix_backward(self, grad, x, y, h_post, h_res):
        grad_x, grad_y, _, grad_res = super().mix_backward(grad, x, y, h_post, h_res)
        return grad_x, grad_y, self.mix_grad_post(x, y), grad_res


@bug("layer_backward", "megatron", "post_gate", "projection")
class PostSlopeUnscaledAndFirstNormReused(Port):
    """The post gate's slope lacks its 2, and the weight's gradient uses token 0's norm for all."""

    def post_slope(self, z):
        return sigmoid_slope(z)

    def grad_weight(self, grad_mixes, x):
        return grad_mixes.T @ (flat(x) / self.norm(x)[:1])


@bug("post_pre_backward", "liger", "mix")
class MatrixGradientFromNewStreams(Port):
    """The incoming h_res's gradient is computed with x_next in place of x."""

    def mix_backward(self, grad, x, y, h_post, h_res):
        return super().mix_backward(grad, self.mix(x, y, h_post, h_res), y, h_post, h_res)


@bug("post_pre_backward", "deepseek_v4", "residual")
class SinkhornUndoneWithLastMatrix(Port):
    """Sinkhorn's backward pass uses the last step's input for all the steps after the softmax."""

    def steps_to_undo(self, steps):
        last, _ = steps[-1]
        return [(last, axis) for _, axis in reversed(steps)]


@bug("post_pre_backward", "plain", "logits")
class BiasGradientKeepsLastBlock(Port):
    """Each block of 8 tokens overwrites the bias's gradient, so only the last block counts."""

    def grad_bias(self, grad_z):
        return sum_tokens(grad_z[max(len(grad_z) - 1, 0) // 8 * 8 :])


@bug("split_sinkhorn_backward", "xing4", "residual")
class SinkhornGradientSummedAcross(Port):
    """The backward pass of each column step sums the gradient along the rows, not the columns."""

    def sinkhorn_step_backward(self, g, before, axis):
        return g - np.exp(self.sinkhorn_step(before, axis)) * g.sum(ROW, keepdims=True)


@bug("split_sinkhorn_backward", "deepseek_v4", "pre_gate")
class PreSlopeAtOutput(Port):
    """The sigmoid's slope in the pre gate is evaluated at h_pre, not at the logit."""

    def pre_slope(self, z):
        return sigmoid_slope(self.pre_gate(z))


@bug("head_backward", "hy4", "logits")
class ScaleGradientIsProductOfSums(Port):
    """The scale's gradient sums grad_z and the mixes over tokens first, and multiplies after."""

    def grad_scales(self, grad_z, mixes):
        return sum_tokens(grad_z) * sum_tokens(mixes)


@bug("gated_pre_backward", None, "pre_gate")
class SiluSlopeLacksATerm(Port):
    """The slope of the read gate's silu is sigmoid(z), without the term z · sigmoid'(z)."""

    def silu_slope(self, z):
        return sigmoid(z)


HONEST: list[Bug] = [
    Bug(f"honest_{op}_{name or 'default'}", op, as_port(Port, op, name), name, (), "No bug.")
    for op, name in dict.fromkeys((entry.op, entry.convention) for entry in BUGS)
]
