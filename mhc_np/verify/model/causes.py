"""Finding why the layers of a model fail, without searching afresh in each of them."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from mhc_np.verify.diagnose.causes import Diagnosis
from mhc_np.verify.diagnose.conclusion import diagnose_in_any_reading
from mhc_np.verify.diagnose.mistakes import mistakes_of
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.judge.observation import Observation, failures_of
from mhc_np.verify.model.report import list_places
from mhc_np.verify.model.stages import Model, Place, Source
from mhc_np.verify.model.wiring import Hypothesis, hypotheses
from mhc_np.verify.report import Fault
from mhc_np.verify.spec.variant import Changes, readings

MOST_SEARCHES = 4  # each takes seconds at a real width
_LEAST_WRONG_ENTRIES = 8  # fewer could come right by chance under nearly equal parameters


class Detective:
    def __init__(self, model: Model) -> None:
        self.model, self.searches = model, 0
        self.notes: list[str] = []
        self.reading: Changes = {}  # where the port rounds, once a layer has passed
        self._patterns: set[Hashable] = set()
        self._diagnoses: list[Diagnosis] = []

    def explain(self, place: Place, recording: Recording, scan: Scan) -> list[Fault]:
        """Nothing if the searches are used up, and no earlier cause fits."""
        variant, observations = scan.variant, scan.observations()
        failures = failures_of(variant, observations)
        worst = max(failures, key=lambda failure: failure.wrong.sum())
        sample = worst.observation.part(worst.observation.outputs, np.argsort(-worst.excess)[:1])

        possible = []
        if sum(failure.wrong.sum() for failure in failures) >= _LEAST_WRONG_ENTRIES:
            possible = list(hypotheses(self.model, place, variant))
        known = [hypothesis for hypothesis in possible if hypothesis.kind in self._patterns]
        if faults := self._confirm(known, place, sample, recording):
            return faults
        for earlier in self._diagnoses:
            found = replace(earlier.variant, op=variant.op, precision=variant.precision)
            applicable = {mistake.name for mistake in mistakes_of(variant)}
            if all(fault.name in applicable for fault in earlier.faults) and self._confirm(
                [Hypothesis(earlier.faults[0], found)], place, sample, recording
            ):
                return earlier.faults
        if self.searches >= MOST_SEARCHES:
            return []

        usual = [
            hypothesis._replace(variant=hypothesis.variant.changed(reading))
            for reading in ([{}] if self.reading else readings(variant))
            for hypothesis in possible
            if not hypothesis.is_rare
        ]
        rare = [hypothesis for hypothesis in possible if hypothesis.is_rare]
        if faults := self._confirm(usual, place, sample, recording):
            rivals = (rival for rival in usual if rival.fault.name != faults[0].name)
            if other := _first_that_fits(rivals, sample, recording):
                name, message = other.fault.name, other.fault.message
                self._note(place, f"another explanation fits as well. {name}: {message}")
            return faults
        self.searches += 1
        diagnosis = diagnose_in_any_reading(variant, observations, None)
        if diagnosis.is_open:
            return self._confirm(rare, place, sample, recording) or diagnosis.faults
        self._remember(place, diagnosis, observations)
        return diagnosis.faults

    def _confirm(
        self, possible: Iterable[Hypothesis], place: Place, sample: Observation, whole: Recording
    ) -> list[Fault]:
        found = _first_that_fits(possible, sample, whole)
        if found is None:
            return []
        self._patterns.add(found.kind)
        if place != "exit" and found.fault.name not in ("wiring", "pre_lag"):
            self._note_source(place, found, sample)
        return [found.fault]

    def _note(self, place: Place, note: str) -> None:
        if not any(earlier.endswith(note) for earlier in self.notes):
            self.notes.append(f"at {list_places([place])}, {note}")

    def _remember(
        self, place: Place, diagnosis: Diagnosis, observations: Sequence[Observation]
    ) -> None:
        for note in diagnosis.notes:
            self._note(place, note)
        if diagnosis.faults and all(o.passes(diagnosis.variant) for o in observations):
            self._diagnoses.append(diagnosis)
            if place != "exit":
                found = Hypothesis(diagnosis.faults[0], diagnosis.variant)
                self._note_source(place, found, observations[0])

    def _note_source(self, k: int, found: Hypothesis, sample: Observation) -> None:
        """Under a lag the next layer uses this one's h_pre, and is not to be blamed for it."""
        if "weight" in found.variant.op.inputs:
            parameters = self.model.parameters(k) | dict(found.inputs(sample.positions))
            self.model.sources = {k: Source(found.variant, parameters)}


def _first_that_fits(
    possible: Iterable[Hypothesis], sample: Observation, whole: Recording
) -> Hypothesis | None:
    """It must reproduce every token. The sample rules most out cheaply."""
    for hypothesis in possible:
        if hypothesis.reproduces(sample) and all(map(hypothesis.reproduces, whole.chunks(""))):
            return hypothesis
    return None
