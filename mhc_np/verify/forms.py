"""What a mistake is, and the actions of which its forms are made. `mistakes` has the table.

A *mistake* is a fault that can be replayed. Each of its *forms* is a tuple of changes that makes
the reference faulty in that way.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.bounds.formats import FORMATS, TF32
from mhc_np.verify.bounds.tape import Node
from mhc_np.verify.report import in_words
from mhc_np.verify.spec.evaluation import Evaluation, sites_of
from mhc_np.verify.spec.variant import Action, Edit, Set, Target, Variant, swap

Form = tuple[Edit | Set, ...]
Words = Callable[[Form, Variant], str]  # from the form and the intended variant
# Grids of values, from which a mistake's number is fitted.
EPS = 0, 1e-20, 1e-12, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1
FACTORS = -1, 0.25, 0.5, 1, 2, 4
COUNTS = 1, 2, 3, 5, 8, 10, 15, 19, 20, 21, 30, 50, 100, 200
LIMITS = (np.nan,)  # stands for a grid that comes from the tensor's own values
_SITES = {
    "x_for_dots": "the projection",
    "x_for_squares": "the norm",
    "aggregate.x": "u",
    "mix.x": "the mixing",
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


@dataclass(frozen=True, eq=False)
class Mistake:
    """A fault that can be replayed, by changing the reference in any one of `forms`.

    Attributes
    ----------
    name
        The fault's name in a report.
    steps
        The steps in which a port could make it, parted by spaces. The op must have the first. With
        none, they are located afresh for each port.
    words
        The message: a function, or a format string with the last change's `value` and `sites`,
        the intended variant `right`, and the `settings` in which the form differs from that.
    grid
        If there is one, the value of a form's last change is a number, fitted from these points.
    usual
        With a grid, the numbers that are tried where none is fitted, as in `audit`.
    applies
        Whether a port of the variant could make it.
    declaration
        The roundings, parted by spaces, that make it honest if they are declared.
    """

    name: str
    steps: str
    words: str | Words
    forms: Sequence[Form] | Callable[[Variant], Sequence[Form]]
    grid: Sequence[float] = ()
    usual: Sequence[float] | Callable[[Variant], Sequence[float]] = ()
    applies: Callable[[Variant], Any] = lambda variant: True
    declaration: str = ""

    def forms_for(self, variant: Variant, gradients: bool) -> list[Form]:
        """The forms that apply, each cut down to the variant's sites.

        Those that change only the backward pass come only with `gradients`.
        """
        if not ({*self.steps.split()[:1]} <= {*variant.op.step_names} and self.applies(variant)):
            return []
        sites = sites_of(replace(variant, edits=()))

        def within(change: Edit | Set) -> Edit | Set | None:
            if isinstance(change, Set):
                return change
            own = tuple(site for site in change.sites if site in sites)
            is_possible = own and (change.action is not swap or change.value in sites)
            return change._replace(sites=own) if is_possible else None

        forms = self.forms(variant) if callable(self.forms) else self.forms
        cut: Any = (tuple(map(within, f)) for f in forms if gradients or f[-1].of == "tensor")
        return list(dict.fromkeys(filter(all, cut)))

    def usual_variants(self, intended: Variant, gradients: bool) -> list[Variant]:
        """The intended variant with each form that is tried when no number can be fitted."""
        forms = self.forms_for(intended, gradients)
        if forms and self.grid:
            values = self.usual(intended) if callable(self.usual) else self.usual
            forms = [tuned(forms[0], value) for value in values]
        return [faulty for form in forms if (faulty := intended.edited(*form)) != intended]

    def describe(self, form: Form, right: Variant) -> str:
        """The message for this form. `right` is the variant without it."""
        if callable(self.words):
            return self.words(form, right)
        last, old = form[-1], {c: right.get(c.field) for c in form if isinstance(c, Set)}
        shown = {c: float(f"{c.value:.6g}") if isinstance(c.value, float) else c.value for c in old}
        new = [f"{c.field}={shown[c]!r} (not {v!r})" for c, v in old.items() if c.value != v]
        new += [f"{c.field}={v!r}" for c, v in old.items() if c.value == v and c is last]
        sites = site_words(last) if isinstance(last, Edit) else ""
        return self.words.format(
            value=last.value, sites=sites, right=right, settings=", ".join(new)
        )


def site_words(edit: Edit) -> str:
    """Name an edit's sites as a user knows them."""
    # A dotted entry names a forward use only: the gradient at "aggregate.x" is x's, not u's.
    known = {site: w for site, w in _SITES.items() if edit.of == "tensor" or "." not in site}
    names = in_words([*dict.fromkeys(known.get(site, site.split(".")[-1]) for site in edit.sites)])
    return f"the gradient of {names}" if edit.of == "gradient" else names


