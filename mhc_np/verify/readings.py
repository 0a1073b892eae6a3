"""Reading a port's own values back from its outputs, which needs no list of mistakes.

A *probe* frees one tensor of the reference, such as h_post or the gradient of the logits. Least
squares then finds the values with which the reference gives the port's outputs. If it gives them
within their bounds, and no other values would, they are the port's: a *measurement*.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.forms import Form
from mhc_np.verify.judge import GROSS, Failure, Observation, row_any, row_max, take_rows
from mhc_np.verify.spec.evaluation import Evaluation, evaluate, expect, sites_of
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.steps import AGGREGATE, MIX
from mhc_np.verify.spec.variant import Action, Edit, Target, Variant

_MOST_ROWS, _WIDE_ROWS, _MOST_VALUES = 64, 6, 2**15  # of a sample
_FEWEST_ROWS = 4  # on which a probe with little freedom could have failed
_MOST_UNKNOWNS, _MOST_ITERATIONS, _NUDGE = 100, 16, 1e-6  # of a fit, in each token
_LEAST_PROGRESS = 0.02  # of the largest error, for another iteration
_SLACK = 2  # bounds that a fit may miss by: one for the port's rounding, and one for its own
_RIDGE = 1e-3  # which leaves an unknown that no output shows with an uncertainty of 1000
_MOST_UNCERTAINTY = 0.05  # of a value that is reported, as a share of the largest in its token
_CLEARLY = 4  # uncertainties, by which a value must be off to be called wrong
_LEAST_SPREAD = 0.1  # of the logits over the tokens: with less, a bias can stand in for anything
_SMOOTH_POOLED, _SMOOTH_COLUMN = 0.3, 0.6  # see `_roughness`
_DEVIATIONS = 3  # of a sum of independent roundings, in the root of their squared bounds


class Probe(NamedTuple):
    """Frees the tensor at a site: each entry, or else one factor on each token."""

    quantity: str
    site: str
    steps: str  # that make the tensor, or that apply it and so could imitate a wrong one
    of: Target = "tensor"
    is_factor: bool = False


# fmt: off
# ruff: noqa: E501  (the table reads best with a group on one line)
# The probes of a group are fitted together. Groups with less freedom come first.
_SHARED = [  # by all tokens
    (Probe("the factor on scale / r", "logits.mixes", "projection norm logits", is_factor=True),),
    (Probe("scale", "logits.scale", "projection logits"),),
    (Probe("bias", "logits.bias", "logits"),),
]
_NORM = (Probe("r", "norm.1/r", "projection norm"),)
_GATE_LOGITS = Probe("logits of h_pre", "logits.z_pre", "logits pre_gate"), Probe("logits of h_post", "logits.z_post", "logits post_gate")
_LOGITS = (Probe("logits", "logits.logits", "projection norm"),)
_MADE: tuple[Probe, ...] = Probe("h_pre", "pre_gate.h_pre", "pre_gate aggregate"), Probe("h_post", "post_gate.h_post", "post_gate mix"), Probe("h_res", "residual.h_res", "residual mix"), Probe("weights", "scores.weights", "scores aggregate")
_MADE += tuple(Probe(name, f"coefficients.{name}", "coefficients aggregate") for name in ("h_pre", "h_post", "h_res"))
_APPLIED = Probe("h_pre", "aggregate.read_weights", "aggregate"), Probe("h_post", "mix.h_post", "mix"), Probe("h_res", "mix.h_res", "mix")
_APPLIED_FORWARD = [_APPLIED, (Probe("y", "mix.y", "mix"),), (Probe("silu(down @ v / n)", "pre_gate.low", "pre_gate aggregate"),)]

_SAVED = tuple(p._replace(of="saved", steps=q.steps) for p, q in zip(_APPLIED, _MADE, strict=False))
_TERMS = tuple(Probe(f"the factor on grad_x's {step} term", site, steps, "gradient", is_factor=True) for step, site, steps in (
    ("norm", "norm.1/r", "projection norm"), ("projection", "projection.x_for_dots", "projection norm"), ("aggregate", "aggregate.x", "aggregate"), ("mix", "mix.x", "mix")))
_GRAD_DOTS = tuple(Probe("grad_dots", f"{step}.dots", f"norm {step}", "gradient") for step in ("projection", "coefficients", "scores"))
_OF_GRAD_X = *_GRAD_DOTS[:1], _TERMS[0], *_SAVED  # in a port, grad_weight need not share their errors
_BACKWARD = [
    _TERMS,
    (_TERMS[0], *_SAVED),
    tuple(Probe(f"grad_logits of h_{part}", f"{step}.z_{part}", f"{step} {user}", "gradient") for part, step, user in (("pre", "pre_gate", "aggregate"), ("post", "post_gate", "mix"), ("res", "residual", "mix"))),
    (Probe("grad_mixes", "logits.mixes", "norm logits", "gradient"),),
    _GRAD_DOTS,
    _OF_GRAD_X,
]
# fmt: on


class Measurement(NamedTuple):
    """A tensor as the port had it. `got` is NaN where the outputs do not determine it.

    `positions` has the token of each row. A tensor that all tokens share has one row, and None.
    """

    quantity: str
    got: Array
    want: Array
    uncertainty: Array
    positions: Array | None
    steps: frozenset[str] = frozenset()

    @property
    def wrong(self) -> Array:
        return np.abs(self.got - self.want) > _CLEARLY * self.uncertainty

    @property
    def wrong_indices(self) -> list[Array]:
        """For each axis, the indices at which some value is wrong."""
        return [np.unique(indices) for indices in np.nonzero(self.wrong)]

    @property
    def is_gross(self) -> bool:
        errors = (np.abs(self.got - self.want) / self.uncertainty)[self.wrong]
        return bool(errors.size and np.median(errors) > GROSS)


class Fit(NamedTuple):
    """The values of some probes that explain a sample. `right` names those that it confirms."""

    changed: list[Measurement]
    right: list[str]
    wiring: str = ""  # words for another tensor that the port read, if it did


@quiet
def read_back(
    failures: Sequence[Failure],
    passing: Sequence[Observation],
    suspects: Collection[str],
    wirings: Sequence[tuple[str, Form]],
) -> tuple[Fit, Observation, set[str]]:
    """Measure the first wrong quantity in the case that shows most, and narrow down the `suspects`.

    Each of the `wirings` is a form that puts another tensor in the place of one, with words for it.
    """
    usable = [failure for failure in failures if np.isfinite(failure.ratio).all()]
    if not usable:
        return Fit([], []), failures[0].observation, set(suspects)
    first = min(reversed(usable), key=_rank)
    wrong = [failure for failure in usable if failure.observation is first.observation]
    sample, variant, fit, left = _sample(wrong), first.variant, None, wrong
    if any(has_tokens(failure.output) for failure in wrong):
        fit, left = _simplest_fit(variant, sample, failures, passing, suspects), []
    if not (fit or left) and len(wrong) > 1:  # a second fault may spoil the later outputs
        alone = sample.part(sample.outputs.keys() - {failure.output for failure in wrong[1:]})
        fit, left = _simplest_fit(variant, alone, failures, passing, suspects), wrong[1:]
    # Other streams can often be mixed from the right ones, but only with coefficients of no pattern.
    for words, form in wirings if not (fit and all(map(pattern, fit.changed))) else ():
        other = _fit(variant.edited(*form), sample, _APPLIED, suspects)
        if other and other.changed and (not fit or len(other.changed) < len(fit.changed)):
            fit, left = other._replace(wiring=words), []
    if fit:
        steps = {step for m in fit.changed for step in m.steps if not left}
    else:
        fit, left, steps = Fit([], []), wrong, _summing_step(wrong[0], sample, suspects)
    fit.changed.extend(map(_of_an_output, left[:1]))
    return fit, sample, steps & {*suspects} or {*suspects}


def _summing_step(failure: Failure, sample: Observation, suspects: Collection[str]) -> set[str]:
    """The step that sums up u or x_next, if no coefficients at all would give the port's."""
    variant = failure.variant
    step = {"u": AGGREGATE, "x_next": MIX}.get(variant.op.made_as(failure.output))
    if not (step and variant.op.has(step) and variant.output_norm_eps is None):
        return set()
    fit = _fit(variant, sample.part([failure.output]), _APPLIED, suspects)
    return {step.name} if fit and not fit.changed else set()


