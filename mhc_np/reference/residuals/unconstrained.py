"""h_res = z_res: mHC's layer with no constraint on h_res. A mask of −inf gives a weight of 0."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention


def logit_count(n: int) -> int:
    return n * n


def forward(z_res: Array, n: int, convention: Convention) -> Array:
    return np.where(z_res == -np.inf, 0, z_res).reshape(len(z_res), n, n)


def backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return np.where(z_res == -np.inf, 0, grad.reshape(z_res.shape))


def initial_logits(h_res: Array) -> Array:
    return h_res.ravel()
