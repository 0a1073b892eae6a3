"""Checks the peers' results against mhc_np's, and then times the fastest of them beside it."""

import statistics
from typing import NamedTuple

import numpy as np
from benchmarks.common import leaves

from comparison import peers
from mhc_np.bench import clock

OURS, REFERENCE = "mhc_np", "backend='numpy'"
HOPELESS = 1.5  # a way that takes this many times as long as the fastest is not timed again
QUICK_PEER = 20e-6  # seconds, of which the checks of our arguments take a good part
TARGET_BESIDE_A_QUICK_PEER = 0.7
SAMPLED_VALUES = 100_003
TOUCHED_BYTES = 2**31


class Disagreement(Exception):
    """A peer's result is not mhc_np's."""


class Outcome(NamedTuple):
    seconds: float  # mhc_np's
    rival: str  # the fastest way of any peer
    rival_seconds: float
    lead: float  # the median, over the rounds, of the rival's time over ours
    target: float | None

    @property
    def is_missed(self):
        return self.target is not None and self.lead < self.target


def race(work, libraries, rounds):
    """The `Outcome` of each pass."""
    arguments = work.arguments()
    upstream, ours = work.calls(arguments)
    if work.function == "project_birkhoff":  # for which neither library has a few lines
        ways = {REFERENCE: work.calls(arguments, backend="numpy")[1]}
    else:
        ways = {}
        for library in libraries:
            ways |= peers.ways(library, work, upstream, arguments)
    outcomes = {}
    for pass_, target in zip(work.passes, work.targets, strict=False):
        calls = {name: way[pass_] for name, way in ways.items()}
        check(work, ours[pass_], calls)
        if not work.is_small:
            _touch_free_memory()
        outcomes[pass_] = _time(ours[pass_], calls, rounds, target)
    return outcomes


def check(work, ours, calls):
    """Raise unless each result of each way is close to ours, in the root of the mean square."""
    depth = work.shape[0] if work.function.startswith("stack") else 1
    tolerance = 1e-3 if work.dtype == "float32" else 2**-6 * depth**0.5
    expected = _sample(ours())
    for name, call in calls.items():
        for k, (got, want) in enumerate(zip(_sample(call()), expected, strict=True)):
            error, size = np.linalg.norm(got - want), np.linalg.norm(want)
            if not error <= tolerance * size:
                raise Disagreement(f"{name}: result {k} differs from ours by {error / size:.2g}")


def _sample(results):
    flat = [result.reshape(-1) for result in leaves(results)]
    return [peers.on_host(values[:: len(values) // SAMPLED_VALUES | 1]) for values in flat]


def _touch_free_memory():
    """Take back free memory from a virtual machine's host, so that no peer pays to do so."""
    np.ones(TOUCHED_BYTES, np.uint8)


def _time(ours, calls, rounds, target):
    first = {name: clock.take_turn(call) for name, call in calls.items()}
    close = [name for name in calls if first[name] <= HOPELESS * min(first.values())]
    rivals = {name: calls[name] for name in sorted(close, key=first.get)[:2]}
    samples = clock.time_in_turn({OURS: ours} | rivals, rounds=rounds)
    leads = {name: clock.median_ratio(samples[name], samples[OURS]) for name in rivals}
    rival = min(leads, key=leads.get)
    seconds, rival_seconds = (statistics.median(samples[name]) for name in (OURS, rival))
    if target and rival_seconds < QUICK_PEER:
        target = min(target, TARGET_BESIDE_A_QUICK_PEER)
    return Outcome(seconds, rival, rival_seconds, leads[rival], target)
