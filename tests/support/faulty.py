"""The planted faults: what the verifier must call each, and a number that its message must hold."""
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
    number: str = ""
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
    Planted("transposed", "layer_pre", {"bug": "returns_transpose"}),
    Planted("transposed", "layer_post", {"transpose": False}),
    Planted("transposed", "layer", {"transpose": True}, convention="plain"),
    Planted("transposed", "sinkhorn", {"bug": "column_major"}),
    Planted("iterations", "layer_pre", {"iterations": 19}, "19"),
    Planted("iterations", "layer", {"iterations": 19}, "19"),
    Planted("iterations", "sinkhorn", {"iterations": 37}, "37", "plain"),
    Planted("iterations", "sinkhorn", {"iterations": 500}, "500"),
    Planted("order", "layer", {"first": "column"}, convention="plain"),
    Planted("order", "split_sinkhorn", {"first": "row"}, convention="paper"),
    Planted("sinkhorn_eps", "layer", {"eps": 0}),
    Planted("sinkhorn_eps", "sinkhorn", {"eps": 3.7e-5}, "3.7e-05"),
    Planted("sinkhorn_eps", "layer_pre", {"guard": "max"}, "1e-06"),
    Planted("sinkhorn_eps", "sinkhorn", {"guard": "add", "eps": 1e-9}, "1e-09", "plain"),
    Planted("pre_eps", "layer_pre", {"pre_eps": 0}, "0"),
    Planted("pre_eps", "head", {"pre_eps": 0}, "0"),
    Planted("pre_eps", "layer", {"bug": "post_eps"}, "1e-06"),
    Planted("post_scale", "layer", {"post_scale": 1}, "1"),
    Planted("post_scale", "layer_pre", {"post_scale": 1.37}, "1.37"),
    Planted("norm_eps", "layer", {"norm_eps": 1e-6}, "1e-06", "glm5"),
    Planted("norm_eps", "layer_pre", {"norm_eps": 2.5e-8}, "2.5e-08"),
    Planted("norm_eps", "layer_pre", {"norm_eps": 1e-6}, "1e-06", "deepseek_v41"),
    Planted("norm_divisor", "layer", {"bug": "divides_by_width"}, "4"),
    Planted("norm_divisor", "layer_pre", {"bug": "half_the_squares"}, "2"),
    Planted("split_order", "layer", {"bug": "pre_res_post"}),
    Planted("split_order", "split_sinkhorn", {"bug": "scale_order"}),
    Planted("pre_lag", "layer_pre", {"pre_lag": False}, convention="deepseek_v41"),
    Planted("low_precision", "layer", {"bug": "coefficients16"}),
    Planted("low_precision", "layer_pre", {"bug": "weight16"}),
    Planted("low_precision", "layer_pre", {"bug": "tf32"}),
    Planted("low_precision", "aggregate", {"bug": "sums16"}),
    Planted("low_precision", "sinkhorn", {"bug": "sinkhorn16"}, "8"),
    Planted("overflow", "layer_pre", {"bug": "unshifted"}),
    Planted("overflow", "layer", {"bug": "zero_by_zero"}),
    Planted("implicit_gradient", "sinkhorn_backward", {}, convention="plain"),
    Planted("softmax", "project_simplex", {"bug": "softmax"}),
    Planted("tail", "layer", {"bug": "token_tail"}, "8"),
    Planted("tail", "layer_post", {"bug": "channel_tail"}, "4"),
    Planted("tail", "layer_pre", {"bug": "norm_tail"}),
    Planted("strides", "layer_post", {"bug": "strides"}),
    Planted("batch_dependent", "layer_pre", {"bug": "batch_norm"}),
    Planted("nondeterministic", "layer_post", {}, wrap=lambda fn: racing(fn, 0.1)),
    Planted("mutates_input", "layer_post", {"bug": "mutates"}),
    Planted("raised", "aggregate", {}, wrap=lambda fn: refusing(fn, [3])),
    Planted("unknown", "layer_pre", {}, wrap=lambda fn: off_by(fn, 2, 1e-4)),
    Planted("unknown", "split_sinkhorn", {}, wrap=lambda fn: off_by(fn, 1, 1e-4, True)),
    Planted("size", "aggregate", {}, "2048", wrap=zero_from(2048)),
    Planted("size", "layer_post", {}, "5120", wrap=zero_from(5000, -1)),
    Planted("size", "aggregate", {}, "512", wrap=where_size(lambda t, n, c: t % 512 == 0)),
    Planted("size", "aggregate", {}, wrap=where_size(lambda t, n, c: t * c > 10**6)),
    Planted("size", "head", {}, "2", wrap=where_size(lambda t, n, c: t > 1, lambda a: a[:, ::-1] * 1.5)),
    Planted("size", "sinkhorn", {}, wrap=where_size(lambda t, n, c: t == 1)),
    Planted("clamp", "layer_pre", {"res_clamp": 20}, "20"),
    Planted("clamp", "split_sinkhorn", {"gate_clamp": 15}, "15"),
    Planted("clamp", "aggregate", {}, "655", wrap=on_input(0, lambda x: x.astype("f4").clip(-65504, 65504))),
    Planted("clamp", "aggregate", {}, "0", wrap=on_input(1, lambda h: h * (h > 1e-5))),
    Planted("weight_layout", "head", {}, wrap=on_input(1, lambda w: w.reshape(w.shape[::-1]).T)),
    Planted("missing_parameter", "head", {}, wrap=on_input(3, np.ones_like)),
    Planted("missing_parameter", "layer_pre", {}, wrap=on_input(2, np.zeros_like)),
    Planted("head", "head", {}, wrap=on_result(lambda _, x, *p: x.astype("f4").sum(1))),
    Planted("temperature", "layer_pre", {"bug": "exp2"}, "1.44"),
    Planted("early_stop", "sinkhorn", {"bug": "stops_together"}),
    Planted("early_stop", "layer_pre", {"bug": "stops_alone"}),
    Planted("threshold", "project_simplex", {"bug": "one_too_few"}),
    Planted("zero_gradient", "sinkhorn_backward", {}, wrap=on_result(lambda g, *_: 0 * g)),
    Planted("state", "aggregate", {}, wrap=lambda fn: one_buffer()(fn)),
    Planted("state", "head", {}, wrap=caching(1, id)),
    Planted("state", "head", {}, wrap=caching(1, np.shape)),
    Planted("strides", "head", {}, wrap=ignoring_strides(1)),
    Planted("batch_dependent", "aggregate", {}, wrap=on_result(lambda u, x, h: u.astype("f4") + 0 * h.sum())),
    Planted("shape", "aggregate", {}, wrap=on_result(lambda u, *_: u[:1, :3])),
    Planted("dtype", "aggregate", {}, wrap=lambda fn: lambda *a: fn(*a).astype(float), strict=True),
    Planted("missing_output", "aggregate", {}, wrap=lambda fn: lambda x, h: {} if len(x) == 3 else fn(x, h)),
    Planted("unknown", "layer_pre", {}, wrap=on_input(3, np.abs)),
    Planted("unknown", "layer_post", {}, wrap=on_input(3, np.abs)),
    Planted("unknown", "aggregate", {}, wrap=on_input(1, lambda h: h * 0.999)),
    Planted("iterations transposed", "layer", {"iterations": 10, "transpose": False}, "10"),
    Planted("order iterations", "layer_pre", {"first": "column", "iterations": 7}, "7"),
    Planted("norm_eps post_scale", "layer", {"norm_eps": 1e-4, "post_scale": 1}, "0.0001"),
    Planted("iterations sinkhorn_eps", "sinkhorn", {"iterations": 21, "eps": 1e-8}, "1e-08"),
    Planted("iterations overflow", "sinkhorn", {"iterations": 5, "bug": "unshifted"}, "5"),
    Planted("post_scale tail", "layer", {"post_scale": 1, "bug": "token_tail"}),
    Planted("iterations unknown", "layer_pre", {"iterations": 19}, wrap=lambda fn: off_by(fn, 0, 0.05, True)),
    Planted("pre_eps transposed", "layer", {"pre_eps": 0, "transpose": False}),
]  # fmt: skip
