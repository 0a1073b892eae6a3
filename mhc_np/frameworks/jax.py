"""The layer on JAX's arrays, under `grad`, `jit` and `vmap`. It computes on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mhc_np.arrays import ArrayLike, as_float, cast
from mhc_np.extras import import_extra
from mhc_np.frameworks.functions import Functions, Passes, Tensor

__all__ = ["collapse", "layer_post", "layer_pre", "sinkhorn"]

jax = import_extra("jax", extra="jax", purpose="mhc_np.frameworks.jax")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(passes: Passes, *args: Tensor) -> Sequence[Tensor]:
    def run_on_zeros() -> Any:
        """Find the results' shapes. Any error in the arguments is then raised while tracing."""
        return passes.forward(*jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), args))

    return _call(passes.forward, args, run_on_zeros)


def _forward(passes: Passes, *args: Tensor) -> tuple[Sequence[Tensor], Any]:
    return _apply(passes, *args), args


def _backward(passes: Passes, args: Any, grads: Sequence[Tensor]) -> Any:
    def gradients(grads: Any, args: Any) -> Any:
        results = tuple(passes.backward(grads, *args))
        return jax.tree.map(lambda result, arg: cast(result, arg.dtype), results, args)

    return _call(gradients, (grads, args), lambda: args)


_apply.defvjp(_forward, _backward)


def _call(function: Callable[..., Any], args: Any, like_results: Callable[[], Any]) -> Any:
    """Call a NumPy function: at once on concrete arrays, or as a callback while JAX is tracing.

    ``like_results()`` gives arrays with the results' shapes and types, which a callback needs.
    """
    if not any(isinstance(arg, jax.core.Tracer) for arg in jax.tree.leaves(args)):
        return jax.tree.map(jax.numpy.asarray, function(*jax.device_get(args)))
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), like_results())
    return jax.pure_callback(function, shapes, *args, vmap_method="sequential")


def _convert(name: str, value: ArrayLike) -> Tensor:
    if not isinstance(value, jax.Array):
        return jax.numpy.asarray(as_float(name, value))
    return value.astype(float) if value.dtype.kind in "iu" else value


_functions = Functions(_convert, _apply)
sinkhorn, collapse = _functions.sinkhorn, _functions.collapse
layer_pre, layer_post = _functions.layer_pre, _functions.layer_post
