"""The mistakes that only a whole model can make or show, as rows like `diagnose.mistakes` has.

They have no number to fit, so `causes` can try each quickly on one token.
"""

import functools
from collections.abc import Iterator
from itertools import product

import numpy as np

from mhc_np.conventions import head_convention
from mhc_np.verify.bounds.quantised import INT4, INT8, QUANTISERS, Quantiser
from mhc_np.verify.bounds.roundings import GGML_ACTIVATIONS, ggml_types, schemes_of
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.diagnose.forms import Form, Mistake, Words, both, edit, settings
from mhc_np.verify.diagnose.mistakes import EXITS, MISTAKES, fix_weights, is_exit
from mhc_np.verify.model.borrowing import TensorRef, borrow
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import edits as do
from mhc_np.verify.spec.edits import Edit
from mhc_np.verify.spec.evaluation import Evaluation
from mhc_np.verify.spec.operations import PARAMETERS
from mhc_np.verify.spec.steps import gate
from mhc_np.verify.spec.variant import Variant

OTHER_LAYER = "<other layer>"  # stands in a message for the layer from which the last edit borrows
_HEAD = tuple(TensorRef(f"head_{name}") for name in PARAMETERS)
_WHOLE_ROW = 2**62  # a block size that no row exceeds


def _is_layer(variant: Variant) -> bool:
    return not is_exit(variant)


def _has_no_lag(variant: Variant) -> bool:
    return _is_layer(variant) and not variant.has_lag


def _has_float_weight(variant: Variant) -> bool:
    return "float" in (variant.precision.weight_type or "float32")


def _borrowing(distance: int, *names: str) -> Form:
    """The form in which these tensors come from the layer at that distance."""
    return tuple(Edit(borrow, (name,), TensorRef(name, distance)) for name in names)


def _naming_sites(words: str, for_all_three: str) -> Words:
    """Words into which go the names of the form's sites, or `for_all_three` if it has three."""

    def describe(form: Form, found: Variant, right: Variant) -> str:
        names = [site for edit in form for site in edit.sites]
        return words.format(for_all_three if len(names) == 3 else in_words(names))

    return describe


def _naming_exit(words: str) -> Words:
    """Words into which goes the description of the form's kind of exit."""
    return lambda form, found, right: words.format(EXITS[form[-1].value])


# Parameters that were never loaded. A random initial weight cannot be replayed.

_UNLOADED = {
    Edit(do.fill, ("weight",), 0.0): "the scale or the weight were 0",  # none can tell which
    Edit(do.fill, ("bias",), 0.0): "the bias were 0",
    Edit(borrow, ("bias",), TensorRef("initial_bias")): "the bias were that of init_params",
    Edit(do.fill, ("scale",), 1.0): "the scale were 1",
    Edit(do.fill, ("scale",), 0.01): "the scale were 0.01",
}


def _unloaded_forms() -> list[Form]:
    """Each combination of parameters that have default values, with the fewest first."""
    choices = ([None, *(e for e in _UNLOADED if e.sites == (name,))] for name in PARAMETERS)
    forms = [
        tuple(filter(None, (weight, bias, scale)))
        for weight, bias, scale in product(*choices)
        if not (weight and scale)  # no weight, nothing to scale
    ]
    return sorted(filter(None, forms), key=len)


def _unloaded_words(form: Form, found: Variant, right: Variant) -> str:
    return f"it behaves as if {in_words([_UNLOADED[e] for e in form])}: absent, or never loaded"


# Actions.


def _through_head(e: Evaluation, x_next: Node, head: tuple[TensorRef, ...]) -> Node:
    """Collapse the streams as the exit does, and copy the result into each."""
    tape, n, convention = e.tape, e.layout.n, head_convention(e.convention)
    weight, bias, scale = (ref.node(e) for ref in head)
    eps = convention.norm_eps
    inside, outside = (eps, 0) if convention.norm_eps_inside else (0, eps)
    streams = tape.may_round(x_next)
    v = tape.reshape(streams, e.tokens, n * e.width)
    mean_square = tape.scale(tape.sum_of_squares(v), 1 / (n * e.width))
    inverse = tape.apply(mean_square, lambda m: 1 / (np.sqrt(m + inside) + outside), np.zeros_like)
    mixes = tape.multiply(tape.matmul(v, tape.transpose(weight)), inverse)
    pre = gate(e, tape.add(tape.multiply(mixes, scale), bias), 1, convention.pre_eps)
    mixture = tape.scale(tape.reshape(pre, e.tokens, 1, n), np.ones((n, 1)))
    return tape.matmul(mixture, streams)


def _times(e: Evaluation, u: Node, weight: TensorRef) -> Node:
    """Multiply u by the weight of the norm that follows it."""
    return e.tape.multiply(e.tape.may_round(u), e.tape.may_round(weight.node(e)))


# Quantisation.


def _as_ggml(type_name: str) -> Mistake:
    """The mistake of rounding v / r to this type, as llama.cpp does, without declaring it."""

    def applies(variant: Variant) -> bool:
        # Any engine may round to 16 bits, so only a GGUF file's type points at llama.cpp.
        is_informative = type_name in QUANTISERS or variant.precision.weight_type is not None
        is_possible = type_name in ggml_types(variant.precision)
        return is_informative and is_possible and "ggml" not in variant.precision.rounding

    words = f"the port rounds v / r to {type_name}, as llama.cpp does to suit the weight's type"
    forms = edit(do.round_to, "normalised", *schemes_of(type_name))
    return Mistake(
        "low_precision", "projection norm", words, forms, applies=applies, declaration="ggml"
    )


