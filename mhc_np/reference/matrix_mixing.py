"""The projection onto weights that mix both channels and states. It takes float64."""

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.conventions import Convention
from mhc_np.reference.float_range import near_zero_for_sinkhorn
from mhc_np.reference.residuals.sinkhorn import sinkhorn, sinkhorn_backward


@quiet
def matrix_mixing(logits: Array, iterations: int, temperature: float) -> Array:
    """Normalise exp of (C, C, H) logits over (input, state) and over (output, state) in turn.

    Neither normalisation changes how a pair of channels splits its weight over the states. So the
    result is that split, which is a softmax, times the Sinkhorn of the pairs' totals.
    """
    log_total, split = _split_over_states(logits / temperature)
    return sinkhorn(log_total, Convention(iterations=iterations))[..., None] * split


@quiet
def matrix_mixing_backward(
    grad: Array, logits: Array, iterations: int, temperature: float
) -> Array:
    log_total, split = _split_over_states(logits / temperature)
    convention = Convention(iterations=iterations)
    grad_pair = (grad * split).sum(-1)
    through_total = sinkhorn_backward(grad_pair, log_total, convention)[..., None]
    through_split = sinkhorn(log_total, convention)[..., None] * (grad - grad_pair[..., None])
    return split * (through_total + through_split) / temperature


def _split_over_states(s: Array) -> tuple[Array, Array]:
    """log Σ_h exp(s), up to shifts that Sinkhorn cancels, and each state's fraction of that sum."""
    top = s.max(-1, keepdims=True)
    e = np.exp(s - np.where(top == -np.inf, 0, top))
    total = e.sum(-1, keepdims=True)
    log_total = near_zero_for_sinkhorn(top[..., 0]) + np.log(total[..., 0])
    return log_total, e / np.where(total == 0, 1, total)