def tuned(form: Form, value: Any) -> Form:
    """The form with this number as the value of its last change."""
    return (*form[:-1], form[-1]._replace(value=value))


def edit(action: Action, sites: str, *values: Any, of: Target = "tensor") -> list[Form]:
    """A form of one edit for each value, at each group of sites.

    In `sites`, spaces part the sites of a group, and commas part the groups.
    """
    groups = [tuple(group.split()) for group in sites.split(",")]
    return [(Edit(action, group, v, of),) for group in groups for v in values or [None]]


def settings(of: Target = "tensor", **choices: Iterable[Any]) -> list[Form]:
    """A form for each combination of the fields' values."""
    return list(product(*([Set(name, v, of) for v in values] for name, values in choices.items())))


def both(first: Sequence[Form], second: Sequence[Form]) -> list[Form]:
    """Each form of the first list, joined with each of the second."""
    return [one + other for one, other in product(first, second)]


# Actions.


def scale(e: Evaluation, node: Node, factor: float) -> Node:
    return e.tape.scale(node, factor)


def shift(e: Evaluation, node: Node, offset: float) -> Node:
    return e.tape.add(node, e.tape.constant(offset))


def fill(e: Evaluation, node: Node, value: Any) -> Node:
    """Replace the tensor by a constant."""
    return e.tape.constant(np.broadcast_to(value, node.shape))


def fill_parts(e: Evaluation, node: Node, how: tuple[tuple[str, ...], float]) -> Node:
    """Fill some of the parts pre, post and res of the bias or the scale."""
    parts, value = how
    pieces = zip(e.layout.parts, _parts(e, node, e.layout.parts), strict=True)
    return e.tape.concatenate([fill(e, p, value) if name in parts else p for name, p in pieces])


def reorder(e: Evaluation, node: Node, order: tuple[str, ...]) -> Node:
    """Read the parts pre, post and res as if they were stored in another order."""
    return e.tape.concatenate(_parts(e, node, order))


def _parts(e: Evaluation, node: Node, order: tuple[str, ...]) -> list[Node]:
    """The parts pre, post and res of a tensor that stores them in that order."""
    layout = e.layout
    if e.site == "scale":
        present = [part for part in order if part in layout.parts]
        slices = [slice(k, k + 1) for k in map(present.index, layout.parts)]
    else:
        slices = [layout.position(part, order) for part in layout.parts]
    return [e.tape.take(node, part_slice) for part_slice in slices]


def transpose(e: Evaluation, node: Node, _: None) -> Node:
    n, tape = e.layout.n, e.tape
    return tape.reshape(tape.transpose(tape.reshape(node, e.tokens, n, n)), *node.shape)


def relayout(e: Evaluation, weight: Node, stored_as: tuple[str, ...]) -> Node:
    """Read the weight's memory with these axes, and swap the last two."""
    m, length = weight.shape
    lengths = {"m": m, "n·C": length, "n": e.layout.n, "C": e.width}
    misread = e.tape.reshape(weight, *(lengths[axis] for axis in stored_as))
    return e.tape.reshape(e.tape.transpose(misread), m, length)


