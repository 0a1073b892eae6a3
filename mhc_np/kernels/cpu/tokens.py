"""Shares out the tokens of a call among threads, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.runtime.threads import free_threads, run_in_chunks

CHUNK_VALUES = 2**21  # of the streams: the most in a chunk, so that threads finish together
_LEAST_VALUES = 2**18  # the least in a chunk: fewer do not repay waking a thread


def chunk_of(x: Array, multiple: int = 1) -> int:
    """The number of tokens of x in a chunk: few enough that every thread gets one, if that pays.

    Unless x is small enough to be one chunk, the number is rounded up to a `multiple`.
    """
    tokens, n, width = x.shape
    if x.size <= _LEAST_VALUES:
        return tokens
    values = min(max(x.size // free_threads(), _LEAST_VALUES), CHUNK_VALUES)
    return -(-values // (multiple * n * width)) * multiple


def over_tokens(work: Callable[..., object], chunk: int, *args: Any) -> bool:
    """Call ``work(*args)`` on `chunk` tokens of every array at a time, on several threads.

    Returns True if any of the calls returned a true value.
    """
    if len(args[0]) <= chunk:
        return bool(work(*args))
    results = []
    run_in_chunks(lambda *part: results.append(work(*cut(args, *part))), len(args[0]), chunk)
    return any(results)


def cut(tree: Any, start: int, stop: int) -> Any:
    """Slice those tokens from an array, or from each array in nested tuples. Other values stay."""
    if isinstance(tree, np.ndarray):
        return tree[start:stop]
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [cut(branch, start, stop) for branch in tree])
