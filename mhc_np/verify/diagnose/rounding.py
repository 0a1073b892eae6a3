"""The fault `low_precision`: rounding that the port has not declared.

It is named where replaying a rounding gives the port's result. Rounding in an unknown order of
summation cannot be replayed. That is named only if the errors have its size, have no bias, lie in
all ordinary cases, and turn out to be noise when the port runs again on nudged inputs.
"""

from typing import NamedTuple

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.verify.bounds.precision import FORMATS, TF32
from mhc_np.verify.diagnose.mistakes.register import each, has
from mhc_np.verify.diagnose.records import Mistake, Scene, Symptom
from mhc_np.verify.judge.observation import Failure, of_first_output
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.cases import is_size_case
from mhc_np.verify.spec.evaluation import COEFFICIENTS
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import SEAM_READERS, Changes, Variant

# The tensors that ports hold in 16 bits together, and the rounding that declares each group.
_GROUPS = {
    ("weight",): "weight",
    ("weight", "bias", "scale"): "parameters",
    ("bias", "scale"): "parameters",
    ("bias",): "parameters",
    ("scale",): "parameters",
    ("normalised",): "normalised",
    ("normalised", "1/r"): "normalised",
    ("1/r",): "normalised",
    ("normalised", "weight"): "normalised weight",
    ("normalised", "weight", "mixes"): "normalised weight logits",
    ("weight", "dots"): "weight logits",
    ("dots",): "logits",
    ("mixes",): "logits",
    ("logits",): "logits",
    ("mixes", "logits"): "logits",
    ("mixes", "scaled", "logits"): "logits",
    (
        "normalised",
        "weight",
        "bias",
        "scale",
        "mixes",
        "scaled",
        "logits",
    ): "normalised parameters logits",
    COEFFICIENTS: "coefficients",
    ("h_post", "h_res"): "coefficients",
    ("h_res",): "coefficients",
    ("h_post",): "coefficients",
    ("h_pre", "previous_pre"): "coefficients",
    ("mixed", "written"): "coefficients",
    ("h_post", "h_res", "mixed", "written"): "coefficients",
    (*COEFFICIENTS, "mixed", "written"): "coefficients",
    ("u", "x_next"): "",
    ("x", "y"): "",
}
_INNER_TENSORS = {
    steps.NORM: ("1/r",),
    steps.LOGITS: ("scaled",),
    steps.MIX: ("mixed", "written"),
}
_WORDS = {
    "normalised": "v / r",
    "scaled": "scale · mixes",
    "mixed": "h_res @ x",
    "written": "h_post · y",
}

_MOST_ROUNDINGS = 12  # of its format: the typical error of a result that rounding is blamed for
_MOST_BIAS = 0.3  # the mean sign of the errors, or their correlation with the values
_FEWEST_ROWS = 8  # in a case that is expected to show the errors


class Noise(NamedTuple):
    """A rounding that cannot be replayed."""

    words: str
    changes: Changes  # that allow it
    unit: float
    least_used: float  # the fraction of that tolerance which its errors usually exceed
    declaration: str = ""


def _groups(variant: Variant) -> dict[tuple[str, ...], str]:
    """Those parts of them that the op has."""
    op = variant.op
    tensors = {
        *op.forward_inputs,
        *(n for s in op.steps for n in s.makes + _INNER_TENSORS.get(s, ())),
    }
    tensors |= {"normalised"} if op.has(steps.PROJECTION) and op.has(steps.NORM) else set()
    groups: dict[tuple[str, ...], str] = {}
    for group, declaration in _GROUPS.items():
        groups.setdefault(tuple(name for name in group if name in tensors), declaration)
    return {group: declaration for group, declaration in groups.items() if group}


def _usual_groups(variant: Variant) -> tuple[Changes, ...]:
    usual = [
        g
        for g, declaration in _groups(variant).items()
        if declaration in ("coefficients", "weight")
    ]
    return each(rounded=usual[:2])


def _advice(declarations: list[str], intended: Variant) -> str:
    new = [f'"{name}"' for name in declarations if name not in intended.precision.rounding]
    return f"; if that is meant, declare the rounding {' and '.join(new)}" if new else ""


