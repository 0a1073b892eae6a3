"""Threads for kernels that release the GIL.

Numba's own parallel layers are not used: one dies in a forked child, and another when two Python
threads call at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from mhc_np.checks import check_integer

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

R = TypeVar("R")

_chosen_count: int | None = None
_pool: "tuple[int, ThreadPoolExecutor] | None" = None
_pool_lock = threading.Lock()
_fork_lock = threading.RLock()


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


def sum_in_chunks(
    work: Callable[[int, int], R], add: Callable[[R, R], None], count: int, chunk: int
) -> R:
    """`run_in_chunks`. Each result is added to the first in the chunks' order, without delay."""
    if count <= chunk:
        return work(0, count)
    finished: dict[int, R] = {}
    lock, added_up_to = threading.Lock(), chunk

    def work_and_add(start: int, stop: int) -> None:
        nonlocal added_up_to
        finished[start] = work(start, stop)
        with lock:
            while 0 in finished and added_up_to in finished:
                add(finished[0], finished.pop(added_up_to))
                added_up_to += chunk

    run_in_chunks(work_and_add, count, chunk)
    return finished[0]


def run_apart(task: Callable[[], R]) -> R:
    """Call `task` on a thread of its own. Ctrl-C ends the wait at once, and the task runs on."""
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="mhc_np").start()
    except RuntimeError:  # no thread can be started, as when Python is exiting
        return task()
    return outcome.result()


def run_unbroken(task: Callable[[], R]) -> R:
    """`run_apart`, and a fork waits for the task's end.

    An import of Numba or a compilation that either cuts short leaves Numba unusable.
    """

    def locked() -> R:
        with _fork_lock:
            return task()

    return run_apart(locked)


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
    # `Future` has imported `logging`, so a fork waits here before it takes that module's lock,
    # which a compilation needs.
    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_fork_lock.release,
    )
