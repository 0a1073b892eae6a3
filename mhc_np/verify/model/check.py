"""`check_model`: open the trace and the checkpoint, and hand them to a `ModelCheckRun`."""

import contextlib
from collections.abc import Iterable
from typing import Any

from mhc_np.checkpoints.names import Rename
from mhc_np.checks import check_flag, check_integer
from mhc_np.conventions import ConventionLike
from mhc_np.verify.bounds.roundings import check_roundings
from mhc_np.verify.model.check_run import ModelCheckRun
from mhc_np.verify.model.checkpoint_info import open_checkpoint_info
from mhc_np.verify.model.recorded import Recorded
from mhc_np.verify.model.report import ModelReport
from mhc_np.verify.model.trace import Trace
from mhc_np.verify.model.traced_model import TracedModel
from mhc_np.verify.spec.variant import as_list


def check_model(
    trace: Any,
    checkpoint: Any,
    *,
    convention: ConventionLike | None = None,
    dtype: Any = None,
    rounding: Iterable[str] = (),
    strict: bool = False,
    changed_at: Iterable[int | str] = (),
    names: Rename | None = None,
    part: str | None = None,
) -> ModelReport:
    """Judge every mHC layer of a model's run, and say where it first goes wrong and why.

    Each layer is judged on the port's own inputs, so errors do not accumulate. After Ctrl-C it
    returns what it has found so far, as a report that does not pass.

    Parameters
    ----------
    trace : mapping of arrays, or path
        With ``layers.{k}.x`` and ``layers.{k}.y`` for a run of layers. docs/traces.md has the
        other names. `record` makes one from a model of transformers.
    checkpoint : Checkpoint, or whatever `load_checkpoint` takes
        The true parameters. Only a path also brings the config and the weights' stored types, and
        only a path or a mapping the weights of the sublayers' norms.
    convention : str or Convention, optional
        In place of the checkpoint's own.
    dtype : str, optional
        The type that the port's streams had, if they have been widened since.
    rounding : sequence of str
        As in `check`.
    strict : bool
        A warning is a fault, and so is a u, a layer or an exit that was not checked.
    changed_at : sequence of int or "exit"
        The layers whose streams were changed on purpose after the layer before. A checkpoint's
        config adds its own.
    names, part
        As in `load_checkpoint`.

    Returns
    -------
    report
        It has `passed`, `faults`, `to_json` and `raise_if_failed` like a `Report`, and `layer`:
        the first k that is wrong, ``"exit"`` or None.
    """
    with contextlib.ExitStack() as resources:
        opened = Trace(trace, resources)
        stated = opened.settings
        convention = stated.convention if convention is None else convention
        checkpoint_info = resources.enter_context(
            open_checkpoint_info(checkpoint, convention, names, part)
        )
        declared = [*check_roundings(as_list("rounding", rounding) or stated.rounding or [])]
        seen = trace if isinstance(trace, Recorded) else Recorded()
        model = TracedModel(
            opened,
            checkpoint_info,
            dtype or stated.dtype,
            declared + _undeclared(seen.rounding, declared),
            _undeclared(seen.mixing_rounding, declared),
            _layers_of(changed_at, len(checkpoint_info.checkpoint.layers)),
        )
        return ModelCheckRun(model, check_flag("strict", strict) or bool(stated.strict)).run()


def _undeclared(seen: list[str], declared: list[str]) -> list[str]:
    """The roundings that `record` saw, without those for which the user declared a type."""
    typed = {rounding.partition(":")[0] for rounding in declared if ":" in rounding}
    return [rounding for rounding in seen if rounding.partition(":")[0] not in typed]


def _layers_of(changed_at: Any, depth: int) -> list[int]:
    """Check the argument `changed_at`, and return its layers, with `depth` for the exit."""
    given = as_list("changed_at", changed_at)
    layers = [depth if k == "exit" else check_integer("changed_at", k, minimum=0) for k in given]
    if max(layers, default=0) > depth:
        raise ValueError(f'changed_at: expected 0 to {depth - 1} or "exit", got {max(layers)}')
    return layers
