"""The backward pass of a traced model: its ops, and the finder of `missing_tokens`."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.files.tensors import StoredTensor
from mhc_np.verify.bounds.precision import HALF_TYPES
from mhc_np.verify.files.recording import as_float_tensor
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.judge.observation import failures_of
from mhc_np.verify.model import ops
from mhc_np.verify.model.report import list_numbers
from mhc_np.verify.model.tokens import Tokens
from mhc_np.verify.model.trace import PARAMETER_GRADIENTS
from mhc_np.verify.model.traced_model import Tensors, TracedModel, as_lag_inputs, stored_tensors
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.report import Fault, in_words
from mhc_np.verify.spec.evaluation import evaluate
from mhc_np.verify.spec.operations import has_tokens, is_gradient

_RANKS = 2, 3, 4, 8  # the counts of ranks over which the tokens may have been split
_MOST_CALLS = 16  # in a trace with more calls, no single call is tried as a share


def expected_gradients(model: TracedModel, k: int) -> tuple[str, ...]:
    """The names of the gradients that layer k's backward pass makes."""
    of_inputs = ("grad_x", "grad_y") if k < model.depth else ("grad_x",)
    has_parameters = not model.is_gated and (k < model.depth or model.convention.exit == "head")
    return (*of_inputs, *PARAMETER_GRADIENTS) if has_parameters else of_inputs


def backward_ops(model: TracedModel, k: int) -> Iterator[TracedOp]:
    """Yield layer k's backward op, or nothing if the trace lacks its gradients.

    Its outputs are the traced gradients for which the trace has everything that they depend on.
    """
    found = _exit_backward_inputs(model) if k == model.depth else _layer_backward_inputs(model, k)
    if found is None:
        return
    op, tensors, wanted = found
    tensors |= model.given(k, "x", "y", *(name for name in wanted if name in ("grad_x", "grad_y")))
    sums = {
        name: as_float_tensor(model.trace[model.key(k, name)], model.dtype)
        for name in PARAMETER_GRADIENTS
        if name in wanted and model.has(k, name)
    }
    variant = ops.backward_of(model.variant(k, op), feeds_next="next_x" in tensors)
    narrow = [t.type_name for t in sums.values() if t.type_name in HALF_TYPES]
    variant = variant.changed({"parameter_dtype": narrow[0] if narrow else None})
    yield from model.traced_op(k, variant, tensors | sums)


def _exit_backward_inputs(model: TracedModel) -> tuple[str, Tensors, tuple[str, ...]] | None:
    """The exit's op, its inputs other than x, and the gradients that can be checked.

    None if the trace lacks what that needs.
    """
    found = model.exit_inputs() if "exit.grad_out" in model.trace else None
    if found is None:
        return None
    upstream = {"grad_out": model.tokens.tensor("exit.grad_out")}
    return found[0], found[1] | upstream, expected_gradients(model, model.depth)


def _layer_backward_inputs(
    model: TracedModel, k: int
) -> tuple[str, Tensors, tuple[str, ...]] | None:
    """Layer k's op, its inputs other than x and y, and the gradients that can be checked.

    None if the trace has no upstream gradient for the layer.
    """
    # What the next layer hands back is preferred, so that a gradient lost in between shows.
    if k + 1 not in model.changed_at and model.has(k + 1, "grad_x"):
        upstream = model.key(k + 1, "grad_x")
    elif model.has(k, "grad_x_next"):
        upstream = model.key(k, "grad_x_next")
    else:
        return None
    tensors = stored_tensors(model.parameters(k)) | model.given(k, "grad_u")
    tensors["grad_x_next"] = model.tokens.tensor(upstream)
    wanted, convention = expected_gradients(model, k), model.convention
    if "grad_u" not in tensors:
        # grad_y does not depend on grad_u, so zeros will do for it. y only gives them their shape.
        y = model.tokens.tensor(model.key(k, "y"))
        tensors["grad_u"] = _masked(y, np.zeros(model.tokens.count, bool))
        wanted = ("grad_y",)
    if convention.pre_lag:
        previous = model.pre_of(k - 1)
        if previous is None:
            # Only grad_x depends on the h_pre of the layer before. Without it, zeros will do.
            previous = model.fixed_pre(np.zeros(model.n))
            wanted = tuple(name for name in wanted if name != "grad_x")
        tensors |= as_lag_inputs(previous)
    # If this layer's h_pre makes the next u, or the exit's result, its gradient comes from there.
    is_last = k + 1 == model.depth
    feeds_next = (convention.exit == "last_pre") if is_last else convention.pre_lag
    if feeds_next:
        following = model.given(k + 1, "x", "grad_u")
        if len(following) == 2:
            tensors |= {"next_x": following["x"], "grad_next_u": following["grad_u"]}
        else:
            wanted = ("grad_y",)
    return "layer", tensors, wanted


