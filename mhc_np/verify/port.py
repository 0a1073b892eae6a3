"""A user's function, the *port*, wrapped to take float64 arrays and give an `Observation`."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mhc_np.arrays import Array, Shape, quiet
from mhc_np.checks import check_choice, check_flag
from mhc_np.verify.bounds.formats import HALF_TYPES
from mhc_np.verify.frameworks import FRAMEWORKS, Pullback
from mhc_np.verify.judge import (
    Observation,
    OnDevice,
    Tensor,
    are_equal,
    are_the_same,
    as_floats,
    differing_copies,
    observe_repeated,
    without_signs,
)
from mhc_np.verify.spec.cases import BY_CONTRACT, LAYOUTS, WAYS, Abilities, Case
from mhc_np.verify.spec.evaluation import Inputs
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
_VERIFIER = Path(__file__).parent


class PortError(Exception):
    """The port raised, or returned something that cannot be compared.

    `fault` is the name to report. Errors with the same `kind` are reported as one, though their
    messages may quote other sizes.
    """

    def __init__(self, fault: str, message: str, kind: str) -> None:
        super().__init__(message)
        self.fault, self.kind = fault, kind
        self.may_refuse = False  # a port may refuse such inputs, so the error is only a warning


@dataclass
class Call:
    """A forward pass that has run. Its backward pass waits for `Port.finish`."""

    case: Case
    inputs: Inputs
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
        self.framework = FRAMEWORKS[check_choice("framework", framework, FRAMEWORKS)](device)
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

    def run(self, case: Case, inputs: Inputs | None = None) -> Observation:
        """Run the case in the plain way, on contiguous tensors. `inputs` replace the drawn ones.

        A case with more distinct tokens than a call takes is run in several calls.
        """
        inputs = make_inputs(case, self.variant) if inputs is None else inputs
        order = token_order(case)
        if order is None or len(order.rows) == case.tokens:
            return self.observe(self.start(case, inputs, self.tensors(inputs, order)))

        calls, results = [], []
        for batch in map(Order, *(part.reshape(-1, case.tokens) for part in order)):
            call = self.start(case, inputs, self.tensors(inputs, batch))
            calls.append(replace(call, order=batch))
            results.append({name: as_floats(a) for name, a in self.finish(calls[-1]).items()})
        names = [name for name in results[0] if all(name in result for result in results)]
        outputs = {n: np.concatenate([r[n] for r in results]) for n in filter(has_tokens, names)}
        # Sums that were each rounded to 16 bits cannot be judged as one.
        for name in names:
            if not (has_tokens(name) or self.variant.type_of(name) in HALF_TYPES):
                outputs[name] = np.array([result[name] for result in results], float).sum(0)
        return self._observation(calls[0], outputs, order)

    @quiet
    def tensors(self, inputs: Inputs, order: Order | None) -> Tensors:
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
        upstream = gradients_of(self._differentiated()) if self.backward else ()
        return self.variant.op.inputs + upstream

    def start(self, case: Case, inputs: Inputs, tensors: Tensors, mode: str = "") -> Call:
        """Run the forward pass.

        A `mode` is one of the framework's `modes`, and leaves out the backward pass.
        """
        arguments, pullback = [tensors[name] for name in self.variant.op.inputs], None
        with self._as_port_errors(mode):
            if mode == "requires_grad" or (self.backward and not mode):
                fn = functools.partial(self._call_with_writable_inputs, case)
                outputs, pullback = self.framework.differentiate(fn, arguments)
            else:
                outputs = self._named(self.fn(*arguments), case)
        return Call(case, inputs, token_order(case), tensors, outputs, None if mode else pullback)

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

    def _observation(self, call: Call, results: Inputs, order: Order | None) -> Observation:
        """Pair the outputs with the inputs that had a say in them."""
        used = set(self.argument_names()) - set(call.unused_gradients)
        inputs = {name: array for name, array in call.inputs.items() if name in used}
        outputs = {name: a for name, a in results.items() if not self.variant.is_unused(name)}
        if order is not None:
            return observe_repeated(self.variant, call.case, inputs, outputs, order)
        outputs = {name: as_floats(array) for name, array in outputs.items()}
        return Observation(call.case, inputs, outputs, np.arange(call.case.tokens))

    @property
    def _is_in_place(self) -> bool:
        return "in_place" in self.variant.contract

    def _call_with_writable_inputs(self, case: Case, *tensors: Tensor) -> Tensors:
        """Call the port under autograd, with copies of the inputs that it may write over.

        Autograd lets nothing be written over the tensors that it differentiates by.
        """
        pairs = zip_longest(self.variant.op.inputs if self._is_in_place else (), tensors)
        arguments = [self.framework.copy(t) if name in IN_PLACE else t for name, t in pairs]
        return self._named(self.fn(*arguments), case)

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
                rows, firsts, at = np.unique(call.order.rows, True, True)
                changed = any(differing_copies(name, array, call.order._replace(rows=at), firsts))
                array, given = without_signs(name, array, call.order, firsts), given[rows]
            if changed or not are_equal(as_floats(array), given):
                self.mutated.setdefault(name, []).append(call.case.name)

    def _named(self, result: Any, case: Case) -> Tensors:
        """Turn the tensor, tuple or dict that the port has returned into a dict."""
        op, names = self.variant.op, list(self.variant.op.all_outputs)
        if not isinstance(result, Mapping):
            outputs = list(result) if isinstance(result, tuple | list) else [result]
            given = sum(out is not None for out in outputs[: len(op.outputs)])
            if given < len(op.outputs) or len(outputs) > len(names):
                got = f"got {sum(out is not None for out in outputs)} outputs"
                message = f"expected {', '.join(op.outputs)} in that order, or a dict, {got}"
                raise PortError("shape", message, kind="count")
            # A tuple may end with the logits and leave out h_pre, which is shorter.
            is_longer = tuple(getattr(outputs[-1], "shape", ()))[-1:] > (case.n,)
            if names[-1] == "logits" and len(outputs) == len(names) - 1 and is_longer:
                names.remove("h_pre")
            result = dict(zip(names, outputs, strict=False))
        for name in result.keys() - set(names):
            message = f"expected outputs named {', '.join(names)}, got {name!r}"
            raise PortError("shape", message, kind=message)
        return {name: out for name, out in result.items() if out is not None}

    @contextlib.contextmanager
    def _as_port_errors(self, mode: str = "") -> Iterator[None]:
        """Enter the framework's context, and turn any exception into a `PortError`."""
        try:
            with np.errstate(all="ignore"), self.framework.context(mode):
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
