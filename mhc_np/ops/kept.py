"""Makes sure that a pullback reads the values that its forward pass read."""

import functools
import math
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape

_WHOLE_BYTES = 2**15  # an array up to this size is compared whole
_FEWEST_SAMPLES = 64
# A step of this fraction of a row spreads the samples evenly over the channels.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Kept:
    """The user's arrays that a pullback will read again.

    A copy would slow the layer, so on the host each has only a fingerprint: a sample of its values,
    with one or more from every token, or every row of a weight.
    """

    __slots__ = ("_samples",)

    def __init__(self) -> None:
        self._samples: list[tuple[str, Array, bytes]] = []

    def add(self, name: str, array: Array) -> Array:
        """Return the contiguous array to compute with, forward and backward."""
        if not isinstance(array, np.ndarray):
            return array.copy()  # a fingerprint would make the host wait for the GPU
        sample = array if array.nbytes <= _WHOLE_BYTES else array.ravel()[:: _step(array.shape)]
        self._samples.append((name, sample, sample.tobytes()))
        return array

    def add_params(self, name: str, params: Any) -> Any:
        """`add` each array of a named tuple."""
        named = zip(params._fields, params, strict=True)
        return params._make([a if a is None else self.add(f"{name}.{f}", a) for f, a in named])

    def check(self) -> None:
        """Raise if an array has changed. Call it last: a sublayer's pullback may change one too."""
        for name, sample, before in self._samples:
            if sample.tobytes() != before:
                raise RuntimeError(
                    f"{name} has changed since the forward pass, so the gradients would be wrong; "
                    "change it only after the pullback, or hand over a copy"
                )


@functools.lru_cache
def _step(shape: Shape) -> int:
    """The distance between samples. It shares no factor with a row, or they would line up."""
    size = math.prod(shape)
    step = max(int(_GOLDEN * size / max(shape[0], _FEWEST_SAMPLES)), 1)
    while math.gcd(step, size // shape[0]) > 1:
        step -= 1
    return step
