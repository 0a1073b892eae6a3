"""Finding the form of one mistake, and its number, that best reproduce a port's outputs.

`replay` chooses which mistakes to fit. The fit minimises a `Misfit` on a few sample tokens.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.diagnose.forms import COUNTS, LIMITS, Form, Mistake, tuned
from mhc_np.verify.judge.observation import Failure, Observation, remaining
from mhc_np.verify.spec import edits
from mhc_np.verify.spec.cases import is_combination
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, output_rounding
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant

Score = Callable[[float], float]  # from a mistake's number to the misfit

_HOPELESS = 1e9  # the most that one entry can count, in tolerances
_MOST_FITTED_ITERATIONS = 3200  # beyond `COUNTS`, the count is doubled up to this
_FORMS_SWEPT = 2  # of a setting: sweeping the grid for every form would be slow
_OUTPUT_ROUNDINGS = 4  # added to a tolerance, since the port's values may dwarf the expected ones

# Fitting a number.
_WORTH_REFINING = 0.9  # of the misfit without the mistake: a smaller gain is not worth the time
_SECANT_STEPS, _NARROWING_STEPS = 4, 24  # each step evaluates the samples again
_SECANT_PARTS, _SECANT_STEP_AT_ZERO = 100, 1e-9  # a slope is taken over a hundredth of the number
_MOST_NARROWING_RATIO = 1e4  # below the best point, since a geometric mean cannot start from 0
_AS_GOOD = 1.0001  # a number with fewer digits is preferred if its misfit is within this factor
_MOST_DIGITS = 8  # about those of float32

# Fitting a limit, such as a clamp's. The grid has quantiles of the tensor, and the usual limits.
_QUANTILES = 0.03, 0.25, 0.5, 0.75, 0.97
_GRID_MARGIN = 10  # the factor by which the grid goes beyond the tensor's values at each end
_LEAST_SPARED = 0.01  # of the values: a limit that changes all of them stands for another fault
_LIMITS_OF_LOGITS = 10.0, 15.0, 20.0, 30.0
_LIMITS_OF_TYPES = 65504.0, 2.0**-14, 2.0**-24  # float16's largest, least normal and least number

# The samples are small, because hundreds of variants are evaluated on them.
_SAMPLE_CASES, _SAMPLE_ROWS, _WIDE_SAMPLE_ROWS = 3, 6, 2
_WIDE = 1024  # channels
_MOST_ROWS_FOR_SUMS = 32  # a case with no more is kept whole, for the parameters' gradients


def samples_of(failures: Sequence[Failure]) -> list[Observation]:
    """Cut a few small observations out of the failures, on which to try many variants.

    They come from the worst case, a middling one, and the worst for each other output.
    """
    of_gradients = is_gradient(failures[0].output)
    failures = remaining([f.outside(~np.isfinite(f.got)) for f in failures]) or failures
    too_wide = max(_WIDE, 2 * min(f.observation.sizes.width for f in failures))
    worst_first = sorted(
        (f for f in failures if f.observation.sizes.width < too_wide),
        key=lambda f: -np.log1p(np.fmin(f.excess, _HOPELESS)).mean() * f.wrong.mean(),
    )
    # A combination has many extreme values at once, on which too many mistakes look alike.
    worst_first = [f for f in worst_first if not is_combination(f.observation.case)] or worst_first
    worst_by_output = {failure.output: failure for failure in reversed(worst_first)}
    usual = worst_first[len(worst_first) // 2]
    chosen = [worst_first[0], usual, *worst_by_output.values(), *worst_first]

    samples = []
    for case in list(dict.fromkeys(f.observation for f in chosen))[:_SAMPLE_CASES]:
        names = [name for name in case.outputs if is_gradient(name) == of_gradients]
        own = [f for f in failures if f.observation is case and has_tokens(f.output)]
        is_wide, rows = case.sizes.width >= _WIDE, None
        # The parameters' gradients need all the tokens, and are worth that if they are few.
        if own and (all(map(has_tokens, names)) or case.rows > _MOST_ROWS_FOR_SUMS or is_wide):
            worst = np.max([failure.excess for failure in own], axis=0)
            wrong = np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]
            count = min(len(wrong), _WIDE_SAMPLE_ROWS if is_wide else _SAMPLE_ROWS)
            rows = wrong[np.linspace(0, len(wrong) - 1, count).astype(int)]
        samples.append(case.part(names, rows))
    return samples


class Misfit:
    """A function that says how far a variant is from the samples: 0 if within tolerance.

    Errors count by their logarithm, so that mending one fault shows while another remains.
    Tolerances are those of `current`, because deriving each candidate's own would be slow.
    """

    @quiet
    def __init__(self, current: Variant, samples: Sequence[Observation]) -> None:
        self.samples = samples
        self._scores: dict[Variant, float] = {}
        self._tolerances = [
            {
                name: (
                    np.nan_to_num(expected.error)
                    + _OUTPUT_ROUNDINGS * current.precision.unit * np.abs(got),
                    output_rounding(current, name, got),
                )
                for name, (got, expected, _) in observation.judge(current).items()
            }
            for observation in samples
        ]

    @quiet
    def __call__(self, variant: Variant) -> float:
        if variant not in self._scores:
            total = 0.0
            for got, want, (error, rounding) in self._outputs(variant):
                excess = (np.abs(got - want) - rounding) / error
                excess[~(np.isfinite(got) | np.isfinite(want))] = 0
                total += np.log(np.maximum(np.fmin(excess, _HOPELESS), 1)).mean()
            self._scores[variant] = round(total, 9)
        return self._scores[variant]

    @quiet
    def secant(self, variant_at: Callable[[float], Variant], value: float) -> float:
        """Take one secant step from `value`, towards the number that gives the port's outputs."""
        step = value / _SECANT_PARTS or _SECANT_STEP_AT_ZERO
        here, there = (self._residuals(variant_at(v)) for v in (value, value + step))
        slopes = (here - there) / step
        informative = np.isfinite(slopes * here) & (slopes != 0)
        if not informative.any():
            return value
        # A weighted median ignores the entries that another fault spoils.
        moves, weights = here[informative] / slopes[informative], np.abs(slopes[informative])
        order = np.argsort(moves)
        middle = np.searchsorted(np.cumsum(weights[order]), weights.sum() / 2)
        return value + float(moves[order[middle]])

    def _residuals(self, variant: Variant) -> Array:
        """How far each entry of the port's is from this variant's, in tolerances."""
        parts = [(got - want) / sum(allowed) for got, want, allowed in self._outputs(variant)]
        return np.concatenate(parts, axis=None)

    def _outputs(self, variant: Variant) -> list[tuple[Array, Array, tuple[Array, Array]]]:
        """For each output of each sample: the port's, the variant's, and the tolerance's parts."""
        return [
            (observation.outputs[name], want, tolerances[name])
            for observation, tolerances in zip(self.samples, self._tolerances, strict=True)
            for name, want in evaluate(variant, observation.inputs, tolerances).items()
        ]


