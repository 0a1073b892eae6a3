"""Faults that wrap an honest NumPy port: on sizes, on values and on the way it is called."""

import numpy as np


def on_result(change):
    """`change(result, *inputs)` for each result of the port."""

    def wrap(fn):
        def port(*args):
            results = fn(*args)
            if isinstance(results, tuple):
                return tuple(change(result, *args).astype(result.dtype) for result in results)
            return change(results, *args).astype(results.dtype)

        return port

    return wrap


def on_input(position, change):
    def wrap(fn):
        def port(*args):
            changed = change(args[position]).astype(args[position].dtype)
            return fn(*args[:position], changed, *args[position + 1 :])

        return port

    return wrap


def where_size(condition, change=lambda result: 1.5 * result):
    """`condition(tokens, n, width)`, of the first input."""
    return on_result(lambda result, x, *_: change(result) if condition(*x.shape) else result)


def zero_from(start, axis=0):
    def change(result, *_):
        np.moveaxis(result, axis, 0)[start:] = 0
        return result

    return on_result(change)


def one_buffer():
    buffers = {}

    def change(result, *_):
        buffer = buffers.setdefault(result.shape, np.empty_like(result))
        buffer[...] = result
        return buffer

    return lambda fn: lambda *args: change(fn(*args))


def caching(position, key):
    """A converted copy of an input is kept under `key(input)`."""

    def wrap(fn):
        kept = {}
        return on_input(position, lambda a: kept.setdefault(key(a), (a, a.copy()))[1])(fn)

    return wrap


def ignoring_strides(position):
    def as_if_contiguous(array):
        strides = np.empty(array.shape, array.dtype).strides
        return np.lib.stride_tricks.as_strided(array, array.shape, strides)

    return on_input(position, as_if_contiguous)
