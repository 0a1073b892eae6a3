"""Edits that put another layer's tensor in the place of a layer's own.

Such an edit has a `TensorRef` as its value. Before the variant is evaluated, `borrowed_inputs`
fetches each tensor that is referred to, as a further input.
"""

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
    """Refers to the tensor `name` of the layer that lies `distance` layers further on.

    The distance is relative, so that one edit suits any layer.
    """

    name: str
    distance: int = 0

    def node(self, e: Evaluation) -> Node:
        """The tensor with its bound, from the inputs that `borrowed_inputs` added."""
        borrowed, error = e.tape.constant(e.arrays[str(self)]), e.arrays[f"{self} error"]
        return e.tape.widen_bound(borrowed, error) if error.any() else borrowed


def borrow(e: Evaluation, node: Node, ref: TensorRef) -> Node:
    """An edit's action: use the tensor that `ref` refers to instead."""
    return ref.node(e)


def borrowed_inputs(
    model: "TracedModel", k: int, variant: Variant, at: Array
) -> dict[str, Array] | None:
    """Fetch the tensors that the edits of layer k's variant refer to, for the tokens `at`.

    Returns None if any of them is not known.
    """
    inputs: dict[str, Array] = {}
    for edit in variant.edits:
        # Not isinstance, because a single TensorRef is a tuple too.
        values = edit.value if type(edit.value) is tuple else (edit.value,)
        for ref in values:
            if isinstance(ref, TensorRef):
                borrowed = _look_up(model, k + ref.distance, ref.name, at)
                if borrowed is None:
                    return None
                inputs |= {str(ref): borrowed.value, f"{ref} error": np.asarray(borrowed.error)}
    return inputs


def _look_up(model: "TracedModel", k: int, name: str, at: Array) -> Bounded | None:
    """Fetch a tensor of layer k from the trace or the checkpoint. None if it is not known."""
    if name == "h_pre" and model.is_gated:
        return None  # Qwen4 has a gate for each channel instead
    value = None
    if name == "h_pre" and k == -1:
        value = np.eye(model.n)[[0] * len(at)]  # before layer 0, it selects the first stream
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
