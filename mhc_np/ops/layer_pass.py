"""Chains the steps of one layer, forward and backward, on any backend."""

from collections.abc import Callable
from typing import Any

from mhc_np.arrays import Array, ArrayLike, cast
from mhc_np.backend import Backend, Downstream, Layer, Params, Post, Saved, Term, Upstream
from mhc_np.conventions import Convention
from mhc_np.layout import Layout
from mhc_np.ops.inputs import Coefficients, Streams, as_tuple
from mhc_np.ops.places import place_of
from mhc_np.params import LayerParams, Mappings

SublayerPullback = Callable[[Array], tuple[Any, Any]]
SublayerVjp = Callable[[Array], tuple[Any, SublayerPullback]]
_UNKNOWN: Any = None


class LayerPass:
    """Runs one layer on one input, and keeps the coefficients for the steps that follow.

    The arguments are checked ones, with one token axis. A static layer has no `params`, and its
    logits and `mappings` have a token axis of length 1.
    `previous_pre` replaces h_pre in the aggregation.

    `pre`, `pre_after`, `replay` or `resume` must run first. They leave the layer's input in `x`.
    """

    x: Any

    def __init__(
        self,
        backend: Backend,
        convention: Convention,
        layout: Layout,
        params: LayerParams,
        previous_pre: Array | None = None,
    ) -> None:
        self.backend, self.convention, self.layout = backend, convention, layout
        weight, bias, scale = params
        self.previous_pre, self.bias = previous_pre, bias
        self.params: Any = None if weight is None or scale is None else Params(weight, bias, scale)

    def pre(self, x: Array, out: Array | None = None) -> Array:
        """Compute the coefficients, and return u, which may take the memory `out`."""
        if self.params is None:
            self.replay(x)
            return self.backend.aggregate(x, self._applied_pre())
        self.x = x
        self.logits, self.saved, self.mappings, u = self.backend.layer_pre(
            x, self.params, self.layout, self.convention, self.previous_pre, out
        )
        return u

    def pre_after(self, post: Post, out: Array | None) -> Array:
        """Run `layer_post` for the layer before, and then `pre` on the streams that it writes."""
        if self.params is None:
            return self.pre(self.backend.layer_post(post, self.convention, out))
        self.x, self.logits, self.saved, self.mappings, u = self.backend.post_pre(
            post, self.params, self.layout, self.convention, self.previous_pre, out
        )
        return u

    def replay(self, x: Array) -> None:
        """Compute the coefficients, without u."""
        self.x, self.logits, self.saved = x, self.bias.reshape(1, -1), None
        if self.params is not None:
            self.logits, self.saved = self.backend.compute_logits(x, self.params, self.convention)
        self.mappings = self.backend.constrain(self.logits, self.layout, self.convention)

    def resume(self, x: Array, logits: Array, saved: Saved, h_pre: Array) -> None:
        """Take what an earlier pass on x left, as far as `pre_backward` needs it."""
        self.x, self.logits, self.saved = x, logits, saved
        self.mappings = Mappings(h_pre, _UNKNOWN, _UNKNOWN)

    def each_token(self, coefficients: Array) -> Array:
        """Repeat a static layer's coefficients for every token. Others are returned as they are."""
        if self.params is not None:
            return coefficients
        return place_of(coefficients).broadcast(
            coefficients, (len(self.x), *coefficients.shape[1:])
        )

    def post(self, y: Array) -> Post:
        """Gather the arguments of this layer's `layer_post`, given the sublayer's output."""
        _, h_post, h_res = self.mappings
        if self.params is None:
            h_post, h_res = self.each_token(h_post), self.each_token(h_res)
        return Post(self.x, y, h_post, h_res)

    def sublayer_gradient(self, grad: Array) -> Array:
        """Compute the gradient of y from that of the new streams."""
        return cast(self.backend.aggregate(grad, self.each_token(self.mappings.post)), self.x.dtype)

    def backward(
        self, grads: Upstream, y: Array, earlier_post: Array | None = None, out: Array | None = None
    ) -> Downstream:
        """Run `Backend.layer_backward`, or its equivalent for a static layer.

        Here `grads.h_pre` may be None even with `pre_lag`, and then stands for zero.
        """
        backend, convention, h_pre = self.backend, self.convention, self._applied_pre()
        if convention.pre_lag and grads.h_pre is None:
            grads = grads._replace(h_pre=place_of(y).full(h_pre.shape, 0, h_pre.dtype))
        if self.params is not None:
            layer = Layer(self.post(y), h_pre, self.logits, self.saved)
            return backend.layer_backward(
                grads, layer, self.params, self.layout, convention, earlier_post, out
            )

        terms, grad = backend.mixing_backward(
            grads.x_next, grads.u, self.post(y), h_pre, convention
        )
        grad_pre, grad_previous = backend.route_pre(grad.pre, grads.h_pre, convention)
        summed = map(self._sum_tokens, (grad_pre, grad.post, grad.res))
        grad_x, grad_params = self._back_from_mappings(Mappings(*summed), terms, None)
        grad_y = None if earlier_post is None else backend.aggregate(grad_x, earlier_post)
        return Downstream(grad_x, grad_params, grad_previous, grad_y)

    def pre_backward(
        self, grad_u: Array, grad: Mappings, out: Array | None
    ) -> tuple[Array, Any, Array | None]:
        """Run the backward pass of `pre`, from the gradients of u and of `mappings`.

        Returns the gradients of x, the parameters and `previous_pre`.
        """
        backend, convention = self.backend, self.convention
        term, grad_applied = backend.aggregate_backward(
            grad_u, self.x, self._applied_pre(), alone=False
        )
        if self.params is None and not convention.pre_lag:
            grad_applied = self._sum_tokens(grad_applied)
        grad_pre, grad_previous = backend.route_pre(grad_applied, grad.pre, convention)
        return *self._back_from_mappings(grad._replace(pre=grad_pre), [term], out), grad_previous

    def _back_from_mappings(
        self, grad: Mappings, terms: list[Term], out: Array | None
    ) -> tuple[Array, Any]:
        """Return the gradients of x, with `terms` added, and of the parameters."""
        backend, convention = self.backend, self.convention
        grad_z = backend.constrain_backward(grad, self.logits, self.layout, convention)
        if self.params is None:
            return backend.add_terms(self.x, terms), (None, grad_z.reshape(-1), None)
        return backend.compute_logits_backward(
            grad_z, self.x, self.params, convention, self.saved, terms, out
        )

    def _sum_tokens(self, grad: Array) -> Array:
        return place_of(grad).sum_to_shape(grad, (1, *grad.shape[1:]))

    def _applied_pre(self) -> Array:
        """The weights that make u, for each token."""
        if self.previous_pre is None:
            return self.each_token(self.mappings.pre)
        return self.previous_pre


