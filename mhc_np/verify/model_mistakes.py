"""The faults that only a whole model can have or show: further mistakes, a scope and finders."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.ops.initial import init_params
from mhc_np.verify import forms as do
from mhc_np.verify.bounds.arithmetic import Bounded
from mhc_np.verify.bounds.formats import INT4, INT8, QUANTISERS, Quantiser, ggml_types, schemes_of
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.dumps import Scan
from mhc_np.verify.forms import Form, Mistake, both, edit, settings
from mhc_np.verify.judge import Observation, take_rows
from mhc_np.verify.mistakes import EXITS, MISTAKES, about, is_exit
from mhc_np.verify.recording import Recording
from mhc_np.verify.report import Fault, in_words, list_numbers
from mhc_np.verify.spec.evaluation import Evaluation, evaluate
from mhc_np.verify.spec.operations import PARAMETERS, is_gradient
from mhc_np.verify.spec.variant import Edit, Variant, placements, round_to
from mhc_np.verify.trace import Tokens
from mhc_np.verify.traced_model import LAYER_COEFFICIENTS, TracedModel, masked

_RANKS = 2, 3, 4, 8  # the counts of ranks over which the tokens may have been split
_MOST_CALLS = 16  # in a trace with more calls, no single call is tried as a share
_WHOLE_ROW = 2**62  # a block size that no row exceeds
# From the tokens' positions and the length of a sequence, to the tokens whose values they get.
_OTHER_TOKENS: dict[str, Callable[[Array, int], Array]] = {
    "the first token's": lambda at, length: 0 * at,
    "the first sequence's": lambda at, length: at % length,
    "its sequence's first token's": lambda at, length: at - at % length,
    "the previous token's": lambda at, length: at - (at % length > 0),
}
# The sites at which a layer may read other streams than it should, and the steps that they are in.
_PROJECTING = "x_for_dots x_for_squares"
_READERS = {
    "mix.x": "mix",
    "aggregate.x": "aggregate",
    _PROJECTING: "projection norm",
    f"{_PROJECTING} aggregate.x": "aggregate projection norm",
    f"{_PROJECTING} aggregate.x mix.x": "mix aggregate projection norm",
}


class Loan(NamedTuple):
    """Refers to the tensor `name` of the layer that lies `distance` layers further on.

    With `whose`, a key of `_OTHER_TOKENS`, each token gets another token's.
    """

    model: TracedModel
    name: str
    distance: int = 0
    whose: str = ""

    def fetch(self, e: Evaluation) -> Bounded | None:
        """The tensor for the evaluation's tokens, from the trace or the checkpoint, if known."""
        model, name, at = self.model, self.name, e.arrays["position"].astype(int)
        at = _OTHER_TOKENS[self.whose](at, model.tokens.length) if self.whose else at
        k, value = int(e.arrays["layer"][0]) + self.distance, None
        if name in LAYER_COEFFICIENTS:
            is_known = k in model.trace.layers or (name, k) == ("h_pre", -1)
            is_known &= not (model.is_gated and name == "h_pre")  # Qwen4 has other gates
            # Some tokens lend to themselves, so the port's own values would explain any error.
            return model.coefficient(k, name, at, is_right=bool(self.whose)) if is_known else None
        if name in ("x", "y", "u"):
            value = model.tokens.rows(model.key(k, name), at) if model.has(k, name) else None
        elif name == "output_norm_weight":
            value = np.ones(model.width) if (weight := model.norm_weight(k)) is None else weight
        elif 0 <= k < model.depth and name == "initial_bias":
            value = init_params(model.n, 1, layer_index=k, convention=model.convention).bias
        elif 0 <= k < model.depth:
            value = model.parameters(k).get(name)
        return None if value is None else Bounded(value)


def _borrow(e: Evaluation, node: Node, loan: Loan) -> Node:
    """Use the loan's tensor in this one's place. If that is not known, nothing can match."""
    value, error = loan.fetch(e) or (np.full(node.shape, np.nan), None)
    borrowed = e.tape.constant(value)
    return e.tape.widen_bound(borrowed, error) if np.any(error) else borrowed


def _times(e: Evaluation, u: Node, loan: Loan) -> Node:
    return e.tape.multiply(e.tape.may_round(u), e.tape.may_round(_borrow(e, u, loan)))


