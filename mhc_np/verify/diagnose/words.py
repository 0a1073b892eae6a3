"""The words for sites and for conditions on sizes in a fault's message."""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations

import numpy as np

from mhc_np.arrays import Array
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
_MEASURES: dict[str, Callable[[Array], Array]] = {  # of rows of `Sizes`
    "tokens": lambda sizes: sizes[:, 0],
    "C": lambda sizes: sizes[:, 2],
    "n": lambda sizes: sizes[:, 1],
    "tokens · C": lambda sizes: sizes[:, 0] * sizes[:, 2],
}
LARGEST_TILE = 4096  # that a kernel is suspected of
_MOST_CONDITIONS = 3  # with more, any sizes could be told from any others


def site_words(sites: Sequence[str], of: str = "tensor") -> str:
    """Name an edit's sites as a user knows them. `of` is as in `Edit`."""
    if of == "gradient" and len(sites) == 1 and sites[0] in _TERMS:
        return _TERMS[sites[0]]
    # A dotted entry names a forward use only: the gradient at "aggregate.x" is x's, not u's.
    known = _SITES if of == "tensor" else {k: v for k, v in _SITES.items() if "." not in k}
    names = in_words([*dict.fromkeys(known.get(site, site.split(".")[-1]) for site in sites)])
    return f"the gradient of {names}" if of == "gradient" else names


def size_rule(
    wrong: Collection[Sizes], right: Collection[Sizes], most_conditions: int = _MOST_CONDITIONS
) -> str | None:
    """Words for the simplest condition on sizes that all `wrong` ones meet, and no `right` one.

    It joins at most `most_conditions` bounds and multiples. Returns None if those cannot do it.
    Returns "" if there are no right ones.
    """
    others = np.array(list(right), int).reshape(-1, 3)
    fails: dict[str, Array] = {}  # for each condition, the right sizes that do not meet it
    for name, measure in _MEASURES.items():
        own, other = measure(np.array(list(wrong))), measure(others)
        low, high, tiles = own.min(), own.max(), np.gcd(own, LARGEST_TILE)
        if low == high and name != "tokens · C":
            fails[f"{name} = {low}"] = other != low
        fails |= {f"{name} ≥ {low}": other < low, f"{name} ≤ {high}": other > high}
        if name in ("tokens", "C"):
            fails[f"{name} is a multiple of {tiles.min()}"] = other % tiles.min() > 0
            larger = 2 * tiles.max()
            if (own % larger).all():  # which fails for a multiple of twice LARGEST_TILE
                fails[f"{name} is no multiple of {larger}"] = other % larger == 0
    for count in range(most_conditions + 1):
        for chosen in combinations(fails, count):
            if np.all(sum((fails[words] for words in chosen), np.zeros(len(others)))):
                return " and ".join(chosen)
    return None
