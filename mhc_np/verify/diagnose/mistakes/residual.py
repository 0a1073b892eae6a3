"""Mistakes in the residual constraint."""

from mhc_np.conventions import active_guard, entry_eps, shift_of
from mhc_np.verify.diagnose.mistakes.register import (
    COUNT_GRID,
    EPS_GRID,
    each,
    mistake,
    runs_sinkhorn,
)
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Changes, Variant

_SQUARE_LOGITS = "sinkhorn", "unconstrained", "birkhoff"  # residuals with n² logits


def _has_square_logits(variant: Variant) -> bool:
    is_square = variant.op.has(steps.SINKHORN) or variant.convention.residual in _SQUARE_LOGITS
    return variant.has_res_logits and is_square


def _returns_h_res(variant: Variant) -> bool:
    op = variant.op
    return variant.has_res_logits and "h_res" in map(op.made_as, op.forward_outputs)


@mistake("transposed", _returns_h_res, choices=each(result_transposed=[True]))
def _result_transposed(found: Variant, intended: Variant) -> str:
    return "the matrix is returned transposed; it should be as the constraint left it"


@mistake("transposed", _has_square_logits, choices=each(logits_transposed=[True]))
def _logits_transposed(found: Variant, intended: Variant) -> str:
    return "the res logits are read column by column; they are stored row by row"


@mistake("order", runs_sinkhorn, choices=each(first=("row", "column")))
def _order(found: Variant, intended: Variant) -> str:
    first, right = found.convention.first, intended.convention.first
    return f"Sinkhorn normalises {first}s first; the convention starts with {right}s"


def _one_iteration_fewer(variant: Variant) -> list[Changes]:
    return [{"iterations": variant.convention.iterations - 1 or 2}]


@mistake(
    "iterations", runs_sinkhorn, tuned="iterations", grid=COUNT_GRID, usual=_one_iteration_fewer
)
def _iterations(found: Variant, intended: Variant) -> str:
    count, right = found.convention.iterations, intended.convention.iterations
    return f"the port matches {count} Sinkhorn iterations; the convention has {right}"


def _is_the_limit(variant: Variant) -> bool:
    return (
        variant.has_res_logits
        and not variant.runs_sinkhorn
        and variant.get("residual") == "birkhoff"
    )


@mistake(
    "iterations",
    _is_the_limit,
    choices=each(residual=["sinkhorn"]),
    tuned="iterations",
    grid=COUNT_GRID,
)
def _stops_before_the_limit(found: Variant, intended: Variant) -> str:
    return f"the port matches {found.get('iterations')} Sinkhorn iterations, and not their limit"


def _another_eps(variant: Variant) -> list[Changes]:
    return [{"eps": 0.0} if variant.convention.eps else {"eps": 1e-6, "guard": "add"}]


@mistake(
    "sinkhorn_eps",
    runs_sinkhorn,
    choices=each(start=("shift", "softmax"), guard=("none", "add", "max"))
    + each(start=("matrix_shift", "exp"), guard=("add", "max")),
    tuned="eps",
    grid=EPS_GRID,
    usual=_another_eps,
)
def _sinkhorn_eps(found: Variant, intended: Variant) -> str:
    def words(variant: Variant) -> str:
        rules = variant.convention
        guards = {"none": [], "add": ["added to the sums"], "max": ["a floor on the sums"]}
        shifts = {"row": "", "matrix": " of exp(z − the matrix's maximum)", "none": " of exp(z)"}
        uses = ["added after the first softmax"] if entry_eps(rules) else []
        uses += guards[active_guard(rules)]
        return (
            f"eps {rules.eps:g}, {' and '.join(uses)}{shifts[shift_of(rules)]}"
            if uses
            else "no eps"
        )

    return f"Sinkhorn has {words(found)}; the convention has {words(intended)}"


def _with_or_without_constraint(variant: Variant) -> tuple[Changes, ...]:
    is_free = variant.convention.residual == "unconstrained"
    return each(residual=["sinkhorn" if is_free else "unconstrained"])


def _chooses_square_residual(variant: Variant) -> bool:
    return variant.op.has(steps.RESIDUAL) and _has_square_logits(variant)


@mistake("unconstrained", _chooses_square_residual, choices=_with_or_without_constraint)
def _unconstrained(found: Variant, intended: Variant) -> str:
    def words(variant: Variant) -> str:
        residual = variant.convention.residual
        return "h_res = z_res" if residual == "unconstrained" else f"h_res = {residual}(z_res)"

    return f"{words(found)}; it should be {words(intended)}"


def _has_temperature(variant: Variant) -> bool:
    return variant.op.is_simplex or (
        variant.has_res_logits and variant.get("residual") != "unconstrained"
    )


def _half_the_temperature(variant: Variant) -> list[Changes]:
    return [{"temperature": variant.temperature / 2}]


@mistake(
    "temperature",
    _has_temperature,
    tuned="temperature",
    grid=(1e-3, 0.05, 0.1, 0.5, 1, 2, 10, 1e3),
    usual=_half_the_temperature,
)
def _temperature(found: Variant, intended: Variant) -> str:
    logits = "res logits" if intended.op.has(steps.RESIDUAL) else "logits"
    return (
        f"the {logits} are divided by a temperature {found.temperature:g}; it should be "
        f"temperature {intended.temperature:g}"
    )
