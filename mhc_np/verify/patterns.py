"""The finders of faults that no one formula replays, and that show in the pattern of their errors.

The thresholds here are heuristics. Each one's comment says what it guards against.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.arithmetic import magnitude
from mhc_np.verify.bounds.formats import FORMATS
from mhc_np.verify.calling import attempt, differ, in_batches
from mhc_np.verify.evidence import (
    LARGEST_TILE,
    Evidence,
    Finding,
    by_size,
    describe_errors,
    find_unknown,
    locate,
    spaced,
    steps_before,
)
from mhc_np.verify.judge import (
    GROSS,
    Failure,
    Observation,
    failures_of,
    of_first_output,
    of_first_pass,
    row_any,
    row_max,
)
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.cases import Case
from mhc_np.verify.spec.evaluation import Inputs, evaluate, sites_of
from mhc_np.verify.spec.inputs import squares_of_tokens
from mhc_np.verify.spec.operations import has_channels, has_tokens, is_gradient
from mhc_np.verify.spec.sinkhorn import LIMIT_SOLVERS
from mhc_np.verify.spec.variant import Variant

Hits = list[tuple[Failure, Array]]  # each with its wrong indices along an axis
Iterate = tuple[int, Inputs, Array]

_TILES = 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, LARGEST_TILE, 3, 6
_CASES_RERUN = 3  # in an experiment, since each costs calls of the port
_LEAST_OF_A_TAIL_WRONG = 0.5  # on average. It is not 1, since some values hide an error.
_LEAST_WRONG_ROWS = 0.25  # for a size to be blamed with no experiment: fewer may be rare values

_EXP_RANGE = 80  # float32's exp overflows at 88
_FLOAT16_HEADROOM = 8  # a weighted sum of the streams may be several times the largest
_HUGE_IN_FLOAT32 = 1e7  # its cube, which a norm's gradient may take, is close to overflow

_NUDGE = 0.03  # of each input: far more than a rounding, and too little to change a formula's error
_MOST_SAME_SIGNS = 0.7  # among the errors before and after the nudge; noise has a half
_FEWEST_ERRORS = 20  # that can tell noise from a pattern
_LARGEST_NOISE = 12 * FORMATS["bfloat16"].unit  # of an output's size: a dozen roundings
_MOST_BIAS = 0.3  # the mean sign of the errors, or their correlation with the values
_LEAST_SPREAD = 1.5  # between the quartiles of the relative errors; roundings differ in size
_LEAST_NOISY_ROWS = 0.3  # rounding spares no token

_CASES_FOR_AN_EARLY_STOP = 8  # each is evaluated once for every count of iterations
_CASES_FOR_THE_LIMIT = 24  # more, since few tokens of a case are far enough off to show it
_MOST_COUNTS = 200  # of iterations at which a port may have stopped
_NEAR_CONVERGENCE = 0.15  # the furthest from 1 that a port could take for a converged sum
_UNCONVERGED = 0.01  # the least relative error of a token that shows the limit's gradient
_LEAST_EXPLAINED, _SHARE_EXPLAINED = 5, 0.55  # of such tokens: a few can match by chance
_LEAST_GAIN = 10  # a token is explained if the limit's gradient divides its error by this


def _finding(evidence: Evidence, name: str, message: str, *steps: str) -> Finding:
    """A finding in which one fault accounts for all the failures."""
    return Finding([Fault(name, message, steps)], evidence.failures)


# Positions and sizes.


def find_wrap(evidence: Evidence) -> Finding | None:
    """Find errors that start at the very token whose offset a 32-bit integer cannot hold."""
    first = of_first_output(evidence.failures)
    if not has_tokens(first[0].output) or not all(f.sizes.is_huge for f in first):
        return None
    starts = np.array([failure.wrong_along(0)[0] for failure in first])
    each = np.array([f.sizes.n * f.sizes.width for f in first])
    units = {"values": 1, "bytes": evidence.variant.precision.item_size}
    for bits, (unit, size) in product((31, 32), units.items()):
        if (np.abs(starts - 2**bits / (size * each)) < 1).all():
            message = f"{first[0].output} is wrong from token {starts[0]} on, in {evidence.cases}"
            cause = f"the offset passes 2^{bits} {unit}, where a 32-bit integer wraps"
            return _finding(evidence, "size", f"{message}. There {cause}")
    return None


def find_tail(evidence: Evidence) -> Finding | None:
    """Find errors that lie only in the last token or channel, or in those after the last tile."""
    for noun, axis, has_axis in ("token", 0, has_tokens), ("channel", -1, has_channels):
        hits = [(f, f.wrong_along(axis)) for f in evidence.failures if has_axis(f.output)]
        for tile in (None, *_TILES) if hits else ():
            if _is_tail(evidence, hits, axis, tile):
                which = f"{noun}s after the last multiple of {tile}" if tile else f"last {noun}"
                message = f"{hits[0][0].output} is wrong only in the {which}, in {evidence.cases}"
                return _finding(evidence, "tail", f"{message}, first at {hits[0][1][0]}")
    return None


def _is_tail(evidence: Evidence, hits: Hits, axis: int, tile: int | None) -> bool:
    """Whether the errors fill such tails, lie nowhere else, and spare something before them."""

    def length(observation: Observation) -> int:
        return observation.sizes[axis] % tile if tile else 1

    starts = [failure.sizes[axis] - length(failure.observation) for failure, _ in hits]
    if max(starts) <= 0 or any(at[0] < start for (_, at), start in zip(hits, starts, strict=True)):
        return False
    failing = {o.case for o in evidence.failing}
    spared = [o for o in evidence.observations if o.case.is_ordinary and o.case not in failing]
    if not all(map(length, evidence.failing)) or any(map(length, spared)):
        return False
    filled = [len(at) / length(f.observation) for f, at in hits if f.output == hits[0][0].output]
    return bool(np.mean(filled) >= _LEAST_OF_A_TAIL_WRONG)


def find_size(evidence: Evidence) -> Finding | None:
    """Find sizes that separate wrong cases from right ones with like values.

    The errors must set in abruptly, and not be a slow drift or a rounding that grows with the size.
    """
    variant, port = evidence.variant, evidence.port
    kinds = {(o.case.values.name, o.case.upstream) for o in evidence.failing}
    right = [o for o in evidence.passing if (o.case.values.name, o.case.upstream) in kinds]
    gross = [failure for failure in evidence.failures if failure.severity.max() > GROSS]
    if not (gross and (where := by_size(evidence.failing, right))):
        return None
    # The smallest, but first those that can be tried again in batches of a size that is right.
    counts = {o.sizes[1:]: o.sizes.tokens for o in sorted(right, key=_is_near_the_usual_count)}
    samples = sorted(gross, key=lambda f: (f.sizes[1:] not in counts, f.sizes[::-1]))
    samples = samples[:_CASES_RERUN]
    if all(map(_could_be_rounding, samples)) and _is_noise(evidence, samples) is not False:
        return None
    known = [o for o in evidence.only(samples).failing if o.sizes[1:] in counts]
    again = [in_batches(port, o, counts[o.sizes[1:]]) for o in known] if port else []
    # With one token or channel, many a wrong formula is right.
    least_width = 3 if variant.op.has_width else 1
    telling = [o for o in right if o.sizes.tokens > 1 and o.sizes.width >= least_width]
    wrong_rows = np.concatenate([row_any(failure.wrong) for failure in of_first_output(gross)])
    stands_out = len(telling) > 1 and wrong_rows.mean() >= _LEAST_WRONG_ROWS
    if not (all(o and o.passes(variant) for o in again) if again else stands_out):
        return None
    message = f"of the sizes tried, it is wrong only {where}. {describe_errors(evidence).message}"
    return _finding(evidence, "size", message, *locate(evidence))


def _is_near_the_usual_count(observation: Observation) -> tuple[bool, int]:
    return observation.sizes.tokens > 1, -abs(observation.sizes.tokens - Case.tokens)


@quiet
def find_leak(evidence: Evidence) -> Finding | None:
    """Find tokens whose result changes when the port gets other values in every second token."""
    variant, port = evidence.variant, evidence.port
    cases = [o for o in evidence.failing if o.case.rows == o.rows > 1 and not o.ratios]
    for first, parity in product(cases[:_CASES_RERUN], (0, 1)):
        kept = np.arange(first.rows) % 2 == parity
        inputs = {
            name: np.where(kept, array.T, -0.5 * array.T[..., ::-1]).T
            for name, array in first.inputs.items()
            if has_tokens(name) and name != "squares"  # a sum of squares cannot be negative
        }
        again = port and attempt(port, first, inputs)
        if again and differ(variant, *(o.part(o.outputs, kept) for o in (first, again))):
            message = f'a token\'s result changes when only other tokens do, in "{first.case.name}"'
            return _finding(evidence, "batch_dependent", message)
    return None


# NaN, infinity and zeros.


@quiet
def find_not_finite(evidence: Evidence) -> Finding | None:
    """Account for every NaN and infinity, so that no formula is ever fitted to them.

    The tokens that hold them are taken out of the evidence.
    """
    variant, spoilt = evidence.variant, [f for f in evidence.failures if np.isinf(f.ratio).any()]
    if not spoilt:
        return None
    own = evidence.only(failure.only_not_finite() for failure in spoilt)
    overflow = find_overflow(own)
    finding = overflow or find_tail(own) or find_leak(own) or find_size(own) or find_unknown(own)
    cut = {}
    for o in evidence.failing if overflow else own.failing:
        lost = [np.isinf(f.ratio) for f in spoilt if f.observation is o and has_tokens(f.output)]
        lost += [*hazards(variant, o).values()] if overflow else []
        kept = ~np.any([np.zeros(o.rows, bool), *lost], axis=0)
        cut[o] = o if kept.all() and o not in own.failing else o.part(o.outputs, kept)
    keys = {(cut.get(f.observation, f.observation), f.output) for f in evidence.failures}
    observations = [part for o in evidence.observations if (part := cut.get(o, o)).rows]
    rest = evidence.only(f for f in failures_of(variant, observations) if f.key in keys)
    return finding._replace(rest=rest._replace(observations=observations), rounding=None)


@quiet
def hazards(variant: Variant, observation: Observation) -> dict[str, Array]:
    """Masks of the rows on which naive code overflows or divides 0 by 0.

    Each is under the words for what is special about its rows.
    """
    op, inputs, found = variant.op, observation.inputs, {}
    if op.has_streams:
        x = inputs[op.forward_inputs[0]]
        largest = row_max(np.abs(x))
        float16 = FORMATS["float16"].largest
        streams = np.maximum(largest, row_max(np.abs(inputs.get("y", x))))
        found["activations that float16 cannot hold"] = streams > float16 / _FLOAT16_HEADROOM
    if op.has_norm or variant.output_norm_eps is not None:
        found["an all-zero token"] = largest == 0
        is_float16 = variant.precision.dtype == "float16"
        squares = squares_of_tokens(x, variant.sizes_of(inputs)[1])
        found["huge activations"] = squares > float16 if is_float16 else largest > _HUGE_IN_FLOAT32
    if "logits" in sites_of(replace(variant, edits=())):
        z = evaluate(variant, inputs, ["logits"])["logits"] / variant.temperature
        found["masked logits"] = row_any(np.isinf(z))
        z = np.where(np.isinf(z), 0, z)
        reach = np.maximum(row_max(magnitude(z)), row_max(z) + row_max(-z))
        words = "very large logits" if op.is_simplex else "logits beyond the range of exp"
        found[words] = reach > _EXP_RANGE
    return found


def find_overflow(evidence: Evidence) -> Finding | None:
    """Find errors that lie only in tokens with a hazard, and name the fewest that cover them."""
    masks = {o: hazards(evidence.variant, o) for o in evidence.failing}
    tokens = []  # the hazards of each wrong token. A sum over the tokens has those of them all.
    for f in evidence.failures:
        rows = np.flatnonzero(row_any(f.wrong)) if has_tokens(f.output) else [slice(None)]
        tokens += [[h for h, mask in masks[f.observation].items() if mask[r].any()] for r in rows]
    harmless = (~np.any([*hazards(evidence.variant, o).values()], 0) for o in evidence.observations)
    if not all(tokens) or not any(mask.any() for mask in harmless):
        return None
    causes = []
    while tokens:
        causes.append(Counter(hazard for own in tokens for hazard in own).most_common(1)[0][0])
        tokens = [own for own in tokens if causes[-1] not in own]
    first = evidence.failures[0]
    symptom = "is NaN or infinite" if first.not_finite.any() else "loses its accuracy"
    message = f"{first.output} {symptom} on {in_words(causes)}, in {evidence.cases}"
    return _finding(evidence, "overflow", message)


def find_zero_gradient(evidence: Evidence) -> Finding | None:
    """Find gradients that are 0 throughout, in every case or in whole layers of a model."""
    gradients = [f for f in of_first_pass(evidence.failures) if is_gradient(f.output)]
    zeros = [failure for failure in gradients if not failure.got.any()]

    def is_always_zero(name: str) -> bool:
        others = [o for o in evidence.observations if np.any(o.outputs.get(name, 0))]
        return evidence.scope([f.observation for f in zeros if f.output == name], others) == ""

    names = [*filter(is_always_zero, dict.fromkeys(failure.output for failure in zeros))]
    if not names:
        return None
    own = evidence.only(failure for failure in zeros if failure.output in names)
    return _finding(own, "zero_gradient", f"every entry of {in_words(names)} is 0", *locate(own))


# Rounding in an unknown order.


@quiet
def find_noise(evidence: Evidence) -> Finding | None:
    """Find errors that are small and unbiased, and get new signs when the inputs are nudged."""
    first = of_first_output(evidence.failures)
    telling = [f for f in first if f.wrong.sum() >= _FEWEST_ERRORS and evidence.port]
    telling = [f for f in telling if f.observation.case.is_ordinary] or telling
    samples = sorted(telling, key=lambda f: (f.observation.is_large, -f.wrong.sum()))[:_CASES_RERUN]
    if not (samples and all(map(_size_as_noise, samples)) and _is_noise(evidence, samples)):
        return None
    bits = -np.log2(_size_as_noise(samples[0]))
    message = f"{first[0].output} has rounding noise that leaves about {bits:.0f} good bits"
    message += f", in {evidence.only(first).cases}: some sum or step loses digits"
    # A port that is careless with one sum may be so with several, so no output clears a step.
    suspects = steps_before(first)[first[0].output]
    steps = tuple(step for step in evidence.variant.op.step_names if step in suspects)
    explained = [f for f in evidence.failures if f.observation.is_large or _could_be_rounding(f)]
    return Finding([Fault("low_precision", message, steps)], explained + samples, rounding=())


@quiet
def _could_be_rounding(failure: Failure) -> bool:
    """Whether a port that does all its arithmetic in bfloat16 could be this far off."""
    got, expected, _ = failure.verdict
    errors, values = np.abs(got - expected.value) * failure.wrong, np.abs(expected.value)
    if (row_max(errors) <= _LARGEST_NOISE * row_max(values)).all():
        return True
    coarse = failure.variant.edited(arithmetic="bfloat16")
    return failure.output not in failure.observation.summary(coarse).wrong


@quiet
def _is_noise(evidence: Evidence, samples: Sequence[Failure]) -> bool | None:
    """Whether the errors get new signs after a nudge to every input, as rounding errors do.

    None if the port cannot be called, or too few errors come again.
    """
    same: list[bool] = []
    for failure in samples:
        first, rng, before = failure.observation, np.random.RandomState(0), failure.verdict
        nudged = {n: a * rng.normal(1, _NUDGE, a.shape) for n, a in first.inputs.items()}
        if evidence.port and (again := attempt(evidence.port, first, nudged)):
            after = again.judge(failure.variant)[failure.output]
            signs = [np.sign(found.got - found.expected.value) for found in (before, after)]
            same += list((signs[0] == signs[1])[before.wrong & after.wrong])
    return bool(np.mean(same) < _MOST_SAME_SIGNS) if len(same) >= _FEWEST_ERRORS else None


@quiet
def _size_as_noise(failure: Failure) -> float:
    """The errors' relative size if they are small, unbiased, varied and widespread, or 0."""
    got, (want, _, _), _ = failure.verdict
    size = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    errors, values, varying = (a[failure.wrong] for a in (got - want, want, want - want.mean(0)))
    bias = max(abs(np.mean(np.sign(errors * against))) for against in (values, varying, 1))
    low, high = np.quantile(np.abs(errors / values), [0.25, 0.75])
    is_unbiased = bias < _MOST_BIAS + 3 / np.sqrt(len(errors))  # three deviations, for chance
    is_all_over = high > _LEAST_SPREAD * low and row_any(failure.wrong).mean() > _LEAST_NOISY_ROWS
    return size if size < _LARGEST_NOISE and is_unbiased and is_all_over else 0


