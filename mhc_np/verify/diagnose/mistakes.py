"""The table of mistakes that the verifier can replay. `forms` defines a row, `Mistake`.

The rows drive the diagnosis of functions, files and models, `audit`, and a test that plants each.
"""

from itertools import permutations
from typing import Any

import numpy as np

from mhc_np.conventions import Convention, active_guard, entry_eps, shift_of
from mhc_np.layout import PARTS
from mhc_np.ops.simplex import IDENTITY_METHODS
from mhc_np.verify.bounds.precision import HALF_TYPES
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.diagnose.forms import (
    COUNTS,
    EPS,
    FACTORS,
    FITTED,
    LIMITS,
    Form,
    Mistake,
    Words,
    both,
    edit,
    forms_of,
    settings,
)
from mhc_np.verify.diagnose.words import site_words
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import edits as do
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import COEFFICIENTS, Evaluation, sites_of
from mhc_np.verify.spec.steps import FLOORED_SIMPLEX, MIX, RESIDUAL, SINKHORN
from mhc_np.verify.spec.variant import SEAM_READERS, Variant

# Conditions.


def _runs_sinkhorn(variant: Variant) -> bool:
    return variant.runs_sinkhorn


def _has_res_logits(variant: Variant) -> bool:
    return variant.has_res_logits


def _has_square_logits(variant: Variant) -> bool:
    is_square = variant.convention.residual in ("sinkhorn", "unconstrained", "birkhoff")
    return variant.has_res_logits and (is_square or variant.op.has(SINKHORN))


def _returns_h_res(variant: Variant) -> bool:
    op = variant.op
    return variant.has_res_logits and "h_res" in map(op.made_as, op.forward_outputs)


def _mixes_streams(variant: Variant) -> bool:
    return variant.op.has(MIX) and variant.convention.residual != "identity"


def _has_output_norm(variant: Variant) -> bool:
    return variant.output_norm_eps is not None


def is_exit(variant: Variant) -> bool:
    """Whether the op is a model's exit, which collapses the streams into `out`."""
    return variant.op.forward_outputs == ("out",)


def _has_16_bits(variant: Variant) -> bool:
    return variant.precision.has_16_bits


# Words that need more than a format string.


def _norm_words(form: Form, found: Variant, right: Variant) -> str:
    def words(variant: Variant) -> str:
        eps, is_inside = variant.get("norm_eps"), variant.get("norm_eps_inside")
        return f"eps {eps:g} {'inside' if is_inside else 'outside'} the root" if eps else "no eps"

    return f"the norm has {words(found)}; the convention has {words(right)}"


def _pre_eps_words(form: Form, found: Variant, right: Variant) -> str:
    return f"h_pre has {found.get('pre_eps'):g} added; the convention adds {right.get('pre_eps'):g}"


def _sinkhorn_eps_words(form: Form, found: Variant, right: Variant) -> str:
    def words(convention: Convention) -> str:
        guards = {"none": [], "add": ["added to the sums"], "max": ["a floor on the sums"]}
        shifts = {"row": "", "matrix": " of exp(z − the matrix's maximum)", "none": " of exp(z)"}
        uses = ["added after the first softmax"] if entry_eps(convention) else []
        uses += guards[active_guard(convention)]
        where = " and ".join(uses) + shifts[shift_of(convention)]
        return f"eps {convention.eps:g}, {where}" if uses else "no eps"

    return f"Sinkhorn has {words(found.convention)}; the convention has {words(right.convention)}"


def _order_words(form: Form, found: Variant, right: Variant) -> str:
    parts = right.layout(1).parts
    order = ", ".join(part for part in form[0].value if part in parts)
    read = "; ".join(f"{site_words([site])} is read as {order}" for site in form[0].sites)
    return f"{read}. The order is {', '.join(parts)}"


def _about(by_value: dict[Any, str]) -> Words:
    """Words that are looked up by the form's value."""
    return lambda form, found, right: by_value[form[-1].value]


