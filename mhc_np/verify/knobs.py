"""The faults that change a formula: what each can be set to, and how to put it in words."""
# ruff: noqa: E501  (the table reads best with one fault to a line)

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

from mhc_np.ops.projections import IDENTITY_METHODS, SIMPLEX_METHODS
from mhc_np.verify.variant import PARTS, Variant

Changes = dict[str, Any]
LIMIT_ITERATIONS = 1000  # stands for the limit of Sinkhorn's iteration


@dataclass(frozen=True)
class Knob:
    """A fault is any of `choices`, with the field `tuned` at any value in the range of `grid`."""

    fault: str
    stage: str
    say: Callable[[Variant, Variant], str]  # from the variant found and the one intended
    choices: tuple[Changes, ...] = ({},)
    tuned: str = ""
    grid: tuple[float, ...] = ()
    gradient_only: bool = False

    @property
    def fields(self) -> list[str]:
        names = [name for choice in self.choices for name in choice]
        return list(dict.fromkeys(names + [self.tuned] * bool(self.tuned)))

    def differs(self, found: Variant, intended: Variant) -> bool:
        return any(found.get(name) != intended.get(name) for name in self.fields)


def _each(**options: Any) -> tuple[Changes, ...]:
    return tuple(dict(zip(options, values, strict=True)) for values in product(*options.values()))


def _versus(template: Callable[[Variant], str]) -> Callable[[Variant, Variant], str]:
    return lambda found, intended: f"{template(found)}; it should be {template(intended)}"


def _eps_use(variant: Variant) -> str:
    rules = variant.convention
    uses = ["added after the first softmax"] * (rules.start == "softmax")
    uses += {"add": ["added to the sums"], "max": ["a floor on the sums"]}.get(rules.guard, [])
    return f"eps {rules.eps:g}, {' and '.join(uses)}" if uses and rules.eps else "no eps"


def _norm(variant: Variant) -> str:
    rules = variant.convention
    inside = rules.norm_eps_inside or variant.op.base == "head"
    where = "inside" if inside else "outside"
    return f"eps {rules.norm_eps:g} {where} the root" if rules.norm_eps else "no eps"


def _say_divisor(found: Variant, intended: Variant) -> str:
    factor = f"the mean square is {found.square_factor:g} times what it should be"
    if found.summed_fraction < 1:
        return f"the norm sums only the first {found.summed_fraction:.0%} of a token's squares"
    return f"{factor}: the squares of all n streams are to be divided by n·C"


def _say_order(found: Variant, intended: Variant) -> str:
    orders = {
        "the projection": found.mixes_order,
        "bias": found.bias_order,
        "scale": found.scale_order,
    }
    wrong = {name: order for name, order in orders.items() if order != PARTS}
    read = "; ".join(f"{name} is read as {', '.join(order)}" for name, order in wrong.items())
    return f"{read}. The order is pre, post, res"


def _say_rounded(found: Variant, intended: Variant) -> str:
    names = [name for name in found.rounded if name in _tensors_of(found)]
    advice = ""
    if "h_res" in found.rounded and found.rounded_to == found.precision.dtype:
        advice = '; if that is meant, declare the rounding "coefficients"'
    elif "u" in found.rounded:
        advice = f"; if the streams are {found.rounded_to}, give that as the dtype"
    return f"the port rounds {', '.join(names)} to {found.rounded_to}{advice}"


def _tensors_of(variant: Variant) -> set[str]:
    op = variant.op
    inner = {"norm": ["mixes"], "pre": ["logits", "h_pre"], "post": ["h_post", "h_res"]}
    return {
        *op.forward_inputs,
        *op.forward_outputs,
        *(n for s in op.stages for n in inner.get(s, [])),
    }


