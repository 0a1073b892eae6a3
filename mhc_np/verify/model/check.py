"""`check_model`."""

import contextlib
import gc
from collections.abc import Iterable
from typing import Any

from mhc_np.checkpoints import Checkpoint, load_checkpoint
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.progress import Progress
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.model import joints
from mhc_np.verify.model.causes import MOST_SEARCHES, Detective
from mhc_np.verify.model.hooks import Recorded
from mhc_np.verify.model.report import ModelReport, Stage, list_places, merge_faults
from mhc_np.verify.model.stages import Model, Place
from mhc_np.verify.model.trace import Trace
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.variant import as_list


def check_model(
    trace: Any,
    checkpoint: Any,
    *,
    convention: ConventionLike | None = None,
    dtype: Any = None,
    rounding: Iterable[str] = (),
) -> ModelReport:
    """Judge every mHC layer of a model's run, and say where it first goes wrong and why.

    Each layer is judged on the port's own inputs, so errors do not accumulate. After Ctrl-C it
    returns what it has found so far, as a report that does not pass.

    Parameters
    ----------
    trace : mapping of arrays, or path
        With ``layers.{k}.x`` and ``layers.{k}.y`` for a run of layers. docs/traces.md has the
        other names. `record` makes one from a model of transformers.
    checkpoint : Checkpoint, or whatever `load_checkpoint` takes
        The true parameters.
    convention : str or Convention, optional
        In place of the checkpoint's own.
    dtype : str, optional
        The type that the port's streams had, if they have been widened since.
    rounding : sequence of str
        As in `check`.

    Returns
    -------
    report
        It has `passed`, `faults`, `to_json` and `raise_if_failed` like a `Report`, and `layer`:
        the first k that is wrong, ``"exit"`` or None.
    """
    with contextlib.ExitStack() as resources:
        opened = Trace(trace, resources)
        stated = opened.settings
        convention = stated.convention if convention is None else convention
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = load_checkpoint(checkpoint, convention=convention)
        elif convention is not None:
            checkpoint = checkpoint._replace(convention=as_convention(convention))
        rounding = as_list("rounding", rounding) or stated.rounding or []
        seen = trace if isinstance(trace, Recorded) else Recorded()
        model = Model(
            opened,
            checkpoint,
            dtype or stated.dtype,
            rounding + seen.rounding,
            seen.mixing_rounding,
        )
        return _Inspection(model).run()


class _Inspection:
    def __init__(self, model: Model) -> None:
        self.model, self.detective = model, Detective(model)
        self.report = ModelReport(
            convention=model.convention,
            dtype=model.dtype,
            rounding=sorted(model.variant("layer").precision.rounding),
            tokens=model.tokens,
        )
        self.checked: dict[Place, set[str]] = {}  # the outputs
        self.padding = 0  # the most tokens that any stage left out

    def run(self) -> ModelReport:
        trace, report = self.model.trace, self.report
        places: list[Place] = [*trace.layers]
        places += ["exit"] if "exit.out" in trace else []
        stopped = []
        with Progress("checking layers", len(places)) as progress:
            try:
                for place in places:
                    report.stages += self._stages_at(place)
                    if report.stages[-1].status == "failed":
                        gc.collect()  # a failure and its observation refer to each other
                    progress.advance()
            except KeyboardInterrupt:
                message = f"the check was stopped at {list_places([place])}"
                stopped = [Fault("interrupted", message)]

        report.layer = next((s.layer for s in report.stages if s.status == "failed"), None)
        report.faults = merge_faults(report.stages) + stopped
        if not report.faults and not any(stage.status == "passed" for stage in report.stages):
            report.faults.append(Fault("nothing_checked", "no output was compared and found right"))
        self._add_remarks()
        return report

    def _stages_at(self, place: Place) -> list[Stage]:
        """Its own, and those of any layers that the streams skip after it."""
        model, stage = self.model, Stage(place)
        if place == 0 and "input" in model.trace and (fault := joints.check_entry(model)):
            stage.fail(fault)
        self._judge(stage)
        if place == "exit" or not model.tokens:
            return [stage]
        if fault := joints.check_handover(model, place):
            stage.fail(fault)
        skipped = [Stage(k) for k in joints.skipped_after(model, place)]
        for absent in skipped:
            absent.fail(Fault("wiring", "it is skipped: the streams go past it unchanged"))
        return [stage, *skipped]

    def _judge(self, stage: Stage) -> None:
        checked = self.checked[stage.layer] = set()
        for recording in self.model.recordings(stage.layer):
            recording.variant = recording.variant.changed(self.detective.reading)
            scan = Scan(recording, list_places([stage.layer]))
            self.padding = max(self.padding, recording.sizes.tokens - scan.rows)
            if not scan.rows:
                self._note_no_tokens(stage, recording.sizes.tokens)
                return
            checked.update(recording.outputs)
            stage.ratio = max(stage.ratio, scan.worst_ratio)
            if scan.worst_ratio > 1:
                stage.status = "failed"
                stage.faults += self.detective.explain(stage.layer, recording, scan)
                continue
            if "weight" in recording.variant.op.inputs:
                self.detective.reading = {"reading": scan.variant.reading}
            if stage.status != "failed":
                stage.status = "passed"

    def _note_no_tokens(self, stage: Stage, tokens: int) -> None:
        """NaN that an earlier fault made is no new fault."""
        earlier = [*self.report.stages, stage]
        if tokens and not any(other.ratio == float("inf") for other in earlier):
            stage.fail(Fault("undefined", "x or y holds NaN or infinity in every token"))

    def _add_remarks(self) -> None:
        model, report, trace = self.model, self.report, self.model.trace
        report.notes += self.detective.notes
        if unexplained := [s.layer for s in report.stages if s.status == "failed" and not s.faults]:
            report.notes.append(
                f"no cause was looked for in {list_places(unexplained)}, after {MOST_SEARCHES} "
                "searches"
            )
        if 0 < self.padding < model.tokens:
            report.notes.append(
                f"left out up to {self.padding} of {model.tokens} tokens, whose inputs hold NaN "
                "or infinity"
            )
        if trace.unknown_keys:
            keys = in_words([repr(key) for key in trace.unknown_keys[:6]])
            report.warnings.append(Fault("unknown_key", f"the trace has {keys}, which is ignored"))

        reported = {stage.layer for stage in report.stages}
        everywhere: list[Place] = [*range(model.depth), "exit"]
        if absent := [place for place in everywhere if place not in reported]:
            report.not_checked.append(list_places(absent))
        if "input" not in trace or 0 not in trace.layers:
            report.not_checked.append("the entry")
        for output in ("u", "x_next"):
            lacking = [k for k in trace.layers if output not in self.checked.get(k, [output])]
            report.not_checked += [f"{output} of {list_places(lacking)}"] if lacking else []
        if self.checked.get("exit") == set():
            report.not_checked.append("the exit")
