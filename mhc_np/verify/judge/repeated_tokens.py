"""Judging a large call that repeats a few distinct tokens, without a reference of its size.

The reference is computed once for each distinct token. Copies that equal each other share a
verdict, so only those that differ are judged on their own.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.files.tensors import widen_bfloat16
from mhc_np.verify.judge.observation import Observation, Repeats
from mhc_np.verify.judge.verdict import are_equal, by_row, verdict
from mhc_np.verify.spec.evaluation import Expected
from mhc_np.verify.spec.inputs import Order
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Sizes, Variant

# How many values are compared at a time, so that no large copy is made.
_CHUNK_VALUES, _CHUNK_VALUES_ON_A_DEVICE = 2**17, 2**21

Tensor = Any  # of any framework


class OnDevice:
    """A tensor that is too large to copy to the host, with the tokens on its first axis.

    Indexing it fetches just those tokens, as a NumPy array.
    """

    def __init__(
        self,
        tensor: Tensor,
        take: Callable[[Tensor, Array], Tensor],
        on_host: Callable[[Tensor], Array],
    ) -> None:
        self._tensor, self._take, self._on_host = tensor, take, on_host
        self.shape, self.dtype = tuple(tensor.shape), self[np.arange(1)].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, tokens: Array) -> Array:
        return self._on_host(self._take(self._tensor, tokens))

    def differ(self, tokens: Array, others: Array) -> Array:
        """For each of the tokens, whether it differs from its counterpart in `others`."""
        copies, wanted = (self._take(self._tensor, at) for at in (tokens, others))
        return self._on_host(_any_entry(copies != wanted) * 1.0) != 0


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
    variant: Variant,
    case: str,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    sizes: Sizes,
    order: Order,
) -> Observation:
    """Make the observation of such a call, with one copy of each distinct token.

    It keeps the first copies, or the worst if copies differ and some are wrong. `inputs` has the
    distinct tokens, and `outputs` has all tokens, in `order`.
    """
    inputs, rows = {**inputs, **order.counts()}, order.rows
    firsts = np.unique(rows, return_index=True)[1]

    def keeping(tokens: Array) -> Observation:
        kept = {
            name: without_signs(name, array, order, tokens)
            if has_tokens(name)
            else as_floats(array)
            for name, array in outputs.items()
        }
        return Observation(case, inputs, kept, sizes, tokens % sizes.tokens)

    observation = keeping(firsts)
    unlike = {
        name: list(differing_copies(name, array, order, firsts))
        for name, array in outputs.items()
        if has_tokens(name)
    }
    observation.varying = [name for name, groups in unlike.items() if groups]
    if not observation.varying:
        return observation

    verdicts = observation.judge(variant)
    ratios = {name: by_row(verdicts[name].ratio)[rows] for name in unlike}
    for name, groups in unlike.items():
        for row, tokens in groups:
            expected = Expected(*(array[row] for array in verdicts[name].expected))
            got = without_signs(name, outputs[name], order, tokens)
            ratios[name][tokens] = by_row(verdict(variant, name, got, expected).ratio)
    worst = np.max([*ratios.values()], axis=0)
    if worst.max() <= 1:
        return observation

    kept = np.array([np.where(rows == row, worst, -1).argmax() for row in range(len(firsts))])
    alike = {name: np.ones(len(rows), bool) for name in unlike}
    for name, near in alike.items():
        for row, tokens in differing_copies(name, outputs[name], order, kept):
            got, exemplar = (
                without_signs(name, outputs[name], order, t) for t in (tokens, kept[[row]])
            )
            room = 2 * verdicts[name].expected.allowed[row]
            near[tokens] = ~by_row(~np.isclose(got, exemplar, 0, room, equal_nan=True))
    wrong = {name: ratio > 1 for name, ratio in ratios.items()}
    return replace(keeping(kept), repeats=Repeats(rows, variant, wrong, alike))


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
    first, exemplar = (
        without_signs(name, array, order, at) for at in (firsts, exemplars[order.rows[firsts]])
    )
    differ = _any_entry((first != exemplar) & ~(np.isnan(first) & np.isnan(exemplar)))[group]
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
    return _any_entry(bits[tokens] != bits[others])


def _any_entry(mask: Tensor) -> Tensor:
    """For each token, whether any of its entries is set."""
    return mask.reshape(len(mask), -1).any(1)
