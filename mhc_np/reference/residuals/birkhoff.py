"""The limit of Sinkhorn's iteration, whose rows and columns all sum to 1, by Newton's method.

P is the row softmax of s + β, with one β for each column. β minimises the convex function
Σ_i logsumexp_j(s_ij + β_j) − Σ β. With c for P's column sums, its gradient is c − 1, and its
Hessian is Δ = diag(c) − PᵀP.
"""

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.conventions import Convention
from mhc_np.reference import assignment, float_range
from mhc_np.reference.residuals.sinkhorn import COLUMN, ROW

# With a logit this far below its row's and column's largest, Newton's method may need many steps,
# so the matrix gets a better start from `assignment`.
_WIDE_RANGE = 30.0
_MOST_STEPS = 200  # a matrix that has not converged by then is NaN
_LONGEST_STEP = 16.0  # where the objective is flat, damping keeps a step of β to about n times this
_MOST_HALVINGS = 40  # ends the line search, once the step has shrunk to 1e-12 of its length
ROUNDING = 4 * np.finfo(np.float64).eps  # the rounding error allowed for each term of a sum
COST_IN_STEPS = 80  # the limit takes about as long as this many of Sinkhorn's normalisations


def birkhoff(s: Array) -> Array:
    """Sinkhorn's limit for (tokens, n, n) float64 logits. A matrix that has no solution is NaN."""
    n = s.shape[-1]
    result, tolerance = np.full(s.shape, np.nan), ROUNDING * n
    log_p, unsolved = float_range.shift_rows_then_columns(s), np.arange(len(s))
    if (wide := (log_p < -_WIDE_RANGE).any((ROW, COLUMN))).any():
        log_p[wide] = assignment.balance(log_p[wide])
    for _ in range(_MOST_STEPS):
        log_p = _log_softmax(log_p)
        p = np.exp(log_p)
        excess = _sum(p, COLUMN) - 1
        error = np.abs(excess).max(-1)
        result[unsolved[error <= tolerance]] = p[error <= tolerance]

        unconverged = error > tolerance  # which drops NaN too
        if not unconverged.any():
            break
        unsolved, log_p, p, excess, error = (
            array[unconverged] for array in (unsolved, log_p, p, excess, error)
        )
        damping = np.maximum(error / (n * _LONGEST_STEP), tolerance)
        step = _solve_hessian(p, -excess, damping)
        log_p += _line_search(step, p, excess)[:, None, :]
    return result


def birkhoff_backward(grad: Array, s: Array) -> Array:
    """The gradient of s, by implicit differentiation at the limit.

    A change of s shifts the rows and columns so that all sums stay 1. Transposed, that makes the
    gradient P · (grad − a_i − w_j), with the a and w for which its rows and columns sum to 0.
    """
    p = birkhoff(s)
    by_row = _sum(grad * p, ROW)
    unbalanced = _sum(p * (grad - by_row[:, :, None]), COLUMN)
    w = _solve_hessian(p, unbalanced, damping=np.full(len(p), ROUNDING * s.shape[-1]))
    a = by_row - _sum(p * w[:, None, :], ROW)
    return p * (grad - a[:, :, None] - w[:, None, :])


@quiet
def tempered(z: Array, temperature: float) -> Array:
    """`birkhoff` of z / temperature, computed in float64 and returned in the type of z."""
    return birkhoff(z.astype(np.float64) / temperature).astype(z.dtype)


@quiet
def tempered_backward(grad: Array, z: Array, temperature: float) -> Array:
    grad_s = birkhoff_backward(grad.astype(np.float64), z.astype(np.float64) / temperature)
    return (grad_s / temperature).astype(z.dtype)


def _solve_hessian(p: Array, right_side: Array, damping: Array) -> Array:
    """Solve (Δ + damping · I) w = right_side, for Δ = diag(Pᵀ1) − PᵀP.

    Δ's rows sum to 0, so its diagonal is taken from the other entries, with no cancellation. It is
    singular, and close to a permutation it is so in many directions. The damping moves only those
    parts of w: a constant, and the parts that act on entries of P too small to matter.
    """
    identity = np.eye(p.shape[-1])
    coupling = np.nan_to_num(p.mT @ p) * (1 - identity)
    hessian = identity * (_sum(coupling, ROW) + damping[:, None])[:, :, None] - coupling
    return np.linalg.solve(hessian, right_side[:, :, None])[:, :, 0]


def _line_search(step: Array, p: Array, excess: Array) -> Array:
    """Halve each step until the objective falls by a quarter of what its slope promises."""
    for _ in range(_MOST_HALVINGS):
        # From P, and not as a difference of two values, so that a small change keeps its digits.
        by_row = np.log1p(_sum(p * np.expm1(step)[:, None, :], ROW))
        change = _sum(by_row - step, ROW)
        allowed = _sum(excess * step / 4 + ROUNDING * np.abs(step), ROW)
        too_long = ~(np.isfinite(change) & (change <= allowed))
        if not too_long.any():
            break
        step[too_long] /= 2
    return step


def _log_softmax(s: Array) -> Array:
    shifted = s - s.max(ROW, keepdims=True)
    return shifted - np.log(_sum(np.exp(shifted), ROW))[:, :, None]


def _sum(array: Array, axis: int) -> Array:
    """Sum along `axis`, in an order that does not depend on the number of tokens."""
    return np.ascontiguousarray(np.moveaxis(array, axis, -1)).sum(-1)


# The limit as a residual constraint.


def logit_count(n: int) -> int:
    return n * n


def forward(z_res: Array, n: int, convention: Convention) -> Array:
    return tempered(z_res.reshape(len(z_res), n, n), 1.0)


def backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return tempered_backward(grad, z_res.reshape(grad.shape), 1.0).reshape(z_res.shape)


def initial_logits(h_res: Array) -> Array:
    return np.log(h_res).ravel()
