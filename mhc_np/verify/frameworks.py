"""Calling a port that is written in NumPy, PyTorch or JAX."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import Array, as_float
from mhc_np.checks import check_choice
from mhc_np.extras import import_extra

Named = Callable[..., dict[str, Any]]  # a port whose outputs have been given their names
_VIEW_MARGIN = 3


class NumPyFramework:
    has_views, has_autograd = True, False

    def __init__(self, device: Any) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"device: expected None with the framework 'numpy', got {device!r}")

    def context(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def tensor(self, array: Array, dtype: str) -> Any:
        if dtype == "bfloat16":
            return array.astype(import_extra("ml_dtypes", extra="bfloat16", purpose=dtype).bfloat16)
        return array.astype(dtype)

    def view(self, array: Array, dtype: str) -> Any:
        """The same values as a slice of a packed array, whose other entries are not these."""
        margins = [(0, 0)] * (array.ndim - 1) + [(1, _VIEW_MARGIN - 1)]
        packed = self.tensor(np.pad(array, margins, constant_values=0.75), dtype)
        return packed[..., 1 : 1 + array.shape[-1]]

    def array(self, name: str, tensor: Any) -> Array:
        on_host = tensor.copy_to_host() if hasattr(tensor, "copy_to_host") else tensor
        return as_float(name, on_host).astype(np.float64)

    def gradients(
        self, fn: Named, tensors: list[Any], upstream: Mapping[str, Array]
    ) -> tuple[dict[str, Any], list[Any]]:
        raise NotImplementedError


class TorchFramework(NumPyFramework):
    has_autograd = True

    def __init__(self, device: Any) -> None:
        self.torch = import_extra("torch", extra="torch", purpose="framework='torch'")
        try:
            self.device = self.torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(
                f"device: expected one that PyTorch has, got {device!r} ({error})"
            ) from error

    def tensor(self, array: Array, dtype: str) -> Any:
        return self.torch.tensor(array).to(getattr(self.torch, dtype)).to(self.device)

    def array(self, name: str, tensor: Any) -> Array:
        return super().array(
            name, tensor.detach().cpu().double() if self.torch.is_tensor(tensor) else tensor
        )

    def gradients(
        self, fn: Named, tensors: list[Any], upstream: Mapping[str, Array]
    ) -> tuple[dict[str, Any], list[Any]]:
        torch, leaves = self.torch, [tensor.requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            outputs = fn(*leaves)
        live = {
            name: out for name, out in outputs.items() if name in upstream and out.requires_grad
        }
        seeds = [
            torch.tensor(upstream[name]).reshape(out.shape).to(out) for name, out in live.items()
        ]
        grads = [None] * len(leaves)
        if live:
            grads = torch.autograd.grad(list(live.values()), leaves, seeds, allow_unused=True)
        elif leaves[0].numel() and upstream.keys() & outputs.keys():
            raise RuntimeError("no output is attached to autograd, so there is no backward pass")
        return outputs, [
            torch.zeros_like(t) if g is None else g for t, g in zip(leaves, grads, strict=True)
        ]


class JaxFramework(NumPyFramework):
    has_views, has_autograd = False, True

    def __init__(self, device: Any) -> None:
        self.jax = import_extra("jax", extra="jax", purpose="framework='jax'")
        try:
            self.device = self.jax.devices(device)[0] if isinstance(device, str) else device
        except RuntimeError as error:
            raise ValueError(
                f"device: expected one that JAX has, got {device!r} ({error})"
            ) from error

    def context(self, dtype: str) -> contextlib.AbstractContextManager[Any]:
        if dtype == "float64" and not self.jax.config.jax_enable_x64:
            raise ValueError(
                "dtype: expected one that JAX keeps, got float64 without jax_enable_x64"
            )
        return contextlib.nullcontext()

    def tensor(self, array: Array, dtype: str) -> Any:
        return self.jax.device_put(super().tensor(array, dtype), self.device)

    def array(self, name: str, tensor: Any) -> Array:
        return super().array(name, self.jax.device_get(tensor))

    def gradients(
        self, fn: Named, tensors: list[Any], upstream: Mapping[str, Array]
    ) -> tuple[dict[str, Any], list[Any]]:
        outputs, pullback = self.jax.vjp(fn, *tensors)
        seeds = {
            name: upstream.get(name, np.zeros(out.shape)).reshape(out.shape).astype(out.dtype)
            for name, out in outputs.items()
        }
        return outputs, list(pullback(seeds))


def open_framework(name: str, device: Any) -> NumPyFramework:
    classes = {"numpy": NumPyFramework, "torch": TorchFramework, "jax": JaxFramework}
    return classes[check_choice("framework", name, classes)](device)
