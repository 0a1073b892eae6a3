"""Terms of the streams' gradient, kept as factors until they are added up."""

import functools
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, DType


class Mixed(NamedTuple):
    """weights @ rows for each token, of shapes (tokens, n, k) and (tokens, k, C)."""

    weights: Array
    rows: Array

    @staticmethod
    @functools.cache
    def nothing(weights_type: DType, rows_type: DType) -> "Mixed":
        """A sum of no terms, for a kernel that expects one more."""
        return Mixed(np.empty((0, 0, 0), weights_type), np.empty((0, 0, 0), rows_type))


class Projected(NamedTuple):
    """(grad_mixes @ weight + factors[:, 0] · v) · factors[:, 1]: the path through the logits."""

    grad_mixes: Array
    weight: Array
    factors: Array
