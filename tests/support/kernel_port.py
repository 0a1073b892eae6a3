"""A NumPy port that is built like a library of GPU kernels. No mhc_np here."""

from collections import namedtuple

import ml_dtypes
import numpy as np

BF16, F16, F32, F64 = (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)
LOG2E = 1.4426950408889634
ROW, COLUMN = (-1, -2)
Rules = namedtuple("Rules", "first start guard eps transpose pre_eps norm_eps inside lag")
RULES = {
    "plain": Rules(ROW, "shift", "none", 0, False, 0, 1e-06, True, False),
    "paper": Rules(COLUMN, "shift", "none", 0, False, 0, 1e-20, True, False),
    "deepseek_v4": Rules(ROW, "softmax", "add", 1e-06, True, 1e-06, 1e-06, True, False),
    "deepseek_v41": Rules(ROW, "softmax", "add", 1e-06, True, 1e-06, 1e-20, True, True),
    "glm5": Rules(ROW, "softmax", "add", 1e-06, True, 1e-06, 1e-05, True, False),
    "liger": Rules(ROW, "softmax", "add", 1e-06, False, 0, 1e-06, True, False),
    "transformer_engine": Rules(ROW, "shift", "none", 0, True, 0, 2.0 ** (-23), True, False),
    "megatron": Rules(ROW, "shift", "max", 1e-06, False, 0, 1e-06, False, False),
    "megatron_dev": Rules(ROW, "softmax", "add", 1e-06, True, 1e-06, 1e-06, False, False),
}


def via(a, dtype):
    """Round to `dtype` and come back."""
    return a.astype(dtype).astype(a.dtype)


def tf32(a):
    """Keep 10 bits of the mantissa, cutting off the rest as tensor cores do."""
    return (
        (np.ascontiguousarray(a, F32).view(np.uint32) & np.uint32(4294959104))
        .view(F32)
        .astype(a.dtype)
    )


def tf32_nearest(a):
    return tf32((np.ascontiguousarray(a, F32).view(np.uint32) + np.uint32(4096)).view(F32)).astype(
        a.dtype
    )


def toward_zero(a):
    """float64 to float32, cut off."""
    b = a.astype(F32)
    return np.where(np.abs(b) > np.abs(a), np.nextafter(b, F32(0)), b)


def tiles(length, size):
    return [slice(i, min(i + size, length)) for i in range(0, length, size)]


