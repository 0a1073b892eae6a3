"""The steps of which ops are made: each one's formula, with a place for each mistake in it.

A step reads tensors from the evaluation `e` by name, and writes those that it makes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mhc_np.arrays import Array
from mhc_np.reference.clamps import clamp
from mhc_np.reference.gates import sigmoid, sigmoid_slope
from mhc_np.verify.bounds import probing
from mhc_np.verify.bounds.arithmetic import EXACT_OPERANDS, Operands
from mhc_np.verify.bounds.precision import TF32
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.spec.limit_gradients import limit_gradient

if TYPE_CHECKING:
    from mhc_np.verify.spec.evaluation import Evaluation

Formula = Callable[["Evaluation"], None]
_TANH_SPACING = 2.0**-25  # of ½·tanh + ½ near 0, in float32


@dataclass(frozen=True, eq=False)
class Step:
    makes: tuple[str, ...]
    run: Formula


def step(*makes: str) -> Callable[[Formula], Step]:
    return lambda formula: Step(makes, formula)


@step("dots", "squares")
def PROJECTION(e: "Evaluation") -> None:
    """dots = weight @ v, and squares = Σ v²."""
    v = _without_lost_part(e, _flat_streams(e, "squares"), "squares")
    e["squares"] = e.tape.sum_of_squares(v, _projection_operands(e))
    if not (e.rounds("normalised") or e.rounds("divides first")):
        e["dots"] = _project(e, _flat_streams(e, "dots"))


@step("mixes")
def NORM(e: "Evaluation") -> None:
    """mixes = dots / r. A port that rounds v / r divides first."""
    tape, variant, eps = e.tape, e.variant, e.rules.norm_eps
    is_inside = e.rules.norm_eps_inside if variant.op.has(POST_GATE) else e.rules.head_eps_inside
    inside, outside = (eps, 0) if is_inside else (0, eps)

    def inverse_r(mean_square: Array) -> Array:
        return 1 / (np.sqrt(mean_square + inside) + outside)

    def slope(mean_square: Array) -> Array:
        root = np.sqrt(mean_square + inside)
        flat = (root == 0) | variant.norm_is_constant
        return np.where(flat, 0, -0.5 / (root * (root + outside) ** 2))

    length = max(e.layout.n * e.width - variant.divisor_deficit, 1)
    mean_square = tape.scale(
        tape.reshape(e["squares"], e.tokens, 1), variant.square_factor / length
    )
    e["1/r"] = tape.apply(mean_square, inverse_r, slope)
    if "dots" in e.nodes:
        e["mixes"] = tape.multiply(e["dots"], e["1/r"])
    else:
        e["normalised"] = tape.multiply(_flat_streams(e, "dots"), e["1/r"])
        e["mixes"] = _project(e, e["normalised"])


@step("logits")
def LOGITS(e: "Evaluation") -> None:
    """z = scale · mixes + bias, and then the convention's clamps."""
    tape, variant, layout = e.tape, e.variant, e.layout
    in_scale = [part for part in variant.scale_order if part in layout.parts]
    parts = []
    for part in layout.parts:
        scaled = tape.take(e["mixes"], layout.position(part, variant.mixes_order))
        if part not in variant.without_scale:
            index = in_scale.index(part)
            e["scaled"] = tape.multiply(scaled, tape.take(e["scale"], slice(index, index + 1)))
            scaled = e["scaled"]
        bias = tape.take(e["bias"], layout.position(part, variant.bias_order))
        parts.append(scaled if part in variant.without_bias else tape.add(scaled, bias))
    e["logits"] = tape.concatenate(parts)
    for part in layout.parts:
        limit = e.rules.res_clamp if part == "res" else e.rules.gate_clamp
        e[f"z_{part}"] = _clamped(e, tape.take(e["logits"], layout.position(part)), limit)


@step("h_pre")
def PRE_GATE(e: "Evaluation") -> None:
    e["h_pre"] = _gate(e, e["z_pre"], e.variant.pre_scale, e.rules.pre_eps)


@step("h_post")
def POST_GATE(e: "Evaluation") -> None:
    e["h_post"] = _gate(e, e["z_post"], e.rules.post_scale, e.rules.post_eps)


@step("h_res")
def RESIDUAL(e: "Evaluation") -> None:
    """The convention's constraint."""
    z_res = e.nodes.get("z_res") or e.tape.constant(np.zeros((e.tokens, 0)))
    _constrain(e, z_res, e.rules.residual)


