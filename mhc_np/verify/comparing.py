"""Verifying recorded inputs and outputs, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import StoredTensor, in_memory, widen_bfloat16
from mhc_np.verify import layouts
from mhc_np.verify.assessment import assess, mark, new_report
from mhc_np.verify.model import Expected, expect
from mhc_np.verify.observations import Observation, verdict
from mhc_np.verify.operations import has_tokens
from mhc_np.verify.patterns import Failure, describe_unknown
from mhc_np.verify.precision import FORMATS
from mhc_np.verify.report import Report, worst_entry
from mhc_np.verify.variant import Variant, intended, type_name

CHUNK_VALUES = 2**19  # of the streams; a matrix counts for more, because of the probes
_LARGEST_ABSENT_TOKEN = 2**22  # values; with no tokens, no data bounds the sizes in a header
Progress = Callable[[int, int], None]


def compare(
    op: str,
    inputs: Mapping[str, ArrayLike],
    outputs: Mapping[str, ArrayLike],
    *,
    convention: ConventionLike | None = None,
    options: Mapping[str, Any] | None = None,
    rounding: Iterable[str] = (),
    dtype: Any = None,
) -> Report:
    """Judge outputs that a port has already computed, and say what is wrong with them.

    Parameters
    ----------
    op, convention, options, rounding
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
    tensors: dict[str, StoredTensor] = {}
    names: dict[str, str] = {}
    for label, arrays, wanted in (
        ("inputs", inputs, variant.op.inputs),
        ("outputs", outputs, variant.op.all_outputs),
    ):
        if not isinstance(arrays, Mapping):
            raise TypeError(f"{label}: expected a dict of arrays, got {type(arrays).__name__}")
        found = layouts.match_names(variant.op, wanted, [str(name) for name in arrays], {})
        for name in arrays.keys() - set(found.values()) if label == "outputs" else ():
            raise ValueError(f"outputs: expected names among {', '.join(wanted)}, got {name!r}")
        tensors |= {name: as_stored(key, arrays[key]) for name, key in found.items()}
        names |= found
    layouts.require(variant.op, tensors, inputs)
    return compare_recording(Recording(variant, tensors, names, dtype))


def as_stored(name: str, array: ArrayLike) -> StoredTensor:
    """16-bit integers may be the bits of floats, as in a file."""
    is_bits = isinstance(array, np.ndarray) and array.dtype.name in ("uint16", "int16")
    return in_memory(name, array if is_bits else as_float(name, array))


