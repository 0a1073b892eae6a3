"""A convention's Sinkhorn iteration, as numbers that one kernel can take for all of them."""

import functools
from typing import Any, NamedTuple

from mhc_np.conventions import Convention

# The limits of the kernels that hold a matrix in registers.
MAX_STREAMS = 8  # the code is unrolled n² times
EPS_RANGE = 1e-25, 1e25  # a smaller eps would not outweigh what underflows


class Rules(NamedTuple):
    """Each divisor is max(sum + add, floor). The first has an add and a floor of its own."""

    iterations: int
    columns_first: bool
    has_eps: bool
    has_entry_eps: bool
    first_add: float
    first_floor: float
    entry_eps: float  # added to every entry after the first normalisation
    add: float
    floor: float


@functools.lru_cache(maxsize=256)
def rules_of(convention: Convention, number: Any = float) -> Rules:
    """`number` is the type of the floats."""
    add = convention.eps if convention.guard == "add" else 0.0
    floor = convention.eps if convention.guard == "max" else 0.0
    first = (0.0, 0.0, convention.eps) if convention.start == "softmax" else (add, floor, 0.0)
    flags = convention.first == "column", any((*first, add, floor)), first[2] > 0
    return Rules(convention.iterations, *flags, *map(number, (*first, add, floor)))


def fits_in_registers(n: int, convention: Convention) -> bool:
    smallest, largest = EPS_RANGE
    return n <= MAX_STREAMS and (convention.eps == 0 or smallest <= convention.eps <= largest)
