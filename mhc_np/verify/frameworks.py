"""The tensors and the autograd of NumPy, PyTorch, JAX and MLX, behind one interface."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape, as_float, is_float
from mhc_np.checks import check_choice
from mhc_np.extras import import_extra
from mhc_np.verify.judge import Tensor
from mhc_np.verify.spec.cases import Abilities
from mhc_np.verify.spec.variant import HUGE

Named = Callable[..., dict[str, Tensor]]  # a port whose outputs have been given their names
Pullback = Callable[[Mapping[str, Tensor]], list[Tensor]]  # from the outputs' upstream gradients


class NumPyFramework:
    """Makes, changes and reads a port's tensors. The other frameworks override what differs."""

    has_views = True  # and with them, tensors that can be changed in place
    has_autograd = False
    modes: tuple[str, ...] = ()  # of autograd, besides the usual one

    def __init__(self, device: Any) -> None:
        if device not in (None, "cpu"):
            raise ValueError(f"device: expected None with the framework 'numpy', got {device!r}")

    def check_type(self, dtype: str) -> None:
        """Raise if the framework would quietly turn this type into another."""

    def context(self, mode: str = "") -> contextlib.AbstractContextManager[Any]:
        """The context in which the port is called. `mode` is one of `modes`, or the usual one."""
        return contextlib.nullcontext()

    def tensor(self, array: Array, dtype: str, order: Array | None = None, axis: int = 0) -> Tensor:
        """Make a contiguous tensor on the device, with its `axis` gathered in `order`."""
        if dtype == "bfloat16":
            dtype = import_extra("ml_dtypes", extra="bfloat16", purpose=dtype).bfloat16
        converted = array.astype(dtype, order="C")
        return converted if order is None else converted.take(order, axis)

    def take(self, tensor: Tensor, order: Array, axis: int = 0) -> Tensor:
        """Gather along an axis, on the tensor's device."""
        return tensor.take(order, axis)

    def is_own(self, tensor: Tensor) -> bool:
        """Whether it is this framework's tensor, which may lie on a device."""
        return False

    def memory(self) -> float:
        """The size of the device's memory, in bytes."""
        if not hasattr(os, "sysconf"):  # on Windows
            return Abilities().memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def full(self, shape: tuple[int, ...], value: float, like: Tensor) -> Tensor:
        return np.full(shape, value, like.dtype)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return np.broadcast_to(tensor, shape)

    def overwrite(self, tensor: Tensor, values: Tensor) -> None:
        tensor[...] = values

    def copy(self, tensor: Tensor) -> Tensor:
        """A tensor with the same values, which a port may write to under autograd."""
        return tensor

    def on_host(self, name: str, tensor: Tensor) -> Array:
        """The tensor as a NumPy array, uncopied if possible. bfloat16 comes as bits, in uint16."""
        array = tensor.copy_to_host() if hasattr(tensor, "copy_to_host") else tensor
        if not (isinstance(array, np.ndarray) and is_float(array.dtype) and array.dtype.isnative):
            array = as_float(name, array)
        return np.asarray(array).view(np.uint16) if array.dtype.name == "bfloat16" else array

    def differentiate(self, fn: Named, tensors: list[Tensor]) -> tuple[dict[str, Tensor], Pullback]:
        """Call `fn` under autograd. Return its outputs, and the function for its backward pass."""
        raise NotImplementedError

    def is_differentiable(self, output: Tensor) -> bool:
        """Whether the output is attached to autograd."""
        return True


