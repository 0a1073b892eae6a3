"""Faults that show in where the errors lie, and not in a changed formula."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds import magnitude
from mhc_np.verify.model import values
from mhc_np.verify.observations import Observation, Verdict, by_token
from mhc_np.verify.operations import has_channels, has_tokens, stage_of
from mhc_np.verify.precision import FORMATS
from mhc_np.verify.report import Fault, in_words, list_cases
from mhc_np.verify.variant import Variant

_TILES = 1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256  # 1 stands for the last alone, whatever the count
_EXP_RANGE = 80


class Failure(NamedTuple):
    observation: Observation
    output: str
    verdict: Verdict
    wrong: Array  # the entries that are still to be explained

    def outside(self, region: Array) -> "Failure":
        return self._replace(wrong=self.wrong & ~region)

    def spread(self, tokens: Array) -> Array:
        """From a mask of tokens to one of entries. A sum over tokens is touched by any."""
        if not has_tokens(self.output):
            return np.asarray(tokens.any())
        return tokens.reshape(-1, *[1] * (self.wrong.ndim - 1))


def failures_of(variant: Variant, observations: Sequence[Observation]) -> list[Failure]:
    """The earliest stage comes first."""
    found = [
        Failure(o, name, v, v.wrong) for o in observations for name, v in o.judge(variant).items()
    ]
    return sorted(remaining(found), key=lambda failure: stage_of(failure.output))


def remaining(failures: Sequence[Failure]) -> list[Failure]:
    return [failure for failure in failures if failure.wrong.any()]


def cases_of(failures: Sequence[Failure]) -> str:
    return list_cases([failure.observation.case for failure in failures])


@quiet
def hazards(variant: Variant, observation: Observation) -> dict[str, Array]:
    """The tokens on which naive code overflows or divides 0 by 0, by what is special about them."""
    op, inputs, found = variant.op, observation.inputs, {}
    if "norm" in op.stages:
        largest = by_token(np.abs(inputs["x"]))
        found["an all-zero token"] = largest == 0
        found["huge activations"] = largest > (255 if variant.precision.dtype == "float16" else 1e7)
    if op.stages & {"pre", "sinkhorn", "simplex"}:
        z = values(variant, inputs, ["logits"])["logits"] / variant.temperature
        found["masked logits"] = by_token(np.isinf(z))
        z = np.where(np.isinf(z), 0, z)
        reach = np.maximum(by_token(magnitude(z)), by_token(z) + by_token(-z))
        found["logits beyond the range of exp"] = reach > _EXP_RANGE
    return found


def hazardous(variant: Variant, observation: Observation) -> Array:
    return np.any(
        [np.zeros(observation.tokens, bool), *hazards(variant, observation).values()], axis=0
    )


def find_overflow(
    variant: Variant,
    failures: Sequence[Failure],
    observations: Sequence[Observation],
    finite_too: bool,
) -> tuple[list[Fault], list[Failure]]:
    """Errors on hazardous tokens, if some of them are not finite. Returns the others too."""
    inside, outside = [], []
    for failure in failures:
        region = failure.spread(hazardous(variant, failure.observation))
        inside.append(failure.outside(~region))
        outside.append(failure.outside(region))
    inside, outside = remaining(inside), remaining(outside)

    def not_finite(group: list[Failure]) -> list[Failure]:
        return remaining([f.outside(np.isfinite(f.verdict.got)) for f in group])

    shown = not_finite(inside) or (inside if finite_too else [])
    everywhere = bool(not_finite(outside)) and not find_tail(not_finite(outside), observations)
    if not shown or everywhere:
        return [], list(failures)
    causes = [
        cause
        for f in shown
        for cause, tokens in hazards(variant, f.observation).items()
        if (f.wrong & f.spread(tokens)).any()
    ]
    symptom = "is NaN or infinite" if not_finite(inside) else "loses its accuracy"
    where = f"{in_words(list(dict.fromkeys(causes)))}, in {cases_of(shown)}"
    message = f"{shown[0].output} {symptom} on {where}"
    return [Fault("overflow", message)], outside


def find_tail(failures: Sequence[Failure], observations: Sequence[Observation]) -> list[Fault]:
    """Errors confined to what is left over after the last whole tile of tokens or of channels."""
    output = failures[0].output
    for axis, tile in product(("tokens", "channels"), _TILES):
        confined = not any(
            (f.wrong & ~_leftover(f.observation, f.output, axis, tile)).any() for f in failures
        )
        if confined and _is_no_coincidence(failures, observations, axis, tile):
            where = f"the {axis} after the last multiple of {tile}"
            if tile == 1:
                where = f"the last of the {axis}"
            elif not _leftover(failures[0].observation, output, axis, tile).ndim:
                where = f"a count of {axis} that is no multiple of {tile}"
            return [Fault("tail", f"{output} is wrong only for {where}, in {cases_of(failures)}")]
    return []


def _is_no_coincidence(
    failures: Sequence[Failure], observations: Sequence[Observation], axis: str, tile: int
) -> bool:
    """The output must be wrong wherever there is a leftover, and have a chance to be right."""
    output, failing = failures[0].output, {f.observation for f in failures}
    regions = {o: _leftover(o, output, axis, tile) for o in observations if output in o.outputs}
    exposed = [o for o, region in regions.items() if region.any()]
    awkward = [o for o in exposed if o.case.startswith(("tokens_", "width_"))]
    if all(region.all() for region in regions.values()) or not failing.issuperset(awkward):
        return False
    covered = []
    for failure in (f for f in failures if f.output == output):
        region, wrong = regions[failure.observation].ravel(), failure.wrong
        hit = by_token(wrong if axis == "tokens" else np.moveaxis(wrong, -1, 0))
        covered.append(hit.sum() / region.sum() if region.size == hit.size else 1)
    return bool(np.mean([o in failing for o in exposed]) >= 0.7 and np.mean(covered) >= 0.5)


def _leftover(observation: Observation, output: str, axis: str, tile: int) -> Array:
    shape = observation.outputs[output].shape
    if axis == "tokens":
        count, visible = observation.total_tokens, has_tokens(output)
        positions = observation.first_token + np.arange(shape[0]).reshape(
            -1, *[1] * (len(shape) - 1)
        )
    else:
        wide = observation.inputs.get("x", observation.inputs.get("logits"))
        if wide is None or ("x" not in observation.inputs and wide.ndim == 3):
            return np.asarray(False)
        # A channel that is left out of a sum spoils all that follows from the sum.
        count, visible = (
            wide.shape[-1],
            has_channels(output) and (tile == 1 or "weight" not in observation.inputs),
        )
        positions = np.arange(count)
    if not visible:
        return np.asarray(
            count % tile > 0 or (tile == 1 and axis == "tokens" and "x" in observation.inputs)
        )
    return positions >= (count - 1 if tile == 1 else count - count % tile)


@quiet
def find_implicit_gradient(
    variant: Variant, failures: Sequence[Failure], observations: Sequence[Observation]
) -> list[Fault]:
    """Gradients that are right wherever more iterations would change nothing, and only there.

    Ports solve for the limit's gradient in too many ways for any one formula to reproduce them.
    """
    if "sinkhorn" not in variant.op.stages or not failures[0].output.startswith("grad_"):
        return []
    longer, settled_and_right = (
        variant.changed({"iterations": 3 * variant.get("iterations") + 20}),
        0,
    )
    for observation in (o for o in observations if o.tokens):
        limit, verdicts = (
            values(longer, observation.inputs, observation.outputs),
            observation.judge(variant),
        )
        moves = {
            name: np.abs(limit[name] - v.expected.value) / v.expected.allowed
            for name, v in verdicts.items()
        }
        per_token = "x" not in observation.inputs or variant.precision.stream_unit == 0
        for name, verdict in verdicts.items():
            if name.startswith("grad_") and has_tokens(name) and per_token and name != "grad_y":
                settled, errors = by_token(moves[name]) < 0.01, by_token(verdict.ratio)
            else:
                settled = np.array([max(move.max() for move in moves.values()) < 0.01])
                errors = np.array([verdict.ratio.max()])
            if (errors[settled] > 4).any():
                return []
            settled_and_right += int(settled.sum())
    if not settled_and_right or max(f.verdict.ratio.max() for f in failures) < 300:
        return []
    message = (
        f"{failures[0].output} is right where Sinkhorn has converged and wrong where it has "
        "not: the port differentiates the limit, and not the iterations that ran"
    )
    return [Fault("implicit_gradient", message)]


@quiet
def looks_like_rounding(
    failures: Sequence[Failure], looser: Variant, one_sided: bool, least_used: float
) -> bool:
    """Whether errors that a looser precision allows are also as large, and as even, as its own."""
    first = [f for f in failures if f.output == failures[0].output]
    used = np.concatenate([f.observation.judge(looser)[f.output].ratio[f.wrong] for f in first])
    outward = np.concatenate(
        [
            np.sign((f.verdict.got - f.verdict.expected.value) * f.verdict.got)[f.wrong]
            for f in first
        ]
    )
    share_wrong = np.mean([f.wrong.mean() for f in first])
    if looser.precision.arithmetic:
        format_ = FORMATS[looser.precision.arithmetic]
        return (
            all((format_.round(f.verdict.got) == f.verdict.got).all() for f in first)
            and share_wrong > 0.2
        )
    balanced = outward.mean() < -0.9 if one_sided else abs(outward.mean()) < 0.6
    return bool(balanced and share_wrong > 0.01 and np.median(used) > least_used)


@quiet
def describe_unknown(failures: Sequence[Failure]) -> Fault:
    """Where the errors of the first wrong stage lie, and how large they are."""
    output = failures[0].output
    first = [f for f in failures if f.output == output]
    got = np.concatenate([f.verdict.got[f.wrong] for f in first])
    want = np.concatenate([f.verdict.expected.value[f.wrong] for f in first])
    if np.isnan(want).all():
        return Fault("undefined", f"the reference gives NaN for {output}, in {cases_of(first)}: "
                     "the inputs hold NaN, +inf or a wholly masked line")  # fmt: skip
    factors = (got / want)[np.isfinite(got / want)]
    size = "all NaN or infinite"
    if len(factors):
        size = f"off by a median {np.median(np.abs(factors - 1)):.1e} of their size"
        low, middle, high = np.quantile(factors, [0.1, 0.5, 0.9])
        if len(factors) > 2 and high - low < 0.1 * abs(middle - 1):
            size = f"about {middle:.6g} times the right values"
    if np.isfinite(got).any():
        size += (
            f", an absolute error of up to {np.nanmax(np.abs(got - want)[np.isfinite(got)]):.1e}"
        )

    places = []
    for axis in range(first[0].wrong.ndim):
        offsets = [
            f.observation.first_token if axis == 0 and has_tokens(output) else 0 for f in first
        ]
        hit = {
            int(i) + at
            for f, at in zip(first, offsets, strict=True)
            for i in np.unique(f.wrong.nonzero()[axis])
        }
        if len(hit) <= 3 and len(hit) < max(f.wrong.shape[axis] for f in first):
            places.append(f"index {', '.join(map(str, sorted(hit)))} of axis {axis}")
    where = f", only at {' and '.join(places)}" if places else ""
    later = [name for name in dict.fromkeys(f.output for f in failures) if name != output]
    also = f" Also wrong: {', '.join(later)}." if later else ""
    total = sum(f.wrong.size for f in first)
    return Fault(
        "unknown",
        f"{output} is wrong in {len(got)} of {total} entries{where}, in {cases_of(first)}. "
        f"They are {size}. No known fault reproduces that.{also}",
    )
