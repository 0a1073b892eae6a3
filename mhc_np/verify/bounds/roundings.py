"""The roundings that a port may declare, and their types. docs/tolerances.md defines them."""

from collections.abc import Iterable

from mhc_np.checks import check_choice
from mhc_np.verify.bounds.precision import Precision
from mhc_np.verify.bounds.quantised import QUANTISERS, Quantiser

_TYPED_ROUNDINGS = "coefficients", "weight", "parameters", "normalised", "logits", "output"
ROUNDINGS = (
    *_TYPED_ROUNDINGS,
    "tf32",
    "atomics",
    "fast_math",
    "truncate",
    "tanh_sigmoid",
    "seam",
    "ggml",
)
TYPES = "float16", "bfloat16", *QUANTISERS
GGML_ACTIVATIONS = "float16", "bfloat16", "q8_0", "q8_k"  # to which llama.cpp may round v / r

Scheme = str | Quantiser  # how a value is rounded: to the float type of this name, or in blocks


def check_roundings(roundings: Iterable[object]) -> frozenset[str]:
    """Check that each is a NAME or a NAME:TYPE, and that no name has two types."""
    checked, types = set(), dict[str, str]()
    for rounding in roundings:
        if isinstance(rounding, str) and ":" in rounding:
            name, _, type_name = rounding.partition(":")
            check_choice("rounding, before a type", name, _TYPED_ROUNDINGS)
            check_choice(f"rounding, the type of {name}", type_name, TYPES)
            if types.setdefault(name, type_name) != type_name:
                raise ValueError(
                    f"rounding: expected one type for {name}, got {types[name]} and {type_name}"
                )
            checked.add(rounding)
        else:
            checked.add(check_choice("rounding", rounding, ROUNDINGS))
    return frozenset(checked)


def schemes_of(type_name: str | None) -> tuple[Scheme, ...]:
    """The schemes by which ports round to this type. None has no schemes."""
    return () if type_name is None else QUANTISERS.get(type_name, (type_name,))


def ggml_types(precision: Precision) -> tuple[str, ...]:
    """The types to which llama.cpp may round v / r, which depend on the weight's type.

    There is at most one if the weight's type is known.
    """
    weight = precision.held_in("weight", "parameters") or precision.weight_type
    weight = (weight or precision.parameter_dtype or "").lower()
    if not weight:
        return GGML_ACTIVATIONS
    if "float" in weight:
        return (weight,) if weight in GGML_ACTIVATIONS else ()
    in_blocks_of_256 = weight.endswith("_k") or weight.startswith(("iq", "tq"))
    return ("q8_k" if in_blocks_of_256 and weight != "iq4_nl" else "q8_0",)
