"""The steps that have CPU kernels. The others run their reference, between the kernels."""

import math

from mhc_np.arrays import Array
from mhc_np.backend import Backend, Params, Saved
from mhc_np.conventions import Convention, built_in_residual
from mhc_np.kernels.cpu import gates, history, logits, logits_backward, mixing
from mhc_np.kernels.cpu.residuals import permutations, sinkhorn
from mhc_np.layout import Layout
from mhc_np.params import Mappings

_RESIDUALS = {"sinkhorn": sinkhorn, "permutations": permutations}


class CpuBackend(Backend):
    compute_logits = staticmethod(logits.compute_logits)
    compute_logits_backward = staticmethod(logits_backward.compute_logits_backward)
    gates_backward = staticmethod(gates.gates_backward)
    gates = staticmethod(gates.gates)
    aggregate = staticmethod(mixing.aggregate)
    aggregate_backward = staticmethod(mixing.aggregate_backward)
    layer_post = staticmethod(mixing.layer_post)
    layer_post_backward = staticmethod(mixing.layer_post_backward)
    add_terms = staticmethod(logits_backward.add_terms)
    sinkhorn_backward = staticmethod(sinkhorn.sinkhorn_backward)
    sinkhorn = staticmethod(sinkhorn.sinkhorn)
    mix_history = staticmethod(history.mix_history)
    mix_history_backward = staticmethod(history.mix_history_backward)

    def residual(self, z: Array, layout: Layout, convention: Convention) -> Array:
        if kernels := _RESIDUALS.get(built_in_residual(convention)):
            return kernels.forward(z, layout, convention)
        return super().residual(z, layout, convention)

    def residual_backward(
        self, grad: Array, z: Array, layout: Layout, convention: Convention
    ) -> Array:
        if kernels := _RESIDUALS.get(built_in_residual(convention)):
            return kernels.backward(grad, z, layout, convention)
        return super().residual_backward(grad, z, layout, convention)

    # One kernel fuses the logits, the pre gate and `aggregate`. It has no clamp between them.

    def layer_pre(
        self,
        x: Array,
        params: Params,
        layout: Layout,
        convention: Convention,
        previous_pre: Array | None,
    ) -> tuple[Array, Saved, Mappings, Array]:
        if convention.gate_clamp is not None:
            return super().layer_pre(x, params, layout, convention, previous_pre)
        z, saved, u = logits.logits_and_aggregate(x, params, convention, previous_pre)
        mappings = self.constrain(z, layout, convention)
        # The residual may have found a token undefined, which the fused pass could not know.
        if previous_pre is None and math.isnan(mappings.pre.max(initial=0)):
            u = self.aggregate(x, mappings.pre)
        return z, saved, mappings, u

    def head(self, x: Array, params: Params, convention: Convention) -> Array:
        if convention.gate_clamp is not None:
            return super().head(x, params, convention)
        return logits.logits_and_aggregate(x, params, convention, None)[2]
