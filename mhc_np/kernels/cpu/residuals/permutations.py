"""The kernels for a mixture of permutations. They work a token at a time, in float64.

Row i of permutation k has its 1 in the column ``table[k, i]``.
"""

import math

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.runtime.threads import run_in_chunks
from mhc_np.layout import Layout
from mhc_np.reference.residuals.permutations import columns

_CHUNK_LOGITS = 2**14  # about 0.1 ms of work, which repays waking a thread


def forward(z: Array, layout: Layout, convention: Convention) -> Array:
    n, table = layout.n, columns(layout.n)
    out = np.empty((len(z), n, n), z.dtype)

    def work(start: int, stop: int) -> None:
        scratch = np.empty(len(table)), np.empty((n, n))
        _forward(out, *scratch, z, layout.res.start, table, start, stop)

    run_in_chunks(work, len(z), _CHUNK_LOGITS // len(table) + 1)
    return out


def backward(grad: Array, z: Array, layout: Layout, convention: Convention) -> Array:
    grad_z, table = np.empty_like(z), columns(layout.n)

    def work(start: int, stop: int) -> None:
        scratch = np.empty(len(table)), np.empty(len(table))
        _backward(grad_z, *scratch, grad, z, layout.res.start, table, start, stop)

    run_in_chunks(work, len(z), _CHUNK_LOGITS // len(table) + 1)
    return grad_z


@Kernel
def _forward(
    out: Array,
    weights: Array,
    matrix: Array,
    z: Array,
    offset: int,
    table: Array,
    start: int,
    stop: int,
) -> None:
    """Write h_res for the tokens from `start` to `stop`. `weights` and `matrix` are scratch."""
    count, n = table.shape
    for t in range(start, stop):
        _softmax(weights, z[t, offset:])
        for i in range(n):
            for j in range(n):
                matrix[i, j] = 0.0
        for k in range(count):
            for i in range(n):
                matrix[i, table[k, i]] += weights[k]
        for i in range(n):
            for j in range(n):
                out[t, i, j] = matrix[i, j]


@Kernel
def _backward(
    grad_z: Array,
    weights: Array,
    grad_weights: Array,
    grad: Array,
    z: Array,
    offset: int,
    table: Array,
    start: int,
    stop: int,
) -> None:
    """Write the res part of `grad_z` for those tokens. Both arrays of weights are scratch."""
    count, n = table.shape
    for t in range(start, stop):
        _softmax(weights, z[t, offset:])
        mean = 0.0
        for k in range(count):
            grad_weights[k] = 0.0
            for i in range(n):
                grad_weights[k] += grad[t, i, table[k, i]]
            mean += weights[k] * grad_weights[k]
        for k in range(count):
            grad_z[t, offset + k] = weights[k] * (grad_weights[k] - mean)


@helper
def _softmax(weights: Array, z: Array) -> None:
    top, total = -math.inf, 0.0
    for k in range(len(z)):
        top = max(top, z[k])
    for k in range(len(z)):
        weights[k] = math.exp(z[k] - top)
        total += weights[k]
    for k in range(len(z)):
        weights[k] /= total
