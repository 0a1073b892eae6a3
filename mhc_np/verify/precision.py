"""Float formats, and the rounding that a port is allowed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array

ROUNDINGS = "tf32", "coefficients", "atomics", "fast_math", "truncate"


class Format(NamedTuple):
    digits: int  # of the significand, with the hidden bit
    min_exponent: int
    max_exponent: int

    @property
    def unit(self) -> float:
        """The largest relative error of rounding to nearest."""
        return 2.0**-self.digits

    @property
    def largest(self) -> float:
        return (2 - 2 * self.unit) * 2.0**self.max_exponent

    def spacing(self, values: Array) -> Array:
        """The distance between neighbouring floats at each value."""
        exponent = np.frexp(np.maximum(np.abs(values), 2.0**self.min_exponent))[1]
        return np.ldexp(1.0, exponent - self.digits)

    def round(self, values: Array) -> Array:
        spacing = self.spacing(values)
        rounded = np.rint(values / spacing) * spacing
        return np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, values), rounded)


FORMATS = {
    "float64": Format(53, -1022, 1023),
    "float32": Format(24, -126, 127),
    "float16": Format(11, -14, 15),
    "bfloat16": Format(8, -126, 127),
}


@dataclass(frozen=True)
class Precision:
    """`sums` and `arithmetic` name a 16-bit format that a faulty port might use for those."""

    dtype: str
    rounding: frozenset[str] = frozenset()
    sums: str | None = None
    arithmetic: str | None = None

    @property
    def compute_type(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def unit(self) -> float:
        """Of one operation. In float64 the reference rounds as much as the port does."""
        if self.arithmetic:
            return FORMATS[self.arithmetic].unit
        return FORMATS[self.compute_type].unit * (2 if self.dtype == "float64" else 1)

    @property
    def function_unit(self) -> float:
        """Of exp, a root or a reciprocal."""
        return self.unit * (8 if "fast_math" in self.rounding else 1)

    @property
    def stream_unit(self) -> float:
        """Of a rounding to 16-bit streams. With wider streams, `unit` covers it."""
        if self.dtype == self.compute_type:
            return 0.0
        return FORMATS[self.dtype].unit * (2 if "truncate" in self.rounding else 1)

    @property
    def coefficient_unit(self) -> float:
        return self.stream_unit if "coefficients" in self.rounding else 0.0

    @property
    def projection_unit(self) -> float:
        """Of the projection's operands. TF32 has 11 digits, and may truncate to them."""
        return 2.0**-10 if "tf32" in self.rounding else 0.0

    @property
    def underflow(self) -> float:
        return 4 * 2.0 ** FORMATS[self.compute_type].min_exponent
