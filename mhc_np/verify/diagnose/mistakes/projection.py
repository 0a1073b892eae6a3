"""Mistakes in the norm and the projection."""

from itertools import permutations

from mhc_np.layout import PARTS
from mhc_np.verify.diagnose.mistakes.register import EPS_GRID, each, has, mistake
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Changes, Variant


def _eps_placement(variant: Variant) -> str:
    return "norm_eps_inside" if variant.op.has(steps.POST_GATE) else "head_eps_inside"


def _either_placement(variant: Variant) -> tuple[Changes, ...]:
    return each(**{_eps_placement(variant): (True, False)})


def _another_norm_eps(variant: Variant) -> list[Changes]:
    return [{"norm_eps": 1e-5 if variant.convention.norm_eps == 1e-6 else 1e-6}]


@mistake(
    "norm_eps",
    has(steps.NORM),
    choices=_either_placement,
    tuned="norm_eps",
    grid=EPS_GRID,
    usual=_another_norm_eps,
)
def _norm_eps(found: Variant, intended: Variant) -> str:
    def words(variant: Variant) -> str:
        eps, where = variant.get("norm_eps"), variant.get(_eps_placement(variant))
        return f"eps {eps:g} {'inside' if where else 'outside'} the root" if eps else "no eps"

    return f"the norm has {words(found)}; the convention has {words(intended)}"


@mistake(
    "norm_divisor",
    has(steps.NORM),
    tuned="square_factor",
    grid=(1e-3, 0.125, 0.25, 0.5, 1, 2, 4, 8, 1e5),
    usual=each(square_factor=[4.0]),
)
def _square_factor(found: Variant, intended: Variant) -> str:
    return (
        f"the mean square is {found.square_factor:g} times what it should be: the squares of all "
        "n streams are to be divided by n·C"
    )


@mistake("norm_divisor", has(steps.NORM), choices=each(divisor_deficit=(1, -1)))
def _divisor_off_by_one(found: Variant, intended: Variant) -> str:
    return f"the squares are divided by n·C {-found.divisor_deficit:+}, and not by n·C"


def _lost_parts(*sums: tuple[str, ...]) -> tuple[Changes, ...]:
    """Of 2 to 16 parts: the first, the last, or all but the first."""
    fractions = [
        lost
        for parts in (2, 3, 4, 8, 16)
        for lost in ((0.0, 1 / parts), (1 - 1 / parts, 1.0), (1 / parts, 1.0))
    ]
    return each(incomplete_sums=sums, lost_fraction=dict.fromkeys(fractions))


def _describe_lost_part(found: Variant, intended: Variant) -> str:
    start, stop = found.lost_fraction
    kept = f"first {start:.0%}" if start else f"last {1 - stop:.0%}"
    names = {"squares": "the norm", "dots": "the projection"}
    sums = in_words([names[name] for name in found.incomplete_sums])
    return f"only the {kept} of a token's values reach {sums}, as if a split-K part were lost"


mistake(
    "norm_divisor",
    has(steps.PROJECTION),
    choices=_lost_parts(("squares",), ("squares", "dots")),
    usual=each(incomplete_sums=[("squares",)], lost_fraction=[(0.5, 1.0)]),
)(_describe_lost_part)
mistake(
    "wiring",
    has(steps.PROJECTION),
    choices=_lost_parts(("dots",)),
    usual=each(incomplete_sums=[("dots",)], lost_fraction=[(0.5, 1.0)]),
)(_describe_lost_part)


@mistake(
    "weight_layout",
    has(steps.PROJECTION),
    choices=each(weight_layout=("transposed", "streams last", "inverse")),
)
def _weight_layout(found: Variant, intended: Variant) -> str:
    read_as = {
        "transposed": "as if it were stored (n·C, m)",
        "streams last": "as if its columns ran channel by channel, with the streams last",
        "inverse": "against a token that is flattened with its streams last",
    }
    return f"the weight is read {read_as[found.weight_layout]}; it is (m, n·C), stream after stream"


def _unloaded_inputs(variant: Variant) -> list[Changes]:
    values = {"weight": [0.0], "y_bias": [0.0], "scale": [0.0, 0.01]}
    inputs = variant.op.forward_inputs
    alone = [((name, value),) for name in values if name in inputs for value in values[name]]
    zeros = tuple((name, 0.0) for name in ("weight", "bias") if name in inputs)
    return [{"replaced": replaced} for replaced in dict.fromkeys([*alone, zeros]) if replaced]


def _has_parameters(variant: Variant) -> bool:
    return bool(_unloaded_inputs(variant))


@mistake("missing_parameter", _has_parameters, choices=_unloaded_inputs)
def _unloaded(found: Variant, intended: Variant) -> str:
    values = in_words([f"the {name} were {value:g}" for name, value in found.replaced])
    return f"the port behaves as if {values} throughout: absent, or never loaded"


def _parts(variant: Variant) -> list[tuple[str, ...]]:
    parts = variant.layout(1).parts
    return list(dict.fromkeys([parts, *((part,) for part in parts), parts[:2]]))


@mistake("missing_parameter", has(steps.LOGITS), choices=lambda v: each(without_bias=_parts(v)))
def _without_bias(found: Variant, intended: Variant) -> str:
    return f"no bias is added to the {in_words([*found.without_bias])} logits"


@mistake("missing_parameter", has(steps.LOGITS), choices=lambda v: each(without_scale=_parts(v)))
def _without_scale(found: Variant, intended: Variant) -> str:
    return f"the {in_words([*found.without_scale])} logits are not scaled, as if their scale were 1"


def _other_orders(*groups: tuple[str, ...]) -> tuple[Changes, ...]:
    return tuple(
        {f"{name}_order": order if name in group else PARTS for name in ("mixes", "bias", "scale")}
        for order in permutations(PARTS)
        for group in groups
    )


@mistake(
    "split_order",
    has(steps.POST_GATE),
    choices=_other_orders(
        ("mixes", "bias", "scale"), ("mixes", "bias"), ("mixes",), ("bias",), ("scale",)
    ),
    usual=[{f"{name}_order": ("post", "pre", "res")} for name in ("mixes", "bias", "scale")],
)
def _split_order(found: Variant, intended: Variant) -> str:
    parts = intended.layout(1).parts
    orders = {
        "the projection": found.mixes_order,
        "bias": found.bias_order,
        "scale": found.scale_order,
    }
    read = "; ".join(
        f"{name} is read as {', '.join(part for part in order if part in parts)}"
        for name, order in orders.items()
        if order != PARTS
    )
    return f"{read}. The order is {', '.join(parts)}"
