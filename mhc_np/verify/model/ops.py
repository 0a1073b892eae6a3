"""Adapting the verifier's ops to a model's layers: for Qwen4, and for gradients under a lag."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mhc_np.conventions import Convention
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import Evaluation
from mhc_np.verify.spec.operations import Operation
from mhc_np.verify.spec.relatives import INJECTION_GATE
from mhc_np.verify.spec.steps import MIX, RESIDUAL, mixing_operands, step
from mhc_np.verify.spec.variant import Variant, intended

LAYER_COEFFICIENTS = "h_pre", "h_post", "h_res"


def _may_round(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.may_round(node)


# A sublayer's norm is no part of mHC, and engines hold its weight in the streams' type.
NORM_WEIGHT_MAY_BE_CAST = Edit(_may_round, ("output_norm_weight",))


def variant_of(
    name: str,
    convention: Convention,
    is_gated: bool,
    dtype: str,
    options: Mapping[str, Any],
    rounding: Sequence[str],
) -> Variant:
    """The intended variant of one op of a model.

    `name` is layer, layer_pre, layer_post, head or aggregate.
    """
    if is_gated and name != "layer_post":
        variant = intended("gated_pre", None, dtype, None, rounding)
        return replace(variant, op=_gated(variant.op, name), convention=convention)
    variant = intended(name, convention, dtype, options, rounding)
    if name == "layer":
        return replace(variant, op=replace(variant.op, optional_outputs=LAYER_COEFFICIENTS))
    return variant


def _gated(pre: Operation, name: str) -> Operation:
    """Make Qwen4's form of the op `name` from the op gated_pre.

    Its whole layer writes with h_res = I, and its exit has no `inject`.
    """
    if name == "layer":
        return replace(
            pre,
            steps=(*pre.steps, RESIDUAL, MIX),
            forward_inputs=(*pre.forward_inputs, "y"),
            forward_outputs=("u", "x_next"),
            optional_outputs=("h_post",),
        )
    if name == "head":
        steps = tuple(step for step in pre.steps if step is not INJECTION_GATE)
        inputs = tuple(name for name in pre.forward_inputs if name != "inject")
        return replace(pre, steps=steps, forward_inputs=inputs)
    return pre


@step("aggregate", "next_u")
def _NEXT_AGGREGATE(e: Evaluation) -> None:
    """next_u = Σ_j h_pre[j] · next_x[j], which is the next layer's u under a lag."""
    pre = e.tape.reshape(e["h_pre"], e.tokens, 1, e.layout.n)
    next_u = e.tape.matmul(pre, e["next_x"], mixing_operands(e))
    e["next_u"] = e.tape.reshape(next_u, e.tokens, e.width)


def backward_of(variant: Variant, feeds_next: bool) -> Variant:
    """The variant of the backward pass.

    With `feeds_next`, the layer's h_pre makes the next layer's u, and gets its gradient from there.
    """
    op = replace(variant.op, is_backward=True)
    if feeds_next:
        op = replace(
            op,
            steps=(*op.steps, _NEXT_AGGREGATE),
            forward_inputs=(*op.forward_inputs, "next_x"),
            forward_outputs=(*op.forward_outputs, "next_u"),
        )
    return replace(variant, op=op)
