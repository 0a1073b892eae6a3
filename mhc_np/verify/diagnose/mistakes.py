"""The mistakes in a formula that the verifier can replay. Each is a record over its description.

To add one, give `Variant` a field, let a step in `spec.steps` read it, and describe it here.
"""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any

from mhc_np.conventions import active_guard, entry_eps, shift_of
from mhc_np.layout import PARTS
from mhc_np.ops.projections import IDENTITY_METHODS
from mhc_np.verify.diagnose.records import Condition, Mistake
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.steps import Step
from mhc_np.verify.spec.variant import Changes, Variant

MISTAKES: list[Mistake] = []
Describe = Callable[[Variant, Variant], str]

_EPS_GRID = 0, 1e-20, 1e-16, 1e-12, 1e-10, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1
_FACTOR_GRID = 0.01, 0.25, 0.5, 1, 2, 4, 100
_COUNT_GRID = 1, 2, 3, 5, 8, 10, 15, 19, 20, 21, 30, 50, 100, 200
_CLAMPS = None, 3, 5, 8, 10, 12, 15, 16, 20, 25, 30, 40, 50, 60, 80, 100
_SQUARE_LOGITS = "sinkhorn", "unconstrained", "birkhoff"  # residuals with n² logits


def mistake(name: str, applies: Condition, **fields: Any) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        MISTAKES.append(Mistake(name, describe, applies, **fields))
        return describe

    return register


def has(*wanted: Step) -> Condition:
    """Whether the op has all of these."""
    return lambda variant: all(map(variant.op.has, wanted))


def takes(tensor: str) -> Condition:
    return lambda variant: tensor in variant.op.forward_inputs


def each(**options: Any) -> tuple[Changes, ...]:
    return tuple(dict(zip(options, values, strict=True)) for values in product(*options.values()))


# The norm and the projection.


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
    grid=_EPS_GRID,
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


# The gates.


@mistake(
    "pre_eps", has(steps.PRE_GATE), tuned="pre_eps", grid=_EPS_GRID, usual=each(pre_eps=(0, 1e-6))
)
def _pre_eps(found: Variant, intended: Variant) -> str:
    return (
        f"h_pre has {found.get('pre_eps'):g} added; the convention adds {intended.get('pre_eps'):g}"
    )


@mistake(
    "pre_scale",
    has(steps.PRE_GATE),
    tuned="pre_scale",
    grid=_FACTOR_GRID,
    usual=each(pre_scale=[2.0]),
)
def _pre_scale(found: Variant, intended: Variant) -> str:
    return f"h_pre is {found.pre_scale:.8g}·sigmoid; it should have no factor"


@mistake(
    "pre_eps",
    has(steps.POST_GATE),
    tuned="post_eps",
    grid=_EPS_GRID,
    usual=each(post_eps=(0, 1e-6)),
)
def _post_eps(found: Variant, intended: Variant) -> str:
    eps = intended.convention.post_eps
    right = f"the convention adds {eps:g}" if eps else "the convention adds nothing to it"
    return f"h_post has {found.get('post_eps'):g} added; {right}"


@mistake(
    "post_scale",
    has(steps.POST_GATE),
    tuned="post_scale",
    grid=_FACTOR_GRID,
    usual=each(post_scale=(1, 2)),
)
def _post_scale(found: Variant, intended: Variant) -> str:
    factor, right = found.convention.post_scale, intended.convention.post_scale
    return f"h_post is {factor:.8g}·sigmoid; the convention's factor is {right:g}"


def _is_head(variant: Variant) -> bool:
    return variant.op.has(steps.PRE_GATE) and not variant.op.has(steps.POST_GATE)


@mistake("head", _is_head, choices=each(fixed_exit=("mean", "sum", "first", "last")))
def _fixed_exit(found: Variant, intended: Variant) -> str:
    what = "of the streams" if found.fixed_exit in ("mean", "sum") else "stream"
    return f"the result is the {found.fixed_exit} {what}, and the head's parameters are not used"


def _clamps_gates(variant: Variant) -> bool:
    return variant.op.has(steps.PRE_GATE) and variant.convention.gate_clamp is not None


