"""The steps of the layer as a backend offers them, and the composites that chain them.

`Backend` itself is the backend "numpy": each step runs its reference. The kernels subclass it. They
override the steps that they make faster, and the composites that they fuse into one pass. Any step
or composite that a CPU backend leaves to this class works together with those that it overrides.

All arrays are checked and C-contiguous, with one token axis. Streams and their gradients may have
16 bits, and results of that kind take the type of x.

`out` is memory that the result may take: a new array, or the very streams or gradient that it
replaces. A backend is free to return another array.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, cast, quiet, widen
from mhc_np.conventions import Convention
from mhc_np.layout import Layout
from mhc_np.params import Mappings
from mhc_np.reference import clamps, history
from mhc_np.reference.gates import POST_GATE, PRE_GATE
from mhc_np.reference.logits import LOGITS
from mhc_np.reference.mixing import AGGREGATE, LAYER_POST
from mhc_np.reference.residuals import RESIDUAL, sinkhorn

Factor = Any  # an array of the backend's own kind, on the host or on a GPU


class Aggregated(NamedTuple):
    """The term of the gradient of x that comes through u, as its factors."""

    h_pre: Factor
    grad_u: Factor

    def multiply(self) -> Array:
        return self.h_pre[:, :, None] * widen(self.grad_u)[:, None]


class Mixed(NamedTuple):
    """The term that comes through h_res, as its factors. `transpose` is the convention's."""

    h_res: Factor
    grad_x_next: Factor
    transpose: bool

    def multiply(self) -> Array:
        matrix = self.h_res if self.transpose else self.h_res.swapaxes(1, 2)
        return matrix @ widen(self.grad_x_next)


# x feeds three steps, so its gradient is a sum of up to three terms. Kernels keep a term's factors,
# and so write and round the sum only once. Whatever takes terms must take all three forms.
# `alone` tells a backward pass that no other term will join the one that it returns.
Term = Array | Aggregated | Mixed
# What a backend keeps from `compute_logits` to spare its backward pass some work, or None.
Saved = Any


class Params(NamedTuple):
    """Of a head, or of a layer that is not static."""

    weight: Array
    bias: Array
    scale: Array


class Post(NamedTuple):
    """The arguments of `layer_post`."""

    x: Array
    y: Array
    h_post: Array
    h_res: Array


class Layer(NamedTuple):
    """A layer's tokens, as its forward pass left them."""

    post: Post
    h_pre: Array  # as applied, so under a lag that of the layer before
    z: Array
    saved: Saved


class Upstream(NamedTuple):
    """The gradients that reach a layer."""

    x_next: Array
    u: Array
    h_pre: (
        Array | None
    )  # of the layer's own, where something later reads it; never None under a lag


class Downstream(NamedTuple):
    """The gradients that leave a layer."""

    x: Array
    params: Any
    previous_pre: Array | None
    earlier_y: Array | None  # of the sublayer's output in the layer before


