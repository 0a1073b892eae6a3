"""The steps of which ops are made, each with its formula.

A step reads tensors from the evaluation `e` by name, and stores what it makes there. Every tensor
that has a name can be edited, so the formulas know nothing of mistakes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mhc_np.arrays import Array
from mhc_np.reference.clamps import clamp
from mhc_np.reference.gates import sigmoid, sigmoid_slope
from mhc_np.verify.bounds import probing
from mhc_np.verify.bounds.arithmetic import EXACT_OPERANDS, Operands, float16_dots_error
from mhc_np.verify.bounds.formats import FORMATS, TF32, ggml_types
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.spec.sinkhorn import solver_error

if TYPE_CHECKING:
    from mhc_np.verify.spec.evaluation import Evaluation

Formula = Callable[["Evaluation"], None]
# Three TF32 products stand for one of float32. They lose the product of the operands' low halves,
# and the last bits of those halves.
_THREE_TF32_UNIT = 2 * TF32.unit**2


@dataclass(frozen=True, eq=False)
class Step:
    """One formula of an op. `run` computes it, and `makes` names the tensors that it gives.

    `name` is the one that `Fault.steps` uses, and several steps may share it.
    """

    name: str
    makes: tuple[str, ...]
    run: Formula


def step(name: str, *makes: str) -> Callable[[Formula], Step]:
    """A decorator that turns a formula into a `Step`."""
    return lambda formula: Step(name, makes, formula)


@step("projection", "dots", "squares")
def PROJECTION(e: "Evaluation") -> None:
    """dots = weight @ v, and squares = Σ v²."""
    e["x_for_squares"] = e["x_for_dots"] = e["x"]
    v, operands = flat(e, "x_for_squares"), projection_operands(e, 0)
    if e.is_edited("squared"):
        e["squared"] = e.tape.multiply(v, v)
        e["squares"] = e.tape.matmul(e["squared"], e.tape.constant(np.ones((v.shape[1], 1))))
    else:
        e["squares"] = e.tape.sum_of_squares(v, operands)
    if not (e.variant.op.has(NORM) and e.is_edited("normalised")):
        e["dots"] = _project(e, flat(e, "x_for_dots"))


@step("norm", "mixes")
def NORM(e: "Evaluation") -> None:
    """mixes = dots / r. A port that rounds v / r divides first."""
    tape = e.tape
    inverse_norm(e, tape.reshape(e["squares"], e.tokens, 1), e.layout.n * e.width)
    if "dots" in e.nodes:
        e["mixes"] = tape.multiply(e["dots"], e["1/r"])
    else:
        e["normalised"] = tape.multiply(flat(e, "x_for_dots"), e["1/r"])
        e["mixes"] = _project(e, e["normalised"])


@step("logits", "logits")
def LOGITS(e: "Evaluation") -> None:
    """z = scale · mixes + bias, and then the convention's clamps."""
    tape, layout, parts = e.tape, e.layout, []
    for k, part in enumerate(layout.parts):
        mixes, bias = (tape.take(e[name], layout.position(part)) for name in ("mixes", "bias"))
        e["scaled"] = tape.multiply(mixes, tape.take(e["scale"], slice(k, k + 1)))
        parts.append(tape.add(e["scaled"], bias))
    e["logits"] = tape.concatenate(parts)
    for part in layout.parts:
        limit = e.convention.res_clamp if part == "res" else e.convention.gate_clamp
        e[f"z_{part}"] = _clamped(e, tape.take(e["logits"], layout.position(part)), limit)


@step("pre_gate", "h_pre")
def PRE_GATE(e: "Evaluation") -> None:
    e["h_pre"] = gate(e, e["z_pre"], 1, e.variant.get("pre_eps"))


@step("post_gate", "h_post")
def POST_GATE(e: "Evaluation") -> None:
    e["h_post"] = gate(e, e["z_post"], e.convention.post_scale, e.convention.post_eps)


@step("residual", "h_res")
def RESIDUAL(e: "Evaluation") -> None:
    """h_res = the convention's constraint, applied to z_res."""
    z_res = e["z_res"] if "z_res" in e.nodes else e.tape.constant(np.zeros((e.tokens, 0)))
    _constrain(e, z_res, e.convention.residual)


@step("residual", "h_res")
def SINKHORN(e: "Evaluation") -> None:
    """h_res = sinkhorn(logits), whichever constraint the convention has."""
    e["z_res"] = _clamped(e, e["logits"], e.convention.res_clamp)
    _constrain(e, e["z_res"], "sinkhorn")


@step("residual", "h_res")
def BIRKHOFF(e: "Evaluation") -> None:
    """h_res = Sinkhorn's limit. The convention names it, so that an edit can change it."""
    e["z_res"] = e["logits"]
    _constrain(e, e["z_res"], e.convention.residual)


@step("simplex", "weights")
def SIMPLEX(e: "Evaluation") -> None:
    options = 0, e.variant.temperature, e.variant.method
    e["weights"] = probing.simplex_node(e.tape, e["logits"], *options)


