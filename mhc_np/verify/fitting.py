"""Finding the form of one mistake, and its number, that best reproduce a port's outputs.

A fit minimises a `Misfit` on a few sample tokens. `search` chooses which mistakes to fit.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.forms import COUNTS, LIMITS, Form, Mistake, tuned
from mhc_np.verify.judge import Observation
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, output_rounding
from mhc_np.verify.spec.operations import is_gradient
from mhc_np.verify.spec.variant import Edit, Set, Variant, placements

Score = Callable[[float], float]  # from a mistake's number to the misfit

_HOPELESS = 1e9  # the most that one entry can count, in tolerances
_OUTPUT_ROUNDINGS = 4  # added to a tolerance, since the port's values may dwarf the expected ones
_COST_OF_A_CALL = 2**16  # of one evaluation, in values of its inputs, beside those that it has
_CASES_FOR_A_PLACEMENT = 3  # on which all placements are tried
_BETTER_PLACEMENT = 0.7  # of the present one's misfit: a smaller gain may be chance

_FORMS_SWEPT = 2  # of a setting: sweeping the grid for every form would be slow
_WORTH_REFINING = 0.9  # of the misfit without the mistake: a smaller gain is not worth the time
_SECANT_STEPS, _NARROWING_STEPS = 4, 24  # each step evaluates the samples again
_REACH = 16  # the factor by which a number may leave its grid. Beyond, it imitates another fault.
_AS_GOOD = 1.0001  # a number with fewer digits is preferred if its misfit is within this factor

# The grid of a limit, such as a clamp's, has these quantiles of the tensor, and the usual limits:
# of logits, and float16's largest, least normal and least number.
_QUANTILES = 0.03, 0.25, 0.5, 0.75, 0.97
_USUAL_LIMITS = 10.0, 15.0, 20.0, 30.0, 65504.0, 2.0**-14, 2.0**-24
# A limit that changes all but this share of the values stands for another fault.
_LEAST_SPARED, _NEAR_LIMIT = 0.01, 0.01


@dataclass
class Budget:
    """The work that a search may still do, counted in values that the reference reads."""

    left: float = math.inf

    def spend(self, observations: Iterable[Observation], times: float = 1) -> None:
        for observation in observations:
            values = _COST_OF_A_CALL + sum(array.size for array in observation.inputs.values())
            self.left -= values * times * (3 if any(map(is_gradient, observation.outputs)) else 1)


class Misfit:
    """A function that says how far a variant is from the samples: 0 if within tolerance.

    Errors count by their logarithm, so that mending one fault shows while another remains.
    Tolerances are those of `current`, because deriving each candidate's own would be slow. Once the
    `budget` is spent, no further variant fits.
    """

    @quiet
    def __init__(self, current: Variant, samples: Sequence[Observation], budget: Budget) -> None:
        self.samples, self._budget, self._scores = samples, budget, dict[Variant, float]()
        verdicts = [(name, v) for o in samples for name, v in o.judge(current).items()]
        self._got = np.concatenate([v.got for _, v in verdicts], None)
        roundings = [output_rounding(current, name, v.got) for name, v in verdicts]
        self._rounding = np.concatenate(roundings, None)
        self._error = np.nan_to_num(np.concatenate([v.expected.error for _, v in verdicts], None))
        self._error += _OUTPUT_ROUNDINGS * current.precision.unit * np.abs(self._got)
        self._weights = np.concatenate([np.ones(v.got.size) / v.got.size for _, v in verdicts])

    @quiet
    def __call__(self, variant: Variant) -> float:
        if variant not in self._scores and self._budget.left > 0:
            severity = (np.abs(self._errors(variant)) - self._rounding) / self._error
            logs = np.log(np.maximum(np.fmin(severity, _HOPELESS), 1))
            self._scores[variant] = round(logs @ (self._weights * np.isfinite(self._got)), 9)
        return self._scores.get(variant, math.inf)

    @quiet
    def secant(self, variant_at: Callable[[float], Variant], value: float) -> float:
        """Take one secant step from `value`, towards the number that gives the port's outputs."""
        step, allowed = value / 100 or 1e-9, self._error + self._rounding
        here, there = (self._errors(variant_at(v)) / allowed for v in (value, value + step))
        slopes = (here - there) / step
        informative = np.isfinite(slopes * here) & (slopes != 0)
        if not informative.any():
            return value
        # A weighted median ignores the entries that another fault spoils.
        moves, weights = here[informative] / slopes[informative], np.abs(slopes[informative])
        return value + float(np.quantile(moves, 0.5, method="inverted_cdf", weights=weights))

    def _errors(self, variant: Variant) -> Array:
        self._budget.spend(self.samples)
        wanted = [a for o in self.samples for a in evaluate(variant, o.inputs, o.outputs).values()]
        return self._got - np.concatenate(wanted, None)


def best_placement(variant: Variant, observations: Sequence[Observation]) -> Variant:
    """The variant with its declared rounding at the place that fits the observations best."""
    others = [variant.edited(placement=placement) for placement in placements(variant)]
    usual = [o for o in observations if len(others) > 1 and not o.case.values.stress]
    failing = [observation for observation in usual if not observation.passes(variant)]
    if not failing:
        return variant
    samples = sorted(failing, key=lambda o: o.is_large)[:_CASES_FOR_A_PLACEMENT]
    misfit = Misfit(variant, samples, Budget())
    best = min(others, key=misfit)
    return best if misfit(best) < _BETTER_PLACEMENT * misfit(variant) else variant


