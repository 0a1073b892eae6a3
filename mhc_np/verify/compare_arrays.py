"""`compare`: verifying recorded inputs and outputs, a chunk of tokens at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import StoredTensor, in_memory
from mhc_np.progress import Progress
from mhc_np.verify.bounds.arithmetic import DEVIATIONS, independent
from mhc_np.verify.diagnose import conclusion
from mhc_np.verify.diagnose.unknown import describe_unknown
from mhc_np.verify.files import names
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.judge.observation import Failure, Observation, is_too_loose
from mhc_np.verify.judge.verdict import Verdict, by_row, verdict
from mhc_np.verify.report import Coverage, Fault, Report, worst_entry
from mhc_np.verify.spec.evaluation import Expected, expect, output_rounding
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant, intended

_CASE = "dump"


def compare(
    op: str,
    inputs: Mapping[str, ArrayLike],
    outputs: Mapping[str, ArrayLike],
    *,
    convention: ConventionLike | None = None,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    dtype: Any = None,
    require: Iterable[str] | str = (),
) -> Report:
    """Judge outputs that a port has already computed, and say what is wrong with them.

    Tokens whose inputs hold NaN are taken for padding, and left out.

    Parameters
    ----------
    op, convention, options, rounding, require
        As in `check`.
    inputs, outputs : dicts of arrays
        Under the op's names, or usual ones such as ``fn``, ``base`` and ``comb``, with any
        leading axes. Outputs that are left out are reported as not checked.
    dtype : str, optional
        The type that the port's streams had, if they have been widened since.

    Returns
    -------
    Report
    """
    variant = intended(op, convention, "float32", options, rounding)
    required = conclusion.required_outputs(variant, require)
    tensors: dict[str, StoredTensor] = {}
    keys: dict[str, str] = {}
    for label, arrays, wanted in (
        ("inputs", inputs, variant.op.inputs),
        ("outputs", outputs, variant.op.all_outputs),
    ):
        if not isinstance(arrays, Mapping):
            raise TypeError(f"{label}: expected a dict of arrays, got {type(arrays).__name__}")
        found = names.match_names(variant.op, wanted, [str(name) for name in arrays], {})
        for name in arrays.keys() - set(found.values()) if label == "outputs" else ():
            raise ValueError(f"outputs: expected names among {', '.join(wanted)}, got {name!r}")
        tensors |= {name: as_stored(key, arrays[key]) for name, key in found.items()}
        keys |= found
    names.require(variant.op, tensors, inputs)
    names.refuse_undeclared_inputs(variant.op, inputs)
    return compare_recording(Recording(variant, tensors, keys, dtype), required)


def as_stored(name: str, array: ArrayLike) -> StoredTensor:
    """16-bit integers may be the bits of floats, as in a file."""
    is_bits = isinstance(array, np.ndarray) and array.dtype.name in ("uint16", "int16")
    return in_memory(name, array if is_bits else as_float(name, array))


def compare_recording(recording: Recording, required: Sequence[str]) -> Report:
    variant, tokens = recording.variant, recording.sizes.tokens
    report = conclusion.new_report(variant)
    report.notes += [f"read {'; '.join(recording.readings)}"] if recording.readings else []
    scan = _Scan(recording)
    variant, observations = scan.variant, scan.observations()
    wrong_sums = scan.sums.failures(variant)

    conclusion.judge_cases(report, variant, observations, strict=True)
    conclusion.explain(report, variant, observations, strict=True)
    examined = sum(o.rows for o in observations)
    if report.faults and examined < scan.rows:
        report.notes.append(
            f"all {scan.rows} tokens were checked; the diagnosis rests on {examined} of them"
        )
    if wrong_sums and not report.faults:
        failure, judged = wrong_sums[0]
        conclusion.mark(report, _CASE, "failed")
        report.faults.append(
            describe_unknown([failure], was_searched=False, want=judged.expected.value)
        )
        report.worst = worst_entry(_CASE, failure.output, judged, failure.observation.positions)

    if scan.rows < tokens:
        report.notes.append(
            f"left out {tokens - scan.rows} of {tokens} tokens, whose inputs hold NaN or infinity"
        )
    if tokens and not scan.rows:
        report.faults.append(Fault("undefined", "the inputs of every token hold NaN or infinity"))
    checked = [name for name in recording.outputs if name not in scan.spoilt]
    report.coverage = Coverage.of(variant, [recording.sizes], scan.too_loose(checked))
    conclusion.note_missing_outputs(report, variant, [(_CASE, checked)], required)
    if not (scan.sums.totals and scan.rows):
        conclusion.refuse_an_empty_pass(report, variant, observations)
    return report


class _Scan:
    """One pass over all the chunks, which keeps a few of them for the diagnosis."""

    def __init__(self, recording: Recording) -> None:
        self.variant, self.rows = recording.variant, 0
        self.sums = _TokenSums([name for name in recording.outputs if not has_tokens(name)])
        self.spoilt: set[str] = set()  # sums that the padding has made NaN
        self._kept: dict[str, tuple[float, Observation]] = {}
        self._sharp: set[str] = set()  # outputs whose tolerance is not too loose
        with Progress("checking") as progress:
            for index, chunk in enumerate(recording.chunks(_CASE)):
                self._add(chunk, is_whole=recording.fits_in_a_chunk)
                progress.show(index + 1, recording.chunk_count)
        if self.rows < recording.sizes.tokens:
            self.spoilt = {name for name in self.sums.names if np.isnan(chunk.outputs[name]).any()}
            self.sums.forget(self.spoilt)

    def observations(self) -> list[Observation]:
        kept = dict.fromkeys(chunk for _, chunk in self._kept.values())
        return [o.part(o.outputs.keys() - self.spoilt) if self.spoilt else o for o in kept]

    def too_loose(self, outputs: Sequence[str]) -> list[str]:
        sums = self.sums.verdicts(self.variant)
        sharp = self._sharp | {name for name, found in sums.items() if not is_too_loose(found)}
        return [name for name in outputs if name not in sharp and self.rows]

    def _add(self, chunk: Observation, is_whole: bool) -> None:
        if not chunk.rows and self._kept:
            return
        whole = chunk
        if not is_whole:
            chunk = chunk.part([name for name in chunk.outputs if has_tokens(name)])
        if not self.rows:
            self.variant = conclusion.best_reading(self.variant, [chunk])
        if not is_whole:
            self.sums.add(self.variant, whole)
        self.rows += chunk.rows
        failures, too_loose, _ = chunk.summary(self.variant)
        self._sharp |= chunk.outputs.keys() - too_loose
        worst = max((failure.excess.max() for failure in failures), default=0)
        if "first" not in self._kept or not self._kept["first"][1].rows:
            self._kept["first"] = worst, chunk
        if failures:
            self._kept.setdefault("first wrong", (worst, chunk))
            self._kept["last wrong"] = worst, chunk
            if worst > self._kept.get("worst", (0, chunk))[0]:
                self._kept["worst"] = worst, chunk


class _TokenSums:
    """The parameters' gradients, which no one chunk can judge."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.totals: dict[str, Array] = {}  # of the chunks' values, sizes, errors and their squares

    @quiet
    def add(self, variant: Variant, chunk: Observation) -> None:
        self.last = chunk
        # A long chunk's bound already allows for all the deviations of a random walk.
        deviation = 1 / min(math.sqrt(max(chunk.rows, 1)), DEVIATIONS)
        for name, part in expect(variant, chunk.inputs, self.names).items() if self.names else ():
            terms = [part.value, np.abs(part.value), part.error, (deviation * part.error) ** 2]
            self.totals[name] = self.totals.get(name, 0) + np.array(terms)

    def forget(self, names: set[str]) -> None:
        self.totals = {name: total for name, total in self.totals.items() if name not in names}

    @quiet
    def verdicts(self, variant: Variant) -> dict[str, Verdict]:
        found, precision = {}, variant.precision
        for name, (value, sizes, worst, squares) in self.totals.items():
            adding = 1.5 * math.sqrt(self.last.sizes.tokens) * precision.unit * np.abs(value)
            error = independent(worst, squares, value, sizes) + adding
            allowed = error + output_rounding(variant, name, np.abs(value) + error)
            found[name] = verdict(
                variant, name, self.last.outputs[name], Expected(value, error, allowed)
            )
        return found

    def failures(self, variant: Variant) -> list[tuple[Failure, Verdict]]:
        return [
            (Failure(self.last, variant, name, found.wrong, by_row(found.excess())), found)
            for name, found in self.verdicts(variant).items()
            if found.wrong.any()
        ]
