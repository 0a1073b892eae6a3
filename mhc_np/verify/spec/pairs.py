"""Choosing few combinations of factors, so that every two classes of two factors meet in one."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

Row = tuple[Any, ...]  # a class of each factor
_THRIFT = 5  # the power of the new pairs: at 1, many cheap rows would bring a pair or two each


def cover_pairs(
    factors: Sequence[Sequence[Any]],
    cost: Callable[[Row], float],
    budget: float,
    needs: Iterable[Callable[[Row], bool]] = (),
) -> list[Row]:
    """Take, again and again, the row with the most new pairs for its cost.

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
        best = np.where(is_allowed, (is_wanted[pairs].sum(1) + 1) ** _THRIFT / costs, -1).argmax()
        is_wanted[pairs[best]] = False
        return rows[best]

    chosen = [take([meets(row) for row in rows]) for meets in needs]
    while is_wanted.any():
        chosen.append(take((costs <= budget) & is_wanted[pairs].any(1)))
    return chosen
