"""`Variant`: a function that a port might compute, either the right one or one with mistakes.

`intended` makes the right one from the user's arguments. A diagnosis edits that until it matches
the port.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from mhc_np.arrays import Array, Shape
from mhc_np.checks import check_choice, check_flag, check_integer, check_number
from mhc_np.conventions import (
    HEAD_FIELDS,
    Convention,
    ConventionLike,
    as_convention,
    head_convention,
)
from mhc_np.layout import Layout
from mhc_np.ops.inputs import infer_layout
from mhc_np.ops.simplex import IDENTITY_METHODS, SIMPLEX_METHODS, check_identity_options
from mhc_np.reference.residuals import layout_of
from mhc_np.verify.bounds.arithmetic import float16_dots, float16_dots_error
from mhc_np.verify.bounds.formats import (
    FORMATS,
    GGML_LANES,
    TF32,
    Precision,
    Scheme,
    check_roundings,
    ggml_types,
    schemes_of,
)
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.spec.operations import EXTRA_INPUTS, OPERATIONS, Operation, has_tokens
from mhc_np.verify.spec.sinkhorn import Passes
from mhc_np.verify.spec.steps import (
    AGGREGATE,
    BIRKHOFF,
    FLOORED_SIMPLEX,
    LOGITS,
    POST_GATE,
    PROJECTION,
    RESIDUAL,
    SEAM,
    SINKHORN,
)

CONTRACTS = "contiguous", "nonempty", "in_place", "implicit_gradient", "batch_invariant"
# A call with more values than this runs only if the user asks for it. It is then compared on the
# port's device, and is not repeated for experiments.
HUGE = 2**27
PROJECTION_ITERATIONS = 10  # the default of `project_doubly_stochastic`
_RELATIVES_EPS = 1e-6  # the default of their option "eps"
_USUAL_PASSES = Passes()
MOST_ITERATIONS = 10_000  # each is run once for every logit that is probed
# From the name of a field to the part of a variant that has it.
_PART_WITH = {
    item.name: part
    for part, kind in {"passes": Passes, "precision": Precision, "convention": Convention}.items()
    for item in fields(kind)
    if item.name != "convention"
}

# Which parts of a fused kernel may read x_next before it is rounded. vLLM's come first.
SEAM_READERS = [
    projection + aggregation
    for projection in (("x_for_dots", "x_for_squares"), (), ("x_for_dots",), ("x_for_squares",))
    for aggregation in ((), ("aggregate.x",))
]

if TYPE_CHECKING:
    from mhc_np.verify.spec.evaluation import Evaluation

Options = Mapping[str, Any]
Action = Callable[["Evaluation", Node, Any], Node]
Target = Literal["tensor", "gradient", "saved"]


class Edit(NamedTuple):
    """Apply `action`, with the argument `value`, at each of `sites`.

    A site is a tensor's name, such as "h_res", or a step's own use of it, such as "mix.h_res".
    `of` says what changes: the tensor, its gradient, or the copy that the backward pass reads.
    """

    action: Action
    sites: tuple[str, ...]
    value: Any = None
    of: Target = "tensor"


class Set(NamedTuple):
    """Give a field of a variant, or of one of its parts, another value."""

    field: str
    value: Any
    of: Target = "tensor"  # "gradient" if only the backward pass reads the field


def swap(e: "Evaluation", node: Node, other: str) -> Node:
    """An action: use the tensor named `other` in this one's place."""
    return e.nodes[other]


def round_to(e: "Evaluation", node: Node, scheme: Scheme | None) -> Node:
    """An action: round the tensor to a float type, and perhaps its gradient. Or quantise it."""
    if not isinstance(scheme, str):
        return e.tape.quantise(node, scheme) if scheme else node
    errors = e.variant.precision.errors_of(scheme) if scheme in FORMATS else (TF32.unit, 0)
    rounding = FORMATS.get(scheme, TF32).round
    return e.tape.round(node, rounding, lambda g: e.tape.math.rounded(g, *errors))


def add_in_float16(e: "Evaluation", mixes: Node, lanes: int) -> Node:
    """An action: give the mixes the error of adding up their products in float16."""
    tape, operands = e.tape, (e.nodes["normalised"].value, e["weight"].value)
    error = float16_dots(*operands, lanes) - operands[0] @ operands[1].T
    mixes = tape.add(mixes, tape.constant(error))
    return tape.widen_bound(mixes, tape.with_bounds and float16_dots_error(*operands, True))