def fit(mistake: Mistake, forms: Sequence[Form], base: Variant, misfit: Misfit) -> Form:
    """Choose the form, and fit its number, that bring `base` closest to the port.

    Of forms that fit equally well, the one that changes the fewest settings is chosen.
    """

    def rank(form: Form) -> tuple[float, int]:
        changes = sum(isinstance(c, Set) and c.value != base.get(c.field) for c in form)
        return misfit(base.edited(*form)), changes

    last = forms[0][-1]
    if not mistake.grid:
        return min(forms, key=rank)
    if not isinstance(last, Set) or len(forms) <= _FORMS_SWEPT:
        return min((_tune(mistake, form, base, misfit) for form in forms), key=rank)
    numbers = [base.get(last.field)] if base.get(last.field) else [*filter(None, mistake.grid)]
    ranked = sorted((min((tuned(f, x) for x in numbers), key=rank) for f in forms), key=rank)
    swept = ranked[:_FORMS_SWEPT] + [form for form in ranked if base.edited(*form) == base]
    best = min((_tune(mistake, form, base, misfit) for form in swept), key=rank)
    # With the number found, another form may be the right one after all.
    return min([best, *(tuned(form, best[-1].value) for form in forms)], key=rank)


def _tune(mistake: Mistake, form: Form, base: Variant, misfit: Misfit) -> Form:
    """Fit the number of one form: take the best of the mistake's grid, and refine it.

    Of numbers that fit equally well, the roundest is chosen.
    """

    def variant_at(value: float) -> Variant:
        return base.edited(*tuned(form, value))

    def score(value: float) -> float:
        with contextlib.suppress(ValueError):  # if no convention has that number
            return misfit(variant_at(value))
        return math.inf

    is_limit, without = mistake.grid is LIMITS, misfit(base)
    grid = _limit_grid(form, base, misfit.samples) if is_limit else sorted(mistake.grid)
    best = start = min(grid, key=score)
    if mistake.grid is COUNTS:
        if best == grid[-1] and score(best) and any(map(is_gradient, misfit.samples[0].outputs)):
            return tuned(form, base.convention.iterations)  # it only chases the limit's gradient
        while best == grid[-1] <= _REACH * COUNTS[-1] / 2 and 0 < score(best) < without / 2:
            grid.append(2 * grid[-1])
            best = min(grid, key=score)
        return tuned(form, _narrow(score, grid, best, lambda a, b: (a + b) // 2))
    if is_limit and score(best) >= without:
        return tuned(form, best)
    least = min(map(abs, grid)) / _REACH
    for _ in range(_SECANT_STEPS):
        guess = misfit.secant(variant_at, best) if 0 < score(best) < math.inf else best
        size = abs(guess) if grid[0] < 0 else guess
        if not least <= size <= _REACH * grid[-1] or score(guess) >= score(best):
            break
        best = guess
    if start > 0 and 0 < score(best) < _WORTH_REFINING * without:
        best = min(best, _narrow(score, grid, start, lambda a, b: math.sqrt(a * b)), key=score)
    round_ones = [v for v in _USUAL_LIMITS if is_limit and 0.5 < v / best < 2]
    round_ones += [10.0 ** round(math.log10(best))] if is_limit else []
    round_ones += [float(f"{best:.{digits}g}") for digits in range(1, 9)]
    as_good = (v for v in round_ones if score(v) <= _AS_GOOD * score(best))
    return tuned(form, float(next(as_good, best)))


def _narrow(score: Score, grid: list[float], best: float, between: Callable[..., float]) -> float:
    """Refine the grid's best point, by halving the intervals on its two sides in turn."""
    at = grid.index(best)
    # A geometric mean cannot start from 0.
    ends = [max(grid[max(at - 1, 0)], best * 1e-4), grid[min(at + 1, len(grid) - 1)]]
    for step in range(_NARROWING_STEPS if score(best) else 0):
        side = step % 2
        trial = between(best, ends[side]) or best
        if score(trial) < score(best):
            ends[1 - side], best = best, trial
        else:
            ends[side] = trial
    return best


@quiet
def _limit_grid(form: Form, base: Variant, samples: Sequence[Observation]) -> list[float]:
    """The limits worth trying for a clamp or the like, from the values that it would meet."""
    sizes = np.abs(_before_and_after(tuned(form, 1.0), base, samples)[0])
    sizes = sizes[(sizes > 0) & np.isfinite(sizes)]
    if not len(sizes):
        return [1.0]
    usual = [limit for limit in _USUAL_LIMITS if sizes.min() / 10 < limit < sizes.max()]
    ends = sizes.min() / 10, 10 * sizes.max(), 1.0  # a floor may lie far above the gates it lifts
    return sorted({*ends, *np.quantile(sizes, _QUANTILES), *usual})


def clips_only_some(form: Form, base: Variant, cases: Sequence[Observation]) -> bool:
    """Whether the form leaves a fair share of the tensor's nonzero values as they are.

    Values next to the limit do not count: a floor of 1 spares only gates that have no slope.
    """
    before, after = _before_and_after(form, base, cases)
    limit: Any = form[-1].value if np.isscalar(form[-1].value) else 0  # a tail has none
    is_spared = (before == after) & (before != 0) & ~np.isclose(abs(before), limit, _NEAR_LIMIT, 0)
    return bool(is_spared.sum() > _LEAST_SPARED * len(before))


def _before_and_after(form: Form, base: Variant, cases: Sequence[Observation]) -> Array:
    """The values that the form's edit meets in these cases, and what it would make of them."""
    seen, last = [np.zeros((2, 0))], cast(Edit, form[-1])

    def watch(e: Evaluation, node: Node, value: float) -> Node:
        seen.append(np.stack([node.value, last.action(e, node, value).value]).reshape(2, -1))
        return node

    for observation in cases:
        evaluate(base.edited(last._replace(action=watch)), observation.inputs, observation.outputs)
    return np.concatenate(seen, axis=1)
