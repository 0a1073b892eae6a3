"""Finding why the layers of a model fail, without searching afresh in each of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mhc_np.verify.diagnose.causes import Diagnosis
from mhc_np.verify.diagnose.conclusion import diagnose_in_any_placement
from mhc_np.verify.diagnose.forms import Mistake
from mhc_np.verify.diagnose.unknown import describe_errors
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.judge.observation import Observation, failures_of
from mhc_np.verify.model.borrowing import borrowed_inputs
from mhc_np.verify.model.gradients import find_missing_tokens
from mhc_np.verify.model.mistakes import OTHER_LAYER, rare_mistakes, usual_mistakes
from mhc_np.verify.model.report import label, list_layers
from mhc_np.verify.model.scopes import Scope, excess_by_token, narrower_scopes
from mhc_np.verify.model.traced_model import FoundVariant, TracedModel
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant, rounding_placements

MOST_SEARCHES = 4  # layers that get the full search, which takes seconds at a real width
_LEAST_WRONG_ENTRIES = 8  # fewer could come right by chance under nearly equal parameters


class Cause(NamedTuple):
    """Some faults, and what turns the intended variant of any layer into one that has them.

    `scope` has the tokens in which the port makes them.
    """

    faults: list[Fault]
    edits: tuple[Edit, ...]
    changes: Mapping[str, Any] = {}
    scope: Scope = Scope()
    is_backward: bool = False

    def applied_to(self, variant: Variant) -> Variant:
        return variant.changed(self.changes).edited(self.edits)

    def faults_at(self, k: int) -> list[Fault]:
        """The faults as they are worded for layer k."""
        # If the last edit borrows a tensor, its value is a TensorRef, which says from how far.
        distance = getattr(self.edits[-1].value, "distance", 0) if self.edits else 0
        return [
            replace(
                f, message=f.message.replace(OTHER_LAYER, label(k + distance)) + self.scope.words
            )
            for f in self.faults
        ]


class _Provisional(NamedTuple):
    """An op's faults, which a cause that is found in a later layer may still replace."""

    traced: TracedOp
    faults: list[Fault]
    causes_known: int  # how many, at that time


