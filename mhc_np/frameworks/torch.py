"""The package's functions as PyTorch operators, `torch.ops.mhc_np`. They compute on the CPU.

Each pass is an operator ``(Tensor[] tensors, str call) -> Tensor[]``, where `call` is `Call.text`.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, bfloat16
from mhc_np.extras import import_extra
from mhc_np.frameworks import openmp
from mhc_np.frameworks.calls import NO_FORWARD_MODE, Call, call_of, key_of, parse
from mhc_np.frameworks.functions import FUNCTIONS
from mhc_np.frameworks.interface import Interface, Tensor, refuse_type
from mhc_np.kernels.cpu.runtime import buffers
from mhc_np.kernels.runtime.threads import borrowed_team

__all__ = [
    "collapse",
    "history_skip",
    "layer_post",
    "layer_pre",
    "project_identity_preserving",
    "project_simplex",
    "sinkhorn",
]

torch = import_extra("torch", extra="torch", purpose="mhc_np.frameworks.torch")
_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_CONSTANTS = np.ndarray, list, tuple  # that torch.compile can convert within its graph
_team = openmp.team_of(torch)


def _run(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    return _operators[call.name, call.wanted is not None](tensors, call.text)


# The operators' kernels.


def _compute(tensors: list[Tensor], text: str) -> list[Tensor]:
    call, arrays, out = parse(text), [_to_numpy(tensor) for tensor in tensors], []
    if arrays[0].nbytes >= buffers.LEAST_LENT:
        out = [buffers.empty(shape, np.dtype(kind)) for shape, kind in call.results(arrays, np)]
    token = borrowed_team.set(_team)
    try:
        results = [_from_numpy(result) for result in call.run(arrays, out)]
    finally:
        borrowed_team.reset(token)
    if all(tensor.is_cpu for tensor in tensors):
        return results
    return [r.to(device) for r, device in zip(results, _devices(call, tensors), strict=False)]


def _allocate(tensors: list[Tensor], text: str) -> list[Tensor]:
    call = parse(text)
    results = zip(call.results(tensors, torch), _devices(call, tensors), strict=False)
    return [tensors[0].new_empty(shape, dtype=dtype, device=at) for (shape, dtype), at in results]


def _devices(call: Call, tensors: list[Tensor]) -> Iterable[Any]:
    """The device of each result: that of the first argument or, for a gradient, of its own."""
    if any(tensor.is_meta for tensor in tensors):  # nothing was computed, so none may seem real
        return itertools.repeat("meta")
    return (tensors[k].device for k in call.origins() or itertools.repeat(0))


_OneLevel: Any = torch.autograd.function._SingleLevelFunction


class _Node(_OneLevel):
    """Records a call for one level of autograd, as the kernel of a built-in operator does.

    `register_autograd` would fail under `torch.func.grad`, and drop tangents silently.
    """

    @staticmethod
    def forward(context: Any, call: Call, modes: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        # PyTorch has switched autograd off here, but any level around this one must see the call.
        with (
            torch.set_grad_enabled(modes[0]),
            torch.autograd.forward_ad._set_fwd_grad_enabled(modes[1]),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            results = _run(call, tensors)
        context.call = call
        if call.wanted is None:
            context.save_for_backward(*tensors, *results[-1:] if call.function.saves else ())
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        is_wanted = context.needs_input_grad[2:]
        call = context.call.backward(is_wanted)
        grads = grads[:-1] if call.function.saves else grads
        results = iter(_run(call, context.saved_tensors + grads))
        return None, None, *(next(results) if flag else None for flag in is_wanted)

    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(NO_FORWARD_MODE)


def _differentiate(tensors: list[Tensor], text: str) -> list[Tensor]:
    call, forward_ad = parse(text), torch.autograd.forward_ad
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:  # as in most backward passes
        with torch._C._AutoDispatchBelowAutograd():
            return _run(call, tensors)
    modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
    with torch._functorch.utils.enable_single_level_autograd_function():
        return list(_Node.apply(call, modes, *tensors))


def _vmap(info: Any, axes: Any, tensors: list[Tensor], text: str) -> tuple[list[Tensor], int]:
    return _run_mapped(parse(text), tensors, axes[0], info.batch_size), 0


def _run_mapped(call: Call, tensors: Sequence[Tensor], axes: Sequence[Any], size: int) -> Any:
    """Run the call once, for all the samples along those axes. The results have them first."""
    call, sizes = call.mapped([axis is not None for axis in axes], size)
    batches = [
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis, size in zip(tensors, axes, sizes, strict=True)
    ]
    return _run(call, batches)


def _batch_gradients(tensors: list[Tensor], text: str) -> list[Tensor]:
    """`_vmap` for `is_grads_batched`, which runs on PyTorch's older vmap, with a key of its own."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    first = next(filter(is_batched, tensors))
    level = next(k for k in range(64) if not is_batched(torch._remove_batch_dim(first, k, 1, 0)))
    axes = [0 if is_batched(tensor) else None for tensor in tensors]
    tensors = [torch._remove_batch_dim(t, level, 1, 0) if is_batched(t) else t for t in tensors]
    results = _run_mapped(parse(text), tensors, axes, len(tensors[axes.index(0)]))
    return [torch._add_batch_dim(result, 0, level) for result in results]


