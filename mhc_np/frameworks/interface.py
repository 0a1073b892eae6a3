"""The public signatures, which are the same in every framework.

`torch.compile` traces this file. So it only sorts the arguments into tensors and plain options,
and keeps to the Python that PyTorch 2.6 can trace, which has no `|` and no `vars`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mhc_np.arrays import ArrayLike
from mhc_np.conventions import DEFAULT_CONVENTION, Convention, ConventionLike, as_convention
from mhc_np.frameworks.functions import HEAD, PARAMS
from mhc_np.ops.inputs import as_tuple
from mhc_np.origins import convention_for
from mhc_np.params import HeadParams, LayerParams, Mappings

Tensor = Any
_OPTIONAL = "previous_pre", "params.weight", "params.scale"
_FIELDS = tuple(field.name for field in fields(Convention))


@dataclass(frozen=True)
class Interface:
    """The public functions of one framework, built from what it supplies.

    Attributes
    ----------
    convert : ``convert(name, value)`` makes a float tensor of an argument.
    apply : ``apply(function, names, options, *tensors)`` runs that `call_of` under autograd.
    key_of : `calls.key_of`, in a form that the framework's compiler accepts.
    """

    convert: Callable[[str, ArrayLike], Tensor]
    apply: Callable[..., Sequence[Tensor]]
    key_of: Callable[[object], str]

    def sinkhorn(
        self,
        logits: Tensor,
        iterations: int | None = None,
        *,
        convention: ConventionLike = "plain",
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.sinkhorn`, on this framework's tensors and under its autograd."""
        options = {**self._options(convention, backend), "iterations": iterations}
        return self._run("sinkhorn", {"logits": logits}, options)[0]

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
        params = as_tuple("params", params, LayerParams._fields)
        args = {"x": x, "previous_pre": previous_pre, **dict(zip(PARAMS, params, strict=True))}
        options = self._options(convention, backend, params)
        u, pre, post, res, _ = self._run("layer_pre", args, options)
        return u, Mappings(pre, post, res)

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
        args = {"x": x, "y": y, "h_post": h_post, "h_res": h_res}
        return self._run("layer_post", args, self._options(convention, backend))[0]

    def collapse(
        self,
        x: Tensor,
        head: Sequence[Tensor] | None = None,
        *,
        convention: ConventionLike = DEFAULT_CONVENTION,
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.collapse`, on this framework's tensors and under its autograd."""
        head = () if head is None else as_tuple("head", head, HeadParams._fields)
        args = {"x": x, **{HEAD[k]: array for k, array in enumerate(head)}}
        return self._run("collapse", args, self._options(convention, backend, head))[0]

    def project_simplex(
        self,
        logits: Tensor,
        temperature: float = 1.0,
        *,
        method: str = "euclidean",
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.project_simplex`, on this framework's tensors and under its autograd."""
        options = {"temperature": temperature, "method": method, "backend": backend}
        return self._run("project_simplex", {"logits": logits}, options)[0]

    def project_identity_preserving(
        self,
        logits: Tensor,
        epsilon: float = 0.1,
        temperature: float = 1.0,
        *,
        method: str = "clamp",
        backend: str = "auto",
    ) -> Tensor:
        """`mhc_np.project_identity_preserving`, on this framework's tensors and under autograd."""
        options = {
            "epsilon": epsilon,
            "temperature": temperature,
            "method": method,
            "backend": backend,
        }
        return self._run("project_identity_preserving", {"logits": logits}, options)[0]

    def history_skip(
        self,
        x: Tensor,
        history: Sequence[Tensor] | Tensor,
        logits: Tensor,
        *,
        constraint: str = "simplex",
        epsilon: float = 0.1,
        temperature: float = 1.0,
        method: str | None = None,
        backend: str = "auto",
        iterations: int = 10,
    ) -> Tensor:
        """`mhc_np.history_skip`, on this framework's tensors and under its autograd."""
        options = {
            "constraint": constraint,
            "epsilon": epsilon,
            "temperature": temperature,
            "method": method,
            "backend": backend,
            "iterations": iterations,
        }
        if isinstance(history, (list, tuple, deque)):
            states = {f"history[{h}]": state for h, state in enumerate(history)}
        else:
            x, states = self.convert("x", x), {"history": history}
            options["state_axes"] = x.ndim
        function = "history_skip_matrix" if constraint == "matrix" else "history_skip"
        return self._run(function, {"x": x, **states, "logits": logits}, options)[0]

    def _options(
        self, convention: ConventionLike, backend: str, params: Sequence[Any] = ()
    ) -> dict[str, Any]:
        """The layer's options, with the convention as a name or as its fields."""
        if convention is DEFAULT_CONVENTION:
            if loaded := [array for array in params if isinstance(array, np.ndarray)]:
                convention_for(convention, loaded)  # which refuses if their checkpoint has another
            convention = "plain"
        if isinstance(convention, str):
            return {"convention": convention, "backend": backend}
        rules = as_convention(convention)
        values = {name: getattr(rules, name) for name in _FIELDS}
        if not isinstance(rules.residual, str):
            values["residual"] = self.key_of(rules.residual)
        return {"convention": values, "backend": backend}

    def _run(self, function: str, args: dict[str, Any], options: dict[str, Any]) -> Any:
        names = [name for name in args if args[name] is not None or name not in _OPTIONAL]
        return self.apply(function, names, options, *[self.convert(k, args[k]) for k in names])


def refuse_type(name: str, dtype: object) -> TypeError:
    return TypeError(
        f"{name}: expected an array of float64, float32, float16, bfloat16 or integers, got {dtype}"
    )
