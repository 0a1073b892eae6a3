"""h_res = Σ_k softmax(z_res)_k · P_k, over all n! permutation matrices, as in mHC-lite.

Any such mixture is exactly doubly stochastic, with no iteration.
"""

import functools
import itertools
import math

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.reference.projections import softmax, softmax_backward

MOST_STREAMS = 8  # 40,320 logits. At n = 9 and C = 4096, one layer's weight would take 53 GB.


def logit_count(n: int) -> int:
    if n > MOST_STREAMS:
        raise ValueError(
            f"convention: the residual 'permutations' has n! logits, so it expects at most "
            f"{MOST_STREAMS} streams, got {n}"
        )
    return math.factorial(n)


def forward(z_res: Array, n: int, convention: Convention) -> Array:
    weights = softmax(z_res.astype(np.float64), temperature=1)
    return (weights @ matrices(n)).reshape(len(z_res), n, n).astype(z_res.dtype)


def backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    grad_weights = grad.reshape(len(grad), n * n) @ matrices(n).T
    grad_z = softmax_backward(grad_weights, z_res.astype(np.float64), temperature=1)
    return grad_z.astype(z_res.dtype)


def initial_logits(h_res: Array) -> Array:
    """The logits of an even mixture, with 1/n in every entry, plus extra weight on P_0 = I."""
    even = len(h_res) * h_res.min()
    weights = np.full(logit_count(len(h_res)), even / logit_count(len(h_res)))
    weights[0] += 1 - even
    return np.log(weights)


@functools.cache
def columns(n: int) -> Array:
    """All permutations as (n!, n), in lexicographic order: P_k[i, columns[k, i]] = 1."""
    return np.array(list(itertools.permutations(range(n))))


@functools.cache
def matrices(n: int) -> Array:
    """All permutation matrices as (n!, n²), each flattened row by row."""
    return np.eye(n)[columns(n)].reshape(-1, n * n)
