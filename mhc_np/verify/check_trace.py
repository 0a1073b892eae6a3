"""`check_model`: each layer in turn, then one search over them all, and what was left unchecked."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints.names import Rename
from mhc_np.checks import check_flag, check_integer
from mhc_np.conventions import ConventionLike
from mhc_np.progress import Progress
from mhc_np.verify.bounds.formats import FORMATS, check_roundings
from mhc_np.verify.bounds.tape import Elementwise
from mhc_np.verify.conclusion import Run, merged
from mhc_np.verify.dumps import Scan
from mhc_np.verify.evidence import Evidence, Finding, spaced
from mhc_np.verify.model_mistakes import (
    by_token,
    find_missing_tokens,
    mistakes_of_model,
    other_sources,
)
from mhc_np.verify.recorder import Recorded
from mhc_np.verify.recording import Recording
from mhc_np.verify.report import Fault, LayerId, ModelReport, Reading, Stage, in_words, list_layers
from mhc_np.verify.search import diagnose
from mhc_np.verify.spec.variant import as_list
from mhc_np.verify.trace import Trace, open_checkpoint_info
from mhc_np.verify.traced_model import TracedModel

_SAMPLE_TOKENS = 8  # of each layer's wrong tokens, for the search
_CHANGED_AT = "if the model changes its streams between layers on purpose, give changed_at"
_OLD_CHECKPOINT = "every layer is a little off: the checkpoint may be older than the model that ran"
_A_LITTLE = 0.2  # of an output's size
_NOT_HANDED_OVER = Fault("wiring", f"the next layer gets other streams; {_CHANGED_AT}")
_FROM_OUTSIDE = "y", "grad_u", "grad_x_next"  # tensors that no op of mHC makes
Change = Callable[[Array, Array], Array]  # of some tokens' values, given their positions
Ops = Callable[[int], list[Recording]]  # makes some ops of layer k, which are not kept in memory


def check_model(
    trace: Any,
    checkpoint: Any,
    *,
    convention: ConventionLike | None = None,
    dtype: Any = None,
    rounding: Iterable[str] = (),
    strict: bool = False,
    changed_at: Iterable[int | str] = (),
    names: Rename | None = None,
    part: str | None = None,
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
        The true parameters. Only a path also brings the config and the weights' stored types, and
        only a path or a mapping the weights of the sublayers' norms.
    convention : str or Convention, optional
        In place of the checkpoint's own.
    dtype : str, optional
        The type that the port's streams had, if they have been widened since.
    rounding : sequence of str
        As in `check`.
    strict : bool
        Pass only if nothing was warned of, and the exit and every layer's u and x_next were
        checked. So must every gradient be, if the trace has any.
    changed_at : sequence of int or "exit"
        The layers whose streams were changed on purpose after the layer before. A checkpoint's
        config adds its own.
    names, part
        As in `load_checkpoint`.

    Returns
    -------
    report
        It has `passed`, `faults`, `blind_to`, `to_json` and `raise_if_failed` like a `Report`, and
        `layer`: the first k that is wrong, ``"exit"`` or None.
    """
    with contextlib.ExitStack() as resources:
        opened = Trace(trace, resources)
        stated = opened.request
        convention = stated.convention if convention is None else convention
        info = resources.enter_context(open_checkpoint_info(checkpoint, convention, names, part))
        declared = check_roundings(as_list("rounding", rounding) or stated.rounding or [])
        model = TracedModel(opened, info, dtype or stated.dtype)
        # What `record` saw is allowed too, unless the user has declared a type for it.
        seen = trace if isinstance(trace, Recorded) else Recorded()
        typed = tuple(word.partition(":")[0] for word in declared if ":" in word)
        model.rounding = [*declared, *(w for w in seen.rounding if not w.startswith(typed))]
        model.mixing_rounding = [w for w in seen.mixing_rounding if not w.startswith(typed)]
        for k in as_list("changed_at", changed_at):
            k = model.depth if k == "exit" else check_integer("changed_at", k, minimum=0)
            if k > model.depth:
                raise ValueError(f'changed_at: expected 0 to {model.depth - 1} or "exit", got {k}')
            model.changed_at.add(k)
        return _TraceRun(model, check_flag("strict", strict) or bool(stated.strict)).judge_layers()


