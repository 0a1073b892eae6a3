"""What a search for faults starts from, what it finds, and what it says of errors with no name.

A *finder* takes the *evidence*, and accounts for some of its failures or for none. A *scope* says
in words where a fault occurs, such as at which sizes or in which tokens.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.forms import Mistake
from mhc_np.verify.judge import Failure, Observation, of_first_output, of_first_pass
from mhc_np.verify.mistakes import MISTAKES
from mhc_np.verify.port import Port
from mhc_np.verify.report import Fault, first_few, in_words, quoted
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, generic_inputs, sites_of
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Edit, Sizes, Variant

# From the observations that have a fault and those that lack it, to words that set the first apart:
# "" if none are needed, and None if nothing does.
Scope = Callable[[Sequence[Observation], Sequence[Observation]], str | None]

LARGEST_TILE = 4096  # that a kernel is suspected of
_MOST_CONDITIONS = 3  # with more, any sizes could be told from any others
_SIZES_PER_CONDITION = 3  # on either side of a rule: with fewer, the sizes are only listed
_FAILURES_DESCRIBED = 4  # each is judged again
_LATE_START = 8  # an index before which errors would have shown, were they everywhere
_MOST_SPREAD = 0.1  # of errors that are called one factor, as a share of its distance from 1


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

    @property
    def failing(self) -> list[Observation]:
        return list(dict.fromkeys(failure.observation for failure in self.failures))

    @property
    def passing(self) -> list[Observation]:
        return [o for o in self.observations if o.passes(self.variant)]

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
    """The last finder, which describes the errors and locates them."""
    fault, variant = describe_errors(evidence), evidence.variant
    if fault.name != "unknown":
        return Finding([fault], evidence.failures)
    wrong = {name for o in evidence.observations for name in o.summary(variant).wrong}
    right = [name for name in evidence.failing[0].outputs if name not in wrong]
    where, steps = evidence.scope(evidence.failing, evidence.passing), locate(evidence)
    message = fault.message + (f" It is wrong only {where}." if where else "")
    message += f" Always right: {in_words(right)}." if right else ""
    message += f" It lies in the step {' or '.join(steps)}." if len(variant.op.steps) > 1 else ""
    return Finding([Fault("unknown", message, steps)], evidence.failures, rounding=())


@quiet
def describe_errors(evidence: Evidence) -> Fault:
    """Make a fault that says where the errors lie and how large they are.

    It is `unknown`, or `undefined` if the reference gives NaN. It describes the output that is
    computed first, since later ones may follow from it.
    """
    first = of_first_output(evidence.failures)
    output, cases = first[0].output, evidence.only(first).cases
    sampled = spaced([f for f in first if not f.observation.is_large] or first, _FAILURES_DESCRIBED)
    got = np.concatenate([f.got[f.wrong] for f in sampled])
    want = np.concatenate([f.verdict.expected.value[f.wrong] for f in sampled])
    if np.isnan(want).all():
        message = f"the reference gives NaN for {output}, in {cases}"
        return Fault("undefined", f"{message}: the inputs hold NaN, +inf or a wholly masked line")
    spans = [*filter(None, (_span(first, axis) for axis in range(first[0].wrong.ndim)))]
    where = f", only at {in_words(spans)}" if spans else ""
    message = f"{output} is wrong in {cases}{where}. The wrong entries are {_relation(got, want)}."
    later = [*dict.fromkeys(f.output for f in evidence.failures)][1:]
    return Fault("unknown", message + (f" Also wrong: {', '.join(later)}." if later else ""))


def spaced(items: Sequence[Any] | Array, most: int) -> list[Any]:
    """At most so many of the items, evenly spaced from the first to the last."""
    return [items[k] for k in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def _relation(got: Array, want: Array) -> str:
    """Words for how the wrong entries relate to the right ones."""
    factors = (got / want)[np.isfinite(got / want)]
    if not np.isfinite(got).any():
        return "NaN or infinite"
    if not (got.any() and len(factors)):
        return "not 0, as they should be" if got.any() else "all 0"
    low, middle, high = np.quantile(factors, [0.1, 0.5, 0.9])
    if len(factors) > 2 and high - low < _MOST_SPREAD * abs(middle - 1):
        return f"about {middle:.6g} times the right values"
    return f"off by a median {np.median(np.abs(factors - 1)):.1e} of their size"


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
    """The steps that the evidence has not cleared, in the op's order.

    A step is cleared if the wrong outputs do not depend on it, or if an output shows its result and
    is right. An output whose errors may follow from another's adds no steps of its own.
    """
    op, failures = evidence.variant.op, of_first_pass(evidence.failures)
    groups = steps_before(failures).values()
    suspects = set().union(*(steps for steps in groups if not any(g < steps for g in groups)))
    right = set(failures[0].observation.outputs) - {f.output for f in evidence.failures}
    if not is_gradient(failures[0].output):
        # What two steps make, or what a later step reads after it has been stored, shows less.
        shown = {op.made_as(name) for name in right} - {"u", "x_next"}
        suspects -= {step.name for step in op.steps if step.makes and set(step.makes) <= shown}
        unscaled = [f for f in failures if not np.any(f.observation.inputs.get("scale", 1))]
        if any(np.isfinite(failure.got).all() for failure in unscaled):
            suspects -= {"projection", "norm"}  # which a scale of 0 switches off
    return tuple(step for step in op.step_names if step in suspects or not suspects)


@quiet
def steps_before(failures: Sequence[Failure]) -> dict[str, set[str]]:
    """For each wrong output, the steps on which it depends, found on a small random token."""
    variant, observation = replace(failures[0].variant, edits=()), failures[0].observation
    inputs = generic_inputs(variant, observation.sizes.n, filter(is_gradient, observation.inputs))
    right = evaluate(variant, inputs, {failure.output for failure in failures})
    found: dict[str, set[str]] = {output: set() for output in right}
    for step in variant.op.steps:
        own = tuple(site for site in sites_of(variant) if site.startswith(f"{step.name}."))
        made = tuple(f"{step.name}.{tensor}" for tensor in step.makes)
        perturbed = variant.edited(Edit(_perturb, made), Edit(_perturb, own, of="gradient"))
        for output, value in evaluate(perturbed, inputs, right).items():
            found[output] |= set() if np.allclose(value, right[output], 1e-9, 0) else {step.name}
    return found


def _perturb(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, np.random.RandomState(0).uniform(1.5, 2, node.shape))
