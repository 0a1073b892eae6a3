"""Calls that are fit to be timed in any framework, and the copy that they are held against.

Only the branches for a CPU have been run. Those for a GPU follow the frameworks' documentation.
"""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.bench.clock import Call, Task
from mhc_np.kernels.runtime.threads import get_num_threads, run_in_chunks

Function = Callable[..., Any]
HOST = "cpu"

_ROTATED_BYTES = 2**28  # more than a cache holds
_MOST_COPIES = 128  # about the sublayers of a large model, whose smaller weights may well stay
_NEGLIGIBLE = 1 / 8  # parameters that are less of the traffic than this are not rotated
_BYTES_FOR_A_THREAD = 2**21  # less is copied before a second thread has woken


class Traffic(NamedTuple):
    """The bytes that a call reads and writes.

    In a model, each layer has parameters of its own, while the tokens' data may still be cached.
    """

    parameters: int
    tokens: int

    @property
    def copies(self) -> int:
        """How many copies of the parameters must rotate, so that a call finds none in a cache."""
        if self.parameters < _NEGLIGIBLE * self.tokens:
            return 1
        return min(math.ceil(_ROTATED_BYTES / self.parameters), _MOST_COPIES)


def rotating(function: Function, argument_lists: Sequence[Sequence[Any]]) -> Task:
    """A task that calls `function` on each list in turn. It has been through all of them once.

    The results' types say how to wait for them, since a port may return another framework's.
    """
    results = flatten(function(*argument_lists[0]))
    lists = itertools.cycle(argument_lists)
    evaluate = _evaluator(results)

    def call() -> None:
        evaluate(function(*next(lists)))

    for _ in argument_lists:
        call()
    return Task(call, _synchroniser(results))


def with_gradients(function: Function, framework: str, arguments: Sequence[Any]) -> Function:
    """A function that also runs the backward pass, with the outputs for `arguments` upstream."""
    if framework == "torch":
        return partial(
            _torch_step, function, [out.detach() for out in _tracked(function, arguments)[1]]
        )
    upstream = flatten(function(*arguments))

    def flat(*inputs: Any) -> list[Any]:
        return flatten(function(*inputs))

    if framework == "mlx":
        return lambda *inputs: sys.modules["mlx.core"].vjp(flat, inputs, upstream)
    jax = sys.modules["jax"]

    def step(seeds: list[Any], *inputs: Any) -> tuple[Any, Any]:
        outputs, pullback = jax.vjp(flat, *inputs)
        return outputs, pullback(seeds)

    return partial(jax.jit(step), upstream)  # or each call would be traced again


def device_of(tensor: Any) -> str:
    """The name of the device that works on this tensor, in the framework's context."""
    if _is_from("mlx.core", "array", tensor):
        return sys.modules["mlx.core"].default_device().type.name
    return HOST if getattr(tensor.device, "platform", "") == HOST else str(tensor.device)


def in_sequence(tasks: Sequence[Task]) -> Task:
    """One task that runs them all. They must be on one device."""
    first, *later = tasks
    return first._replace(call=lambda: [task.call() for task in tasks]) if later else first


def copying(traffic: Traffic, to_device: Callable[[Array], Any] | None = None) -> Task:
    """A copy that moves those bytes, of which the parameters' rotate as they do for a port."""
    copy = partial(_device_copy, to_device) if to_device else _host_copy
    if traffic.copies == 1:
        return copy(sum(traffic) // 2, 1)
    return in_sequence(
        [copy(traffic.parameters // 2, traffic.copies), copy(traffic.tokens // 2, 1)]
    )


def _host_copy(size: int, copies: int) -> Task:
    """On as many threads as our kernels use."""
    chunk = max(math.ceil(size / get_num_threads()), _BYTES_FOR_A_THREAD)

    def copy(target: Array, source: Array) -> None:
        run_in_chunks(lambda a, b: np.copyto(target[a:b], source[a:b]), size, chunk)

    pairs = np.ones((copies, 2, size), np.uint8)
    return rotating(copy if size > chunk else np.copyto, [tuple(pair) for pair in pairs])


def _device_copy(to_device: Callable[[Array], Any], size: int, copies: int) -> Task:
    """Negating moves what a copy does, and no framework can skip it."""
    values = np.ones(math.ceil(size / 4), np.float32)
    return rotating(operator.neg, [[to_device(values)] for _ in range(copies)])


def flatten(result: Any) -> list[Any]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in flatten(part)]
    return [] if result is None else [result]


def _tracked(function: Function, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The arguments, which now require gradients, and the outputs that depend on them."""
    inputs = [tensor.requires_grad_() for tensor in arguments]
    return inputs, [out for out in flatten(function(*inputs)) if out.requires_grad]


def _torch_step(function: Function, upstream: list[Any], *arguments: Any) -> Any:
    inputs, outputs = _tracked(function, arguments)
    return outputs, sys.modules["torch"].autograd.grad(outputs, inputs, upstream, allow_unused=True)


def _evaluator(results: list[Any]) -> Callable[[Any], object]:
    """What must follow each call. MLX would never compute a result that nothing asks for."""
    if any(_is_from("mlx.core", "array", result) for result in results):
        return sys.modules["mlx.core"].eval
    if any(_is_from("jax", "Array", result) for result in results):
        return sys.modules["jax"].block_until_ready
    return id


def _synchroniser(results: list[Any]) -> Call:
    """What must follow a batch of calls, which PyTorch, CuPy and Numba only queue on a GPU."""
    for result in results:
        if _is_from("torch", "Tensor", result):
            if result.device.type != HOST:
                return partial(sys.modules["torch"].accelerator.synchronize, result.device)
        elif not _is_from("jax", "Array", result) and hasattr(result, "__cuda_array_interface__"):
            from numba import cuda

            return cuda.synchronize
    return lambda: None


def _is_from(module: str, class_name: str, tensor: Any) -> bool:
    return module in sys.modules and isinstance(tensor, getattr(sys.modules[module], class_name))