class _TraceRun(Run):
    """Judges a traced model's layers in order, and builds the report."""

    def __init__(self, model: TracedModel, strict: bool) -> None:
        rounding, tokens = sorted(model.variant(0, "layer").precision.rounding), model.tokens.count
        self.report = ModelReport(
            convention=model.convention, dtype=model.dtype, rounding=rounding, tokens=tokens
        )
        super().__init__(self.report, strict)
        self.model, self.stages = model, dict[int, Stage]()
        self.checked: dict[int, set[str]] = defaultdict(set)  # the outputs of each layer
        self.scans: list[tuple[Ops, int, int, Scan]] = []  # each with k and its op's index
        self.has_entry = "input" in model.trace and model.has(0, "x") and 0 not in model.changed_at
        self.layers = model.trace.layers + [model.depth] * model.trace.has_exit

    def judge_layers(self) -> ModelReport:
        report, stopped = self.report, []
        try:
            with Progress("checking layers", len(self.layers)) as progress:
                for k in self.layers:
                    self._judge_layer(k)
                    progress.advance()
                self._judge_drafts()
                self._find_nan()
                self._explain()
        except KeyboardInterrupt:
            stopped = [Fault("interrupted", f"the check was stopped at {self._list([k])}")]
        report.stages, report.notes = [*self.stages.values()], [*dict.fromkeys(report.notes)]
        report.layer = next((s.layer for s in report.stages if s.status == "failed"), None)
        report.faults = _faults_of(report.stages) + stopped
        report.warnings, report.not_checked = self.model.trace.warnings, self._unchecked()
        self.is_wrong = report.layer is not None
        worst = [k for k in self.layers if k in self.stages]
        worst.sort(key=lambda k: -self.stages[k].ratio)  # so that a rounding fails at once
        self.passes_with = functools.partial(_passes_with, self.model, worst)
        self.conclude()
        return report

    def _judge_layer(self, k: int) -> None:
        """Make layer k's stage, and a failed one for each layer that is skipped after it."""
        model, stage = self.model, Stage(self.model.layer_id(k))
        if k == 0 and self.has_entry and (fault := _check_entry(model)):
            stage.fail(fault)
        # Each group of ops takes for granted that those before it are right.
        self._judge(k, stage, model.forward_ops)
        if stage.status != "failed":
            self._judge(k, stage, model.ops_after_the_norm)
        skipped = self._check_handover(k, stage) if k < model.depth and model.tokens.count else []
        if stage.status != "failed":
            self._judge(k, stage, model.backward_ops)
        self.stages |= {k: stage} | {j: Stage(j) for j in skipped}
        for j in skipped:
            self.stages[j].fail(Fault("wiring", "it is skipped: the streams go past it unchanged"))

    def _judge(self, k: int, stage: Stage, ops: Ops) -> None:
        """Scan each op, and add its outcome to the stage."""
        model = self.model
        for index, recording in enumerate(ops(k)):
            scan, op = Scan(recording, self), recording.variant.op
            if not scan.rows:
                continue
            self.checked[k].update(scan.outputs)
            stage.ratio = max(stage.ratio, scan.worst_ratio)
            stage.status = "failed" if stage.ratio > 1 else "passed"
            if not op.is_backward:
                stage.tokens = max(stage.tokens, scan.rows)
            if "weight" in op.inputs and not op.is_backward:
                if scan.worst_ratio <= 1:
                    model.placement = scan.variant.placement
                # Under a lag the next layer uses this one's h_pre, and is not to be blamed for it.
                if any((ratios > 1).any() for name, ratios in scan.ratios.items() if name != "u"):
                    model.doubted.add(k)
            if fault := find_missing_tokens(model.tokens, recording, scan):
                stage.faults.append(fault)
            else:
                self.scans.append((ops, k, index, scan))

    def _check_handover(self, k: int, stage: Stage) -> Sequence[int]:
        """Check that the streams reach the next traced layer. Return the layers that they skip."""
        model = self.model
        following = next((j for j in model.trace.layers if j > k), model.depth)
        entering, is_next = model.key(following, "x"), following == k + 1
        if entering not in model.trace:
            return []
        if is_next and following not in model.changed_at:
            if model.has(k, "x_next") and not _agree(model, entering, model.key(k, "x_next")):
                if stage.status != "failed":  # the search may find how they are changed
                    self._judge(k, stage, lambda k: model.layer_ops(k, entering)[-1:])
                stage.fail(_NOT_HANDED_OVER)
            return []
        if model.has(k, "x_next"):
            # NaN agrees with NaN, so streams that are all padding would prove nothing.
            has_values = (model.tokens.finite(entering) & model.tokens.present(entering)).any()
            is_unchanged = has_values and _agree(model, entering, model.key(k, "x_next"))
        else:
            scan = Scan(model.layer_ops(k, entering)[-1])
            is_unchanged = scan.rows > 0 and scan.worst_ratio <= 1
        if is_unchanged and is_next:
            self.checked[k].add("x_next")
            self.report.notes.append(f"the streams were to be changed before {self._list([k + 1])}")
        return range(k + 1, following) if is_unchanged else []

    def _judge_drafts(self) -> None:
        """Check what a draft model receives, against the streams from which it is made."""
        model = self.model
        drafts = [(k, "mean_next", model.leaving(k)) for k in model.trace.layers]
        last = "exit.x" if "exit.x" in model.trace else model.leaving(model.depth - 1)
        for k, name, source in (*drafts, (model.depth, "draft_x", last)):
            if model.has(k, name) and source is None:
                self.omitted.append(f"{model.key(k, name)}, whose streams are not traced")
            elif model.has(k, name) and source and (fault := _check_draft(model, k, name, source)):
                self.stages.setdefault(k, Stage(model.layer_id(k))).fail(fault)

    def _find_nan(self) -> None:
        """Fail each layer at which tokens first hold NaN or infinity, in the order of computing.

        An op leaves out the tokens whose inputs hold them, so nothing else would report them.
        Those that already do on entry are padding.
        """
        model, tokens = self.model, self.model.tokens
        entry = "input" if "input" in model.trace else model.key(self.layers[0], "x")
        finite = tokens.finite(entry)
        self.tokens, self.left_out = tokens.count, int(np.sum(~finite))
        forward = product(self.layers, ("x", "u", "y", "x_next"))
        backward = product(self.layers[::-1], ("grad_x_next", "grad_y", "grad_u", "grad_x"))
        for k, name in (pair for pair in (*forward, *backward) if model.has(*pair)):
            lost = finite & ~tokens.finite(model.key(k, name))
            finite = finite & ~lost
            # If the op that makes the tensor has failed by that, the search says so.
            maker = self.stages.get(k - 1 if name == "x" else k)
            is_reported = name not in _FROM_OUTSIDE and maker and maker.ratio == np.inf
            if lost.any() and not is_reported:
                message = f"NaN or infinity appears in {lost.sum()} tokens of {name}"
                self.stages[k].fail(Fault("undefined", message))

    def _explain(self) -> None:
        """Search a few tokens of all the layers at once, for each kind of op that fails."""
        model, groups = self.model, defaultdict(list)
        stages = {self._list([k]): stage for k, stage in self.stages.items()}
        for ops, k, index, scan in self.scans:
            is_apart = scan.has_only_wrong_sums and scan.wrong_sums[0].known is not None
            # Our sums over the tokens leave out those with NaN, and the port's need not.
            if not (scan.has_only_wrong_sums and self.stages[k].faults):
                groups[scan.variant, is_apart].append((ops, k, index, scan))
        scope, mistakes = functools.partial(by_token, model.tokens), mistakes_of_model(model)
        alone = [m for m in other_sources(model) if m.steps in ("mix", "aggregate")]
        for (variant, _), group in groups.items():
            if all(scan.worst_ratio <= 1 for *_, scan in group):
                continue
            samples = [scan.samples(ops(k)[index], _SAMPLE_TOKENS) for ops, k, index, scan in group]
            observations = [observation for own, _ in samples for observation in own]
            failures = [failure for _, own in samples for failure in own]
            failures.sort(key=lambda failure: variant.op.position_of(failure.output))
            sources = [(m, f) for m in alone for f in m.forms_for(variant, False) if len(f) == 1]
            wirings = [(mistake.describe(form, variant), form) for mistake, form in sources]
            evidence = Evidence(variant, observations, failures, None, scope, mistakes, wirings)
            for finding in diagnose(evidence, self.budget):
                self.findings.append(finding)
                self.report.notes += finding.notes
                self.report.notes += [_OLD_CHECKPOINT] * self._is_drift(finding)
                for name in {failure.observation.case.name for failure in finding.failures}:
                    stages[name].faults += [replace(fault, case="") for fault in finding.faults]
        # Streams are changed on purpose in few layers, and in ways that no coefficient explains.
        is_rare = 2 * sum(s.status == "failed" for s in self.stages.values()) <= len(self.stages)
        for k, stage in self.stages.items():
            unknown = [fault for fault in stage.faults if fault.name == "unknown"]
            read = {reading.quantity for fault in unknown for reading in fault.readings}
            if stage.faults[:1] == [_NOT_HANDED_OVER]:  # and the search has not found how
                stage.faults = [fault for fault in stage.faults if fault not in unknown]
            elif is_rare and read == {"x_next"} and not model.has(k, "x_next"):
                self.report.notes.append(_CHANGED_AT)

    def _is_drift(self, finding: Finding) -> bool:
        """Whether every layer is a little off, for no known cause, as with other parameters."""
        failing = {failure.observation.case.name for failure in finding.failures}
        layers = {self._list([k]) for k in self.model.trace.layers}
        steps = {step for f in finding.faults if f.name == "unknown" for step in f.steps}
        if not (len(layers) > 1 and layers <= failing and steps & {"projection", "logits"}):
            return False
        verdicts = (failure.verdict for failure in spaced(finding.failures, _SAMPLE_TOKENS))
        return all((got - e.value).std() < _A_LITTLE * e.value.std() for got, e, _ in verdicts)

    def _unchecked(self) -> list[str]:
        """List what was not checked. What the trace could have had goes into `omitted` too."""
        model, omitted = self.model, self.omitted
        absent = [k for k in range(model.depth) if k not in self.stages]
        absent += [model.depth] * (model.has_exit and "out" not in self.checked[model.depth])
        omitted += [self._list(absent)] if absent else []
        lacking: dict[str, list[int]] = defaultdict(list)
        for k in filter(self.stages.__contains__, self.layers):
            gradients = model.gradients(k) if model.trace.has_gradients else ()
            for name in ("u", "x_next") * (k < model.depth) + gradients:
                lacking[name] += [] if name in self.checked[k] else [k]
        for layers in dict.fromkeys(map(tuple, filter(None, lacking.values()))):
            names = [name for name, own in lacking.items() if tuple(own) == layers]
            omitted.append(f"{in_words(names)} of {self._list(layers)}")

        changed = [k for k in sorted(model.changed_at) if k and k in self.stages]
        others = {
            "the entry": not self.has_entry,
            "the exit, which has no head in the checkpoint": not model.has_exit,
            f"the change of the streams before {changed and self._list(changed)}": changed,
            "gradients": not model.trace.has_gradients,
            "the parameters' gradients": model.trace.has_gradients and model.is_gated,
        }
        return omitted + [what for what, is_unchecked in others.items() if is_unchecked]

    def _list(self, layers: Iterable[int]) -> str:
        return list_layers([self.model.layer_id(k) for k in layers])


