"""The search for the setting of one knob that best reproduces a port's outputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mhc_np.arrays import quiet
from mhc_np.verify.knobs import Changes, Knob
from mhc_np.verify.model import output_rounding, values
from mhc_np.verify.observations import Observation
from mhc_np.verify.variant import Variant

_HOPELESS = 1e9  # the most that one entry can count, in tolerances
_MOST_ITERATIONS = 3200
_GOLDEN = (3 - math.sqrt(5)) / 2


class Misfit:
    """How far a change of `current` leaves it from the evidence: 0 if it is within tolerance.

    Errors count by their logarithm, so that mending one fault shows while another remains.
    Tolerances are those of `current`, because deriving each candidate's own would be slow.
    """

    @quiet
    def __init__(self, current: Variant, evidence: Sequence[Observation]) -> None:
        self.current, self.evidence = current, evidence
        self._scores: dict[Variant, float] = {}
        self._limits = [
            {
                name: (
                    np.nan_to_num(expected.error) + 4 * current.precision.unit * np.abs(got),
                    output_rounding(current, name, got),
                )
                for name, (got, expected, _) in observation.judge(current).items()
            }
            for observation in evidence
        ]

    def __call__(self, changes: Changes) -> float:
        variant = self.current.changed(changes)
        if variant not in self._scores:
            self._scores[variant] = self._score(variant)
        return self._scores[variant]

    @quiet
    def _score(self, variant: Variant) -> float:
        total = 0.0
        for observation, limits in zip(self.evidence, self._limits, strict=True):
            for name, want in values(variant, observation.inputs, limits).items():
                error, rounding = limits[name]
                excess = (np.abs(observation.outputs[name] - want) - rounding) / error
                total += np.log(np.maximum(np.fmin(excess, _HOPELESS), 1)).mean()
        return total


def fit(knob: Knob, misfit: Misfit) -> Changes:
    """Among equal fits, the one that changes least."""
    current = misfit.current

    def rank(changes: Changes) -> tuple[float, int]:
        return round(misfit(changes), 9), sum(current.get(k) != v for k, v in changes.items())

    if not knob.tuned:
        return min(knob.choices, key=rank)

    # Sweeping the grid for every choice would be slow: keep to the present one and the best two.
    present = current.get(knob.tuned) or knob.grid[len(knob.grid) // 2 + 1]
    choices = sorted(knob.choices, key=lambda choice: rank(choice | {knob.tuned: present}))
    unchanged = [c for c in choices[2:] if all(current.get(k) == v for k, v in c.items())]
    best = min(
        (c | {knob.tuned: value} for c in choices[:2] + unchanged for value in knob.grid), key=rank
    )
    if misfit(best) == 0:
        return best

    grid, chasing_the_limit = list(knob.grid), "grad_" in "".join(misfit.evidence[0].outputs)
    while knob.tuned == "iterations" and best["iterations"] == grid[-1] < _MOST_ITERATIONS:
        if chasing_the_limit:  # as an implicit gradient would make it, slowly and in vain
            break
        grid.append(2 * grid[-1])
        best = min(best, {"iterations": grid[-1]}, key=rank)
    at = grid.index(best[knob.tuned])
    low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]
    search = _search_counts if knob.tuned.endswith("iterations") else _search_numbers
    value = search(lambda value: misfit(best | {knob.tuned: value}), low, best[knob.tuned], high)
    # With the value found, another choice may be the right one after all.
    return min([best, *(choice | {knob.tuned: value} for choice in knob.choices)], key=rank)


def _search_counts(score: Callable[[float], float], low: float, best: float, high: float) -> float:
    while high - low > 2:
        trial = (low + best) // 2 if best - low > high - best else (best + high + 1) // 2
        low, best, high = _narrow(score, low, best, high, trial)
    return min((low, best, high, low + 1 if high > low else low), key=score)


def _search_numbers(score: Callable[[float], float], low: float, best: float, high: float) -> float:
    """Golden section on the logarithm, then the value of fewest digits that does as well."""
    if best == 0:
        return best

    def score_of_log(point: float) -> float:
        return score(math.exp(point))

    start = score(best)
    left, middle, right = math.log(low or best / 1e4), math.log(best), math.log(high)
    for step in range(40):
        if score_of_log(middle) == 0 or (step == 8 and score_of_log(middle) > 0.999 * start > 0):
            break
        far = left if middle - left > right - middle else right
        left, middle, right = _narrow(
            score_of_log, left, middle, right, middle + _GOLDEN * (far - middle)
        )
    found = min(math.exp(middle), high)
    shorter = (float(f"{found:.{digits}g}") for digits in range(1, 9))
    return next((value for value in shorter if score(value) <= 1.0001 * score(found)), found)


def _narrow(
    score: Callable[[float], float], low: float, best: float, high: float, trial: float
) -> tuple[float, float, float]:
    if score(trial) < score(best):
        return (low, trial, best) if trial < best else (best, trial, high)
    return (trial, best, high) if trial < best else (low, best, trial)