class Recording:
    """An op's stored tensors under the op's own names, with their sizes and their type."""

    def __init__(
        self,
        variant: Variant,
        tensors: Mapping[str, StoredTensor],
        stored_as: Mapping[str, str],
        dtype: Any,
    ) -> None:
        op, dtype = variant.op, None if dtype is None else type_name(dtype)
        self.tensors = {name: _as_floats(tensor, dtype) for name, tensor in tensors.items()}
        self.variant = variant.changed(
            {"dtype": dtype or self.tensors[op.forward_inputs[0]].type_name}
        )
        self.sizes = layouts.infer_sizes(
            op, {name: tensor.shape for name, tensor in tensors.items()}
        )
        tokens, n, width = self.sizes
        if tokens == 0 and n * max(n, width) > _LARGEST_ABSENT_TOKEN:
            first = tensors[op.forward_inputs[0]]
            raise ValueError(f"{first.origin}: expected some tokens, got the shape {first.shape}")
        self.outputs = [name for name in op.all_outputs if name in tensors]
        self.readings = [
            f"{stored_as[name]} {tensor.shape} as {name} {self._shape(name, self.sizes.tokens)}"
            for name, tensor in tensors.items()
            if stored_as[name] != name or tensor.shape != self._shape(name, self.sizes.tokens)
        ]

    def chunks(self, case: str) -> Iterator[Observation]:
        (tokens, n, width), iterates = self.sizes, "sinkhorn" in self.variant.op.stages
        step = max(CHUNK_VALUES // (n * width + 8 * n * n * iterates), 1)
        for start in range(0, max(tokens, 1), step):
            yield Observation(case, *self._arrays(start, min(start + step, tokens)), tokens, start)

    def whole(self, case: str, stress: bool) -> Observation:
        return Observation(case, *self._arrays(0, self.sizes.tokens), self.sizes.tokens, 0, stress)

    def _arrays(self, start: int, stop: int) -> tuple[dict[str, Array], dict[str, Array]]:
        inputs = {name: self._read(name, start, stop) for name in self.variant.op.inputs}
        return inputs, {name: self._read(name, start, stop) for name in self.outputs}

    def _shape(self, name: str, tokens: int) -> tuple[int, ...]:
        trailing = self.variant.op.trailing_shape(name, self.sizes.n, self.sizes.width)
        return (tokens, *trailing) if has_tokens(name) else trailing

    @quiet
    def _read(self, name: str, start: int, stop: int) -> Array:
        tensor, shape = self.tensors[name], self._shape(name, stop - start)
        if not has_tokens(name):
            return tensor.read_all().astype(np.float64).reshape(shape)
        if layouts.is_shared(self.variant.op, name, tensor.shape, self.sizes):
            return np.broadcast_to(tensor.read_all().astype(np.float64).reshape(shape[1:]), shape)
        each = math.prod(shape[1:])
        return tensor.read(start * each, stop * each).astype(np.float64).reshape(shape)


def compare_recording(
    recording: Recording, progress: Progress = lambda done, total: None
) -> Report:
    variant, tokens, case = recording.variant, recording.sizes.tokens, "dump"
    report = new_report(variant)
    report.not_checked = [name for name in variant.op.outputs if name not in recording.outputs]
    report.notes += [f"read {'; '.join(recording.readings)}"] if recording.readings else []

    sums = _TokenSums(variant, [name for name in recording.outputs if not has_tokens(name)])
    kept: dict[str, tuple[float, Observation]] = {}
    for chunk in recording.chunks(case):
        if chunk.tokens < tokens:
            sums.add(chunk)
            chunk = chunk.part([name for name in chunk.outputs if has_tokens(name)])
        worst = max([0.0, *(v.ratio.max(initial=0) for v in chunk.judge(variant).values())])
        kept.setdefault("first", (worst, chunk))
        if worst > 1:
            kept.setdefault("first wrong", (worst, chunk))
            kept["last wrong"] = worst, chunk
            kept["worst"] = max(
                kept.get("worst", (0, chunk)), (worst, chunk), key=lambda pair: pair[0]
            )
        progress(chunk.first_token + chunk.tokens, tokens)

    observations = list(dict.fromkeys(chunk for _, chunk in kept.values()))
    wrong_sums = sums.failures(case)
    if wrong_sums and len(kept) == 1:
        mark(report, case, "failed")
        report.faults.append(describe_unknown(wrong_sums))
        report.worst = worst_entry(case, wrong_sums[0].output, wrong_sums[0].verdict)
    elif sums.totals and not observations[0].outputs:
        mark(report, case, "passed")
    else:
        assess(report, variant, observations, strict=True)
        examined = sum(o.tokens for o in observations)
        if report.faults and examined < tokens:
            report.notes.append(
                f"all {tokens} tokens were checked; the diagnosis rests on {examined} of them"
            )
    return report


class _TokenSums:
    """The parameters' gradients, which no one chunk can judge."""

    def __init__(self, variant: Variant, names: list[str]) -> None:
        self.variant, self.names = variant, names
        self.totals: dict[str, tuple[Array, Array]] = {}

    def add(self, chunk: Observation) -> None:
        self.last = chunk
        for name, part in (
            expect(self.variant, chunk.inputs, self.names).items() if self.names else ()
        ):
            value, error = self.totals.get(name, (0, 0))
            self.totals[name] = value + part.value, error + part.allowed

    def failures(self, case: str) -> list[Failure]:
        found = []
        for name, (value, error) in self.totals.items():
            error = error + 1.5 * math.sqrt(
                self.last.total_tokens
            ) * self.variant.precision.unit * np.abs(value)
            judged = verdict(
                self.variant, name, self.last.outputs[name], Expected(value, error, error)
            )
            found += [Failure(self.last, name, judged, judged.wrong)] if judged.wrong.any() else []
        return found


def _as_floats(tensor: StoredTensor, dtype: str | None) -> StoredTensor:
    if tensor.type_name in FORMATS:
        return tensor
    if tensor.type_name not in ("uint16", "int16"):
        raise ValueError(f"{tensor.origin}: expected {', '.join(FORMATS)}, got {tensor.type_name}")
    if dtype not in ("bfloat16", "float16"):
        raise ValueError(
            f"{tensor.origin}: holds {tensor.type_name}, which may be the bits of bfloat16 or of "
            "float16; give one of those as the dtype"
        )

    def read(start: int, stop: int) -> Array:
        bits = tensor.read(start, stop)
        return widen_bfloat16(bits) if dtype == "bfloat16" else bits.view(np.float16)

    return replace(tensor, type_name=dtype, read=read)