def _with_axes_swapped(e: Evaluation, x: Node, how: str) -> Node:
    """Take memory that is laid out (n, C) for (C, n), when it is "read" or "written"."""
    tape, (tokens, n, width) = e.tape, x.shape
    stored = tape.reshape(x, tokens, width, n) if how == "read" else x
    return tape.reshape(tape.transpose(stored), *x.shape)


def _sums_on_the_diagonal(e: Evaluation, matrix: Node, axis: int) -> Node:
    ones = e.tape.constant(np.ones(matrix.shape))
    sums = e.tape.matmul(matrix, ones) if axis == -1 else e.tape.matmul(ones, matrix)
    return e.tape.scale(sums, np.eye(e.layout.n))


def _through_head(e: Evaluation, x_next: Node, model: TracedModel) -> Node:
    """Collapse the streams as the exit does, and copy the result into each."""
    inputs = {"x": x_next.value, **model.parameters(model.depth)}
    head = Evaluation(model.variant(model.depth, "head"), inputs, e.tape.with_bounds)
    head["x"] = e.tape.may_round(x_next)
    return e.tape.for_each_stream(Node(head.results(["out"])["out"]), e.layout.n)


def _other_layer(form: Form, right: Variant) -> str:
    what = in_words([change.value.name for change in form])
    distance = form[0].value.distance
    return f"it matches the {what} of the layer {abs(distance)} {'after' if distance > 0 else 'before'} it"


def _is_forward(variant: Variant) -> bool:
    """A borrowed tensor has no gradient, so in a backward op it would imitate a detached one."""
    return not variant.op.is_backward


def _has_float_weight(variant: Variant) -> bool:
    return "float" in (variant.precision.weight_type or "float32")


def _rounds_as_ggml(variant: Variant) -> list[Form]:
    """Any engine may round to 16 bits, so only a GGUF file's type makes that llama.cpp's way."""
    if variant.precision.weight_type is not None:
        return [form for form in placements(variant.declaring(["ggml"])) if form]
    types = [name for name in ggml_types(variant.precision) if name in QUANTISERS]
    return edit(round_to, "normalised", *(s for t in types for s in schemes_of(t)))


def other_sources(model: TracedModel) -> list[Mistake]:
    """The mistakes of reading another tensor of the trace, or another layout, in place of x or y."""
    skipped = edit(_borrow, "y", Loan(model, "u"))
    rows = [("mix", "reads its own u in place of y: the sublayer is skipped", skipped)]
    for distance, layer in (-1, "the layer before"), (-2, "the layer two before"):
        x, y = (Loan(model, name, distance) for name in "xy")
        rows.append(("mix", f"adds the y of {layer}, and not its own", edit(_borrow, "y", y)))
        old = f"reads the old streams, which entered {layer}, for {{sites}}"
        rows += [(steps, old, edit(_borrow, sites, x)) for sites, steps in _READERS.items()]
    swapped = "the streams as (C, n), and not (n, C)"
    read = {steps: edit(_with_axes_swapped, sites, "read") for sites, steps in _READERS.items()}
    rows += [(steps, f"reads {swapped}, for {{sites}}", forms) for steps, forms in read.items()]
    written = edit(_with_axes_swapped, "mix.x_next", "written")
    rows.append(("mix", f"writes {swapped}", written))
    rows += [
        (steps, f"reads and writes {swapped}", both(forms, written))
        for steps, forms in read.items()
        if "mix" in steps
    ]
    wiring = functools.partial(Mistake, "wiring", applies=_is_forward)
    return [wiring(steps, f"the port {words}", forms) for steps, words, forms in rows]