def drop(e: Evaluation, streams: Node, lost: tuple[str, int]) -> Node:
    """Leave a stretch of each token's n·C values out of a sum, by making it 0.

    `lost` says which stretch, and gives the number of parts or the size of a block.
    """
    (which, number), length = lost, e.layout.n * e.width
    at = np.arange(length)
    part = ((at + 0.5) / length * number).astype(int)
    is_lost = {
        "the first part": part == 0,
        "the last part": part == number - 1,
        "all but the first part": part > 0,
        "the last block": (at >= (length - 1) // number * number) & (length > number),
        "all but the first block": at >= number,
        "each token": at >= length // number * number,
        "each stream": at % e.width >= e.width // number * number,
    }[which]
    return e.tape.scale(streams, ~is_lost.reshape(e.layout.n, e.width))


def truncate_to(e: Evaluation, node: Node, type_name: str) -> Node:
    """Round the tensor towards zero."""
    format_ = FORMATS.get(type_name, TF32)
    return e.tape.round(node, format_.truncate, lambda g: e.tape.math.rounded(g, 2 * format_.unit))


def quantise(e: Evaluation, node: Node, spacing: float) -> Node:
    """Round the tensor to multiples of `spacing`."""
    return e.tape.round(node, lambda a: np.rint(a / spacing) * spacing, lambda g: g)


def _limiting(function: Callable[[Array, float], Array]) -> Action:
    return lambda e, node, limit: e.tape.limit(node, lambda a: function(a, limit))


# Actions that change only the values beyond a limit.
clip = _limiting(lambda a, limit: np.clip(a, -limit, limit))
cap = _limiting(np.minimum)
floor = _limiting(np.maximum)
floor_below_zero = _limiting(lambda a, limit: np.maximum(a, -limit))
flush = _limiting(lambda a, limit: np.where(np.abs(a) < limit, 0, a))
cut_off = _limiting(lambda a, limit: np.where(a < limit, 0, a))  # negative values too


def mix_again(e: Evaluation, x_next: Node, _: None) -> Node:
    """Apply the post step a second time."""
    mixed = e.tape.matmul(e["applied"], e.tape.may_round(x_next))
    return e.tape.add(e.tape.may_round(mixed), e["written"])


def mix_in_place(e: Evaluation, x_next: Node, _: None) -> Node:
    """Mix so that each stream reads the new values of those before it.

    With L the part of the matrix below its diagonal, x' − x = (I − L)⁻¹ (x_next − x).
    """
    tape, lower = e.tape, np.tril(e["applied"].value, -1)
    change = tape.add(x_next, tape.scale(e["x"], -1))
    inverse = np.linalg.inv(np.eye(e.layout.n) - np.nan_to_num(lower))
    return tape.add(tape.matmul(tape.constant(inverse), change), e["x"])


def fix_weights(e: Evaluation, weights: Node, kind: str) -> Node:
    """Replace the aggregation's weights by those of one of `EXITS`."""
    n = e.layout.n
    fixed = {"sum": 1.0, "mean": 1 / n, "first": np.eye(n)[0], "last": np.eye(n)[-1]}
    return fill(e, weights, fixed[kind])


def collapse(e: Evaluation, x_next: Node, kind: str) -> Node:
    """Replace every stream by the result of one of `EXITS`."""
    return e.tape.matmul(fix_weights(e, e["applied"], kind), e.tape.may_round(x_next))


def recount(e: Evaluation, count: Node, formula: str) -> Node:
    """Replace the count by which a norm divides its squares."""
    length = e.layout.n * e.width
    counts = {"1": 1, "n·C": length, "n·C − 1": max(length - 1, 1), "n·C + 1": length + 1}
    if formula in counts:
        return fill(e, count, counts[formula])
    return fill(e, count, length + -length % int(formula.removeprefix("n·C rounded up to ")))


def times_n(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, e.layout.n)


def over_root_of_width(e: Evaluation, node: Node, _: None) -> Node:
    return e.tape.scale(node, e.width**-0.5)


def mean_of_streams(e: Evaluation, squares: Node, _: None) -> Node:
    n = e.layout.n
    return e.tape.matmul(e.tape.constant(np.full((e.tokens, n, n), 1 / n)), squares)


def raw_streams(e: Evaluation, v: Node, _: None) -> Node:
    return e.tape.reshape(e["x"], *v.shape)


def times_norm_weight(e: Evaluation, streams: Node, _: None) -> Node:
    return e.tape.scale(streams, e.nodes["norm_weight"].value.reshape(e.layout.n, e.width))
