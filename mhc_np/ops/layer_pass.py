"""The steps of a layer chained together, forward and backward, on any backend."""

from collections.abc import Callable, Sequence
from typing import Any

from mhc_np.arrays import Array, ArrayLike
from mhc_np.backend import Backend, Params, Saved, Term
from mhc_np.conventions import Convention
from mhc_np.layout import Layout
from mhc_np.ops.backends import residual_work, select_backend
from mhc_np.ops.inputs import Coefficients, Streams, as_tuple
from mhc_np.ops.places import place_of
from mhc_np.params import LayerParams, Mappings

SublayerPullback = Callable[[Array], tuple[Any, Any]]
SublayerVjp = Callable[[Array], tuple[Any, SublayerPullback]]


class LayerPass:
    """One layer on one input: its coefficients, and what follows from them.

    The arguments are checked ones, with one token axis. A static layer has no `params`, and its
    logits and `mappings` have a token axis of length 1.
    `previous_pre` replaces h_pre in the aggregation.
    """

    def __init__(
        self,
        backend: Backend,
        convention: Convention,
        layout: Layout,
        x: Array,
        params: LayerParams,
        previous_pre: Array | None = None,
    ) -> None:
        self.backend, self.convention, self.layout = backend, convention, layout
        self.x, self.previous_pre = x, previous_pre
        self.place = place_of(x)
        weight, self.bias, scale = params
        self.params = None if weight is None or scale is None else Params(weight, self.bias, scale)

    def pre(self) -> Array:
        """Compute the coefficients, and return u. This or `replay` must run first."""
        if self.params is None:
            self.replay()
            return self.backend.aggregate(self.x, self._applied_pre())
        self.logits, self.saved, self.mappings, u = self.backend.layer_pre(
            self.x, self.params, self.layout, self.convention, self.previous_pre
        )
        return u

    def replay(self) -> None:
        """Compute the coefficients alone."""
        if self.params is None:
            self._constrain(self.bias.reshape(1, -1), None)
        else:
            self._constrain(*self.backend.compute_logits(self.x, self.params, self.convention))

    def each_token(self, coefficients: Array) -> Array:
        tokens = len(self.x)
        if len(coefficients) == tokens:
            return coefficients
        return self.place.broadcast(coefficients, (tokens, *coefficients.shape[1:]))

    def post(self, y: Array) -> Array:
        return self.backend.layer_post(self.x, y, *self._post_and_res(), self.convention)

    def advance(self, y: Array) -> tuple[Array, Array]:
        """What the next layer of a stack starts from: the streams, and this layer's h_pre."""
        return self.post(y), self.each_token(self.mappings.pre)

    def pre_backward(
        self, grad_u: Array, grad: Any, other_terms: Sequence[Term] = ()
    ) -> tuple[Array, LayerParams, Array | None]:
        """From the gradients of u and `mappings`, those of x, the parameters and previous_pre.

        `grad` has the gradients of `mappings`. That of h_pre may be None, for zero.
        """
        backend, place, x = self.backend, self.place, self.x
        term, grad_h_pre = backend.aggregate_backward(grad_u, x, self._applied_pre(), False)
        terms = [*other_terms, term]
        lagged = self.previous_pre is not None
        grad_pre, grad_post, grad_res = grad
        if not lagged:
            own = place.sum_to_shape(grad_h_pre, self.mappings.pre.shape)
            grad_pre = own if grad_pre is None else place.add(grad_pre, own)
        elif grad_pre is None:
            grad_pre = place.full(grad_post.shape, 0, grad_post.dtype)
        grad = Mappings(grad_pre, grad_post, grad_res)
        grad_logits = backend.constrain_backward(grad, self.logits, self.layout, self.convention)

        if self.params is None:
            grad_params = LayerParams(None, grad_logits.reshape(-1), None)
        else:
            term, *grads = backend.compute_logits_backward(
                grad_logits, x, self.params, self.convention, self.saved
            )
            terms.append(term)
            grad_params = LayerParams(*grads)
        return backend.add_terms(x, terms), grad_params, grad_h_pre if lagged else None

    def backward(
        self, grad: Array, y: Array, f_pullback: SublayerPullback, grad_pre: Array | None = None
    ) -> tuple[Array, LayerParams, Array | None, Any]:
        """Like `pre_backward`, from the gradient of `post(y)`, and with the sublayer's own.

        `grad_pre` is the gradient, for each token, of the next layer's use of this one's h_pre.
        """
        term, grad_y, grad_post, grad_res = self.backend.layer_post_backward(
            grad, self.x, y, *self._post_and_res(), self.convention, False
        )
        grad_u, anything = f_pullback(grad_y)
        pre, post, res = self.mappings
        sum_to_shape = self.place.sum_to_shape
        grad_mappings = (
            None if grad_pre is None else sum_to_shape(grad_pre, pre.shape),
            sum_to_shape(grad_post, post.shape),
            sum_to_shape(grad_res, res.shape),
        )
        return *self.pre_backward(grad_u, grad_mappings, [term]), anything

    def _constrain(self, logits: Array, saved: Saved) -> None:
        self.logits, self.saved = logits, saved
        self.mappings = self.backend.constrain(logits, self.layout, self.convention)

    def _applied_pre(self) -> Array:
        if self.previous_pre is None:
            return self.each_token(self.mappings.pre)
        return self.previous_pre

    def _post_and_res(self) -> tuple[Array, Array]:
        return self.each_token(self.mappings.post), self.each_token(self.mappings.res)


def select_layer_backend(
    name: str, streams: Streams, layout: Layout, convention: Convention, layers: int = 1
) -> Backend:
    x = streams.values
    work = x.size + residual_work(len(x), layout, convention)
    return select_backend(name, x, layers * work)


def call_sublayer_vjp(
    name: str, f_vjp: SublayerVjp, streams: Streams, u: Array
) -> tuple[Array, SublayerPullback]:
    """Call the user's function with the user's leading axes, and check what comes back."""
    y, f_pullback = as_tuple(f"{name}(u)", f_vjp(streams.restore(u)), ("y", "f_pullback"))
    check_callable(f"{name}(u)[1]", f_pullback)

    def checked_pullback(grad_y: Array) -> tuple[Array, Any]:
        result = f_pullback(streams.restore(grad_y))
        grad_u, anything = as_tuple(f"the pullback of {name}", result, ("grad_u", "anything"))
        return streams.gradient(f"grad_u of {name}", grad_u, streams.width), anything

    return streams.vector(f"y of {name}", y), checked_pullback


def check_previous_pre(
    streams: Streams, previous_pre: ArrayLike, convention: Convention
) -> Coefficients | None:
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
