"""Finds a starting point for `birkhoff` when the logits are far apart.

Sinkhorn's limit is then nearly a permutation. A constant added to a row or a column does not change
the limit, so such shifts can bring the logits close to it. The shifts here come from the assignment
problem, which is what remains of the limit as the logits grow.
"""

import numpy as np

from mhc_np.arrays import Array

# After a shift this large, a float64 logit still has ten correct decimal places.
LARGEST_SHIFT = 1e6
_UNDERFLOW = 1000.0  # exp of minus this is 0, with room for the steps that follow


def balance(s: Array) -> Array:
    """Shift the rows and columns of (tokens, n, n) logits <= 0, to within a few log n of the limit.

    A matrix is NaN if its best permutation needs a mask, or a logit below −LARGEST_SHIFT.
    """
    tokens, n = np.arange(len(s))[:, None], s.shape[-1]
    # Capped here, a mask still costs more than any accepted permutation, even after the shifts.
    cost, row_of = _assign(np.fmin(-s, 2 * n * LARGEST_SHIFT))
    possible = (s[tokens, row_of, np.arange(n)] >= -LARGEST_SHIFT).all(1)

    result = np.empty_like(s)
    result[tokens, row_of] = -_centre(cost[tokens, row_of])
    result[~possible | np.isnan(s).any((1, 2))] = np.nan
    return result


def _assign(cost: Array) -> tuple[Array, Array]:
    """Find the cheapest permutation by the Hungarian method, for finite costs >= 0.

    Returns the costs, shifted so that they stay >= 0 and the cheapest permutation costs 0, and the
    row that this permutation gives to each column.
    """
    tokens, n = np.arange(len(cost)), cost.shape[-1]
    row_of = np.full(cost.shape[:2], -1)
    for row in range(n):
        distance, before, column = _cheapest_path(cost, row_of, row)
        length = distance[tokens, column]
        by_column, by_row = np.maximum(length[:, None] - distance, 0), np.zeros(row_of.shape)
        token, taken = np.nonzero(row_of >= 0)
        by_row[token, row_of[token, taken]], by_row[:, row] = by_column[token, taken], length
        cost = np.maximum(cost + (by_column[:, None, :] - by_row[:, :, None]), 0)

        token = tokens
        while token.size:  # each column on the path takes the row of the one before it
            previous = before[token, column]
            row_of[token, column] = np.where(previous < 0, row, row_of[token, previous])
            token, column = token[previous >= 0], previous[previous >= 0]
    return cost, row_of


def _cheapest_path(cost: Array, row_of: Array, row: int) -> tuple[Array, Array, Array]:
    """Dijkstra's search from `row` to a free column. A column that is taken leads on to its row.

    Returns each column's distance, the column before it on its path or −1, and the free column.
    """
    tokens = np.arange(len(cost))
    distance, before = cost[:, row].copy(), np.full(row_of.shape, -1)
    unvisited = row_of >= 0
    while True:
        free = np.where(row_of < 0, distance, np.inf)
        taken = np.where(unvisited, distance, np.inf)
        token = tokens[taken.min(1) < free.min(1)]
        if not token.size:
            return distance, before, free.argmin(1)
        column = taken[token].argmin(1)
        unvisited[token, column] = False
        onward = distance[token, column, None] + cost[token, row_of[token, column]]
        before[token] = np.where(onward < distance[token], column[:, None], before[token])
        distance[token] = np.minimum(onward, distance[token])


def _centre(cost: Array) -> Array:
    """Spread the cost of each cycle over its entries, for costs >= 0 with a diagonal of 0.

    The assignment may leave at 0 an entry that only costly permutations use, and Newton's method
    would lower it by just 1 a step. Each column's distances to and from the others (Floyd and
    Warshall) are shifts that keep the costs >= 0. Their mean gives every entry at least 1/n of
    its cheapest cycle, so an entry that no permutation can use ends with a weight of exactly 0.
    """
    n = cost.shape[-1]
    distance = np.minimum(cost, n * _UNDERFLOW)
    for k in range(n):
        np.minimum(distance, distance[:, :, k, None] + distance[:, None, k, :], out=distance)
    shift = np.ascontiguousarray(distance.mT - distance).mean(-1) / 2
    return cost + (shift[:, :, None] - shift[:, None, :])
