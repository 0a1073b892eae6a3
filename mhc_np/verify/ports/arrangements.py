"""Ways to lay the same values out in memory, other than contiguously.

Each lies in a buffer at least as large as the contiguous tensor, so a port that ignores the strides
reads wrong values, and not past the end.
"""

from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.ports.frameworks import NumPyFramework, Tensor

# Returns None for a tensor that it does not apply to.
Arrangement = Callable[[NumPyFramework, Array, str], Tensor]
_FILLER = 0.75


def _sliced(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    margins = [(0, 0)] * (array.ndim - 1) + [(1, 2)]
    packed = framework.tensor(np.pad(array, margins, constant_values=_FILLER), dtype)
    return packed[..., 1 : 1 + array.shape[-1]]


def _last_two_swapped(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    if array.ndim < 2:
        return None
    return framework.tensor(array.swapaxes(-1, -2), dtype).swapaxes(-1, -2)


def _first_two_swapped(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    if array.ndim < 3:
        return None
    return framework.tensor(array.swapaxes(0, 1), dtype).swapaxes(0, 1)


def _every_other_entry(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    spaced = np.full((*array.shape[:-1], 2 * array.shape[-1]), _FILLER)
    spaced[..., ::2] = array
    return framework.tensor(spaced, dtype)[..., ::2]


def _every_other_row(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    spaced = np.full((2 * len(array), *array.shape[1:]), _FILLER)
    spaced[::2] = array
    return framework.tensor(spaced, dtype)[::2]


def _broadcast(framework: NumPyFramework, array: Array, dtype: str) -> Tensor:
    for first in (np.s_[:1], np.s_[:, :1])[: array.ndim - 1]:
        if array[first].size < array.size and (array == array[first]).all():
            buffer = np.full(array.shape, _FILLER)
            buffer[first] = array[first]
            return framework.broadcast(framework.tensor(buffer, dtype)[first], array.shape)
    return None


# For each case, what it tries, under the words that a report uses.
ARRANGEMENTS: dict[str, dict[str, Arrangement]] = {
    "views": {"a slice of a wider array": _sliced},
    "permuted": {
        "stored with its last two axes swapped": _last_two_swapped,
        "stored with its first two axes swapped": _first_two_swapped,
    },
    "strided": {
        "every other entry of a wider array": _every_other_entry,
        "every other row of a longer array": _every_other_row,
    },
    "broadcast": {"broadcast, with a stride of 0": _broadcast},
}
