"""Sinkhorn's first normalisation with its backward pass, and the arithmetic that they need."""

from mhc_np.kernels.sinkhorn.rules import Rules
from mhc_np.kernels.tile.arithmetic import (
    Tile,
    exp,
    filled,
    fma,
    if_above,
    maximum,
    portable,
    row_max,
    row_sum,
)

SMALLEST_SIZE = 1e-35  # that a gradient is divided by: its reciprocal is finite
Scale = tuple[float, float]  # 1 / temperature, as the sum of two floats


@portable
def orient(matrix: Tile, rules: Rules) -> Tile:
    """Transpose the matrix if columns are normalised first. It is its own inverse."""
    return matrix.T if rules.columns_first else matrix


@portable
def shift(z: Tile, rules: Rules) -> Tile:
    """The value to subtract from each row before exp, as a column."""
    top = row_max(z)
    if rules.shifts_rows:
        return top
    return filled(top, row_max(top.T)) if rules.shifts_matrix else maximum(0, top)


@portable
def first_normalisation(z: Tile, rules: Rules) -> tuple[Tile, Tile, Tile, Tile]:
    """Take exp of the shifted logits, and normalise the rows.

    Returns the shifted logits, the matrix before `entry_eps` is added, the divisor, and the
    divisor's floor.
    """
    top = shift(z, rules)
    e, unit = exp_of_difference(z, top), filled(top, 1)
    if not (rules.shifts_rows or rules.shifts_matrix):
        unit = exp(0 - top)  # this shift only keeps exp finite, so the eps must shrink with the row
    floor = rules.first_floor * unit
    divisor = maximum(floor, fma(rules.first_add, unit, row_sum(e)))
    return z - top, e * (1 / divisor), divisor, floor


@portable
def first_normalisation_backward(
    g: Tile, first: tuple[Tile, Tile, Tile, Tile], rules: Rules
) -> Tile:
    """The gradient of the logits, from g and the results of `first_normalisation`.

    Tied maxima share the gradient of the shift.
    """
    shifted, p, divisor, floor = first
    g = g - p * if_above(divisor, floor, row_sum(g), 0)
    is_max = if_above(0, shifted, 0, 1)
    if rules.shifts_rows:
        return g - is_max * (row_sum(g) / row_sum(is_max))
    return g - is_max * (total(g) / total(is_max)) if rules.shifts_matrix else g


@portable
def exp_of_difference(a: Tile, b: Tile) -> Tile:
    """exp(a − b), corrected for the rounding of a − b, which exp would make a relative error."""
    rounded, lost = difference(a, b)
    e = exp(rounded)
    return fma(e, lost, e)


@portable
def total(tile: Tile) -> Tile:
    """The sum of all entries, as a 1 × 1 tile."""
    return row_sum(row_sum(tile).T)


@portable
def difference(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """a − b as two floats: the rounded result, and what the rounding lost (Knuth's two-sum).

    The second is 0 where it would not be finite.
    """
    rounded, lost = _two_sum(a, b)
    return rounded, if_above(1, 0 * lost, lost, 0)  # 0 · lost is NaN unless lost is finite


@portable
def _two_sum(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    rounded = a - b
    subtracted = a - rounded
    return rounded, (a - (rounded + subtracted)) + (subtracted - b)


@portable
def scaled_difference(a: Tile, b: Tile, scale: Scale) -> tuple[Tile, Tile]:
    """(a − b) / temperature as two floats. The second is NaN if the first is infinite."""
    (rounded, lost), (high, low) = _two_sum(a, b), scale
    if high == 1 and low == 0:
        return rounded, lost
    x = rounded * high
    return x, fma(lost, high, fma(rounded, low, fma(rounded, high, 0 - x)))
