"""Mistakes in the gates."""

from mhc_np.verify.diagnose.mistakes.register import EPS_GRID, FACTOR_GRID, each, has, mistake
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Variant

_CLAMPS = None, 3, 5, 8, 10, 12, 15, 16, 20, 25, 30, 40, 50, 60, 80, 100


@mistake(
    "pre_eps", has(steps.PRE_GATE), tuned="pre_eps", grid=EPS_GRID, usual=each(pre_eps=(0, 1e-6))
)
def _pre_eps(found: Variant, intended: Variant) -> str:
    return (
        f"h_pre has {found.get('pre_eps'):g} added; the convention adds {intended.get('pre_eps'):g}"
    )


@mistake(
    "pre_scale",
    has(steps.PRE_GATE),
    tuned="pre_scale",
    grid=FACTOR_GRID,
    usual=each(pre_scale=[2.0]),
)
def _pre_scale(found: Variant, intended: Variant) -> str:
    return f"h_pre is {found.pre_scale:.8g}·sigmoid; it should have no factor"


@mistake(
    "pre_eps",
    has(steps.POST_GATE),
    tuned="post_eps",
    grid=EPS_GRID,
    usual=each(post_eps=(0, 1e-6)),
)
def _post_eps(found: Variant, intended: Variant) -> str:
    eps = intended.convention.post_eps
    right = f"the convention adds {eps:g}" if eps else "the convention adds nothing to it"
    return f"h_post has {found.get('post_eps'):g} added; {right}"


@mistake(
    "post_scale",
    has(steps.POST_GATE),
    tuned="post_scale",
    grid=FACTOR_GRID,
    usual=each(post_scale=(1, 2)),
)
def _post_scale(found: Variant, intended: Variant) -> str:
    factor, right = found.convention.post_scale, intended.convention.post_scale
    return f"h_post is {factor:.8g}·sigmoid; the convention's factor is {right:g}"


def _is_head(variant: Variant) -> bool:
    return variant.op.has(steps.PRE_GATE) and not variant.op.has(steps.POST_GATE)


@mistake("head", _is_head, choices=each(fixed_exit=("mean", "sum", "first", "last")))
def _fixed_exit(found: Variant, intended: Variant) -> str:
    what = "of the streams" if found.fixed_exit in ("mean", "sum") else "stream"
    return f"the result is the {found.fixed_exit} {what}, and the head's parameters are not used"


def _clamps_gates(variant: Variant) -> bool:
    return variant.op.has(steps.PRE_GATE) and variant.convention.gate_clamp is not None


def _clamps_res(variant: Variant) -> bool:
    return variant.has_res_logits and variant.convention.res_clamp is not None


def _describe_clamp(logits: str, found: float | None, intended: float | None) -> str:
    done = "are not clamped" if found is None else f"are clamped to ±{found:g}"
    return f"the {logits} logits {done}; the convention clamps them to ±{intended:g}"


@mistake("clamp", _clamps_gates, choices=each(gate_clamp=_CLAMPS), usual=each(gate_clamp=[None]))
def _gate_clamp(found: Variant, intended: Variant) -> str:
    return _describe_clamp("gates'", found.convention.gate_clamp, intended.convention.gate_clamp)


@mistake("clamp", _clamps_res, choices=each(res_clamp=_CLAMPS), usual=each(res_clamp=[None]))
def _res_clamp(found: Variant, intended: Variant) -> str:
    return _describe_clamp("res", found.convention.res_clamp, intended.convention.res_clamp)
