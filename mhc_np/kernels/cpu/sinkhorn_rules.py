"""A convention's Sinkhorn iteration, as numbers that one kernel can take for all of them."""

import functools
from typing import NamedTuple

from mhc_np.conventions import Convention


class Rules(NamedTuple):
    """Each divisor is max(sum + add, floor). The first has an add and a floor of its own."""

    iterations: int
    columns_first: bool
    first_add: float
    first_floor: float
    entry_eps: float  # added to every entry after the first normalisation
    add: float
    floor: float


@functools.lru_cache(maxsize=256)
def rules_of(convention: Convention) -> Rules:
    add = convention.eps if convention.guard == "add" else 0.0
    floor = convention.eps if convention.guard == "max" else 0.0
    first = (0.0, 0.0, convention.eps) if convention.start == "softmax" else (add, floor, 0.0)
    return Rules(convention.iterations, convention.first == "column", *first, add, floor)
