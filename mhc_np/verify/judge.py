"""Comparing what a port returned with what it should have.

An *observation* is a port's inputs and outputs. Judging it against a variant gives a *verdict* for
each output, and an output with any wrong entry is a *failure*. A *row* is one token that an
observation keeps.

A large call repeats a few distinct tokens. The reference is computed once for each, and only the
copies that differ from the first are judged on their own.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.files.tensors import widen_bfloat16
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.evaluation import Expected, Inputs, expect
from mhc_np.verify.spec.inputs import Order
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Sizes, Variant

_LARGE = 2**16  # values in the outputs of an observation that is slow to judge
# An output is hardly checked if zeros would pass in one of this many entries. So one loose scale
# among a layer's three is enough.
_LOOSE_ONE_IN = 3
# An error this many times its bound is gross. A smaller one can come and go by chance.
GROSS = 20
# How many values are compared at a time, so that no large copy is made.
_CHUNK_VALUES, _CHUNK_VALUES_ON_A_DEVICE = 2**17, 2**21
Tensor = Any  # of any framework
Take = Callable[[Tensor, Array], Tensor]


class Verdict(NamedTuple):
    """One output, compared. `ratio` is each entry's error over its tolerance, and inf for NaN."""

    got: Array
    expected: Expected
    ratio: Array

    @property
    def wrong(self) -> Array:
        return self.ratio > 1

    @property
    def is_too_loose(self) -> bool:
        """Whether the tolerance is so wide that zeros would pass in many of the nonzero entries."""
        sizes = np.abs(self.expected.value)
        loose = np.count_nonzero((self.expected.allowed >= sizes) & (sizes > 0))
        return bool(loose > 0 and _LOOSE_ONE_IN * loose >= np.count_nonzero(sizes))

    @quiet
    def by_row(self) -> tuple[Array, Array, Array]:
        """The wrong entries, and each row's largest severity and largest ratio.

        An entry's *severity* is its error before the output was rounded, in bounds: at least 1 if
        it is wrong, and 0 if not. In 16 bits that shows how large a fault is, where `ratio` mostly
        shows the rounding.
        """
        (value, error, allowed), wrong = self.expected, self.wrong
        severity = np.fmin((np.abs(self.got - value) - (allowed - error)) / error, np.inf)
        return wrong, row_max(np.where(wrong, np.fmax(severity, 1), 0)), row_max(self.ratio)


@quiet
def verdict(variant: Variant, name: str, got: Array, expected: Expected) -> Verdict:
    """Compare the values that the port gave for the output `name` with the expected ones."""
    allowed, format_ = expected.allowed, FORMATS[variant.type_of(name)]
    if "truncate" in variant.precision.rounding and format_.digits < FORMATS["float32"].digits:
        away_from_zero = np.abs(got) > np.abs(expected.value)  # where truncating cannot lead
        allowed = np.where(away_from_zero, (allowed + expected.error) / 2, allowed)
    ratio = np.abs(got - expected.value) / allowed
    if not (ratio.max(initial=0) < np.inf and allowed.max(initial=0) < np.inf):
        ratio[np.isnan(ratio) | np.isinf(allowed)] = np.inf
        # Infinity is right for a mask, and for a result that its type cannot hold.
        reach = np.sign(got) * expected.value + expected.error
        ratio[np.isinf(got) & (reach > format_.largest)] = 0
    return Verdict(got, expected, ratio)


