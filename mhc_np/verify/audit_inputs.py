"""`audit`: which faults a user's own test would let through."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.checks import check_number
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import in_memory
from mhc_np.verify.diagnose.catalogue import SYMPTOMS, mistakes_of
from mhc_np.verify.diagnose.records import OwnTest
from mhc_np.verify.files import names
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.spec.evaluation import values
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant, intended


def audit(
    op: str,
    inputs: Mapping[str, ArrayLike],
    *,
    atol: float,
    rtol: float,
    convention: ConventionLike | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[str]:
    """The names of the faults that a test with these inputs and tolerances would not notice.

    A fault is listed if some usual form of it passes ``allclose(got, want, rtol, atol)`` on every
    output. For a backward op, ``"zero_gradient"`` also means that zeros would pass: the usual
    result of an upstream gradient of ones. No one set of inputs can show races, state, changed
    inputs, exceptions or faults at other sizes, so those are never listed.

    Parameters
    ----------
    op, convention, options
        As in `check`.
    inputs : dict of arrays
        As in `compare`.
    atol, rtol : float
    """
    atol, rtol = check_number("atol", atol), check_number("rtol", rtol)
    test = _own_test(intended(op, convention, "float32", options, ()), inputs, atol, rtol)
    slipping = [
        mistake.name
        for mistake in mistakes_of(test.variant)
        if test.variant.op.is_backward or not mistake.gradient_only
        if any(test.accepts(test.results_of(form)) for form in mistake.usual_forms(test.variant))
    ]
    slipping += [s.name for s in SYMPTOMS if s.slips_through and s.slips_through(test)]
    return list(dict.fromkeys(slipping))


def _own_test(
    variant: Variant, inputs: Mapping[str, ArrayLike], atol: float, rtol: float
) -> OwnTest:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs: expected a dict of arrays, got {type(inputs).__name__}")
    keys = names.match_names(variant.op, variant.op.inputs, [str(name) for name in inputs], {})
    names.require(variant.op, keys, inputs)
    tensors = {name: in_memory(key, as_float(key, inputs[key])) for name, key in keys.items()}
    recording = Recording(variant, tensors, keys, None)
    chunks, outputs = list(recording.chunks("")), variant.op.outputs

    def results_of(variant: Variant) -> dict[str, Array]:
        parts = [values(variant, chunk.inputs, outputs) for chunk in chunks]
        return {
            name: np.concatenate([part[name] for part in parts])
            if has_tokens(name)
            else np.sum([part[name] for part in parts], axis=0)
            for name in outputs
        }

    expected = results_of(recording.variant)

    @quiet
    def accepts(got: Mapping[str, Any]) -> bool:
        return all(np.allclose(got[name], expected[name], rtol, atol) for name in outputs)

    has_views = not all(_is_contiguous(inputs[key]) for key in keys.values())
    return OwnTest(recording.variant, chunks, expected, results_of, accepts, has_views)


def _is_contiguous(array: Any) -> bool:
    if hasattr(array, "is_contiguous"):
        return array.is_contiguous()
    return np.asarray(array).flags.c_contiguous
