"""`Observation`: what a port returned for some inputs. `Failure`: an output of it that is wrong.

An observation can be judged against any variant, which is how a diagnosis tests its guesses.
"""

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
    """How each token fared, in a call that repeats its tokens and gets some copies wrong.

    The observation keeps only one copy of each. The masks here have an entry for every token of the
    call, and are under the outputs' names.
    """

    rows: Array  # which row each token is a copy of
    variant: Variant
    wrong: Mapping[str, Array]  # the tokens that are wrong under that variant
    like_their_row: Mapping[str, Array]  # the tokens that are close to the copy that was kept


class Summary(NamedTuple):
    """The little that is kept of an observation's verdicts under one variant."""

    wrong: dict[str, tuple[Array, Array]]  # a Failure's `wrong` and `excess`, for each wrong output
    too_loose: frozenset[str]  # outputs for which the tolerance is often as large as the value
    worst_ratio: float  # of any error to its tolerance


@dataclass(eq=False)
class Observation:
    """A port's inputs and outputs for one case, or for some tokens of a dump.

    The inputs are float64. Each row stands for the token at its entry of `positions`, in a call of
    `sizes`. If that call repeated its tokens, the inputs "copies" and "net_copies" say how often.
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
        """Whether it is slow to judge, and its verdicts take too much memory to keep."""
        return sum(array.size for array in self.outputs.values()) > _LARGE_VERDICT

    def judge(self, variant: Variant) -> dict[str, Verdict]:
        """Compare each output with what the variant gives."""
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
        """Judge the outputs, and return which are wrong, with a few figures."""
        if variant not in self._summaries:
            verdicts = self.judge(variant)
            wrong = {
                name: (found.wrong, by_row(found.excess()))
                for name, found in verdicts.items()
                if found.wrong.any()
            }
            loose = frozenset(name for name, found in verdicts.items() if is_too_loose(found))
            _forget_all_but_first_and_latest(self._summaries)
            worst = max((found.ratio.max(initial=0) for found in verdicts.values()), default=0)
            self._summaries[variant] = Summary(wrong, loose, float(worst))
        return self._summaries[variant]

    def failures(self, variant: Variant) -> list["Failure"]:
        """The outputs that are wrong under this variant."""
        # They are not cached: each refers to this observation, and a cycle would keep its arrays.
        wrong = self.summary(variant).wrong
        return [Failure(self, variant, name, *errors) for name, errors in wrong.items()]

    def passes(self, variant: Variant) -> bool:
        return not self.summary(variant).wrong

    def is_right(self, output: str, variant: Variant) -> bool:
        return output not in self.summary(variant).wrong

    def part(self, names: Collection[str], rows: Array | None = None) -> "Observation":
        """Keep only the outputs in `names`, and only these `rows` if they are given.

        Choosing rows drops the outputs that are sums over the tokens.
        """
        outputs = {name: array for name, array in self.outputs.items() if name in names}
        if rows is None:
            return replace(self, outputs=outputs)
        inputs = {name: a[rows] if has_tokens(name) else a for name, a in self.inputs.items()}
        outputs = {name: array[rows] for name, array in outputs.items() if has_tokens(name)}
        positions = self.positions[rows]
        return replace(self, inputs=inputs, outputs=outputs, positions=positions, repeats=None)

    def all_positions(self) -> Array:
        """The positions in the call of the rows, or of all its tokens if it has `repeats`."""
        return self.positions if self.repeats is None else np.arange(self.sizes.tokens)

    def _make_room(self) -> None:
        """Forget older verdicts, here or in other large observations, before one is added."""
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
        """Identifies the observation's output, whichever variant it was judged against."""
        return self.observation, self.output

    @property
    def got(self) -> Array:
        return self.observation.outputs[self.output]

    @property
    def verdict(self) -> Verdict:
        return self.observation.judge(self.variant)[self.output]

    def outside(self, region: Array) -> "Failure":
        """The same failure, without the wrong entries that the mask `region` covers."""
        wrong = self.wrong & ~region
        return self._replace(wrong=wrong, excess=np.where(by_row(wrong), self.excess, 0))

    def entries_of(self, rows: Array) -> Array:
        """Turn a mask of rows into one that broadcasts against the output.

        A sum over the tokens is wholly covered if any row is.
        """
        if not has_tokens(self.output):
            return np.asarray(rows.any())
        return rows.reshape(-1, *[1] * (self.wrong.ndim - 1))

    def wrong_tokens(self) -> Array:
        """The positions in the call of the wrong tokens, in order. The output must have tokens."""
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
    """All the failures under this variant, sorted by the order in which outputs are computed."""
    found = [failure for o in observations for failure in o.failures(variant)]
    return sorted(found, key=lambda failure: variant.op.position_of(failure.output))


def remaining(failures: Sequence[Failure]) -> list[Failure]:
    """The failures that still have wrong entries."""
    return [failure for failure in failures if failure.wrong.any()]


def of_first_output(failures: Sequence[Failure]) -> list[Failure]:
    """The failures of the same output as the first. Later outputs' errors may follow from it."""
    return [failure for failure in failures if failure.output == failures[0].output]


def is_too_loose(found: Verdict) -> bool:
    """Whether the tolerance is so wide that zeros would pass in many of the nonzero entries."""
    sizes = np.abs(found.expected.value)
    loose = np.count_nonzero((found.expected.allowed >= sizes) & (sizes > 0))
    return bool(loose > 0 and _LOOSE_ONE_IN * loose >= np.count_nonzero(sizes))


def _forget_all_but_first_and_latest(by_variant: dict[Variant, Any]) -> None:
    """Trim a cache to its latest few entries and its first, which is the intended variant's."""
    for stale in list(by_variant)[1 : 1 - _VARIANTS_KEPT]:
        del by_variant[stale]