class Kernels:
    """A library of kernels, the `op_*` methods. Each flag is an honest variation or a bug."""

    BLOCK_T, BLOCK_K, BLOCK_C = (32, 256, 512)

    def __init__(self, convention, flags, options, acc=F32):
        self.rules, self.flags, self.options, self.acc = (
            RULES[convention],
            set(flags),
            options,
            acc,
        )
        self.rng = np.random.default_rng(0)
        self.workspace = {}

    def on(self, flag):
        return flag in self.flags

    def load(self, *arrays):
        if self.on("assumes_contiguous"):
            arrays = [a.ravel("K").reshape(a.shape) for a in arrays]
        return [np.array(a, self.acc, order="C") for a in arrays]

    def store(self, a, dtype):
        if self.on("truncating_store") and dtype == BF16:
            a = (a.astype(F32).view(np.uint32) & np.uint32(4294901760)).view(F32)
        return a.astype(dtype)

    def approximate(self, a):
        """A special function unit's result: the last bit is cleared."""
        if not self.on("fast_math") or a.dtype != F32:
            return a
        return (np.ascontiguousarray(a).view(np.uint32) & np.uint32(4294967294)).view(F32)

    def exp(self, a):
        if self.on("exp2_without_log2e"):
            return np.exp2(a)
        if self.on("short_log2e"):
            return np.exp2(a * 1.4427)
        if self.on("fast_math") or self.on("exp2"):
            return self.approximate(np.exp2(a * LOG2E))
        return np.exp(a)

    def divide(self, a, b):
        if self.on("fast_math") or self.on("exp2"):
            return a * self.approximate(1 / b)
        return a / b

    def sigmoid(self, z):
        if self.on("tanh_sigmoid"):
            return 0.5 * np.tanh(0.5 * z) + 0.5
        if self.on("sigmoid_exp_ratio"):
            return np.exp(z) / (1 + np.exp(z))
        return self.divide(1, 1 + self.exp(-z))

    def mma(self, a, b):
        """A matrix product of the projection, forward or backward."""
        if self.on("tf32"):
            return tf32(a) @ tf32(b)
        if self.on("tf32x3") or self.on("tf32x3_nearest"):
            cut = tf32 if self.on("tf32x3") else tf32_nearest
            a1, b1 = (cut(a), cut(b))
            return cut(a - a1) @ b1 + a1 @ cut(b - b1) + a1 @ b1
        if self.on("bf16_hi_lo"):
            hi = via(b, BF16)
            return a @ via(b - hi, BF16) + a @ hi
        return a @ b

    def channel_dots(self, a, b):
        """(T, i, C) and (T, j, C) to (T, i, j), a tile of channels at a time."""
        total = np.zeros((len(a), a.shape[1], b.shape[1]), self.acc)
        if self.on("tensor_core_accumulator"):
            for c in tiles(a.shape[-1], 16):
                total = toward_zero(total + a[..., c].astype(F64) @ b[..., c].astype(F64).mT)
            return total
        parts = tiles(a.shape[-1], self.BLOCK_C)
        for c in parts[:8] if self.on("eight_warp_reduce") else parts:
            part = a[..., c] @ b[..., c].mT
            total += via(part, BF16) if self.on("channel_partials_bf16") else part
        return total

    def over_tokens(self, count, partial):
        """Add up partial(tile of tokens), as a parameter's gradient does."""
        size = 1 if self.on("atomic_per_token") else 128
        parts = tiles(count, size) or [slice(0, 0)]
        if self.on("atomics") or self.on("atomic_per_token"):
            parts = [parts[i] for i in self.rng.permutation(len(parts))]
        if self.on("store_not_atomic_add"):
            parts = parts[-1:]
        total = 0
        for t in parts:
            part = partial(t)
            if self.on("token_partials_half"):
                part = via(part, F16)
            total = total + (via(part, BF16) if self.on("token_partials_bf16") else part)
        if self.on("padding_repeats_last_token") and count % self.BLOCK_T:
            total = total + -count % self.BLOCK_T * partial(slice(count - 1, count))
        return total

    def launch(self, out):
        """Leave at zero the tokens that a wrong grid does not reach."""
        if self.on("grid_floor") and len(out) > self.BLOCK_T:
            out[len(out) // self.BLOCK_T * self.BLOCK_T :] = 0
        if self.on("persistent_without_loop"):
            out[132 * self.BLOCK_T :] = 0
        if self.on("grid_y_limit"):
            out[65535:] = 0
        if self.on("no_kernel_launched"):
            out[:] = 0
        if self.on("race"):
            for t in tiles(len(out), self.BLOCK_T):
                if self.rng.random() < 0.005:
                    out[t, -1] = out[t, 0]
        return out

    def axes(self):
        count = (
            21
            if self.on("loop_after_first_iteration")
            else 19
            if self.on("one_iteration_short")
            else 20
        )
        axes = [self.rules.first, ROW + COLUMN - self.rules.first] * count
        return axes[:-1] if self.on("no_last_half_step") else axes

    def shift(self, z):
        top = z.max(self.rules.first, keepdims=True)
        if self.on("no_max"):
            return 0
        if self.on("max_starts_at_zero"):
            return np.maximum(top, 0)
        if self.on("max_of_tile"):
            for t in tiles(len(z), self.BLOCK_T):
                top[t] = top[t].max()
        return top

    def divisor(self, p, axis):
        total = p.sum(axis, keepdims=True)
        if self.on("one_shuffle_short") and axis == COLUMN:
            total = p + p[:, np.arange(p.shape[1]) ^ 1]
        guard, eps = (self.rules.guard, self.rules.eps)
        return (
            total + eps if guard == "add" else np.maximum(total, eps) if guard == "max" else total
        )

    def sinkhorn(self, z):
        """Return h_res, and the tape that the backward pass reads."""
        rules, axes, n = (self.rules, self.axes(), z.shape[-1])
        if self.on("log_domain"):
            for axis in axes:
                top = z.max(axis, keepdims=True)
                z = z - top
                z = z - np.log(np.exp(z).sum(axis, keepdims=True))
            return (np.exp(z), None)
        if self.on("padded_with_zero_logits"):
            z = np.pad(z, [(0, 0), (0, -n % 4), (0, -n % 4)])
        start = p = self.exp(z - self.shift(z))
        if rules.start == "softmax":
            start = self.divide(p, p.sum(axes.pop(0), keepdims=True))
            p = start if self.on("no_eps_after_softmax") else start + rules.eps
        if self.on("scaling_vectors"):
            a, b = (np.ones_like(p[:, :, :1]), np.ones_like(p[:, :1]))
            for axis in axes:
                if axis == ROW:
                    a = a / (a * (p * b).sum(ROW, keepdims=True) + rules.eps)
                else:
                    b = b / (b * (p * a).sum(COLUMN, keepdims=True) + rules.eps)
            return (a * p * b, None)
        steps = []
        for axis in axes:
            d = self.divisor(p, axis)
            p = self.divide(p, d)
            if self.on("state_in_half"):
                p = via(p, F16)
            steps.append((axis, d, p))
        return (p[:, :n, :n], (z, start, steps))

    def sinkhorn_backward(self, g, z):
        rules = self.rules
        p, (z, start, steps) = self.sinkhorn(z)
        if self.on("tape_of_16_iterations"):
            steps = steps[: len(steps) - 8]
        for k, (axis, d, q) in reversed(list(enumerate(steps))):
            if self.on("undo_steps"):
                q, p = (p, p * d)
            if self.on("tape_off_by_one") and k:
                q = steps[k - 1][2]
            live = d > rules.eps if rules.guard == "max" else True
            g = self.divide(g - live * (g * q).sum(axis, keepdims=True), d)
        if rules.start == "softmax":
            if self.on("softmax_output_has_eps"):
                start = start + rules.eps
            return start * (g - (g * start).sum(rules.first, keepdims=True))
        g = g * start
        if rules.guard == "max":
            top = z == z.max(rules.first, keepdims=True)
            g = g - top * g.sum(rules.first, keepdims=True) / top.sum(
                rules.first, keepdims=True
            ).astype(g.dtype)
        return g

    def split_count(self, tokens):
        if self.on("no_split_k"):
            return 1
        return 16 if tokens <= 64 else 8 if tokens <= 128 else 4 if tokens <= 1024 else 1

    def project(self, v, w, norm_weight=None):
        """Return dots and squares, one part for each split of K."""
        count, width = v.shape
        blocks, splits = (tiles(width, self.BLOCK_K), self.split_count(count))
        each = -(-len(blocks) // splits)
        if self.on("split_floor"):
            each = max(len(blocks) // splits, 1)
        if self.on("k_loop_skips_last_block") and len(blocks) > 1:
            blocks = blocks[:-1]
        if self.on("weight_in_bf16"):
            w = via(w, BF16)
        if norm_weight is not None:
            if self.on("norm_weight_before_statistic"):
                v = v * norm_weight
            else:
                w = w * norm_weight
        dots, squares = (
            np.zeros((splits, count, len(w)), self.acc),
            np.zeros((splits, count), self.acc),
        )
        if self.on("workspace_not_zeroed"):
            dots = self.workspace.setdefault(dots.shape, dots)
        for i, k in enumerate(blocks[: each * splits]):
            square = v[:, k] * v[:, k]
            if self.on("squares_in_bf16"):
                square = via(square, BF16)
            if self.on("squares_in_half"):
                square = via(square, F16)
            dots[i // each] += self.mma(v[:, k], w[:, k].T)
            squares[i // each] += square.sum(1)
        if self.on("tensor_core_projection"):
            dots, squares = (dots[:1] * 0, squares[:1] * 0)
            for k in tiles(width, 16):
                a = v[:, k].astype(F64)
                dots, squares = (
                    toward_zero(dots + a @ w[:, k].T),
                    toward_zero(squares + (a * a).sum(1)),
                )
        if self.on("k_tail_unmasked"):
            squares[0, :-1] += (v[1:, : -width % self.BLOCK_K] ** 2).sum(1)
        return (dots.copy(), squares)

    def reduce_splits(self, dots, squares):
        if self.on("squares_of_first_split"):
            squares = squares[:1]
        if self.on("reducer_lacks_8_splits") and len(dots) == 8:
            dots, squares = (dots[:4], squares[:4])
        return (dots.sum(0), squares.sum(0))

    def norm(self, squares, n, width, inside):
        """Return 1 / r, and the root within r."""
        count, eps = (n * width, 1e-05 if self.on("model_eps_in_norm") else self.rules.norm_eps)
        if self.on("mean_over_one_stream"):
            count = width
        if self.on("mean_over_padded_k"):
            count += -count % self.BLOCK_K
        root = np.sqrt(squares / count + (eps if inside else 0))[:, None]
        return (self.approximate(1 / (root if inside else root + eps)), root)

    def spread(self, scale, n):
        if scale.size == 1:
            return scale.reshape(1)
        return np.repeat(scale, [n, n, n * n])

    def logits(self, dots, inverse, bias, scale, n):
        s = self.spread(scale, n)
        if self.on("bias_inside_scale"):
            return s * (dots * inverse + bias)
        return s * (dots * inverse) + bias

    def constrain(self, z, n):
        eps = 0 if self.on("decode_lacks_pre_eps") and len(z) <= 16 else self.rules.pre_eps
        pre, post = (self.sigmoid(z[:, :n]) + eps, 2 * self.sigmoid(z[:, n : 2 * n]))
        if self.on("eps_on_both_gates"):
            post = 2 * (self.sigmoid(z[:, n : 2 * n]) + eps)
        return (pre, post, self.sinkhorn(z[:, 2 * n :].reshape(-1, n, n))[0])

    def constrain_backward(self, g_pre, g_post, g_res, z, n):
        pre, post = (self.sigmoid(z[:, :n]), self.sigmoid(z[:, n : 2 * n]))
        post_slope = 2 * post * (1 - post)
        if self.on("post_slope_lacks_two"):
            post_slope = post * (1 - post)
        if self.on("post_slope_from_h_post"):
            post_slope = 2 * post * (1 - 2 * post)
        g_res = self.sinkhorn_backward(g_res, z[:, 2 * n :].reshape(-1, n, n))
        return np.concatenate(
            [g_pre * pre * (1 - pre), g_post * post_slope, g_res.reshape(len(z), n * n)], 1
        )

    def statistics(self, x, w, norm_weight, dtype, inside):
        count, n, width = x.shape
        v = x.reshape(count, n * width)
        dots, squares = self.reduce_splits(*self.project(v, w, norm_weight))
        if self.on("online_norm"):
            mean = np.zeros(count, self.acc)
            for k in tiles(n * width, self.BLOCK_K):
                mean += ((v[:, k] ** 2).mean(1) - mean) * ((k.stop - k.start) / k.stop)
            squares = mean * (n * width)
        inverse, root = self.norm(squares, n, width, inside)
        if self.on("normalise_first"):
            dots = self.project(via(v * inverse, dtype), w, norm_weight)[0].sum(0) / inverse
        return (dots, inverse, root)

    def logits_backward(self, g_z, x, w, bias, scale, norm_weight, dots, inverse, root):
        """Return the gradients of x, the weight, the bias, the scale and the norm weight."""
        count, n, width = x.shape
        v, s = (x.reshape(count, n * width), self.spread(scale, n))
        p = dots * inverse
        g_p = g_z * s
        g_bias = self.over_tokens(count, lambda t: g_z[t].sum(0))
        factor = dots if self.on("scale_gradient_unnormalised") else p
        g_scale = self.over_tokens(count, lambda t: (g_z[t] * factor[t]).sum(0))
        g_scale = np.add.reduceat(g_scale, [0, n, 2 * n][: scale.size]).reshape(scale.shape)
        g_dots = g_p * inverse
        if self.on("gradient_operand_bf16"):
            g_dots = via(g_dots, BF16)
        g_w = self.over_tokens(count, lambda t: self.mma(g_dots[t].T, v[t]))
        g_norm_weight = None
        if norm_weight is not None:
            g_w, g_norm_weight = (g_w * norm_weight, (g_w * w).sum(0))
            w = w * norm_weight
        divisor = width if self.on("norm_gradient_over_one_stream") else n * width
        through_r = (
            (g_p * p).sum(1, keepdims=True) * inverse / (divisor * np.where(root > 0, root, 1))
        )
        if self.on("no_norm_gradient"):
            through_r = 0
        if self.on("norm_gradient_sign"):
            through_r = -through_r
        if self.on("separate_norm_backward"):
            through_r = (
                (self.mma(g_dots, w) * v).sum(1, keepdims=True)
                * inverse
                / (divisor * np.where(root > 0, root, 1))
            )
        return (
            (self.mma(g_dots, w) - through_r * v).reshape(x.shape),
            g_w,
            g_bias,
            g_scale,
            g_norm_weight,
        )

    def aggregate(self, x, pre, dtype):
        if self.on("coefficients_in_stream_type"):
            return via(via(pre, dtype)[..., None] * x, dtype).sum(1)
        u = np.zeros_like(x[:, 0])
        for j in range(x.shape[1]):
            u += pre[:, j, None] * x[:, j]
        return u

    def output_inverse(self, u):
        eps = self.options["output_norm_eps"]
        return self.approximate(1 / np.sqrt((u * u).mean(1, keepdims=True) + eps))

    def output_norm(self, u, weight, dtype):
        if weight is None:
            return u
        inverse = self.output_inverse(u)
        if self.on("u_staged_in_stream_type"):
            u = via(u, dtype)
        if self.on("llama_style_output_norm"):
            u = via(u, dtype)
            return via(u * self.output_inverse(u), dtype) * weight
        return u * inverse * (1 + weight if self.on("output_weight_plus_one") else weight)

    def mix(self, x, y, post, res, y_bias, dtype):
        count, n, width = x.shape
        if self.rules.transpose != self.on("transposed"):
            res = res.mT
        if y_bias is not None:
            y = y + y_bias
        if self.on("gate_of_first_token"):
            post = post[np.arange(count) // 2 * 2]
        if self.on("coefficients_in_stream_type"):
            return via(via(post, dtype)[..., None] * y[:, None], dtype) + via(
                via(res, dtype) @ x, dtype
            )
        out = x.copy() if self.on("in_place") else np.empty_like(x)
        source, chunks = (out if self.on("in_place") else x, tiles(width, self.BLOCK_C))
        for k, c in enumerate(chunks):
            y_tile = y[:, c]
            if (
                self.on("epilogue_reads_stale_buffer")
                and k == len(chunks) - 1
                and k
                and (k % 2 == 0)
            ):
                y_tile = y[:, chunks[k - 1]][:, : c.stop - c.start]
            for i in range(n):
                total = post[:, i, None] * y_tile
                for j in range(n):
                    total += res[:, i, j, None] * source[:, j, c]
                    if self.on("accumulator_in_stream_type"):
                        total = via(total, dtype)
                out[:, i, c] = total
        if self.on("vector_tail_skipped"):
            out[..., width // 8 * 8 :] = 0
        return self.launch(out)

    def mix_backward(self, g, x, y, post, res, y_bias):
        """Return the gradients of x, y, h_post, h_res and y_bias."""
        flip = self.rules.transpose
        g_x = (res if flip else res.mT) @ g
        g_y = (post[:, None] @ g)[:, 0]
        if y_bias is not None:
            y = y + y_bias
        g_res = self.channel_dots(g, x)
        if flip != self.on("grad_res_transposed"):
            g_res = g_res.mT
        g_y_bias = None if y_bias is None else self.over_tokens(len(x), lambda t: g_y[t].sum(0))
        return (g_x, g_y, self.channel_dots(g, y[:, None])[..., 0], g_res, g_y_bias)

    def extras(self, rest, lag=False):
        """Name the inputs that the convention and the options add."""
        names = ["previous_pre"] * (lag and self.rules.lag)
        names += [
            name for name in ("norm_weight", "y_bias", "output_norm_eps") if self.options.get(name)
        ]
        return dict(zip(names, self.load(*rest), strict=True))

    def pre(self, x, w, bias, scale, extra, dtype, projected=None):
        n = x.shape[1]
        source = x if projected is None else projected
        dots, inverse, _ = self.statistics(
            source, w, extra.get("norm_weight"), dtype, self.rules.inside
        )
        pre, post, res = self.constrain(self.logits(dots, inverse, bias, scale, n), n)
        u = self.aggregate(
            x, pre if self.on("lag_ignored") else extra.get("previous_pre", pre), dtype
        )
        return (
            self.store(self.output_norm(u, extra.get("output_norm_eps"), dtype), dtype),
            post,
            res,
            pre,
        )

    def pre_backward(self, g_u, g_post, g_res, x, w, bias, scale, extra, dtype):
        """Recompute the forward pass. Return the two parts of x's gradient, and the rest."""
        n, norm_weight, grads = (x.shape[1], extra.get("norm_weight"), {})
        saved = self.statistics(x, w, norm_weight, dtype, self.rules.inside)
        z = self.logits(*saved[:2], bias, scale, n)
        pre = self.sigmoid(z[:, :n]) + (
            0 if self.on("recomputed_h_pre_lacks_eps") else self.rules.pre_eps
        )
        pre = extra.get("previous_pre", pre)
        if "output_norm_eps" in extra:
            u = self.aggregate(x, pre, dtype)
            if self.on("saved_u_in_stream_type"):
                u = via(u, dtype)
            inverse = self.output_inverse(u)
            unit, upstream = (u * inverse, g_u)
            grads["grad_output_norm_weight"] = self.over_tokens(
                len(x), lambda t: (upstream[t] * unit[t]).sum(0)
            ).astype(dtype)
            g_u = g_u * extra["output_norm_eps"]
            if not self.on("output_norm_gradient_lacks_mean"):
                g_u = g_u - unit * (g_u * unit).mean(1, keepdims=True)
            g_u = g_u * inverse
        g_pre = self.channel_dots(x, g_u[:, None])[..., 0]
        if "previous_pre" in extra:
            grads["grad_previous_pre"], g_pre = (g_pre, np.zeros_like(g_pre))
        g_z = self.constrain_backward(g_pre, g_post, g_res, z, n)
        g_x, *rest = self.logits_backward(g_z, x, w, bias, scale, norm_weight, *saved)
        grads |= zip(
            ("grad_weight", "grad_bias", "grad_scale", "grad_norm_weight"), rest, strict=False
        )
        return (
            [pre[..., None] * g_u[:, None], g_x],
            {k: g for k, g in grads.items() if g is not None},
        )

    def add_parts(self, parts, dtype):
        """Add the parts of the streams' gradient: in registers, or as autograd does."""
        total = 0
        for part in parts:
            total = (
                via(total + via(part, dtype), dtype)
                if self.on("autograd_adds_parts")
                else total + part
            )
        return total

    def op_sinkhorn(self, z):
        return self.launch(self.sinkhorn(*self.load(z))[0]).astype(z.dtype)

    def op_sinkhorn_backward(self, g, z):
        return self.sinkhorn_backward(*self.load(g, z)).astype(z.dtype)

    def op_projection(self, x, w):
        return self.project(*self.load(x.reshape(len(x), w.shape[1]), w))

    def op_layer_pre(self, x, w, bias, scale, *rest):
        return self.pre(*self.load(x, w, bias, scale), self.extras(rest, lag=True), x.dtype)

    def op_layer_pre_backward(self, g_u, g_post, g_res, x, w, bias, scale, *rest):
        loaded = self.load(g_u, g_post, g_res, x, w, bias, scale)
        parts, grads = self.pre_backward(*loaded, self.extras(rest, lag=True), x.dtype)
        return {"grad_x": self.store(self.add_parts(parts, x.dtype), x.dtype), **grads}

    def op_head(self, x, w, bias, scale, *rest):
        dtype, extra, (x, w, bias, scale) = (
            x.dtype,
            self.extras(rest),
            self.load(x, w, bias, scale),
        )
        dots, inverse, _ = self.statistics(x, w, extra.get("norm_weight"), dtype, True)
        pre = self.sigmoid(self.logits(dots, inverse, bias, scale, x.shape[1]))
        pre = pre + self.rules.pre_eps
        return self.store(
            self.output_norm(self.aggregate(x, pre, dtype), extra.get("output_norm_eps"), dtype),
            dtype,
        )

    def op_layer_post(self, x, y, post, res, *rest):
        return self.store(
            self.mix(*self.load(x, y, post, res), self.extras(rest).get("y_bias"), x.dtype), x.dtype
        )

    def op_layer_post_backward(self, g, x, y, post, res, *rest):
        g_x, g_y, *others = self.mix_backward(
            *self.load(g, x, y, post, res), self.extras(rest).get("y_bias")
        )
        return (
            self.store(g_x, x.dtype),
            self.store(g_y, x.dtype),
            *(a for a in others if a is not None),
        )

    def op_layer(self, x, y, w, bias, scale, *rest):
        dtype, extra, (x, y, w, bias, scale) = (
            x.dtype,
            self.extras(rest, lag=True),
            self.load(x, y, w, bias, scale),
        )
        u, post, res, pre = self.pre(x, w, bias, scale, extra, dtype)
        return (u, self.store(self.mix(x, y, post, res, extra.get("y_bias"), dtype), dtype), pre)

    def op_layer_backward(self, g_u, g, x, y, w, bias, scale, *rest):
        dtype, extra = (x.dtype, self.extras(rest, lag=True))
        g_u, g, x, y, w, bias, scale = self.load(g_u, g, x, y, w, bias, scale)
        _, post, res, _ = self.pre(x, w, bias, scale, extra, dtype)
        g_x, g_y, g_post, g_res, g_y_bias = self.mix_backward(
            g, x, y, post, res, extra.get("y_bias")
        )
        parts, grads = self.pre_backward(g_u, g_post, g_res, x, w, bias, scale, extra, dtype)
        if g_y_bias is not None:
            grads["grad_y_bias"] = g_y_bias
        return {
            "grad_x": self.store(self.add_parts([g_x, *parts], dtype), dtype),
            "grad_y": self.store(g_y, dtype),
            **grads,
        }

    def op_post_pre(self, x, y, post, res, w, bias, scale, *rest):
        dtype, extra = (x.dtype, self.extras(rest, lag=True))
        x, y, post, res, w, bias, scale = self.load(x, y, post, res, w, bias, scale)
        exact = self.mix(x, y, post, res, extra.get("y_bias"), dtype)
        stored = self.store(exact, dtype)
        read = projected = stored.astype(self.acc)
        if self.on("projection_before_rounding"):
            projected = exact
        if self.on("projection_of_old_streams"):
            projected = x
        if self.on("projection_before_y"):
            projected = self.mix(x, 0 * y, post, res, None, dtype)
        if self.on("aggregate_of_old_streams"):
            read = x
        u, next_post, next_res, next_pre = self.pre(read, w, bias, scale, extra, dtype, projected)
        return (stored, u, next_post, next_res, next_pre)

    def op_post_pre_backward(self, g, g_u, g_post, g_res, x, y, post, res, w, bias, scale, *rest):
        dtype, extra = (x.dtype, self.extras(rest, lag=True))
        g, g_u, g_post, g_res, x, y, post, res, w, bias, scale = self.load(
            g, g_u, g_post, g_res, x, y, post, res, w, bias, scale
        )
        x_next = self.mix(x, y, post, res, extra.get("y_bias"), dtype)
        if not self.on("projection_before_rounding"):
            x_next = via(x_next, dtype)
        parts, grads = self.pre_backward(g_u, g_post, g_res, x_next, w, bias, scale, extra, dtype)
        total = self.add_parts([g, *parts], dtype)
        source = x_next if self.on("grad_res_from_x_next") else x
        g_x, g_y, g_post, g_res, g_y_bias = self.mix_backward(
            total, source, y, post, res, extra.get("y_bias")
        )
        if self.on("coefficient_gradients_lack_projection"):
            g_post, g_res = self.mix_backward(g + parts[0], x, y, post, res, extra.get("y_bias"))[
                2:4
            ]
        if g_y_bias is not None:
            grads["grad_y_bias"] = g_y_bias
        return {
            "grad_x": self.store(g_x, dtype),
            "grad_y": self.store(g_y, dtype),
            "grad_h_post": g_post,
            "grad_h_res": g_res,
            **grads,
        }
