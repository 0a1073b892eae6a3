"""`compare`: verifying recorded inputs and outputs. `Scan` judges them a chunk at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, quiet
from mhc_np.conventions import ConventionLike
from mhc_np.verify.bounds.arithmetic import DEVIATIONS, LONG_SUM_FACTOR, independent
from mhc_np.verify.conclusion import OpRun, Run, required_outputs
from mhc_np.verify.evidence import Evidence, spaced
from mhc_np.verify.fitting import best_placement
from mhc_np.verify.judge import Failure, Observation, Verdict, failures_of, row_max, verdict
from mhc_np.verify.recording import (
    Recording,
    as_stored,
    match_names,
    names_in,
    refuse_undeclared_inputs,
    require_names,
)
from mhc_np.verify.report import Coverage, Report
from mhc_np.verify.spec.evaluation import Expected, output_rounding
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant, intended

_SAMPLE_TOKENS = 32  # of a dump's wrong tokens, for the diagnosis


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
    contract: Iterable[str] = (),
    strict: bool = False,
) -> Report:
    """Judge outputs that a port has already computed, and say what is wrong with them.

    Tokens whose inputs hold NaN are taken for padding, and left out. Most must remain.

    Parameters
    ----------
    op, convention, options, rounding, require, contract, strict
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
    variant = intended(op, convention, "float32", options, rounding, contract=contract)
    operation, required = variant.op, required_outputs(variant, require)
    keys = match_names(operation, operation.inputs, names_in("inputs", inputs), {})
    given = match_names(operation, operation.all_outputs, names_in("outputs", outputs), {})
    for name in outputs.keys() - set(given.values()):
        among = ", ".join(operation.all_outputs)
        raise ValueError(f"outputs: expected names among {among}, got {name!r}")
    require_names(operation, keys, inputs)
    refuse_undeclared_inputs(operation, inputs)
    tensors = {name: as_stored(key, inputs[key]) for name, key in keys.items()}
    tensors |= {name: as_stored(key, outputs[key]) for name, key in given.items()}
    run = verify_recording(Recording(variant, tensors, dtype), keys | given, strict, required)
    run.conclude()
    return run.report


def verify_recording(
    recording: Recording, keys: dict[str, str], strict: bool, required: list[str]
) -> OpRun:
    """Judge every token, and diagnose a few. `keys` are the names that the tensors came with."""
    variant, sizes, case = recording.variant, recording.sizes, recording.case.name
    run, read_as = OpRun(variant, strict, required), []
    for name, tensor in recording.tensors.items():
        if (keys[name], tensor.shape) != (name, shape := variant.shape_of(name, sizes)):
            read_as.append(f"{keys[name]} {tensor.shape} as {name} {shape}")
    run.report.notes += [f"read {'; '.join(read_as)}"] if read_as else []
    scan = Scan(recording, run)

    def passes_with(roundings: Sequence[str]) -> bool:
        recording.variant = variant.declaring(roundings)
        return Scan(recording).worst_ratio <= 1

    run.tokens, run.left_out = sizes.tokens, sizes.tokens - scan.rows
    run.is_wrong, run.passes_with = scan.worst_ratio > 1, passes_with
    run.mark(case, "failed" if run.is_wrong else "passed")
    if run.is_wrong:
        run.explain(Evidence(scan.variant, *scan.samples(recording, _SAMPLE_TOKENS)))
    if scan.rows:
        run.note_outputs({case: scan.outputs})
        loose = [name for name in scan.outputs if name not in scan.sharp]
        run.report.coverage = Coverage.of(variant.op, [sizes._replace(tokens=scan.rows)], loose)
    return run


