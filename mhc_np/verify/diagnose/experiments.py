"""Tests that call the port again, with one thing changed, to see whether that thing matters."""

from collections.abc import Callable, Mapping

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.judge.observation import Failure, Observation
from mhc_np.verify.ports.port import Port, PortError
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.inputs import in_batches, make_inputs
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant

_OWN_ROUNDINGS = 1000  # a port with a wrong formula rounds in proportion to its own values
_NUDGE = (
    0.05  # of each input: far more than a rounding, and little enough to keep a formula's error
)
_FEWEST_ERRORS = 20  # that can tell noise from a pattern


class Experiments:
    """Holds the port, and the case of each observation that was made of it."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.cases: dict[Observation, Case] = {}

    def rerun(
        self, first: Observation, inputs: Mapping[str, Array] | None = None, tokens: int = 0
    ) -> Observation:
        """With other `inputs`, or with that many `tokens` in each call."""
        case, variant = self.cases[first], self.port.variant
        given = make_inputs(case, variant) | dict(inputs or first.inputs)
        given = {
            name: FORMATS[variant.type_of(name)].round(array)
            for name, array in given.items()
            if name not in ("repeats", "stored_x_next")
        }
        return self.port.run(in_batches(case, first.rows, tokens) if tokens else case, given)

    def is_right_in_batches(self, first: Observation, tokens: int, variant: Variant) -> bool:
        """Whether the same tokens come out right when a call has that many of them."""
        return _unless_it_raises(lambda: self.rerun(first, tokens=tokens).passes(variant))

    @quiet
    def leaks(self, first: Observation) -> bool:
        """Keep every other token, and negate and halve the rest."""
        for parity in (0, 1):
            kept = np.arange(first.rows) % 2 == parity
            inputs = {
                name: np.where(kept, array.T, -0.5 * array.T[..., ::-1]).T
                for name, array in first.inputs.items()
                if has_tokens(name) and name != "squares"
            }

            def changes(inputs: Mapping[str, Array] = inputs, kept: Array = kept) -> bool:
                again = self.rerun(first, {**first.inputs, **inputs})
                return self.differs(
                    first.part(first.outputs, kept), again.part(again.outputs, kept)
                )

            if _unless_it_raises(changes):
                return True
        return False

    @quiet
    def errors_are_noise(self, failure: Failure) -> bool:
        """After a nudge to every input, rounding errors have new signs, and a formula's do not."""
        first, rng = failure.observation, np.random.RandomState(0)
        nudged = {
            name: array * (1 + _NUDGE * rng.standard_normal(array.shape))
            for name, array in first.inputs.items()
        }

        def signs_change() -> bool:
            before = failure.verdict
            after = self.rerun(first, nudged).judge(failure.variant)[failure.output]
            signs = [np.sign(found.got - found.expected.value) for found in (before, after)]
            same = (signs[0] == signs[1])[before.wrong & after.wrong]
            return len(same) >= _FEWEST_ERRORS and same.mean() < 0.7

        return _unless_it_raises(signs_change)

    @quiet
    def differs(self, first: Observation, second: Observation) -> bool:
        """Whether two results for the same inputs are further apart than rounding can put them."""
        variant = self.port.variant
        if have_the_same_values(first, second):
            return False
        if first.passes(variant):
            return not second.passes(variant)
        for name, (got, expected, _) in first.judge(variant).items():
            room = 2 * expected.allowed + _OWN_ROUNDINGS * variant.precision.unit * np.abs(got)
            room = np.maximum(room, FORMATS[variant.type_of(name)].spacing(got))
            other = second.outputs.get(name, got)
            if (np.abs(got - other) > room).any() or (np.isfinite(got) != np.isfinite(other)).any():
                return True
        return False


def have_the_same_values(first: Observation, second: Observation) -> bool:
    return all(
        np.array_equal(array, second.outputs[name], equal_nan=True)
        for name, array in first.outputs.items()
        if name in second.outputs
    )


def _unless_it_raises(test: Callable[[], bool]) -> bool:
    """A test that the port does not let run shows nothing."""
    try:
        return bool(test())
    except PortError:
        return False
