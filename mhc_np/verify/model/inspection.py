"""One run of `check_model`: each layer in turn, and then what was left unchecked."""

import gc
from collections import defaultdict

import numpy as np

from mhc_np.arrays import Array
from mhc_np.progress import Progress
from mhc_np.verify.model import joints
from mhc_np.verify.model.causes import MOST_SEARCHES, Detective
from mhc_np.verify.model.gradients import backward_pieces, expected_gradients
from mhc_np.verify.model.pieces import Piece
from mhc_np.verify.model.report import ModelReport, Stage, list_places, merge_faults
from mhc_np.verify.model.stages import Model
from mhc_np.verify.report import Fault, in_words, promote_warnings


class Inspection:
    def __init__(self, model: Model, strict: bool) -> None:
        self.model, self.strict, self.detective = model, strict, Detective(model)
        self.report = ModelReport(
            convention=model.convention,
            dtype=model.dtype,
            rounding=sorted(model.variant(0, "layer").precision.rounding),
            tokens=model.tokens.count,
        )
        self.stages: dict[int, Stage] = {}
        self.checked: dict[int, set[str]] = defaultdict(set)  # the outputs of each layer
        # Padding is what is not finite on entry. `finite` has the tokens that still are.
        self.finite: Array = model.tokens.finite(model.key(model.trace.layers[0], "x"))
        self.padding = int(np.sum(~self.finite))

    def run(self) -> ModelReport:
        model, report = self.model, self.report
        layers = model.trace.layers + [model.depth] * model.trace.has_exit
        stopped = []
        with Progress("checking layers", len(layers)) as progress:
            try:
                for k in layers:
                    self.stages |= self._stages_at(k)
                    if self.stages[k].status == "failed":
                        gc.collect()  # a failure and its observation refer to each other
                    progress.advance()
                for k, old, new in self.detective.revisions():
                    stage = self.stages[k]
                    stage.faults = list(
                        dict.fromkeys(new + [f for f in stage.faults if f not in old])
                    )
            except KeyboardInterrupt:
                message = f"the check was stopped at {self._list([k])}"
                stopped = [Fault("interrupted", message)]

        report.stages = list(self.stages.values())
        report.layer = next((s.layer for s in report.stages if s.status == "failed"), None)
        report.faults = merge_faults(report.stages) + stopped
        if not report.faults and not any(stage.status == "passed" for stage in report.stages):
            report.faults.append(Fault("nothing_checked", "no output was compared and found right"))
        report.warnings = [Fault("unknown_key", words) for words in model.trace.ignored]
        self._add_notes()
        required = self._list_unchecked()
        if self.strict:
            promote_warnings(report)
        if self.strict and required and not stopped:
            message = f"strict needs what was not checked: {'; '.join(required)}"
            report.faults.append(Fault("missing_output", message))
        return report

    def _stages_at(self, k: int) -> dict[int, Stage]:
        """Its own, and those of any layers that the streams skip after it."""
        model, stage = self.model, Stage(self.model.place(k))
        if k == 0 and self._has_entry() and (fault := joints.check_entry(model)):
            stage.fail(fault)
        for piece in model.pieces(k):
            is_normed = piece.variant.output_norm_eps is not None
            if not (is_normed and stage.status == "failed" and self.checked[k] & {"u", "out"}):
                self._judge(stage, piece)
        self._check_is_finite(stage, k)
        skipped = range(0)
        if k < model.depth and model.tokens.count:
            self._check_handover(stage, k)
            skipped = joints.skipped_after(model, k)
        if stage.status != "failed":  # or else the gradients are those of another function
            for piece in backward_pieces(model, k):
                self._judge(stage, piece)
        absent = {j: Stage(j) for j in skipped}
        for other in absent.values():
            other.fail(Fault("wiring", "it is skipped: the streams go past it unchanged"))
        return {k: stage} | absent

    def _judge(self, stage: Stage, piece: Piece) -> None:
        scan, op = self.detective.scan(piece), piece.variant.op
        if not scan.rows:
            return
        self.checked[piece.k].update(set(piece.outputs) - scan.spoilt)
        if not op.is_backward or not stage.tokens:
            stage.tokens = max(stage.tokens, scan.rows)
        sums = [float(found.ratio.max()) for found in scan.sums.verdicts(scan.variant).values()]
        ratio = max([scan.worst_ratio, *sums])
        stage.ratio = max(stage.ratio, ratio)
        if ratio <= 1:
            if "weight" in op.inputs and not op.is_backward:
                self.model.reading = scan.variant.reading
            stage.status = "failed" if stage.status == "failed" else "passed"
            return
        faults = self.detective.explain(piece, scan)
        stage.status = "failed"
        stage.faults += [fault for fault in faults if fault not in stage.faults]
        wrong = {f.output for o in scan.observations() for f in o.summary(scan.variant).failures}
        is_open = [fault.name for fault in faults] == ["unknown"]
        if is_open and wrong == {"x_next"} and not self.model.has(piece.k, "x_next"):
            self.detective.note(
                piece.k,
                "x_next is the next layer's x. If the model changes its streams in between, give "
                "that layer in changed_at",
            )

    def _check_is_finite(self, stage: Stage, k: int) -> None:
        """An op leaves out the tokens whose inputs are not finite, so none may go unreported."""
        model = self.model
        x = model.tokens.finite(model.key(k, "x"))
        before = self.stages.get(k - 1)
        is_blamed = before is not None and before.ratio == np.inf  # for the NaN in its x_next
        lost, names = self.finite & ~x & (not is_blamed), ["x"]
        self.finite &= x
        if k < model.depth and not lost.any():
            lost = self.finite & ~model.tokens.finite(model.key(k, "y"))
            names = [
                name
                for name in ("u", "u_normed", "y")
                if lost.any()
                and model.has(k, name)
                and not model.tokens.finite(model.key(k, name))[lost].all()
            ]
            self.finite &= ~lost
        total = model.tokens.count - self.padding
        if lost.any():
            message = f"NaN or infinity appears in {in_words(names)}, in {lost.sum()} of the {total} tokens that were finite on entry"
            stage.fail(Fault("undefined", message))
        elif self.padding and not total and not self.stages:
            stage.fail(Fault("undefined", "x holds NaN or infinity in every token"))

    def _check_handover(self, stage: Stage, k: int) -> None:
        model = self.model
        if k + 1 not in model.changed_at:
            if fault := joints.check_handover(model, k, self.detective.name_quickly):
                stage.fail(fault)
        elif model.has(k + 1, "x") and joints.go_straight(model, k, model.key(k + 1, "x")):
            self.checked[k].add("x_next")
            self.report.notes.append(
                f"the streams were to be changed before {self._list([k + 1])}, and are not"
            )

    def _has_entry(self) -> bool:
        model = self.model
        return "input" in model.trace and 0 in model.trace.layers and 0 not in model.changed_at

    def _add_notes(self) -> None:
        notes, count = self.report.notes, self.model.tokens.count
        notes += [f"at {self._list([k])}, {note}" for k, note in self.detective.notes]
        if unexplained := [
            k for k, s in self.stages.items() if s.status == "failed" and not s.faults
        ]:
            notes.append(
                f"no cause was looked for in {self._list(unexplained)}, after {MOST_SEARCHES} searches"
            )
        if 0 < self.padding < count:
            notes.append(
                f"left out {self.padding} of {count} tokens as padding: they enter with NaN or infinity"
            )

    def _list_unchecked(self) -> list[str]:
        """Fill in the report's list, and return the part of it that `strict` does not excuse."""
        model, unchecked = self.model, self.report.not_checked
        judged = [k for k, stage in self.stages.items() if stage.status != "not checked"]
        layers = [k for k in judged if k in model.trace.layers]

        def lacking(output: str, among: list[int]) -> list[str]:
            found = [k for k in among if output not in self.checked[k]]
            return [f"{output} of {self._list(found)}"] if found else []

        absent = [k for k in range(model.depth + model.has_exit) if k not in judged]
        required = [self._list(absent)] if absent else []
        unchecked += required + ["the entry"] * (not self._has_entry())
        required += lacking("u", layers)
        unchecked += lacking("u", layers) + lacking("x_next", layers)
        if changed := [k for k in sorted(model.changed_at) if k and k in self.stages]:
            unchecked.append(f"the change of the streams before {self._list(changed)}")

        passed = [k for k in judged if self.stages[k].status == "passed"]
        by_layers: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in expected_gradients(model, 0) if model.trace.has_gradients else ():
            found = [k for k in passed if name in expected_gradients(model, k)]
            by_layers[tuple(k for k in found if name not in self.checked[k])].append(name)
        unchecked += [
            f"{in_words(names)} of {self._list([*ks])}" for ks, names in by_layers.items() if ks
        ]
        unchecked += [] if model.trace.has_gradients else ["gradients"]
        return required

    def _list(self, layers: list[int]) -> str:
        return list_places([self.model.place(k) for k in layers])
