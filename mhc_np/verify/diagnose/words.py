"""The words for sites, sizes and errors in a fault's message."""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from math import gcd

from mhc_np.verify.report import in_words
from mhc_np.verify.spec.variant import Sizes

_SITES = {
    "x_for_dots": "the projection",
    "x_for_squares": "the norm",
    "aggregate.x": "u",
    "logits.mixes": "the projection",
    "weight": "the weight",
    "bias": "the bias",
    "scale": "the scale",
    "squared": "each square",
    "normalised": "v / r",
    "scaled": "scale · mixes",
    "z_pre": "the pre logits",
    "z_post": "the post logits",
    "z_res": "the res logits",
    "read_weights": "h_pre",
    "applied": "h_res",
    "mixed": "h_res @ x",
    "written": "h_post · y",
}
_TERMS = {
    "aggregate.x": "the aggregation's term of grad_x",
    "projection.x": "the projection's term of grad_x",
    "mix.x": "the mixing's term of grad_x",
}
_LARGEST_TILE = 4096


def site_words(sites: Sequence[str], of: str = "tensor") -> str:
    if of == "gradient" and len(sites) == 1 and sites[0] in _TERMS:
        return _TERMS[sites[0]]
    known = _SITES if of == "tensor" else {k: v for k, v in _SITES.items() if "." not in k}
    names = in_words([*dict.fromkeys(known.get(site, site.split(".")[-1]) for site in sites)])
    return f"the gradient of {names}" if of == "gradient" else names


def size_rule(wrong: Collection[Sizes], right: Collection[Sizes]) -> str | None:
    """Words for the simplest condition on sizes that all `wrong` ones meet, and no `right` one.

    None if there is no such condition, and so no dispatch on size could tell them apart.
    """
    conditions: dict[str, Callable[[Sizes], bool]] = {}
    measures: dict[str, Callable[[Sizes], int]] = {
        "tokens": lambda s: s.tokens,
        "C": lambda s: s.width,
        "n": lambda s: s.n,
        "tokens · C": lambda s: s.tokens * s.width,
    }
    for name, of in measures.items():
        sizes = [of(s) for s in wrong]
        low, high, tile = min(sizes), max(sizes), gcd(*sizes, _LARGEST_TILE)
        if low == high and name != "tokens · C":
            conditions[f"{name} = {low}"] = lambda s, of=of, low=low: of(s) == low  # type: ignore[misc]
        conditions[f"{name} ≥ {low}"] = lambda s, of=of, low=low: of(s) >= low  # type: ignore[misc]
        conditions[f"{name} ≤ {high}"] = lambda s, of=of, high=high: of(s) <= high  # type: ignore[misc]
        if name in ("tokens", "C"):
            ragged = 2 * max(gcd(size, _LARGEST_TILE) for size in sizes)
            conditions[f"{name} is a multiple of {tile}"] = lambda s, of=of, k=tile: of(s) % k == 0  # type: ignore[misc]
            conditions[f"{name} is no multiple of {ragged}"] = lambda s, of=of, k=ragged: (
                of(s) % k > 0
            )  # type: ignore[misc]
    ruled_out = {words: {s for s in right if not holds(s)} for words, holds in conditions.items()}
    for count in (1, 2, 3):
        for chosen in combinations(ruled_out, count):
            if set().union(*(ruled_out[words] for words in chosen)) == set(right):
                return " and ".join(chosen)
    return None
