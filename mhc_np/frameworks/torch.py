"""The layer on PyTorch's tensors, under autograd and `torch.func`. It computes on the CPU."""

from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float
from mhc_np.extras import import_extra
from mhc_np.frameworks.functions import Functions, Passes, Tensor

__all__ = ["collapse", "layer_post", "layer_pre", "sinkhorn"]

torch = import_extra("torch", extra="torch", purpose="mhc_np.frameworks.torch")
_Function: Any = torch.autograd.Function


class _InNumpy(_Function):
    """Runs a pair of `Passes` under autograd.

    The backward pass goes through this class too, as another forward pass. That way `torch.func`
    unwraps its tensors before NumPy sees them.
    """

    @staticmethod
    def forward(passes: Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = passes.forward(*(None if t is None else t.detach().cpu() for t in tensors))
        return tuple(_from_numpy(result).to(tensors[0].device) for result in results)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.passes = inputs[0]
        context.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        passes, tensors, count = context.passes, context.saved_tensors, len(grads)

        def gradients(*args: Tensor) -> list[Array]:
            return [g for g in passes.backward(args[:count], *args[count:]) if g is not None]

        results = iter(_apply(Passes(gradients, _no_second_derivative), *grads, *tensors))
        return None, *(None if t is None else next(results).to(t.device) for t in tensors)

    @staticmethod
    def vmap(info: Any, axes: Any, passes: Passes, *tensors: Tensor) -> tuple[Any, int]:
        """Call once for each sample, so that each gets its own gradients of the parameters."""
        pairs = list(zip(tensors, axes[1:], strict=True))
        samples = [
            _apply(passes, *(t if axis is None else t.select(axis, k) for t, axis in pairs))
            for k in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*samples, strict=True))), 0


@torch.compiler.disable  # torch.compile would replace NumPy's functions by PyTorch's
def _apply(passes: Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
    return _InNumpy.apply(passes, *tensors)


def _no_second_derivative(*args: Any) -> Any:
    raise NotImplementedError("mhc_np has no second derivatives")


def _convert(name: str, value: ArrayLike) -> Tensor:
    return value if torch.is_tensor(value) else _from_numpy(as_float(name, value).copy())


def _from_numpy(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


_functions = Functions(_convert, _apply)
sinkhorn, collapse = _functions.sinkhorn, _functions.collapse
layer_pre, layer_post = _functions.layer_pre, _functions.layer_post
