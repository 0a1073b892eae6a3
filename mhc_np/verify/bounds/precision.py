"""Float formats, and the rounding that a port is allowed."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array

_EXPONENT_BITS = 0x7FF << 52  # of a float64
_FAST_MATH_FACTOR = 8  # how much less accurate exp, roots and reciprocals may be with "fast_math"


class Format(NamedTuple):
    """A binary float format, which can be simulated on float64 arrays."""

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

    @property
    def smallest(self) -> float:
        """The smallest subnormal number."""
        return 2.0 ** (self.min_exponent + 1 - self.digits)

    def spacing(self, values: Array) -> Array:
        """The distance between neighbouring floats at each float64 value."""
        powers_of_two = (np.asarray(values, np.float64).view(np.int64) & _EXPONENT_BITS).view(
            np.float64
        )
        in_range = np.clip(powers_of_two, 2.0**self.min_exponent, 2.0**self.max_exponent)
        return in_range * (2 * self.unit)

    def round(self, values: Array) -> Array:
        """Round to the nearest number of the format. The result is in float64."""
        if native := _NATIVE.get(self):  # which is several times as fast
            return np.asarray(values, native).astype(np.float64)
        spacing = self.spacing(values)
        rounded = np.rint(values / spacing) * spacing
        return np.where(np.abs(rounded) > self.largest, np.copysign(np.inf, values), rounded)

    def truncate(self, values: Array) -> Array:
        """Round towards zero."""
        spacing = self.spacing(values)
        return np.trunc(values / spacing) * spacing


FORMATS = {
    "float64": Format(53, -1022, 1023),
    "float32": Format(24, -126, 127),
    "float16": Format(11, -14, 15),
    "bfloat16": Format(8, -126, 127),
}
HALF_TYPES = "bfloat16", "float16"
_NATIVE = {FORMATS[name]: name for name in ("float64", "float32")}
TF32 = Format(11, -126, 127)


@dataclass(frozen=True)
class Precision:
    """The types that a port uses, and the roundings that it has declared."""

    dtype: str
    rounding: frozenset[str] = frozenset()
    parameter_dtype: str | None = None
    arithmetic: str | None = None  # a 16-bit type that a diagnosis supposes it to compute in
    weight_type: str | None = None  # in the checkpoint, where it may be quantised

    @property
    def compute_type(self) -> str:
        """The type in which the port is expected to compute, also for 16-bit streams."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def has_16_bits(self) -> bool:
        return self.dtype != self.compute_type

    @property
    def item_size(self) -> int:
        """The bytes that one value of the streams takes."""
        return int(self.dtype[-2:]) // 8

    def held_in(self, *names: str) -> str | None:
        """The narrow type of the first of these roundings that is declared, or None."""
        return next((self.narrow_types[name] for name in names if name in self.narrow_types), None)

    @functools.cached_property
    def narrow_types(self) -> dict[str, str]:
        """The type to which each declared rounding rounds, by the rounding's name.

        That is the type after its colon, or else the streams' type if that has 16 bits.
        """
        parts = [rounding.partition(":") for rounding in self.rounding]
        of_streams = {name: self.dtype for name, _, _ in parts if self.has_16_bits}
        return of_streams | {name: own for name, _, own in parts if own}

    def errors_of(self, type_name: str) -> tuple[float, float]:
        """The relative error of rounding to a float type, and the absolute one near 0."""
        format_, factor = FORMATS[type_name], 2 if "truncate" in self.rounding else 1
        return factor * format_.unit, factor * format_.smallest / 2

    @property
    def unit(self) -> float:
        """The relative error of one operation.

        It is doubled for float64, where the reference rounds as much as the port does.
        """
        if self.arithmetic:
            return FORMATS[self.arithmetic].unit
        return FORMATS[self.compute_type].unit * (2 if self.dtype == "float64" else 1)

    @property
    def function_unit(self) -> float:
        """The relative error of exp, a root or a reciprocal."""
        return self.unit * (_FAST_MATH_FACTOR if "fast_math" in self.rounding else 1)

    @property
    def stream_unit(self) -> float:
        """The relative error of rounding to 16-bit streams. It is 0 for wider ones."""
        return self.errors_of(self.dtype)[0] if self.has_16_bits else 0.0

    @property
    def stream_underflow(self) -> float:
        """The absolute error of rounding to 16-bit streams, among the subnormal numbers."""
        return self.errors_of(self.dtype)[1] if self.has_16_bits else 0.0

    @property
    def underflow(self) -> float:
        """The absolute error of arithmetic that flushes subnormal numbers."""
        return 4 * 2.0 ** FORMATS[self.compute_type].min_exponent
