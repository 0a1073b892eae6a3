"""A layer under Sinkhorn on one block of tokens, as in decoding, where Python takes half the time.

It runs the kernels of larger calls, and so gives their bits. But it calls each one directly.
"""

import numpy as np

from mhc_np.arrays import Array, DType, Shape
from mhc_np.backend import Params
from mhc_np.conventions import Convention, built_in_residual, has_clamps
from mhc_np.kernels.cpu import logits, mixing
from mhc_np.kernels.cpu.projection import BLOCK
from mhc_np.kernels.cpu.residuals import sinkhorn, sinkhorn_lanes
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.runtime.compiler import FixedTypes
from mhc_np.kernels.cpu.runtime.halting import NEVER
from mhc_np.kernels.cpu.tile.workspace import workspace
from mhc_np.kernels.tile.halves import stored_type
from mhc_np.layout import Layout


def small_layer(
    convention: Convention, layout: Layout, shape: Shape, dtype: DType
) -> "FewTokens | None":
    if built_in_residual(convention) != "sinkhorn" or has_clamps(convention):
        return None
    plan = sinkhorn.plan_for(convention, layout.n, layout.res.start)
    is_small = shape[0] <= min(BLOCK, plan.chunk) and plan.in_wide_lanes
    return FewTokens(convention, layout, shape, dtype) if is_small else None


class FewTokens:
    """A `SmallLayer`."""

    def __init__(self, convention: Convention, layout: Layout, shape: Shape, dtype: DType) -> None:
        (_, n, width), self.m = shape, layout.logits
        self.bits, self.transposed = stored_type(dtype), convention.transpose
        self.forward = logits.ForwardPass(convention, n, width, self.m, dtype)
        self.plan = sinkhorn.plan_for(convention, n, layout.res.start)
        kernels = logits.forward_kernel, sinkhorn_lanes.forward, mixing.mix_kernel
        self.project, self.normalise, self.mix = map(FixedTypes, kernels)

    def pre(self, x: Array, params: Params) -> tuple[Array, Array, Array] | None:
        (tokens, n, width), forward, plan = x.shape, self.forward, self.plan
        dtype, u = forward.dtype, np.empty((tokens, width), x.dtype)
        z, saved = np.empty((tokens, self.m), dtype), np.empty((tokens, self.m + 2))
        pre, post = np.empty((tokens, n), dtype), np.empty((tokens, n), dtype)
        res, redo = np.empty((tokens, n * n), dtype), np.empty((1, tokens), dtype)
        invalid = self.project.call(
            logits.Front(z, saved, pre, post, u.view(self.bits)),
            pre,
            x.view(self.bits),
            forward.no_mixing,
            params,
            forward.not_reordered,
            forward.norm,
            forward.gates,
            workspace(forward.room),
        )
        if invalid or self.normalise.call(res, redo, z, plan.offset, plan.n, plan.rules, NEVER):
            return None
        return u, post, res.reshape(tokens, n, n)

    def post(self, x: Array, y: Array, h_post: Array, h_res: Array) -> Array:
        out, bits = empty(x.shape, x.dtype), self.bits
        terms = mixing.Mixing(h_res, x.view(bits), h_post, y.view(bits), self.transposed)
        self.mix.call(out.view(bits), terms)
        return out
