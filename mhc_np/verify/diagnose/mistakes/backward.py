"""Mistakes in the backward pass alone."""

from mhc_np.verify.diagnose.mistakes.register import COUNT_GRID, each, has, mistake, runs_sinkhorn
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Variant


def _has_res_logits(variant: Variant) -> bool:
    return variant.has_res_logits


@mistake(
    "zero_gradient", _has_res_logits, choices=each(residual_is_constant=[True]), gradient_only=True
)
def _zero_gradient(found: Variant, intended: Variant) -> str:
    return f"no gradient passes through {'Sinkhorn' if found.runs_sinkhorn else 'the constraint'}"


@mistake(
    "iterations",
    runs_sinkhorn,
    tuned="backward_iterations",
    grid=COUNT_GRID,
    usual=each(backward_iterations=[1]),
    gradient_only=True,
)
def _backward_iterations(found: Variant, intended: Variant) -> str:
    count, right = found.backward_iterations, intended.convention.iterations
    return f"the backward pass matches {count} Sinkhorn iterations; the convention has {right}"


@mistake(
    "norm_gradient", has(steps.NORM), choices=each(norm_is_constant=[True]), gradient_only=True
)
def _norm_gradient(found: Variant, intended: Variant) -> str:
    return "the backward pass treats the norm r as a constant"
