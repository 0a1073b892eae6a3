"""Float formats, quantised types, and the roundings that a port may declare."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checks import check_choice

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
        exponents = np.asarray(values, np.float64).view(np.int64) & _EXPONENT_BITS
        limits = 2.0**self.min_exponent, 2.0**self.max_exponent
        in_range = np.clip(exponents.view(np.float64), *limits)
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


# Quantised types, in which a block of values shares a scale.

# A port computes the scale, its reciprocal and two products in float32.
_ARITHMETIC = 4 * FORMATS["float32"].unit


class Levels(NamedTuple):
    """The numbers that a value over its scale is rounded to."""

    format: Format
    largest: float

    def round(self, values: Array) -> Array:
        return self.format.round(np.clip(values, -self.largest, self.largest))


E4M3 = Levels(Format(4, -6, 8), 448)
INT8 = Levels(Format(7, 6, 6), 127)  # whose spacing is 1 throughout
INT4 = Levels(Format(3, 2, 2), 7)


class Quantiser(NamedTuple):
    """One way to quantise: each `size` values along the last axis share a scale.

    The scale is max|value| / `top`. The field `scale` is the type that holds it, or else the
    direction in which it is rounded to a power of two.
    """

    size: int
    levels: Levels
    top: float
    scale: Literal["float32", "float16", "up", "down"] = "float32"
    floor: float = 2.0**-117  # on max|value|, so that a block of zeros has a scale

    @quiet
    def round(self, values: Array) -> Array:
        """Quantise, and dequantise."""
        scale = self._scales(np.abs(values))
        return self.levels.round(values / scale) * self._stored(scale)

    @quiet
    def spread(self, values: Array, error: Array | float) -> Array:
        """How far from `round(values)` the result is for values that are off by up to `error`."""
        sizes, error = np.abs(values), error + _ARITHMETIC * np.abs(values)
        rounded, ends = self.round(sizes), (np.maximum(sizes - error, 0), sizes + error)
        low, high = map(self._scales, ends)
        moves = [
            np.abs(self.levels.round(end / scale) * self._stored(scale) - rounded)
            for end in ends
            for scale in (low, high)
        ]
        between = 0 if self._is_power_of_two else self._stored(high) - self._stored(low)
        return np.max(moves, 0) + between * self.levels.round(ends[1] / low)

    @quiet
    def largest_error(self, sizes: Array, slack: Array | float) -> Array:
        """The most that `round` moves values whose sizes are up to `slack` below `sizes`."""
        sizes, slack = sizes * (1 + _ARITHMETIC), slack + 2 * _ARITHMETIC * sizes
        low, high = self._scales(np.maximum(sizes - slack, 0)), self._scales(sizes)
        # The value over one scale, and the step times the other, bound all the scales between.
        pairs = [(low, low), (high, high)] if self._is_power_of_two else [(low, high)]
        errors = []
        for divisor, scale in pairs:
            level = np.minimum(sizes / divisor, self.levels.largest)
            clipped = sizes - self.levels.largest * scale
            errors.append(np.maximum(self.levels.format.spacing(level) / 2 * scale, clipped))
        if self.scale == "float16":
            errors[0] += (level + 0.5) * FORMATS["float16"].spacing(high) / 2
        return np.max(errors, 0) + _ARITHMETIC * sizes

    @property
    def _is_power_of_two(self) -> bool:
        return self.scale in ("up", "down")

    def _scales(self, sizes: Array) -> Array:
        """The scale of each value's block, in the shape of `sizes`. The last block may be short."""
        length = sizes.shape[-1]
        largest = np.maximum.reduceat(sizes, np.arange(0, length, self.size), axis=-1)
        scales = np.maximum(largest, self.floor) / self.top
        if self._is_power_of_two:
            scales = np.exp2((np.ceil if self.scale == "up" else np.floor)(np.log2(scales)))
        return scales[..., np.arange(length) // self.size]

    def _stored(self, scales: Array) -> Array:
        """The scales as the quantiser stores them."""
        return FORMATS["float16"].round(scales) if self.scale == "float16" else scales


# For each type, the quantisers that are in use. The usual one comes first.
QUANTISERS = {
    "fp8": (
        Quantiser(128, E4M3, 448, floor=1e-10),  # vLLM and SGLang
        Quantiser(128, E4M3, 448, "up", 1e-10),  # the same with UE8M0 scales
        Quantiser(128, E4M3, 448, floor=1e-4),  # DeepGEMM
        Quantiser(128, E4M3, 448, "up", 1e-4),
        Quantiser(128, E4M3, 448, floor=1 / 512),  # vLLM's fused CUDA kernels
    ),
    "mxfp8": (
        Quantiser(32, E4M3, 448, "up"),  # vLLM and Transformer Engine
        Quantiser(32, E4M3, 448, "up", 1e-4),  # DeepGEMM
        Quantiser(32, E4M3, 256, "down"),  # the OCP's rule, which may clip the largest values
    ),
    "q8_0": (Quantiser(32, INT8, 127, "float16"),),
    "q8_k": (Quantiser(256, INT8, 127),),
}


# Declared roundings. docs/tolerances.md defines them.

TYPED_ROUNDINGS = "coefficients", "weight", "parameters", "normalised", "logits", "output"
_OTHER_ROUNDINGS = "tf32", "atomics", "fast_math", "truncate", "tanh_sigmoid", "seam", "ggml"
ROUNDINGS = *TYPED_ROUNDINGS, *_OTHER_ROUNDINGS, "float16_sums"
TYPES = "float16", "bfloat16", *QUANTISERS
GGML_ACTIVATIONS = "float16", "bfloat16", "q8_0", "q8_k"  # to which llama.cpp may round v / r
# On Arm, llama.cpp adds up products of float16 in float16, in so many running sums: four vector
# registers for a few tokens, and one for a batch.
GGML_LANES = 32, 8

Scheme = str | Quantiser  # how a value is rounded: to the float type of this name, or in blocks


def check_roundings(roundings: Iterable[Any]) -> frozenset[str]:
    """Check that each is a NAME or a NAME:TYPE, and that no name has two types."""
    roundings, types = list(roundings), dict[str, str]()
    for rounding in roundings:
        if not (isinstance(rounding, str) and ":" in rounding):
            check_choice("rounding", rounding, ROUNDINGS)
            continue
        name, _, own = rounding.partition(":")
        check_choice("rounding, before a type", name, TYPED_ROUNDINGS)
        check_choice(f"rounding, the type of {name}", own, TYPES)
        if types.setdefault(name, own) != own:
            raise ValueError(f"rounding: expected one type for {name}, got {types[name]} and {own}")
    return frozenset(roundings)


def schemes_of(type_name: str | None) -> tuple[Scheme, ...]:
    """The schemes by which ports round to this type. None has no schemes."""
    return () if type_name is None else QUANTISERS.get(type_name, (type_name,))


def ggml_types(precision: Precision) -> tuple[str, ...]:
    """The types to which llama.cpp may round v / r, which depend on the weight's type.

    There is at most one if the weight's type is known.
    """
    weight = precision.held_in("weight", "parameters") or precision.weight_type
    weight = (weight or precision.parameter_dtype or "").lower()
    if not weight:
        return GGML_ACTIVATIONS
    if "float" in weight:
        return (weight,) if weight in GGML_ACTIVATIONS else ()
    in_blocks_of_256 = weight.endswith("_k") or weight.startswith(("iq", "tq"))
    return ("q8_k" if in_blocks_of_256 and weight != "iq4_nl" else "q8_0",)
