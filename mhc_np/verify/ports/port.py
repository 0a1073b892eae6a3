"""A user's function, wrapped so that it takes float64 arrays and gives an `Observation`."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape
from mhc_np.checks import check_flag
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.judge.repeated_tokens import (
    OnDevice,
    Tensor,
    are_the_same,
    as_floats,
    differing_copies,
    observe_repeated,
    without_signs,
)
from mhc_np.verify.judge.verdict import are_equal
from mhc_np.verify.ports.frameworks import Pullback, open_framework
from mhc_np.verify.spec.cases import BY_CONTRACT, LAYOUTS, WAYS, Abilities, Case
from mhc_np.verify.spec.inputs import Order, make_inputs, token_order
from mhc_np.verify.spec.operations import (
    IN_PLACE,
    SPLIT_K,
    STATES_FIRST,
    gradients_of,
    has_channels,
    has_tokens,
    is_gradient,
    squeezed,
)
from mhc_np.verify.spec.variant import Variant

Tensors = dict[str, Tensor]
_LARGEST_KEPT_PARAMETER = 2**16  # values; larger ones would hold too much memory
_MOST_ERROR_CHARACTERS = 200  # of an exception that a report quotes
_VERIFIER = Path(__file__).parents[1]


class PortError(Exception):
    """The port raised, or returned something that cannot be compared.

    `fault` is the name to report. Errors with the same `kind` are reported as one, though their
    messages may quote other sizes.
    """

    def __init__(self, fault: str, message: str, kind: str) -> None:
        super().__init__(message)
        self.fault, self.kind = fault, kind
        self.may_refuse = False  # a port may refuse such inputs, so the error is only a warning
        self.is_about_nan = False  # the inputs held NaN


@dataclass
class Call:
    """A forward pass that has run. Its backward pass waits for `Port.finish`."""

    case: Case
    inputs: Mapping[str, Array]
    order: Order | None
    tensors: Tensors
    outputs: Tensors
    pullback: Pullback | None
    unused_gradients: tuple[str, ...] = ()  # upstream ones that had no say in the result


class Port:
    """Calls a user's function in its framework, and reads back the results.

    `run` does a whole case. Tests that come between a call's parts use `tensors`, `start`, and then
    `finish` or `observe`. Changed inputs and outputs of a wrong type are noted on the way.
    """

    def __init__(
        self, fn: Callable[..., Any], variant: Variant, framework: str, device: Any, backward: bool
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn: expected a function, got {type(fn).__name__}")
        self.fn, self.variant, self.backward = fn, variant, check_flag("backward", backward)
        self.framework = open_framework(framework, device)
        self.framework.check_type(variant.precision.dtype)
        self.framework.check_type(variant.type_of("bias"))
        if backward and (variant.op.is_backward or not self.framework.has_autograd):
            raise ValueError(
                "backward: expected False unless autograd can differentiate a forward op, "
                "got True; give framework='torch' or 'jax', or check your own backward pass as "
                f"the op {variant.op.base}_backward"
            )
        self.mutated: dict[str, list[str]] = {}  # from an input to the cases that saw it change
        self.other_types: dict[str, str] = {}  # from an output to a type that it should not have
        # While these live, no later parameter gets their address, by which a port may cache them.
        self._parameters: list[Tensor] = []

    @property
    def abilities(self) -> Abilities:
        """Which kinds of cases the port can be given, under its framework and its contract."""
        lacking = {"interleaved": not self.backward, "autograd_modes": not self.framework.modes}
        ways = tuple(way for way in WAYS if not lacking.get(way))
        refusals, contract = {}, self.variant.contract
        if "in_place" in contract:
            refusals["broadcast"] = BY_CONTRACT  # such a view cannot be written to
        if "contiguous" in contract:
            refusals |= dict.fromkeys(LAYOUTS, BY_CONTRACT)
        if not self.framework.has_views:
            refusals |= dict.fromkeys(LAYOUTS, "the framework has no views")
            refusals["reused_tensors"] = "the framework's tensors cannot be changed"
        has_gradients = self.backward or self.variant.op.is_backward
        return Abilities(has_gradients, LAYOUTS, ways, refusals, self.framework.memory())

    def run(self, case: Case, inputs: Mapping[str, Array] | None = None) -> Observation:
        """Run the case in the plain way, on contiguous tensors. `inputs` replace the drawn ones.

        A case with more distinct tokens than a call takes is run in several calls.
        """
        inputs = make_inputs(case, self.variant) if inputs is None else inputs
        order = token_order(case)
        if order is None or len(order.rows) == case.tokens:
            return self.observe(self.start(case, inputs, self.tensors(inputs, order)))

        calls, results = [], []
        for batch in map(Order, *(part.reshape(-1, case.tokens) for part in order)):
            calls.append(self.start(case, inputs, self.tensors(inputs, batch), order=batch))
            results.append({name: as_floats(a) for name, a in self.finish(calls[-1]).items()})
        names = [name for name in results[0] if all(name in result for result in results)]
        outputs: dict[str, Any] = {
            name: np.concatenate([result[name] for result in results])
            if has_tokens(name)
            else np.sum([result[name] for result in results], axis=0, dtype=np.float64)
            for name in names
            # Sums that were each rounded to 16 bits cannot be judged as one.
            if has_tokens(name) or self.variant.type_of(name) in ("float32", "float64")
        }
        return self._observation(calls[0], outputs, order)

    def tensors(self, inputs: Mapping[str, Array], order: Order | None) -> Tensors:
        """Make the framework's tensors for one call, with the tokens repeated in `order`."""
        tensors = {}
        with self.framework.context():
            for name in self.argument_names():
                array, rows = inputs[name], order.rows if order and has_tokens(name) else None
                if order and is_gradient(name):
                    array = np.stack([array, -array], 1).reshape(-1, *array.shape[1:])
                    rows = order.signed_rows
                axis, type_name = int(name in STATES_FIRST), self.variant.type_of(name)
                array = array.swapaxes(0, axis)
                tensors[name] = self.framework.tensor(array, type_name, rows, axis)
                if not has_tokens(name) and inputs[name].size <= _LARGEST_KEPT_PARAMETER:
                    self._parameters.append(tensors[name])
        return tensors

    def argument_names(self) -> tuple[str, ...]:
        """The op's inputs, and with `backward` the upstream gradients for autograd."""
        return self.variant.op.inputs + gradients_of(
            self._differentiated() if self.backward else ()
        )

    def start(
        self,
        case: Case,
        inputs: Mapping[str, Array],
        tensors: Tensors,
        mode: str = "",
        order: Order | None = None,
    ) -> Call:
        """Run the forward pass.

        A `mode` is one of the framework's `modes`, and leaves out the backward pass.
        """
        arguments, pullback = [tensors[name] for name in self.variant.op.inputs], None
        with self._as_port_errors(mode):
            if mode == "requires_grad":
                outputs, _ = self.framework.differentiate(
                    self._call_with_writable_inputs, arguments
                )
            elif self.backward and not mode:
                outputs, pullback = self.framework.differentiate(
                    self._call_with_writable_inputs, arguments
                )
            else:
                outputs = self._call_and_name_outputs(*arguments)
        order = token_order(case) if order is None else order
        return Call(case, inputs, order, tensors, outputs, pullback)

    def finish(self, call: Call) -> dict[str, Array]:
        """Run the backward pass if it is due, and read all the results."""
        with self._as_port_errors():
            # JAX reports errors only once a result is read.
            results = self._read(call)
            if call.pullback:
                self._pull_back(call, call.pullback)
                results = self._read(call)
            self._look_for_changed_inputs(call, results)
        return results

    def observe(self, call: Call) -> Observation:
        """Finish the call, and pair its results with its inputs."""
        return self._observation(call, self.finish(call), call.order)

    def _observation(
        self, call: Call, outputs: Mapping[str, Array], order: Order | None
    ) -> Observation:
        """Pair the outputs with the inputs that had a say in them."""
        case, op = call.case, self.variant.op
        used = set(self.argument_names()) - set(call.unused_gradients)
        inputs = {name: array for name, array in call.inputs.items() if name in used}
        if self.variant.convention.residual == "identity" and "h_res" in op.forward_inputs:
            outputs = {name: a for name, a in outputs.items() if name != "grad_h_res"}
        if order is None:
            kept = {name: as_floats(array) for name, array in outputs.items()}
            observation = Observation(case.name, inputs, kept, case.sizes, np.arange(case.tokens))
        else:
            observation = observe_repeated(
                self.variant, case.name, inputs, outputs, case.sizes, order
            )
        observation.stress = case.values.stress
        return observation

    @property
    def _is_in_place(self) -> bool:
        return "in_place" in self.variant.contract

    def _call_with_writable_inputs(self, *tensors: Tensor) -> Tensors:
        """Call the port under autograd, with copies of the inputs that it may write over.

        Autograd lets nothing be written over the tensors that it differentiates by.
        """
        names = self.variant.op.inputs if self._is_in_place else ()
        return self._call_and_name_outputs(
            *(
                self.framework.copy(tensor) if name in IN_PLACE else tensor
                for name, tensor in zip_longest(names, tensors)
            )
        )

    def _differentiated(self) -> tuple[str, ...]:
        """The outputs that may get an upstream gradient."""
        op = self.variant.op
        return op.forward_outputs + ((op.own_pre,) if op.own_pre else ())

    def _pull_back(self, call: Call, pullback: Pullback) -> None:
        """Run the backward pass, and add the inputs' gradients to the call's outputs.

        Without a lag nothing needs h_pre's gradient, so a port may return h_pre detached.
        """
        op, outputs = self.variant.op, call.outputs
        used = [name for name in self._differentiated() if name in outputs]
        own_pre = op.own_pre or ""
        if own_pre in used and not self.variant.has_lag:
            used = [n for n in used if n != own_pre or self.framework.is_differentiable(outputs[n])]
        call.unused_gradients = gradients_of(tuple(set(self._differentiated()) - set(used)))
        call.pullback = None
        if used:
            grads = pullback({name: call.tensors[f"grad_{name}"] for name in used})
            call.outputs = outputs | dict(zip(gradients_of(op.inputs), grads, strict=True))

    def _read(self, call: Call) -> dict[str, Array]:
        """Fetch the call's outputs, and note any of a wrong type."""
        results = {}
        for name, tensor in call.outputs.items():
            results[name] = array = self._readable(name, tensor, call.case)
            if name not in SPLIT_K or array.dtype != np.float64:  # which the sum of parts has
                self._note_type(name, "bfloat16" if array.dtype == np.uint16 else array.dtype.name)
        return results

    def _readable(self, name: str, tensor: Tensor, case: Case) -> Any:
        """Fetch a tensor, in its usual shape and with the tokens first.

        The streams of a huge call stay where they are, as an `OnDevice`.
        """
        framework, shape = self.framework, self.variant.shape_of(name, case.sizes)
        on_host = functools.partial(framework.on_host, name)
        stays = case.sizes.is_huge and has_channels(name) and framework.is_own(tensor)
        tensor = tensor if stays else on_host(tensor)
        tensor = tensor.swapaxes(0, 1) if name in STATES_FIRST and tensor.ndim > 1 else tensor
        tensor = _reshaped(name, tensor, shape)
        return OnDevice(tensor, framework.take, on_host) if stays else tensor

    def _note_type(self, output: str, type_name: str) -> None:
        """Note the output in `other_types` if its type is wrong.

        Streams must come back in their type. The rest may also have the type computed with.
        """
        precision = self.variant.precision
        accepted = {precision.dtype}
        if not has_channels(output):
            accepted |= {self.variant.type_of(output), precision.compute_type}
        if type_name not in accepted:
            self.other_types.setdefault(output, type_name)

    def _look_for_changed_inputs(self, call: Call, results: Mapping[str, Array]) -> None:
        """Note in `mutated` each input that the call has changed, unless its contract allows it."""
        for name in self.variant.op.inputs:
            tensor, given = call.tensors[name], call.inputs[name]
            if getattr(tensor, "is_deleted", bool)():  # JAX's donated inputs cannot be read
                continue
            array, changed = self._readable(name, tensor, call.case), False
            written = results.get(IN_PLACE.get(name, "")) if self._is_in_place else None
            if written is not None and are_the_same(array, written):
                continue
            if has_tokens(name) and call.order and len(array) == len(call.order.rows):
                rows, firsts, at = np.unique(
                    call.order.rows, return_index=True, return_inverse=True
                )
                changed = any(differing_copies(name, array, call.order._replace(rows=at), firsts))
                array, given = without_signs(name, array, call.order, firsts), given[rows]
            if changed or not are_equal(as_floats(array), given):
                self.mutated.setdefault(name, []).append(call.case.name)

    def _call_and_name_outputs(self, *tensors: Tensor) -> Tensors:
        """Call the port, and turn the tensor, tuple or dict that it returns into a dict."""
        op, result = self.variant.op, self.fn(*tensors)
        if isinstance(result, Mapping):
            for name in result.keys() - set(op.all_outputs):
                message = f"expected outputs named {', '.join(op.all_outputs)}, got {name!r}"
                raise PortError("shape", message, kind=message)
            return {name: out for name, out in result.items() if out is not None}
        outputs, names = list(result) if isinstance(result, tuple | list) else [result], op.outputs
        if op.own_pre and not op.is_backward and len(outputs) == len(names) + 1:
            names = (*names, op.own_pre)
        if len(outputs) != len(names) or any(out is None for out in outputs):
            got = sum(out is not None for out in outputs)
            message = (
                f"expected {', '.join(op.outputs)} in that order, or a dict, got {got} outputs"
            )
            raise PortError("shape", message, kind="count")
        return dict(zip(names, outputs, strict=True))

    @contextlib.contextmanager
    def _as_port_errors(self, mode: str = "") -> Iterator[None]:
        """Enter the framework's context, and turn any exception into a `PortError`."""
        try:
            with self.framework.context(mode):
                yield
        except PortError:
            raise
        except Exception as error:
            where = f"{type(error).__name__}{_source_location(error)}"
            first_line = "".join(str(error).strip().splitlines()[:1])[:_MOST_ERROR_CHARACTERS]
            words = "".join(character for character in first_line if character.isalpha())
            raise PortError("raised", f"{where}: {first_line}", kind=where + words) from error


