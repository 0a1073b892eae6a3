"""Edits: the small changes by which a wrong function differs from the right one.

An edit applies an action at some sites. A site is a tensor's name, such as "h_res", or a step's
own use of that tensor, such as "mix.h_res". `Evaluation` applies it there.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.bounds.precision import FORMATS, TF32
from mhc_np.verify.bounds.roundings import Scheme
from mhc_np.verify.bounds.tape import Node

if TYPE_CHECKING:
    from mhc_np.verify.spec.evaluation import Evaluation

Action = Callable[["Evaluation", Node, Any], Node]
_FORMATS = FORMATS | {"TF32": TF32}


class Edit(NamedTuple):
    """Apply `action`, with the argument `value`, at each of `sites`.

    `of` says what it changes: the tensor, its gradient, or the copy that the backward pass reads.
    """

    action: Action
    sites: tuple[str, ...]
    value: Any = None
    of: Literal["tensor", "gradient", "saved"] = "tensor"


def setting(e: "Evaluation", node: Node, value: Any) -> Node:
    """The action of an edit that changes a setting, and no tensor.

    Its site names a field of the variant or of its convention, one of `Variant.choices`, or a
    tensor that the steps make only if it has an edit.
    """
    return node


def scale(e: "Evaluation", node: Node, factor: float) -> Node:
    return e.tape.scale(node, factor)


def shift(e: "Evaluation", node: Node, offset: float) -> Node:
    return e.tape.add(node, e.tape.constant(offset))


def fill(e: "Evaluation", node: Node, value: Any) -> Node:
    """Replace the tensor by a constant."""
    return e.tape.constant(np.broadcast_to(value, node.shape))


def fill_parts(e: "Evaluation", node: Node, how: tuple[tuple[str, ...], float]) -> Node:
    """Fill some of the parts pre, post and res of the bias or the scale."""
    parts, value = how
    pieces = zip(e.layout.parts, _parts(e, node, e.layout.parts), strict=True)
    return e.tape.concatenate([fill(e, p, value) if name in parts else p for name, p in pieces])


def reorder(e: "Evaluation", node: Node, order: tuple[str, ...]) -> Node:
    """Read the parts pre, post and res as if they were stored in another order."""
    return e.tape.concatenate(_parts(e, node, order))


def transpose(e: "Evaluation", node: Node, _: None) -> Node:
    n, tape = e.layout.n, e.tape
    return tape.reshape(tape.transpose(tape.reshape(node, e.tokens, n, n)), *node.shape)


def relayout(e: "Evaluation", weight: Node, stored_as: tuple[str, ...]) -> Node:
    """Read the weight's memory with these axes, and swap the last two."""
    m, length = weight.shape
    lengths = {"m": m, "n·C": length, "n": e.layout.n, "C": e.width}
    misread = e.tape.reshape(weight, *(lengths[axis] for axis in stored_as))
    return e.tape.reshape(e.tape.transpose(misread), m, length)


def swap(e: "Evaluation", node: Node, other: str) -> Node:
    """Use the tensor named `other` in this one's place."""
    return e.nodes[other]


def drop(e: "Evaluation", streams: Node, lost: tuple[str, int]) -> Node:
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
    }[which]
    return e.tape.scale(streams, ~is_lost.reshape(e.layout.n, e.width))


def round_to(e: "Evaluation", node: Node, scheme: Scheme) -> Node:
    """Round the tensor to a float type, or quantise it. A float type may round its gradient too."""
    if not isinstance(scheme, str):
        return e.tape.quantise(node, scheme)
    errors = e.variant.precision.errors_of(scheme) if scheme in FORMATS else (TF32.unit, 0)
    return e.tape.round(node, _FORMATS[scheme].round, lambda g: e.tape.math.rounded(g, *errors))


def truncate_to(e: "Evaluation", node: Node, type_name: str) -> Node:
    """Round the tensor towards zero."""
    format_ = _FORMATS[type_name]
    return e.tape.round(node, format_.truncate, lambda g: e.tape.math.rounded(g, 2 * format_.unit))


def quantise(e: "Evaluation", node: Node, spacing: float) -> Node:
    """Round the tensor to multiples of `spacing`."""
    return e.tape.round(node, lambda a: np.rint(a / spacing) * spacing, lambda g: g)


def _limiting(function: Callable[[Array, float], Array]) -> Action:
    return lambda e, node, limit: e.tape.limit(node, lambda a: function(a, limit))


# Actions that change only the values beyond a limit.
clamp = _limiting(lambda a, limit: np.clip(a, -limit, limit))
cap = _limiting(np.minimum)
floor = _limiting(np.maximum)
floor_below_zero = _limiting(lambda a, limit: np.maximum(a, -limit))
flush = _limiting(lambda a, limit: np.where(np.abs(a) < limit, 0, a))
cut_off = _limiting(lambda a, limit: np.where(a < limit, 0, a))  # negative values too


def _parts(e: "Evaluation", node: Node, order: tuple[str, ...]) -> list[Node]:
    """The parts pre, post and res of a tensor that stores them in that order."""
    layout = e.layout
    if node.shape == (layout.scales,) != (layout.logits,):
        present = [part for part in order if part in layout.parts]
        slices = [slice(k, k + 1) for k in map(present.index, layout.parts)]
    else:
        slices = [layout.position(part, order) for part in layout.parts]
    return [e.tape.take(node, part_slice) for part_slice in slices]