def mistakes_of_model(model: TracedModel) -> list[Mistake]:
    """All the mistakes that this model could make. Its own come first."""

    def borrowing(names: str, distance: int = -1, whose: str = "") -> Form:
        return tuple(Edit(_borrow, (n,), Loan(model, n, distance, whose)) for n in names.split())

    def at(sites: str, name: str, distance: int = 0) -> list[Form]:
        return edit(_borrow, sites, Loan(model, name, distance))

    def quantised(what: str, forms: list[Form], declaration: str = "") -> Mistake:
        words = f"the port's weight is the checkpoint's, quantised to {what}"
        mistake = Mistake("low_precision", "projection", words, forms, applies=_has_float_weight)
        return replace(mistake, declaration=declaration)

    distances = [sign * distance for distance in range(1, model.depth) for sign in (1, -1)]
    q8_0 = [edit(round_to, site, *QUANTISERS["q8_0"]) for site in ("weight", "normalised")]
    # fmt: off
    # ruff: noqa: E501  (the table reads best with a row's name and words on one line)
    return [
        *(Mistake("wrong_parameters", "projection norm logits", _other_layer, [borrowing(names, d) for d in distances], applies=lambda v: not is_exit(v))
          for names in ("weight bias scale", "bias scale", *PARAMETERS)),
        Mistake("missing_parameter", "logits", "the port behaves as if the bias were that of init_params: never loaded", at("bias", "initial_bias")),
        Mistake("missing_parameter", "logits projection norm", "the port behaves as if the bias were 0 or that of init_params, and {sites} were {value:g}: never loaded",
                both(at("bias", "initial_bias") + edit(do.fill, "bias", 0.0), edit(do.fill, "scale", 0.0, 0.01, 1.0))),
        Mistake("head", "aggregate pre_gate", "the streams are summed with the last layer's h_pre; the convention's exit is {right.convention.exit!r}",
                at("read_weights", "h_pre", -1), applies=lambda v: is_exit(v) and v.convention.exit != "last_pre"),
        *other_sources(model),
        *(Mistake("wiring", "", f"each token gets {whose} {in_words(names.split())}", [borrowing(names, 0, whose)], applies=_is_forward)
          for whose in _OTHER_TOKENS for names in (*LAYER_COEFFICIENTS, "h_post h_res", "h_pre h_post h_res")),
        Mistake("wiring", "mix", "the mixing sums over the wrong axis: each stream is only scaled, by a sum of h_res", edit(_sums_on_the_diagonal, "applied", -1, -2)),
        Mistake("wiring", "mix", "the streams go through the head and are copied afresh, as when each stage of a pipeline runs the model's exit and entry",
                edit(_through_head, "mix.x_next", model), applies=lambda v: model.head is not None),
        Mistake("wiring", "aggregate", about(EXITS, "the sublayer is fed {}, in place of u"), edit(do.fix_weights, "read_weights", *EXITS), applies=lambda v: not (is_exit(v) or v.has_lag)),
        Mistake("pre_lag", "aggregate", "u is aggregated with the h_pre of the layer before; the convention has no lag", at("read_weights", "h_pre", -1), applies=lambda v: not (is_exit(v) or v.has_lag)),
        Mistake("pre_lag", "aggregate", about(EXITS, "the h_pre of the layer before is lost, as when a pipeline's stage hands on only the streams: u is {}"),
                edit(do.fix_weights, "read_weights", *EXITS), applies=lambda v: v.has_lag),
        *(Mistake("wiring", "", f"it reuses the {in_words(names.split())} of the layer before, as when an MLP keeps the attention's", [borrowing(names)], applies=lambda v: not is_exit(v))
          for names in ("h_post", "h_res", "h_post h_res", "h_pre h_post h_res")),
        Mistake("output_norm", "output_norm aggregate", "it has been through the norm that follows it; save it as u_normed, or at the exit as out_normed",
                both(settings(output_norm_eps=[model.norm_eps]), edit(_times, "output.u output.out", Loan(model, "output_norm_weight"))), applies=lambda v: v.output_norm_eps is None),
        Mistake("low_precision", "projection norm", "the port rounds v / r to suit the weight's type, as llama.cpp does", _rounds_as_ggml, declaration="ggml"),
        *(quantised(name, edit(round_to, "weight", *schemes), f"weight:{name}") for name, schemes in QUANTISERS.items()),
        quantised("q8_0, and so is v / r, as in llama.cpp", both(*q8_0), "weight:q8_0 ggml"),
        quantised("8 bits, with a scale for each row", edit(round_to, "weight", Quantiser(_WHOLE_ROW, INT8, 127))),
        quantised("4 bits, with a scale for each {value.size}", edit(round_to, "weight", *(Quantiser(size, INT4, 7) for size in (32, 64, 128)))),
        *MISTAKES,
    ]
    # fmt: on