def call_sublayer_vjp(
    name: str, f_vjp: SublayerVjp, streams: Streams, u: Array
) -> tuple[Array, SublayerPullback]:
    """Call the user's `f_vjp` on u, and return y and the pullback.

    The user's functions see the user's leading axes, and all that they return is checked.
    """
    y, f_pullback = as_tuple(f"{name}(u)", f_vjp(streams.restore(u)), ("y", "f_pullback"))
    check_callable(f"{name}(u)[1]", f_pullback)

    def checked_pullback(grad_y: Array) -> tuple[Array, Any]:
        result = f_pullback(streams.restore(grad_y))
        grad_u, sublayer_grads = as_tuple(f"the pullback of {name}", result, ("grad_u", "anything"))
        return streams.gradient(f"grad_u of {name}", grad_u, streams.width), sublayer_grads

    return streams.vector(f"y of {name}", y), checked_pullback


def check_previous_pre(
    streams: Streams, previous_pre: ArrayLike, convention: Convention
) -> Coefficients | None:
    """Check `previous_pre` if it is given. Only a convention with `pre_lag` accepts it."""
    if previous_pre is None:
        return None
    if not convention.pre_lag:
        raise ValueError(
            "previous_pre: expected None, because the convention has no pre_lag, "
            f"got {type(previous_pre).__name__}"
        )
    return streams.coefficients("previous_pre", previous_pre, streams.n)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name}: expected a function, got {type(value).__name__}")