def _passes_with(model: TracedModel, layers: list[int], roundings: Sequence[str]) -> bool:
    """Whether every op of these layers would pass with these roundings declared too."""
    model = copy.copy(model)
    model.rounding, model.doubted = [*model.rounding, *roundings], set()
    makers = model.forward_ops, model.ops_after_the_norm, model.backward_ops
    return all(Scan(one).worst_ratio <= 1 for k in layers for ops in makers for one in ops(k))


def _faults_of(stages: Sequence[Stage]) -> list[Fault]:
    """Merge the faults of all the stages, and say in which layers each occurs."""
    layers: dict[Fault, list[LayerId]] = defaultdict(list)
    for stage in stages:
        for fault in dict.fromkeys(stage.faults):
            layers[fault].append(stage.layer)
    every = [stage.layer for stage in stages if isinstance(stage.layer, int)]
    attn, ffn = ([k for k in every if k % 2 == parity] for parity in (0, 1))
    kinds: dict[Any, str] = {(*attn,): "attn layer", (*ffn,): "ffn layer", (*every,): "layer"}
    patterns = {own: f" (every {kind})" for own, kind in kinds.items() if len(own) > 1}
    places = {f: f"at {list_layers(own)}{patterns.get((*own,), '')}" for f, own in layers.items()}
    return merged(replace(f, message=f"{where}, {f.message}") for f, where in places.items())


