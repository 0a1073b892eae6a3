"""A user's function, wrapped so that it takes float64 arrays and gives an `Observation`."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.verify.cases import Case, make_inputs
from mhc_np.verify.frameworks import open_framework
from mhc_np.verify.layouts import essential
from mhc_np.verify.observations import Observation
from mhc_np.verify.operations import gradients_of, has_tokens
from mhc_np.verify.variant import Variant


class PortError(Exception):
    """The port raised, or returned something that cannot be compared."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Port:
    def __init__(
        self, fn: Callable[..., Any], variant: Variant, framework: str, device: Any, backward: bool
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn: expected a function, got {type(fn).__name__}")
        self.fn, self.variant, self.backward = fn, variant, backward
        self.framework = open_framework(framework, device)
        if backward and (variant.op.is_backward or not self.framework.has_autograd):
            raise ValueError(
                "backward: expected False unless autograd can differentiate a forward op, "
                "got True; give framework='torch' or 'jax', or check your own backward pass as "
                f"the op {variant.op.base}_backward"
            )
        self.mutated: dict[str, list[str]] = {}  # from an input to the cases that saw it change

    def run(
        self, case: Case, inputs: dict[str, Array] | None = None, views: bool = False
    ) -> Observation:
        op, precision, framework = self.variant.op, self.variant.precision, self.framework
        inputs = make_inputs(case, self.variant) if inputs is None else inputs
        with framework.context(precision.dtype):
            tensors = [
                (framework.view if views and has_tokens(name) else framework.tensor)(
                    inputs[name],
                    self.variant.type_of(name),
                )
                for name in op.inputs
            ]
            try:
                returned = self._call(tensors, inputs)
                # JAX reports errors only once a result is read. A donated input cannot be read.
                outputs = {name: framework.array(name, out) for name, out in returned.items()}
                for name, tensor in zip(op.inputs, tensors, strict=True):
                    deleted = getattr(tensor, "is_deleted", bool)()
                    if not deleted and not np.array_equal(
                        framework.array(name, tensor), inputs[name]
                    ):
                        self.mutated.setdefault(name, []).append(case.name)
            except PortError:
                raise
            except Exception as error:
                raise PortError("raised", _describe(error)) from error

        for name, array in outputs.items():
            trailing = op.trailing_shape(name, case.n, case.width)
            outputs[name] = _reshaped(
                name, array, (case.tokens, *trailing) if has_tokens(name) else trailing
            )
        if self.backward:  # an output that was left out had no say in the gradients
            absent = gradients_of(tuple(set(op.outputs) - outputs.keys()))
            inputs = {name: array for name, array in inputs.items() if name not in absent}
        return Observation(case.name, inputs, outputs, case.tokens, stress=case.stress)

    def _call(self, tensors: list[Any], inputs: Mapping[str, Array]) -> dict[str, Any]:
        if not self.backward:
            return self._named(*tensors)
        op = self.variant.op
        upstream = {name: inputs[f"grad_{name}"] for name in op.outputs}
        outputs, grads = self.framework.gradients(self._named, tensors, upstream)
        if not upstream.keys() & outputs.keys():
            return outputs
        return outputs | dict(zip(gradients_of(op.inputs), grads, strict=True))

    def _named(self, *tensors: Any) -> dict[str, Any]:
        op, result = self.variant.op, self.fn(*tensors)
        if isinstance(result, Mapping):
            for name in result.keys() - set(op.all_outputs):
                raise PortError(
                    "shape", f"expected outputs named {', '.join(op.all_outputs)}, got {name!r}"
                )
            return {name: out for name, out in result.items() if out is not None}
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if len(outputs) != len(op.outputs) or any(out is None for out in outputs):
            got = sum(out is not None for out in outputs)
            raise PortError(
                "shape",
                f"expected {', '.join(op.outputs)} in that order, or a dict, got {got} outputs",
            )
        return dict(zip(op.outputs, outputs, strict=True))


def _describe(error: Exception) -> str:
    """Its first line, and the last place that it passed in the port's own file."""
    first_line = "".join(str(error).strip().splitlines()[:1])[:200]
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    own = [frame for frame in outside if frame.filename == outside[0].filename]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {first_line}"


def _reshaped(name: str, array: Array, shape: Shape) -> Array:
    """Axes of length 1 may come and go, and the last two may be joined."""
    joined = (shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape
    if essential(array.shape) not in (essential(shape), essential(joined)):
        raise PortError("shape", f"expected {name} of shape {shape}, got {array.shape}")
    return array.reshape(shape)
