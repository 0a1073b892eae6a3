"""Watches every access that a simulated kernel makes to memory, and raises at the first race.

It follows barriers and not the order in which threads happen to run, so one launch is enough.
"""

import threading
from collections import defaultdict

import numpy as np


class RaceError(AssertionError):
    pass


class Watched(np.ndarray):
    """Between two barriers, an entry that a thread writes is that thread's alone.

    Global memory is held to more: in one launch an entry is written once, and is then read by no
    other thread. Two arguments with one address are one array.
    """

    @staticmethod
    def of(array, is_shared):
        watched = array.view(Watched)
        watched.is_shared, watched.ids = is_shared, np.arange(array.size).reshape(array.shape)
        watched.readers, watched.writers = defaultdict(set), {}
        return watched

    def __getitem__(self, index):
        self._note(index, writes=False)
        return self.view(np.ndarray)[index]

    def __setitem__(self, index, value):
        self._note(index, writes=True)
        self.view(np.ndarray)[index] = value

    def _note(self, index, writes):
        thread = threading.current_thread()
        interval = getattr(thread, "barriers", 0) if self.is_shared else None
        for entry in self.ids[index].ravel().tolist():
            key = entry, interval
            if key in self.writers and not (
                self.writers[key] is thread and (self.is_shared or not writes)
            ):
                raise RaceError(f"entry {entry} was written by {self.writers[key]}")
            if not writes:
                self.readers[key].add(thread)
            elif self.readers[key] - {thread}:
                raise RaceError(f"entry {entry} is read by another thread")
            else:
                self.writers[key] = thread


def counts(met):
    """Whether the barrier after `met` others counts. The watcher's own test denies some."""
    return True


def watch(monkeypatch):
    from numba.cuda.simulator.kernelapi import FakeCUDAModule

    from mhc_np.kernels.cuda.runtime.simulator import Simulator
    from mhc_np.kernels.cuda.tile import memory as access

    plain_argument, plain_launch, in_this_launch = Simulator.argument, Simulator.launch, {}

    class BlockMemory(dict):
        def setdefault(self, key, value):
            is_matrix = isinstance(value, np.ndarray)
            return super().setdefault(key, Watched.of(value, True) if is_matrix else value)

    def block_memory():
        return vars(threading.current_thread()._manager).setdefault("watched", BlockMemory())

    def argument(device, arg):
        value = plain_argument(device, arg)
        if not isinstance(value, np.ndarray):
            return value
        watched = Watched.of(value, False)
        first = in_this_launch.setdefault(arg.address, watched)
        watched.readers, watched.writers = first.readers, first.writers
        return watched

    def launch(device, *args):
        in_this_launch.clear()
        plain_launch(device, *args)

    def syncthreads(module):
        thread = threading.current_thread()
        met = getattr(thread, "met", 0)
        thread.met, thread.barriers = met + 1, getattr(thread, "barriers", 0) + counts(met)
        thread.syncthreads()

    monkeypatch.setattr(access, "block_memory", block_memory)
    monkeypatch.setattr(Simulator, "argument", argument)
    monkeypatch.setattr(Simulator, "launch", launch)
    monkeypatch.setattr(FakeCUDAModule, "syncthreads", syncthreads)