class Sizes(NamedTuple):
    """The sizes of one call."""

    tokens: int
    n: int
    width: int  # C, or the length of a simplex's rows, or else 1

    @property
    def values(self) -> int:
        """How many values the streams have."""
        return self.tokens * self.n * self.width

    @property
    def is_huge(self) -> bool:
        return self.values > HUGE


@dataclass(frozen=True)
class Variant:
    """An op, with everything that decides its results and their tolerances."""

    op: Operation
    convention: Convention
    precision: Precision

    # The op's options.
    temperature: float = 1.0
    epsilon: float = 0.1
    method: str = "euclidean"
    output_norm_eps: float | None = None
    rank: int = 8
    score_scale: float = 1.0
    mix_normed: bool = False

    contract: frozenset[str] = frozenset()  # of CONTRACTS
    passes: Passes = _USUAL_PASSES  # of Sinkhorn, which runs with the variant's convention
    placement: tuple[Edit, ...] = ()  # of its declared rounding: see `placements`
    edits: tuple[Edit, ...] = ()  # its mistakes

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def edits_by_site(self) -> dict[str, list[Edit]]:
        by_site: dict[str, list[Edit]] = {}
        for edit in self.edits + self.placement:
            for site in edit.sites:
                by_site.setdefault(site, []).append(edit)
        return by_site

    @property
    def runs_sinkhorn(self) -> bool:
        is_chosen = self.op.has(RESIDUAL, BIRKHOFF) and self.convention.residual == "sinkhorn"
        return self.op.has(SINKHORN) or is_chosen

    @property
    def has_res_logits(self) -> bool:
        is_constrained = self.op.has(RESIDUAL) and self.convention.residual != "identity"
        return is_constrained or self.op.has(SINKHORN, BIRKHOFF)

    @property
    def has_lag(self) -> bool:
        """Whether u is aggregated with the h_pre of the layer before, which is an input."""
        return "previous_pre" in self.op.forward_inputs

    def get(self, field: str) -> Any:
        """Read a field of the variant or of one of its parts.

        For a head, here and in `edited`, a field of the layers means the head's own.
        """
        part = getattr(self, _PART_WITH[field]) if field in _PART_WITH else self
        is_heads = self.op.is_head and part is self.convention
        return getattr(head_convention(part) if is_heads else part, field)

    def edited(self, *changes: Edit | Set, **values: Any) -> "Variant":
        """A copy with these changes. A keyword is short for a `Set`."""
        values |= {change.field: change.value for change in changes if isinstance(change, Set)}
        by_part: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in values.items():
            name = HEAD_FIELDS.get(name, name) if self.op.is_head else name
            by_part[_PART_WITH.get(name, "")][name] = value
        own = by_part.pop("", {})
        own |= {part: replace(getattr(self, part), **new) for part, new in by_part.items()}
        edits = (change for change in changes if isinstance(change, Edit))
        return replace(self, edits=(*self.edits, *edits), **own)

    def placed(self) -> "Variant":
        """A copy that does its declared rounding at the usual place."""
        return self.edited(placement=placements(self)[0])

    def declaring(self, roundings: Iterable[str]) -> "Variant":
        """A copy with these roundings declared too."""
        return self.edited(rounding=self.precision.rounding | set(roundings)).placed()

    @property
    def expected_outputs(self) -> list[str]:
        """The outputs that a port should return for the op to be checked in full.

        Under a lag they include h_pre, since only the next layer would show that it is wrong.
        """
        op = self.op
        own_pre = [op.own_pre] if self.has_lag and op.own_pre and not op.is_backward else []
        return [name for name in (*op.outputs, *own_pre) if not self.is_unused(name)]

    def is_unused(self, output: str) -> bool:
        """Whether it is the gradient of an h_res that the convention fixes."""
        return output == "grad_h_res" and self.convention.residual == "identity"

    def type_of(self, tensor: str) -> str:
        """The name of the type in which a port gets or returns this tensor."""
        precision = self.precision
        if self.op.has_stream_type(tensor):
            return precision.dtype
        return (not has_tokens(tensor) and precision.parameter_dtype) or precision.compute_type

    def layout(self, n: int) -> Layout:
        """Where the parts pre, post and res lie in the logits, for n streams."""
        if self.op.is_head:
            return Layout.of_head(n)
        if self.op.has(LOGITS, PROJECTION):
            return layout_of(n, self.convention)
        return Layout.of_layer(n, n * n)  # the op has no z, so only n matters

    def shape_of(self, tensor: str, sizes: Sizes) -> Shape:
        trailing = self.op.trailing_shape(tensor, self.layout(sizes.n), sizes.width, self.rank)
        return (sizes.tokens, *trailing) if has_tokens(tensor) else trailing

    def sizes_of(self, inputs: Mapping[str, Array]) -> Sizes:
        """Read the sizes off inputs that have their usual shapes."""
        shape = inputs[self.op.forward_inputs[0]].shape
        if self.op.is_broadcast and "h_pre" in inputs:
            return Sizes(shape[0], inputs["h_pre"].shape[1], shape[1])
        if self.op.is_broadcast:
            logits = len(inputs["bias" if "bias" in inputs else "weight"])
            return Sizes(shape[0], infer_layout("bias", (logits,), self.convention).n, shape[1])
        if self.op.has_streams:
            return Sizes(*shape)
        if self.op.is_simplex:
            return Sizes(shape[0], 1, shape[1])
        if self.op.has(LOGITS):
            return Sizes(shape[0], infer_layout("mixes", shape, self.convention).n, 1)
        return Sizes(shape[0], shape[1], 1)