def _rank(failure: Failure) -> tuple[Any, ...]:
    """A key by which failures with gross errors in several plain, distinct tokens come first."""
    o, (_, n, width) = failure.observation, failure.sizes
    x = o.inputs.get("x", np.ones((1, 1)))[0]
    spread = np.linalg.svd(np.atleast_2d(np.nan_to_num(x)), compute_uv=False)
    is_narrow = failure.variant.op.has_streams and width < 4 * n
    is_unsplittable = not has_tokens(failure.output) and not _has_few_tokens(o)
    is_poor = is_narrow, is_unsplittable, o.rows < _FEWEST_ROWS, failure.ratio.max() < GROSS
    is_mild, position = o.case.kind == "mild", failure.variant.op.position_of(failure.output)
    is_unusual = not (is_mild or o.case.is_ordinary), o.is_large, not is_mild
    return *is_poor, o.rows < _WIDE_ROWS, position, *is_unusual, -(spread[-1] / spread[0]).round(2)


def _has_few_tokens(observation: Observation) -> bool:
    return observation.rows <= _MOST_ROWS and "copies" not in observation.inputs


def _sample(wrong: Sequence[Failure]) -> Observation:
    """The failures' observation, with only the outputs of their pass, and perhaps fewer tokens."""
    o, of_gradients = wrong[0].observation, is_gradient(wrong[0].output)
    names = [name for name in o.outputs if is_gradient(name) == of_gradients]
    most = np.clip(_MOST_VALUES // (o.sizes.n * o.sizes.width), _WIDE_ROWS, _MOST_ROWS)
    if o.rows <= most and not any(failure.known for failure in wrong):
        return o.part(names)
    ratios = np.max([np.zeros(o.rows), *(f.ratio for f in wrong if has_tokens(f.output))], axis=0)
    return o.part(names, np.sort(np.argsort(ratios <= 1, kind="stable")[:most]))


def _simplest_fit(
    variant: Variant,
    sample: Observation,
    failures: Sequence[Failure],
    passing: Sequence[Observation],
    suspects: Collection[str],
) -> Fit | None:
    """The fit with the least freedom that explains the sample, with the steps that it leaves."""

    def fits(*groups: Sequence[Probe]) -> Iterator[Fit]:
        found = (_fit(variant, sample, group, suspects) for group in groups)
        return (fit for fit in found if fit and fit.changed)

    z = evaluate(variant, sample.inputs, ["logits"]).get("logits", np.arange(sample.rows))
    has_range = min(sample.rows, sample.sizes.n + 1) >= _FEWEST_ROWS
    has_range &= np.median(z.std(0)) > _LEAST_SPREAD
    has_range &= max(f.ratio.max() for f in failures if f.observation.case == sample.case) > GROSS
    early = fits(*_SHARED, _NORM) if has_range else iter(())
    if is_gradient(failures[0].output):
        # Only the parameters' gradients show at which step a wrong gradient of the dots arose.
        has_sums = "grad_bias" in sample.outputs or "grad_bias" not in variant.op.outputs
        groups = _BACKWARD if has_sums else [*_BACKWARD[:2], _OF_GRAD_X, _BACKWARD[3]]
        fit = next(early, None) or next(fits(*groups), None)
        names = [m.quantity for m in fit.changed] if fit else []
        if fit and not has_sums and {"grad_dots", "grad_mixes"} & {*names}:
            return _suspecting(fit, {*suspects})
        is_widespread = sum("grad_logits" in name for name in names) > 1
        return _suspecting(fit, {"logits"}) if fit and is_widespread else fit
    if not (made := next(fits(_MADE), None)):
        return next(fits(*_APPLIED_FORWARD), None)

    # A coefficient that is a function of the right one was made from the right logits.
    if has_range and all(map(_is_a_function, made.changed)):
        is_plain = all(pattern(m) for m in made.changed)
        on_logits = (fit for fit in fits(_GATE_LOGITS) if all(map(pattern, fit.changed)))
        return made if is_plain else next(early, None) or next(on_logits, made)
    if fit := next(early, None):
        return fit
    # With a scale of 0 the logits are the bias. A fault that vanishes there lies before the gates.
    is_dynamic = any(is_unscaled(o) and o.sizes == sample.sizes for o in passing)
    is_dynamic &= all(row_any(m.wrong).all() for m in made.changed)
    if has_range and "projection" in suspects and (is_dynamic or len(made.changed) > 2):
        for fit in fits(_LOGITS):
            if not any(map(pattern, made.changed)) and not _follows_one_entry(fit.changed[0]):
                return fit
    # One that stays, and gives all tokens the same coefficient, lies in the bias or after it.
    unscaled = [failure for failure in failures if is_unscaled(failure.observation)]
    static = _fit(variant, _sample(unscaled[:1]), _MADE, suspects) if unscaled else None
    first, *others = made.changed
    is_static = static and len(static.changed) == 1 and not _varies_by_token(static.changed[0])
    is_late = is_static and not others and (first.got.ndim > 2 or not _follows_one_entry(first))
    if is_late or all(_is_out_of_range(m, variant) for m in made.changed):
        return made
    return _suspecting(made, {"projection", "norm", "logits"})


def _varies_by_token(m: Measurement) -> bool:
    return bool((np.abs(m.got - m.got[0]) > _CLEARLY * (m.uncertainty + m.uncertainty[0])).any())


def _suspecting(fit: Fit, steps: set[str]) -> Fit:
    return fit._replace(changed=[m._replace(steps=m.steps | steps) for m in fit.changed])


def _is_out_of_range(m: Measurement, variant: Variant) -> bool:
    """Whether no logits at all would give a coefficient these values."""
    convention, doubt = variant.convention, _CLEARLY * m.uncertainty + _MOST_UNCERTAINTY
    if "residual" in m.steps and variant.runs_sinkhorn:  # which ends by normalising this axis
        sums, doubt = (a.sum(1 if convention.first == "row" else 2) for a in (m.got, doubt))
        return bool((np.abs(sums - 1) > doubt / m.got.shape[1]).any())
    top = convention.post_scale if "post_gate" in m.steps else 1
    is_outside = (m.got < -doubt) | (m.got > top + doubt) | ((m.got == 0) & (m.want > doubt))
    return bool(is_outside.any() and m.steps & {"pre_gate", "post_gate"})


def is_unscaled(observation: Observation) -> bool:
    """Whether its scales are 0, which switches the projection and the norm off."""
    return not np.any(observation.inputs.get("scale", 1))


class _Unknowns:
    """The numbers that some probes free, in one row for each token.

    They count in units of the largest entry in their token, which for a parameter is at least 1.
    """

    def __init__(self, variant: Variant, sample: Observation, group: Sequence[Probe]) -> None:
        self.variant, self.wants = variant, dict[Probe, Array]()

        def note(e: Evaluation, node: Node, probe: Probe) -> Node:
            value = node.value if node.value.ndim > 1 else node.value[None]
            self.wants[probe] = np.ones((sample.rows, 1)) if probe.is_factor else value
            return node

        evaluate(_with_action(variant, note, group), sample.inputs, sample.outputs)
        self.wants = {p: self.wants[p] for p in group if np.size(self.wants.get(p, ()))}
        edges = np.cumsum([0, *(want[0].size for want in self.wants.values())])
        self.parts = dict(zip(self.wants, map(slice, edges, edges[1:]), strict=True))
        self.count = int(edges[-1])

    def unit(self, probe: Probe) -> Array:
        largest = row_max(np.abs(self.wants[probe]))[:, None]
        return np.where(largest > 0, largest, 1) if len(largest) > 1 else largest.clip(1)

    def moved(self, by: Array) -> Variant:
        """The variant with these values. `by` has a row for each token that it will be given."""

        def move(e: Evaluation, node: Node, probe: Probe) -> Node:
            own = by[:, self.parts[probe]] * np.resize(self.unit(probe), (len(by), 1))
            if probe.is_factor:
                return e.tape.scale(node, 1 + own.reshape(-1, *[1] * (node.value.ndim - 1)))
            return e.tape.add(node, e.tape.constant(own.reshape(-1, *self.wants[probe].shape[1:])))

        return _with_action(self.variant, move, self.wants)

    def measure(self, probe: Probe, by: Array, uncertainty: Array, positions: Any) -> Measurement:
        want, unit = self.wants[probe][: len(by)], self.unit(probe)[: len(by)]
        both = np.where(uncertainty < _MOST_UNCERTAINTY, by, np.nan), uncertainty
        change, doubt = ((a[:, self.parts[probe]] * unit).reshape(want.shape) for a in both)
        got = np.where(np.abs(want + change) < doubt, 0, want + change)
        if probe.quantity == "r":  # of which the site has the inverse
            got, want, doubt = 1 / got, 1 / want, doubt / np.abs(got * want)
        # A fused op returns the next layer's coefficients under names of their own.
        op = self.variant.op
        names = [n for n in op.all_outputs if op.made_as(n) == probe.quantity and probe in _MADE]
        name = [*names, probe.quantity][0]
        return Measurement(name, got, want, doubt, positions, frozenset(probe.steps.split()))


def _with_action(variant: Variant, action: Action, probes: Iterable[Probe]) -> Variant:
    return variant.edited(*(Edit(action, (probe.site,), probe, probe.of) for probe in probes))


def _fit(
    variant: Variant, sample: Observation, group: Sequence[Probe], suspects: Collection[str]
) -> Fit | None:
    """Fit the group's probes by Levenberg's method.

    If no values explain the sample, the fit is empty. It is None if the sample cannot tell.
    """
    own = [probe for probe in group if probe.site in sites_of(replace(variant, edits=()))]
    if all(set(probe.steps.split()).isdisjoint(suspects) for probe in own):
        return None
    sample = sample.part(sample.outputs.keys() - {"grad_weight"}) if group is _OF_GRAD_X else sample
    unknowns, names = _Unknowns(variant, sample, own), [*filter(has_tokens, sample.outputs)]
    rows, is_shared = sample.rows, group in _SHARED
    if not 0 < (count := unknowns.count) <= _MOST_UNKNOWNS:
        return None

    def joined(arrays: Iterable[Array]) -> Array:
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)

    # Tokens are independent, so one evaluation of nudged copies gives all the derivatives.
    copies = take_rows(sample.inputs, np.tile(np.arange(rows), count + 1))
    nudges, shape = _NUDGE * np.eye(count + 1, count)[:, None], (1 if is_shared else rows, -1)
    is_linear = group in (_MADE, *_APPLIED_FORWARD, *_BACKWARD)
    got, by = joined(sample.outputs[name] for name in names), np.zeros((rows, count))
    for _ in range(_MOST_ITERATIONS):
        expected = expect(unknowns.moved(by), sample.inputs, sample.outputs)
        allowed = joined(expected[name].allowed for name in names)
        results = evaluate(unknowns.moved((by + nudges).reshape(-1, count)), copies, names)
        values = joined(results.values()).reshape(count + 1, rows, -1)
        slopes = np.moveaxis((values[:-1] - values[-1]) / (_NUDGE * allowed), 0, -1)
        slopes, errors = slopes.reshape(*shape, count), (got - values[-1]) / allowed
        errors = errors.reshape(shape)
        if not (np.isfinite(slopes).all() and np.isfinite(errors).all()):
            return None
        # Damping by the error keeps a step short while the slopes cannot be trusted that far.
        damping = np.linalg.norm(errors, axis=1) / 2 / np.abs(by[: len(errors)]).max(1).clip(1)
        step = _solve(slopes, errors, 0 if is_linear else damping)[0]
        if np.abs(slopes @ step[..., None]).max() < _LEAST_PROGRESS * np.abs(errors).max() + 0.1:
            break
        by = by + step
    misses = (np.abs(sample.outputs[name] - e.value) / e.allowed for name, e in expected.items())
    if not all((miss <= _SLACK).all() for miss in misses):
        return Fit([], [])

    # The outputs' roundings are independent, but all may share the errors that come before those.
    shared = (joined(expected[name].error for name in names) / allowed).reshape(shape)
    by, uncertainty = by[: len(errors)], _solve(slopes, errors, shared=shared)[1]
    positions = None if is_shared else sample.positions
    found = {p: unknowns.measure(p, by, uncertainty, positions) for p in unknowns.parts}
    changed = {p: m for p, m in found.items() if m.wrong.any() and not m.steps.isdisjoint(suspects)}
    if not changed:
        return None
    # The clearly wrong tensors must explain the sample without the help of the others.
    needed = np.concatenate([slopes[..., unknowns.parts[probe]] for probe in changed], axis=-1)
    total = errors + (slopes @ by[..., None])[..., 0]
    if np.abs(total - (needed @ _solve(needed, total)[0][..., None])[..., 0]).max() > _SLACK:
        return None
    right = [m for m in found.values() if np.isfinite(m.got).all() and not m.wrong.any()]
    return Fit([*changed.values()], [m.quantity for m in right if group in (_MADE, _APPLIED)])


