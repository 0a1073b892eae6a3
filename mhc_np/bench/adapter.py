"""A port as the benchmarks need it. This is their only module that reaches into the verifier."""

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from mhc_np import verify
from mhc_np.arrays import Array
from mhc_np.bench import devices
from mhc_np.bench.clock import Task
from mhc_np.bench.devices import Traffic
from mhc_np.ops.sinkhorn import sinkhorn
from mhc_np.verify.fitting import best_placement
from mhc_np.verify.port import Port
from mhc_np.verify.spec.cases import Case, Selection, select_cases
from mhc_np.verify.spec.inputs import make_inputs, token_order
from mhc_np.verify.spec.operations import IN_PLACE, gradients_of, has_tokens
from mhc_np.verify.spec.variant import Sizes, as_list, intended

__all__ = ["Adapter", "Sizes"]

TOKENS = 1, 4, 32, 256, 2048  # from decoding to prefill
WIDTH, SIMPLEX_WIDTH = 4096, 16
_DISTINCT_VALUES = 2**21  # of an input. Beyond that its tokens repeat, which is quicker to draw.
_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
_DECLARED = "convention", "dtype", "options", "rounding", "parameter_dtype", "contract"


class Adapter:
    """A port of an op, with the keywords of `verify.check`."""

    def __init__(self, op: str, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        if "cases" in keywords:
            raise TypeError("cases: this does not apply to timing; give tokens and widths instead")
        bound = inspect.signature(verify.check).bind(op, function, **keywords)
        bound.apply_defaults()
        self.how: dict[str, Any] = dict(bound.arguments)
        how = self.how
        for name in ("rounding", "contract", "streams"):
            how[name] = as_list(name, how[name])
        how["contract"].append("contiguous")  # as all that is timed is
        self.variant = intended(op, *(how[name] for name in _DECLARED))
        self.op = self.variant.op
        self._port()  # which checks the other keywords

    def sizes(self) -> list[Sizes]:
        """Each combination of the sizes that were named, or else of the usual ones."""
        tokens, widths = self.how["tokens"], self.how["widths"]
        tokens = as_list("tokens", TOKENS if tokens is None else tokens)
        usual = SIMPLEX_WIDTH if self.op.is_simplex else WIDTH
        widths = as_list("widths", usual if widths is None else widths)
        streams = self.how["streams"]
        selection = Selection(None, streams, widths, tokens, "quick", self.how["seed"])
        select_cases(self.variant, selection, self._port().abilities)  # which checks them
        if 0 in tokens:
            raise ValueError(f"tokens: expected counts of at least 1 to time, got {tokens}")
        streams = streams[:1] if self.op.is_simplex else streams
        axes = streams, widths if self.op.has_width else [1], tokens
        return list(dict.fromkeys(Sizes(int(t), int(n), int(c)) for n, c, t in product(*axes)))

    def check(self, sizes: Sizes) -> verify.Report:
        """Run the verifier's quick cases, all at this size."""
        at = {"tokens": [sizes.tokens], "streams": [sizes.n], "widths": [sizes.width]}
        how: dict[str, Any] = self.how | at | {"level": "quick"}
        report = verify.check(**how)
        if any(fault.name == "interrupted" for fault in report.faults):
            raise KeyboardInterrupt
        return report

    def error(self, sizes: Sizes) -> float:
        """The largest error over its tolerance, on ordinary values. Above 1 the port is wrong."""
        port, at = self._port(), ([sizes.n], [sizes.width], [sizes.tokens])
        selection = Selection([f"tokens_{sizes.tokens}"], *at, "quick", self.how["seed"])
        (case,) = select_cases(self.variant, selection, port.abilities)
        observation = port.run(case)
        if not observation.outputs:
            return math.inf
        return observation.summary(best_placement(self.variant, [observation])).worst_ratio

    def traffic(self, sizes: Sizes) -> Traffic:
        """The fewest bytes that a call can move: each input and each output once."""
        variant, names = self.variant, self.op.inputs + self.op.outputs
        names += gradients_of(names) if self.how["backward"] else ()
        size = {
            name: math.prod(variant.shape_of(name, sizes)) * _BYTES[variant.type_of(name)]
            for name in names
        }
        of_tokens = sum(size[name] for name in names if has_tokens(name))
        return Traffic(sum(size.values()) - of_tokens, of_tokens)

    def fingerprints(self, sizes: Sizes) -> dict[str, bytes]:
        """A hash of each result's bits, for the inputs that are timed."""
        port, (case, inputs) = self._port(), self._inputs(sizes)
        call = port.start(case, inputs, port.tensors(inputs, token_order(case)))
        port.finish(call)
        with port.framework.context():
            arrays = {name: port.framework.on_host(name, t) for name, t in call.outputs.items()}
        return {
            name: hashlib.sha256(np.ascontiguousarray(a).data).digest()
            for name, a in arrays.items()
        }

    def task(self, sizes: Sizes) -> Task:
        """The call, warmed up, on tensors that are made already. Its parameters rotate."""
        port, (case, inputs) = self._port(), self._inputs(sizes)
        framework, names, function = port.framework, self.op.inputs, port.fn
        tensors = port.tensors(inputs, token_order(case))

        def argument(name: str) -> Any:
            if has_tokens(name):
                return tensors[name]
            return framework.tensor(inputs[name], self.variant.type_of(name))

        def on_copies(*arguments: Any) -> Any:  # autograd lets no input be written over
            pairs = zip(names, arguments, strict=True)
            return port.fn(*(framework.copy(a) if name in IN_PLACE else a for name, a in pairs))

        mode = "" if port.backward or not framework.modes else "no_grad"
        context = partial(framework.context, mode)
        with context():
            lists = [[argument(name) for name in names] for _ in range(self.traffic(sizes).copies)]
            if port.backward:
                function = on_copies if "in_place" in self.variant.contract else function
                function = devices.with_gradients(function, self.how["framework"], lists[0])
            return devices.rotating(function, lists)._replace(context=context)

    def device(self) -> str:
        framework = self._port().framework
        with framework.context():
            return devices.device_of(framework.tensor(np.ones(1), "float32"))

    def copy_task(self, traffic: Traffic) -> Task:
        """A copy that moves those bytes on the port's device."""
        framework = self._port().framework
        to_device = partial(framework.tensor, dtype="float32")
        with framework.context():
            task = devices.copying(traffic, None if self.device() == devices.HOST else to_device)
        return task._replace(context=framework.context)

    def _port(self) -> Port:
        how = self.how
        return Port(how["fn"], self.variant, how["framework"], how["device"], how["backward"])

    def _inputs(self, sizes: Sizes) -> tuple[Case, Mapping[str, Array]]:
        """Ordinary values, which are the same for every port, whatever rounding it declares."""
        case = Case("timing", width=sizes.width, n=sizes.n, seed=self.how["seed"])
        in_a_token = math.prod(self.variant.shape_of(self.op.forward_inputs[0], sizes)[1:])
        case = case.with_rows(
            min(sizes.tokens, max(_DISTINCT_VALUES // in_a_token, 2)), sizes.tokens
        )
        how: dict[str, Any] = self.how | {"rounding": (), "contract": ()}
        variant = intended(self.op.name, *(how[name] for name in _DECLARED))
        inputs = dict(make_inputs(case, variant))
        if "h_res" in self.op.forward_inputs and variant.convention.residual != "identity":
            # So that streams which a port mixes in place, again and again, do not overflow.
            inputs["h_res"] = sinkhorn(inputs["h_res"], backend="numpy")
        return case, inputs