class Backend:
    # The steps.

    def compute_logits(
        self, x: Array, params: Params, convention: Convention
    ) -> tuple[Array, Saved]:
        return LOGITS.run(x, *params, convention), None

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
        """The gradient of x, with the other steps' `terms` in it, and those of the parameters."""
        term, *grad_params = LOGITS.run_backward(grad, x, *params, convention)
        return self.add_terms(x, [*terms, term]), Params(*grad_params)

    def clamp(self, z: Array, limit: Array | float | None) -> Array:
        return clamps.clamp(z, limit)

    def clamp_backward(self, grad: Array, z: Array, limit: Array | float | None) -> Array:
        return clamps.clamp_backward(grad, z, limit)

    def pre_gate(self, z_pre: Array, convention: Convention) -> Array:
        return PRE_GATE.run(z_pre, convention)

    def pre_gate_backward(self, grad: Array, z_pre: Array, convention: Convention) -> Array:
        return PRE_GATE.run_backward(grad, z_pre, convention)

    def residual(self, z: Array, layout: Layout, convention: Convention) -> Array:
        return RESIDUAL.run(z[:, layout.res], layout.n, convention)

    def residual_backward(
        self, grad: Array, z: Array, layout: Layout, convention: Convention
    ) -> Array:
        """An array like z, of which only the res part is written."""
        grad_z = np.empty_like(z)
        grad_z[:, layout.res] = RESIDUAL.run_backward(grad, z[:, layout.res], layout.n, convention)
        return grad_z

    def gates(
        self, z: Array, h_res: Array, layout: Layout, convention: Convention
    ) -> tuple[Array, Array]:
        """h_pre and h_post. A token with anything undefined becomes NaN in them, and in h_res."""
        h_pre = PRE_GATE.run(z[:, layout.pre], convention)
        h_post = POST_GATE.run(z[:, layout.post], convention)
        undefined = _has_invalid_logit(z) | np.isnan(h_res).any((1, 2))
        h_pre[undefined] = h_post[undefined] = h_res[undefined] = np.nan
        return h_pre, h_post

    def gates_backward(
        self, grad_z: Array, grad: Mappings, z: Array, layout: Layout, convention: Convention
    ) -> None:
        """Complete the `grad_z` that `residual_backward` began."""
        pre, post, res = layout.pre, layout.post, layout.res
        grad_z[:, pre] = PRE_GATE.run_backward(grad.pre, z[:, pre], convention)
        grad_z[:, post] = POST_GATE.run_backward(grad.post, z[:, post], convention)
        grad_z[_has_invalid_logit(z) | np.isnan(grad_z[:, res]).any(1)] = np.nan

    def aggregate(self, x: Array, h_pre: Array) -> Array:
        return AGGREGATE.run(x, h_pre)

    def aggregate_backward(
        self, grad: Array, x: Array, h_pre: Array, alone: bool
    ) -> tuple[Term, Array]:
        return AGGREGATE.run_backward(grad, x, h_pre)

    def layer_post(self, post: Post, convention: Convention, out: Array | None = None) -> Array:
        return LAYER_POST.run(*post, convention)

    def layer_post_backward(
        self, grad: Array, post: Post, convention: Convention
    ) -> tuple[Array, Array, Array, Array]:
        grad_x, grad_y, grad_h_post, grad_h_res = LAYER_POST.run_backward(grad, *post, convention)
        return cast(grad_x, post.x.dtype), cast(grad_y, post.x.dtype), grad_h_post, grad_h_res

    def mixing_backward(
        self, grad: Array, grad_u: Array, post: Post, h_pre: Array, convention: Convention
    ) -> tuple[list[Term], Mappings]:
        """Back through `layer_post` and `aggregate`: two terms, and the coefficients' gradients."""
        mixed, _, grad_h_post, grad_h_res = LAYER_POST.run_backward(grad, *post, convention)
        aggregated, grad_h_pre = AGGREGATE.run_backward(grad_u, post.x, h_pre)
        return [mixed, aggregated], Mappings(grad_h_pre, grad_h_post, grad_h_res)

    def add_terms(self, x: Array, terms: Sequence[Term]) -> Array:
        """The gradient of x, from at most one term of each step."""
        return cast(sum_terms(terms), x.dtype)

    # Steps outside the layer.

    @quiet
    def add(self, first: Array, second: Array) -> Array:
        return first + second

    def recycling(self) -> contextlib.AbstractContextManager[None]:
        """Around many layers: meanwhile, the backend may keep dead arrays' memory for new ones."""
        return contextlib.nullcontext()

    def expand(self, h: Array, n: int) -> Array:
        """n copies of h as streams, for this backend alone to read."""
        return np.repeat(h[:, None], n, 1)

    @quiet
    def sinkhorn(self, logits: Array, convention: Convention) -> Array:
        return sinkhorn.sinkhorn(logits, convention)

    @quiet
    def sinkhorn_backward(self, grad: Array, logits: Array, convention: Convention) -> Array:
        return sinkhorn.sinkhorn_backward(grad, logits, convention)

    @quiet
    def mix_history(self, states: Sequence[Array], weights: Array) -> Array:
        """The result has the type of the first state."""
        return cast(history.mix_history([*map(widen, states)], weights), states[0].dtype)

    @quiet
    def mix_history_backward(
        self, grad: Array, states: Sequence[Array], weights: Array
    ) -> tuple[Array, Array]:
        grad_states, grad_weights = history.mix_history_backward(
            widen(grad), [*map(widen, states)], weights
        )
        return cast(grad_states, states[0].dtype), grad_weights

    # The composites.

    def constrain(self, z: Array, layout: Layout, convention: Convention) -> Mappings:
        clamped = self.clamp(z, clamps.limits_of(layout, convention))
        h_res = self.residual(clamped, layout, convention)
        return Mappings(*self.gates(clamped, h_res, layout, convention), h_res)

    def constrain_backward(
        self, grad: Mappings, z: Array, layout: Layout, convention: Convention
    ) -> Array:
        limits = clamps.limits_of(layout, convention)
        clamped = self.clamp(z, limits)
        grad_z = self.residual_backward(grad.res, clamped, layout, convention)
        self.gates_backward(grad_z, grad, clamped, layout, convention)
        return self.clamp_backward(grad_z, z, limits)

    def layer_pre(
        self,
        x: Array,
        params: Params,
        layout: Layout,
        convention: Convention,
        previous_pre: Array | None,
    ) -> tuple[Array, Saved, Mappings, Array]:
        """The results of `compute_logits`, `constrain` and `aggregate`."""
        z, saved = self.compute_logits(x, params, convention)
        mappings = self.constrain(z, layout, convention)
        u = self.aggregate(x, mappings.pre if previous_pre is None else previous_pre)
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
        """The new streams, and the results of `layer_pre` on them."""
        x = self.layer_post(post, convention, out)
        return x, *self.layer_pre(x, params, layout, convention, previous_pre)

    def post_collapse(
        self,
        post: Post,
        h_pre: Array,
        convention: Convention,
        collapse: Callable[[Array, Array], Array],
    ) -> Array:
        """``collapse(x_next, h_pre)``, which must treat each token alone."""
        return collapse(self.layer_post(post, convention), h_pre)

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
        """All that follows the sublayer's pullback. `earlier_post` is the layer before's h_post."""
        grad_z, terms, grad_previous = self.coefficients_backward(grads, layer, layout, convention)
        grad_x, grad_params = self.compute_logits_backward(
            grad_z, layer.post.x, params, convention, layer.saved, terms, out
        )
        grad_y = None if earlier_post is None else self.aggregate(grad_x, earlier_post)
        return Downstream(grad_x, grad_params, grad_previous, grad_y)

    def coefficients_backward(
        self, grads: Upstream, layer: Layer, layout: Layout, convention: Convention
    ) -> tuple[Array, list[Term], Array | None]:
        """The gradient of the logits, two terms of that of x, and that of a previous h_pre."""
        terms, grad = self.mixing_backward(grads.x_next, grads.u, *layer[:2], convention)
        grad_pre, grad_previous = self.route_pre(grad.pre, grads.h_pre, convention)
        grad = Mappings(grad_pre, grad.post, grad.res)
        return self.constrain_backward(grad, layer.z, layout, convention), terms, grad_previous

    def route_pre(
        self, grad_applied: Array, grad_own: Any, convention: Convention
    ) -> tuple[Array, Array | None]:
        """The gradients of a layer's own h_pre and of the previous one, which a lag applies."""
        if convention.pre_lag:
            return grad_own, grad_applied
        return grad_applied if grad_own is None else self.add(grad_own, grad_applied), None

    def head(self, x: Array, params: Params, convention: Convention) -> Array:
        z, _ = self.compute_logits(x, params, convention)
        return self.aggregate(x, self.pre_gate(self.clamp(z, convention.gate_clamp), convention))

    def head_backward(
        self, grad: Array, x: Array, params: Params, convention: Convention
    ) -> tuple[Array, Params]:
        z, saved = self.compute_logits(x, params, convention)
        clamped = self.clamp(z, convention.gate_clamp)
        h_pre = self.pre_gate(clamped, convention)
        direct, grad_h_pre = self.aggregate_backward(grad, x, h_pre, alone=False)
        grad_clamped = self.pre_gate_backward(grad_h_pre, clamped, convention)
        grad_z = self.clamp_backward(grad_clamped, z, convention.gate_clamp)
        return self.compute_logits_backward(grad_z, x, params, convention, saved, [direct])


@quiet
def sum_terms(terms: Sequence[Term]) -> Array:
    """Their sum, in the type that is computed with."""
    arrays = (term.multiply() if isinstance(term, tuple) else widen(term) for term in terms)
    return functools.reduce(np.add, arrays)


def _has_invalid_logit(z: Array) -> Array:
    return (np.isnan(z) | (z == np.inf)).any(1)
