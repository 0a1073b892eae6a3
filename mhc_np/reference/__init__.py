"""The definition of every operation, in NumPy alone. Inputs are taken as already checked.

Read a layer's steps in the order in which they run:

- `logits`: from the streams x to the logits z, which `clamps` limits in some conventions.
- `gates`: from z to h_pre and h_post.
- `residuals/`: from z to h_res, with a module for each constraint.
- `mixing`: from x to the sublayer's input u, and from its output y to the next streams.

`history`, `projections` and `matrix_mixing` serve the mixing of earlier states. `float_range` and
`assignment` matter only for extreme values, and can be skipped.

Each backward pass stands under its forward pass. It takes `grad`, the gradient of the result, and
then the forward pass's arguments. Each step of a layer is declared at the end of its file as a
`Step`. Equation numbers are those of the paper. Every array but the parameters has one token axis,
its first. A "mask" is a logit of −inf, which gives a weight of 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mhc_np.arrays import Array, cast, quiet, widen
from mhc_np.tensors import TENSORS, Kind


class Step(NamedTuple):
    """One step of the layer: its two passes, and its tensors by their names in `TENSORS`.

    ``forward(*inputs, *options)`` gives the output. ``backward(grad, *inputs, *options)`` gives a
    gradient for each input, as a tuple if there are several. Both take float32 or float64.
    """

    inputs: tuple[str, ...]
    output: str
    forward: Callable[..., Array]
    backward: Callable[..., Any]

    @quiet
    def run(self, *args: Any) -> Array:
        """Run `forward` on widened inputs. A stream result is rounded to the first input's type."""
        result = self.forward(*self._widened(args))
        is_stream = TENSORS[self.output].kind is Kind.STREAM
        return cast(result, args[0].dtype) if is_stream else result

    @quiet
    def run_backward(self, grad: Array, *args: Any) -> Any:
        """Run `backward` on widened inputs. Nothing is rounded, since more terms may be added."""
        return self.backward(widen(grad), *self._widened(args))

    def _widened(self, args: tuple[Any, ...]) -> list[Any]:
        count = len(self.inputs)
        return [*map(widen, args[:count]), *args[count:]]
