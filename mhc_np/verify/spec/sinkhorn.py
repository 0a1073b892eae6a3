"""Sinkhorn's forward and backward pass for a variant, and the gradient of Sinkhorn's limit.

Most mistakes are only another `Convention`, which the reference runs. The others are written here.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.conventions import Convention, entry_eps
from mhc_np.reference.gates import sigmoid
from mhc_np.reference.residuals import sinkhorn as reference
from mhc_np.reference.residuals.birkhoff import birkhoff_backward
from mhc_np.reference.residuals.sinkhorn import COLUMN, MATRIX, ROW, first_axis_as_rows
from mhc_np.verify.bounds.probing import tokens_innermost

_MOST_CACHED_VALUES = 2**12  # enough for the samples of a diagnosis, and keeps the cache small
_FIELDS = "iterations", "first", "start", "guard", "eps"  # of a convention, that Sinkhorn reads


@dataclass(frozen=True)
class Passes:
    """Sinkhorn by a convention, with the deviations that no field of a convention holds."""

    convention: Convention = field(default_factory=Convention)
    half_steps: int | None = None  # the count of normalisations, if not two for each iteration
    sigmoid_start: bool = False
    # Of the backward pass alone.
    backward_iterations: int | None = None
    softmax_with_eps: bool = False
    limit_solver: str | None = None  # one of LIMIT_SOLVERS

    def forward(self, z: Array) -> Array:
        convention = self.convention
        if self.half_steps or self.sigmoid_start:
            log_p, _ = self._iterate(first_axis_as_rows(tokens_innermost(z), convention))
            return first_axis_as_rows(np.exp(log_p), convention)
        if z.size > _MOST_CACHED_VALUES:
            return reference.sinkhorn(tokens_innermost(z), convention)
        settings = tuple(getattr(convention, name) for name in _FIELDS)
        return _cached_sinkhorn(z.tobytes(), z.shape, settings)

    def backward(self, g: Array, z: Array) -> Array:
        convention = self.convention
        if self.limit_solver:
            return limit_gradient(g, z, convention, self.limit_solver)
        if self.backward_iterations:
            convention = replace(convention, iterations=self.backward_iterations)
        g, z = tokens_innermost(g), tokens_innermost(z)  # either may have an axis of probes
        if not (self.half_steps or self.sigmoid_start or self.softmax_with_eps):
            return reference.sinkhorn_backward(g, z, convention)

        z = first_axis_as_rows(z, convention)
        log_p, steps = replace(self, convention=convention)._iterate(z)
        g = first_axis_as_rows(g, convention) * np.exp(log_p)  # the gradient by log p
        for axis, divisor in reversed(steps):
            g = g - divisor.slope * np.exp(log_p) * g.sum(axis, keepdims=True)
            log_p = log_p + np.log(divisor.value)
        if self.sigmoid_start:
            g = g * sigmoid(z) * sigmoid(-z) / np.exp(log_p)
        elif self.softmax_with_eps:
            g = g - np.exp(log_p) * g.sum(ROW, keepdims=True)
        else:
            g = reference.start_backward(g, z, convention)
        return first_axis_as_rows(g, convention)

    def _iterate(self, z: Array) -> tuple[Array, list[tuple[int, reference.Divisor]]]:
        """Run Sinkhorn. Return log p, and each later normalisation's axis and divisor."""
        log_p, steps = reference.start(z, self.convention), []
        if self.sigmoid_start:
            log_p = np.log(sigmoid(z) + entry_eps(self.convention))
        for step in range(1, self.half_steps or 2 * self.convention.iterations):
            axis = COLUMN if step % 2 else ROW
            log_p, divisor = reference.normalise(log_p, axis, self.convention)
            steps.append((axis, divisor))
        return log_p, steps


@functools.lru_cache(maxsize=256)
def _cached_sinkhorn(data: bytes, shape: Shape, settings: tuple[Any, ...]) -> Array:
    """Run Sinkhorn with a cache: a diagnosis tries hundreds of variants that leave it alone."""
    convention = Convention(**dict(zip(_FIELDS, settings, strict=True)))
    return reference.sinkhorn(tokens_innermost(np.frombuffer(data).reshape(shape)), convention)


# All but the first apply the limit's formula, P ⊙ (grad − a1ᵀ − 1bᵀ), to the matrix that the
# iterations reached. They differ in how they find a and b.
LIMIT_SOLVERS = "at the limit", "solved", "solved with sums of 1", "by as many sweeps"
_SINGULAR = 1e-9  # a and b are determined only up to a constant

# A token's solve error is how far P's sums are from 1, times the condition of the system for a and
# b. Up to this one, those solvers and conjugate gradients in float32 agree within so many times it.
_MOST_SOLVE_ERROR, _SOLVE_ERRORS_ALLOWED = 3e-5, 100
_ANY_FINITE = 1e6  # beyond it they differ by up to 1e5 times the gradient
_ROUNDINGS_OF_P = 16  # that a port's own P may have gone through


def limit_gradient(grad: Array, z: Array, convention: Convention, solver: str) -> Array:
    """The backward pass that differentiates Sinkhorn's limit, by one of `LIMIT_SOLVERS`."""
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
        sums = (p.sum(axis)[..., None] if solver == "solved" else p**0 for axis in (-1, -2))
        rows, columns = (np.eye(n) * total for total in sums)
        system = np.block([[rows, p], [p.mT, columns]])
        solution = np.linalg.pinv(system, _SINGULAR) @ np.concatenate([by_row, by_column], -2)
        a, b = solution[..., :n, :], solution[..., n:, :]
    return p * (grad - a - b.mT)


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
    solve_error = (np.abs(sums - 1).max(1) + _ROUNDINGS_OF_P * unit) / gap
    is_sharp = solve_error <= _MOST_SOLVE_ERROR

    relative = _SOLVE_ERRORS_ALLOWED * solve_error + _ROUNDINGS_OF_P * unit_of_p / gap
    error = np.where(is_sharp[:, None, None], relative[:, None, None] * p, _ANY_FINITE)
    error *= np.abs(grad).max(MATRIX, keepdims=True)
    if convention.eps and is_sharp.any():  # which moves the limit, and a port may leave that out
        solve = functools.partial(limit_gradient, grad[is_sharp], z[is_sharp], convention)
        error[is_sharp] += np.abs(solve("at the limit") - solve("solved"))
    return error