def _check_entry(model: TracedModel) -> Fault | None:
    """Check that layer 0's streams are copies of the input."""
    n = model.n
    ways: dict[str, Callable[[Array], Array]] = {
        "": lambda h: h[:, None],
        "is put in the first stream alone": lambda h: h[:, None] * np.eye(n)[:, :1],
        "is divided by n": lambda h: h[:, None] / n,
        "is divided by the root of n": lambda h: h[:, None] / np.sqrt(n),
        "is repeated channel by channel": lambda h: h.repeat(n, 1).reshape(len(h), n, -1),
    }
    fitting = (what for what, way in ways.items() if _agree(model, "layers.0.x", "input", way))
    what = next(fitting, "differs from the streams that enter")
    return Fault("wiring", f"the input {what}; each stream should be a copy") if what else None


def _check_draft(model: TracedModel, k: int, name: str, source: str) -> Fault | None:
    """Check mean_next or draft_x against the streams `source`, and say what else it may be."""
    key, is_mean, before = model.key(k, name), k < model.depth, min(k, model.depth - 1)
    if not (reading := _first_difference(model, key, source, lambda x, at: x, is_mean)):
        return None
    old, y = model.key(before, "x"), functools.partial(model.tokens.rows, model.key(before, "y"))
    ways: dict[str, tuple[str, Change]] = {
        "the old streams, from before the post step": (old, lambda x, at: x),
        "y plus the old streams": (old, lambda x, at: x + y(at)[:, None]),
        "the first stream alone": (source, lambda x, at: x[:, :1]),
        "the mean of the streams": (source, lambda x, at: x.mean(1, keepdims=True)),
        "the sum of the streams": (source, lambda x, at: x.sum(1, keepdims=True)),
        "streams in the layout (C, n)": (source, lambda x, at: x.mT.reshape(x.shape)),
    }
    known = ((words, way) for words, way in ways.items() if way[0] in model.trace)
    what = next((w for w, way in known if not _first_difference(model, key, *way, is_mean)), "")
    right = "the mean of the streams that leave" if is_mean else "the streams that enter"
    message = f"{name} is {f'made from {what}' if what else 'wrong'}; it should be {right}"
    return Fault("wiring" if what else "unknown", message, readings=(reading,))


