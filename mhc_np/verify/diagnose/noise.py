"""Finders of the fault `low_precision`, where the rounding cannot be replayed.

Rounding in an unknown order is named only if the errors are small, have no bias, and turn out to be
noise when the port runs again on nudged inputs.
"""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.diagnose.evidence import Evidence, Finding, explaining_all
from mhc_np.verify.diagnose.locate import upstream_steps
from mhc_np.verify.judge.observation import Failure, of_first_output
from mhc_np.verify.judge.verdict import Verdict, by_row
from mhc_np.verify.report import Fault, list_cases
from mhc_np.verify.spec.cases import is_ordinary

_NUDGE = 0.03  # of each input: far more than a rounding, and too little to change a formula's error
_MOST_SAME_SIGNS = 0.7  # among the errors before and after the nudge; noise has a half
_FEWEST_ERRORS = 20  # that can tell noise from a pattern
_LARGEST_NOISE = 12 * FORMATS["bfloat16"].unit  # of an output's size: a dozen roundings
_MOST_BIAS = 0.3  # the mean sign of the errors, or their correlation with the values
_LEAST_SPREAD = 1.5  # between the quartiles of the relative errors; roundings differ in size
_LEAST_NOISY_ROWS = 0.3  # rounding spares no token
_CHANCE_DEVIATIONS = 3  # of a mean of random signs, which are added to `_MOST_BIAS`
_SAMPLES = 3  # failures that are examined, each with another call of the port


@quiet
def find_truncation(evidence: Evidence) -> Finding | None:
    """Find 16-bit outputs that are truncated, where they should be rounded.

    Every wrong output must be exactly what cutting off its last bits gives.
    """
    for failure in evidence.failures:
        format_ = FORMATS[evidence.variant.type_of(failure.output)]
        if format_.digits >= FORMATS["float32"].digits:
            return None
        got, (value, error, _), _ = failure.verdict
        if not (
            (format_.truncate(value - error) <= got) & (got <= format_.truncate(value + error))
        ).all():
            return None
    if sum(failure.wrong.sum() for failure in evidence.failures) < _FEWEST_ERRORS:
        return None
    message = f"{evidence.failures[0].output} is truncated to 16 bits in place of being rounded"
    advice = '; if that is meant, declare the rounding "truncate"'
    return explaining_all(evidence, Fault("low_precision", message + advice))


@quiet
def find_noise(evidence: Evidence) -> Finding | None:
    """Find errors that are the rounding noise of too narrow a type."""
    first = of_first_output(evidence.failures)
    informative = [f for f in first if f.wrong.sum() >= _FEWEST_ERRORS]
    informative = [f for f in informative if is_ordinary(f.observation.case)] or informative
    samples = sorted(informative, key=lambda f: (f.observation.is_large, -f.wrong.sum()))[:_SAMPLES]
    if not (samples and all(map(_looks_like_rounding, samples)) and is_noise(evidence, samples)):
        return None
    rest = [failure for failure in evidence.failures if not could_be_rounding(failure)]
    bits = -np.log2(_relative_error(samples[0].verdict))
    cases = list_cases([failure.observation.case for failure in first])
    message = (
        f"the errors of {first[0].output} are rounding noise that leaves about {bits:.0f} good "
        f"bits, in {cases}: some sum or step is held in too narrow a type"
    )
    # A port that is careless with one sum may be so with several, so no experiment clears a step.
    suspects = upstream_steps(first)
    steps = tuple(step for step in evidence.variant.op.step_names if step in suspects)
    return Finding([Fault("low_precision", message, steps)], evidence._replace(failures=rest))


@quiet
def could_be_rounding(failure: Failure) -> bool:
    """Whether a port that does all its arithmetic in bfloat16 could be this far off."""
    got, expected, _ = failure.verdict
    errors, values = np.abs(got - expected.value), np.abs(expected.value)
    if (by_row(errors * failure.wrong) <= _LARGEST_NOISE * by_row(values)).all():
        return True
    coarse = failure.variant.changed({"arithmetic": "bfloat16"})
    return not failure.observation.judge(coarse)[failure.output].wrong.any()


@quiet
def is_noise(evidence: Evidence, samples: Sequence[Failure]) -> bool | None:
    """Whether the errors get new signs after a nudge to every input, as rounding errors do.

    None if the port cannot be called, or too few errors come again.
    """
    if evidence.experiments is None:
        return None
    same: list[bool] = []
    for failure in samples:
        first, rng, before = failure.observation, np.random.RandomState(0), failure.verdict
        nudged = {
            n: a * (1 + _NUDGE * rng.standard_normal(a.shape)) for n, a in first.inputs.items()
        }
        if again := evidence.experiments.attempt(first, nudged):
            after = again.judge(failure.variant)[failure.output]
            signs = [np.sign(found.got - found.expected.value) for found in (before, after)]
            same += list((signs[0] == signs[1])[before.wrong & after.wrong])
    return bool(np.mean(same) < _MOST_SAME_SIGNS) if len(same) >= _FEWEST_ERRORS else None


@quiet
def _relative_error(verdict: Verdict) -> float:
    """The norm of an output's error, over the norm of its expected value."""
    values = verdict.expected.value
    return float(np.linalg.norm(verdict.got - values) / np.linalg.norm(values))


@quiet
def _looks_like_rounding(failure: Failure) -> bool:
    """Whether the errors are small, unbiased, of varied sizes, and in many of the tokens."""
    got, expected, _ = verdict = failure.verdict
    errors, values = (got - expected.value)[failure.wrong], expected.value[failure.wrong]
    varying: Array = (expected.value - expected.value.mean(0))[failure.wrong]
    biases = [np.mean(np.sign(errors * against)) for against in (values, varying, 1)]
    low, high = np.quantile(np.abs(errors / values), [0.25, 0.75])
    return bool(
        _relative_error(verdict) < _LARGEST_NOISE
        and np.abs(biases).max() < _MOST_BIAS + _CHANCE_DEVIATIONS / np.sqrt(len(errors))
        and high > _LEAST_SPREAD * low
        and by_row(failure.wrong).mean() > _LEAST_NOISY_ROWS
    )
