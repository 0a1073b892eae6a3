"""What a trace is judged against: the checkpoint, and what else its files say of the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mhc_np.arrays import Array
from mhc_np.checkpoints import Checkpoint
from mhc_np.checkpoints.loading import to_checkpoint
from mhc_np.checkpoints.names import Rename
from mhc_np.checkpoints.stored import StoredModel, open_model
from mhc_np.conventions import ConventionLike, as_convention


@dataclass(frozen=True)
class Reference:
    """Layers go by their k, and the exit by the model's depth. A `Checkpoint` says no more."""

    checkpoint: Checkpoint
    changed_at: frozenset[int] = frozenset()
    ggml_types: Mapping[int, str] = field(default_factory=dict)  # of the weights, in a GGUF file
    norm_weight: Callable[[int], Array | None] = lambda k: None
    norm_eps: Callable[[], float | None] = lambda: None  # of the sublayers' norms and the final one


@contextlib.contextmanager
def open_reference(
    source: Any, convention: ConventionLike | None, names: Rename | None, part: str | None
) -> Iterator[Reference]:
    """The files stay open, because the norms' weights are read only if the trace needs them."""
    if not isinstance(source, Checkpoint | Reference):
        with open_model(source, names, part) as stored:
            yield _from_files(stored, convention)
        return
    if names is not None or part is not None:
        raise ValueError("names, part: expected None with a Checkpoint, which is loaded already")
    reference = source if isinstance(source, Reference) else Reference(source)
    if convention is not None:
        checkpoint = reference.checkpoint._replace(convention=as_convention(convention))
        reference = replace(reference, checkpoint=checkpoint)
    yield reference


def _from_files(stored: StoredModel, convention: ConventionLike | None) -> Reference:
    checkpoint, config = to_checkpoint(stored, convention), stored.config
    types = {}
    if config.origin.endswith(".gguf"):
        modules = [*stored.layers, (checkpoint.head and stored.head()) or {}]
        types = {k: m["weight"].type_name for k, m in enumerate(modules) if "weight" in m}
    changed_at = frozenset(() if stored.part else config.changed_at())  # ids of the main model
    return Reference(checkpoint, changed_at, types, stored.norm_weight, config.sublayer_norm_eps)
