"""The same values, laid out in other ways."""

import numpy as np


def strided(array):
    larger = np.zeros([2 * size for size in array.shape], array.dtype)
    view = larger[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def other_byte_order(array):
    return array.astype(array.dtype.newbyteorder())


LAYOUTS = [strided, read_only, unaligned, other_byte_order, np.asfortranarray]
