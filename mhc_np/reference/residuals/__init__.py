"""The residual constraints: the ways from the res logits to the mixing matrix h_res.

Each name in `conventions.RESIDUALS` is a module here, with the functions of `Residual`.
"""

import contextlib
import functools
import importlib
from typing import Protocol

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, built_in_residual, remembered
from mhc_np.layout import Layout
from mhc_np.reference.residuals.users_own import UsersOwn
from mhc_np.reference.step import Step

_MOST_STREAMS = 4096  # that a number of logits is taken to mean


class Residual(Protocol):
    """A user's object has these without the convention, and may leave out `initial_logits`."""

    def logit_count(self, n: int) -> int:
        """k, the number of res logits. Raises ValueError for an n that it cannot take."""

    def forward(self, z_res: Array, n: int, convention: Convention) -> Array:
        """From (tokens, k) to a new array (tokens, n, n) of the same type."""

    def backward(self, grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
        """The gradient of z_res, from that of h_res."""

    def initial_logits(self, h_res: Array) -> Array:
        """(k,) logits that give about this matrix, which is a·I plus a constant."""


def residual_of(convention: Convention) -> Residual:
    residual = convention.residual
    return _built_in(residual) if isinstance(residual, str) else UsersOwn(residual)


def residual(z_res: Array, n: int, convention: Convention) -> Array:
    return residual_of(convention).forward(z_res, n, convention)


def residual_backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return residual_of(convention).backward(grad, z_res, n, convention)


def layout_of(n: int, convention: Convention) -> Layout:
    return _layout_of(convention, n)


@remembered
def _layout_of(convention: Convention, n: int) -> Layout:
    return Layout.of_layer(n, residual_of(convention).logit_count(n))


def layouts_with(logits: int, convention: Convention) -> list[Layout]:
    """Those of each n that has that many logits."""
    if built_in_residual(convention):
        return _remembered_layouts(logits, convention)
    return _search_layouts(logits, convention)


def _search_layouts(logits: int, convention: Convention) -> list[Layout]:
    found = []
    for n in range(1, min(logits // 2, _MOST_STREAMS) + 1):
        with contextlib.suppress(ValueError):  # the constraint does not take this n
            if (layout := layout_of(n, convention)).logits == logits:
                found.append(layout)
    return found


_remembered_layouts = functools.lru_cache(maxsize=256)(_search_layouts)


@functools.cache
def _built_in(name: str) -> Residual:
    return importlib.import_module(f"{__name__}.{name}")


RESIDUAL = Step(("z_res",), "h_res", residual, residual_backward)
