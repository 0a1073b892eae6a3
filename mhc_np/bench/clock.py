"""Times several functions fairly: after a warm-up, in turn, and until their device is done."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")
Call = Callable[[], object]

ROUNDS = 7
TURN_SECONDS = 0.03
_BATCH_SECONDS = 0.002  # so that reading the clock and waiting for a device add next to nothing
_NAP_SECONDS = 0.01  # other threads' processor time is only counted at the system's ticks
_MOST_NAPS = 25


def time_in_turn(
    calls: Mapping[K, Call],
    *,
    wait: Call = lambda: None,
    rounds: int = ROUNDS,
    seconds: float = TURN_SECONDS,
) -> dict[K, list[float]]:
    """The seconds that one call of each function took, in each round.

    In a round each function has one turn, so a change in the machine's load falls on all alike. A
    turn lasts `seconds`, or one call if that is longer. `wait` returns when the device has done
    all that the calls have queued.
    """
    for call in calls.values():
        _time_batch(call, 1, wait)  # which may compile
    samples: dict[K, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(take_turn(call, wait, seconds))
    return samples


def take_turn(call: Call, wait: Call = lambda: None, seconds: float = TURN_SECONDS) -> float:
    """The median time of a call that is warmed up already, over batches that fill `seconds`."""
    _let_threads_rest()
    end = time.perf_counter() + seconds
    times = [_time_batch(call, 1, wait)]
    while time.perf_counter() < end:
        times.append(_time_batch(call, math.ceil(_BATCH_SECONDS / max(times[-1], 1e-7)), wait))
    return statistics.median(times[1:] or times)  # the first found the caches cold


def median_ratio(first: Sequence[float], second: Sequence[float]) -> float:
    """The time of `first` over that of `second`, taken round by round so that the load cancels."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def spread(samples: Sequence[float]) -> float:
    """The distance between the quartiles, as a share of the median."""
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / middle


def _time_batch(call: Call, count: int, wait: Call) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def _let_threads_rest() -> None:
    """Wait until the process is idle. The threads of OpenMP and BLAS spin on after a call."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 4:
            return
