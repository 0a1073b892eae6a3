"""Mistakes in the weights of the norms."""

from mhc_np.verify.diagnose.mistakes.register import FACTOR_GRID, each, mistake, takes
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Variant


def _describe_norm_weight(found: Variant, name: str) -> str:
    return f"{name} is applied as 1 + {name}" if name in found.one_plus else f"{name} is ignored"


@mistake("norm_weight", takes("norm_weight"), choices=each(replaced=[(("norm_weight", 1.0),)]))
@mistake("norm_weight", takes("norm_weight"), choices=each(one_plus=[("norm_weight",)]))
def _norm_weight(found: Variant, intended: Variant) -> str:
    return _describe_norm_weight(found, "norm_weight")


_has_output_norm = takes("output_norm_weight")


@mistake("output_norm", _has_output_norm, choices=each(replaced=[(("output_norm_weight", 1.0),)]))
@mistake("output_norm", _has_output_norm, choices=each(one_plus=[("output_norm_weight",)]))
def _output_norm_weight(found: Variant, intended: Variant) -> str:
    return _describe_norm_weight(found, "output_norm_weight")


@mistake(
    "output_norm",
    _has_output_norm,
    choices=each(output_norm_eps=(None, 0.0, 1e-20, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4)),
    usual=each(output_norm_eps=[None]),
)
def _output_norm_eps(found: Variant, intended: Variant) -> str:
    if found.output_norm_eps is None:
        return "the output norm is skipped"
    return (
        f"the output norm has eps {found.output_norm_eps:g}, and not {intended.output_norm_eps:g}"
    )


@mistake("output_norm", _has_output_norm, choices=each(output_norm_count=("1", "n·C")))
def _output_norm_count(found: Variant, intended: Variant) -> str:
    return f"the output norm divides its squares by {found.output_norm_count}, and not by C"


@mistake(
    "output_norm",
    _has_output_norm,
    tuned="output_factor",
    grid=FACTOR_GRID,
    usual=each(output_factor=[2.0]),
)
def _output_factor(found: Variant, intended: Variant) -> str:
    return f"the output norm's result is {found.output_factor:g} times what it should be"


def _lacks_output_norm(variant: Variant) -> bool:
    return variant.op.has(steps.OUTPUT_NORM) and variant.output_norm_eps is None


@mistake(
    "output_norm",
    _lacks_output_norm,
    choices=each(output_norm_eps=(1e-6, 1e-5, 1e-20)),
    usual=each(output_norm_eps=[1e-6]),
)
def _added_output_norm(found: Variant, intended: Variant) -> str:
    return (
        f"the result has been through an RMS norm with eps {found.output_norm_eps:g}; if that is "
        "meant, give the option output_norm_eps"
    )
