"""Describing errors that have no name: where they lie, how large they are, and what is right."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.diagnose.evidence import Evidence
from mhc_np.verify.diagnose.locate import locate
from mhc_np.verify.diagnose.words import size_rule
from mhc_np.verify.judge.observation import Failure, Observation, of_first_output
from mhc_np.verify.judge.verdict import by_row
from mhc_np.verify.report import Fault, in_words, list_cases
from mhc_np.verify.spec.cases import kind_of
from mhc_np.verify.spec.operations import has_channels, has_tokens, is_gradient
from mhc_np.verify.spec.steps import LOGITS

_LARGE_ONES_SAMPLED = 3  # failures, if all are large, since their verdicts are not kept
# A message names those of these cases that pass, because each rules out some causes.
_INFORMATIVE_CASES = "zero_scales", "bias_only", "mild", "zero_token", "tiny_tokens", "huge_tokens"
_OF_LOGITS = "logits", "mixes", "dots", "bias", "weight", "scale"  # have parts pre, post and res
_LATE_START = 8  # an index before which errors would have shown, were they everywhere
# A dependence on scale shows if so many tokens are right that are so far beyond the wrong ones.
_LEAST_TOKENS, _LEAST_SPAN = 3, 100
# Errors are called one factor if the ratios between these quantiles differ by less than this share
# of the factor's distance from 1.
_LOW_QUANTILE, _HIGH_QUANTILE, _MOST_SPREAD = 0.1, 0.9, 0.1
_MOST_INDICES_SHOWN = 3  # more are given as a range, or not at all


def describe_unknown(evidence: Evidence, replay: str = "", steps: tuple[str, ...] = ()) -> Fault:
    """Make the fault `unknown`: the errors, what is right, and the steps that may be faulty.

    `replay` is a sentence on an edit that matches the port, if one does. `steps` are located if
    none are given.
    """
    mild = [o for o in evidence.observations if o.case == "mild" and o.passes(evidence.variant)]
    fault = describe_errors(evidence.failures, passing=mild)
    if fault.name != "unknown":
        return fault
    steps = steps or locate(evidence)
    where = (
        f"It lies in the step {' or '.join(steps)}." if len(evidence.variant.op.steps) > 1 else ""
    )
    sentences = (
        fault.message,
        replay or "No known fault reproduces that.",
        _what_is_right(evidence),
        where,
    )
    return Fault("unknown", " ".join(filter(None, sentences)), steps)


@quiet
def describe_errors(
    failures: Sequence[Failure], want: Array | None = None, passing: Sequence[Observation] = ()
) -> Fault:
    """Make a fault that says where the errors lie and how large they are.

    It is `unknown`, or `undefined` if the reference gives NaN. It describes the output that is
    computed first, since later ones may follow from it.

    `want` is the expected value of a lone failure whose observation cannot give it. `passing` are
    cases of ordinary magnitudes, against which a dependence on scale shows.
    """
    first = of_first_output(failures)
    output, cases = first[0].output, list_cases([f.observation.case for f in first])
    sampled = [f for f in first if not f.observation.is_large] or first[:_LARGE_ONES_SAMPLED]
    got = np.concatenate([f.got[f.wrong] for f in sampled])
    scale = _dependence_on_scale(sampled, passing) if want is None else ""
    want = np.concatenate(
        [(f.verdict.expected.value if want is None else want)[f.wrong] for f in sampled]
    )
    if np.isnan(want).all():
        message = f"the reference gives NaN for {output}, in {cases}"
        return Fault("undefined", f"{message}: the inputs hold NaN, +inf or a wholly masked line")

    wrong, total = sum(int(f.wrong.sum()) for f in first), sum(f.wrong.size for f in first)
    indices = [
        along for axis in range(first[0].wrong.ndim) if (along := _indices_along(axis, first))
    ]
    where = f", only at {in_words(indices)}" if indices else ""
    later = [name for name in dict.fromkeys(f.output for f in failures) if name != output]
    also = f" Also wrong: {', '.join(later)}." if later else ""
    return Fault(
        "unknown",
        f"{output} is wrong in {wrong} of {total} entries{where}, in {cases}. "
        f"They are {_size_of_errors(got, want)}{scale}.{also}",
    )


def _what_is_right(evidence: Evidence) -> str:
    """A sentence on the outputs that are always right, and the sizes or cases that pass."""
    variant, failures = evidence.variant, evidence.failures
    wrong = {name for o in evidence.observations for name in o.summary(variant).wrong}
    right = [name for name in failures[0].observation.outputs if name not in wrong]
    passing = [o for o in evidence.observations if o.passes(variant)]
    informative = [
        o.case
        for o in passing
        if kind_of(o.case) in _INFORMATIVE_CASES or o.case.startswith("only_")
    ]
    rule = size_rule({f.observation.sizes for f in failures}, {o.sizes for o in passing})
    parts = [f"{in_words(right)} in every case"] if right else []
    parts += [f"the sizes other than {rule}"] if passing and rule else []
    parts += [f"the cases {list_cases(informative)}"] if informative and not rule else []
    return f"Right: {'; '.join(parts)}." if parts else ""


def _dependence_on_scale(failures: Sequence[Failure], passing: Sequence[Observation]) -> str:
    """A clause to say that only tokens with large values are wrong, or only small ones, or ""."""
    output, inputs = failures[0].output, failures[0].observation.inputs
    if not has_tokens(output):
        return ""
    for name in inputs:
        if not (has_channels(name) or is_gradient(name)):
            continue
        if any(name not in f.observation.inputs for f in failures):
            continue
        sizes = np.concatenate([by_row(np.abs(f.observation.inputs[name])) for f in failures])
        is_wrong = np.concatenate([by_row(f.wrong) for f in failures])[sizes > 0]
        wrong, right = sizes[sizes > 0][is_wrong], sizes[sizes > 0][~is_wrong]
        others = [by_row(np.abs(o.inputs[name])) for o in passing if name in o.inputs]
        right = np.concatenate([right, *others])
        if not len(wrong):
            continue
        if np.sum(right > _LEAST_SPAN * wrong.max()) >= _LEAST_TOKENS:
            return f", and only in tokens whose {name} stays below {wrong.max():.0e}"
        if np.sum(right < wrong.min() / _LEAST_SPAN) >= _LEAST_TOKENS:
            return f", and only in tokens whose {name} reaches {wrong.min():.0e}"
    return ""


def _size_of_errors(got: Array, want: Array) -> str:
    """Words for how the wrong entries relate to the right ones."""
    finite = np.isfinite(got)
    if not finite.any():
        return "all NaN or infinite"
    if not got.any():
        return "all 0"
    sizes = [f"{np.mean(~finite):.0%} NaN or infinite"] if not finite.all() else []
    factors = (got / want)[np.isfinite(got / want)]
    if len(factors):
        low, middle, high = np.quantile(factors, [_LOW_QUANTILE, 0.5, _HIGH_QUANTILE])
        if len(factors) > 2 and high - low < _MOST_SPREAD * abs(middle - 1):
            sizes.append(f"about {middle:.6g} times the right values")
        else:
            sizes.append(f"off by a median {np.median(np.abs(factors - 1)):.1e} of their size")
    return ", ".join(sizes or ["not 0, as they should be"])


def _indices_along(axis: int, failures: list[Failure]) -> str:
    """Words for the indices along an axis at which the errors lie, or "" if they are all over."""
    output, last_axis = failures[0].output, failures[0].wrong.ndim - 1
    others = tuple(other for other in range(last_axis + 1) if other != axis)
    if axis == 0 and has_tokens(output):
        what = " (the tokens)"
        hits = [failure.wrong_tokens() for failure in failures]
        length = max(failure.observation.all_positions().max() + 1 for failure in failures)
    else:
        what = " (the channels)" if axis == last_axis and has_channels(output) else ""
        hits = [np.flatnonzero(failure.wrong.any(others)) for failure in failures]
        length = max(failure.wrong.shape[axis] for failure in failures)
        runs_over_logits = output.removeprefix("grad_") in _OF_LOGITS and axis == has_tokens(output)
        if runs_over_logits and failures[0].variant.op.has(LOGITS):
            return _parts_hit(failures, hits)
    hit = np.unique(np.concatenate(hits))
    if len(hit) <= _MOST_INDICES_SHOWN and len(hit) < length:
        return f"index {', '.join(map(str, hit))} of axis {axis}{what}"
    if hit[0] >= _LATE_START or (hit[-1] < length / 2 and len(hit) == hit[-1] + 1 - hit[0]):
        return f"indices {hit[0]} to {hit[-1]} of axis {axis}{what}"
    return ""


def _parts_hit(failures: list[Failure], hits: list[Array]) -> str:
    """Words such as "the res rows", or "" if all of pre, post and res have errors."""
    output, parts = failures[0].output, dict[str, None]()
    for failure, hit in zip(failures, hits, strict=True):
        layout = failure.variant.layout(failure.observation.sizes.n)
        of_index = layout.parts if output == "grad_scale" else np.repeat(layout.parts, layout.sizes)
        parts |= dict.fromkeys(str(of_index[index]) for index in hit)
    what = "rows" if output == "grad_weight" else "entries"
    return f"the {in_words([*parts])} {what}" if len(parts) < len(layout.parts) else ""