def _about_parts(words: str) -> Words:
    """Words into which go the names of the parts that the form fills."""
    return lambda form, found, right: words.format(in_words([*form[-1].value[0]]))


def _clamp_words(logits: str, field: str) -> Words:
    def words(form: Form, found: Variant, right: Variant) -> str:
        done = f"are clamped to ±{found.get(field):g}" if found.get(field) else "are not clamped"
        return f"the {logits} logits {done}; the convention clamps them to ±{right.get(field):g}"

    return words


# Actions that only one mistake needs.


def _mix_again(e: Evaluation, x_next: Node, _: None) -> Node:
    """Apply the post step a second time."""
    mixed = e.tape.matmul(e["applied"], e.tape.may_round(x_next))
    return e.tape.add(e.tape.may_round(mixed), e["written"])


def _mix_in_place(e: Evaluation, x_next: Node, _: None) -> Node:
    """Mix so that each stream reads the new values of those before it.

    With L the part of the matrix below its diagonal, x' − x = (I − L)⁻¹ (x_next − x).
    """
    tape, lower = e.tape, np.tril(e["applied"].value, -1)
    change = tape.add(x_next, tape.scale(e["x"], -1))
    inverse = np.linalg.inv(np.eye(e.layout.n) - np.nan_to_num(lower))
    return tape.add(tape.matmul(tape.constant(inverse), change), e["x"])


def _fixed_weights(kind: str, n: int) -> Any:
    return {"sum": 1.0, "mean": 1 / n, "first": np.eye(n)[0], "last": np.eye(n)[-1]}[kind]


def fix_weights(e: Evaluation, weights: Node, kind: str) -> Node:
    """Replace the aggregation's weights by those of one of `EXITS`."""
    return do.fill(e, weights, _fixed_weights(kind, e.layout.n))


def _collapse(e: Evaluation, x_next: Node, kind: str) -> Node:
    """Replace every stream by the result of one of `EXITS`."""
    mixture = do.fill(e, e["applied"], _fixed_weights(kind, e.layout.n))
    return e.tape.matmul(mixture, e.tape.may_round(x_next))


