"""Quantised types, in which a block of values shares a scale, and bounds on their errors."""

from typing import Literal, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS, Format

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
