"""The steps of Sinkhorn on a matrix in registers, for both backends.

An iterate is held as m · 2^e, entry by entry, with m in [1, 2) and e a whole number or −inf. So no
entry underflows, and one far too small for a float can grow back, without float64 or logarithms.
Every step works on rows. For columns, pass the transposes.
"""

import math

from mhc_np.kernels.sinkhorn_rules import Rules
from mhc_np.kernels.tile_code import LN2_HIGH, LN2_LOW
from mhc_np.kernels.tiles import (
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

_LOG2_E = 1 / math.log(2)
_FAR = -(2.0**21)  # a logarithm this low would need some 100,000 iterations to come into view


@portable
def orient(matrix: Tile, rules: Rules) -> Tile:
    """Put the axis that is normalised first along the rows, or back."""
    return matrix.T if rules.columns_first else matrix


@portable
def first_normalisation(z: Tile, rules: Rules) -> tuple[Tile, Tile, Tile]:
    """The shifted logits, the matrix before any eps is added to it, and the divisor."""
    shifted, lost = _difference(z, row_max(z))
    e = exp(shifted)
    e = fma(e, lost, e)  # what the subtraction rounded away would be a relative error of exp
    divisor = maximum(rules.first_floor, row_sum(e) + rules.first_add)
    return shifted, e * (1 / divisor), divisor


@portable
def first_backward(g: Tile, shifted: Tile, p: Tile, divisor: Tile, rules: Rules) -> Tile:
    """From the gradient by log p to that of the logits. Tied maxima share the shift's."""
    g = g - p * if_above(divisor, rules.first_floor, row_sum(g), 0)
    is_max = if_above(0, shifted, 0, 1)
    return g - is_max * (row_sum(g) / row_sum(is_max))


@portable
def start(z: Tile, rules: Rules) -> tuple[Tile, Tile, Tile]:
    """m and e after the first normalisation, and a column of 0, with NaN if they are undefined."""
    _, p, divisor = first_normalisation(z, rules)
    if rules.has_entry_eps:
        return mantissa(p + rules.entry_eps), exponent(p + rules.entry_eps), 0 * divisor

    # Half of each logarithm, which cannot overflow, as the sum of two floats.
    high, low = _difference(z * 0.5, row_max(z) * 0.5)
    if not rules.has_eps:
        # The next step cancels any factor on a column, so lift each clear of underflow. Once is
        # not enough: in a column of −1e30, it is `low` that tells the entries apart.
        for _ in range(2):
            high, lost = _difference(high, row_max(high.T).T)
            high, low = _difference(high, 0 - (low + lost))
    high, low = 2 * high, 2 * low

    k = nearest_integer(high * _LOG2_E)
    m = exp(fma(k, -LN2_LOW, fma(k, -LN2_HIGH, high)) + low) / divisor
    m, e = if_above(high, _FAR, m, 1), if_above(high, _FAR, k, -math.inf)
    return mantissa(m), e + exponent(m), 0 * divisor


@portable
def value(m: Tile, e: Tile) -> Tile:
    return m * power_of_two(e)


@portable
def normalise(m: Tile, e: Tile, nan: Tile, rules: Rules) -> tuple[Tile, Tile, Tile, Tile]:
    """The same three after one more step, and its divisor."""
    divisor = maximum(rules.floor, row_sum(value(m, e)) + rules.add)
    reciprocal = 1 / divisor
    m = m * reciprocal
    return mantissa(m), e + exponent(m), fma(0, reciprocal, nan), divisor


@portable
def undo(g: Tile, m: Tile, e: Tile, divisor: Tile, rules: Rules) -> tuple[Tile, Tile, Tile]:
    """The gradient by the logarithms, and m and e, as they were before a `normalise`."""
    g = g - value(m, e) * if_above(divisor, rules.floor, row_sum(g), 0)
    m = m * divisor
    return g, mantissa(m), e + exponent(m)


@portable
def start_backward(g: Tile, z: Tile, rules: Rules) -> Tile:
    shifted, p, divisor = first_normalisation(z, rules)
    if rules.has_entry_eps:
        g = g * (p / (p + rules.entry_eps))
    return first_backward(g, shifted, p, divisor, rules)


@portable
def total(tile: Tile) -> Tile:
    return row_sum(row_sum(tile).T)


@portable
def _difference(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """a − b, and what its rounding lost (Knuth's two-sum), or 0 if that is not finite."""
    rounded = a - b
    subtracted = a - rounded
    lost = (a - (rounded + subtracted)) + (subtracted - b)
    return rounded, if_above(1, 0 * lost, lost, 0)
