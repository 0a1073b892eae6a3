"""Deals out the stages of a kernel, so that threads can share one matrix without returning.

An odd stage is a task for each part of the rows, and an even one is a single task. No task starts
before the earlier stages have ended. A thread that has waited long leaves, since it may be keeping
the processor from the thread that it waits for. That one then does all the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from mhc_np.arrays import Array
from mhc_np.kernels.cpu.residuals.matrices import BLOCK, ROWS, Form
from mhc_np.kernels.cpu.runtime.compiler import Kernel, helper
from mhc_np.kernels.cpu.tile.memory import is_set
from mhc_np.kernels.cpu.tile.registers import intrinsic
from mhc_np.kernels.runtime.threads import free_threads, run_in_chunks


class Team(NamedTuple):
    """A thread's view of those that share a matrix."""

    counts: Array  # of the tasks begun: by part, and then the single ones. Last, of all that ended.
    own: int  # the part that this thread tries first, so that it stays in its cache
    rows: int  # in a part
    patience: int  # tries to get a task, which last about as long as the longest task


ALONE = Team(np.empty(0, np.intp), 0, 0, 0)
LEAST_SHARED = 2**17  # entries of a single matrix, from which threads share its rows


def share_rows(kernel: Kernel, args: tuple[object, ...], form: Form, entries: int) -> None:
    """Call ``kernel(*args, team)`` on several threads, for one matrix of so many entries."""
    rows = -(-form.blocks // free_threads()) * BLOCK
    counts = np.zeros(-(-form.n // rows) + 2, np.intp)
    run_in_chunks(
        lambda i, _: kernel(*args, Team(counts, i // rows, rows, entries // 32)), form.n, rows
    )


@helper
def next_task(stage: int, stages: int, team: Team, halt: Array, n: int) -> tuple[int, range]:
    """End a task of `stage`, and begin another: its stage and its rows. A stage of −1 is none."""
    following, first, stop, parts = stage + 1, 0, n, len(team.counts) - 2
    if len(team.counts):
        following, ended = stages, team.counts[-1:]
        while stage >= 0 and not _step(ended, _read(ended)):
            pass
        for _ in range(team.patience + 1):
            pair, place = divmod(_read(ended), parts + 1)
            part = _claim(team, pair, place > 0)
            if part >= 0 or 2 * pair >= stages:
                following, first = 2 * pair + min(place, 1), part * team.rows
                stop = min(first + team.rows, n)
                break
    return following if following < stages and not is_set(halt) else -1, range(first, stop, ROWS)


@helper
def _claim(team: Team, pair: int, is_odd: bool) -> int:
    """Begin a task in that pair of stages, and return its part, or −1 if all have begun."""
    parts = len(team.counts) - 2
    for k in range(parts if is_odd else 1):
        part = (team.own + k) % parts if is_odd else parts
        if _step(team.counts[part:], pair):
            return part
    return -1


@helper
def _read(counter: Array) -> int:
    return _exchange(counter, -1, -1)


@helper
def _step(counter: Array, old: int) -> bool:
    return _exchange(counter, old, old + 1) == old


@intrinsic
def _exchange(typer: Any, counter: Any, old: Any, new: Any) -> Any:
    """Atomically replace counter[0] by `new` if it is `old`. Returns what it was."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.extract_value(builder.cmpxchg(data, *args[1:], "seq_cst"), 0)

    return types.intp(counter, types.intp, types.intp), codegen
