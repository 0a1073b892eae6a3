"""Finds the causes of the differences between two checkpoints' parameters, for ``mhc-np diff``.

A cause is named only if it gives B's values, and could hardly do so by chance. A tensor that is too
small to show one gets a cause that fits it, if other tensors have shown that cause.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array, quiet
from mhc_np.checkpoints.conversions import (
    Affine,
    Rounding,
    are_equal,
    fit_affine,
    is_convincing,
    moves,
    roundings_between,
)
from mhc_np.checkpoints.stored import Parameter
from mhc_np.layout import Layout

UNKNOWN = "has other values, for no known reason"
_SAMPLE = 64  # values of a tensor, by which unlikely causes are ruled out cheaply
_CLOSE = 0.25  # no rounding moves a sample by more than this share of its size


class Key(NamedTuple):
    module: str  # such as "3.ffn", "head" or "mtp.0/0.attn"
    parameter: str


Parameters = Mapping[Key, Parameter]


class Difference(NamedTuple):
    """Why one parameter differs. `expected` is what B would hold without its rounding or error."""

    cause: str
    expected: Array | None = None
    source: str = ""  # the module of A whose values B holds. `cause` then has {} in its place.
    distance: int = 0  # from this module to the source


class _Reading(NamedTuple):
    """One way to get B's values: a move, which may be none, and then perhaps a rounding."""

    move: Difference
    rounding: Rounding | None


@quiet
def find_differences(
    a: Parameters, b: Parameters, layout_of: Callable[[Key], Layout | None]
) -> dict[Key, Difference]:
    """Explain each parameter that differs."""
    found = {key: Difference(f"only in {'A' if key in a else 'B'}") for key in a.keys() ^ b.keys()}
    changed = [key for key in a if key in b and not are_equal(a[key].values, b[key].values)]
    sources = _Sources(a)
    readings = {key: list(_readings(key, a, b[key], layout_of(key), sources)) for key in changed}
    ranks = _shown_roundings(readings)
    for key in changed:
        if difference := _choose(readings[key], ranks):
            found[key] = difference
    comparable = [k for k in changed if k not in found and a[k].values.shape == b[k].values.shape]
    found |= _affine_differences({key: (a[key].values, b[key].values) for key in comparable})
    for key in changed:
        if key not in found:
            found[key] = _unexplained(a[key].values, b[key].values)
    return {key: found[key] for key in {**a, **b} if key in found}


class _Sources:
    """Finds the other module of A from which a parameter of B may have been taken."""

    def __init__(self, a: Parameters) -> None:
        self._keys: dict[object, list[Key]] = defaultdict(list)
        self._positions: dict[str, int] = {}
        for key, parameter in a.items():
            self._keys[key.parameter, parameter.values.shape].append(key)
            self._positions.setdefault(key.module, len(self._positions))
        self._samples = {
            kind: np.array([np.nan_to_num(_sample(a[key].values)) for key in keys])
            for kind, keys in self._keys.items()
        }

    def nearest(self, key: Key, values: Array) -> tuple[Key, int] | None:
        """The one nearest parameter and its distance from `key`, or None if there is a tie."""
        kind = key.parameter, values.shape
        if kind not in self._keys:
            return None
        distances = np.abs(self._samples[kind] - np.nan_to_num(_sample(values))).sum(1)
        nearest = np.flatnonzero(distances == distances.min())
        if len(nearest) != 1 or (source := self._keys[kind][nearest[0]]) == key:
            return None
        return source, self._positions[source.module] - self._positions[key.module]


