"""A progress bar on standard error, drawn only for a person at a terminal."""

import sys
import time
from typing import Self

from mhc_np.printing import printable

_WIDTH = 30  # characters
_PATIENCE = 0.5  # seconds; shorter work shows no bar


class Progress:
    """A progress bar. Use it in a ``with`` block, which erases it on any exit."""

    def __init__(self, label: str, total: int = 1) -> None:
        self.label, self.total, self.done = printable(label), total, 0
        self._start, self._drawn_length = time.monotonic(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._drawn_length:
            print(f"\r{' ' * self._drawn_length}\r", end="", file=sys.stderr, flush=True)

    def advance(self) -> None:
        self.show(self.done + 1, self.total)

    def show(self, done: int, total: int) -> None:
        self.done, self.total = done, total
        if sys.stderr and sys.stderr.isatty() and time.monotonic() - self._start > _PATIENCE:
            filled = _WIDTH * done // max(total, 1)
            line = f"{self.label} [{'#' * filled:.<{_WIDTH}}] {done}/{total}"
            print(f"\r{line:{self._drawn_length}}", end="", file=sys.stderr, flush=True)
            self._drawn_length = max(self._drawn_length, len(line))
