"""The parts of Sinkhorn that both backends share. Each works on the rows of a tile."""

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


@portable
def orient(matrix: Tile, rules: Rules) -> Tile:
    """Put the axis that is normalised first along the rows, or back."""
    return matrix.T if rules.columns_first else matrix


@portable
def shift(z: Tile, rules: Rules) -> Tile:
    """What is subtracted from each row before exp."""
    top = row_max(z)
    if rules.shifts_rows:
        return top
    return filled(top, row_max(top.T)) if rules.shifts_matrix else maximum(0, top)


@portable
def first_normalisation(z: Tile, rules: Rules) -> tuple[Tile, Tile, Tile, Tile]:
    """The shifted logits, the matrix before any eps is added to it, the divisor, and its floor."""
    top = shift(z, rules)
    e, unit = exp_of_difference(z, top), filled(top, 1)
    if not (rules.shifts_rows or rules.shifts_matrix):
        unit = exp(0 - top)  # this shift only keeps exp finite, so the eps must shrink with the row
    floor = rules.first_floor * unit
    divisor = maximum(floor, fma(rules.first_add, unit, row_sum(e)))
    return z - top, e * (1 / divisor), divisor, floor


@portable
def first_backward(g: Tile, first: tuple[Tile, Tile, Tile, Tile], rules: Rules) -> Tile:
    """From the gradient by log p to that of the logits. Tied maxima share the shift's."""
    shifted, p, divisor, floor = first
    g = g - p * if_above(divisor, floor, row_sum(g), 0)
    is_max = if_above(0, shifted, 0, 1)
    if rules.shifts_rows:
        return g - is_max * (row_sum(g) / row_sum(is_max))
    return g - is_max * (total(g) / total(is_max)) if rules.shifts_matrix else g


@portable
def exp_of_difference(a: Tile, b: Tile) -> Tile:
    """exp(a − b). What the subtraction rounds away would be a relative error of the result."""
    rounded, lost = difference(a, b)
    e = exp(rounded)
    return fma(e, lost, e)


@portable
def total(tile: Tile) -> Tile:
    return row_sum(row_sum(tile).T)


@portable
def difference(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """a − b, and what its rounding lost (Knuth's two-sum), or 0 if that is not finite."""
    rounded = a - b
    subtracted = a - rounded
    lost = (a - (rounded + subtracted)) + (subtracted - b)
    return rounded, if_above(1, 0 * lost, lost, 0)