# Solvers, which ports write in too many ways for one formula.


@quiet
def find_early_stop(evidence: Evidence) -> Finding | None:
    """Find wrong tokens that are each what fewer iterations give, whose sums are near 1."""
    variant, first = evidence.variant, of_first_output(evidence.failures)
    output, is_gross = first[0].output, max(f.severity.max() for f in first) > GROSS
    made = {variant.op.made_as(failure.output) for failure in evidence.failures}
    if not (variant.runs_sinkhorn and made <= {"h_res", "x_next"} and is_gross):
        return None
    counts, distances = [], []
    for failure in _few_of(first, _CASES_FOR_AN_EARLY_STOP):
        observation = failure.observation.part([output], row_any(failure.wrong))
        got, expected, _ = observation.judge(variant)[output]
        count, distance = np.zeros(observation.rows, int), np.zeros(observation.rows)
        for k, results, sum_errors in after_each_iteration(variant, observation.inputs, [output]):
            allowed = expected.allowed * np.fmax(1, np.abs(results[output] / expected.value))
            matches = ~row_any(~(np.abs(got - results[output]) <= allowed))
            count[matches], distance[matches] = k, sum_errors[matches]
        if not count.all() or distance.max() > _NEAR_CONVERGENCE:
            return None
        counts += list(count)
        distances += list(distance)
    # One count for all is the fault `iterations`, unless some case does need the full count.
    fixed = variant.edited(iterations=int(counts[0]))
    if min(counts) == max(counts) and all(o.is_large or o.passes(fixed) for o in evidence.passing):
        return None
    message = f"Sinkhorn stops once its sums are within about {max(distances):.0e} of 1"
    message += f", here after {min(counts)} to {max(counts)} iterations"
    return _finding(evidence, "early_stop", message, "residual")