def intended(
    op: str,
    convention: ConventionLike | None,
    dtype: Any,
    options: Mapping[str, Any] | None,
    rounding: Iterable[str],
    parameter_dtype: Any = None,
    contract: Iterable[str] = (),
) -> Variant:
    """Check the user's arguments, and make the variant that the port is meant to compute."""
    operation = OPERATIONS[check_choice("op", op, OPERATIONS)]
    if convention is None and operation.needs_convention:
        raise TypeError(f"convention: expected a name or a Convention for {op}, got None")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options: expected a dict, got {type(options).__name__}")
    given = dict(options or {})
    for name in given.keys() - set(operation.options):
        takes = ", ".join(operation.options) or "none"
        raise ValueError(f"options: expected those of {op} ({takes}), got {name!r}")

    resolved = _convention_of(operation, convention, given)
    methods = IDENTITY_METHODS if operation.has(FLOORED_SIMPLEX) else SIMPLEX_METHODS
    method = check_choice("method", given.get("method", methods[0]), methods)
    numbers = given.get("epsilon", Variant.epsilon), given.get("temperature", Variant.temperature)
    epsilon, temperature, method = check_identity_options(*numbers, method)
    norm_eps = given.get("output_norm_eps")
    norm_eps = None if norm_eps is None else check_number("output_norm_eps", norm_eps)
    parameters = None if parameter_dtype is None else type_name(parameter_dtype, "parameter_dtype")
    precision = Precision(
        type_name(dtype), check_roundings(as_list("rounding", rounding)), parameters
    )
    operation = _with_added_inputs(operation, resolved, given)
    variant = Variant(operation, resolved, precision, temperature, epsilon, method, norm_eps)
    words = [check_choice("contract", word, CONTRACTS) for word in as_list("contract", contract)]
    return variant.edited(
        rank=check_integer("rank", given.get("rank", Variant.rank), minimum=1),
        score_scale=check_number("score_scale", given.get("score_scale", Variant.score_scale)),
        mix_normed=check_flag("mix_normed", given.get("mix_normed", Variant.mix_normed)),
        contract=frozenset(words),
        limit_solver="solved" if "implicit_gradient" in words else None,
    ).placed()


