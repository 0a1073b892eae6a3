"""Defines `Backend`: the steps of a layer, and the composites that chain those steps.

`Backend` itself is the backend "numpy": each step runs its reference. The kernels subclass it. They
override the steps that they make faster, and the composites that they fuse into one pass. Any step
or composite that a CPU backend leaves to this class works together with those that it overrides.

All arrays are checked and C-contiguous, with one token axis. Streams and their gradients may have
16 bits, and results of that kind take the type of x.

`out` is memory that the result may take: a new array, or the very streams or gradient that it
replaces. A backend is free to return another array.
"""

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
    """The term of x's gradient that comes through u, kept as its two factors."""

    h_pre: Factor
    grad_u: Factor

    def multiply(self) -> Array:
        return self.h_pre[:, :, None] * widen(self.grad_u)[:, None]


class Mixed(NamedTuple):
    """The term of x's gradient that comes through h_res, kept as its two factors.

    `transpose` is the convention's.
    """

    h_res: Factor
    grad_x_next: Factor
    transpose: bool

    def multiply(self) -> Array:
        matrix = self.h_res if self.transpose else self.h_res.swapaxes(1, 2)
        return matrix @ widen(self.grad_x_next)


# x feeds three steps, so its gradient is a sum of up to three terms. Kernels keep a term's factors,
# and so write and round the sum only once. Whatever takes terms must take all three forms.
Term = Array | Aggregated | Mixed
# What a backend keeps from `compute_logits` to spare its backward pass some work, or None.
Saved = Any


class Params(NamedTuple):
    """The parameters of a head, or of a layer that is not static."""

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
    """What a layer's forward pass leaves for its backward pass, for each token."""

    post: Post
    h_pre: Array  # as applied to x: with `pre_lag`, that of the layer before
    z: Array
    saved: Saved


class Upstream(NamedTuple):
    """The gradients that a layer's backward pass receives."""

    x_next: Array
    u: Array
    # Of the layer's own h_pre, or None if nothing later reads that. Never None with `pre_lag`.
    h_pre: Array | None


class Downstream(NamedTuple):
    """The gradients that a layer's backward pass returns."""

    x: Array
    params: Any
    previous_pre: Array | None
    earlier_y: Array | None  # of the sublayer's output in the layer before


