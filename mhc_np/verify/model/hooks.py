"""`record`: the trace of a PyTorch model of transformers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mhc_np.extras import import_extra

_SUBLAYERS = ("attn_hc", "self_attn"), ("ffn_hc", "mlp")  # a block's mHC module and its sublayer


class Call(NamedTuple):
    """One call of a module that serves these layers."""

    module: Any
    layers: list[int]
    argument: Any  # the first
    results: tuple[Any, ...]


Hook = Callable[[Call], None]


class Recorded(dict[str, Any]):
    """A trace that also knows what the model was seen to round."""

    def __init__(self) -> None:
        super().__init__()
        self.rounding: list[str] = []
        self.mixing_rounding: list[str] = []


@contextlib.contextmanager
def record(model: Any) -> Iterator[dict[str, Any]]:
    """Capture a trace for `check_model` from transformers' DeepSeek-V4, GLM or Hy4.

    The trace is a dict of tensors on the CPU, with the tokens of every call of the model on their
    first axis. It is filled, and the hooks are removed, when the ``with`` block ends.
    """
    torch = import_extra("torch", extra="torch", purpose="verify.record")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    body = next((module for module in model.modules() if _has_mhc_blocks(module)), None)
    if body is None:
        raise ValueError(
            "model: expected transformers' DeepSeek-V4, GLM or Hy4, with attn_hc and ffn_hc in its "
            f"layers, got {type(model).__name__}. docs/traces.md shows how to trace any other"
        )
    recorder = _Recorder()
    with contextlib.ExitStack() as hooks:
        for handle in recorder.attach(body):
            hooks.callback(handle.remove)
        yield recorder.trace
    recorder.trace |= {name: torch.cat(calls) for name, calls in recorder.calls.items()}


def _has_mhc_blocks(module: Any) -> bool:
    return any(hasattr(block, "attn_hc") for block in _blocks(module))


def _blocks(module: Any) -> list[Any]:
    layers = dict(module.named_children()).get("layers")
    return list(layers) if isinstance(layers, Iterable) else []


class _Recorder:
    """A module may serve several layers, as by a bug. Its calls then go to them in turn."""

    def __init__(self) -> None:
        self.trace = Recorded()
        self.calls: dict[str, list[Any]] = {}
        self._in_this_call = {"input"}  # a wrapper may look up embeddings before the call
        self._last_layer = 0

    def attach(self, body: Any) -> Iterator[Any]:
        """Yields each hook's handle."""
        layers_of: dict[tuple[Any, Hook], list[int]] = defaultdict(list)
        for index, block in enumerate(_blocks(body)):
            for k, (connection, sublayer) in enumerate(_SUBLAYERS, 2 * index):
                if hasattr(block, connection):
                    layers_of[getattr(block, connection), self._keep_connection].append(k)
                    layers_of[getattr(block, sublayer), self._keep_y].append(k)
            layers_of[block, self._keep_x_next].append(2 * index + 1)
        for name, keep in (("embed_tokens", self._keep_input), ("hc_head", self._keep_exit)):
            if hasattr(body, name):
                layers_of[getattr(body, name), keep] = []

        yield body.register_forward_pre_hook(self._start_call, with_kwargs=True)
        for (module, hook), layers in layers_of.items():
            after = functools.partial(_after_forward, hook, layers)
            yield module.register_forward_hook(after, with_kwargs=True)

    def _start_call(self, body: Any, args: Any, kwargs: Any) -> None:
        self._in_this_call = set()
        if kwargs.get("inputs_embeds") is not None:
            self._keep("input", kwargs["inputs_embeds"], 1)

    def _keep_input(self, call: Call) -> None:
        self._keep("input", call.results[0], 1)

    def _keep_connection(self, call: Call) -> None:
        x, (h_post, *h_res, u) = call.argument, call.results
        k = next((k for k in call.layers if f"layers.{k}.x" not in self._in_this_call), None)
        if k is None:  # it runs once too often, on what the last layer left
            return self._keep(f"layers.{self._last_layer}.x_next", x, 2)
        self._last_layer = k
        for name, tensor, axes in (("x", x, 2), ("u", u, 1), ("h_post", h_post, 1)):
            self._keep(f"layers.{k}.{name}", tensor, axes)
        if h_res:
            self._keep(f"layers.{k}.h_res", h_res[0], 2)
        if x.element_size() == 2:
            # DeepSeek-V4's and GLM's blocks mix in the streams' type; Hy4's, with no h_res, do not.
            self.trace.mixing_rounding = ["coefficients"] if h_res else []
            if any(parameter.element_size() == 2 for parameter in call.module.parameters()):
                self.trace.rounding = ["parameters"]

    def _keep_y(self, call: Call) -> None:
        if self._last_layer in call.layers:
            self._keep(f"layers.{self._last_layer}.y", call.results[0], 1)

    def _keep_x_next(self, call: Call) -> None:
        if self._last_layer in call.layers:  # or else the block has skipped its layers
            self._keep(f"layers.{self._last_layer}.x_next", call.results[0], 2)

    def _keep_exit(self, call: Call) -> None:
        self._keep("exit.x", call.argument, 2)
        self._keep("exit.out", call.results[0], 1)

    def _keep(self, name: str, tensor: Any, axes: int) -> None:
        """Only the first time in a call of the model."""
        if name not in self._in_this_call:
            self._in_this_call.add(name)
            tokens = tensor.detach().reshape(-1, *tensor.shape[-axes:])
            self.calls.setdefault(name, []).append(tokens.to("cpu", copy=True))


def _after_forward(
    hook: Hook, layers: list[int], module: Any, args: Any, kwargs: Any, result: Any
) -> None:
    results = result if isinstance(result, tuple) else (result,)
    hook(Call(module, layers, (*args, *kwargs.values())[0], results))
