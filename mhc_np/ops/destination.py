"""Handles the argument `out`, the user's own memory for the new streams."""

from typing import Any

from mhc_np.arrays import Array
from mhc_np.ops.inputs import Streams


class Destination:
    """Checks `out`, and decides whether a backend may write straight into it.

    If it may, `direct` is that memory. Otherwise `direct` is None, and `give` copies the result.

    A kernel may overwrite x itself with the new streams. But `out` must not overlap x in any other
    way, nor any of the `others` that the kernel reads, or the kernel would change its own input.
    """

    def __init__(self, out: Any, streams: Streams, *others: Array | None) -> None:
        self.out, self.streams, self.direct = out, streams, None
        if out is None:
            return
        place, x = streams.place, streams.values
        shape, dtype, memory = place.open_output("out", out)
        if shape != (*streams.leading, *x.shape[1:]):
            expected = (*streams.leading, *x.shape[1:])
            raise ValueError(f"out: expected shape {expected}, that of x, got {shape}")
        if dtype != x.dtype:
            raise TypeError(f"out: expected {x.dtype}, the type of the result, got {dtype}")
        if memory is not None:
            read = [*others] if place.same_start(memory, x) else [x, *others]
            if not any(place.overlap(memory, array) for array in read if array is not None):
                self.direct = memory.reshape(x.shape)

    def give(self, result: Array) -> Array:
        """Return the result as the user gets it: written to `out`, if there is one."""
        if self.out is None:
            return self.streams.restore(result)
        if result is not self.direct:
            self.streams.place.copy_into(self.out, result)
        return self.out
