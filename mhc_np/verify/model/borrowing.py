"""Loans: tensors of other layers, which an edit puts in the place of a layer's own."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.ops.initial import init_params
from mhc_np.verify.bounds.arithmetic import Bounded
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.model.ops import LAYER_COEFFICIENTS
from mhc_np.verify.spec.evaluation import Evaluation
from mhc_np.verify.spec.variant import Variant

if TYPE_CHECKING:
    from mhc_np.verify.model.traced_model import TracedModel


class TensorRef(NamedTuple):
    """An edit's value. The lender is given by its distance, so that one edit suits any layer."""

    name: str
    distance: int = 0

    def node(self, e: Evaluation) -> Node:
        borrowed, error = e.tape.constant(e.arrays[str(self)]), e.arrays[f"{self} error"]
        return e.tape.widen_bound(borrowed, error) if error.any() else borrowed


def borrow(e: Evaluation, node: Node, ref: TensorRef) -> Node:
    return ref.node(e)


def borrowed_inputs(
    model: "TracedModel", k: int, variant: Variant, at: Array
) -> dict[str, Array] | None:
    """The inputs that a variant of layer k borrows for some tokens. None if one is not known."""
    inputs: dict[str, Array] = {}
    for edit in variant.edits:
        for ref in edit.value if type(edit.value) is tuple else [edit.value]:
            if isinstance(ref, TensorRef):
                borrowed = _look_up(model, k + ref.distance, ref.name, at)
                if borrowed is None:
                    return None
                inputs |= {str(ref): borrowed.value, f"{ref} error": np.asarray(borrowed.error)}
    return inputs


def _look_up(model: "TracedModel", k: int, name: str, at: Array) -> Bounded | None:
    value = None
    if name == "h_pre" and (model.is_gated or k == -1):
        value = None if model.is_gated else np.eye(model.n)[[0] * len(at)]
    elif name in LAYER_COEFFICIENTS:
        return model.coefficient(k, name, at) if k in model.trace.layers else None
    elif name in ("x", "y", "u"):
        value = model.tokens.rows(model.key(k, name), at) if model.has(k, name) else None
    elif name == "output_norm_weight":
        weight = model.norm_weight(k)
        value = np.ones(model.width) if weight is None else weight
    elif name.startswith("head_"):
        value = model.head and model.parameters(model.depth).get(name.removeprefix("head_"))
    elif 0 <= k < model.depth and name == "initial_bias":
        value = init_params(model.n, 1, layer_index=k, convention=model.convention).bias
    elif 0 <= k < model.depth:
        value = model.parameters(k).get(name)
    return None if value is None else Bounded(np.asarray(value, np.float64), 0.0)