def _clamps_res(variant: Variant) -> bool:
    return variant.has_res_logits and variant.convention.res_clamp is not None


def _describe_clamp(logits: str, found: float | None, intended: float | None) -> str:
    done = "are not clamped" if found is None else f"are clamped to ±{found:g}"
    return f"the {logits} logits {done}; the convention clamps them to ±{intended:g}"


@mistake("clamp", _clamps_gates, choices=each(gate_clamp=_CLAMPS), usual=each(gate_clamp=[None]))
def _gate_clamp(found: Variant, intended: Variant) -> str:
    return _describe_clamp("gates'", found.convention.gate_clamp, intended.convention.gate_clamp)


@mistake("clamp", _clamps_res, choices=each(res_clamp=_CLAMPS), usual=each(res_clamp=[None]))
def _res_clamp(found: Variant, intended: Variant) -> str:
    return _describe_clamp("res", found.convention.res_clamp, intended.convention.res_clamp)


# The residual constraint.


def _runs_sinkhorn(variant: Variant) -> bool:
    return variant.runs_sinkhorn


def _has_square_logits(variant: Variant) -> bool:
    is_square = variant.op.has(steps.SINKHORN) or variant.convention.residual in _SQUARE_LOGITS
    return variant.has_res_logits and is_square


def _returns_h_res(variant: Variant) -> bool:
    op = variant.op
    return variant.has_res_logits and "h_res" in map(op.made_as, op.forward_outputs)


@mistake("transposed", _returns_h_res, choices=each(result_transposed=[True]))
def _result_transposed(found: Variant, intended: Variant) -> str:
    return "the matrix is returned transposed; it should be as the constraint left it"


@mistake("transposed", _has_square_logits, choices=each(logits_transposed=[True]))
def _logits_transposed(found: Variant, intended: Variant) -> str:
    return "the res logits are read column by column; they are stored row by row"


@mistake("order", _runs_sinkhorn, choices=each(first=("row", "column")))
def _order(found: Variant, intended: Variant) -> str:
    first, right = found.convention.first, intended.convention.first
    return f"Sinkhorn normalises {first}s first; the convention starts with {right}s"


def _one_iteration_fewer(variant: Variant) -> list[Changes]:
    return [{"iterations": variant.convention.iterations - 1 or 2}]


@mistake(
    "iterations", _runs_sinkhorn, tuned="iterations", grid=_COUNT_GRID, usual=_one_iteration_fewer
)
def _iterations(found: Variant, intended: Variant) -> str:
    count, right = found.convention.iterations, intended.convention.iterations
    return f"the port matches {count} Sinkhorn iterations; the convention has {right}"


def _is_the_limit(variant: Variant) -> bool:
    return (
        variant.has_res_logits
        and not variant.runs_sinkhorn
        and variant.get("residual") == "birkhoff"
    )


@mistake(
    "iterations",
    _is_the_limit,
    choices=each(residual=["sinkhorn"]),
    tuned="iterations",
    grid=_COUNT_GRID,
)
def _stops_before_the_limit(found: Variant, intended: Variant) -> str:
    return f"the port matches {found.get('iterations')} Sinkhorn iterations, and not their limit"


def _another_eps(variant: Variant) -> list[Changes]:
    return [{"eps": 0.0} if variant.convention.eps else {"eps": 1e-6, "guard": "add"}]


@mistake(
    "sinkhorn_eps",
    _runs_sinkhorn,
    choices=each(start=("shift", "softmax"), guard=("none", "add", "max"))
    + each(start=("matrix_shift", "exp"), guard=("add", "max")),
    tuned="eps",
    grid=_EPS_GRID,
    usual=_another_eps,
)
def _sinkhorn_eps(found: Variant, intended: Variant) -> str:
    def words(variant: Variant) -> str:
        rules = variant.convention
        guards = {"none": [], "add": ["added to the sums"], "max": ["a floor on the sums"]}
        shifts = {"row": "", "matrix": " of exp(z − the matrix's maximum)", "none": " of exp(z)"}
        uses = ["added after the first softmax"] if entry_eps(rules) else []
        uses += guards[active_guard(rules)]
        return (
            f"eps {rules.eps:g}, {' and '.join(uses)}{shifts[shift_of(rules)]}"
            if uses
            else "no eps"
        )

    return f"Sinkhorn has {words(found)}; the convention has {words(intended)}"


