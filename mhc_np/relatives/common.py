"""What the relatives share: the norm over the channels, and the way into float64 and back."""

import numpy as np

from mhc_np.arrays import FLOAT64, Array, ArrayLike, DType, Shape, as_shaped, cast, compute_type
from mhc_np.checks import check_number
from mhc_np.reference import float_range


def normalise(a: Array, eps: float) -> tuple[Array, Array]:
    """N(a) = a / r along the last axis, and r = sqrt(mean(a²) + eps)."""
    mean_square = float_range.mean_square(a)
    r = float_range.trusted_norm(np.sqrt(mean_square + check_number("eps", eps)), mean_square)
    return a / r, r


def normalise_backward(grad: Array, normed: Array, r: Array) -> Array:
    """The gradient of a, from that of N(a) and the two results of `normalise`."""
    return (grad - normed * (grad * normed).mean(-1, keepdims=True)) / r


def wide(array: Array) -> Array:
    return cast(array, FLOAT64)


def parameter(name: str, value: ArrayLike, shape: Shape, meaning: str, streams: DType) -> Array:
    """A checked parameter in float64, with the digits that streams of that type compute with."""
    return wide(as_shaped(name, value, shape, compute_type(streams), meaning))


def as_stream(array: Array, streams: DType) -> Array:
    """Round a result that has the streams' type. 16 bits come from the float32 result."""
    return cast(as_coefficient(array, streams), streams)


def as_coefficient(array: Array, streams: DType) -> Array:
    """Round any other result, to float32 or float64."""
    return np.ascontiguousarray(cast(array, compute_type(streams)))
