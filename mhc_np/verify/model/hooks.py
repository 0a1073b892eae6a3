"""`record`: the trace of a PyTorch model of transformers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from mhc_np.extras import import_extra

_SUBLAYERS = ("attn_hc", "self_attn"), ("ffn_hc", "mlp")  # a block's mHC module and its sublayer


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
    return [] if layers is None else list(layers.children())


class _Recorder:
    def __init__(self) -> None:
        self.trace = Recorded()
        self.calls: dict[str, list[Any]] = {}
        self._in_this_call: set[str] = set()
        self._last_layer = 0

    def attach(self, body: Any) -> Iterator[Any]:
        def after(module: Any, hook: Any, *first: Any) -> Any:
            return module.register_forward_hook(functools.partial(hook, *first), with_kwargs=True)

        yield body.register_forward_pre_hook(self._start_call, with_kwargs=True)
        if hasattr(body, "embed_tokens"):
            yield after(body.embed_tokens, self._keep_result, "input", 1)
        for index, block in enumerate(_blocks(body)):
            for k, (connection, sublayer) in enumerate(_SUBLAYERS, 2 * index):
                if hasattr(block, connection):
                    yield after(getattr(block, connection), self._keep_connection, k)
                    yield after(getattr(block, sublayer), self._keep_result, f"layers.{k}.y", 1)
            if hasattr(block, "ffn_hc"):
                yield after(block, self._keep_block, 2 * index + 1)
        if hasattr(body, "hc_head"):
            yield after(body.hc_head, self._keep_exit)

    def _start_call(self, body: Any, args: Any, kwargs: Any) -> None:
        self._in_this_call = set()
        if kwargs.get("inputs_embeds") is not None:
            self._keep("input", kwargs["inputs_embeds"], 1)

    def _keep_result(
        self, name: str, axes: int, _: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        self._keep(name, result[0] if isinstance(result, tuple) else result, axes)

    def _keep_block(self, k: int, block: Any, args: Any, kwargs: Any, result: Any) -> None:
        if f"layers.{k}.x" in self._in_this_call:  # or else the block has skipped its layers
            self._keep_result(f"layers.{k}.x_next", 2, block, args, kwargs, result)

    def _keep_connection(self, k: int, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        x, (h_post, *h_res, u) = (*args, *kwargs.values())[0], result
        if f"layers.{k}.x" in self._in_this_call:  # it runs again, on what the last layer left
            return self._keep(f"layers.{self._last_layer}.x_next", x, 2)
        self._last_layer = k
        for name, tensor, axes in (("x", x, 2), ("u", u, 1), ("h_post", h_post, 1)):
            self._keep(f"layers.{k}.{name}", tensor, axes)
        if h_res:
            self._keep(f"layers.{k}.h_res", h_res[0], 2)
        if x.element_size() == 2:
            # DeepSeek-V4's and GLM's blocks mix in the streams' type; Hy4's, with no h_res, do not.
            self.trace.mixing_rounding = ["coefficients"] if h_res else []
            if any(parameter.element_size() == 2 for parameter in module.parameters()):
                self.trace.rounding = ["parameters"]

    def _keep_exit(self, _: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._keep("exit.x", (*args, *kwargs.values())[0], 2)
        self._keep("exit.out", result, 1)

    def _keep(self, name: str, tensor: Any, axes: int) -> None:
        """Only its first use in a call, so that a block that runs twice shows at its handover."""
        if name not in self._in_this_call:
            self._in_this_call.add(name)
            tokens = tensor.detach().reshape(-1, *tensor.shape[-axes:])
            self.calls.setdefault(name, []).append(tokens.to("cpu", copy=True))
