"""`record`: the trace of a PyTorch model, from hooks on what each of its modules receives."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mhc_np.checks import check_flag
from mhc_np.extras import import_extra
from mhc_np.verify.spec.variant import type_name

# The modules of a block's two layers: for mHC, for the norm of u, and the sublayer.
_LAYERS = (
    ("attn_hc", "input_layernorm", "self_attn"),
    ("ffn_hc", "post_attention_layernorm", "mlp"),
)
_ENDS = "embed_tokens", "hc_head", "norm"  # the modules before the blocks, and after them
_PARAMETERS = {"fn": "weight", "base": "bias", "scale": "scale"}  # by the ends of their names
_WITH_GRADIENTS = "x", "y", "u", "x_next", "out"
_UNDER_AUTOCAST = "normalised", "weight", "logits"  # the roundings that autocast makes


class Event(NamedTuple):
    """What a hook sees: a module's first argument or its results, and the layers it serves."""

    module: Any
    layers: list[int]
    tensors: tuple[Any, ...]


Hook = Callable[[Event], None]


@contextlib.contextmanager
def record(model: Any, *, backward: bool = False) -> Iterator[dict[str, Any]]:
    """Capture a trace for `check_model` from DeepSeek-V4, GLM or Hy4, of transformers or NeMo.

    The trace is a dict of tensors on the CPU, with the tokens of every call of the model on their
    first axis. It is filled, and the hooks are removed, when the ``with`` block ends. Inside the
    block, ``torch.compile`` is switched off.

    Parameters
    ----------
    model : torch.nn.Module
    backward : bool
        Also capture the gradients of the backward passes that run inside the block.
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
    with contextlib.ExitStack() as hooks:
        recorder = _Recorder(Calls(torch, check_flag("backward", backward), hooks))
        for handle in recorder.attach(body):
            hooks.callback(handle.remove)
        with torch.compiler.set_stance("force_eager"):  # compiled code does not run new hooks
            yield recorder.trace
    recorder.trace |= recorder.calls.joined(recorder.trace.rounding)


def _has_mhc_blocks(module: Any) -> bool:
    return any(hasattr(block, "attn_hc") for block in _blocks(module).values())


def _blocks(module: Any) -> dict[int, Any]:
    """The module's transformer blocks, by index. A pipeline's stage has some, in a ModuleDict."""
    layers: Any = dict(module.named_children()).get("layers")
    if hasattr(layers, "items"):
        return {int(key): block for key, block in layers.items() if key.isdecimal()}
    return dict(enumerate(layers)) if isinstance(layers, Iterable) else {}


class _Recorder:
    """The hooks of `record`, which work out to which layer each tensor belongs.

    Through a bug, one module may serve several layers. Its calls then go to them in turn.
    """

    def __init__(self, calls: "Calls") -> None:
        self.trace, self.calls = Recorded(), calls
        self._layer: int | None = None  # that is running
        self._streams: Any = None  # the latest
        self._normed: Any = None  # the result of the running layer's norm, or of the final one
        self._norms: dict[str, Any] = {}  # by the start of their layer's keys

    def attach(self, body: Any) -> Iterator[Any]:
        """Register the hooks on the module that holds the blocks, and yield their handles."""
        before: dict[tuple[Any, Hook], list[int]] = defaultdict(list)
        after: dict[tuple[Any, Hook], list[int]] = defaultdict(list)
        for index, block in _blocks(body).items():
            before[block, self._note_streams] = []
            for k, names in enumerate(_LAYERS, 2 * index):
                connection, norm, sublayer = (getattr(block, name, None) for name in names)
                if connection is None:
                    continue
                self._norms[f"layers.{k}"] = norm
                before[connection, self._keep_x].append(k)
                after[connection, self._keep_coefficients].append(k)
                before[norm, self._keep_u].append(k)
                after[norm, self._note_normed].append(k)
                before[sublayer, self._keep_u_normed].append(k)
                after[sublayer, self._keep_y].append(k)
            after[block, self._keep_x_next].append(2 * index + 1)
        embedding, head, norm = (getattr(body, name, None) for name in _ENDS)
        self._norms["exit"] = norm
        before |= {(head, self._keep_exit_x): [], (norm, self._keep_out): []}
        after |= {(embedding, self._keep_input): [], (norm, self._note_normed): []}

        yield body.register_forward_pre_hook(self._start_call, with_kwargs=True)
        for (module, hook), layers in before.items():
            if module is not None:
                run = functools.partial(self._before, hook, layers)
                yield module.register_forward_pre_hook(run, with_kwargs=True)
        for (module, hook), layers in after.items():
            if module is not None:
                yield module.register_forward_hook(functools.partial(self._after, hook, layers))
        yield body.register_forward_hook(self._end_call)

    def _before(self, hook: Hook, layers: list[int], module: Any, args: Any, kwargs: Any) -> Any:
        """Pass a module's first argument to `hook`, and make it require a gradient if need be."""
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs), None)
        argument = args[0] if args else kwargs.get(name)
        # A recomputation must build the same graph, so this does not wait for an open call.
        if hook in (self._note_streams, self._keep_u, self._keep_out):
            argument = self.calls.with_gradient(argument)
        if self.calls.is_open:
            hook(Event(module, layers, (argument,)))
        return ((argument, *args[1:]), kwargs) if args else (args, kwargs | {name: argument})

    def _after(self, hook: Hook, layers: list[int], module: Any, args: Any, result: Any) -> None:
        if self.calls.is_open:
            hook(Event(module, layers, result if isinstance(result, tuple) else (result,)))

    def _start_call(self, body: Any, args: Any, kwargs: Any) -> None:
        self.calls.open()
        self._layer = self._streams = self._normed = None
        if kwargs.get("inputs_embeds") is not None and kwargs["inputs_embeds"].ndim < 4:
            self.calls.keep("input", kwargs["inputs_embeds"], 1)

    def _end_call(self, body: Any, args: Any, result: Any) -> None:
        """Keep the model's result, and stop recording until its next call.

        What runs in between is the recomputation of activation checkpointing.
        """
        first = result[0] if isinstance(result, tuple) else result
        final = getattr(result, "last_hidden_state", first)
        if self._norms["exit"] is not None and self._is_collapsed(final):
            self.calls.keep("exit.x", self._streams, 2)
            self._keep_normed("exit", "out_normed", final)
        self.calls.is_open = False
        self._streams = self._normed = None

    def _keep_input(self, event: Event) -> None:
        if self._layer is None:
            self.calls.keep("input", event.tensors[0], 1)

    def _note_streams(self, event: Event) -> None:
        self._streams = event.tensors[0]

    def _keep_x(self, event: Event) -> None:
        """Start the first of the module's layers that has not yet run in this call."""
        (x,) = event.tensors
        k = next((k for k in event.layers if not self.calls.has(f"layers.{k}.x")), None)
        if k is None:  # it runs once too often, on what the last layer left
            self.calls.keep(f"layers.{self._layer}.x_next", x, 2)
            return
        self._layer, self._streams, self._normed = k, x, None
        self.calls.keep(f"layers.{k}.x", x, 2)
        self._watch_parameters(f"layers.{k}", event.module)

    def _keep_coefficients(self, event: Event) -> None:
        """Keep the coefficients that an mHC module returns, and note how the model rounds.

        transformers returns (h_post, h_res, u), or for Hy4 (h_post, u). NeMo returns all three h.
        """
        x, (*others, last) = self._streams, event.tensors
        if self._layer not in event.layers:
            return
        if last.ndim == x.ndim:  # it is h_res, since u has one axis fewer
            given = dict(zip(("h_pre", "h_post", "h_res"), event.tensors, strict=False))
        else:
            given = dict(zip(("h_post", "h_res"), others, strict=False))
        for name, tensor in given.items():
            axes = 2 if name == "h_res" else 1
            self.calls.keep(f"layers.{self._layer}.{name}", tensor, axes)
        if "h_res" not in given:  # Hy4 mixes in float32, and turns autocast off
            return
        if narrow := self.calls.autocast_type(x):
            self.trace.rounding = [f"{word}:{narrow}" for word in _UNDER_AUTOCAST]
            self.trace.mixing_rounding = [f"coefficients:{narrow}"]
        elif x.element_size() == 2 and not self.trace.mixing_rounding:
            self.trace.mixing_rounding = ["coefficients"]

    def _keep_u(self, event: Event) -> None:
        if self._layer in event.layers and self._is_collapsed(event.tensors[0]):
            self.calls.keep(f"layers.{self._layer}.u", event.tensors[0], 1)

    def _note_normed(self, event: Event) -> None:
        is_own = self._layer in event.layers or not event.layers  # the final norm serves no layer
        self._normed = event.tensors[0].detach().clone() if is_own else None

    def _keep_u_normed(self, event: Event) -> None:
        if self._layer in event.layers and self._norms[f"layers.{self._layer}"] is not None:
            self._keep_normed(f"layers.{self._layer}", "u_normed", event.tensors[0])

    def _keep_normed(self, layer: str, name: str, received: Any) -> None:
        """Keep what was `received` after a layer's norm, and note if it is not that norm's result.

        The norm is no part of mHC, so only in that case is the tensor put in the trace and judged.
        """
        normed, weight = self._normed, getattr(self._norms[layer], "weight", None)
        if self.calls.has(f"{layer}.{name}") or not self._is_collapsed(received):
            return
        self.calls.keep(f"{layer}.{name}", received, 1)
        has_input = self.calls.has(f"{layer}.{name.removesuffix('_normed')}")
        if not (has_input and self.calls.are_equal(normed, received)):
            self.calls.rerouted[layer] = weight

    def _keep_y(self, event: Event) -> None:
        if self._layer in event.layers:
            self.calls.keep(f"layers.{self._layer}.y", event.tensors[0], 1)

    def _keep_x_next(self, event: Event) -> None:
        self._streams = event.tensors[0]
        if self._layer in event.layers:  # or else the block has skipped its layers
            self.calls.keep(f"layers.{self._layer}.x_next", self._streams, 2)

    def _keep_exit_x(self, event: Event) -> None:
        self.calls.keep("exit.x", event.tensors[0], 2)
        self._watch_parameters("exit", event.module)

    def _keep_out(self, event: Event) -> None:
        if self._is_collapsed(event.tensors[0]):
            self.calls.keep("exit.x", self._streams, 2)  # if the head was not called
            self.calls.keep("exit.out", event.tensors[0], 1)

    def _is_collapsed(self, tensor: Any) -> bool:
        """Whether the tensor has one vector of the streams' width for each token."""
        shape, streams = (list(getattr(t, "shape", [])) for t in (tensor, self._streams))
        return 0 < len(shape) < len(streams) and shape[-1] == streams[-1]

    def _watch_parameters(self, layer: str, module: Any) -> None:
        for path, parameter in module.named_parameters():
            ending = path.removesuffix(".weight").rpartition(".")[2].removeprefix("hc_")
            if ending in _PARAMETERS:
                self.calls.watch_parameter(f"{layer}.grad_{_PARAMETERS[ending]}", parameter)


