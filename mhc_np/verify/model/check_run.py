"""One run of `check_model`: each layer in turn, and then what was left unchecked."""

from collections import defaultdict

import numpy as np

from mhc_np.arrays import Array
from mhc_np.progress import Progress
from mhc_np.verify.model import handover
from mhc_np.verify.model.causes import MOST_SEARCHES, CauseFinder
from mhc_np.verify.model.gradients import backward_ops, expected_gradients
from mhc_np.verify.model.report import ModelReport, Stage, list_layers, merge_faults
from mhc_np.verify.model.traced_model import TracedModel
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.report import Fault, in_words, promote_warnings


class ModelCheckRun:
    """Judges a traced model's layers in order, and builds the report."""

    def __init__(self, model: TracedModel, strict: bool) -> None:
        self.model, self.strict, self.finder = model, strict, CauseFinder(model)
        self.report = ModelReport(
            convention=model.convention,
            dtype=model.dtype,
            rounding=sorted(model.variant(0, "layer").precision.rounding),
            tokens=model.tokens.count,
        )
        self.stages: dict[int, Stage] = {}
        self.checked: dict[int, set[str]] = defaultdict(set)  # the outputs of each layer
        # Padding is what is not finite on entry. `finite` has the tokens that still are.
        entry = "input" if "input" in model.trace else model.key(model.trace.layers[0], "x")
        self.finite: Array = model.tokens.finite(entry)
        self.padding = int(np.sum(~self.finite))

    def run(self) -> ModelReport:
        """Judge every traced layer and the exit, and return the finished report."""
        model, report = self.model, self.report
        layers = list(model.trace.layers)
        if model.trace.has_exit:
            layers.append(model.depth)
        stopped = []
        with Progress("checking layers", len(layers)) as progress:
            try:
                for k in layers:
                    self.stages |= self._stages_at(k)
                    progress.advance()
                for k, old, new in self.finder.revisions():
                    stage = self.stages[k]
                    others = [fault for fault in stage.faults if fault not in old]
                    stage.faults = list(dict.fromkeys(new + others))
            except KeyboardInterrupt:
                message = f"the check was stopped at {self._list([k])}"
                stopped = [Fault("interrupted", message)]

        report.stages = list(self.stages.values())
        report.layer = next((s.layer for s in report.stages if s.status == "failed"), None)
        report.faults = merge_faults(report.stages) + stopped
        if report.layer is not None and not report.faults:
            report.faults.append(Fault("unknown", "some results are wrong"))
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
        """Judge layer k. Return its stage, and a failed one for each layer skipped after it."""
        model, stage = self.model, Stage(self.model.layer_id(k))
        if k == 0 and self._has_entry() and (fault := handover.check_entry(model)):
            stage.fail(fault)
        for traced in model.forward_ops(k):
            self._judge(stage, traced)
        if stage.status != "failed":  # these ops take the layer's h_pre for granted
            for traced in model.ops_after_the_norm(k):
                self._judge(stage, traced)
        self._check_is_finite(stage, k)
        skipped = range(0)
        if k < model.depth and model.tokens.count:
            self._check_handover(stage, k)
            skipped = handover.skipped_after(model, k)
        if stage.status != "failed":  # or else the gradients are those of another function
            for traced in backward_ops(model, k):
                self._judge(stage, traced)
        absent = {j: Stage(j) for j in skipped}
        for other in absent.values():
            other.fail(Fault("wiring", "it is skipped: the streams go past it unchanged"))
        return {k: stage} | absent

    def _judge(self, stage: Stage, traced: TracedOp) -> None:
        """Scan one op, and add its outcome and any faults to the stage."""
        scan, op = self.finder.scan(traced), traced.variant.op
        if not scan.rows:
            return
        self.checked[traced.k].update(set(traced.outputs) - scan.nan_sums)
        if not op.is_backward:
            stage.tokens = max(stage.tokens, scan.rows)
        sums = [float(found.ratio.max()) for found in scan.sums.verdicts(scan.variant).values()]
        ratio = max([scan.worst_ratio, *sums])
        stage.ratio = max(stage.ratio, ratio)
        if ratio <= 1:
            if "weight" in op.inputs and not op.is_backward:
                self.model.placement = scan.variant.placement  # for the ops that follow
            if stage.status != "failed":
                stage.status = "passed"
            return
        faults = self.finder.explain(traced, scan)
        stage.status = "failed"
        stage.faults += [fault for fault in faults if fault not in stage.faults]
        wrong = {name for o in scan.observations() for name in o.summary(scan.variant).wrong}
        is_unknown = [fault.name for fault in faults] == ["unknown"]
        if is_unknown and wrong == {"x_next"} and not self.model.has(traced.k, "x_next"):
            self.finder.note(
                traced.k,
                "x_next is the next layer's x. If the model changes its streams in between, give "
                "that layer in changed_at",
            )

    def _check_is_finite(self, stage: Stage, k: int) -> None:
        """Fail the stage if a token first holds NaN or infinity in this layer's x or y.

        An op takes such tokens for padding and leaves them out, so nothing else would report them.
        """
        model, tokens = self.model, self.model.tokens
        total, before = tokens.count - self.padding, self.stages.get(k - 1)
        if self.padding and not total and not self.stages:
            stage.fail(Fault("undefined", "every token enters with NaN or infinity"))
        is_reported = before is not None and before.ratio == np.inf  # as the fault of its x_next
        inputs = ("x", "y") if k < model.depth else ("x",)
        for name in inputs:
            lost = self.finite & ~tokens.finite(model.key(k, name))
            self.finite &= ~lost
            if lost.any() and not (name == "x" and is_reported):
                # y is made from u, so name u too if it is not finite in those tokens.
                earlier = [u for u in ("u", "u_normed") if name == "y" and model.has(k, u)]
                names = [u for u in earlier if not tokens.finite(model.key(k, u))[lost].all()]
                message = (
                    f"NaN or infinity appears in {in_words([*names, name])}, in {lost.sum()} of "
                    f"the {total} tokens that were finite on entry"
                )
                stage.fail(Fault("undefined", message))

    def _check_handover(self, stage: Stage, k: int) -> None:
        """Check that the streams reach the next layer unchanged, unless it is in `changed_at`."""
        model = self.model
        if k + 1 not in model.changed_at:
            if fault := handover.check_handover(model, k, self.finder.name_quickly):
                stage.fail(fault)
        elif model.has(k + 1, "x") and handover.streams_come_from(model, k, model.key(k + 1, "x")):
            self.checked[k].add("x_next")
            self.report.notes.append(
                f"the streams were to be changed before {self._list([k + 1])}, and are not"
            )

    def _has_entry(self) -> bool:
        """Whether the trace lets the expansion of the input into streams be checked."""
        model = self.model
        return "input" in model.trace and 0 in model.trace.layers and 0 not in model.changed_at

    def _add_notes(self) -> None:
        notes, count = self.report.notes, self.model.tokens.count
        notes += [f"at {self._list([k])}, {note}" for k, note in self.finder.notes]
        failed = [k for k, stage in self.stages.items() if stage.status == "failed"]
        if unexplained := [k for k in failed if not self.stages[k].faults]:
            where = self._list(unexplained)
            notes.append(f"no cause was looked for in {where}, after {MOST_SEARCHES} searches")
        if 0 < self.padding < count:
            why = "as padding: they enter with NaN or infinity"
            notes.append(f"left out {self.padding} of {count} tokens {why}")

    def _list_unchecked(self) -> list[str]:
        """Fill in the report's `not_checked`, and return the part of it that fails `strict`."""
        model, unchecked = self.model, self.report.not_checked
        layers = [k for k in model.trace.layers if k in self.stages]

        def lacking(output: str) -> list[str]:
            found = [k for k in layers if output not in self.checked[k]]
            return [f"{output} of {self._list(found)}"] if found else []

        absent = [k for k in range(model.depth) if k not in self.stages]
        if not model.has_exit:
            unchecked.append("the exit, which has no head in the checkpoint")
        elif "out" not in self.checked[model.depth]:
            absent.append(model.depth)
        wholly = [self._list(absent)] if absent else []
        unchecked += wholly
        if not self._has_entry():
            unchecked.append("the entry")
        unchecked += lacking("u") + lacking("x_next")
        if changed := [k for k in sorted(model.changed_at) if k and k in self.stages]:
            unchecked.append(f"the change of the streams before {self._list(changed)}")
        unchecked += self._unchecked_gradients() if model.trace.has_gradients else ["gradients"]
        return wholly + lacking("u")

    def _unchecked_gradients(self) -> list[str]:
        by_layers: dict[str, list[str]] = defaultdict(list)
        for name in expected_gradients(self.model, 0):
            layers = [k for k in self.stages if name in expected_gradients(self.model, k)]
            if lacking := [k for k in layers if name not in self.checked[k]]:
                by_layers[self._list(lacking)].append(name)
        unchecked = [f"{in_words(names)} of {layers}" for layers, names in by_layers.items()]
        if self.model.is_gated:
            unchecked.append("the parameters' gradients")
        return unchecked

    def _list(self, layers: list[int]) -> str:
        return list_layers([self.model.layer_id(k) for k in layers])
