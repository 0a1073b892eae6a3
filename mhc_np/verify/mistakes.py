"""The table of mistakes that the verifier can replay. `forms` defines a row, `Mistake`.

The rows drive the search for functions, files and models, `audit`, and a test that plants each.
"""

from collections.abc import Callable, Mapping
from itertools import permutations, product
from typing import Any

import numpy as np

from mhc_np.conventions import entry_eps
from mhc_np.layout import PARTS
from mhc_np.ops.simplex import IDENTITY_METHODS
from mhc_np.verify import forms as do
from mhc_np.verify.bounds.formats import HALF_TYPES
from mhc_np.verify.forms import (
    COUNTS,
    EPS,
    FACTORS,
    LIMITS,
    Form,
    Mistake,
    Words,
    both,
    edit,
    settings,
)
from mhc_np.verify.report import in_words
from mhc_np.verify.spec.evaluation import COEFFICIENTS
from mhc_np.verify.spec.steps import FLOORED_SIMPLEX, MIX, RESIDUAL, SEAM, SINKHORN
from mhc_np.verify.spec.variant import SEAM_READERS, Edit, Variant, round_to, swap


def _runs_sinkhorn(variant: Variant) -> bool:
    return variant.runs_sinkhorn


def _has_square_logits(variant: Variant) -> bool:
    is_square = variant.convention.residual in ("sinkhorn", "unconstrained", "birkhoff")
    return variant.has_res_logits and (is_square or variant.op.has(SINKHORN))


def _mixes_streams(variant: Variant) -> bool:
    return variant.op.has(MIX) and variant.convention.residual != "identity"


def is_exit(variant: Variant) -> bool:
    """Whether the op is a model's exit, which collapses the streams into `out`."""
    return variant.op.forward_outputs == ("out",)


def about(by_value: Mapping[Any, str], sentence: str = "{}") -> Words:
    """Words that are looked up by the form's value, and put into the sentence."""
    return lambda form, right: sentence.format(by_value[form[-1].value])


def _about_parts(sentence: str) -> Words:
    """Words into which go the names of the parts that the form fills."""
    return lambda form, right: sentence.format(in_words(form[-1].value[0]))


def _fill_parts(site: str, value: float) -> Callable[[Variant], list[Form]]:
    """The forms that fill each group of the parts pre, post and res that a variant has."""

    def forms(variant: Variant) -> list[Form]:
        present = variant.layout(1).parts
        groups = [group for group in (present, *zip(PARTS), PARTS[:2]) if {*group} <= {*present}]
        return edit(do.fill_parts, site, *((group, value) for group in groups))

    return forms


def _truncations(variant: Variant) -> list[Form]:
    """The forms that truncate what an op returns in the streams' type, forward or backward."""
    op, dtype = variant.op, variant.precision.dtype
    outputs = " ".join(f"output.{name}" for name in op.forward_outputs if op.has_stream_type(name))
    inputs = " ".join(f"input.{name}" for name in op.forward_inputs if op.has_stream_type(name))
    return edit(do.truncate_to, outputs, dtype) + edit(do.truncate_to, inputs, dtype, of="gradient")


