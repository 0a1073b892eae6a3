"""Finders for Sinkhorn's stopping rule, its implicit gradient, and the simplex's threshold.

Ports write these in too many ways for one formula to replay them.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.evidence import GROSS, Evidence, Finding, explaining_all
from mhc_np.verify.diagnose.noise import could_be_rounding
from mhc_np.verify.judge.observation import Failure, Observation, of_first_output
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import Fault
from mhc_np.verify.spec.edits import Edit, setting
from mhc_np.verify.spec.evaluation import evaluate
from mhc_np.verify.spec.limit_gradient import LIMIT_SOLVERS
from mhc_np.verify.spec.operations import is_gradient
from mhc_np.verify.spec.variant import Variant

_CASES_FOR_AN_EARLY_STOP = 8  # each is evaluated once for every count of iterations
_CASES_FOR_THE_LIMIT = 48  # more, since few tokens of a case are far enough off to show it
_LARGE_CASES_TRIED = 3  # if no small case fails
_MOST_COUNTS = 200  # of iterations at which a port may have stopped
_NEAR_CONVERGENCE = 0.15  # the furthest from 1 that a port could take for a converged sum
_UNCONVERGED = 0.01  # the least relative error of a token that shows the limit's gradient
_LEAST_EXPLAINED, _SHARE_EXPLAINED = 5, 0.55  # of such tokens: a few can match by chance
_LEAST_GAIN = 10  # a token is explained if the limit's gradient divides its error by this
# The share of a simplex's wrong rows that must have a wrong sum, or else a wrong count of nonzeros.
_SHARE_WITH_WRONG_SUM, _SHARE_WITH_WRONG_SUPPORT = 0.5, 0.9
_NOT_AFTER_SINKHORN = "u", "h_pre", "h_post", "next_pre", "next_post", "logits"


@quiet
def find_early_stop(evidence: Evidence) -> Finding | None:
    """Find a Sinkhorn that stops once it has nearly converged.

    Each wrong token must be what fewer iterations give, with its sums by then close to 1.
    """
    variant, first = evidence.variant, of_first_output(evidence.failures)
    output = first[0].output
    if not variant.runs_sinkhorn or is_gradient(output) or variant.get("iterations") > _MOST_COUNTS:
        return None
    if any(failure.output in _NOT_AFTER_SINKHORN for failure in evidence.failures):
        return None
    counts, distances = [], []
    for failure in _sample_of(first, _CASES_FOR_AN_EARLY_STOP):
        rows = by_row(failure.wrong)
        observation = failure.observation.part([output], rows)
        got, expected, _ = observation.judge(variant)[output]
        count, distance = np.zeros(observation.rows, int), np.zeros(observation.rows)
        for k, results, sum_errors in after_each_iteration(variant, observation, [output]):
            allowed = expected.allowed * np.fmax(1, np.abs(results[output] / expected.value))
            matches = ~by_row(~(np.abs(got - results[output]) <= allowed))
            count[matches], distance[matches] = k, sum_errors[matches]
        if not count.all() or distance.max() > _NEAR_CONVERGENCE:
            return None
        counts += list(count)
        distances += list(distance)
    if max(failure.excess.max() for failure in first) < GROSS:
        return None
    # One count for all is the fault `iterations`, unless some case does need the full count.
    fixed = variant.changed({"iterations": int(counts[0])})
    right = [o for o in evidence.observations if not o.is_large and o.passes(variant)]
    if min(counts) == max(counts) and all(o.passes(fixed) for o in right):
        return None
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    message = (
        f"Sinkhorn stops once its sums are within about {max(distances):.0e} of 1, here after "
        f"{span} iterations; the convention always runs "
        f"{variant.convention.iterations}"
    )
    return explaining_all(evidence, Fault("early_stop", message, ("residual",)))


def after_each_iteration(
    variant: Variant, observation: Observation, names: list[str]
) -> Iterator[tuple[int, Mapping[str, Array], Array]]:
    """Yield the results of Sinkhorn after each count of iterations below the convention's.

    Each item has the count, the tensors in `names`, and how far each token's sums are from 1.
    """
    for count in range(1, min(variant.convention.iterations, _MOST_COUNTS)):
        results = evaluate(
            variant.changed({"iterations": count}), observation.inputs, [*names, "h_res"]
        )
        sums = np.concatenate([results["h_res"].sum(axis) for axis in (1, 2)], axis=1)
        yield count, results, np.abs(sums - 1).max(1)


def with_limit_gradient(variant: Variant, solver: str = LIMIT_SOLVERS[0]) -> Variant:
    return variant.edited([Edit(setting, ("limit_gradient",), solver)])


@quiet
def find_limit_gradient(evidence: Evidence) -> Finding | None:
    """Find a backward pass that differentiates Sinkhorn's limit, and not its iterations.

    Solving for that gradient is ill-conditioned, so a replay must match most wrong tokens, and not
    all. Only tokens that are far off count: near convergence, many small mistakes look like it.
    """
    first = of_first_output(evidence.failures)
    output = first[0].output
    is_declared = "implicit_gradient" in evidence.variant.contract
    if is_declared or not (evidence.variant.runs_sinkhorn and is_gradient(output)):
        return None
    for solver in LIMIT_SOLVERS:
        replayed, explained = with_limit_gradient(evidence.variant, solver), []
        for failure in _sample_of(first, _CASES_FOR_THE_LIMIT):
            got, expected, _ = failure.verdict
            replay = evaluate(replayed, failure.observation.inputs, [output])[output]
            before, after = (
                by_row(np.abs(got - a) - expected.allowed) for a in (expected.value, replay)
            )
            is_far = (failure.excess > GROSS) & (
                before > _UNCONVERGED * by_row(np.abs(expected.value))
            )
            explained += list((after < before / _LEAST_GAIN)[is_far])
        if sum(explained) >= _LEAST_EXPLAINED and np.mean(explained) >= _SHARE_EXPLAINED:
            message = (
                f"{output} is the gradient of Sinkhorn's limit, and so wrong where Sinkhorn has "
                "not converged: the port differentiates the limit, and not the iterations that ran"
                '; if that is meant, give the contract "implicit_gradient"'
            )
            return explaining_all(evidence, Fault("implicit_gradient", message, ("residual",)))
    return None


@quiet
def find_threshold(evidence: Evidence) -> Finding | None:
    """Find a projection onto the simplex that has the wrong threshold.

    A right row is max(logits − threshold, 0). With another threshold its sum is not 1, or it keeps
    another number of its largest entries.
    """
    first = of_first_output(evidence.failures)
    if not evidence.variant.op.is_simplex or first[0].output != "weights":
        return None
    if all(map(could_be_rounding, first)):
        return None
    sums, by_sum, by_support = [], [], []
    for failure in first:
        got, expected, _ = failure.verdict
        rows = by_row(failure.wrong)
        logits = failure.observation.inputs["logits"]
        is_ranked = np.where(got != 0, logits, np.inf).min(1) >= np.where(
            got == 0, logits, -np.inf
        ).max(1)
        is_off = np.abs(got.sum(1, dtype=np.float64) - 1) > GROSS * expected.allowed.sum(1)
        sums += list(got.sum(1)[is_off])
        by_sum += list(is_off[rows])
        by_support += list((is_ranked & by_row((got != 0) != (expected.value != 0)))[rows])
    if np.mean(by_sum) >= _SHARE_WITH_WRONG_SUM:
        message = f"the rows sum to between {min(sums):.6g} and {max(sums):.6g}, and not to 1"
    elif np.mean(by_support) >= _SHARE_WITH_WRONG_SUPPORT:
        message = "the rows keep another number of their largest entries than the projection does"
    else:
        return None
    return explaining_all(evidence, Fault("threshold", message, ("simplex",)))


def _sample_of(failures: list[Failure], count: int) -> list[Failure]:
    """At most `count` failures, evenly spaced. Finite and small ones are preferred."""
    finite = [f for f in failures if np.isfinite(f.got).all()] or failures
    small = [f for f in finite if not f.observation.is_large] or finite[:_LARGE_CASES_TRIED]
    return small[:: -(-len(small) // count)]
