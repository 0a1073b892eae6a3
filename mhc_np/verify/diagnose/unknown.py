"""Describing errors that no known fault accounts for: where they lie, and how large they are."""

from collections.abc import Sequence

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.judge.observation import Failure, of_first_output
from mhc_np.verify.report import Fault, in_words, list_cases
from mhc_np.verify.spec.operations import has_channels, has_tokens

_LARGE_ONES_SAMPLED = 3


@quiet
def describe_unknown(
    failures: Sequence[Failure], was_searched: bool = True, want: Array | None = None
) -> Fault:
    """Of the output that is computed first, since the errors of later ones may follow from it.

    `want` is the expected value of a lone failure whose observation cannot give it.
    """
    first = of_first_output(failures)
    output, cases = first[0].output, list_cases([f.observation.case for f in first])
    sampled = [f for f in first if not f.observation.is_large] or first[:_LARGE_ONES_SAMPLED]
    got = np.concatenate([f.got[f.wrong] for f in sampled])
    want = np.concatenate(
        [(f.verdict.expected.value if want is None else want)[f.wrong] for f in sampled]
    )
    if np.isnan(want).all():
        message = f"the reference gives NaN for {output}, in {cases}"
        return Fault("undefined", f"{message}: the inputs hold NaN, +inf or a wholly masked line")

    wrong, total = sum(int(f.wrong.sum()) for f in first), sum(f.wrong.size for f in first)
    places = [place for axis in range(first[0].wrong.ndim) if (place := _place_along(axis, first))]
    where = f", only at {in_words(places)}" if places else ""
    later = [name for name in dict.fromkeys(f.output for f in failures) if name != output]
    also = f" Also wrong: {', '.join(later)}." if later else ""
    search = "No known fault reproduces that." if was_searched else "No cause was looked for."
    return Fault(
        "unknown",
        f"{output} is wrong in {wrong} of {total} entries{where}, in {cases}. "
        f"They are {_size_of_errors(got, want)}. {search}{also}",
    )


def _size_of_errors(got: Array, want: Array) -> str:
    finite = np.isfinite(got)
    if not finite.any():
        return "all NaN or infinite"
    if not got.any():
        return "all 0"
    sizes = [f"{np.mean(~finite):.0%} NaN or infinite"] if not finite.all() else []
    factors = (got / want)[np.isfinite(got / want)]
    if len(factors):
        low, middle, high = np.quantile(factors, [0.1, 0.5, 0.9])
        if len(factors) > 2 and high - low < 0.1 * abs(middle - 1):
            sizes.append(f"about {middle:.6g} times the right values")
        else:
            sizes.append(f"off by a median {np.median(np.abs(factors - 1)):.1e} of their size")
    sizes.append(
        f"an absolute error of up to {np.nanmax(np.abs(got - want)[finite], initial=0):.1e}"
    )
    return ", ".join(sizes)


def _place_along(axis: int, failures: list[Failure]) -> str:
    """The indices at which the errors lie, if that says anything."""
    output, last_axis = failures[0].output, failures[0].wrong.ndim - 1
    others = tuple(other for other in range(last_axis + 1) if other != axis)
    if axis == 0 and has_tokens(output):
        what = " (the tokens)"
        hits = [failure.wrong_tokens() for failure in failures]
        length = max(failure.observation.sizes.tokens for failure in failures)
    else:
        what = " (the channels)" if axis == last_axis and has_channels(output) else ""
        hits = [np.flatnonzero(failure.wrong.any(others)) for failure in failures]
        length = max(failure.wrong.shape[axis] for failure in failures)
    hit = np.unique(np.concatenate(hits))
    if len(hit) <= 3 and len(hit) < length:
        return f"index {', '.join(map(str, hit))} of axis {axis}{what}"
    if hit[-1] - hit[0] < 0.9 * length - 1 or hit[0] >= 8:
        return f"indices {hit[0]} to {hit[-1]} of axis {axis}{what}"
    return ""