def _quantised_weights() -> Iterator[Mistake]:
    """The mistakes of using a quantised form of the checkpoint's weight."""

    def row(what: str, forms: list[Form], declaration: str = "") -> Mistake:
        words = f"the port's weight is the checkpoint's, quantised to {what}"
        return Mistake(
            "low_precision",
            "projection",
            words,
            forms,
            applies=_has_float_weight,
            declaration=declaration,
        )

    for name, schemes in QUANTISERS.items():
        yield row(name, edit(do.round_to, "weight", *schemes), f"weight:{name}")
    weight, v = (edit(do.round_to, site, *QUANTISERS["q8_0"]) for site in ("weight", "normalised"))
    yield row("q8_0, and so is v / r, as in llama.cpp", both(weight, v), "weight:q8_0 ggml")
    yield row(
        "8 bits, with a scale for each row",
        edit(do.round_to, "weight", Quantiser(_WHOLE_ROW, INT8, 127)),
    )
    for size in (32, 64, 128):
        yield row(
            f"4 bits, with a scale for each {size}",
            edit(do.round_to, "weight", Quantiser(size, INT4, 7)),
        )


# fmt: off
# ruff: noqa: E501  (the table reads best with a row's name and words on one line)
# The likeliest come first, since on streams that are copies several may fit.
# A row is (name, steps, words, forms). In the sites of an `edit`, commas part the alternatives.
_ROWS = [
    Mistake("missing_parameter", "projection norm logits", _unloaded_words, _unloaded_forms()),
    *(row for row in MISTAKES if row.name == "head" or (row.name == "wiring" and row.steps.startswith("mix"))),
    Mistake("head", "aggregate pre_gate", "the streams are summed with the last layer's h_pre; the convention's exit is {right.convention.exit!r}",
            edit(borrow, "read_weights", TensorRef("h_pre", -1)), applies=lambda v: is_exit(v) and v.convention.exit != "last_pre"),
    Mistake("wiring", "mix", "the output y of the sublayer before is added, and not its own", [_borrowing(-1, "y")]),
    Mistake("wiring", "mix", "the sublayer is skipped: its input u is added in place of y", edit(borrow, "y", TensorRef("u"))),
    Mistake("wiring", "mix", "the streams go through the head and are copied afresh, as when each stage of a pipeline runs the model's exit and entry",
            edit(_through_head, "mix.x_next", _HEAD)),
    Mistake("wiring", "aggregate projection norm", "the port reads the old streams, from before the last layer's post step, for {sites}",
            edit(borrow, "x_for_dots x_for_squares aggregate.x, x_for_dots x_for_squares, aggregate.x", TensorRef("x", -1)), applies=_is_layer),
    Mistake("wiring", "aggregate", _naming_exit("the sublayer is fed {}, in place of u"), edit(fix_weights, "read_weights", *EXITS), applies=_has_no_lag),
    Mistake("pre_lag", "aggregate", "u is aggregated with the h_pre of the layer before; the convention has no lag",
            edit(borrow, "read_weights", TensorRef("h_pre", -1)), applies=_has_no_lag),
    Mistake("pre_lag", "aggregate", _naming_exit("the h_pre of the layer before is lost, as when a pipeline's stage hands on only the streams: u is {}"),
            edit(fix_weights, "read_weights", *EXITS), applies=lambda v: v.has_lag),
    Mistake("wiring", "", _naming_sites("it reuses the {} of the layer before, as when an MLP keeps the attention's", "coefficients"),
            [_borrowing(-1, *names.split()) for names in ("h_post", "h_res", "h_post h_res", "h_pre h_post h_res")], applies=_is_layer),
    *map(_as_ggml, GGML_ACTIVATIONS),
    *_quantised_weights(),
]
# fmt: on


@functools.lru_cache(4)
def usual_mistakes(depth: int, norm_eps: float) -> list[Mistake]:
    """The mistakes to try first, for a model of this depth whose sublayers' norms have this eps."""
    words = "it has been through the norm that follows it; save it as u_normed, or at the exit as out_normed"
    normed = both(
        settings(output_norm_eps=[norm_eps]),
        edit(_times, "output.u output.out", TensorRef("output_norm_weight")),
    )
    after_norm = Mistake(
        "output_norm",
        "output_norm aggregate",
        words,
        normed,
        applies=lambda v: v.output_norm_eps is None,
    )
    return [*_ROWS, after_norm, _other_parameters(depth, PARAMETERS)]


@functools.lru_cache(4)
def rare_mistakes(depth: int) -> list[Mistake]:
    """The mistakes of taking only some parameters from another layer.

    They have so many forms that they are tried only when all else has failed.
    """
    groups = [*((name,) for name in PARAMETERS), PARAMETERS[1:]]
    return [_other_parameters(depth, names) for names in groups]


def _other_parameters(depth: int, names: tuple[str, ...]) -> Mistake:
    """The mistake of using these parameters of another layer, with a form for each distance."""
    nearest_first = [sign * distance for distance in range(1, depth) for sign in (1, -1)]
    return Mistake(
        "wrong_parameters",
        "projection norm logits",
        _naming_sites(f"it matches the {{}} of {OTHER_LAYER}", "parameters"),
        [_borrowing(distance, *names) for distance in nearest_first],
        applies=_is_layer,
    )
