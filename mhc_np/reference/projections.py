"""Projections of logits onto weights, each with its backward pass. All take float64.

`softmax`, `simplex` and `identity_preserving` work along the last axis, on
s = logits / temperature.
"""

import numpy as np

from mhc_np.arrays import Array


def project(logits: Array, epsilon: float | None, temperature: float, method: str) -> Array:
    """`project_identity_preserving` or, with no `epsilon`, `project_simplex`."""
    if epsilon is not None:
        return identity_preserving(logits, epsilon, temperature, method)
    return softmax(logits, temperature) if method == "softmax" else simplex(logits, temperature)


def project_backward(
    grad: Array, logits: Array, epsilon: float | None, temperature: float, method: str
) -> Array:
    if epsilon is not None:
        return identity_preserving_backward(grad, logits, epsilon, temperature, method)
    if method == "softmax":
        return softmax_backward(grad, logits, temperature)
    return simplex_backward(grad, logits, temperature)[0]


def softmax(logits: Array, temperature: float) -> Array:
    e = np.exp(_shifted(logits, temperature))
    return e / e.sum(-1, keepdims=True)


def softmax_backward(grad: Array, logits: Array, temperature: float) -> Array:
    p = softmax(logits, temperature)
    return p * (grad - (grad * p).sum(-1, keepdims=True)) / temperature


def simplex(logits: Array, temperature: float, budget: Array | float = 1.0) -> Array:
    """The point nearest to s with entries >= 0 that sum to `budget`: max(s − threshold, 0)."""
    s = _shifted(logits, temperature)
    # The threshold that would spend the budget on the k largest entries is highest at the right k.
    totals = np.sort(s, axis=-1)[..., ::-1].cumsum(-1)
    threshold = ((totals - budget) / np.arange(1, s.shape[-1] + 1)).max(-1, keepdims=True)
    return np.maximum(s - threshold, 0)


def simplex_backward(
    grad: Array, logits: Array, temperature: float, budget: Array | float = 1.0
) -> tuple[Array, Array]:
    """The gradients of the logits and of the budget. An entry with no weight gets none.

    On the support, the weights are s minus its mean there, plus budget / size. So the mean of
    `grad` there is the budget's gradient, and what is left of `grad` is that of s.
    """
    weights = simplex(logits, temperature, budget)
    support = weights > 0
    size = np.maximum(support.sum(-1, keepdims=True), 1)
    mean = np.where(support, grad, 0).sum(-1, keepdims=True) / size
    grad_logits = np.where(support, grad - mean, 0) / temperature
    return np.where(np.isnan(weights), np.nan, grad_logits), mean


def identity_preserving(logits: Array, epsilon: float, temperature: float, method: str) -> Array:
    """Weights that sum to 1, of which the last is at least `epsilon`."""
    if method == "softmax":
        weights = (1 - epsilon) * softmax(logits, temperature)
        weights[..., -1] += epsilon
        return weights

    last = np.clip(_unclamped_last(logits, temperature, method), epsilon, 1)
    alone, older = _older_entries(logits)
    last = np.where(alone, 1, last)
    weights = np.concatenate([simplex(older, temperature, 1 - last), last], axis=-1)
    return _nan_if_invalid(weights[..., -logits.shape[-1] :], logits)


def identity_preserving_backward(
    grad: Array, logits: Array, epsilon: float, temperature: float, method: str
) -> Array:
    if method == "softmax":
        return (1 - epsilon) * softmax_backward(grad, logits, temperature)
    if logits.shape[-1] == 1:
        return _nan_if_invalid(np.zeros_like(logits), logits)

    unclamped = _unclamped_last(logits, temperature, method)
    alone, older = _older_entries(logits)
    budget = np.where(alone, 0, 1 - np.clip(unclamped, epsilon, 1))
    grad_older, grad_budget = simplex_backward(grad[..., :-1], older, temperature, budget)
    free = (epsilon < unclamped) & (unclamped < 1) & ~alone
    grad_last = np.where(free, grad[..., -1:] - grad_budget, 0) / temperature
    grad_logits = np.concatenate([grad_older, grad_last], axis=-1)
    if method == "euclidean":  # above the floor, it is the plain projection
        grad_logits = np.where(free, simplex_backward(grad, logits, temperature)[0], grad_logits)
    return _nan_if_invalid(grad_logits, logits)


def _shifted(logits: Array, temperature: float) -> Array:
    """s minus its maximum, which changes no projection and keeps large logits' differences."""
    return (logits - logits.max(-1, keepdims=True)) / temperature


def _unclamped_last(logits: Array, temperature: float, method: str) -> Array:
    """The weight that the last entry would get if it were not clamped to [epsilon, 1]."""
    s = logits / temperature if method == "clamp" else simplex(logits, temperature)
    return s[..., -1:]


def _older_entries(logits: Array) -> tuple[Array, Array]:
    """Return `alone`, true where all entries but the last are masked, and those entries.

    Where `alone` is true they are replaced by zeros, which can be projected.
    """
    older = logits[..., :-1] if logits.shape[-1] > 1 else np.full_like(logits, -np.inf)
    alone = (older == -np.inf).all(-1, keepdims=True)
    return alone, np.where(alone, 0, older)


def _nan_if_invalid(values: Array, logits: Array) -> Array:
    """Replace by NaN each row of `values` whose logits include NaN or +inf."""
    return np.where((logits < np.inf).all(-1, keepdims=True), values, np.nan)
