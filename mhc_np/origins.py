"""Remembers what a checkpoint said about its parameters, so that a call cannot contradict it.

The parameters are plain tuples of plain arrays, which have no room for that. So it is kept here,
by the identity of each array and for as long as the array lives.
"""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from mhc_np.conventions import (
    CONVENTIONS,
    DEFAULT_CONVENTION,
    Convention,
    ConventionLike,
    as_convention,
    describe,
)


class Origin(NamedTuple):
    """What the checkpoint of a layer or a head said about it."""

    convention: Convention
    # Whether the model changes the streams, outside mHC, before this layer, and before its exit if
    # this is the last layer.
    follows_change: bool = False
    precedes_changed_exit: bool = False


_origins: dict[int, Origin] = {}


def remember_model(
    layers: Sequence[Any], head: Any, convention: Convention, changed_at: Collection[int]
) -> None:
    """Note the origin of a model's parameters. In `changed_at`, len(layers) stands for the exit."""
    for k, params in enumerate(layers):
        is_last = k + 1 == len(layers)
        remember(params, Origin(convention, k in changed_at, is_last and k + 1 in changed_at))
    remember(head or (), Origin(convention))


def remember(params: Iterable[Any], origin: Origin) -> None:
    for array in params:
        if array is not None:
            _origins[id(array)] = origin
            weakref.finalize(array, _origins.pop, id(array), None)


def origin_of(params: Any) -> Origin | None:
    """The origin of the first of these parameters that came from a checkpoint, if any did."""
    if _origins and isinstance(params, tuple | list):
        for array in params:
            if origin := _origins.get(id(array)):
                return origin
    return None


def pickled_origin(params: Any) -> dict[str, Any] | None:
    """The ``__getstate__`` of parameters, by which copies and other processes keep their origin."""
    origin = origin_of(params)
    return None if origin is None else origin._asdict()


def restore_origin(params: Any, state: dict[str, Any]) -> None:
    remember(params, Origin(**state))


def convention_for(convention: ConventionLike, *all_params: Any) -> Convention:
    """Look up a call's convention. The default is refused if a checkpoint has another.

    The checkpoint's is not adopted, because `layer_post` has no parameters, and could not follow.
    """
    if convention is DEFAULT_CONVENTION:
        for params in all_params:
            origin = origin_of(params)
            if origin and origin.convention != CONVENTIONS[DEFAULT_CONVENTION]:
                raise ValueError(
                    "convention: expected one, because these parameters are from a checkpoint of "
                    f"{describe(origin.convention)}; pass convention=checkpoint.convention, here "
                    "and to every other function of the layer"
                )
    return as_convention(convention)


def check_unchanged_streams(layers: Sequence[Any], *, with_ends: bool) -> None:
    """Refuse to chain layers between which their model changes the streams.

    `with_ends` says that the call runs the start of the stack and its exit too.
    """
    for k, origin in enumerate(map(origin_of, layers) if _origins else ()):
        if origin and origin.follows_change and (k or with_ends):
            where = f"before layers[{k}]"
        elif origin and origin.precedes_changed_exit and with_ends:
            where = "before its exit"
        else:
            continue
        raise ValueError(
            f"layers: the model's config says that it changes the streams {where}, which this "
            "call would leave out; run the layers between such changes with stack_streams"
        )
