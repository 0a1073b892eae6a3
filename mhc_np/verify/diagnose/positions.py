"""Finders of the faults that show in which tokens, channels or sizes are wrong.

Those are `tail`, `size` and `batch_dependent`.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.evidence import GROSS, Evidence, Finding, explaining_all
from mhc_np.verify.diagnose.locate import locate
from mhc_np.verify.diagnose.noise import could_be_rounding, is_noise
from mhc_np.verify.diagnose.words import LARGEST_TILE, size_rule
from mhc_np.verify.judge.observation import Failure, Observation, of_first_output, remaining
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import Fault, in_words, list_cases
from mhc_np.verify.spec.cases import is_ordinary, values_name
from mhc_np.verify.spec.operations import has_channels, has_tokens
from mhc_np.verify.spec.relatives import STREAM_NORM
from mhc_np.verify.spec.steps import PROJECTION
from mhc_np.verify.spec.variant import Sizes, Variant

_TILES = 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, LARGEST_TILE
_SUM_OVER_CHANNELS = PROJECTION, STREAM_NORM
_CASES_RERUN = 3  # in an experiment, since each costs calls of the port
# For a tail to be named, it must be wrong in this share of the cases that have one, and on average
# in this share of its length. Neither is 1, since some values hide an error.
_LEAST_FAILING_TAILS, _LEAST_OF_A_TAIL_WRONG = 0.7, 0.5
_LEAST_RIGHT_TOKENS = 4  # at the sizes with no tail: fewer could be right by chance
_LEAST_WRONG_ROWS = 0.25  # for a size to be blamed with no experiment: fewer may be rare values


class Tail(NamedTuple):
    """What is left along an axis after the last whole tile. With no tile, the last entry."""

    axis: str  # "tokens" or "channels"
    tile: int | None

    def start(self, sizes: Sizes) -> int:
        count = self._count(sizes)
        return count - 1 if self.tile is None else count - count % self.tile

    def length(self, sizes: Sizes) -> int:
        return self._count(sizes) - self.start(sizes)

    def shows_in(self, output: str, variant: Variant) -> bool:
        """Whether a fault in the tail would make only the tail of this output wrong.

        It would not if the output lacks the axis, or comes after a sum that has lost channels.
        """
        if self.axis == "tokens":
            return has_tokens(output)
        return has_channels(output) and (
            self.tile is None or not variant.op.has(*_SUM_OVER_CHANNELS)
        )

    def _count(self, sizes: Sizes) -> int:
        return sizes.tokens if self.axis == "tokens" else sizes.width


def find_wrap(evidence: Evidence) -> Finding | None:
    """Find an offset that wraps around in a 32-bit integer.

    The errors must start at the very token whose offset such an integer cannot hold.
    """
    first = of_first_output(evidence.failures)
    if not has_tokens(first[0].output) or not all(f.observation.sizes.is_huge for f in first):
        return None
    item = evidence.variant.precision.item_size
    for bits, (unit, size) in product((31, 32), (("values", 1), ("bytes", item))):
        starts = [2**bits / (size * f.observation.sizes._replace(tokens=1).values) for f in first]
        if all(abs(f.wrong_tokens()[0] - at) < 1 for f, at in zip(first, starts, strict=True)):
            message = (
                f"{first[0].output} is wrong from token {first[0].wrong_tokens()[0]} on, in "
                f"{_cases_of(first)}. There the offset into the streams passes 2^{bits} {unit}, "
                "where a 32-bit integer wraps"
            )
            return explaining_all(evidence, Fault("size", message))
    return None


def find_tail(evidence: Evidence) -> Finding | None:
    """Find a tail that holds all the errors, or else all those that are not finite."""
    if fault := _tail_of(evidence):
        return explaining_all(evidence, fault)
    not_finite = remaining([f.outside(np.isfinite(f.got)) for f in evidence.failures])
    if not (not_finite and (fault := _tail_of(evidence._replace(failures=not_finite)))):
        return None
    # The fault explains the tokens that are not finite, in every output. The rest stay failures.
    rest = evidence
    for failure in not_finite:
        rows = by_row(failure.wrong) if has_tokens(failure.output) else np.array(False)
        rest = rest.explain({failure.observation: rows})
    failing = dict.fromkeys(failure.observation for failure in evidence.failures)
    return Finding([fault], rest._replace(failures=rest.failures_under(rest.variant, failing)))


def _tail_of(evidence: Evidence) -> Fault | None:
    """The fault `tail`, for the first axis and tile that account for all the failures."""
    axes = ["tokens", "channels"] if evidence.variant.op.has_width else ["tokens"]
    output = evidence.failures[0].output
    for tail in (Tail(axis, tile) for axis in axes for tile in (None, *_TILES)):
        if all(_is_within(tail, f) for f in evidence.failures) and _is_no_coincidence(
            tail, evidence
        ):
            where = f"the {tail.axis} after the last multiple of {tail.tile}"
            if tail.tile is None:
                where = f"the last of the {tail.axis}"
            elif not tail.shows_in(output, evidence.variant):
                where = f"a count of {tail.axis} that is no multiple of {tail.tile}"
            cases, start = _cases_of(evidence.failures), _where_it_starts(evidence.failures)
            message = f"{output} is wrong only for {where}, in {cases}{start}"
            return Fault("tail", message)
    return None


def _wrong_along(axis: str, failure: Failure) -> Array:
    """The indices of the wrong tokens, or of the wrong channels, in order."""
    if axis == "tokens":
        return failure.wrong_tokens()
    return np.flatnonzero(by_row(np.moveaxis(failure.wrong, -1, 0)))


def _is_within(tail: Tail, failure: Failure) -> bool:
    """Whether a fault in this tail could cause the failure."""
    sizes = failure.observation.sizes
    if tail.shows_in(failure.output, failure.variant):
        return bool(_wrong_along(tail.axis, failure)[0] >= tail.start(sizes))
    return tail.length(sizes) > 0 and (tail.tile is not None or tail.axis == "tokens")


def _is_no_coincidence(tail: Tail, evidence: Evidence) -> bool:
    """Whether the output is wrong in most tails, and right in some place that is no tail."""
    first = of_first_output(evidence.failures)
    output, failing = first[0].output, {f.observation for f in evidence.failures}
    shows = tail.shows_in(output, evidence.variant)
    observed = [o for o in evidence.observations if output in o.outputs]

    def judged(observation: Observation) -> Array:
        is_tokens = tail.axis == "tokens"
        return observation.all_positions() if is_tokens else np.arange(observation.sizes.width)

    exposed = [
        o
        for o in observed
        if (judged(o) >= tail.start(o.sizes)).any() or (not shows and tail.length(o.sizes))
    ]
    if shows:
        has_room = any((judged(o) < tail.start(o.sizes)).any() for o in observed)
    else:  # whole cases must be right, and on the values on which the others are wrong
        right = [o for o in observed if o not in exposed and is_ordinary(o.case)]
        has_room = sum(o.rows for o in right) >= _LEAST_RIGHT_TOKENS
    if not has_room or not failing.issuperset(o for o in exposed if is_ordinary(o.case)):
        return False
    covered = [
        len(_wrong_along(tail.axis, f)) / tail.length(f.observation.sizes) if shows else 1
        for f in first
    ]
    failing_share = np.mean([o in failing for o in exposed])
    return bool(
        failing_share >= _LEAST_FAILING_TAILS and np.mean(covered) >= _LEAST_OF_A_TAIL_WRONG
    )


def find_size(evidence: Evidence) -> Finding | None:
    """Find a condition on sizes that separates wrong cases from right ones with like values.

    The errors must set in abruptly, and not be a slow drift or a rounding that grows with the size.
    """
    failing = {failure.observation for failure in evidence.failures}
    kinds = {values_name(o.case) for o in failing}
    right = [o for o in evidence.observations if values_name(o.case) in kinds and o not in failing]
    right = [o for o in right if o.passes(evidence.variant)]
    rule = size_rule({o.sizes for o in failing}, {o.sizes for o in right})
    gross = [failure for failure in evidence.failures if failure.excess.max() > GROSS]
    if not (right and rule and gross):
        return None
    # The smallest, but first those that can be tried again in batches of a size that is right.
    shapes = {o.sizes[1:] for o in right}  # of one token: (n, width)
    samples = sorted(
        gross, key=lambda f: (f.observation.sizes[1:] not in shapes, f.observation.sizes[::-1])
    )[:_CASES_RERUN]
    if all(map(could_be_rounding, samples)) and is_noise(evidence, samples) is not False:
        return None
    in_batches = _is_right_in_batches(evidence, samples, right)
    if not (_stands_out(evidence, gross, right) if in_batches is None else in_batches):
        return None
    first = evidence.failures[0].output
    message = f"{first} is wrong where {rule}, and right at the other sizes that were tried"
    return explaining_all(
        evidence, Fault("size", message + _where_it_starts(evidence.failures), locate(evidence))
    )


def _is_right_in_batches(
    evidence: Evidence, samples: list[Failure], right: list[Observation]
) -> bool | None:
    """Whether the wrong tokens come out right in calls of another size. None if not known."""
    outcomes = []
    for observation in dict.fromkeys(failure.observation for failure in samples):
        counts = [o.sizes.tokens for o in right if o.sizes[1:] == observation.sizes[1:]]
        if counts and evidence.experiments:
            count = min(counts, key=lambda count: (count == 1, abs(count - observation.rows)))
            again = evidence.experiments.in_batches(observation, count)
            outcomes.append(bool(again and again.passes(evidence.variant)))
    return all(outcomes) if outcomes else None


def _stands_out(evidence: Evidence, gross: list[Failure], right: list[Observation]) -> bool:
    """Whether so much is wrong at those sizes, and right at others, that chance is ruled out."""
    op = evidence.variant.op
    informative = [  # with one token, stream or channel, many a wrong formula is right
        o
        for o in right
        if o.sizes.tokens > 1
        and (o.sizes.n > 1 or op.is_simplex)
        and (o.sizes.width > 2 or not op.has_width)
    ]
    wrong_rows = np.concatenate([by_row(failure.wrong) for failure in of_first_output(gross)])
    return len(informative) > 1 and wrong_rows.mean() >= _LEAST_WRONG_ROWS


def _where_it_starts(failures: Sequence[Failure]) -> str:
    """A sentence to append to a message, on the first wrong entry of the smallest case."""
    first = min(
        of_first_output(failures),
        key=lambda f: (f.observation.sizes[::-1], not is_ordinary(f.observation.case)),
    )
    starts = []
    if has_tokens(first.output):
        starts.append(f"token {first.wrong_tokens()[0]}")
    if has_channels(first.output):
        starts.append(f"channel {_wrong_along('channels', first)[0]}")
    return f'. In "{first.observation.case}" it starts at {in_words(starts)}' if starts else ""


@quiet
def find_leak(evidence: Evidence) -> Finding | None:
    """Find tokens whose result depends on other tokens.

    The port is called again with every second token changed. The results of the rest must stay.
    """
    experiments = evidence.experiments
    if experiments is None:
        return None
    failing = dict.fromkeys(f.observation for f in evidence.failures if f.observation.rows > 1)
    for first in [o for o in failing if o.repeats is None][:_CASES_RERUN]:
        for parity in (0, 1):
            kept = np.arange(first.rows) % 2 == parity
            inputs = {
                name: np.where(kept, array.T, -0.5 * array.T[..., ::-1]).T
                for name, array in first.inputs.items()
                if has_tokens(name) and name != "squares"  # a sum of squares cannot be negative
            }
            again = experiments.attempt(first, inputs)
            if again and experiments.differs(*(o.part(o.outputs, kept) for o in (first, again))):
                message = f'a token\'s result changes when only other tokens do, in "{first.case}"'
                return explaining_all(evidence, Fault("batch_dependent", message))
    return None


def _cases_of(failures: Sequence[Failure]) -> str:
    return list_cases([failure.observation.case for failure in failures])
