"""A tensor that is too large to copy to the host, so that it is compared where it lies."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mhc_np.arrays import Array

Tensor = Any


class OnDevice:
    """Gives the tokens that are asked for as a NumPy array. They are on the first axis."""

    def __init__(
        self,
        tensor: Tensor,
        take: Callable[[Tensor, Array], Tensor],
        on_host: Callable[[Tensor], Array],
    ) -> None:
        self._tensor, self._take, self._on_host = tensor, take, on_host
        self.shape, self.dtype = tuple(tensor.shape), self[np.arange(1)].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, tokens: Array) -> Array:
        return self._on_host(self._take(self._tensor, tokens))

    def differ(self, tokens: Array, model: int) -> Array:
        """For each of the tokens, whether any of its values is not that of the token `model`."""
        copies, wanted = (self._take(self._tensor, at) for at in (tokens, np.array([model])))
        return self._on_host((copies != wanted).reshape(len(tokens), -1).any(1) * 1.0) != 0
