"""The classes of sizes and of values that the cases have, and how to cover every pair of classes.

`cases` makes a case of each combination, and `inputs` draws its values.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mhc_np.verify.spec.steps import LOGITS
from mhc_np.verify.spec.variant import Variant


def features_of(variant: Variant) -> set[str]:
    """What the variant has that some kinds of values are aimed at."""
    op, given = variant.op, {"h_pre", "h_post", "previous_pre"}
    features = {
        "res": variant.has_res_logits,
        "simplex": op.is_simplex,
        "gates": op.has(LOGITS),
        "weights": op.has(LOGITS) or "norm" in op.step_names,
        "streams": op.has_streams,
        "norm": op.has_norm or variant.output_norm_eps is not None,
        "coefficients": not given.isdisjoint(op.forward_inputs),
    }
    return {name for name, is_present in features.items() if is_present}


@dataclass(frozen=True)
class Values:
    """A recipe for a case's inputs. It suits a variant that has any feature in `needs`."""

    name: str
    needs: str = ""

    magnitudes: tuple[float, float] = (1, 1)  # of the first token and the last
    y_magnitude: float = 1
    gradients: tuple[float, float] = (1, 1)  # as `magnitudes`, for the upstream gradients
    every_magnitude: bool = False  # in place of those three, the tokens take magnitudes in turn
    apart: bool = False  # each channel is 0 in all but one of the streams and y

    projection: float = 1  # the deviation of weight @ (a token, flattened and normalised)
    deviation: float = 4  # of the res logits
    offset: float = 0  # of the res logits
    gates: tuple[float, float] = (-2, 2)  # the range of the gates' biases
    scale_signs: tuple[int, int, int] = (1, 1, 1)
    patterns: tuple[str, ...] = ()  # special structure, which `inputs` looks up by name

    stress: bool = False  # beyond what trained models produce

    def applies(self, variant: Variant) -> bool:
        return not self.needs or not features_of(variant).isdisjoint(self.needs.split())


ORDINARY = Values("ordinary")

# Each of these has one thing unusual, so that it tells faults apart.
SINGLE = [
    Values("mild", deviation=0.5),
    Values("wide_logits", "res simplex", deviation=6, apart=True),
    Values("very_wide_logits", "res simplex", deviation=12),
    Values("trained_like", "gates res", patterns=("trained",), magnitudes=(0.1, 1e3)),
    Values("near_identity", "res", patterns=("identity",), deviation=0.5),
    Values("bias_only", "weights", projection=1e-4, deviation=1),
    Values("low_column", "res", patterns=("low_column",), apart=True),
    Values("low_row", "res", patterns=("low_row",), apart=True),
    Values("small_gates", "gates", gates=(-19, -11), y_magnitude=1e3, apart=True),
    Values(
        "low_gates",
        "gates",
        gates=(-30, -21),
        patterns=("even_gates",),
        y_magnitude=1e3,
        apart=True,
    ),
    Values("high_gates", "gates", gates=(5, 30), patterns=("even_gates",), apart=True),
    Values("large_projection", "weights", projection=15, deviation=0.5, apart=True),
    Values("negative_scales", "gates", scale_signs=(-1, -1, -1)),
    Values("zero_scales", "gates", scale_signs=(0, 0, 0), patterns=("exact_bias",), apart=True),
    Values("offset_up", "res simplex", offset=100, deviation=2),
    Values("offset_down", "res simplex", offset=-100, deviation=2),
    Values("ties", "simplex", patterns=("ties",), deviation=1),
    Values("small_coefficients", "coefficients", patterns=("small_coefficients",), apart=True),
    Values("signed_coefficients", "coefficients", patterns=("signed_coefficients",)),
    Values("zero_token", "streams", patterns=("zero",)),
    Values("tiny_tokens", "streams", magnitudes=(1e-12, 1e-1), y_magnitude=0),
    Values("huge_tokens", "streams", magnitudes=(1e2, 2e4), y_magnitude=1e3),
    Values("beyond_float16", "streams", magnitudes=(3e4, 3e6), y_magnitude=1e5),
    Values("mixed_norms", "streams", magnitudes=(1e-3, 1e3), y_magnitude=1e-3),
]
GRADIENTS = [
    Values("small_gradients", gradients=(1e-9, 1e-5)),
    Values("large_gradients", gradients=(1e2, 1e6)),
]
STRESS = [
    Values("extreme_logits", "res simplex", deviation=100, stress=True),
    Values("masks", "res simplex", patterns=("masks",), stress=True),
    Values("saturated_gates", "gates", gates=(-100, 100), stress=True),
    Values("extreme_tokens", "norm", magnitudes=(1e8, 1e12), stress=True),
    Values("offset_1e8", "simplex", offset=1e8, deviation=100, stress=True),
]

# Each of these has many things unusual, so that few calls bring them all to every size.
_blend = functools.partial(Values, every_magnitude=True)
_LOW, _HIGH = ("low_column", "small_coefficients"), ("signed_coefficients",)
BLENDS = [
    _blend("mixed", deviation=6),
    _blend("low", gates=(-19, -9), apart=True, patterns=("even_gates", *_LOW)),
    _blend("high", gates=(1, 25), offset=100, deviation=2, patterns=("even_gates", *_HIGH)),
    _blend("negative", offset=-100, deviation=3, scale_signs=(-1, -1, -1)),
]


