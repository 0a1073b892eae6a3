"""A small engine that traces itself. Each method is a place to plant a bug."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np

import mhc_np
from mhc_np import CONVENTIONS, Checkpoint, HeadParams, LayerParams, verify


def random_checkpoint(convention="deepseek_v4", depth=6, width=24, n=4):
    rng, rules = np.random.default_rng(0), CONVENTIONS[convention]

    def like(kind, m, scales):
        weight = rng.standard_normal((m, n * width)) / np.sqrt(n * width)
        arrays = weight, rng.standard_normal(m), rng.uniform(0.5, 1.5, scales)
        return kind(*(array.astype(np.float32) for array in arrays))

    _, bias, scale = mhc_np.init_params(n, 1, convention=rules)
    layers = [like(LayerParams, len(bias), len(scale)) for _ in range(depth)]
    return Checkpoint(layers, like(HeadParams, n, 1) if rules.exit == "head" else None, rules)


def fresh_checkpoint(weight=1, depth=4):
    """As at the start of training, when the streams stay nearly copies of each other."""
    layers = [mhc_np.init_params(4, 32, layer_index=k, rng=k) for k in range(depth)]
    layers = [layer._replace(weight=weight * layer.weight) for layer in layers]
    return Checkpoint(layers, None, CONVENTIONS["glm5"])


class Engine:
    def __init__(self, checkpoint, dtype=np.float32, tokens=(2, 5), **changes):
        self.layers, self.head, rules = checkpoint
        self.rules, self.dtype, self.tokens = replace(rules, **changes), dtype, tokens

    def run(self, *extras):
        """With x and y, and of the optional tensors those that are named."""
        rng, rules = np.random.default_rng(1), self.rules
        width = self.layers[0].weight.shape[1] // 4
        h = rng.standard_normal((*self.tokens, width)).astype(self.dtype)
        x, trace = self.enter(h), {"input": h}
        pre = np.broadcast_to(np.eye(4, dtype=np.float32)[0], x.shape[:-1])
        self.mappings = []
        for k in range(len(self.layers)):
            c = mhc_np.constrain(self.logits(k, self.read(k, x, trace)), convention=rules)
            self.mappings.append(c)
            u = self.feed(k, x, mhc_np.aggregate(x, pre if rules.pre_lag else c.pre))
            y = rng.standard_normal(u.shape).astype(self.dtype)
            x_next, pre = self.post(k, x, y, c), c.pre
            optional = {"u": u, "x_next": x_next, "h_pre": c.pre, "h_post": c.post, "h_res": c.res}
            tensors = {"x": x, "y": y} | {name: optional[name] for name in extras}
            trace |= {f"layers.{k}.{name}": array for name, array in tensors.items()}
            x = self.hand_over(k, x, x_next)
        return trace | {"exit.x": x, "exit.out": self.leave(x, pre)}

    def enter(self, h):
        return mhc_np.expand(h, 4)

    def read(self, k, x, trace):
        return x

    def params(self, k):
        return self.layers[k]

    def logits(self, k, x):
        return mhc_np.compute_logits(x, self.params(k), convention=self.rules)

    def feed(self, k, x, u):
        return u

    def post(self, k, x, y, c):
        return mhc_np.layer_post(x, y, c.post, c.res, convention=self.rules)

    def hand_over(self, k, x, x_next):
        return x_next

    def leave(self, x, pre):
        if self.rules.exit == "last_pre":
            return mhc_np.aggregate(x, pre)
        head = self.head if self.rules.exit == "head" else None
        return mhc_np.collapse(x, head, convention=self.rules)


CHECKPOINT = random_checkpoint()
LAYERS = CHECKPOINT.layers
ALL = "u", "h_post", "h_res", "x_next"


def planted(checkpoint=CHECKPOINT, dtype=np.float32, **methods):
    return type("Faulty", (Engine,), methods)(checkpoint, dtype)


def outcome(report):
    return report.layer, [fault.name for fault in report.faults]


def failing_layers(trace, checkpoint, **options):
    """With no search for a cause, which takes most of the time."""
    with mock.patch("mhc_np.verify.search._MOST_FINDINGS", 0):
        report = verify.check_model(trace, checkpoint, **options)
    failing = [stage.layer for stage in report.stages if stage.status == "failed"]
    assert report.passed == (not failing)
    return failing


def post_at(layer, change):
    def post(self, k, x, y, c):
        def right(x, y):
            return Engine.post(self, k, x, y, c)

        return change(right, x, y).astype(x.dtype) if k == layer else right(x, y)

    return {"post": post}


def save_checkpoint(folder, checkpoint, others=(), **config):
    def named(prefix, params):
        return dict(zip([f"{prefix}_{p}" for p in ("fn", "base", "scale")], params, strict=True))

    tensors = dict(others) | (named("hc_head", checkpoint.head) if checkpoint.head else {})
    for k, params in enumerate(checkpoint.layers):
        tensors |= named(f"layers.{k // 2}.hc_{['attn', 'ffn'][k % 2]}", params)
    np.savez(folder / "model.npz", **tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | config))
    return str(folder / "model.npz")
