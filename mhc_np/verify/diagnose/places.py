"""The faults that show in where the errors lie: `tail`, `size` and `batch_dependent`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.diagnose.records import OwnTest, Scene, Symptom
from mhc_np.verify.judge.observation import Failure, Observation, of_first_output
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import in_words, list_cases
from mhc_np.verify.spec.cases import is_size_case
from mhc_np.verify.spec.operations import has_channels, has_tokens
from mhc_np.verify.spec.variant import Sizes, Variant

_TILES = 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
_SMALLEST_USUAL_TILE = 8
# An error this many times its bound, beside a size with none, is a step and not a slow drift.
_CLIFF = 30
_AXES = {"tokens": "token counts", "width": "widths", "n": "stream counts"}


class Tail(NamedTuple):
    """What is left along an axis after the last whole tile, or with no tile, the last entry."""

    axis: str  # "tokens" or "channels"
    tile: int | None

    def start(self, sizes: Sizes) -> int:
        count = self._count(sizes)
        return count - 1 if self.tile is None else count - count % self.tile

    def length(self, sizes: Sizes) -> int:
        return self._count(sizes) - self.start(sizes)

    def shows_in(self, output: str, variant: Variant) -> bool:
        """Whether the output has this axis. A channel left out of a sum spoils all that follows."""
        if self.axis == "tokens":
            return has_tokens(output)
        return has_channels(output) and (self.tile is None or "weight" not in variant.op.inputs)

    def _count(self, sizes: Sizes) -> int:
        return sizes.tokens if self.axis == "tokens" else sizes.width


def find_tail(scene: Scene) -> str | None:
    axes = ["tokens", "channels"] if scene.variant.op.has_width else ["tokens"]
    output = scene.failures[0].output
    for tail in (Tail(axis, tile) for axis in axes for tile in (None, *_TILES)):
        if all(_is_within(tail, f) for f in scene.failures) and _is_no_coincidence(tail, scene):
            where = f"the {tail.axis} after the last multiple of {tail.tile}"
            if tail.tile is None:
                where = f"the last of the {tail.axis}"
            elif not tail.shows_in(output, scene.variant):
                where = f"a count of {tail.axis} that is no multiple of {tail.tile}"
            cases, start = _cases_of(scene.failures), _where_it_starts(scene.failures)
            return f"{output} is wrong only for {where}, in {cases}{start}"
    return None


def _wrong_along(axis: str, failure: Failure) -> Array:
    if axis == "tokens":
        return failure.wrong_tokens()
    return np.flatnonzero(by_row(np.moveaxis(failure.wrong, -1, 0)))


def _is_within(tail: Tail, failure: Failure) -> bool:
    sizes = failure.observation.sizes
    if tail.shows_in(failure.output, failure.variant):
        return bool(_wrong_along(tail.axis, failure)[0] >= tail.start(sizes))
    return tail.length(sizes) > 0 and (tail.tile is not None or tail.axis == "tokens")


def _is_no_coincidence(tail: Tail, scene: Scene) -> bool:
    """The output must be wrong wherever there is a tail, and right in some place that has none."""
    first = of_first_output(scene.failures)
    output, failing = first[0].output, {f.observation for f in scene.failures}
    shows = tail.shows_in(output, scene.variant)
    observed = [o for o in scene.observations if output in o.outputs]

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
    else:
        has_room = len(exposed) < len(observed)
    if not has_room or not failing.issuperset(o for o in exposed if is_size_case(o.case)):
        return False
    covered = [
        len(_wrong_along(tail.axis, f)) / tail.length(f.observation.sizes) if shows else 1
        for f in first
    ]
    return bool(np.mean([o in failing for o in exposed]) >= 0.7 and np.mean(covered) >= 0.5)


def _has_no_tail(test: OwnTest) -> bool:
    tokens, _, width = test.chunks[0].sizes
    sizes = [tokens, width] if test.variant.op.has_width else [tokens]
    return any(size % _SMALLEST_USUAL_TILE == 0 for size in sizes)


def _find_size_by_batches(scene: Scene) -> str | None:
    """The surest sign: the same tokens come out right in calls of another size."""
    right = _right_sizes(scene)
    return _describe_sizes(scene, right) if _are_right_in_batches(scene, right, least=2) else None


def _find_size(scene: Scene) -> str | None:
    """Widths cannot be tried on the same values, so the errors must stand out from chance."""
    right = _right_sizes(scene)
    if (in_batches := _are_right_in_batches(scene, right, least=1)) is not None:
        return _describe_sizes(scene, right) if in_batches else None
    # With one channel, stream or token, many a wrong formula is right.
    op = scene.variant.op
    telling = [
        o
        for o in right
        if o.sizes.tokens > 1
        and (o.sizes.n > 1 or op.is_simplex)
        and (o.sizes.width > 1 or not op.has_width)
    ]
    by_case: dict[Observation, Failure] = {}
    for failure in sorted(scene.failures, key=lambda failure: failure.excess.max()):
        by_case[failure.observation] = failure
    ordinary = [failure for o, failure in by_case.items() if is_size_case(o.case)]
    if not (telling and ordinary) or min(failure.excess.max() for failure in ordinary) < _CLIFF:
        return None
    wrong_rows = np.concatenate([by_row(failure.wrong) for failure in ordinary])
    are_outnumbered = sum(o.rows for o in telling) > 2 * sum(f.observation.rows for f in ordinary)
    is_no_chance = wrong_rows.mean() >= (0.25 if are_outnumbered else 0.95)
    return _describe_sizes(scene, right) if is_no_chance else None


def _right_sizes(scene: Scene) -> list[Observation]:
    """The cases of sizes that pass, or none if some case fails at one of those sizes."""
    failing = {failure.observation for failure in scene.failures}
    right = [o for o in scene.observations if is_size_case(o.case) and o not in failing]
    return [] if {o.sizes for o in right} & {o.sizes for o in failing} else right


def _are_right_in_batches(scene: Scene, right: list[Observation], least: int) -> bool | None:
    """In calls of at least `least` tokens. None if that cannot be tried."""
    outcomes: list[bool] = []
    wrong = sorted({f.observation for f in scene.failures}, key=lambda o: (o.sizes[::-1], o.case))
    for observation in wrong if scene.experiments else ():
        counts = [o.sizes.tokens for o in right if o.sizes[1:] == observation.sizes[1:]]
        counts = [count for count in counts if count >= least]
        if counts and scene.experiments and len(outcomes) < 3 and all(outcomes):
            count = min(counts, key=lambda count: abs(count - observation.rows))
            outcomes.append(
                scene.experiments.is_right_in_batches(observation, count, scene.variant)
            )
    return all(outcomes) if outcomes else None


def _describe_sizes(scene: Scene, right: list[Observation]) -> str:
    wrong_sizes = {failure.observation.sizes for failure in scene.failures}
    for axis, words in _AXES.items():
        wrong, others = (
            {getattr(s, axis) for s in group} for group in (wrong_sizes, [o.sizes for o in right])
        )
        if wrong.isdisjoint(others):
            where = f"at the {words} {_some(wrong)}, and right at {_some(others)}"
            break
    else:
        shapes = [" × ".join(map(str, sizes)) for sizes in sorted(wrong_sizes)]
        shown = ", ".join(shapes[:4]) + (f" and {len(shapes) - 4} more" if len(shapes) > 4 else "")
        where = f"where tokens × n × C is {shown}, and right at the other sizes"
    return f"{scene.failures[0].output} is wrong {where}{_where_it_starts(scene.failures)}"


def _where_it_starts(failures: Sequence[Failure]) -> str:
    """A sentence to append, about the smallest of the cases."""
    first = min(
        of_first_output(failures),
        key=lambda f: (f.observation.sizes[::-1], not is_size_case(f.observation.case)),
    )
    starts = []
    if has_tokens(first.output):
        starts.append(f"token {first.wrong_tokens()[0]}")
    if has_channels(first.output):
        starts.append(f"channel {_wrong_along('channels', first)[0]}")
    return f'. In "{first.observation.case}" it starts at {in_words(starts)}' if starts else ""


def _some(sizes: Collection[int]) -> str:
    ordered = [str(size) for size in sorted(sizes)]
    return ", ".join(ordered if len(ordered) <= 9 else [*ordered[:4], "...", *ordered[-4:]])


def _find_leak(scene: Scene) -> str | None:
    failing = dict.fromkeys(f.observation for f in scene.failures if f.observation.rows > 1)
    for observation in [o for o in failing if o.copies is None][:3] if scene.experiments else ():
        if scene.experiments and scene.experiments.leaks(observation):
            return f'a token\'s result changes when only other tokens do, in "{observation.case}"'
    return None


def _has_alike_tokens(test: OwnTest) -> bool:
    expected = test.expected
    return test.accepts({n: np.roll(a, 1, 0) if has_tokens(n) else a for n, a in expected.items()})


def _cases_of(failures: Sequence[Failure]) -> str:
    return list_cases([failure.observation.case for failure in failures])


TAIL = Symptom("tail", find_tail, _has_no_tail, is_certain=True)
SIZE_BY_BATCHES = Symptom("size", _find_size_by_batches, is_certain=True)
SIZE = Symptom("size", _find_size)
LEAK = Symptom("batch_dependent", _find_leak, _has_alike_tokens)
