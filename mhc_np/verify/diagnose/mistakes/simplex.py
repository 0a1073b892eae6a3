"""Mistakes in the simplex."""

from mhc_np.ops.projections import IDENTITY_METHODS
from mhc_np.verify.diagnose.mistakes.register import each, has, mistake
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Changes, Variant


def _is_simplex(variant: Variant) -> bool:
    return variant.op.is_simplex


def _methods_but_softmax(variant: Variant) -> tuple[Changes, ...]:
    has_floor = variant.op.has(steps.FLOORED_SIMPLEX)
    return each(
        method=[m for m in IDENTITY_METHODS if m != "softmax"] if has_floor else ["euclidean"]
    )


@mistake("softmax", _is_simplex, choices=each(method=["softmax"]))
@mistake("method", _is_simplex, choices=_methods_but_softmax)
def _method(found: Variant, intended: Variant) -> str:
    return f"the port computes the method {found.method!r}, not {intended.method!r}"


@mistake(
    "epsilon",
    has(steps.FLOORED_SIMPLEX),
    tuned="epsilon",
    grid=(0, 1e-3, 0.05, 0.1, 0.2, 0.5, 1),
    usual=each(epsilon=(0, 0.1)),
)
def _epsilon(found: Variant, intended: Variant) -> str:
    return f"epsilon {found.epsilon:g}; it should be epsilon {intended.epsilon:g}"