class CauseFinder:
    """Explains the failing ops of one model, and remembers the causes.

    Most faults are the same in every layer, so known causes are tried before any search.
    """

    def __init__(self, model: TracedModel) -> None:
        self.model, self.searches = model, 0
        self.notes: list[tuple[int, str]] = []  # each with its layer
        self._causes: list[Cause] = []
        self._provisional: list[_Provisional] = []

    def explain(self, traced: TracedOp, scan: Scan) -> list[Fault]:
        """The faults of an op that failed its scan.

        There are none if no known cause fits, and the searches are used up.
        """
        traced = traced.under(scan.variant)
        if traced.sums and (fault := find_missing_tokens(self.model, traced, scan)):
            return [fault]
        if known := self._first_that_fits(reversed(self._causes), traced, scan, is_known=True):
            return self._accept(known, traced)
        if not failures_of(scan.variant, scan.observations()):  # only sums over several chunks
            failure, verdict = scan.sums.failures(scan.variant)[0]
            return [describe_errors([failure], want=verdict.expected.value)]
        if self.searches >= MOST_SEARCHES:
            return []
        faults = self._search(traced, scan)
        if len(self._provisional) < MOST_SEARCHES:
            self._provisional.append(_Provisional(traced, faults, len(self._causes)))
        return faults

    def name_quickly(self, traced: TracedOp) -> list[Fault]:
        """The fault of the first usual mistake that fits the op, with no full search."""
        scan = self.scan(traced)
        cause = self._first_that_fits(self._usual(traced), traced, scan)
        return cause.faults_at(traced.k) if cause else []

    def revisions(self) -> Iterator[tuple[int, list[Fault], list[Fault]]]:
        """Yield (k, old faults, new faults) for each op that a later layer's cause explains.

        In the first layers the streams are nearly copies, which hides much that later ones show.
        """
        for traced, faults, causes_known in self._provisional:
            later = self._causes[causes_known:]
            cause = later and self._first_that_fits(later, traced, self.scan(traced), is_known=True)
            if cause:
                self.notes = [(k, note) for k, note in self.notes if k != traced.k]
                yield traced.k, faults, cause.faults_at(traced.k)

    def scan(self, traced: TracedOp) -> Scan:
        return Scan(traced, list_layers([self.model.layer_id(traced.k)]))

    def _search(self, traced: TracedOp, scan: Scan) -> list[Fault]:
        """Look for a new cause: by the usual mistakes, the full diagnosis, and the rare mistakes.

        The first two are tried on all tokens, and then on those to which the errors are confined.
        """
        excess = excess_by_token(traced, scan.variant)
        scopes = [Scope(), *narrower_scopes(excess, self.model.tokens.call)]
        for scope in scopes:
            usual = [cause._replace(scope=scope) for cause in self._usual(traced)]
            if cause := self._first_that_fits(usual, traced, scan):
                self._note_rival(cause, usual, traced, scan)
                return self._learn(cause, traced)

        self.searches += 1
        whole = diagnose_in_any_placement(scan.variant, scan.observations(), None)
        # Tiles lie within a call, so errors in a trace's last tokens may as well be a call's.
        call, names = self.model.tokens.call, {fault.name for fault in whole.faults}
        is_one_call = call is not None and len(np.unique(call)) == 1
        is_false_tail = "tail" in names and (excess == 0).any() and not is_one_call
        if not (whole.has_unknown or is_false_tail):
            cause = _as_cause(whole, scan.variant, Scope())
            for note in whole.notes:
                self.note(traced.k, note)
            return self._learn(cause, traced) if self._fits(cause, traced) else whole.faults
        for scope in scopes[1:]:
            part = self.scan(traced.only(scope.tokens))
            found = diagnose_in_any_placement(part.variant, part.observations(), None)
            cause = _as_cause(found, scan.variant, scope)
            if not found.has_unknown and self._fits(cause, traced):
                return self._learn(cause, traced, found.notes)
        rare = _causes_from(rare_mistakes(self.model.depth), traced.variant)
        if other := self._first_that_fits(rare, traced, scan):
            return self._learn(other, traced)
        if is_false_tail:
            return [describe_errors(failures_of(scan.variant, scan.observations()))]
        return whole.faults

    def _note_rival(
        self, cause: Cause, possible: list[Cause], traced: TracedOp, scan: Scan
    ) -> None:
        """Note another cause that fits as well, if any does. One of another name is preferred."""
        (found,) = cause.faults
        others = [other for other in possible if other.faults[0].message != found.message]
        others.sort(key=lambda other: other.faults[0].name == found.name)
        if rival := self._first_that_fits(others, traced, scan):
            (fault,) = rival.faults_at(traced.k)
            self.note(traced.k, f"another explanation fits as well. {fault.name}: {fault.message}")

    def _usual(self, traced: TracedOp) -> Iterator[Cause]:
        """The usual mistakes as causes, in each placement of rounding while that is not known."""
        model, variant = self.model, traced.variant
        placements = rounding_placements(variant) if model.placement is None else [{}]
        for placement in placements:
            for cause in _causes_from(usual_mistakes(model.depth, model.norm_eps), variant):
                yield cause._replace(changes=placement)

    def _learn(self, cause: Cause, traced: TracedOp, notes: Iterable[str] = ()) -> list[Fault]:
        """Remember a new cause for later layers, without its scope if it fits all tokens."""
        everywhere = cause._replace(scope=Scope())
        if cause.scope.tokens is not None and self._fits(everywhere, traced):
            cause = everywhere
        self._causes.append(cause)
        for note in notes:
            self.note(traced.k, note)
        return self._accept(cause, traced)

    def _accept(self, cause: Cause, traced: TracedOp) -> list[Fault]:
        """Return the cause's faults, and tell the model how the port computes this layer.

        Under a lag the next layer uses this one's h_pre, and is not to be blamed for it.
        """
        op = traced.variant.op
        if "weight" in op.inputs and not op.is_backward:
            source = FoundVariant(cause.applied_to(traced.variant), cause.scope.tokens)
            self.model.found_variants = {traced.k: source}
        return cause.faults_at(traced.k)

    def note(self, k: int, note: str) -> None:
        """Add a note on layer k, unless some layer already has the same."""
        if all(note != earlier for _, earlier in self.notes):
            self.notes.append((k, note))

    def _first_that_fits(
        self, causes: Iterable[Cause], traced: TracedOp, scan: Scan, is_known: bool = False
    ) -> Cause | None:
        """The first of the causes that reproduces every token, or None.

        Each is tried on one wrong token first, which rules out most cheaply. A cause that
        `is_known` from other layers needs less evidence.
        """
        failures = failures_of(scan.variant, scan.observations())
        if not is_known and sum(f.wrong.sum() for f in failures) < _LEAST_WRONG_ENTRIES:
            return None
        # The worst token of the output with the most wrong entries. Empty if only sums are wrong.
        samples = [
            f.observation.part(f.observation.outputs, np.argsort(-f.excess)[:1])
            for f in sorted(failures, key=lambda failure: -failure.wrong.sum())
            if has_tokens(f.output)
        ][:1]
        for cause in (c for c in causes if c.is_backward == traced.variant.op.is_backward):
            if cause.scope.tokens is not None and not samples:
                continue  # only sums are wrong, and a scope has none
            variant = cause.applied_to(traced.variant)
            if self._pass(traced.k, samples, variant) and self._fits(cause, traced):
                return cause
        return None

    def _fits(self, cause: Cause, traced: TracedOp) -> bool:
        """Whether the port matches the cause within its scope, and is right outside it."""
        variant, scope = cause.applied_to(traced.variant), cause.scope.tokens
        if scope is not None:
            others = traced.only(~scope).chunks("")
            is_inside = self._pass(traced.k, traced.only(scope).chunks(""), variant)
            return is_inside and self._pass(traced.k, others, traced.variant)
        if traced.sums:
            scan = self.scan(traced.under(variant))
            return scan.worst_ratio <= 1 and not scan.sums.failures(scan.variant)
        return self._pass(traced.k, traced.chunks(""), variant)

    def _pass(self, k: int, observations: Iterable[Observation], variant: Variant) -> bool:
        """Whether all these observations of layer k pass under the variant."""
        for observation in (o for o in observations if o.rows):
            borrowed = borrowed_inputs(self.model, k, variant, observation.positions)
            if borrowed is None:
                return False
            inputs = {**observation.inputs, **borrowed}
            verdicts = replace(observation, inputs=inputs).judge(variant)
            if any(verdict.wrong.any() for verdict in verdicts.values()):
                return False
        return True


def _causes_from(mistakes: Iterable[Mistake], variant: Variant) -> Iterator[Cause]:
    """Make a cause of each usual form of the mistakes.

    A backward op gets none: these are mistakes of the forward pass, which was right.
    """
    if variant.op.is_backward:
        return
    for mistake in mistakes:
        steps = tuple(step for step in variant.op.step_names if step in mistake.steps.split())
        words = [f'"{word}"' for word in mistake.declaration.split()]
        advice = f"; if that is meant, declare the rounding {in_words(words)}" if words else ""
        for form in mistake.usual_forms(variant):
            if form[-1].of == "tensor":  # and not an edit of a gradient
                message = mistake.describe(form, variant.edited(form), variant) + advice
                yield Cause([Fault(mistake.name, message, steps)], form)


def _as_cause(diagnosis: Diagnosis, intended: Variant, scope: Scope) -> Cause:
    """Turn one layer's diagnosis into a cause that can be tried on others."""
    found = diagnosis.variant
    fields = "convention", "temperature", "output_norm_eps", "placement"
    changes = {name: found.get(name) for name in fields if found.get(name) != intended.get(name)}
    edits = found.edits[len(intended.edits) :]
    return Cause(diagnosis.faults, edits, changes, scope, found.op.is_backward)
