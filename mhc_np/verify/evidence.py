"""What a search for faults starts from, what it finds, and what it says of errors with no name.

A *finder* takes the *evidence*, and accounts for some of its failures or for none. A *scope* says
in words where a fault occurs, such as at which sizes or in which tokens.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.forms import Form, Mistake
from mhc_np.verify.judge import GROSS, Failure, Observation, of_first_output, of_first_pass
from mhc_np.verify.mistakes import MISTAKES
from mhc_np.verify.port import Port
from mhc_np.verify.readings import Measurement, is_unscaled, pattern, read_back
from mhc_np.verify.report import (
    Fault,
    Reading,
    first_few,
    in_words,
    list_numbers,
    quoted,
    side_by_side,
)
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, generic_inputs, sites_of
from mhc_np.verify.spec.operations import has_channels, has_tokens, is_gradient
from mhc_np.verify.spec.variant import Edit, Sizes, Variant

# From the observations that have a fault and those that lack it, to words that set the first apart:
# "" if none are needed, and None if nothing does.
Scope = Callable[[Sequence[Observation], Sequence[Observation]], str | None]

LARGEST_TILE = 4096  # that a kernel is suspected of
_MOST_CONDITIONS = 3  # with more, any sizes could be told from any others
_SIZES_PER_CONDITION = 3  # on either side of a rule: with fewer, the sizes are only listed
_GENERIC_STREAMS = 3  # the fewest with which h_res has all its freedom
_VALUES_SHOWN = 4  # of a quantity that was read back
_MOST_OF_A_SPAN = 0.75  # of an axis: errors in more of it may spare the rest by chance
_LATE_START = 8  # an index before which errors would have shown, were they everywhere


def size_rule(wrong: Collection[Sizes], right: Collection[Sizes]) -> str | None:
    """Words for the simplest condition that all the `wrong` sizes meet, and no `right` one.

    It is a `Scope`'s result. A rule that rests on only a few sizes gives way to a list of them.
    """
    inside, outside = (np.array(list(sizes), int).reshape(-1, 3).T for sizes in (wrong, right))
    measures = dict(zip(("tokens", "n", "C"), zip(inside, outside, strict=True), strict=True))
    measures["tokens · C"] = inside[0] * inside[2], outside[0] * outside[2]
    excluded: dict[str, Array] = {}  # for each condition, the right sizes that do not meet it
    for name, (own, other) in measures.items():
        low, high, tiles = own.min(), own.max(), np.gcd(own, LARGEST_TILE)
        if low == high and name != "tokens · C":
            excluded[f"{name} = {low}"] = other != low
        excluded |= {f"{name} ≥ {low}": other < low, f"{name} ≤ {high}": other > high}
        if name in ("tokens", "C"):
            excluded[f"{name} is a multiple of {tiles.min()}"] = other % tiles.min() > 0
            if (own % (larger := 2 * tiles.max())).all():
                excluded[f"{name} is no multiple of {larger}"] = other % larger == 0
    for count in range(_MOST_CONDITIONS + 1):
        for chosen in combinations(excluded, count):
            if not np.all(sum((excluded[words] for words in chosen), np.zeros(len(right)))):
                continue
            if min(len(wrong), len(right)) >= _SIZES_PER_CONDITION * count:
                return f"where {' and '.join(chosen)}" if chosen else ""
            return f"where (tokens, n, C) is {first_few(str(tuple(s)) for s in sorted(wrong))}"
    return None


def by_size(inside: Sequence[Observation], outside: Sequence[Observation]) -> str | None:
    """The scope of a port that is called at several sizes."""
    return size_rule({o.sizes for o in inside}, {o.sizes for o in outside})


class Evidence(NamedTuple):
    """All the observations, and the failures that are still to be explained."""

    variant: Variant  # the nearest to the port so far
    observations: Sequence[Observation]
    failures: Sequence[Failure]  # in the order of their outputs
    port: Port | None = None  # if it can be called again
    scope: Scope = by_size
    mistakes: Sequence[Mistake] = MISTAKES
    wirings: Sequence[tuple[str, Form]] = ()  # other tensors that the port may have read

    @property
    def failing(self) -> list[Observation]:
        return list(dict.fromkeys(failure.observation for failure in self.failures))

    @property
    def passing(self) -> list[Observation]:
        return [o for o in self.observations if o.passes(self.variant)]

    @property
    def wrong(self) -> set[str]:
        """The outputs that are wrong in some observation."""
        return {name for o in self.observations for name in o.summary(self.variant).wrong}

    @property
    def cases(self) -> str:
        """The failing cases, in words."""
        return quoted(o.case.name for o in self.failing)

    def only(self, failures: Iterable[Failure]) -> "Evidence":
        return self._replace(failures=list(failures))


class Finding(NamedTuple):
    """Some faults, and the failures that they account for."""

    faults: list[Fault]
    failures: Sequence[Failure]
    rest: Evidence | None = None  # if it is not just the other failures
    # The roundings that the errors may come from. Empty if any might, and None if none can.
    rounding: tuple[str, ...] | None = None
    notes: Sequence[str] = ()


def find_unknown(evidence: Evidence) -> Finding:
    """The last finder, which says where the errors are."""
    fault = describe_errors(evidence)
    if fault.name != "unknown":
        return Finding([fault], evidence.failures)
    where = evidence.scope(evidence.failing, evidence.passing)
    message = fault.message + (f" It is wrong only {where}." if where else "")
    return Finding([Fault("unknown", message, locate(evidence))], evidence.failures, rounding=())


def with_readings(fault: Fault, evidence: Evidence) -> Fault:
    """Add to a fault what can be read back from the outputs, and take its steps from that."""
    variant, failures = evidence.variant, of_first_pass(evidence.failures)
    fit, sample, steps = read_back(failures, evidence.passing, locate(evidence), evidence.wirings)
    of_gradients = is_gradient(failures[0].output)
    given = [name for name in failures[0].observation.outputs if is_gradient(name) == of_gradients]
    right = [name for name in dict.fromkeys(given + fit.right) if name not in evidence.wrong]
    described = [_describe(m, sample) for m in fit.changed if m.wrong.any()]
    ordered = tuple(step for step in variant.op.step_names if step in steps)

    sentences = [fault.message.rstrip(".")]
    sentences += [f"{in_words(right)} {'is' if len(right) == 1 else 'are'} right"] if right else []
    sentences += [f"It is as if {fit.wiring}"] if fit.wiring else []
    source = f'Read back from "{sample.case.name}"' + ", in the backward pass" * of_gradients
    sentences += [f"{source}: {'. '.join(words for words, _ in described)}"] if described else []
    sentences += [f"It lies in the step {' or '.join(ordered)}"] * (len(variant.op.steps) > 1)
    readings = tuple(reading for _, own in described for reading in own)
    return replace(fault, message=". ".join(sentences) + ".", steps=ordered, readings=readings)


@quiet
def _describe(m: Measurement, o: Observation) -> tuple[str, list[Reading]]:
    """Say how a measurement is wrong, with a few values of the token that shows it best."""
    clarity = np.where(m.wrong, np.abs(m.got - m.want) / m.uncertainty, 0)
    row, name = clarity.reshape(len(clarity), -1).sum(1).argmax(), m.quantity.split()[-1]
    nouns = ["stream" if name.endswith(("pre", "post")) or name == "r" else "element"]
    if name.removeprefix("grad_") in ("x", "y", "u", "out", "x_next", "history"):
        nouns = ["stream", "channel"][3 - m.got.ndim :]
    nouns = ["row", "column"] if m.got.ndim == 3 and nouns == ["element"] else nouns

    def where(at: Iterable[int]) -> str:
        axes = [f"{noun} {k}" for noun, k in zip(nouns, at, strict=False) if got.size > 1]
        token = [] if m.positions is None else [f"token {m.positions[row]}"]
        return ", ".join(token + axes) or "all tokens"

    got, want, layer = m.got[row], m.want[row], f"{o.case.name}, " * ("layer" in o.inputs)
    entries = [tuple(at) for at in np.argwhere(m.wrong[row])[:_VALUES_SHOWN]]
    read = [Reading(m.quantity, layer + where(k), got[k].item(), want[k].item()) for k in entries]
    relation, is_clear, spans = pattern(m), m.is_gross and np.isfinite(m.got).all(), []
    for noun, hits, size in zip(["token", *nouns], m.wrong_indices, m.got.shape, strict=False):
        if len(hits) < size if relation else is_clear and len(hits) <= _MOST_OF_A_SPAN * size:
            at = m.positions[hits] if noun == "token" and m.positions is not None else hits
            spans.append(list_numbers(noun, at.tolist()))
    start = f"{m.quantity} is {relation or 'wrong'}" + (f" in {in_words(spans)}" if spans else "")
    if name.endswith("res") and got.ndim == 2 and is_clear and not relation:
        numbers = (array.round(4).tolist() for array in (got, want, got.sum(1), got.sum(0)))
        matrices = "{} for {}, with row sums {} and column sums {}".format(*numbers)
        return f"{start}: {where(())} has {matrices}", read
    shown = [" for ".join(side_by_side(r.got, r.want)) for r in (read[:1] if relation else read)]
    place = f"{'at' if len(shown) == 1 else 'from'} {where(entries[0])}"
    return f"{start}: {', '.join(shown)} {place}", read


@quiet
def describe_errors(evidence: Evidence) -> Fault:
    """Make a fault that says where the errors lie.

    It is `unknown`, or `undefined` if the reference gives NaN. It describes the output that is
    computed first, since later ones may follow from it.
    """
    first = of_first_output(evidence.failures)
    output, cases = first[0].output, evidence.only(first).cases
    smallest = min(first, key=lambda failure: failure.got.size)
    if np.isnan(smallest.verdict.expected.value[smallest.wrong]).all():
        message = f"the reference gives NaN for {output}, in {cases}"
        return Fault("undefined", f"{message}: the inputs hold NaN, +inf or a wholly masked line")
    spans = [*filter(None, (_span(first, axis) for axis in range(first[0].wrong.ndim)))]
    where = f", only at {in_words(spans)}" if spans else ""
    message = f"{output} is wrong in {cases}{where}."
    later = [*dict.fromkeys(f.output for f in evidence.failures)][1:]
    return Fault("unknown", message + (f" Also wrong: {', '.join(later)}." if later else ""))


def spaced(items: Sequence[Any] | Array, most: int) -> list[Any]:
    """At most so many of the items, evenly spaced from the first to the last."""
    return [items[k] for k in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def _span(failures: Sequence[Failure], axis: int) -> str:
    """Words for the indices along an axis at which the errors lie, or "" if they are all over."""
    hits = np.concatenate([failure.wrong_along(axis) for failure in failures])
    low, high, length = hits.min(), hits.max(), max(f.wrong.shape[axis] for f in failures)
    if axis == 0 and has_tokens(failures[0].output):
        length = max(f.observation.rows for f in failures)
    if low < _LATE_START and 2 * (high - low + 1) > length:
        return ""
    return f"index {low} of axis {axis}" if low == high else f"{low} to {high} of axis {axis}"


# Locating a fault.


def locate(evidence: Evidence) -> tuple[str, ...]:
    """The steps that could spoil the wrong outputs and spare the right ones, in the op's order.

    An output whose errors may follow from another's adds no steps of its own.
    """
    op, failures = evidence.variant.op, of_first_pass(evidence.failures)
    right = set(failures[0].observation.outputs) - evidence.wrong
    if max(failure.ratio.max() for failure in failures) < GROSS:  # which a long sum could hide
        right = {name for name in right if not (has_channels(name) or is_gradient(name))}
    sparing, groups = steps_before(failures, right), steps_before(failures)
    groups |= {name: steps for name, steps in sparing.items() if steps}
    suspects = set().union(*(g for g in groups.values() if not any(h < g for h in groups.values())))
    if not is_gradient(failures[0].output) and "logits" in suspects:
        # These can be wrong for one part of the logits alone. A scale of 0 switches them off.
        unscaled = [f for f in failures if is_unscaled(f.observation)]
        is_static = any(np.isfinite(failure.got).all() for failure in unscaled)
        early = {"projection", "norm"}
        suspects = suspects - early if is_static else suspects | early
    return tuple(step for step in op.step_names if step in suspects or not suspects)


def steps_before(failures: Sequence[Failure], right: Collection[str] = ()) -> dict[str, set[str]]:
    """For each wrong output, the steps that could spoil it, and none of the `right` ones."""
    first, o = failures[0], failures[0].observation
    outputs = {name for failure in failures for name in failure.observation.outputs}
    upstream = tuple(filter(is_gradient, o.inputs)) if is_gradient(first.output) else ()
    reach = _reach(replace(first.variant, edits=()), upstream, frozenset(outputs))
    sparing = [(step, spoilt) for step, spoilt in reach if spoilt.isdisjoint(right)]
    return {f.output: {step for step, spoilt in sparing if f.output in spoilt} for f in failures}


@functools.lru_cache(16)
@quiet
def _reach(
    variant: Variant, upstream: tuple[str, ...], outputs: frozenset[str]
) -> list[tuple[str, set[str]]]:
    """For each tensor that a step reads or makes, the step and the outputs that depend on it."""
    inputs, found = generic_inputs(variant, _GENERIC_STREAMS, upstream), []
    right = evaluate(variant, inputs, [n for n in outputs if upstream or not is_gradient(n)])
    for site in sites_of(variant):
        if (step := site.partition(".")[0]) in variant.op.step_names and "." in site:
            edits = [Edit(_perturb, (site,)), Edit(_perturb, (site,), of="gradient")]
            for edit in edits[: 1 + bool(upstream)]:
                results = evaluate(variant.edited(edit), inputs, right).items()
                found.append(
                    (step, {n for n, a in results if not np.allclose(a, right[n], 1e-9, 0)})
                )
    return found


def _perturb(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, np.random.RandomState(0).uniform(1.5, 2, node.shape))