@step("simplex", "weights")
def FLOORED_SIMPLEX(e: "Evaluation") -> None:
    options = e.variant.epsilon, e.variant.temperature, e.variant.method
    e["weights"] = probing.simplex_node(e.tape, e["logits"], *options)


@step("aggregate", "u")
def AGGREGATE(e: "Evaluation") -> None:
    """u = Σ_j h_pre[j] · x[j]."""
    tape = e.tape
    pre = e["previous_pre" if e.convention.pre_lag and "previous_pre" in e.nodes else "h_pre"]
    if "pre_error" in e.nodes:  # the port has its own h_pre of the layer before, and we have ours
        pre = tape.widen_bound(pre, e["pre_error"].value)
    e["read_weights"] = pre
    e["u"] = _weighted_sum(e, e["read_weights"], e["x"])


@step("aggregate", "next_u")
def NEXT_AGGREGATE(e: "Evaluation") -> None:
    """next_u = Σ_j h_pre[j] · next_x[j], which is the next layer's u under a lag."""
    e["next_u"] = _weighted_sum(e, e["h_pre"], e["next_x"])


@step("mix", "x_next")
def MIX(e: "Evaluation") -> None:
    """x_next = h_res @ x + h_post · y."""
    tape, y, operands = e.tape, e["y"], mixing_operands(e)
    if "y_bias" in e.nodes:
        y = tape.may_round(tape.add(y, e["y_bias"]))
    post = tape.reshape(e["h_post"], e.tokens, e.layout.n, 1)
    e["written"] = tape.matmul(post, tape.reshape(y, e.tokens, 1, e.width), operands)
    e["applied"] = tape.transpose(e["h_res"]) if e.convention.transpose else e["h_res"]
    e["mixed"] = tape.matmul(e["applied"], e["x"], operands)
    e["x_next"] = tape.add(e["mixed"], e["written"])


@step("mix")
def SEAM(e: "Evaluation") -> None:
    """Join the two halves of a fused op, by making x_next the x of the steps that follow.

    They read it as it was stored: rounded, or the port's own if that is known.
    """
    stored = unrounded = e.nodes["x_next"]
    if e.variant.precision.has_16_bits or "stored_x_next" in e.arrays:
        stored = e.tape.stored(unrounded, e.arrays.get("stored_x_next"))
    unrounded.is_stored = True
    e["previous_x"] = e.nodes["x"]
    e.nodes["x"] = stored


@step("output_norm", "u")
def OUTPUT_NORM(e: "Evaluation") -> None:
    """u = u / sqrt(mean(u²) + eps) · output_norm_weight, if the variant has that option.

    A port may round to the streams' type on the way.
    """
    tape, eps = e.tape, e.variant.output_norm_eps
    if eps is None:
        return
    u = e.nodes["u"]
    u.is_stored = True
    e["u_count"] = tape.constant(e.width)
    e["u_mean_square"] = tape.scale(tape.sum_of_squares(tape.may_round(u)), 1 / e["u_count"].value)
    inverse = tape.apply(
        e["u_mean_square"], lambda m: (m + eps) ** -0.5, lambda m: -0.5 * (m + eps) ** -1.5
    )
    u = tape.multiply(tape.may_round(u), inverse)
    if "output_norm_weight" in e.nodes:
        u = tape.multiply(tape.may_round(u), e["output_norm_weight"])
    e["u"] = u


def inverse_norm(e: "Evaluation", squares: Node, count: int) -> Node:
    """Compute and store 1 / r, from the sum of `count` squares."""
    eps = e.variant.get("norm_eps")
    inside, outside = (eps, 0) if e.variant.get("norm_eps_inside") else (0, eps)

    def inverse_r(mean_square: Array) -> Array:
        return 1 / (np.sqrt(mean_square + inside) + outside)

    def slope(mean_square: Array) -> Array:
        root = np.sqrt(mean_square + inside)
        return np.where(root == 0, 0, -0.5 / (root * (root + outside) ** 2))

    e["count"] = e.tape.constant(count)
    e["mean_square"] = e.tape.scale(squares, 1 / e["count"].value)
    e["1/r"] = e.tape.apply(e["mean_square"], inverse_r, slope)
    return e["1/r"]


def flat(e: "Evaluation", streams: str) -> Node:
    """The named tensor, reshaped to (tokens, n·C)."""
    return e.tape.reshape(e[streams], e.tokens, e.layout.n * e.width)


def _weighted_sum(e: "Evaluation", weights: Node, streams: Node) -> Node:
    row = e.tape.reshape(weights, e.tokens, 1, e.layout.n)
    return e.tape.reshape(e.tape.matmul(row, streams, mixing_operands(e)), e.tokens, e.width)


