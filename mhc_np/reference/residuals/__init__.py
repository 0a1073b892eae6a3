"""The residual constraints, which turn the res logits into the mixing matrix h_res.

Each name in `conventions.RESIDUALS` is a module here, with the functions of `Residual`. Read
`unconstrained` for the simplest, then `sinkhorn`, which is the paper's. `identity`, `permutations`
and `birkhoff` are alternatives to it, and `user_defined` wraps a user's object.
"""

import contextlib
import functools
import importlib
from typing import Protocol

from mhc_np.arrays import Array
from mhc_np.conventions import Convention, built_in_residual, cached_per_convention
from mhc_np.layout import Layout
from mhc_np.reference import Step
from mhc_np.reference.residuals.user_defined import UserDefined

_MOST_STREAMS = 4096  # ends the search for an n, which a long array would otherwise make slow


class Residual(Protocol):
    """The functions of a residual constraint.

    A user's object has the same methods without `convention`, and may leave out `initial_logits`.
    """

    def logit_count(self, n: int) -> int:
        """k, the number of res logits. Raises ValueError for an n that it cannot take."""

    def forward(self, z_res: Array, n: int, convention: Convention) -> Array:
        """Turn (tokens, k) logits into h_res, a new (tokens, n, n) array of the same type."""

    def backward(self, grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
        """The gradient of z_res, from that of h_res."""

    def initial_logits(self, h_res: Array) -> Array:
        """The (k,) logits that give about this h_res, which is a multiple of I plus a constant."""


def residual_of(convention: Convention) -> Residual:
    residual = convention.residual
    return _built_in(residual) if isinstance(residual, str) else UserDefined(residual)


def residual(z_res: Array, n: int, convention: Convention) -> Array:
    return residual_of(convention).forward(z_res, n, convention)


def residual_backward(grad: Array, z_res: Array, n: int, convention: Convention) -> Array:
    return residual_of(convention).backward(grad, z_res, n, convention)


def layout_of(n: int, convention: Convention) -> Layout:
    """The layout of a layer's logits, for n streams and the convention's residual constraint."""
    return _layout_of(convention, n)


@cached_per_convention
def _layout_of(convention: Convention, n: int) -> Layout:
    return Layout.of_layer(n, residual_of(convention).logit_count(n))


def layouts_with(logits: int, convention: Convention) -> list[Layout]:
    """Every layout that has `logits` logits in all. A user's constraint may allow several n."""
    if built_in_residual(convention):
        return _cached_layouts(logits, convention)
    return _search_layouts(logits, convention)


def _search_layouts(logits: int, convention: Convention) -> list[Layout]:
    found = []
    for n in range(1, min(logits // 2, _MOST_STREAMS) + 1):
        with contextlib.suppress(ValueError):  # the constraint does not take this n
            if (layout := layout_of(n, convention)).logits == logits:
                found.append(layout)
    return found


_cached_layouts = functools.lru_cache(maxsize=256)(_search_layouts)


@functools.cache
def _built_in(name: str) -> Residual:
    return importlib.import_module(f"{__name__}.{name}")


RESIDUAL = Step(("z_res",), "h_res", residual, residual_backward)
