"""The finder of `overflow`: NaN or infinity on just those tokens where naive code gives them."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.arithmetic import magnitude
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.diagnose.evidence import Evidence, Finding
from mhc_np.verify.diagnose.positions import find_tail
from mhc_np.verify.judge.observation import Failure, Observation, remaining
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import Fault, in_words, list_cases
from mhc_np.verify.spec.evaluation import evaluate, sites_of
from mhc_np.verify.spec.inputs import squares_of_tokens
from mhc_np.verify.spec.variant import Variant

_EXP_RANGE = 80  # float32's exp overflows at 88
_FLOAT16_HEADROOM = 8  # a weighted sum of the streams may be several times the largest
_HUGE_IN_FLOAT32 = 1e7  # its cube, which a norm's gradient may take, is close to overflow


@quiet
def hazards(variant: Variant, observation: Observation) -> dict[str, Array]:
    """Masks of the rows on which naive code overflows or divides 0 by 0.

    Each is under the words for what is special about its rows.
    """
    op, inputs, found = variant.op, observation.inputs, {}
    if op.has_streams:
        x = inputs[op.forward_inputs[0]]
        largest = by_row(np.abs(x))
        float16 = FORMATS["float16"].largest
        streams = np.maximum(largest, by_row(np.abs(inputs.get("y", x))))
        found["activations that float16 cannot hold"] = streams > float16 / _FLOAT16_HEADROOM
    if op.has_norm or variant.output_norm_eps is not None:
        found["an all-zero token"] = largest == 0
        is_float16 = variant.precision.dtype == "float16"
        squares = squares_of_tokens(x, variant.sizes_of(inputs)[1])
        found["huge activations"] = squares > float16 if is_float16 else largest > _HUGE_IN_FLOAT32
    if "logits" in sites_of(variant):
        z = evaluate(variant, inputs, ["logits"])["logits"] / variant.temperature
        found["masked logits"] = by_row(np.isinf(z))
        z = np.where(np.isinf(z), 0, z)
        reach = np.maximum(by_row(magnitude(z)), by_row(z) + by_row(-z))
        words = "very large logits" if op.is_simplex else "logits beyond the range of exp"
        found[words] = reach > _EXP_RANGE
    return found


def hazardous(variant: Variant, observation: Observation) -> Array:
    """A mask of the rows that have any hazard."""
    nothing = np.zeros(observation.rows, bool)
    return np.any([nothing, *hazards(variant, observation).values()], axis=0)


def find_overflow(evidence: Evidence, finite_too: bool = False) -> Finding | None:
    """Find NaN or infinity that appears only on tokens with a hazard, or else in a tail.

    The finding accounts for all errors on those tokens. With `finite_too`, finite errors there are
    enough.
    """
    if not finite_too and not _not_finite(evidence.failures):
        return None
    variant, inside, outside = evidence.variant, [], []
    explained = {o: hazardous(variant, o) for o in {f.observation for f in evidence.failures}}
    for failure in evidence.failures:
        region = failure.entries_of(explained[failure.observation])
        inside.append(failure.outside(~region))
        outside.append(failure.outside(region))
    inside, outside = remaining(inside), remaining(outside)

    shown = _not_finite(inside) or (inside if finite_too else [])
    elsewhere = _not_finite(outside)
    if not shown or (elsewhere and not find_tail(evidence._replace(failures=elsewhere))):
        return None
    causes = [
        cause
        for failure in shown
        for cause, rows in hazards(variant, failure.observation).items()
        if (failure.wrong & failure.entries_of(rows)).any()
    ]
    symptom = "is NaN or infinite" if _not_finite(inside) else "loses its accuracy"
    cases = list_cases([failure.observation.case for failure in shown])
    message = f"{shown[0].output} {symptom} on {in_words([*dict.fromkeys(causes)])}, in {cases}"
    return Finding(
        [Fault("overflow", message)], evidence.explain(explained)._replace(failures=outside)
    )


def _not_finite(failures: Sequence[Failure]) -> list[Failure]:
    """The failures, cut down to their entries that are NaN or infinite."""
    return remaining([failure.outside(np.isfinite(failure.got)) for failure in failures])