def _solve(slopes: Array, errors: Array, damping: Any = 0, shared: Any = 1) -> tuple[Array, Array]:
    """Solve a stack of systems by least squares. Also give how far errors of 1 could move that.

    A part `shared` of each error may add up in the worst way, and the rest is independent.
    """
    count = slopes.shape[-1]
    ridge = np.resize(damping + _RIDGE, (len(slopes), 1, 1)) * np.eye(count)
    q, r = np.linalg.qr(np.concatenate([slopes, ridge], axis=1))
    inverse = np.linalg.solve(r, q.mT)
    of_errors, sizes = inverse[..., :-count], np.abs(inverse)
    likely = (np.abs(of_errors) @ (shared + 0 * errors)[..., None])[..., 0]
    likely += _DEVIATIONS * np.linalg.norm(inverse, axis=-1)
    return (of_errors @ errors[..., None])[..., 0], np.minimum(sizes.sum(-1), likely)


def _of_an_output(failure: Failure) -> Measurement:
    """Split a parameter's gradient into its tokens, or else its rows. Take any other as it is."""
    (got, (want, _, allowed), _), name, o = failure.verdict, failure.output, failure.observation
    if has_tokens(name):
        return Measurement(name, got, want, allowed / _CLEARLY, o.positions)
    systems = {f"the factor on each row of {name}": want[..., None]} if want.ndim == 2 else {}
    if not failure.known and _has_few_tokens(o) and 1 < o.rows <= got.size - _FEWEST_ROWS:
        tokens = (take_rows(o.inputs, slice(k, k + 1)) for k in range(o.rows))
        terms = np.stack([evaluate(failure.variant, own, [name])[name].ravel() for own in tokens])
        systems = {f"each token's count in {name}": terms.T[None]} | systems
    for quantity, terms in systems.items():
        total, bound = (array.reshape(terms.shape[:2]) for array in (got, allowed))
        factors, uncertainty = _solve(terms / bound[..., None], total / bound)
        size = max(np.abs(factors).max(), 1)
        misses = np.abs((terms @ factors[..., None])[..., 0] - total) / (size * bound)
        if misses.max() <= _SLACK and uncertainty.max() < _MOST_UNCERTAINTY:
            shape, positions = ((-1, 1), o.positions) if "token" in quantity else ((1, -1), None)
            read, doubt = factors.reshape(shape), size * uncertainty.reshape(shape)
            read[abs(read) < doubt] = 0
            return Measurement(quantity, read, read**0, doubt, positions)
    return Measurement(name, got[None], want[None], allowed[None] / _CLEARLY, None)