def _with_or_without_constraint(variant: Variant) -> tuple[Changes, ...]:
    is_free = variant.convention.residual == "unconstrained"
    return each(residual=["sinkhorn" if is_free else "unconstrained"])


def _chooses_square_residual(variant: Variant) -> bool:
    return variant.op.has(steps.RESIDUAL) and _has_square_logits(variant)


@mistake("unconstrained", _chooses_square_residual, choices=_with_or_without_constraint)
def _unconstrained(found: Variant, intended: Variant) -> str:
    def words(variant: Variant) -> str:
        residual = variant.convention.residual
        return "h_res = z_res" if residual == "unconstrained" else f"h_res = {residual}(z_res)"

    return f"{words(found)}; it should be {words(intended)}"


def _has_temperature(variant: Variant) -> bool:
    return variant.op.is_simplex or (
        variant.has_res_logits and variant.get("residual") != "unconstrained"
    )


def _half_the_temperature(variant: Variant) -> list[Changes]:
    return [{"temperature": variant.temperature / 2}]


@mistake(
    "temperature",
    _has_temperature,
    tuned="temperature",
    grid=(1e-3, 0.05, 0.1, 0.5, 1, 2, 10, 1e3),
    usual=_half_the_temperature,
)
def _temperature(found: Variant, intended: Variant) -> str:
    logits = "res logits" if intended.op.has(steps.RESIDUAL) else "logits"
    return (
        f"the {logits} are divided by a temperature {found.temperature:g}; it should be "
        f"temperature {intended.temperature:g}"
    )


# The mixing.


@mistake("pre_lag", takes("previous_pre"), choices=each(pre_lag=[False]))
def _pre_lag(found: Variant, intended: Variant) -> str:
    return "u is aggregated with the layer's own h_pre; the convention uses previous_pre"


def _mixes_streams(variant: Variant) -> bool:
    return variant.op.has(steps.MIX) and variant.convention.residual != "identity"


@mistake("transposed", _mixes_streams, choices=each(transpose=(False, True)))
def _transposed(found: Variant, intended: Variant) -> str:
    words = {True: "the transpose of h_res", False: "h_res itself"}
    used, right = words[found.convention.transpose], words[intended.convention.transpose]
    return f"the streams are mixed by {used}; the convention uses {right}"


@mistake("wiring", _mixes_streams, choices=each(skips_mixing=[True]))
def _skips_mixing(found: Variant, intended: Variant) -> str:
    return "the streams are passed on as they are, and h_res is not applied"


@mistake(
    "wiring",
    has(steps.SEAM),
    choices=each(
        reads_old_streams=[
            ("squares", "dots", "u"),
            ("squares", "dots"),
            ("u",),
            ("dots",),
            ("squares",),
        ]
    ),
)
def _reads_old_streams(found: Variant, intended: Variant) -> str:
    names = {"squares": "the norm", "dots": "the projection", "u": "u"}
    readers = in_words([names[reader] for reader in found.reads_old_streams])
    return f"the second half reads the old streams x, and not x_next, for {readers}"


# The weights of the norms.


def _describe_norm_weight(found: Variant, name: str) -> str:
    return f"{name} is applied as 1 + {name}" if name in found.one_plus else f"{name} is ignored"


@mistake("norm_weight", takes("norm_weight"), choices=each(replaced=[(("norm_weight", 1.0),)]))
@mistake("norm_weight", takes("norm_weight"), choices=each(one_plus=[("norm_weight",)]))
def _norm_weight(found: Variant, intended: Variant) -> str:
    return _describe_norm_weight(found, "norm_weight")


_has_output_norm = takes("output_norm_weight")


