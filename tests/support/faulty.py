"""The planted faults: what the verifier must call each, and words that its message must hold."""
# ruff: noqa: E501  (the table reads best with one port to a line)

from typing import NamedTuple

import numpy as np

from mhc_np import CONVENTIONS
from support.ports import NumpyPort, off_by, racing, refusing
from support.wrappers import (
    caching,
    ignoring_strides,
    on_input,
    on_result,
    one_buffer,
    where_size,
    zero_from,
)


class Planted(NamedTuple):
    faults: str
    op: str
    changes: dict
    words: str = ""
    convention: str = "deepseek_v4"
    wrap: object = None
    strict: bool = False

    def port(self):
        fn = getattr(NumpyPort(CONVENTIONS[self.convention], **self.changes), self.op)
        return self.wrap(fn) if self.wrap else fn

    @property
    def needs_sizes(self):
        return not {"size", "tail", "raised", "unknown", "missing_output"}.isdisjoint(
            self.faults.split()
        )

    @property
    def id(self):
        return "-".join([self.faults.replace(" ", "+"), self.op, *map(str, self.changes.values())])


PLANTED = [
    Planted("transposed", "layer_pre", {"bug": "returns_transpose"}, "returned transposed"),
    Planted("transposed", "layer_post", {"transpose": False}, "mixed by h_res itself"),
    Planted("transposed", "layer", {"transpose": True}, "the transpose of h_res", "plain"),
    Planted("transposed", "sinkhorn", {"bug": "column_major"}, "column by column"),
    Planted("iterations", "layer_pre", {"iterations": 19}, "matches 19 Sinkhorn"),
    Planted("iterations", "layer", {"iterations": 19}, "matches 19 Sinkhorn"),
    Planted("iterations", "sinkhorn", {"iterations": 37}, "matches 37 Sinkhorn", "plain"),
    Planted("iterations", "sinkhorn", {"iterations": 500}, "matches 500 Sinkhorn"),
    Planted("order", "layer", {"first": "column"}, "columns first", "plain"),
    Planted("order", "split_sinkhorn", {"first": "row"}, "rows first", "paper"),
    Planted("sinkhorn_eps", "layer", {"eps": 0}, "has no eps"),
    Planted("sinkhorn_eps", "sinkhorn", {"eps": 3.7e-5}, "eps 3.7e-05"),
    Planted("sinkhorn_eps", "layer_pre", {"guard": "max"}, "Sinkhorn has eps 1e-06, added after the first softmax and a floor"),
    Planted("sinkhorn_eps", "sinkhorn", {"guard": "add", "eps": 1e-9}, "1e-09, added to the sums", "plain"),
    Planted("pre_eps", "layer_pre", {"pre_eps": 0}, "h_pre has 0 added"),
    Planted("pre_eps", "head", {"pre_eps": 0}, "h_pre has 0 added"),
    Planted("pre_eps", "layer", {"bug": "post_eps"}, "h_post has 1e-06 added"),
    Planted("post_scale", "layer", {"post_scale": 1}, "is 1·sigmoid"),
    Planted("post_scale", "layer_pre", {"post_scale": 1.37}, "is 1.37·sigmoid"),
    Planted("norm_eps", "layer", {"norm_eps": 1e-6}, "has eps 1e-06 inside", "glm5"),
    Planted("norm_eps", "layer_pre", {"norm_eps": 2.5e-8}, "has eps 2.5e-08 inside"),
    Planted("norm_eps", "layer_pre", {"norm_eps": 1e-6}, "has eps 1e-06 inside", "deepseek_v41"),
    Planted("norm_divisor", "layer", {"bug": "divides_by_width"}, "4 times"),
    Planted("norm_divisor", "layer_pre", {"bug": "half_the_squares"}, "cut into 2 parts"),
    Planted("split_order", "layer", {"bug": "pre_res_post"}, "bias is read as pre, res, post"),
    Planted("split_order", "split_sinkhorn", {"bug": "scale_order"}, "scale is read as pre, res, post"),
    Planted("pre_lag", "layer_pre", {"pre_lag": False}, "own h_pre", "deepseek_v41"),
    Planted("low_precision", "layer", {"bug": "coefficients16"}, "h_res to bfloat16"),
    Planted("low_precision", "layer_pre", {"bug": "weight16"}, "weight to bfloat16"),
    Planted("low_precision", "layer_pre", {"bug": "tf32"}, '"tf32"'),
    Planted("low_precision", "aggregate", {"bug": "sums16"}, "errors of u"),
    Planted("low_precision", "sinkhorn", {"bug": "sinkhorn16"}, "about 8 good bits"),
    Planted("overflow", "layer_pre", {"bug": "unshifted"}, "range of exp"),
    Planted("overflow", "layer", {"bug": "zero_by_zero"}, "all-zero token"),
    Planted("implicit_gradient", "sinkhorn_backward", {}, "the limit", "plain"),
    Planted("softmax", "project_simplex", {"bug": "softmax"}, "'softmax'"),
    Planted("tail", "layer", {"bug": "token_tail"}, "tokens after the last multiple of 8"),
    Planted("tail", "layer_post", {"bug": "channel_tail"}, "channels after the last multiple of 4"),
    Planted("tail", "layer_pre", {"bug": "norm_tail"}, "multiple of"),
    Planted("strides", "layer_post", {"bug": "strides"}),
    Planted("batch_dependent", "layer_pre", {"bug": "batch_norm"}),
    Planted("nondeterministic", "layer_post", {}, wrap=lambda fn: racing(fn, 0.1)),
    Planted("mutates_input", "layer_post", {"bug": "mutates"}, "y is changed"),
    Planted("raised", "aggregate", {}, 'unsupported shape, in "tokens_3"', wrap=lambda fn: refusing(fn, [3])),
    Planted("unknown", "layer_pre", {}, "h_res is wrong", wrap=lambda fn: off_by(fn, 2, 1e-4)),
    Planted("unknown", "split_sinkhorn", {}, "h_post is wrong", wrap=lambda fn: off_by(fn, 1, 1e-4, True)),
    Planted("size", "aggregate", {}, 'starts at token 2048', wrap=zero_from(2048)),
    Planted("size", "layer_post", {}, "where C ≥ 5120", wrap=zero_from(5000, -1)),
    Planted("size", "aggregate", {}, "where tokens is a multiple of 512", wrap=where_size(lambda t, n, c: t % 512 == 0)),
    Planted("size", "aggregate", {}, "where tokens · C ≥", wrap=where_size(lambda t, n, c: t * c > 10**6)),
    Planted("size", "head", {}, "where tokens ≥ 2", wrap=where_size(lambda t, n, c: t > 1, lambda a: a[:, ::-1] * 1.5)),
    Planted("size", "sinkhorn", {}, "where tokens = 1", wrap=where_size(lambda t, n, c: t == 1)),
    Planted("clamp", "layer_pre", {"res_clamp": 20}, "res logits to ±20"),
    Planted("clamp", "split_sinkhorn", {"gate_clamp": 15}, "pre logits and the post logits to ±15"),
    Planted("clamp", "aggregate", {}, "x to ±655", wrap=on_input(0, lambda x: x.astype("f4").clip(-65504, 65504))),
    Planted("clamp", "aggregate", {}, "h_pre for 0 below 1e-05", wrap=on_input(1, lambda h: h * (h > 1e-5))),
    Planted("weight_layout", "head", {}, "(n·C, m)", wrap=on_input(1, lambda w: w.reshape(w.shape[::-1]).T)),
    Planted("missing_parameter", "head", {}, "scale were 1", wrap=on_input(3, np.ones_like)),
    Planted("missing_parameter", "layer_pre", {}, "no bias", wrap=on_input(2, np.zeros_like)),
    Planted("head", "head", {}, "the sum of", wrap=on_result(lambda _, x, *p: x.astype("f4").sum(1))),
    Planted("temperature", "layer_pre", {"bug": "exp2"}, "temperature 1.44"),
    Planted("early_stop", "sinkhorn", {"bug": "stops_together"}, "stops once"),
    Planted("early_stop", "layer_pre", {"bug": "stops_alone"}, "stops once"),
    Planted("threshold", "project_simplex", {"bug": "one_too_few"}, "and not to 1"),
    Planted("zero_gradient", "sinkhorn_backward", {}, wrap=on_result(lambda g, *_: 0 * g)),
    Planted("state", "aggregate", {}, "reuses a buffer", wrap=lambda fn: one_buffer()(fn)),
    Planted("state", "head", {}, "new values in them", wrap=caching(1, id)),
    Planted("state", "head", {}, "weight of an earlier call", wrap=caching(1, np.shape)),
    Planted("strides", "head", {}, "when weight is", wrap=ignoring_strides(1)),
    Planted("batch_dependent", "aggregate", {}, "NaN", wrap=on_result(lambda u, x, h: u.astype("f4") + 0 * h.sum())),
    Planted("shape", "aggregate", {}, "expected u of shape", wrap=on_result(lambda u, *_: u[:1, :3])),
    Planted("dtype", "aggregate", {}, "u is float64", wrap=lambda fn: lambda *a: fn(*a).astype(float), strict=True),
    Planted("missing_output", "aggregate", {}, "in other cases", wrap=lambda fn: lambda x, h: {} if len(x) == 3 else fn(x, h)),
    Planted("unknown", "layer_pre", {}, '"negative_scales"', wrap=on_input(3, np.abs)),
    Planted("unknown", "layer_post", {}, '"signed_coefficients"', wrap=on_input(3, np.abs)),
    Planted("unknown", "aggregate", {}, "u is wrong", wrap=on_input(1, lambda h: h * 0.999)),
    Planted("iterations transposed", "layer", {"iterations": 10, "transpose": False}, "matches 10"),
    Planted("order iterations", "layer_pre", {"first": "column", "iterations": 7}, "matches 7"),
    Planted("norm_eps post_scale", "layer", {"norm_eps": 1e-4, "post_scale": 1}, "0.0001"),
    Planted("iterations sinkhorn_eps", "sinkhorn", {"iterations": 21, "eps": 1e-8}, "1e-08"),
    Planted("iterations overflow", "sinkhorn", {"iterations": 5, "bug": "unshifted"}, "matches 5"),
    Planted("post_scale tail", "layer", {"post_scale": 1, "bug": "token_tail"}),
    Planted("iterations unknown", "layer_pre", {"iterations": 19}, "u is wrong", wrap=lambda fn: off_by(fn, 0, 0.05, True)),
    Planted("pre_eps transposed", "layer", {"pre_eps": 0, "transpose": False}, "the convention liger"),
]  # fmt: skip
