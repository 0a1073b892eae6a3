"""Times each library in processes of its own, and then mhc_np and the fastest ones in turn."""

import multiprocessing
import os
import re
import statistics
import time
from typing import NamedTuple

import numpy as np
from benchmarks import common

import mhc_np
from comparison import peers
from comparison.works import sample

OURS = "mhc_np"
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
IDLE = 0.25  # seconds for one library's threads to stop spinning
HOPELESS = 2  # a way that takes this many times as long as the fastest is not timed again


class Way(NamedTuple):
    library: str
    name: str
    connection: object

    def seconds(self, pass_):
        time.sleep(IDLE)
        self.connection.send((self.name, pass_))
        return self.connection.recv()


class Outcome(NamedTuple):
    seconds: dict  # of each library's best way
    rival: Way
    lead: float  # the median, over the turns, of the rival's time over ours


def race(work, rounds, forms):
    """The `Outcome` of each pass. `forms` is a pattern for the peers' ways that take part."""
    exact, connections, ways = work.exact(), [], {pass_: [] for pass_ in work.passes}
    for library in [OURS, *peers.LIBRARIES]:
        small = work.tokens <= 32  # arrays that fill no huge page
        for huge_pages in [False] if small or library in (OURS, "NumPy") else [False, True]:
            connections.append(_start(library, work, exact, forms, huge_pages))
            for name, pass_ in connections[-1].recv():
                ways[pass_].append(Way(library, name, connections[-1]))
    outcomes = {pass_: _decide(ways[pass_], pass_, rounds) for pass_ in work.passes}
    for connection in connections:
        connection.send(None)
    return outcomes


def _decide(ways, pass_, rounds):
    ours, *others = ways
    times = {way: [way.seconds(pass_)] for way in others}
    fastest = min(min(samples) for samples in times.values())
    for way in 2 * [way for way in others if times[way][0] < HOPELESS * fastest]:
        times[way].append(way.seconds(pass_))
    others.sort(key=lambda way: statistics.median(times[way]), reverse=True)
    best = {way.library: way for way in others}
    seconds = {library: statistics.median(times[way]) for library, way in best.items()}

    # Those times were far apart, and the machine's load may have changed their order.
    rivals = [
        way for way in best.values() if seconds[way.library] < HOPELESS * min(seconds.values())
    ]
    turns = np.array([[way.seconds(pass_) for way in (ours, *rivals)] for _ in range(rounds)])
    seconds |= zip([OURS, *(way.library for way in rivals)], np.median(turns, axis=0), strict=True)
    leads = np.median(turns[:, 1:] / turns[:, :1], axis=0)
    return Outcome(seconds, rivals[leads.argmin()], float(leads.min()))


def _start(library, work, exact, forms, huge_pages):
    for name in HUGE_PAGES:
        os.environ.pop(name, None)
    os.environ.update(HUGE_PAGES if huge_pages else {})
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=_serve, args=(far, library, work, exact, forms)).start()
    far.close()
    return near


def _serve(connection, library, work, exact, forms):
    """Check every way's results, then time one whenever asked."""
    mhc_np.set_num_threads(common.THREADS)
    grad, args = work.arguments()
    if library == OURS:
        ways = {"": work.ours(grad, args)}
    else:
        ways = peers.ways(library, work, grad, args)
        ways = {name: ways[name] for name in ways if re.search(forms, f"{library}: {name}")}
    offered = [(name, pass_) for name in ways for pass_ in work.passes if pass_ in ways[name]]
    for name, pass_ in offered:
        for got, want in zip(sample(ways[name][pass_]()), exact, strict=False):
            if not np.abs(got - want).max() <= work.tolerance * np.abs(want).max():
                raise SystemExit(f"{library} ({name}) disagrees with the reference")
    connection.send(offered)
    while request := connection.recv():
        name, pass_ = request
        ways[name][pass_]()  # untimed: a virtual machine takes back memory that has lain idle
        connection.send(common.seconds_of(ways[name][pass_]))