# Patterns.


def _roughness(values: Array, along: Array) -> float:
    """How far apart the values of neighbours are, for their spread: 1.4 for noise, 0 for a line."""
    known = np.isfinite(values)
    if known.sum() < _WIDE_ROWS:
        return np.nan
    ordered = values[known][np.argsort(along[known])]
    return float(np.abs(np.diff(ordered)).mean() / np.abs(ordered - ordered.mean()).mean())


def _is_a_function(m: Measurement) -> bool:
    """Whether the errors are one function of the right values, in all tokens and streams."""
    has_pattern = any(word in pattern(m) for word in ("times", "plus", "square"))
    return has_pattern or _roughness(m.got - m.want, m.want) < _SMOOTH_POOLED


def _follows_one_entry(m: Measurement) -> bool:
    """Whether most wrong entries may each be a function of one right entry, over the tokens."""
    got, want, wrong = (array.reshape(len(array), -1).T for array in (m.got, m.want, m.wrong))
    errors, doubt = got - want, _CLEARLY * m.uncertainty.max(0).ravel()
    least = [
        np.min([_roughness(errors[j] if j == k else got[j], along) for k, along in enumerate(want)])
        for j in np.flatnonzero(wrong.any(1) & (np.ptp(np.nan_to_num(errors), axis=1) > doubt))
    ]
    return not (least and np.median(least) > _SMOOTH_COLUMN)


