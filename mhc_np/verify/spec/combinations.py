"""Choosing a few cases in which every two classes of two factors meet: pairwise testing.

`cases` supplies the factors, and makes a case of each combination.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from mhc_np.verify.spec.values import Values

Row = tuple[Any, ...]  # a class of each factor


def exactly(size: int) -> range:
    return range(size, size + 1)


# Each class is a range, from which the seed draws a size for each case.
_PAST_16_BITS = range(2**16 + 1, 2**16 + 512)  # more than a GPU's grid has along y or z
_TINY, _RAGGED, _ALIGNED = range(4, 9, 4), range(33, 128, 2), range(128, 385, 128)
TOKEN_CLASSES = (
    exactly(1),
    range(2, 9),
    range(9, 65),
    range(65, 129),
    range(512, 577),
    _PAST_16_BITS,
)
WIDTH_CLASSES = _TINY, _RAGGED, _ALIGNED, exactly(2560), exactly(4096), exactly(7168)

# Costs are in values of the streams. A pair that would cost more than the budget is left out.
BUDGETS = {"standard": 2**25, "thorough": 2**28}
_LEAST_COST_OF_A_TOKEN, _LEAST_COST_OF_A_CASE = 512, 2**18
_CALLS_FOR_A_LAYOUT, _CALLS_FOR_A_WAY = 2, 3  # roughly, beyond the plain call
_WEIGHT_IN_TOKENS = 48  # what a wide weight costs to draw, convert and bound
# One token hides most layouts, and a ragged width takes a kernel's slow path, so the cost of such
# a row is multiplied by this. It is then taken only for the pairs that need it.
_WEAK_ROW_PENALTY = 8
# A row's count of new pairs is raised to this power before it is divided by the row's cost. At 1,
# many cheap rows would bring a pair or two each.
_NEW_PAIRS_POWER = 5


class Combination(NamedTuple):
    """One class of each factor."""

    tokens: range
    width: range
    values: Values
    layout: str
    way: str
    upstream: str


@functools.lru_cache(maxsize=32)
def combine(factors: tuple[Sequence[Any], ...], n: int, budget: int) -> list[Combination]:
    """Choose combinations that cover every pair of classes that the budget allows.

    `factors` has the classes for each field of `Combination`. Each token class also meets each
    width class in a row that can show any fault: one with the first class of values, and every
    upstream gradient.
    """

    def cost(row: Row) -> float:
        tokens, width, _, layout, way, _ = Combination(*row)
        if not is_possible(tokens, width):
            return math.inf
        in_a_call = (tokens[-1] + _WEIGHT_IN_TOKENS) * max(n * width[-1], _LEAST_COST_OF_A_TOKEN)
        calls = 1 + _CALLS_FOR_A_LAYOUT * bool(layout) + _CALLS_FOR_A_WAY * bool(way)
        total = _LEAST_COST_OF_A_CASE + calls * in_a_call
        is_weak = tokens[-1] == 1 or width is _RAGGED
        return min(total * _WEAK_ROW_PENALTY, budget) if is_weak and total < budget else total

    def is_possible(tokens: range, width: range) -> bool:
        """Whether a case may have both sizes.

        The largest token class takes only the tiny widths, or narrow ones that the user named. The
        tiny widths take no other token class, unless there are no other widths.
        """
        if tokens is _PAST_16_BITS:
            return width is _TINY if _TINY in widths else n * width[-1] <= _LEAST_COST_OF_A_TOKEN
        return width is not _TINY or len(widths) == 1

    token_classes, widths, (general, *_) = factors[:3]
    needs = [
        lambda row, sizes=(tokens, width): row[:3] == (*sizes, general) and not row[-1]
        for tokens in reversed(token_classes)
        for width in reversed(widths)
        if is_possible(tokens, width)
    ]
    return [Combination(*row) for row in _cover_pairs(factors, cost, budget, needs)]


def _cover_pairs(
    factors: Sequence[Sequence[Any]],
    cost: Callable[[Row], float],
    budget: float,
    needs: Iterable[Callable[[Row], bool]] = (),
) -> list[Row]:
    """Choose rows until every pair of classes is in one, each time the best for its cost.

    A pair is left out if no row within the budget has it. The first rows are one for each of
    `needs`, whatever they cost.
    """
    rows = list(product(*factors))
    costs = np.array([cost(row) for row in rows])
    # Each pair of classes gets a number, and each row the numbers of its pairs.
    indices = np.array(list(product(*(range(len(classes)) for classes in factors))))
    most = max(map(len, factors))
    pairs = np.column_stack(
        [
            (k * most + indices[:, i]) * most + indices[:, j]
            for k, (i, j) in enumerate(combinations(range(len(factors)), 2))
        ]
    )
    is_wanted = np.zeros(pairs.max() + 1, bool)
    is_wanted[pairs[costs <= budget]] = True

    def take(is_allowed: Any) -> Row:
        best = np.where(
            is_allowed, (is_wanted[pairs].sum(1) + 1) ** _NEW_PAIRS_POWER / costs, -1
        ).argmax()
        is_wanted[pairs[best]] = False
        return rows[best]

    chosen = [take([meets(row) for row in rows]) for meets in needs]
    while is_wanted.any():
        chosen.append(take((costs <= budget) & is_wanted[pairs].any(1)))
    return chosen