def are_equal(first: Array, second: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to NaN.

    NumPy is slow to allow for NaN, so the plain comparison comes first.
    """
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)


def row_max(values: Array) -> Array:
    """The largest value of each token, or of each row of a parameter."""
    return values.max(tuple(range(1, values.ndim)))


def row_any(mask: Tensor) -> Tensor:
    """For each token, whether any of its entries is set."""
    return mask.reshape(len(mask), math.prod(mask.shape[1:])).any(1)


Verdicts = dict[str, Verdict]


class Summary(NamedTuple):
    """The little that is kept of an observation's verdicts under one variant."""

    wrong: dict[str, tuple[Array, Array, Array]]  # for each wrong output, a `Failure`'s arrays
    too_loose: frozenset[str]
    worst_ratio: float


@dataclass(eq=False)
class Observation:
    """A port's inputs and outputs for one case, or for some tokens of a recording.

    The inputs are float64. Each row stands for the token at its entry of `positions`. If the call
    repeated its tokens, the inputs "copies" and "net_copies" say how often.
    """

    case: Case
    inputs: Inputs
    outputs: Mapping[str, Array]
    positions: Array
    # If the rows stand for other tokens too: each output's `Verdict.ratio` in all tokens of the
    # call, under the intended variant, and NaN in those that were left out.
    ratios: Mapping[str, Array] = field(default_factory=dict)
    varying: Collection[str] = ()  # outputs in which the copies of a token have different bits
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
    def sizes(self) -> Sizes:
        return self.case.sizes

    @property
    def is_large(self) -> bool:
        return sum(array.size for array in self.outputs.values()) > _LARGE

    def judge(self, variant: Variant) -> Verdicts:
        """Compare each output with what the variant gives. Only a summary of that is kept."""
        verdicts = {
            name: verdict(variant, name, self.outputs[name], expected)
            for name, expected in expect(variant, self.inputs, self.outputs).items()
        }
        wrong = {name: v.by_row() for name, v in verdicts.items() if v.wrong.any()}
        loose = frozenset(name for name, v in verdicts.items() if v.is_too_loose)
        worst = max((v.ratio.max(initial=0) for v in verdicts.values()), default=0)
        self._summaries[variant] = Summary(wrong, loose, float(worst))
        return verdicts

    def summary(self, variant: Variant) -> Summary:
        if variant not in self._summaries:
            self.judge(variant)
        return self._summaries[variant]

    def failures(self, variant: Variant) -> list["Failure"]:
        """The outputs that are wrong under this variant."""
        # They are not cached: each refers to this observation, and a cycle would keep its arrays.
        wrong = self.summary(variant).wrong
        return [Failure(self, variant, name, *errors) for name, errors in wrong.items()]

    def passes(self, variant: Variant) -> bool:
        return not self.summary(variant).wrong

    def part(self, names: Collection[str], rows: Array | None = None) -> "Observation":
        """Keep only the outputs in `names`, and only these `rows` if they are given.

        Choosing rows drops the outputs that are sums over the tokens.
        """
        outputs = {name: array for name, array in self.outputs.items() if name in names}
        if rows is None:
            return replace(self, outputs=outputs)
        inputs = take_rows(self.inputs, rows)
        outputs = {name: array[rows] for name, array in outputs.items() if has_tokens(name)}
        return replace(self, inputs=inputs, outputs=outputs, positions=self.positions[rows])


class Failure(NamedTuple):
    """An output that is wrong in one observation."""

    observation: Observation
    variant: Variant
    output: str
    wrong: Array  # a mask of the entries
    severity: Array  # the largest of each row
    ratio: Array  # the largest of each row
    known: Verdict | None = None  # of a sum over more tokens than the observation has

    @property
    def key(self) -> tuple[Observation, str]:
        """Identifies the observation's output, whichever variant it was judged against."""
        return self.observation, self.output

    @property
    def sizes(self) -> Sizes:
        return self.observation.sizes

    @property
    def got(self) -> Array:
        return self.observation.outputs[self.output]

    @property
    def verdict(self) -> Verdict:
        """All the numbers, which are computed again."""
        return self.known or self.observation.part([self.output]).judge(self.variant)[self.output]

    @property
    def not_finite(self) -> Array:
        """A mask of the wrong entries that are NaN or infinite."""
        return self.wrong & ~np.isfinite(self.got)

    def only_not_finite(self) -> "Failure":
        """The failure cut down to its entries that are NaN or infinite, if it has any."""
        return self._replace(wrong=self.not_finite) if self.not_finite.any() else self

    def wrong_along(self, axis: int) -> Array:
        """The indices at which it is wrong, in order. Those of tokens are positions in the call."""
        hits = np.flatnonzero(row_any(np.moveaxis(self.wrong, axis, 0)))
        if axis or not has_tokens(self.output):
            return hits
        ratios = self.observation.ratios.get(self.output, np.zeros(0))
        is_alike = np.isin(np.isinf(ratios), np.isinf(self.ratio[hits]))  # in being finite or not
        return np.union1d(np.flatnonzero((ratios > 1) & is_alike), self.observation.positions[hits])


def failures_of(variant: Variant, observations: Sequence[Observation]) -> list[Failure]:
    """All the failures under this variant, sorted by the order in which outputs are computed."""
    found = [failure for o in observations for failure in o.failures(variant)]
    return sorted(found, key=lambda failure: variant.op.position_of(failure.output))


def of_first_output(failures: Sequence[Failure]) -> list[Failure]:
    """The failures of the same output as the first. Later outputs' errors may follow from it."""
    return [failure for failure in failures if failure.output == failures[0].output]


def of_first_pass(failures: Sequence[Failure]) -> list[Failure]:
    """The failures of the forward pass if it has any, and otherwise those of the gradients."""
    return [f for f in failures if is_gradient(f.output) == is_gradient(failures[0].output)]


def take_rows(arrays: Inputs, rows: Array | slice) -> dict[str, Array]:
    """These tokens of each array that has tokens, and the others whole."""
    return {name: array[rows] if has_tokens(name) else array for name, array in arrays.items()}


# Calls that repeat their tokens.


class OnDevice:
    """A tensor that is too large to copy to the host, with the tokens on its first axis.

    Indexing it fetches just those tokens, as a NumPy array.
    """

    def __init__(self, tensor: Tensor, take: Take, on_host: Callable[[Tensor], Array]) -> None:
        self._tensor, self._take, self._on_host = tensor, take, on_host
        self.shape, self.dtype = tuple(tensor.shape), self[np.arange(1)].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, tokens: Array) -> Array:
        return self._on_host(self._take(self._tensor, tokens))

    def differ(self, tokens: Array, others: Array) -> Array:
        """For each of the tokens, whether it differs from its counterpart in `others`."""
        copies, wanted = (self._take(self._tensor, at) for at in (tokens, others))
        return self._on_host(row_any(copies != wanted) * 1.0) != 0