@step("h_res")
def SINKHORN(e: "Evaluation") -> None:
    e["z_res"] = _clamped(e, e["logits"], e.rules.res_clamp)
    _constrain(e, e["z_res"], "sinkhorn")


@step("h_res")
def BIRKHOFF(e: "Evaluation") -> None:
    e["z_res"] = e["logits"]
    _constrain(e, e["z_res"], e.rules.residual)


@step("weights")
def SIMPLEX(e: "Evaluation") -> None:
    e["weights"] = probing.simplex_node(
        e.tape, e["logits"], 0, e.variant.temperature, e.variant.method
    )


@step("weights")
def FLOORED_SIMPLEX(e: "Evaluation") -> None:
    options = e.variant.epsilon, e.variant.temperature, e.variant.method
    e["weights"] = probing.simplex_node(e.tape, e["logits"], *options)


@step("u")
def AGGREGATE(e: "Evaluation") -> None:
    """u = Σ_j h_pre[j] · x[j]."""
    tape, n = e.tape, e.layout.n
    pre = e["previous_pre" if e.rules.pre_lag and "previous_pre" in e.nodes else "h_pre"]
    if "pre_error" in e.nodes:  # the port has its own h_pre of the layer before, and we have ours
        pre = tape.widen_bound(pre, e["pre_error"].value)
    if e.variant.fixed_exit:
        weights = {"sum": np.ones(n), "mean": np.ones(n) / n, "first": np.eye(n)[0]}
        fixed = weights.get(e.variant.fixed_exit, np.eye(n)[-1])
        pre = tape.constant(np.tile(fixed, (e.tokens, 1)))
    u = tape.matmul(tape.reshape(pre, e.tokens, 1, n), e.streams("u"), _mixing_operands(e))
    e["u"] = tape.reshape(u, e.tokens, e.width)


@step("x_next")
def MIX(e: "Evaluation") -> None:
    """x_next = h_res @ x + h_post · y."""
    tape, y, operands = e.tape, e["y"], _mixing_operands(e)
    if "y_bias" in e.nodes:
        y = tape.may_round(tape.add(y, e["y_bias"]))
    post = tape.reshape(e["h_post"], e.tokens, e.layout.n, 1)
    e["written"] = tape.matmul(post, tape.reshape(y, e.tokens, 1, e.width), operands)
    e["mixed"] = e["x"]
    if not e.variant.skips_mixing:
        applied = tape.transpose(e["h_res"]) if e.rules.transpose else e["h_res"]
        e["mixed"] = tape.matmul(applied, e["x"], operands)
    e["x_next"] = tape.add(e["mixed"], e["written"])


@step()
def SEAM(e: "Evaluation") -> None:
    """The steps after this one read x_next as it was stored: the port's own, if it is known."""
    tape, variant = e.tape, e.variant
    unrounded = e["x_next"]
    stored = unrounded
    if variant.precision.has_16_bits or "stored_x_next" in e.arrays:
        stored = tape.stored(unrounded, e.arrays.get("stored_x_next"))
    unrounded.is_stored = True
    for reader in ("squares", "dots", "u"):
        fresh = unrounded if reader in variant.reads_unrounded else stored
        e.read_by[reader] = e["x"] if reader in variant.reads_old_streams else fresh


@step("u")
def OUTPUT_NORM(e: "Evaluation") -> None:
    """u / sqrt(mean(u²) + eps) · output_norm_weight, where a port may round on the way."""
    tape, variant, eps = e.tape, e.variant, e.variant.output_norm_eps
    if eps is None:
        return
    u = e["u"]
    u.is_stored = True
    mean_square = tape.scale(tape.sum_of_squares(tape.may_round(u)), 1 / e.width)
    if variant.output_norm_count != "C":
        count = {"1": 1, "n·C": e.layout.n * e.width}[variant.output_norm_count]
        mean_square = tape.scale(mean_square, e.width / count)
    inverse = tape.apply(
        mean_square, lambda m: (m + eps) ** -0.5, lambda m: -0.5 * (m + eps) ** -1.5
    )
    u = tape.multiply(tape.may_round(u), inverse)
    if "output_norm_weight" in e.nodes:
        u = tape.multiply(tape.may_round(u), e["output_norm_weight"])
    e["u"] = tape.scale(u, variant.output_factor) if variant.output_factor != 1 else u


def _flat_streams(e: "Evaluation", reader: str) -> Node:
    return e.tape.reshape(e.streams(reader), e.tokens, e.layout.n * e.width)


