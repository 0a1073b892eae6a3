"""A function that a port might compute: the right one, or the right one with faults."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from mhc_np.checks import check_choice
from mhc_np.conventions import Convention, ConventionLike, as_convention
from mhc_np.ops.projections import IDENTITY_METHODS, SIMPLEX_METHODS, check_identity_options
from mhc_np.verify.operations import OPERATIONS, Operation
from mhc_np.verify.precision import FORMATS, ROUNDINGS, Precision

PARTS = "pre", "post", "res"
PROJECTION_ITERATIONS = 10
_CONVENTION_FIELDS = frozenset(field.name for field in fields(Convention))
_PRECISION_FIELDS = frozenset(field.name for field in fields(Precision))


@dataclass(frozen=True)
class Variant:
    """The fields after `method` are faults, and their defaults are no fault."""

    op: Operation
    convention: Convention
    precision: Precision
    temperature: float = 1.0
    epsilon: float = 0.1
    method: str = "euclidean"

    result_transposed: bool = False
    logits_transposed: bool = False
    pre_scale: float = 1.0
    post_eps: float = 0.0
    square_factor: float = 1.0  # on the mean square
    summed_fraction: float = 1.0  # of a token's values, in the mean square
    mixes_order: tuple[str, ...] = PARTS
    bias_order: tuple[str, ...] = PARTS
    scale_order: tuple[str, ...] = PARTS
    rounded: tuple[str, ...] = ()  # tensors that are held in `rounded_to`
    rounded_to: str = "bfloat16"
    backward_iterations: int | None = None  # 0: no gradient passes through Sinkhorn
    norm_is_constant: bool = False  # in the backward pass

    def get(self, field: str) -> Any:
        if field in _CONVENTION_FIELDS:
            return getattr(self.convention, field)
        return getattr(self.precision if field in _PRECISION_FIELDS else self, field)

    def type_of(self, tensor: str) -> str:
        precision = self.precision
        return precision.dtype if self.op.has_stream_type(tensor) else precision.compute_type

    def changed(self, changes: Mapping[str, Any]) -> "Variant":
        """Change fields of its own, of its convention or of its precision."""
        own = dict(changes)
        for part, names in (("convention", _CONVENTION_FIELDS), ("precision", _PRECISION_FIELDS)):
            if inner := {name: own.pop(name) for name in changes if name in names}:
                own[part] = replace(getattr(self, part), **inner)
        return replace(self, **own)


def intended(
    op: str,
    convention: ConventionLike | None,
    dtype: Any,
    options: Mapping[str, Any] | None,
    rounding: Iterable[str],
) -> Variant:
    """What the user says the port computes, from arguments not yet checked."""
    operation = OPERATIONS[check_choice("op", op, OPERATIONS)]
    is_projection = operation.base.startswith("project_")
    if convention is None and not is_projection:
        raise TypeError(f"convention: expected a name or a Convention for {op}, got None")
    rules = as_convention("plain" if convention is None else convention)
    if rules.pre_lag and "lag" in operation.stages:
        operation = replace(operation, forward_inputs=(*operation.forward_inputs, "previous_pre"))

    if not isinstance(options, Mapping | None):
        raise TypeError(f"options: expected a dict, got {type(options).__name__}")
    given = dict(options or {})
    for name in given.keys() - operation.options:
        takes = ", ".join(operation.options) or "none"
        raise ValueError(f"options: expected those of {op} ({takes}), got {name!r}")
    if is_projection and not isinstance(convention, Convention):
        given.setdefault("iterations", PROJECTION_ITERATIONS)
    if given.get("iterations") is not None:
        rules = replace(rules, iterations=given["iterations"])
    methods = IDENTITY_METHODS if "floor" in operation.stages else SIMPLEX_METHODS
    epsilon, temperature, method = check_identity_options(
        given.get("epsilon", 0.1),
        given.get("temperature", 1.0),
        check_choice("method", given.get("method", methods[0]), methods),
    )

    declared = frozenset(
        check_choice("rounding", name, ROUNDINGS) for name in as_list("rounding", rounding)
    )
    precision = Precision(type_name(dtype), declared)
    return Variant(operation, rules, precision, temperature, epsilon, method)


def type_name(dtype: Any) -> str:
    """From a name, or from the type of NumPy, PyTorch or JAX."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return check_choice("dtype", name, FORMATS)


def as_list(name: str, value: Any) -> list[Any]:
    """A lone name or number stands for a list of one."""
    if isinstance(value, str | int):
        return [value]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name}: expected a list, got {value!r}")
    return list(value)