class TorchFramework(NumPyFramework):
    has_autograd = True
    modes = "no_grad", "requires_grad"

    def __init__(self, device: Any) -> None:
        self.torch = import_extra("torch", extra="torch", purpose="framework='torch'")
        try:
            self.device = self.torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise _no_such_device("PyTorch", device, error) from error

    def context(self, mode: str = "") -> contextlib.AbstractContextManager[Any]:
        return self.torch.set_grad_enabled(mode != "no_grad") if mode else super().context()

    def tensor(self, array: Array, dtype: str, order: Array | None = None, axis: int = 0) -> Tensor:
        torch = self.torch
        tensor = torch.tensor(np.ascontiguousarray(array)).to(getattr(torch, dtype)).to(self.device)
        return tensor if order is None else self.take(tensor, order, axis)

    def take(self, tensor: Tensor, order: Array, axis: int = 0) -> Tensor:
        return tensor.detach().index_select(axis, self.torch.tensor(order, device=tensor.device))

    def is_own(self, tensor: Tensor) -> bool:
        return bool(self.torch.is_tensor(tensor))

    def memory(self) -> float:
        if self.device.type != "cuda":
            return super().memory()
        return self.torch.cuda.get_device_properties(self.device).total_memory

    def full(self, shape: tuple[int, ...], value: float, like: Tensor) -> Tensor:
        return like.new_full(shape, value)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor.expand(shape)

    def overwrite(self, tensor: Tensor, values: Tensor) -> None:
        with self.torch.no_grad():
            tensor.copy_(values)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def on_host(self, name: str, tensor: Tensor) -> Array:
        if not self.is_own(tensor):
            return super().on_host(name, tensor)
        tensor = tensor.detach().cpu()
        if tensor.dtype == self.torch.bfloat16:
            return tensor.view(self.torch.int16).numpy().view(np.uint16)
        return super().on_host(name, tensor.numpy())

    def differentiate(self, fn: Named, tensors: list[Tensor]) -> tuple[dict[str, Tensor], Pullback]:
        torch, leaves = self.torch, [tensor.requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            outputs = fn(*leaves)

        def pullback(upstream: Mapping[str, Tensor]) -> list[Tensor]:
            live = {name: outputs[name] for name in upstream if outputs[name].requires_grad}
            grads = [None] * len(leaves)
            if live:
                seeds = [_seed(upstream[name], out, self).to(out) for name, out in live.items()]
                grads = torch.autograd.grad(list(live.values()), leaves, seeds, allow_unused=True)
            elif leaves[0].numel():
                raise RuntimeError("no output is attached to autograd, so it has no gradient")
            pairs = zip(leaves, grads, strict=True)
            return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in pairs]

        return outputs, pullback

    def is_differentiable(self, output: Tensor) -> bool:
        return bool(output.requires_grad)


class JaxFramework(NumPyFramework):
    has_views = False
    has_autograd = True

    def __init__(self, device: Any) -> None:
        self.jax = import_extra("jax", extra="jax", purpose="framework='jax'")
        try:
            self.device = self.jax.devices(device)[0] if isinstance(device, str) else device
        except RuntimeError as error:
            raise _no_such_device("JAX", device, error) from error

    def check_type(self, dtype: str) -> None:
        if dtype == "float64" and not self.jax.config.jax_enable_x64:
            raise ValueError("dtype: expected one that JAX keeps, got float64 with x64 off")

    def tensor(self, array: Array, dtype: str, order: Array | None = None, axis: int = 0) -> Tensor:
        if order is not None and len(order) * array.size > HUGE * array.shape[axis]:
            return self.take(self.tensor(array, dtype), order, axis)
        # On the host, where gathering compiles nothing.
        return self.jax.device_put(super().tensor(array, dtype, order, axis), self.device)

    def is_own(self, tensor: Tensor) -> bool:
        return isinstance(tensor, self.jax.Array)

    def memory(self) -> float:
        device = self.device if isinstance(self.device, self.jax.Device) else self.jax.devices()[0]
        return (device.memory_stats() or {}).get("bytes_limit") or super().memory()

    def on_host(self, name: str, tensor: Tensor) -> Array:
        return super().on_host(name, self.jax.device_get(tensor))

    def differentiate(self, fn: Named, tensors: list[Tensor]) -> tuple[dict[str, Tensor], Pullback]:
        outputs, jax_pullback = self.jax.vjp(fn, *tensors)

        def pullback(upstream: Mapping[str, Tensor]) -> list[Tensor]:
            # On the host, where reshaping compiles nothing.
            seeds = {name: np.zeros(out.shape, out.dtype) for name, out in outputs.items()}
            for name, grad in upstream.items():
                seeds[name] = _seed(np.asarray(grad), outputs[name], self).astype(seeds[name].dtype)
            return list(jax_pullback(seeds))

        return outputs, pullback


class MlxFramework(NumPyFramework):
    has_views = False
    has_autograd = True

    def __init__(self, device: Any) -> None:
        self.mx = import_extra("mlx.core", extra="mlx", purpose="framework='mlx'")
        if isinstance(device, str):
            kind = check_choice("device", device, ("cpu", "gpu"))
            device = self.mx.Device(getattr(self.mx, kind))
        self.device = self.mx.default_device() if device is None else device
        if not self.mx.is_available(self.device):
            raise _no_such_device("MLX", self.device, "it is not available")

    def context(self, mode: str = "") -> contextlib.AbstractContextManager[Any]:
        return self.mx.stream(self.device)

    def tensor(self, array: Array, dtype: str, order: Array | None = None, axis: int = 0) -> Tensor:
        wide = "float32" if dtype == "bfloat16" else dtype
        tensor = self.mx.array(super().tensor(array, wide), getattr(self.mx, wide))
        tensor = tensor.astype(getattr(self.mx, dtype), stream=self.device)
        return tensor if order is None else self.take(tensor, order, axis)

    def take(self, tensor: Tensor, order: Array, axis: int = 0) -> Tensor:
        return self.mx.take(tensor, self.mx.array(order), axis, stream=self.device)

    def is_own(self, tensor: Tensor) -> bool:
        return isinstance(tensor, self.mx.array)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.mx.broadcast_to(tensor, shape)

    def on_host(self, name: str, tensor: Tensor) -> Array:
        if not self.is_own(tensor):
            return super().on_host(name, tensor)
        is_bfloat16 = tensor.dtype == self.mx.bfloat16
        tensor = tensor.view(self.mx.uint16) if is_bfloat16 else tensor
        self.mx.eval(tensor)  # a lazy kernel raises here, and would abort inside NumPy's call
        return np.array(tensor) if is_bfloat16 else super().on_host(name, np.array(tensor))

    def differentiate(self, fn: Named, tensors: list[Tensor]) -> tuple[dict[str, Tensor], Pullback]:
        outputs = fn(*tensors)

        def pullback(upstream: Mapping[str, Tensor]) -> list[Tensor]:
            def chosen(*leaves: Tensor) -> list[Tensor]:
                results = fn(*leaves)
                return [results[name] for name in upstream]

            pairs = [(grad, outputs[name]) for name, grad in upstream.items()]
            seeds = [_seed(grad, out, self).astype(out.dtype) for grad, out in pairs]
            return list(self.mx.vjp(chosen, tensors, seeds)[1])

        return outputs, pullback