CallTensor = Array | OnDevice  # a tensor of a call, with the tokens on its first axis


def as_floats(array: Array) -> Array:
    """Copy a port's array to float32 or float64. bfloat16 comes as its bits, in uint16."""
    if array.dtype == np.uint16:
        return widen_bfloat16(array)
    return array.astype(np.float64 if array.itemsize == 8 else np.float32)


def without_signs(name: str, array: CallTensor, order: Order, tokens: Array) -> Array:
    """Fetch some tokens of a tensor as floats. In a gradient, undo the signs of `order`."""
    floats = as_floats(array[tokens])
    return (floats.T * order.signs[tokens].astype(floats.dtype)).T if is_gradient(name) else floats


@quiet
def observe_repeated(
    variant: Variant, case: Case, inputs: Inputs, outputs: Inputs, order: Order
) -> Observation:
    """Make the observation of such a call, with one copy of each distinct token.

    It keeps the first copies, or the worst if copies differ and some are wrong. `inputs` has the
    distinct tokens, and `outputs` has all tokens, in `order`.
    """
    inputs, rows = {**inputs, **order.counts()}, order.rows
    firsts, names = np.unique(rows, return_index=True)[1], [*filter(has_tokens, outputs)]
    sums = {name: as_floats(array) for name, array in outputs.items() if name not in names}
    unlike = {name: list(differing_copies(name, outputs[name], order, firsts)) for name in names}
    varying = [name for name in names if unlike[name]]

    def keeping(tokens: Array, ratios: Inputs) -> Observation:
        kept = {name: without_signs(name, outputs[name], order, tokens) for name in names}
        return Observation(case, inputs, kept | sums, tokens % case.tokens, ratios, varying)

    observation = keeping(firsts, {})
    if not varying:
        return observation
    verdicts = observation.judge(variant)
    ratios = {name: row_max(verdicts[name].ratio)[rows] for name in names}
    for name in varying:
        for row, tokens in unlike[name]:
            expected = Expected(*(array[row] for array in verdicts[name].expected))
            got = without_signs(name, outputs[name], order, tokens)
            ratios[name][tokens] = row_max(verdict(variant, name, got, expected).ratio)
    worst = np.max([*ratios.values()], axis=0)
    if worst.max() <= 1:
        return observation
    kept = np.array([np.where(rows == row, worst, -1).argmax() for row in range(len(firsts))])
    return keeping(kept, ratios if len(rows) == case.tokens else {})


def differing_copies(
    name: str, array: CallTensor, order: Order, exemplars: Array
) -> Iterator[tuple[int, Array]]:
    """Yield a row and some of its copies, for all copies that differ from the row's exemplar.

    `exemplars` has, for each row, the position of the copy to compare with. If the first copy with
    some sign differs from it, all copies with that sign are yielded.
    """
    chunk = _CHUNK_VALUES_ON_A_DEVICE if isinstance(array, OnDevice) else _CHUNK_VALUES
    step = chunk // max(math.prod(array.shape[1:]), 1) + 1
    # Copies with one sign can be compared by their bits, which is several times as fast.
    signed = order.signed_rows if is_gradient(name) else order.rows
    _, firsts, group = np.unique(signed, return_index=True, return_inverse=True)
    first = without_signs(name, array, order, firsts)
    exemplar = without_signs(name, array, order, exemplars[order.rows[firsts]])
    differ = row_any((first != exemplar) & ~(np.isnan(first) & np.isnan(exemplar)))[group]
    for start in range(0, len(group), step):
        part = slice(start, start + step)
        differ[part] |= _differ(array, part, firsts[group[part]])

    for row in np.unique(order.rows[differ]):
        copies = np.flatnonzero(differ & (order.rows == row))
        for start in range(0, len(copies), step):
            yield row, copies[start : start + step]


def are_the_same(first: CallTensor, second: CallTensor) -> bool:
    """Whether two tensors are equal. It takes a few tokens at a time, to make no large copy."""
    parts = np.array_split(np.arange(len(first)), math.prod(first.shape) // _CHUNK_VALUES + 1)
    return first.shape == second.shape and all(are_equal(first[p], second[p]) for p in parts)


def _differ(array: CallTensor, tokens: slice, others: Array) -> Array:
    """For each of the tokens, whether it differs from its counterpart in `others`."""
    if isinstance(array, OnDevice):
        return array.differ(np.arange(*tokens.indices(len(array))), others)
    bits = array.view(f"u{array.itemsize}")
    return row_any(bits[tokens] != bits[others])