def _project(e: "Evaluation", v: Node) -> Node:
    """weight @ v, with any norm_weight applied to v, or by an edit folded into the weight."""
    tape, weight = e.tape, e["weight"]
    if "norm_weight" in e.nodes and e.is_edited("folded_weight"):
        e["folded_weight"] = tape.multiply(weight, tape.reshape(e["norm_weight"], 1, -1))
        weight = e["folded_weight"]
    elif "norm_weight" in e.nodes:
        e["weighted"] = tape.multiply(v, e["norm_weight"])
        v = e["weighted"]
    dots = tape.matmul(v, tape.transpose(weight), projection_operands(e))
    is_declared = "float16_sums" in tape.precision.rounding
    if is_declared and tape.with_bounds and "float16" in ggml_types(tape.precision):
        return tape.widen_bound(dots, float16_dots_error(v.value, weight.value, is_replayed=False))
    return dots


def projection_operands(e: "Evaluation", undeclared_unit: float = _THREE_TF32_UNIT) -> Operands:
    """The error that tensor cores may add to the projection.

    With "tf32" declared, they may truncate the operands to 11 digits. Otherwise the operands'
    relative error is `undeclared_unit`.
    """
    precision = e.variant.precision
    on_tensor_cores = precision.compute_type == "float32"
    unit = 2 * TF32.unit if "tf32" in precision.rounding else undeclared_unit * on_tensor_cores
    return Operands(unit, truncates_sums=on_tensor_cores)


def mixing_operands(e: "Evaluation") -> Operands:
    """The error of the products that mix the streams, if "coefficients" is declared."""
    precision = e.variant.precision
    narrow = precision.held_in("coefficients")
    return Operands(*precision.errors_of(narrow)) if narrow in FORMATS else EXACT_OPERANDS


def _clamped(e: "Evaluation", z: Node, limit: float | None) -> Node:
    return z if limit is None else e.tape.limit(z, lambda z: clamp(z, limit))


def gate(e: "Evaluation", z: Node, factor: float, eps: float) -> Node:
    """factor · sigmoid(z) + eps."""
    tape, precision = e.tape, e.variant.precision
    absolute = 2 * precision.function_unit if "tanh_sigmoid" in precision.rounding else 0.0
    result = tape.apply(z, sigmoid, sigmoid_slope, slope_cancels=True, absolute_slope=absolute)
    e["sigmoid"] = tape.widen_bound(result, absolute) if absolute else result
    result = e["sigmoid"]
    if (narrow := precision.held_in("coefficients")) and (eps or factor not in (1, 2)):
        result = tape.may_round(result, narrow)  # and once more after the arithmetic below
    result = tape.scale(result, factor)
    return tape.add(result, tape.constant(eps)) if eps else result


def _constrain(e: "Evaluation", z: Node, residual: object) -> None:
    """Store h_res: the constraint `residual`, applied to z over the temperature."""
    tape, n = e.tape, e.layout.n
    if e.variant.temperature != 1:
        z = tape.scale(z, 1 / e.variant.temperature)
    if residual == "sinkhorn":
        z, own = tape.reshape(z, e.tokens, n, n), replace(e.variant.passes, convention=e.convention)
        passes = own.forward, own.backward, _solver_error(e)
        e["h_res"] = probing.sinkhorn_node(tape, z, e.convention, *passes)
    elif residual == "unconstrained":
        e["h_res"] = tape.reshape(z, e.tokens, n, n)
    else:
        flat = tape.reshape(z, e.tokens, int(np.prod(z.shape[1:])))
        e["h_res"] = probing.residual_node(tape, flat, n, e.convention)


def _solver_error(e: "Evaluation") -> probing.Backward | None:
    """The extra bound on the gradient under the contract "implicit_gradient", or else None."""
    variant, precision = e.variant, e.variant.precision
    if "implicit_gradient" not in variant.contract or not variant.passes.limit_solver:
        return None
    held = precision.held_in("coefficients")
    usual = precision.dtype if variant.op.has(SINKHORN) else precision.compute_type
    stored = FORMATS[held if held in FORMATS else usual]
    return functools.partial(
        solver_error, convention=e.convention, unit=precision.unit, unit_of_p=stored.unit
    )


# The steps of mHC's relatives. `mhc_np.relatives` has their formulas.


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
    switch = tape.apply(e["z_low"], sigmoid, sigmoid_slope, slope_cancels=True)
    e["low"] = tape.multiply(e["z_low"], switch)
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
    e["u"] = _weighted_sum(e, e["weights"], e["normed" if e.variant.mix_normed else "x"])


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
        position, scale = e.layout.position(part), tape.take(e["scale"], slice(k, k + 1))
        e["scaled"] = tape.multiply(tape.take(e["tanh"], position), scale)
        h = tape.add(e["scaled"], tape.take(bias, position))
        e[f"h_{part}"] = tape.reshape(h, e.tokens, n, n) if part == "res" else h


def _linear(e: "Evaluation", rows: Node, weight: str) -> Node:
    e["dots"] = e.tape.matmul(rows, e.tape.transpose(e[weight]), projection_operands(e))
    return e["dots"]