def after_each_iteration(variant: Variant, inputs: Inputs, names: list[str]) -> Iterator[Iterate]:
    """Yield the results of Sinkhorn after each count of iterations below the convention's.

    Each item has the count, the tensors in `names`, and how far each token's sums are from 1.
    """
    for count in range(1, min(variant.convention.iterations, _MOST_COUNTS)):
        results = evaluate(variant.edited(iterations=count), inputs, [*names, "h_res"])
        sums = np.concatenate([results["h_res"].sum(axis) for axis in (1, 2)], axis=1)
        yield count, results, np.abs(sums - 1).max(1)


@quiet
def find_limit_gradient(evidence: Evidence) -> Finding | None:
    """Find a backward pass that differentiates Sinkhorn's limit, and not its iterations.

    Solving for that gradient is ill-conditioned, so a replay must match most wrong tokens, and not
    all. Only tokens that are far off count: near convergence, many small mistakes look like it.
    """
    variant, first = evidence.variant, of_first_output(evidence.failures)
    output = first[0].output
    if variant.passes.limit_solver or not (variant.runs_sinkhorn and is_gradient(output)):
        return None
    explained: dict[str, list[bool]] = {solver: [] for solver in LIMIT_SOLVERS}
    for failure in _few_of(first, _CASES_FOR_THE_LIMIT):
        got, (want, _, allowed), _ = failure.verdict
        before, inputs = row_max(np.abs(got - want) - allowed), failure.observation.inputs
        is_far = (failure.severity > GROSS) & (before > _UNCONVERGED * row_max(np.abs(want)))
        for solver in LIMIT_SOLVERS if is_far.any() else ():
            solved = evaluate(variant.edited(limit_solver=solver), inputs, [output])
            after = row_max(np.abs(got - solved[output]) - allowed)
            explained[solver] += list((after < before / _LEAST_GAIN)[is_far])
    best = max(explained.values(), key=sum)
    if sum(best) < max(_LEAST_EXPLAINED, _SHARE_EXPLAINED * len(best)):
        return None
    message = f"{output} is the gradient of Sinkhorn's limit, and not of the iterations that ran"
    message += '; if that is meant, give the contract "implicit_gradient"'
    return _finding(evidence, "implicit_gradient", message, "residual")


