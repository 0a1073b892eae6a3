"""The pieces of work that are compared, and mhc_np's way to do each."""

import dataclasses
from typing import NamedTuple

import numpy as np
from benchmarks import common

import mhc_np

_V4_WITHOUT_HEAD = dataclasses.replace(mhc_np.CONVENTIONS["deepseek_v4"], exit="sum")


class Work(NamedTuple):
    title: str
    kind: str  # "sinkhorn", "layer" or "stack"
    tokens: int
    dtype: str = "float32"
    depth: int = 1

    @property
    def convention(self):
        """DeepSeek-V4's for bfloat16, with a sum in place of its head."""
        return "plain" if self.dtype == "float32" else _V4_WITHOUT_HEAD

    @property
    def tolerance(self):
        """Of the largest entry of an array. Each layer in bfloat16 adds a rounding of its own."""
        return 1e-3 if self.dtype == "float32" else 2**-6 * self.depth**0.5

    @property
    def passes(self):
        """bfloat16 stands for inference."""
        return ("forward", "both") if self.dtype == "float32" else ("forward",)

    def arguments(self):
        """The upstream gradient, and a flat list of the inputs."""
        if self.kind == "sinkhorn":
            return common.normal(self.tokens, 4, 4, seed=1), [2 * common.normal(self.tokens, 4, 4)]
        if self.kind == "layer":
            x, params, grad = common.layer_inputs(self.tokens, dtype=self.dtype)
            return grad, [x, *params]
        h, layers, grad = common.stack_inputs(self.tokens, self.depth)
        if self.dtype == "bfloat16":
            h = common.normal(*h.shape, dtype=self.dtype)
            for params in layers:  # or so many layers around the identity would overflow
                params.bias[4:8] -= 3
        return grad, [h, *common.leaves(layers)]

    def ours(self, grad, args, backend="auto"):
        """A function of no arguments for each pass."""
        options = {"convention": self.convention, "backend": backend}
        if self.kind == "sinkhorn":
            forward, backward = common.passes("sinkhorn", grad, *args, **options)
            return {"forward": forward, "both": lambda: (forward(), backward())}
        first, layers = args[0], [mhc_np.LayerParams(*params) for params in by_layer(args[1:])]
        if self.kind == "layer":
            run, run_vjp, params = mhc_np.layer, mhc_np.layer_vjp, layers[0]
            f, f_vjp = common.identity, common.identity_vjp
        else:
            run, run_vjp, params = mhc_np.stack, mhc_np.stack_vjp, layers
            f, f_vjp = [common.identity] * self.depth, [common.identity_vjp] * self.depth

        def both():
            out, pullback = run_vjp(first, params, f_vjp, **options)
            return out, pullback(grad)

        return {"forward": lambda: run(first, params, f, **options), "both": both}

    def exact(self):
        """A sample of each result of the last pass, from the reference in float64."""
        grad, args = self.arguments()
        passes = self.ours(grad, [args[0].astype(np.float64), *args[1:]], "numpy")
        return sample(passes[self.passes[-1]]())


def by_layer(flat):
    return [flat[k : k + 3] for k in range(0, len(flat), 3)]


def sample(results):
    """Few enough values to send to another process."""
    flat = [result.reshape(-1) for result in common.leaves(results)]
    return [np.array(values[:: len(values) // 4001 + 1].tolist()) for values in flat]


WORKS = {
    "stack": Work("stack of 8, 2,048 tokens", "stack", 2048, depth=8),
    "layer": Work("layer, 2,048 tokens", "layer", 2048),
    "sinkhorn": Work("Sinkhorn, 65,536 matrices", "sinkhorn", 65536),
    "token": Work("layer, one token", "layer", 1),
    "bfloat16": Work("bfloat16 layer, 2,048 tokens", "layer", 2048, "bfloat16"),
    "decoding-32": Work("decoding 32 tokens", "stack", 32, "bfloat16", depth=32),
    "decoding-8": Work("decoding 8 tokens", "stack", 8, "bfloat16", depth=32),
    "decoding-1": Work("decoding one token", "stack", 1, "bfloat16", depth=32),
}
