"""What a variant computes from given inputs, and how far an honest port of it may stray."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.reference.layer import sigmoid, sigmoid_slope
from mhc_np.verify.bounds import Bounded, Node, Tape
from mhc_np.verify.precision import FORMATS
from mhc_np.verify.sensitivity import simplex_step, sinkhorn_step
from mhc_np.verify.variant import PARTS, Variant


class Expected(NamedTuple):
    """A port may be off by `error` before it rounds its output, and by `allowed` after."""

    value: Array
    error: Array
    allowed: Array


@quiet
def expect(
    variant: Variant, inputs: Mapping[str, Array], names: Collection[str]
) -> dict[str, Expected]:
    """The outputs and gradients in `names`, with their tolerances."""
    precision, expected = variant.precision, {}
    for name, (value, error) in _Model(variant, inputs, True).results(names).items():
        error = np.zeros(value.shape) + (0 if error is None else error) + precision.underflow
        allowed = error + output_rounding(variant, name, np.abs(value) + error)
        expected[name] = Expected(value, error, allowed)
    return expected


@quiet
def values(
    variant: Variant, inputs: Mapping[str, Array], names: Collection[str]
) -> dict[str, Array]:
    return {name: b.value for name, b in _Model(variant, inputs, False).results(names).items()}


def output_rounding(variant: Variant, name: str, magnitudes: Array) -> Array:
    """The error of rounding an output to its type."""
    type_name, precision = variant.type_of(name), variant.precision
    truncates = "truncate" in precision.rounding and type_name != precision.compute_type
    return FORMATS[type_name].spacing(magnitudes) / (1 if truncates else 2)


class _Model:
    """The forward formulas of every operation, with a place for each fault."""

    def __init__(self, variant: Variant, inputs: Mapping[str, Array], with_bounds: bool) -> None:
        self.variant, self.rules, self.arrays = variant, variant.convention, inputs
        self.tape = Tape(variant.precision, with_bounds)
        self.inputs = {name: self.tape.constant(inputs[name]) for name in variant.op.forward_inputs}
        self.tokens = len(inputs[variant.op.forward_inputs[0]])
        self.nodes: dict[str, Node] = {}
        for name, node in self.inputs.items():
            self._set(name, node)

    def results(self, names: Collection[str]) -> dict[str, Bounded]:
        self._forward()
        results = {name: node.bounded for name, node in self.nodes.items()}
        if any(name.startswith("grad_") for name in names):
            for name in self.variant.op.forward_outputs:
                if f"grad_{name}" in self.arrays:
                    self.nodes[name].shares.append(Bounded(self.arrays[f"grad_{name}"]))
            self.tape.backward()
            for name, node in self.inputs.items():
                results[f"grad_{name}"] = self._gradient(name, node)
        return {name: results[name] for name in names}

    def _gradient(self, name: str, node: Node) -> Bounded:
        precision = self.variant.precision
        # Autograd rounds each path's share to the streams' type, and adds them up in it.
        unit = precision.unit + (precision.stream_unit if name == "x" else 0)
        return self.tape.total(node.shares or [Bounded(np.zeros(node.shape))], unit)

    def _set(self, name: str, node: Node) -> None:
        if name in self.variant.rounded:
            node = self.tape.round_to(node, self.variant.rounded_to)
        if name in ("h_pre", "h_post", "h_res", "previous_pre", "weights"):
            node = self.tape.blur(node, self.variant.precision.coefficient_unit)
        self.nodes[name] = node

    def _forward(self) -> None:
        op, tape, nodes = self.variant.op, self.tape, self.nodes
        if "simplex" in op.stages:
            return self._set("weights", simplex_step(tape, nodes["logits"], self.variant))
        if "logits" in op.forward_inputs:
            s = nodes["logits"]
            if self.variant.temperature != 1:
                s = tape.multiply(s, tape.constant(1 / self.variant.temperature))
            return self._set(op.forward_outputs[0], self._sinkhorn(s))
        if "norm" in op.stages:
            self._project()
        if "pre" in op.stages:
            self._constrain()
        if "mixing" in op.stages:
            self._mix()

    def _project(self) -> None:
        tape, variant, eps = self.tape, self.variant, self.rules.norm_eps
        length = self.nodes["weight"].shape[1]
        v = summed = tape.reshape(self.nodes["x"], self.tokens, length)
        if variant.summed_fraction < 1:
            summed = tape.multiply(
                v, tape.constant(np.arange(length) < variant.summed_fraction * length)
            )
        unit = variant.precision.projection_unit
        squares = tape.sum_of_squares(summed, unit)
        mean_square = tape.multiply(squares, tape.constant(variant.square_factor / length))
        inside, outside = (
            (eps, 0) if self.rules.norm_eps_inside or variant.op.base == "head" else (0, eps)
        )

        def inverse_r(mean_square: Array) -> Array:
            return 1 / (np.sqrt(mean_square + inside) + outside)

        def slope(mean_square: Array) -> Array:
            root = np.sqrt(mean_square + inside)
            flat = (root == 0) | variant.norm_is_constant
            return np.where(flat, 0, -0.5 / (root * (root + outside) ** 2))

        dots = tape.matmul(v, tape.transpose(self.nodes["weight"]), unit)
        self._set("mixes", tape.multiply(dots, tape.apply(mean_square, inverse_r, slope)))

    def _constrain(self) -> None:
        tape, variant, rules = self.tape, self.variant, self.rules
        mixes, bias, scale = (self.nodes[name] for name in ("mixes", "bias", "scale"))
        n = bias.shape[0]
        if "split" in variant.op.stages:
            n = int(np.sqrt(n + 1)) - 1
            sizes = {"pre": n, "post": n, "res": n * n}
            mixes = tape.take(mixes, _positions(variant.mixes_order, sizes))
            bias = tape.take(bias, _positions(variant.bias_order, sizes))
            of_part = [variant.scale_order.index(part) for part in PARTS]
            scale = tape.take(scale, np.repeat(of_part, [*sizes.values()]))
        self._set("logits", tape.add(tape.multiply(mixes, scale), bias))

        def gate(first: int, factor: float, offset: float) -> Node:
            z = tape.take(self.nodes["logits"], np.arange(first, first + n))
            scaled = tape.multiply(
                tape.apply(z, sigmoid, sigmoid_slope, True), tape.constant(factor)
            )
            return tape.add(scaled, tape.constant(offset)) if offset else scaled

        self._set("h_pre", gate(0, variant.pre_scale, rules.pre_eps))
        if "split" in variant.op.stages:
            self._set("h_post", gate(n, rules.post_scale, variant.post_eps))
            z_res = tape.take(self.nodes["logits"], np.arange(2 * n, n * (n + 2)))
            self._set("h_res", self._sinkhorn(tape.reshape(z_res, self.tokens, n, n)))

    def _sinkhorn(self, z: Node) -> Node:
        variant = self.variant
        if variant.logits_transposed:
            z = self.tape.transpose(z)
        if self.rules.residual == "sinkhorn" or "split" not in variant.op.stages:
            z = sinkhorn_step(self.tape, z, self.rules, variant.backward_iterations)
        is_returned = "residual" not in variant.op.stages
        return self.tape.transpose(z) if variant.result_transposed and is_returned else z

    def _mix(self) -> None:
        tape, nodes, op = self.tape, self.nodes, self.variant.op
        (tokens, n, width), unit = nodes["x"].shape, self.variant.precision.coefficient_unit
        if op.base != "layer_post":
            lagged = self.rules.pre_lag and "previous_pre" in nodes
            pre = tape.reshape(nodes["previous_pre" if lagged else "h_pre"], tokens, 1, n)
            u = tape.reshape(tape.matmul(pre, nodes["x"], unit), tokens, width)
            self._set(op.forward_outputs[0], u)
        if "residual" in op.stages:
            res = tape.transpose(nodes["h_res"]) if self.rules.transpose else nodes["h_res"]
            post, y = (
                tape.reshape(nodes["h_post"], tokens, n, 1),
                tape.reshape(nodes["y"], tokens, 1, width),
            )
            self._set(
                "x_next", tape.add(tape.matmul(res, nodes["x"], unit), tape.matmul(post, y, unit))
            )


def _positions(order: tuple[str, ...], sizes: dict[str, int]) -> Array:
    """Where a port that believes in `order` looks for pre, then post, then res."""
    starts = dict(zip(order, np.cumsum([0, *(sizes[part] for part in order)]), strict=False))
    return np.concatenate([starts[part] + np.arange(sizes[part]) for part in PARTS])
