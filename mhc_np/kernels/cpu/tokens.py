"""Sharing out the tokens of a call among threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.kernels.runtime.threads import get_num_threads, run_in_chunks

CHUNK_VALUES = 2**21  # of the streams, in one thread's turn
_LEAST_VALUES = 2**18


def chunk_of(x: Array, multiple: int = 1) -> int:
    """How many tokens of x make one turn."""
    _, n, width = x.shape
    return (CHUNK_VALUES // (multiple * n * width) + 1) * multiple


def even_chunk(x: Array, multiple: int) -> int:
    """The chunk that gives every thread one turn, if that is enough work to repay waking it."""
    tokens, n, width = x.shape
    least = max(-(-tokens // get_num_threads()), _LEAST_VALUES // (n * width))
    return -(-least // multiple) * multiple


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