FRAMEWORKS = {
    "numpy": NumPyFramework,
    "torch": TorchFramework,
    "jax": JaxFramework,
    "mlx": MlxFramework,
}


def _no_such_device(framework: str, device: Any, cause: object) -> ValueError:
    return ValueError(f"device: expected one that {framework} has, got {device!r} ({cause})")


def _seed(upstream: Tensor, output: Tensor, framework: NumPyFramework) -> Tensor:
    """Give an upstream gradient the output's shape. Each split-K part gets that of their sum."""
    shape = tuple(output.shape)
    if np.prod(shape) == np.prod(upstream.shape):
        return upstream.reshape(shape)
    return framework.broadcast(upstream.reshape(shape[1:]), shape)


# Arrangements: ways to lay the same values out in memory, other than contiguously. Each is a view
# of a buffer at least as large as the contiguous tensor, so a port that ignores the strides reads
# wrong values, and not past the end.

# From a contiguous tensor to an equal one, which is the same if the arrangement does not apply.
Arrangement = Callable[[NumPyFramework, Tensor], Tensor]
_FILLER = 0.75  # what the buffer holds outside the view: any ordinary number but 0


def _within(spread: Callable[[Shape], Shape], view: Callable[[Tensor], Tensor]) -> Arrangement:
    """An arrangement that copies the tensor into `view` of a buffer, whose shape `spread` gives."""

    def arrange(framework: NumPyFramework, tensor: Tensor) -> Tensor:
        arranged = view(framework.full(spread(tuple(tensor.shape)), _FILLER, like=tensor))
        framework.overwrite(arranged, tensor)
        return arranged

    return arrange


def _swapped(first: int, second: int, axes: int) -> Arrangement:
    """An arrangement that stores a tensor of at least so many `axes` with two of them swapped."""

    def arrange(framework: NumPyFramework, tensor: Tensor) -> Tensor:
        shape = tuple(tensor.swapaxes(first, second).shape)
        return _within(lambda _: shape, lambda a: a.swapaxes(first, second))(framework, tensor)

    return lambda framework, tensor: arrange(framework, tensor) if tensor.ndim >= axes else tensor


def _broadcast(framework: NumPyFramework, tensor: Tensor) -> Tensor:
    """Give a stride of 0 to the first or second axis, if the values along it are all the same."""
    for first in (np.s_[:1], np.s_[:, :1])[: tensor.ndim - 1]:
        if tensor[first].shape != tensor.shape and (tensor == tensor[first]).all():
            buffer = framework.full(tuple(tensor.shape), _FILLER, like=tensor)
            framework.overwrite(buffer[first], tensor[first])
            return framework.broadcast(buffer[first], tensor.shape)
    return tensor


_SLICE = _within(lambda s: (*s[:-1], s[-1] + 3), lambda a: a[..., 1:-2])
_EVERY_OTHER_ENTRY = _within(lambda s: (*s[:-1], 2 * s[-1]), lambda a: a[..., ::2])
_EVERY_OTHER_ROW = _within(lambda s: (2 * s[0], *s[1:]), lambda a: a[::2])
# Each arrangement with its layout, and the words that a report uses.
ARRANGEMENTS = [
    ("views", _SLICE, "a slice of a wider array"),
    ("permuted", _swapped(-1, -2, axes=2), "stored with its last two axes swapped"),
    ("permuted", _swapped(0, 1, axes=3), "stored with its first two axes swapped"),
    ("strided", _EVERY_OTHER_ENTRY, "every other entry of a wider array"),
    ("strided", _EVERY_OTHER_ROW, "every other row of a longer array"),
    ("broadcast", _broadcast, "broadcast, with a stride of 0"),
]
