"""Comparing one output of a port with its expected value, entry by entry."""

from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.spec.evaluation import Expected
from mhc_np.verify.spec.variant import Variant


class Verdict(NamedTuple):
    """One output, compared. `ratio` is each entry's error over its tolerance, and inf for NaN."""

    got: Array
    expected: Expected
    ratio: Array

    @property
    def wrong(self) -> Array:
        return self.ratio > 1

    @quiet
    def excess(self) -> Array:
        """How large each wrong entry's error was before the output was rounded, in bounds.

        It is at least 1 for a wrong entry, and 0 for a right one. In 16 bits this shows how large a
        fault is, where `ratio` mostly shows the rounding.
        """
        value, error, allowed = self.expected
        excess = (np.abs(self.got - value) - (allowed - error)) / error
        return np.where(self.wrong, np.fmax(np.fmin(excess, np.inf), 1), 0)


@quiet
def verdict(variant: Variant, name: str, got: Array, expected: Expected) -> Verdict:
    """Compare the values that the port gave for the output `name` with the expected ones."""
    allowed, format_ = expected.allowed, FORMATS[variant.type_of(name)]
    if "truncate" in variant.precision.rounding and format_.digits < FORMATS["float32"].digits:
        away_from_zero = np.abs(got) > np.abs(expected.value)  # where truncating cannot lead
        allowed = np.where(away_from_zero, (allowed + expected.error) / 2, allowed)
    ratio = np.abs(got - expected.value) / allowed
    if not (ratio.max(initial=0) < np.inf and allowed.max(initial=0) < np.inf):
        ratio[np.isnan(ratio) | np.isinf(allowed)] = np.inf
        # Infinity is right for a mask, and for a result that its type cannot hold.
        reach = np.sign(got) * expected.value + expected.error
        ratio[np.isinf(got) & (reach > format_.largest)] = 0
    return Verdict(got, expected, ratio)


def are_equal(first: Array, second: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to NaN.

    NumPy is slow to allow for NaN, so the plain comparison comes first.
    """
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)


def by_row(values: Array) -> Array:
    """The largest value of each token, or of each row of a parameter."""
    return values.max(tuple(range(1, values.ndim)))
