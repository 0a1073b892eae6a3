"""The command ``mhc-np``.

Each subcommand is a module with ``add_parser(commands)``, and ``run(args)``, which returns the exit
status: `demo`, `verify`, `inspect`, `diff` and `check_gpu`. `inspect_table`, `inspect_plot` and
`verify_plot` present their command's report, and `gpu_cases` has the checks of `check_gpu`.
`options` is shared.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence

from mhc_np import __version__
from mhc_np.cli import check_gpu, demo, diff, inspect, verify
from mhc_np.printing import EscapingStream, printable

# Exit statuses. A subcommand itself returns 0, or 1 if what it checks has failed.
COULD_NOT_RUN = 2
INTERRUPTED = 130
_LONGEST_MESSAGE = 1000  # characters; an error may quote a value of any length from a file


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its exit status. Bad input gives a one-line error."""
    with contextlib.redirect_stderr(EscapingStream(sys.stderr)):
        args = _parser().parse_args(argv)

    # Messages hold formulas, which a console without Unicode must not turn into a crash.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        with contextlib.redirect_stdout(EscapingStream(sys.stdout)):
            return args.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        message = printable(" ".join(str(error).split())) or type(error).__name__
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        print(f"mhc-np {args.command}: {message}", file=sys.stderr)
        return COULD_NOT_RUN


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mhc-np", description="A reference for Manifold-Constrained Hyper-Connections."
    )
    parser.add_argument("--version", action="version", version=f"mhc-np {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (demo, verify, inspect, diff, check_gpu):
        command.add_parser(commands)
    return parser