FITTED = (1,)  # the values of a setting whose number is still to be fitted
_UNLOADED = "the port behaves as if {sites} were {value:g} throughout: absent, or never loaded"
_SETTINGS = "the port matches {settings}"
_BLOCKS = 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
_LOST = [*product(("the last part", "the first part", "all but the first part"), (2, 3, 4, 8, 16))]
_LOST_BLOCKS = [*product(("the last block", "all but the first block"), _BLOCKS)]
_LOST_PART = (
    "with a token cut into {value[1]} parts, as by split-K, {value[0]} is lost from {sites}"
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
_CLAMPS = None, 3, 5, 8, 10, 12, 15, 16, 20, 25, 30, 40, 50, 60, 80, 100
_READERS = "x_for_dots x_for_squares aggregate.x, x_for_dots x_for_squares, aggregate.x, x_for_dots, x_for_squares"
_SINKHORN_EPS = settings(start=("softmax", "shift"), guard=("add", "max", "none"), eps=FITTED)
_SINKHORN_EPS += settings(start=("matrix_shift", "exp"), guard=("add", "max"), eps=FITTED)

# fmt: off
# ruff: noqa: E501  (the table reads best with a row's name and words on one line)
# A row is: Mistake(name, steps, words, forms, grid, usual, applies).
_FORMULAS = [
    # The projection and the norm.
    Mistake("norm_eps", "norm", "the norm matches {settings}", settings(norm_eps_inside=(True, False), norm_eps=FITTED), EPS, lambda v: [1e-5 if v.get("norm_eps") == 1e-6 else 1e-6]),
    Mistake("norm_divisor", "norm projection", "the squares are divided by {value}, and not by their number",
            edit(do.recount, "count", "1", "n·C − 1", "n·C + 1", *(f"n·C rounded up to {b}" for b in _BLOCKS[2:8]))),
    Mistake("norm_divisor", "norm projection logits", "the mean square is {value:g} times what it should be: the squares are divided by the wrong count",
            edit(do.scale, "mean_square"), (0.125, 0.25, 0.5, 1, 2, 4, 8), [4]),
    Mistake("norm_divisor", "projection norm", _LOST_PART, edit(do.drop, "x_for_squares", *_LOST)),
    Mistake("norm_divisor", "projection norm", _LOST_BLOCK, edit(do.drop, "x_for_squares", *_LOST_BLOCKS)),
    Mistake("wiring", "projection norm", _LOST_PART, edit(do.drop, "x_for_dots x_for_squares, x_for_dots", *_LOST)),
    Mistake("wiring", "projection norm", _LOST_BLOCK, edit(do.drop, "x_for_dots x_for_squares, x_for_dots", *_LOST_BLOCKS)),
    Mistake("tail", "projection norm", "in {value[0]}, the values after the last multiple of {value[1]} are lost from {sites}",
            edit(do.drop, "x_for_dots x_for_squares, x_for_dots, x_for_squares", *product(("each stream", "each token"), (4, *_BLOCKS[:8])))),
    Mistake("weight_layout", "projection", about(_WEIGHT_LAYOUTS, "the weight is read {}; it is (m, n·C), stream after stream"),
            edit(do.relayout, "weight", *_WEIGHT_LAYOUTS)),
    Mistake("norm_weight", "projection norm", "norm_weight is ignored", edit(do.fill, "norm_weight", 1.0)),
    Mistake("norm_weight", "projection norm", "norm_weight is applied as 1 + norm_weight", edit(do.shift, "norm_weight", 1.0)),
    Mistake("norm_weight", "projection norm", "norm_weight is applied before the squares are summed", edit(do.times_norm_weight, "x_for_squares"),
            applies=lambda v: "norm_weight" in v.op.inputs),
    Mistake("norm_gradient", "norm projection", "the backward pass treats the norm r as a constant", edit(do.scale, "1/r", 0, of="gradient")),
    Mistake("norm_gradient", "norm projection", "the norm's term of the gradient is {value:g} times what it should be", edit(do.scale, "1/r", of="gradient"), FACTORS),

    # The logits and the gates.
    Mistake("missing_parameter", "projection norm logits", _UNLOADED, edit(do.fill, "weight, weight bias", 0.0)),
    Mistake("missing_parameter", "logits projection norm", _UNLOADED, edit(do.fill, "scale", 0.0, 0.01)),
    Mistake("missing_parameter", "logits", _about_parts("no bias is added to the {} logits"), _fill_parts("bias", 0.0)),
    Mistake("missing_parameter", "logits", _about_parts("the {} logits are not scaled, as if their scale were 1"), _fill_parts("scale", 1.0)),
    Mistake("split_order", "logits projection pre_gate post_gate residual", "the parts of {sites} are read in the order {value}, and not pre, post, res",
            edit(do.reorder, "logits.mixes bias scale, logits.mixes bias, logits.mixes, bias, scale", *list(permutations(PARTS))[1:]),
            applies=lambda v: len(v.layout(1).parts) > 1),
    Mistake("pre_eps", "pre_gate aggregate", "h_pre matches {settings}", settings(pre_eps=FITTED), EPS, [0, 1e-6]),
    Mistake("pre_eps", "post_gate mix", "h_post matches {settings}", settings(post_eps=FITTED), EPS, [0, 1e-6]),
    Mistake("pre_scale", "pre_gate aggregate", "h_pre is {value:.8g}·sigmoid; it should have no factor", edit(do.scale, "pre_gate.sigmoid, pre_gate.h_pre"), FACTORS[1:], [2]),
    Mistake("post_scale", "post_gate mix", "h_post is {value:.8g}·sigmoid; the convention's factor is {right.convention.post_scale:g}", settings(post_scale=FITTED), FACTORS[1:], [1, 2]),
    Mistake("clamp", "pre_gate post_gate logits", _SETTINGS, settings(gate_clamp=_CLAMPS), applies=lambda v: v.get("gate_clamp")),
    Mistake("clamp", "residual logits", _SETTINGS, settings(res_clamp=_CLAMPS), applies=lambda v: v.get("res_clamp")),

    # The residual constraint.
    Mistake("transposed", "residual", "the matrix is returned transposed; it should be as the constraint left it", edit(do.transpose, "residual.h_res"), applies=lambda v: v.has_res_logits and "h_res" in map(v.op.made_as, v.op.forward_outputs)),
    Mistake("transposed", "residual logits", "the res logits are read column by column; they are stored row by row", edit(do.transpose, "z_res"), applies=_has_square_logits),
    Mistake("order", "residual", "Sinkhorn normalises {value}s first; the convention starts with {right.convention.first}s", settings(first=("row", "column")), applies=_runs_sinkhorn),
    Mistake("iterations", "residual", "the port matches {value} Sinkhorn iterations; the convention has {right.convention.iterations}",
            settings(iterations=FITTED), COUNTS, lambda v: [v.get("iterations") - 1 or 2], _runs_sinkhorn),
    Mistake("iterations", "residual", "Sinkhorn ends after {value} normalisations, in the middle of an iteration; the convention has {right.convention.iterations} whole ones",
            lambda v: settings(half_steps=[2 * v.get("iterations") + k for k in (-1, 1)]), applies=_runs_sinkhorn),
    Mistake("iterations", "residual", "the port matches {value} Sinkhorn iterations, and not their limit", settings(residual=["sinkhorn"], iterations=FITTED), COUNTS,
            applies=lambda v: v.has_res_logits and not v.runs_sinkhorn and v.get("residual") == "birkhoff"),
    Mistake("iterations", "residual", "the backward pass matches {value} Sinkhorn iterations; the convention has {right.convention.iterations}",
            settings("gradient", backward_iterations=FITTED), COUNTS, [1], _runs_sinkhorn),
    Mistake("implicit_gradient", "residual", "the port differentiates the iterations that ran, though its contract says that it differentiates their limit",
            settings("gradient", limit_solver=[None]), applies=lambda v: v.runs_sinkhorn and "implicit_gradient" in v.contract),
    Mistake("sinkhorn_eps", "residual", "Sinkhorn matches {settings}", _SINKHORN_EPS, EPS, lambda v: [0 if v.get("eps") else 1e-6], _runs_sinkhorn),
    Mistake("sinkhorn_eps", "residual", "the backward pass of the first softmax uses p + eps for p",
            settings("gradient", softmax_with_eps=[True]), applies=lambda v: v.runs_sinkhorn and entry_eps(v.convention)),
    Mistake("softmax", "residual", "Sinkhorn starts from a sigmoid of each logit, and not from a softmax", settings(sigmoid_start=[True]), applies=_runs_sinkhorn),
    Mistake("unconstrained", "residual", "h_res is computed as {value!r}; it should be {right.convention.residual!r}",
            lambda v: settings(residual=["sinkhorn" if v.get("residual") == "unconstrained" else "unconstrained"]), applies=lambda v: v.op.has(RESIDUAL) and _has_square_logits(v)),
    Mistake("temperature", "residual logits", "the res logits are divided by a temperature: the port matches {settings}",
            settings(temperature=FITTED), (0.05, 0.1, 0.5, np.log(2), 1, 1 / np.log(2), 2, 10), lambda v: [v.temperature / 2], lambda v: v.has_res_logits and v.get("residual") != "unconstrained"),
    Mistake("zero_gradient", "residual mix", "no gradient passes through the residual constraint", edit(do.scale, "residual.h_res", 0, of="gradient"), applies=lambda v: v.has_res_logits),
    Mistake("transposed", "residual mix", "{sites} is transposed", edit(do.transpose, "residual.h_res, z_res", of="gradient"), applies=_has_square_logits),

    # The aggregation and the output norm.
    Mistake("pre_lag", "aggregate", "u is aggregated with the layer's own h_pre; the convention uses previous_pre", settings(pre_lag=[False]), applies=lambda v: v.has_lag),
    Mistake("head", "aggregate pre_gate", about(EXITS, "the result is {}, which is not the convention's exit"),
            edit(do.fix_weights, "read_weights", *EXITS), applies=is_exit),
    Mistake("output_norm", "output_norm", "output_norm_weight is ignored", edit(do.fill, "output_norm_weight", 1.0)),
    Mistake("output_norm", "output_norm", "output_norm_weight is applied as 1 + output_norm_weight", edit(do.shift, "output_norm_weight", 1.0)),
    Mistake("output_norm", "output_norm", "the output norm is skipped", settings(output_norm_eps=[None]), applies=lambda v: v.output_norm_eps is not None),
    Mistake("output_norm", "output_norm", "the output norm divides its squares by {value}, and not by C", edit(do.recount, "u_count", "1", "n·C")),
    Mistake("output_norm", "output_norm", "the output norm has eps {value:g}, and not {right.output_norm_eps:g}", settings(output_norm_eps=FITTED), EPS, applies=lambda v: v.output_norm_eps is not None),
    Mistake("output_norm", "output_norm", "the output norm's result is {value:g} times what it should be", edit(do.scale, "output_norm.u"), FACTORS, [2]),
    Mistake("output_norm", "output_norm", "the output norm's own term of the gradient is {value:g} times what it should be", edit(do.scale, "u_mean_square", of="gradient"), (0, *FACTORS), [0]),
    Mistake("output_norm", "output_norm aggregate", "the result has been through an RMS norm with eps {value:g}; if that is meant, give the option output_norm_eps",
            settings(output_norm_eps=(1e-6, 1e-5, 1e-20)), applies=lambda v: v.output_norm_eps is None),

    # The mixing.
    Mistake("transposed", "mix residual", about({True: "the streams are mixed by the transpose of h_res; the convention uses h_res itself", False: "the streams are mixed by h_res itself; the convention uses the transpose of h_res"}),
            settings(transpose=(False, True)), applies=_mixes_streams),
    Mistake("transposed", "mix residual", "the gradient of h_res is transposed", edit(do.transpose, "applied", of="gradient"), applies=_mixes_streams),
    Mistake("transposed", "mix", "the gradient of x is mixed by the transpose of the right matrix", edit(do.transpose, "applied", of="saved"), applies=_mixes_streams),
    Mistake("wiring", "mix post_gate residual", "the post step is skipped: the streams leave as they entered", edit(swap, "mix.x_next", "x")),
    Mistake("wiring", "mix post_gate", "the sublayer's output y is not added to the streams", edit(swap, "mix.x_next", "mixed")),
    Mistake("wiring", "mix residual", "the old streams are dropped: only h_post · y is left", edit(swap, "mix.x_next", "written")),
    Mistake("wiring", "mix residual", "the streams are passed on as they are, and h_res is not applied", edit(swap, "mixed", "x"), applies=_mixes_streams),
    Mistake("wiring", "mix post_gate", "y is added to every stream, and h_post is not applied", edit(do.fill, "mix.h_post", 1.0)),
    Mistake("wiring", "mix post_gate residual", "y is added to every stream as in a plain residual, with no h_post or h_res", both(edit(do.fill, "mix.h_post", 1.0), edit(swap, "mixed", "x"))),
    Mistake("wiring", "mix", "the post step is applied twice", edit(do.mix_again, "mix.x_next")),
    Mistake("wiring", "mix", "the streams are mixed in place, so each reads the new values of those before it", edit(do.mix_in_place, "mix.x_next"), applies=_mixes_streams),
    Mistake("wiring", "mix", about(EXITS, "the streams are replaced by copies of {}"), edit(do.collapse, "mix.x_next", *EXITS)),
    Mistake("missing_parameter", "mix", _UNLOADED, edit(do.fill, "y_bias", 0.0)),
    Mistake("wiring", "mix", "the gradient of h_res is taken with x_next, and not with x", edit(swap, "mix.x", "x_next", of="saved"), applies=_mixes_streams),
    Mistake("wiring", "aggregate projection norm mix", "the port reads the old streams, from before the last post step, for {sites}", edit(swap, _READERS, "previous_x")),
    Mistake("wiring", "aggregate projection norm mix", "the port reads the streams before y is added, for {sites}", edit(swap, _READERS, "mixed"), applies=lambda v: v.op.has(SEAM)),

    # The relatives.
    Mistake("norm_divisor", "norm", "one norm is taken over all streams; each should have its own", edit(do.mean_of_streams, "stream_squares")),
    Mistake("norm_weight", "norm", "norm_weight is applied as it is; it should be 1 + norm_weight", edit(swap, "gain", "norm_weight")),
    Mistake("norm_weight", "norm", "norm_weight is ignored", edit(do.fill, "gain", 1.0)),
    Mistake("norm_weight", "scores norm", "norm_weight is ignored", edit(do.fill, "norm_weight", 1.0)),
    Mistake("norm_weight", "scores norm", "norm_weight is applied as 1 + norm_weight", edit(do.shift, "norm_weight", 1.0)),
    Mistake("missing_division", "pre_gate", "down @ v is not divided by n", edit(do.times_n, "z_low")),
    Mistake("missing_division", "post_gate", "inject @ v is not divided by n", edit(do.times_n, "post_gate.z_post"), applies=lambda v: "inject" in v.op.inputs),
    Mistake("missing_division", "aggregate", "u is the sum over the streams, and not their mean", edit(do.times_n, "gated")),
    Mistake("wiring", "aggregate", "the gates multiply the raw streams, and not the normalised ones", edit(do.raw_streams, "aggregate.v")),
    Mistake("wiring", "aggregate", _SETTINGS, settings(mix_normed=(True, False)), applies=lambda v: "mix_normed" in v.op.options),
    Mistake("wiring", "scores norm", "the scores are taken of the raw states, and not of the normalised ones", edit(swap, "scores.normed", "x")),
    Mistake("temperature", "scores", "the scores are divided by the root of C", edit(do.over_root_of_width, "dots")),
    Mistake("temperature", "scores", "the scores are multiplied by {value:g}; it should be {right.score_scale:g}", settings(score_scale=FITTED), (0.01, 0.1, *FACTORS), [0.5]),
    Mistake("transposed", "coefficients", "h_res is returned transposed", edit(do.transpose, "coefficients.h_res")),
    Mistake("unconstrained", "coefficients", "the tanh is left out", edit(swap, "tanh", "dots")),

    # The simplex.
    Mistake("softmax", "simplex", _SETTINGS, settings(method=["softmax"])),
    Mistake("method", "simplex", _SETTINGS,
            lambda v: settings(method=[m for m in IDENTITY_METHODS if m != "softmax"] if v.op.has(FLOORED_SIMPLEX) else ["euclidean"])),
    Mistake("epsilon", "simplex", _SETTINGS, settings(epsilon=FITTED), (0, 1e-3, 0.05, 0.1, 0.2, 0.5, 1), [0, 0.1], lambda v: v.op.has(FLOORED_SIMPLEX)),
    Mistake("temperature", "simplex", _SETTINGS, settings(temperature=FITTED), (1e-3, 0.05, 0.1, 0.5, 1, 2, 10, 1e3), lambda v: [v.temperature / 2]),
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
    "": "x y, squared, squares, dots squares",
}
_ROUNDINGS = [
    Mistake("low_precision", "aggregate projection norm mix", "the port reads x_next before it is rounded to {right.precision.dtype}, for {sites}",
            [(Edit(swap, readers, "x_next"),) for readers in SEAM_READERS if readers],
            applies=lambda v: v.op.has(SEAM) and v.precision.has_16_bits and "seam" not in v.precision.rounding, declaration="seam"),
    *(Mistake("low_precision", "", "the port rounds {sites} to {value}", edit(round_to, sites, *HALF_TYPES), declaration=declaration)
      for declaration, sites in _ROUNDED_TOGETHER.items()),
    Mistake("low_precision", "", "the port rounds {sites} to {value}; if the streams have that type, give it as the dtype", edit(round_to, "output.u output.out output.x_next", *HALF_TYPES)),
    Mistake("low_precision", "", "the port truncates its results to {value}, in place of rounding them", _truncations, applies=lambda v: v.precision.has_16_bits, declaration="truncate"),
    Mistake("low_precision", "", "the port rounds {sites} to {value}",
            edit(round_to, "dots, mixes, logits, weight bias scale, weight, h_pre h_post h_res, mix.x_next, mix.x aggregate.x projection.x", *HALF_TYPES, of="gradient")),
    *(Mistake("low_precision", "projection norm", f"the projection's operands are {how} to TF32", edit(action, "x_for_dots weight, x_for_dots x_for_squares weight", "TF32"), declaration="tf32")
      for how, action in (("truncated", do.truncate_to), ("rounded", round_to))),
    Mistake("low_precision", "pre_gate post_gate", "small gates have lost their digits, as ½·tanh(z/2) + ½ makes them", edit(do.quantise, "sigmoid", 2.0**-25),
            applies=lambda v: v.precision.compute_type == "float32", declaration="tanh_sigmoid"),
]

_LOGITS = "z_res, z_pre z_post, z_pre z_post z_res, z_pre, z_post, mixes, simplex.logits"
_WEIGHTS = f"{_ALL_COEFFICIENTS}, {', '.join(COEFFICIENTS)}"
_STREAMS = "input.x input.y, output.u output.out output.x_next, input.x, input.y, output.u, output.x_next"
_GRADIENTS = "output.u output.out output.x_next output.h_pre output.h_post output.h_res output.weights, output.u output.out output.x_next, input.x input.y input.logits"
_LIMITS = [
    Mistake("clamp", "", "the port clamps {sites} to ±{value:g}", edit(do.clip, _LOGITS), LIMITS, [30]),
    Mistake("clamp", "", "the port clamps {sites} to ±{value:g}", edit(do.clip, _STREAMS) + edit(do.clip, _GRADIENTS, of="gradient"), LIMITS, [65504]),
    Mistake("clamp", "", "the port limits {sites} to at most {value:g}", edit(do.cap, f"{_LOGITS}, {_WEIGHTS}"), LIMITS),
    Mistake("clamp", "", "the port raises {sites} to at least −{value:g}", edit(do.floor_below_zero, _LOGITS), LIMITS),
    Mistake("clamp", "", "the port raises {sites} to at least {value:g}", edit(do.floor, _WEIGHTS), LIMITS),
    Mistake("clamp", "", "the port flushes {sites} to 0 below {value:g}", edit(do.flush, f"{_WEIGHTS}, {_STREAMS}") + edit(do.flush, _GRADIENTS, of="gradient"), LIMITS),
    Mistake("clamp", "", "the port takes {sites} for 0 below {value:g}, and where negative", edit(do.cut_off, _WEIGHTS), LIMITS),
]

# A run that could not have shown one of these is blind to it. The words say what would show it.
_ANY_STREAMS, _DISTINCT_STREAMS = "tokens that are not 0", "streams that differ from each other, and an h_res far from the identity"
_OUTPUTS = "output.u output.out output.x_next output.h_pre output.h_post output.h_res output.weights output.dots output.squares output.next_post output.next_res"
GROSS_MISTAKES = [
    Mistake("wiring", "mix", _DISTINCT_STREAMS, edit(swap, "mixed", "x"), applies=_mixes_streams),
    Mistake("transposed", "mix", _DISTINCT_STREAMS, lambda v: settings(transpose=[not v.get("transpose")]), applies=_mixes_streams),
    Mistake("transposed", "residual", "res logits that are not symmetric", edit(do.transpose, "residual.h_res"), applies=lambda v: v.has_res_logits),
    Mistake("iterations", "residual", "res logits that are spread over several units", settings(iterations=[1]), applies=_runs_sinkhorn),
    Mistake("wiring", "aggregate", "streams that differ from each other, with unequal weights", edit(do.fix_weights, "read_weights", "mean") + edit(do.fill, "query", 0.0), applies=lambda v: v.op.is_head or not is_exit(v)),
    Mistake("missing_parameter", "projection", "a weight, scales and tokens that are not 0", edit(do.fill, "weight", 0.0), applies=lambda v: "bias" in v.op.inputs),
    Mistake("pre_scale", "", _ANY_STREAMS, edit(do.scale, "h_pre previous_pre gates", 2)),
    Mistake("post_scale", "", "a y that is not small beside the streams", edit(do.scale, "h_post", 0.5)),
    Mistake("temperature", "simplex", "logits that differ, by less than the temperature", lambda v: settings(temperature=[v.temperature / 2])),
    Mistake("zero_gradient", "residual", "random upstream gradients", edit(do.scale, "residual.h_res", 0, of="gradient"), applies=lambda v: v.has_res_logits),
    Mistake("zero_gradient", "", "random upstream gradients", edit(do.scale, _OUTPUTS, 0, of="gradient")),
    Mistake("wiring", "", _ANY_STREAMS, edit(do.fill, _OUTPUTS, 0.0), applies=lambda v: not v.op.is_backward),
]
# fmt: on

MISTAKES = [*_FORMULAS, *_ROUNDINGS, *_LIMITS]
