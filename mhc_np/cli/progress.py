"""A progress bar on standard error, drawn only for a person at a terminal."""

import sys

_WIDTH = 30


def show_progress(label: str, done: int, total: int) -> None:
    """The bar erases itself when `done` reaches `total`."""
    if not sys.stderr.isatty():
        return
    filled = _WIDTH * done // max(total, 1)
    line = f"{label} [{'#' * filled:.<{_WIDTH}}] {done}/{total}"
    sys.stderr.write(f"\r{line}" if done < total else f"\r{' ' * len(line)}\r")
    sys.stderr.flush()
