"""A traced model, cut into ops that can each be judged on the port's own inputs.

Layers are numbered by k, and the exit counts as the one after the last.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.files.tensors import StoredTensor, in_memory
from mhc_np.ops.inputs import infer_layout
from mhc_np.params import HeadParams
from mhc_np.relatives import GatedParams
from mhc_np.verify.bounds.arithmetic import Bounded
from mhc_np.verify.bounds.formats import FORMATS, HALF_TYPES
from mhc_np.verify.recording import Recording, as_float_tensor, as_stored
from mhc_np.verify.report import LayerId, list_layers
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.evaluation import expect
from mhc_np.verify.spec.operations import Operation, has_tokens
from mhc_np.verify.spec.steps import MIX, NEXT_AGGREGATE, RESIDUAL
from mhc_np.verify.spec.variant import Edit, Variant, intended, placements, type_name
from mhc_np.verify.trace import PARAMETER_GRADIENTS, CheckpointInfo, Tokens, Trace

Stored = dict[str, StoredTensor]
LAYER_COEFFICIENTS = "h_pre", "h_post", "h_res"
# A sublayer's norm is no part of mHC, and engines hold its weight in the streams' type.
_NORM_WEIGHT_MAY_BE_CAST = Edit(lambda e, node, _: e.tape.may_round(node), ("output_norm_weight",))


class TracedModel:
    """A trace together with its checkpoint.

    `mixing_rounding` is allowed only to the ops that mix the streams. `changed_at` has the layers
    whose streams were changed on purpose after the layer before.
    """

    def __init__(self, trace: Trace, info: CheckpointInfo, dtype: Any) -> None:
        layers, self.head, self.convention = info.checkpoint
        self.trace, self.info, self.depth = trace, info, len(layers)
        self.rounding, self.mixing_rounding = list[str](), list[str]()
        self.changed_at = set(info.changed_at)
        if trace.layers[-1] >= self.depth:
            own = f"the checkpoint has only the layers 0 to {self.depth - 1}"
            raise ValueError(f"trace: has layer {trace.layers[-1]}, and {own}")
        self.is_gated = isinstance(layers[0], GatedParams)
        # A draft model may have no head of its own.
        self.has_exit = self.head is not None or self.convention.exit != "head"
        self.parameters = functools.lru_cache(2)(self._read_parameters)
        first = self.parameters(0)
        if self.is_gated:
            self.n, length = first["inject"].shape
        else:
            self.n = infer_layout("checkpoint: bias", first["bias"].shape, self.convention).n
            shape, logits = first["weight"].shape, first["bias"].size
            if len(shape) != 2 or shape[0] != logits:
                got = f"{shape}: it is transposed" if shape[1:] == (logits,) else shape
                raise ValueError(f"checkpoint: weight: expected shape ({logits}, n·C), got {got}")
            length = shape[1]
        self.width = length // self.n
        x = trace[f"layers.{trace.layers[0]}.x"]
        self.dtype = type_name(dtype or as_float_tensor(x, None).type_name)
        self.tokens = Tokens(trace, self.dtype, self.n, self.width)
        self.placement: tuple[Edit, ...] | None = None  # of rounding, once a layer has passed
        self.doubted: set[int] = set()  # layers whose h_pre may not be the one that we compute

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

    def given(self, k: int, *names: str) -> Stored:
        """Those of layer k's named tensors that the trace has."""
        return {name: self.tokens.tensor(self.key(k, name)) for name in names if self.has(k, name)}

    # Ops.

    def variant(self, k: int, name: str, normed: bool = False) -> Variant:
        """The intended variant of layer, layer_pre, layer_post, head or aggregate in layer k.

        If it is `normed`, its u or out goes through the norm that follows.
        """
        rounding = self.rounding + (self.mixing_rounding if name in ("layer", "layer_post") else [])
        options = {"output_norm_eps": self.norm_eps} if normed else {}
        if self.is_gated and name != "layer_post":
            variant = intended("gated_pre", None, self.dtype, None, rounding)
            op = _gated(variant.op, name)
        else:
            variant = intended(name, self.convention, self.dtype, options, rounding)
            optional = LAYER_COEFFICIENTS if name == "layer" else variant.op.optional_outputs
            op = replace(variant.op, optional_outputs=optional)
        op = replace(op, forward_outputs=("out",)) if k == self.depth else op
        if normed and not self.has(k, "norm_weight"):
            weight = self._required_norm_weight(k)
            if (FORMATS[self.dtype].round(weight) != weight).any():
                variant = variant.edited(_NORM_WEIGHT_MAY_BE_CAST)
        weight_type = self.info.ggml_types.get(k)
        variant = variant.edited(op=op, convention=self.convention, weight_type=weight_type)
        return self._placed(variant)

    @property
    def norm_eps(self) -> float:
        """The eps of the sublayers' norms and of the final one."""
        stated = self.info.norm_eps()
        return self.convention.norm_eps if stated is None else stated

    def forward_ops(self, k: int) -> list[Recording]:
        """The ops that lead from layer k's x to its x_next, or to the exit's result."""
        if k < self.depth:
            return self.layer_ops(k, self.leaving(k))
        return self._aggregating_op(k, self._exit_inputs(), normed=not self.has(k, "u"))

    def ops_after_the_norm(self, k: int) -> list[Recording]:
        """The op that checks u_normed, if the trace has both that and u.

        The op takes the layer's h_pre for granted, so u must have been found right.
        """
        if not (self.has(k, "u") and self.has(k, "u_normed")):
            return []
        self._required_norm_weight(k)  # for its error, before Qwen4 is asked for an h_pre
        if k == self.depth and self.convention.exit != "head":
            return self._aggregating_op(k, self._exit_inputs(), normed=True)
        has_lag = self.convention.pre_lag and k < self.depth  # a head uses its own h_pre
        return self._aggregating_op(k, self._pre_of(k - 1 if has_lag else k), normed=True)

    def layer_ops(self, k: int, x_next: str | None) -> list[Recording]:
        """Layer k's ops, with the trace's tensor of the key `x_next` as their result.

        They are layer_pre and layer_post if h_post and h_res are known, and otherwise the whole
        layer.
        """
        normed = self.has(k, "u_normed") and not self.has(k, "u")
        tensors = self.given(k, "x", "y", *LAYER_COEFFICIENTS) | _stored(self.parameters(k))
        tensors |= self._aggregated_tensors(k, normed)
        if self.convention.pre_lag:
            previous = self._pre_of(k - 1) if "u" in tensors else {}
            tensors = {name: t for name, t in tensors.items() if previous or name != "u"}
            tensors |= self._as_lag_inputs(previous)
        leaving = {"x_next": self.tokens.tensor(x_next)} if x_next else {}
        present = self.tokens.present(*filter(None, [x_next]))

        is_plain = self.convention.residual == "identity"
        identity = _stored({"h_res": np.eye(self.n)} if is_plain else {})
        if {"h_post", "h_res"} <= (for_mixing := identity | tensors | leaving).keys():
            first = self._op(k, self.variant(k, "layer_pre", normed), tensors)
            return first + self._op(k, self.variant(k, "layer_post"), for_mixing, present)
        # If x_next lacks some tokens, the other outputs are judged on all.
        whole = self.variant(k, "layer", normed)
        first = [] if present.all() else self._op(k, whole, tensors)
        return first + self._op(k, whole, tensors | leaving, present)

    def gradients(self, k: int) -> tuple[str, ...]:
        """The names of the gradients that layer k's backward pass makes."""
        of_inputs = ("grad_x", "grad_y") if k < self.depth else ("grad_x",)
        has_parameters = not self.is_gated and (k < self.depth or self.convention.exit == "head")
        return (*of_inputs, *PARAMETER_GRADIENTS) if has_parameters else of_inputs

    def backward_ops(self, k: int) -> list[Recording]:
        """Layer k's backward op, if the trace has its upstream gradients.

        Its outputs are the traced gradients for which the trace has everything that they depend on.
        """
        wanted = self.gradients(k)
        if k == self.depth:
            tensors = self._exit_inputs() if self.has(k, "grad_u") else {}
            tensors |= {"grad_out": self.tokens.tensor("exit.grad_out")} if tensors else {}
        else:
            tensors, wanted = self._layer_backward_inputs(k)
        if not tensors:
            return []
        variant = self.variant(k, "layer" if k < self.depth else _aggregating(tensors))
        op = replace(variant.op, is_backward=True)
        if "next_x" in tensors:
            inputs, outputs = (*op.forward_inputs, "next_x"), (*op.forward_outputs, "next_u")
            op = replace(op, forward_inputs=inputs, forward_outputs=outputs)
            op = replace(op, steps=(*op.steps, NEXT_AGGREGATE))
        names = [name for name in wanted if not has_tokens(name) and self.has(k, name)]
        sums = {name: as_float_tensor(self.trace[self.key(k, name)], self.dtype) for name in names}
        narrow = next((t.type_name for t in sums.values() if t.type_name in HALF_TYPES), None)
        tensors |= self.given(k, "x", "y", *filter(has_tokens, wanted)) | sums
        return self._op(k, variant.edited(op=op, parameter_dtype=narrow), tensors)

    def _layer_backward_inputs(self, k: int) -> tuple[Stored, tuple[str, ...]]:
        """Layer k's inputs other than x and y, if known, and the gradients that can be checked."""
        # What the next layer hands back is preferred, so that a gradient lost in between shows.
        handed = self.given(k + 1, "grad_x") if k + 1 not in self.changed_at else {}
        upstream = [*handed.values(), *self.given(k, "grad_x_next").values()]
        if not upstream:
            return {}, ()
        tensors = _stored(self.parameters(k)) | self.given(k, "grad_u")
        tensors["grad_x_next"] = upstream[0]
        wanted, convention = self.gradients(k), self.convention
        if "grad_u" not in tensors:
            # grad_y does not depend on grad_u, so zeros will do for it.
            zeros = masked(self.given(k, "y")["y"], np.zeros(self.tokens.count, bool))
            tensors["grad_u"], wanted = zeros, ("grad_y",)
        if convention.pre_lag:
            tensors |= self._as_lag_inputs(previous := self._pre_of(k - 1))
            wanted = tuple(name for name in wanted if previous or name != "grad_x")
        # An h_pre that makes the next u, or the exit's result, gets its gradient from there.
        if convention.exit == "last_pre" if k + 1 == self.depth else convention.pre_lag:
            if len(following := self.given(k + 1, "x", "grad_u")) < 2:
                return tensors, ("grad_y",)
            tensors |= {"next_x": following["x"], "grad_next_u": following["grad_u"]}
        return tensors, wanted

    def _op(self, k: int, variant: Variant, tensors: Stored, kept: Any = None) -> list[Recording]:
        """The op with its share of the tensors, unless none is an output of it.

        Only the `kept` tokens are judged. Each also gets its layer and position as inputs, by which
        a mistake can borrow another layer's tensor.
        """
        op, count = variant.op, self.tokens.count
        origin = {"layer": np.full(count, 1.0 * k), "position": np.arange(1.0 * count)}
        tensors = tensors | _stored(origin)
        added = ("pre_error",) * ("pre_error" in tensors and op.base != "layer_post")
        op = replace(op, forward_inputs=(*op.forward_inputs, *added, "layer", "position"))
        own = {name: tensors[name] for name in op.inputs + op.all_outputs if name in tensors}
        if own.keys().isdisjoint(op.all_outputs):
            return []
        try:
            recording = Recording(replace(variant, op=op), own, self.dtype)
        except ValueError as error:
            raise ValueError(f"trace: at {list_layers([self.layer_id(k)])}, {error}") from error
        recording.variant = self._placed(recording.variant)
        recording.tokens = recording.tokens if kept is None else np.flatnonzero(kept)
        recording.telling = [*filter(has_tokens, op.inputs)]  # NaN is reported where it arises
        # Tiles lie within a call, so only a trace of one call has a count of tokens that matters.
        is_one_call = self.tokens.call is not None and len(set(self.tokens.call)) == 1
        sizes = recording.sizes._replace(tokens=count * is_one_call)
        recording.case = Case.recorded(list_layers([self.layer_id(k)]), sizes)
        return [recording]

    def _exit_inputs(self) -> Stored:
        """The exit's inputs other than x. There are none if they are not known."""
        kind = self.convention.exit
        if kind == "head":
            return _stored(self.parameters(self.depth))
        even = np.ones(self.n) / (self.n if kind == "mean" else 1)
        return self._pre_of(self.depth - 1) if kind == "last_pre" else self._fixed_pre(even)

    def _aggregating_op(self, k: int, inputs: Stored, normed: bool) -> list[Recording]:
        """The op that makes u or out from x and any `inputs`, on the tokens that have both."""
        if not inputs:
            return []
        tensors = inputs | self.given(k, "x") | self._aggregated_tensors(k, normed)
        present = self.tokens.present(self.key(k, "x"), self.key(k, "u_normed" if normed else "u"))
        return self._op(k, self.variant(k, _aggregating(inputs), normed), tensors, present)

    def _aggregated_tensors(self, k: int, normed: bool) -> Stored:
        """The port's u or out under the op's name, and if it is `normed` that norm's weight."""
        given = self.given(k, "u_normed" if normed else "u").values()
        tensors = {"out" if k == self.depth else "u": tensor for tensor in given}
        weight = {"output_norm_weight": self._required_norm_weight(k)} if normed else {}
        return tensors | _stored(weight)

    def _placed(self, variant: Variant) -> Variant:
        """Give the variant the placement of rounding that was found, or else the usual one.

        The one found may not apply: layers whose weights have different types cannot share it.
        """
        is_possible = self.placement in placements(variant)
        return variant.edited(placement=self.placement) if is_possible else variant.placed()

    # Parameters.

    def _read_parameters(self, k: int) -> dict[str, Array]:
        given = self.head if k == self.depth else self.info.checkpoint.layers[k]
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
        key = self.key(k, "norm_weight")
        if key in self.trace:
            weight: Array | None = as_float_tensor(self.trace[key], self.dtype).read_all()
        else:
            weight = self.info.norm_weight(k)
        if weight is not None and weight.size != self.width:
            raise ValueError(f"{key}: expected shape ({self.width},), got {weight.shape}")
        return None if weight is None else weight.astype(np.float64).ravel()

    def _required_norm_weight(self, k: int) -> Array:
        if self.is_gated:
            raise ValueError(f"{self.key(k, 'u_normed')}: Qwen4 has no norm after u; give u itself")
        if (weight := self.norm_weight(k)) is None:
            advice = f"Give it as {self.key(k, 'norm_weight')}, or give the checkpoint's path"
            raise ValueError(f"trace: {self.key(k, 'u_normed')} needs its norm's weight. {advice}")
        return weight

    # Coefficients.

    def coefficient(self, k: int, name: str, at: Array, *, is_right: bool = False) -> Bounded:
        """The h_pre, h_post or h_res that the port had in layer k, for the tokens `at`.

        It is exact if the trace has it. Otherwise, or with `is_right`, it is the reference's, and
        has a bound.
        """
        if k == -1:  # before layer 0, h_pre selects the first stream
            return Bounded(np.eye(self.n)[0 * at], 0.0)
        if self.has(k, name) and not is_right:
            return Bounded(self.tokens.rows(self.key(k, name), at), 0.0)
        x = self.tokens.rows(self.key(k, "x"), at)
        # The coefficients depend only on x and the parameters. The rest just need the right shapes.
        inputs = {"x": x, "y": x[:, 0], "previous_pre": x[..., 0], **self.parameters(k)}
        op = "head" if k == self.depth else "layer" if self.is_gated else "layer_pre"
        value, _, allowed = expect(self.variant(k, op), inputs, [name])[name]
        return Bounded(value, allowed)

    def _pre_of(self, k: int) -> Stored:
        """Layer k's h_pre, and as "pre_error" how far the port's own may be from it, if known."""
        if k >= 0 and not (self.has(k, "h_pre") or (self.has(k, "x") and k not in self.doubted)):
            return {}
        pre, error = np.zeros((2, self.tokens.count, self.n))
        for at in self.tokens.chunks():
            pre[at], error[at] = self.coefficient(k, "h_pre", at)
        return _stored({"h_pre": pre, "pre_error": error})

    def _fixed_pre(self, h_pre: Array | float) -> Stored:
        """The same exact h_pre for every token, in the form that `_pre_of` gives."""
        zeros = np.zeros((self.tokens.count, self.n))
        return _stored({"h_pre": zeros + h_pre, "pre_error": zeros})

    def _as_lag_inputs(self, pre: Stored) -> Stored:
        """Turn the h_pre of one layer into inputs of the next.

        Only u and grad_x depend on it. Where those are not judged, zeros stand in for it.
        """
        pre = pre or self._fixed_pre(0)
        return {"previous_pre": pre["h_pre"], "pre_error": pre["pre_error"]}