def _project(e: "Evaluation", v: Node) -> Node:
    tape, weight = e.tape, e["weight"]
    m, length = weight.shape
    if e.variant.weight_layout:
        n, width = e.layout.n, e.width
        stored_as = {
            "transposed": (length, m),
            "streams last": (m, width, n),
            "inverse": (m, n, width),
        }
        weight = tape.transpose(tape.reshape(weight, *stored_as[e.variant.weight_layout]))
        weight = tape.reshape(weight, m, length)
    if "norm_weight" in e.nodes and e.rounds("folded weight"):
        e["folded weight"] = tape.multiply(weight, e["norm_weight"])
        weight = e["folded weight"]
    elif "norm_weight" in e.nodes:
        e["weighted"] = tape.multiply(v, e["norm_weight"])
        v = e["weighted"]
    v = _without_lost_part(e, v, "dots")
    operands = _projection_operands(e)
    if not e.variant.tf32:
        return tape.matmul(v, tape.transpose(weight), operands)
    rounding = TF32.truncate if e.variant.tf32 == "truncated" else TF32.round
    v, weight = (
        tape.round(node, rounding, lambda g: tape.math.rounded(g, 2 * TF32.unit))
        for node in (v, weight)
    )
    return tape.matmul(v, tape.transpose(weight), operands)


def _without_lost_part(e: "Evaluation", v: Node, sum_: str) -> Node:
    """A long sum is often cut into equal parts ("split-K"), and a port may add up only some."""
    if sum_ not in e.variant.incomplete_sums:
        return v
    start, stop = e.variant.lost_fraction
    position = (np.arange(v.shape[1]) + 0.5) / v.shape[1]
    return e.tape.scale(v, (position < start) | (position >= stop))


def _projection_operands(e: "Evaluation") -> Operands:
    """TF32 has 11 digits, and may truncate to them."""
    return Operands(2 * TF32.unit) if "tf32" in e.variant.precision.rounding else EXACT_OPERANDS


def _mixing_operands(e: "Evaluation") -> Operands:
    precision = e.variant.precision
    if not precision.holds_in_16_bits("coefficients"):
        return EXACT_OPERANDS
    return Operands(precision.stream_unit, precision.stream_underflow)


def _clamped(e: "Evaluation", z: Node, limit: float | None) -> Node:
    return z if limit is None else e.tape.limit(z, lambda z: clamp(z, limit))


def _gate(e: "Evaluation", z: Node, factor: float, eps: float) -> Node:
    tape, precision = e.tape, e.variant.precision
    by_tanh = "tanh_sigmoid" in precision.rounding or e.variant.sigmoid_by_tanh
    absolute = 2 * precision.function_unit * by_tanh
    gate = tape.apply(z, sigmoid, sigmoid_slope, slope_cancels=True, absolute_slope=absolute)
    if e.variant.sigmoid_by_tanh:
        gate = tape.round(gate, lambda s: np.rint(s / _TANH_SPACING) * _TANH_SPACING, lambda g: g)
    elif by_tanh:
        gate = tape.widen_bound(gate, absolute)
    if precision.holds_in_16_bits("coefficients") and (eps or factor not in (1, 2)):
        gate = tape.may_round(gate)  # and once more after the arithmetic below
    gate = tape.scale(gate, factor)
    return tape.add(gate, tape.constant(eps)) if eps else gate


def _constrain(e: "Evaluation", z: Node, residual: object) -> None:
    tape, variant, n = e.tape, e.variant, e.layout.n
    if variant.temperature != 1:
        z = tape.scale(z, 1 / variant.temperature)
    if residual in ("sinkhorn", "unconstrained", "birkhoff"):
        z = tape.reshape(z, e.tokens, n, n)
        z = tape.transpose(z) if variant.logits_transposed else z

    if residual == "sinkhorn":
        backward = None
        if variant.limit_gradient:
            backward = limit_gradient(variant.limit_gradient, e.rules)
        elif variant.backward_iterations is not None:
            backward = probing.with_iterations(e.rules, variant.backward_iterations)
        h_res = probing.sinkhorn_node(tape, z, e.rules, backward)
    elif residual == "unconstrained":
        h_res = z
    else:
        flat = tape.reshape(z, e.tokens, int(np.prod(z.shape[1:])))
        h_res = probing.residual_node(tape, flat, n, e.rules)
    if variant.residual_is_constant:
        h_res = tape.record(h_res.bounded)
    e["h_res"] = tape.transpose(h_res) if variant.result_transposed else h_res
