"""The streams between the layers: how they enter the model, and how they are handed on."""

from collections.abc import Callable

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.verify.bounds.precision import FORMATS
from mhc_np.verify.files.scan import Scan
from mhc_np.verify.model.stages import Model
from mhc_np.verify.report import Fault

# Each stream's factor on the input, for n streams.
_ENTRIES: dict[str, Callable[[int], Array]] = {
    "is put in the first stream alone, and the others are 0": lambda n: np.eye(n)[0],
    "is divided by n": lambda n: np.ones(n) / n,
    "is divided by the root of n": lambda n: np.ones(n) / np.sqrt(n),
}


def check_entry(model: Model) -> Fault | None:
    """The trace must have the input and layer 0."""
    n = model.layout.n

    def enters_as(expand: Callable[[Array], Array]) -> bool:
        return _agree(model, "layers.0.x", lambda tokens: expand(model.rows("input", tokens)))

    def with_factors(factors: Array) -> Callable[[Array], Array]:
        return lambda h: factors[:, None] * h[:, None]

    if enters_as(with_factors(np.ones(n))):
        return None
    mistakes = {what: with_factors(factors(n)) for what, factors in _ENTRIES.items()}
    mistakes["is repeated channel by channel"] = lambda h: h.repeat(n, 1).reshape(len(h), n, -1)
    found = next((what for what, expand in mistakes.items() if enters_as(expand)), None)
    what = found or "differs from the streams that enter layer 0"
    return Fault("wiring", f"at the entry, the input {what}; each stream should be a copy of it")


def check_handover(model: Model, k: int) -> Fault | None:
    """Where the trace has the streams both as they leave layer k and as they enter the next."""
    trace, entering = model.trace, model.entering(k + 1)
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
    return Fault("wiring", "the streams that leave it are changed before the next one gets them")


def skipped_after(model: Model, k: int) -> range:
    """The layers after k that are not in the trace because the streams go straight past them."""
    trace = model.trace
    following = next((j for j in trace.layers if j > k), model.depth)
    entering = model.entering(following)
    if following == k + 1 or entering not in trace:
        return range(0)
    if f"layers.{k}.x_next" in trace:
        has_values = any(
            np.isfinite(model.rows(entering, t)).any() for t in model.chunks_of_tokens()
        )
        is_direct = has_values and _are_the_same(model, entering, f"layers.{k}.x_next")
    else:
        *_, mixing = model.of_layer(k, entering)
        scan = Scan(mixing, "handover")
        is_direct = scan.rows > 0 and scan.worst_ratio <= 1
    return range(k + 1, following if is_direct else 0)


def _are_the_same(model: Model, name: str, other: str) -> bool:
    return _agree(model, name, lambda tokens: model.rows(other, tokens))


@quiet
def _agree(model: Model, name: str, expected: Callable[[range], Array]) -> bool:
    """But for a rounding to the streams' type, and for padding, which holds NaN."""
    spacing = FORMATS[model.dtype].spacing
    for tokens in model.chunks_of_tokens():
        got, want = model.rows(name, tokens), expected(tokens)
        is_close = np.abs(got - want) <= spacing(np.abs(want))
        if not (is_close | ~(np.isfinite(got) | np.isfinite(want))).all():
            return False
    return True