def _source_location(error: Exception) -> str:
    """Say where the port raised, as in " at kernel.py:12".

    That is the innermost frame, and also the last one in the port's own file if that is another.
    """
    frames = list(traceback.extract_tb(error.__traceback__))
    inside = [k for k, frame in enumerate(frames) if Path(frame.filename).is_relative_to(_VERIFIER)]
    frames = frames[inside[-1] + 1 :]
    if not frames:
        return ""
    own = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    innermost, last_own = (f"{Path(f.filename).name}:{f.lineno}" for f in (frames[-1], own))
    return f" at {innermost}" if own is frames[-1] else f" at {innermost} (from {last_own})"


def _reshaped(name: str, array: Array, shape: Shape) -> Array:
    """Give a port's array the expected shape, or raise a `PortError`.

    Axes of length 1 may come and go, and the last two of three may be joined. Split-K parts are
    summed.
    """
    joined = (shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape
    if squeezed(array.shape) in (squeezed(shape), squeezed(joined)):
        return array.reshape(shape)
    if name in SPLIT_K and squeezed(array.shape[1:]) == squeezed(shape):
        return as_floats(array).sum(0, dtype=np.float64).reshape(shape)
    raise PortError("shape", f"expected {name} of shape {shape}, got {array.shape}", kind=name)
