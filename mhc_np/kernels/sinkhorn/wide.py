"""The steps of Sinkhorn for logits however far apart, on a matrix in registers.

An iterate is held as m · 2^e, entry by entry, with m in [1, 2) and e a whole number or −inf. So no
entry underflows, and one far too small for a float can grow back, without float64 or logarithms.
Every step works on rows. For columns, pass the transposes.
"""

import math

from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.sinkhorn.steps import (
    difference,
    first_normalisation,
    first_normalisation_backward,
    shift,
)
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    exp,
    exponent,
    fma,
    if_above,
    mantissa,
    maximum,
    nearest_integer,
    portable,
    power_of_two,
    row_max,
    row_sum,
)
from mhc_np.kernels.tile.llvm import LN2_HIGH, LN2_LOW

_LOG2_E = 1 / math.log(2)
# An entry whose logarithm is below _LOWEST_LOG counts as masked. A step adds less than 60 to a
# logarithm, so within MOST_ITERATIONS such an entry could not grow back into a float's range.
_LOWEST_LOG, MOST_ITERATIONS = -(2.0**21), 10_000


@portable
def start(z: Tile, rules: Rules) -> tuple[Tile, Tile, Tile]:
    """Take exp of the logits, and normalise the rows once. Returns m, e and `nan`.

    `nan` is a column of zeros, with NaN for each row that is undefined. Adding its total to the
    final matrix makes all of that NaN.
    """
    _, p, divisor, _ = first_normalisation(z, rules)
    if rules.has_entry_eps:
        return mantissa(p + rules.entry_eps), exponent(p + rules.entry_eps), 0 * divisor

    # Half of each logarithm, which cannot overflow, as the sum of two floats.
    high, low = difference(z * 0.5, shift(z, rules) * 0.5)
    if not rules.has_eps:
        # The next step cancels any factor on a column, so bring each clear of underflow. Once is
        # not enough: in a column of −1e30, it is `low` that tells the entries apart.
        for _ in range(2):
            high, lost = difference(high, row_max(high.T).T)
            high, low = difference(high, 0 - (low + lost))
    high, low = 2 * high, 2 * low

    k = nearest_integer(high * _LOG2_E)
    m = exp(fma(k, -LN2_LOW, fma(k, -LN2_HIGH, high)) + low) / divisor
    m, e = if_above(high, _LOWEST_LOG, m, 1), if_above(high, _LOWEST_LOG, k, -math.inf)
    return mantissa(m), e + exponent(m), 0 * divisor


@portable
def value(m: Tile, e: Tile) -> Tile:
    """The entries as ordinary floats, in which the smallest underflow to 0."""
    return m * power_of_two(e)


@portable
def normalise(m: Tile, e: Tile, nan: Tile, rules: Rules) -> tuple[Tile, Tile, Tile, Tile]:
    """Normalise the rows once more. Returns the new m, e and `nan`, and the divisor."""
    divisor = maximum(rules.floor, row_sum(value(m, e)) + rules.add)
    reciprocal = 1 / divisor
    m = m * reciprocal
    return mantissa(m), e + exponent(m), fma(0, reciprocal, nan), divisor


@portable
def normalise_backward(
    g: Tile, m: Tile, e: Tile, divisor: Tile, rules: Rules
) -> tuple[Tile, Tile, Tile]:
    """The backward pass of one `normalise`. Returns g, m and e as they were before it."""
    g = g - value(m, e) * if_above(divisor, rules.floor, row_sum(g), 0)
    m = m * divisor
    return g, mantissa(m), e + exponent(m)


@portable
def start_backward(g: Tile, z: Tile, rules: Rules) -> Tile:
    """The gradient of the logits, from g as it was after `start`."""
    first = first_normalisation(z, rules)
    if rules.has_entry_eps:
        g = g * (first[1] / (first[1] + rules.entry_eps))
    return first_normalisation_backward(g, first, rules)