_library = torch.library.Library("mhc_np", "DEF")


def _register(name: str) -> Any:
    _library.define(
        f"{name}(Tensor[] tensors, str call) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    # Where a graph breaks, torch.compile would trace the kernel, and replace NumPy by PyTorch.
    _library.impl(name, torch.compiler.disable(_compute), "CompositeExplicitAutograd")
    _library.impl(name, _differentiate, "Autograd")
    _library.impl(name, _batch_gradients, "Batched")
    torch.library.register_fake(f"mhc_np::{name}", _allocate, lib=_library)
    torch.library.register_vmap(f"mhc_np::{name}", _vmap, lib=_library)
    return getattr(torch.ops.mhc_np, name).default


_operators = {
    (name, is_backward): _register(f"{name}_backward" if is_backward else name)
    for name in FUNCTIONS
    for is_backward in (False, True)
}


def _apply(function: str, names: list[str], options: dict[str, Any], *tensors: Tensor) -> Any:
    # To Dynamo, NumPy's scalars are arrays whose values are unknown. So the graph must break.
    if torch.compiler.is_dynamo_compiling() and [
        value for value in options.values() if isinstance(value, np.ndarray)
    ]:
        return _apply_eagerly(function, names, options, *tensors)
    return _apply_untraced(function, names, options, *tensors)


@torch.compiler.disable
def _apply_eagerly(function: str, names: list[str], options: Any, *tensors: Tensor) -> Any:
    plain = {k: v.item() if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return _run(call_of(function, names, plain), tensors)


@torch.compiler.allow_in_graph  # Dynamo leaves it to the next tracer, which sees only the operator
def _apply_untraced(function: str, names: list[str], options: Any, *tensors: Tensor) -> Any:
    return _run(call_of(function, names, _fixed(options)), tensors)


def _fixed(value: Any) -> Any:
    """Fix the options that torch.compile has made symbolic. It compiles again if they change."""
    if isinstance(value, dict):
        return {name: _fixed(item) for name, item in value.items()}
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value


def _key_of(residual: object) -> str:
    return _constant_key(residual, id(residual))  # for another id, torch.compile compiles again


# An older Dynamo cannot hand an object to such a function, and must break the graph instead.
@(torch.compiler.assume_constant_result if torch.__version__ >= "2.13" else torch.compiler.disable)
def _constant_key(residual: object, identity: int) -> str:
    return key_of(residual)


def _convert(name: str, value: ArrayLike) -> Tensor:
    if not isinstance(value, torch.Tensor):
        if not (torch.compiler.is_dynamo_compiling() and isinstance(value, _CONSTANTS)):
            return _from_numpy(as_float(name, value).copy())
        is_array = isinstance(value, np.ndarray)
        value = torch.as_tensor(value, dtype=None if is_array else torch.float64)
    if value.dtype in _FLOATS:
        return value
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise refuse_type(name, value.dtype)
    return value.double()


def _to_numpy(tensor: Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(bfloat16())
    return tensor.numpy(force=True)


def _from_numpy(array: Array) -> Tensor:
    if array.itemsize == 2 and array.dtype != np.float16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


_interface = Interface(_convert, _apply, _key_of)
sinkhorn, collapse = _interface.sinkhorn, _interface.collapse
layer_pre, layer_post = _interface.layer_pre, _interface.layer_post
project_simplex, history_skip = _interface.project_simplex, _interface.history_skip
project_identity_preserving = _interface.project_identity_preserving