def by_token(
    tokens: Tokens, inside: Sequence[Observation], outside: Sequence[Observation]
) -> str | None:
    """The scope of a model's fault: whole layers, or some calls or tokens in them.

    A layer has one observation of wrong tokens and one of right ones.
    """
    if {o.case for o in inside}.isdisjoint(o.case for o in outside):
        return ""
    ratios = [own > 1 for o in inside for own in o.ratios.values()]
    if not ratios or any(o in outside for o in inside):
        return None
    wrong, call = np.any(ratios, axis=0), tokens.call
    for length, words in (tokens.count, ""), (tokens.length, " of each sequence"):
        if length > 2 and (wrong == (np.arange(tokens.count) % length > 0)).all():
            return f"after the first token{words}, which is right"
    # Calls are named if some are right, and the others are wrong in most of their tokens.
    if call is not None and np.isin(call, call[wrong]).sum() < min(len(call), 2 * wrong.sum()):
        return f"in {list_numbers('call', np.unique(call[wrong]).tolist())}"
    return "" if wrong.all() else f"in {list_numbers('token', np.flatnonzero(wrong).tolist())}"


@quiet
def find_missing_tokens(tokens: Tokens, recording: Recording, scan: Scan) -> Fault | None:
    """Find parameter gradients that are the sums over only a share of the tokens.

    One wrong gradient picks the likeliest share, which must then explain all the wrong ones.
    """
    wrong, shares = [failure.output for failure in scan.wrong_sums], _shares(tokens)
    if not (scan.has_only_wrong_sums and shares):
        return None
    # Tokens that are in the same shares are summed together, so that one pass serves all shares.
    groups, group_of = np.unique(np.array([*shares.values()]), axis=1, return_inverse=True)
    # The smallest gradient is the cheapest to sum. grad_scale is the last resort, since it has at
    # most three entries by which to tell the shares apart.
    failure = min(scan.wrong_sums, key=lambda f: (f.output == "grad_scale", f.got.size))
    name, sums = failure.output, np.zeros((groups.shape[1], failure.got.size))
    for chunk in recording.chunks():
        of_row = group_of.ravel()[chunk.positions]
        for group in np.unique(of_row):
            inputs = take_rows(chunk.inputs, of_row == group)
            sums[group] += evaluate(scan.variant, inputs, [name])[name].ravel()
    # A row of `groups` marks the groups in one share, so the product has each share's gradient.
    nearest = [*shares][np.linalg.norm(groups @ sums - failure.got.ravel(), axis=1).argmin()]

    # Judge the op again, with no upstream gradient for the tokens outside that share.
    replay, upstream = copy.copy(recording), filter(is_gradient, scan.variant.op.inputs)
    kept = {name: masked(recording.tensors[name], shares[nearest]) for name in upstream}
    replay.tensors = recording.tensors | kept
    replay.outputs = wrong
    if Scan(replay).worst_ratio > 1:
        return None
    cause = "as when a reduction over ranks or micro-batches is missing"
    return Fault("missing_tokens", f"the sum in {in_words(wrong)} {nearest}, {cause}")


def _shares(tokens: Tokens) -> dict[str, Array]:
    """Words and a mask for each way to keep or lose one rank's tokens, or one call's."""
    at = np.indices(tokens.leading).reshape(len(tokens.leading), tokens.count)
    axes = {"the tokens": (np.arange(tokens.count), tokens.count)}
    # A part of axis 0 is already one of "the tokens".
    axes |= {f"axis {k}": (at[k], tokens.leading[k]) for k in range(1, len(tokens.leading))}
    parts = {
        f"part {rank + 1} of {ranks} of {what}": index // (length // ranks) == rank
        for (what, (index, length)), ranks in product(axes.items(), _RANKS)
        for rank in range(ranks if length % ranks == 0 else 0)
    }
    calls = [] if tokens.call is None else np.unique(tokens.call).tolist()
    parts |= {f"call {k}": tokens.call == k for k in calls if 1 < len(calls) <= _MOST_CALLS}
    shares = {f"has only {words}": mask for words, mask in parts.items()}
    return shares | {f"lacks {words}": ~mask for words, mask in parts.items()}
