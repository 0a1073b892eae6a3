"""The gradient of Sinkhorn's limit, which some ports give in place of that of the iterations."""

import numpy as np

from mhc_np.arrays import Array
from mhc_np.conventions import Convention
from mhc_np.reference.residuals import sinkhorn as reference
from mhc_np.reference.residuals.birkhoff import birkhoff_backward
from mhc_np.reference.residuals.sinkhorn import MATRIX
from mhc_np.verify.bounds.probing import Backward

# All but the first apply the limit's formula, P ⊙ (grad − a1ᵀ − 1bᵀ), to the matrix that the
# iterations reached. They differ in how they find a and b.
LIMIT_SOLVERS = "at the limit", "solved", "solved with sums of 1", "by as many sweeps"
_SINGULAR = 1e-9  # a and b are determined only up to a constant

# A token's doubt is how far P's sums are from 1, times the condition of the system for a and b.
# Up to this doubt, those solvers and conjugate gradients agree within so many times the doubt.
_MOST_DOUBT, _DOUBTS_ALLOWED = 3e-5, 100
_ANY_FINITE = 1e6  # with more doubt they differ by up to 1e5 times the gradient
_ROUNDINGS_OF_P = 16  # that a port's own P may have gone through


def limit_gradient(solver: str, convention: Convention) -> Backward:
    """A backward pass that differentiates Sinkhorn's limit, by one of `LIMIT_SOLVERS`."""

    def backward(grad: Array, z: Array) -> Array:
        grad, z = np.broadcast_arrays(grad, z)
        n = z.shape[-1]
        if solver == "at the limit":
            return birkhoff_backward(grad.reshape(-1, n, n), z.reshape(-1, n, n)).reshape(z.shape)
        p = np.nan_to_num(reference.sinkhorn(z, convention))
        by_row, by_column = (grad * p).sum(-1)[..., None], (grad * p).sum(-2)[..., None]
        if solver == "by as many sweeps":
            b = np.zeros_like(by_column)
            for _ in range(convention.iterations):
                a = by_row - p @ b
                b = by_column - p.mT @ a
        else:
            rows, columns = (
                np.eye(n) * (p.sum(axis)[..., None] if solver == "solved" else 1)
                for axis in (-1, -2)
            )
            rows, columns = np.broadcast_arrays(rows, columns, p)[:2]
            system = np.block([[rows, p], [p.mT, columns]])
            solution = np.linalg.pinv(system, _SINGULAR) @ np.concatenate([by_row, by_column], -2)
            a, b = solution[..., :n, :], solution[..., n:, :]
        return p * (grad - a - b.mT)

    return backward


def solver_error(
    grad: Array, z: Array, convention: Convention, unit: float, unit_of_p: float
) -> Array:
    """Bound how far an honest solver's gradient may be from that of the solver "solved".

    `unit` is the relative error of its arithmetic, and `unit_of_p` that of the type in which it
    stored P. Where P has not converged, the bound lets nearly any finite value pass.
    """
    p = np.nan_to_num(reference.sinkhorn(z, convention))
    sums = np.concatenate([p.sum(-1), p.sum(-2)], -1)
    singular_values = np.linalg.svd(p, compute_uv=False)
    gap = singular_values[:, 0] - singular_values[:, 1:2].sum(1)
    doubt = (np.abs(sums - 1).max(1) + _ROUNDINGS_OF_P * unit) / gap
    is_sharp = doubt <= _MOST_DOUBT

    relative = _DOUBTS_ALLOWED * doubt + _ROUNDINGS_OF_P * unit_of_p / gap
    error = np.where(is_sharp[:, None, None], relative[:, None, None] * p, _ANY_FINITE)
    error *= np.abs(grad).max(MATRIX, keepdims=True)
    if convention.eps and is_sharp.any():  # which moves the limit, and a port may leave that out
        exact, solved = (
            limit_gradient(solver, convention)(grad[is_sharp], z[is_sharp])
            for solver in LIMIT_SOLVERS[:2]
        )
        error[is_sharp] += np.abs(exact - solved)
    return error
