"""Ways to lay the same values out in memory, other than contiguously.

Each is a view of a buffer at least as large as the contiguous tensor, so a port that ignores the
strides reads wrong values, and not past the end.
"""

from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Shape
from mhc_np.verify.judge.repeated_tokens import Tensor
from mhc_np.verify.ports.frameworks import NumPyFramework

# From a contiguous tensor to an equal one, or to None if it does not apply.
Arrangement = Callable[[NumPyFramework, Tensor], Tensor]
_FILLER = 0.75  # what the buffer holds outside the view: any ordinary number but 0


def _within(
    buffer_shape: Callable[[Shape], Shape], view: Callable[[Tensor], Tensor], axes: int = 1
) -> Arrangement:
    """An arrangement that copies the tensor into `view` of a new buffer.

    `buffer_shape` gives the buffer's shape from the tensor's. A tensor with fewer than `axes` axes
    is not arranged.
    """

    def arrange(framework: NumPyFramework, tensor: Tensor) -> Tensor:
        if tensor.ndim < axes:
            return None
        arranged = view(framework.full(buffer_shape(tuple(tensor.shape)), _FILLER, like=tensor))
        framework.overwrite(arranged, tensor)
        return arranged

    return arrange


def _broadcast(framework: NumPyFramework, tensor: Tensor) -> Tensor:
    """Give a stride of 0 to the first or second axis, if the values along it are all the same."""
    for first in (np.s_[:1], np.s_[:, :1])[: tensor.ndim - 1]:
        if tensor[first].shape != tensor.shape and (tensor == tensor[first]).all():
            buffer = framework.full(tuple(tensor.shape), _FILLER, like=tensor)
            framework.overwrite(buffer[first], tensor[first])
            return framework.broadcast(buffer[first], tensor.shape)
    return None


# The arrangements of each layout, under the words that a report uses.
ARRANGEMENTS: dict[str, dict[str, Arrangement]] = {
    "views": {
        "a slice of a wider array": _within(lambda s: (*s[:-1], s[-1] + 3), lambda a: a[..., 1:-2])
    },
    "permuted": {
        "stored with its last two axes swapped": _within(
            lambda s: (*s[:-2], s[-1], s[-2]), lambda a: a.swapaxes(-1, -2), axes=2
        ),
        "stored with its first two axes swapped": _within(
            lambda s: (s[1], s[0], *s[2:]), lambda a: a.swapaxes(0, 1), axes=3
        ),
    },
    "strided": {
        "every other entry of a wider array": _within(
            lambda s: (*s[:-1], 2 * s[-1]), lambda a: a[..., ::2]
        ),
        "every other row of a longer array": _within(
            lambda s: (2 * s[0], *s[1:]), lambda a: a[::2]
        ),
    },
    "broadcast": {"broadcast, with a stride of 0": _broadcast},
}
