"""Sharing out the tokens of a call among threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.runtime.threads import run_in_chunks

CHUNK_VALUES = 2**21  # of the streams, in one thread's turn


def chunk_of(x: Array, multiple: int = 1) -> int:
    """How many tokens of x make one turn."""
    _, n, width = x.shape
    return (CHUNK_VALUES // (multiple * n * width) + 1) * multiple


def over_tokens(work: Callable[..., object], chunk: int, *args: Any) -> None:
    """Call ``work(*args)``, on `chunk` tokens of every array at a time."""
    tokens = len(args[0])
    if tokens <= chunk:
        work(*args)
    else:
        run_in_chunks(lambda start, stop: work(*cut(args, start, stop)), tokens, chunk)


def cut(tree: Any, start: int, stop: int) -> Any:
    """Those tokens of an array, or of each array in a tuple."""
    if isinstance(tree, np.ndarray):
        return tree[start:stop]
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [cut(branch, start, stop) for branch in tree])
