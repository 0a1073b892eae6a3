"""Threads for kernels that release the GIL.

Numba's own parallel layers are not used: one dies in a forked child, and another when two Python
threads call at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from mhc_np.checks import check_integer

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_chosen_count: int | None = None
_pool: "tuple[int, ThreadPoolExecutor] | None" = None
_pool_lock = threading.Lock()


def set_num_threads(k: int) -> None:
    """Use `k` threads in the CPU kernels, from now on and in the whole process.

    Results have the same bits at every count. Other libraries' threads are left alone.
    """
    global _chosen_count
    _chosen_count = check_integer("k", k, minimum=1)


def get_num_threads() -> int:
    """The threads that the CPU kernels use.

    Until `set_num_threads` is called: ``NUMBA_NUM_THREADS``, or else the CPUs open to the process.
    """
    if _chosen_count is not None:
        return _chosen_count
    setting = os.environ.get("NUMBA_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_in_chunks(work: Callable[[int, int], object], count: int, chunk: int) -> None:
    """Call ``work(start, stop)`` over range(count), `chunk` at a time, on several threads.

    The caller works too, and sees Ctrl-C between chunks.
    """
    if count <= chunk:
        work(0, count)
        return
    starts = deque(range(0, count, chunk))

    def drain() -> None:
        try:
            while True:
                try:
                    start = starts.popleft()
                except IndexError:
                    return
                work(start, min(start + chunk, count))
        finally:
            starts.clear()  # after an exception, the other threads stop too

    helpers: list[Future[None]] = []
    try:
        threads = get_num_threads()
        for _ in range(min(threads, len(starts)) - 1):
            try:
                helpers.append(_get_pool(threads - 1).submit(drain))
            except RuntimeError:  # no thread can be started, as when Python is exiting
                break
        drain()
    finally:
        starts.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _get_pool(size: int) -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    global _pool
    with _pool_lock:
        if _pool is None or _pool[0] != size:
            _pool = size, ThreadPoolExecutor(size, thread_name_prefix="mhc_np")
        return _pool[1]


def _forget_parents_threads() -> None:
    global _pool, _pool_lock
    _pool, _pool_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
