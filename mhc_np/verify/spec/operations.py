"""The ops that can be verified: each is a list of steps, with the names of its tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mhc_np.arrays import Shape
from mhc_np.layout import Layout
from mhc_np.tensors import TENSORS, Kind, Tensor, axis_lengths
from mhc_np.verify.spec.steps import (
    AGGREGATE,
    ATTENTION,
    BIRKHOFF,
    CHANNEL_GATES,
    FLOORED_SIMPLEX,
    GATED_MEAN,
    INJECTION_GATE,
    LOGITS,
    MIX,
    MIX_STATES,
    NORM,
    ONE_PLUS_WEIGHT,
    OUTPUT_NORM,
    POST_GATE,
    PRE_GATE,
    PROJECTION,
    RESIDUAL,
    SEAM,
    SIMPLEX,
    SINKHORN,
    STREAM_NORM,
    TANH_COEFFICIENTS,
    Step,
)

_TENSORS = TENSORS | {
    "out": TENSORS["u"],
    "previous_pre": TENSORS["h_pre"],
    "next_pre": TENSORS["h_pre"],
    "next_post": TENSORS["h_post"],
    "next_res": TENSORS["h_res"],
    "mixes": TENSORS["logits"],
    "dots": TENSORS["logits"],
    "weights": TENSORS["h_res"],
    "squares": Tensor(Kind.COEFFICIENT, ()),
    "norm_weight": Tensor(Kind.PARAMETER, ("n·C",)),
    "y_bias": Tensor(Kind.PARAMETER, ("C",)),
    "output_norm_weight": Tensor(Kind.PARAMETER, ("C",)),
    "history": TENSORS["x"],
    "query": Tensor(Kind.PARAMETER, ("C",)),
    "down": Tensor(Kind.PARAMETER, ("rank", "n·C")),
    "up": Tensor(Kind.PARAMETER, ("n·C", "rank")),
    "inject": Tensor(Kind.PARAMETER, ("n", "n·C")),
    # Those that the verifier adds to a port's inputs. See `Observation` and `TracedModel`.
    "copies": Tensor(Kind.COEFFICIENT, ()),
    "net_copies": Tensor(Kind.COEFFICIENT, ()),
    "stored_x_next": TENSORS["x_next"],
    "pre_error": TENSORS["h_pre"],
    "layer": Tensor(Kind.COEFFICIENT, ()),
    "position": Tensor(Kind.COEFFICIENT, ()),
    "next_x": TENSORS["x"],
    "next_u": TENSORS["u"],
}
# An output's name in the steps, where the op calls it something else.
_MADE_AS = {"out": "u", "next_pre": "h_pre", "next_post": "h_post", "next_res": "h_res"}
# Options that add an input, in the order of those inputs, and the step that reads it.
EXTRA_INPUTS = {
    "norm_weight": ("norm_weight", PROJECTION),
    "y_bias": ("y_bias", MIX),
    "output_norm_eps": ("output_norm_weight", OUTPUT_NORM),
}
PARAMETERS = "weight", "bias", "scale"
STATES_FIRST = "history", "grad_history"  # for a port, these have the tokens on their second axis
IN_PLACE = {"x": "x_next", "grad_x_next": "grad_x"}  # an input, and what may be written over it
SPLIT_K = "dots", "squares"  # may come as parts along a leading axis, of which the sum counts


@dataclass(frozen=True)
class Operation:
    """An op of the verifier: its steps, and the names of its inputs and outputs.

    `base` is the name of the forward op. A backward op has the same steps, and `is_backward`.
    """

    base: str
    steps: tuple[Step, ...]
    forward_inputs: tuple[str, ...]
    forward_outputs: tuple[str, ...]
    optional_outputs: tuple[str, ...] = ()  # which a port may add
    own_options: tuple[str, ...] = ()
    own_axes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # of tensors that differ from the usual
    is_head: bool = False  # its logits are those of h_pre alone
    is_broadcast: bool = False  # x is (tokens, C), and stands for n copies
    needs_convention: bool = True
    is_backward: bool = False
    late_gradients: tuple[str, ...] = ()  # upstream ones that come after all other inputs

    @property
    def name(self) -> str:
        return f"{self.base}_backward" if self.is_backward else self.base

    @property
    def inputs(self) -> tuple[str, ...]:
        """The arguments of a port, in order. A backward op takes upstream gradients too."""
        upstream = gradients_of(self.forward_outputs) if self.is_backward else ()
        return upstream + self.forward_inputs + self.late_gradients

    @property
    def outputs(self) -> tuple[str, ...]:
        """The results of a port, in order, without the optional ones."""
        return gradients_of(self.forward_inputs) if self.is_backward else self.forward_outputs

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return self.outputs if self.is_backward else self.outputs + self.optional_outputs

    @property
    def options(self) -> tuple[str, ...]:
        """The keys that the argument `options` may have."""
        extra = [option for option, (_, step) in EXTRA_INPUTS.items() if self.has(step)]
        late = [f"grad_{self.own_pre}"] if self.is_backward and self.own_pre else []
        broadcast = ["broadcast"] if self.starts_a_layer else []
        return (*self.own_options, *extra, *late, *broadcast)

    @property
    def starts_a_layer(self) -> bool:
        """Whether it can be a model's first op, and so take the option "broadcast"."""
        is_mhc_layer = self.needs_convention and not self.is_head
        return is_mhc_layer and self.has(PROJECTION, AGGREGATE) and not self.has(SEAM)

    @property
    def own_pre(self) -> str | None:
        """The name of the optional output that is the h_pre which this op computes."""
        return next((name for name in self.optional_outputs if self.made_as(name) == "h_pre"), None)

    @property
    def step_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.name for step in self.steps))

    @property
    def is_simplex(self) -> bool:
        """Whether its logits are rows of any length, and it has no streams."""
        return self.has(SIMPLEX, FLOORED_SIMPLEX)

    @property
    def has_streams(self) -> bool:
        return has_channels(self.forward_inputs[0])

    @property
    def has_norm(self) -> bool:
        """Whether it sums squares over the channels, so that each depends on all the others."""
        return not {"norm", "projection"}.isdisjoint(self.step_names)

    @property
    def has_width(self) -> bool:
        """Whether the argument `widths` applies: to C, or to the length of a simplex's rows."""
        return self.has_streams or self.is_simplex

    def has(self, *steps: Step) -> bool:
        """Whether it has any of these steps."""
        return any(step in self.steps for step in steps)

    def made_as(self, output: str) -> str:
        """The name under which the steps store this output."""
        if output == "weights":
            return self.steps[-1].makes[0]
        return _MADE_AS.get(output, output)

    def trailing_shape(self, tensor: str, layout: Layout, width: int, rank: int) -> Shape:
        """The shape after the token axis, or a parameter's whole shape."""
        name = tensor.removeprefix("grad_")
        if name in ("logits", "weights") and "logits" in self.forward_inputs:
            return (width,) if self.is_simplex else (layout.n, layout.n)
        name = "y" if name == "x" and self.is_broadcast else name
        axes = dict(self.own_axes).get(name, _TENSORS[name].axes)
        lengths = axis_lengths(layout, width) | {"rank": rank, "n + 2": layout.n + 2}
        return tuple(lengths[axis] for axis in axes)

    def has_stream_type(self, tensor: str) -> bool:
        """Whether the tensor has the `dtype` that is being verified."""
        name = tensor.removeprefix("grad_")
        return has_channels(name) or name in ("output_norm_weight", self.forward_inputs[0])

    def position_of(self, output: str) -> int:
        """A key that sorts outputs in the order of their computation, with gradients last."""
        made = [name for step in self.steps for name in step.makes]
        return (*made, self.made_as(output)).index(self.made_as(output))