def fit(mistake: Mistake, forms: Sequence[Form], base: Variant, misfit: Misfit) -> Form:
    """Choose the form, and fit its number, that bring `base` closest to the port.

    Of forms that fit equally well, the one that changes least is chosen.
    """

    def rank(form: Form) -> tuple[float, int]:
        changes = sum(base.edited([edit]) != base for edit in form)
        return misfit(base.edited(form)), changes

    if not mistake.grid:
        return min(forms, key=rank)
    swept, last = forms, forms[0][-1]
    if last.action is edits.setting and len(forms) > _FORMS_SWEPT:
        present = base.get(last.sites[0])
        numbers = [present] if present else [number for number in mistake.grid if number]
        ranked = sorted((min((tuned(f, x) for x in numbers), key=rank) for f in forms), key=rank)
        swept = ranked[:_FORMS_SWEPT] + [form for form in ranked if base.edited(form) == base]
    best = min((_tune(mistake, form, base, misfit) for form in swept), key=rank)
    if last.action is not edits.setting:
        return best
    # With the number found, another form may be the right one after all.
    return min([best, *(tuned(form, best[-1].value) for form in forms)], key=rank)


def _tune(mistake: Mistake, form: Form, base: Variant, misfit: Misfit) -> Form:
    """Fit the number of one form: take the best of the mistake's grid, and refine it.

    Of numbers that fit equally well, the one with the fewest digits is chosen.
    """

    def variant_at(value: float) -> Variant:
        return base.edited(tuned(form, value))

    def score(value: float) -> float:
        try:
            return misfit(variant_at(value))
        except ValueError:  # no convention has that number
            return math.inf

    grid = (
        _limit_grid(form, base, misfit.samples) if mistake.grid is LIMITS else sorted(mistake.grid)
    )
    best = min(grid, key=score)
    if mistake.grid is COUNTS:
        # From gradients alone, the highest counts only chase the limit's gradient, and slowly.
        if best == grid[-1] and score(best) and any(map(is_gradient, misfit.samples[0].outputs)):
            return tuned(form, base.convention.iterations)
        while best == grid[-1] < _MOST_FITTED_ITERATIONS and 0 < score(best) < misfit(base) / 2:
            grid.append(2 * grid[-1])
            best = min(grid, key=score)
        return tuned(form, _narrow(score, grid, best, lambda a, b: (a + b) // 2))

    if mistake.grid is LIMITS and score(best) >= misfit(base):
        return tuned(form, best)
    start = best
    for _ in range(_SECANT_STEPS):
        guess = misfit.secant(variant_at, best) if 0 < score(best) < math.inf else best
        if guess <= 0 < min(grid) or score(guess) >= score(best):
            break
        best = guess
    if start > 0 and 0 < score(best) < _WORTH_REFINING * misfit(base):
        best = min(best, _narrow(score, grid, start, lambda a, b: math.sqrt(a * b)), key=score)
    shorter = [float(f"{best:.{digits}g}") for digits in range(1, _MOST_DIGITS + 1)]
    if mistake.grid is LIMITS:  # many may fit alike, and then the roundest is the likeliest
        decade = 10.0 ** round(math.log10(best))
        shorter = [*(v for v in _LIMITS_OF_TYPES if 0.5 < v / best < 2), decade, *shorter]
    return tuned(form, next((v for v in shorter if score(v) <= _AS_GOOD * score(best)), best))


def _narrow(
    score: Score, grid: list[float], best: float, between: Callable[[float, float], float]
) -> float:
    """Refine the grid's best point, by halving the intervals on its two sides in turn."""
    at = grid.index(best)
    ends = [
        max(grid[max(at - 1, 0)], best / _MOST_NARROWING_RATIO),
        grid[min(at + 1, len(grid) - 1)],
    ]
    if not score(best):  # nothing can fit better
        return best
    for step in range(_NARROWING_STEPS):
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
    low, high = sizes.min() / _GRID_MARGIN, sizes.max()
    usual = [limit for limit in _LIMITS_OF_LOGITS + _LIMITS_OF_TYPES if low < limit < high]
    return sorted({low, *np.quantile(sizes, _QUANTILES).tolist(), *usual, _GRID_MARGIN * high})


def spares_some(form: Form, base: Variant, cases: Sequence[Observation]) -> bool:
    """Whether the form leaves a fair share of the tensor's nonzero values as they are."""
    before, after = _before_and_after(form, base, cases)
    return bool(np.sum((before == after) & (before != 0)) > _LEAST_SPARED * len(before))


def _before_and_after(form: Form, base: Variant, cases: Sequence[Observation]) -> Array:
    """The values that the form's last edit meets in these cases, and what it would make of them."""
    seen = [np.zeros((2, 0))]

    def watch(e: Evaluation, node: Node, value: float) -> Node:
        seen.append(np.stack([node.value, form[-1].action(e, node, value).value]).reshape(2, -1))
        return node

    watching = base.edited([form[-1]._replace(action=watch)])
    for observation in cases:
        evaluate(watching, observation.inputs, observation.outputs)
    return np.concatenate(seen, axis=1)
