"""`audit`: which faults a user's own test would let through."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.checks import check_number
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import in_memory
from mhc_np.verify.mistakes import MISTAKES
from mhc_np.verify.patterns import after_each_iteration, hazards
from mhc_np.verify.recording import Recording, match_names, names_in, require_names
from mhc_np.verify.spec.evaluation import evaluate
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.sinkhorn import LIMIT_SOLVERS
from mhc_np.verify.spec.variant import Variant, intended

_SMALLEST_USUAL_TILE = 8  # a multiple of this may leave a kernel no tail
_USUAL_STOP = 1e-3  # the error of Sinkhorn's sums at which ports stop early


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
    test = _UserTest(intended(op, convention, "float32", options, ()), inputs, atol, rtol)
    variant, expected = test.variant, test.expected
    is_backward, sizes = variant.op.is_backward, test.chunks[0].sizes
    named = [mistake for mistake in MISTAKES if mistake.name not in ("unknown", "tail")]
    forms = [(m.name, faulty) for m in named for faulty in m.usual_variants(variant, is_backward)]
    slipping = [name for name, faulty in forms if test.accepts(test.results_of(faulty))]
    has_logits = not {"bias", "logits"}.isdisjoint(variant.op.forward_inputs)
    has_hazard = any(mask.any() for o in test.chunks for mask in hazards(variant, o).values())
    tiled = [sizes.tokens, sizes.width] if variant.op.has_width else [sizes.tokens]
    neighbours = {name: np.roll(a, 1, 0) if has_tokens(name) else a for name, a in expected.items()}
    at_the_limit = variant.edited(limit_solver=LIMIT_SOLVERS[0])
    # The faults that no edit makes, each with whether it would slip through.
    others = {
        "overflow": has_logits and not has_hazard,
        "tail": any(size % _SMALLEST_USUAL_TILE == 0 for size in tiled),
        "early_stop": variant.runs_sinkhorn and test.accepts(test.stopped_early()),
        "batch_dependent": test.accepts(neighbours),
        "threshold": variant.op.is_simplex
        and variant.method != "softmax"
        and not test.cuts_a_row(),
        "implicit_gradient": variant.runs_sinkhorn
        and is_backward
        and test.accepts(test.results_of(at_the_limit)),
        "zero_gradient": is_backward and test.accepts(dict.fromkeys(expected, 0.0)),
        "strides": not test.has_views,
    }
    return list(dict.fromkeys(slipping + [name for name, slips in others.items() if slips]))


class _UserTest:
    """A user's test: its inputs in `chunks`, the `expected` outputs, and how it compares."""

    def __init__(self, variant: Variant, inputs: Any, atol: float, rtol: float) -> None:
        self.atol, self.rtol = check_number("atol", atol), check_number("rtol", rtol)
        keys = match_names(variant.op, variant.op.inputs, names_in("inputs", inputs), {})
        require_names(variant.op, keys, inputs)
        tensors = {name: in_memory(key, as_float(key, inputs[key])) for name, key in keys.items()}
        recording = Recording(variant, tensors, None)
        self.variant, self.chunks = recording.variant, list(recording.chunks())
        self.expected = self.results_of(self.variant)
        self.has_views = not all(_is_contiguous(inputs[key]) for key in keys.values())

    def results_of(self, variant: Variant, names: Sequence[str] = ()) -> dict[str, Array]:
        """The variant's outputs, or the tensors in `names`, on the test's inputs."""
        parts = [evaluate(variant, o.inputs, names or variant.op.outputs) for o in self.chunks]
        columns = {name: [part[name] for part in parts] for name in parts[0]}
        return {n: np.concatenate(a) if has_tokens(n) else np.sum(a, 0) for n, a in columns.items()}

    @quiet
    def accepts(self, got: Mapping[str, Any]) -> bool:
        return all(np.allclose(got[n], a, self.rtol, self.atol) for n, a in self.expected.items())

    @quiet
    def stopped_early(self) -> dict[str, Array]:
        """The results of a Sinkhorn that stops for each token once it has nearly converged."""
        names = [*filter(has_tokens, self.expected)]
        stopped, start = {name: array.copy() for name, array in self.expected.items()}, 0
        for chunk in self.chunks:
            running = np.ones(chunk.rows, bool)
            for _, results, sum_errors in after_each_iteration(self.variant, chunk.inputs, names):
                stopping = np.flatnonzero(running & (sum_errors < _USUAL_STOP))
                running[stopping] = False
                for name in names:
                    stopped[name][start + stopping] = results[name][stopping]
            start += chunk.rows
        return stopped

    def cuts_a_row(self) -> bool:
        """Whether a row of the simplex drops some entries and keeps several, by its threshold."""
        weights = self.results_of(self.variant, ["weights"])["weights"]
        kept = np.count_nonzero(weights, axis=1)
        return bool(((kept > 1) & (kept < weights.shape[1])).any())


def _is_contiguous(array: Any) -> bool:
    if hasattr(array, "is_contiguous"):
        return array.is_contiguous()
    return np.asarray(array).flags.c_contiguous