@quiet
def find_threshold(evidence: Evidence) -> Finding | None:
    """Find a projection onto the simplex that has the wrong threshold.

    A right row is max(logits − threshold, 0). With another threshold its sum is not 1, or it keeps
    another number of its largest entries.
    """
    first = of_first_output(evidence.failures)
    is_possible = evidence.variant.op.is_simplex and not is_gradient(first[0].output)
    if not is_possible or all(map(_could_be_rounding, first)):
        return None
    by_sum, by_support = [], []
    for failure in first:
        (got, expected, _), logits = failure.verdict, failure.observation.inputs["logits"]
        kept, rows = got != 0, row_any(failure.wrong)
        is_ranked = np.where(kept, logits, np.inf).min(1) >= np.where(kept, -np.inf, logits).max(1)
        by_sum += list((abs(got.sum(1, dtype=float) - 1) > GROSS * expected.allowed.sum(1))[rows])
        by_support += list((is_ranked & row_any(kept != (expected.value != 0)))[rows])
    if np.mean(by_sum) < 0.5 and np.mean(by_support) < 0.9:
        return None
    sums = np.concatenate([failure.got.sum(1) for failure in first])
    message = f"the rows have another threshold, and sums of {sums.min():.6g} to {sums.max():.6g}"
    return _finding(evidence, "threshold", message, "simplex")


def _few_of(failures: list[Failure], most: int) -> list[Failure]:
    small = [failure for failure in failures if not failure.observation.is_large]
    return spaced(small, most) or failures[:_CASES_RERUN]
