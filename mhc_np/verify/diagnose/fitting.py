"""The search for the form of one mistake that best reproduces a port's outputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.records import Mistake
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.spec.evaluation import output_rounding, values
from mhc_np.verify.spec.operations import is_gradient
from mhc_np.verify.spec.variant import Changes, Variant

Score = Callable[[float], float]

_HOPELESS = 1e9  # the most that one entry can count, in tolerances
_MOST_ITERATIONS = 3200
_GOLDEN = (3 - math.sqrt(5)) / 2
_GOLDEN_STEPS, _STEPS_TO_SHOW_PROGRESS = 40, 6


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
        return self.of(self.current.changed(changes))

    def of(self, variant: Variant) -> float:
        if variant not in self._scores:
            self._scores[variant] = round(self._score(variant), 9)
        return self._scores[variant]

    @quiet
    def secant(self, changes: Changes, field: str) -> float:
        """The field's value at which the outputs would be the port's, were they linear in it."""
        value = changes[field]
        step = value / 100
        here, there = (self._residuals({**changes, field: v}) for v in (value, value + step))
        slopes = (here - there) / step
        telling = np.isfinite(slopes * here) & (slopes != 0)
        if not telling.any():
            return value
        # A weighted median ignores the entries that another fault spoils.
        moves, weights = here[telling] / slopes[telling], np.abs(slopes[telling])
        order = np.argsort(moves)
        middle = np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)
        return value + float(moves[order[middle]])

    def _residuals(self, changes: Changes) -> Array:
        """How far each entry of the port's is from this variant's, in tolerances."""
        variant = self.current.changed(changes)
        return np.concatenate(
            [
                np.ravel((observation.outputs[name] - want) / sum(limits[name]))
                for observation, limits in zip(self.evidence, self._limits, strict=True)
                for name, want in values(variant, observation.inputs, limits).items()
            ]
        )

    @quiet
    def _score(self, variant: Variant) -> float:
        total = 0.0
        for observation, limits in zip(self.evidence, self._limits, strict=True):
            for name, want in values(variant, observation.inputs, limits).items():
                error, rounding = limits[name]
                excess = (np.abs(observation.outputs[name] - want) - rounding) / error
                total += np.log(np.maximum(np.fmin(excess, _HOPELESS), 1)).mean()
        return total


def fit(mistake: Mistake, misfit: Misfit, intended: Variant) -> Changes:
    """Among equal fits, the one that changes least."""
    current, choices, tuned = misfit.current, mistake.choices_for(intended), mistake.tuned

    def rank(changes: Changes) -> tuple[float, int]:
        return misfit(changes), sum(current.get(k) != v for k, v in changes.items())

    if not tuned:
        return min(choices, key=rank)

    # Sweeping the grid for every choice would be slow: keep to the present one and the best two.
    present = current.get(tuned) or mistake.grid[len(mistake.grid) // 2 + 1]
    ranked = sorted(choices, key=lambda choice: rank({**choice, tuned: present}))
    unchanged = [c for c in ranked[2:] if all(current.get(k) == v for k, v in c.items())]
    best: Changes = min(
        ({**choice, tuned: value} for choice in ranked[:2] + unchanged for value in mistake.grid),
        key=rank,
    )
    if misfit(best) == 0:
        return best

    # From gradients alone, ever higher counts would chase an implicit gradient, slowly and in vain.
    grid, goes_higher = list(mistake.grid), not any(map(is_gradient, misfit.evidence[0].outputs))
    while tuned == "iterations" and goes_higher and best[tuned] == grid[-1] < _MOST_ITERATIONS:
        if misfit(best) > misfit({}) / 2:
            break
        grid.append(2 * grid[-1])
        best = min(best, {**best, tuned: grid[-1]}, key=rank)
    at = grid.index(best[tuned])
    low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]

    def score(value: float) -> float:
        return misfit({**best, tuned: value})

    if tuned.endswith("iterations"):
        value = _search_counts(score, low, best[tuned], high)
    elif best[tuned] and (guess := misfit.secant(best, tuned)) > 0 and score(guess) == 0:
        value = _shortest(score, guess)
    else:
        value = search_numbers(score, low, best[tuned], high)
    # With the value found, another choice may be the right one after all.
    return min([best, *({**choice, tuned: value} for choice in choices)], key=rank)


def search_numbers(score: Score, low: float, best: float, high: float) -> float:
    """Golden section on the logarithm."""
    if best == 0:
        return best

    def score_of_log(point: float) -> float:
        return score(math.exp(point))

    start = score(best)
    if start == 0:
        return best
    left, middle, right = math.log(low or best / 1e4), math.log(best), math.log(high)
    for step in range(_GOLDEN_STEPS):
        if score_of_log(middle) == 0:
            break
        if step == _STEPS_TO_SHOW_PROGRESS and score_of_log(middle) > 0.999 * start:
            return best
        far = left if middle - left > right - middle else right
        trial = middle + _GOLDEN * (far - middle)
        left, middle, right = _narrow(score_of_log, left, middle, right, trial)
    return _shortest(score, min(math.exp(middle), high))


def _shortest(score: Score, found: float) -> float:
    """The value of fewest digits that does as well."""
    shorter = (float(f"{found:.{digits}g}") for digits in range(1, 9))
    return next((value for value in shorter if score(value) <= 1.0001 * score(found)), found)


def _search_counts(score: Score, low: float, best: float, high: float) -> float:
    while high - low > 2:
        trial = (low + best) // 2 if best - low > high - best else (best + high + 1) // 2
        low, best, high = _narrow(score, low, best, high, trial)
    return min((low, best, high, low + 1 if high > low else low), key=score)


def _narrow(
    score: Score, low: float, best: float, high: float, trial: float
) -> tuple[float, float, float]:
    if score(trial) < score(best):
        return (low, trial, best) if trial < best else (best, trial, high)
    return (trial, best, high) if trial < best else (low, best, trial)
