"""`layer` on a few tokens, without the checks that are settled by the streams' shape and type."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, DType, Shape, compute_type, is_float
from mhc_np.backend import Backend, Post, SmallLayer
from mhc_np.conventions import Convention, remembered
from mhc_np.ops.backends import loaded_kernels
from mhc_np.ops.inputs import Streams, are_ready, shapes_of
from mhc_np.reference.residuals import layout_of


class _Plan(NamedTuple):
    small: SmallLayer
    shape: Shape  # with one token axis
    u_shape: Shape  # as the user sees it
    parameter_shapes: list[Shape]
    compute_type: DType


def try_small_layer(
    x: ArrayLike, params: Any, f: Callable[[Array], ArrayLike], rules: Convention, backend: str
) -> Array | None:
    """The next streams. Or None, without calling `f`, if anything about the call is unusual."""
    kernels = loaded_kernels(backend, x) if type(x) is np.ndarray and x.flags.carray else None
    plan = kernels and _plan(rules, kernels, x.shape, x.dtype)
    if kernels is None or not plan:
        return None
    small, shape, u_shape, parameter_shapes, dtype = plan
    is_flat = x.ndim == 3
    flat = x if is_flat else x.reshape(shape)
    front = are_ready(params, parameter_shapes, dtype) and small.pre(flat, params)
    if not front:
        return None

    u, h_post, h_res = front
    y = f(u if is_flat else u.reshape(u_shape))
    if type(y) is np.ndarray and y.dtype is x.dtype and y.shape == u_shape and y.flags.carray:
        x_next = small.post(flat, y if is_flat else y.reshape(u.shape), h_post, h_res)
    else:
        x_next = kernels.layer_post(Post(flat, Streams(x).vector("f(u)", y), h_post, h_res), rules)
    return x_next if is_flat else x_next.reshape(x.shape)


@remembered
def _plan(rules: Convention, kernels: Backend, shape: Shape, dtype: DType) -> _Plan | None:
    if len(shape) < 2 or 0 in shape or not (is_float(dtype) and dtype.isnative):
        return None
    *leading, n, width = shape
    layout, flat = layout_of(n, rules), (math.prod(leading), n, width)
    small = kernels.small_layer(rules, layout, flat, dtype)
    if small is None:
        return None
    return _Plan(small, flat, (*leading, width), shapes_of(layout, width), compute_type(dtype))