def _readings(
    key: Key, a: Parameters, b: Parameter, layout: Layout | None, sources: _Sources
) -> Iterator[_Reading]:
    """Yield every known way in which `b` may have come from A."""
    own, sample = a[key].values, _sample(b.values)
    candidates = [Difference("", own)] if own.shape == b.values.shape else []
    for description, indices in moves(key.parameter, own.shape, layout).items():
        if indices.shape == b.values.shape:
            error = np.abs(own.ravel()[_sample(indices)] - sample)
            if not np.nansum(error) > _CLOSE * np.nansum(np.abs(sample)):
                candidates.append(Difference(description, own.ravel()[indices]))
    if nearest := sources.nearest(key, b.values):
        source, distance = nearest
        cause = "swapped: B holds A's values of {}"
        candidates.append(Difference(cause, a[source].values, source.module, distance))
    for move in candidates:
        assert move.expected is not None
        if are_equal(move.expected, b.values):
            yield _Reading(move._replace(expected=None), None)
        else:
            moved = a[key]._replace(values=move.expected)
            yield from (_Reading(move, rounding) for rounding in roundings_between(moved, b))


def _shown_roundings(readings: dict[Key, list[_Reading]]) -> dict[str, int]:
    """For each rounding that there is enough evidence of, the number of tensors that it fits."""
    cases = defaultdict(list)
    for found in readings.values():
        own = {r.rounding.description: r.rounding for r in reversed(found) if r.rounding}
        for description, rounding in own.items():
            cases[description].append(rounding)
    # Small tensors add up to evidence, unless they may be the lucky few among many that changed.
    may_pool = all(readings.values())
    return {
        description: len(fitted)
        for description, fitted in cases.items()
        if any(is_convincing([case]) for case in fitted) or (may_pool and is_convincing(fitted))
    }


def _choose(readings: list[_Reading], ranks: dict[str, int]) -> Difference | None:
    """The simplest reading whose rounding has been shown, or None if two moves fit equally."""
    shown = [r for r in readings if r.rounding is None or r.rounding.description in ranks]
    unmoved, exact = [r for r in shown if not r.move.cause], [r for r in shown if not r.rounding]
    simplest = unmoved or exact or shown
    if len({reading.move.cause for reading in simplest}) != 1:
        return None
    move, rounding = max(simplest, key=lambda r: ranks[r.rounding.description] if r.rounding else 0)
    causes = filter(None, [move.cause, rounding.description if rounding else ""])
    return move._replace(cause=", and ".join(causes))


def _affine_differences(pairs: dict[Key, tuple[Array, Array]]) -> dict[Key, Difference]:
    """Find B = factor · A + offset, in all the tensors of one name together, or else in each."""
    by_name = defaultdict(list)
    for key in sorted(pairs, key=lambda key: -pairs[key][0].size):
        by_name[key.parameter].append(key)
    found: dict[Key, Difference] = {}
    known: list[Affine] = []

    def fit(keys: list[Key]) -> list[Affine]:
        a, b = (np.concatenate([_sample(pairs[k][i], 4096) for k in keys]) for i in (0, 1))
        return [affine] if (affine := fit_affine(a, b)) else []

    def explains(affine: Affine, key: Key) -> bool:
        a, b = pairs[key]
        if all(affine.tolerance(*pair) < np.inf for pair in ((_sample(a), _sample(b)), (a, b))):
            found[key] = Difference(str(affine))
        return key in found

    for keys in by_name.values():
        known += fit(keys[:_SAMPLE])
        for key in keys:
            # Only the latest few are tried, which keeps the time linear.
            if not any(explains(affine, key) for affine in known[-8:]):
                known += [affine for affine in fit([key]) if explains(affine, key)]
    return found


def _unexplained(a: Array, b: Array) -> Difference:
    if a.shape != b.shape:
        return Difference(f"has the shape {a.shape} in A, and {b.shape} in B")
    if b.size > 1 and (b == b.flat[0]).all():
        return Difference(f"B is {b.flat[0]:.7g} throughout", a)
    return Difference(UNKNOWN, a)


def _sample(values: Array, count: int = _SAMPLE) -> Array:
    """About `count` values from all over the array, or all of them if it is small."""
    return values.ravel()[:: values.size // count | 1]