def placements(variant: Variant) -> list[tuple[Edit, ...]]:
    """List the places at which an honest port may do the rounding that it has declared.

    The reference then rounds at the same place as the port, so that no tolerance need be wider. A
    port passes if it matches any one of them. The first is the usual one.
    """
    precision, op = variant.precision, variant.op
    has_norm_weight = "norm_weight" in op.forward_inputs

    def rounding(schemes: Iterable[Scheme], *groups: str) -> list[tuple[Edit, ...]]:
        """One choice for each scheme and group. A group names the sites that round together."""
        return [(Edit(round_to, tuple(g.split()), s),) for s in schemes for g in groups]

    schemes = schemes_of(precision.held_in("weight", "parameters"))
    weight_sites = ["weight", "folded_weight"] if has_norm_weight else ["weight"]
    weights = rounding(schemes, *weight_sites)
    others = rounding(schemes_of(precision.held_in("parameters")), "bias scale norm_weight")
    norms = []
    if op.has(PROJECTION) and op.has(LOGITS):
        schemes = schemes_of(precision.held_in("normalised"))
        floats = [scheme for scheme in schemes if isinstance(scheme, str)]
        norms = rounding(schemes, "normalised") + rounding(floats, "normalised 1/r", "1/r")
        if has_norm_weight:
            norms += rounding(floats, "weighted normalised", "weighted normalised 1/r")
            # Any edit at this site makes the steps divide by r before they project.
            divides_first = Edit(round_to, ("normalised",), None)
            norms += [(*edits, divides_first) for edits in rounding(schemes, "weighted")]
        if "ggml" in precision.rounding:
            for narrow in ggml_types(precision):
                norms += rounding(schemes_of(narrow), "normalised")
                if narrow == "float16" and not has_norm_weight:
                    sums = (Edit(add_in_float16, ("norm.mixes",), lanes) for lanes in GGML_LANES)
                    norms += [(*norms[-1], edit) for edit in sums]
    readers = SEAM_READERS if precision.held_in("seam") and op.has(SEAM) else [()]
    seams = [(Edit(swap, sites, "x_next"),) if sites else () for sites in readers]
    # The choice () means that the port does not round there.
    choices = product([*weights, ()], [*others, ()], [*norms, ()], seams)
    return [sum(edits, ()) for edits in choices]


def type_name(dtype: Any, argument: str = "dtype") -> str:
    """Check a float type, given by name or as a type of NumPy or a framework. Return its name."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").removeprefix("mlx.core.")
    return check_choice(argument, name, FORMATS)


def as_list(name: str, value: Any) -> list[Any]:
    """Check that the argument `name` is a list. A lone string or integer is a list of one."""
    if isinstance(value, str | int):
        return [value]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name}: expected a list, got {value!r}")
    return list(value)


def _convention_of(op: Operation, given: ConventionLike | None, options: Options) -> Convention:
    """The convention that the op runs with, once its options and its defaults are applied."""
    if "eps" in op.own_options:  # an op that is not mHC, such as gated_pre, has no convention
        return Convention(norm_eps=check_number("eps", options.get("eps", _RELATIVES_EPS)))
    convention = as_convention("plain" if given is None else given)
    if not op.needs_convention and not isinstance(given, Convention):
        convention = replace(convention, iterations=PROJECTION_ITERATIONS)
    if options.get("iterations") is not None:
        convention = replace(convention, iterations=options["iterations"])
    if convention.iterations > MOST_ITERATIONS:
        got = convention.iterations
        raise ValueError(f"iterations: expected at most {MOST_ITERATIONS} to verify, got {got}")
    return replace(convention, residual="birkhoff") if op.has(BIRKHOFF) else convention


def _with_added_inputs(op: Operation, convention: Convention, options: Options) -> Operation:
    """The op with the inputs that a lag and the options add to it, or take from it."""

    def is_on(option: str) -> bool:
        value = options.get(option)
        if option != "output_norm_eps" and not isinstance(value, bool | None):
            raise TypeError(f"options: expected True or False for {option}, got {value!r}")
        return value is not None and value is not False

    has_lag = convention.pre_lag and op.has(POST_GATE) and op.has(AGGREGATE)
    added = ["previous_pre"] if has_lag else []
    added += [name for key, (name, step) in EXTRA_INPUTS.items() if op.has(step) and is_on(key)]
    if "norm_weight" in op.own_options and "norm_weight" in options and not is_on("norm_weight"):
        op = replace(op, forward_inputs=op.forward_inputs[:-1])  # norm_weight is the last
    late = tuple(name for name in op.options if name.startswith("grad_") and is_on(name))
    inputs = (*op.forward_inputs, *added)
    return replace(op, forward_inputs=inputs, late_gradients=late, is_broadcast=is_on("broadcast"))
