"""The public functions at the ends of a stack, which turn one stream into n, and n into one."""

from typing import Any

from mhc_np.arrays import Array, ArrayLike, cast, compute_type
from mhc_np.backend import Backend, Post
from mhc_np.checks import check_integer
from mhc_np.conventions import (
    DEFAULT_CONVENTION,
    Convention,
    ConventionLike,
    head_convention,
)
from mhc_np.ops.backends import select_for_streams
from mhc_np.ops.inputs import Streams, as_gradient, open_streams
from mhc_np.ops.places import Place, give_all, open_place, place_of
from mhc_np.origins import convention_for
from mhc_np.params import HeadParams


def expand(h: ArrayLike, n: int) -> Array:
    """Copy the hidden state n times, to make the first layer's streams.

    Parameters
    ----------
    h : (..., C) array
    n : int

    Returns
    -------
    x : (..., n, C) array
    """
    place = open_place("auto", h)
    n, h = check_integer("n", n, minimum=1), check_hidden(h, place)
    *leading, width = h.shape
    return place.give(place.expand(h.reshape(-1, width), n).reshape(*leading, n, width))


def expand_backward(grad: ArrayLike, h: ArrayLike, n: int) -> Array:
    """The backward pass of `expand`.

    Returns
    -------
    grad_h : (..., C) array
    """
    place = open_place("auto", h)
    h = check_hidden(h, place)
    shape = (*h.shape[:-1], check_integer("n", n, minimum=1), h.shape[-1])
    grad = as_gradient("grad", grad, shape, h.dtype, place)
    total = place.sum_streams(grad.reshape(-1, *shape[-2:]))
    return place.give(cast(total, h.dtype).reshape(h.shape))


def collapse(
    x: ArrayLike,
    head: HeadParams | None = None,
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> Array:
    """Reduce n streams to one, by the convention's `exit`: their sum, their mean, or a head.

    The head computes a weighted sum as a layer computes u, with parameters of its own, and with the
    convention's `head_` fields in the place of the layers'. For the exit ``"last_pre"``, use
    `aggregate` with the last layer's h_pre instead.

    Parameters
    ----------
    x : (..., n, C) array
    head : HeadParams
        For the exit ``"head"``, and no other.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    (..., C) array
    """
    streams, exit_ = _open_exit(x, head, convention, backend)
    return streams.restore(exit_.forward(streams.values))


def collapse_backward(
    grad: ArrayLike,
    x: ArrayLike,
    head: HeadParams | None = None,
    *,
    convention: ConventionLike = DEFAULT_CONVENTION,
    backend: str = "auto",
) -> tuple[Array, HeadParams | None]:
    """The backward pass of `collapse`.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_head : HeadParams or None
    """
    streams, exit_ = _open_exit(x, head, convention, backend)
    grad = streams.gradient("grad", grad, streams.width)
    grad_x, grad_head, _ = exit_.backward(grad, streams.values)
    return streams.restore(grad_x), give_all(HeadParams, grad_head)


class Exit:
    """Reduces checked streams to one, as the convention's `exit` says.

    The methods take `last_pre`, the last layer's h_pre, which only the exit ``"last_pre"`` uses.
    """

    def __init__(
        self, backend: Backend, convention: Convention, streams: Streams, head: Any
    ) -> None:
        if (head is None) == (convention.exit == "head"):
            expected = "HeadParams" if head is None else "None"
            raise ValueError(
                f"head: expected {expected}, because the convention's exit is "
                f"{convention.exit!r}, got {'None' if head is None else type(head).__name__}"
            )
        self.backend, self.n, self.dtype = backend, streams.n, streams.values.dtype
        self.weight = 1 / streams.n if convention.exit == "mean" else 1
        # Whether the backward pass needs x. If it does not, `spread` is enough.
        self.needs_streams = convention.exit in ("head", "last_pre")
        self.convention = head_convention(convention)
        self.head = None if head is None else streams.head(head)

    def forward(self, x: Array, last_pre: Array | None = None) -> Array:
        if self.head is not None:
            return self.backend.head(x, self.head, self.convention)
        return self.backend.aggregate(x, self._weights(x, last_pre))

    def backward(
        self, grad: Array, x: Array, last_pre: Array | None = None
    ) -> tuple[Array, Any, Array | None]:
        """Return the gradients of x, the head and `last_pre`. One that is not used gets None."""
        backend, convention = self.backend, self.convention
        if self.head is None:
            weights = self._weights(x, last_pre)
            term, grad_weights = backend.aggregate_backward(grad, x, weights, alone=True)
            grad_last_pre = grad_weights if convention.exit == "last_pre" else None
            return backend.add_terms(x, [term]), None, grad_last_pre

        return *backend.head_backward(grad, x, self.head, convention), None

    def after(self, post: Post, last_pre: Array) -> Array:
        """Run the last layer's `layer_post` and then `forward`, which a backend may fuse."""
        return self.backend.post_collapse(post, last_pre, self.convention, self.forward)

    def spread(self, grad: Array) -> Array:
        """Return the gradient of x for a sum or a mean, neither of which needs x to find it."""
        tokens, width = grad.shape
        weights = place_of(grad).full((tokens, 1), self.weight, compute_type(grad.dtype))
        each = self.backend.aggregate(grad.reshape(tokens, 1, width), weights)
        return self.backend.expand(cast(each, self.dtype), self.n)

    def _weights(self, x: Array, last_pre: Array | None) -> Array:
        """The weight of each stream of each token, for an exit without a head."""
        if last_pre is not None and self.convention.exit == "last_pre":
            return last_pre
        return place_of(x).full(x.shape[:2], self.weight, compute_type(x.dtype))


def _open_exit(
    x: ArrayLike, head: Any, convention: ConventionLike, backend: str
) -> tuple[Streams, Exit]:
    """Check the arguments of `collapse`, and choose its backend."""
    streams, convention = open_streams(x, backend), convention_for(convention, head)
    if convention.exit == "last_pre":
        raise ValueError(
            "convention: expected the exit 'sum', 'mean' or 'head', got 'last_pre'; "
            "use aggregate with the last layer's h_pre"
        )
    chosen = select_for_streams(backend, streams.values, streams.n)
    return streams, Exit(chosen, convention, streams, head)


def check_hidden(h: ArrayLike, place: Place) -> Array:
    """Take the hidden state h, and check that it has channels."""
    array = place.take("h", h)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"h: expected shape (..., C) with C >= 1, got {array.shape}")
    return array