def has_tokens(tensor: str) -> bool:
    """Whether the tensor has a token axis, as all have but parameters and their gradients."""
    return _TENSORS[tensor.removeprefix("grad_")].kind is not Kind.PARAMETER


def has_channels(tensor: str) -> bool:
    """Whether the tensor has C values for each token or stream, as x, y and u have."""
    return _TENSORS[tensor.removeprefix("grad_")].kind is Kind.STREAM


def is_gradient(tensor: str) -> bool:
    return tensor.startswith("grad_")


def squeezed(shape: Shape) -> Shape:
    """The shape without its axes of length 1, which ports add and drop freely."""
    return tuple(length for length in shape if length != 1)


def gradients_of(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"grad_{name}" for name in names)


def _op(name: str, steps: Sequence[Step], signature: str, **others: Any) -> Operation:
    """Make an op from a signature such as "x y -> u [h_pre]", whose h_pre is optional."""
    parts = [tuple(part.split()) for part in re.split(r"->|[][]", f"{signature}[]")]
    return Operation(name, tuple(steps), parts[0], parts[1], parts[2], **others)


def _plain(
    name: str, steps: Sequence[Step], signature: str, options: str, **others: Any
) -> Operation:
    """Make an op that has options of its own in place of a convention."""
    own = tuple(options.split())
    return _op(name, steps, signature, own_options=own, needs_convention=False, **others)


