"""Expresses a convention's Sinkhorn iteration as numbers, so that one kernel serves them all."""

from typing import Any, NamedTuple

from mhc_np.conventions import Convention, cached_per_convention, entry_eps, shift_of

# The limits of the kernels that hold a matrix in registers.
MAX_STREAMS = 8  # the code is unrolled n² times
EPS_RANGE = 1e-25, 1e25  # a smaller eps would not outweigh the terms that underflow


class Rules(NamedTuple):
    """The settings of Sinkhorn, as a kernel's argument.

    A row is divided by max(sum + add, floor), which covers every guard. The first normalisation
    uses `first_add` and `first_floor` instead.
    """

    iterations: int
    columns_first: bool
    has_eps: bool
    has_entry_eps: bool
    shifts_rows: bool  # each row's maximum is subtracted before exp
    shifts_matrix: bool  # the whole matrix's maximum is; with neither flag, nothing is
    first_add: float
    first_floor: float
    entry_eps: float  # added to every entry after the first normalisation
    add: float
    floor: float


@cached_per_convention
def rules_of(convention: Convention, number: Any = float) -> Rules:
    """The `Rules` of a convention, with its floats converted to the type `number`."""
    add = convention.eps if convention.guard == "add" else 0.0
    floor = convention.eps if convention.guard == "max" else 0.0
    softmax = convention.start == "softmax"
    return Rules(
        iterations=convention.iterations,
        columns_first=convention.first == "column",
        has_eps=any((add, floor, entry_eps(convention))),
        has_entry_eps=entry_eps(convention) > 0,
        shifts_rows=shift_of(convention) == "row",
        shifts_matrix=shift_of(convention) == "matrix",
        first_add=number(0 if softmax else add),
        first_floor=number(0 if softmax else floor),
        entry_eps=number(entry_eps(convention)),
        add=number(add),
        floor=number(floor),
    )


def fits_in_registers(n: int, convention: Convention) -> bool:
    """True if the kernels that hold a matrix in registers can take this n and this eps."""
    return n <= MAX_STREAMS and is_moderate(convention.eps or 1)


def is_moderate(number: float) -> bool:
    """True if float32 kernels can take this eps, or this temperature."""
    return EPS_RANGE[0] <= number <= EPS_RANGE[1]