def _describe_rounded(found: Variant, intended: Variant) -> str:
    declarations, advice = _groups(intended)[found.rounded].split(), ""
    if found.rounded_to == intended.precision.dtype:
        advice = _advice(declarations, intended)
    elif {"u", "x_next"} & set(found.rounded) and not intended.precision.has_16_bits:
        advice = f"; if the streams are {found.rounded_to}, give that as the dtype"
    elif set(declarations) <= {"weight", "parameters"} and declarations:
        advice = f"; if the parameters are {found.rounded_to}, give that as the parameter_dtype"
    tensors = ", ".join(_WORDS.get(name, name) for name in found.rounded)
    return f"the port rounds {tensors} to {found.rounded_to}{advice}"


def _describe_tf32(found: Variant, intended: Variant) -> str:
    return f"the projection's operands are {found.tf32} to TF32{_advice(['tf32'], intended)}"


def _describe_tanh(found: Variant, intended: Variant) -> str:
    advice = _advice(["tanh_sigmoid"], intended)
    return f"small gates have lost their digits, as ½·tanh(z/2) + ½ makes them{advice}"


def _describe_seam(found: Variant, intended: Variant) -> str:
    advice = _advice(["seam"], intended)
    return (
        f"the second half reads x_next before it is rounded to {intended.precision.dtype}{advice}"
    )


def _has_undeclared_seam(variant: Variant) -> bool:
    precision = variant.precision
    return variant.op.has(steps.SEAM) and precision.has_16_bits and "seam" not in precision.rounding


def _roundings(variant: Variant) -> tuple[Changes, ...]:
    """But for those of inputs to the type that they already have."""
    return tuple(
        choice
        for choice in each(rounded=_groups(variant), rounded_to=("bfloat16", "float16"))
        if not all(
            name in variant.op.inputs and variant.type_of(name) == choice["rounded_to"]
            for name in choice["rounded"]
        )
    )


def _has_float32_gates(variant: Variant) -> bool:
    return variant.op.has(steps.PRE_GATE) and variant.precision.compute_type == "float32"


ROUNDING_MISTAKES = [
    Mistake(
        "low_precision",
        _describe_seam,
        _has_undeclared_seam,
        each(reads_unrounded=[r for r in SEAM_READERS if r]),
    ),
    Mistake("low_precision", _describe_rounded, choices=_roundings, usual=_usual_groups),
    Mistake(
        "low_precision", _describe_tf32, has(steps.PROJECTION), each(tf32=("truncated", "rounded"))
    ),
    Mistake(
        "low_precision", _describe_tanh, _has_float32_gates, each(sigmoid_by_tanh=[True]), usual=()
    ),
]


@quiet
def _find_truncation(scene: Scene) -> str | None:
    """Every wrong output must be exactly what cutting off its last bits gives."""
    variant = scene.variant
    for failure in scene.failures:
        format_ = FORMATS[variant.type_of(failure.output)]
        got, (value, error, _), _ = failure.verdict
        is_cut = (format_.truncate(value - error) <= got) & (got <= format_.truncate(value + error))
        if format_.digits >= FORMATS["float32"].digits or not is_cut.all():
            return None
    if sum(failure.wrong.sum() for failure in scene.failures) < 20:  # chance could do as much
        return None
    output = scene.failures[0].output
    advice = _advice(["truncate"], variant)
    return f"{output} is truncated to 16 bits in place of being rounded{advice}"


def _find_noise(scene: Scene) -> str | None:
    variant, first = scene.variant, of_first_output(scene.failures)
    ordinary = [f for f in first if f.observation.rows >= _FEWEST_ROWS and _is_ordinary(f, scene)]
    if not (scene.experiments and ordinary and _are_in_all_ordinary_cases(ordinary, scene)):
        return None
    sample = max(
        ordinary, key=lambda failure: (-failure.observation.sizes.width, failure.observation.rows)
    )
    for noise in _noises(variant):
        looser = variant.changed(noise.changes)
        if (
            _have_the_size_of(noise, looser, sample)
            and all(map(_are_unbiased, [sample, ordinary[0], ordinary[-1]]))
            and all(failure.observation.passes(looser) for failure in scene.failures)
            and scene.experiments.errors_are_noise(sample)
        ):
            advice = _advice(noise.declaration.split(), variant)
            return f"the errors of {sample.output} are those of {noise.words}{advice}"
    return None


