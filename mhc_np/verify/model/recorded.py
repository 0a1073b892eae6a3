"""The tensors and gradients that `record` has seen in each call of a model, and their trace."""

import contextlib
import functools
from typing import Any

from mhc_np.verify.spec.variant import type_name

_WITH_GRADIENTS = "x", "y", "u", "x_next", "out"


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
