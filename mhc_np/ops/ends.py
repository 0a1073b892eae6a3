"""The two ends of a stack: one stream into n, and n into one."""

from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, as_gradient, compute_type, quiet
from mhc_np.checks import check_integer
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.backends import Backend, select_backend
from mhc_np.ops.inputs import Streams, sum_to_shape
from mhc_np.params import HeadParams
from mhc_np.reference.layer import pre_gate, sigmoid_slope


def expand(h: ArrayLike, n: int) -> Array:
    """n copies of the hidden state, as the first layer's streams.

    Parameters
    ----------
    h : (..., C) array
    n : int

    Returns
    -------
    x : (..., n, C) array
    """
    return _check_hidden(h)[..., None, :].repeat(check_integer("n", n, minimum=1), axis=-2)


@quiet
def expand_backward(grad: ArrayLike, h: ArrayLike, n: int) -> Array:
    """The backward pass of `expand`.

    Returns
    -------
    grad_h : (..., C) array
    """
    h = _check_hidden(h)
    shape = (*h.shape[:-1], check_integer("n", n, minimum=1), h.shape[-1])
    grad = as_gradient("grad", grad, shape, h.dtype)
    total = grad[..., 0, :].astype(compute_type(h.dtype))
    for stream in range(1, n):  # in order, so that a token's bits do not depend on the batch
        total += grad[..., stream, :]
    return total.astype(h.dtype, copy=False)


def collapse(
    x: ArrayLike,
    head: HeadParams | None = None,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """One stream from n, by the convention's `exit`: their sum, their mean, or a learned head.

    The head is a layer's h_pre and u on parameters of its own, with norm_eps inside the root.

    Parameters
    ----------
    x : (..., n, C) array
    head : HeadParams
        For the exit ``"head"``, and no other.
    convention : str or Convention
    backend : {"auto", "numpy", "numba"}

    Returns
    -------
    (..., C) array
    """
    streams, exit_ = _start(x, head, convention, backend)
    return streams.restore(exit_.forward(streams.values))


def collapse_backward(
    grad: ArrayLike,
    x: ArrayLike,
    head: HeadParams | None = None,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, HeadParams | None]:
    """The backward pass of `collapse`.

    Returns
    -------
    grad_x : (..., n, C) array
    grad_head : HeadParams or None
    """
    streams, exit_ = _start(x, head, convention, backend)
    grad = streams.gradient("grad", grad, streams.width)
    grad_x, grad_head, _ = exit_.backward(grad, streams.values)
    return streams.restore(grad_x), grad_head


class Exit:
    """A convention's exit, on checked streams. `last_pre` is for the exit of that name."""

    def __init__(
        self, backend: Backend, convention: Convention, streams: Streams, head: Any
    ) -> None:
        if (head is None) == (convention.exit == "head"):
            expected = "HeadParams" if head is None else "None"
            raise ValueError(
                f"head: expected {expected}, because the convention's exit is "
                f"{convention.exit!r}, got {'None' if head is None else type(head).__name__}"
            )
        self.backend, self.convention = backend, replace(convention, norm_eps_inside=True)
        self.head = None if head is None else streams.head(head)

    def forward(self, x: Array, last_pre: Array | None = None) -> Array:
        if self.head is not None:
            return self.backend.logits_and_aggregate(x, *self.head, self.convention, None)[2]
        return self.backend.aggregate(x, self._weights(x, last_pre))

    @quiet
    def backward(
        self, grad: Array, x: Array, last_pre: Array | None = None
    ) -> tuple[Array, HeadParams | None, Array | None]:
        """The gradients of x, the head and `last_pre`."""
        backend, rules = self.backend, self.convention
        if self.head is None:
            share, grad_weights = backend.aggregate_backward(grad, x, self._weights(x, last_pre))
            grad_last_pre = grad_weights if rules.exit == "last_pre" else None
            return backend.add_shares(x, [share]), None, grad_last_pre

        weight, bias, scale = self.head
        z, saved = backend.compute_logits(x, weight, bias, scale, rules)
        gates = pre_gate(z, rules)
        share, grad_gates = backend.aggregate_backward(grad, x, gates)
        grad_z = np.where(np.isnan(gates), np.nan, grad_gates * sigmoid_slope(z))
        through_logits, grad_weight, grad_bias, grad_scale = backend.compute_logits_backward(
            grad_z, x, weight, scale, rules, saved
        )
        grad_head = HeadParams(grad_weight, grad_bias, sum_to_shape(grad_scale, (1,)))
        return backend.add_shares(x, [share, through_logits]), grad_head, None

    def _weights(self, x: Array, last_pre: Array | None) -> Array:
        if last_pre is not None and self.convention.exit == "last_pre":
            return last_pre
        weight = 1 / x.shape[1] if self.convention.exit == "mean" else 1
        return np.full(x.shape[:2], weight, compute_type(x.dtype))


def _start(
    x: ArrayLike, head: Any, convention: ConventionLike, backend: str
) -> tuple[Streams, Exit]:
    streams, rules = Streams(x), as_convention(convention)
    if rules.exit == "last_pre":
        raise ValueError(
            "convention: expected the exit 'sum', 'mean' or 'head', got 'last_pre'; "
            "use aggregate with the last layer's h_pre"
        )
    return streams, Exit(select_backend(backend, streams.values.size), rules, streams, head)


def _check_hidden(h: ArrayLike) -> Array:
    array = as_float("h", h)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"h: expected shape (..., C) with C >= 1, got {array.shape}")
    return array
