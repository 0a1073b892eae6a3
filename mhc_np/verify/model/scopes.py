"""The tokens to which a fault is confined, as when an engine has another kernel for decoding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.diagnose.evidence import GROSS
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.model.report import list_numbers
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.report import plural
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant


class Scope(NamedTuple):
    """The tokens in which the port makes a mistake."""

    tokens: Array | None = None  # a mask, or None for all
    words: str = ""  # to append to a message


def excess_by_token(traced: TracedOp, variant: Variant) -> Array:
    """Each token's largest `Verdict.excess`: 0 if it is right, and NaN if it is not judged."""
    excess = np.full(traced.sizes.tokens, np.nan)
    for chunk in (chunk for chunk in traced.chunks("") if chunk.rows):
        excess[chunk.positions] = 0
        for verdict in chunk.part([*filter(has_tokens, chunk.outputs)]).judge(variant).values():
            excess[chunk.positions] = np.maximum(excess[chunk.positions], by_row(verdict.excess()))
    return excess


def narrower_scopes(excess: Array, call: Array | None) -> Iterator[Scope]:
    """Yield the scopes worth trying: the calls with wrong tokens, and then those tokens alone.

    Each comes only if it leaves out some right tokens. `call` has each token's call, if that is
    known.
    """
    wrong, right = excess > 0, excess == 0
    in_wrong_calls = np.ones_like(wrong) if call is None else np.isin(call, call[wrong])
    if call is not None and wrong.any() and (right & ~in_wrong_calls).any():
        yield Scope(in_wrong_calls, f"; only in {_describe_calls(call, in_wrong_calls)}")
    # Tokens that are chosen for their errors are weak evidence, unless the errors are gross.
    if wrong.any() and (right & in_wrong_calls).any() and (excess[wrong] > GROSS).all():
        yield Scope(wrong, f"; only in {list_numbers('token', np.flatnonzero(wrong).tolist())}")


def _describe_calls(call: Array, chosen: Array) -> str:
    """Words for the calls of the chosen tokens, with their size if that sets them apart."""
    numbers, sizes = np.unique(call, return_counts=True)
    is_chosen = np.isin(numbers, call[chosen])
    words, own = list_numbers("call", numbers[is_chosen].tolist()), set(sizes[is_chosen].tolist())
    if len(own) == 1 and own.isdisjoint(sizes[~is_chosen].tolist()):
        (size,) = own
        return f"{words}: those of {size} {plural('token', size)}"
    return words
