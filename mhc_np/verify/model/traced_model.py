"""A traced model, cut into ops that can each be judged on the port's own inputs."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.files.tensors import StoredTensor, in_memory
from mhc_np.ops.inputs import infer_layout
from mhc_np.params import HeadParams
from mhc_np.relatives import GatedParams
from mhc_np.verify.bounds.arithmetic import Bounded
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.files.recording import as_float_tensor, as_stored
from mhc_np.verify.model import ops
from mhc_np.verify.model.borrowing import borrowed_inputs
from mhc_np.verify.model.checkpoint_info import CheckpointInfo
from mhc_np.verify.model.report import LayerId
from mhc_np.verify.model.tokens import Tokens
from mhc_np.verify.model.trace import Trace
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import expect
from mhc_np.verify.spec.variant import Variant, rounding_placements, type_name

Tensors = dict[str, StoredTensor]


class FoundVariant(NamedTuple):
    """How the port was found to compute a layer, in the tokens of a mask or in all."""

    variant: Variant
    tokens: Array | None


class TracedModel:
    """A trace together with its checkpoint. The exit counts as layer k = `depth`.

    `mixing_rounding` is allowed only to the ops that mix the streams. `changed_at` has the layers
    whose streams were changed on purpose after the layer before.
    """

    def __init__(
        self,
        trace: Trace,
        checkpoint_info: CheckpointInfo,
        dtype: Any,
        rounding: Sequence[str],
        mixing_rounding: Sequence[str],
        changed_at: Collection[int],
    ) -> None:
        layers, self.head, self.convention = checkpoint_info.checkpoint
        self.trace, self.checkpoint_info, self.depth = trace, checkpoint_info, len(layers)
        self.rounding, self.mixing_rounding = rounding, mixing_rounding
        self.changed_at = checkpoint_info.changed_at | set(changed_at)
        if trace.layers[-1] >= self.depth:
            raise ValueError(
                f"trace: has layer {trace.layers[-1]}, and the checkpoint has only the layers 0 "
                f"to {self.depth - 1}"
            )
        self.is_gated = isinstance(layers[0], GatedParams)
        self.parameters = functools.lru_cache(2)(self._read_parameters)
        first = self.parameters(0)
        if self.is_gated:
            self.n, length = first["inject"].shape
        else:
            self.n = infer_layout("checkpoint: bias", first["bias"].shape, self.convention).n
            shape, logits = first["weight"].shape, first["bias"].size
            if len(shape) != 2 or shape[0] != logits:
                hint = ": it is transposed" if shape[1:] == (logits,) else ""
                raise ValueError(
                    f"checkpoint: weight: expected shape ({logits}, n·C), got {shape}{hint}"
                )
            length = shape[1]
        self.width = length // self.n
        x = trace[f"layers.{trace.layers[0]}.x"]
        self.dtype = type_name(dtype or as_float_tensor(x, None).type_name)
        self.tokens = Tokens(trace, self.dtype, self.n, self.width)
        self.placement: tuple[Edit, ...] | None = None  # of rounding, once a layer has passed
        self.found_variants: dict[int, FoundVariant] = {}  # of the latest layer with a known cause

    # Names.

    def layer_id(self, k: int) -> LayerId:
        return "exit" if k == self.depth else k

    def key(self, k: int, tensor: str) -> str:
        """The name that layer k's tensor has in the trace. The exit calls its u "out"."""
        if k < self.depth:
            return f"layers.{k}.{tensor}"
        at_exit = {"u": "out", "u_normed": "out_normed", "grad_u": "grad_out"}
        return f"exit.{at_exit.get(tensor, tensor)}"

    def has(self, k: int, tensor: str) -> bool:
        return self.key(k, tensor) in self.trace

    def leaving(self, k: int) -> str | None:
        """The key of the streams that leave layer k: its x_next, the next layer's x, or None."""
        names = [self.key(k, "x_next")]
        if k + 1 not in self.changed_at:
            names.append(self.key(k + 1, "x"))
        return next((name for name in names if name in self.trace), None)

    @property
    def has_exit(self) -> bool:
        """Whether the exit can be computed. A draft model may have no head of its own."""
        return self.head is not None or self.convention.exit != "head"

    # Ops.

    def variant(self, k: int, op: str, normed: bool = False) -> Variant:
        """The intended variant of an op in layer k.

        If it is `normed`, its u or out goes through the norm that follows.
        """
        mixes = op in ("layer", "layer_post")
        rounding = [*self.rounding, *(self.mixing_rounding if mixes else ())]
        options = {"output_norm_eps": self.norm_eps} if normed else {}
        variant = ops.variant_of(op, self.convention, self.is_gated, self.dtype, options, rounding)
        if k == self.depth:
            variant = replace(variant, op=replace(variant.op, forward_outputs=("out",)))
        if normed and not self.has(k, "norm_weight"):
            weight = self._required_norm_weight(k)
            if (FORMATS[self.dtype].round(weight) != weight).any():
                variant = variant.edited([ops.NORM_WEIGHT_MAY_BE_CAST])
        weight_type = self.checkpoint_info.ggml_types.get(k)
        return self._with_placement(variant.changed({"weight_type": weight_type}))

    @property
    def norm_eps(self) -> float:
        """The eps of the sublayers' norms and of the final one."""
        stated = self.checkpoint_info.norm_eps()
        return self.convention.norm_eps if stated is None else stated

    def forward_ops(self, k: int) -> Iterator[TracedOp]:
        """Yield the ops that lead from layer k's x to its x_next, or to the exit's result."""
        if k < self.depth:
            yield from self.layer_ops(k, self.leaving(k))
        elif found := self.exit_inputs():
            yield from self._aggregating_op(k, *found, normed=not self.has(k, "u"))

    def ops_after_the_norm(self, k: int) -> Iterator[TracedOp]:
        """Yield the op that checks u_normed, if the trace has both that and u.

        The op takes the layer's h_pre for granted, so u must have been found right.
        """
        if not (self.has(k, "u") and self.has(k, "u_normed")):
            return
        self._required_norm_weight(k)  # for its error, before Qwen4 is asked for an h_pre
        if k == self.depth and self.convention.exit != "head":
            found = self.exit_inputs()
        else:
            has_lag = self.convention.pre_lag and k < self.depth  # a head uses its own h_pre
            pre = self.pre_of(k - 1 if has_lag else k)
            found = ("aggregate", stored_tensors(pre)) if pre else None
        if found:
            yield from self._aggregating_op(k, *found, normed=True)

    def layer_ops(self, k: int, x_next: str | None) -> Iterator[TracedOp]:
        """Yield layer k's ops, with the trace's tensor of the key `x_next` as their result.

        They are layer_pre and layer_post if h_post and h_res are known, and otherwise the whole
        layer.
        """
        normed = self.has(k, "u_normed") and not self.has(k, "u")
        tensors = self.given(k, "x", "y", *ops.LAYER_COEFFICIENTS)
        tensors |= stored_tensors(self.parameters(k))
        tensors |= self._aggregated_tensors(k, normed)
        if self.convention.pre_lag:
            previous = self.pre_of(k - 1) if "u" in tensors else None
            if previous is None:
                # Only u depends on the h_pre of the layer before. Without it, zeros will do.
                tensors.pop("u", None)
                previous = self.fixed_pre(np.zeros(self.n))
            tensors |= as_lag_inputs(previous)
        leaving = {"x_next": self.tokens.tensor(x_next)} if x_next else {}
        present = self.tokens.present(*filter(None, [x_next]))

        identity = stored_tensors({"h_res": np.eye(self.n)})
        for_mixing = (identity if self.convention.residual == "identity" else {}) | tensors
        if {"h_post", "h_res"} <= for_mixing.keys():
            yield from self.traced_op(k, self.variant(k, "layer_pre", normed), tensors)
            last = self.traced_op(k, self.variant(k, "layer_post"), for_mixing | leaving)
        else:
            whole = self.variant(k, "layer", normed)
            last = self.traced_op(k, whole, tensors | leaving)
            if not present.all():  # x_next lacks some tokens, so judge the other outputs on all
                yield from self.traced_op(k, whole, tensors)
        yield from (traced.only(present) for traced in last)

    def exit_inputs(self) -> tuple[str, Tensors] | None:
        """The name of the exit's op, and its inputs other than x. None if those are not known."""
        kind, n = self.convention.exit, self.n
        if kind == "head":
            return "head", stored_tensors(self.parameters(self.depth))
        even = self.fixed_pre(np.ones(n) / (n if kind == "mean" else 1))
        pre = self.pre_of(self.depth - 1) if kind == "last_pre" else even
        return ("aggregate", stored_tensors(pre)) if pre else None

    def given(self, k: int, *names: str) -> Tensors:
        """Those of layer k's named tensors that the trace has."""
        return {name: self.tokens.tensor(self.key(k, name)) for name in names if self.has(k, name)}

    def traced_op(self, k: int, variant: Variant, tensors: Tensors) -> Iterator[TracedOp]:
        """Yield the op with its share of the tensors, or nothing if none is an output of it."""
        op = variant.op
        if "pre_error" in tensors and op.base != "layer_post":
            op = replace(op, forward_inputs=(*op.forward_inputs, "pre_error"))
        own = {name: tensors[name] for name in op.inputs + op.all_outputs if name in tensors}
        if own.keys() & set(op.all_outputs):
            try:
                traced = TracedOp(k, replace(variant, op=op), own)
            except ValueError as error:
                where = "the exit" if k == self.depth else f"layer {k}"
                raise ValueError(f"trace: at {where}, {error}") from error
            yield traced.under(self._with_placement(traced.variant))

    def _aggregating_op(self, k: int, op: str, inputs: Tensors, normed: bool) -> Iterator[TracedOp]:
        """Yield the op that makes u or out from x and `inputs`, on the tokens that have both."""
        tensors = inputs | self.given(k, "x") | self._aggregated_tensors(k, normed)
        keys = self.key(k, "x"), self.key(k, "u_normed" if normed else "u")
        for traced in self.traced_op(k, self.variant(k, op, normed), tensors):
            yield traced.only(self.tokens.present(*keys))

    def _aggregated_tensors(self, k: int, normed: bool) -> Tensors:
        """The port's u or out under the op's name, and if it is `normed` that norm's weight."""
        given = self.given(k, "u_normed" if normed else "u").values()
        tensors = {"out" if k == self.depth else "u": tensor for tensor in given}
        weight = {"output_norm_weight": self._required_norm_weight(k)} if normed else {}
        return tensors | stored_tensors(weight)

    def _with_placement(self, variant: Variant) -> Variant:
        """Give the variant the placement of rounding that was found, or else the usual one.

        The one found may not apply: layers whose weights have different types cannot share it.
        """
        possible, found = rounding_placements(variant), {"placement": self.placement}
        return variant.changed(found if found in possible else possible[0])

    # Parameters.

    def _read_parameters(self, k: int) -> dict[str, Array]:
        given = self.head if k == self.depth else self.checkpoint_info.checkpoint.layers[k]
        if given is None:
            raise ValueError("checkpoint: expected a head for this convention's exit, got none")
        names = GatedParams._fields if self.is_gated else HeadParams._fields
        return {
            name: as_stored(f"checkpoint: {name}", array).read_all().astype(np.float64)
            for name, array in zip(names, given, strict=True)
            if array is not None or not self.is_gated
        }

    def norm_weight(self, k: int) -> Array | None:
        """The weight of the norm that follows u, from the trace or the checkpoint, or None."""
        if self.has(k, "norm_weight"):
            weight = as_float_tensor(self.trace[self.key(k, "norm_weight")], self.dtype).read_all()
        elif (stated := self.checkpoint_info.norm_weight(k)) is not None:
            weight = stated
        else:
            return None
        if weight.size != self.width:
            raise ValueError(
                f"{self.key(k, 'norm_weight')}: expected shape ({self.width},), got {weight.shape}"
            )
        return weight.astype(np.float64).ravel()

    def _required_norm_weight(self, k: int) -> Array:
        if self.is_gated:
            raise ValueError(f"{self.key(k, 'u_normed')}: Qwen4 has no norm after u; give u itself")
        weight = self.norm_weight(k)
        if weight is None:
            raise ValueError(
                f"trace: {self.key(k, 'u_normed')} needs its norm's weight. Give it as "
                f"{self.key(k, 'norm_weight')}, or give the path of a checkpoint that has it"
            )
        return weight

    # Coefficients.

    def pre_of(self, k: int) -> dict[str, Array] | None:
        """Layer k's h_pre, and as "pre_error" how far the port's own may be from it.

        None if the trace lacks the layer. For k = −1 it selects the first stream.
        """
        if k == -1:
            return self.fixed_pre(np.eye(self.n)[0])
        if not self.has(k, "x"):
            return None
        found = self.fixed_pre(np.zeros(self.n))
        for at in self.tokens.chunks():
            found["h_pre"][at], found["pre_error"][at] = self.coefficient(k, "h_pre", at)
        return found

    def fixed_pre(self, h_pre: Array) -> dict[str, Array]:
        """The same exact h_pre for every token, in the form that `pre_of` gives."""
        zeros = np.zeros((self.tokens.count, self.n))
        return {"h_pre": zeros + h_pre, "pre_error": zeros}

    def coefficient(self, k: int, name: str, at: Array) -> Bounded:
        """The h_pre, h_post or h_res that the port had in layer k, for the tokens `at`.

        It is exact if the trace has it. Otherwise it is computed, with any mistakes that were found
        in the layer, and has a bound.
        """
        if self.has(k, name):
            return Bounded(self.tokens.rows(self.key(k, name), at), 0.0)
        x = self.tokens.rows(self.key(k, "x"), at)
        # The coefficients depend only on x and the parameters. The rest just need the right shapes.
        inputs = {"x": x, "y": x[:, 0], "previous_pre": x[..., 0], "pre_error": x[..., 0]}
        inputs |= {"output_norm_weight": np.ones(self.width), **self.parameters(k)}

        def under(variant: Variant) -> Bounded:
            borrowed = borrowed_inputs(self, k, variant, at) or {}
            expected = expect(variant, inputs | borrowed, [name])[name]
            return Bounded(expected.value, expected.allowed)

        found = self.found_variants.get(k)
        if found and found.tokens is None:
            return under(found.variant)
        if k == self.depth:
            op = "head"
        elif self.is_gated:
            op = "layer"
        else:
            op = "layer_pre"
        right = under(self.variant(k, op))
        if found is None or found.tokens is None:
            return right
        # The mistakes hold only in some tokens. Transposing puts those on the mask's axis.
        differs, pairs = found.tokens[at], zip(under(found.variant), right, strict=True)
        return Bounded(*(np.where(differs, np.transpose(a), np.transpose(b)).T for a, b in pairs))


def stored_tensors(arrays: Mapping[str, Array]) -> Tensors:
    return {name: in_memory(name, array) for name, array in arrays.items()}


def as_lag_inputs(pre: Mapping[str, Array]) -> Tensors:
    """Turn the result of `pre_of` into inputs of the next layer."""
    return stored_tensors({"previous_pre": pre["h_pre"], "pre_error": pre["pre_error"]})
