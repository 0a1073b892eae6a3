"""Defines `CpuBackend`, which says which kernel runs each step and each fused pass."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, DType, Shape
from mhc_np.backend import Backend, Downstream, Layer, Params, Post, Saved, Term, Upstream
from mhc_np.conventions import Convention, built_in_residual, cached_per_convention, has_clamps
from mhc_np.kernels.cpu import gates, history, logits_backward, mixing, mixing_backward
from mhc_np.kernels.cpu.forward_pass import ForwardPass
from mhc_np.kernels.cpu.residuals import birkhoff, permutations, sinkhorn
from mhc_np.kernels.cpu.runtime.buffers import empty
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.layout import Layout
from mhc_np.params import Mappings

# `post_collapse` writes this many values of the streams at a time, so that they stay in the cache.
_COLLAPSED_VALUES = 2**19


class _Support(NamedTuple):
    """Which parts of a convention the kernels can run. The rest is left to `Backend`."""

    residual: ModuleType | None  # the module with its kernels, if it has any
    gates_in_pass: bool  # `ForwardPass` does not clamp, so its gates are right only with no clamp
    sinkhorn_in_pass: bool  # `ForwardPass` may run Sinkhorn too


@cached_per_convention
def _support(convention: Convention) -> _Support:
    name = built_in_residual(convention)
    kernels = {"sinkhorn": sinkhorn, "permutations": permutations, "birkhoff": birkhoff}.get(name)
    return _Support(
        residual=kernels,
        gates_in_pass=convention.gate_clamp is None,
        sinkhorn_in_pass=kernels is sinkhorn and not has_clamps(convention),
    )


@cached_per_convention
def _forward_pass_of(
    convention: Convention, shape: Shape, m: int, dtype: DType, y_type: DType, layout: Layout | None
) -> ForwardPass:
    """Make the pass for tokens of that `shape` with m logits. Each type of y gets its own.

    Given a `layout`, the pass also runs Sinkhorn where it can.
    """
    plan = None
    if layout and _support(convention).sinkhorn_in_pass:
        plan = sinkhorn.plan_for(convention, layout.n, layout.res.start)
    return ForwardPass(convention, shape, m, dtype, plan if plan and plan.in_lanes else None)


def _logits_pass(x: Array, params: Params, convention: Convention) -> ForwardPass:
    """The pass that mixes nothing first, and leaves out Sinkhorn."""
    return _forward_pass_of(convention, x.shape[1:], len(params.bias), x.dtype, x.dtype, None)


class CpuBackend(Backend):
    """The backend "numba". A step that it does not override runs its reference."""

    pre_gate = staticmethod(gates.pre_gate)
    pre_gate_backward = staticmethod(gates.pre_gate_backward)
    gates_backward = staticmethod(gates.gates_backward)
    gates = staticmethod(gates.gates)
    aggregate = staticmethod(mixing.aggregate)
    layer_post = staticmethod(mixing.layer_post)
    expand = staticmethod(mixing.expand)
    aggregate_backward = staticmethod(mixing_backward.aggregate_backward)
    layer_post_backward = staticmethod(mixing_backward.layer_post_backward)
    add_terms = staticmethod(mixing_backward.add_terms)
    mixing_backward = staticmethod(mixing_backward.mixing_backward)
    sinkhorn_backward = staticmethod(sinkhorn.sinkhorn_backward)
    sinkhorn = staticmethod(sinkhorn.sinkhorn)
    mix_history = staticmethod(history.mix_history)
    mix_history_backward = staticmethod(history.mix_history_backward)

    def compute_logits(
        self, x: Array, params: Params, convention: Convention
    ) -> tuple[Array, Saved]:
        no_u = np.empty((0, 0), x.dtype)
        return _logits_pass(x, params, convention).run(x, params, u=no_u)[:2]

    def compute_logits_backward(
        self,
        grad: Array,
        x: Array,
        params: Params,
        convention: Convention,
        saved: Saved,
        terms: Sequence[Term] = (),
        out: Array | None = None,
    ) -> tuple[Array, Params]:
        if saved is None:
            _, saved = CpuBackend.compute_logits(self, x, params, convention)
        return logits_backward.gradients(grad, terms, x, params, saved, out)[:2]

    def residual(self, z: Array, layout: Layout, convention: Convention) -> Array:
        if kernels := _support(convention).residual:
            return kernels.forward(z, layout, convention)
        return super().residual(z, layout, convention)

    def residual_backward(
        self, grad: Array, z: Array, layout: Layout, convention: Convention
    ) -> Array:
        if kernels := _support(convention).residual:
            return kernels.backward(grad, z, layout, convention)
        return super().residual_backward(grad, z, layout, convention)

    # The fused passes.

    def layer_pre(
        self,
        x: Array,
        params: Params,
        layout: Layout,
        convention: Convention,
        previous_pre: Array | None,
        out: Array | None = None,
        written_first: mixing.Mixing | None = None,
    ) -> tuple[Array, Saved, Mappings, Array]:
        """Run `layer_pre` in one pass over x, after writing any `written_first` to x.

        Where the pass cannot finish the coefficients, `constrain` computes them again from z.
        """
        y_type = (written_first.vector if written_first else x).dtype
        forward = _forward_pass_of(convention, x.shape[1:], layout.logits, x.dtype, y_type, layout)
        z, saved, provisional, u, is_final = forward.run(
            x, params, previous_pre, written_first, out
        )
        if is_final:
            return z, saved, provisional, u
        mappings = self.constrain(z, layout, convention)
        # A clamp, or a token that is undefined, may have changed the gate.
        if previous_pre is None and not np.array_equal(provisional.pre, mappings.pre):
            u = self.aggregate(x, mappings.pre)
        return z, saved, mappings, u

    def post_pre(
        self,
        post: Post,
        params: Params,
        layout: Layout,
        convention: Convention,
        previous_pre: Array | None,
        out: Array | None,
    ) -> tuple[Array, Array, Saved, Mappings, Array]:
        x = empty(post.x.shape, post.x.dtype) if out is None else out
        first = mixing.mixing_of(post, convention)
        return x, *CpuBackend.layer_pre(
            self, x, params, layout, convention, previous_pre, None, first
        )

    def post_collapse(
        self,
        post: Post,
        h_pre: Array,
        convention: Convention,
        collapse: Callable[[Array, Array], Array],
    ) -> Array:
        tokens, n, width = post.x.shape
        out = empty((tokens, width), post.x.dtype)

        def work(out: Array, post: Post, h_pre: Array) -> None:
            out[:] = collapse(self.layer_post(post, convention), h_pre)

        over_tokens(work, _COLLAPSED_VALUES // (n * width) + 1, out, post, h_pre)
        return out

    def head(self, x: Array, params: Params, convention: Convention) -> Array:
        if not _support(convention).gates_in_pass:
            return super().head(x, params, convention)
        return _logits_pass(x, params, convention).run(x, params)[3]

    def layer_backward(
        self,
        grads: Upstream,
        layer: Layer,
        params: Params,
        layout: Layout,
        convention: Convention,
        earlier_post: Array | None,
        out: Array | None,
    ) -> Downstream:
        x, saved = layer.post.x, layer.saved
        if saved is None:
            _, saved = CpuBackend.compute_logits(self, x, params, convention)
        grad_z, terms, grad_previous = self.coefficients_backward(grads, layer, layout, convention)
        grad_x, grad_params, grad_y = logits_backward.gradients(
            grad_z, terms, x, params, saved, out, earlier_post
        )
        return Downstream(grad_x, grad_params, grad_previous, grad_y)