class Scan:
    """One pass over all the chunks of a recording. Making it does the work.

    Its `variant` then has the placement of rounding that fits the first chunk. `ratios` has each
    output's largest error over its tolerance in each token, and NaN in those that were left out.
    With no `run`, only the verdict is wanted, and the scan stops at the first wrong chunk.
    """

    @quiet
    def __init__(self, recording: Recording, run: Run | None = None) -> None:
        self.variant, self.rows, self.worst_ratio = recording.variant, 0, 0.0
        self.outputs = list(recording.outputs)  # that were judged
        self.sharp: set[str] = set()  # outputs whose tolerance is not too loose
        unjudged = np.full(recording.sizes.tokens, np.nan)
        self.ratios = {name: unjudged.copy() for name in self.outputs if has_tokens(name)}
        self.wrong_sums: list[Failure] = []
        is_whole, totals = len(recording.tokens) <= recording.chunk_size, dict[str, Any]()
        for chunk in (chunk for chunk in recording.chunks() if chunk.rows):
            if not self.rows:
                first = chunk.part(self.ratios or self.outputs)
                self.variant = best_placement(self.variant, [first])
            verdicts, self.rows = chunk.judge(self.variant), self.rows + chunk.rows
            if run:
                run.try_mistakes(self.variant, chunk, verdicts)
            for name, found in verdicts.items():
                if has_tokens(name):
                    self.ratios[name][chunk.positions] = row_max(found.ratio)
                    self._count(name, found)
                else:
                    totals[name] = totals.get(name, 0) + _terms_of_a_sum(found.expected, chunk.rows)
            if not run and self.worst_ratio > 1:
                return
        for name, total in totals.items():
            got = chunk.outputs[name]
            if self.rows < recording.sizes.tokens and np.isnan(got).any():  # from the padding
                self.outputs.remove(name)
                continue
            known = None if is_whole else _judge_sum(self.variant, name, got, total, self.rows)
            found = known or verdicts[name]
            self._count(name, found)
            if found.wrong.any():
                self.wrong_sums.append(Failure(chunk, self.variant, name, *found.by_row(), known))

    @property
    def by_token(self) -> Array:
        """Each token's largest ratio, over the outputs."""
        return np.max([*self.ratios.values()], axis=0) if self.ratios else np.zeros(0)

    @property
    def has_only_wrong_sums(self) -> bool:
        return bool(self.wrong_sums) and not (self.by_token > 1).any()

    def samples(self, recording: Recording, most: int) -> tuple[list[Observation], list[Failure]]:
        """Read about `most` wrong tokens and half as many right ones, and give their failures.

        The wrong ones include the first, the last, and the worst of each output.
        """
        ratios, most = self.by_token, min(most, max(recording.chunk_size, 6))
        if self.has_only_wrong_sums:
            return [self.wrong_sums[0].observation], self.wrong_sums
        ranked = [*self.ratios.values(), np.where(np.isinf(ratios), 0, ratios)]
        worst = [np.nanargmax(own) for own in ranked if (own > 1).any()]
        wrong = spaced(np.flatnonzero(ratios > 1), most)
        right = spaced(np.flatnonzero(ratios <= 1), most // 2)
        parts = (recording.read(np.unique(at)) for at in (wrong + worst, right) if at)
        observations = [replace(part.part(self.ratios), ratios=self.ratios) for part in parts]
        return observations, failures_of(self.variant, observations[:1] if worst else [])

    def _count(self, name: str, found: Verdict) -> None:
        self.worst_ratio = max(self.worst_ratio, float(found.ratio.max()))
        self.sharp |= set() if found.is_too_loose else {name}


def _terms_of_a_sum(part: Expected, tokens: int) -> Array:
    """One chunk's share of a sum over the tokens: its value, size, error and squared error."""
    # A long chunk's bound already allows for all the deviations of a random walk.
    deviation = 1 / min(math.sqrt(tokens), DEVIATIONS)
    return np.array([part.value, np.abs(part.value), part.error, (deviation * part.error) ** 2])


def _judge_sum(variant: Variant, name: str, got: Array, total: Array, tokens: int) -> Verdict:
    """Compare a parameter's gradient with the `total` of all the chunks' terms."""
    value, sizes, worst, squares = total
    adding = LONG_SUM_FACTOR * math.sqrt(tokens) * variant.precision.unit * np.abs(value)
    error = independent(worst, squares, value, sizes) + adding
    allowed = error + output_rounding(variant, name, np.abs(value) + error)
    return verdict(variant, name, got, Expected(value, error, allowed))
