"""What a port returned for some inputs, and how far that is from a variant's result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.model import Expected, expect
from mhc_np.verify.operations import has_tokens
from mhc_np.verify.precision import FORMATS
from mhc_np.verify.variant import Variant


@dataclass(eq=False)
class Observation:
    """One case, or the tokens of a dump from `first_token` on. Arrays are float64."""

    case: str
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    total_tokens: int
    first_token: int = 0
    stress: bool = False
    _verdicts: dict[Variant, dict[str, "Verdict"]] = field(default_factory=dict, init=False)

    @property
    def tokens(self) -> int:
        return next(len(array) for name, array in self.inputs.items() if has_tokens(name))

    def judge(self, variant: Variant) -> dict[str, "Verdict"]:
        if variant not in self._verdicts:
            for stale in list(self._verdicts)[1:-2]:  # the intended one, and the latest, stay
                del self._verdicts[stale]
            self._verdicts[variant] = {
                name: verdict(variant, name, self.outputs[name], expected)
                for name, expected in expect(variant, self.inputs, self.outputs).items()
            }
        return self._verdicts[variant]

    def passes(self, variant: Variant) -> bool:
        return not any(verdict.wrong.any() for verdict in self.judge(variant).values())

    def part(self, names: Collection[str], tokens: Array | None = None) -> "Observation":
        """Some of the outputs; and of some tokens only, which drops sums over tokens."""
        outputs = {name: array for name, array in self.outputs.items() if name in names}
        if tokens is None:
            return replace(self, outputs=outputs)
        inputs = {name: a[tokens] if has_tokens(name) else a for name, a in self.inputs.items()}
        outputs = {name: array[tokens] for name, array in outputs.items() if has_tokens(name)}
        return replace(self, inputs=inputs, outputs=outputs)


class Verdict(NamedTuple):
    """On one output. `ratio` is each entry's error over its tolerance, and inf for NaN."""

    got: Array
    expected: Expected
    ratio: Array

    @property
    def wrong(self) -> Array:
        return self.ratio > 1


@quiet
def verdict(variant: Variant, name: str, got: Array, expected: Expected) -> Verdict:
    ratio = np.abs(got - expected.value) / expected.allowed
    ratio[np.isnan(ratio) | np.isinf(expected.allowed)] = np.inf
    # Infinity is right for a mask, and for a result that its type cannot hold.
    format_ = FORMATS[variant.type_of(name)]
    ratio[np.isinf(got) & (np.sign(got) * expected.value + expected.error > format_.largest)] = 0
    return Verdict(got, expected, ratio)


def by_token(values: Array) -> Array:
    """The largest value of each token."""
    return values.max(tuple(range(1, values.ndim)))