@quiet
def find_missing_tokens(model: TracedModel, traced: TracedOp, scan: Scan) -> Fault | None:
    """Find parameter gradients that are the sums over only a share of the tokens.

    One wrong gradient picks the likeliest share, which must then explain all the wrong ones.
    """
    failures = failures_of(scan.variant, scan.observations())
    failures += [failure for failure, _ in scan.sums.failures(scan.variant)]
    wrong = [name for name in traced.sums if any(failure.output == name for failure in failures)]
    shares = dict(_shares(model.tokens))
    if not shares or any(has_tokens(failure.output) for failure in failures):
        return None

    # Tokens that are in the same shares are summed together, so that one pass serves all shares.
    groups, group_of = np.unique(np.array([*shares.values()]), axis=1, return_inverse=True)
    # The smallest gradient is the cheapest to sum. grad_scale is the last resort, since it has at
    # most three entries by which to tell the shares apart.
    name = min(wrong, key=lambda name: (name == "grad_scale", traced.tensors[name].size))
    got = traced.tensors[name].read_all().ravel()
    sums = np.zeros((groups.shape[1], got.size))
    for chunk in traced.chunks(""):
        of_row = group_of.ravel()[chunk.positions]
        for group in np.unique(of_row):
            inputs = chunk.part((), np.flatnonzero(of_row == group)).inputs
            sums[group] += evaluate(scan.variant, inputs, [name])[name].ravel()
    # A row of `groups` marks the groups in one share, so the product has each share's gradient.
    distances = np.linalg.norm(groups @ sums - got, axis=1)
    nearest_share = [*shares][distances.argmin()]

    # Judge the op again, with no upstream gradient for the tokens outside that share.
    replay = copy.copy(traced)
    replay.outputs = wrong
    replay.tensors = {
        name: _masked(t, shares[nearest_share])
        if is_gradient(name) and name in traced.variant.op.inputs
        else t
        for name, t in traced.tensors.items()
    }
    again = Scan(replay, "")
    if again.worst_ratio > 1 or again.sums.failures(again.variant):
        return None
    message = (
        f"the sum over the tokens in {in_words(wrong)} {nearest_share}, as when a reduction over "
        "ranks or micro-batches is missing"
    )
    return Fault("missing_tokens", message)


def _shares(tokens: Tokens) -> Iterator[tuple[str, Array]]:
    """Yield words and a mask for each way to keep or lose one rank's tokens, or one call's."""
    parts = {}
    at = np.indices(tokens.leading).reshape(len(tokens.leading), tokens.count)
    axes = {"the tokens": (np.arange(tokens.count), tokens.count)}
    for axis in range(1, len(tokens.leading)):  # a part of axis 0 is already one of "the tokens"
        axes[f"axis {axis}"] = at[axis], tokens.leading[axis]
    for what, (index, length) in axes.items():
        for ranks in (ranks for ranks in _RANKS if length % ranks == 0):
            for rank in range(ranks):
                parts[f"part {rank + 1} of {ranks} of {what}"] = index // (length // ranks) == rank
    calls = [] if tokens.call is None else np.unique(tokens.call).tolist()
    if 1 < len(calls) <= _MOST_CALLS:
        for call in calls:
            parts[list_numbers("call", [call])] = tokens.call == call
    yield from ((f"has only {words}", mask) for words, mask in parts.items())
    yield from ((f"lacks {words}", ~mask) for words, mask in parts.items())


def _masked(tensor: StoredTensor, kept: Array) -> StoredTensor:
    """The tensor with zeros in the tokens that are not `kept`."""
    each = tensor.size // max(len(kept), 1)

    def read(start: int, stop: int) -> Array:
        return np.where(kept[np.arange(start, stop) // each], tensor.read(start, stop), 0)

    return replace(tensor, read=read)
