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
    """Calls the port again, on changed forms of an observation.

    `cases` has the case from which each observation was made.
    """

    def __init__(self, port: Port) -> None:
        self.port = port
        self.cases: dict[Observation, Case] = {}

    def rerun(
        self,
        first: Observation,
        inputs: Mapping[str, Array] | None = None,
        case: Case | None = None,
    ) -> Observation:
        """Run an observation's case again, with some `inputs` replaced, or as another `case`."""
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
        """Like `rerun`, but return None if the call would be huge or the port raises."""
        if (case or self.cases[first]).sizes.is_huge:
            return None
        try:
            return self.rerun(first, inputs, case)
        except PortError:
            return None

    def in_batches(self, first: Observation, tokens: int) -> Observation | None:
        """Run the same distinct tokens again, with `tokens` in each call."""
        return self.attempt(first, case=self.cases[first].with_rows(first.rows, tokens))

    def with_one_token(self, first: Observation, token: Mapping[str, Array]) -> Observation | None:
        """Run a call of the same size, filled with copies of one token."""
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
    """Whether the outputs that both observations have are exactly equal."""
    return all(
        are_equal(array, second.outputs[name])
        for name, array in first.outputs.items()
        if name in second.outputs
    )
