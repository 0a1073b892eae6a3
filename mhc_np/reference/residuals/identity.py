"""h_res = I: the streams do not mix, and there are no res logits."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention


def logit_count(n: int) -> int:
    return 0


def forward(z_res: Array, n: int, convention: Convention) -> Array:
    return np.tile(np.eye(n, dtype=z_res.dtype), (len(z_res), 1, 1))


def backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return np.zeros_like(z_res)


def initial_logits(h_res: Array) -> Array:
    return np.zeros(0)