Row = tuple[Any, ...]  # a class of each factor
Cost = Callable[[Row], float]


def exactly(size: int) -> range:
    return range(size, size + 1)


# Each class is a range, from which the seed draws a size for each case.
_PAST_16_BITS = range(2**16 + 1, 2**16 + 512)  # more than a GPU's grid has along y or z
_TINY, _RAGGED, _ALIGNED = range(4, 9, 4), range(33, 128, 2), range(128, 385, 128)
_AWKWARD = range(2624, 3137, 128)  # as wide as a model, and an odd multiple of 64, as 2880 is
TOKEN_CLASSES = (
    exactly(1),
    range(2, 9),
    range(9, 65),
    range(65, 129),
    range(512, 577),
    _PAST_16_BITS,
)
WIDTH_CLASSES = _TINY, _RAGGED, _ALIGNED, exactly(2560), _AWKWARD, exactly(4096), exactly(7168)

# Costs are in values of the streams. A pair that would cost more than the budget is left out.
BUDGETS = {"standard": 2**25, "thorough": 2**28}
_LEAST_COST_OF_A_TOKEN, _LEAST_COST_OF_A_CASE = 512, 2**18
_CALLS_FOR_A_LAYOUT, _CALLS_FOR_A_WAY = 2, 3  # roughly, beyond the plain call
_WEIGHT_IN_TOKENS = 48  # what a wide weight costs to draw, convert and bound
# One token hides most layouts, and a ragged width takes a kernel's slow path, so the cost of such
# a row is multiplied by this. It is then taken only for the pairs that need it.
_WEAK_ROW_PENALTY = 8
# A row's count of new pairs is raised to this power before it is divided by the row's cost. At 1,
# many cheap rows would bring a pair or two each.
_NEW_PAIRS_POWER = 5


class Combination(NamedTuple):
    """One class of each factor."""

    tokens: range
    width: range
    values: Values
    layout: str
    way: str
    upstream: str


@functools.lru_cache(maxsize=32)
def combine(factors: tuple[Sequence[Any], ...], n: int, budget: int) -> list[Combination]:
    """Choose combinations that cover every pair of classes that the budget allows.

    `factors` has the classes for each field of `Combination`. Each token class also meets each
    width class in a row that can show any fault: one with the first class of values, and every
    upstream gradient.
    """

    def cost(row: Row) -> float:
        tokens, width, _, layout, way, _ = Combination(*row)
        if not is_possible(tokens, width):
            return math.inf
        in_a_call = (tokens[-1] + _WEIGHT_IN_TOKENS) * max(n * width[-1], _LEAST_COST_OF_A_TOKEN)
        calls = 1 + _CALLS_FOR_A_LAYOUT * bool(layout) + _CALLS_FOR_A_WAY * bool(way)
        total = _LEAST_COST_OF_A_CASE + calls * in_a_call
        is_weak = tokens[-1] == 1 or width is _RAGGED
        return min(total * _WEAK_ROW_PENALTY, budget) if is_weak and total < budget else total

    def is_possible(tokens: range, width: range) -> bool:
        """Whether a case may have both sizes.

        The largest token class takes only the tiny widths, or narrow ones that the user named. The
        tiny widths take no other token class, unless there are no other widths.
        """
        if tokens is _PAST_16_BITS:
            return width is _TINY if _TINY in widths else n * width[-1] <= _LEAST_COST_OF_A_TOKEN
        return width is not _TINY or len(widths) == 1

    token_classes, widths, (general, *_) = factors[:3]
    needs = [
        lambda row, sizes=(tokens, width): row[:3] == (*sizes, general) and not row[-1]
        for tokens in reversed(token_classes)
        for width in reversed(widths)
        if is_possible(tokens, width)
    ]
    return [Combination(*row) for row in _cover_pairs(factors, cost, budget, needs)]


def _cover_pairs(
    factors: Sequence[Sequence[Any]],
    cost: Cost,
    budget: float,
    needs: Iterable[Callable[[Row], bool]],
) -> list[Row]:
    """Choose rows until every pair of classes is in one, each time the best for its cost.

    A pair is left out if no row within the budget has it. The first rows are one for each of
    `needs`, whatever they cost.
    """
    rows = list(product(*factors))
    costs = np.array([cost(row) for row in rows])
    # Each pair of classes gets a number, and each row the numbers of its pairs.
    indices = np.array(list(product(*(range(len(classes)) for classes in factors))))
    most = max(map(len, factors))
    one, other = np.triu_indices(len(factors), 1)
    pairs = (np.arange(len(one)) * most + indices[:, one]) * most + indices[:, other]
    is_wanted = np.zeros(pairs.max() + 1, bool)
    is_wanted[pairs[costs <= budget]] = True

    def take(is_allowed: Any) -> Row:
        gains = (is_wanted[pairs].sum(1) + 1) ** _NEW_PAIRS_POWER / costs
        best = np.where(is_allowed, gains, -1).argmax()
        is_wanted[pairs[best]] = False
        return rows[best]

    chosen = [take([meets(row) for row in rows]) for meets in needs]
    while is_wanted.any():
        chosen.append(take((costs <= budget) & is_wanted[pairs].any(1)))
    return chosen
