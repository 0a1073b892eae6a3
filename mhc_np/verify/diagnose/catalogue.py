"""Every fault that has a name. docs/faults.md says what each means."""

from mhc_np.verify.diagnose import limits, mistakes, overflow, places, rounding, solvers
from mhc_np.verify.diagnose.records import Mistake, OwnTest, Symptom
from mhc_np.verify.spec.variant import Variant


def _has_no_views(test: OwnTest) -> bool:
    return not test.has_views


def _accepts_zeros(test: OwnTest) -> bool:
    """The usual result of an upstream gradient of ones."""
    return test.variant.op.is_backward and test.accepts(dict.fromkeys(test.expected, 0.0))


MISTAKES = [*mistakes.MISTAKES, *rounding.ROUNDING_MISTAKES, limits.LIMIT]
# In the order in which they are looked for.
SYMPTOMS = [
    overflow.OVERFLOW,
    places.TAIL,
    places.SIZE_BY_BATCHES,
    solvers.EARLY_STOP,
    places.LEAK,
    places.SIZE,
    solvers.THRESHOLD,
    solvers.LIMIT_GRADIENT,
    *rounding.ROUNDING_SYMPTOMS,
    Symptom("zero_gradient", slips_through=_accepts_zeros),
    # Found by the cases of `calling`.
    Symptom("strides", slips_through=_has_no_views),
    Symptom("state"),
    Symptom("nondeterministic"),
    # Seen in any call.
    Symptom("mutates_input"),
    Symptom("dtype"),
    Symptom("missing_output"),
    Symptom("raised"),
    Symptom("shape"),
]


def mistakes_of(intended: Variant) -> list[Mistake]:
    return [mistake for mistake in MISTAKES if mistake.applies(intended)]