class Backend:
    """Runs each step by its NumPy reference. The other backends are subclasses."""

    # The steps.

    def compute_logits(
        self, x: Array, params: Params, convention: Convention
    ) -> tuple[Array, Saved]:
        """Return z, and whatever this backend saves for the backward pass."""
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
        """Return the gradients of x and of the parameters. The `terms` are added to that of x."""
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
        """Compute h_res from the res part of z."""
        return RESIDUAL.run(z[:, layout.res], layout.n, convention)

    def residual_backward(
        self, grad: Array, z: Array, layout: Layout, convention: Convention
    ) -> Array:
        """Begin the gradient of z. Only its res part is written; `gates_backward` adds the rest."""
        grad_z = np.empty_like(z)
        grad_z[:, layout.res] = RESIDUAL.run_backward(grad, z[:, layout.res], layout.n, convention)
        return grad_z

    def gates(
        self, z: Array, h_res: Array, layout: Layout, convention: Convention
    ) -> tuple[Array, Array]:
        """Compute h_pre and h_post.

        A token is undefined if it has a logit of NaN or +inf, or NaN in h_res. Then all its
        coefficients become NaN, and `h_res` is changed in place.
        """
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
        """Return a term of x's gradient, and the gradient of h_pre.

        `alone` promises that no other term will be added to this one.
        """
        return AGGREGATE.run_backward(grad, x, h_pre)

    def layer_post(self, post: Post, convention: Convention, out: Array | None = None) -> Array:
        return LAYER_POST.run(*post, convention)

    def layer_post_backward(
        self,
        grad: Array,
        post: Post,
        convention: Convention,
        out: tuple[Array | None, Array | None] = (None, None),
    ) -> tuple[Array, Array, Array, Array]:
        """Return the gradients of the four arguments. `out` is for the first two."""
        grad_x, grad_y, grad_h_post, grad_h_res = LAYER_POST.run_backward(grad, *post, convention)
        return cast(grad_x, post.x.dtype), cast(grad_y, post.x.dtype), grad_h_post, grad_h_res

    def mixing_backward(
        self, grad: Array, grad_u: Array, post: Post, h_pre: Array, convention: Convention
    ) -> tuple[list[Term], Mappings]:
        """Run the backward passes of `layer_post` and `aggregate` together.

        Returns two terms of x's gradient, and the gradients of the coefficients.
        """
        mixed, _, grad_h_post, grad_h_res = LAYER_POST.run_backward(grad, *post, convention)
        aggregated, grad_h_pre = AGGREGATE.run_backward(grad_u, post.x, h_pre)
        return [mixed, aggregated], Mappings(grad_h_pre, grad_h_post, grad_h_res)

    def add_terms(self, x: Array, terms: Sequence[Term]) -> Array:
        """Add up the gradient of x, in the type of x. Each step may give at most one term."""
        return cast(sum_terms(terms), x.dtype)

    # Steps outside the layer.

    @quiet
    def add(self, first: Array, second: Array) -> Array:
        return first + second

    def expand(self, h: Array, n: int) -> Array:
        """Make n streams that equal h. They may be views, so only this backend may read them."""
        return np.repeat(h[:, None], n, 1)

    @quiet
    def sinkhorn(self, logits: Array, convention: Convention) -> Array:
        return sinkhorn.sinkhorn(logits, convention)

    @quiet
    def sinkhorn_backward(self, grad: Array, logits: Array, convention: Convention) -> Array:
        return sinkhorn.sinkhorn_backward(grad, logits, convention)

    @quiet
    def mix_history(self, states: Sequence[Array], weights: Array) -> Array:
        """Compute the weighted sum of the states, in the type of the first one."""
        return cast(history.mix_history([*map(widen, states)], weights), states[0].dtype)

    @quiet
    def mix_history_backward(
        self, grad: Array, states: Sequence[Array], weights: Array
    ) -> tuple[Array, Array]:
        grad_states, grad_weights = history.mix_history_backward(
            widen(grad), [*map(widen, states)], weights
        )
        return cast(grad_states, states[0].dtype), grad_weights

    # The composites, which chain the steps.

    def constrain(self, z: Array, layout: Layout, convention: Convention) -> Mappings:
        """Turn logits into coefficients: clamp them, and apply the residual and the gates."""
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
        out: Array | None = None,
    ) -> tuple[Array, Saved, Mappings, Array]:
        """Run `compute_logits`, `constrain` and `aggregate`. Returns z, saved, mappings and u."""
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
        """Run `layer_post`, then `layer_pre`. Returns the new streams and the latter's results."""
        x = self.layer_post(post, convention, out)
        return x, *self.layer_pre(x, params, layout, convention, previous_pre)

    def post_collapse(
        self,
        post: Post,
        h_pre: Array,
        convention: Convention,
        collapse: Callable[[Array, Array], Array],
    ) -> Array:
        """Run `layer_post`, and return ``collapse(x_next, h_pre)``.

        `collapse` must treat each token alone, because a backend may give it a few at a time.
        """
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
        """Run the part of a layer's backward pass that follows the sublayer's pullback.

        Given `earlier_post`, the h_post of the layer before, it also finds the gradient of that
        layer's y.
        """
        grad_z, terms, grad_previous = self.coefficients_backward(grads, layer, layout, convention)
        grad_x, grad_params = self.compute_logits_backward(
            grad_z, layer.post.x, params, convention, layer.saved, terms, out
        )
        grad_y = None if earlier_post is None else self.aggregate(grad_x, earlier_post)
        return Downstream(grad_x, grad_params, grad_previous, grad_y)

    def coefficients_backward(
        self, grads: Upstream, layer: Layer, layout: Layout, convention: Convention
    ) -> tuple[Array, list[Term], Array | None]:
        """Go back through the mixing and `constrain`, as far as the logits.

        Returns the gradient of z, two terms of x's gradient, and the gradient of `previous_pre` or
        None.
        """
        terms, grad = self.mixing_backward(grads.x_next, grads.u, *layer[:2], convention)
        grad_pre, grad_previous = self.route_pre(grad.pre, grads.h_pre, convention)
        grad = Mappings(grad_pre, grad.post, grad.res)
        return self.constrain_backward(grad, layer.z, layout, convention), terms, grad_previous

    def route_pre(
        self, grad_applied: Array, grad_own: Any, convention: Convention
    ) -> tuple[Array, Array | None]:
        """Return the gradients of a layer's own h_pre and of its `previous_pre`.

        `grad_applied` is that of the weights that made u. With `pre_lag`, those were
        `previous_pre`. Otherwise they were the layer's own, and the second result is None.
        """
        if convention.pre_lag:
            return grad_own, grad_applied
        return grad_applied if grad_own is None else self.add(grad_own, grad_applied), None

    def head(self, x: Array, params: Params, convention: Convention) -> Array:
        """Collapse the streams into one, by weights that are computed as a layer's h_pre is."""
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
    """Add up the terms with NumPy, in float32 or float64."""
    arrays = (term.multiply() if isinstance(term, tuple) else widen(term) for term in terms)
    return functools.reduce(np.add, arrays)


def _has_invalid_logit(z: Array) -> Array:
    """For each token, True if a logit is NaN or +inf. A logit of −inf is a mask, and is valid."""
    return (np.isnan(z) | (z == np.inf)).any(1)
