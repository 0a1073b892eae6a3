"""Sharing out the tokens of a call among threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.runtime.threads import get_num_threads, run_in_chunks

CHUNK_VALUES = 2**21  # of the streams: the most in one turn, so that threads finish together
_LEAST_VALUES = 2**18  # that repay waking a thread


def chunk_of(x: Array, multiple: int = 1) -> int:
    """How many tokens of x make one turn: few enough that every thread gets one, if that pays."""
    tokens, n, width = x.shape
    if x.size <= _LEAST_VALUES:
        return tokens
    values = min(max(x.size // get_num_threads(), _LEAST_VALUES), CHUNK_VALUES)
    return -(-values // (multiple * n * width)) * multiple


def over_tokens(work: Callable[..., object], chunk: int, *args: Any) -> bool:
    """Call ``work(*args)`` on `chunk` tokens of every array at a time. Did any return True?"""
    if len(args[0]) <= chunk:
        return bool(work(*args))
    results = []
    run_in_chunks(lambda *part: results.append(work(*cut(args, *part))), len(args[0]), chunk)
    return any(results)


def cut(tree: Any, start: int, stop: int) -> Any:
    """Those tokens of an array, or of each array in a tuple."""
    if isinstance(tree, np.ndarray):
        return tree[start:stop]
    if not isinstance(tree, tuple):
        return tree
    return tuple.__new__(type(tree), [cut(branch, start, stop) for branch in tree])