@mistake("output_norm", _has_output_norm, choices=each(replaced=[(("output_norm_weight", 1.0),)]))
@mistake("output_norm", _has_output_norm, choices=each(one_plus=[("output_norm_weight",)]))
def _output_norm_weight(found: Variant, intended: Variant) -> str:
    return _describe_norm_weight(found, "output_norm_weight")


@mistake(
    "output_norm",
    _has_output_norm,
    choices=each(output_norm_eps=(None, 0.0, 1e-20, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4)),
    usual=each(output_norm_eps=[None]),
)
def _output_norm_eps(found: Variant, intended: Variant) -> str:
    if found.output_norm_eps is None:
        return "the output norm is skipped"
    return (
        f"the output norm has eps {found.output_norm_eps:g}, and not {intended.output_norm_eps:g}"
    )


@mistake("output_norm", _has_output_norm, choices=each(output_norm_count=("1", "n·C")))
def _output_norm_count(found: Variant, intended: Variant) -> str:
    return f"the output norm divides its squares by {found.output_norm_count}, and not by C"


@mistake(
    "output_norm",
    _has_output_norm,
    tuned="output_factor",
    grid=_FACTOR_GRID,
    usual=each(output_factor=[2.0]),
)
def _output_factor(found: Variant, intended: Variant) -> str:
    return f"the output norm's result is {found.output_factor:g} times what it should be"


def _lacks_output_norm(variant: Variant) -> bool:
    return variant.op.has(steps.OUTPUT_NORM) and variant.output_norm_eps is None


@mistake(
    "output_norm",
    _lacks_output_norm,
    choices=each(output_norm_eps=(1e-6, 1e-5, 1e-20)),
    usual=each(output_norm_eps=[1e-6]),
)
def _added_output_norm(found: Variant, intended: Variant) -> str:
    return (
        f"the result has been through an RMS norm with eps {found.output_norm_eps:g}; if that is "
        "meant, give the option output_norm_eps"
    )


# The simplex.


def _is_simplex(variant: Variant) -> bool:
    return variant.op.is_simplex


def _methods_but_softmax(variant: Variant) -> tuple[Changes, ...]:
    has_floor = variant.op.has(steps.FLOORED_SIMPLEX)
    return each(
        method=[m for m in IDENTITY_METHODS if m != "softmax"] if has_floor else ["euclidean"]
    )


@mistake("softmax", _is_simplex, choices=each(method=["softmax"]))
@mistake("method", _is_simplex, choices=_methods_but_softmax)
def _method(found: Variant, intended: Variant) -> str:
    return f"the port computes the method {found.method!r}, not {intended.method!r}"


@mistake(
    "epsilon",
    has(steps.FLOORED_SIMPLEX),
    tuned="epsilon",
    grid=(0, 1e-3, 0.05, 0.1, 0.2, 0.5, 1),
    usual=each(epsilon=(0, 0.1)),
)
def _epsilon(found: Variant, intended: Variant) -> str:
    return f"epsilon {found.epsilon:g}; it should be epsilon {intended.epsilon:g}"


# The backward pass alone.


def _has_res_logits(variant: Variant) -> bool:
    return variant.has_res_logits


@mistake(
    "zero_gradient", _has_res_logits, choices=each(residual_is_constant=[True]), gradient_only=True
)
def _zero_gradient(found: Variant, intended: Variant) -> str:
    return f"no gradient passes through {'Sinkhorn' if found.runs_sinkhorn else 'the constraint'}"


@mistake(
    "iterations",
    _runs_sinkhorn,
    tuned="backward_iterations",
    grid=_COUNT_GRID,
    usual=each(backward_iterations=[1]),
    gradient_only=True,
)
def _backward_iterations(found: Variant, intended: Variant) -> str:
    count, right = found.backward_iterations, intended.convention.iterations
    return f"the backward pass matches {count} Sinkhorn iterations; the convention has {right}"


@mistake(
    "norm_gradient", has(steps.NORM), choices=each(norm_is_constant=[True]), gradient_only=True
)
def _norm_gradient(found: Variant, intended: Variant) -> str:
    return "the backward pass treats the norm r as a constant"
