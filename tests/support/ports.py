"""A float32 port of every operation, with switches for faults. It must not import mhc_np."""

from itertools import count, permutations
from types import SimpleNamespace

import ml_dtypes
import numpy as np

F32 = np.float32
# For tests of what no size can change. They keep every kind of values and every way of calling.
ONE_SIZE = {"tokens": [16], "widths": [32]}
FEW_SIZES = {"tokens": [1, 16, 65], "widths": [32, 129]}


def bf16(array):
    return array.astype(ml_dtypes.bfloat16).astype(F32)


def tf32(array):
    return (np.ascontiguousarray(array).view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


class NumpyPort(SimpleNamespace):
    """`bug` names a planted fault. Other keywords replace fields of the convention."""

    def __init__(self, convention, bug="", sequential=False, returns_pre=False, **changes):
        fields = vars(convention) | changes
        super().__init__(**fields, bug=bug, sequential=sequential, returns_pre=returns_pre)

    def total(self, terms):
        if self.bug == "sums16":
            return terms.astype(ml_dtypes.bfloat16).cumsum(-1)[..., -1].astype(F32)
        return terms.cumsum(-1)[..., -1] if self.sequential else terms.sum(-1)

    def sinkhorn(self, z):
        z = z.astype(ml_dtypes.bfloat16 if self.bug == "sinkhorn16" else F32)
        axes, eps = (-1, -2) if self.first == "row" else (-2, -1), z.dtype.type(self.eps)
        z = z.mT if self.bug == "column_major" else z
        z = z.clip(-self.res_clamp, self.res_clamp) if self.res_clamp else z
        top = z.max(axes if self.start == "matrix_shift" else axes[0], keepdims=True)
        p = np.exp(z if self.bug == "unshifted" or self.start == "exp" else z - top)
        p = np.exp2(z - top) if self.bug == "exp2" else p
        for step in range(2 * self.iterations):
            if self.bug.startswith("stops") and step % 2 == 0:
                before, is_done = p, np.abs(p.sum(-1) - 1).max(-1)[:, None, None] < 1e-3
                is_done &= (step > 0) & (is_done.all() or self.bug == "stops_alone")
            total = p.sum(axes[step % 2], keepdims=True)
            if step == 0 and self.start == "softmax":
                p = p / total + eps
            else:
                p = (
                    p
                    / {"none": total, "add": total + eps, "max": np.maximum(total, eps)}[self.guard]
                )
            if self.bug.startswith("stops"):
                p = np.where(is_done, before, p)
        return (p.mT if self.bug == "returns_transpose" else p).astype(F32)

    def mixes(self, x, weight, inside=None, eps=None):
        v = x.astype(F32).reshape(len(x), weight.shape[1])
        summed = v[:, : v.shape[1] // 2] if self.bug == "half_the_squares" else v
        if self.bug == "norm_tail":
            summed = x.astype(F32)[..., : x.shape[-1] // 8 * 8].reshape(
                len(x), x.shape[1] * (x.shape[-1] // 8 * 8)
            )
        mean = self.total(summed * summed)[:, None] if summed.size else 0 * v[:, :1]
        mean = mean / F32(x.shape[-1] if self.bug == "divides_by_width" else v.shape[1])
        if self.bug == "batch_norm" and len(x):
            mean = mean.mean()
        eps = F32(self.norm_eps if eps is None else eps)
        inside = self.norm_eps_inside if inside is None else inside
        r = np.sqrt(mean + eps) if inside else np.sqrt(mean) + eps
        if self.bug == "zero_by_zero":
            r = r * (mean / mean)
        weight = bf16(weight) if self.bug == "weight16" else weight
        v, weight = (tf32(v), tf32(weight)) if self.bug == "tf32" else (v, weight)
        if self.sequential and len(v):
            distinct = {token.tobytes(): token for token in v}  # a large call repeats a few
            dots = {key: self.total(token * weight).copy() for key, token in distinct.items()}
            return np.array([dots[token.tobytes()] for token in v]) / r
        return v @ weight.T / r

    def residual_of(self, z, n):
        if self.residual == "identity":
            return np.tile(np.eye(n, dtype=F32), (len(z), 1, 1))
        if self.residual == "permutations":
            e = np.exp(z - z.max(-1, keepdims=True))
            matrices = np.eye(n, dtype=F32)[list(permutations(range(n)))]
            return np.einsum("tk,kij->tij", e / e.sum(-1, keepdims=True), matrices)
        return self.sinkhorn(z.reshape(-1, n, n))

    def gate(self, z):
        return 1 / (
            1 + np.exp(-(z.clip(-self.gate_clamp, self.gate_clamp) if self.gate_clamp else z))
        )

    def split_sinkhorn(self, mixes, bias, scale, n=4):
        parts = [slice(0, n), slice(n, 2 * n), slice(2 * n, None)]
        if self.bug == "pre_res_post":
            parts = [slice(0, n), slice(-n, None), slice(n, -n)]
        scale = scale[[0, 2, 1]] if self.bug == "scale_order" else np.resize(scale, 3)
        pre, post, res = (
            s * mixes[:, p].astype(F32) + bias[p] for s, p in zip(scale, parts, strict=True)
        )
        h_pre = self.gate(pre) + F32(self.pre_eps)
        h_post = F32(self.post_scale) * self.gate(post) + F32(
            1e-6 if self.bug == "post_eps" else self.post_eps
        )
        h = h_pre, h_post, self.residual_of(res, n)
        return tuple(map(bf16, h)) if self.bug == "coefficients16" else h

    def out(self, array, like):
        if self.bug == "truncates":
            array = (array.view(np.uint32) & np.uint32(0xFFFF0000)).view(F32)
        if self.bug == "token_tail":
            array[len(array) // 8 * 8 :] = np.nan
        if self.bug == "channel_tail":
            array[..., array.shape[-1] // 4 * 4 :] = 0
        return array.astype(like.dtype)

    def aggregate(self, x, h_pre):
        if self.bug == "sums16":
            return self.out(self.total(x.astype(F32).mT * h_pre[:, None, :]), x)
        return self.out(sum(h_pre[:, j, None] * x[:, j].astype(F32) for j in range(x.shape[1])), x)

    def layer_pre(self, x, weight, bias, scale, previous_pre=None):
        h_pre, h_post, h_res = self.split_sinkhorn(self.mixes(x, weight), bias, scale, x.shape[1])
        u = self.aggregate(x, previous_pre if self.pre_lag else h_pre)
        return (u, h_post, h_res, h_pre) if self.returns_pre else (u, h_post, h_res)

    def layer_post(self, x, y, h_post, h_res):
        if self.bug == "strides":
            h_post = np.lib.stride_tricks.as_strided(h_post, h_post.shape, (4 * h_post.shape[1], 4))
        mixed = (h_res.mT if self.transpose else h_res) @ x.astype(F32)
        added = h_post[..., None] * y.astype(F32)[:, None]
        if self.bug == "mixes_in_16":
            mixed, added = bf16(mixed), bf16(added)
        if self.bug == "mutates":
            y *= 2
        return self.out(mixed + added, x)

    def layer(self, x, y, *params):
        u, h_post, h_res, *h_pre = self.layer_pre(x, *params)
        return u, self.layer_post(x, y, h_post, h_res), *h_pre

    def head(self, x, weight, bias, scale):
        z = scale * self.mixes(x, weight, self.head_eps_inside, self.head_norm_eps) + bias
        pre_eps = self.pre_eps if self.head_pre_eps is None else self.head_pre_eps
        return self.aggregate(x, self.gate(z) + F32(pre_eps))

    def project_simplex(self, logits):
        s = logits.astype(F32)
        s = s if self.bug == "unshifted" else s - s.max(-1, keepdims=True)
        if self.bug == "softmax":
            return np.exp(s) / np.exp(s).sum(-1, keepdims=True)
        ordered = -np.sort(-s)
        thresholds = (ordered.cumsum(-1) - 1) / np.arange(1, s.shape[-1] + 1, dtype=F32)
        size = (ordered > thresholds).sum(-1, keepdims=True)
        size = np.maximum(size - (self.bug == "one_too_few"), 1)
        return np.maximum(s - np.take_along_axis(thresholds, size - 1, -1), 0)

    def sinkhorn_backward(self, grad, z):
        """The implicit gradient: of the limit, at the matrix that the iterations reached."""
        p = self.sinkhorn(z).astype(float)
        n, weighted = p.shape[-1], p * grad
        system = np.block(
            [[np.eye(n) * p.sum(-1)[..., None], p], [p.mT, np.eye(n) * p.sum(-2)[..., None]]]
        )
        sums = np.concatenate([weighted.sum(-1), weighted.sum(-2)], -1)[..., None]
        duals = np.linalg.pinv(np.nan_to_num(system), 1e-10) @ sums
        return (p * (grad - duals[:, :n] - duals[:, n:].mT)).astype(F32)


def racing(fn, size):
    calls = count()

    def raced(*args):
        out = fn(*args)
        if out.size:
            out.flat[next(calls) * 7 % out.size] *= 1 + size
        return out

    return raced


def refusing(fn, tokens):
    def picky(*args):
        if len(args[0]) in tokens:
            raise RuntimeError("unsupported shape")
        return fn(*args)

    return picky


def off_by(fn, position, size, noisy=False):
    def wrong(*args):
        outputs = list(fn(*args))
        out = outputs[position]
        pattern = np.sign(np.sin(1e4 * out.astype(float))) if noisy else 1
        outputs[position] = (out * (1 + size * pattern)).astype(out.dtype)
        return outputs

    return wrong
