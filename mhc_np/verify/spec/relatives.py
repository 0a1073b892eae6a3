"""The steps of mHC's relatives, written like those in `steps`.

`mhc_np.relatives` has their formulas.
"""

from typing import TYPE_CHECKING

import numpy as np

from mhc_np.reference.gates import sigmoid, sigmoid_slope
from mhc_np.verify.bounds import probing
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.spec.steps import (
    flat,
    gate,
    inverse_norm,
    mixing_operands,
    projection_operands,
    step,
)

if TYPE_CHECKING:
    from mhc_np.verify.spec.evaluation import Evaluation


@step("norm", "normed")
def STREAM_NORM(e: "Evaluation") -> None:
    """normed = x / r, where each stream, or each state, has its own r."""
    tape, n = e.tape, e.layout.n
    e["x"] = e[e.variant.op.forward_inputs[0]]
    squares = tape.sum_of_squares(tape.reshape(e["x"], e.tokens * n, e.width))
    e["stream_squares"] = tape.reshape(squares, e.tokens, n, 1)
    e["normed"] = tape.multiply(e["x"], inverse_norm(e, e["stream_squares"], e.width))


@step("norm", "v")
def ONE_PLUS_WEIGHT(e: "Evaluation") -> None:
    """v = normed · (1 + norm_weight), with the streams joined."""
    e["gain"] = e.tape.add(e["norm_weight"], e.tape.constant(1))
    e["v"] = e.tape.multiply(flat(e, "normed"), e["gain"])


@step("pre_gate", "gates")
def CHANNEL_GATES(e: "Evaluation") -> None:
    """gates = sigmoid(up @ silu(down @ v / n))."""
    tape = e.tape
    e["z_low"] = tape.scale(_linear(e, e["v"], "down"), 1 / e.layout.n)
    e["low"] = tape.multiply(
        e["z_low"], tape.apply(e["z_low"], sigmoid, sigmoid_slope, slope_cancels=True)
    )
    e["z_pre"] = _linear(e, e["low"], "up")
    e["gates"] = gate(e, e["z_pre"], 1, e.convention.pre_eps)


@step("aggregate", "u")
def GATED_MEAN(e: "Evaluation") -> None:
    """u = the mean over the streams of gates · v."""
    tape, n = e.tape, e.layout.n
    e["gated"] = tape.reshape(tape.multiply(e["gates"], e["v"]), e.tokens, n, e.width)
    total = tape.matmul(tape.constant(np.full((e.tokens, 1, n), 1 / n)), e["gated"])
    e["u"] = tape.reshape(total, e.tokens, e.width)


@step("post_gate", "h_post")
def INJECTION_GATE(e: "Evaluation") -> None:
    """h_post = post_scale · sigmoid(inject @ v / n)."""
    e["z_post"] = e.tape.scale(_linear(e, e["v"], "inject"), 1 / e.layout.n)
    e["h_post"] = gate(e, e["z_post"], e.convention.post_scale, e.convention.post_eps)


@step("scores", "weights")
def ATTENTION(e: "Evaluation") -> None:
    """weights = softmax(score_scale · query · (norm_weight · normed))."""
    tape, direction = e.tape, e["query"]
    if "norm_weight" in e.nodes:
        direction = tape.multiply(direction, e["norm_weight"])
    e["direction"] = direction
    column = tape.reshape(tape.for_each_token(e["direction"], e.tokens), e.tokens, e.width, 1)
    e["dots"] = tape.reshape(tape.matmul(e["normed"], column), e.tokens, e.layout.n)
    e["logits"] = tape.scale(e["dots"], e.variant.score_scale)
    e["weights"] = probing.simplex_node(tape, e["logits"], 0, 1, "softmax")


@step("aggregate", "u")
def MIX_STATES(e: "Evaluation") -> None:
    """u = Σ_j weights[j] · states[j]."""
    weights = e.tape.reshape(e["weights"], e.tokens, 1, e.layout.n)
    states = e["normed" if e.variant.mix_normed else "x"]
    e["u"] = e.tape.reshape(e.tape.matmul(weights, states, mixing_operands(e)), e.tokens, e.width)


@step("coefficients", "h_pre", "h_post", "h_res")
def TANH_COEFFICIENTS(e: "Evaluation") -> None:
    """h = scale · tanh(weight @ normed) + bias, with a column for each stream."""
    tape, n = e.tape, e.layout.n
    weight = tape.for_each_token(e["weight"], e.tokens)
    dots = tape.matmul(weight, tape.transpose(e["normed"]), projection_operands(e))
    e["dots"] = tape.reshape(dots, e.tokens, (n + 2) * n)
    e["tanh"] = tape.apply(e["dots"], np.tanh, lambda z: np.cosh(z) ** -2, slope_cancels=True)
    bias = tape.reshape(e["bias"], (n + 2) * n)
    for k, part in enumerate(e.layout.parts):
        position = e.layout.position(part)
        e["scaled"] = tape.multiply(
            tape.take(e["tanh"], position), tape.take(e["scale"], slice(k, k + 1))
        )
        h = tape.add(e["scaled"], tape.take(bias, position))
        e[f"h_{part}"] = tape.reshape(h, e.tokens, n, n) if part == "res" else h


def _linear(e: "Evaluation", rows: Node, weight: str) -> Node:
    e["dots"] = e.tape.matmul(rows, e.tape.transpose(e[weight]), projection_operands(e))
    return e["dots"]