def _stored(arrays: Mapping[str, Array]) -> Stored:
    return {name: in_memory(name, array) for name, array in arrays.items()}


def _aggregating(inputs: Collection[str]) -> str:
    """The op that collapses the streams with these inputs."""
    return "aggregate" if "h_pre" in inputs else "head"


def _gated(pre: Operation, name: str) -> Operation:
    """Make Qwen4's form of the op `name` from the op gated_pre.

    Its whole layer writes with h_res = I, and its exit has no `inject`.
    """
    if name == "layer":
        inputs = *pre.forward_inputs, "y"
        whole = replace(pre, steps=(*pre.steps, RESIDUAL, MIX), forward_inputs=inputs)
        return replace(whole, forward_outputs=("u", "x_next"), optional_outputs=("h_post",))
    if name == "head":  # `inject` is the last input, and its gate the last step
        return replace(pre, steps=pre.steps[:-1], forward_inputs=pre.forward_inputs[:-1])
    return pre


def masked(tensor: StoredTensor, kept: Array) -> StoredTensor:
    """The tensor with zeros in the tokens that are not `kept`."""
    each = tensor.size // max(len(kept), 1)

    def read(start: int, stop: int) -> Array:
        return np.where(kept[np.arange(start, stop) // each], tensor.read(start, stop), 0)

    return replace(tensor, read=read)
