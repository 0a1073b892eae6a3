"""Faults of the iterative parts, which ports write in too many ways for one formula to replay."""

from collections.abc import Iterator, Mapping

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.records import OwnTest, Scene, Symptom
from mhc_np.verify.judge.observation import Failure, Observation, of_first_output
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.spec.evaluation import values
from mhc_np.verify.spec.limit_gradients import WAYS
from mhc_np.verify.spec.operations import has_tokens, is_gradient
from mhc_np.verify.spec.variant import Variant

_GROSS = 10  # times the bound: an error that chance cannot explain away
_CASES_TRIED = 8
_MOST_COUNTS = 200  # of iterations at which a port may have stopped
_NEAR_CONVERGENCE = 0.15  # the largest distance of a sum from 1
_USUAL_STOP = 1e-3
_BESIDE_SINKHORN = "u", "h_pre", "h_post", "next_pre", "next_post", "logits"  # and not after it


@quiet
def _find_early_stop(scene: Scene) -> str | None:
    """Each wrong token must be what fewer iterations give, with its sums by then close to 1."""
    variant, first = scene.variant, of_first_output(scene.failures)
    output = first[0].output
    if not variant.runs_sinkhorn or is_gradient(output) or variant.get("iterations") > _MOST_COUNTS:
        return None
    if any(failure.output in _BESIDE_SINKHORN for failure in scene.failures):
        return None
    counts, distances = [], []
    for failure in _a_few(first):
        rows = by_row(failure.wrong)
        observation = failure.observation.part([output], rows)
        got, expected, _ = observation.judge(variant)[output]
        count, distance = np.zeros(observation.rows, int), np.zeros(observation.rows)
        for k, results, sum_errors in _after_each_iteration(variant, observation, [output]):
            allowed = expected.allowed * np.fmax(1, np.abs(results[output] / expected.value))
            matches = ~by_row(~(np.abs(got - results[output]) <= allowed))
            count[matches], distance[matches] = k, sum_errors[matches]
        if not count.all() or distance.max() > _NEAR_CONVERGENCE:
            return None
        counts += list(count)
        distances += list(distance)
    if max(failure.excess.max() for failure in first) < _GROSS:
        return None
    # One count for all is the fault `iterations`, unless some case does need the full count.
    fixed = variant.changed({"iterations": int(counts[0])})
    right = [o for o in scene.observations if not o.is_large and o.passes(variant)]
    if min(counts) == max(counts) and all(o.passes(fixed) for o in right):
        return None
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return (
        f"Sinkhorn stops once its sums are within about {max(distances):.0e} of 1, here after "
        f"{span} iterations; the convention always runs "
        f"{variant.convention.iterations}"
    )


def _after_each_iteration(
    variant: Variant, observation: Observation, names: list[str]
) -> Iterator[tuple[int, Mapping[str, Array], Array]]:
    """Each count short of the convention's, with its results and how far their sums are from 1."""
    for count in range(1, min(variant.convention.iterations, _MOST_COUNTS)):
        results = values(
            variant.changed({"iterations": count}), observation.inputs, [*names, "h_res"]
        )
        sums = np.concatenate([results["h_res"].sum(axis) for axis in (1, 2)], axis=1)
        yield count, results, np.abs(sums - 1).max(1)


@quiet
def _accepts_early_stop(test: OwnTest) -> bool:
    names = [name for name in test.expected if has_tokens(name)]
    if not test.variant.runs_sinkhorn:
        return False
    stopped, start = {name: array.copy() for name, array in test.expected.items()}, 0
    for chunk in test.chunks:
        running = np.ones(chunk.rows, bool)
        for _, results, sum_errors in _after_each_iteration(test.variant, chunk, names):
            stopping = np.flatnonzero(running & (sum_errors < _USUAL_STOP))
            running[stopping] = False
            for name in names:
                stopped[name][start + stopping] = results[name][stopping]
        start += chunk.rows
    return test.accepts(stopped)


@quiet
def _find_limit_gradient(scene: Scene) -> str | None:
    """Solving for it is ill-conditioned, so a replay must match most wrong tokens, and not all."""
    first = of_first_output(scene.failures)
    output = first[0].output
    if not (scene.variant.runs_sinkhorn and is_gradient(output)):
        return None
    for way in WAYS:
        replayed, explained = scene.variant.changed({"limit_gradient": way}), []
        for failure in _a_few(first):
            got, expected, _ = failure.verdict
            replay = values(replayed, failure.observation.inputs, [output])[output]
            before, after = (
                by_row(np.abs(got - a) - expected.allowed) for a in (expected.value, replay)
            )
            explained += list((after < before / 10)[failure.excess > _GROSS])
        if len(explained) >= 4 and np.mean(explained) >= 0.6:
            return (
                f"{output} is the gradient of Sinkhorn's limit, and so wrong where Sinkhorn has "
                "not converged: the port differentiates the limit, and not the iterations that ran"
            )
    return None


def _accepts_limit_gradient(test: OwnTest) -> bool:
    variant = test.variant
    if not (variant.runs_sinkhorn and variant.op.is_backward):
        return False
    return test.accepts(test.results_of(variant.changed({"limit_gradient": WAYS[0]})))


@quiet
def _find_threshold(scene: Scene) -> str | None:
    """A row of a simplex is its logits less one threshold, and at least 0."""
    first = of_first_output(scene.failures)
    if not scene.variant.op.is_simplex or first[0].output != "weights":
        return None
    sums, by_sum, by_support = [], [], []
    for failure in first:
        got, expected, _ = failure.verdict
        rows = by_row(failure.wrong)
        logits = failure.observation.inputs["logits"]
        is_ranked = np.where(got != 0, logits, np.inf).min(1) >= np.where(
            got == 0, logits, -np.inf
        ).max(1)
        is_off = np.abs(got.sum(1, dtype=np.float64) - 1) > _GROSS * expected.allowed.sum(1)
        sums += list(got.sum(1)[is_off])
        by_sum += list(is_off[rows])
        by_support += list((is_ranked & by_row((got != 0) != (expected.value != 0)))[rows])
    if np.mean(by_sum) >= 0.5:
        return f"the rows sum to between {min(sums):.6g} and {max(sums):.6g}, and not to 1"
    if np.mean(by_support) >= 0.9:
        return "the rows keep another number of their largest entries than the projection does"
    return None


def _has_one_support(test: OwnTest) -> bool:
    """A threshold is tested only by rows that drop some entries and keep several."""
    variant = test.variant
    if not variant.op.is_simplex or variant.method == "softmax":
        return False
    weights = np.concatenate(
        [values(variant, c.inputs, ["weights"])["weights"] for c in test.chunks]
    )
    kept = np.count_nonzero(weights, axis=1)
    return not ((kept > 1) & (kept < weights.shape[1])).any()


def _a_few(failures: list[Failure]) -> list[Failure]:
    """Spread over the small cases, where there are any."""
    finite = [f for f in failures if np.isfinite(f.got).all()] or failures
    small = [f for f in finite if not f.observation.is_large] or finite[:3]
    return small[:: -(-len(small) // _CASES_TRIED)]


EARLY_STOP = Symptom("early_stop", _find_early_stop, _accepts_early_stop)
LIMIT_GRADIENT = Symptom("implicit_gradient", _find_limit_gradient, _accepts_limit_gradient)
THRESHOLD = Symptom("threshold", _find_threshold, _has_one_support)