_EPS_GRID = (0, 1e-20, 1e-16, 1e-12, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_FACTOR_GRID = (0.01, 0.25, 0.5, 1, 2, 4, 100)
_COUNT_GRID = (1, 2, 3, 5, 8, 10, 15, 19, 20, 21, 30, 50, 100, 200)
_ORDERS = tuple(
    {f"{name}_order": order if name in names else PARTS for name in ("mixes", "bias", "scale")}
    for order in permutations(PARTS)
    for names in ("mixes bias scale", "mixes bias", "mixes", "bias", "scale")
)
_COEFFICIENTS = "h_pre", "previous_pre", "h_post", "h_res", "weights"
_ROUNDED = [
    ("weight", "bias", "scale"),
    ("weight",),
    ("bias", "scale"),
    ("bias",),
    ("mixes",),
    ("logits",),
    _COEFFICIENTS,
    ("h_post", "h_res"),
    ("h_res",),
    ("u", "x_next", "out"),
    ("x", "y"),
]

KNOBS = [
    Knob("norm_eps", "norm", lambda f, i: f"the norm has {_norm(f)}; the convention has {_norm(i)}",
         _each(norm_eps_inside=(True, False)), "norm_eps", _EPS_GRID),
    Knob("norm_divisor", "norm", _say_divisor,
         _each(summed_fraction=(1, 0.5)), "square_factor", (1e-3, 0.125, 0.25, 0.5, 1, 2, 4, 8, 1e5)),
    Knob("split_order", "split", _say_order, _ORDERS),
    Knob("pre_eps", "pre", lambda f, i: f"h_pre has {f.get('pre_eps'):g} added; the convention adds {i.get('pre_eps'):g}",
         tuned="pre_eps", grid=_EPS_GRID),
    Knob("pre_scale", "pre", lambda f, i: f"h_pre is {f.pre_scale:g}·sigmoid; it should have no factor",
         tuned="pre_scale", grid=_FACTOR_GRID),
    Knob("pre_eps", "post", lambda f, i: f"h_post has {f.post_eps:g} added; only h_pre takes an eps",
         tuned="post_eps", grid=_EPS_GRID),
    Knob("post_scale", "post", lambda f, i: f"h_post is {f.get('post_scale'):.8g}·sigmoid; the convention's factor is {i.get('post_scale'):g}",
         tuned="post_scale", grid=_FACTOR_GRID),
    Knob("transposed", "sinkhorn", lambda f, i: "the matrix is returned transposed; it should be as Sinkhorn left it",
         _each(result_transposed=(False, True))),
    Knob("transposed", "sinkhorn", lambda f, i: "the res logits are read column by column; they are stored row by row",
         _each(logits_transposed=(False, True))),
    Knob("order", "sinkhorn", lambda f, i: f"Sinkhorn normalises {f.get('first')}s first; the convention starts with {i.get('first')}s",
         _each(first=("row", "column"))),
    Knob("iterations", "sinkhorn", lambda f, i: f"the port matches {f.get('iterations')} Sinkhorn iterations; the convention has {i.get('iterations')}",
         tuned="iterations", grid=_COUNT_GRID),
    Knob("sinkhorn_eps", "sinkhorn", lambda f, i: f"Sinkhorn has {_eps_use(f)}; the convention has {_eps_use(i)}",
         _each(start=("shift", "softmax"), guard=("none", "add", "max")), "eps", _EPS_GRID),
    Knob("unconstrained", "split", _versus(lambda v: "h_res = z_res" if v.get("residual") != "sinkhorn" else "h_res = sinkhorn(z_res)"),
         _each(residual=("sinkhorn", "unconstrained"))),
    Knob("pre_lag", "lag", lambda f, i: "u is aggregated with the layer's own h_pre; the convention uses previous_pre",
         _each(pre_lag=(False,))),
    Knob("transposed", "residual", lambda f, i: "the streams are mixed by {}; the convention uses {}".format(*("the transpose of h_res" if v.get("transpose") else "h_res itself" for v in (f, i))),
         _each(transpose=(False, True))),
    Knob("method", "simplex", lambda f, i: f"the port computes the method {f.method!r}, not {i.method!r}",
         _each(method=SIMPLEX_METHODS)),
    Knob("method", "floor", lambda f, i: f"the port computes the method {f.method!r}, not {i.method!r}",
         _each(method=IDENTITY_METHODS)),
    Knob("temperature", "temperature", _versus(lambda v: f"temperature {v.temperature:g}"),
         tuned="temperature", grid=(1e-3, 0.1, 0.5, 1, 2, 10, 1e3)),
    Knob("epsilon", "floor", _versus(lambda v: f"epsilon {v.epsilon:g}"), tuned="epsilon", grid=(0, 1e-3, 0.05, 0.1, 0.2, 0.5, 1)),
    Knob("low_precision", "", _say_rounded, _each(rounded=[(), *_ROUNDED], rounded_to=("bfloat16", "float16"))),
    Knob("zero_gradient", "sinkhorn", lambda f, i: "no gradient passes through Sinkhorn",
         _each(backward_iterations=(0,)), gradient_only=True),
    Knob("iterations", "sinkhorn", lambda f, i: f"the backward pass matches {f.backward_iterations} Sinkhorn iterations; the convention has {i.get('iterations')}",
         tuned="backward_iterations", grid=_COUNT_GRID, gradient_only=True),
    Knob("norm_gradient", "norm", lambda f, i: "the backward pass treats the norm r as a constant",
         _each(norm_is_constant=(True,)), gradient_only=True),
]  # fmt: skip


def knobs_of(variant: Variant) -> list[Knob]:
    op = variant.op
    stages = {"", *op.stages, *op.options} - ({"simplex"} if "floor" in op.stages else set())
    return [knob for knob in KNOBS if knob.stage in stages]


def faults_of(found: Variant, intended: Variant) -> list[tuple[Knob, str, str]]:
    """Each knob that was turned, with the name of its fault and a message."""
    faults = []
    for knob in knobs_of(intended):
        shared = "backward_iterations" in knob.fields  # by two knobs, of which one applies
        if knob.differs(found, intended) and not (
            shared and bool(knob.tuned) != bool(found.backward_iterations)
        ):
            name = "softmax" if knob.fault == "method" and found.method == "softmax" else knob.fault
            faults.append((knob, name, knob.say(found, intended)))
    return faults
