"""What a port returned for some inputs, and where that differs from a variant's result."""

import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.judge.verdict import Verdict, by_row, verdict
from mhc_np.verify.spec.evaluation import expect
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Sizes, Variant

# A verdict takes 32 bytes for each value, so only the last few of the large ones are kept.
_LARGE_VERDICT = 2**16
_large_ones: deque["weakref.ref[Observation]"] = deque()
_LARGE_ONES_KEPT = 3
_VARIANTS_KEPT = 4  # in the caches of one observation, since a diagnosis tries hundreds
# An output is hardly checked if zeros would pass in one of this many entries. So one loose scale
# among a layer's three is enough.
_LOOSE_ONE_IN = 3


class Repeats(NamedTuple):
    """Of a call that repeated its tokens: what became of the copies that were not kept.

    Each mask has an entry for each token of the call, and is under an output's name.
    """

    rows: Array  # which row each token is a copy of
    variant: Variant
    wrong: Mapping[str, Array]  # the tokens that are wrong under that variant
    like_their_row: Mapping[str, Array]  # the tokens that are close to the copy that was kept


class Summary(NamedTuple):
    failures: list["Failure"]
    too_loose: frozenset[str]  # outputs for which the tolerance is often as large as the value
    worst_ratio: float  # of any error to its tolerance


@dataclass(eq=False)
class Observation:
    """One case, or some tokens of a dump. Inputs are float64.

    Each row stands for the token at its entry of `positions`, in a call of `sizes`. If that call
    repeated its tokens, the inputs "copies" and "net_copies" say how often.
    """

    case: str
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    sizes: Sizes
    positions: Array
    stress: bool = False
    repeats: Repeats | None = None
    varying: Collection[str] = ()  # outputs in which the copies of a token have different bits
    _verdicts: dict[Variant, dict[str, Verdict]] = field(default_factory=dict, init=False)
    _summaries: dict[Variant, Summary] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # A fused kernel's second half is judged on the streams that its first half stored.
        is_fused = "h_res" in self.inputs and not {"weight", "h_pre"}.isdisjoint(self.inputs)
        if is_fused and "x_next" in self.outputs:
            stored = {"stored_x_next": self.outputs["x_next"].astype(np.float64)}
            self.inputs = {**self.inputs, **stored}

    @property
    def rows(self) -> int:
        return len(self.positions)

    @property
    def is_large(self) -> bool:
        return sum(array.size for array in self.outputs.values()) > _LARGE_VERDICT

    def judge(self, variant: Variant) -> dict[str, Verdict]:
        verdicts = self._verdicts.get(variant)
        if verdicts is None:
            verdicts = {
                name: verdict(variant, name, self.outputs[name], expected)
                for name, expected in expect(variant, self.inputs, self.outputs).items()
            }
            self._make_room()
            self._verdicts[variant] = verdicts
        return verdicts

    def summary(self, variant: Variant) -> Summary:
        if variant not in self._summaries:
            verdicts = self.judge(variant)
            failures = [
                Failure(self, variant, name, found.wrong, by_row(found.excess()))
                for name, found in verdicts.items()
                if found.wrong.any()
            ]
            loose = frozenset(name for name, found in verdicts.items() if is_too_loose(found))
            _forget_all_but_first_and_latest(self._summaries)
            worst = max((found.ratio.max(initial=0) for found in verdicts.values()), default=0)
            self._summaries[variant] = Summary(failures, loose, float(worst))
        return self._summaries[variant]

    def passes(self, variant: Variant) -> bool:
        return not self.summary(variant).failures

    def is_right(self, output: str, variant: Variant) -> bool:
        return all(failure.output != output for failure in self.summary(variant).failures)

    def part(self, names: Collection[str], rows: Array | None = None) -> "Observation":
        """Some of the outputs; and of some rows only, which drops the sums over tokens."""
        outputs = {name: array for name, array in self.outputs.items() if name in names}
        if rows is None:
            return replace(self, outputs=outputs)
        inputs = {name: a[rows] if has_tokens(name) else a for name, a in self.inputs.items()}
        outputs = {name: array[rows] for name, array in outputs.items() if has_tokens(name)}
        positions = self.positions[rows]
        return replace(self, inputs=inputs, outputs=outputs, positions=positions, repeats=None)

    def all_positions(self) -> Array:
        """Those of all the tokens that were judged."""
        return self.positions if self.repeats is None else np.arange(self.sizes.tokens)

    def _make_room(self) -> None:
        if not self.is_large:
            return _forget_all_but_first_and_latest(self._verdicts)
        self._verdicts = {}
        _large_ones.append(weakref.ref(self))
        while len(_large_ones) > _LARGE_ONES_KEPT:
            if (oldest := _large_ones.popleft()()) not in (None, self):
                oldest._verdicts = {}


class Failure(NamedTuple):
    """An output that is wrong in one observation."""

    observation: Observation
    variant: Variant
    output: str
    wrong: Array  # the entries that are still to be explained
    excess: Array  # the largest `Verdict.excess` of each row

    @property
    def key(self) -> tuple[Observation, str]:
        """The same under any variant."""
        return self.observation, self.output

    @property
    def got(self) -> Array:
        return self.observation.outputs[self.output]

    @property
    def verdict(self) -> Verdict:
        return self.observation.judge(self.variant)[self.output]

    def outside(self, region: Array) -> "Failure":
        wrong = self.wrong & ~region
        return self._replace(wrong=wrong, excess=np.where(by_row(wrong), self.excess, 0))

    def entries_of(self, rows: Array) -> Array:
        """From a mask of rows to one of entries. A sum over tokens is touched by any."""
        if not has_tokens(self.output):
            return np.asarray(rows.any())
        return rows.reshape(-1, *[1] * (self.wrong.ndim - 1))

    def wrong_tokens(self) -> Array:
        """Their positions in the call, in order. The output must have tokens."""
        observation, rows = self.observation, by_row(self.wrong)
        repeats = observation.repeats
        if repeats is None:
            return np.unique(observation.positions[rows])
        # If only entries that are not finite are in question, other copies may be wrong otherwise.
        is_as_judged = repeats.variant == self.variant and np.isfinite(self.got[self.wrong]).any()
        known = repeats.wrong if is_as_judged else repeats.like_their_row
        tokens = np.flatnonzero(known[self.output] & rows[repeats.rows])
        return np.union1d(tokens % observation.sizes.tokens, observation.positions[rows])


def failures_of(variant: Variant, observations: Sequence[Observation]) -> list[Failure]:
    """Those of the output that is computed first come first."""
    found = [failure for o in observations for failure in o.summary(variant).failures]
    return sorted(found, key=lambda failure: variant.op.position_of(failure.output))


def remaining(failures: Sequence[Failure]) -> list[Failure]:
    return [failure for failure in failures if failure.wrong.any()]


def of_first_output(failures: Sequence[Failure]) -> list[Failure]:
    return [failure for failure in failures if failure.output == failures[0].output]


def is_too_loose(found: Verdict) -> bool:
    """Whether zeros would pass in a third of the entries, as in one of a layer's three scales."""
    sizes = np.abs(found.expected.value)
    loose = np.count_nonzero((found.expected.allowed >= sizes) & (sizes > 0))
    return bool(loose > 0 and _LOOSE_ONE_IN * loose >= np.count_nonzero(sizes))


def _forget_all_but_first_and_latest(by_variant: dict[Variant, Any]) -> None:
    """The first is the intended variant."""
    for stale in list(by_variant)[1 : 1 - _VARIANTS_KEPT]:
        del by_variant[stale]
