"""The functions that every framework gets, as pairs of NumPy passes over flat lists of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mhc_np.arrays import Array, ArrayLike
from mhc_np.checks import check_choice
from mhc_np.conventions import DEFAULT_CONVENTION, ConventionLike
from mhc_np.ops import ends, layer, mixing, sinkhorn
from mhc_np.ops.inputs import as_tuple
from mhc_np.origins import convention_for
from mhc_np.params import HeadParams, LayerParams, Mappings

Tensor = Any


@dataclass(frozen=True)
class Passes:
    """A function's forward and backward pass, in NumPy.

    ``forward(*args)`` gives the results, and ``backward(grads, *args)`` a gradient for each
    argument. An argument may be None, and then so is its gradient.
    """

    forward: Callable[..., Sequence[Array]]
    backward: Callable[..., Sequence[Array | None]]


class Functions:
    """The public functions of one framework, built from two functions that it supplies.

    ``convert(name, value)`` makes a tensor of an argument, and ``apply(passes, *tensors)`` runs a
    pair of `Passes` under the framework's autograd.
    """

    def __init__(
        self,
        convert: Callable[[str, ArrayLike], Tensor],
        apply: Callable[..., Sequence[Tensor]],
    ) -> None:
        self._convert, self._apply = convert, apply

    def sinkhorn(
        self,
        logits: Tensor,
        iterations: int | None = None,
        *,
        convention: ConventionLike = "plain",
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.sinkhorn`, on this framework's tensors and under its autograd."""
        options = _options(convention, backend)
        passes = Passes(
            lambda z: [sinkhorn.sinkhorn(z, iterations, **options)],
            lambda grads, z: [sinkhorn.sinkhorn_backward(grads[0], z, iterations, **options)],
        )
        return self._run(passes, {"logits": logits})[0]

    def layer_pre(
        self,
        x: Tensor,
        params: Sequence[Tensor],
        *,
        previous_pre: Tensor = None,
        convention: ConventionLike = DEFAULT_CONVENTION,
        backend: str = "auto",
    ) -> tuple[Tensor, Mappings]:
        """`mhc_np.layer_pre`, on this framework's tensors and under its autograd."""
        options = _options(convention_for(convention, params), backend)

        def forward(x: Array, previous: Array | None, *params: Any) -> Sequence[Array]:
            u, mappings = layer.layer_pre(x, LayerParams(*params), previous_pre=previous, **options)
            return u, *mappings

        def backward(grads: Any, x: Array, previous: Array | None, *params: Any) -> Any:
            grad_x, grad_params, *lagged = layer.layer_pre_backward(
                (grads[0], grads[1:]), x, LayerParams(*params), previous_pre=previous, **options
            )
            return grad_x, lagged[0] if lagged else None, *grad_params

        args = {"x": x, "previous_pre": previous_pre} | _named("params", params, LayerParams)
        u, *mappings = self._run(Passes(forward, backward), args)
        return u, Mappings(*mappings)

    def layer_post(
        self,
        x: Tensor,
        y: Tensor,
        h_post: Tensor,
        h_res: Tensor,
        *,
        convention: ConventionLike = "plain",
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.layer_post` without `out`, on this framework's tensors and under its autograd."""
        options = _options(convention, backend)
        passes = Passes(
            lambda *args: [mixing.layer_post(*args, **options)],
            lambda grads, *args: mixing.layer_post_backward(grads[0], *args, **options),
        )
        return self._run(passes, {"x": x, "y": y, "h_post": h_post, "h_res": h_res})[0]

    def collapse(
        self,
        x: Tensor,
        head: Sequence[Tensor] | None = None,
        *,
        convention: ConventionLike = DEFAULT_CONVENTION,
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.collapse`, on this framework's tensors and under its autograd."""
        options = _options(convention_for(convention, head), backend)

        def forward(x: Array, *head: Array) -> Sequence[Array]:
            return [ends.collapse(x, HeadParams(*head) if head else None, **options)]

        def backward(grads: Any, x: Array, *head: Array) -> Sequence[Array]:
            params = HeadParams(*head) if head else None
            grad_x, grad_head = ends.collapse_backward(grads[0], x, params, **options)
            return grad_x, *(grad_head or ())

        args = {"x": x} | ({} if head is None else _named("head", head, HeadParams))
        return self._run(Passes(forward, backward), args)[0]

    def _run(self, passes: Passes, args: dict[str, Any]) -> Sequence[Tensor]:
        tensors = [None if v is None else self._convert(name, v) for name, v in args.items()]
        return self._apply(passes, *tensors)


def _options(convention: ConventionLike, backend: str) -> dict[str, Any]:
    check_choice("backend", backend, ("auto", "numpy", "numba"))  # the tensors come to the CPU
    return {"convention": convention, "backend": backend}


def _named(name: str, params: Any, kind: type[LayerParams | HeadParams]) -> dict[str, Any]:
    """The fields of `params` by their names in error messages, such as "params.weight"."""
    values = as_tuple(name, params, kind._fields)
    return {f"{name}.{field}": value for field, value in zip(kind._fields, values, strict=True)}
