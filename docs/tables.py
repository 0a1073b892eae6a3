"""Print a generated table of the docs: `python docs/tables.py iterations` or `faults`."""

import sys
from pathlib import Path

import numpy as np

from mhc_np import diagnostics, verify

LIMIT = 2000


def iterations():
    deviations = [0.5, 1, 2, 4, 8]
    yield ["size", *(f"deviation {deviation}" for deviation in deviations)]
    for n, count in [(2, 400), (4, 400), (8, 200), (16, 50), (64, 10)]:
        normal, cells = np.random.RandomState(0).standard_normal((count, n, n)), []
        for deviation in deviations:
            needed = diagnostics.iterations_needed(deviation * normal, 1e-6, limit=LIMIT)
            median = np.sort(needed)[count // 2]
            shown = f"{median:.0f}" if median < np.inf else f"over {LIMIT}"
            cells.append(f"{shown} ({np.mean(needed <= 20):.0%})")
        yield [f"{n}×{n}, {count} matrices", *cells]


def faults():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.faulty import PLANTED

    yield ["fault", "op", "the port's change", "caught by"]
    for planted in (planted for planted in PLANTED if " " not in planted.faults):
        cases = verify.check(planted.op, planted.port(), convention=planted.convention).cases
        failed = [f"`{name}`" for name, status in cases.items() if status == "failed"]
        caught = ", ".join(failed) if len(failed) <= 8 else f"{len(failed)} of {len(cases)} cases"
        change = ", ".join(f"{k}={v}".removeprefix("bug=") for k, v in planted.changes.items())
        yield [f"`{planted.faults}`", f"`{planted.op}`", change, caught]


def table(name):
    header, *rows = {"iterations": iterations, "faults": faults}[name]()
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    print(table(sys.argv[1]), end="")
