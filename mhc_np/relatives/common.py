"""What the relatives share: the RMS norm, and the conversions to float64 and back."""

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, DType, Shape, as_shaped, cast, compute_type
from mhc_np.reference import float_range


def normalise(a: Array, eps: float) -> tuple[Array, Array]:
    """The RMS norm along the last axis. Returns N(a) = a / r, and r = sqrt(mean(a²) + eps)."""
    mean_square = float_range.mean_square(a)
    r = float_range.underflowed_norm_as_nan(np.sqrt(mean_square + eps), mean_square)
    return a / r, r


def normalise_backward(grad: Array, normed: Array, r: Array) -> Array:
    """The gradient of a, from that of N(a) and the two results of `normalise`."""
    return (grad - normed * (grad * normed).mean(-1, keepdims=True)) / r


def to_float64(array: Array) -> Array:
    return cast(array, FLOAT64)


def check_parameter(
    name: str, value: ArrayLike, shape: Shape, meaning: str, stream_type: DType
) -> Array:
    """Check a parameter, and round it to the streams' compute type."""
    return as_shaped(name, value, shape, compute_type(stream_type), meaning)


def round_stream(array: Array, stream_type: DType) -> Array:
    """Round a result to the streams' type. A 16-bit result is rounded to float32 first."""
    return cast(round_coefficient(array, stream_type), stream_type)


def round_coefficient(array: Array, stream_type: DType) -> Array:
    """Round a coefficient or a parameter's gradient to the streams' compute type."""
    return np.ascontiguousarray(array, compute_type(stream_type))
