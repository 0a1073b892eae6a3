"""`audit`: which faults a user's own test would let through."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_np.arrays import Array, ArrayLike, as_float, quiet
from mhc_np.checks import check_number
from mhc_np.conventions import ConventionLike
from mhc_np.files.tensors import in_memory
from mhc_np.verify.diagnose.mistakes import mistakes_of
from mhc_np.verify.diagnose.overflow import hazardous
from mhc_np.verify.diagnose.solvers import after_each_iteration, with_limit_gradient
from mhc_np.verify.files import names
from mhc_np.verify.files.recording import Recording
from mhc_np.verify.judge.observation import Observation
from mhc_np.verify.spec.evaluation import evaluate
from mhc_np.verify.spec.operations import has_tokens
from mhc_np.verify.spec.variant import Variant, intended

_SMALLEST_USUAL_TILE = 8  # a multiple of this may leave a kernel no tail
_USUAL_STOP = 1e-3  # the error of Sinkhorn's sums at which ports stop early


class UserTest(NamedTuple):
    """A user's test: its inputs in `chunks`, the right outputs, and how it compares with them."""

    variant: Variant
    chunks: Sequence[Observation]
    expected: Mapping[str, Array]
    results_of: Callable[[Variant], Mapping[str, Array]]  # on its inputs
    accepts: Callable[[Mapping[str, Any]], bool]  # these outputs
    has_views: bool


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
    test = _user_test(intended(op, convention, "float32", options, ()), inputs, atol, rtol)
    slipping = [
        mistake.name
        for mistake in mistakes_of(test.variant)
        if mistake.name != "unknown"
        if any(
            test.accepts(test.results_of(test.variant.edited(form)))
            for form in mistake.usual_forms(test.variant)
            if test.variant.op.is_backward or form[-1].of == "tensor"
        )
    ]
    slipping += [
        name for name, slips_through in _TESTS_OF_OTHER_FAULTS.items() if slips_through(test)
    ]
    return list(dict.fromkeys(slipping))


def _user_test(
    variant: Variant, inputs: Mapping[str, ArrayLike], atol: float, rtol: float
) -> UserTest:
    """Check the user's inputs, and compute the right outputs for them."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs: expected a dict of arrays, got {type(inputs).__name__}")
    keys = names.match_names(variant.op, variant.op.inputs, [str(name) for name in inputs], {})
    names.require(variant.op, keys, inputs)
    tensors = {name: in_memory(key, as_float(key, inputs[key])) for name, key in keys.items()}
    recording = Recording(variant, tensors, keys, None)
    chunks, outputs = list(recording.chunks("")), variant.op.outputs

    def results_of(variant: Variant) -> dict[str, Array]:
        parts = [evaluate(variant, chunk.inputs, outputs) for chunk in chunks]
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
    return UserTest(recording.variant, chunks, expected, results_of, accepts, has_views)


def _is_contiguous(array: Any) -> bool:
    if hasattr(array, "is_contiguous"):
        return array.is_contiguous()
    return np.asarray(array).flags.c_contiguous


def _has_no_hazard(test: UserTest) -> bool:
    """Whether the op has logits, and no token would make naive code overflow."""
    has_logits = not {"bias", "logits"}.isdisjoint(test.variant.op.forward_inputs)
    return has_logits and not any(hazardous(test.variant, chunk).any() for chunk in test.chunks)


def _has_no_tail(test: UserTest) -> bool:
    """Whether the tokens or the channels fill whole tiles."""
    tokens, _, width = test.chunks[0].sizes
    sizes = [tokens, width] if test.variant.op.has_width else [tokens]
    return any(size % _SMALLEST_USUAL_TILE == 0 for size in sizes)


@quiet
def _accepts_early_stop(test: UserTest) -> bool:
    """Whether a Sinkhorn would pass that stops for each token once it has nearly converged."""
    names = [name for name in test.expected if has_tokens(name)]
    if not test.variant.runs_sinkhorn:
        return False
    stopped, start = {name: array.copy() for name, array in test.expected.items()}, 0
    for chunk in test.chunks:
        running = np.ones(chunk.rows, bool)
        for _, results, sum_errors in after_each_iteration(test.variant, chunk, names):
            stopping = np.flatnonzero(running & (sum_errors < _USUAL_STOP))
            running[stopping] = False
            for name in names:
                stopped[name][start + stopping] = results[name][stopping]
        start += chunk.rows
    return test.accepts(stopped)


def _has_alike_tokens(test: UserTest) -> bool:
    """Whether the outputs would pass if each token got its neighbour's."""
    expected = test.expected
    return test.accepts({n: np.roll(a, 1, 0) if has_tokens(n) else a for n, a in expected.items()})


def _has_no_partial_support(test: UserTest) -> bool:
    """Whether no row of a simplex drops some entries and keeps several.

    Only such a row tests the threshold.
    """
    variant = test.variant
    if not variant.op.is_simplex or variant.method == "softmax":
        return False
    weights = np.concatenate(
        [evaluate(variant, c.inputs, ["weights"])["weights"] for c in test.chunks]
    )
    kept = np.count_nonzero(weights, axis=1)
    return not ((kept > 1) & (kept < weights.shape[1])).any()


def _accepts_limit_gradient(test: UserTest) -> bool:
    is_possible = test.variant.runs_sinkhorn and test.variant.op.is_backward
    return is_possible and test.accepts(test.results_of(with_limit_gradient(test.variant)))


def _accepts_zeros(test: UserTest) -> bool:
    """Whether gradients of 0 would pass, as they often do for an upstream gradient of ones."""
    return test.variant.op.is_backward and test.accepts(dict.fromkeys(test.expected, 0.0))


# The faults that no edit makes, each with a test of whether it would slip through.
_TESTS_OF_OTHER_FAULTS: dict[str, Callable[[UserTest], bool]] = {
    "overflow": _has_no_hazard,
    "tail": _has_no_tail,
    "early_stop": _accepts_early_stop,
    "batch_dependent": _has_alike_tokens,
    "threshold": _has_no_partial_support,
    "implicit_gradient": _accepts_limit_gradient,
    "zero_gradient": _accepts_zeros,
    "strides": lambda test: not test.has_views,
}
