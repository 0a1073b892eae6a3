"""The GPU kernel of each step. No step runs on the host, so one without a kernel is refused."""

from typing import Any

from mhc_np.backend import Backend, Downstream, Layer, Params, Post, Upstream
from mhc_np.conventions import Convention, built_in_residual, has_clamps, residual_name
from mhc_np.kernels.cuda import gates, history, logits, logits_backward, mixing
from mhc_np.kernels.cuda.limits import check_sinkhorn, check_streams, refusal
from mhc_np.kernels.cuda.residuals import identity, permutations, sinkhorn, unconstrained
from mhc_np.kernels.cuda.runtime.prepared import prepared
from mhc_np.layout import Layout

_RESIDUALS = {
    "sinkhorn": sinkhorn,
    "unconstrained": unconstrained,
    "identity": identity,
    "permutations": permutations,
}
# Makes a step of a plain function. It is Any since `Backend` is typed for NumPy's arrays.
_step: Any = staticmethod


def _prepared_step(function: Any) -> Any:
    """Make a step of a plain function, with its launches `prepared`."""
    return prepared(lambda _, *args: function(*args))


class CudaBackend(Backend):
    """The backend "cuda". It takes and gives a `DeviceArray` wherever `Backend` has an array."""

    compute_logits = _step(logits.compute_logits)
    compute_logits_backward = _step(logits_backward.compute_logits_backward)
    pre_gate = _step(gates.pre_gate)
    pre_gate_backward = _step(gates.pre_gate_backward)
    gates_backward = _step(gates.gates_backward)
    gates = _step(gates.gates)
    aggregate = _prepared_step(mixing.aggregate)
    aggregate_backward = _step(mixing.aggregate_backward)
    layer_post = _prepared_step(mixing.layer_post)
    layer_post_backward = _prepared_step(
        lambda grad, post, convention, out=None: mixing.layer_post_backward(grad, post, convention)
    )
    mixing_backward = _step(mixing.mixing_backward)
    add_terms = _step(logits_backward.add_terms)
    sinkhorn_backward = _prepared_step(sinkhorn.sinkhorn_backward)
    sinkhorn = _prepared_step(sinkhorn.sinkhorn)
    mix_history = _step(history.mix_history)
    mix_history_backward = _step(history.mix_history_backward)

    def add(self, first: Any, second: Any) -> Any:
        return first.device.add(first, second)

    def expand(self, h: Any, n: int) -> Any:
        return h.device.expand(h, n)

    def clamp(self, z: Any, limit: Any) -> Any:
        if limit is not None:
            raise refusal("res_clamp or gate_clamp")
        return z

    def residual(self, z: Any, layout: Layout, convention: Convention) -> Any:
        return _kernels_of(layout, convention).forward(z, layout, convention)

    def residual_backward(self, grad: Any, z: Any, layout: Layout, convention: Convention) -> Any:
        return _kernels_of(layout, convention).backward(grad, z, layout, convention)

    # The composites. `aggregate` is never fused into the logits' pass: its h_pre depends on sums
    # over more values than fit on the chip.

    layer_pre = prepared(Backend.layer_pre)

    @prepared
    def post_pre(
        self,
        post: Post,
        params: Params,
        layout: Layout,
        convention: Convention,
        previous_pre: Any,
        out: Any,
    ) -> Any:
        """As in `Backend`, but the logits' kernel also writes the new streams, where it can."""
        _check_convention(layout, convention)  # refuse before `out` is overwritten
        if not logits.can_fuse_layer_post(layout.n, layout.logits):
            return super().post_pre(post, params, layout, convention, previous_pre, out)
        old_x: Any = post.x
        x = old_x.device.empty(old_x.shape, old_x.dtype) if out is None else out
        z, saved = self.compute_logits(x, params, convention, post)
        mappings = self.constrain(z, layout, convention)
        u = self.aggregate(x, mappings.pre if previous_pre is None else previous_pre)
        return x, z, saved, mappings, u

    @prepared
    def layer_backward(
        self,
        grads: Upstream,
        layer: Layer,
        params: Params,
        layout: Layout,
        convention: Convention,
        earlier_post: Any,
        out: Any,
    ) -> Downstream:
        """As in `Backend`, but the kernel that writes grad_x also writes the earlier grad_y."""
        grad_z, terms, grad_previous = self.coefficients_backward(grads, layer, layout, convention)
        x: Any = layer.post.x
        grad_y = None if earlier_post is None else x.device.empty(layer.post.y.shape, x.dtype)
        grad_x, grad_params = self.compute_logits_backward(
            grad_z, x, params, convention, layer.saved, terms, out, (earlier_post, grad_y)
        )
        return Downstream(grad_x, grad_params, grad_previous, grad_y)


def _check_convention(layout: Layout, convention: Convention) -> None:
    """Raise if any step of a layer would refuse this convention."""
    if has_clamps(convention):
        raise refusal("res_clamp or gate_clamp")
    kernels = _kernels_of(layout, convention)
    if kernels is sinkhorn:
        check_sinkhorn(layout.n, convention)
    elif kernels is permutations:
        permutations.check_streams(layout.n)


def _kernels_of(layout: Layout, convention: Convention) -> Any:
    """The module with the kernels of the convention's residual constraint."""
    check_streams(layout.n)
    if built_in_residual(convention) not in _RESIDUALS:
        raise refusal(f"the residual {residual_name(convention.residual)!r}")
    return _RESIDUALS[built_in_residual(convention)]