def pattern(m: Measurement) -> str:
    """Words for the simplest relation that all the wrong tokens and entries have, or ""."""
    got, want, doubt = (a.reshape(len(a), -1) for a in (m.got, m.want, m.uncertainty))
    if not m.is_gross:
        return ""
    mask = np.zeros_like(m.wrong)
    mask[np.ix_(*m.wrong_indices)] = True
    mask = mask.reshape(got.shape) & np.isfinite(got)

    def holds(other: Any) -> Array:
        return (np.abs(got - other) <= _CLEARLY * doubt) | ~mask

    def mean(values: Array, weights: Any = 1) -> float:
        weights = np.broadcast_to((weights / doubt) ** 2, got.shape)[mask]
        return float(np.nansum(values[mask] * weights) / weights.sum())

    others: dict[str, Any] = {"0": 0, "the square of the right one": want**2}
    if mask.sum() > 2:
        level, factor, offset = mean(got), mean(got / want, want), mean(got - want)
        others = {"0": 0, f"{level:.4g} throughout": level} | others
        others[f"{factor:.6g} times the right one"] = factor * want
        others[f"the right one plus {offset:.4g}"] = want + offset
    if m.want.ndim == 3 and (n := m.want.shape[1]) == m.want.shape[2]:
        others["transposed"] = m.want.mT.reshape(got.shape)
        others["the right one plus the identity"] = want + np.eye(n).ravel()
    if words := next((words for words, other in others.items() if holds(other).all()), ""):
        return words
    if mask.sum() > 2 and np.all(np.any([holds(row).all(1) for row in want], axis=0)):
        return "another token's"
    if mask.sum() > 1 and got.shape[1] <= _MOST_UNKNOWNS:
        matches = np.array([holds(column[:, None]).all(0) for column in want.T])
        order = matches.argmax(0)[mask.any(0)].tolist()
        return f"the right one's elements {order}" if matches.any(0).all() else ""
    return ""
