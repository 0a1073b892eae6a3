"""The ways in which ports differentiate Sinkhorn's limit, in place of the iterations that ran."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.reference.residuals.birkhoff import birkhoff_backward
from mhc_np.reference.residuals.sinkhorn import sinkhorn
from mhc_np.verify.bounds.probing import Backward

# All but the first apply the limit's formula, P ⊙ (grad − a1ᵀ − 1bᵀ), to the matrix that the
# iterations reached. They differ in how they find a and b.
WAYS = "at the limit", "solved", "solved with sums of 1", "by as many sweeps"
_SINGULAR = 1e-9  # a and b are determined only up to a constant


def limit_gradient(way: str, rules: Convention) -> Backward:
    def backward(grad: Array, z: Array) -> Array:
        grad, z = np.broadcast_arrays(grad, z)
        n = z.shape[-1]
        if way == "at the limit":
            return birkhoff_backward(grad.reshape(-1, n, n), z.reshape(-1, n, n)).reshape(z.shape)
        p = np.nan_to_num(sinkhorn(z, rules))
        by_row, by_column = (grad * p).sum(-1)[..., None], (grad * p).sum(-2)[..., None]
        if way == "by as many sweeps":
            b = np.zeros_like(by_column)
            for _ in range(rules.iterations):
                a = by_row - p @ b
                b = by_column - p.mT @ a
        else:
            rows, columns = (
                np.eye(n) * (p.sum(axis)[..., None] if way == "solved" else 1) for axis in (-1, -2)
            )
            rows, columns = np.broadcast_arrays(rows, columns, p)[:2]
            system = np.block([[rows, p], [p.mT, columns]])
            solution = np.linalg.pinv(system, _SINGULAR) @ np.concatenate([by_row, by_column], -2)
            a, b = solution[..., :n, :], solution[..., n:, :]
        return p * (grad - a - b.mT)

    return backward
