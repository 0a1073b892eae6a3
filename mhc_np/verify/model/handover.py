"""Checking the streams between the layers: how they enter the model, and how they are handed on."""

from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.model.traced_model import TracedModel
from mhc_np.verify.model.traced_op import TracedOp
from mhc_np.verify.report import Fault

# Each stream's factor on the input, for n streams.
_ENTRIES: dict[str, Callable[[int], Array]] = {
    "is put in the first stream alone, and the others are 0": lambda n: np.eye(n)[0],
    "is divided by n": lambda n: np.ones(n) / n,
    "is divided by the root of n": lambda n: np.ones(n) / np.sqrt(n),
}


def check_entry(model: TracedModel) -> Fault | None:
    """Check that layer 0's streams are copies of the input. The trace must have both."""
    n = model.n

    def enters_as(expand: Callable[[Array], Array]) -> bool:
        return _agree(
            model, "layers.0.x", lambda tokens: expand(model.tokens.rows("input", tokens))
        )

    def with_factors(factors: Array) -> Callable[[Array], Array]:
        return lambda h: factors[:, None] * h[:, None]

    if enters_as(with_factors(np.ones(n))):
        return None
    mistakes = {what: with_factors(factors(n)) for what, factors in _ENTRIES.items()}
    mistakes["is repeated channel by channel"] = lambda h: h.repeat(n, 1).reshape(len(h), n, -1)
    found = next((what for what, expand in mistakes.items() if enters_as(expand)), None)
    what = found or "differs from the streams that enter layer 0"
    return Fault("wiring", f"at the entry, the input {what}; each stream should be a copy of it")


def check_handover(
    model: TracedModel, k: int, name: Callable[[TracedOp], list[Fault]]
) -> Fault | None:
    """Check that the streams that leave layer k are those that enter the next.

    That is possible only if the trace has both. `name` finds the mistakes that turn an op's result
    into the one that was recorded.
    """
    trace, entering = model.trace, model.key(k + 1, "x")
    if f"layers.{k}.x_next" not in trace or entering not in trace:
        return None
    if _are_the_same(model, entering, f"layers.{k}.x_next"):
        return None
    if _are_the_same(model, entering, f"layers.{k}.x"):
        return Fault("wiring", "its result is lost: the next layer gets the streams that it got")
    for other in trace.layers:
        leaving = f"layers.{other}.x_next"
        if leaving in trace and _are_the_same(model, entering, leaving):
            return Fault("wiring", f"the streams that should be its own come from layer {other}")
    for fault in name(mixing_into(model, k, entering)):
        if fault.name == "wiring":
            return fault
    message = "the streams that leave it are changed before the next one gets them"
    return Fault("wiring", f"{message}; if that is meant, give the next in changed_at")


def skipped_after(model: TracedModel, k: int) -> range:
    """The layers after k that are not in the trace because the streams go straight past them."""
    trace = model.trace
    following = next((j for j in trace.layers if j > k), model.depth)
    entering = model.key(following, "x")
    if following == k + 1 or entering not in trace or not streams_come_from(model, k, entering):
        return range(0)
    return range(k + 1, following)


def streams_come_from(model: TracedModel, k: int, entering: str) -> bool:
    """Whether the streams under the key `entering` are those that leave layer k."""
    if model.has(k, "x_next"):
        # NaN agrees with NaN, so streams that are all padding would prove nothing.
        has_values = (model.tokens.finite(entering) & model.tokens.present(entering)).any()
        return bool(has_values) and _are_the_same(model, entering, f"layers.{k}.x_next")
    scan = Scan(mixing_into(model, k, entering), "handover")
    return scan.rows > 0 and scan.worst_ratio <= 1


def mixing_into(model: TracedModel, k: int, entering: str) -> TracedOp:
    """Layer k's last op, with the streams under the key `entering` as its x_next."""
    *_, mixing = model.layer_ops(k, entering)
    return mixing


def _are_the_same(model: TracedModel, name: str, other: str) -> bool:
    return _agree(model, name, lambda tokens: model.tokens.rows(other, tokens), other)


@quiet
def _agree(model: TracedModel, name: str, expected: Callable[[Array], Array], *others: str) -> bool:
    """Whether a tensor of the trace is as `expected`, up to a rounding to the streams' type.

    Entries that are not finite on both sides agree, since padding holds NaN. Only the tokens that
    `others` have too are compared.
    """
    spacing = FORMATS[model.dtype].spacing
    for tokens in model.tokens.chunks(model.tokens.present(name, *others)):
        got, want = model.tokens.rows(name, tokens), expected(tokens)
        is_close = np.abs(got - want) <= spacing(np.abs(want))
        if not (is_close | ~(np.isfinite(got) | np.isfinite(want))).all():
            return False
    return True
