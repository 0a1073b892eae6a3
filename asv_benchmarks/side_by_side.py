"""Time mhc_np beside NumPy, PyTorch and JAX.

    python asv_benchmarks/side_by_side.py --plot docs/images/speed.png

Each peer runs in processes of its own, with huge pages and without, in several formulations. All
are checked against the float64 reference, and timed. Then the fastest ones and mhc_np take turns,
so that a change in the machine's load falls on both alike.
"""

import argparse
import os

from benchmarks import common
from comparison.peers import LIBRARIES
from comparison.picture import draw, three_digits
from comparison.racing import OURS, race
from comparison.works import WORKS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--rounds", type=int, default=11, help="turns of each side")
    parser.add_argument("--forms", default="", help="only the peers' forms that match this pattern")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it can see
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: common.THREADS])

    libraries, results = [OURS, *LIBRARIES], {}
    print(f"| ms | pass | {' | '.join(libraries)} | lead | the fastest peer's form |")
    print("|---" * (len(libraries) + 4) + "|", flush=True)
    for work in map(WORKS.get, args.work):
        results[work] = race(work, args.rounds, args.forms)
        for pass_, (seconds, rival, lead) in results[work].items():
            cells = [three_digits(1e3 * seconds[k]) if k in seconds else "" for k in libraries]
            row = work.title, pass_, *cells, f"{lead:.2f}×", f"{rival.library}: {rival.name}"
            print(f"| {' | '.join(row)} |", flush=True)
    if args.plot:
        draw(results, args.plot)


if __name__ == "__main__":
    main()
