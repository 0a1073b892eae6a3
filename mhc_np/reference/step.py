"""The declaration of one step of the layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mhc_np.arrays import Array, cast, quiet, widen
from mhc_np.tensors import TENSORS, Kind


class Step(NamedTuple):
    """`inputs` and `output` are names in `TENSORS`, which gives their shapes.

    ``forward(*inputs, *options)`` gives the output. ``backward(grad, *inputs, *options)`` gives a
    gradient for each input, as a tuple if there are several. Both take float32 or float64.
    """

    inputs: tuple[str, ...]
    output: str
    forward: Callable[..., Array]
    backward: Callable[..., Any]

    @quiet
    def run(self, *args: Any) -> Array:
        """`forward` for streams of any type: 16 bits are widened, and rounded on the way out."""
        result = self.forward(*self._widened(args))
        is_stream = TENSORS[self.output].kind is Kind.STREAM
        return cast(result, args[0].dtype) if is_stream else result

    @quiet
    def run_backward(self, grad: Array, *args: Any) -> Any:
        """`backward` for streams of any type. Nothing is rounded, since more may be added."""
        return self.backward(widen(grad), *self._widened(args))

    def _widened(self, args: tuple[Any, ...]) -> list[Any]:
        count = len(self.inputs)
        return [*map(widen, args[:count]), *args[count:]]