def _agree(model: TracedModel, name: str, other: str, change: Elementwise = np.asarray) -> bool:
    """Whether a tensor of the trace is the `other` after a `change`, up to one rounding."""
    return _first_difference(model, name, other, lambda values, at: change(values)) is None


@quiet
def _first_difference(
    model: TracedModel, name: str, other: str, change: Change, is_mean: bool = False
) -> Reading | None:
    """Find where a tensor is not the `other` after a `change`, or that one's mean over streams.

    Entries that are not finite on both sides agree, since padding holds NaN.
    """
    tokens = model.tokens
    formats = FORMATS[model.dtype], FORMATS[tokens.tensor(name).type_name]
    for at in tokens.chunks(tokens.present(name, other)):
        got, want = tokens.rows(name, at), change(source := tokens.rows(other, at), at)
        sizes = np.abs(want) + (np.abs(source) if is_mean else 0)
        allowed = np.maximum(*(own.spacing(sizes) for own in formats))
        if is_mean:  # which may be summed in the streams' type
            want, allowed = want.mean(1), allowed.sum(1)
        is_right = (np.abs(got - want) <= allowed) | ~(np.isfinite(got) | np.isfinite(want))
        for row, *entry in np.argwhere(~is_right)[:1]:
            axes = zip(("stream", "channel")[-len(entry) :], entry, strict=True)
            where = ", ".join([f"token {at[row]}", *(f"{noun} {k}" for noun, k in axes)])
            values = (float(np.broadcast_to(a, got.shape)[row, *entry]) for a in (got, want))
            layer, _, quantity = name.rpartition(".")
            return Reading(quantity, f"{layer.replace('s.', ' ')}, {where}", *values)
    return None
