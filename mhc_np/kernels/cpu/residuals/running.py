"""What the Python sides of `sinkhorn`, `matrix_mixing` and `birkhoff` share."""

import functools
from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Array, DType
from mhc_np.conventions import Convention
from mhc_np.kernels.cpu.residuals.matrices import Form
from mhc_np.kernels.cpu.tokens import over_tokens
from mhc_np.kernels.runtime.threads import run_apart
from mhc_np.kernels.sinkhorn.rules import Rules, rules_of
from mhc_np.kernels.sinkhorn.steps import Scale
from mhc_np.layout import Layout

EXP_WORK = 8  # iterations that take as long as exp
_MOST_ITERATIONS = 2**60  # kernels count the stages in 64 bits
_LONG_WORK = 2**28  # a chunk of more may keep Ctrl-C waiting for a second
_NEVER_HALT = np.zeros(1, np.uint8)


def run_haltably(
    run: Callable[..., bool], form: Form, work: int, least: int, *arrays: Array
) -> bool:
    """Call ``run(halt, *arrays)`` on chunks of matrices. Returns True if any call does.

    Each matrix is that much `work`, in entries × iterations, and a chunk has at `least` so much.
    Long chunks run on another thread, and Ctrl-C sets the flag `halt`, which their kernels watch.
    """
    chunk = (least // (work * form.abreast) + 1) * form.abreast
    if chunk * work <= _LONG_WORK:
        return over_tokens(functools.partial(run, _NEVER_HALT), chunk, *arrays)
    halt = np.zeros_like(_NEVER_HALT)

    def task() -> bool:
        return over_tokens(lambda *parts: halt[0] or run(halt, *parts), chunk, *arrays)

    try:
        return run_apart(task)
    finally:
        halt[0] = 1


def rules_for_factors(convention: Convention) -> Rules:
    if convention.iterations > _MOST_ITERATIONS:
        raise ValueError(f"iterations: expected at most 2**60, got {convention.iterations}")
    return rules_of(convention)


def where_marked(redo: Array, *arrays: Array) -> tuple[Array, ...]:
    """The indices of the matrices that are to be redone, and then those matrices of each array."""
    marked = np.flatnonzero(redo)
    return marked, *(array[marked] for array in arrays)


def matrices_in(z: Array, layout: Layout) -> Array:
    """Copy the res logits out of a layer's, as (tokens, n, n)."""
    return np.ascontiguousarray(z[:, layout.res]).reshape(len(z), layout.n, layout.n)


@functools.lru_cache(maxsize=256)
def scale_of(temperature: float, dtype: DType) -> Scale:
    high = float(dtype.type(1 / temperature))
    return high, 1 / temperature - high
