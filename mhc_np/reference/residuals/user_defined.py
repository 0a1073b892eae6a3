"""A user's residual constraint, with checks on all that it returns."""

from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape, as_float
from mhc_np.checks import check_integer
from mhc_np.conventions import Convention, residual_name


class UserDefined:
    """Adapts a user's object to the protocol `Residual`.

    The object gets copies of the arrays, so that it cannot change what a backward pass still needs.
    """

    def __init__(self, constraint: Any) -> None:
        self.constraint, self.name = constraint, residual_name(constraint)

    def logit_count(self, n: int) -> int:
        try:
            count = self.constraint.logit_count(n)
        except Exception as error:
            raise ValueError(f"{self.name}.logit_count({n}) raised {error!r}") from error
        return check_integer(f"{self.name}.logit_count({n})", count, minimum=0)

    def forward(self, z_res: Array, n: int, convention: Convention) -> Array:
        shape = len(z_res), n, n
        if not len(z_res):
            return np.zeros(shape, z_res.dtype)
        return self._checked("forward", self.constraint.forward(z_res.copy(), n), shape, z_res)

    def backward(self, grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
        if not z_res.size:
            return np.zeros_like(z_res)
        result = self.constraint.backward(grad.copy(), z_res.copy(), n)
        return self._checked("backward", result, z_res.shape, z_res)

    def initial_logits(self, h_res: Array) -> Array:
        """The object's initial logits, or zeros if it has no method of this name."""
        count = self.logit_count(len(h_res))
        if not callable(getattr(self.constraint, "initial_logits", None)):
            return np.zeros(count)
        result = self.constraint.initial_logits(h_res.copy())
        logits = self._checked("initial_logits", result, (count,), h_res)
        if not (logits < np.inf).all():
            raise ValueError(f"{self.name}.initial_logits: expected no NaN or +inf, got {logits}")
        return logits

    def _checked(self, method: str, result: Any, shape: Shape, like: Array) -> Array:
        array = as_float(f"{self.name}.{method}", result)
        if array.shape != shape:
            raise ValueError(
                f"{self.name}.{method}: expected a result of shape {shape}, got {array.shape}"
            )
        return array.astype(like.dtype)
