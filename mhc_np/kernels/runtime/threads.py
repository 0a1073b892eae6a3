"""Runs work on several threads, for kernels that release the GIL.

Numba's own parallel layers are not used: one dies in a forked child, and another when two Python
threads call at once. Nor is `ThreadPoolExecutor`, whose futures take too long for a call of 0.5 ms.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from mhc_np.checks import check_integer

R = TypeVar("R")

_chosen_count: int | None = None
_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_worker_count = 0
_workers_lock = threading.Lock()
_fork_lock = threading.RLock()
_is_in_chunk = ContextVar("is_in_chunk", default=False)
# Another library's threads, which get the first go at the chunks. ``team(job, k)`` calls `job` on k
# threads and waits for them, or else does nothing.
Team = Callable[[Callable[[], None], int], None]
borrowed_team: ContextVar[Team | None] = ContextVar("borrowed_team", default=None)


def set_num_threads(k: int) -> None:
    """Use `k` threads in the CPU kernels, from now on and in the whole process.

    Results have the same bits at every count. Other libraries' threads are left alone.
    """
    global _chosen_count
    _chosen_count = check_integer("k", k, minimum=1)


def get_num_threads() -> int:
    """Return the number of threads that the CPU kernels use.

    Until `set_num_threads` is called, that is ``NUMBA_NUM_THREADS``, or else the number of CPUs
    open to the process.
    """
    if _chosen_count is not None:
        return _chosen_count
    setting = os.environ.get("NUMBA_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_threads() -> int:
    """The threads that work may be shared among. Within a chunk, the others are busy already."""
    return 1 if _is_in_chunk.get() else get_num_threads()


def run_in_chunks(work: Callable[[int, int], object], count: int, chunk: int) -> None:
    """Call ``work(start, stop)`` over range(count), `chunk` at a time, on several threads.

    The caller works too, and sees Ctrl-C between chunks.
    """
    if count <= chunk:
        work(0, count)
        return
    starts = deque(range(0, count, chunk))
    errors: list[BaseException] = []

    def drain() -> None:
        token = _is_in_chunk.set(True)
        try:
            while True:
                try:
                    start = starts.popleft()
                except IndexError:
                    return
                work(start, min(start + chunk, count))
        finally:
            _is_in_chunk.reset(token)

    def drain_and_note_errors() -> None:
        try:
            drain()
        except BaseException as error:
            errors.append(error)
            starts.clear()

    def assist(busy: threading.Lock) -> None:
        if busy.acquire(blocking=False):  # or else the caller has finished without this thread
            try:
                drain_and_note_errors()
            finally:
                busy.release()

    if team := borrowed_team.get():
        team(drain_and_note_errors, min(free_threads(), len(starts)))
    assistants = _start_workers(min(free_threads(), len(starts)) - 1)
    locks = [threading.Lock() for _ in range(assistants)]
    try:
        for busy in locks:
            _jobs.put(partial(assist, busy))
        drain()
    finally:
        starts.clear()  # after an exception, the other threads stop too
        for busy in locks:
            busy.acquire()
    if errors:
        raise errors[0]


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
    """Call `task`, shielded from Ctrl-C and fork. A fork waits until it has ended.

    Either would leave Numba unusable, if it came during Numba's import or a compilation.
    """

    def locked() -> R:
        with _fork_lock:
            return task()

    return run_apart(locked)


def _start_workers(wanted: int) -> int:
    """Start workers until there are `wanted`, and return how many of those could be had."""
    global _worker_count
    if _worker_count < wanted:
        # No thread can be started while Python is exiting.
        with _workers_lock, contextlib.suppress(RuntimeError):
            while _worker_count < wanted:
                threading.Thread(target=_serve, name="mhc_np", daemon=True).start()
                _worker_count += 1
    return min(_worker_count, wanted)


def _serve() -> None:
    while True:
        _jobs.get()()


def _forget_parents_threads() -> None:
    """Reset the workers in a forked child, which inherits none of its parent's threads."""
    global _jobs, _worker_count, _workers_lock
    _jobs, _worker_count, _workers_lock = SimpleQueue(), 0, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
    # `Future` has imported `logging`, so a fork waits here before it takes that module's lock,
    # which a compilation needs.
    os.register_at_fork(
        before=_fork_lock.acquire,
        after_in_parent=_fork_lock.release,
        after_in_child=_fork_lock.release,
    )