def _count(e: Evaluation, count: Node, formula: str) -> Node:
    """Replace the count by which a norm divides its squares."""
    length = e.layout.n * e.width
    counts = {"1": 1, "n·C": length, "n·C − 1": max(length - 1, 1), "n·C + 1": length + 1}
    counts |= {f"n·C rounded up to {block}": -(-length // block) * block for block in _BLOCKS}
    return do.fill(e, count, counts[formula])


def _times_scale(e: Evaluation, bias: Node, _: None) -> Node:
    return e.tape.scale(bias, np.repeat(e.nodes["scale"].value, e.layout.sizes))


def _times_n(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, e.layout.n)


def _over_root_of_width(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, e.width**-0.5)


def _mean_of_streams(e: Evaluation, squares: Node, _: None) -> Node:
    n = e.layout.n
    return e.tape.matmul(e.tape.constant(np.full((e.tokens, n, n), 1 / n)), squares)


def _raw_streams(e: Evaluation, v: Node, _: None) -> Node:
    return e.tape.reshape(e["x"], *v.shape)


def _times_norm_weight(e: Evaluation, streams: Node, _: None) -> Node:
    return e.tape.scale(streams, e.nodes["norm_weight"].value.reshape(e.layout.n, e.width))


_BLOCKS = 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
_LOST = [
    (which, parts)
    for parts in (2, 3, 4, 8, 16)
    for which in ("the last part", "the first part", "all but the first part")[: min(parts, 3)]
]
_LOST_BLOCKS = [
    (which, size) for size in _BLOCKS for which in ("the last block", "all but the first block")
]
_LOST_PART = (
    "with a token cut into {value[1]} parts, as in a split-K sum, {value[0]} is lost from {sites}"
)
_LOST_BLOCK = "with a token cut into blocks of {value[1]} values, {value[0]} is lost from {sites}"
EXITS = {
    "mean": "the mean of the streams",
    "sum": "the sum of the streams",
    "first": "the first stream",
    "last": "the last stream",
}
_WEIGHT_LAYOUTS = {
    ("n·C", "m"): "as if it were stored (n·C, m)",
    ("m", "C", "n"): "as if its columns ran channel by channel, with the streams last",
    ("m", "n", "C"): "against a token that is flattened with its streams last",
}
_SOME_PARTS = PARTS, *((part,) for part in PARTS), PARTS[:2]
_CLAMPS = None, 3, 5, 8, 10, 12, 15, 16, 20, 25, 30, 40, 50, 60, 80, 100
_READERS = "x_for_dots x_for_squares aggregate.x, x_for_dots x_for_squares, aggregate.x, x_for_dots, x_for_squares"
_BEFORE_GATES = "projection norm logits"
_SINKHORN_EPS = settings(start=("softmax", "shift"), guard=("add", "max", "none"), eps=FITTED)
_SINKHORN_EPS += settings(start=("matrix_shift", "exp"), guard=("add", "max"), eps=FITTED)

# fmt: off
# ruff: noqa: E501  (the table reads best with a row's name and words on one line)
# A row is: Mistake(name, steps, words, forms, grid, usual, applies).
_FORMULAS = [
    # The projection and the norm.
    Mistake("norm_eps", "norm", _norm_words,
            settings(norm_eps_inside=(True, False), norm_eps=FITTED), EPS, lambda v: [1e-5 if v.get("norm_eps") == 1e-6 else 1e-6]),
    Mistake("norm_divisor", "norm projection", "the squares are divided by {value}, and not by their number",
            edit(_count, "count", "1", "n·C − 1", "n·C + 1", *(f"n·C rounded up to {b}" for b in _BLOCKS[2:8]))),
    Mistake("norm_divisor", "norm projection logits", "the mean square is {value:g} times what it should be: the squares are divided by the wrong count",
            edit(do.scale, "mean_square"), (0.125, 0.25, 0.5, 1, 2, 4, 8), [4]),
    Mistake("norm_divisor", "projection norm", _LOST_PART, edit(do.drop, "x_for_squares", *_LOST)),
    Mistake("norm_divisor", "projection norm", _LOST_BLOCK, edit(do.drop, "x_for_squares", *_LOST_BLOCKS)),
    Mistake("wiring", "projection norm", _LOST_PART, edit(do.drop, "x_for_dots x_for_squares, x_for_dots", *_LOST)),
    Mistake("wiring", "projection norm", _LOST_BLOCK, edit(do.drop, "x_for_dots x_for_squares, x_for_dots", *_LOST_BLOCKS)),
    Mistake("weight_layout", "projection", _about({k: f"the weight is read {words}; it is (m, n·C), stream after stream" for k, words in _WEIGHT_LAYOUTS.items()}),
            edit(do.relayout, "weight", *_WEIGHT_LAYOUTS)),
    Mistake("norm_weight", "projection norm", "norm_weight is ignored", edit(do.fill, "norm_weight", 1.0)),
    Mistake("norm_weight", "projection norm", "norm_weight is applied as 1 + norm_weight", edit(do.shift, "norm_weight", 1.0)),
    Mistake("norm_weight", "projection norm", "norm_weight is applied before the squares are summed", edit(_times_norm_weight, "x_for_squares"),
            applies=lambda v: "norm_weight" in v.op.inputs),
    Mistake("norm_gradient", "norm projection", "the backward pass treats the norm r as a constant", edit(do.scale, "1/r", 0, of="gradient")),
    Mistake("norm_gradient", "norm projection", "the norm's term of the gradient is {value:g} times what it should be", edit(do.scale, "1/r", of="gradient"), FACTORS),

    # The logits and the gates.
    Mistake("missing_parameter", _BEFORE_GATES, "the port behaves as if {sites} were {value:g} throughout: absent, or never loaded",
            edit(do.fill, "weight, weight bias", 0.0)),
    Mistake("missing_parameter", "logits projection norm", "the port behaves as if {sites} were {value:g} throughout: absent, or never loaded",
            edit(do.fill, "scale", 0.0, 0.01)),
    Mistake("missing_parameter", "logits", _about_parts("no bias is added to the {} logits"),
            lambda v: edit(do.fill_parts, "bias", *((parts, 0.0) for parts in _parts_of(v)))),
    Mistake("missing_parameter", "logits", _about_parts("the {} logits are not scaled, as if their scale were 1"),
            lambda v: edit(do.fill_parts, "scale", *((parts, 1.0) for parts in _parts_of(v)))),
    Mistake("unknown", "logits", "the bias is scaled too, as in scale · (mixes + bias)", edit(_times_scale, "logits.bias")),
    Mistake("split_order", "logits projection pre_gate post_gate residual", _order_words,
            edit(do.reorder, "logits.mixes bias scale, logits.mixes bias, logits.mixes, bias, scale", *list(permutations(PARTS))[1:]),
            applies=lambda v: len(v.layout(1).parts) > 1),
    Mistake("pre_eps", "pre_gate aggregate", _pre_eps_words, settings(pre_eps=FITTED), EPS, [0, 1e-6]),
    Mistake("pre_eps", "post_gate mix", "h_post has {value:g} added; the convention adds {right.convention.post_eps:g}", settings(post_eps=FITTED), EPS, [0, 1e-6]),
    Mistake("pre_scale", "pre_gate aggregate", "h_pre is {value:.8g}·sigmoid; it should have no factor", edit(do.scale, "pre_gate.sigmoid"), FACTORS, [2]),
    Mistake("post_scale", "post_gate mix", "h_post is {value:.8g}·sigmoid; the convention's factor is {right.convention.post_scale:g}", settings(post_scale=FITTED), FACTORS[1:], [1, 2]),
    Mistake("clamp", "pre_gate post_gate logits", _clamp_words("gates'", "gate_clamp"), settings(gate_clamp=_CLAMPS), applies=lambda v: bool(v.get("gate_clamp"))),
    Mistake("clamp", "residual logits", _clamp_words("res", "res_clamp"), settings(res_clamp=_CLAMPS), applies=lambda v: bool(v.get("res_clamp"))),

    # The residual constraint.
    Mistake("transposed", "residual", "the matrix is returned transposed; it should be as the constraint left it", edit(do.transpose, "residual.h_res"), applies=_returns_h_res),
    Mistake("transposed", "residual logits", "the res logits are read column by column; they are stored row by row", edit(do.transpose, "z_res"), applies=_has_square_logits),
    Mistake("order", "residual", "Sinkhorn normalises {value}s first; the convention starts with {right.convention.first}s", settings(first=("row", "column")), applies=_runs_sinkhorn),
    Mistake("iterations", "residual", "the port matches {value} Sinkhorn iterations; the convention has {right.convention.iterations}",
            settings(iterations=FITTED), COUNTS, lambda v: [v.get("iterations") - 1 or 2], _runs_sinkhorn),
    Mistake("iterations", "residual", "Sinkhorn ends after {value} normalisations, in the middle of an iteration; the convention has {right.convention.iterations} whole ones",
            lambda v: settings(half_steps=[2 * v.get("iterations") + k for k in (-1, 1)]), applies=_runs_sinkhorn),
    Mistake("iterations", "residual", "the port matches {value} Sinkhorn iterations, and not their limit", settings(residual=["sinkhorn"], iterations=FITTED), COUNTS,
            applies=lambda v: v.has_res_logits and not v.runs_sinkhorn and v.get("residual") == "birkhoff"),
    Mistake("iterations", "residual", "the backward pass matches {value} Sinkhorn iterations; the convention has {right.convention.iterations}",
            [(Edit(do.setting, ("backward_iterations",), 1, "gradient"),)], COUNTS, [1], _runs_sinkhorn),
    Mistake("implicit_gradient", "residual", "the port differentiates the iterations that ran, though its contract says that it differentiates their limit",
            [(Edit(do.setting, ("limit_gradient",), None, "gradient"),)], applies=lambda v: v.runs_sinkhorn and "implicit_gradient" in v.contract),
    Mistake("sinkhorn_eps", "residual", _sinkhorn_eps_words, _SINKHORN_EPS, EPS, lambda v: [0 if v.get("eps") else 1e-6], _runs_sinkhorn),
    Mistake("sinkhorn_eps", "residual", "the backward pass of the first softmax uses p + eps for p",
            [(Edit(do.setting, ("softmax_with_eps",), True, "gradient"),)], applies=lambda v: v.runs_sinkhorn and bool(entry_eps(v.convention))),
    Mistake("softmax", "residual", "Sinkhorn starts from a sigmoid of each logit, and not from a softmax", settings(sigmoid_start=[True]), applies=_runs_sinkhorn),
    Mistake("unconstrained", "residual", "h_res is computed as {value!r}; it should be {right.convention.residual!r}",
            lambda v: settings(residual=["sinkhorn" if v.get("residual") == "unconstrained" else "unconstrained"]), applies=lambda v: v.op.has(RESIDUAL) and _has_square_logits(v)),
    Mistake("temperature", "residual logits", "the res logits are divided by a temperature {value:g}; it should be temperature {right.temperature:g}",
            settings(temperature=FITTED), (0.05, 0.1, 0.5, np.log(2), 1, 1 / np.log(2), 2, 10), lambda v: [v.temperature / 2], lambda v: v.has_res_logits and v.get("residual") != "unconstrained"),
    Mistake("zero_gradient", "residual mix", "no gradient passes through the residual constraint", edit(do.scale, "residual.h_res", 0, of="gradient"), applies=_has_res_logits),
    Mistake("transposed", "residual mix", "{sites} is transposed", edit(do.transpose, "residual.h_res, z_res", of="gradient"), applies=_has_square_logits),

    # The aggregation and the output norm.
    Mistake("pre_lag", "aggregate", "u is aggregated with the layer's own h_pre; the convention uses previous_pre", settings(pre_lag=[False]), applies=lambda v: v.has_lag),
    Mistake("head", "aggregate pre_gate", _about({k: f"the result is {words}, which is not the convention's exit" for k, words in EXITS.items()}),
            edit(fix_weights, "read_weights", *EXITS), applies=is_exit),
    Mistake("output_norm", "output_norm", "output_norm_weight is ignored", edit(do.fill, "output_norm_weight", 1.0)),
    Mistake("output_norm", "output_norm", "output_norm_weight is applied as 1 + output_norm_weight", edit(do.shift, "output_norm_weight", 1.0)),
    Mistake("output_norm", "output_norm", "the output norm is skipped", settings(output_norm_eps=[None]), applies=_has_output_norm),
    Mistake("output_norm", "output_norm", "the output norm divides its squares by {value}, and not by C", edit(_count, "u_count", "1", "n·C")),
    Mistake("output_norm", "output_norm", "the output norm has eps {value:g}, and not {right.output_norm_eps:g}", settings(output_norm_eps=FITTED), EPS, applies=_has_output_norm),
    Mistake("output_norm", "output_norm", "the output norm's result is {value:g} times what it should be", edit(do.scale, "output_norm.u"), FACTORS, [2]),
    Mistake("output_norm", "output_norm", "the output norm's own term of the gradient is {value:g} times what it should be", edit(do.scale, "u_mean_square", of="gradient"), (0, *FACTORS), [0]),
    Mistake("output_norm", "output_norm aggregate", "the result has been through an RMS norm with eps {value:g}; if that is meant, give the option output_norm_eps",
            settings(output_norm_eps=(1e-6, 1e-5, 1e-20)), applies=lambda v: not _has_output_norm(v)),

    # The mixing.
    Mistake("transposed", "mix residual", _about({True: "the streams are mixed by the transpose of h_res; the convention uses h_res itself", False: "the streams are mixed by h_res itself; the convention uses the transpose of h_res"}),
            settings(transpose=(False, True)), applies=_mixes_streams),
    Mistake("transposed", "mix residual", "the gradient of h_res is transposed", edit(do.transpose, "applied", of="gradient"), applies=_mixes_streams),
    Mistake("transposed", "mix", "the gradient of x is mixed by the transpose of the right matrix", edit(do.transpose, "applied", of="saved"), applies=_mixes_streams),
    Mistake("wiring", "mix post_gate residual", "the post step is skipped: the streams leave as they entered", edit(do.swap, "mix.x_next", "x")),
    Mistake("wiring", "mix post_gate", "the sublayer's output y is not added to the streams", edit(do.swap, "mix.x_next", "mixed")),
    Mistake("wiring", "mix residual", "the old streams are dropped: only h_post · y is left", edit(do.swap, "mix.x_next", "written")),
    Mistake("wiring", "mix residual", "the streams are passed on as they are, and h_res is not applied", edit(do.swap, "mixed", "x"), applies=_mixes_streams),
    Mistake("wiring", "mix post_gate", "y is added to every stream, and h_post is not applied", edit(do.fill, "mix.h_post", 1.0)),
    Mistake("wiring", "mix post_gate residual", "y is added to every stream as in a plain residual, with no h_post or h_res", both(edit(do.fill, "mix.h_post", 1.0), edit(do.swap, "mixed", "x"))),
    Mistake("wiring", "mix", "the post step is applied twice", edit(_mix_again, "mix.x_next")),
    Mistake("wiring", "mix", "the streams are mixed in place, so each reads the new values of those before it", edit(_mix_in_place, "mix.x_next"), applies=_mixes_streams),
    Mistake("wiring", "mix", _about({k: f"the streams are replaced by copies of {words}" for k, words in EXITS.items()}), edit(_collapse, "mix.x_next", *EXITS)),
    Mistake("missing_parameter", "mix", "the port behaves as if y_bias were 0 throughout: absent, or never loaded", edit(do.fill, "y_bias", 0.0)),
    Mistake("wiring", "mix", "the gradient of h_res is taken with x_next, and not with x", edit(do.swap, "mix.x", "x_next", of="saved"), applies=_mixes_streams),
    Mistake("wiring", "aggregate projection norm mix", "the port reads the old streams, from before the last post step, for {sites}", edit(do.swap, _READERS, "previous_x")),
    Mistake("wiring", "aggregate projection norm mix", "the port reads the streams before y is added, for {sites}", edit(do.swap, _READERS, "mixed"), applies=lambda v: "previous_x" in sites_of(v)),

    # The relatives.
    Mistake("norm_divisor", "norm", "one norm is taken over all streams; each should have its own", edit(_mean_of_streams, "stream_squares")),
    Mistake("norm_weight", "norm", "norm_weight is applied as it is; it should be 1 + norm_weight", edit(do.swap, "gain", "norm_weight")),
    Mistake("norm_weight", "norm", "norm_weight is ignored", edit(do.fill, "gain", 1.0)),
    Mistake("norm_weight", "scores norm", "norm_weight is ignored", edit(do.fill, "norm_weight", 1.0)),
    Mistake("norm_weight", "scores norm", "norm_weight is applied as 1 + norm_weight", edit(do.shift, "norm_weight", 1.0)),
    Mistake("missing_division", "pre_gate", "down @ v is not divided by n", edit(_times_n, "z_low")),
    Mistake("missing_division", "post_gate", "inject @ v is not divided by n", edit(_times_n, "post_gate.z_post"), applies=lambda v: "inject" in v.op.inputs),
    Mistake("missing_division", "aggregate", "u is the sum over the streams, and not their mean", edit(_times_n, "gated")),
    Mistake("wiring", "aggregate", "the gates multiply the raw streams, and not the normalised ones", edit(_raw_streams, "aggregate.v")),
    Mistake("wiring", "aggregate", _about({True: "the normalised states are mixed, and not the raw ones", False: "the raw states are mixed, and not the normalised ones"}),
            settings(mix_normed=(True, False)), applies=lambda v: "mix_normed" in v.op.options),
    Mistake("wiring", "scores norm", "the scores are taken of the raw states, and not of the normalised ones", edit(do.swap, "scores.normed", "x")),
    Mistake("temperature", "scores", "the scores are divided by the root of C", edit(_over_root_of_width, "dots")),
    Mistake("temperature", "scores", "the scores are multiplied by {value:g}; it should be {right.score_scale:g}", settings(score_scale=FITTED), (0.01, 0.1, *FACTORS), [0.5]),
    Mistake("transposed", "coefficients", "h_res is returned transposed", edit(do.transpose, "coefficients.h_res")),
    Mistake("unconstrained", "coefficients", "the tanh is left out", edit(do.swap, "tanh", "dots")),

    # The simplex.
    Mistake("softmax", "simplex", "the port computes the method {value!r}, not {right.method!r}", settings(method=["softmax"])),
    Mistake("method", "simplex", "the port computes the method {value!r}, not {right.method!r}",
            lambda v: settings(method=[m for m in IDENTITY_METHODS if m != "softmax"] if v.op.has(FLOORED_SIMPLEX) else ["euclidean"])),
    Mistake("epsilon", "simplex", "epsilon {value:g}; it should be epsilon {right.epsilon:g}", settings(epsilon=FITTED), (0, 1e-3, 0.05, 0.1, 0.2, 0.5, 1), [0, 0.1], lambda v: v.op.has(FLOORED_SIMPLEX)),
    Mistake("temperature", "simplex", "the logits are divided by a temperature {value:g}; it should be temperature {right.temperature:g}",
            settings(temperature=FITTED), (1e-3, 0.05, 0.1, 0.5, 1, 2, 10, 1e3), lambda v: [v.temperature / 2]),
]

# The rows from here on that have no steps can lie anywhere, and their steps are found by experiment.
_ALL_COEFFICIENTS = " ".join(COEFFICIENTS)
# From the roundings that would declare it to the groups of sites that a port rounds together.
_ROUNDED_TOGETHER = {
    "weight": "weight",
    "parameters": "weight bias scale, bias scale, bias, scale",
    "normalised": "normalised, normalised 1/r, 1/r",
    "normalised weight": "normalised weight",
    "normalised weight logits": "normalised weight mixes",
    "weight logits": "weight dots",
    "logits": "dots, mixes, logits, mixes logits, mixes scaled logits",
    "normalised parameters logits": "normalised weight bias scale mixes scaled logits",
    "coefficients": f"{_ALL_COEFFICIENTS}, h_post h_res, h_res, h_post, h_pre previous_pre, mixed written, h_post h_res mixed written, {_ALL_COEFFICIENTS} mixed written",
    "": "output.u output.out output.x_next, x y, squared, squares, dots squares",
}
_ROUNDINGS = [
    Mistake("low_precision", "aggregate projection norm mix", "the port reads x_next before it is rounded to {right.precision.dtype}, for {sites}",
            [(Edit(do.swap, readers, "x_next"),) for readers in SEAM_READERS if readers],
            applies=lambda v: "previous_x" in sites_of(v) and _has_16_bits(v) and "seam" not in v.precision.rounding, declaration="seam"),
    *(Mistake("low_precision", "", "the port rounds {sites} to {value}", edit(do.round_to, sites, *HALF_TYPES), declaration=declaration)
      for declaration, sites in _ROUNDED_TOGETHER.items()),
    Mistake("low_precision", "", "the port rounds {sites} to {value}",
            edit(do.round_to, "dots, mixes, logits, weight bias scale, weight, h_pre h_post h_res, mix.x_next, mix.x aggregate.x projection.x", *HALF_TYPES, of="gradient")),
    *(Mistake("low_precision", "projection norm", f"the projection's operands are {how} to TF32", edit(action, "x_for_dots weight, x_for_dots x_for_squares weight", "TF32"), declaration="tf32")
      for how, action in (("truncated", do.truncate_to), ("rounded", do.round_to))),
    Mistake("low_precision", "pre_gate post_gate", "small gates have lost their digits, as ½·tanh(z/2) + ½ makes them", edit(do.quantise, "sigmoid", 2.0**-25),
            applies=lambda v: v.precision.compute_type == "float32", declaration="tanh_sigmoid"),
]

_LOGITS = "z_res, z_pre z_post, z_pre z_post z_res, z_pre, z_post, mixes, simplex.logits"
_WEIGHTS = f"{_ALL_COEFFICIENTS}, {', '.join(COEFFICIENTS)}"
_STREAMS = "input.x input.y, output.u output.out output.x_next, input.x, input.y, output.u, output.x_next"
_GRADIENTS = "output.u output.out output.x_next output.h_pre output.h_post output.h_res output.weights, output.u output.out output.x_next, input.x input.y input.logits"
_LIMITS = [
    Mistake("clamp", "", "the port clamps {sites} to ±{value:g}", edit(do.clamp, _LOGITS), LIMITS, [30]),
    Mistake("clamp", "", "the port clamps {sites} to ±{value:g}", edit(do.clamp, _STREAMS) + edit(do.clamp, _GRADIENTS, of="gradient"), LIMITS, [65504]),
    Mistake("clamp", "", "the port limits {sites} to at most {value:g}", edit(do.cap, f"{_LOGITS}, {_WEIGHTS}"), LIMITS),
    Mistake("clamp", "", "the port raises {sites} to at least −{value:g}", edit(do.floor_below_zero, _LOGITS), LIMITS),
    Mistake("clamp", "", "the port raises {sites} to at least {value:g}", edit(do.floor, _WEIGHTS), LIMITS),
    Mistake("clamp", "", "the port flushes {sites} to 0 below {value:g}", edit(do.flush, f"{_WEIGHTS}, {_STREAMS}") + edit(do.flush, _GRADIENTS, of="gradient"), LIMITS),
    Mistake("clamp", "", "the port takes {sites} for 0 below {value:g}, and where negative", edit(do.cut_off, _WEIGHTS), LIMITS),
]

# These have no name, but they say more than "wrong": which term is off, and by how much.
_TERMS = "dots, mixes, z_pre, z_post, z_res, read_weights, mix.h_post, applied, aggregate.x, projection.x, mix.x, mix.y, weight, bias, scale"
_FACTORS = [
    Mistake("unknown", "", "{sites} is {value:g} times what it should be", edit(do.scale, "mixes, z_pre, z_post, residual.h_res, aggregate.u, mixed, written, mix.x_next"), FACTORS),
    Mistake("unknown", "", "{sites} is {value:g} times what it should be", edit(do.scale, _TERMS, of="gradient"), (0, *FACTORS)),
    Mistake("unknown", "logits norm", "the backward pass reads {value} in place of {sites}", edit(do.swap, "logits.mixes", "dots", "logits", of="saved")),
]
# fmt: on

MISTAKES = [*_FORMULAS, *_ROUNDINGS, *_LIMITS, *_FACTORS]


def mistakes_of(variant: Variant) -> list[Mistake]:
    """The mistakes that a port of this variant could make."""
    return [mistake for mistake in MISTAKES if forms_of(mistake, variant)]


def _parts_of(variant: Variant) -> list[tuple[str, ...]]:
    """The groups of the parts pre, post and res for which a parameter may be missing."""
    present = variant.layout(1).parts
    return [group for group in dict.fromkeys((present, *_SOME_PARTS)) if set(group) <= set(present)]
