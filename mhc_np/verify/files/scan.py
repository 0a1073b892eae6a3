"""Judging every token of a recording, a chunk at a time."""

import math
from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.progress import Progress
from mhc_np.verify.bounds.arithmetic import DEVIATIONS, LONG_SUM_FACTOR, independent
from mhc_np.verify.diagnose import conclusion
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.judge.observation import Failure, Observation, is_too_loose
from mhc_np.verify.judge.verdict import Verdict, by_row, verdict
from mhc_np.verify.spec.evaluation import Expected, expect, output_rounding
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant


class Scan:
    """One pass over all the chunks of a recording, which keeps a few for the diagnosis.

    Making it does the work. Its `variant` then has the placement of rounding that fits the first
    chunk.
    """

    def __init__(self, recording: Recording, case: str, progress: Progress | None = None) -> None:
        self.variant, self.rows = recording.variant, 0
        self.worst_ratio = 0.0  # of any token's error to its tolerance
        self.sums = _TokenSums([name for name in recording.outputs if not has_tokens(name)])
        self.nan_sums: set[str] = set()  # sums that the padding has made NaN
        # The first chunk, the first and last wrong ones, and the worst. Each has its excess.
        self._kept: dict[str, tuple[float, Observation]] = {}
        self._sharp: set[str] = set()  # outputs whose tolerance is not too loose
        for index, chunk in enumerate(recording.chunks(case)):
            self._add(chunk, is_whole=recording.fits_in_a_chunk)
            if progress:
                progress.show(index + 1, recording.chunk_count)
        if self.rows < recording.sizes.tokens:
            self.nan_sums = {
                name for name in self.sums.names if np.isnan(chunk.outputs[name]).any()
            }
            self.sums.forget(self.nan_sums)

    def observations(self) -> list[Observation]:
        """The chunks that were kept."""
        kept = dict.fromkeys(chunk for _, chunk in self._kept.values())
        return [o.part(o.outputs.keys() - self.nan_sums) if self.nan_sums else o for o in kept]

    def too_loose(self, outputs: Sequence[str]) -> list[str]:
        """Those of the outputs whose tolerance is too loose in every chunk."""
        sums = self.sums.verdicts(self.variant)
        sharp = self._sharp | {name for name, found in sums.items() if not is_too_loose(found)}
        return [name for name in outputs if name not in sharp and self.rows]

    def _add(self, chunk: Observation, is_whole: bool) -> None:
        """Judge a chunk. Unless it `is_whole`, its share of the sums over tokens goes to `sums`."""
        if not chunk.rows and self._kept:
            return
        whole = chunk
        if not is_whole:
            chunk = chunk.part([name for name in chunk.outputs if has_tokens(name)])
        if not self.rows:
            self.variant = conclusion.best_placement(self.variant, [chunk])
        if not is_whole:
            self.sums.add(self.variant, whole)
        self.rows += chunk.rows
        _, too_loose, worst_ratio = chunk.summary(self.variant)
        failures = chunk.failures(self.variant)
        self.worst_ratio = max(self.worst_ratio, worst_ratio)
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
    """Adds up the parameters' expected gradients over the chunks, since no one chunk has them."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.totals: dict[str, Array] = {}  # of the chunks' values, sizes, errors and their squares

    @quiet
    def add(self, variant: Variant, chunk: Observation) -> None:
        self.last = chunk
        if not self.names:
            return
        # A long chunk's bound already allows for all the deviations of a random walk.
        deviation = 1 / min(math.sqrt(max(chunk.rows, 1)), DEVIATIONS)
        for name, part in expect(variant, chunk.inputs, self.names).items():
            terms = [part.value, np.abs(part.value), part.error, (deviation * part.error) ** 2]
            self.totals[name] = self.totals.get(name, 0) + np.array(terms)

    def forget(self, names: set[str]) -> None:
        self.totals = {name: total for name, total in self.totals.items() if name not in names}

    @quiet
    def verdicts(self, variant: Variant) -> dict[str, Verdict]:
        """Compare the port's gradients with the totals. There are none for a single chunk."""
        found, precision = {}, variant.precision
        for name, (value, sizes, worst, squares) in self.totals.items():
            adding = (
                LONG_SUM_FACTOR * math.sqrt(self.last.sizes.tokens) * precision.unit * np.abs(value)
            )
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
