"""The package's functions as a JAX primitive. They compute on the CPU.

`custom_vjp` would not do. Under ``grad(vmap(f))`` it maps the backward pass, which then finds each
sample's gradient of the parameters only to have them added up.
"""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import ArrayLike, DType, Shape, as_float, is_float
from mhc_np.extras import import_extra
from mhc_np.frameworks.calls import NO_FORWARD_MODE, Call, call_of, key_of
from mhc_np.frameworks.interface import Interface, Tensor, refuse_type

__all__ = [
    "collapse",
    "history_skip",
    "layer_post",
    "layer_pre",
    "project_identity_preserving",
    "project_simplex",
    "sinkhorn",
]

jax = import_extra("jax", extra="jax", purpose="mhc_np.frameworks.jax")
_buffer_callback = importlib.import_module("jax.experimental.buffer_callback").buffer_callback
_Primitive = importlib.import_module("jax.extend.core").Primitive
ad, batching, mlir = jax.interpreters.ad, jax.interpreters.batching, jax.interpreters.mlir

# Runs a `Call`, forward or backward.
_pass = _Primitive("mhc_np")
# The linear map from the arguments' tangents to the results'. It is never run, only transposed.
_tangents = _Primitive("mhc_np_tangents")
_pass.multiple_results = _tangents.multiple_results = True


@_pass.def_impl
def _compute(*arrays: Tensor, call: Call) -> list[Tensor]:
    results, types = call.run([np.asarray(array) for array in arrays]), [*map(jax.typeof, arrays)]
    if any(any(type_.sharding.spec) for type_ in types):  # explicit sharding is part of a type
        specs = [type_.sharding.spec for type_ in _result_types(*types, call=call)]
        return jax.device_put(list(results), specs)
    return [jax.numpy.asarray(result) for result in results]


@_pass.def_abstract_eval
def _result_types(*types: Any, call: Call) -> list[Any]:
    if (origins := call.origins()) is not None:
        return [types[k].update(weak_type=False) for k in origins]
    return [_like(types[0], *result) for result in call.results(types, jax.numpy)]


def _like(first: Any, shape: Shape, dtype: DType) -> Any:
    """The type of a result. It is sharded like the first argument, as far as their axes agree."""
    pairs = zip(first.shape, shape, strict=False)
    common = len(list(itertools.takewhile(lambda sizes: sizes[0] == sizes[1], pairs)))
    spec = jax.sharding.PartitionSpec(*first.sharding.spec[:common])
    return first.update(shape, dtype, weak_type=False, sharding=first.sharding.update(spec=spec))


def _in_place(*arrays: Tensor, call: Call) -> list[Tensor]:
    """Compute in XLA's own buffers. `pure_callback` copies them, and so deadlocks on one CPU."""

    def callback(context: Any, out: Sequence[Any], *buffers: Any) -> None:
        out = [np.asarray(buffer) for buffer in out]
        results = call.run([np.asarray(buffer) for buffer in buffers], out)
        for memory, result in zip(out, results, strict=True):
            if not np.may_share_memory(memory, result):
                memory[...] = result

    return _buffer_callback(callback, _shapes(call, arrays))(*arrays)


def _through_host(*arrays: Tensor, call: Call) -> list[Tensor]:
    """Compute on copies of arrays that lie on an accelerator."""
    callback = functools.partial(_compute_on_host, call)
    return jax.pure_callback(callback, _shapes(call, arrays), *arrays)


def _compute_on_host(call: Call, *arrays: Tensor) -> list[Tensor]:
    return list(call.run([np.asarray(array) for array in arrays]))


def _shapes(call: Call, arrays: Sequence[Tensor]) -> list[Any]:
    return [jax.ShapeDtypeStruct(*result) for result in call.results(arrays, jax.numpy)]


def _vmap(arrays: Sequence[Tensor], axes: Sequence[int | None], *, call: Call) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    call, sizes = call.mapped([axis is not None for axis in axes], size)
    batches = [
        jax.lax.broadcast(array, (size,)) if axis is None else jax.numpy.moveaxis(array, axis, 0)
        for (array, axis), size in zip(pairs, sizes, strict=True)
    ]
    results = _pass.bind(*batches, call=call)
    return results, [0] * len(results)


def _jvp(arrays: Sequence[Tensor], tangents: Sequence[Any], *, call: Call) -> Any:
    given = [tangent for tangent in tangents if type(tangent) is not ad.Zero]
    backward = call.backward([type(tangent) is not ad.Zero for tangent in tangents])
    results = _pass.bind(*arrays, call=call)
    count = len(results) - call.function.saves
    saved, types = results[count:], tuple(map(jax.typeof, results[:count]))
    mapped = _tangents.bind(*arrays, *saved, *given, call=backward, types=types)
    return results, [*mapped, *(ad.Zero(jax.typeof(array).to_tangent_aval()) for array in saved)]


def _transpose(grads: Sequence[Any], *inputs: Any, call: Call, types: Any) -> list[Any]:
    known = inputs[: len(call.names) + call.function.saves]
    return [None] * len(known) + _pass.bind(*known, *map(ad.instantiate_zeros, grads), call=call)


def _refuse_forward_mode(*args: Any, **params: Any) -> Any:
    raise NotImplementedError(NO_FORWARD_MODE)


mlir.register_lowering(_pass, mlir.lower_fun(_in_place), platform="cpu")
mlir.register_lowering(_pass, mlir.lower_fun(_through_host), cacheable=False)
batching.primitive_batchers[_pass] = _vmap
ad.primitive_jvps[_pass] = _jvp
ad.primitive_transposes[_tangents] = _transpose
_tangents.def_abstract_eval(lambda *inputs, call, types: types)
_tangents.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangents, _refuse_forward_mode)
batching.primitive_batchers[_tangents] = _refuse_forward_mode


def _apply(function: str, names: list[str], options: dict[str, Any], *arrays: Tensor) -> Any:
    # Under `shard_map`, all must vary over the same axes. Going back, that sums over the shards.
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if axes := frozenset().union(*varying):
        pairs = zip(arrays, varying, strict=True)
        arrays = tuple(jax.lax.pcast(a, tuple(axes - own), to="varying") for a, own in pairs)
    return _pass.bind(*arrays, call=call_of(function, names, options))


def _convert(name: str, value: ArrayLike) -> Tensor:
    if not isinstance(value, jax.Array):
        return jax.numpy.asarray(as_float(name, value))
    if value.dtype.kind not in "iu" and not is_float(value.dtype):
        raise refuse_type(name, value.dtype)
    return value.astype(float) if value.dtype.kind in "iu" else value


_interface = Interface(_convert, _apply, key_of)
sinkhorn, collapse = _interface.sinkhorn, _interface.collapse
layer_pre, layer_post = _interface.layer_pre, _interface.layer_post
project_simplex, history_skip = _interface.project_simplex, _interface.history_skip
project_identity_preserving = _interface.project_identity_preserving
