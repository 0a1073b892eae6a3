"""Describes each function that the frameworks get: its passes in NumPy, and its results' shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from mhc_np.arrays import Array, Shape, compute_type
from mhc_np.ops import ends, history, layer, mixing, simplex, sinkhorn
from mhc_np.params import HeadParams, LayerParams

Arrays = Mapping[str, Array]  # by their names in error messages. An argument of None is left out.
Shapes = Mapping[str, Shape]
PARAMS = tuple(f"params.{name}" for name in LayerParams._fields)
HEAD = tuple(f"head.{name}" for name in HeadParams._fields)


class Result(NamedTuple):
    """A result's shape, and its type: the first argument's, the one computed with, or int32."""

    shape: Shape
    dtype: Literal["first", "computed", "saved"]


@dataclass(frozen=True)
class Function:
    """A differentiable function. Its first argument has the token axes, which may be any.

    Attributes
    ----------
    results : ``results(shapes)`` gives a `Result` for each result. Sizes may be symbolic.
    forward : ``forward(arrays, out, **options)`` gives the results.
    backward : ``backward(grads, arrays, out, **options)`` gives the gradients by name.
        `out` has memory that a result may take, by position or by name. It is often empty.
    shared : the arguments that have no token axes.
    broadcast : for each argument that is broadcast to the tokens, the number of its own last axes.
    saves : whether the last result is only for the backward pass, as its ``arrays["saved"]``.
    """

    results: Callable[[Shapes], list[Result]]
    forward: Callable[..., Sequence[Array]]
    backward: Callable[..., Mapping[str, Array | None]]
    shared: tuple[str, ...] = ()
    broadcast: Mapping[str, int] = field(default_factory=dict)
    saves: bool = False


def _of_logits(forward: Callable[..., Array], backward: Callable[..., Array]) -> Function:
    """Describe a function of logits alone, whose result has their shape."""
    return Function(
        lambda shapes: [Result(shapes["logits"], "computed")],
        lambda a, out, **options: [forward(a["logits"], **options)],
        lambda grads, a, out, **options: {"logits": backward(grads[0], a["logits"], **options)},
    )


def _like_x(shapes: Shapes) -> list[Result]:
    return [Result(shapes["x"], "first")]


def _one_stream(shapes: Shapes) -> list[Result]:
    return [Result((*shapes["x"][:-2], shapes["x"][-1]), "first")]


def _pre_results(shapes: Shapes) -> list[Result]:
    (*leading, n, _), (m,) = shapes["x"], shapes["params.bias"]
    gates = (*leading, n) if "params.weight" in shapes else (n,)
    mappings = [Result(shape, "computed") for shape in (gates, gates, (*gates, n))]
    return [*_one_stream(shapes), *mappings, Result((*leading, 2 * _saved_width(m, n)), "saved")]


def _pre(a: Arrays, out: Mapping[int, Array], **options: Any) -> Sequence[Array]:
    x, params = a["x"], LayerParams._make(map(a.get, PARAMS))
    u, mappings, saved = layer.layer_pre_saving(
        x, params, previous_pre=a.get("previous_pre"), out=out.get(0), **options
    )
    *leading, n, _ = x.shape
    width = _saved_width(len(params.bias), n)
    if saved is None:
        return u, *mappings, np.zeros((*leading, 2 * width), np.int32)
    z, sums = saved
    rows = np.concatenate([np.ones((len(z), 1)), z, mappings.pre.reshape(-1, n), sums], axis=1)
    return u, *mappings, rows.view(np.int32).reshape(*leading, 2 * width)


def _saved_width(m: int, n: int) -> int:
    """The length of a token's saved row: 1 if the backend saved anything, z, h_pre, and its sums.

    The row is float64, and travels as pairs of int32, since JAX may have no float64.
    """
    return 1 + m + n + (m + 2)


def _unpack(saved: Array, x: Array, m: int) -> tuple[Array, Array, Array] | None:
    """Return z, the sums and h_pre from the saved rows, or None if they must be computed again."""
    rows = np.ascontiguousarray(saved).view(np.float64).reshape(-1, saved.shape[-1] // 2)
    if not (len(rows) and rows[:, 0].all()):
        return None
    dtype, end = compute_type(x.dtype), 1 + m + x.shape[-2]
    return (
        rows[:, 1 : 1 + m].astype(dtype),
        rows[:, end:].copy(),
        rows[:, 1 + m : end].astype(dtype),
    )


def _pre_backward(grads: Sequence[Array], a: Arrays, out: Arrays, **options: Any) -> Any:
    x, params, (grad_u, *grad_mappings) = a["x"], LayerParams._make(map(a.get, PARAMS)), grads
    if params.weight is None:  # a static layer's mappings were repeated along any batch axes
        batch = tuple(range(grad_mappings[0].ndim - 1))
        grad_mappings = [grad.sum(batch) for grad in grad_mappings]
    grad_x, grad_params, *lagged = layer.layer_pre_backward_saved(
        (grad_u, grad_mappings),
        x,
        params,
        _unpack(a["saved"], x, len(params.bias)),
        previous_pre=a.get("previous_pre"),
        out=out.get("x"),
        **options,
    )
    return dict(zip(("x", *PARAMS, "previous_pre"), (grad_x, *grad_params, *lagged), strict=False))


_POST = "x", "y", "h_post", "h_res"


def _post(a: Arrays, out: Mapping[int, Array], **options: Any) -> Sequence[Array]:
    return [mixing.layer_post(*map(a.get, _POST), out=out.get(0), **options)]


def _post_backward(grads: Sequence[Array], a: Arrays, out: Arrays, **options: Any) -> Any:
    results = mixing.layer_post_backward_into(
        grads[0], *map(a.get, _POST), out=(out.get("x"), out.get("y")), **options
    )
    return dict(zip(_POST, results, strict=True))


def _head(a: Arrays) -> HeadParams | None:
    return HeadParams._make(map(a.get, HEAD)) if HEAD[0] in a else None


def _collapse(a: Arrays, out: Mapping[int, Array], **options: Any) -> Sequence[Array]:
    return [ends.collapse(a["x"], _head(a), **options)]


def _collapse_backward(grads: Sequence[Array], a: Arrays, out: Arrays, **options: Any) -> Any:
    grad_x, grad_head = ends.collapse_backward(grads[0], a["x"], _head(a), **options)
    return dict(zip(("x", *HEAD), (grad_x, *(grad_head or ())), strict=False))


def _history(a: Arrays, state_axes: int | None) -> Any:
    """A list of states or, given the axes that each has in one sample, an array with H first."""
    if state_axes is None:
        return [array for name, array in a.items() if name.startswith("history")]
    batch = a["x"].ndim - state_axes
    return np.moveaxis(a["history"], batch, 0) if batch else a["history"]


def _skip(
    a: Arrays, out: Mapping[int, Array], state_axes: int | None = None, **options: Any
) -> Sequence[Array]:
    return [history.history_skip(a["x"], _history(a, state_axes), a["logits"], **options)]


def _skip_backward(
    grads: Sequence[Array], a: Arrays, out: Arrays, state_axes: int | None = None, **options: Any
) -> Any:
    grad_x, grad_states, grad_logits = history.history_skip_backward(
        grads[0], a["x"], _history(a, state_axes), a["logits"], **options
    )
    if state_axes is not None:
        grad_states = [np.ascontiguousarray(np.moveaxis(grad_states, 0, grad_x.ndim - state_axes))]
    return dict(zip(a, (grad_x, *grad_states, grad_logits), strict=True))


_SKIP = Function(_like_x, _skip, _skip_backward)

FUNCTIONS = {
    "sinkhorn": _of_logits(sinkhorn.sinkhorn, sinkhorn.sinkhorn_backward),
    "layer_pre": Function(
        _pre_results, _pre, _pre_backward, PARAMS, broadcast={"previous_pre": 1}, saves=True
    ),
    "layer_post": Function(_like_x, _post, _post_backward, broadcast={"h_post": 1, "h_res": 2}),
    "collapse": Function(_one_stream, _collapse, _collapse_backward, shared=HEAD),
    "project_simplex": _of_logits(simplex.project_simplex, simplex.project_simplex_backward),
    "project_identity_preserving": _of_logits(
        simplex.project_identity_preserving, simplex.project_identity_preserving_backward
    ),
    "history_skip": _SKIP,
    "history_skip_matrix": replace(_SKIP, shared=("logits",)),
}
