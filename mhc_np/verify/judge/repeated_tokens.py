"""Judging a large call that repeats a few distinct tokens, without a reference of its size."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.files.tensors import widen_bfloat16
from mhc_np.verify.judge.observation import Copies, Observation
from mhc_np.verify.judge.verdict import by_row, verdict
from mhc_np.verify.spec.evaluation import Expected
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Sizes, Variant

_CHUNK_VALUES = 2**17


def as_floats(array: Array) -> Array:
    """A copy in float32 or float64. A port's bfloat16 comes as its bits, in uint16."""
    if array.dtype == np.uint16:
        return widen_bfloat16(array)
    return array.astype(np.float64 if array.itemsize == 8 else np.float32)


def observe_repeated(
    variant: Variant,
    case: str,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    sizes: Sizes,
    order: Array,
) -> Observation:
    """`inputs` has the distinct tokens, and `outputs` all of them, in `order`.

    Every copy is judged. The observation keeps the first of each token, or the worst if any is
    wrong.
    """
    _, firsts, repeats = np.unique(order, return_index=True, return_counts=True)
    inputs = {**inputs, "repeats": repeats.astype(np.float64)}

    def keeping(tokens: Array) -> Observation:
        kept = {n: as_floats(a[tokens] if has_tokens(n) else a) for n, a in outputs.items()}
        return Observation(case, inputs, kept, sizes, tokens % sizes.tokens)

    observation = keeping(firsts)
    verdicts = {name: v for name, v in observation.judge(variant).items() if has_tokens(name)}
    ratios = {name: by_row(found.ratio)[order] for name, found in verdicts.items()}
    for name, found in verdicts.items():
        for row, tokens in unlike_copies(outputs[name], order, firsts):
            expected = Expected(*(array[row] for array in found.expected))
            got = as_floats(outputs[name][tokens])
            ratios[name][tokens] = by_row(verdict(variant, name, got, expected).ratio)

    worst = np.max([np.zeros(len(order)), *ratios.values()], axis=0)
    if worst.max() <= 1:
        return observation
    kept = np.array([np.where(order == row, worst, -1).argmax() for row in range(len(firsts))])
    alike = {
        name: _near_their_row(outputs[name], order, kept, found.expected.allowed)
        for name, found in verdicts.items()
    }
    wrong = {name: ratio > 1 for name, ratio in ratios.items()}
    return replace(keeping(kept), copies=Copies(order, variant, wrong, alike))


def unlike_copies(array: Array, order: Array, models: Array) -> Iterator[tuple[int, Array]]:
    """For each row, a few at a time, the tokens whose bits differ from those of its model."""
    bits = array.view(f"u{array.itemsize}")
    step = _CHUNK_VALUES // max(array[0].size, 1) + 1
    for row, model in enumerate(models):
        copies = np.flatnonzero(order == row)
        for start in range(0, len(copies), step):
            tokens = copies[start : start + step]
            differ = (bits[tokens] != bits[model]).reshape(len(tokens), -1).any(1)
            if differ.any():
                yield row, tokens[differ]


@quiet
def _near_their_row(array: Array, order: Array, models: Array, allowed: Array) -> Array:
    near = np.ones(len(order), bool)
    for row, tokens in unlike_copies(array, order, models):
        got, model = as_floats(array[tokens]), as_floats(array[models[row] : models[row] + 1])
        near[tokens] = ~by_row(~np.isclose(got, model, 0, 2 * allowed[row], equal_nan=True))
    return near
