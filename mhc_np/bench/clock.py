"""Times several functions fairly: after a warm-up, in turn, and until their device is done."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

K = TypeVar("K")
Call = Callable[[], object]

ROUNDS = 7
TURN_SECONDS = 0.03
_BATCH_SECONDS = 0.002  # so that reading the clock and waiting for a device add next to nothing
_NAP_SECONDS = 0.01  # other threads' processor time is only counted at the system's ticks
_MOST_NAPS = 25


class Task(NamedTuple):
    """A function to time. `wait` returns when a device has done all that the calls have queued."""

    call: Call
    wait: Call = lambda: None
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered off the clock


def time_in_turn(
    tasks: Mapping[K, Task | Call], *, rounds: int = ROUNDS, seconds: float = TURN_SECONDS
) -> dict[K, list[float]]:
    """The seconds that one call of each function took, in each round.

    In a round each function has one turn, so a change in the machine's load falls on all alike.
    """
    for task in tasks.values():
        take_turn(task, 0)  # the warm-up, which may compile
    samples: dict[K, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds):
        for name, task in tasks.items():
            samples[name].append(take_turn(task, seconds))
    return samples


def take_turn(task: Task | Call, seconds: float = TURN_SECONDS) -> float:
    """The median time of a call, over batches that fill `seconds`, or of one longer call."""
    call, wait, context = task if isinstance(task, Task) else Task(task)
    _let_threads_rest()
    with context():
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
