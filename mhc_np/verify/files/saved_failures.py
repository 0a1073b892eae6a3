"""`Report.save`: a port's failing calls as vectors, with the faults that `check` found in them."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.files.writing import folder_in_place_of
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.files import vectors
from mhc_np.verify.files.manifest import Manifest, Settings
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.judge.repeated_tokens import as_floats
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.ports.port import PortError
from mhc_np.verify.report import Fault, Report
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.inputs import Order, make_inputs, token_order
from mhc_np.verify.spec.operations import STATES_FIRST, has_tokens, is_gradient

_MOST_VALUES = 2**24  # of the streams: a report holds the outputs of such a call until it is freed


class FailingCall(NamedTuple):
    """One call that shows a fault.

    `inputs` has the distinct tokens. `outputs` has all tokens, in `order`, or is empty if the port
    raised.
    """

    op: str
    case: Case
    inputs: Mapping[str, Array]
    order: Order | None
    outputs: Mapping[str, Array]


class Failures(NamedTuple):
    """What a failing report keeps for `save`. It holds no reference to the port."""

    settings: Settings
    calls: list[FailingCall]

    def save(self, report: Report, folder: Path, overwrite: bool) -> None:
        vectors.check_destination(folder, overwrite)
        with folder_in_place_of(folder) as root:
            entries = [self._write(root, call) for call in self.calls]
            files = {output["file"] for entry in entries for output in entry["outputs"].values()}
            recorded = {
                "op": report.op,
                "faults": [asdict(fault) for fault in report.faults],
                "digests": {file: _digest(root / file) for file in sorted(files)},
            }
            vectors.write_manifest(root, self.settings, {"recorded": recorded, "cases": entries})

    def _write(self, root: Path, call: FailingCall) -> dict[str, Any]:
        variant = vectors.variant_of(call.op, self.settings)
        groups = vectors.arrays_of(variant, call.inputs, call.order, self.settings)
        entry = vectors.write_case(root, "npz", variant, call.case, groups)
        outputs: dict[str, Any] = {
            name: array.swapaxes(0, 1) if name in STATES_FIRST else array
            for name, array in call.outputs.items()
            if name in variant.op.all_outputs
        }
        if outputs:
            np.savez(root / call.op / call.case.name / "outputs.npz", **outputs)
        return entry


def keep_failures(
    report: Report, experiments: Experiments, cases: list[Case], settings: Settings
) -> Failures:
    """Collect, for `Report.save`, the call that shows each fault.

    A fault that no single case shows gets the first case that failed. Calls that are too large are
    left out.
    """
    observed = {observation.case: observation for observation in experiments.cases}
    known = {case.name: case for case in (*cases, *experiments.cases.values())}
    failed = [name for name, status in report.cases.items() if status == "failed"]
    names = [fault.case or next(iter(failed), "") for fault in report.faults]
    calls = [
        _failing_call(experiments, known[name], observed.get(name))
        for name in dict.fromkeys(names)
        if name in known and known[name].sizes.values <= _MOST_VALUES
    ]
    # A call that is saved as the backward op takes the gradient of the op's own h_pre only if the
    # option of that name is set.
    own_pre = f"grad_{experiments.port.variant.op.own_pre}"
    if any(call.op != report.op and call.inputs.get(own_pre, np.zeros(1)).any() for call in calls):
        settings = replace(settings, options={**(settings.options or {}), own_pre: True})
    return Failures(settings, calls)


def _failing_call(experiments: Experiments, case: Case, seen: Observation | None) -> FailingCall:
    """Reduce a case to one call with all its outputs. `seen` is None if the port raised."""
    port = experiments.port
    variant, inputs, order = port.variant, make_inputs(case, port.variant), token_order(case)
    failures = seen.failures(variant) if seen else []
    if order and len(order.rows) > case.tokens:  # of the case's several calls, the first wrong one
        wrong = [by_row(f.wrong).argmax() for f in failures if has_tokens(f.output)]
        start = min(wrong, default=0) // case.tokens * case.tokens
        rows = order.rows[start : start + case.tokens]
        inputs, order = {n: a[rows] if has_tokens(n) else a for n, a in inputs.items()}, None

    outputs: Mapping[str, Array] = seen.outputs if seen else {}
    if seen and case.distinct:  # an observation has only one copy of each token, so ask again
        plain = case if order else case.with_rows(case.tokens, case.tokens)
        try:
            results = port.finish(port.start(plain, inputs, port.tensors(inputs, order)))
            outputs = {name: as_floats(array) for name, array in results.items()}
        except PortError:
            outputs = {}

    op = variant.op.name
    if seen and port.backward and failures and is_gradient(failures[0].output):
        op = f"{op}_backward"
        # `seen` lacks the upstream gradients that autograd did not use. Save those as 0.
        inputs = {name: a * (name in seen.inputs) for name, a in inputs.items()}
    return FailingCall(op, case, inputs, order, outputs)


def recorded_faults(manifest: Manifest, settings: Settings) -> list[Fault]:
    """The faults that `Report.save` recorded, or none if the outputs or settings have changed."""
    recorded = manifest.get(manifest.document, "recorded", dict, required=False)
    if recorded is None or replace(settings, op=None, strict=None) != replace(
        manifest.settings(), strict=None
    ):
        return []
    digests = manifest.get(recorded, "digests", dict)
    if any(_digest(manifest.file({"file": file})) != digest for file, digest in digests.items()):
        return []
    return [
        Fault(
            manifest.get(fault, "name", str),
            manifest.get(fault, "message", str),
            tuple(map(str, manifest.get(fault, "steps", list))),
            manifest.get(fault, "case", str),
        )
        for fault in manifest.get(recorded, "faults", list)
    ]


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
