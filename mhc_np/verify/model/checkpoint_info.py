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
class CheckpointInfo:
    """A checkpoint, with what its files say about the rest of the model.

    Layers go by their k, and the exit by the model's depth. The defaults are for a bare
    `Checkpoint`, which has no files.
    """

    checkpoint: Checkpoint
    changed_at: frozenset[int] = frozenset()
    ggml_types: Mapping[int, str] = field(default_factory=dict)  # of the weights, in a GGUF file
    norm_weight: Callable[[int], Array | None] = lambda k: None
    norm_eps: Callable[[], float | None] = lambda: None  # of the sublayers' norms and the final one


@contextlib.contextmanager
def open_checkpoint_info(
    source: Any, convention: ConventionLike | None, names: Rename | None, part: str | None
) -> Iterator[CheckpointInfo]:
    """Open a checkpoint in any form that `check_model` takes.

    Its files stay open, because the norms' weights are read only if the trace needs them.
    """
    if not isinstance(source, Checkpoint | CheckpointInfo):
        with open_model(source, names, part) as stored:
            yield _from_files(stored, convention)
        return
    if names is not None or part is not None:
        raise ValueError("names, part: expected None with a Checkpoint, which is loaded already")
    checkpoint_info = source if isinstance(source, CheckpointInfo) else CheckpointInfo(source)
    if convention is not None:
        checkpoint = checkpoint_info.checkpoint._replace(convention=as_convention(convention))
        checkpoint_info = replace(checkpoint_info, checkpoint=checkpoint)
    yield checkpoint_info


def _from_files(stored: StoredModel, convention: ConventionLike | None) -> CheckpointInfo:
    checkpoint, config = to_checkpoint(stored, convention), stored.config
    types = {}
    if config.origin.endswith(".gguf"):
        modules = [*stored.layers, (checkpoint.head and stored.head()) or {}]
        types = {k: m["weight"].type_name for k, m in enumerate(modules) if "weight" in m}
    changed_at = frozenset(() if stored.part else config.changed_at())  # ids of the main model
    return CheckpointInfo(
        checkpoint, changed_at, types, stored.norm_weight, config.sublayer_norm_eps
    )