class Recorded(dict[str, Any]):
    """A trace that also knows what the model was seen to round."""

    def __init__(self) -> None:
        super().__init__()
        self.rounding: list[str] = []
        self.mixing_rounding: list[str] = []


class Calls:
    """Collects CPU copies of a model's tensors and gradients, in one dict for each call."""

    def __init__(self, torch: Any, backward: bool, hooks: contextlib.ExitStack) -> None:
        self.torch, self.backward, self._hooks = torch, backward, hooks
        self.is_open = True  # a caller may use the model's `forward`, which runs no hook of its own
        self.rerouted: dict[str, Any] = {}  # the norms' weights, where a norm's result is not used
        self._calls: list[dict[str, Any]] = [{}]
        self._axes: dict[str, int] = {}  # of one token
        self._sums: dict[str, Any] = {}  # the parameters' gradients
        self._watched: set[tuple[str, int]] = set()
        self._has_run_backward = False

    def open(self) -> None:
        """Start a new call of the model."""
        self._calls.append({})
        self.is_open = True

    def has(self, name: str) -> bool:
        return name in self._calls[-1]

    def keep(self, name: str, tensor: Any, axes: int) -> None:
        """Copy a tensor, unless this call already has one of that name, and watch its gradient.

        `axes` is the number of axes that one token has.
        """
        if self.has(name):
            return
        call, (layer, _, own) = self._calls[-1], name.rpartition(".")
        call[name], self._axes[name] = tensor.detach().to("cpu", copy=True), axes
        if own in _WITH_GRADIENTS:
            self._axes[f"{layer}.grad_{own}"] = axes
            self._watch(call, f"{layer}.grad_{own}", tensor)

    def watch_parameter(self, name: str, parameter: Any) -> None:
        """Add up the parameter's gradient over all calls."""
        if (name, id(parameter)) not in self._watched and self._watch(self._sums, name, parameter):
            self._watched.add((name, id(parameter)))

    def with_gradient(self, tensor: Any) -> Any:
        """Make a detached tensor require a gradient, if gradients are being recorded.

        Its gradient is then recorded, and shows that the layers before it get none.
        """
        is_wanted = self.backward and self.torch.is_grad_enabled() and self.torch.is_tensor(tensor)
        if is_wanted and tensor.is_floating_point() and not tensor.requires_grad:
            return tensor.detach().requires_grad_().clone()  # a leaf could not be changed in place
        return tensor

    def autocast_type(self, tensor: Any) -> str | None:
        device = tensor.device.type
        is_on = self.torch.is_autocast_enabled(device)
        return type_name(self.torch.get_autocast_dtype(device)) if is_on else None

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two tensors are equal but for their shapes and a cast. NaN equals NaN."""
        if first is None or first.numel() != second.numel():
            return False
        first = first.to(second).reshape(second.shape)
        return bool(((first == second) | (first.isnan() & second.isnan())).all())

    def joined(self, rounding: list[str]) -> dict[str, Any]:
        """Join the calls along one token axis, into the trace.

        `rounding` has the roundings of autocast, if that was on.
        """
        torch = self.torch
        calls = [call for call in self._calls if any(name.endswith(".x") for name in call)]
        if self.backward and not self._has_run_backward:
            raise ValueError("backward: expected a backward pass inside the with block, got none")
        if not calls:
            return {}
        trained = [call for call in calls if any(".grad_" in name for name in call)]
        trace = {}
        for name, axes in self._axes.items():
            layer, _, own = name.rpartition(".")
            if own.endswith("_normed") and layer not in self.rerouted:
                continue
            holders = trained if own.startswith("grad_") else calls
            # What only some calls have is left out. For x and y that would hide a skipped layer.
            if own in ("x", "y") or (holders and all(name in call for call in holders)):
                parts = [self._in(call, name) for call in calls]
                rows = [t.reshape(-1, *t.shape[-axes:]) for t in parts if t is not None]
                trace[name] = torch.cat(rows)
        for layer, weight in self.rerouted.items():
            if weight is not None:
                trace[f"{layer}.norm_weight"] = weight.detach().to("cpu", copy=True)
        # Autograd rounds each call's share of a 16-bit sum, which no bound on the whole allows for.
        for name, total in self._sums.items():
            if len(trained) == 1 or not (rounding or total.element_size() == 2):
                trace[name] = total
        return trace | self._describe_tokens(calls)

    def _in(self, call: dict[str, Any], name: str) -> Any:
        """A call's tensor, or None. Gradients are zeros if no backward pass went through it."""
        if name in call or ".grad_" not in name:
            return call.get(name)
        forward = call.get(name.replace(".grad_", "."))
        return None if forward is None else self.torch.zeros_like(forward)

    def _describe_tokens(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        """The trace's "call", and its "exit.positions" if the exit has only some of the tokens."""
        torch, numbers, at_exit, start = self.torch, [], [], 0
        for number, call in enumerate(calls):
            leading = next(t for name, t in call.items() if name.endswith(".x")).shape[:-2]
            positions = start + torch.arange(leading.numel()).reshape(leading)
            out = call.get("exit.out", call.get("exit.out_normed"))
            is_whole = out is None or out.shape[:-1].numel() == leading.numel()
            # An exit with fewer tokens is taken to have the last of each sequence.
            at_exit.append((positions if is_whole else positions[..., -1]).flatten())
            numbers.append(torch.full((leading.numel(),), number))
            start += leading.numel()
        described, exit_positions = {"call": torch.cat(numbers)}, torch.cat(at_exit)
        if len(exit_positions) < start:
            described["exit.positions"] = exit_positions
        return described

    def _watch(self, store: dict[str, Any], name: str, tensor: Any) -> bool:
        """Have the tensor's gradient added to `store[name]`. Return whether it can have one.

        The gradient stays zero if the backward pass never reaches the tensor.
        """
        if not (self.backward and tensor.requires_grad and self.torch.is_grad_enabled()):
            return False
        store.setdefault(name, self.torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
        self._hooks.callback(tensor.register_hook(functools.partial(self._add, store[name])).remove)
        return True

    def _add(self, total: Any, gradient: Any) -> None:
        self._has_run_backward = True
        if gradient is not None:
            total += gradient.detach().to("cpu")
