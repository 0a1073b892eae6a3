"""Tests that call the port again, with one thing changed, to see whether that thing matters."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.judge.verdict import are_equal
from mhc_np.verify.ports.port import Port, PortError
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.inputs import make_inputs

# The tolerances are for the right formula. A wrong one rounds in proportion to its own terms, which
# may cancel, so it is allowed this many roundings of a token's largest value.
_OWN_ROUNDINGS = 1000


class Experiments:
    """Holds the port, and the case of each observation that was made of it."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.cases: dict[Observation, Case] = {}

    def rerun(
        self,
        first: Observation,
        inputs: Mapping[str, Array] | None = None,
        case: Case | None = None,
    ) -> Observation:
        """The same case again, with some other `inputs`, or as another `case`."""
        case, variant = case or self.cases[first], self.port.variant
        given = {**first.inputs, **(inputs or {})}
        rounded = {
            name: FORMATS[variant.type_of(name)].round(given.get(name, drawn))
            for name, drawn in make_inputs(case, variant).items()
        }
        return self.port.run(case, rounded)

    def attempt(
        self,
        first: Observation,
        inputs: Mapping[str, Array] | None = None,
        case: Case | None = None,
    ) -> Observation | None:
        """`rerun`, or None if the call is huge or the port raises: such a test shows nothing."""
        if (case or self.cases[first]).sizes.is_huge:
            return None
        try:
            return self.rerun(first, inputs, case)
        except PortError:
            return None

    def in_batches(self, first: Observation, tokens: int) -> Observation | None:
        """The same distinct tokens, with that many in each call."""
        return self.attempt(first, case=self.cases[first].with_rows(first.rows, tokens))

    def with_one_token(self, first: Observation, token: Mapping[str, Array]) -> Observation | None:
        """A call of the same size, filled with copies of that token."""
        case = self.cases[first].with_rows(1, first.sizes.tokens)
        return self.attempt(replace(first, inputs={}), token, case)

    @quiet
    def differs(self, first: Observation, second: Observation) -> bool:
        """Whether two results for the same inputs are further apart than rounding can put them."""
        variant = self.port.variant
        if have_the_same_values(first, second):
            return False
        if first.passes(variant):
            return not second.passes(variant)
        for name, (got, expected, _) in first.judge(variant).items():
            sizes = np.where(np.isfinite(got), np.abs(got), 0)
            largest = sizes.max(tuple(range(1, got.ndim)), keepdims=True, initial=0)
            room = 2 * expected.allowed + _OWN_ROUNDINGS * variant.precision.unit * largest
            room = np.maximum(room, FORMATS[variant.type_of(name)].spacing(got))
            other = second.outputs.get(name, got)
            if (np.abs(got - other) > room).any() or (np.isfinite(got) != np.isfinite(other)).any():
                return True
        return False


def have_the_same_values(first: Observation, second: Observation) -> bool:
    return all(
        are_equal(array, second.outputs[name])
        for name, array in first.outputs.items()
        if name in second.outputs
    )
