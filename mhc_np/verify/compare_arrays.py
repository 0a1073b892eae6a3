"""`compare`: verifying recorded inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mhc_np.arrays import ArrayLike
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import StoredTensor
from mhc_np.progress import Progress
from mhc_np.verify.diagnose import conclusion
from mhc_np.verify.diagnose.unknown import describe_errors
from mhc_np.verify.files import names
from mhc_np.verify.files.recording import Recording, as_stored
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.report import Coverage, Fault, Report, worst_entry
from mhc_np.verify.spec.variant import intended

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
    contract: Iterable[str] = (),
) -> Report:
    """Judge outputs that a port has already computed, and say what is wrong with them.

    Tokens whose inputs hold NaN are taken for padding, and left out.

    Parameters
    ----------
    op, convention, options, rounding, require, contract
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
        if label == "outputs" and (unmatched := arrays.keys() - set(found.values())):
            name = next(iter(unmatched))
            raise ValueError(f"outputs: expected names among {', '.join(wanted)}, got {name!r}")
        tensors |= {name: as_stored(key, arrays[key]) for name, key in found.items()}
        keys |= found
    names.require(variant.op, tensors, inputs)
    names.refuse_undeclared_inputs(variant.op, inputs)
    return compare_recording(Recording(variant, tensors, keys, dtype), required)


def compare_recording(recording: Recording, required: Sequence[str]) -> Report:
    """Judge every token of a recording, diagnose a few chunks, and return the report."""
    variant, tokens = recording.variant, recording.sizes.tokens
    report = conclusion.new_report_of_files(variant)
    report.notes += [f"read {'; '.join(recording.read_as)}"] if recording.read_as else []
    with Progress("checking") as progress:
        scan = Scan(recording, _CASE, progress)
    variant, observations = scan.variant, scan.observations()
    wrong_sums = scan.sums.failures(variant)

    conclusion.explain(report, variant, observations, strict=True)
    examined = sum(o.rows for o in observations)
    if report.faults and examined < scan.rows:
        report.notes.append(
            f"all {scan.rows} tokens were checked; the diagnosis rests on {examined} of them"
        )
    if wrong_sums and not report.faults:
        failure, judged = wrong_sums[0]
        conclusion.mark(report, _CASE, "failed")
        report.faults.append(describe_errors([failure], want=judged.expected.value))
        report.worst = worst_entry(_CASE, failure.output, judged, failure.observation.positions)

    if scan.rows < tokens:
        report.notes.append(
            f"left out {tokens - scan.rows} of {tokens} tokens, whose inputs hold NaN or infinity"
        )
    if tokens and not scan.rows:
        report.faults.append(Fault("undefined", "the inputs of every token hold NaN or infinity"))
    checked = [name for name in recording.outputs if name not in scan.nan_sums]
    apart = checked if scan.rows else []
    conclusion.finish(
        report, variant, observations, strict=True, required=required, judged_apart=apart
    )
    report.coverage = Coverage.of(variant, [recording.sizes], scan.too_loose(checked))
    return report