def _noises(variant: Variant) -> list[Noise]:
    """From the least to the most that they allow."""
    precision = variant.precision
    narrow = "float16" if precision.dtype == "float16" else "bfloat16"
    declarable = [
        ("fast_math", "approximate exp or reciprocal", 100 * precision.unit, 0.1),
        ("tf32", "a projection in TF32", TF32.unit, 0.01),
        (
            "coefficients",
            "coefficients or products held in the streams' type",
            precision.stream_unit,
            0.07,
        ),
        ("logits", "logits held in the streams' type", 4 * precision.stream_unit, 0.02),
    ]
    noises = [
        Noise(words, {"rounding": precision.rounding | {name}}, unit, least_used, name)
        for name, words, unit, least_used in declarable
        if name not in precision.rounding and unit
    ]
    noises.append(
        Noise(f"sums accumulated in {narrow}", {"sums": narrow}, FORMATS[narrow].unit, 0.01)
    )
    for name in ("float16", "bfloat16"):
        noises.append(Noise(f"arithmetic in {name}", {"arithmetic": name}, FORMATS[name].unit, 0))
    return noises


def _is_ordinary(failure: Failure, scene: Scene) -> bool:
    """The cases of sizes are, or all if the user chose none of those."""
    has_size_cases = any(
        is_size_case(o.case) and o.rows >= _FEWEST_ROWS for o in scene.observations
    )
    return is_size_case(failure.observation.case) or not has_size_cases


def _are_in_all_ordinary_cases(ordinary: list[Failure], scene: Scene) -> bool:
    """At the narrowest width, that is, since wider ones have wider tolerances."""
    narrowest = min(o.sizes.width for o in scene.observations if o.rows >= _FEWEST_ROWS)
    exposed = [
        o
        for o in scene.observations
        if is_size_case(o.case) and o.rows >= _FEWEST_ROWS and o.sizes.width == narrowest
    ]
    failing = {failure.observation for failure in ordinary}
    rows = [
        by_row(f.wrong).mean()
        for f in ordinary
        if has_tokens(f.output) and f.observation.sizes.width == narrowest
    ]
    return failing.issuperset(exposed) and float(np.mean(rows or 1)) > 0.3


@quiet
def _have_the_size_of(noise: Noise, looser: Variant, failure: Failure) -> bool:
    got, expected, _ = failure.verdict
    used = failure.observation.judge(looser)[failure.output].ratio[failure.wrong]
    relative = np.sqrt(((got - expected.value) ** 2).sum() / (expected.value**2).sum())
    output_unit = FORMATS[looser.type_of(failure.output)].unit
    arithmetic = looser.precision.arithmetic  # whose results are values of that type
    if arithmetic and ((FORMATS[arithmetic].round(got) != got).any() or failure.wrong.mean() < 0.2):
        return False
    return bool(
        used.max() <= 1
        and np.median(used) > noise.least_used
        and relative < _MOST_ROUNDINGS * noise.unit + output_unit
    )


@quiet
def _are_unbiased(failure: Failure) -> bool:
    got, expected, _ = failure.verdict
    errors, values = (got - expected.value)[failure.wrong], expected.value[failure.wrong]
    by_chance = 3 / np.sqrt(len(errors))
    varying = (expected.value - expected.value.mean(0))[failure.wrong]
    measures = [np.mean(np.sign(errors * against)) for against in (values, varying, 1)]
    return bool(np.abs(measures).max() < _MOST_BIAS + by_chance)


ROUNDING_SYMPTOMS = [
    Symptom("low_precision", _find_truncation, is_certain=True),
    Symptom("low_precision", _find_noise),
]