_CONSTRAIN = LOGITS, PRE_GATE, POST_GATE, RESIDUAL
_READ = AGGREGATE, OUTPUT_NORM
_LAYER_PRE = PROJECTION, NORM, *_CONSTRAIN, *_READ
_HEAD = PROJECTION, NORM, LOGITS, PRE_GATE, *_READ
_ROWS = "logits -> weights"
_FORWARD = [
    _op("sinkhorn", [SINKHORN], "logits -> h_res", own_options=("iterations",)),
    _op("split_sinkhorn", _CONSTRAIN, "mixes bias scale -> h_pre h_post h_res"),
    _op("layer_pre", _LAYER_PRE, "x weight bias scale -> u h_post h_res [h_pre logits]"),
    _op("aggregate", _READ, "x h_pre -> u"),
    _op("layer_post", [MIX], "x y h_post h_res -> x_next"),
    _op("layer", [*_LAYER_PRE, MIX], "x y weight bias scale -> u x_next [h_pre]"),
    _op("head", _HEAD, "x weight bias scale -> out", is_head=True),
    _op(
        "post_pre",
        [MIX, SEAM, *_LAYER_PRE],
        "x y h_post h_res weight bias scale -> x_next u next_post next_res [next_pre]",
    ),
    _op("post_aggregate", [MIX, SEAM, *_READ], "x y h_post h_res h_pre -> x_next u"),
    _op("projection", [PROJECTION], "x weight -> dots squares"),
    _op(
        "pre_from_projection", _LAYER_PRE[1:], "x dots squares bias scale -> u h_post h_res [h_pre]"
    ),
    _plain("project_simplex", [SIMPLEX], _ROWS, "temperature method"),
    _plain("project_identity_preserving", [FLOORED_SIMPLEX], _ROWS, "epsilon temperature method"),
    _plain("project_doubly_stochastic", [SINKHORN], _ROWS, "iterations temperature"),
    _plain("project_birkhoff", [BIRKHOFF], _ROWS, "temperature"),
    _plain(
        "gated_pre",
        [STREAM_NORM, ONE_PLUS_WEIGHT, CHANNEL_GATES, GATED_MEAN, INJECTION_GATE],
        "x norm_weight down up inject -> u h_post",
        "eps rank",
    ),
    _plain(
        "attend_history",
        [STREAM_NORM, ATTENTION, MIX_STATES],
        "history query norm_weight -> u",
        "eps score_scale mix_normed norm_weight",
        own_axes=(("norm_weight", ("C",)),),
    ),
    _plain(
        "tanh_pre",
        [STREAM_NORM, TANH_COEFFICIENTS, AGGREGATE],
        "x weight bias scale -> u h_post h_res [h_pre]",
        "eps",
        own_axes=(("weight", ("n + 2", "C")), ("bias", ("n + 2", "n"))),
    ),
]
OPERATIONS = {op.name: op for f in _FORWARD for op in (f, replace(f, is_backward=True))}
