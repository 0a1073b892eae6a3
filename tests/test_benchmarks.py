"""Every case of every benchmark runs. asv itself would start a process for each, which is slow."""

import importlib
import inspect
import itertools
import math
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.benchmarks

FOLDER = Path(__file__).parents[1] / "asv_benchmarks" / "benchmarks"
PREFIXES = ("time_", "timeraw_", "track_")  # each peakmem_ runs the same code as one of these


def benchmarks_of(owner):
    return [getattr(owner, name) for name in dir(owner) if name.startswith(PREFIXES)]


def cases():
    """Each module, for its functions, and each class with each combination of its parameters."""
    sys.path.insert(0, str(FOLDER.parent))
    for path in sorted(FOLDER.glob("[!_]*.py")):
        module = importlib.import_module(f"{FOLDER.name}.{path.stem}")
        if benchmarks_of(module):
            yield pytest.param(module, (), id=path.stem)
        for name, suite in inspect.getmembers(module, inspect.isclass):
            if benchmarks_of(suite) and not inspect.isabstract(suite):
                for params in itertools.product(*getattr(suite, "params", ())):
                    # The other cold calls differ from those with a filled cache only in time.
                    if "cold" not in params or "sinkhorn" in params:
                        yield pytest.param(suite, params, id=f"{path.stem}.{name}{list(params)}")


@pytest.mark.parametrize(("owner", "params"), list(cases()))
def test_it_runs_and_what_it_tracks_is_a_number(owner, params, restore_threads, monkeypatch):
    monkeypatch.setattr("benchmarks.common.MOST_ROUNDS", 1)
    suite = owner() if inspect.isclass(owner) else owner
    if hasattr(suite, "setup"):
        try:
            suite.setup(*params)
        except NotImplementedError:
            pytest.skip("asv skips this case too")
    for benchmark in benchmarks_of(suite):
        result = benchmark(*params)
        if benchmark.__name__.startswith("track_"):
            assert math.isfinite(result), benchmark.__name__
    if hasattr(suite, "teardown"):
        suite.teardown(*params)
